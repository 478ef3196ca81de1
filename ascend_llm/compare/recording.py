"""Runs a backend and writes down its taps. Both functions return notes for the user."""

from pathlib import Path

import torch

from ascend_llm.compare.explain.ranks import checksums
from ascend_llm.compare.formats import raw_folder, trace_folder
from ascend_llm.compare.judge.rounding import Baseline, Precision
from ascend_llm.compare.run.arithmetic import EXACT
from ascend_llm.compare.run.parallel import open_runner
from ascend_llm.compare.run.references import input_of
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.workload import Workload
from ascend_llm.runtime.layerwise import with_progress


def record_trace(model: ModelUnderTest, workload: Workload, folder: Path) -> list[str]:
    notes: list[str] = []
    with open_runner(model, model.sections, workload) as runner:
        # The rounding travels with the trace, because two traces are compared without the weights.
        precision = Precision(runner.dtype, model.parallelism.world_size)
        baseline = Baseline(model.stored, workload, precision, model.quantizer(runner.dtype), EXACT)
        if model.layer is not None:
            runner.hidden = input_of(model.layer, model.stored, workload, notes)
            baseline.start_from(runner.hidden)
        for section in with_progress("Tracing", model.sections):
            runner.load(section)
            baseline.load(section)
            taps, rounding = runner.advance(), baseline.accumulated({})
            sums = checksums(model.stored, section, taps)
            trace_folder.write_section(folder, section, taps, rounding, sums)
    trace_folder.write_manifest(folder, model, runner.facts, workload, notes)
    return notes


def record_raw(model: ModelUnderTest, workload: Workload, folder: Path) -> list[str]:
    section, workload = model.moe_section(), Workload(workload.prompt)
    assert section.layer is not None
    notes: list[str] = []
    with open_runner(model, [section], workload) as runner:
        hidden = input_of(section.layer, model.stored, workload, notes)
        runner.load(section)
        # The other files must follow from x_in.bin as it is stored.
        given = {"ffn_input": runner.run(hidden)["ffn_input"].to(torch.bfloat16)}
        raw_folder.write(folder, runner.run(hidden, given) | given)
    return notes
