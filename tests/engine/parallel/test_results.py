import pytest
import torch

from ascend_llm import LLM, InvalidInputError, KVCache, LookaheadConfig
from tests.engine.checks import assert_same_bits, greedy, one_by_one
from tests.engine.parallel.jobs import PARAMS, PROMPTS, assert_gone, workers_of
from tests.engine.test_lookahead import accepted
from tests.insides import executor_of, watch_plans
from tests.models.alibaba import write_qwen1
from tests.steady import write_steady
from tests.tiny import reference_logits, write_tiny

TREES = LookaheadConfig(2, 3, 2)
# 11 experts and a width of 50 divide by nothing here, and with 2 for a token most ranks get no row.
MOE = {
    "num_attention_heads": 8,
    "num_experts": 11,
    "moe_intermediate_size": 50,
    "mlp_only_layers": [1],
    "num_hidden_layers": 3,
}
FOUR_KEY_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 12}
MODELS = {
    "moe": lambda folder: write_tiny(folder, **MOE),
    "fused moe": lambda folder: write_tiny(folder, save={"save_original_format": False}, **MOE),
    "qwen1": lambda folder: write_qwen1(folder, hidden_size=128, num_attention_heads=8, kv_channels=16),
    "qwen3.5 moe": lambda folder: write_tiny(folder, "qwen3_5_moe_text", **FOUR_KEY_HEADS),
    "qwen3-next": lambda folder: write_tiny(folder, "qwen3_next", mlp_only_layers=[0], **FOUR_KEY_HEADS),
    "glm5": lambda folder: write_tiny(folder, "glm_moe_dsa"),
    "deepseek": lambda folder: write_tiny(folder, "deepseek_v3"),
    "tied, biases": lambda folder: write_tiny(
        folder, "llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    ),
}


def assert_close(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert result.outputs[0].token_ids == other.outputs[0].token_ids
        assert (result.outputs[0].logits - other.outputs[0].logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("model", "ranks", "experts", "backend"),
    [
        *[("moe", ranks, experts, "cpu") for ranks in (2, 8) for experts in (False, True)],
        ("fused moe", 4, False, "cpu"),
        ("fused moe", 4, True, "reference"),
        *[("qwen1", ranks, False, "cpu") for ranks in (2, 4, 8)],
        ("qwen3.5 moe", 4, True, "cpu"),
        ("qwen3-next", 2, False, "reference"),
        ("glm5", 4, True, "cpu"),
        ("deepseek", 2, False, "reference"),
        ("tied, biases", 2, False, "reference"),
    ],
)
def test_ranks_agree_with_one(tmp_path, model, ranks, experts, backend):
    MODELS[model](tmp_path)
    options = {"backend": backend, "dtype": "float32", "max_num_batched_tokens": 64, "lookahead": TREES}
    expected = LLM(tmp_path, **options).generate(PROMPTS, PARAMS)
    with LLM(tmp_path, tensor_parallel_size=ranks, enable_expert_parallel=experts, **options) as llm:
        results, workers = llm.generate(PROMPTS, PARAMS), workers_of(llm)
        assert_close(results, expected)
        assert accepted(results) > 0
        if backend == "cpu" and ranks == 4:
            assert_same_bits(results, one_by_one(llm, PROMPTS, PARAMS))
    assert_gone(workers)


@pytest.fixture(scope="module")
def pair(tiny_moe):
    with LLM(tiny_moe[0], backend="cpu", tensor_parallel_size=2) as llm:
        yield llm


def test_streams_sampling_and_forward_work_in_parallel(pair, plain, tiny_moe):
    params = greedy(9, temperature=0.8, seed=1, top_p=0.9)
    assert_close([list(pair.stream("hello", params))[-1].result], plain.generate("hello", params))
    tokens, cache = torch.tensor([PROMPTS[1]["prompt_token_ids"]]), KVCache()
    logits = torch.cat([pair.forward(part, caches=cache) for part in tokens.split(20, 1)], 1)
    assert (logits - tiny_moe[1](tokens).logits).abs().max() < 1e-4


def test_a_step_has_two_collectives_a_layer_and_two_for_the_vocabulary(pair):
    workers = executor_of(pair).workers
    before = workers.call("collectives")
    pair.generate("hi", greedy(5, lookahead=None))
    assert [new - old for old, new in zip(before, workers.call("collectives"), strict=True)] == [
        5 * (2 * 2 + 2)
    ] * 2


def test_nothing_listens_beyond_loopback(pair):
    sockets = [entry for worker in workers_of(pair) for entry in worker.net_connections("inet")]
    assert sockets and {entry.laddr.ip for entry in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, r"Use one of \[1, 2, 4\]"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({"tensor_parallel_size": 2, "device_map": {"cpu": 1}}, "not both"),
        ({"device_map": {"cpu": 0}}, "no device a share"),
        ({"device_map": {"cpu": -1}}, "share of cpu"),
        ({"device_map": "auto"}, "device_map must be like"),
        ({"device_map": {"cuda:99": 1, "cpu": 1}}, "cuda:99 cannot be used"),
    ],
)
def test_a_bad_split_is_refused_before_any_worker_starts(tiny_moe, monkeypatch, options, message):
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("a worker was started"))
    with pytest.raises(InvalidInputError, match=message):
        LLM(tiny_moe[0], backend="cpu", **options)


@pytest.mark.npu
@pytest.mark.parametrize("experts", [False, True], ids=["tensor", "expert"])
def test_two_npus_agree_with_transformers_with_collectives_inside_graphs(
    tmp_path, two_npus, caplog, monkeypatch, experts
):
    model = write_steady(tmp_path, head_dim=128, num_experts=11)
    options = {"dtype": "float16", "lookahead": TREES, "self_check": "strict", "max_num_seqs": 8}
    with (
        caplog.at_level("INFO"),
        LLM(tmp_path, tensor_parallel_size=2, enable_expert_parallel=experts, **options) as llm,
    ):
        results, plans = llm.generate(PROMPTS, PARAMS), watch_plans(monkeypatch, llm)
        # A request that keeps its logits waits for each step, and the others run ahead.
        stops = llm.generate(PROMPTS[0], greedy(5))[0].outputs[0].token_ids[-1:]
        waiting, ahead = (
            llm.generate(PROMPTS, greedy(8, lookahead=None, stop_token_ids=stops, output_logits=keeps_logits))
            for keeps_logits in (True, False)
        )
        assert executor_of(llm).traits.uses_graphs and any(plan.follows for plan in plans)
    for result in results:
        assert (result.outputs[0].logits - reference_logits(model, result)).abs().max() < 3e-2
    assert [each.outputs[0].token_ids for each in ahead] == [each.outputs[0].token_ids for each in waiting]
    assert "HCCL_OP_EXPANSION_MODE=AIV" in caplog.text
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.simulator
def test_collectives_that_fail_their_trials_are_not_used(steady_moe, two_npus, tmp_path, monkeypatch, caplog):
    settings = {
        "ASCEND_LLM_CACHE": str(tmp_path),
        "NPU_SIM_FAULTS": "aiv_hangs_beside_attention,all_gather_wrong,replay_wrong",
        "ASCEND_LLM_STEP_TIMEOUT": "8",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with LLM(steady_moe[0], dtype="float16", tensor_parallel_size=2, lookahead=None, self_check="off") as llm:
        (result,) = llm.generate(PROMPTS[1], greedy(4))
    assert (result.outputs[0].logits - reference_logits(steady_moe[1], result)).abs().max() < 3e-2
    for warning in ("AIV failed its trial", "stalled", "all-gather failed its trial", "Graph replay is off"):
        assert warning in caplog.text
