"""The trace format: a manifest, and a safetensors file for each part."""

import contextlib
import dataclasses
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

import ascend_llm
from ascend_llm.backends.select import DTYPES
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.compare.judge import routing
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.tested import Subject, describe_split
from ascend_llm.compare.run.workload import EXTRA_PARENTS, Workload
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_ROWS, INTEGER_STAGES, Part, Sizes, Taps, parts_of
from ascend_llm.errors import InvalidInputError, check_integer
from ascend_llm.util.files import write_whole

MANIFEST = "manifest.json"
FORMAT, VERSION = "ascend-llm-trace", 1
ROUNDING = "rounding."  # before a tap's name: the relative error of each of its rows, from rounding alone
COLUMNS = "columns."  # before a summed tap's name: checksums of its weights
AGAIN = "Copy or record the trace again."


def is_trace(folder: Path) -> bool:
    """A model's folder may have a manifest of some other tool's."""
    return os.path.lexists(folder / MANIFEST) and not os.path.lexists(folder / "config.json")


def write_part(folder: Path, part: Part, taps: Taps, rounding: Taps, columns: Taps) -> None:
    tensors = {part.prefix + stage: tap.contiguous() for stage, tap in taps.items()}
    tensors |= {ROUNDING + part.prefix + stage: errors.float() for stage, errors in rounding.items()}
    tensors |= {COLUMNS + part.prefix + stage: sums for stage, sums in columns.items()}
    write_whole(folder / f"{part.name}.safetensors", save(tensors))


def write_manifest(
    folder: Path, subject: Subject, backend: dict[str, object], workload: Workload, notes: list[str]
) -> None:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "model": subject.name,
        "model_type": subject.stored.config.model_type,
        "quantized": subject.is_quantized,
        "sizes": dataclasses.asdict(subject.sizes),
        "layer": subject.layer,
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
    }
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


class Trace:
    """Making one reads only the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder, fields = folder, Fields.read(folder / MANIFEST)
        if fields.values.get("format") != FORMAT:
            raise fields.error("this is not a trace's manifest. Make one with `ascend-llm trace`.")
        if (version := fields.integer("version")) != VERSION:
            raise fields.error(f"the trace has version {version}, and this release reads {VERSION}. Upgrade.")
        self.model, self.sizes = fields.text("model"), _read_sizes(fields.section("sizes"))
        self.layer = fields.integer("layer", low=0) if fields.has("layer") else None
        self.workload = Workload(*(tuple(fields.integers(key)) for key in ("token_ids", "extra_token_ids")))
        dtype, backend = fields.text("dtype"), fields.section("backend").text("backend")
        sound = {
            "dtype": dtype in DTYPES,
            "layer": (self.layer or 0) < self.sizes.num_layers,
            "token_ids": self.workload.prompt and max(self.workload.tokens) < self.sizes.vocab_size,
            "extra_token_ids": len(self.workload.extra) in (0, len(EXTRA_PARENTS)),
        }
        for key in (key for key, is_sound in sound.items() if not is_sound):
            raise fields.error(f"{key} cannot be {fields.values.get(key)!r:.60}. {AGAIN}")
        self.dtype = DTYPES[dtype]
        self.is_quantized = fields.values.get("quantized") is True
        facts = fields.section("backend")
        self.ranks = facts.integer("ranks") if facts.has("ranks") else 1
        check_integer(f"In {fields.origin}, ranks", self.ranks, 1, self.sizes.num_heads)
        self.splits_experts = facts.values.get("expert_parallel") is True
        split = describe_split(self.ranks, self.splits_experts)
        self.description = f"the trace {folder} ({backend} backend, {dtype}{split})"

    def parts(self, layer: int | None) -> list[Part]:
        if layer is not None:
            check_integer("layer", layer, 0, self.sizes.num_layers - 1)
            if self.layer not in (None, layer):
                raise InvalidInputError(f"{self.folder} holds only layer {self.layer}. Trace layer {layer}.")
        return parts_of(self.sizes, self.layer if layer is None else layer)

    def check_prompt(self, token_ids: tuple[int, ...] | None) -> None:
        if token_ids not in (None, self.workload.prompt):
            raise InvalidInputError(
                f"{self.folder} was recorded on other tokens, {list(self.workload.prompt)!s:.80}. "
                "Leave the prompt out to use those, or record both sides on the same one."
            )

    def check_fits(self, sizes: Sizes, other: str) -> None:
        """other: the model or trace that has `sizes`."""
        if not (differences := self.sizes.differences(sizes)):
            return
        found = f"{self.folder / MANIFEST} is not of a model with the shapes of {other}"
        for part in self.parts(None):
            shapes, needed = self._shapes(part, self.sizes), self._shapes(part, sizes)
            if stage := next(
                (name for name, shape in shapes.items() if needed.get(name, shape) != shape), None
            ):
                found = f"{part.prefix}{stage} in {self._path(part)} has shape {list(shapes[stage])}, "
                found += f"but {other} has {list(needed[stage])}"
                break
        raise InvalidInputError(f"{found} ({differences:.200}). Use a trace of the same model.")

    def notes_beside(self, is_quantized: bool) -> list[str]:
        """is_quantized: the other side."""
        if is_quantized == self.is_quantized:
            return []
        return [
            "Only one side is quantised, so its loss counts as a fault here. To see that loss, run "
            "`ascend-llm compare QUANTISED --float FLOAT`."
        ]

    def check_files(self, parts: list[Part]) -> None:
        """Reads only the headers."""
        for part in parts:
            with self._open(part) as file:
                for stage, shape in self._shapes(part, self.sizes).items():
                    self._check_tensor(file, part, part.prefix + stage, shape, stage in INTEGER_STAGES)
                    if stage not in INTEGER_STAGES:
                        rows = (shape[0], shape[1] if stage in EXPERT_ROWS else 1)
                        self._check_tensor(file, part, ROUNDING + part.prefix + stage, rows, False)

    def read(self, part: Part) -> Taps:
        with self._open(part) as file:
            return {stage: file.get_tensor(part.prefix + stage) for stage in self._shapes(part, self.sizes)}

    def read_rounding(self, part: Part) -> Taps:
        with self._open(part) as file:
            stages = self._shapes(part, self.sizes).keys() - INTEGER_STAGES
            rounding = {stage: file.get_tensor(ROUNDING + part.prefix + stage).double() for stage in stages}
        if not all(((errors > 0) & errors.isfinite()).all() for errors in rounding.values()):
            raise InvalidInputError(f"{self._path(part)} has rounding errors that cannot be true. {AGAIN}")
        return rounding

    def read_columns(self, part: Part) -> Taps:
        prefix = COLUMNS + part.prefix
        with self._open(part) as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def as_reference(self, layer: int | None) -> Reference:
        parts = self.parts(layer)
        self.check_files(parts)

        def read(part: Part) -> Taps:
            taps = self.read(part)
            if EXPERT_IDS in taps:
                routing.check_valid(taps[EXPERT_IDS], self.sizes.num_experts, self._path(part))
            return taps

        return Reference(
            "trace",
            self.description,
            self.dtype,
            self.workload,
            parts,
            read,
            ranks=self.ranks,
            splits_experts=self.splits_experts,
            read_columns=self.read_columns,
        )

    def _shapes(self, part: Part, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return sizes.shapes(part, len(self.workload), len(self.workload.steps))

    def _path(self, part: Part) -> Path:
        return self.folder / f"{part.name}.safetensors"

    def _check_tensor(self, file: Any, part: Part, name: str, shape: tuple[int, ...], integer: bool) -> None:
        if name not in file.keys():  # noqa: SIM118
            raise InvalidInputError(f"{self._path(part)} lacks {name}. {AGAIN}")
        found, dtypes = file.get_slice(name), ("I32", "I64") if integer else ("BF16", "F16", "F32")
        if tuple(found.get_shape()) != shape or found.get_dtype() not in dtypes:
            raise InvalidInputError(
                f"{name} in {self._path(part)} is {found.get_dtype()} {found.get_shape()}, but {MANIFEST} "
                f"implies {' or '.join(dtypes)} {list(shape)}. {AGAIN}"
            )

    @contextlib.contextmanager
    def _open(self, part: Part) -> Iterator[Any]:
        path = self._path(part)
        try:
            try:
                opened = safe_open(str(path), framework="pt")
            except RuntimeError as error:  # from torch, which opens the file again to map it
                raise OSError(error) from None
            with opened as file:
                yield file
        except FileNotFoundError:
            raise InvalidInputError(f"{path} is missing. {AGAIN}") from None
        except (OSError, SafetensorError) as error:
            raise InvalidInputError(f"{path} is unreadable or damaged ({error}). {AGAIN}") from None


def _read_sizes(fields: Fields) -> Sizes:
    moe_layers = tuple(fields.integers("moe_layers"))
    counts = {
        field.name: fields.integer(
            field.name, low=0 if field.name in Sizes.OF_EXPERTS and not moe_layers else 1
        )
        for field in dataclasses.fields(Sizes)
        if field.type is int
    }
    check_integer(f"In {fields.origin}, num_layers", counts["num_layers"], 1, 1 << 16)
    return Sizes(**counts, moe_layers=moe_layers, qk_norm=fields.flag("qk_norm"))
