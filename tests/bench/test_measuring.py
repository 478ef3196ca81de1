"""The counts behind the figures. Nothing here depends on how fast the machine is."""

import numpy as np
import pytest
import torch

from ascend_llm import _C
from ascend_llm.api.llm import LLM
from ascend_llm.bench import memory
from ascend_llm.bench.internals import decoder_of, traits_of
from ascend_llm.bench.profile import Clock, profile_case
from ascend_llm.bench.prompts import PromptSource
from ascend_llm.bench.timing import TimedBatch, run_batch
from ascend_llm.bench.traffic import experts_in_use, step_bytes
from ascend_llm.engine.outputs import RequestMetrics, RequestOutput
from ascend_llm.models.sizes import weight_bytes
from tests.tiny import END, write_tiny

PLAIN = {"lookahead": None, "enable_prefix_caching": False}
SOURCE = PromptSource(END, None)


def numbers_in(model, wanted=lambda name: True):
    return sum(p.numel() for name, p in model.named_parameters() if wanted(name))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe"])
def test_with_every_expert_a_step_reads_every_weight_but_an_untied_embedding(tmp_path, family):
    model = write_tiny(tmp_path, family)
    layout = decoder_of(LLM(tmp_path, **PLAIN)).layout
    expected = numbers_in(model, lambda name: layout.config.tied_embeddings or "embed" not in name)
    assert weight_bytes(layout, 1).read_in_a_step(1) == expected


def test_one_request_reads_its_own_experts_and_its_cache(tiny_moe):
    folder, model = tiny_moe
    llm = LLM(folder, **PLAIN)
    experts = numbers_in(model, lambda name: "experts" in name)
    others = numbers_in(model, lambda name: "experts" not in name and "embed" not in name)
    keys_and_values = 2 * 2 * 2 * 64 * np.mean([11, 12, 13])  # layers, heads, head size, tokens
    expected = 4 * (others + experts * 2 / 16 + keys_and_values)
    assert step_bytes(llm, run_batch(llm, SOURCE.take(1, 10), 4)) == expected


def test_a_batch_counts_the_experts_that_transformers_routes_it_to(tiny_moe):
    folder, model = tiny_moe
    llm = LLM(folder, max_num_batched_tokens=16, **PLAIN)
    run = run_batch(llm, SOURCE.take(4, 20), 4)
    tokens = torch.tensor([r.prompt_token_ids + r.outputs[0].token_ids[:3] for r in run.results])
    routers = model(tokens, output_router_logits=True).router_logits
    chosen = [logits.view(4, 23, -1).topk(2).indices for logits in routers]
    expected = np.mean([len(layer[:, position].unique()) for layer in chosen for position in (20, 21, 22)])
    assert 2 < expected < 8
    assert experts_in_use(llm, run) == pytest.approx(expected)


def test_the_batch_is_full_for_all_of_the_timed_decode(tiny_moe, monkeypatch):
    llm = LLM(tiny_moe[0], max_num_batched_tokens=16, **PLAIN)
    backend, rows = decoder_of(llm).backend, []
    sample = backend.sample
    monkeypatch.setattr(
        backend, "sample", lambda logits, batch: rows.append(len(logits)) or sample(logits, batch)
    )
    run = run_batch(llm, SOURCE.take(4, 30), 5)
    assert rows[0] == 1  # the prompts were read one after another
    assert rows.count(4) == 5 == len(run.results[-1].outputs[0].token_ids)


def test_rates_leave_out_cached_tokens_and_requests_that_have_ended():
    def result(first_token, decode, cached=0):
        return RequestOutput(None, [0] * 100, None, [], RequestMetrics(10, first_token, decode), cached)

    run = TimedBatch([result(1.0, 2.0, cached=40), result(1.5, 4.0), result(2.0, 2.0)])
    assert run.prefill_rate == 260 / 2
    assert run.first_token_seconds == 1.5
    assert run.decode_rate == (0.5 + 1 + 1) * 10 / 2  # the first ran for half of the last one's decode


def test_the_profile_counts_each_operator_and_leaves_the_backend_as_it_was(tiny_moe, target):
    llm, prompts = target.llm(tiny_moe[0], max_model_len=64, **PLAIN), SOURCE.take(2, 12)
    before = run_batch(llm, prompts, 4)
    attributes, kernels = set(vars(decoder_of(llm).backend)), dict(vars(_C.Kernels))
    phases = profile_case(llm, prompts, 4)
    assert list(phases) == ["prefill", "decode"]
    for phase in phases.values():
        calls = {operator.name: operator.calls for operator in phase.operators}
        assert (calls["attention"], calls["logits"], calls["sample"]) == (2, 1, 1)
        assert 0 < phase.python_share < 1
    assert set(vars(decoder_of(llm).backend)) == attributes
    assert dict(vars(_C.Kernels)) == kernels
    assert run_batch(llm, prompts, 4).results[0].outputs == before.results[0].outputs


def test_the_peak_remembers_memory_that_was_freed():
    host, size = torch.device("cpu"), 64 << 20
    memory.reset_peak(host)
    before = memory.peak_bytes(host)
    np.ones(2 * size, np.uint8)
    assert memory.peak_bytes(host) > before + size


def test_a_replayed_step_counts_as_kernel_time_not_as_python(tiny_moe, target):
    llm, prompts = target.llm(tiny_moe[0], max_model_len=64, **PLAIN), SOURCE.take(1, 12)
    run_batch(llm, prompts, 4)
    clock = Clock(decoder_of(llm).backend)
    with clock.running():
        run_batch(llm, prompts, 4)
    outside_operators = clock.kernel_seconds - sum(clock.seconds.values())
    assert (outside_operators > 1e-9) == traits_of(llm).replays
