"""A benchmark's report as plain text."""

from ascend_llm.bench.results import CaseResult, PhaseProfile, Report, Spread
from ascend_llm.util.table import table


def render(report: Report) -> str:
    hardware, bandwidth = report.hardware, report.bandwidth
    details = [hardware[key] for key in ("chip", "instruction_set", "dtype") if key in hardware]
    if "threads" in hardware:
        details.append(f"{hardware['threads']} threads")
    weights = f" with random weights, {report.layers} layers" if report.random_weights else ""
    limit = "Bandwidth and memory are measured only on a single device"
    if bandwidth:
        best = max(bandwidth.methods, key=bandwidth.methods.__getitem__)
        limit = f"Read bandwidth {bandwidth.bytes_per_second / 1e9:.1f} GB/s ({best})"
    rounds = len(report.cases[0].first_token_seconds.samples)
    parts = [
        f"{report.model}{weights}, loaded in {report.load_seconds:.1f} s\n"
        f"{hardware['backend']} backend on {hardware['device']}: {', '.join(details)}\n"
        f"{limit}\n"
        f"Prompts of {report.prompts}. Rounds: {rounds}, shown as the median and the range."
    ]
    for result in report.cases:
        parts.append(_case(result))
        parts += [_phase(name, phase) for name, phase in (result.profile or {}).items()]
    if report.trace:
        parts.append(f"The profiler's trace is in {report.trace}")
    return "\n\n".join(parts)


def _case(result: CaseResult) -> str:
    rows: list[tuple[str, object]] = [
        ("  prefill, tokens/s", result.prefill_tokens_per_second),
        ("  first token, ms", Spread.of(1000 * s for s in result.first_token_seconds.samples)),
    ]
    if result.decode_tokens_per_second:
        rows.append(("  decode, tokens/s", result.decode_tokens_per_second))
    if result.step_bytes:
        share = f"{result.bandwidth_share:.0%}, reading {result.step_bytes / 1e6:,.1f} MB a step"
        rows.append(("  share of bandwidth", share))
    if result.peak_memory_bytes:
        rows.append(("  peak memory", f"{result.peak_memory_bytes / 2**30:.2f} GiB"))
    return f"{result.case}\n{table(rows)}"


def _phase(name: str, phase: PhaseProfile) -> str:
    total = sum(operator.seconds for operator in phase.operators)
    rows = [("    operator", "calls", "ms", "share")] + [
        (f"    {op.name}", f"{op.calls:g}", f"{1000 * op.seconds:.3f}", f"{op.seconds / total:.1%}")
        for op in phase.operators
    ]
    title = "One decode step" if name == "decode" else "The prefill"
    python = f"{phase.python_share:.1%} of it in Python outside the kernels"
    return f"  {title}: {1000 * phase.seconds:.2f} ms, {python}\n{table(rows)}"
