"""Writes a folder as ModelSlim's exporter or compressed-tensors does, with a shard for each layer."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from ascend_llm.backends.grouped import W4A16
from ascend_llm.checkpoint.formats.compressed_tensors import ANY_LINEAR, INTEGERS, METHOD, MIXED, PACKED
from ascend_llm.checkpoint.formats.modelslim import (
    DESCRIPTION_FILE,
    DYNAMIC,
    FLOAT,
    INT4_DYNAMIC,
    WEIGHTS_FILE,
)
from ascend_llm.checkpoint.shards import SINGLE_FILE
from ascend_llm.checkpoint.source import SMALL_FILES
from ascend_llm.errors import CheckpointError, InvalidInputError
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize.schemes import Scheme, Tensors

MODELSLIM_VERSION = "1.0.0"
# Other runtimes' tokenizers read these, and a licence must travel with the weights.
EXTRA_FILES = [
    *("added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json"),
    *(name + end for name in ("LICENSE", "LICENCE", "NOTICE") for end in ("", ".md", ".txt")),
]


def side_files(stored: StoredModel) -> list[Path]:
    """What the model needs beside its config and weights, relative to its folder. Never code."""
    folder = stored.source.folder
    with contextlib.suppress(CheckpointError):  # offline, what we run with is already in the cache
        stored.source.fetch(EXTRA_FILES)
    patterns = [name for name in SMALL_FILES if name != "config.json" and "index" not in name]
    found = {path for pattern in (*patterns, *EXTRA_FILES) for path in folder.glob(pattern)}
    return sorted(path.relative_to(folder) for path in found if path.is_file())


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    inner = config.get("text_config")
    return config | dict.fromkeys(keys, dtype) | ({"text_config": _with_dtype(inner, dtype)} if inner else {})


def _with(config: dict[str, Any], **settings: object) -> dict[str, Any]:
    return (
        config
        | settings
        | ({"text_config": config["text_config"] | settings} if config.get("text_config") else {})
    )


class Writer:
    """Fills `draft`. Errors name `out`, the folder that it is to become."""

    def __init__(self, stored: StoredModel, scheme: Scheme, draft: Path, out: Path) -> None:
        self._stored, self._scheme, self._draft, self._out = stored, scheme, draft, out
        self._weights_file = SINGLE_FILE if scheme.name == W4A16 else WEIGHTS_FILE
        self._float_matrices: list[str] = []
        self._types: dict[str, str] = {}
        self._files: dict[str, str] = {}
        self._shards, self._bytes = 0, 0

    def add_side_files(self) -> None:
        stored = self._stored
        for name in side_files(stored):
            with self._reported():
                (self._draft / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(stored.source.folder / name, self._draft / name)
        # Integers do not tell a loader the model's dtype, so the config must.
        self._config = _with_dtype(stored.fields.values, str(stored.dtype()).removeprefix("torch."))
        self.add_json("config.json", self._config)

    def add_shard(self, tensors: Tensors) -> None:
        self._shards += 1
        stem = self._weights_file.removesuffix(".safetensors")
        count = self._stored.config.num_layers + 1 + bool(self._stored.left_out())
        path = self._draft / f"{stem}-{self._shards:05}-of-{count:05}.safetensors"
        with self._reported():
            save_file({name: tensor for name, (_, tensor) in tensors.items()}, path, {"format": "pt"})
            shutil.copymode(self._draft / "config.json", path)  # the library leaves it private
        for name, (kind, tensor) in tensors.items():
            self._types[name], self._files[name] = kind, path.name
            self._bytes += tensor.nbytes
            if kind == FLOAT and tensor.ndim == 2:
                self._float_matrices.append(name.removesuffix(".weight"))

    def add_listings(self, recipe: dict[str, object]) -> None:
        index = {"metadata": {"total_size": self._bytes}, "weight_map": self._files}
        self.add_json(f"{self._weights_file}.index.json", index)
        if self._scheme.name == W4A16:
            self._declare_in_config()
            return
        # The exporter describes a tied head too, and vllm-ascend looks it up.
        types = {f"{self._stored.layout.names.head}.weight": FLOAT} | self._types
        has_four_bits = INT4_DYNAMIC in types.values()
        kind, size = (INT4_DYNAMIC, self._scheme.group_size) if has_four_bits else (DYNAMIC, 0)
        facts = {"version": MODELSLIM_VERSION, "model_quant_type": kind, "group_size": size, "optional": {}}
        self.add_json(DESCRIPTION_FILE, facts | {"metadata": {"ascend_llm": recipe}} | types)

    def _declare_in_config(self) -> None:
        head, integers = self._stored.layout.names.head, {"type": "int", "symmetric": True, "dynamic": False}
        int8 = [
            name.removesuffix(".weight")
            for name, kind in self._types.items()
            if kind == DYNAMIC and name.endswith(".weight")
        ]
        grouped = integers | {"num_bits": 4, "strategy": "group", "group_size": self._scheme.group_size}
        groups = {"group_0": {"targets": [ANY_LINEAR], "format": PACKED, "weights": grouped}}
        if int8:
            groups["group_1"] = {
                "targets": int8,
                "format": INTEGERS,
                "weights": integers | {"num_bits": 8, "strategy": "channel"},
                "input_activations": integers | {"num_bits": 8, "strategy": "token", "dynamic": True},
            }
        ignored = [name for name in dict.fromkeys([*self._float_matrices, head]) if name not in int8]
        declared = {
            "quant_method": METHOD,
            "format": MIXED if int8 else PACKED,
            "quantization_status": "compressed",
        }
        config = self._config | {
            "quantization_config": declared | {"config_groups": groups, "ignore": ignored}
        }
        self.add_json("config.json", _with(config, tie_word_embeddings=False) if head in int8 else config)

    def add_json(self, name: str, content: object) -> None:
        with self._reported():
            (self._draft / name).write_text(json.dumps(content, indent=2) + "\n")

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidInputError(f"Cannot write {self._out}: {reason}. Choose another place.") from None
