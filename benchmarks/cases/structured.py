"""Structured output: what a mask costs, what forced tokens gain, and whether answers fit their schemas.

speed:       Granite extracts ten fields from each of four texts. The two engines take turns, a few tokens
             each. One has the schema and the default settings, and the other decodes freely without drafts.
conformance: SmolLM2 answers for schemas sampled from a clone of guidance-ai/jsonschemabench (--schemas), and
             `jsonschema` checks every finished answer.
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import jsonschema
import referencing

from ascend_llm import LLM, GenerationError, InvalidInputError, SamplingParams, StructuredOutputsParams
from ascend_llm.engine.constraints.constraint import Constraint
from benchmarks.cases.lookahead import Run, Setting
from benchmarks.measuring import (
    GRANITE,
    SMOLLM,
    Report,
    add_parts,
    add_rounds,
    at_least,
    failed,
    in_turn,
    machine,
)

FIELDS = {
    "customer_name": {"type": "string"},
    "email_address": {"type": "string"},
    "shipping_city": {"type": "string"},
    "order_number": {"type": "integer"},
    "product_name": {"type": "string"},
    "quantity": {"type": "integer"},
    "total_price": {"type": "number"},
    "currency": {"enum": ["EUR", "USD", "CNY"]},
    "payment_method": {"enum": ["card", "transfer", "cash"]},
    "is_urgent": {"type": "boolean"},
}
ORDER = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
TEXTS = [  # invented
    "Order 4471: Mara Lind (mara@example.com) paid 59.90 euros by card for 2 lamps. Rush them to Malmo.",
    "Li Wei of Chengdu, li.wei@example.com, wants 12 tea cups for 300 yuan, cash. No hurry. Order 90210.",
    "Urgent! Order 18 for a road bike, 1250 dollars by transfer. For Tom Reed in Denver, tom@example.org.",
    "ana@example.net ordered 3 wool blankets to Porto for 140 EUR by card. She is Ana Costa, order 733.",
]


def rows_for(text: str, **sampling: object) -> list[dict]:
    content = f"Extract this order as one line of JSON with the keys {', '.join(FIELDS)}.\n\n{text}"
    return [
        {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": 160,
            "sampling": {"temperature": 0, **sampling},
        }
    ]


def speed(options: argparse.Namespace) -> Report:
    llms, structure = [LLM(GRANITE, max_num_seqs=1) for _ in range(2)], StructuredOutputsParams(json=ORDER)
    sides = {"free": ({}, None), "schema": ({"structured_outputs": structure}, "auto")}
    totals = {side: Counter() for side in sides}
    for number, text in enumerate(TEXTS * options.rounds):
        pairs = zip(in_turn(llms, number), sides.values(), strict=True)
        runs = [Run(llm, rows_for(text, **sampling), Setting(drafts)) for llm, (sampling, drafts) in pairs]
        while waiting := [each for each in runs if each.streams]:
            min(waiting, key=lambda each: each.decoded).take_turn()
        for total, each in zip(totals.values(), runs, strict=True):
            total.update(each.counts())
    free, schema = (total["tokens"] / total["seconds"] for total in totals.values())
    report = {"free": free, "schema": schema, "ratio": schema / free}
    report["tokens_a_step"] = totals["schema"]["tokens"] / totals["schema"]["steps"]
    report["share_of_masks"] = share_of_masks(llms[0], structure)
    print(f"  {json.dumps(report)}")
    return {"speed": report}


def share_of_masks(llm: LLM, structure: StructuredOutputsParams) -> float:
    """Of decoding without drafts, which has the shortest steps."""
    masks, spent, decoding = Constraint.masks, [], 0.0

    def timed(*arguments: object) -> object:
        start, result = time.perf_counter(), masks(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    params = SamplingParams(temperature=0, max_tokens=160, structured_outputs=structure, lookahead=None)
    with mock.patch.object(Constraint, "masks", timed):
        for text in TEXTS:
            decoding += llm.chat(rows_for(text)[0]["messages"], params)[0].metrics.decode_seconds
    return sum(spent) / decoding


def conformance(options: argparse.Namespace) -> Report:
    files = sorted(options.schemas.glob("data/*/*.json")) if options.schemas else []
    if not files:
        raise ValueError("Give --schemas a clone of guidance-ai/jsonschemabench, or choose --parts speed.")
    llm, counts, causes, streams, invalid = LLM(SMOLLM), Counter(), Counter(), {}, {}
    for file in random.Random(0).sample(files, min(options.count, len(files))):
        schema = json.loads(file.read_bytes())
        messages = [{"role": "user", "content": "Write a short example of JSON."}]
        try:
            structure = StructuredOutputsParams(json=schema)
            params = SamplingParams(
                temperature=0.7, seed=0, max_tokens=options.max_tokens, structured_outputs=structure
            )
            streams[file.name] = schema, llm.stream(messages, params)
        except InvalidInputError as error:
            causes[re.split(r" while | Change", str(error).partition(": ")[2] or str(error))[0][:60]] += 1
    for name, (schema, stream) in streams.items():
        try:
            output = list(stream)[-1].result.outputs[0]
        except GenerationError as error:
            counts["failed while it ran"] += 1
            print(f"  {name}: {error}")
            continue
        counts["finished" if output.finish_reason == "stop" else "cut at the token limit"] += 1
        validator = jsonschema.validators.validator_for(schema)(
            schema, registry=referencing.Registry()
        )  # fetches nothing
        if output.finish_reason == "stop" and (
            error := next(validator.iter_errors(json.loads(output.text)), None)
        ):
            invalid[name] = f"{error.validator}: {error.message:.200}"
    report = {**counts, "refused": causes.total(), "invalid": invalid, "causes": dict(causes.most_common())}
    print(f"  {json.dumps(report, indent=2)}")
    return {"conformance": report, "failed_checks": failed({"every finished answer is valid": not invalid})}


PARTS = {"speed": speed, "conformance": conformance}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    add_rounds(parser, 2)
    parser.add_argument("--schemas", type=Path)
    parser.add_argument("--count", type=at_least(1), default=300, help="of schemas")
    parser.add_argument("--max-tokens", type=at_least(1), default=300)


def run(options: argparse.Namespace) -> Report:
    print(machine())
    return {key: value for name in options.parts for key, value in PARTS[name](options).items()}
