"""JSON files of a checkpoint, with errors that name the file and the key."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ascend_llm.errors import CheckpointError, InvalidInputError, check_integer, check_number

T = TypeVar("T")


def missing_file(path: Path) -> CheckpointError:
    if path.is_symlink():
        return CheckpointError(
            f"{path} links to {os.readlink(path)}, which is missing. Download it again, or copy a model out "
            "of a hub cache with `cp -rL`."
        )
    return CheckpointError(f"{path} is missing. Download it again.")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in {path.parent}."
            )


def read_text(path: Path) -> str:
    try:
        refuse_lfs_pointer(path)
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # UTF-8 or, from PowerShell, UTF-16; without the BOM
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def _integer(key: str, value: Any, low: float = -math.inf) -> int:
    whole = isinstance(value, float) and value.is_integer()  # some tools write 4096.0
    return check_integer(key, int(value) if whole else value, low)


class Fields:
    """A JSON object. A null counts as a missing key. Getters take a key's spellings, newest first."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Fields":
        if optional and not os.path.lexists(path):
            return cls({}, str(path))
        text = read_text(path)
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is not valid JSON: {error}. Fix it or download it again."
            ) from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object, not a {type(values).__name__}.")
        return cls(values, str(path))

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.origin}: {message}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(self, *keys: str, default: int | None = None, low: int = 1) -> int:
        return self._get(keys, default, lambda key, value: _integer(key, value, low))

    def number(self, *keys: str, default: float | None = None, allow_zero: bool = False) -> float:
        return self._get(
            keys, default, lambda key, value: check_number(key, value, 0, above_low=not allow_zero)
        )

    def flag(self, *keys: str, default: bool = False) -> bool:
        return self._typed(keys, default, bool, "true or false")

    def text(self, *keys: str, default: str | None = None) -> str:
        return self._typed(keys, default, str, "a string")

    def section(self, key: str) -> "Fields":
        """Anything empty, such as false or [], counts as a missing section, as it does in transformers."""
        values = self._typed((key,), {}, dict, "an object") if self.values.get(key) else {}
        return Fields(values, self.origin)

    def texts(self, key: str) -> list[str]:
        return [str(item) for item in self._typed((key,), [], list, "a list")]

    def integers(self, key: str) -> list[int]:
        """From one integer, a list of them, or nothing. Nulls and negative numbers stand for no entry."""

        def check(key: str, value: Any) -> list[int]:
            items = value if isinstance(value, list) else [value]
            numbers = [_integer(key, item) for item in items if item is not None]
            return [number for number in numbers if number >= 0]

        return self._get((key,), [], check)

    def _typed(self, keys: tuple[str, ...], default: T | None, kind: type[T], wanted: str) -> T:
        def check(key: str, value: Any) -> T:
            if not isinstance(value, kind):
                raise InvalidInputError(f"{key} must be {wanted}, got {value!r}.")
            return value

        return self._get(keys, default, check)

    def _get(self, keys: tuple[str, ...], default: T | None, check: Callable[[str, Any], T]) -> T:
        for key in filter(self.has, keys):
            try:
                return check(key, self.values[key])
            except InvalidInputError as error:
                raise self.error(str(error)) from None
        if default is None:
            raise self.error(f"the key {keys[0]!r} is missing. Restore the model's original file.")
        return default
