"""What a comparison finds. The fields' names are the keys of the JSON report, so they stay."""

from dataclasses import dataclass, field
from typing import Literal

from ascend_llm.compare.judge.metrics import Difference, LogitAgreement

# "inherited": the stage is sound or cannot be judged, and its output is off because of an earlier fault.
# "skipped": near-ties in the routing left no token to judge.
Verdict = Literal["ok", "fault", "inherited", "skipped"]
# Of a quantised model to a float one. "altered": near it, as a fine-tune is.
Relation = Literal["same", "altered", "rotated", "unrelated"]


@dataclass
class TapResult:
    name: str
    layer: int | None
    stage: str
    verdict: Verdict = "ok"
    tolerance_used: float = 0.0  # above 1 is a fault
    isolated: Difference | None = None
    accumulated: Difference | None = None
    # The root mean square of the tokens' relative errors, from rounding alone.
    isolated_rounding: float | None = None
    accumulated_rounding: float | None = None
    accumulated_error: float | None = None  # the root mean square of the tokens' errors
    accumulated_tolerance_used: float | None = None
    # Of a fault:
    token: int | None = None  # the worst one
    token_error: float | None = None
    token_rounding: float | None = None
    phases: list[str] = field(default_factory=list)
    experts: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)  # those that differ, if several ran
    cause: str | None = None
    operators: list[str] = field(default_factory=list)  # the vendor's, which computed it
    values_at: list[int] = field(default_factory=list)  # the index of the worst token's worst number
    values: list[float] = field(default_factory=list)  # that one and the next few
    expected_values: list[float] = field(default_factory=list)


@dataclass
class ConditionResult:
    """One way in which an engine was asked, such as "decode" or "batch"."""

    name: str
    verdict: Verdict = "skipped"
    tokens: int = 0  # that were judged
    tolerance_used: float = 0.0
    error: float | None = None  # the root mean square of the logprobs' errors
    rounding: float | None = None  # the same, from rounding alone
    from_position: int | None = None  # if earlier ones are right. It is that of the last token read, from 0
    cause: str | None = None  # or why it was skipped


@dataclass
class Sensitivity:
    """How large an error must be to fail: relative to a tap, or in an engine's logprobs."""

    usual: float
    worst: float
    worst_at: str | None = None  # the tap
    to_see_more: str = ""


@dataclass(frozen=True)
class RoutingResult:
    """Counts of tokens."""

    layer: int
    near_ties: int  # other experts were chosen, among logits that rounding can swap
    faults: int
    accumulated_flips: int  # other experts were chosen from the tested side's own, accumulated input
    slot_mismatches: int  # of tokens * top_k; the order alone is no fault
    load: list[int]  # for each expert
    reference_load: list[int]


@dataclass(frozen=True)
class StackCheck:
    """Some rows of every expert as the backend holds them, against the checkpoint."""

    stored_bytes: int
    values: int
    bit_mismatches: int
    wrong_experts: list[int]
    holds: list[int | None]  # for each wrong one, the expert on disk that it equals
    scales_of: list[int | None]  # or else the expert whose scales it has, with its own int8 values
    corner: list[list[float]]  # of the first wrong expert, or else of expert 0: [sampled inputs, 4]
    corner_on_disk: list[list[float]]
    ranks: list[int] = field(default_factory=list)  # those that hold a wrong expert, if several ran

    def cause(self) -> str | None:
        if not self.wrong_experts:
            return None
        first, other = self.wrong_experts[0], self.holds[0]
        if self.wrong_experts == self.holds[::-1] and len(self.holds) == 2:
            return f"Experts {first} and {other} are swapped in the stacked weights."
        if other is not None:
            return f"Expert {first} computes with expert {other}'s weights ({len(self.holds)} are wrong)."
        if self.wrong_experts == self.scales_of[::-1] and len(self.scales_of) == 2:
            return f"The scales of experts {first} and {self.scales_of[0]} are swapped."
        if self.scales_of[0] is not None:
            return f"Expert {first} has expert {self.scales_of[0]}'s scales ({len(self.holds)} are wrong)."
        return (
            f"For {len(self.holds)} experts, from {first} on, the grouped product does not give the weights "
            "on disk: check the stacked layout, and that operator."
        )


@dataclass(frozen=True)
class MoeDiagnosis:
    """Errors are relative L2 ones."""

    layer: int
    rows: int  # tokens * top_k
    row_index: list[int]
    index_is_permutation: bool
    index_out_of_range: int
    index_convention: str | None
    counts: list[int]
    counts_sum: int
    counts_form: str | None
    row_tokens: list[int | None]  # for each expanded row, the token that it equals in every channel
    missing_pairs: list[tuple[int, int]]  # the (token, expert) whose row is not that token
    plain_expert: int  # the first token's first
    plain_expert_error: float  # the grouped products against plain ones on the weights on disk
    stacks: dict[str, StackCheck]  # by stage
    finalize_error: float  # the backend's against the manual one, which uses the ids alone
    finalize_error_by_reading: dict[str, float]  # the same, with the manual one following the row index
    manual_finalize_error: float | None  # the manual one against the reference
    first_terms: list[tuple[float, float]]  # token 0, channel 0: each slot's value and weight
    first_sum: float  # what the backend made of them


@dataclass(frozen=True)
class BlockLoss:
    """Errors are the root mean square of each token's relative L2 error."""

    name: str  # "attention" or "feed_forward"
    projections: dict[str, str]  # the format of each, or "widened" for experts of mixed formats
    isolated: float  # of its branch, when it is fed the float model's stream and routing
    of_stream: float  # the same error, relative to the stream that the branch has joined
    accumulated: float | None  # of its branch, when the quantised model runs on its own


@dataclass(frozen=True)
class LayerLoss:
    layer: int
    isolated: float  # of the stream after it
    worst_token: int  # by that error: one with huge activations can outweigh all the others
    worst_error: float
    accumulated: float | None
    rerouted: int | None  # tokens that take other experts when the quantised model runs on its own
    blocks: list[BlockLoss]


@dataclass(frozen=True)
class HeadLoss:
    projections: dict[str, str]
    isolated: LogitAgreement


@dataclass(frozen=True)
class Loss:
    """What quantisation costs against the float model. It has no part in the verdict."""

    float_model: str
    tokens: int
    relation: Relation
    notes: list[str]
    layers: list[LayerLoss]  # the worst first; none if the two streams cannot be compared
    head: HeadLoss | None
    logits: LogitAgreement | None


@dataclass
class Findings:
    model: str
    tested: str
    reference: str
    backend: dict[str, object]
    tolerance: float | None  # the fixed one, if any
    token_ids: list[int] = field(default_factory=list)
    phases: dict[str, int] = field(default_factory=dict)  # tokens in each
    notes: list[str] = field(default_factory=list)
    logits: LogitAgreement | None = None
    taps: list[TapResult] = field(default_factory=list)
    routing: list[RoutingResult] = field(default_factory=list)
    moe: list[MoeDiagnosis] = field(default_factory=list)
    loss: Loss | None = None
    conditions: list[ConditionResult] = field(default_factory=list)
    reproduction: str | None = None  # of the first faulty condition
    sensitivity: Sensitivity | None = None

    @property
    def faults(self) -> list[TapResult]:
        return [tap for tap in self.taps if tap.verdict == "fault"]

    @property
    def first_fault(self) -> TapResult | ConditionResult | None:
        results: list[TapResult | ConditionResult] = [*self.taps, *self.conditions]
        return next((result for result in results if result.verdict == "fault"), None)

    @property
    def passed(self) -> bool:
        valued = [tap for tap in self.taps if tap.accumulated] or self.taps
        verdicts = [tap.verdict for tap in valued] + [
            each.verdict for each in self.conditions if each.error is not None
        ]
        return not self.first_fault and "ok" in verdicts

    @property
    def stages(self) -> list[str]:
        """In the order of a forward pass, also where dense and MoE layers alternate."""
        ends = {"output": 1, "final_input": 2, "final_norm": 2, "logits": 2}
        return sorted(dict.fromkeys(tap.stage for tap in self.taps), key=lambda stage: ends.get(stage, 0))
