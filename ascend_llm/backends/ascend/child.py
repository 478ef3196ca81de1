"""Runs a job in a process of its own, because a device fault can end or hang the process that meets it."""

import importlib
import json
import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any

from ascend_llm.backends.ascend.environment import describe_error
from ascend_llm.util.processes import Process


class ChildLostError(Exception):
    """The message is a predicate, such as "hung for 60 s"."""


class Child:
    """`module.serve(job)` runs in a fresh interpreter, and what it yields comes back."""

    def __init__(self, module: str, job: Any) -> None:
        # The writing end stays open here too, so the child's end shows in its process and never in the pipe.
        self._replies, self._writing_end = multiprocessing.Pipe(duplex=False)
        descriptor = self._writing_end.fileno()
        self._process = Process(__name__, [module, json.dumps(job), str(descriptor)], descriptor)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.close()
        self._replies.close()
        self._writing_end.close()

    def receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while not self._replies.poll(0.1):
            if self._process.wait(0) is not None and not self._replies.poll():
                raise ChildLostError(self._process.describe_end())
            if time.monotonic() > deadline:
                raise ChildLostError(f"hung for {timeout:g} s")
        value, error = json.loads(self._replies.recv_bytes())
        if error:
            raise ChildLostError(f"raised {error}")
        return value


def main(module: str, job: str, descriptor: str) -> None:
    replies = Connection(int(descriptor), readable=False)
    try:
        for value in importlib.import_module(module).serve(json.loads(job)):
            replies.send_bytes(json.dumps([value, None]).encode())
    except Exception as error:
        replies.send_bytes(json.dumps([None, describe_error(error)]).encode())
