"""All that the benchmarks need from behind an LLM's public interface."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ascend_llm.llm import LLM
from ascend_llm.models.decoder import Decoder


def decoder_of(llm: LLM) -> Decoder:
    engine: Any = llm._open_engine()
    decoder: Decoder = getattr(engine, "executor", engine).decoder
    return decoder


def step_tokens(llm: LLM) -> int:
    return llm._open_engine().config.max_num_batched_tokens


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces a method of a class, or of one instance, for a while."""
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
