"""The public calls that judge another engine's model, layer by layer."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ascend_llm.backends.select import parse_dtype
from ascend_llm.compare.recorded import msprobe
from ascend_llm.compare.recorded.hooks import record_module
from ascend_llm.compare.recorded.judging import judge_recording
from ascend_llm.compare.recorded.tap_files import read_tap_files
from ascend_llm.compare.report.report import Report
from ascend_llm.compare.run.prompts import Prompt
from ascend_llm.compare.run.tested import BackendOptions, ModelUnderTest
from ascend_llm.errors import InvalidInputError, check_number

ON_THE_HOST = BackendOptions("reference", "cpu")


def compare_module(
    model: str | os.PathLike[str],
    module: torch.nn.Module,
    prompt: str | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    names: Mapping[str, str] | None = None,
    run: Callable[[Tensor], object] | None = None,
    layer: int | None = None,
    tolerance: float | None = None,
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
) -> Report:
    """Runs another implementation of `model`, on any device, and names its first wrong layer and stage.

    Args:
        module: It is called with token ids of shape [1, tokens]. If it has a cache as in transformers, the
            last two tokens are decoded from that.
        names: For submodules that are not named as in transformers or vLLM, the tap that each returns, as in
            {"blocks.*.attn.wq": "attn.q", "head": "logits"}.
        run: Takes those ids and runs the module, if it cannot simply be called.
        dtype: The one that sets the limits. By default it is the coarsest that a submodule returns.

    The other arguments are those of `compare`.
    """
    checkpoint, given_dtype = ModelUnderTest(model, revision, layer, ON_THE_HOST), parse_dtype(dtype)
    limit, ids = _checked(tolerance), Prompt.of(prompt, token_ids).checked_ids(checkpoint.stored)
    recording = record_module(checkpoint.stored.config, module, ids, names, run)
    recording.dtype = given_dtype or recording.dtype
    return Report(judge_recording(checkpoint, recording, limit))


def compare_dump(
    model: str | os.PathLike[str],
    dump: str | os.PathLike[str],
    prompt: str | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    names: Mapping[str, str] | None = None,
    layer: int | None = None,
    tolerance: float | None = None,
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
) -> Report:
    """Judges saved tensors as `compare_module` judges a module.

    `dump` is an msprobe dump of level L0, a trace, or a safetensors file or folder with any of the taps. The
    prompt is needed only if the dump lacks its token ids.
    """
    path, asked = Path(os.path.expanduser(dump)), Prompt.of(prompt, token_ids)
    if not os.path.exists(path):
        raise InvalidInputError(
            f"There is no file or folder {path}. Give msprobe's dump_path, or safetensors."
        )
    checkpoint, given_dtype = ModelUnderTest(model, revision, layer, ON_THE_HOST), parse_dtype(dtype)
    limit, ids = _checked(tolerance), asked.checked_ids(checkpoint.stored) if asked.given else None
    if files := msprobe.index_files(path.parent if path.name == msprobe.INDEX else path):
        recording = msprobe.read_msprobe(checkpoint.stored.config, files, ids, names)
    else:
        recording = read_tap_files(checkpoint, path, ids)
    recording.dtype = given_dtype or recording.dtype
    return Report(judge_recording(checkpoint, recording, limit))


def _checked(tolerance: float | None) -> float | None:
    return None if tolerance is None else check_number("tolerance", tolerance, 0, above_low=True)
