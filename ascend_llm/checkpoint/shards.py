"""Tensors in one safetensors file or in several."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ascend_llm.checkpoint.fields import Fields, missing_file, refuse_lfs_pointer
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.errors import CheckpointError
from ascend_llm.util.host import is_out_of_memory, memory_advice
from ascend_llm.util.interrupts import DeferredInterrupts

SINGLE_FILE = "model.safetensors"
MAX_MAPPED_BYTES = 32 << 20
FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

# Some places along an axis. Reading a list of them copies, where a slice gives a view.
Places = slice | tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """A part of a stored tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, as the config implies it
    index: tuple[int | Places, ...] = ()
    stored_as: tuple[str, ...] = tuple(FLOAT_TYPES)
    offset: float = field(default=0.0, kw_only=True)  # of a norm that multiplies by its weight plus this
    is_wide: bool = field(default=False, kw_only=True)  # whether a vector is used in float32, in any model

    @property
    def tensors(self) -> list["Piece"]:
        """What is stored for it. A quantised matrix takes several tensors."""
        return [self]

    @property
    def spare_names(self) -> list[str]:
        """Tensors beside it that may be stored and need not be read."""
        return []

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape

    @property
    def sliced_shape(self) -> tuple[int, ...]:
        kept = [
            len(range(size)[at] if isinstance(at, slice) else at)
            for size, at in zip(self.shape, self.index, strict=False)
            if not isinstance(at, int)
        ]
        return (*kept, *self.shape[len(self.index) :])


class Shards:
    """A file is fetched and opened only when one of its tensors is wanted."""

    def __init__(self, source: ModelSource, single_file: str = SINGLE_FILE) -> None:
        self._source = source
        self._headers: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = {}
        self._mapped: tuple[str, Any] | None = None
        self._mapped_bytes = 0
        folder, index_file = source.folder, f"{single_file}.index.json"
        # Saving over an older, sharded save leaves its index behind. transformers also prefers the one file.
        if os.path.lexists(folder / index_file) and not (folder / single_file).exists():
            self._listing = folder / index_file
            self.files = _read_index(Fields.read(self._listing))
            return
        self._listing = folder / single_file
        source.fetch([single_file])
        if not os.path.lexists(folder / single_file):
            raise CheckpointError(
                f"{source.hub_name or folder} has no {single_file} or {index_file}. {_weights_hint(folder)}"
            )
        self.files = dict.fromkeys(self._header(single_file), single_file)  # tensor name: file name

    def check_listed(self, pieces: list[Piece]) -> None:
        """Needs only the index."""
        for piece in stored_tensors(pieces):
            if piece.name not in self.files:
                raise CheckpointError(
                    f"{self._listing} lacks the tensor {piece.name}. "
                    "Check that config.json belongs to these weights, or download the model again."
                )

    def check(self, pieces: list[Piece]) -> None:
        """Fetches what the pieces need, and checks their headers without reading any weights."""
        self.check_listed(pieces)
        pieces = stored_tensors(pieces)
        self._source.fetch(sorted({self.files[piece.name] for piece in pieces}))
        for piece in pieces:
            stored_as, shape = self._entry(piece.name)
            if stored_as not in piece.stored_as:
                raise CheckpointError(
                    f"{piece.name} in {self.path(piece.name)} is stored as {stored_as}, not as "
                    f"{' or '.join(piece.stored_as)}. Use the config.json, and any "
                    "quant_model_description.json, that belong to these weights."
                )
            if not piece.fits(shape):
                raise CheckpointError(
                    f"{piece.name} in {self.path(piece.name)} has shape {list(shape)}, but config.json "
                    f"implies {list(piece.shape)}. Use the config that belongs to these weights."
                )

    def path(self, name: str) -> Path:
        return self._source.folder / self.files[name]

    def dtype(self, name: str) -> torch.dtype:
        """Of a checked float tensor."""
        return FLOAT_TYPES[self._entry(name)[0]]

    def read(self, piece: Piece) -> Tensor:
        """A view of the mapped file. Touched pages count as our memory until the mapping and its views are
        gone, so a mapping is dropped once a little has been read through it."""
        file_name = self.files[piece.name]
        if self._mapped is None or self._mapped[0] != file_name or self._mapped_bytes > MAX_MAPPED_BYTES:
            self.unmap()  # first, because two mappings may not fit under `ulimit -v`
            self._mapped, self._mapped_bytes = (file_name, self._open(file_name)), 0
        with DeferredInterrupts():  # torch would turn one into a ValueError about the tensor's shape
            tensor: Tensor = self._mapped[1].get_tensor(piece.name)[piece.index]
        self._mapped_bytes += len(tensor) * tensor.stride(0) * tensor.element_size() if tensor.ndim else 0
        return tensor

    def equal(self, first: str, second: str) -> bool:
        """Compares two matrices a few rows at a time, so that neither is ever mapped whole."""
        self._source.fetch([self.files[first], self.files[second]])
        shape = self._entry(first)[1]
        if shape != self._entry(second)[1]:
            return False
        step = max(1, MAX_MAPPED_BYTES // (4 * shape[1]))
        blocks = ((slice(start, start + step),) for start in range(0, shape[0], step))
        same = all(
            torch.equal(self.read(Piece(first, shape, rows)), self.read(Piece(second, shape, rows)))
            for rows in blocks
        )
        self.unmap()
        return same

    def unmap(self) -> None:
        self._mapped = None

    def _entry(self, name: str) -> tuple[str, tuple[int, ...]]:
        file_name = self.files[name]
        if name not in self._header(file_name):
            raise CheckpointError(
                f"{self.path(name)} lacks {name}, which the index places there. "
                "Download the index and the shards of one revision."
            )
        return self._header(file_name)[name]

    def _header(self, file_name: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        if file_name not in self._headers:
            with self._open(file_name) as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                self._headers[file_name] = {
                    n: (s.get_dtype(), tuple(s.get_shape())) for n, s in slices.items()
                }
        return self._headers[file_name]

    def _open(self, file_name: str) -> Any:
        path = self._source.folder / file_name
        try:
            refuse_lfs_pointer(path)
            return safe_open(str(path), framework="pt")
        except FileNotFoundError:
            raise missing_file(path) from None
        except (OSError, RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise CheckpointError(
                    f"There is too little memory to map {path}, which takes twice its size in addresses. "
                    f"{memory_advice()}, or save the model in smaller shards."
                ) from None
            if isinstance(error, OSError):
                raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None
            # This is from torch, which opens the file again to map it.
            raise CheckpointError(f"Cannot map {path}: {error}. Is it being replaced or removed?") from None
        except SafetensorError as error:
            raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from None


def first_present(source: ModelSource, single_files: list[str]) -> str:
    """The first that is there, whole or as shards, or else the first of all. It may fetch a whole one."""
    for name in single_files:
        if os.path.lexists(source.folder / f"{name}.index.json"):
            return name
        if source.repository and not source.repository.offline_reason:  # the cache may hold a later one
            source.fetch([name])
        if os.path.lexists(source.folder / name):
            return name
    return single_files[0]


def stored_tensors(pieces: list[Piece]) -> list[Piece]:
    return [each for piece in pieces for each in piece.tensors]


def _weights_hint(folder: Path) -> str:
    if any(folder.glob("quant_model_weight*")) and not any(folder.glob("quant_model_description*.json")):
        return "ModelSlim's weights need their quant_model_description.json: download it too."
    if any(folder.glob("*.safetensors")):
        return "Shards need their index: download it too."
    if pickled := [path.name for end in ("bin", "pt", "pth") for path in folder.glob(f"*.{end}")]:
        return f"Pickled weights ({min(pickled)}) can run code, so are never loaded. Convert to safetensors."
    return "Download the weights in safetensors form: pickled ones (.bin) are never loaded."


def _read_index(index: Fields) -> dict[str, str]:
    weight_map = index.section("weight_map")
    files = {name: weight_map.text(name) for name in weight_map.values}
    if not files:
        raise index.error("weight_map lists no tensors. Download the index again.")
    for file_name in set(files.values()):
        # Judged by name alone: in a hub cache every file is a link to somewhere else.
        path = PurePosixPath(file_name)
        if path.is_absolute() or ".." in path.parts or "\0" in file_name:
            raise index.error(
                f"it names {file_name!r}, outside the model's folder. Shards must lie inside it."
            )
    return files
