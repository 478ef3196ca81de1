"""Checks one MoE layer, stage by stage. It needs only that layer's shards and memory.

python scripts/compare_moe_layer.py MODEL [--layer 0] [--reference FOLDER_WITH_x_in.bin]
"""

import argparse
import sys

from ascend_llm import InvalidInputError
from ascend_llm.compare import compare

parser = argparse.ArgumentParser(description="Check one MoE layer against a reference.")
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("--layer", type=int, default=0)
parser.add_argument(
    "--reference", default="reference", help="or transformers, a trace or a headerless folder"
)
parser.add_argument("--tolerance", type=float, help="a fixed one, such as 5e-2")
parser.add_argument("--backend", default="auto")
parser.add_argument("--dtype", default="auto")

try:
    report = compare(**vars(parser.parse_args()))
except InvalidInputError as error:
    parser.error(str(error))

print(report, end="\n\n")
for layer in report.to_dict()["routing"]:
    print(f"layer {layer['layer']}, tokens for each expert: {layer['load']}")
sys.exit(0 if report.passed else 1)
