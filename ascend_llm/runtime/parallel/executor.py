"""An executor whose work is done by a team of workers, each with a `LocalExecutor` for its slices."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ascend_llm.backends import select
from ascend_llm.backends.sampling import NO_PENALTIES, Penalties, Sampled, SamplingBatch, Scores
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.rank import Rank
from ascend_llm.models.rope import Rope
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime import loading
from ascend_llm.runtime.executor import Traits
from ascend_llm.runtime.parallel import torchrun, vector_cores
from ascend_llm.runtime.parallel.service import RankService
from ascend_llm.runtime.parallel.team import LOAD_VARIABLE, Team
from ascend_llm.runtime.steps import Segment


def start_team(service: str, size: int, backend: str, device: str | None, *, graphs: bool) -> Team:
    """Checks first that this host has the devices."""
    _, first = select.resolve(backend, device)
    spans_hosts = torchrun.rank_under_torchrun(size) is not None
    needed = torchrun.local_place()[1] if spans_hosts else size
    if first.type != "cpu" and first.index + needed > (count := select.device_count(first.type)):
        raise InvalidInputError(
            f"{needed} ranks from {first} on need {first.index + needed} devices, but this host has {count}. "
            "Lower tensor_parallel_size, or span hosts with torchrun."
        )
    probes = first.type == "npu" and not spans_hosts
    environment = vector_cores.environment(size, str(first), graphs=graphs) if probes else None
    return Team(service, size, environment, graphs=graphs)


class ParallelExecutor:
    def __init__(
        self,
        stored: StoredModel,
        source: Sequence[str | None],
        settings: loading.LoadSettings,
        on_layer: Callable[[], object],
    ) -> None:
        """stored: as rank 0 sees it. source: the model's name and revision, by which each host finds it."""
        self.model, self._ropes = stored.config, _ropes(stored.config)
        size, experts = stored.rank.world_size, stored.rank.splits_experts
        self.team = team = start_team(
            "runtime.parallel.executor",
            size,
            settings.backend,
            settings.device,
            graphs=not settings.enforce_eager,
        )
        try:
            team.on_progress = on_layer
            team.call("find", source, experts, stored.random_weights, limit=LOAD_VARIABLE)
            traits = [
                Traits(**own) for own in team.call("load", dataclasses.asdict(settings), limit=LOAD_VARIABLE)
            ]
            if len(kinds := {(own.backend, own.dtype) for own in traits}) > 1:
                raise InvalidInputError(
                    f"The hosts chose differently: {sorted(kinds)}. Give backend and dtype."
                )
            team.call("connect")
        except BaseException:
            team.close()
            raise
        description = {**traits[0].description, "ranks": size, "expert_parallel": experts}
        self.traits = dataclasses.replace(
            traits[0], replays=all(own.replays for own in traits), description=description
        )

    def free_tokens(self) -> int:
        return int(min(self.team.call("forward", "free_tokens")))

    def spare_tokens(self, step_tokens: int) -> int:
        return int(min(self.team.call("forward", "spare_tokens", step_tokens)))

    def open_cache(self, cache: str, pages: int, replay: bool) -> None:
        self.team.call("forward", "open_cache", cache, pages, replay)

    def sample(self, cache: str, segments: Sequence[Segment], batch: SamplingBatch | None) -> Sampled:
        # Most steps have no penalties, and even an empty array costs time to send.
        fields = batch and {
            **vars(batch),
            "penalties": vars(batch.penalties) if len(batch.penalties.rows) else None,
        }
        tokens, argmax, scores, logits = self.team.call("sample", cache, self._pack(segments), fields)[0]
        return Sampled(tokens, argmax, scores and Scores(**scores), logits)

    def logits(self, cache: str, segments: Sequence[Segment]) -> Tensor:
        logits: Tensor = self.team.call("logits", cache, self._pack(segments))[0]
        return logits

    def move_kv(self, cache: str, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.team.call("forward", "move_kv", cache, sources, targets)

    def clear_pages(self, cache: str, pages: Sequence[int]) -> None:
        self.team.call("forward", "clear_pages", cache, list(pages))

    def ping(self) -> None:
        self.team.call("forward", "ping")

    def close(self) -> None:
        self.team.close()

    def _pack(self, segments: Sequence[Segment]) -> list[list[Any]]:
        return [
            [s.tokens, s.cached, s.pages, self._ropes.index(s.rope), s.logit_count, s.offsets, s.mask]
            for s in segments
        ]


class Service(RankService):
    def find(self, source: list[Any], splits_experts: bool, random_weights: bool) -> None:
        rank = Rank(self.place.rank, self.place.size, splits_experts)
        self._stored = StoredModel(ModelSource.find(*source), rank, random_weights=random_weights)
        self._ropes = _ropes(self._stored.config)

    def load(self, fields: dict[str, Any]) -> dict[str, Any]:
        own: dict[str, Any] = {
            "device": self.own_device(fields["backend"], fields["device"]),
            "threads": self.own_threads(fields["threads"]),
        }
        settings = loading.LoadSettings(**fields | own)
        self._executor = loading.load(
            self._stored, settings, self.progress, self.group, self.place.local_size
        )
        return dataclasses.asdict(self._executor.traits)

    def forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self._executor, method)(*arguments)

    def sample(
        self, cache: str, segments: list[list[Any]], fields: dict[str, Any] | None
    ) -> list[Any] | None:
        batch = None
        if fields and self.place.rank == 0:
            penalties = fields.pop("penalties")
            batch = SamplingBatch(penalties=Penalties(**penalties) if penalties else NO_PENALTIES, **fields)
        sampled = self._executor.sample(cache, self._unpack(segments), batch)
        return [sampled.tokens, sampled.argmax, sampled.scores and vars(sampled.scores), sampled.logits]

    def logits(self, cache: str, segments: list[list[Any]]) -> Tensor | None:
        logits = self._executor.logits(cache, self._unpack(segments))
        return logits.cpu() if self.place.rank == 0 else None

    def _unpack(self, segments: list[list[Any]]) -> list[Segment]:
        return [
            Segment(tokens, cached, pages, self._ropes[rope], *rest)
            for tokens, cached, pages, rope, *rest in segments
        ]


def _ropes(model: ModelConfig) -> list[Rope]:
    """Each RoPE that a request can have, in the same order everywhere. They change where lengths double."""
    return list(dict.fromkeys(model.rope_for(1 << bit) for bit in range(32)))
