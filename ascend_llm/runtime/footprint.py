"""What a model will take of a device, without reading its weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from ascend_llm.backends.select import planned_formats
from ascend_llm.backends.step import MAX_GRAPH_TOKENS
from ascend_llm.backends.torch_ops.sampler import ROWS_AT_ONCE
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.drafts.drafter import StoredHead
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.cache import CacheBytes, cache_specs
from ascend_llm.runtime.step_plan import DRAFT_STATES, MAX_DRAFTING
from ascend_llm.runtime.workspace import COPIES_OF_LOGITS, MAX_LOGIT_ROWS, state_workspace
from ascend_llm.util.host import memory_advice

GIB = 1 << 30
USUAL_SHARE, CROWDED_SHARE = 0.9, 0.98
COLLECTIVE_BUFFERS = 400 << 20  # HCCL's default of 200 MB, to send and again to receive
TOKENIZER_BYTES = 900  # for each token of the vocabulary, as measured with granite's
SORTING_COPIES = 8  # float32 copies of a row of logits while top-p sorts it


@dataclass(frozen=True)
class Reserve:
    """What the KV cache must leave free: some bytes, and a share of the rest."""

    size: int = 0
    share: float = 0

    def leaves(self, free: int) -> int:
        return int((free - self.size) * (1 - self.share))


@dataclass(frozen=True)
class Footprint:
    """Bytes, on one rank's device. The weights are counted; the workspace is an estimate."""

    weights: int
    cache: CacheBytes
    workspace: int

    @classmethod
    def of(
        cls,
        stored: StoredModel,
        itemsize: int,
        step_tokens: int,
        *,
        on_host: bool,
        layers: Sequence[int] | None = None,
        ends: bool = True,
        logit_rows: int = MAX_LOGIT_ROWS,
        state_itemsize: int = 4,
    ) -> "Footprint":
        model, rank = stored.config, stored.rank
        layers = range(model.num_layers) if layers is None else layers
        specs = cache_specs(model, rank, layers)
        widest = max(block.working_width(model.hidden_size, rank) for block in model.distinct_blocks)
        stream_row, block_row = (
            width * (4 if on_host else itemsize) for width in (4 * model.hidden_size, widest)
        )
        logits_row = model.vocab_size * 4 if ends else 0

        def on_device(tokens: int, rows: int) -> int:
            logits = (COPIES_OF_LOGITS * rows + SORTING_COPIES * min(rows, ROWS_AT_ONCE)) * logits_row
            return tokens * stream_row + max(tokens * block_row + state_workspace(specs, tokens), logits)

        if on_host:  # it allocates logits as they are needed
            workspace = step_tokens * (stream_row + block_row) + min(step_tokens, ROWS_AT_ONCE) * logits_row
            workspace += model.vocab_size * TOKENIZER_BYTES if ends else 0
        else:
            graph_tokens = min(step_tokens, MAX_GRAPH_TOKENS)  # graphs keep a memory pool of their own
            workspace = on_device(step_tokens, min(step_tokens, logit_rows))
            workspace += on_device(graph_tokens, graph_tokens) + MAX_GRAPH_TOKENS * logits_row
            workspace += COLLECTIVE_BUFFERS if rank.world_size > 1 else 0
        return cls(
            weights=stored.own_bytes(itemsize, layers, ends=ends, formats=planned_formats(on_host)).total,
            cache=CacheBytes.of(specs, itemsize, state_itemsize),
            workspace=workspace,
        )

    @classmethod
    def of_drafter(
        cls, stored: StoredModel, itemsize: int, *, on_host: bool, state_itemsize: int
    ) -> "Footprint":
        """What it adds to its target's. Long passes reuse the target's workspace."""
        own = cls.of(stored, itemsize, 1, on_host=on_host, state_itemsize=state_itemsize)
        features = stored.config.hidden_size * itemsize if isinstance(stored, StoredHead) else 0
        logits = SORTING_COPIES * MAX_DRAFTING * stored.config.vocab_size * 4
        workspace = own.cache.of_states(2 * DRAFT_STATES) + (0 if on_host else logits)
        return cls(own.weights, CacheBytes(own.cache.token + features), workspace)

    def __add__(self, other: "Footprint") -> "Footprint":
        cache = CacheBytes(*map(sum, zip(self.cache, other.cache, strict=True)))
        return Footprint(self.weights + other.weights, cache, self.workspace + other.workspace)

    def reserve(self, free: int, total: int, utilization: float | None, *, on_host: bool) -> Reserve:
        """Given the memory before loading."""
        if on_host:  # other programs share it
            return Reserve(share=1 - (utilization or USUAL_SHARE))
        if utilization:  # a given share is ours alone, whatever others hold of the device
            return Reserve(max(0, free - int(utilization * total)))
        is_crowded = self.weights > 0.8 * total
        return Reserve(int(total * (1 - (CROWDED_SHARE if is_crowded else USUAL_SHARE))))

    def cache_bytes(self, free: int, reserve: Reserve) -> int:
        """What will be left for the KV cache. Negative if too little."""
        return reserve.leaves(free - self.weights - self.workspace)

    def least_cache(self, tokens: int) -> int:
        """For one request of that length."""
        return tokens * self.cache.token + self.cache.of_states(1)

    def check(self, place: str, free: int, reserve: Reserve, tokens: int, *, on_host: bool) -> None:
        """Refuses a device that cannot hold the model and a cache of `tokens`."""
        cache_bytes = self.cache_bytes(free, reserve)
        cache = self.least_cache(tokens) if tokens else 0
        if cache_bytes < cache:
            advice = memory_advice() if on_host else "Free some memory"
            raise InvalidInputError(
                f"{place} has {free / GIB:.1f} GiB free, which leaves {cache_bytes / GIB:.1f} GiB for the KV "
                f"cache after the weights ({self.weights / GIB:.1f} GiB), the workspace "
                f"({self.workspace / GIB:.1f} GiB) and the reserve; {tokens} tokens need "
                f"{cache / GIB:.1f} GiB. {advice}, use more devices, lower max_model_len or raise "
                "gpu_memory_utilization: `ascend-llm plan` shows what fits."
            )
