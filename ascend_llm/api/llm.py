"""LLM: text in, text out."""

import contextlib
import dataclasses
import functools
import json
import os
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from rich.progress import MofNCompleteColumn, Progress, TaskID

from ascend_llm.api.forward import ForwardRunner, KVCache
from ascend_llm.api.forward_rows import read_rows, with_padding
from ascend_llm.backends.interface import SelfCheck
from ascend_llm.checkpoint.formats import QUANT_METHODS
from ascend_llm.checkpoint.generation import GenerationDefaults
from ascend_llm.checkpoint.source import ModelSource, tokenizer_folder
from ascend_llm.checkpoint.text.conversation import Message
from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.checkpoint.text.script_tokenizer import ScriptTokenizer
from ascend_llm.engine.config import EngineConfig, default_step_tokens
from ascend_llm.engine.engine import Engine
from ascend_llm.engine.inputs import is_list
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.outputs import RequestOutput, StreamDelta
from ascend_llm.engine.params import SamplingParams
from ascend_llm.engine.request import Completion, request_output
from ascend_llm.errors import (
    CLOSED,
    GenerationError,
    InvalidInputError,
    check_choice,
    check_flag,
    check_integer,
    quote,
)
from ascend_llm.lookahead.config import LookaheadSetting
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.drafts.config import SpeculativeConfig
from ascend_llm.runtime.executor import Executor
from ascend_llm.runtime.loading import LoadSettings, load
from ascend_llm.runtime.parallel import torchrun
from ascend_llm.runtime.parallel.executor import ParallelExecutor
from ascend_llm.util.progress import progress_bar
from ascend_llm.util.vllm_arguments import explains_unknown_arguments

Prompt = str | Mapping[str, Any]
Rows = torch.Tensor | Sequence[Sequence[int] | torch.Tensor]
Params = SamplingParams | Sequence[SamplingParams] | None


@explains_unknown_arguments
class LLM:
    """A loaded model with its engine. Calls from several threads, and open streams, share its batches.

    Args:
        model: A folder, or a name on the Hugging Face Hub (at `revision`, if given); with
            ASCEND_LLM_USE_MODELSCOPE=1, on ModelScope.
        backend: "ascend" is the vendor's fused operators, "cpu" our kernels, "reference" plain PyTorch on any
            `device`. "auto" is "ascend" on a host with an NPU, and else "cpu".
        dtype: Of the weights and the KV cache: "bfloat16", "float16", "float32", or "auto" for as stored.
            A quantised checkpoint's integers stay packed.
        load_format: "dummy" makes up random weights, and needs only config.json.
        max_model_len: Prompt and output together. By default the model's limit, or what the KV cache holds.
        max_num_seqs: Completions that run at once. Others wait.
        max_num_batched_tokens: Tokens in one step. Longer prompts are read in chunks. By default 4096 on
            a device, and 512 on the CPU.
        gpu_memory_utilization: This LLM's share of a device's memory. By default it fills the device to 0.9,
            or to 0.98 for very large weights. On the CPU, the share of the free memory that the KV cache
            may grow to. `kv_cache_memory_bytes` sets the size of each rank's cache instead.
        threads: For all ranks on a host together. By default, as many as the CPU quota allows.
        skip_tokenizer_init: Work with token ids only.
        lookahead: "auto" drafts tokens only where that pays, and None never. A `LookaheadConfig` runs as
            given, and is the most that a request may ask for.
        speculative_config: A trained drafter for "auto": {"method": "mtp"}, or "eagle3" or "draft_model" with
            "model": a folder or a hub name. "num_speculative_tokens" is the most that it guesses ahead.
            By default, a checkpoint's own MTP head is used if there is room for it.
        enable_prefix_caching: Reuse the KV cache of text that an earlier request began with.
        max_saved_states: For a model with recurrent layers, how many states are kept for later requests to
            resume from. By default an eighth of the cache's memory holds them, and on the CPU at most 2 GiB.
        mamba_ssm_cache_dtype: Of those layers' states: "float32", which "auto" means, or "bfloat16".
        enforce_eager: Do not record and replay steps.
        self_check: What to do with an Ascend operator that fails its trial: "replace" it, raise ("strict"),
            or run no trials ("off").
        manual_finalize: On Ascend, combine experts' outputs without the vendor's operator or its index.
        seed: Seeds the requests that have no seed of their own.
        tensor_parallel_size: Ranks to split each layer over, each in a worker process with its own device.
            Under torchrun, only rank 0 returns from this call: the others work for it and then exit.
        enable_expert_parallel: Give each rank some experts whole, in place of a slice of every expert.
        device_map: Each device's share of the layers, such as {"npu:0": 3, "cpu": 1}.
        tokenizer: Another folder or hub name to take the tokenizer and the chat template from.
        hf_overrides: Settings that replace those of config.json. They also reach its "text_config".
        quantization: Such as "ascend" or "awq". It insists on a quantised checkpoint, whose files say how.
        trust_remote_code: Accepted, for vLLM's scripts. No code from a checkpoint is ever run.
        disable_log_stats: Accepted likewise. No statistics are logged.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: str = "auto",
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "auto",
        revision: str | None = None,
        load_format: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int = 64,
        max_num_batched_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | None = None,
        threads: int | None = None,
        skip_tokenizer_init: bool = False,
        lookahead: LookaheadSetting = "auto",
        enable_prefix_caching: bool = True,
        enforce_eager: bool = False,
        self_check: SelfCheck = "replace",
        manual_finalize: bool = False,
        seed: int | None = None,
        tensor_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
        device_map: Mapping[str, int] | None = None,
        max_saved_states: int | None = None,
        mamba_ssm_cache_dtype: str | torch.dtype = "auto",
        tokenizer: str | os.PathLike[str] | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        quantization: str | None = None,
        trust_remote_code: bool = False,
        disable_log_stats: bool = True,
        speculative_config: Mapping[str, Any] | None = None,
    ) -> None:
        rank = Rank(
            0,
            check_integer("tensor_parallel_size", tensor_parallel_size, 1),
            check_flag("enable_expert_parallel", enable_expert_parallel),
        )
        if rank.world_size > 1 and device_map is not None:
            raise InvalidInputError("Give tensor_parallel_size or device_map, not both.")
        if own_rank := torchrun.rank_under_torchrun(rank.world_size):
            torchrun.follow(own_rank)
        with_tokenizer = not check_flag("skip_tokenizer_init", skip_tokenizer_init)
        check_choice("load_format", load_format, ("auto", "safetensors", "dummy"))
        speculative = _read_speculative(speculative_config, lookahead, device_map)
        settings = LoadSettings(
            backend=backend,
            device=None if device is None else _as_name(device),
            device_map=dict(device_map) if isinstance(device_map, Mapping) else device_map,
            dtype=_as_name(dtype),
            threads=threads,
            self_check=self_check,
            manual_finalize=check_flag("manual_finalize", manual_finalize),
            enforce_eager=check_flag("enforce_eager", enforce_eager),
            gpu_memory_utilization=gpu_memory_utilization,
            mamba_ssm_cache_dtype=_as_name(mamba_ssm_cache_dtype).removeprefix("torch."),
            speculative=speculative,
        )
        ((_, place),) = settings.places(1)  # a missing device is refused before any download
        if max_num_batched_tokens is None:
            max_num_batched_tokens = default_step_tokens(on_host=place.type == "cpu" or bool(device_map))
        config = EngineConfig(
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            lookahead=lookahead,
            enable_prefix_caching=check_flag("enable_prefix_caching", enable_prefix_caching),
            seed=seed,
            max_saved_states=max_saved_states,
            most_passes=speculative.num_speculative_tokens if speculative else 0,
        )

        if quantization is not None:
            check_choice("quantization", quantization, ("ascend", *QUANT_METHODS))
        source, overrides = ModelSource.find(model, revision), _read_overrides(hf_overrides)
        stored = StoredModel(source, rank, random_weights=load_format == "dummy", overrides=overrides)
        if quantization and not stored.is_quantized:
            raise InvalidInputError(
                f"quantization is {quantization!r}, but {model} has float weights. Drop it, or run "
                "`ascend-llm quantize` first."
            )
        stored.config.check_split(rank)
        settings = dataclasses.replace(
            settings,
            step_tokens=config.step_tokens(stored.config),
            least_cache_tokens=0 if config.kv_cache_memory_bytes else config.max_model_len or 1,
            context=config.context_length(stored.config),
            cache_bytes=config.kv_cache_memory_bytes,
        )
        if speculative_config is not None and speculative:
            speculative.find(stored)  # one that does not fit is refused before any weights are downloaded
        folder = stored.source.folder
        self._defaults = GenerationDefaults.read(folder, stored.text_fields)
        if tokenizer is not None and tokenizer != model:
            folder = tokenizer_folder(tokenizer)
        self._prompt_builder = PromptBuilder(
            folder, self._defaults, stored.family.chat_format, with_tokenizer=with_tokenizer
        )
        with contextlib.ExitStack() as loading:
            advance = _progress_on_first_use(loading, stored.config.num_layers)
            executor: Executor
            if rank.world_size == 1:
                executor = load(stored, settings, advance)
            else:
                executor = ParallelExecutor(stored, (os.fspath(model), revision), settings, advance)
        try:
            self._engine: Engine | None = Engine(executor, config, self._prompt_builder)
        except BaseException:
            executor.close()
            raise
        self._forward: ForwardRunner | None = ForwardRunner(
            executor, self.max_model_len, config.logit_rows(on_host=executor.traits.on_host)
        )

    @property
    def backend(self) -> str:
        """The backend in use."""
        return engine_of(self).executor.traits.backend

    @property
    def max_model_len(self) -> int:
        return engine_of(self).max_model_len

    @property
    def has_chat_template(self) -> bool:
        """Whether `chat` knows how to format messages for this model."""
        return self._prompt_builder.can_chat

    def get_tokenizer(self) -> ScriptTokenizer:
        """It has `encode`, `decode`, and what scripts commonly use of transformers' tokenizers."""
        return self._prompt_builder.require_tokenizer()

    def reset_prefix_cache(self) -> bool:
        """Forgets all cached prefixes. Returns False, and does nothing, while a request is open."""
        return engine_of(self).reset_prefix_cache()

    def get_default_sampling_params(self) -> SamplingParams:
        """From generation_config.json: greedy unless it sets do_sample, and 1024 tokens unless it says."""
        return SamplingParams(**self._defaults.sampling)

    @explains_unknown_arguments
    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = False
    ) -> list[RequestOutput]:
        """Completes each prompt, a string or {"prompt_token_ids": [...]}, and returns the results in order.

        `sampling_params` is one for all or one for each. A bad prompt raises before any work starts. A
        completion that fails later has the finish reason "error", and the others go on.
        """
        engine = engine_of(self)
        use_tqdm = check_flag("use_tqdm", use_tqdm)
        prompt_list = list(prompts) if is_list(prompts) else [prompts]
        params_list = sampling_params if is_list(sampling_params) else [sampling_params] * len(prompt_list)
        if len(params_list) != len(prompt_list):
            raise InvalidInputError(
                f"There are {len(prompt_list)} prompts and {len(params_list)} SamplingParams. "
                "Give one for all, or one for each."
            )
        requests, budget = [], MemoryBudget(engine.inputs.memory_limit)
        for index, (prompt, params) in enumerate(zip(prompt_list, params_list, strict=True)):
            try:
                requests.append(self._prepare(prompt, params, budget))
            except InvalidInputError as error:
                raise InvalidInputError(
                    f"Prompt {index}: {error}" if len(prompt_list) > 1 else error
                ) from None

        completions = [completion for request in requests for completion in request]
        try:
            engine.submit(completions)
            with progress_bar(MofNCompleteColumn(), shown=use_tqdm) as progress:
                task = progress.add_task("Generating", total=len(completions))
                for completion in completions:
                    while not completion.finish_reason:
                        engine_of(self).advance()
                    progress.advance(task)
        finally:
            engine.abort(completions)
        return [request_output(request) for request in requests]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. `template_options` are those of `chat_prompt`."""
        several = is_list(messages) and bool(messages) and is_list(messages[0])
        conversations: Sequence[Any] = messages if several else [messages]
        prompts = [self.chat_prompt(conversation, **template_options) for conversation in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str = False,
        tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        tool_call_parser: str | None = None,
        reasoning_effort: str | None = None,
        **unknown: object,
    ) -> dict[str, Any]:
        """Formats a conversation as a prompt for `generate` or `stream`.

        The options are transformers', except that the last four are those of the server.
        The prompt opens the assistant's turn, unless `continue_final_message` leaves the last message open.
        """
        return self._prompt_builder.chat_prompt(
            messages,
            chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            documents=documents,
            chat_template_kwargs=chat_template_kwargs,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            tool_call_parser=tool_call_parser,
            reasoning_effort=reasoning_effort,
            **unknown,
        )

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **template_options: Any,
    ) -> Generator[StreamDelta, None, None]:
        """Yields one prompt's or one conversation's output as it is made.

        The request joins the batch at this call, and moves on whenever any stream is read. Bad input raises
        here, and a failure later raises GenerationError. Closing or dropping the stream ends its request.
        `template_options` are those of `chat_prompt`.
        """
        if is_list(prompt):
            prompt = self.chat_prompt(prompt, **template_options)
        elif template_options:
            raise InvalidInputError(f"{', '.join(template_options)} can only go with a list of messages.")
        stream = self._stream(self._prepare(prompt, sampling_params))
        next(stream)  # only a generator that has started cleans up when it is dropped
        return cast(Generator[StreamDelta, None, None], stream)

    def forward(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        position_ids: Rows | None = None,
        *,
        caches: KVCache | Sequence[KVCache] | None = None,
        last_only: bool = False,
    ) -> torch.Tensor | list[torch.Tensor]:
        """Runs the model on new tokens, for your own loop. A row's result does not depend on the other rows.

        Args:
            input_ids: A [batch, tokens] tensor, or a list of rows of any lengths.
            attention_mask: 1 for a token and 0 for padding. As in transformers, it may also cover the
                earlier calls' columns.
            position_ids: By default a row's real tokens count on from its cache, or from 0.
            caches: One for each row. The row attends to it, and is added to it.
            last_only: Compute only the logits of each row's last real token.

        Returns:
            float32 logits on the model's device, with zeros for padding: [batch, tokens, vocab_size] for a
            tensor, a list of [tokens, vocab_size] for a list, and [batch, vocab_size] with `last_only`.
        """
        engine, runner = engine_of(self), self._forward
        assert runner is not None
        last_only = check_flag("last_only", last_only)
        rows = read_rows(input_ids, attention_mask, position_ids)
        with engine.exclusive():
            logits = runner.run(rows, caches, last_only)
            logits = [with_padding(part, row, last_only) for part, row in zip(logits, rows, strict=True)]
            return logits if is_list(input_ids) and not last_only else torch.stack(logits)

    def close(self) -> None:
        """Gives back the weights, the cache, the threads and the workers."""
        engine, self._engine, self._forward = self._engine, None, None
        if engine:
            engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, completions: list[Completion]) -> Generator[StreamDelta | None, None, None]:
        deltas: deque[StreamDelta] = deque()
        engine_of(self).subscribe(completions, deltas.append)
        unfinished = len(completions)
        try:
            engine_of(self).submit(completions)
            yield None
            while unfinished:
                while not deltas:
                    engine_of(self).advance()
                delta = deltas.popleft()
                if delta.finish_reason == "error":
                    raise GenerationError(completions[delta.index].error)
                if delta.finish_reason:
                    completions[delta.index].finish_reason = delta.finish_reason  # its thread may lag behind
                    unfinished -= 1
                if not unfinished:
                    delta.result = request_output(completions)
                yield delta
        finally:
            if self._engine:
                self._engine.abort(completions)

    def _prepare(
        self, prompt: object, params: object, budget: MemoryBudget | None = None
    ) -> list[Completion]:
        params = self.get_default_sampling_params() if params is None else params
        return engine_of(self).inputs.prepare(prompt, params, budget)


def engine_of(llm: LLM) -> Engine:
    """For the server and the benchmarks. The engine is not part of the public interface."""
    if llm._engine is None:
        raise InvalidInputError(CLOSED)
    return llm._engine


def _read_speculative(given: object, lookahead: object, device_map: object) -> SpeculativeConfig | None:
    is_auto = isinstance(lookahead, str) and lookahead == "auto"
    if given is None:
        return SpeculativeConfig("mtp", is_optional=True) if is_auto and device_map is None else None
    if not is_auto:
        raise InvalidInputError('speculative_config needs lookahead="auto". Drop one of the two.')
    return SpeculativeConfig.read(given)


def _read_overrides(given: object) -> dict[str, Any]:
    """A copy as JSON holds it, which is how it reaches other ranks."""
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(given, Mapping | None):
            return dict(json.loads(json.dumps(dict(given or {}))))
    raise InvalidInputError(f"hf_overrides must be a dict of values that JSON can hold, got {quote(given)}.")


def _as_name(value: object) -> str:
    """Of a device or a dtype. Any other value is kept in a form that the later refusal can show."""
    return str(value) if isinstance(value, str | torch.device | torch.dtype | np.dtype) else quote(value)


def _progress_on_first_use(stack: contextlib.ExitStack, layers: int) -> Callable[[], None]:
    """A download has its own bar, and a terminal shows only one at a time."""

    @functools.cache
    def start() -> tuple[Progress, TaskID]:
        progress = stack.enter_context(progress_bar(MofNCompleteColumn()))
        return progress, progress.add_task("Loading weights", total=layers)

    return lambda: Progress.advance(*start())
