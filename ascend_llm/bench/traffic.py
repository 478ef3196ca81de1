"""Counts the bytes that a decode step must read."""

from collections import defaultdict
from unittest.mock import patch

import torch
from torch import Tensor

from ascend_llm.api.llm import LLM
from ascend_llm.bench.internals import decoder_of, traits_of
from ascend_llm.bench.timing import TimedBatch
from ascend_llm.models.sizes import weight_bytes


def step_bytes(llm: LLM, run: TimedBatch) -> int | None:
    """The mean over the run's decode steps. None if drafts reached experts, which is not recorded."""
    decoder, last = decoder_of(llm), run.results[-1]
    moe, experts = decoder.config.moe, 0.0
    if moe:
        if any(result.metrics.draft_tokens for result in run.results):
            return None
        experts = moe.top_k if len(run.results) == 1 else experts_in_use(llm, run)
    context = len(last.prompt_token_ids) + len(last.outputs[0].token_ids) / 2
    sizes = weight_bytes(decoder.layout, decoder.backend.dtype.itemsize, formats=decoder.backend.formats)
    weights = sizes.read_in_a_step(experts / moe.num_experts if moe else 0)
    kept = traits_of(llm).cache_bytes
    return round(weights + len(run.results) * (context * kept.token + kept.state))


def experts_in_use(llm: LLM, run: TimedBatch) -> float:
    """Distinct experts in a layer in a step. Replay hides the routing, so the same tokens are run again."""
    decoder, steps = decoder_of(llm), run.timed.steps
    chunks: defaultdict[str, list[Tensor]] = defaultdict(list)

    def observe(name: str, tensor: Tensor) -> None:
        if name.endswith("moe.topk_idx"):
            chunks[name].append(tensor.to("cpu", copy=True))

    routes, forward = [], decoder.forward
    with patch.object(decoder, "forward", lambda step, caches, *_: forward(step, caches, observe)):
        for result in run.results:
            chunks.clear()
            llm.forward([result.prompt_token_ids + result.outputs[0].token_ids[:steps]], last_only=True)
            routes.append(torch.stack([torch.cat(layer)[-steps:] for layer in chunks.values()]))
    chosen = torch.cat(routes, -1).sort().values  # [layers, steps, requests * top_k]
    # In a sorted row, each change of value is one more expert.
    return 1 + (chosen.diff() != 0).sum(-1).float().mean().item()
