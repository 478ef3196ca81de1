"""The trace format: a manifest, and a safetensors file for each section."""

import contextlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

import ascend_llm
from ascend_llm.backends.select import DTYPES
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.compare.judge import routing
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.sharding import Parallelism
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.workload import EXTRA_PARENTS, Workload
from ascend_llm.compare.stages import (
    EXPERT_IDS,
    EXPERT_ROWS,
    INTEGER_STAGES,
    SELECTED,
    Architecture,
    Taps,
    shapes_of,
)
from ascend_llm.errors import InvalidInputError, check_integer
from ascend_llm.models.taps import Split, TapSpec
from ascend_llm.runtime.layerwise import Section
from ascend_llm.util.files import write_json, write_whole
from ascend_llm.util.interrupts import DeferredInterrupts

MANIFEST = "manifest.json"
FORMAT, VERSION = "ascend-llm-trace", 1
ROUNDING = "rounding."  # before a tap's name: the relative error of each of its rows, from rounding alone
CHECKSUMS = "columns."  # before a summed tap's name: checksums of its weights' columns
INTEGERS, FLOATS = ("I32", "I64"), ("BF16", "F16", "F32")
AGAIN = "Copy or record the trace again."
OR_A_DUMP = "For tensors that you saved yourself, use --dump."


class _DeclaredTap(msgspec.Struct):
    shape: Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]
    split: Split


class _LayerKind(msgspec.Struct):
    """An entry of the manifest's "layer_kinds": some layers, and the taps that each of them has."""

    layers: list[int]
    taps: dict[str, _DeclaredTap]


def is_trace(folder: Path) -> bool:
    """A model's folder may have a manifest of some other tool's."""
    return os.path.lexists(folder / MANIFEST) and not os.path.lexists(folder / "config.json")


def write_section(folder: Path, section: Section, taps: Taps, rounding: Taps, checksums: Taps) -> None:
    tensors = {section.prefix + stage: tap.contiguous() for stage, tap in taps.items()}
    tensors |= {ROUNDING + section.prefix + stage: errors.float() for stage, errors in rounding.items()}
    tensors |= {CHECKSUMS + section.prefix + stage: sums for stage, sums in checksums.items()}
    write_whole(folder / f"{section.name}.safetensors", save(tensors))


def write_manifest(
    folder: Path, model: ModelUnderTest, backend: dict[str, object], workload: Workload, notes: list[str]
) -> None:
    kinds: dict[str, _LayerKind] = {}
    for layer, section in enumerate(model.architecture.sections[1:-1]):
        taps = {stage: _DeclaredTap(spec.shape, spec.split) for stage, spec in section.taps.items()}
        kinds.setdefault(repr(taps), _LayerKind([], taps)).layers.append(layer)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "model": model.name,
        "model_type": model.stored.config.model_type,
        "quantized": model.is_quantized,
        "sizes": model.architecture.sizes,
        "layer": model.layer,
        "token_ids": workload.prompt,
        "extra_token_ids": workload.extra,
        "dtype": backend["dtype"],
        "backend": backend,
        "versions": {
            "ascend_llm": ascend_llm.__version__,
            "torch": torch.__version__,
            "python": platform.python_version(),
        },
        "notes": notes,
        "layer_kinds": msgspec.to_builtins(list(kinds.values())),
    }
    write_json(folder / MANIFEST, manifest)


def _is_complete(taps: dict[str, TapSpec]) -> bool:
    """Whether a layer has the stages that the checks of its others rely on."""
    routed = {*INTEGER_STAGES, *EXPERT_ROWS, "moe.router_logits"} - {SELECTED}
    if SELECTED in taps and len(taps[SELECTED].shape) > 1:
        return False
    return "input" in taps and (routed <= taps.keys() or routed.isdisjoint(taps))


def _read_architecture(manifest: Fields) -> Architecture:
    architecture = Architecture.of_sizes(manifest.section("sizes"))
    try:
        # The first traces lack this key. Their layers have the blocks that the sizes imply.
        kinds = msgspec.convert(manifest.values.get("layer_kinds", []), list[_LayerKind])
    except msgspec.ValidationError as error:
        raise manifest.error(f"layer_kinds is damaged ({error}). {AGAIN}") from None
    for kind in kinds:
        taps = {stage: TapSpec(tap.shape, tap.split) for stage, tap in kind.taps.items()}
        for layer in kind.layers:
            if not 0 <= layer < architecture.sizes["num_layers"] or not _is_complete(taps):
                raise manifest.error(f"layer_kinds is damaged at layer {layer}. {AGAIN}")
            architecture.sections[1 + layer] = Section(f"layers.{layer}", layer, taps)
    return architecture


class Trace(Reference):
    """Making one reads only the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.notes = folder, []
        fields = Fields.read(folder / MANIFEST)
        if fields.values.get("format") != FORMAT:
            raise fields.error("this is not a trace's manifest. Make one with `ascend-llm trace`.")
        if (version := fields.integer("version")) != VERSION:
            raise fields.error(f"the trace has version {version}, and this release reads {VERSION}. Upgrade.")
        self.model, self.architecture = fields.text("model"), _read_architecture(fields)
        self.layer = fields.integer("layer", low=0) if fields.has("layer") else None
        prompt, extra = tuple(fields.integers("token_ids")), tuple(fields.integers("extra_token_ids"))
        self.workload = Workload(prompt, extra)
        dtype, backend, sizes = fields.text("dtype"), fields.section("backend"), self.architecture.sizes
        validity = {
            "dtype": dtype in DTYPES,
            "layer": (self.layer or 0) < sizes["num_layers"],
            "token_ids": prompt and max(self.workload.tokens) < sizes["vocab_size"],
            "extra_token_ids": len(extra) in (0, len(EXTRA_PARENTS)),
        }
        for key, is_valid in validity.items():
            if not is_valid:
                raise fields.error(f"{key} cannot be {fields.values.get(key)!r:.60}. {AGAIN}")
        self.dtype, self.is_quantized = DTYPES[dtype], fields.values.get("quantized") is True
        self.facts: dict[str, object] = dict(backend.values)
        ranks = backend.integer("ranks", default=1)
        check_integer(f"In {fields.origin}, ranks", ranks, 1, sizes["num_heads"])
        self.parallelism = Parallelism(ranks, backend.values.get("expert_parallel") is True)
        how = f"{backend.text('backend')} backend, {dtype}{self.parallelism.describe()}"
        self.description = f"the trace {folder} ({how})"
        self.sections = self.architecture.select(self.layer)

    def layer_to_compare(self, asked: int | None) -> int | None:
        """None stands for the whole model."""
        if asked is None:
            return self.layer
        asked = check_integer("layer", asked, 0, self.architecture.sizes["num_layers"] - 1)
        if self.layer not in (None, asked):
            raise InvalidInputError(f"{self.folder} holds only layer {self.layer}. Trace layer {asked}.")
        return asked

    def check_prompt(self, token_ids: tuple[int, ...] | None) -> None:
        if token_ids not in (None, self.workload.prompt):
            raise InvalidInputError(
                f"{self.folder} was recorded on other tokens, {list(self.workload.prompt)!s:.80}. "
                "Leave the prompt out to use those, or record both sides on the same one."
            )

    def check_fits(self, other: "ModelUnderTest | Trace", name: str) -> None:
        """Refuses other shapes, and notes it if only one side is quantised."""
        if differences := self.architecture.differences(other.architecture):
            found = self._first_other_shape(other.architecture, name)
            raise InvalidInputError(f"{found} ({differences:.200}). Use a trace of the same model.")
        if other.is_quantized != self.is_quantized:
            self.notes.append(
                "Only one side is quantised, so its loss counts as a fault here. To see that loss, run "
                "`ascend-llm compare QUANTISED --float FLOAT`."
            )

    def _first_other_shape(self, other: Architecture, name: str) -> str:
        needed = {section: self._shapes(section) for section in other.sections}
        for section in self.sections:
            for stage, shape in self._shapes(section).items():
                theirs = needed.get(section, {}).get(stage, shape)
                if theirs != shape:
                    tap = f"{section.prefix}{stage} in {self._path(section)}"
                    return f"{tap} has shape {list(shape)}, but {name} has {list(theirs)}"
        return f"{self.folder / MANIFEST} is not of a model with the shapes of {name}"

    def check_files(self, sections: list[Section]) -> None:
        """Reads only the headers."""
        for section in sections:
            needed = {}
            for stage, shape in self._shapes(section).items():
                needed[section.prefix + stage] = shape, INTEGERS if stage in INTEGER_STAGES else FLOATS
                if stage not in INTEGER_STAGES:
                    rows = shape[:2] if stage in EXPERT_ROWS else (shape[0], 1)
                    needed[ROUNDING + section.prefix + stage] = rows, FLOATS
            with self._open(section) as file:
                for name, (shape, dtypes) in needed.items():
                    if name not in file.keys():  # noqa: SIM118
                        raise InvalidInputError(f"{self._path(section)} lacks {name}. {AGAIN} {OR_A_DUMP}")
                    found = file.get_slice(name)
                    if tuple(found.get_shape()) != shape or found.get_dtype() not in dtypes:
                        raise InvalidInputError(
                            f"{name} in {self._path(section)} is {found.get_dtype()} {found.get_shape()}, "
                            f"but {MANIFEST} implies {' or '.join(dtypes)} {list(shape)}. {AGAIN}"
                        )

    def _read(self, section: Section, prefix: str) -> Taps:
        """The stages that the section's file has under that prefix."""
        with self._open(section) as file:
            stored = set(file.keys())
            names = {stage: prefix + section.prefix + stage for stage in section.taps}
            return {stage: file.get_tensor(name) for stage, name in names.items() if name in stored}

    def read_as_recorded(self, section: Section) -> Taps:
        return self._read(section, "")

    def read(self, section: Section) -> Taps:
        taps = self.read_as_recorded(section)
        if EXPERT_IDS in taps:
            routing.check_valid(taps[EXPERT_IDS], self.architecture.sizes["num_experts"], self._path(section))
        return taps

    def read_rounding(self, section: Section) -> Taps:
        rounding = {stage: errors.double() for stage, errors in self._read(section, ROUNDING).items()}
        if not all(((errors > 0) & errors.isfinite()).all() for errors in rounding.values()):
            raise InvalidInputError(f"{self._path(section)} has rounding errors that cannot be true. {AGAIN}")
        return rounding

    def read_checksums(self, section: Section) -> Taps:
        return self._read(section, CHECKSUMS)

    def _shapes(self, section: Section) -> dict[str, tuple[int, ...]]:
        return shapes_of(section, len(self.workload), len(self.workload.steps))

    def _path(self, section: Section) -> Path:
        return self.folder / f"{section.name}.safetensors"

    @contextlib.contextmanager
    def _open(self, section: Section) -> Iterator[Any]:
        path = self._path(section)
        try:
            # torch would turn Ctrl-C during a read into a ValueError about the tensor's shape.
            with DeferredInterrupts(), safe_open(str(path), framework="pt") as file:
                yield file
        except FileNotFoundError:
            raise InvalidInputError(f"{path} is missing. {AGAIN}") from None
        except (OSError, SafetensorError, RuntimeError) as error:  # the last is torch's, which maps the file
            raise InvalidInputError(f"{path} is unreadable or damaged ({error}). {AGAIN}") from None
