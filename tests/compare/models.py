"""Helpers that run and edit the tiny model and its traces."""

import json
import shutil
from html.parser import HTMLParser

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


def blamed(report):
    return {name: tap["ranks"] for name, tap in taps_of(report).items() if tap["verdict"] == "fault"}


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


def with_near_ties(model, tmp_path):
    """Pairs of router rows differ in one last bit, so bfloat16 logits tie and float32 ones do not."""

    def in_pairs(router):
        router[1::2] = router[::2]
        router[1::2, 0] *= 1.01
        return router

    model = copy(model, tmp_path)
    edit_weight(model, "model.layers.0.mlp.gate.weight", in_pairs)
    return model


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data
