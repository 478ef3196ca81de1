"""Finds a model's files, in a folder or on a hub."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ascend_llm.checkpoint.fields import read_text
from ascend_llm.checkpoint.hubs import Repository, repository
from ascend_llm.errors import CheckpointError, quote

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "qwen.tiktoken",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
    "quant_model_description*.json",
    "quant_model_weight*.index.json",
]


@dataclass(frozen=True)
class ModelSource:
    """A hub model's small files come first, so that a model which cannot run costs no large download."""

    folder: Path
    repository: Repository | None = None

    @property
    def hub_name(self) -> str | None:
        return self.repository.name if self.repository else None

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> "ModelSource":
        if not isinstance(model, str | os.PathLike) or not str(model).strip():
            raise CheckpointError(
                f"model must be a folder or a hub name such as 'Qwen/Qwen3-0.6B', got {quote(model)}."
            )
        folder = Path(os.path.expanduser(model))
        if os.path.isdir(folder):
            return cls(_model_folder(folder, revision))
        if os.path.exists(folder):
            raise CheckpointError(
                f"{folder} is a file. Pass the folder that holds config.json and the safetensors weights."
            )
        if not isinstance(model, str) or not is_hub_name(model):
            raise CheckpointError(
                f"There is no folder {folder}. Pass a model's folder, or a hub name (owner/name)."
            )
        remote = repository(model, revision)
        source = cls(remote.open(SMALL_FILES), remote)
        if not any((source.folder / name).exists() for name in ("tokenizer.json", "qwen.tiktoken")):
            with contextlib.suppress(CheckpointError):  # token ids need no tokenizer
                source.fetch(["vocab.json", "merges.txt"])
        return source

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of a hub model's files that are not in the cache, with a progress bar."""
        if self.repository:
            self.repository.fetch(self.folder, list(names))


def tokenizer_folder(name: str | os.PathLike[str]) -> Path:
    """Unlike a model's folder, it needs no config.json."""
    if isinstance(name, str | os.PathLike) and os.path.isdir(folder := Path(os.path.expanduser(name))):
        return folder
    return ModelSource.find(name).folder


def is_hub_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text, re.ASCII))


def _model_folder(folder: Path, revision: str | None) -> Path:
    if os.path.lexists(folder / "config.json"):
        return folder
    if os.path.isdir(folder / "snapshots"):  # a model's entry in a hub cache
        revision = revision or "main"
        reference = folder / "refs" / revision
        snapshot = folder / "snapshots" / (read_text(reference).strip() if reference.is_file() else revision)
        if snapshot.is_dir():
            return snapshot
    hint = "Pass the folder that holds it and the weights."
    if not os.access(folder, os.R_OK | os.X_OK):
        raise CheckpointError(f"Cannot read the folder {folder}. Check its permissions.")
    if inner := min([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")], default=None):
        hint = f"Did you mean {inner.parent}?"
    elif (folder / "adapter_config.json").exists():
        hint = "It holds an adapter: merge that into its base model first."
    elif any(folder.glob("*.gguf")):
        hint = "GGUF is not supported: download the model's safetensors release."
    raise CheckpointError(f"{folder} has no config.json. {hint}")
