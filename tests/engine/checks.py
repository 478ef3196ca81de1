import dataclasses

import torch

from ascend_llm import SamplingParams
from ascend_llm.api.llm import engine_of


def greedy(max_tokens=12, **options):
    defaults = {"temperature": 0, "ignore_eos": True, "output_logits": True, "logprobs": 2}
    return SamplingParams(max_tokens=max_tokens, **(defaults | options))


def assert_same_bits(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert result.prompt_logprobs == other.prompt_logprobs
        for ours, theirs in zip(result.outputs, other.outputs, strict=True):
            assert dataclasses.replace(ours, logits=None) == dataclasses.replace(theirs, logits=None)
            assert (ours.logits is theirs.logits is None) or torch.equal(ours.logits, theirs.logits)


def one_by_one(llm, prompts, params):
    each = params if isinstance(params, list) else [params] * len(prompts)
    alone = [dataclasses.replace(own, lookahead=None) for own in each]
    return [llm.generate(prompt, own)[0] for prompt, own in zip(prompts, alone, strict=True)]


def assert_idle(llm):
    assert engine_of(llm).stats() == (0, 0, 0)
