"""Runs a job in a process of its own, because a device fault can end or hang the process that meets it."""

import contextlib
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from ascend_llm.backends.ascend.environment import describe_error


class ChildLostError(Exception):
    """The message is a predicate, such as "hung for 60 s"."""


class Child:
    """`module.serve(job)` runs in a fresh interpreter, and what it yields comes back as JSON."""

    def __init__(self, module: str, job: Any) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  vendor code prints, so replies get their own pipe
        self._replies, write_end = os.pipe()
        self._pending = b""
        # The child must run this copy of the package, wherever it was imported from.
        home = str(Path(__file__).parents[3])
        start = f"import sys; sys.path[0] = {home!r}; from {__name__} import main; main()"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, module, json.dumps(job), str(write_end)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[write_end],
                start_new_session=True,
            )
        finally:
            os.close(write_end)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # CANN starts compiler processes of its own
        with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck in the driver cannot be reaped
            self._process.wait(10)
        os.close(self._replies)
        self._output.close()

    def receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while b"\n" not in self._pending:
            ready = select.select([self._replies], [], [], 0.1)[0]
            data = os.read(self._replies, 1 << 16) if ready else b""
            self._pending += data
            if not data and self._process.poll() is not None and not self._has_more():
                raise ChildLostError(self._describe_end())
            if not data and time.monotonic() > deadline:
                raise ChildLostError(f"hung for {timeout:g} s")
        line, self._pending = self._pending.split(b"\n", 1)
        reply = json.loads(line)
        if "error" in reply:
            raise ChildLostError(f"raised {reply['error']}")
        return reply["value"]

    def _has_more(self) -> bool:
        data = os.read(self._replies, 1 << 16) if select.select([self._replies], [], [], 0)[0] else b""
        self._pending += data
        return bool(data)

    def _describe_end(self) -> str:
        code = self._process.returncode
        self._output.seek(0)
        last_words = " ".join(self._output.read().decode(errors="replace").split())[-300:]
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return f"ended the process ({how})" + (f" after printing: {last_words}" if last_words else "")


def main() -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    module, job, descriptor = sys.argv[1:]
    with open(int(descriptor), "w", buffering=1) as replies:
        try:
            for value in importlib.import_module(module).serve(json.loads(job)):
                replies.write(json.dumps({"value": value}) + "\n")
        except Exception as error:
            replies.write(json.dumps({"error": describe_error(error)}) + "\n")
    os._exit(0)  # a damaged device can hang the usual clean-up
