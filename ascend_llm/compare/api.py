"""The public calls for our own operators. All that can be refused is refused before any weights are read."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from ascend_llm.backends.interface import SelfCheck
from ascend_llm.compare import loss, recording
from ascend_llm.compare.against_model import compare_with_reference
from ascend_llm.compare.between_traces import compare_traces
from ascend_llm.compare.formats.raw_folder import RawFolder, is_raw
from ascend_llm.compare.formats.trace_folder import MANIFEST, Trace, is_trace
from ascend_llm.compare.report.report import Report
from ascend_llm.compare.run import hugging_face
from ascend_llm.compare.run.prompts import Prompt
from ascend_llm.compare.run.references import OwnReference, Reference
from ascend_llm.compare.run.tested import BackendOptions, ModelUnderTest
from ascend_llm.errors import InvalidInputError, check_choice, check_number
from ascend_llm.runtime.parallel import torchrun
from ascend_llm.util.files import check_new_folder, whole_folder

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
NAMED_REFERENCES = ("auto", "transformers", "reference")


def compare(
    model: PathLike,
    prompt: str | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    reference: PathLike = "auto",
    layer: int | None = None,
    tolerance: float | None = None,
    float_model: PathLike | None = None,
    backend: str = "auto",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    threads: int | None = None,
    self_check: SelfCheck = "off",
    manual_finalize: bool = False,
    tensor_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
) -> Report:
    """Runs a backend against a reference at every tap, in prefill, cached decode and tree verification.

    Args:
        model: A model's folder or hub name. Or a trace, to be compared with the trace in `reference`.
        prompt: Text, taken as it is, or else `token_ids`. By default a trace's own, or a built-in sentence.
        reference: "transformers" or our "reference" backend, both in float32, or a trace or headerless
            folder. "auto" is transformers where it can run the whole model, and else ours.
        layer: Only this layer, counted from 0.
        tolerance: A fixed limit on the relative L2 error, in place of the measured ones.
        float_model: The model that a quantised `model` was made from. The report then also ranks the layers
            by what quantisation loses, which has no part in the verdict.
        self_check: "off" shows a faulty Ascend operator. "replace" tests what `LLM` would run in its place.

    The other arguments are those of `LLM`.
    """
    if tolerance is not None:
        tolerance = check_number("tolerance", tolerance, 0, above_low=True)
    split = (tensor_parallel_size, bool(enable_expert_parallel))
    options = BackendOptions(backend, device, dtype, threads, self_check, manual_finalize, *split)
    of_traces = isinstance(model, str | os.PathLike) and is_trace(Path(os.path.expanduser(model)))
    if not of_traces:
        _follow_rank_zero(options)
    asked, folder = Prompt.of(prompt, token_ids), _reference_folder(reference)
    if of_traces:
        if folder is None or not is_trace(folder):
            raise InvalidInputError(
                f"{model} is a trace, so the reference must be another trace. To check a trace against a "
                "model, give the model first and the trace as the reference."
            )
        if float_model is not None:
            raise InvalidInputError(f"{model} is a trace, but --float needs the quantised model's weights.")
        recorded, other = Trace(Path(os.path.expanduser(model))), Trace(folder)
        recorded.check_prompt(asked.token_ids)
        if options != BackendOptions() or revision or prompt is not None:
            other.notes.append("Nothing runs for two traces, so the prompt and backend options are not used.")
        return Report(compare_traces(recorded, other, layer, tolerance))
    tested = ModelUnderTest(model, revision, layer, options)
    chosen = _from_folder(folder, tested, asked) if folder else _from_weights(reference, tested, asked)
    if float_model is None:
        return Report(compare_with_reference(tested, chosen, tolerance))
    # A headerless folder has no tokens.
    workload = asked.workload(tested.stored) if isinstance(chosen, RawFolder) else chosen.workload
    original = loss.open_float_model(float_model, tested)
    findings = compare_with_reference(tested, chosen, tolerance)
    findings.loss = loss.measure(tested, original, os.fspath(float_model), workload.prompt)
    return Report(findings)


def trace(
    model: PathLike,
    out: PathLike,
    prompt: str | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    layer: int | None = None,
    format: str = "safetensors",
    backend: str = "auto",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    threads: int | None = None,
    self_check: SelfCheck = "off",
    manual_finalize: bool = False,
    tensor_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
) -> Path:
    """Records every tap into the folder `out`, which must be new or empty, and returns its path.

    `format="raw"` writes the headerless files of one MoE layer instead. The rest is as in `compare`.
    """
    check_choice("format", format, ("safetensors", "raw"))
    split = (tensor_parallel_size, bool(enable_expert_parallel))
    options = BackendOptions(backend, device, dtype, threads, self_check, manual_finalize, *split)
    _follow_rank_zero(options)
    asked, folder = Prompt.of(prompt, token_ids), check_new_folder(out)
    tested = ModelUnderTest(model, revision, layer, options)
    record = recording.record_raw if format == "raw" else recording.record_trace
    with whole_folder(folder) as draft:
        for note in record(tested, asked.workload(tested.stored), draft):
            logger.warning(note)
    return folder


def _follow_rank_zero(options: BackendOptions) -> None:
    """Under torchrun only rank 0 returns, so only its host needs the reference and the output folder."""
    if rank := torchrun.rank_under_torchrun(options.tensor_parallel_size):
        torchrun.follow(rank)


def _reference_folder(reference: PathLike) -> Path | None:
    if reference in NAMED_REFERENCES:
        return None
    if not reference or not isinstance(reference, str | os.PathLike):
        raise InvalidInputError(f"reference must be transformers, reference or a folder; got {reference!r}.")
    folder = Path(os.path.expanduser(reference))
    if not os.path.isdir(folder):
        raise InvalidInputError(
            f"There is no folder {folder}. Use transformers, reference or a trace's folder."
        )
    if not is_trace(folder) and not is_raw(folder):
        raise InvalidInputError(
            f"{folder} has neither {MANIFEST} nor x_in.bin, so there is nothing to compare with. "
            "Make a reference with `ascend-llm trace`."
        )
    return folder


def _from_folder(folder: Path, tested: ModelUnderTest, prompt: Prompt) -> Reference:
    if not is_trace(folder):
        notes = ["The prompt is not used: x_in.bin is the input."] if prompt.given else []
        return RawFolder(folder, tested, notes)
    recorded = Trace(folder)
    recorded.check_fits(tested, tested.name)
    recorded.check_prompt(prompt.encode(tested.stored) if prompt.given else None)
    # The model's sections have the same taps, and also say which weights compute them.
    recorded.sections = tested.architecture.select(recorded.layer_to_compare(tested.layer))
    recorded.check_files(recorded.sections)
    return recorded


def _from_weights(name: PathLike, tested: ModelUnderTest, prompt: Prompt) -> Reference:
    workload, notes = prompt.workload(tested.stored), []
    if name == "transformers" or (name == "auto" and tested.layer is None):
        obstacle = hugging_face.obstacle(tested, workload)
        if not obstacle:
            return hugging_face.TransformersReference(tested, workload)
        if name == "transformers":
            raise InvalidInputError(f"{obstacle} Use `--reference reference`, which reads a layer at a time.")
        notes.append(f"{obstacle} Our reference backend is the reference.")
    return OwnReference(tested, workload, notes)
