"""Whether a model fits on some devices, split in each legal way, without its weights."""

import math
from dataclasses import dataclass

import torch

from ascend_llm.backends import select
from ascend_llm.backends.ascend.kernels import NPU_PAGE_SIZE
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.engine.cache.sizing import count_states
from ascend_llm.engine.config import EngineConfig
from ascend_llm.errors import check_integer, check_number
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.cache import padding_pages
from ascend_llm.runtime.drafts.config import SpeculativeConfig
from ascend_llm.runtime.footprint import Footprint


@dataclass(frozen=True)
class Hardware:
    """One card, of which each rank has its own, or a host, which all ranks share."""

    on_host: bool
    memory_bytes: int  # free before loading
    bytes_per_second: float | None = None


@dataclass(frozen=True)
class PlanSettings:
    """`LLM`'s arguments of these names, with its defaults."""

    max_num_batched_tokens: int
    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    gpu_memory_utilization: float | None = None
    shared_prefix_tokens: int = 0  # at the start of every request; not an argument of `LLM`
    max_saved_states: int | None = None
    mamba_ssm_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        select.parse_dtype(self.dtype)
        select.parse_state_dtype(self.mamba_ssm_cache_dtype)
        self.engine_config()
        check_integer("--shared-prefix-tokens", self.shared_prefix_tokens, 0)
        if self.gpu_memory_utilization is not None:
            check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)

    def engine_config(self) -> EngineConfig:
        return EngineConfig(
            max_model_len=self.max_model_len,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            kv_cache_memory_bytes=None,
            lookahead="auto",
            enable_prefix_caching=True,
            seed=None,
            max_saved_states=self.max_saved_states,
        )

    def dtype_for(self, stored: StoredModel, hardware: Hardware) -> torch.dtype:
        declared = stored.declared_dtype()
        narrowed = declared == torch.float32 and not hardware.on_host
        return select.parse_dtype(self.dtype) or (torch.bfloat16 if narrowed else declared)


@dataclass(frozen=True)
class PlannedSplit:
    """Bytes and tokens are those of the fullest rank."""

    tensor_parallel_size: int
    enable_expert_parallel: bool
    fits: bool
    weight_bytes: int
    workspace_bytes: int  # an estimate
    kv_bytes_per_token: int
    kv_cache_bytes: int  # what is left for it; negative if the rest is already too much
    kv_cache_tokens: int
    context: int  # the longest that fits
    batch: int  # requests of that length at once
    total_bytes: int  # weights, workspace and one request of the context asked for
    estimated_tokens_per_second_limit: float | None
    # These are 0 unless the model has recurrent layers. The states take their memory from `kv_cache_bytes`.
    state_bytes: int  # of one request
    running_states: int  # the most requests at once, however short they are
    saved_states: int


def ranks_to_plan(stored: StoredModel, size: int | None, expert_parallel: bool) -> list[Rank]:
    """Rank 0 of the split asked for, or without a `size` of every legal one."""
    if size is not None:
        check_integer("tensor_parallel_size", size, 1)
    asked = Rank(0, size or 1, expert_parallel)
    stored.config.check_split(asked)
    if size is not None:
        return [asked]
    config = stored.config
    ranks = [] if expert_parallel else [Rank(0, n) for n in config.legal_world_sizes(splits_experts=False)]
    if config.moe:
        sizes = config.legal_world_sizes(splits_experts=True)
        ranks += [Rank(0, n, True) for n in sizes if n > 1 or expert_parallel]
    return sorted(ranks, key=lambda rank: rank.world_size)


def plan_split(
    stored: StoredModel,
    rank: Rank,
    hardware: Hardware,
    settings: PlanSettings,
    speculative: SpeculativeConfig | None = None,
) -> PlannedSplit:
    config, model, on_host = settings.engine_config(), stored.config, hardware.on_host
    wanted, itemsize = config.context_length(model), settings.dtype_for(stored, hardware).itemsize
    # The first rank has the biases, and the last has the larger part of whatever divides unevenly.
    shares = [
        stored.for_rank(Rank(index, rank.world_size, rank.splits_experts))
        for index in {0, rank.world_size - 1}
    ]
    fullest = max(shares, key=lambda own: own.own_bytes(itemsize).total)
    state_itemsize = select.parse_state_dtype(settings.mamba_ssm_cache_dtype).itemsize
    footprint = Footprint.of(
        fullest,
        itemsize,
        config.step_tokens(model),
        on_host=on_host,
        logit_rows=config.logit_rows(on_host=on_host),
        state_itemsize=state_itemsize,
    )
    if speculative:
        draft = speculative.find(fullest)
        footprint += Footprint.of_drafter(draft, itemsize, on_host=on_host, state_itemsize=state_itemsize)

    sharers = rank.world_size if on_host else 1
    memory = hardware.memory_bytes // sharers
    reserve = footprint.reserve(memory, memory, settings.gpu_memory_utilization, on_host=on_host)
    cache_bytes = footprint.cache_bytes(memory, reserve)
    page_size = CpuBackend.page_size if on_host else NPU_PAGE_SIZE
    states, for_pages = count_states(config, footprint.cache, cache_bytes, wanted, on_host=on_host)
    pages = footprint.cache.tokens_in(for_pages) // page_size
    tokens = max(0, pages if on_host else pages - padding_pages(page_size)) * page_size
    context = min(wanted, tokens)
    batch = 0
    if context:  # only whole pages are shared, and a request computes its last token itself
        shared_pages = min(settings.shared_prefix_tokens, context - 1) // page_size
        batch = (tokens // page_size - shared_pages) // (math.ceil(context / page_size) - shared_pages)

    limit = None
    if hardware.bytes_per_second:
        read = _read_for_a_token(fullest, itemsize, on_host) + 2 * footprint.cache.state  # it is written too
        limit = hardware.bytes_per_second / (sharers * read)
    return PlannedSplit(
        tensor_parallel_size=rank.world_size,
        enable_expert_parallel=rank.splits_experts,
        fits=tokens >= (settings.max_model_len or 1),  # without it, `LLM` shortens the context
        weight_bytes=footprint.weights,
        workspace_bytes=footprint.workspace,
        kv_bytes_per_token=footprint.cache.token,
        kv_cache_bytes=cache_bytes,
        kv_cache_tokens=tokens,
        context=context,
        batch=min(batch, states.running or settings.max_num_seqs),
        total_bytes=footprint.weights + footprint.workspace + footprint.least_cache(wanted),
        estimated_tokens_per_second_limit=limit,
        state_bytes=footprint.cache.state,
        running_states=states.running if context else 0,
        saved_states=states.saved,
    )


def _read_for_a_token(stored: StoredModel, itemsize: int, on_host: bool) -> int:
    """The bytes that a rank reads to decode one request. Whole experts are taken to spread evenly."""
    shapes = stored.operator_shapes()
    used = math.ceil(shapes.top_k / stored.rank.world_size) if shapes.own else shapes.top_k
    sizes = stored.own_bytes(itemsize, formats=select.planned_formats(on_host))
    return sizes.read_in_a_step(used / (shapes.own_experts or shapes.experts or 1))
