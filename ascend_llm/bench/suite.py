"""Loads a model and measures it in each case."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ascend_llm import __version__
from ascend_llm.api.llm import LLM
from ascend_llm.bench import memory
from ascend_llm.bench.bandwidth import measure_bandwidth
from ascend_llm.bench.internals import backend_of, config_of, traits_of
from ascend_llm.bench.profile import profile_case, write_trace
from ascend_llm.bench.prompts import PromptSource
from ascend_llm.bench.random_weights import config_folder
from ascend_llm.bench.results import Case, CaseResult, Report, Spread
from ascend_llm.bench.timing import head_start, run_batch
from ascend_llm.bench.traffic import step_bytes
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.checkpoint.text.tokenizer import TOKENIZER_FILES
from ascend_llm.errors import InvalidInputError, check_integer
from ascend_llm.lookahead.config import LookaheadSetting
from ascend_llm.models.stored import StoredModel
from ascend_llm.util.files import check_writable

logger = logging.getLogger(__name__)

DEFAULTS = {"lookahead": None, "enable_prefix_caching": False, "max_num_batched_tokens": 512}
HOST_WARM_UP_TOKENS = 512
NPU_TRACE_FOLDER = Path("npu-trace")


def benchmark(
    model: str,
    cases: Sequence[Case],
    *,
    rounds: int = 3,
    random_weights: bool = False,
    layers: int | None = None,
    profile: bool = False,
    trace: Path | None = None,
    **options: Any,
) -> Report:
    """`options` are those of LLM. The trace is of the first case."""
    check_integer("--rounds", rounds, 1)
    random_weights = random_weights or options.get("load_format") == "dummy"
    if layers is not None and not random_weights:
        raise InvalidInputError("--layers cuts a model with random weights. Add --random-weights.")
    options = DEFAULTS | ({"lookahead": "auto"} if options.get("speculative_config") else {}) | options
    if profile and options["enable_prefix_caching"]:
        raise InvalidInputError("--profile repeats its prompts, so it cannot be used with prefix caching.")
    if (profile or trace) and (options.get("tensor_parallel_size", 1) != 1 or options.get("device_map")):
        raise InvalidInputError(
            "--profile and --trace need the model on one device. Try --random-weights --layers 4."
        )
    with _loaded(model, cases, random_weights, layers, options) as (llm, source, load_seconds):
        backend = backend_of(llm)
        if profile and trace is None and backend and backend.device.type == "npu":
            trace = NPU_TRACE_FOLDER
        if trace:
            _make_folder(trace)
        results, bandwidths = [], []
        for case in cases:
            logger.info("%s", case)
            results.append(measure_case(llm, source, case, rounds))
            if backend:  # after each case, because a shared host's bandwidth drifts
                bandwidths.append(measure_bandwidth(backend))
        bandwidth = max(bandwidths, key=lambda measured: measured.bytes_per_second, default=None)
        for result in results:
            if bandwidth:
                result.set_against(bandwidth)
            # After all the timings, because the cache that `forward` keeps would count as peak memory.
            if profile:
                prompts = source.take(result.case.batch_size, result.case.prompt_length)
                if options["lookahead"]:  # plain steps may not have been captured yet
                    run_batch(llm, prompts, result.case.output_length, lookahead=None)
                result.profile = profile_case(llm, prompts, result.case.output_length)
        if trace:
            first = cases[0]
            write_trace(llm, source.take(first.batch_size, first.prompt_length), first.output_length, trace)
        return Report(
            model=model,
            random_weights=random_weights,
            layers=config_of(llm).num_layers,
            prompts=source.kind,
            hardware=traits_of(llm).description,
            options=options,
            load_seconds=load_seconds,
            bandwidth=bandwidth,
            cases=results,
            trace=str(trace) if trace else None,
            ascend_llm=__version__,
        )


def measure_case(
    llm: LLM, source: PromptSource, case: Case, rounds: int, lookahead: LookaheadSetting = "auto"
) -> CaseResult:
    backend, on_host = backend_of(llm), traits_of(llm).on_host
    if backend:
        memory.reset_peak(backend.device)
    # A warm-up. A device captures a graph for each context length; one recording on the host serves all.
    length = min(case.prompt_length, HOST_WARM_UP_TOKENS) if on_host else case.prompt_length
    run_batch(llm, source.take(case.batch_size, length, seed=rounds), case.output_length, lookahead)
    runs = [
        run_batch(llm, source.take(case.batch_size, case.prompt_length, seed), case.output_length, lookahead)
        for seed in range(rounds)
    ]
    result = CaseResult(
        case,
        prefill_tokens_per_second=Spread.of(run.prefill_rate for run in runs),
        first_token_seconds=Spread.of(run.first_token_seconds for run in runs),
        peak_memory_bytes=memory.peak_bytes(backend.device) if backend else None,
    )
    if case.output_length > 1:
        result.decode_tokens_per_second = Spread.of(run.decode_rate for run in runs)
        result.decode_step_seconds = Spread.of(run.step_seconds for run in runs)
        median_run = sorted(runs, key=lambda run: run.step_seconds)[rounds // 2]
        result.step_bytes = step_bytes(llm, median_run) if backend else None
    return result


@contextlib.contextmanager
def _loaded(
    model: str, cases: Sequence[Case], random_weights: bool, layers: int | None, options: dict[str, Any]
) -> Iterator[tuple[LLM, PromptSource, float]]:
    with contextlib.ExitStack() as stack:
        place: str | Path = model
        if random_weights:
            place = stack.enter_context(config_folder(model, layers, options.get("revision")))
            options = options | {"load_format": "dummy", "revision": None}
        stored = StoredModel(ModelSource.find(place, options.get("revision")))
        options = _limits(cases, stored.config.max_positions, options) | options
        has_text = any((stored.source.folder / name).exists() for name in TOKENIZER_FILES)
        start = time.perf_counter()
        llm = stack.enter_context(LLM(place, skip_tokenizer_init=not has_text, **options))
        seconds = time.perf_counter() - start
        yield llm, PromptSource(stored.config.vocab_size, llm.get_tokenizer() if has_text else None), seconds


def _limits(cases: Sequence[Case], positions: int, options: dict[str, Any]) -> dict[str, int]:
    """Sizes the KV cache for the cases. On a device it would otherwise fill the memory, and be the peak."""
    step = check_integer("max_num_batched_tokens", options["max_num_batched_tokens"], 1)
    context = max(case.prompt_length + case.output_length + head_start(case, step) for case in cases)
    allowed = options.get("max_model_len", positions)
    if context > allowed:
        raise InvalidInputError(
            f"The longest case needs a context of {context} tokens, but the limit is {allowed}. "
            "Lower --prompt-length or --output-length."
        )
    batch = max(case.batch_size for case in cases)
    allowed = min(step, options.get("max_num_seqs", batch))
    if batch > allowed:
        raise InvalidInputError(
            f"A batch of {batch} cannot run at once: the limit is {allowed}. "
            "Raise --max-num-seqs and --max-num-batched-tokens."
        )
    return {"max_model_len": context, "max_num_seqs": batch}


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInputError(f"Cannot create the folder {folder}: {error.strerror}.") from None
    check_writable(folder / "trace.json")
