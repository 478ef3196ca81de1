"""Three passes over the layers: measure the float model, write the new one, and run what was written."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

import ascend_llm
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.checkpoint.formats.modelslim import DYNAMIC, FLOAT
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import check_integer, check_number
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize import checks
from ascend_llm.quantize.calibration_text import BUILT_IN, LEAST_TOKENS, Sequences, read_clean, take_sample
from ascend_llm.quantize.folding import end_tensors, layer_tensors, left_out_tensors
from ascend_llm.quantize.quality import Quality, Tally
from ascend_llm.quantize.report import REPORT_FILE, VERSION, GroupReport, Report
from ascend_llm.quantize.sensitivity import Sensitivity, choose_float, measure_layer, smooth_head
from ascend_llm.quantize.smoothing import Smoothing
from ascend_llm.quantize.writer import Writer
from ascend_llm.runtime.layerwise import HEAD, LayerwiseModel, Prefill, with_progress
from ascend_llm.util.files import check_new_folder, whole_folder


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
        keep_float: Groups that stay float in any case, such as "layers.7.down" or "layers.*.qkv". A layer's
            experts keep all their projections in float, or none.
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
    named = checks.named_groups(keep_float, stored.config)
    sample = take_sample(text, str(text_file), Tokenizer(stored.source.folder), stored.config, most_tokens)

    with whole_folder(folder) as draft:
        named_roles = Counter(name.rpartition(".")[2] for name in named)
        float_share = min(1, budget + max(named_roles.values(), default=0) / stored.config.num_layers)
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
            original = LayerwiseModel(stored, backend)
            held_out = _scored_batches(original, sample.held_out)
            measured, head = _measure(original, sample.calibration, held_out, quantize_head)
            kept = choose_float(measured, budget, named)
            recipe: dict[str, object] = {
                "version": VERSION,
                "release": ascend_llm.__version__,
                "calibration": "built-in" if calibration is None else text_file.name,
                "calibration_sha256": hashlib.sha256(text.encode()).hexdigest(),
                "calibration_tokens": sum(map(len, sample.calibration)),
                "float_budget": budget,
                "kept_float": [each.name for each in measured if each.name in kept],
                "head": DYNAMIC if quantize_head else FLOAT,
            }
            smoothings = {each.name: each.smoothing for each in measured if each.name not in kept}
            writer.add_shard(end_tensors(stored, head))
            for index in with_progress("Writing", range(stored.config.num_layers), logged=True):
                writer.add_shard(layer_tensors(stored, index, smoothings))
            if stored.left_out():
                writer.add_shard(left_out_tensors(stored))
            writer.add_listings(recipe)
            written = StoredModel(ModelSource(draft))
            quality = _evaluate(original, LayerwiseModel(written, backend), sample.held_out, held_out)
        finally:
            torch.set_num_threads(own_threads)

        groups = []
        for each in measured:
            kind = FLOAT if each.name in kept else DYNAMIC
            groups.append(GroupReport(each.name, kind, each.smoothing.strength, math.sqrt(each.error)))
        before, after = (each.own_bytes(dtype.itemsize).total for each in (stored, written))
        name = stored.source.hub_name or stored.source.folder.resolve().name
        report = Report(name, recipe, before, after, quality, groups)
        writer.add_json(REPORT_FILE, report.to_json())
    return report


def _scored_batches(model: LayerwiseModel, sequences: Sequences) -> list[Prefill]:
    """One for each sequence, because a logit for every token and word takes much memory."""
    return [Prefill(model, [tokens], scored=True) for tokens in sequences]


def _measure(
    model: LayerwiseModel, sequences: Sequences, held_out: list[Prefill], with_head: bool
) -> tuple[list[Sensitivity], Smoothing | None]:
    """Also takes the `held_out` batches through all the layers."""
    pairs = math.ceil(len(sequences) / 2)  # each from distant parts of the text
    batches = [Prefill(model, sequences[first::pairs], scored=False) for first in range(pairs)]
    measured = []
    for _ in model.each_layer("Measuring", batches + held_out):
        measured += measure_layer(model, batches)
        for batch in held_out:
            batch.advance(model)
    head = None
    if with_head:
        model.load(HEAD)
        head = smooth_head(model, batches)
    model.unload()
    return measured, head


def _evaluate(
    original: LayerwiseModel, written: LayerwiseModel, sequences: Sequences, in_float: list[Prefill]
) -> Quality:
    """Through the ordinary loader, so the figures are those of the files."""
    written.stored.check()
    batches = _scored_batches(written, sequences)
    for _ in written.each_layer("Checking", batches):
        for batch in batches:
            batch.advance(written)
    written.load(HEAD)
    original.load(HEAD)
    tally = Tally()
    for tokens, exact, batch in zip(sequences, in_float, batches, strict=True):
        tally.add(tokens, _logits(original, exact), _logits(written, batch))
    return tally.quality()


def _logits(model: LayerwiseModel, batch: Prefill) -> torch.Tensor:
    return batch.advance(model, ["logits"])["logits"]
