import dataclasses
import gc
import itertools
import math
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_llm import LLM, GenerationError, InvalidInputError, LookaheadConfig, SamplingParams
from ascend_llm.api.llm import engine_of
from tests.engine.checks import assert_idle, greedy
from tests.insides import executor_of
from tests.steady import write_steady
from tests.tiny import VOCAB_SIZE, random_prompt, reference_logits

POISON = 200


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [1] * 1024}, "1024 tokens.*Shorten"),
        ({"prompt_token_ids": [1, VOCAB_SIZE]}, "275, outside"),
        ({"prompt_token_ids": [-1]}, "-1, outside"),
        ({"prompt_token_ids": [1.0]}, "integers"),
        ({"prompt_token_ids": [[1]]}, "integers"),
        ({"tokens": [1]}, "must be a string"),
        (None, "must be a string"),
        ("\ud800", "Unicode"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(plain, monkeypatch, prompt, message):
    monkeypatch.setattr(engine_of(plain), "advance", lambda: pytest.fail("a step ran"))
    with pytest.raises(InvalidInputError, match=f"Prompt 1: .*{message}"):
        plain.generate(["fine", prompt])
    assert_idle(plain)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (math.nan, math.inf, 10**400, -1, "hot", True)],
        *[("top_p", 0), ("top_p", 1.1), ("top_k", -2), ("top_k", 1.5), ("min_p", 2), ("n", 0)],
        *[
            ("max_tokens", 0),
            ("seed", "1"),
            ("stop", [""]),
            ("stop", 5),
            ("stop", {"a": 1}),
            ("stop_token_ids", [-1]),
        ],
        *[("repetition_penalty", 0), ("presence_penalty", 3), ("logprobs", -1), ("lookahead", (5, 5, 5))],
    ],
)
def test_a_bad_parameter_is_named_also_when_set_later(plain, name, value):
    with pytest.raises(InvalidInputError, match=name):
        SamplingParams(**{name: value})
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(InvalidInputError, match=name):
        plain.generate("hello", params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "gpu"}, "backend must be one of"),
        ({"backend": "ascend", "device": "cpu"}, "cannot run on cpu"),
        ({"backend": "ascend"}, "no usable NPU"),
        ({"device": "cuda:99"}, "cuda devices"),
        ({"device": "nowhere"}, "device must be"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"threads": 0}, "threads"),
        ({"max_model_len": 1025}, "has 1024 positions"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization"),
        ({"lookahead": True}, "lookahead must be"),
        ({"lookahead": LookaheadConfig(9, 9, 9), "max_num_batched_tokens": 100}, "144 tokens in a step"),
        ({"backend": "ascend", "device_map": {"cpu": 1}}, "No device in device_map"),
        ({"self_check": "yes"}, "self_check must be one of"),
    ],
)
def test_a_bad_setting_is_named(tiny_moe, monkeypatch, options, message):
    monkeypatch.setattr("ascend_llm.backends.ascend.device.count_npus", lambda: 0)
    with pytest.raises(InvalidInputError, match=message):
        LLM(tiny_moe[0], **options)


def test_a_closed_llm_says_so(cpu_llm):
    with cpu_llm() as llm:
        assert len(llm.generate("hello", greedy(2))[0].outputs[0].token_ids) == 2
    with pytest.raises(InvalidInputError, match="closed"):
        llm.generate("hello")


def test_closing_frees_the_weights_without_waiting_for_the_garbage_collector(cpu_llm, request):
    llm = cpu_llm(lookahead="auto")
    llm.generate("hello", greedy(4))
    llm.forward([[1, 2]])
    decoder = weakref.ref(executor_of(llm).decoder)
    request.addfinalizer(gc.enable)
    gc.disable()
    llm.close()
    assert decoder() is None


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """One token's embedding is NaN."""
    folder = tmp_path_factory.mktemp("poisoned")
    model = write_steady(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = math.nan
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder, model


def test_non_finite_logits_end_their_request_alone(target, poisoned):
    folder, model = poisoned
    llm, good = target.llm(folder), {"prompt_token_ids": [1, 2, 3]}
    bad = {"prompt_token_ids": [*range(140), POISON, *range(140)]}
    failed, passed = llm.generate([bad, good], greedy(4))
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert "not finite" in failed.outputs[0].error
    with pytest.raises(GenerationError, match="not finite"):
        list(llm.stream(bad, greedy(4)))
    assert_idle(llm)
    for result in (passed, *llm.generate([good, {"prompt_token_ids": [*range(135)]}], greedy(4))):
        target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))


def test_an_abandoned_prompt_leaves_no_nan_for_the_next_request(target, poisoned):
    folder, model = poisoned
    llm = target.llm(folder, max_num_batched_tokens=32, lookahead=LookaheadConfig(1, 3, 1), self_check="off")
    stream = llm.stream({"prompt_token_ids": [POISON] * 100}, greedy(4))
    engine_of(llm).advance()
    stream.close()
    (result,) = llm.generate({"prompt_token_ids": [4]}, greedy(4))
    target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))


def test_numpy_numbers_are_numbers(cpu_llm):
    integers = {
        "seed": 1,
        "max_model_len": 64,
        "threads": 1,
        "kv_cache_memory_bytes": 1 << 20,
        "max_num_seqs": 2,
    }
    options = {name: np.int64(value) for name, value in integers.items()}
    llm = cpu_llm(
        lookahead="auto", max_num_batched_tokens=10**9, gpu_memory_utilization=np.float32(0.5), **options
    )
    assert len(llm.generate("hello", greedy(np.int32(3)))[0].outputs[0].token_ids) == 3


def test_a_non_finite_guess_does_not_end_its_request(target, poisoned, monkeypatch):
    folder, model = poisoned
    monkeypatch.setattr("ascend_llm.lookahead.jacobi.JacobiDrafter.candidates", lambda _: [(POISON, 1)])
    llm = target.llm(folder, lookahead=LookaheadConfig(2, 3, 1))
    (result,) = llm.generate(random_prompt(3, seed=1), greedy(6))
    assert result.outputs[0].finish_reason == "length"
    target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))


UNPRINTABLE = [10**5000, -(10**5000), [10**5000], np.ones((2, 2)), torch.ones(2, 2)]


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
def test_a_huge_integer_or_an_array_is_refused_as_any_sampling_parameter(name):
    for value in UNPRINTABLE:
        with pytest.raises(InvalidInputError, match=name) as refusal:
            SamplingParams(**{name: value})
        assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    "name", ["model", "backend", "device", "dtype", "max_model_len", "seed", "lookahead", "device_map"]
)
def test_a_huge_integer_or_an_array_is_refused_as_a_setting(tiny_moe, name):
    for value in UNPRINTABLE:
        with pytest.raises(InvalidInputError, match=name):
            LLM(**{"model": tiny_moe[0], name: value})


def test_a_huge_integer_or_an_array_is_refused_as_a_prompt(plain):
    for value in UNPRINTABLE:
        for prompt in (value, {"prompt_token_ids": value}, {"prompt": "a", "stop": value}):
            with pytest.raises(InvalidInputError):
                plain.generate(prompt)
    with pytest.raises(InvalidInputError, match="token id"):
        plain.forward([[10**5000]])


def test_stops_may_come_as_arrays_but_not_without_end():
    assert SamplingParams(stop_token_ids=torch.tensor([3, 4])).stop_token_ids == [3, 4]
    assert SamplingParams(stop=np.array(["a", "bc"])).stop == ["a", "bc"]
    for name, value in (
        ("stop_token_ids", itertools.count()),
        ("stop", ["a"] * 4097),
        ("stop", "a" * 65_537),
    ):
        with pytest.raises(InvalidInputError, match=f"{name} may .* at most"):
            SamplingParams(**{name: value})
