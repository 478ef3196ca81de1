"""Runs the cases of the simulated chip, and prints what ran. The exit status is 1 if any failed."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from npu_sim import kernels, planted, runtime
from npu_sim.outside import attention, dense, experts, package, stubs
from npu_sim.outside.base import Case, row_error
from torch.overrides import TorchFunctionMode

# A rounding moves a value by half of the type's epsilon at most, and a layer rounds up to four times.
ROUNDINGS = 1.5


class CallSites(TorchFunctionMode):
    """Notes the lines of vllm-ascend that call each vendor operator."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder / "vllm_ascend"
        self.lines: dict[str, set[str]] = defaultdict(set)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in kernels.KERNELS:
            for frame, line in traceback.walk_stack(sys._getframe()):
                file = Path(frame.f_code.co_filename)
                if file.is_relative_to(self.folder):
                    self.lines[name].add(f"{file.relative_to(self.folder)}:{line}")
                    break
        return function(*args, **(kwargs or {}))


def _error(case: Case, dtype: torch.dtype) -> float:
    torch.manual_seed(0)
    stubs.vllm_config.model_config.dtype = dtype
    with torch.inference_mode():
        return torch.tensor([row_error(*pair) for pair in case.run(dtype)]).max().item()


def _limit(case: Case, dtype: torch.dtype) -> float:
    return case.limit or ROUNDINGS * torch.finfo(dtype).eps


def _verdict(case: Case, dtype: torch.dtype, sites: CallSites) -> tuple[bool, str]:
    try:
        with sites:
            error = _error(case, dtype)
    except Exception as failure:
        if case.refusal and case.refusal in str(failure):
            return True, "refused, as cards are reported to"
        frames = traceback.extract_tb(failure.__traceback__)
        frame = [f for f in frames if Path(f.filename).is_relative_to(sites.folder)] or frames
        return False, f"{failure!r} at {frame[-1].filename}:{frame[-1].lineno}"
    if case.refusal:
        return False, "accepted, though cards are reported to refuse it"
    if set(sites.lines) != set(case.operators):
        return False, f"called {sorted(sites.lines)}, not {sorted(case.operators)}"
    return error <= _limit(case, dtype), f"error {error:.1e}, limit {_limit(case, dtype):.1e}"


def _unnoticed(case: Case, dtype: torch.dtype, faults: list[str]) -> list[str]:
    """The planted faults with which the case still passes."""
    missed = []
    for fault in faults:
        with planted(fault):
            if _error(case, dtype) <= _limit(case, dtype):
                missed.append(fault)
    return missed


def _check(case: Case, folder: Path) -> bool:
    print(f"\n{case.name}")
    dtypes = (torch.float16,) if runtime.IS_310P else case.dtypes
    passed = True
    for dtype in dtypes:
        sites = CallSites(folder)
        is_right, text = _verdict(case, dtype, sites)
        print(f"  {'ok    ' if is_right else 'FAILED'} {str(dtype).removeprefix('torch.')}: {text}")
        passed &= is_right
    if passed and not case.refusal:
        faults = [*(f"wrong:{name}" for name in case.operators), *case.faults]
        missed = _unnoticed(case, dtypes[-1], faults)
        passed = not missed
        if missed:
            print(f"  FAILED planted faults not noticed: {', '.join(missed)}")
        else:
            print(f"  ok     planted faults noticed: {len(faults)}")
    for name, lines in sites.lines.items():
        print(f"         {name} from {', '.join(sorted(lines))}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/check-vllm-ascend",
        description="Runs vllm-ascend's own layers on the simulated NPU, and compares them with float64.",
    )
    parser.add_argument("words", nargs="?", default="", help="run only the cases whose names contain this")
    words = parser.parse_args().words
    if runtime.IS_310P:
        cases = [*experts.CASES_310P, *dense.CASES_310P]
    else:
        cases = [*attention.CASES, *experts.CASES, *dense.CASES]
    chosen = [case for case in cases if words in case.name]
    if not chosen:
        parser.error(f"no case has {words!r} in its name. The cases: {'; '.join(c.name for c in cases)}")
    try:
        folder = package.installed()
    except OSError as error:
        parser.exit(2, f"{error}\n")
    stubs.install(folder)

    print(f"vllm-ascend {package.RELEASE} on a simulated {runtime.SOC}. No CANN kernel runs.")
    print("An error is the worst row's distance from float64, relative to that row's length.")
    passed = sum(_check(case, folder) for case in chosen)
    print(f"\n{passed} of {len(chosen)} cases passed.")
    return int(passed < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
