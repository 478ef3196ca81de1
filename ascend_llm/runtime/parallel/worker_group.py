"""The caller's side of the workers: sends them all the same call, and waits for answers or a failure."""

import contextlib
import logging
import os
import select
import socket
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ascend_llm.backends.ascend.environment import likely_cause
from ascend_llm.errors import CLOSED, DeviceError, InvalidInputError, seconds_from_environment
from ascend_llm.runtime.parallel import torchrun, worker
from ascend_llm.runtime.parallel.channel import Channel
from ascend_llm.util.interrupts import DeferredInterrupts
from ascend_llm.util.processes import Process

logger = logging.getLogger(__name__)

STEP_VARIABLE, LOAD_VARIABLE = "ASCEND_LLM_STEP_TIMEOUT", "ASCEND_LLM_LOAD_TIMEOUT"
DEFAULT_SECONDS = {STEP_VARIABLE: 120, LOAD_VARIABLE: 3600}
CAUSE_SECONDS = 2  # after a collective has failed, how long to wait for the rank that made it fail


Answers = dict[int, Any]  # to one call, by rank, as far as they have come


@dataclass(eq=False)
class _WorkerHandle:
    rank: int
    channel: Channel
    process: Process | None = None  # None on another host, or under another torchrun process
    owed: deque[Answers] = field(default_factory=deque)  # its open calls, also those that Ctrl-C abandoned
    collectives: int = 0
    heard: float = field(default_factory=time.monotonic)


class WorkerGroup:
    """`service` names a module of this package whose `Service` each worker makes.

    The first failure ends every worker, and later calls raise it again.
    """

    def __init__(
        self, service: str, size: int, environment: Mapping[str, str] | None = None, *, graphs: bool = False
    ) -> None:
        self._graph_hint = " On a device, try enforce_eager=True." if graphs else ""
        self._seconds = {
            name: seconds_from_environment(name, usual) for name, usual in DEFAULT_SECONDS.items()
        }
        self._members: list[_WorkerHandle] = []
        self._failure: Exception | None = None
        self._logged: set[str] = set()
        self._resources = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _release, os.getpid(), self._members, self._resources)
        self.on_progress: Callable[[], object] = lambda: None
        try:
            places = self._assemble(size, os.environ | dict(environment or {}))
            messages = [{"call": "start", "arguments": [service, place]} for place in places]
            self.results(self._send(messages), LOAD_VARIABLE)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any, limit: str = STEP_VARIABLE) -> list[Any]:
        """Each rank's result. A `Channel` must be able to carry it. `limit` names the time-out."""
        return self.results(self.start(method, *arguments), limit)

    def start(self, method: str, *arguments: Any, open_calls: int = 0) -> Answers:
        """First waits until at most `open_calls` are unanswered. Their answers must fit in the socket."""
        return self._send([{"call": method, "arguments": arguments}] * len(self._members), open_calls)

    def results(self, answers: Answers, limit: str = STEP_VARIABLE) -> list[Any]:
        with DeferredInterrupts() as interrupts:
            self._wait(lambda: len(answers) == len(self._members), limit, interrupts)
        return [answers[member.rank] for member in self._members]

    def close(self) -> None:
        self._failure = self._failure or InvalidInputError(CLOSED)
        self._finalizer()

    def _assemble(self, size: int, environment: dict[str, str]) -> list[dict[str, Any]]:
        common = {"size": size, "seconds": 2 * self._seconds[STEP_VARIABLE] + 60}  # ours must expire first
        if torchrun.rank_under_torchrun(size) is None:
            store = [os.path.join(self._resources.enter_context(tempfile.TemporaryDirectory()), "store")]
            spots = [(rank, size, "127.0.0.1") for rank in range(size)]
            for rank in range(size):
                self._spawn(rank, environment)
        else:
            self._spawn(0, environment)
            others, store, self._store = torchrun.gather(size)
            here = torchrun.own_address(others)
            spots = [(*torchrun.local_place(), here)]
            for rank, other in sorted(others.items()):
                self._members.append(_WorkerHandle(rank, other.channel))
                spots.append(
                    (
                        other.local_rank,
                        other.local_size,
                        here if torchrun.is_loopback(other.address) else other.address,
                    )
                )
        self._poller = select.poll()
        self._by_descriptor = {member.channel.fileno(): member for member in self._members}
        for member in self._members:
            member.channel.connection.settimeout(self._seconds[STEP_VARIABLE])
            self._poller.register(member.channel, select.POLLIN)
        return [
            {
                **common,
                "rank": rank,
                "store": store,
                **dict(zip(("local_rank", "local_size", "address"), spot, strict=True)),
            }
            for rank, spot in enumerate(spots)
        ]

    def _spawn(self, rank: int, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = Process(worker.__name__, [str(theirs.fileno())], theirs.fileno(), environment)
        self._members.append(_WorkerHandle(rank, Channel(ours), process))

    def _send(self, messages: list[dict[str, Any]], open_calls: int = 0) -> Answers:
        answers: Answers = {}
        if self._failure:
            raise self._failure
        # Ctrl-C in the middle of a message would leave the ranks out of step, so it waits for a gap.
        with DeferredInterrupts() as interrupts:
            # An abandoned call's answers could fill the socket while we write.
            self._wait(
                lambda: all(len(m.owed) <= open_calls for m in self._members), STEP_VARIABLE, interrupts
            )
            with self._closing_on_error():
                for member, message in zip(self._members, messages, strict=True):
                    member.owed.append(answers)
                    try:
                        member.channel.send(message)
                    except OSError as error:
                        raise self._describe_loss(member, error) from None
        return answers

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            cut = DeviceError(
                f"A call to the workers was cut short by {type(error).__name__}. Load the model again."
            )
            self._failure = self._failure or (error if isinstance(error, DeviceError) else cut)
            self.close()
            raise

    def _wait(self, is_done: Callable[[], bool], limit: str, interrupts: DeferredInterrupts) -> None:
        deadline = time.monotonic() + self._seconds[limit]
        consequence: Exception | None = None
        while consequence or not is_done():
            if self._failure:  # closed by another thread
                raise self._failure
            if not consequence:
                interrupts.deliver()
            with self._closing_on_error():
                if time.monotonic() > deadline:
                    raise consequence or self._describe_stall(limit)
                for descriptor, _ in self._poller.poll(100):
                    if (error := self._receive(self._by_descriptor[descriptor])) and not consequence:
                        consequence, deadline = error, time.monotonic() + CAUSE_SECONDS

    def _receive(self, member: _WorkerHandle) -> Exception | None:
        """Raises a rank's own error, and returns one that another rank probably caused."""
        try:
            message = member.channel.receive()
        except OSError as error:
            raise self._describe_loss(member, error) from None
        member.heard = time.monotonic()
        if "result" in message:
            member.owed.popleft()[member.rank] = message["result"]
        elif "beat" in message:
            member.collectives = message["beat"]
        elif "progress" in message and member.rank == 0:
            self.on_progress()
        elif "log" in message:
            self._log(member.rank, message["level"], message["log"])
        elif "ended" in message:
            raise _ended(member.rank, message["ended"])
        elif "error" in message:
            text = f"Rank {member.rank}: {message['error']}"
            if "details" in message:
                raise worker.RankError(text, message["details"], member.rank)
            if message["kind"] != "PeerError":
                raise worker.OWN_ERRORS.get(message["kind"], DeviceError)(text)
            return DeviceError(f"{text} {likely_cause(text, '`ascend-llm doctor` checks the links.')}")
        return None

    def _log(self, rank: int, level: int, text: str) -> None:
        gist = text.partition(" To check again")[0]  # the rest names each rank's own file
        if gist not in self._logged and (rank == 0 or level >= logging.WARNING):
            self._logged.add(gist)
            logger.log(level, "%s", text if level < logging.WARNING else f"Rank {rank}: {text}")

    def _describe_loss(self, member: _WorkerHandle, error: OSError) -> Exception:
        if self._failure:
            return self._failure
        if member.process and member.process.wait(2) is not None:
            return _ended(member.rank, member.process.describe_end())
        if isinstance(error, TimeoutError) and error.errno is None:
            return self._describe_stall(STEP_VARIABLE)
        return DeviceError(
            f"The link to rank {member.rank} was lost: {error}. Check that host and the network."
        )

    def _describe_stall(self, limit: str) -> DeviceError:
        waiting = [member for member in self._members if member.owed]
        silent = [member for member in waiting if time.monotonic() - member.heard > 3 * worker.BEAT_SECONDS]
        fewest = min(member.collectives for member in waiting)
        behind = silent or [member for member in waiting if member.collectives == fewest]
        who = (
            "The ranks"
            if len(behind) == len(self._members)
            else f"Rank {', '.join(str(m.rank) for m in behind)}"
        )
        return DeviceError(
            f"{who} stalled for {self._seconds[limit]:g} s. If a call can rightly take longer, raise "
            f"{limit}.{self._graph_hint}"
        )


def _ended(rank: int, how: str) -> DeviceError:
    hint = " The kernel sends that signal when a host runs out of memory." if "(signal 9," in how else ""
    return DeviceError(f"Rank {rank} {how}.{hint}")


def _release(owner: int, members: list[_WorkerHandle], resources: contextlib.ExitStack) -> None:
    if os.getpid() != owner:  # a fork's copy
        return
    for member in members:
        if member.process:
            member.process.kill()
    for member in members:
        with contextlib.suppress(OSError):
            member.channel.connection.shutdown(socket.SHUT_RDWR)
        member.channel.connection.close()
        if member.process:
            member.process.close()
    resources.close()
