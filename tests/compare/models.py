"""Helpers that run and edit the tiny model and its traces."""

import json
import shutil

from safetensors.torch import load, save_file

from ascend_llm.compare import compare
from tests.conftest import TARGETS

TOKENS = [3, 141, 59, 26, 53, 58, 97, 93, 238, 46, 26, 43, 38]


CPU, REFERENCE = TARGETS["cpu"]


def compare_on(target, model, **options):
    defaults = {"token_ids": TOKENS, "reference": "reference", "dtype": "bfloat16"}
    return compare(model, backend=target.name, device=target.device, **(defaults | options))


def taps_of(report):
    return {tap["name"]: tap for tap in report.to_dict()["taps"]}


def faults_of(report):
    return [name for name, tap in taps_of(report).items() if tap["verdict"] == "fault"]


def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / f"copy of {folder.name}")


def edit_tensor(path, name, change):
    tensors = load(path.read_bytes())
    tensors[name] = change(tensors[name]).contiguous()
    save_file(tensors, path, metadata={"format": "pt"})


def shard_map(model):
    return json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]


def edit_weight(model, name, change):
    edit_tensor(model / shard_map(model)[name], name, change)
