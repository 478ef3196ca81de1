"""Runs one benchmark: python -m benchmarks CASE [OPTIONS]

scripts/benchmark_CASE.py and scripts/check_CASE.py are links to this file, and run the case in their name.
"""

import argparse
import ast
import importlib
import sys
from datetime import datetime
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
CASES = {path.stem: path for path in sorted(ROOT.glob("benchmarks/cases/[a-z]*.py"))}


def usage() -> str:
    """The cases are read and not imported, because some need packages that may be missing."""
    lines = ["Usage: python -m benchmarks CASE [OPTIONS]. Add --help for a case's options.", ""]
    for name, path in CASES.items():
        title = ast.get_docstring(ast.parse(path.read_bytes())).splitlines()[0]
        lines.append(f"  {name:12} {title}")
    return "\n".join(lines)


def run_case(name: str, arguments: list[str]) -> int:
    """Returns the exit status: 1 for a failed check, device or peer, and 2 for bad input."""
    from ascend_llm.errors import DeviceError
    from ascend_llm.util.files import check_writable
    from benchmarks.measuring import BenchmarkError, note, write_report

    case = importlib.import_module(f"benchmarks.cases.{name}")
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks {name}",
        description=case.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    case.add_arguments(parser)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args(arguments)
    try:
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            check_writable(options.json)
        # Granite's template writes the date into the prompt, which would change the answers from day to day.
        with mock.patch("ascend_llm.checkpoint.text.chat.datetime", now=lambda: datetime(2025, 1, 2)):
            report = case.run(options)
        write_report(options.json, report)
    except (BenchmarkError, DeviceError, ValueError) as error:
        note(f"error: {error}")
        return 2 if isinstance(error, ValueError) else 1
    if report.get("failed_checks"):
        note(f"Failed: {', '.join(report['failed_checks'])}")
        return 1
    return 0


def main() -> int:
    sys.path.append(str(ROOT))  # last, so that an installed ascend_llm comes before an unbuilt checkout
    name, arguments = Path(__file__).stem.partition("_")[2], sys.argv[1:]
    if name in CASES:
        return run_case(name, arguments)
    if arguments and arguments[0] in CASES:
        return run_case(arguments[0], arguments[1:])
    print(usage())
    return 0 if arguments in ([], ["-h"], ["--help"]) else 2


if __name__ == "__main__":
    sys.exit(main())
