"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ascend_llm.errors import CheckpointError

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class ModelSource:
    """A hub model's small files come first, so that a model which cannot run costs no large download."""

    folder: Path
    hub_name: str | None = None

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> "ModelSource":
        if not isinstance(model, str | os.PathLike) or not str(model).strip():
            raise CheckpointError(
                f"model must be a folder or a hub name such as 'Qwen/Qwen3-0.6B', got {model!r}."
            )
        folder = Path(os.path.expanduser(model))
        if os.path.isdir(folder):
            return cls(folder)
        if os.path.exists(folder):
            raise CheckpointError(
                f"{folder} is a file. Pass the folder that holds config.json and the weights."
            )
        if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII):
            raise CheckpointError(
                f"There is no folder {folder}. Pass a model's folder, or a hub name (owner/name)."
            )

        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *args: object, **kwargs: object) -> None:
                super().__init__(*args, **{**kwargs, "disable": True})

        with _hub_errors(model):
            snapshot = snapshot_download(
                model, revision=revision, allow_patterns=SMALL_FILES, tqdm_class=Silent
            )
        return cls(Path(snapshot), model)

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of a hub model's files that are not in the cache, with a progress bar."""
        missing = [name for name in names if not (self.folder / name).exists()]
        if self.hub_name is None or not missing:
            return
        from huggingface_hub import snapshot_download

        with _hub_errors(self.hub_name):
            snapshot_download(self.hub_name, revision=self.folder.name, allow_patterns=missing)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's own errors and its HTTP library's share no base class
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{name} is not a folder here, and fetching it from the Hugging Face Hub failed: "
            f"{reason.rstrip('.')}. Check the name, the network (HF_ENDPOINT names a mirror) and, "
            "for a gated model, `hf auth login`."
        ) from error
