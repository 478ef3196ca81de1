"""Describes each row of logits to the backend's sampler."""

import hashlib
from collections.abc import Sequence

import numpy as np

from ascend_llm.backends.sampling import NO_PENALTIES, Masks, Penalties, SamplingBatch
from ascend_llm.engine.constraints.constraint import Mask
from ascend_llm.engine.params import SamplingParams
from ascend_llm.engine.request import Completion
from ascend_llm.lookahead.tree import DraftTree

COLDEST = 1e-5  # lower temperatures are greedy, as in vLLM
GREEDY = (0.0, 0.0, 1.0, 0.0, 0.0)
# Fitted to SmolLM2's 135M as the drafter of its 1.7B. With a wide spread, the uniform number does not count.
GREEDY_DRAFT, DRAFT_WARMING, DRAFT_SPREAD = (0.7, 0.5, 4.0), 1.2, 0.14


def uniform(seed: int, index: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly. It depends on nothing else, so neither batching, nor
    preemption, nor drafts change a draw."""
    digest = hashlib.blake2b(f"{seed} {index} {position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest, "little") / (1 << 24)


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < COLDEST or params.top_k == 1


def drafter_draw(completion: Completion, depth: int) -> tuple[float, float, float]:
    """What `best_guesses` needs to foresee the draw after `depth` guesses."""
    if is_greedy(completion.params):
        return GREEDY_DRAFT
    number = uniform(completion.request.seed, completion.index, completion.generated + depth)
    temperature = completion.params.temperature  # the colder, the less a draw depends on its number
    return (
        max(DRAFT_WARMING * temperature, GREEDY_DRAFT[0]),
        number,
        min(GREEDY_DRAFT[2], DRAFT_SPREAD / temperature),
    )


def greedy_batch(rows: int) -> SamplingBatch:
    return SamplingBatch(np.array([GREEDY] * rows, np.float32))


class SamplingRows:
    """Collects a step's rows in order."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._settings: list[tuple[float, ...]] = []
        self._given_tokens: list[int] = []
        self._penalties: list[Penalties] = []
        self._masks: dict[int, Mask] = {}  # by row
        self._top_logprobs: list[int] = []
        self._return_logits = False

    def add_prompt_token(self, completion: Completion, token: int) -> None:
        self._settings.append(GREEDY)
        self._given_tokens.append(token)
        self._top_logprobs.append(completion.params.prompt_logprobs or 0)

    def add_draws(self, completion: Completion, tree: DraftTree | None) -> None:
        """For the completion's next token, or for what follows each node of its draft."""
        if completion.constraint:
            masks = completion.constraint.masks(tree or DraftTree(completion.tokens[-1]))
            self._masks |= {
                row: mask for row, mask in enumerate(masks, len(self._settings)) if mask is not None
            }
        for path in tree.paths() if tree else [()]:
            self.add_draw(completion, path)

    def add_draw(self, completion: Completion, draft: Sequence[int] = ()) -> None:
        """For the token that follows the completion's own and then `draft`, without a mask."""
        params = completion.params
        if completion.token_counts:
            self._penalties.append(completion.token_counts.penalties(draft, len(self._settings)))
        if is_greedy(params):
            self._settings.append(GREEDY)
        else:
            number = uniform(completion.request.seed, completion.index, completion.generated + len(draft))
            top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
            self._settings.append((params.temperature, top_k, params.top_p, params.min_p, number))
        self._given_tokens.append(-1)
        if params.logprobs is not None:
            self._top_logprobs.append(params.logprobs)
        self._return_logits |= params.output_logits

    def batch(self) -> SamplingBatch | None:
        if not self._settings:
            return None
        penalties = NO_PENALTIES
        if self._penalties:
            penalties = Penalties(
                np.concatenate([part.rows for part in self._penalties]),
                np.concatenate([part.tokens for part in self._penalties]),
                np.concatenate([part.amounts for part in self._penalties]),
            )
        return SamplingBatch(
            np.array(self._settings, np.float32),
            penalties,
            min(max(self._top_logprobs), self._vocab_size) if self._top_logprobs else None,
            np.array(self._given_tokens, np.int32) if max(self._given_tokens) >= 0 else None,
            self._return_logits,
            Masks(np.array(list(self._masks), np.int32), np.stack(list(self._masks.values())))
            if self._masks
            else None,
        )
