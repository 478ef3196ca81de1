"""What is refused before the long work begins."""

import fnmatch
import shutil
from collections.abc import Sequence
from pathlib import Path

from rich import filesize

from ascend_llm.checkpoint.text.tokenizer import TOKENIZER_FILES
from ascend_llm.errors import CheckpointError, InvalidInputError, quote
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.stored import StoredModel
from ascend_llm.util.host import host_memory

SMALL_FILES_BYTES = 64 << 20


def check_source(stored: StoredModel, name: str) -> None:
    if stored.is_quantized:
        raise CheckpointError(f"{name} is already quantised. Start from the model's float release.")
    if not any((stored.source.folder / file).exists() for file in TOKENIZER_FILES):
        raise CheckpointError(
            f"{name} has no tokenizer.json, which calibration needs. Copy it from the model's release."
        )
    stored.check_index()


def named_groups(patterns: Sequence[str], config: ModelConfig) -> set[str]:
    if isinstance(patterns, str) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidInputError(f"keep_float must be a list of names, got {quote(patterns)}.")
    layers, found = config.num_layers, set()
    roles = {
        f"layers.{index}.{role}": role
        for index in range(layers)
        for block in config.blocks(index)
        for role in block.foldings()
    }
    for pattern in patterns:
        if not (matches := fnmatch.filter(roles, pattern)):
            known = ", ".join(dict.fromkeys(roles.values()))
            raise InvalidInputError(
                f"--keep-float {pattern!r:.60} matches nothing. Names are like layers.0.down or "
                f"layers.*.qkv, with a layer below {layers} and one of {known}."
            )
        found.update(matches)
    return found


def check_room(stored: StoredModel, itemsize: int, float_share: float, draft: Path, out: Path) -> None:
    """From config.json alone. `float_share` is the most of the layers' weights that may stay float."""
    config = stored.config
    ends, inner = stored.own_bytes(1, []).total, stored.own_bytes(1, ends=False).total  # counts of weights
    # Scales and offsets take 8 bytes a row, and an int8 head may lie beside a tied embedding.
    bytes_per_weight = 1 + float_share * (itemsize - 1) + 16 / config.hidden_size
    needed = round(inner * bytes_per_weight + ends * (itemsize + 1)) + SMALL_FILES_BYTES
    free = shutil.disk_usage(draft).free
    if needed > free:
        raise InvalidInputError(
            f"{out} may need {filesize.decimal(needed)}, and its disk has {filesize.decimal(free)} free. "
            "Make room, or choose another place."
        )
    # A float layer beside its int8 form, or the two models' embeddings and heads.
    needed, free = max(inner // config.num_layers * (itemsize + 1), 2 * ends * itemsize), host_memory()[0]
    if needed > free:
        raise InvalidInputError(
            f"Quantising this model needs {filesize.decimal(needed)} of memory, and {filesize.decimal(free)} "
            "is free. Stop other programs, or use a larger host."
        )
