"""A batch job's results: JSON Lines in the input's order, which are also its only record of progress."""

import contextlib
import fcntl
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ascend_llm.errors import InvalidInputError
from ascend_llm.util.files import check_writable

FORMAT_VERSION = 1
START_OF_LINE = b'{"version": '
MAX_PARSED_BYTES = 1 << 22  # of a longer result, only the two ends are looked at
# JSON allows these raw, but terminals obey them, str.splitlines breaks at them, or UTF-8 cannot hold them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class JobOutput:
    """Nothing in an existing file changes before `start`."""

    def __init__(self, name: str, file: IO[bytes], *, resumable: bool) -> None:
        self.name, self._file, self.resumable = name, file, resumable
        self._kept_bytes = 0

    def finished(self) -> Iterator[dict[str, Any]]:
        """The records of earlier runs. A last line that a kill cut short does not count."""
        if not self.resumable:
            return
        self._file.seek(0)
        index = 0
        for number, line in enumerate(iter(self._read_line, b""), 1):
            start = line.rstrip(b"\0")[: len(START_OF_LINE)]  # after a power cut, a file can end in zeros
            if not line.endswith(b"\n") and START_OF_LINE.startswith(start):
                return
            if text := line.decode("utf-8-sig", "replace").strip():
                yield self._parse(text, number, index)
                index += 1
            self._kept_bytes = self._file.tell()

    def _read_line(self) -> bytes:
        """A long result is cut down to what resuming needs: its first keys, and whether it failed."""
        head = piece = self._file.readline(MAX_PARSED_BYTES)
        if len(head) < MAX_PARSED_BYTES:
            return head
        tail = head
        while piece and not piece.endswith(b"\n"):
            piece = self._file.readline(MAX_PARSED_BYTES)
            tail = tail[-8:] + piece
        first_keys = re.match(rb'.{0,200}"fingerprint": ?"\w*"', head)
        if not first_keys or not piece:
            return head
        # An error's text is the only string that can end a result.
        error = b', "error": ""' if tail.rstrip().endswith(b'"}') else b""
        return first_keys[0] + error + b', "is_long": true}\n'

    def start(self) -> None:
        """Drops all but what `finished` has yielded."""
        if self.resumable:
            with _writing(self.name):
                self._file.truncate(self._kept_bytes)

    def write(self, record: dict[str, Any]) -> None:
        text = json.dumps({"version": FORMAT_VERSION, **record}, ensure_ascii=False)
        text = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
        with _writing(self.name):
            self._file.write(f"{text}\n".encode())
            self._file.flush()

    def conflict(self, reason: str) -> InvalidInputError:
        return InvalidInputError(
            f"Cannot resume {self.name}: {reason}. Choose another --output, or start again with --overwrite."
        )

    def _parse(self, text: str, number: int, index: int) -> dict[str, Any]:
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict) or not {"version", "fingerprint"} <= record.keys():
            raise self.conflict(f"its line {number} is not a result of this command")
        if record["version"] != FORMAT_VERSION:
            raise self.conflict(f"it has format version {record['version']!r}, from another release")
        if record.get("index") != index:
            raise self.conflict(f"its line {number} should hold the result with index {index}")
        return record


@contextlib.contextmanager
def open_output(name: str | None, input_name: str) -> Iterator[JobOutput]:
    """None and `-` are standard output, which like any pipe cannot be resumed."""
    if name in (None, "-", "/dev/stdout"):
        yield JobOutput("stdout", sys.stdout.buffer, resumable=False)
        return
    assert name is not None
    path, existed = Path(name), os.path.lexists(name)
    check_writable(path)
    with contextlib.suppress(OSError):
        if os.path.samefile(path, 0 if input_name == "-" else input_name) and path.is_file():
            raise InvalidInputError(f"{name} is both the input and the output. Choose another --output.")
    resumable = os.path.isfile(path) or not os.path.exists(path)
    with _writing(name):
        file = path.open("a+b" if resumable else "wb")
    try:
        if resumable:
            _lock(file, name)
        try:
            yield JobOutput(name, file, resumable=resumable)
        finally:
            if not existed and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
    finally:
        with contextlib.suppress(OSError):  # a full disk fails again here, and has been reported
            file.close()


def _lock(file: IO[bytes], name: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidInputError(
            f"Another job is writing {name}. Wait for it, or choose another --output."
        ) from None
    except OSError:
        pass  # some network file systems have no locks


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough, and typer ends quietly
    except OSError as error:
        raise InvalidInputError(
            f"Cannot write {name}: {error.strerror}. Fix that and run the same command again."
        ) from None
