"""Runs a job in a process of its own, because a device fault can end or hang the process that meets it."""

import importlib
import json
import os
import select
import time
from typing import Any

from ascend_llm.backends.ascend.environment import describe_error
from ascend_llm.util.processes import Process


class ChildLostError(Exception):
    """The message is a predicate, such as "hung for 60 s"."""


class Child:
    """`module.serve(job)` runs in a fresh interpreter, and what it yields comes back as JSON."""

    def __init__(self, module: str, job: Any) -> None:
        self._replies, write_end = os.pipe()
        self._pending = b""
        try:
            self._process = Process(__name__, [module, json.dumps(job), str(write_end)], write_end)
        finally:
            os.close(write_end)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.close()
        os.close(self._replies)

    def receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while b"\n" not in self._pending:
            data = self._read(0.1)
            if not data and self._process.wait(0.01) is not None and not self._read(0):
                raise ChildLostError(self._process.describe_end())
            if not data and time.monotonic() > deadline:
                raise ChildLostError(f"hung for {timeout:g} s")
        line, self._pending = self._pending.split(b"\n", 1)
        reply = json.loads(line)
        if "error" in reply:
            raise ChildLostError(f"raised {reply['error']}")
        return reply["value"]

    def _read(self, seconds: float) -> bool:
        poller = select.poll()  # unlike select, it takes descriptors past 1023
        poller.register(self._replies, select.POLLIN)
        data = os.read(self._replies, 1 << 16) if poller.poll(seconds * 1000) else b""
        self._pending += data
        return bool(data)


def main(module: str, job: str, descriptor: str) -> None:
    with open(int(descriptor), "w", buffering=1) as replies:
        try:
            for value in importlib.import_module(module).serve(json.loads(job)):
                replies.write(json.dumps({"value": value}) + "\n")
        except Exception as error:
            replies.write(json.dumps({"error": describe_error(error)}) + "\n")
