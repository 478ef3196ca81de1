"""One MoE layer as headerless little-endian arrays, the form that C++ aclnn tests read and write."""

import os
from pathlib import Path

import torch

from ascend_llm.compare.judge import routing
from ascend_llm.compare.run.prompts import check_memory
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_WEIGHTS, Taps, shapes_of
from ascend_llm.errors import InvalidInputError
from ascend_llm.runtime.layerwise import Section
from ascend_llm.util.files import write_whole

FILES = {
    "ffn_input": "x_in.bin",
    "ffn_norm": "xn.bin",
    EXPERT_WEIGHTS: "topk_w.bin",
    EXPERT_IDS: "topk_idx.bin",
    "moe.out": "out_flat.bin",
    "output": "final_out.bin",
}
INPUT, *OUTPUTS = FILES.values()


def _dtype(stage: str) -> torch.dtype:
    return torch.int32 if stage == EXPERT_IDS else torch.bfloat16


def is_raw(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in FILES.values())


def write(folder: Path, taps: Taps) -> None:
    for stage, name in FILES.items():
        data = taps[stage].to(_dtype(stage)).contiguous().view(torch.uint8)
        write_whole(folder / name, data.numpy().tobytes())


class RawFolder(Reference):
    dtype = torch.bfloat16
    entry = "ffn_input"

    def __init__(self, folder: Path, model: ModelUnderTest, notes: list[str]) -> None:
        section = model.moe_section()
        paths = {stage: folder / name for stage, name in FILES.items() if os.path.lexists(folder / name)}
        if self.entry not in paths or len(paths) < 2:
            raise InvalidInputError(
                f"{folder} has only {', '.join(path.name for path in paths.values())}, so there is nothing "
                f"to compare. It needs {INPUT} and at least one of {', '.join(OUTPUTS)}."
            )
        try:
            tokens = _count_tokens(paths[self.entry], model.stored.config.hidden_size)
            check_memory(model.architecture, tokens)
            shapes = shapes_of(section, tokens)
            taps = {stage: _read_array(path, shapes[stage], _dtype(stage)) for stage, path in paths.items()}
        except OSError as error:
            raise InvalidInputError(
                f"Cannot read {error.filename}: {error.strerror}. Copy it again."
            ) from None
        if EXPERT_IDS in paths:
            routing.check_valid(taps[EXPERT_IDS], model.architecture.sizes["num_experts"], paths[EXPERT_IDS])
        self.description = f"the headerless folder {folder}, bfloat16, taken as layer {section.layer}"
        self.workload = Workload((0,) * tokens)  # the ids play no part after the embedding
        self.sections, self.notes, self._taps = [section], notes, taps

    def read(self, section: Section) -> Taps:
        return self._taps


def _count_tokens(path: Path, hidden_size: int) -> int:
    size = path.stat().st_size
    tokens, rest = divmod(size, 2 * hidden_size)
    if rest or not tokens:
        raise InvalidInputError(
            f"{path} has {size} bytes, which is bfloat16 [{size / 2 / hidden_size:g}, {hidden_size}], but "
            f"this model needs [S, {hidden_size}] with a whole S above 0. Use the folder's own model."
        )
    return tokens


def _read_array(path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tokens, width = shape
    size = path.stat().st_size
    if size != tokens * width * dtype.itemsize:
        name = str(dtype).removeprefix("torch.")
        raise InvalidInputError(
            f"{path} has {size} bytes, which is {name} [{size / width / dtype.itemsize:g}, {width}], but "
            f"{INPUT} and the model imply [{tokens}, {width}] ({tokens * width * dtype.itemsize} bytes). "
            "Write all the files in one run, with this model."
        )
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).view(shape)
