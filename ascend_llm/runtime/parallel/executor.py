"""An executor whose work is done by workers, each with a `LocalExecutor` for its slices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ascend_llm.backends import select
from ascend_llm.backends.interface import SelfCheck
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.rank import Rank
from ascend_llm.models.rope import Rope
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime import loading
from ascend_llm.runtime.executor import ExecutorTraits
from ascend_llm.runtime.parallel import aiv_trial, torchrun
from ascend_llm.runtime.parallel.channel import decode_array, encode_value
from ascend_llm.runtime.parallel.service import RankService
from ascend_llm.runtime.parallel.worker_group import LOAD_VARIABLE, WorkerGroup
from ascend_llm.runtime.step_plan import CacheName, StepOutput, StepPlan, StepResult


def start_workers(
    service: str, size: int, backend: str, device: str | None, self_check: SelfCheck, *, graphs: bool
) -> WorkerGroup:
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
    environment = aiv_trial.environment(size, str(first), self_check, graphs=graphs) if probes else None
    return WorkerGroup(service, size, environment, graphs=graphs)


def connect_ranks(workers: WorkerGroup, backends: list[dict[str, Any]]) -> None:
    """Once they have loaded. `backends` has each rank's description of its own."""
    if len(kinds := {(own["backend"], own["dtype"]) for own in backends}) > 1:
        raise InvalidInputError(f"The hosts chose differently: {sorted(kinds)}. Give backend and dtype.")
    workers.call("connect")


class PlanCodec:
    """A RoPE travels as its place among the model's, of which every rank has the same list."""

    def __init__(self, model: ModelConfig) -> None:
        # A model can change its RoPE only where the prompt's length doubles.
        ropes = list(dict.fromkeys(model.rope_for(1 << bit) for bit in range(32)))
        self.encode = msgspec.msgpack.Encoder(
            enc_hook=lambda value: ropes.index(value) if isinstance(value, Rope) else encode_value(value)
        ).encode
        self.decode = msgspec.msgpack.Decoder(
            StepPlan,
            ext_hook=decode_array,
            dec_hook=lambda kind, value: ropes[value] if kind is Rope else value,
        ).decode


class ParallelExecutor:
    def __init__(
        self,
        stored: StoredModel,
        source: Sequence[str | None],
        settings: loading.LoadSettings,
        on_layer: Callable[[], object],
    ) -> None:
        """stored: as rank 0 sees it. source: the model's name and revision, by which each host finds it."""
        self.model, self._codec = stored.config, PlanCodec(stored.config)
        size, splits_experts = stored.rank.world_size, stored.rank.splits_experts
        self.workers = workers = start_workers(
            "runtime.parallel.executor",
            size,
            settings.backend,
            settings.device,
            settings.self_check,
            graphs=not settings.enforce_eager,
        )
        try:
            workers.on_progress = on_layer
            workers.call(
                "find", source, splits_experts, stored.random_weights, stored.overrides, limit=LOAD_VARIABLE
            )
            traits = [ExecutorTraits(**own) for own in workers.call("load", settings, limit=LOAD_VARIABLE)]
            connect_ranks(workers, [own.description for own in traits])
        except BaseException:
            workers.close()
            raise
        description = {**traits[0].description, "ranks": size, "expert_parallel": splits_experts}
        self.traits = replace(
            traits[0],
            replays=all(own.replays for own in traits),
            description=description,
            # Each rank decides by its own memory whether an optional drafter fits.
            draft_method=min(own.draft_method for own in traits),
            kv_bytes_per_token=max(own.kv_bytes_per_token for own in traits),
        )

    def cache_room(self, step: Sequence[int] | None) -> int:
        return int(min(self.workers.call("cache_room", step)))

    def open_cache(self, cache: CacheName, pages: int, replay: bool, states: int, log_rows: int) -> None:
        self.workers.call("open_cache", cache, pages, replay, states, log_rows)

    def submit(self, plan: StepPlan) -> StepResult:
        answers = self.workers.start("step", self._codec.encode(plan), open_calls=int(plan.follows))
        return StepResult(
            lambda: msgspec.convert(
                self.workers.results(answers)[0], StepOutput, dec_hook=lambda _, array: array
            )
        )

    def ping(self) -> None:
        self.workers.call("ping")

    def close(self) -> None:
        self.workers.close()


class Service(RankService):
    def find(
        self, source: list[Any], splits_experts: bool, random_weights: bool, overrides: dict[str, Any]
    ) -> None:
        rank = Rank(self.place.rank, self.place.size, splits_experts)
        self._stored = StoredModel(
            ModelSource.find(*source), rank, random_weights=random_weights, overrides=overrides
        )
        self._codec = PlanCodec(self._stored.config)

    def load(self, fields: dict[str, Any]) -> ExecutorTraits:
        fields["device"] = self.own_device(fields["backend"], fields["device"])
        fields["threads"] = self.own_threads(fields["threads"])
        settings = msgspec.convert(fields, loading.LoadSettings)
        self._executor = loading.load(
            self._stored, settings, self.progress, self.group, self.place.local_size
        )
        self.cache_room, self.open_cache = self._executor.cache_room, self._executor.open_cache
        return self._executor.traits

    def step(self, message: bytes) -> StepOutput:
        return self._executor.submit(self._codec.decode(message)).wait()
