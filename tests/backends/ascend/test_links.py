"""`doctor` with a stand-in for hccn_tool, which prints what the vendor's documents show."""

import json
import os

import psutil
import pytest

from ascend_llm.backends.ascend import environment
from ascend_llm.backends.ascend.doctor import links
from ascend_llm.backends.ascend.doctor.links import Link
from tests.cli.conftest import cli  # noqa: F401

TOOL = """#!/bin/sh
[ "$1 $4" = "-i -g" ] || exit 1
case "$2 $3" in
{cases}
*-link) echo "link status: UP" ;;
*-ip) echo "ipaddr:192.0.2.$2"; echo "netmask:255.255.255.0" ;;
*-tls) echo "dev_id:$2, tls switch[0](0:disable, 1:enable), tls preconfigured[1](0:non-preset, 1:preset)" ;;
esac
"""
DOWN = '"3 -link") echo "link status: DOWN" ;;'
TLS_ON = '"10 -tls") echo "dev_id:10, tls switch[1](0:disable, 1:enable)" ;;'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A container that was given devices 2, 3 and 10."""
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", os.defpath)
    for node in ("davinci2", "davinci3", "davinci10", "davinci_manager"):
        (tmp_path / "dev" / node).mkdir(parents=True)

    def write(*cases):
        (folder := tmp_path / "usr/local/Ascend/driver/tools").mkdir(parents=True)
        (tool := folder / "hccn_tool").write_text(TOOL.format(cases="\n".join(cases)))
        tool.chmod(0o755)
        return str(tool)

    return write


def test_healthy_links_are_read_by_the_drivers_numbers(install):
    assert install() == links.find_tool()
    found = links.read_links(links.find_tool(), 3)
    assert found == [Link(device, True, f"192.0.2.{device}", False) for device in (2, 3, 10)]
    assert not list(links.find_problems(found))


@pytest.mark.parametrize(
    ("case", "what", "fix"),
    [
        (DOWN, "link of device 3 is down", "cable"),
        (TLS_ON, "on for device 10 and off for 2, 3", "-tls -s enable"),
        ('"2 -ip") exit 1 ;;', "Device 2 has no IPv4 address", "-i 2 -ip -s"),
        ('3*) echo "Permission denied." >&2; exit 1 ;;', "device 3: Permission denied.", "as root"),
    ],
)
def test_each_problem_names_its_devices_and_a_fix(install, case, what, fix):
    (problem,) = links.find_problems(links.read_links(install(case), 3))
    assert what in problem[0] and fix in problem[1]


def test_a_tool_that_hangs_is_ended_and_not_asked_again(install, tmp_path, monkeypatch):
    monkeypatch.setattr(links, "TOOL_SECONDS", 1)
    found = links.read_links(install(f'"3 -ip") echo $$ > {tmp_path}/pid; exec sleep 60 ;;'), 3)
    assert [link.device for link in found] == [2, 3]
    (problem,) = links.find_problems(found)
    assert "no answer in 1 s" in problem[0]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_doctor_shows_links_and_hccl_settings_and_only_warns(install, cli, tmp_path, monkeypatch):  # noqa: F811
    install(DOWN, TLS_ON)
    monkeypatch.setenv("HCCL_BUFFSIZE", "512")
    code, out, _ = cli("doctor", "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert code == 0 and report["settings"]["HCCL_BUFFSIZE"] == "512"
    assert [(link["up"], link["tls"]) for link in report["links"]] == [
        (True, False),
        (False, False),
        (True, True),
    ]
    assert "down, 192.0.2.3, TLS off" in out and "HCCL_BUFFSIZE" in out
    assert "warning: The link of device 3" in out and "warning: TLS is on" in out
