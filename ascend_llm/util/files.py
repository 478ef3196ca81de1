"""Writes files and folders whole or not at all."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ascend_llm.errors import InvalidInputError, quote

TOKEN_DIGITS = 16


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
    if _is_stream(path):
        with _reported(path):
            path.write_bytes(data)
        return
    target, draft = _target_and_draft(path)
    with _reported(path):
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_json(path: Path | None, value: object) -> None:
    if path:
        write_whole(path, json.dumps(value, indent=2) + "\n")


def check_new_folder(path: object) -> Path:
    if not path or not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"out must be a folder's name, got {quote(path)}.")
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
    target, draft = _target_and_draft(folder)
    _remove_abandoned_drafts(target)
    with _reported(folder):
        draft.mkdir(parents=True)
    try:
        with _lock(draft):
            yield draft
            with _reported(folder):
                draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_abandoned_drafts(target: Path) -> None:
    """A killed run leaves its draft, which is hidden and may be as large as a model."""
    for draft in target.parent.glob(_draft_name(target, "[0-9a-f]" * TOKEN_DIGITS)):
        with _lock(draft) as held:
            if held:
                shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Gives False if a living run has the lock, or if the file system has no locks for folders."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except OSError:
            held = False
        yield held


@contextlib.contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _target_and_draft(path: Path) -> tuple[Path, Path]:
    target = Path(os.path.realpath(path))  # a link stays a link
    return target, target.parent / _draft_name(target, secrets.token_hex(TOKEN_DIGITS // 2))


def _draft_name(target: Path, token: str) -> str:
    stem = re.sub(r"[^\w.-]", "_", target.name[:40])  # short enough for any file system, and no pattern
    return f".{stem}.{token}.partial"


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)
