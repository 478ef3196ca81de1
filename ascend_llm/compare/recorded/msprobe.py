"""Reads what msprobe (mindstudio-probe) dumps at level L0 with the task "tensor"."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.compare.judge.rounding import coarsest
from ascend_llm.compare.recorded.modules import Call, CallReader, ModuleNames
from ascend_llm.compare.recorded.recording import Recording
from ascend_llm.compare.run.workload import Workload
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.config import ModelConfig
from ascend_llm.runtime.layerwise import EMBED

INDEX = "dump.json"
KEY = re.compile(r"Module\.(?:\d+\.)?(.*)\.\w+\.forward\.\d+")  # the module's name, its class, and the call
FLOATS = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32)}
HOW = 'Dump with level "L0" and task "tensor", and call stop() at the end.'


def index_files(folder: Path) -> list[Path]:
    """The first rank's, for each step in order. `folder` is the dump's, a step's or a rank's."""

    def numbers(path: Path) -> list[int]:
        return list(map(int, re.findall("[0-9]+", str(path.relative_to(folder)))))

    patterns = (INDEX, f"*/{INDEX}", f"step*/*/{INDEX}")
    found = next((files for pattern in patterns if (files := sorted(folder.glob(pattern), key=numbers))), [])
    return [path for path in found if path.parent.name == found[0].parent.name]


def read_msprobe(
    config: ModelConfig, files: list[Path], prompt: tuple[int, ...] | None, names: Mapping[str, str] | None
) -> Recording:
    """Takes the first forward pass, and those after it that decode one token each."""
    places, calls, dtypes = ModuleNames(config, names), list[Call](), set[torch.dtype]()
    for file in files:
        for key, entry in Fields.read(file).section("data").values.items():
            found = KEY.fullmatch(key)
            if found and isinstance(entry, dict) and (place := places.place_of(found[1])):
                inputs = list(_tensors([entry.get("input_args"), entry.get("input_kwargs")]))[:1]
                outputs = list(_tensors(entry.get("output")))
                dtypes |= {FLOATS[name] for each in outputs if (name := str(each.get("dtype"))) in FLOATS}
                calls.append(
                    Call(found[1], place, *(functools.partial(_load, file, x) for x in (inputs, outputs)))
                )
    if not dtypes:
        raise InvalidInputError(f"{files[0]} lists no tensors of modules with known names. {HOW}")
    passes = _token_ids(calls, files[0]) or ([list(prompt)] if prompt else [])
    if not passes:
        raise InvalidInputError(f"{files[0]} lacks the embedding's input. Give the prompt or its token ids.")
    if prompt and list(prompt) != passes[0]:
        raise InvalidInputError(f"{files[0]} has other tokens, {passes[0]!s:.80}. Leave the prompt out.")
    counts, used = Counter[str](), []
    for call in calls:
        counts[call.module] += 1
        if counts[call.module] <= len(passes):
            used.append(call)
    reader, dtype = CallReader(config, used, list(map(len, passes))), coarsest(*dtypes)
    if len(used) < len(calls):
        reader.notes.append(f"Only the dump's first {len(passes)} forward passes are judged.")
    workload = Workload(tuple(token for ids in passes for token in ids), decoded=len(passes) - 1)
    description = f"the msprobe dump {files[0].parent}, {str(dtype).removeprefix('torch.')}"
    return Recording(description, workload, dtype, reader.read, reader.notes, reader.pass_ends)


def _token_ids(calls: list[Call], file: Path) -> list[list[int]]:
    passes: list[list[int]] = []
    for ids in (ids for call in calls if call.place.section == EMBED.name for ids in call.inputs()):
        if passes and ids.numel() != 1:
            break
        if ids.is_floating_point() or not ids.numel() or (ids.ndim > 1 and len(ids) > 1):
            raise InvalidInputError(f"{file} has ids of shape {list(ids.shape)}. Dump a single request.")
        passes.append(ids.flatten().tolist())
    return passes


def _tensors(described: object) -> Iterator[dict[str, Any]]:
    if isinstance(described, dict) and "dtype" in described:
        if isinstance(described.get("data_name"), str):
            yield described
    elif isinstance(described, dict | list):
        for part in described.values() if isinstance(described, dict) else described:
            yield from _tensors(part)


def _load(index: Path, described: list[dict[str, Any]]) -> list[Tensor]:
    """From beside the index, because the folder that it names may be on another machine."""
    tensors = []
    for path in (index.parent / "dump_tensor_data" / Path(each["data_name"]).name for each in described):
        try:
            tensors.append(torch.load(path, map_location="cpu", weights_only=True).detach())
        except Exception as error:  # a damaged or unsafe pickle raises many kinds
            cause = "is missing" if isinstance(error, FileNotFoundError) else "does not hold a plain tensor"
            raise InvalidInputError(f"{path} {cause}. Copy or dump it again.") from error
    return tensors
