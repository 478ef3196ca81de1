"""What to tell someone who passes an argument that vLLM has and we do not."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from ascend_llm.errors import InvalidInputError

T = TypeVar("T", bound=Callable[..., Any])

_ADVICE = {
    "Use structured_outputs, with StructuredOutputsParams.": (
        "guided_decoding guided_json guided_regex guided_choice guided_grammar structural_tag"
    ),
    "Use logit_bias, bad_words or structured_outputs.": "logits_processors",
    "Use n, and choose among the answers yourself.": "best_of use_beam_search",
    "Shorten the prompt yourself.": "truncate_prompt_tokens",
    "Start one process for each copy of the model.": "data_parallel_size data_parallel_size_local",
    "Use tensor_parallel_size, which also spans hosts.": "pipeline_parallel_size",
    "Merge the adapter into the model first.": "enable_lora lora_modules lora_request max_lora_rank",
    "Use device_map to put some layers on the CPU.": "cpu_offload_gb",
    "Use hf_overrides.": "rope_scaling rope_theta",
    "Drop it: steps are replayed as graphs by default.": "compilation_config additional_config",
    "Drop it: that is always on.": "enable_chunked_prefill async_scheduling",
    "Drop it: the KV cache has the model's dtype.": "kv_cache_dtype",
    "Drop it: only text is supported.": "limit_mm_per_prompt mm_processor_kwargs allowed_local_media_path",
    "Drop it: it is chosen for you.": (
        "block_size swap_space distributed_executor_backend tokenizer_mode structured_outputs_config "
        "guided_decoding_backend"
    ),
    "Use whitespace_pattern.": "disable_any_whitespace",
    "Use --no-log-requests.": "disable_log_requests",
    "Set HF_HUB_CACHE.": "download_dir",
}
ADVICE = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


class UnknownArgumentError(InvalidInputError, TypeError):
    """Python raises a TypeError for this, and callers may rely on that."""


def advice_for(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name[:100], known, 1, 0.85)
    return ADVICE.get(name) or (f"Did you mean {close[0]}?" if close else "Leave it out.")


def explains_unknown_arguments(target: T) -> T:
    """For a method or a class."""
    function = cast(Any, target).__init__ if isinstance(target, type) else target
    known = inspect.signature(function).parameters.keys() - {"self"}

    @functools.wraps(function)
    def checked(*arguments: object, **named: object) -> object:
        if unknown := named.keys() - known:
            name = min(unknown)
            message = f"{target.__qualname__} does not support {name:.100}. {advice_for(name, known)}"
            raise UnknownArgumentError(message, argument=name)
        return function(*arguments, **named)

    if isinstance(target, type):
        cast(Any, target).__init__ = checked
        return target
    return cast(T, checked)
