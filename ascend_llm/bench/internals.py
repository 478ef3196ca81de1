"""All that the benchmarks need from behind an LLM's public interface."""

import torch

from ascend_llm.api.llm import LLM, engine_of
from ascend_llm.backends.interface import Backend
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Decoder
from ascend_llm.runtime.executor import ExecutorTraits, LocalExecutor


def traits_of(llm: LLM) -> ExecutorTraits:
    return engine_of(llm).executor.traits


def backend_of(llm: LLM) -> Backend | None:
    """None for a model that is spread over several ranks or devices."""
    executor = engine_of(llm).executor
    if isinstance(executor, LocalExecutor) and len(executor.decoder.backends) == 1:
        return executor.backend
    return None


def decoder_of(llm: LLM) -> Decoder:
    """For a model on one device."""
    executor = engine_of(llm).executor
    assert isinstance(executor, LocalExecutor)
    return executor.decoder


def config_of(llm: LLM) -> ModelConfig:
    return engine_of(llm).executor.model


def step_tokens(llm: LLM) -> int:
    return engine_of(llm).config.max_num_batched_tokens


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
