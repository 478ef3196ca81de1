"""Turns a device's overlaps off, so that a benchmark can show what they gain."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from ascend_llm import LLM
from ascend_llm.api.llm import engine_of
from ascend_llm.backends.ascend.kernels import UPDATE_BEFORE_REPLAY


@contextlib.contextmanager
def one_thing_at_a_time(llm: LLM) -> Iterator[None]:
    """Every fallback at once: update, replay the model, sample eagerly, and only then plan the next step."""
    engine = engine_of(llm)
    runner = engine.executor.runners["engine"]
    with (
        mock.patch.dict(getattr(runner.backend, "kernels", {}), graph_update=UPDATE_BEFORE_REPLAY),
        mock.patch.object(runner, "_replays_whole_steps", False),
        mock.patch.object(engine._loop, "_submit_ahead", return_value=None),
    ):
        yield
