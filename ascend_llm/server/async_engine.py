"""An LLM's engine on a thread of its own, for callers on an event loop."""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

from ascend_llm.api.llm import LLM, engine_of
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.request import Completion
from ascend_llm.errors import DeviceError
from ascend_llm.server.errors import ApiError

logger = logging.getLogger(__name__)

PROBE_SECONDS = 2
PROGRESS_TOKENS = 64  # how often a subscription that does not stream tells its size
CLOSE_SECONDS = 10  # a step that is stuck in a driver cannot be waited for


class EngineStoppedError(Exception):
    """The engine is dead or shutting down."""


class Subscription:
    """The output of completions that begin and are cancelled together.

    The engine's thread adds to it, and the event loop takes from it. Deltas that wait are joined into one for
    each completion, which saves memory and gives a client that has fallen behind its backlog at once.
    """

    def __init__(self, count: int, on_progress: Callable[[int], None], *, streams: bool) -> None:
        self.unfinished = count  # as far as the deltas that were taken tell
        self._on_progress, self._streams = on_progress, streams
        self._running, self._tokens, self._has_error = count, 0, False
        self._deltas: dict[int, StreamDelta] = {}
        self._lock = threading.Lock()  # for `_deltas`
        self._failure: Exception | None = None
        self._ready = asyncio.Event()

    @property
    def _can_take(self) -> bool:
        return self._streams or self._has_error or not self._running

    def add(self, delta: StreamDelta) -> bool:
        """Returns whether the event loop should call `notify` after this step."""
        with self._lock:
            joined = self._deltas.setdefault(delta.index, delta)
            if joined is not delta:
                joined.text += delta.text
                joined.token_ids += delta.token_ids
                if joined.logprobs is not None:
                    joined.logprobs += delta.logprobs or []
                joined.finish_reason = delta.finish_reason
        self._has_error |= delta.finish_reason == "error"
        self._running -= delta.finish_reason is not None
        reports_so_far = self._tokens // PROGRESS_TOKENS
        self._tokens += len(delta.token_ids)
        return self._can_take or self._tokens // PROGRESS_TOKENS > reports_so_far

    def notify(self) -> None:
        if self._running:
            self._on_progress(self._tokens)
        if self._can_take:
            self._ready.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._ready.set()

    async def take(self) -> list[StreamDelta]:
        """A stream gets what is new, in the order of the completions. Others wait for the end or an error."""
        await self._ready.wait()
        if self._failure is None:
            self._ready.clear()
        elif not (self._deltas and self._can_take):
            raise self._failure
        with self._lock:
            deltas, self._deltas = self._deltas, {}
        self.unfinished -= sum(delta.finish_reason is not None for delta in deltas.values())
        return [deltas[index] for index in sorted(deltas)]


class AsyncEngine:
    """Its thread advances the engine, and hands the event loop the results at most once a step."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.engine = llm, engine_of(llm)
        self.failure: str | None = None  # why it takes no more subscriptions
        self.is_dead = False
        self.generated_tokens = 0
        self._subscriptions: dict[Subscription, Sequence[Completion]] = {}
        self._wake = threading.Event()
        self._is_closing = False
        self._due: set[Subscription] = set()  # the engine thread's
        self._probed: asyncio.Event | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    @contextlib.contextmanager
    def submit(
        self, completions: Sequence[Completion], on_progress: Callable[[int], None], *, streams: bool
    ) -> Iterator[Subscription]:
        """They join the running batch. Leaving the block cancels those that have not finished.

        `on_progress` gets the number of tokens so far. An ApiError that it raises ends the subscription.
        """
        self.check()
        subscription = Subscription(len(completions), on_progress, streams=streams)
        self._subscriptions[subscription] = completions
        try:
            for completion in completions:
                completion.request.client = subscription
            self.engine.subscribe(completions, functools.partial(self._note, subscription))
            self.engine.submit(completions)
            self._wake.set()
            yield subscription
        finally:
            del self._subscriptions[subscription]
            self.engine.abort(completions)

    def check(self) -> None:
        if self.failure is not None:
            raise EngineStoppedError(self.failure)

    async def probe(self) -> None:
        """Like `check`. A busy engine notices a lost worker by itself, but an idle one has to ask."""
        if not self._subscriptions and self.failure is None:
            if self._probed is None or self._probed.is_set():
                self._probed = asyncio.Event()
                self._wake.set()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._probed.wait(), PROBE_SECONDS)
        self.check()

    def stop(self, reason: str) -> None:
        """Fails the open subscriptions and all later ones."""
        self.failure = self.failure or reason
        for subscription in self._subscriptions:
            subscription.fail(EngineStoppedError(self.failure))
        if self._probed:
            self._probed.set()

    async def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, CLOSE_SECONDS)

    def _notify(self, subscriptions: set[Subscription]) -> None:
        for subscription in subscriptions & self._subscriptions.keys():
            try:
                subscription.notify()
            except ApiError as error:
                subscription.fail(error)
                # At once, since its client may not be reading.
                self.engine.abort(self._subscriptions[subscription])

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
        if self._due:
            self._on_loop(functools.partial(self._notify, self._due))
            self._due = set()

    def _idle(self) -> None:
        self._wake.wait()
        self._wake.clear()
        probed = self._probed
        if probed and not probed.is_set():
            self.engine.ping()
            self._on_loop(probed.set)

    def _note(self, subscription: Subscription, delta: StreamDelta) -> None:
        self.generated_tokens += len(delta.token_ids)
        if subscription.add(delta):
            self._due.add(subscription)

    def _on_loop(self, call: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed during a long step
            self._loop.call_soon_threadsafe(call)
