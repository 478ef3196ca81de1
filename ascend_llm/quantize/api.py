"""Three passes over the layers: measure the float model, write the new one, and run what was written."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import ascend_llm
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.interface import Backend
from ascend_llm.checkpoint.formats.modelslim import DYNAMIC, FLOAT
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import check_integer, check_number
from ascend_llm.models.decoder import Ends, Layer
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize import checks
from ascend_llm.quantize.batches import Batch, calibration_batches, scored_batches
from ascend_llm.quantize.calibration_text import BUILT_IN, LEAST_TOKENS, Sample, read_clean, take_sample
from ascend_llm.quantize.folding import end_tensors, layer_tensors
from ascend_llm.quantize.progress import each_layer
from ascend_llm.quantize.projections import ROLES
from ascend_llm.quantize.quality import Quality, Tally
from ascend_llm.quantize.report import REPORT_FILE, VERSION, GroupReport, Report
from ascend_llm.quantize.selection import choose_float
from ascend_llm.quantize.sensitivity import Finding, smooth_head, survey_layer
from ascend_llm.quantize.smoothing import Smoothing
from ascend_llm.quantize.writer import Writer
from ascend_llm.util.files import check_new_folder, whole_folder


@dataclass(frozen=True)
class Measured:
    findings: list[Finding]
    head: Smoothing | None
    held_out: list[Batch]  # after the float model's last layer


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    calibration: str | os.PathLike[str] | None = None,
    calibration_tokens: int = 4096,
    float_budget: float = 0.05,
    keep_float: Sequence[str] = (),
    quantize_head: bool = False,
    revision: str | None = None,
    threads: int | None = None,
) -> Report:
    """Writes a W8A8_DYNAMIC checkpoint in ModelSlim's format, on the CPU. `out` appears whole or not at all.

    Args:
        calibration: A text file to use in place of the built-in one. A quarter is held out for the report.
        calibration_tokens: The most to take of that text.
        float_budget: The share of the layers' weights that may stay float because int8 harms them most.
        keep_float: Groups that stay float in any case, such as "layers.7.down" or "layers.*.qkv".
        quantize_head: Whether the vocabulary projection becomes int8 too.
    """
    most_tokens = check_integer("calibration_tokens", calibration_tokens, LEAST_TOKENS)
    budget = check_number("float_budget", float_budget, 0, 1)
    threads = None if threads is None else check_integer("threads", threads, 1, 1024)
    folder = check_new_folder(out)
    text_file = BUILT_IN if calibration is None else Path(os.path.expanduser(calibration))
    text = read_clean(text_file)
    stored = StoredModel(ModelSource.find(model, revision))
    checks.check_source(stored, str(model))
    layers = stored.config.num_layers
    named = checks.named_groups(keep_float, layers)
    sample = take_sample(text, str(text_file), Tokenizer(stored.source.folder), stored.config, most_tokens)

    with whole_folder(folder) as draft:
        named_roles = [sum(name.endswith(role) for name in named) for role in ROLES]
        float_share = min(1, budget + max(named_roles) / layers)
        checks.check_room(stored, 2, float_share, draft, folder)  # before a download, and after it
        stored.check()
        dtype = stored.dtype()
        checks.check_room(stored, dtype.itemsize, float_share, draft, folder)
        writer = Writer(stored, draft, folder)
        writer.add_side_files()

        backend = CpuBackend(dtype, threads)
        own_threads = torch.get_num_threads()
        torch.set_num_threads(min(own_threads, backend.threads))
        try:
            measured = _measure(stored, backend, sample, quantize_head)
            kept = choose_float(measured.findings, budget, named)
            recipe: dict[str, object] = {
                "version": VERSION,
                "release": ascend_llm.__version__,
                "calibration": "built-in" if calibration is None else text_file.name,
                "calibration_sha256": hashlib.sha256(text.encode()).hexdigest(),
                "calibration_tokens": sum(map(len, sample.calibration)),
                "float_budget": budget,
                "kept_float": [finding.name for finding in measured.findings if finding.name in kept],
                "head": DYNAMIC if quantize_head else FLOAT,
            }
            _write(stored, writer, measured, kept)
            writer.add_listings(recipe)
            written = StoredModel(ModelSource(draft))
            quality = _evaluate(stored, written, backend, sample, measured.held_out)
        finally:
            torch.set_num_threads(own_threads)

        groups = [
            GroupReport(
                f.name, FLOAT if f.name in kept else DYNAMIC, f.smoothing.strength, math.sqrt(f.error)
            )
            for f in measured.findings
        ]
        sizes = (each.own_bytes(dtype.itemsize).total for each in (stored, written))
        name = stored.source.hub_name or stored.source.folder.resolve().name
        report = Report(name, recipe, next(sizes), next(sizes), quality, groups)
        writer.add_json(REPORT_FILE, report.to_json())
    return report


def _measure(stored: StoredModel, backend: Backend, sample: Sample, with_head: bool) -> Measured:
    calibration = calibration_batches(sample.calibration, stored.config, backend)
    held_out = scored_batches(sample.held_out, stored.config, backend)
    _embed(stored, backend, calibration + held_out)
    findings = []
    for index in each_layer("Measuring", stored.config.num_layers):
        layer = Layer(stored, index, backend)
        findings += survey_layer(stored, index, layer, calibration)
        _advance(layer, held_out)
        del layer  # before the next is read
    head = smooth_head(stored, Ends(stored, backend), calibration) if with_head else None
    return Measured(findings, head, held_out)


def _write(stored: StoredModel, writer: Writer, measured: Measured, kept: set[str]) -> None:
    smoothings = {
        finding.name: finding.smoothing for finding in measured.findings if finding.name not in kept
    }
    writer.add_shard(end_tensors(stored, measured.head))
    for index in each_layer("Writing", stored.config.num_layers):
        writer.add_shard(layer_tensors(stored, index, smoothings, kept))


def _evaluate(
    stored: StoredModel, written: StoredModel, backend: Backend, sample: Sample, in_float: list[Batch]
) -> Quality:
    """Through the ordinary loader, so the figures are those of the files."""
    written.check()
    batches = scored_batches(sample.held_out, written.config, backend)
    _embed(written, backend, batches)
    for index in each_layer("Checking", written.config.num_layers):
        _advance(Layer(written, index, backend), batches)
    tally, float_ends, ends = Tally(), Ends(stored, backend), Ends(written, backend)
    for tokens, exact, batch in zip(sample.held_out, in_float, batches, strict=True):
        tally.add(tokens, exact.logits(float_ends), batch.logits(ends))
    return tally.quality()


def _embed(stored: StoredModel, backend: Backend, batches: list[Batch]) -> None:
    ends = Ends(stored, backend)
    for batch in batches:
        batch.embed(ends)


def _advance(layer: Layer, batches: list[Batch]) -> None:
    for batch in batches:
        batch.advance(layer)
