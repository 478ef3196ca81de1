"""The Ascend host as files and variables show it."""

import ctypes
import importlib.metadata
import logging
import os
import re
from pathlib import Path

logger = logging.getLogger(__name__)

ROOT = Path("/")
HUAWEI_PCI_VENDOR = "0x19e5"
ACCELERATOR_PCI_CLASS = "0x1200"
A2_PCI_DEVICE = "0xd802"
ALLOCATOR_VARIABLES = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch_npu raises if both are set
SET_UP_CANN = "Install CANN's toolkit and kernels, and `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
USE_THE_CPU = 'To run on the CPU instead, pass backend="cpu" (--backend cpu).'

# Words in a vendor error, and what they usually mean.
KNOWN_CAUSES = {
    ("-8005", "-8020", "507033", "507899"): (
        "Another process or container probably holds the NPU: see `npu-smi info`."
    ),
    ("207004", "107001"): (
        "Inside a container NPUs are numbered from 0, whatever their /dev names are: check the device "
        "number and ASCEND_RT_VISIBLE_DEVICES."
    ),
    ("561103",): "CANN's kernels (ops) package for this chip is probably missing: install it.",
    ("500001", "'tbe'", "np.float_"): (
        "CANN's Python parts did not load: keep the PYTHONPATH that set_env.sh sets, and use numpy 1.x "
        "with CANN 8.2 and older."
    ),
    ("Both PYTORCH_NPU_ALLOC_CONF and",): "Unset PYTORCH_NPU_ALLOC_CONF or PYTORCH_ALLOC_CONF.",
    ("libhccl", "libascendcl", "libascend_hal"): SET_UP_CANN,
    ("undefined symbol",): "torch, torch_npu and CANN are probably from releases that do not pair.",
}


def likely_cause(
    error: str, otherwise: str = "Check the driver with `npu-smi info`, and CANN's log in ~/ascend/log."
) -> str:
    causes = [cause for words, cause in KNOWN_CAUSES.items() if any(word in error for word in words)]
    return " ".join(causes) or otherwise


def describe_error(error: BaseException) -> str:
    """One line, from the error and its cause. Vendor errors run to many."""
    text = f"{type(error).__name__}: {error}" + (f" ({error.__cause__})" if error.__cause__ else "")
    return " ".join(text.split())[:800]


def hardware_sign() -> str | None:
    """Evidence of an NPU that needs no vendor software."""
    for node in sorted(ROOT.glob("dev/davinci*")):
        return f"/dev/{node.name}"
    return next((f"PCI device {card.name}" for card in _cards()), None)


def _cards() -> list[Path]:
    return [
        card
        for card in sorted(ROOT.glob("sys/bus/pci/devices/*"))
        if _read(card / "vendor") == HUAWEI_PCI_VENDOR
        and _read(card / "class").startswith(ACCELERATOR_PCI_CLASS)
    ]


def has_bfloat16(chip: str) -> bool:
    """A2, A3 and later have it. The 310 family and the first 910s (910A, 910B, 910ProA, ...) do not."""
    return not re.match(r"Ascend(310|910(Pro|Premium)?[AB]?$)", chip)


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_versions() -> dict[str, str | None]:
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    cann_files = sorted(Path(home).glob("*/ascend_toolkit_install.info")) if home else []
    return {
        "driver": _version_in([ROOT / "usr/local/Ascend/driver/version.info"]),
        "cann": _version_in(cann_files),
        **{name: package_version(name) for name in ("torch", "torch_npu", "numpy")},
    }


def apply_fast_defaults() -> None:
    """Must run before the device is opened. Settings that the user made stay as they are."""
    defaults = {
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "TASK_QUEUE_ENABLE": "1",  # 2 launches faster, but forbids capture for the life of the process
    }
    if "PYTORCH_ALLOC_CONF" in os.environ:
        del defaults["PYTORCH_NPU_ALLOC_CONF"]
    if "CPU_AFFINITY_CONF" not in os.environ:  # 1 alone divides the cores evenly by device number
        defaults["CPU_AFFINITY_CONF"] = "1,npu_affine:1" if _can_bind_by_topology() else "1"
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    if added:
        logger.info("Set for Ascend: %s", " ".join(f"{name}={value}" for name, value in added.items()))


def _can_bind_by_topology() -> bool:
    """torch_npu documents it only for A2, takes device numbers for card numbers, and raises if DCMI fails."""
    cards, nodes = _cards(), {node.name for node in ROOT.glob("dev/davinci[0-9]*")}
    if {_read(card / "device") for card in cards} != {A2_PCI_DEVICE}:
        return False
    if "ASCEND_RT_VISIBLE_DEVICES" in os.environ or nodes != {f"davinci{n}" for n in range(len(cards))}:
        return False
    try:
        return bool(ctypes.CDLL("libdcmi.so").dcmi_init() == 0)
    except (OSError, AttributeError):
        return False


def setting_against_graphs() -> str | None:
    for name, value in (("TASK_QUEUE_ENABLE", "2"), ("ASCEND_LAUNCH_BLOCKING", "1")):
        if os.environ.get(name) == value:
            return f"{name}={value}"
    for name in ALLOCATOR_VARIABLES:
        if "pin_memory_expandable_segments:True" in os.environ.get(name, ""):
            return f"{name}=pin_memory_expandable_segments:True"
    return None


def _version_in(files: list[Path]) -> str | None:
    for file in files:
        if match := re.search(r"^version=(\S+)", _read(file), re.IGNORECASE | re.MULTILINE):
            return match[1]
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
