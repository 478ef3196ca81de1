"""ascend-llm plan"""

import dataclasses
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ascend_llm.cli.options import ENGINE_OPTIONS, PARALLEL_OPTIONS, JsonFile, Options, with_options
from ascend_llm.cli.terminal import printable
from ascend_llm.errors import check_choice, check_number
from ascend_llm.util.files import write_json
from ascend_llm.util.table import table

if TYPE_CHECKING:
    from ascend_llm.api.plan import Hardware

FORMAT_VERSION = 1
GIB = 1 << 30
A2_MEMORY_GIB, A2_BANDWIDTH_GB_S = 60.96, 1600.0  # what a 64 GB card is reported to show; an assumed rate
SETTINGS = (
    *("dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"),
    *("max_saved_states", "mamba_ssm_cache_dtype", "speculative_config"),
)
HEADINGS = ("ranks", "split", "weights", "workspace", "KV", "KV tokens", "context", "batch", "tok/s", "fits")
LEGEND = """\
Sizes are GiB on each rank. The workspace is an estimate, and KV is what is left.
batch: requests of that context at once. More fit if they are shorter,
or if they share a prefix (--shared-prefix-tokens).
tok/s: an estimate of the limit that reading the weights sets for one request.
It leaves out launches, collectives and the KV cache, so real speed is lower."""
LATENT_LEGEND = """
This model's heads all read one cache, so every rank keeps the whole of it.
More ranks leave more room beside the weights, but do not divide a token's bytes."""
MTP_LEGEND = """
An MTP head is not counted. If the checkpoint has one, it is loaded where the
context still fits. To count it, add --speculative-config '{"method": "mtp"}'."""
STATE_HEADINGS = ("state", "running", "saved")
STATE_LEGEND = """
state: MiB of one request's recurrent state. The states are part of KV.
running: the most requests at once, however short. saved: states kept for prefixes."""


@with_options(split=PARALLEL_OPTIONS, engine={name: ENGINE_OPTIONS[name] for name in SETTINGS})
def plan(
    model: Annotated[
        str, typer.Argument(help="A folder, a config.json, or a hub name (no weights are fetched).")
    ],
    split: Options,
    engine: Options,
    device: Annotated[str, typer.Option(help="npu (a 64 GB A2 card a rank), or cpu (this host).")] = "npu",
    memory_gib: Annotated[
        float | None, typer.Option(help=f"Usable memory: {A2_MEMORY_GIB} a card, or what this host has free.")
    ] = None,
    bandwidth_gb_s: Annotated[
        float | None, typer.Option(help=f"Memory's speed: {A2_BANDWIDTH_GB_S:g} a card, or measured here.")
    ] = None,
    shared_prefix_tokens: Annotated[
        int, typer.Option(help="Tokens that all requests start with, such as a system prompt.")
    ] = 0,
    quantization: Annotated[
        str | None, typer.Option(help="w8a8, w4a8 or w4a16: size the model as `quantize` would write it.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help=ENGINE_OPTIONS["revision"][1])] = None,
    json_file: JsonFile = None,
) -> None:
    """Say whether a model fits, on how many cards, and with what context. Exits 1 if no split shown fits."""
    check_choice("--device", device, ("npu", "cpu"))
    for name, value in (("--memory-gib", memory_gib), ("--bandwidth-gb-s", bandwidth_gb_s)):
        if value is not None:
            check_number(name, value, 0, 10**9, above_low=True)

    from ascend_llm.api.plan import PlanSettings, plan_split, ranks_to_plan
    from ascend_llm.bench.random_weights import config_folder
    from ascend_llm.checkpoint.formats.planned import SCHEMES
    from ascend_llm.checkpoint.source import ModelSource
    from ascend_llm.engine.config import default_step_tokens
    from ascend_llm.models.stored import StoredModel
    from ascend_llm.runtime.drafts.config import SpeculativeConfig

    if quantization is not None:
        check_choice("--quantization", quantization, SCHEMES)
    engine.setdefault("max_num_batched_tokens", default_step_tokens(on_host=device == "cpu"))
    given = engine.pop("speculative_config", None)
    speculative = None if given is None else SpeculativeConfig.read(given)
    settings = PlanSettings(**engine, shared_prefix_tokens=shared_prefix_tokens)
    with config_folder(_local_path(model, revision), revision=revision) as folder:
        stored = StoredModel(ModelSource(folder), planned_scheme=quantization)
        quantization = stored.quantization()
        ranks = ranks_to_plan(stored, split.get("tensor_parallel_size"), "enable_expert_parallel" in split)
        context = settings.engine_config().context_length(stored.config)
        hardware, bandwidth_source = _hardware(device, memory_gib, bandwidth_gb_s)
        splits = [plan_split(stored, rank, hardware, settings, speculative) for rank in ranks]
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "parameters": stored.parameter_count(),
        "dtype": str(settings.dtype_for(stored, hardware)).removeprefix("torch."),
        "quantization": quantization,
        "context": context,
        "settings": dataclasses.asdict(settings),
        "device": device,
        "memory_bytes": hardware.memory_bytes,
        "bytes_per_second": hardware.bytes_per_second,
        "bandwidth_source": bandwidth_source,
        "fits": any(each.fits for each in splits),
        "splits": [dataclasses.asdict(each) for each in splits],
    }
    legend = LEGEND + STATE_LEGEND if stored.config.has_states else LEGEND
    legend += LATENT_LEGEND if stored.config.latent else ""
    legend += MTP_LEGEND if stored.family.names.mtp and not speculative else ""
    print(printable(_heading(report)), _table(report["splits"]), legend, _verdict(report), sep="\n\n")
    write_json(json_file, report)
    raise typer.Exit(0 if report["fits"] else 1)


def _local_path(model: str, revision: str | None) -> str:
    from ascend_llm.checkpoint.formats.modelslim import DESCRIPTION_PATTERN
    from ascend_llm.checkpoint.hubs import repository
    from ascend_llm.checkpoint.source import is_hub_name

    if os.path.exists(model) or not is_hub_name(model):
        return model
    return str(repository(model, revision).open(["config.json", DESCRIPTION_PATTERN]))


def _hardware(device: str, memory_gib: float | None, gb_s: float | None) -> tuple["Hardware", str]:
    """Also says where the bandwidth comes from."""
    import torch

    from ascend_llm.api.plan import Hardware
    from ascend_llm.backends.cpu import CpuBackend
    from ascend_llm.bench.bandwidth import measure_bandwidth
    from ascend_llm.util.host import host_memory

    on_host = device == "cpu"
    memory = host_memory()[0] if on_host and not memory_gib else int((memory_gib or A2_MEMORY_GIB) * GIB)
    if gb_s:
        return Hardware(on_host, memory, gb_s * 1e9), "given"
    if on_host:
        measured = measure_bandwidth(CpuBackend(torch.bfloat16))
        return Hardware(True, memory, measured.bytes_per_second), "measured"
    return Hardware(False, memory, A2_BANDWIDTH_GB_S * 1e9), "assumed"


def _heading(report: dict[str, Any]) -> str:
    place = "The host, shared by all ranks" if report["device"] == "cpu" else "Each card"
    types = " with ".join(filter(None, (report["quantization"], report["dtype"])))
    return (
        f"{report['model']}: {report['parameters'] / 1e9:.2f} billion parameters, {types}\n"
        f"{place}: {report['memory_bytes'] / GIB:.2f} GiB, "
        f"{report['bytes_per_second'] / 1e9:g} GB/s ({report['bandwidth_source']})"
    )


def _table(splits: list[dict[str, Any]]) -> str:
    has_states = splits[0]["state_bytes"] > 0
    rows: list[tuple[str, ...]] = [(*HEADINGS[:-2], *(STATE_HEADINGS if has_states else ()), *HEADINGS[-2:])]
    for split in splits:
        kind = "expert" if split["enable_expert_parallel"] else "tensor"
        sizes = (split[name] for name in ("weight_bytes", "workspace_bytes", "kv_cache_bytes"))
        states = f"{split['state_bytes'] / 2**20:.1f}", split["running_states"], split["saved_states"]
        rows.append(
            (
                str(split["tensor_parallel_size"]),
                kind if split["tensor_parallel_size"] > 1 else "-",
                *(f"{size / GIB:.2f}" if size > 0 else "-" for size in sizes),
                *(str(split[name] or "-") for name in ("kv_cache_tokens", "context", "batch")),
                *(str(figure or "-") for figure in states if has_states),
                f"{split['estimated_tokens_per_second_limit']:.0f}" if split["fits"] else "-",
                "yes" if split["fits"] else "no",
            )
        )
    return table(rows, str.rjust)


def _verdict(report: dict[str, Any]) -> str:
    fitting = [split for split in report["splits"] if split["fits"]]
    split = fitting[0] if fitting else max(report["splits"], key=lambda split: int(split["kv_cache_bytes"]))
    flags = f"--tensor-parallel-size {split['tensor_parallel_size']}"
    if split["enable_expert_parallel"]:
        flags += " --enable-expert-parallel"
    if fitting:
        shortened = f" (of {report['context']})" if split["context"] < report["context"] else ""
        return f"It fits with {flags}, and a context of {split['context']}{shortened}."
    advice = "Use more ranks or more memory"
    if split["context"]:
        advice = f"Lower --max-model-len to {split['context']}, or use more memory"
    return (
        f"It does not fit. With {flags} and a context of {report['context']}, a rank needs "
        f"{split['total_bytes'] / GIB:.2f} GiB besides the reserve. {advice}."
    )
