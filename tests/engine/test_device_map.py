import pytest
import torch

from ascend_llm import LLM, InvalidInputError, LookaheadConfig
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.runtime.device_map import assign_layers
from tests.engine.checks import greedy
from tests.engine.test_lookahead import LOOPING, accepted
from tests.insides import executor_of
from tests.steady import write_steady
from tests.tiny import random_prompt, reference_logits


def test_shares_follow_fastllms_rule():
    assert assign_layers({"npu:1": 3, "npu:0": 3, "cpu": 1}, 7) == ["cpu"] + ["npu:0"] * 3 + ["npu:1"] * 3
    assert assign_layers({"a": 1, "b": 1}, 5) == ["a"] * 2 + ["b"] * 3
    assert assign_layers({"a": 1, "b": 0, "c": 9}, 3) == ["c"] * 3


@pytest.mark.npu
def test_layers_on_the_npu_and_the_cpu_agree_with_transformers(tmp_path):
    model = write_steady(tmp_path, num_hidden_layers=3)
    llm = LLM(
        tmp_path, device_map={"npu:0": 2, "cpu": 1}, dtype="float16", lookahead=LookaheadConfig(3, 4, 3)
    )
    assert [layer.backend.name for layer in executor_of(llm).decoder.layers] == [
        "cpu",
        "ascend",
        "ascend",
    ]
    for _ in range(2):  # the second time from the prefix cache
        results = llm.generate(
            [random_prompt(length, length) for length in (3, 115, 140)], greedy(30, **LOOPING)
        )
        for result in results:
            assert (result.outputs[0].logits - reference_logits(model, result)).abs().max() < 3e-2
    assert accepted(results) and results[2].num_cached_tokens == 128


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tiny_moe, monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory", lambda _: (1 << 20, 1 << 30))
    monkeypatch.setattr(CpuBackend, "load_experts", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(InvalidInputError, match=r"cpu has 0.0 GiB free.*ascend-llm plan"):
        LLM(tiny_moe[0], backend="cpu")


def test_random_weights_need_only_the_config(tiny_moe, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_moe[0] / "config.json").read_bytes())
    first, second = (
        LLM(tmp_path, backend=backend, load_format="dummy", skip_tokenizer_init=True, lookahead=None)
        .generate(random_prompt(9), greedy(3))[0]
        .outputs[0]
        .logits
        for backend in ("cpu", "reference")
    )
    assert first.std() > 0.05 and torch.allclose(first, second, atol=1e-4)
