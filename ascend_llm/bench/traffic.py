"""Counts the bytes that a decode step must read."""

from collections import defaultdict

import torch
from torch import Tensor

from ascend_llm.bench.internals import decoder_of, replaced, traits_of
from ascend_llm.bench.timing import Run
from ascend_llm.llm import LLM
from ascend_llm.models.config import ModelConfig


def weights_read(config: ModelConfig, experts_in_use: float) -> float:
    """In numbers, not bytes. Norms, biases and the embedding's rows are left out: they are under 0.1%."""
    rows = config.vocab_size
    for layer in range(config.num_layers):
        rows += 2 * (config.num_heads + config.num_kv_heads) * config.head_size
        moe = config.moe_in(layer)
        rows += moe.num_experts if moe else 3 * config.mlp_size
    expert_rows = 3 * config.moe.expert_size * len(config.moe.layers) if config.moe else 0
    return (rows + expert_rows * experts_in_use) * config.hidden_size


def step_bytes(llm: LLM, run: Run) -> int | None:
    """The mean over the run's decode steps. None if drafts reached experts, which is not recorded."""
    decoder, last = decoder_of(llm), run.results[-1]
    moe, experts = decoder.config.moe, 0.0
    if moe and moe.layers:
        if any(result.metrics.draft_tokens for result in run.results):
            return None
        experts = moe.top_k if len(run.results) == 1 else experts_in_use(llm, run)
    context = len(last.prompt_token_ids) + len(last.outputs[0].token_ids) / 2
    weights = weights_read(decoder.config, experts) * decoder.backend.dtype.itemsize
    return round(weights + len(run.results) * context * traits_of(llm).kv_bytes_per_token)


def experts_in_use(llm: LLM, run: Run) -> float:
    """Distinct experts in a layer in a step. Replay hides the routing, so the same tokens are run again."""
    decoder, steps = decoder_of(llm), run.results[-1].metrics.steps
    chunks: defaultdict[str, list[Tensor]] = defaultdict(list)

    def observe(name: str, tensor: Tensor) -> None:
        if name.endswith("moe.topk_idx"):
            chunks[name].append(tensor.to("cpu", copy=True))

    routes, forward = [], decoder.forward
    with replaced(decoder, "forward", lambda step, caches, observer=None: forward(step, caches, observe)):
        for result in run.results:
            chunks.clear()
            llm.forward([result.prompt_token_ids + result.outputs[0].token_ids[:steps]], last_only=True)
            routes.append(torch.stack([torch.cat(layer)[-steps:] for layer in chunks.values()]))
    chosen = torch.cat(routes, -1).sort().values  # [layers, steps, requests * top_k]
    return 1 + (chosen.diff() != 0).sum(-1).float().mean().item()
