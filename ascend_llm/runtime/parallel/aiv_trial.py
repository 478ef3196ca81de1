"""Decides whether HCCL may run collectives on the vector cores (AIV). That is faster, but is known to freeze
on some chips and releases, so throwaway workers try it first."""

import logging
import os

import torch
from torch import Tensor

from ascend_llm.backends import select
from ascend_llm.backends.ascend.check.probes import Probes, disagreement
from ascend_llm.backends.ascend.environment import installed_versions
from ascend_llm.backends.interface import SelfCheck
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.torch_ops.backend import TorchBackend
from ascend_llm.errors import DeviceError
from ascend_llm.runtime.parallel.service import RankService
from ascend_llm.runtime.parallel.worker_group import LOAD_VARIABLE, WorkerGroup
from ascend_llm.util.result_cache import CachedResult

logger = logging.getLogger(__name__)

VARIABLE = "HCCL_OP_EXPANSION_MODE"
SIZES = (1 << 12, 1 << 20)  # a decode step's and a prefill's, which take different algorithms
TRIAL_VERSION = 2  # the first had no attention, so its verdicts do not hold
ATTENTION_SHAPES = OperatorShapes(1024, heads=8, kv_heads=1, head_size=128, mlp_size=128, uses_graphs=True)


def environment(size: int, first_device: str, self_check: SelfCheck, *, graphs: bool) -> dict[str, str]:
    """What to add to the workers' environment. The user's own setting stands."""
    if VARIABLE in os.environ:
        return {}
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    key = {"trial": TRIAL_VERSION, "ranks": [size, first_device, visible], "graphs": graphs}
    kept = CachedResult("vector-cores", key | installed_versions())
    if (problem := kept.read()) is None:
        kept.write(problem := _try(size, first_device, self_check, graphs))
    if problem:
        logger.warning(
            "%s=AIV failed its trial, so collectives use HCCL's default. %s To check again, delete %s.",
            VARIABLE,
            problem,
            kept.path,
        )
        return {}
    logger.info("Set for Ascend: %s=AIV", VARIABLE)
    return {VARIABLE: "AIV"}


def _try(size: int, first_device: str, self_check: SelfCheck, graphs: bool) -> str:
    """The problem, or an empty string. Devices that cannot be opened are no verdict on it, and raise."""
    logger.info("Trying collectives on the vector cores. The result is kept for later runs.")
    workers = WorkerGroup("runtime.parallel.aiv_trial", size, {VARIABLE: "AIV"})
    try:
        workers.call("open", first_device, self_check, limit=LOAD_VARIABLE)
        try:
            workers.call("connect")
            workers.call("reduce", graphs)
        except DeviceError as error:
            return str(error)
        return ""
    finally:
        workers.close()


class Service(RankService):
    def open(self, first_device: str, self_check: SelfCheck) -> None:
        self.own_device("ascend", first_device)
        self._backend = select.create_backend("ascend", self.device, torch.float16)
        self._backend.choose_kernels(ATTENTION_SHAPES, "off" if self_check == "off" else "replace")

    def reduce(self, graphs: bool) -> None:
        backend, ranks = self._backend, self.place.size
        assert isinstance(backend, TorchBackend)
        for size in SIZES:
            ones = torch.ones(size, dtype=torch.float16, device=self.device)
            if not bool((self.group.sum(backend, ones) == ranks).all()):
                raise DeviceError("An all-reduce gave a wrong sum.")
        if not (graphs and backend.can_capture):
            return

        def exchange(context: Tensor) -> Tensor:
            total = self.group.sum(backend, context.flatten(1))
            return self.group.join_columns(backend, total, [total.shape[1]] * ranks, total.dtype)

        # Collectives are reported to pass in a graph of their own, and yet to hang beside attention.
        results = []
        for captures in (False, True):
            probes = Probes(backend, ATTENTION_SHAPES, torch.float16)
            probes.captures = captures
            results.append(probes.run("graph_update", exchange))
        if problem := disagreement(results[1], [results[0][0].float()], torch.float16):
            raise DeviceError(f"A graph with attention and collectives {problem}.")
