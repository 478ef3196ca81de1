"""Runs a backend and writes down its taps."""

import logging
from pathlib import Path

import torch

from ascend_llm.compare.explain.checksums import checksums
from ascend_llm.compare.formats import raw_folder, trace_folder
from ascend_llm.compare.judge.rounding import Yardstick
from ascend_llm.compare.judge.tolerance import Precision
from ascend_llm.compare.progress import with_progress
from ascend_llm.compare.run.parallel import open_runner
from ascend_llm.compare.run.references import input_of
from ascend_llm.compare.run.runner import Stream
from ascend_llm.compare.run.tested import Subject
from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import Part
from ascend_llm.models.decoder import Hidden

logger = logging.getLogger(__name__)


def record_trace(subject: Subject, workload: Workload, folder: Path) -> None:
    stored = subject.stored
    notes: list[str] = []
    with open_runner(subject, subject.parts, workload) as runner:
        tested = Stream(runner)
        # The rounding travels with the trace, because two traces are compared without the weights.
        precision = Precision(runner.dtype, subject.choice.tensor_parallel_size)
        yardstick = Yardstick(stored, workload, precision, subject.quantizer(runner.dtype), Quantizer())
        if subject.layer is not None:
            tested.hidden = Hidden(input_of(subject.layer, stored, workload, notes))
            yardstick.start_from(tested.hidden)
        for part in with_progress(subject.parts, "Tracing"):
            runner.load(part)
            yardstick.load(part)
            taps = tested.advance()
            trace_folder.write_part(
                folder, part, taps, yardstick.accumulated({}), checksums(stored, part, taps)
            )
        trace_folder.write_manifest(folder, subject, runner.describe(), workload, notes)
    for note in notes:
        logger.warning(note)


def record_raw(subject: Subject, workload: Workload, folder: Path) -> None:
    layer, workload = subject.moe_layer(), Workload(workload.prompt)
    part = Part.of_layer(layer)
    notes: list[str] = []
    with open_runner(subject, [part], workload) as runner:
        entering = Hidden(input_of(layer, subject.stored, workload, notes))
        runner.load(part)
        # The other files must follow from x_in.bin as it is stored.
        given = {"ffn_input": runner.run(entering)["ffn_input"].to(torch.bfloat16)}
        raw_folder.write(folder, runner.run(entering, given) | given)
    for note in notes:
        logger.warning(note)
