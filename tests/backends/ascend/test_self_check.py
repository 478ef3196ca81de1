import dataclasses
import shutil

import pytest

from ascend_llm import LLM, DeviceError, LookaheadConfig, SamplingParams
from ascend_llm.backends.ascend import kernels
from ascend_llm.backends.ascend.check import probes, self_check
from tests.backends.ascend.checks import assert_right_output, problem_of, run_cli, warnings
from tests.conftest import TARGETS
from tests.engine.checks import greedy
from tests.insides import executor_of
from tests.npu_sim import planted, record
from tests.steady import write_steady
from tests.tiny import random_prompt, reference_logits

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("fresh_verdicts")]
TREES = LookaheadConfig(2, 3, 2)

# fault: the operator that it hits, what takes its place, and the words for the cause
FAULTS = {
    "slot_major": ("finalize", kernels.PLAIN, "disagrees with the reference"),
    "mask_past_512": ("tree_attention", kernels.SCORE_BIAS, "disagrees with the reference"),
    "missing:npu_moe_init_routing_v2": ("routing", "npu_moe_init_routing", "is missing"),
    "kills:npu_apply_rotary_pos_emb": ("rope", "npu_rotary_mul", "ended the process (signal 9"),
    "hangs:npu_swiglu": ("swiglu", kernels.PLAIN, "hung for 8 s"),
    "raises:npu_scatter_pa_kv_cache": ("kv_write", "npu_scatter_nd_update_", "raised RuntimeError"),
    "wrong:npu_moe_gating_top_k_softmax": ("gating", "npu_moe_gating_top_k_softmax_v2", "disagrees"),
    "wrong:npu_add_rms_norm": ("add_rms_norm", kernels.PLAIN, "disagrees"),
    "late_update_hangs": ("graph_update", kernels.UPDATE_BEFORE_REPLAY, "hung for 8 s"),
}


def test_each_planted_fault_is_caught_once_and_the_output_stays_right(
    npu_llm, moe_128, caplog, monkeypatch, real_child
):
    monkeypatch.setenv(self_check.TIMEOUT_VARIABLE, "8")
    with planted(*FAULTS):
        llm = npu_llm(lookahead=TREES)
        assert_right_output(llm, moe_128[1])
    messages = {message.partition(":")[0]: message for message in warnings(caplog)}
    assert len(messages) == len(warnings(caplog)) == len(FAULTS)
    for operator, replacement, cause in FAULTS.values():
        assert executor_of(llm).backend.kernels[operator] == replacement
        assert cause in messages[operator] and "torch_npu 2.13.0" in messages[operator]


@pytest.mark.parametrize("fault", ["slot_major", "mask_past_512", "late_update_ignored"])
def test_unchecked_those_faults_garble_the_output(npu_llm, moe_128, fault):
    with planted(fault), pytest.raises(AssertionError):
        assert_right_output(npu_llm(lookahead=TREES, self_check="off"), moe_128[1])


def test_a_faulty_merge_of_split_keys_is_caught_only_by_the_long_probes(
    target, tmp_path, monkeypatch, caplog
):
    model = write_steady(tmp_path, head_dim=128, num_hidden_layers=1, max_position_embeddings=4096)

    def assert_right(**options):
        llm = LLM(tmp_path, dtype="float16", lookahead=None, max_num_seqs=1, **options)
        (result,) = llm.generate([random_prompt(2100)], greedy(3))
        TARGETS["npu"][0].assert_logits_close(result.outputs[0].logits, reference_logits(model, result))

    with planted("split_kv_unweighted"):
        assert_right()
        assert [text.partition(":")[0] for text in warnings(caplog)] == ["causal_attention", "tree_attention"]
        with pytest.raises(AssertionError):
            assert_right(self_check="off")
        monkeypatch.setattr(probes, "LONG_STEPS", ([(2000, 1)], [(2000, 6)]))
        shapes = dataclasses.replace(kernels.QWEN3_30B, heads=2, kv_heads=1)
        for operator in ("causal_attention", "tree_attention"):
            assert problem_of(target.backend(), shapes, operator, kernels.VENDOR_KERNELS[operator][0]) is None


@pytest.mark.parametrize(
    ("head_size", "check", "layout"), [(64, "strict", "TND"), (96, "strict", "BSND"), (64, "off", "BSND")]
)
def test_tnd_at_an_undocumented_head_size_is_used_only_if_it_passed(
    tmp_path, caplog, head_size, check, layout
):
    """The simulated CANN takes 64 and refuses 96. That refusal is no fault, even when strict."""
    model = write_steady(tmp_path, head_dim=head_size, num_hidden_layers=1)
    llm = LLM(tmp_path, dtype="float16", lookahead=None, max_num_seqs=4, self_check=check)
    with record() as seen:
        assert_right_output(llm, model)
    assert {call.kwargs["input_layout"] for call in seen.calls if "attention" in call.name} == {layout}
    assert executor_of(llm).traits.replays and not warnings(caplog)


def test_the_verdict_is_kept_for_its_setup_and_strict_raises(npu_llm, moe_128, monkeypatch):
    with planted("slot_major:npu_moe_token_unpermute", "wrong:npu_grouped_matmul"):
        with pytest.raises(DeviceError, match="finalize: npu_moe_token_unpermute disagrees"):
            npu_llm(self_check="strict")
        monkeypatch.setattr(self_check, "run_trials", lambda setup: pytest.fail("checked again"))
        llm = npu_llm()
        assert executor_of(llm).backend.kernels["finalize"] == "npu_moe_finalize_routing"
        assert not executor_of(llm).traits.replays  # the plain grouped matmul waits for the device
        assert_right_output(llm, moe_128[1])
    with pytest.raises(pytest.fail.Exception):
        npu_llm(dtype="bfloat16")
    monkeypatch.setattr("ascend_llm.backends.ascend.device.versions", lambda: {"cann": "99"})
    with pytest.raises(pytest.fail.Exception):
        npu_llm()


@pytest.mark.parametrize("source", ["ascend/ops/moe.py", "ascend/check/probes.py", "torch_ops/moe.py"])
def test_a_kept_verdict_is_dropped_when_the_code_changes(tmp_path, monkeypatch, source):
    copy = shutil.copytree(self_check.BACKENDS_FOLDER, tmp_path / "backends")
    monkeypatch.setattr(self_check, "BACKENDS_FOLDER", copy)
    setup = self_check.Setup(0, "Ascend910B3", {}, "float16", kernels.QWEN3_30B, {})
    setup.cached_result().write({"swiglu": {"npu_swiglu": None}})
    assert setup.cached_result().read()
    (copy / source).write_text((copy / source).read_text() + "\n")
    assert setup.cached_result().read() is None


@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend910_9391"])
def test_other_chips_give_the_text_of_the_cpu(moe_128, chip):
    (expected,) = LLM(moe_128[0], backend="cpu").generate(
        "hello", SamplingParams(temperature=0, max_tokens=6)
    )
    arguments = ["--raw", "--max-tokens", 6, "--lookahead", "2,3,2"]
    run = run_cli(
        "generate",
        moe_128[0],
        "hello",
        *arguments,
        *["--dtype", "float16"] * ("910" in chip),
        NPU_SIM_SOC=chip,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout == expected.outputs[0].text + "\n" and "[ascend:" in run.stderr
    assert ("instead" in run.stderr) == ("310" in chip)
