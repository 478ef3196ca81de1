"""Sampling in plain PyTorch, on the logits' device, with one read-back."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm.backends.sampling import NOT_FINITE, Penalties, Sampled, SamplingBatch, Scores
from ascend_llm.backends.torch_ops.attention import join

ROWS_AT_ONCE = 64  # sorting takes several copies of its rows


def sample(logits: Tensor, batch: SamplingBatch) -> Sampled:
    penalized = _penalize(logits, batch.penalties)
    parts = [slice(start, start + ROWS_AT_ONCE) for start in range(0, len(logits), ROWS_AT_ONCE)]
    # float32 holds token ids exactly, so everything comes back in one copy.
    host = join([_choose(logits, penalized, batch, rows) for rows in parts]).cpu().numpy()

    is_finite = host[:, 2:3] == 0
    drawn, likeliest = np.where(is_finite, host[:, :2], NOT_FINITE).astype(np.int32).T.tolist()
    scores = None
    if batch.top_logprobs is not None:
        width = 1 + batch.top_logprobs
        scores = Scores(host[:, 3 : 3 + width], host[:, 3 + width : 3 + 2 * width].astype(np.int32))
    return Sampled(drawn, likeliest, scores, host[:, -logits.shape[1] :] if batch.return_logits else None)


def _choose(all_logits: Tensor, penalized: Tensor, batch: SamplingBatch, rows: slice) -> Tensor:
    """Columns: the token, the argmax, 0 if all logits are finite, then any scores and any logits."""
    logits, settings = all_logits[rows], batch.settings[rows]
    argmax = logits.argmax(-1, keepdim=True)
    tokens = argmax if penalized is all_logits else penalized[rows].argmax(-1, keepdim=True)
    if settings[:, 0].any():  # some row has a temperature
        tokens = _draw(penalized[rows], tokens, settings)
    columns = [tokens, argmax, (logits - logits).sum(-1, keepdim=True)]
    if batch.top_logprobs is not None:
        if batch.given_tokens is not None:
            given = torch.from_numpy(batch.given_tokens[rows]).to(logits.device)[:, None]
            tokens = torch.where(given < 0, tokens, given)
        columns += _score(logits, tokens.clamp(0, logits.shape[1] - 1), batch.top_logprobs)
    if batch.return_logits:
        columns.append(logits)
    return torch.cat([column.float() for column in columns], 1)


def _penalize(logits: Tensor, penalties: Penalties) -> Tensor:
    if not len(penalties.rows):
        return logits
    flat_places = penalties.rows.astype(np.int64) * logits.shape[1] + penalties.tokens
    places = torch.from_numpy(flat_places).to(logits.device)
    factor, subtrahend = torch.from_numpy(penalties.amounts).to(logits.device).unbind(1)
    before = logits.flatten().gather(0, places)
    after = torch.where(before > 0, before / factor, before * factor) - subtrahend
    largest = torch.finfo(torch.float32).max
    return logits.flatten().scatter(0, places, after.clamp(-largest, largest)).view_as(logits)


def _draw(logits: Tensor, greedy: Tensor, settings: NDArray[np.float32]) -> Tensor:
    temperature, top_k, top_p, min_p, uniform = torch.from_numpy(settings).to(logits.device).split(1, 1)
    vocab_size = logits.shape[1]
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature.clamp(min=1e-30)).exp()
    weights = weights * (weights >= min_p)
    if settings[:, 1].any() or (settings[:, 2] < 1).any():  # top-k or top-p, which need a sort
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
