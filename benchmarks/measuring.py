"""What the benchmark scripts share."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

from ascend_llm import _C
from ascend_llm.util import host

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def machine() -> str:
    return f"{host.cpu_name()}, {_C.instruction_sets()[0]}, {host.default_threads()} threads"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def spread(values: Sequence[float]) -> str:
    """The median, then the range."""
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def random_prompt(length: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(100, 20_000), k=length)}
