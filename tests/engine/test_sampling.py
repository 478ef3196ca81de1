import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import generation

from ascend_llm import SamplingParams
from ascend_llm.engine.penalties import TokenCounts
from tests.engine.checks import assert_same_bits, greedy, one_by_one
from tests.tiny import random_prompt


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"top_k": 5}, [generation.TopKLogitsWarper(5)]),
        ({"top_p": 0.4}, [generation.TopPLogitsWarper(0.4)]),
        ({"min_p": 0.2}, [generation.MinPLogitsWarper(0.2)]),
        ({"top_k": 9, "top_p": 0.7}, [generation.TopKLogitsWarper(9), generation.TopPLogitsWarper(0.7)]),
    ],
)
def test_draws_follow_the_distribution_of_transformers(plain, options, warpers):
    params = SamplingParams(n=1000, max_tokens=1, temperature=0.6, seed=1, output_logits=True, **options)
    (result,) = plain.generate(random_prompt(2), params)
    scores = result.outputs[0].logits / 0.6
    for warper in warpers:
        scores = warper(None, scores)
    chances = scores.softmax(-1)[0]
    drawn = torch.tensor([output.token_ids[0] for output in result.outputs]).bincount(minlength=len(chances))
    assert (chances > 0).sum() > 1 and not drawn[chances == 0].any()
    deviation = (1000 * chances * (1 - chances)).sqrt()
    assert ((drawn - 1000 * chances).abs() <= 4 * deviation).all()


def test_a_seed_fixes_the_tokens_whatever_runs_beside_it(cpu_llm, plain):
    prompts = [random_prompt(5)] * 4
    params = [greedy(temperature=1.0, seed=seed, n=2) for seed in (1, 2, 1, -7)]
    results = cpu_llm().generate(prompts, params)
    assert_same_bits(results, one_by_one(plain, prompts, params))
    assert len({tuple(output.token_ids) for result in results for output in result.outputs}) == 6


def test_requests_without_a_seed_take_theirs_from_the_llm(cpu_llm):
    def run(seed):
        results = cpu_llm(seed=seed).generate([random_prompt(5)] * 2, greedy(temperature=1.0))
        return [result.outputs[0].token_ids for result in results]

    assert run(1) == run(1) != run(2)
    assert run(1)[0] != run(1)[1]


@pytest.mark.parametrize("window", [None, 3])
def test_penalties_act_on_the_raw_logits_as_documented(target, tiny_moe, window):
    options = {"repetition_penalty": 1.7, "presence_penalty": -1.0, "frequency_penalty": 0.4}
    (result,) = target.llm(tiny_moe[0]).generate(
        random_prompt(30), greedy(40, repetition_window=window, **options)
    )
    output = result.outputs[0]
    for index, logits in enumerate(output.logits):
        seen = (result.prompt_token_ids + output.token_ids[:index])[-(window or 0) :]
        scores = generation.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([seen]), logits[None].clone())[
            0
        ]
        for token, count in Counter(output.token_ids[:index]).items():
            scores[token] -= -1.0 + 0.4 * count
        assert output.token_ids[index] == scores.argmax()
    assert output.token_ids != output.logits.argmax(-1).tolist()


@pytest.mark.parametrize("window", [None, 1, 4])
def test_a_draft_is_penalised_as_if_it_had_been_emitted(window):
    def table(penalties):
        return dict(zip(penalties.tokens.tolist(), map(tuple, penalties.amounts.tolist()), strict=True))

    params = SamplingParams(repetition_penalty=1.3, frequency_penalty=0.1, repetition_window=window)
    generator, text = random.Random(0), [1, 2, 3]
    counts = TokenCounts(params, text, 3)
    for _ in range(30):
        draft = generator.choices(range(12), k=generator.randrange(6))
        penalties = counts.penalties(draft, 7)
        assert table(penalties) == table(TokenCounts(params, text + draft, 3).penalties((), 7))
        assert np.all(penalties.rows == 7)
        text += generator.choices(range(12), k=generator.randrange(3))
