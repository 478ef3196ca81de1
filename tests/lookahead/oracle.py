"""A stand-in for a language model that knows one text by heart, and only if it is shown the right context."""

from dataclasses import dataclass
from random import Random

import numpy as np
import torch

END, INVALID, VOCAB = ord("&"), ord("#"), 128


def _with_near_repeats(*quotations):
    return [f"{quotation} {quotation.title()}&".encode() for quotation in quotations]


# Shakespeare, in the public domain.
TEXTS = _with_near_repeats(
    "To be, or not to be, that is the question.",
    "Be not afraid of greatness: some are born great, some achieve greatness, and some have greatness thrust "
    "upon them.",
    "Tomorrow, and tomorrow, and tomorrow, creeps in this petty pace from day to day, to the last syllable "
    "of recorded time.",
    "Friends, Romans, countrymen, lend me your ears; I come to bury Caesar, not to praise him.",
    "If you prick us, do we not bleed? If you tickle us, do we not laugh? If you poison us, do we not die?",
)
SHORT_TEXTS = _with_near_repeats(
    "words, words, words", "a horse! a horse!", "to be, or not to be", "never, never, never", "fair is foul"
)

_NOISE = np.random.default_rng(0).integers(0, 256, size=(1024, VOCAB)).astype(np.float32) / 1000


@dataclass
class StepInput:
    """What a model is given for one slot."""

    tokens: list[int]
    positions: list[int]
    mask_rows: list[int]  # bit j of entry i: token i sees token j


def read_step(outputs, slot):
    size, length = outputs["generation_lengths"][slot], outputs["sequence_lengths"][slot]
    root, draft = (
        int(outputs["output_ids"][slot, 0, length - 1]),
        outputs["next_draft_tokens"][slot, : size - 1],
    )
    mask_rows = [int.from_bytes(words.tobytes(), "little") for words in outputs["packed_masks"][slot, :size]]
    return StepInput([root, *draft.tolist()], outputs["position_ids"][slot, :size].tolist(), mask_rows)


def predict(text, step, strict, rng):
    """The next character for each token whose context matches `text`, and INVALID for the others.

    TensorRT-LLM's oracle ignores a token's own value, and is often right by luck in the step's first branch.
    The strict one does neither.
    """
    start, size = step.positions[0], len(step.tokens)
    assert start + 1 < len(text)
    split = next((i for i in range(2, size) if step.positions[i] == start + 1), max(size - 1, 2))
    wrong, predictions = 0, []
    for i, (token, position, seen) in enumerate(
        zip(step.tokens, step.positions, step.mask_rows, strict=True)
    ):
        wrong_before = wrong
        if position >= len(text) or token != text[position]:
            wrong |= 1 << i
        is_right = not seen & (wrong if strict else wrong_before)
        knows = is_right or (not strict and i < split and rng.random() < 0.8)
        predictions.append(text[position + 1] if knows and position + 1 < len(text) else INVALID)
    return predictions


def logits_for(predictions, step_tokens, rng=None):
    """[batch, step_tokens, VOCAB]: noise below 0.256, plus 1 at each predicted token."""
    rng = rng or Random(0)
    logits = np.empty((len(predictions), step_tokens, VOCAB), dtype=np.float32)
    for rows, tokens in zip(logits, predictions, strict=True):
        first = rng.randrange(len(_NOISE) - step_tokens)
        rows[:] = _NOISE[first : first + step_tokens]
        rows[np.arange(len(tokens)), tokens] += 1
    return torch.from_numpy(logits)
