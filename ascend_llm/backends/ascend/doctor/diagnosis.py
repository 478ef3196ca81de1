"""What `ascend-llm doctor` finds. Everything that imports torch happens in children."""

import dataclasses
import os
import platform
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from ascend_llm import _C, __version__
from ascend_llm.backends.ascend import environment, kernels
from ascend_llm.backends.ascend.check import self_check
from ascend_llm.backends.ascend.child import Child, ChildLostError
from ascend_llm.backends.ascend.doctor import links
from ascend_llm.backends.ascend.doctor.links import Link
from ascend_llm.backends.ascend.environment import likely_cause
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.errors import DeviceError
from ascend_llm.util import host

FORMAT_VERSION = 1
OLDEST_TORCH_NPU = (2, 7, 1)

# From the vendor's compatibility table.
CANN_FOR_TORCH_NPU = {
    **dict.fromkeys(("2.12.0", "2.11.0", "2.10.0.post4", "2.9.0.post6", "2.7.1.post8"), "9.1"),
    **dict.fromkeys(("2.9.0.post2", "2.8.0.post4", "2.7.1.post4"), "9.0"),
    **dict.fromkeys(("2.9.0", "2.8.0.post2", "2.7.1.post2"), "8.5"),
    **dict.fromkeys(("2.8.0", "2.7.1"), "8.3"),
}
# variable: (values that cost speed, what they do)
SLOW_SETTINGS = {
    "ASCEND_LAUNCH_BLOCKING": (("1",), "waits after every operator and rules out graph replay"),
    "TASK_QUEUE_ENABLE": (("0", "2"), "turns off the launch queue (0) or rules out graph replay (2)"),
    "ASCEND_GLOBAL_LOG_LEVEL": (("0", "1"), "makes CANN log every call"),
    "PYTORCH_NO_NPU_MEMORY_CACHING": (("1",), "allocates device memory afresh for every tensor"),
}
REPORTED_SETTINGS = (
    *SLOW_SETTINGS,
    *("ASCEND_HOME_PATH", "ASCEND_RT_VISIBLE_DEVICES", "CPU_AFFINITY_CONF", *environment.ALLOCATOR_VARIABLES),
    *("TORCH_DEVICE_BACKEND_AUTOLOAD", "GLOO_SOCKET_IFNAME", host.INSTRUCTION_SET_VARIABLE),
)


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]
    what: str
    fix: str


@dataclass
class Diagnosis:
    format_version: int = FORMAT_VERSION
    passed: bool = True  # no errors; warnings are allowed
    platform: str = ""
    versions: dict[str, str | None] = field(default_factory=dict)
    pairing: str | None = None
    cpu: dict[str, Any] = field(default_factory=dict)
    devices: list[dict[str, Any]] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    self_check: dict[str, Any] | None = None
    problems: list[Problem] = field(default_factory=list)

    def error(self, what: str, fix: str) -> None:
        self.passed = False
        self.problems.append(Problem("error", what, fix))

    def warn(self, what: str, fix: str) -> None:
        self.problems.append(Problem("warning", what, fix))


def diagnose(
    shapes: OperatorShapes = kernels.QWEN3_30B, dtype: str | None = None, index: int | None = None
) -> Diagnosis:
    report = Diagnosis(platform=f"{platform.platform()}, Python {platform.python_version()}")
    stack = environment.installed_versions()
    stack |= _survey_devices(report)
    report.versions = {"ascend_llm": __version__, **stack}
    check_pairing(report)
    _check_cpu(report)
    _check_settings(report)
    _check_links(report)
    usable = [device for device in report.devices if not device["error"] and index in (None, device["index"])]
    if usable:
        chip = usable[0]["chip"]
        dtype = dtype or ("bfloat16" if environment.has_bfloat16(chip) else "float16")
        candidates = kernels.candidates_for(shapes, dtype)
        _check_operators(report, self_check.Setup(usable[0]["index"], chip, stack, dtype, shapes, candidates))
    elif index is not None:
        report.error(f"npu:{index} is not a usable device.", "Choose one that is listed without an error.")
    return report


def _survey_devices(report: Diagnosis) -> dict[str, str | None]:
    stage = "Importing torch"
    with Child(f"{__package__}.survey", None) as child:
        try:
            child.receive(self_check.START_SECONDS)
            stage = "Looking for NPUs"
            for index in range(child.receive(self_check.START_SECONDS)):
                stage = f"Opening npu:{index}"
                device = child.receive(self_check.START_SECONDS)
                report.devices.append(device)
                if error := device["error"]:
                    report.error(f"npu:{index} cannot be used: {error}", likely_cause(error))
            return dict(child.receive(self_check.START_SECONDS))
        except ChildLostError as lost:
            fix = likely_cause(str(lost))
            if stage == "Importing torch":
                fix += " Without an NPU, `pip uninstall torch-npu` or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
            report.error(f"{stage} {lost}", fix)
            return {}


def check_pairing(report: Diagnosis) -> None:
    torch, torch_npu, cann, numpy = (
        report.versions.get(name) for name in ("torch", "torch_npu", "cann", "numpy")
    )
    if not torch or not torch_npu:
        return
    wanted = CANN_FOR_TORCH_NPU.get(torch_npu.partition("+")[0])
    report.pairing = (
        "they pair" if wanted and cann else "torch and torch_npu pair; CANN's pairing is not known"
    )
    problems_before = len(report.problems)
    if _release(torch_npu) != _release(torch):
        release = ".".join(map(str, _release(torch_npu)))
        fix = f"Install torch=={release} (the CPU build), or the matching torch-npu."
        report.error(f"torch_npu {torch_npu} is not made for torch {torch}.", fix)
    if _release(torch_npu) < OLDEST_TORCH_NPU:
        report.warn(
            f"torch_npu {torch_npu} is older than 2.7.1, so some operators may be replaced.", "Upgrade it."
        )
    if wanted and cann and _release(cann)[:2] != _release(wanted):
        releases = [
            release for release, its in CANN_FOR_TORCH_NPU.items() if _release(its) == _release(cann)[:2]
        ]
        other = f", or one of torch-npu {', '.join(releases)}" if releases else ""
        report.warn(
            f"torch_npu {torch_npu} is made for CANN {wanted}, not {cann}.", f"Install CANN {wanted}{other}."
        )
    if cann and numpy and _release(cann) < (8, 3) and _release(numpy) >= (2,):
        report.error(f"CANN {cann} fails with numpy {numpy}.", "Run `pip install 'numpy<2'`.")
    if len(report.problems) > problems_before:
        report.pairing = "they do not pair"


def _release(version: str) -> tuple[int, ...]:
    numbers = re.match(r"\d+(\.\d+){0,2}", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def _check_cpu(report: Diagnosis) -> None:
    available = _C.instruction_sets()
    chosen = os.environ.get(host.INSTRUCTION_SET_VARIABLE) or available[0]
    report.cpu = {
        "name": host.cpu_name(),
        "instruction_set": chosen,
        "available": available,
        "threads": host.default_threads(),
    }
    if chosen != available[0]:
        tell = report.warn if chosen in available else report.error
        variable = host.INSTRUCTION_SET_VARIABLE
        tell(f"{variable} is {chosen}, but this CPU's best is {available[0]}.", "Unset it.")


def _check_settings(report: Diagnosis) -> None:
    report.settings = {name: os.environ[name] for name in REPORTED_SETTINGS if name in os.environ}
    report.settings |= {name: os.environ[name] for name in sorted(os.environ) if name.startswith("HCCL_")}
    for name, (values, effect) in SLOW_SETTINGS.items():
        if report.settings.get(name) in values:
            report.warn(f"{name}={report.settings[name]} {effect}.", f"Run `unset {name}`.")
    for name in environment.ALLOCATOR_VARIABLES:
        if "pin_memory_expandable_segments:True" in report.settings.get(name, ""):
            report.warn("pin_memory_expandable_segments rules out graph replay.", f"Remove it from {name}.")


def _check_links(report: Diagnosis) -> None:
    if tool := links.find_tool():
        report.links = links.read_links(tool, len(report.devices))
        for what, fix in links.find_problems(report.links):
            report.warn(what, fix)


def _check_operators(report: Diagnosis, setup: self_check.Setup) -> None:
    try:
        verdict = self_check.run_trials(setup)
    except DeviceError as error:
        report.error(str(error), likely_cause(str(error)))
        return
    report.self_check = {
        "device": setup.index,
        "dtype": setup.dtype,
        "shapes": _shapes_as_json(setup.shapes),
        "operators": verdict,
    }
    for operator, trials in verdict.items():
        failures = self_check.describe_failures(trials, setup.shapes)
        kernel = self_check.passing_kernel(trials)
        if kernel is None:
            report.error(f"{operator}: {failures}", likely_cause(failures))
        elif failures:
            fix = f"{kernel} takes its place. For full speed, move to a newer pair of CANN and torch_npu."
            report.warn(f"{operator}: {failures}", fix)


def _shapes_as_json(shapes: OperatorShapes) -> dict[str, Any]:
    """The report's format has a flag for each use of W8A8."""
    flags = {
        f"{scaling}_{use}": f"w8a8_{scaling}" in formats
        for use, formats in (("linear", shapes.linear_formats), ("experts", shapes.expert_formats))
        for scaling in ("dynamic", "static")
    }
    return dataclasses.asdict(shapes) | flags
