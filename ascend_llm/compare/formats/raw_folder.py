"""One MoE layer as headerless little-endian arrays, the form that C++ aclnn tests read and write."""

import os
from pathlib import Path

import torch

from ascend_llm.compare.judge import routing
from ascend_llm.compare.run.prompts import check_memory
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_WEIGHTS, Part, Sizes, Taps
from ascend_llm.errors import InvalidInputError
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
        write_whole(
            folder / name, taps[stage].to(_dtype(stage)).contiguous().view(torch.uint8).numpy().tobytes()
        )


def read(folder: Path, sizes: Sizes, layer: int, notes: list[str]) -> Reference:
    paths = {stage: folder / name for stage, name in FILES.items() if os.path.lexists(folder / name)}
    if "ffn_input" not in paths or len(paths) < 2:
        raise InvalidInputError(
            f"{folder} has only {', '.join(path.name for path in paths.values())}, so there is nothing to "
            f"compare. It needs {INPUT} and at least one of {', '.join(OUTPUTS)}."
        )
    try:
        tokens = _count_tokens(paths["ffn_input"], sizes.hidden_size)
        check_memory(sizes, tokens)
        shapes = sizes.shapes(Part.of_layer(layer), tokens)
        taps = {stage: _read_array(path, shapes[stage], _dtype(stage)) for stage, path in paths.items()}
    except OSError as error:
        raise InvalidInputError(f"Cannot read {error.filename}: {error.strerror}. Copy it again.") from None
    if EXPERT_IDS in taps:
        routing.check_valid(taps[EXPERT_IDS], sizes.num_experts, paths[EXPERT_IDS])
    description = f"the headerless folder {folder}, bfloat16, taken as layer {layer}"
    workload = Workload((0,) * tokens)  # the ids play no part after the embedding
    return Reference(
        "raw", description, torch.bfloat16, workload, [Part.of_layer(layer)], lambda _: taps, notes
    )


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
    (tokens, width), size = shape, path.stat().st_size
    if size != tokens * width * dtype.itemsize:
        name = str(dtype).removeprefix("torch.")
        raise InvalidInputError(
            f"{path} has {size} bytes, which is {name} [{size / width / dtype.itemsize:g}, {width}], but "
            f"{INPUT} and the model imply [{tokens}, {width}] ({tokens * width * dtype.itemsize} bytes). "
            "Write all the files in one run, with this model."
        )
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).view(shape)
