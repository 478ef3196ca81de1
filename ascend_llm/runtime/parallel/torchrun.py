"""Brings together the processes that torchrun started, on any number of hosts."""

import contextlib
import datetime
import hmac
import ipaddress
import json
import os
import secrets
import socket
import struct
import sys
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ascend_llm.errors import DeviceError, InvalidInputError, seconds_from_environment
from ascend_llm.runtime.parallel import worker
from ascend_llm.runtime.parallel.channel import Channel
from ascend_llm.util.processes import Process

JOIN_VARIABLE = "ASCEND_LLM_JOIN_TIMEOUT"
GREETING = struct.Struct("<32s3i")  # the job's secret, then rank, local rank and local size
LINK_SECONDS = 6  # without an answer from the other host's kernel

_has_led = False


@dataclass(frozen=True)
class Joined:
    channel: Channel
    local_rank: int
    local_size: int
    address: str


def rank_under_torchrun(size: int) -> int | None:
    """None if this process must start its own workers."""
    world = int(os.environ.get("WORLD_SIZE") or 1)
    if (
        size == 1
        or world == 1
        or not {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    ):
        return None
    if world != size:
        raise InvalidInputError(
            f"torchrun started {world} processes, so tensor_parallel_size must be {world}, not {size}."
        )
    return int(os.environ["RANK"])


def local_place() -> tuple[int, int]:
    return int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def gather(size: int) -> tuple[dict[int, Joined], list[str], object]:
    """On rank 0. Returns the other ranks, where the workers find the store, and what keeps that alive."""
    global _has_led
    if _has_led:
        raise InvalidInputError(
            "Under torchrun the other ranks end with the first parallel model. Start a new job."
        )
    _has_led = True
    seconds, store, secret = _join_seconds(), _store(), secrets.token_hex(16)
    one_host, joined = local_place()[1] == size, dict[int, Joined]()
    both = not one_host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(
        ("127.0.0.1" if one_host else "", 0), family=family, dualstack_ipv6=both, backlog=size
    ) as listener:
        host = "127.0.0.1" if one_host else os.environ["MASTER_ADDR"]
        store.set(_key(), json.dumps([host, listener.getsockname()[1], secret]))
        deadline = time.monotonic() + seconds
        while len(joined) < size - 1:
            try:
                listener.settimeout(max(deadline - time.monotonic(), 0.001))
                connection, peer = listener.accept()
            except TimeoutError:
                absent = sorted(set(range(1, size)) - joined.keys())
                raise DeviceError(
                    f"Ranks {absent} did not join within {seconds:g} s ({JOIN_VARIABLE}). Every "
                    f"rank must run the same program, and be able to connect to {host}."
                ) from None
            if greeting := _greeting(connection, secret):
                rank, local_rank, local_size = greeting
                joined[rank] = Joined(Channel(_watched(connection)), local_rank, local_size, _plain(peer[0]))
    return joined, [os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], secret], store


def own_address(joined: dict[int, Joined]) -> str:
    """The address by which the other hosts reached this one."""
    addresses = [_plain(other.channel.connection.getsockname()[0]) for other in joined.values()]
    return next((address for address in addresses if not is_loopback(address)), "127.0.0.1")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def follow(rank: int) -> NoReturn:
    """On every other rank: works for rank 0 until that is done, and then ends the program."""
    host, port, secret = json.loads(_store().get(_key()))
    try:
        connection = _watched(socket.create_connection((host, port), timeout=_join_seconds()))
        connection.sendall(GREETING.pack(secret.encode(), rank, *local_place()))
    except OSError as error:
        raise DeviceError(
            f"Rank {rank} cannot reach rank 0 at {host}, port {port}: {error}. Check the firewall."
        ) from None
    process = Process(worker.__name__, [str(connection.fileno())], connection.fileno())
    try:
        code = process.wait(None)
        if code == worker.LINK_LOST:
            raise DeviceError(f"Rank {rank} lost its link to rank 0 at {host}.")
        if code:  # rank 0 reports it: failing here would make torchrun kill that before it could
            with contextlib.suppress(OSError):
                Channel(connection).send({"ended": process.describe_end()})
    finally:
        process.close()
        connection.close()
    sys.exit(0)


def _join_seconds() -> float:
    return seconds_from_environment(JOIN_VARIABLE, 600)


def _key() -> str:
    return f"ascend_llm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/leader"


def _store() -> Any:
    hosts_it = os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=hosts_it,
        timeout=datetime.timedelta(seconds=_join_seconds()),
        wait_for_workers=False,
        multi_tenant=True,
    )


def _greeting(connection: socket.socket, secret: str) -> list[int] | None:
    """None, with the connection closed, for a caller that is not of this job."""
    with contextlib.suppress(OSError, struct.error):
        connection.settimeout(2)
        given, *place = GREETING.unpack(connection.recv(GREETING.size, socket.MSG_WAITALL))
        if hmac.compare_digest(given, secret.encode()):
            return place
    connection.close()
    return None


def _watched(connection: socket.socket) -> socket.socket:
    """A cut link sends no reset, so the kernel must probe."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "NODELAY": 1,
        "KEEPIDLE": 1,
        "KEEPINTVL": 1,
        "KEEPCNT": LINK_SECONDS,
        "USER_TIMEOUT": LINK_SECONDS * 1000,
    }
    for name, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
    return connection


def _plain(address: str) -> str:
    return address.removeprefix("::ffff:")
