"""Writes files whole or not at all."""

import os
import secrets
from pathlib import Path

from ascend_llm.errors import InvalidInputError


def check_writable(path: Path) -> None:
    """For use before long work whose result would otherwise be lost."""
    folder = Path(os.path.realpath(path)).parent
    if os.path.isdir(path):
        raise InvalidInputError(f"{path} is a folder. Give a file's name.")
    if not os.path.isdir(folder):
        raise InvalidInputError(f"Cannot write {path}: there is no folder {folder}. Create it first.")
    if not os.access(path if _is_stream(path) else folder, os.W_OK):
        raise InvalidInputError(f"Cannot write {path}: permission denied. Choose another place.")


def write_whole(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)
