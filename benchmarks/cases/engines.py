"""How well `compare` judges whole engines, on SmolLM2.

alarms: Compares the server at --url again and again, each time with other prompts. None should fail.
faults: Plants each fault of benchmarks/planted.py in our engine. Each must come under its own condition.
scale:  Makes one projection too large, by less and less, until the comparison passes.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from ascend_llm import LLM
from ascend_llm.checkpoint.shards import Shards
from ascend_llm.compare import compare_engine, compare_server
from ascend_llm.compare.engines import api
from benchmarks.measuring import (
    MODEL_HELP,
    SMOLLM,
    Report,
    add_parts,
    add_rounds,
    at_least,
    failed,
    model_name,
)
from benchmarks.planted import FAULTS, planted

PROJECTION = "model.layers.11.mlp.down_proj.weight"
FACTORS = (2, 1.5, 1.3, 1.2, 1.1, 1.05, 1.02)


def alarms(options: argparse.Namespace) -> Report:
    if not options.url:
        raise ValueError("Give --url a server that runs the model, or choose other --parts.")
    shares = []
    with ThreadPoolExecutor(options.at_once) as pool:
        for report in pool.map(
            lambda seed: compare_server(options.model, options.url, seed=seed), range(options.rounds)
        ):
            worst = max(report.to_dict()["conditions"], key=lambda each: each["tolerance_used"] or 0)
            shares.append(worst["tolerance_used"] if report else 1)
            print(f"  {report!r}: {worst['name']} uses {shares[-1]:.0%} of its limit", flush=True)
    return {"shares": shares, "failed_checks": failed({"no false alarm": max(shares) < 1})}


def faults(options: argparse.Namespace) -> Report:
    found = {}
    for name, fault in FAULTS.items():
        llm = LLM(options.model, lookahead=None)
        with planted(llm, fault), mock.patch.multiple(api, LLM=lambda *_, llm=llm, **__: llm, SUSPECTS={}):
            report = compare_engine(options.model, length=fault.length)
        found[name] = report.first_divergence == fault.condition
        print(f"  {name}: {report!r}", flush=True)
    return {"found": found, "failed_checks": failed(found)}


def scale(options: argparse.Namespace) -> Report:
    read, smallest = Shards.read, None
    for factor in FACTORS:

        def scaled(shards: Shards, piece: object, factor: float = factor) -> object:
            return read(shards, piece) * factor if piece.name == options.projection else read(shards, piece)

        with mock.patch.object(Shards, "read", scaled):
            llm = LLM(options.model, lookahead=None)
        with mock.patch.multiple(api, LLM=lambda *_, llm=llm, **__: llm, SUSPECTS={}):
            report = compare_engine(options.model, length=32)
        print(f"  {factor} times {options.projection}: {report!r}", flush=True)
        if report:
            break
        smallest = factor
    return {"smallest_factor": smallest}


PARTS = {"alarms": alarms, "faults": faults, "scale": scale}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=model_name, default=SMOLLM, help=MODEL_HELP)
    parser.add_argument("--url")
    parser.add_argument("--at-once", type=at_least(1), default=1, help="comparisons, to save time")
    parser.add_argument("--projection", default=PROJECTION)
    add_parts(parser, PARTS)
    add_rounds(parser, 20)


def run(options: argparse.Namespace) -> Report:
    report = {name: PARTS[name](options) for name in options.parts}
    return report | {
        "failed_checks": [name for part in report.values() for name in part.get("failed_checks", ())]
    }
