"""What a benchmark finds. These fields are also the JSON format."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float
    samples: list[float]

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        samples = list(values)
        return cls(statistics.median(samples), min(samples), max(samples), samples)

    def __str__(self) -> str:
        digits = 3
        if self.median >= 10:
            digits = 1 if self.median < 200 else 0
        median, low, high = (f"{value:,.{digits}f}" for value in (self.median, self.low, self.high))
        return median if len(self.samples) == 1 else f"{median} ({low} to {high})"


@dataclass(frozen=True)
class Case:
    batch_size: int
    prompt_length: int
    output_length: int

    def __str__(self) -> str:
        return f"Batch {self.batch_size}, prompt {self.prompt_length}, output {self.output_length}"


@dataclass(frozen=True)
class Bandwidth:
    bytes_per_second: float  # the best of `methods`
    methods: dict[str, float]
    buffer_bytes: int


@dataclass(frozen=True)
class OperatorTime:
    name: str
    calls: float
    seconds: float


@dataclass(frozen=True)
class PhaseProfile:
    """Of one decode step, or of the whole prefill."""

    seconds: float  # as generation really runs, with replay
    python_share: float  # of `seconds`
    operators: list[OperatorTime]  # from a pass without replay, the slowest first


@dataclass
class CaseResult:
    case: Case
    prefill_tokens_per_second: Spread
    first_token_seconds: Spread  # of the median request
    decode_tokens_per_second: Spread | None = None  # of all the requests together
    decode_step_seconds: Spread | None = None
    # On several devices, these and the bandwidth are not measured.
    peak_memory_bytes: int | None = None
    step_bytes: int | None = None  # weights and KV cache that a decode step reads
    bandwidth_share: float | None = None
    profile: dict[str, PhaseProfile] | None = None  # "prefill" and "decode"

    def set_against(self, bandwidth: Bandwidth) -> None:
        if self.step_bytes and self.decode_step_seconds:
            rate = self.step_bytes / self.decode_step_seconds.median
            self.bandwidth_share = rate / bandwidth.bytes_per_second


@dataclass(frozen=True)
class Report:
    model: str
    random_weights: bool
    layers: int
    prompts: str  # "text" or "random tokens"
    hardware: dict[str, Any]
    options: dict[str, Any]
    load_seconds: float
    bandwidth: Bandwidth | None
    cases: list[CaseResult]
    trace: str | None
    ascend_llm: str
    version: int = FORMAT_VERSION
