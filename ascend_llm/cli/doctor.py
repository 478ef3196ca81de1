"""ascend-llm doctor"""

import dataclasses
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from ascend_llm.backends.ascend.check.self_check import passing_kernel
from ascend_llm.backends.ascend.doctor import diagnosis
from ascend_llm.backends.ascend.kernels import QWEN3_30B
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.cli.options import JsonFile
from ascend_llm.cli.terminal import printable
from ascend_llm.errors import check_choice
from ascend_llm.util.files import write_json


def doctor(
    model: Annotated[
        str | None, typer.Option(help="Check this model's operators, not all at Qwen3-30B-A3B's shapes.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="bfloat16 or float16.")] = None,
    npu: Annotated[
        int | None, typer.Option(help="The NPU to check. By default the first usable one.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Check this host: versions, devices, links, settings and each Ascend operator."""
    if dtype is not None:
        check_choice("--dtype", dtype, ("bfloat16", "float16"))
    report = diagnosis.diagnose(_shapes_of(model) if model else QWEN3_30B, dtype, npu)
    _print(report)
    write_json(json_file, dataclasses.asdict(report))
    raise typer.Exit(0 if report.passed else 1)


def _shapes_of(model: str) -> OperatorShapes:
    from ascend_llm.checkpoint.source import ModelSource
    from ascend_llm.models.stored import StoredModel

    return dataclasses.replace(StoredModel(ModelSource.find(model)).operator_shapes(), uses_graphs=True)


def _print(report: diagnosis.Diagnosis) -> None:
    cpu = report.cpu
    rows = [
        ("host", report.platform),
        ("cpu", f"{cpu['name']}: {cpu['instruction_set']}, {cpu['threads']} threads"),
    ]
    rows += [(name, version or "not found") for name, version in report.versions.items()]
    rows += [("pairing", report.pairing)] if report.pairing else []
    for device in report.devices:
        state = "unusable"
        if not device["error"]:
            free, total = device["free_bytes"] / 2**30, device["total_bytes"] / 2**30
            state = f"{device['chip']}, {free:.1f} of {total:.1f} GiB free"
        rows.append((f"npu:{device['index']}", state))
    if not report.devices:
        rows.append(("npu", 'none, so backend="auto" uses the CPU' if report.passed else "none usable"))
    rows += [(f"link {link.device}", link.describe()) for link in report.links]
    rows += report.settings.items()
    for operator, trials in (report.self_check or {}).get("operators", {}).items():
        has_problem = any(problem.what.startswith(f"{operator}:") for problem in report.problems)
        kernel, outcome = passing_kernel(trials), "REPLACED" if has_problem else "ok"
        rows.append((operator, f"{outcome}: {kernel}" if kernel else "FAILED"))

    console = Console(markup=False, emoji=False, highlight=False)
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table, "")
    for problem in report.problems:
        colour = "red" if problem.severity == "error" else "yellow"
        console.print(printable(f"{problem.severity}: {problem.what}"), style=colour, soft_wrap=True)
        console.print(printable(f"  fix: {problem.fix}"), soft_wrap=True)
    if not report.problems:
        console.print("No problems found.", style="green")
