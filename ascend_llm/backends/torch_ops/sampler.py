"""Sampling in plain PyTorch, on the logits' device. Its inputs are tensors, so a graph can hold it."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm.backends.sampling import NOT_FINITE, Sampled, SamplingBatch, Scores
from ascend_llm.backends.torch_ops.attention import join
from ascend_llm.backends.torch_ops.inputs import DeviceInputs, InputSpecs

ROWS_AT_ONCE = 64  # sorting takes several copies of its rows
GREEDY, DRAW, SORTED_DRAW = range(3)  # top-k and top-p need the sort
NO_SCORES = -1
TOKEN, ARGMAX, NOT_ZERO_IF_BAD, FIRST_SCORE = range(4)  # the columns of a result


class Sampler(NamedTuple):
    """The work that a batch needs. One with no smaller field can serve that batch too."""

    method: int
    penalties: int  # room for this many
    top_logprobs: int  # or NO_SCORES
    mask_words: int = 0  # of each row's mask, if there are any

    @classmethod
    def of(cls, batch: SamplingBatch) -> "Sampler":
        temperature, top_k, top_p = batch.settings.T[:3]
        method = GREEDY
        if temperature.any():
            method = SORTED_DRAW if top_k.any() or (top_p < 1).any() else DRAW
        top_logprobs = NO_SCORES if batch.top_logprobs is None else batch.top_logprobs
        return cls(
            method, len(batch.penalties.rows), top_logprobs, batch.masks.bits.shape[1] if batch.masks else 0
        )

    @property
    def columns(self) -> int:
        return FIRST_SCORE + 2 * (1 + self.top_logprobs)

    def input_specs(self, rows: int) -> InputSpecs:
        return {
            "settings": (torch.float32, (rows, 5)),
            "given_tokens": (torch.int32, (rows,)),
            "penalty_places": (torch.int32, (2, self.penalties)),
            "penalty_amounts": (torch.float32, (self.penalties, 2)),
            "masks": (torch.int32, (rows, self.mask_words)),
        }

    def write(self, batch: SamplingBatch, host: Mapping[str, NDArray[Any]]) -> None:
        """Rows beyond the batch's are greedy."""
        rows, penalties = len(batch.settings), batch.penalties
        host["settings"][:rows] = batch.settings
        host["settings"][rows:] = 0
        host["given_tokens"][:] = -1
        if batch.given_tokens is not None:
            host["given_tokens"][:rows] = batch.given_tokens
        # Spare room repeats the first penalty, which then writes the same value again.
        count, places, amounts = len(penalties.rows), host["penalty_places"], host["penalty_amounts"]
        places[:, :count] = penalties.rows, penalties.tokens
        amounts[:count] = penalties.amounts
        places[:, count:] = places[:, :1] if count else 0
        amounts[count:] = amounts[:1] if count else (1, 0)
        host["masks"][:] = -1
        if batch.masks:
            host["masks"][batch.masks.rows] = batch.masks.bits

    def run(self, logits: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns float32 [rows, columns], which holds token ids exactly, so that one copy brings it back."""
        penalized = logits
        if self.penalties:
            penalized = _penalize(logits, inputs["penalty_places"], inputs["penalty_amounts"])
        parts = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(logits), ROWS_AT_ONCE))
        return join([self._choose(logits[rows], penalized[rows], inputs, rows) for rows in parts])

    def read_back(self, samples: Tensor, logits: Tensor | None) -> Sampled:
        """Brings what `run` returned, and any logits, to the host in one copy."""
        both = samples if logits is None else torch.cat([samples, logits], 1)
        result, host_logits = np.split(both.to("cpu", copy=True).numpy(), [self.columns], 1)
        is_finite = result[:, NOT_ZERO_IF_BAD, None] == 0
        tokens, argmax = (
            np.where(is_finite, result[:, [TOKEN, ARGMAX]], NOT_FINITE).astype(np.int32).T.tolist()
        )
        scores = None
        if self.top_logprobs != NO_SCORES:
            logprobs, ids = np.split(result[:, FIRST_SCORE:], 2, 1)
            scores = Scores(logprobs, ids.astype(np.int32))
        return Sampled(tokens, argmax, scores, None if logits is None else host_logits)

    def _choose(self, logits: Tensor, penalized: Tensor, inputs: Mapping[str, Tensor], rows: slice) -> Tensor:
        argmax = logits.argmax(-1, keepdim=True)
        if self.mask_words:
            penalized = _apply_masks(penalized, inputs["masks"][rows])
        tokens = penalized.argmax(-1, keepdim=True) if self.penalties or self.mask_words else argmax
        if self.method != GREEDY:
            tokens = _draw(penalized, tokens, inputs["settings"][rows], sorts=self.method == SORTED_DRAW)
        columns = [tokens, argmax, (logits - logits).sum(-1, keepdim=True)]
        if self.top_logprobs != NO_SCORES:
            given = inputs["given_tokens"][rows, None]
            scored = torch.where(given < 0, tokens, given).clamp(0, logits.shape[1] - 1)
            columns += _score(logits, scored, self.top_logprobs)
        return torch.cat([column.float() for column in columns], 1)


def run_eagerly(sampler: Sampler, logits: Tensor, batch: SamplingBatch) -> Tensor:
    if sampler == Sampler(GREEDY, 0, NO_SCORES):  # it reads no input
        return sampler.run(logits, {})
    inputs = DeviceInputs(sampler.input_specs(len(logits)), logits.device)
    sampler.write(batch, inputs.host)
    inputs.upload()
    return sampler.run(logits, inputs.tensors)


def sample(logits: Tensor, batch: SamplingBatch) -> Sampled:
    sampler = Sampler.of(batch)
    return sampler.read_back(run_eagerly(sampler, logits, batch), logits if batch.return_logits else None)


def _penalize(logits: Tensor, rows_and_tokens: Tensor, amounts: Tensor) -> Tensor:
    rows, tokens = rows_and_tokens.long()
    places = rows * logits.shape[1] + tokens
    factor, subtrahend = amounts.unbind(1)
    before = logits.flatten().gather(0, places)
    after = torch.where(before > 0, before / factor, before * factor) - subtrahend
    largest = torch.finfo(torch.float32).max
    return logits.flatten().scatter(0, places, after.clamp(-largest, largest)).view_as(logits)


def _apply_masks(logits: Tensor, masks: Tensor) -> Tensor:
    bits = (masks[..., None] & _single_bits(masks.device)).flatten(1)[:, : logits.shape[1]]
    return logits.masked_fill(bits == 0, torch.finfo(torch.float32).min)


@cache
def _single_bits(device: torch.device) -> Tensor:
    return torch.from_numpy(np.left_shift(1, np.arange(32), dtype=np.int32)).to(device)


def _draw(logits: Tensor, greedy: Tensor, settings: Tensor, *, sorts: bool) -> Tensor:
    temperature, top_k, top_p, min_p, uniform = settings.split(1, 1)
    vocab_size = logits.shape[1]
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature.clamp(min=1e-30)).exp()
    weights = weights * (weights >= min_p)
    if sorts:
        ranked = weights.sort(-1, descending=True).values
        last = torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size).long() - 1
        least = ranked.gather(1, last)
        running = (ranked * (ranked >= least)).cumsum(-1)
        needed = (running < top_p * running[:, -1:]).sum(-1, keepdim=True).clamp(max=vocab_size - 1)
        least = torch.where(top_p < 1, torch.maximum(least, ranked.gather(1, needed)), least)
        weights = weights * (weights >= least)
    # A parallel running sum need not be flat across zeros, so dropped tokens are masked again.
    running = weights.cumsum(-1) * (weights > 0)
    drawn = (running > uniform * running.amax(-1, keepdim=True)).float().argmax(-1, keepdim=True)
    return torch.where(temperature > 0, drawn, greedy)


def _score(logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    """Columns for the token's log-probability, the top ones, the token's rank and the top ids."""
    logprobs, own = logits.log_softmax(-1), logits.gather(1, tokens)
    earlier = torch.arange(logits.shape[1], device=logits.device) < tokens
    rank = 1 + ((logits > own) | ((logits == own) & earlier)).sum(-1, keepdim=True)
    if not top:
        return [logprobs.gather(1, tokens), rank]
    # 16-bit logits often tie. A stable sort lists the lower id first, which agrees with rank and argmax.
    ids = logits.sort(dim=-1, descending=True, stable=True).indices[:, :top]
    return [logprobs.gather(1, tokens), logprobs.gather(1, ids), rank, ids]
