"""The engine's front door, which `LLM` and the server share: submit, subscribe, abort, advance, recover."""

import contextlib
import functools
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ascend_llm.checkpoint.text.prompts import Prompter
from ascend_llm.engine.config import EngineConfig
from ascend_llm.engine.inputs import InputProcessor
from ascend_llm.engine.loop import StepLoop
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.request import Completion
from ascend_llm.errors import DeviceError
from ascend_llm.runtime.executor import Executor
from ascend_llm.util.interrupts import DeferredInterrupts

logger = logging.getLogger(__name__)

Listener = Callable[[StreamDelta], None]


class EngineStats(NamedTuple):
    running: int  # completions in the batch
    waiting: int
    cache_usage: float  # the share of the KV pages that they hold, from 0 to 1


class Engine:
    """Any thread may call any method. The engine has no thread: whoever advances runs everyone's requests.

    `inputs` makes the completions to submit. Only the thread that has the turn touches the step loop.
    """

    def __init__(self, executor: Executor, config: EngineConfig, prompter: Prompter) -> None:
        self.executor, self.config = executor, config
        self._loop = StepLoop(executor, config, prompter.tokenizer)
        self._scheduler = self._loop.scheduler
        self.max_model_len = self._loop.max_model_len
        self.inputs = InputProcessor(executor.model, config, prompter, self.max_model_len)
        self._arrivals: deque[Completion] = deque()  # submitted, and not yet with the scheduler
        self._has_aborted = False  # whether the queue may hold completions that nobody waits for
        self._suspects: list[Completion] = []  # those that the last failed step may have held
        self._lock = threading.RLock()  # only its owner can release it
        self._owner: int | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._arrivals or self._scheduler.running or self._scheduler.waiting)

    def stats(self) -> EngineStats:
        waiting, pages = len(self._arrivals) + len(self._scheduler.waiting), self._loop.pages
        return EngineStats(len(self._scheduler.running), waiting, 1 - pages.free / pages.count)

    def subscribe(self, completions: Sequence[Completion], listener: Listener) -> None:
        """Call it before `submit`. The thread that runs a step gives `listener` what the step added.

        A delta's index is a place in `completions`, where each request's completions must lie together.
        """

        def tell(first_place: int, delta: StreamDelta) -> None:
            delta.index += first_place
            listener(delta)

        for place, completion in enumerate(completions):
            if completion.index == 0:
                completion.request.on_delta = functools.partial(tell, place)

    def submit(self, completions: Iterable[Completion]) -> None:
        self._arrivals.extend(completions)

    def abort(self, completions: Iterable[Completion]) -> None:
        """Never blocks: the garbage collector may call it for an abandoned stream, even during a step."""
        for completion in completions:
            if not completion.finish_reason:
                completion.finish_reason = "abort"
                self._has_aborted = True
        with self._turn(seconds=0) as granted:
            if granted:
                self._update_queue()

    def advance(self) -> None:
        """Runs one step, or waits a moment for the thread that is running one.

        If the step raises, so does this. The open completions then stay queued, to be computed again.
        """
        with self._turn(seconds=0.005) as granted:
            if not granted:
                return
            try:
                self._update_queue()
                if self._suspects and all(completion.finish_reason for completion in self._suspects):
                    self._restore_batch_size()
                self._loop.step()
            except BaseException:
                with DeferredInterrupts():
                    oldest_first = itertools.chain(self._scheduler.running, self._scheduler.waiting)
                    self._suspects = list(itertools.islice(oldest_first, self._scheduler.max_running))
                    self._loop.restart()
                raise

    def recover(self, error: Exception) -> None:
        """For a caller that has to go on after `advance` raised `error`. Raises if the engine is past saving.

        Each call halves the batch, until a completion fails alone. Those that merely shared its step go on.
        """
        if isinstance(error, DeviceError):
            raise error
        logger.error("A step failed.", exc_info=error)
        with self.exclusive():
            self._loop.restart()
            self._loop.warm_up()  # raises if even the smallest step fails
            if self._scheduler.max_running > 1 and self._suspects:
                self._scheduler.max_running = max(1, len(self._suspects) // 2)
                return
            for completion in self._suspects:
                if not completion.finish_reason:
                    completion.fail(f"This request made its step fail: {error!r}")
            self._restore_batch_size()

    def ping(self) -> None:
        """Raises if a worker is lost."""
        with self.exclusive():
            self.executor.ping()

    def exclusive(self) -> contextlib.AbstractContextManager[bool]:
        """For other users of the executor: no step runs meanwhile."""
        return self._turn(seconds=-1)

    def _update_queue(self) -> None:
        if self._arrivals:
            with DeferredInterrupts():  # or Ctrl-C could lose another caller's completion
                while self._arrivals:
                    self._scheduler.waiting.append(self._arrivals.popleft())
        if self._has_aborted:
            self._has_aborted = False
            self._scheduler.drop_cancelled()
        self._scheduler.drop_finished()

    def _restore_batch_size(self) -> None:
        self._suspects = []
        self._scheduler.max_running = self.config.max_num_seqs

    @contextlib.contextmanager
    def _turn(self, seconds: float) -> Iterator[bool]:
        """Yields whether this thread may change the engine. It may not in the middle of its own turn."""
        if self._owner == threading.get_ident():
            yield False
            return
        try:
            granted = self._lock.acquire(timeout=seconds)  # Ctrl-C may land before `granted` is set
            if granted:
                self._owner = threading.get_ident()
            yield granted
        finally:
            if self._owner == threading.get_ident():
                self._owner = None
            try:  # noqa: SIM105  fewer places for an interrupt to land
                self._lock.release()
            except RuntimeError:
                pass
