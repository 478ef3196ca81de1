"""An LLM's engine on a thread of its own, for callers on an event loop."""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

from ascend_llm.api.llm import LLM, Prompt, engine_of
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.params import SamplingParams
from ascend_llm.engine.request import Completion
from ascend_llm.errors import DeviceError

logger = logging.getLogger(__name__)

PROBE_SECONDS = 2
CLOSE_SECONDS = 10  # a step that is stuck in a driver cannot be waited for


class EngineStoppedError(Exception):
    """The engine is dead or shutting down."""


class Job:
    """The output of completions that begin and are cancelled together."""

    def __init__(self, count: int, *, streams: bool) -> None:
        self.unfinished, self.streams = count, streams
        self.held: list[StreamDelta] = []  # the engine thread's, until the caller has a reason to wake
        self._deltas: list[StreamDelta] = []
        self._failure: str | None = None
        self._ready = asyncio.Event()

    async def take(self) -> list[StreamDelta]:
        """Waits for deltas, and returns all since the last call. Only a stream gets them at each step."""
        await self._ready.wait()
        if self._failure is None:
            self._ready.clear()
        elif not self._deltas:
            raise EngineStoppedError(self._failure)
        deltas, self._deltas = self._deltas, []
        self.unfinished -= sum(delta.finish_reason is not None for delta in deltas)
        return deltas

    def deliver(self, deltas: list[StreamDelta]) -> None:
        self._deltas += deltas
        self._ready.set()

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._ready.set()


class AsyncEngine:
    """Its thread advances the engine, and hands the event loop the results at most once a step."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.engine = llm, engine_of(llm)
        self.failure: str | None = None  # why it takes no more jobs
        self.is_dead = False
        self.generated_tokens = 0
        self._jobs: set[Job] = set()
        self._wake = threading.Event()
        self._is_closing = False
        self._due: set[Job] = set()  # the engine thread's
        self._probed: asyncio.Event | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def prepare(self, prompt: Prompt, params: SamplingParams) -> list[Completion]:
        """May tokenise, so it is not for the loop's thread."""
        return self.engine.inputs.prepare(prompt, params)

    @contextlib.contextmanager
    def submit(self, completions: Sequence[Completion], *, streams: bool) -> Iterator[Job]:
        """They join the running batch. Leaving the block cancels those that have not finished."""
        self.check()
        job = Job(len(completions), streams=streams)
        self._jobs.add(job)
        try:
            self.engine.subscribe(completions, functools.partial(self._note, job))
            self.engine.submit(completions)
            self._wake.set()
            yield job
        finally:
            self._jobs.remove(job)
            self.engine.abort(completions)

    def check(self) -> None:
        if self.failure is not None:
            raise EngineStoppedError(self.failure)

    async def probe(self) -> None:
        """Like `check`. A busy engine notices a lost worker by itself, but an idle one has to ask."""
        if not self._jobs and self.failure is None:
            if self._probed is None or self._probed.is_set():
                self._probed = asyncio.Event()
                self._wake.set()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._probed.wait(), PROBE_SECONDS)
        self.check()

    def stop(self, reason: str) -> None:
        """Fails the open jobs and all later ones."""
        self.failure = self.failure or reason
        for job in self._jobs:
            job.fail(self.failure)
        if self._probed:
            self._probed.set()

    async def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, CLOSE_SECONDS)

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            while not self._is_closing:
                if self.engine.has_work:
                    self._step()
                else:
                    self._idle()
            self.engine.abort([])  # frees what was cancelled during the last step
        except BaseException as error:
            self.is_dead = True
            reason = f"The engine has stopped, and the server needs a restart. {str(error) or repr(error)}"
            logger.error("%s", reason, exc_info=not isinstance(error, DeviceError))
            self._on_loop(functools.partial(self.stop, reason))

    def _step(self) -> None:
        try:
            self.engine.advance()
        except Exception as error:
            self.engine.recover(error)
        self._hand_over()

    def _idle(self) -> None:
        self._wake.wait()
        self._wake.clear()
        probed = self._probed
        if probed and not probed.is_set():
            self.engine.ping()
            self._on_loop(probed.set)

    def _note(self, job: Job, delta: StreamDelta) -> None:
        job.held.append(delta)
        self.generated_tokens += len(delta.token_ids)
        if job.streams or delta.finish_reason:
            self._due.add(job)

    def _hand_over(self) -> None:
        batch = []
        while self._due:
            job = self._due.pop()
            batch.append((job, job.held))
            job.held = []
        if batch:
            self._on_loop(functools.partial(_deliver, batch))

    def _on_loop(self, call: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed during a long step
            self._loop.call_soon_threadsafe(call)


def _deliver(batch: list[tuple[Job, list[StreamDelta]]]) -> None:
    for job, deltas in batch:
        job.deliver(deltas)
