"""Scores an engine's own tokens with our reference, in float32 and in the engine's data type.

All sequences pass through one layer before the next is read, so the model need not fit in memory.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.compare.engines.probes import Exchange
from ascend_llm.compare.engines.subject import TOP_LOGPROBS, Logprobs
from ascend_llm.compare.judge.metrics import rms
from ascend_llm.compare.judge.rounding import Precision
from ascend_llm.compare.run.arithmetic import EXACT, Quantizer
from ascend_llm.compare.run.widening import LeftOnDisk, WideningBackend, rounds_activations
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.rope import Rope
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.layerwise import HEAD, LayerwiseModel, Prefill

LEAST_LOGPROB = -50.0  # engines cut off the impossible in different ways
HEAD_ROWS = 128  # whose logits are in memory at once


@dataclass
class Row:
    """One prediction, made after reading the token at `position`."""

    exchange: Exchange
    position: int
    token: int  # the next one
    reported: Logprobs
    # From the reference:
    expected: Logprobs
    best: int = 0
    rounding: float = 0.0  # the root mean square of the likeliest tokens' errors in the narrow run
    mass_before: float = 0.0  # of the tokens that are likelier than this one
    mean: float = 0.0  # of a drawn token's logprob, at the request's temperature
    variance: float = 0.0

    @property
    def index(self) -> int:
        """Of the token in the answer. It is negative within the prompt."""
        return self.position + 1 - len(self.exchange.reply.context)

    @property
    def is_decode(self) -> bool:
        return self.index > 0

    def error(self, other: Logprobs | None = None) -> float:
        """The root mean square over the tokens that both have. NaN counts as infinite."""
        other = self.expected if other is None else other
        pairs = torch.tensor(
            [(value, other[token]) for token, value in self.reported.items() if token in other]
        )
        return rms(pairs.clamp(min=LEAST_LOGPROB).diff().nan_to_num(torch.inf, torch.inf, torch.inf))


def score(stored: StoredModel, exchanges: Sequence[Exchange], precision: Precision) -> list[Row]:
    rows = [row for exchange in exchanges for row in _rows_of(exchange)]
    sequences, ropes, starts = _distinct_sequences(stored, exchanges)
    at: dict[int, list[Row]] = defaultdict(list)  # by the token's place among all sequences
    for row in rows:
        at[starts[id(row.exchange)] + row.position].append(row)
    int8 = rounds_activations(stored)
    narrow = WideningBackend(precision.measured_in, Quantizer(precision.dtype).drifting() if int8 else EXACT)
    runs = [
        _logprobs(LayerwiseModel(LeftOnDisk(stored), backend), sequences, ropes, list(at))
        for backend in (WideningBackend(), narrow)
    ]
    for own_rows, exact, rounded in zip(at.values(), *runs, strict=True):
        for row in own_rows:
            _fill_in(
                row, exact, rounded, 1 if int8 else precision.scale
            )  # int8's noise is the same in float32
    return rows


def _rows_of(exchange: Exchange) -> Iterator[Row]:
    reply = exchange.reply
    for position, reported in enumerate(reply.prompt_logprobs):
        yield Row(exchange, position, reply.context[position + 1], reported, {})
    for index, (token, reported) in enumerate(zip(reply.tokens, reply.logprobs, strict=True)):
        yield Row(exchange, len(reply.context) - 1 + index, token, reported, {})


def _distinct_sequences(
    stored: StoredModel, exchanges: Sequence[Exchange]
) -> tuple[list[list[int]], list[Rope], dict[int, int]]:
    """One that begins another is left out. Also returns where each exchange's starts, by its `id`."""
    sequences, ropes, starts = list[list[int]](), list[Rope](), {}
    for exchange in sorted(exchanges, key=lambda each: -len(each.reply.context) - len(each.reply.tokens)):
        reply = exchange.reply
        tokens, rope = [*reply.context, *reply.tokens[:-1]], stored.config.rope_for(len(reply.context))
        longer = (
            n for n, other in enumerate(sequences) if other[: len(tokens)] == tokens and ropes[n] is rope
        )
        index = next(longer, len(sequences))
        if index == len(sequences):
            sequences.append(tokens)
            ropes.append(rope)
        starts[id(exchange)] = sum(map(len, sequences[:index]))
    return sequences, ropes, starts


def _logprobs(
    model: LayerwiseModel, sequences: list[list[int]], ropes: list[Rope], places: list[int]
) -> Iterator[Tensor]:
    """[vocab_size] for each place."""
    batch = Prefill(model, sequences, scored=False, ropes=ropes)
    for _ in model.each_layer("Scoring", [batch], logged=False):
        batch.advance(model)
    model.load(HEAD)
    assert batch.hidden is not None and batch.hidden.branch is not None
    for chunk in torch.tensor(places).split(HEAD_ROWS):
        head = Prefill(model, [[0] * len(chunk)], scored=True)
        head.hidden = Hidden(batch.hidden.residual[chunk], batch.hidden.branch[chunk])
        yield from head.advance(model, ["logits"])["logits"].log_softmax(1)


def _fill_in(row: Row, exact: Tensor, rounded: Tensor, scale: float) -> None:
    likeliest = exact.topk(min(TOP_LOGPROBS, len(exact))).indices.tolist()
    tokens = list(dict.fromkeys(itertools.chain(likeliest, row.reported)))
    row.expected, row.best = dict(zip(tokens, exact[tokens].tolist(), strict=True)), likeliest[0]
    # An overflow of float16 is no rounding, so it earns no tolerance.
    row.rounding = scale * rms((rounded[tokens] - exact[tokens]).nan_to_num(0, 0, 0))
    if temperature := row.exchange.reply.request.temperature:
        chances = (exact / temperature).softmax(0)
        row.mass_before = float(chances[exact > exact[row.token]].sum())
        row.mean = float(chances @ exact)
        row.variance = float(chances @ (exact - row.mean).square())
