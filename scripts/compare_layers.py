"""Compares every layer of a model with a float32 reference, and prints the error by depth.

python scripts/compare_layers.py MODEL [--prompt TEXT] [--backend ascend] [--dtype bfloat16]
"""

import argparse
import sys

from ascend_llm import InvalidInputError
from ascend_llm.compare import compare

parser = argparse.ArgumentParser(description="Compare every layer of a model with a reference.")
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("--prompt")
parser.add_argument("--reference", default="auto", help="transformers, reference or a trace's folder")
parser.add_argument("--backend", default="auto")
parser.add_argument("--dtype", default="auto")

try:
    report = compare(**vars(parser.parse_args()))
except InvalidInputError as error:
    parser.error(str(error))

print(report, end="\n\n")
for tap in report.to_dict()["taps"]:
    if tap["stage"] == "output":
        error = tap["accumulated_error"]  # None if it is NaN or Inf
        found = "not finite" if error is None else f"{error:.1e}"
        print(f"layer {tap['layer']:3}: error {found}, rounding {tap['accumulated_rounding']:.1e}")
sys.exit(0 if report.passed else 1)
