"""What every worker's service has: its place among the ranks, and its link to the others."""

import datetime
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ascend_llm.backends import select
from ascend_llm.backends.group import ProcessGroup
from ascend_llm.util.host import default_threads


@dataclass(frozen=True)
class RankPlacement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str  # of this host, as the other hosts reach it
    store: list[str]  # a file's path; or a TCP store's host, port and key prefix
    seconds: float  # after which a collective gives up


class RankService:
    """A module's `Service` class derives from this. `WorkerGroup.call` reaches its methods."""

    def __init__(self, place: RankPlacement, progress: Callable[[], None]) -> None:
        self.place, self.progress = place, progress
        self.group = ProcessGroup(place.rank, place.size)
        self.device = torch.device("cpu")
        self._set_environment()

    def own_device(self, backend: str, device: str | None) -> str:
        """A host's ranks take consecutive devices, starting with the one that was named."""
        backend, first = select.resolve(backend, device)
        if first.type != "cpu":
            self.device = select.resolve(backend, f"{first.type}:{first.index + self.place.local_rank}")[1]
        return str(self.device)

    def own_threads(self, threads: int | None) -> int:
        """The user's count, like the quota, is for the whole host."""
        return max(1, (threads or default_threads()) // self.place.local_size)

    def connect(self) -> None:
        """Called once every rank has loaded, because HCCL waits only 120 s for the others."""
        store: Store
        if len(self.place.store) == 1:
            store = FileStore(self.place.store[0], self.place.size)
        else:
            host, port, prefix = self.place.store
            timeout = datetime.timedelta(seconds=self.place.seconds)
            store = PrefixStore(prefix, TCPStore(host, int(port), timeout=timeout))
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_device(self.device)
        self.group.connect(self.device, store, self.place.seconds)

    def ping(self, *payload: object) -> float:
        """When the call arrived, so that its cost can be measured."""
        return time.monotonic()

    def collectives(self) -> int:
        return self.group.collectives

    def _set_environment(self) -> None:
        # Fixed ports collide when two jobs share a host. A CANN without these variables ignores them.
        for name in ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"):
            os.environ.setdefault(name, "auto")
        interfaces = [
            name
            for name, addresses in psutil.net_if_addrs().items()
            for entry in addresses
            if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == self.place.address
        ]
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME") if interfaces else ():
            # On one host gloo has no reason to leave loopback, whatever the shell has set for other jobs.
            if name not in os.environ or (
                name.startswith("GLOO") and self.place.local_size == self.place.size
            ):
                os.environ[name] = interfaces[0]
