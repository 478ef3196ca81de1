"""Runs a user's torch module, and records its submodules through hooks."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ascend_llm.compare.judge.rounding import coarsest
from ascend_llm.compare.recorded.modules import Call, CallReader, ModuleNames, Place
from ascend_llm.compare.recorded.recording import Recording
from ascend_llm.compare.run.workload import Workload
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.config import ModelConfig
from ascend_llm.runtime.layerwise import HEAD

CACHE_NAMES = ("past_key_values", "cache")  # transformers has had both
DECODED = 2  # of the prompt's last tokens, which a module with a cache takes one at a time


def record_module(
    config: ModelConfig,
    module: Module,
    prompt: tuple[int, ...],
    names: Mapping[str, str] | None,
    run: Callable[[Tensor], object] | None,
) -> Recording:
    if not isinstance(module, Module):
        raise InvalidInputError(f"module must be a torch.nn.Module, got a {type(module).__name__}.")
    places, calls = ModuleNames(config, names), list[Call]()
    is_of_transformers = run is None and hasattr(module, "generate") and hasattr(module, "config")
    arguments = list(inspect.signature(module.forward).parameters) if is_of_transformers else []
    cache_name = next((name for name in CACHE_NAMES if name in arguments), "")
    decoded = DECODED if cache_name and len(prompt) > DECODED else 0
    passes = [len(prompt) - decoded, *[1] * decoded]
    device = next((parameter.device for parameter in module.parameters()), None)
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name, part in module.named_modules():
            if place := places.place_of(name):
                _watch(hooks, name, part, place, calls)
        cache: dict[str, Any] = {"use_cache": True} if decoded else {}
        for ids in torch.tensor([prompt], device=device).split(passes, 1):
            output = (run or module)(ids, **cache)
            if decoded:
                cache[cache_name] = next(
                    getattr(output, name) for name in CACHE_NAMES if hasattr(output, name)
                )
            logits = _copies(getattr(output, "logits", output))[:1]
            if logits and logits[0].shape[-1:] == (config.vocab_size,):
                calls.append(Call("", Place(HEAD.name, (None, "logits")), list, logits.copy))
    dtypes = {tensor.dtype for call in calls for tensor in call.outputs() if tensor.is_floating_point()}
    if not dtypes:
        raise InvalidInputError(
            "No submodule with a known name ran, and no logits were returned. Map its submodules to taps, "
            'as in names={"blocks.*.wq": "attn.q", "head": "logits"}.'
        )
    reader, dtype = CallReader(config, calls, passes), coarsest(*dtypes)
    description = f"a {type(module).__name__} on {device}, {str(dtype).removeprefix('torch.')}"
    workload = Workload(prompt, decoded=decoded)
    return Recording(description, workload, dtype, reader.read, reader.notes, reader.pass_ends)


def _watch(hooks: contextlib.ExitStack, name: str, module: Module, place: Place, calls: list[Call]) -> None:
    inputs: list[Tensor] = []

    def before(_: Module, arguments: tuple[object, ...], named: dict[str, object]) -> None:
        inputs[:] = (
            _copies([*arguments, *named.values()][:1]) if place.stages[0] else []
        )  # it may overwrite it

    def after(_: Module, arguments: object, output: object) -> None:
        calls.append(Call(name, place, functools.partial(list, inputs[:]), _copies(output).copy))

    hooks.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
    hooks.callback(module.register_forward_hook(after).remove)


def _copies(value: object) -> list[Tensor]:
    """On the host, of a tensor or of those in a tuple."""
    items = value if isinstance(value, tuple | list) else [value]
    return [item.detach().to("cpu", copy=True) for item in items if isinstance(item, Tensor)]
