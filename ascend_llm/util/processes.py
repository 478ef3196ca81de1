"""Fresh interpreters that cannot outlive this process. A fork would have no device context."""

import contextlib
import ctypes
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

PR_SET_PDEATHSIG = 1


class Process:
    """Runs `module.main(*arguments)`. The caller's script is not imported, so it needs no main guard."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        descriptor: int,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  vendor code prints
        # The child must run this copy of the package, wherever it was imported from.
        start = (
            f"import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; import {__name__} as p; p.enter()"
        )
        started: Future[subprocess.Popen[bytes]] = Future()

        def run() -> None:
            try:
                started.set_result(
                    subprocess.Popen(
                        [sys.executable, "-c", start, str(os.getpid()), module, *arguments],
                        stdin=subprocess.DEVNULL,
                        stdout=self._output,
                        stderr=subprocess.STDOUT,
                        pass_fds=[descriptor],
                        env=environment,
                        start_new_session=True,  # out of reach of the terminal's Ctrl-C
                    )
                )
            except Exception as error:
                started.set_exception(error)
            else:
                started.result().wait()

        # Linux signals a child when the thread that started it ends, so this one stays for its life.
        self._waiter = threading.Thread(target=run, daemon=True, name=f"parent of {module}")
        self._waiter.start()
        self._process = started.result()
        self.pid = self._process.pid

    def wait(self, seconds: float | None) -> int | None:
        """The exit code, or None if it still runs."""
        self._waiter.join(seconds)
        return self._process.returncode

    def describe_end(self) -> str:
        code = self._process.returncode
        self._output.seek(max(0, os.fstat(self._output.fileno()).st_size - 4096))
        last_words = " ".join(self._output.read().decode(errors="replace").split())[-300:]
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return f"ended the process ({how})" + (f" after printing: {last_words}" if last_words else "")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # CANN starts compiler processes of its own

    def close(self) -> None:
        self.kill()
        self.wait(5)  # one stuck in the driver cannot be reaped
        self._output.close()


def enter() -> None:
    parent, module, *arguments = sys.argv[1:]
    with contextlib.suppress(AttributeError):  # not Linux
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent):
        importlib.import_module(module).main(*arguments)
    os._exit(0)  # a damaged device can hang the usual clean-up
