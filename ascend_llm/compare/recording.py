"""Runs a backend and writes down its taps."""

import logging
from pathlib import Path

import torch

from ascend_llm.compare import raw_folder, trace_folder
from ascend_llm.compare.progress import with_progress
from ascend_llm.compare.references import input_of
from ascend_llm.compare.rounding import Precision
from ascend_llm.compare.runner import Runner, Stream
from ascend_llm.compare.stages import Part
from ascend_llm.compare.subject import Subject
from ascend_llm.compare.workload import Workload
from ascend_llm.compare.yardstick import Yardstick
from ascend_llm.models.decoder import Hidden

logger = logging.getLogger(__name__)


def record_trace(subject: Subject, workload: Workload, folder: Path) -> None:
    stored, backend = subject.stored, subject.open_backend(subject.parts)
    tested = Stream(Runner(stored, backend, workload))
    # The rounding travels with the trace, because two traces are compared without the weights.
    yardstick = Yardstick(stored, workload, Precision(backend.dtype))
    notes: list[str] = []
    if subject.layer is not None:
        tested.hidden = Hidden(input_of(subject.layer, stored, workload, notes))
        yardstick.start_from(tested.hidden)
    for part in with_progress(subject.parts, "Tracing"):
        tested.runner.load(part)
        yardstick.load(part)
        trace_folder.write_part(folder, part, tested.advance(), yardstick.accumulated({}))
    trace_folder.write_manifest(folder, subject, backend, workload, notes)
    for note in notes:
        logger.warning(note)


def record_raw(subject: Subject, workload: Workload, folder: Path) -> None:
    layer, workload = subject.moe_layer(), Workload(workload.prompt)
    part = Part.of_layer(layer)
    runner = Runner(subject.stored, subject.open_backend([part]), workload)
    notes: list[str] = []
    entering = Hidden(input_of(layer, subject.stored, workload, notes))
    runner.load(part)
    # The other files must follow from x_in.bin as it is stored.
    given = {"ffn_input": runner.run(entering)["ffn_input"].to(torch.bfloat16)}
    raw_folder.write(folder, runner.run(entering, given) | given)
    for note in notes:
        logger.warning(note)
