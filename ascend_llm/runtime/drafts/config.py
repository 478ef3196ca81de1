"""`speculative_config`, and the stored drafter that it names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.checkpoint.text.tokenizer import TOKENIZER_FILES, Tokenizer
from ascend_llm.errors import CheckpointError, InvalidInputError, check_choice, check_integer, quote
from ascend_llm.models.drafts.eagle3 import StoredEagle3, is_eagle3
from ascend_llm.models.drafts.mtp import StoredMtp
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel

METHODS = ("mtp", "eagle3", "draft_model")
KEYS = ("method", "model", "revision", "num_speculative_tokens")
DEFAULT_DEPTH, MAX_DEPTH = 8, 16
MOST_PADDING = 1024
COMPARED_TOKENS = 2000  # spread over two vocabularies, which differ almost everywhere if they differ at all


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str | None = None  # None: whichever `model` holds
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = DEFAULT_DEPTH
    is_optional: bool = False  # the model's own MTP head, if it has one and the memory is there

    @classmethod
    def read(cls, given: object) -> "SpeculativeConfig":
        if not isinstance(given, Mapping):
            raise InvalidInputError(
                f'speculative_config must be a dict such as {{"method": "mtp"}}, got {quote(given)}.'
            )
        if unknown := [key for key in given if key not in KEYS]:
            raise InvalidInputError(
                f"speculative_config does not support {quote(unknown[0])}. Its keys are {', '.join(KEYS)}."
            )
        method, model, revision, depth = map(given.get, KEYS)
        if isinstance(method, str) and method.endswith("_mtp"):  # vLLM also has a name for each family's
            method = "mtp"
        if method is not None or model is None:
            check_choice("speculative_config's method", method, METHODS)
        if (method == "mtp") != (model is None):
            advice = "mtp uses the target's own head, so drop" if model else f"{method} needs"
            raise InvalidInputError(f'In speculative_config, {advice} "model".')
        if not isinstance(model, str | os.PathLike | None) or not isinstance(revision, str | None):
            raise InvalidInputError("speculative_config's model and revision must be text.")
        depth = (
            DEFAULT_DEPTH if depth is None else check_integer("num_speculative_tokens", depth, 1, MAX_DEPTH)
        )
        return cls(method, None if model is None else os.fspath(model), revision, depth)

    def find(self, target: StoredModel) -> StoredModel:
        """Refuses what it can without the weights. It is split over the target's ranks if it can be."""
        if self.model is None:
            return StoredMtp(target)
        source = ModelSource.find(self.model, self.revision)
        is_head = is_eagle3(Fields.read(source.folder / "config.json"))
        if self.method == "draft_model" and is_head:
            raise CheckpointError(f"{self.model} is an EAGLE-3 head. Use the method eagle3.")
        stored: StoredModel
        if self.method == "eagle3" or is_head:
            stored = StoredEagle3(source, target)
        else:
            stored = StoredModel(source, random_weights=target.random_weights)
            _check_vocabulary(stored, target, self.model)
        rank = Rank(target.rank.index, target.rank.world_size)
        return stored.for_rank(rank) if stored.config.can_split(rank) else stored


def _check_vocabulary(draft: StoredModel, target: StoredModel, name: str) -> None:
    """Sizes may differ by padding, and by special tokens that only one of the two has."""
    folders, sizes = zip(
        *((each.source.folder, each.config.vocab_size) for each in (draft, target)), strict=True
    )
    problem = (
        f"it has {sizes[0]} tokens and the target {sizes[1]}"
        if max(sizes) > min(sizes) + MOST_PADDING
        else None
    )
    if all(any((folder / file).exists() for file in TOKENIZER_FILES) for folder in folders):
        own, other = map(Tokenizer, folders)
        tokens = range(0, min(sizes), max(1, min(sizes) // COMPARED_TOKENS))
        unlike = [token for token in tokens if own.token_bytes(token) != other.token_bytes(token)]
        problem = None
        if len(unlike) > 0.05 * len(tokens):
            first, second = (quote(each.decode_token(unlike[-1])) for each in (own, other))
            problem = f"its token {unlike[-1]} is {first} and the target's is {second}"
    if problem:
        raise CheckpointError(
            f"{name} cannot draft for this model: {problem}. Use a smaller model with the same tokenizer."
        )
