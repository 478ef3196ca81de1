"""The two public calls. All that can be refused is refused before any weights are read."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from ascend_llm.backends.interface import SelfCheck
from ascend_llm.compare import loss, recording
from ascend_llm.compare.against_model import compare_with_reference
from ascend_llm.compare.between_traces import compare_traces
from ascend_llm.compare.formats import raw_folder
from ascend_llm.compare.formats.trace_folder import MANIFEST, Trace, is_trace
from ascend_llm.compare.report.report import Report
from ascend_llm.compare.run import hugging_face, references
from ascend_llm.compare.run.prompts import Prompt
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.tested import BackendChoice, Subject
from ascend_llm.errors import InvalidInputError, check_choice, check_number
from ascend_llm.runtime.parallel import torchrun
from ascend_llm.util.files import check_new_folder, whole_folder

Place = str | os.PathLike[str]
NAMED_REFERENCES = ("auto", "transformers", "reference")


def compare(
    model: Place,
    prompt: str | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    reference: Place = "auto",
    layer: int | None = None,
    tolerance: float | None = None,
    float_model: Place | None = None,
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
    choice = BackendChoice(
        backend,
        device,
        dtype,
        threads,
        self_check,
        manual_finalize,
        tensor_parallel_size,
        bool(enable_expert_parallel),
    )
    of_traces = isinstance(model, str | os.PathLike) and is_trace(Path(os.path.expanduser(model)))
    if not of_traces:
        _follow_rank_zero(choice)
    wanted, folder = Prompt.of(prompt, token_ids), _reference_folder(reference)
    if of_traces:
        if folder is None or not is_trace(folder):
            raise InvalidInputError(
                f"{model} is a trace, so the reference must be another trace. To check a trace against a "
                "model, give the model first and the trace as the reference."
            )
        if float_model is not None:
            raise InvalidInputError(f"{model} is a trace, but --float needs the quantised model's weights.")
        tested = Trace(Path(os.path.expanduser(model)))
        tested.check_prompt(wanted.token_ids)
        unused = choice != BackendChoice() or revision or prompt is not None
        notes = (
            ["Nothing runs for two traces, so the prompt and backend options are not used."] if unused else []
        )
        return compare_traces(tested, Trace(folder), layer, tolerance, notes)
    subject = Subject(model, revision, layer, choice)
    chosen = _from_folder(folder, subject, wanted) if folder else _from_weights(reference, subject, wanted)
    if float_model is None:
        return Report(compare_with_reference(subject, chosen, tolerance))
    # A headerless folder has no tokens.
    tokens = (wanted.workload(subject.stored) if chosen.kind == "raw" else chosen.workload).prompt
    original = loss.open_original(float_model, subject)
    findings = compare_with_reference(subject, chosen, tolerance)
    return Report(dataclasses.replace(findings, loss=loss.measure(subject, original, tokens)))


def trace(
    model: Place,
    out: Place,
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
    choice = BackendChoice(
        backend,
        device,
        dtype,
        threads,
        self_check,
        manual_finalize,
        tensor_parallel_size,
        bool(enable_expert_parallel),
    )
    _follow_rank_zero(choice)
    wanted, folder = Prompt.of(prompt, token_ids), check_new_folder(out)
    subject = Subject(model, revision, layer, choice)
    record = recording.record_raw if format == "raw" else recording.record_trace
    with whole_folder(folder) as draft:
        record(subject, wanted.workload(subject.stored), draft)
    return folder


def _follow_rank_zero(choice: BackendChoice) -> None:
    """Under torchrun only rank 0 returns, so only its host needs the reference and the output folder."""
    if rank := torchrun.rank_under_torchrun(choice.tensor_parallel_size):
        torchrun.follow(rank)


def _reference_folder(reference: Place) -> Path | None:
    if reference in NAMED_REFERENCES:
        return None
    if not reference or not isinstance(reference, str | os.PathLike):
        raise InvalidInputError(f"reference must be transformers, reference or a folder; got {reference!r}.")
    folder = Path(os.path.expanduser(reference))
    if not os.path.isdir(folder):
        raise InvalidInputError(
            f"There is no folder {folder}. Use transformers, reference or a trace's folder."
        )
    if not is_trace(folder) and not raw_folder.is_raw(folder):
        raise InvalidInputError(
            f"{folder} has neither {MANIFEST} nor x_in.bin, so there is nothing to compare with. "
            "Make a reference with `ascend-llm trace`."
        )
    return folder


def _from_folder(folder: Path, subject: Subject, prompt: Prompt) -> Reference:
    if not is_trace(folder):
        unused = ["The prompt is not used: x_in.bin is the input."] if prompt.given else []
        return raw_folder.read(folder, subject.sizes, subject.moe_layer(), unused)
    recorded = Trace(folder)
    recorded.check_fits(subject.sizes, subject.name)
    recorded.check_prompt(prompt.encode(subject.stored) if prompt.given else None)
    reference = recorded.as_reference(subject.layer)
    reference.notes.extend(recorded.notes_beside(subject.is_quantized))
    return reference


def _from_weights(name: Place, subject: Subject, prompt: Prompt) -> Reference:
    workload, notes = prompt.workload(subject.stored), []
    if name == "transformers" or (name == "auto" and subject.layer is None):
        obstacle = hugging_face.obstacle(subject.stored, workload)
        if not obstacle:
            return hugging_face.reference(subject, workload)
        if name == "transformers":
            raise InvalidInputError(f"{obstacle} Use `--reference reference`, which reads a layer at a time.")
        notes.append(f"{obstacle} Our reference backend is the reference.")
    return references.own(subject, workload, notes)
