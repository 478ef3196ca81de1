"""Taps inside the recurrence, and faults planted there, in bfloat16."""

import dataclasses

import pytest
import torch

from ascend_llm.backends import select
from ascend_llm.backends.step import BLANK
from ascend_llm.compare import compare, trace
from tests.compare.models import CPU, REFERENCE, TOKENS, blamed, compare_on, faults_of
from tests.compare.test_faults import changed_step, interleaved_rope
from tests.tiny import random_prompt, wrap_in_vision_model, write_tiny


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_tiny(folder, "qwen3_5_moe_text", linear_value_head_dim=16, save={"save_original_format": False})
    wrap_in_vision_model(folder)
    return folder


@pytest.fixture
def plant_everywhere(monkeypatch):
    def plant(operation, fault):
        def create_faulty(*arguments, create=select.create_backend, **options):
            backend = create(*arguments, **options)
            right = getattr(backend, operation)
            setattr(backend, operation, lambda *given, **named: fault(backend, right, *given, **named))
            return backend

        monkeypatch.setattr(select, "create_backend", create_faulty)

    return plant


def with_states(change):
    """The operator gets other fields in its `StateStep`."""

    def fault(backend, right, *arguments, **options):
        def changes(step):
            return {"states": dataclasses.replace(step.states, **change(step.states))}

        return right(*arguments[:-1], changed_step(backend.prepare, arguments[-1], changes), **options)

    return fault


def from_the_blank_slot(states):
    return {"runs": states.runs.index_fill(1, torch.tensor([0]), BLANK)}


def as_a_chain(states):
    return {"parents": torch.arange(-1, len(states.parents) - 1, dtype=torch.int32)}


def with_tokens(**changes):
    def fault(backend, right, tokens, *rest, **options):
        changed = {name: change(getattr(tokens, name)) for name, change in changes.items()}
        return right(tokens._replace(**changed), *rest, **options)

    return fault


def commit_another_branch(backend, right, cache, commits):
    right(cache, torch.tensor([[*commits[0, :2], 3, 2, 4, 7]], dtype=torch.int32))


def transposing(backend, right, tokens, cache, step, **options):
    results = right(tokens, cache, step, **options)
    cache.matrices.copy_(cache.matrices.mT.clone())
    return results


def partly_interleaved(backend, right, query, key, step):
    turned = interleaved_rope(right, query[..., :16], key[..., :16], step)
    return tuple(torch.cat([start, x[..., 16:]], -1) for start, x in zip(turned, (query, key), strict=True))


def without_offset(backend, right, weight, wide=False):
    return right(weight - 1 if wide and weight.shape == (96,) else weight, wide=wide)


# name: the operation, its fault, the first tap to be named, and words of the likely cause
FAULTS = {
    "state lost": ("delta_rule", with_states(from_the_blank_slot), "0.delta.update", "state is not carried"),
    "window lost": ("convolve", with_states(from_the_blank_slot), "0.delta.q_conv", "window is not carried"),
    "tree as a chain": (
        "delta_rule",
        with_states(as_a_chain),
        "0.delta.update",
        "as if the tree were a chain",
    ),
    "no commit": ("commit_drafts", lambda *_: None, "0.delta.q_conv", "lacks the accepted drafts"),
    "wrong branch": ("commit_drafts", commit_another_branch, "0.delta.q_conv", "keeps rejected drafts"),
    "taps reversed": (
        "convolve",
        lambda _, f, x, w, *rest: f(x, w.flip(1), *rest),
        "0.delta.q_conv",
        "reverse",
    ),
    "no decay": ("delta_rule", with_tokens(log_decay=torch.zeros_like), "0.delta.update", "does not decay"),
    "no beta": ("delta_rule", with_tokens(beta=torch.ones_like), "0.delta.update", "not multiplied by beta"),
    "query scale": (
        "delta_rule",
        with_tokens(query=lambda q: 4 * q),
        "0.delta.context",
        "times what it should",
    ),
    "sigmoid gate": ("apply_gate", lambda _, f, *x, silu: f(*x, silu=False), "0.delta.gated", "is a sigmoid"),
    "silu gate": ("apply_gate", lambda _, f, *x, silu: f(*x, silu=True), "1.attn.gated", "is a SiLU"),
    "rope pairing": ("rope", partly_interleaved, "1.attn.q_rope", "interleaved"),
    "norm offset": ("load_vector", without_offset, "0.attn_norm", "not by 1 + weight"),
    "routed sum": ("finalize", lambda _, f, *x: f(*x) * 1.05, "0.moe.routed", "times what it should"),
    "state transposed": ("delta_rule", transposing, "0.delta.update", "transposed"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_located_and_explained(hybrid, plant_everywhere, name):
    operation, fault, tap, words = FAULTS[name]
    plant_everywhere(operation, fault)
    report = compare_on(REFERENCE if name == "state transposed" else CPU, hybrid)
    assert report.first_divergence == f"layers.{tap}"
    assert words in report.cause


def test_a_fault_in_the_state_is_found_against_transformers_too(hybrid, plant_everywhere):
    plant_everywhere(*FAULTS["tree as a chain"][:2])
    report = compare_on(CPU, hybrid, reference="transformers")
    assert faults_of(report) == [
        f"layers.{i}.delta.{stage}" for i in (0, 2) for stage in ("update", "context")
    ]


@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 1), ("bfloat16", 140), ("float16", 20)])
def test_rounding_raises_no_alarm(target, hybrid, dtype, length):
    compare_on(
        target, hybrid, token_ids=random_prompt(length)["prompt_token_ids"], dtype=dtype
    ).assert_passed()


def test_a_trace_holds_the_recurrence_and_serves_as_a_reference(hybrid, tmp_path):
    folder = trace(hybrid, tmp_path, token_ids=TOKENS, backend="reference", dtype="float32")
    compare(hybrid, reference=folder, backend="cpu", dtype="bfloat16").assert_passed()


def test_the_rank_with_a_faulty_recurrence_is_named(hybrid, in_threads):
    def forget(backend):
        right, fault = backend.delta_rule, FAULTS["no decay"][1]
        backend.delta_rule = lambda *given, **named: fault(backend, right, *given, **named)

    in_threads(forget)
    report = compare_on(CPU, hybrid, tensor_parallel_size=2)
    assert blamed(report) == {f"layers.{i}.delta.{s}": [1] for i in (0, 2) for s in ("update", "context")}
