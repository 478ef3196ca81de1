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
from ascend_llm.checkpoint.formats.modelslim import DYNAMIC, FLOAT, INT4_DYNAMIC
from ascend_llm.checkpoint.formats.planned import W8A8
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import check_integer, check_number
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize import checks
from ascend_llm.quantize.calibration_text import BUILT_IN, LEAST_TOKENS, Sequences, read_clean, take_sample
from ascend_llm.quantize.folding import Recipe, end_tensors, layer_tensors, left_out_tensors
from ascend_llm.quantize.projections import layer_matmuls
from ascend_llm.quantize.quality import Quality, Tally
from ascend_llm.quantize.report import REPORT_FILE, VERSION, GroupReport, Report
from ascend_llm.quantize.schemes import Scheme
from ascend_llm.quantize.sensitivity import (
    Sensitivity,
    choose_float,
    choose_int8,
    collect_inputs,
    measure_layer,
    smooth_head,
)
from ascend_llm.quantize.smoothing import Smoothing
from ascend_llm.quantize.writer import Writer
from ascend_llm.runtime.layerwise import HEAD, LayerwiseModel, Prefill, with_progress
from ascend_llm.util.files import check_new_folder, whole_folder

FOUR_BIT_TYPES = {"w4a8": INT4_DYNAMIC, "w4a16": "W4A16"}  # in the report


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    scheme: str = "w8a8",
    group_size: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    calibration_tokens: int = 4096,
    float_budget: float = 0.05,
    keep_float: Sequence[str] = (),
    quantize_head: bool = False,
    revision: str | None = None,
    threads: int | None = None,
) -> Report:
    """Writes a quantised checkpoint, on the CPU. `out` appears whole or not at all.

    Args:
        scheme: "w8a8" or "w4a8" in ModelSlim's format, or "w4a16" in that of compressed-tensors.
        group_size: Inputs that share a scale at 4 bits. By default 64, or 256 for W4A8's experts.
        calibration: A text file to use in place of the built-in one. A quarter is held out for the report.
        calibration_tokens: The most to take of that text.
        float_budget: The share of the layers' weights that may be spared because rounding harms them most.
            They stay float, or become int8 in place of 4 bits.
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
    chosen = Scheme.of(scheme, group_size, stored)
    named = checks.named_groups(keep_float, stored.config)
    sample = take_sample(text, str(text_file), Tokenizer(stored.source.folder), stored.config, most_tokens)

    with whole_folder(folder) as draft:
        named_roles = Counter(name.rpartition(".")[2] for name in named)
        float_share = min(1, budget + max(named_roles.values(), default=0) / stored.config.num_layers)
        checks.check_room(stored, 2, float_share, draft, folder)  # before a download, and after it
        stored.check()
        dtype = stored.dtype()
        checks.check_room(stored, dtype.itemsize, float_share, draft, folder)
        writer = Writer(stored, chosen, draft, folder)
        writer.add_side_files()

        backend = CpuBackend(dtype, threads)
        own_threads = torch.get_num_threads()
        torch.set_num_threads(min(own_threads, backend.threads))
        try:
            original = LayerwiseModel(stored, backend)
            held_out = _scored_batches(original, sample.held_out)
            measured, head = _measure(original, chosen, sample.calibration, held_out, quantize_head)
            kept, four_bits = _choose_types(stored, chosen, measured, budget, named)
            recipe: dict[str, object] = {
                "version": VERSION,
                "release": ascend_llm.__version__,
                "calibration": "built-in" if calibration is None else text_file.name,
                "calibration_sha256": hashlib.sha256(text.encode()).hexdigest(),
                "calibration_tokens": sum(map(len, sample.calibration)),
                "float_budget": budget,
                "kept_float": [each.name for each in measured if each.name in kept],
                "head": DYNAMIC if quantize_head else FLOAT,
                "scheme": chosen.name,
                "group_size": chosen.group_size,
            }
            smoothings = {each.name: each.smoothing for each in measured if each.name not in kept}
            writer.add_shard(end_tensors(stored, chosen, head))
            _write_layers(original, writer, Recipe(chosen, smoothings, four_bits), sample.calibration)
            if stored.left_out():
                writer.add_shard(left_out_tensors(stored))
            writer.add_listings(recipe)
            written = StoredModel(ModelSource(draft))
            quality = _evaluate(original, LayerwiseModel(written, backend), sample.held_out, held_out)
        finally:
            torch.set_num_threads(own_threads)

        groups = []
        for each in measured:
            kind = (
                FLOAT if each.name in kept else FOUR_BIT_TYPES[scheme] if each.name in four_bits else DYNAMIC
            )
            groups.append(GroupReport(each.name, kind, each.smoothing.strength, math.sqrt(each.error)))
        before, after = (each.own_bytes(dtype.itemsize).total for each in (stored, written))
        name = stored.source.hub_name or stored.source.folder.resolve().name
        report = Report(name, recipe, before, after, quality, groups)
        writer.add_json(REPORT_FILE, report.to_json())
    return report


def _scored_batches(model: LayerwiseModel, sequences: Sequences) -> list[Prefill]:
    """One for each sequence, because a logit for every token and word takes much memory."""
    return [Prefill(model, [tokens], scored=True) for tokens in sequences]


def _calibration_batches(model: LayerwiseModel, sequences: Sequences) -> list[Prefill]:
    pairs = math.ceil(len(sequences) / 2)  # each from distant parts of the text
    return [Prefill(model, sequences[first::pairs], scored=False) for first in range(pairs)]


def _choose_types(
    stored: StoredModel, scheme: Scheme, measured: list[Sensitivity], budget: float, named: set[str]
) -> tuple[set[str], set[str]]:
    """The products that stay float, and those that get 4 bits. The others become int8."""
    if scheme.name == W8A8:
        return choose_float(measured, budget, named), set()
    kept, layers = choose_float(measured, 0, named), range(stored.config.num_layers)
    matmuls = (matmul for index in layers for matmul in layer_matmuls(stored, index).values())
    narrow = {matmul.name for matmul in matmuls if scheme.has_four_bits(matmul)} - kept
    candidates = [each for each in measured if each.name in narrow]
    return kept, {each.name for each in candidates} - choose_int8(candidates, budget)


def _write_layers(model: LayerwiseModel, writer: Writer, recipe: Recipe, sequences: Sequences) -> None:
    """Rounding to 4 bits needs the calibration text's inputs again."""
    stored = model.stored
    if not recipe.four_bits:
        for index in with_progress("Writing", range(stored.config.num_layers), logged=True):
            writer.add_shard(layer_tensors(stored, index, recipe, {}))
        return
    batches = _calibration_batches(model, sequences)
    for index, _ in enumerate(model.each_layer("Writing", batches)):
        inputs = collect_inputs(model, batches)
        model.unload()
        writer.add_shard(layer_tensors(stored, index, recipe, inputs))


def _measure(
    model: LayerwiseModel, scheme: Scheme, sequences: Sequences, held_out: list[Prefill], with_head: bool
) -> tuple[list[Sensitivity], Smoothing | None]:
    """Also takes the `held_out` batches through all the layers."""
    batches, measured = _calibration_batches(model, sequences), []
    for _ in model.each_layer("Measuring", batches + held_out):
        measured += measure_layer(model, scheme, batches)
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
