"""Each NPU's network port, as the driver's hccn_tool reports it. Only traffic between hosts needs them."""

import contextlib
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from ascend_llm.backends.ascend import environment

TOOL_SECONDS = 10.0


@dataclass
class Link:
    """None is what the tool did not say."""

    device: int  # the driver's number, which in a container may differ from torch's
    up: bool | None = None
    address: str | None = None
    tls: bool | None = None
    error: str | None = None  # why the link's state is unknown, or the queries stopped

    def describe(self) -> str:
        state = {True: "up", False: "down", None: "state unknown"}[self.up]
        tls = {True: "on", False: "off", None: "unknown"}[self.tls]
        return f"{state}, {self.address or 'no address'}, TLS {tls}"


def find_tool() -> str | None:
    driver_tools = environment.ROOT / "usr/local/Ascend/driver/tools"
    return shutil.which("hccn_tool") or shutil.which("hccn_tool", path=driver_tools)


def read_links(tool: str, devices_seen: int) -> list[Link]:
    """Stops at the first query that hangs or cannot start, since the others would too."""
    nodes = (node.name.removeprefix("davinci") for node in environment.ROOT.glob("dev/davinci*"))
    links = []
    for device in sorted(int(node) for node in nodes if node.isdecimal()) or range(devices_seen):
        link = Link(device)
        links.append(link)
        try:
            _fill(tool, link)
        except subprocess.TimeoutExpired:
            link.error = f"it gave no answer in {TOOL_SECONDS:g} s"
            break
        except OSError as error:
            link.error = f"it cannot be run: {error.strerror}"
            break
    return links


def find_problems(links: list[Link]) -> Iterator[tuple[str, str]]:
    """Each with its fix."""
    if failed := [link for link in links if link.error]:
        yield (
            f"hccn_tool failed for device {_numbers(failed)}: {failed[-1].error}.",
            f"Try `hccn_tool -i {failed[-1].device} -link -g` as root, outside any container.",
        )
    if down := [link for link in links if link.up is False]:
        yield (
            f"The link of device {_numbers(down)} is down. One host works without it; several do not.",
            "Check the cable, the optical module and the switch's port.",
        )
    if bare := [link for link in links if link.up and not link.address and not link.error]:
        yield (
            f"Device {_numbers(bare)} has no IPv4 address. Other hosts need an address to reach it.",
            f"Unless it uses IPv6, run `hccn_tool -i {bare[0].device} -ip -s address IP netmask MASK`.",
        )
    on, off = [link for link in links if link.tls], [link for link in links if link.tls is False]
    if on and off:
        yield (
            f"TLS is on for device {_numbers(on)} and off for {_numbers(off)}, so HCCL cannot connect "
            "them over the network.",
            "Give every device of every host the same setting: `hccn_tool -i N -tls -s enable 1` "
            "(which needs certificates), or `enable 0`.",
        )


def _numbers(links: list[Link]) -> str:
    return ", ".join(str(link.device) for link in links)


def _fill(tool: str, link: Link) -> None:
    answer = _query(tool, link.device, "-link")
    if state := re.search(r"link status:\s*(UP|DOWN)", answer):
        link.up = state[1] == "UP"
    else:
        link.error = " ".join(answer.split())[:200].rstrip(".") or "it printed nothing"
    if address := re.search(r"ipaddr:\s*(\S+)", _query(tool, link.device, "-ip")):
        link.address = address[1]
    answer = _query(tool, link.device, "-tls")
    if switch := re.search(r"tls switch\[([01])\]", answer):
        link.tls = switch[1] == "1"


def _query(tool: str, device: int, topic: str) -> str:
    process = subprocess.Popen(
        [tool, "-i", str(device), topic, "-g"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        return process.communicate(timeout=TOOL_SECONDS)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver does not die
            process.wait(1)
        assert process.stdout
        process.stdout.close()
        raise
