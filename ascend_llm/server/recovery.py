"""Keeps a step that fails from ending the requests that merely shared it."""

import logging

from ascend_llm.engine.engine import Engine
from ascend_llm.engine.request import Completion
from ascend_llm.errors import DeviceError

logger = logging.getLogger(__name__)


class Recovery:
    """After a failure the batch is halved and computed again, until a completion fails alone."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._full_width = engine.scheduler.max_running
        self._suspects: list[Completion] = []

    def advance(self) -> None:
        """Runs one step. Raises only if the engine is past saving."""
        scheduler = self._scheduler
        if self._suspects and all(completion.finish_reason for completion in self._suspects):
            self._widen()
        alone = self._oldest() if scheduler.max_running == 1 else []
        try:
            self._engine.advance()
        except DeviceError:
            raise
        except Exception as error:
            logger.exception("A step failed.")
            self._engine.check_alive()
            if alone:
                if not alone[0].finish_reason:
                    alone[0].fail(f"This request made its step fail: {error!r}")
                self._widen()
            elif suspects := self._oldest():
                self._suspects, scheduler.max_running = suspects, max(1, len(suspects) // 2)

    def _oldest(self) -> list[Completion]:
        """Those that a step can hold."""
        scheduler = self._scheduler
        in_order = (*scheduler.running, *scheduler.waiting)
        return [each for each in in_order if not each.finish_reason][: scheduler.max_running]

    def _widen(self) -> None:
        self._suspects, self._scheduler.max_running = [], self._full_width
