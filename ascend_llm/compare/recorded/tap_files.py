"""Reads safetensors files that hold any of our taps, under their names."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ascend_llm.compare.formats.trace_folder import CHECKSUMS, ROUNDING, Trace, is_trace
from ascend_llm.compare.judge.rounding import coarsest
from ascend_llm.compare.recorded.recording import Recording
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import COUNTS, INTEGER_STAGES, Taps
from ascend_llm.errors import InvalidInputError, quote
from ascend_llm.runtime.layerwise import Section

ID_NAMES = ("token_ids", "input_ids")


def read_tap_files(model: ModelUnderTest, path: Path, prompt: tuple[int, ...] | None) -> Recording:
    """path: a file, or a folder of them, which may be a trace."""
    files: dict[str, Path] = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        files |= dict.fromkeys(_open(file).keys(), file)
    sections = model.architecture.sections
    taps = [name for each in sections for stage in each.taps if (name := each.prefix + stage) in files]
    if not taps:
        raise InvalidInputError(
            f"{path} has no msprobe dump, and no safetensors with taps such as logits or layers.0.attn.out."
        )

    def tensor(name: str) -> Tensor:
        found: Tensor = _open(files[name]).get_tensor(name)
        return found

    def read(section: Section) -> Taps:
        names = {stage: section.prefix + stage for stage in section.taps if stage != COUNTS}
        return {
            stage: _shaped(tensor(name), f"{name} in {files[name]}", stage, section, len(workload))
            for stage, name in names.items()
            if name in files
        }

    facts: dict[str, object] = {}
    if is_trace(path):
        trace = Trace(path)
        trace.check_prompt(prompt)
        workload, dtype, facts = trace.workload, trace.dtype, trace.facts
    else:
        stored = next((tensor(name) for name in ID_NAMES if name in files), None)
        workload, dtype = _workload(stored, prompt, path), _dtype_of(tensor(taps[-1]), model)
    known = {*taps, *ID_NAMES}
    others = [name for name in files if name not in known and not name.startswith((ROUNDING, CHECKSUMS))]
    notes = [f"These tensors are not taps of this model: {quote(others)}."] if others else []
    description = f"the taps in {path}, {str(dtype).removeprefix('torch.')}"
    return Recording(description, workload, dtype, read, notes, [len(workload) - 1], facts)


def _open(file: Path) -> safe_open:
    try:
        return safe_open(str(file), framework="pt")
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InvalidInputError(f"{file} is missing, or is no safetensors file ({error}).") from None


def _workload(stored: Tensor | None, prompt: tuple[int, ...] | None, path: Path) -> Workload:
    ids = prompt if stored is None else tuple(stored.flatten().long().tolist())
    if not ids:
        raise InvalidInputError(f"{path} has no token_ids. Save them with it, or give the prompt or its ids.")
    if prompt not in (None, ids):
        raise InvalidInputError(f"{path} has other tokens, {list(ids)!s:.80}. Leave the prompt out.")
    return Workload(ids)


def _dtype_of(tap: Tensor, model: ModelUnderTest) -> torch.dtype:
    """People widen tensors before they save them, so the values say more than the type does."""
    exact = [
        dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(tap.to(dtype).float(), tap.float())
    ]
    return coarsest(*exact) if exact else model.stored.dtype()


def _shaped(tensor: Tensor, name: str, stage: str, section: Section, tokens: int) -> Tensor:
    shape = section.taps[stage].shape
    rows = 1 if stage == "logits" and tensor.numel() == shape[0] else tokens
    sizes = [size for size in tensor.shape if size != 1]
    fits = tensor.numel() == rows * math.prod(shape) and (rows == 1 or sizes[0] == rows)
    if not fits or tensor.is_floating_point() == (stage in INTEGER_STAGES):
        kind = "integers" if stage in INTEGER_STAGES else "floats"
        raise InvalidInputError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but must be {kind} {[tokens, *shape]}."
        )
    return tensor.reshape(rows, *shape)
