"""The rounding error of hybrid Qwen layers with random weights, as the mean relative error of the logits.

layers: One layer of each kind at Qwen3.6-27B's dimensions, in bfloat16, against transformers in float32.
drift:  One gated delta layer with that model's heads, whose half-lives run from 1 to 10,000 tokens. All is
        float32 but the state, which is rounded to bfloat16 after each step, as the vendor's operators do.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ascend_llm import LLM
from benchmarks.measuring import DATA, Report, add_parts, at_least, failed, machine
from benchmarks.random_checkpoint import FULL, LINEAR, write_hybrid

CONFIG, VOCAB_SIZE = DATA / "configs/Qwen3.6-27B.json", 2048


def random_tokens(count: int) -> Tensor:
    return torch.randint(VOCAB_SIZE, (1, count), generator=torch.Generator().manual_seed(0))


def our_logits(folder: Path, tokens: Tensor, **options: object) -> Tensor:
    with LLM(
        folder, skip_tokenizer_init=True, lookahead=None, max_model_len=tokens.numel() + 1, **options
    ) as llm:
        return llm.forward(tokens)[0]


def error(logits: Tensor, exact: Tensor) -> float:
    return float(((logits.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).mean())


@torch.inference_mode()
def layers(parent: Path, options: argparse.Namespace) -> Report:
    from transformers import AutoModelForCausalLM

    report, tokens = {}, random_tokens(options.layer_tokens)
    for kind in (LINEAR, FULL):
        folder = write_hybrid(CONFIG, parent / kind, [kind], vocab_size=VOCAB_SIZE)
        exact, theirs = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(tokens, use_cache=False).logits[0]
            for dtype in (torch.float32, torch.bfloat16)
        )
        report[kind] = {"transformers": error(theirs, exact)}
        for backend in ("cpu", "reference"):
            report[kind][backend] = error(
                our_logits(folder, tokens, backend=backend, dtype="bfloat16"), exact
            )
        print(f"  {kind}: {report[kind]}", flush=True)
    checks = {kind: errors["cpu"] <= errors["transformers"] for kind, errors in report.items()}
    return report | {"failed_checks": failed(checks)}


def drift(parent: Path, options: argparse.Namespace) -> Report:
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 512, "intermediate_size": 16}
    folder, tokens = (
        write_hybrid(CONFIG, parent / "drift", [LINEAR], **sizes),
        random_tokens(options.drift_tokens),
    )
    exact, eighth = our_logits(folder, tokens, backend="reference", dtype="float32"), tokens.numel() // 8
    narrow_state = {"dtype": "float32", "mamba_ssm_cache_dtype": "bfloat16", "max_num_seqs": 1}
    report = {}
    for name, settings in {
        "state rounded after each token": narrow_state | {"max_num_batched_tokens": 1},
        "state rounded after 64 tokens": narrow_state | {"max_num_batched_tokens": 64},
        "for scale, all but the state in bfloat16": {"dtype": "bfloat16"},
    }.items():
        logits = our_logits(folder, tokens, backend="reference", **settings)
        first, last = (error(logits[rows], exact[rows]) for rows in (slice(eighth), slice(-eighth, None)))
        report[name] = {"first": first, "last": last}
        print(f"  {name}: {first:.4f} in the first {eighth} tokens, {last:.4f} in the last", flush=True)
    return report


PARTS = {"layers": layers, "drift": drift}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    parser.add_argument("--layer-tokens", type=at_least(1), default=4096)
    parser.add_argument("--drift-tokens", type=at_least(8), default=8000)


def run(options: argparse.Namespace) -> Report:
    print(machine())
    report = {}
    with tempfile.TemporaryDirectory() as parent:
        for name in options.parts:
            report |= PARTS[name](Path(parent), options)
    return report
