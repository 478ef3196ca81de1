"""Faults planted in layer 1 of the tested backend, in bfloat16, where rounding is at its largest."""

import dataclasses
import itertools

import pytest
import torch

from tests.compare.models import CPU, REFERENCE, compare_on, faults_of, taps_of


def swap_experts(first, second):
    def fault(load, count, experts):
        experts = list(experts)
        if count > 1 and len(experts[0]) == 2:  # the gate and up stack
            experts[first], experts[second] = experts[second], experts[first]
        return load(count, experts)

    return fault


def swap_gate_and_up(load, count, experts):
    return load(count, (parts[::-1] if count > 1 else parts for parts in experts))


def transpose_square(load, parts, bias=None):
    is_square = len(parts) == 1 and parts[0].shape[0] == parts[0].shape[1]
    return load([parts[0].T.contiguous()] if is_square else parts, bias)


def slot_major_index(route, x, ids, *rest):
    rows, index, counts = route(x, ids, *rest)
    return rows, index.view(ids.shape).T.flatten(), counts


def scatter_index(route, x, ids, *rest):
    rows, index, counts = route(x, ids, *rest)
    return rows, index.cpu().argsort().to(index), counts


def index_out_of_range(route, x, ids, *rest):
    rows, index, counts = route(x, ids, *rest)
    return rows, index + 1, counts


def running_sums(route, x, ids, *rest):
    rows, index, counts = route(x, ids, *rest)
    return rows, index, counts.cumsum(0)


def counts_read_as_running_sums(multiply, x, experts, counts):
    ends = counts.cpu().cummax(0).values
    sizes = ends.diff(prepend=ends.new_zeros(1))
    sizes[-1] += len(x) - ends[-1]
    out = multiply(x, experts, sizes.to(counts.device))
    out[int(ends[-1]) :] = 0
    return out


def finalize_slot_major(finalize, rows, index, weights, *_):
    return finalize(rows, index.view(weights.shape[::-1]).T.flatten(), weights, None)


def interleaved_rope(rope, query, key, step):
    def to_halves(x):
        return torch.cat([x[..., ::2], x[..., 1::2]], -1)

    return tuple(
        torch.stack(x.chunk(2, -1), -1).flatten(-2) for x in rope(to_halves(query), to_halves(key), step)
    )


def changed_step(backend_call, prepared, change):
    step = getattr(prepared, "step", prepared)
    return backend_call.__self__.prepare(dataclasses.replace(step, **change(step)))


def kv_slot_off_by_one(write, key, value, cache, step):
    write(key, value, cache, changed_step(write, step, lambda step: {"slots": step.slots + 1}))


def leaking_tree_mask(attend, query, cache, step, scale):
    def causal(step):
        words = torch.tensor([[2 ** (row + 1) - 1] for row in range(7)], dtype=torch.int32)
        return {} if step.tree_mask is None else {"tree_mask": words.to(step.tree_mask.device)}

    return attend(query, cache, changed_step(attend, step, causal), scale)


def one_nan(swiglu, gate_up):
    out = swiglu(gate_up)
    if len(out) > 30:  # the prompt's step
        out[5, 7] = torch.nan
    return out


def wrong_experts(gating, logits, top_k, renormalize):
    weights, ids = gating(logits, top_k, renormalize)
    return weights, (ids + 1) % logits.shape[1]


def raises(*_):
    raise RuntimeError("error code is 561103")


# name: the operation, its fault, the stage to be named, and words of the likely cause
FAULTS = {
    "two experts swapped": ("load_experts", swap_experts(2, 9), "moe.gate_up", "Experts 2 and 9 are swapped"),
    "gate and up swapped": ("load_experts", swap_gate_and_up, "moe.gate_up", "gate and up"),
    "swiglu swapped": (
        "swiglu",
        lambda f, x: f(torch.cat(x.chunk(2, 1)[::-1], 1)),
        "moe.act",
        "SwiGLU has gate",
    ),
    "transposed square": ("load_matrix", transpose_square, "attn.out", "o_proj.weight is transposed"),
    "no renormalising": ("gating", lambda f, x, k, _: f(x, k, False), "moe.topk_w", "not renormalised"),
    "wrong experts": ("gating", wrong_experts, "moe.topk_idx", "no near-tie"),
    "slot-major index": ("init_routing", slot_major_index, "moe.row_idx", "gather, slot-major"),
    "scatter index": ("init_routing", scatter_index, "moe.row_idx", "scatter, token-major"),
    "index out of range": ("init_routing", index_out_of_range, "moe.row_idx", "1 out of range"),
    "running sums written": ("init_routing", running_sums, "moe.counts", "are running sums"),
    "running sums read": ("grouped_matmul", counts_read_as_running_sums, "moe.gate_up", "as running sums"),
    "finalize slot-major": ("finalize", finalize_slot_major, "moe.out", "as gather, slot-major"),
    "rope pairing": ("rope", interleaved_rope, "attn.q_rope", "interleaved"),
    "epsilon": ("add_rms_norm", lambda f, *arguments: f(*arguments[:4], 0.1), "attn_norm", "about 1.0e-01"),
    "kv slot off by one": ("write_kv", kv_slot_off_by_one, "attn.context", "off by one"),
    "leaking tree mask": ("attention", leaking_tree_mask, "attn.context", "tree mask leaks"),
    "branch not moved": ("move_kv", lambda *_: None, "attn.context", "not moved"),
    "score scale": (
        "attention",
        lambda f, q, cache, step, _: f(q, cache, step, 1.0),
        "attn.context",
        "scaled by 1,",
    ),
    "one NaN": ("swiglu", one_nan, "moe.act", "has 1 NaN"),
    "3% too large": ("finalize", lambda f, *arguments: f(*arguments) * 1.03, "moe.out", "1.03 times"),
    "an operator raises": ("swiglu", raises, "moe.act", "RuntimeError: error code is 561103"),
}


def plant_named(plant, name, layer=1):
    plant(*FAULTS[name][:2], layer)


def check_located(target, model, plant, name):
    plant_named(plant, name)
    report = compare_on(target, model)
    stage, words = FAULTS[name][2:]
    assert not report.passed
    assert report.first_divergence == f"layers.1.{stage}"
    assert words in report.cause


@pytest.mark.parametrize("host", [CPU, REFERENCE], ids=lambda host: host.name)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_located_and_explained(host, model, plant, name):
    check_located(host, model, plant, name)


@pytest.mark.npu
@pytest.mark.parametrize("name", ["leaking tree mask", "running sums read", "3% too large"])
def test_a_fault_planted_on_an_npu_is_located_and_explained(target, model, plant, name):
    check_located(target, model, plant, name)


@pytest.mark.parametrize("name", ["3% too large", "one NaN", "wrong experts", "slot-major index"])
def test_the_stages_after_a_fault_are_not_blamed(model, plant, name):
    plant_named(plant, name, layer=0)
    assert faults_of(compare_on(REFERENCE, model)) == [f"layers.0.{FAULTS[name][2]}"]


def test_two_faults_are_both_found(model, plant):
    plant_named(plant, "no renormalising", layer=0)
    plant_named(plant, "one NaN", layer=1)
    report = compare_on(REFERENCE, model)
    assert faults_of(report) == ["layers.0.moe.topk_w", "layers.1.moe.act"]
    assert taps_of(report)["logits"]["verdict"] == "inherited"


def test_an_operator_that_is_right_only_at_first_shows_in_the_accumulated_error(model, plant):
    calls = itertools.count()
    plant("swiglu", lambda swiglu, x: swiglu(x) * (1 if next(calls) < 4 else 2))  # the isolated run's 4 steps
    report = compare_on(CPU, model)
    assert faults_of(report) == ["layers.1.moe.act"] and "not repeatable" in report.cause


def test_a_fault_names_its_phase(model, plant):
    plant_named(plant, "leaking tree mask")
    assert taps_of(compare_on(REFERENCE, model))["layers.1.attn.context"]["phases"] == ["tree"]


def test_the_customary_fixed_tolerance_misses_3_percent_and_a_tighter_one_does_not(model, plant):
    plant_named(plant, "3% too large")
    assert compare_on(REFERENCE, model, tolerance=5e-2).passed
    assert compare_on(REFERENCE, model, tolerance=2e-2).first_divergence == "layers.1.moe.out"


def test_a_fixed_tolerance_never_passes_a_nan(model, plant):
    plant_named(plant, "one NaN")
    assert compare_on(REFERENCE, model, tolerance=1e9).first_divergence == "layers.1.moe.act"


def test_swapped_experts_are_found_even_if_no_token_chose_them(model, plant):
    load = compare_on(REFERENCE, model, token_ids=[7], layer=0).to_dict()["routing"][0]["load"]
    idle = [expert for expert, tokens in enumerate(load) if not tokens][:2]
    plant("load_experts", swap_experts(*idle), layer=0)
    report = compare_on(REFERENCE, model, token_ids=[7], layer=0)
    assert faults_of(report) == ["layers.0.moe.gate_up"]
    assert taps_of(report)["layers.0.moe.gate_up"]["experts"] == idle


def test_float32_shows_an_epsilon_of_1e_5_for_1e_6(model, plant):
    plant("rms_norm", lambda norm, x, weight, *_: norm(x, weight, 1e-5), layer=0)
    report = compare_on(CPU, model, dtype="float32")
    assert report.first_divergence == "layers.0.attn_norm"
    assert "about 1.0e-05" in report.cause


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        ("slot_major", "moe.out"),
        ("wrong:npu_swiglu", "moe.act"),
        ("wrong:npu_rms_norm", "attn_norm"),
        ("raises:npu_grouped_matmul", "moe.gate_up"),
    ],
)
def test_a_faulty_vendor_operator_is_shown_and_not_replaced(target, model, fault, stage):
    from tests.npu_sim import planted

    with planted(fault):
        assert compare_on(target, model, layer=0).first_divergence == f"layers.0.{stage}"


@pytest.mark.simulator
def test_the_manual_finalize_avoids_a_faulty_one(target, model):
    from tests.npu_sim import planted

    with planted("slot_major"):
        compare_on(target, model, layer=0, manual_finalize=True).assert_passed()
