"""Writes a folder whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ascend_llm.errors import InvalidInputError


def check_new_folder(path: object) -> Path:
    if not path or not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"out must be a folder's name, got {path!r}.")
    folder = Path(os.path.expanduser(path))
    with _reported(folder):
        if os.path.exists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise InvalidInputError(
                f"{folder} exists and is not an empty folder. Remove it, or choose another."
            )
        if os.path.ismount(folder) or (folder.exists() and folder.samefile(".")):
            raise InvalidInputError(
                f"{folder} is in use and cannot be replaced. Name a new folder inside it."
            )
    return folder


@contextlib.contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Gives a draft to fill, which takes the folder's name if the block ends well."""
    target = Path(os.path.realpath(folder))  # a link stays a link
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    with _reported(folder):
        draft.mkdir(parents=True)
    try:
        yield draft
        with _reported(folder):
            draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from None
