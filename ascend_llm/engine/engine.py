"""The engine's front door, which `LLM` and the server share: submit, subscribe, abort, advance, recover."""

import contextlib
import functools
import itertools
import logging
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.engine.config import EngineConfig
from ascend_llm.engine.inputs import InputProcessor
from ascend_llm.engine.loop import StepLoop
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.request import Completion
from ascend_llm.errors import DeviceError
from ascend_llm.runtime.executor import Executor, LocalExecutor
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

    def __init__(self, executor: Executor, config: EngineConfig, prompt_builder: PromptBuilder) -> None:
        self.executor, self.config = executor, config
        self._loop = StepLoop(executor, config, prompt_builder)
        self._scheduler = self._loop.scheduler
        self.max_model_len = self._loop.max_model_len
        self.inputs = InputProcessor(executor.model, config, prompt_builder, self.max_model_len)
        self._arrivals: deque[Completion] = deque()  # submitted, and not yet with the scheduler
        self._has_aborted = False  # whether the queue may hold completions that nobody waits for
        self._suspects: list[Completion] = []  # those that the last failed step may have held
        self._lock = threading.RLock()  # only its owner can release it
        self._owner: int | None = None
        self._can_fork = isinstance(executor, LocalExecutor) and executor.traits.on_host
        self._is_lost_to_fork = False
        _engines.add(self)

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
        self._check_process()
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
        self._check_process()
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

    def reset_prefix_cache(self) -> bool:
        """Returns whether it could, which is only while no request is open."""
        with self.exclusive():
            self._update_queue()
            if not self.has_work:
                self._loop.restart()
            return not self.has_work

    def ping(self) -> None:
        """Raises if a worker is lost."""
        with self.exclusive():
            self.executor.ping()

    def exclusive(self) -> contextlib.AbstractContextManager[bool]:
        """For other users of the executor: no step runs meanwhile."""
        self._check_process()
        return self._turn(seconds=-1)

    def close(self) -> None:
        _engines.discard(self)
        if not self._is_lost_to_fork:  # the devices and the workers are the parent's
            self.executor.close()

    def _check_process(self) -> None:
        if self._is_lost_to_fork:
            raise DeviceError(
                "This LLM was made before the process forked, and its devices and workers stay with the "
                'parent. Create the LLM in the child, and start children with the "spawn" method.'
            )

    def _enter_child(self) -> None:
        """After a fork. Of the parent's threads, only the one that forked is here."""
        if self._owner != threading.get_ident():  # the fork did not wait for this engine's turn
            self._is_lost_to_fork = True
            self._lock, self._owner = threading.RLock(), None
            return
        torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads
        # A stream may still be read here, but the callers that waited in `generate` are gone.
        held = (*self._scheduler.running, *self._scheduler.waiting, *self._arrivals)
        self.abort(completion for completion in held if completion.request.on_delta is None)

    def _update_queue(self) -> None:
        if self._arrivals:
            has_client = self._arrivals[0].request.client is not None
            with DeferredInterrupts():  # or Ctrl-C could lose another caller's completion
                while self._arrivals:
                    self._scheduler.waiting.append(self._arrivals[0])
                    self._arrivals.popleft()  # only now, or another thread could find `has_work` false
            if has_client:
                self._scheduler.waiting = _in_turns(self._scheduler.waiting)
        if self._has_aborted:
            self._has_aborted = False
            self._scheduler.drop_cancelled()
        self._scheduler.drop_finished()

    def _restore_batch_size(self) -> None:
        self._suspects = []
        self._scheduler.max_running = self._scheduler.capacity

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


def _in_turns(waiting: Iterable[Completion]) -> deque[Completion]:
    """Each client's first completion, then each one's second, so that nobody waits for all of another's."""
    seen = Counter[object]()

    def turn(completion: Completion) -> int:
        seen[completion.request.client] += 1
        return seen[completion.request.client]

    return deque(sorted(waiting, key=turn))


_engines = weakref.WeakSet[Engine]()
_forking = threading.local()  # `turns`: those that this thread holds while it forks


def _before_fork() -> None:
    """Waits for running steps to end, so that the child inherits none that is half done."""
    _forking.turns = contextlib.ExitStack()
    for engine in list(_engines):
        if engine._can_fork and not engine._is_lost_to_fork:
            _forking.turns.enter_context(engine.exclusive())


def _after_fork_in_parent() -> None:
    _forking.turns.close()


def _after_fork_in_child() -> None:
    with _forking.turns:
        for engine in list(_engines):
            engine._enter_child()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
