"""Holds Ctrl-C back while shared state is half updated."""

import signal
import threading
from typing import Any


class DeferredInterrupts:
    """The program's SIGINT handler runs when the block ends, or earlier when `deliver` is called."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._pending = False

    def __enter__(self) -> "DeferredInterrupts":
        if threading.current_thread() is threading.main_thread():  # other threads get no signals
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()

    def deliver(self) -> None:
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, None)

    def _note(self, *_: object) -> None:
        self._pending = True
