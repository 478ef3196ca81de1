"""Measurements kept between runs. Losing one costs only the time to make it again."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ascend_llm.errors import InvalidInputError
from ascend_llm.util.files import write_whole

FORMAT_VERSION = 1


class CachedResult:
    """A JSON value that holds for as long as `key` is the same."""

    def __init__(self, kind: str, key: dict[str, Any]) -> None:
        self._key = json.loads(json.dumps(key))
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = Path(os.environ.get("ASCEND_LLM_CACHE") or Path(home, "ascend_llm"))
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        self.path = folder / f"{kind}-{digest[:16]}.json"

    def read(self) -> Any:
        """None if there is none, or none that can be used."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self.path.read_bytes())
            if stored["version"] == FORMAT_VERSION and stored["key"] == self._key:
                return stored["value"]
        return None

    def write(self, value: Any) -> None:
        with contextlib.suppress(OSError, InvalidInputError):  # a read-only home is no reason to fail
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, json.dumps({"version": FORMAT_VERSION, "key": self._key, "value": value}))

    def settle(self, value: Any) -> Any:
        """Keeps `value` unless another process has kept its own meanwhile, and returns the one that holds."""
        if (earlier := self.read()) is not None:
            return earlier
        self.write(value)
        return value
