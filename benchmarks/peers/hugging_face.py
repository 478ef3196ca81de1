"""Times transformers on given tokens."""

import inspect
import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.peers.contest import Timing

LEAST_STEPS = 4


@torch.inference_mode()
def time_run(model: Any, prompts: Sequence[Sequence[int]], steps: int, limit: float = math.inf) -> Timing:
    """A bare greedy loop, which is quicker than `generate`. Decoding ends early after `limit` seconds."""
    inputs, cache = torch.tensor(prompts, device=model.device), None
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    tokens, times = [], [time.perf_counter()]
    while len(tokens) <= steps and (len(tokens) <= LEAST_STEPS or times[-1] - times[1] < limit):
        output = model(inputs, use_cache=True, logits_to_keep=1, **{name: cache})
        inputs, cache = output.logits.argmax(-1), output[name]
        tokens.append(inputs[0].item())  # waits for the device
        times.append(time.perf_counter())
    return Timing(times[1] - times[0], times[-1] - times[1], tokens)
