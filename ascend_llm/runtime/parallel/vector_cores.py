"""Decides whether HCCL may run collectives on the vector cores (AIV). That is faster, but is known to freeze
on some chips and releases, so throwaway workers try it first."""

import logging
import os

import torch

from ascend_llm.backends import select
from ascend_llm.backends.ascend.environment import installed_versions
from ascend_llm.errors import DeviceError
from ascend_llm.runtime.parallel.service import RankService
from ascend_llm.runtime.parallel.team import LOAD_VARIABLE, Team
from ascend_llm.util.result_cache import KeptResult

logger = logging.getLogger(__name__)

VARIABLE = "HCCL_OP_EXPANSION_MODE"
SIZES = (1 << 12, 1 << 20)  # a decode step's and a prefill's, which take different algorithms


def environment(size: int, first_device: str, *, graphs: bool) -> dict[str, str]:
    """What to add to the workers' environment. The user's own setting stands."""
    if VARIABLE in os.environ:
        return {}
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    kept = KeptResult(
        "vector-cores", {"ranks": [size, first_device, visible], "graphs": graphs, **installed_versions()}
    )
    if (problem := kept.read()) is None:
        kept.write(problem := _try(size, first_device, graphs))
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


def _try(size: int, first_device: str, graphs: bool) -> str:
    """The problem, or an empty string. Devices that cannot be opened are no verdict on it, and raise."""
    logger.info("Trying collectives on the vector cores. The result is kept for later runs.")
    team = Team("runtime.parallel.vector_cores", size, {VARIABLE: "AIV"})
    try:
        team.call("open", first_device, limit=LOAD_VARIABLE)
        try:
            team.call("connect")
            team.call("reduce", graphs)
        except DeviceError as error:
            return str(error)
        return ""
    finally:
        team.close()


class Service(RankService):
    def open(self, first_device: str) -> None:
        self.own_device("ascend", first_device)
        self._backend = select.create_backend("ascend", self.device, torch.float16)

    def reduce(self, graphs: bool) -> None:
        for size in SIZES:
            self._check(torch.empty(size, dtype=torch.float16, device=self.device), graphs)

    def _check(self, own: torch.Tensor, graphs: bool) -> None:
        def run() -> torch.Tensor:
            return self.group.sum(self._backend, own.clone())

        own.fill_(0)
        graph = self._backend.capture(run)[0] if graphs and self._backend.can_capture else None
        for value in (1, 2, 3):
            own.fill_(value)
            total = graph.rerun() if graph else run()
            if not bool((total == value * self.place.size).all()):
                raise DeviceError("An all-reduce gave a wrong sum.")
