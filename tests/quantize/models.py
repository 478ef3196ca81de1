"""Plants outliers in tiny checkpoints, and measures what is made of them through the public interface."""

import json

import torch
from safetensors.torch import load_file, save_file

from ascend_llm import LLM
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.stored import StoredModel
from tests.tiny import random_prompt

LOUD = 256  # a power of two, so that planting it changes no result


def tensors_of(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def description_of(folder):
    return json.loads((folder / "quant_model_description.json").read_text())


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    save_file(change(tensors) or tensors, folder / "model.safetensors")


def plant_outliers(folder):
    """Makes a channel of every projection's input loud, and its weights as much quieter."""
    stored = StoredModel(ModelSource(folder))
    config = stored.config

    def plant(tensors):
        def view(piece):
            return tensors[piece.name][piece.index]

        def shift(makers, row, readers, columns):
            for piece in filter(None, makers):
                view(piece)[row] *= LOUD
            for piece in readers:
                view(piece)[:, columns] /= LOUD

        for index in range(config.num_layers):
            layer = stored.layout.layer(index)
            norms, matrices = layer.vectors, layer.matrices
            qkv, group = matrices["qkv"], config.num_heads // config.num_kv_heads
            shift([norms["attention_norm"]], 3, qkv.parts, 3)
            # The last KV head, which serves the last query heads.
            columns = [(config.num_heads - 1 - head) * config.head_size + 5 for head in range(group)]
            shift([qkv.parts[2], qkv.biases[2]], 5 - config.head_size, matrices["output"].parts, columns)
            if layer.experts:
                readers = [
                    *matrices["router"].parts,
                    *(p for parts in layer.experts["gate_up"] for p in parts),
                ]
                for expert, (_, up) in enumerate(layer.experts["gate_up"]):
                    shift([up], expert, layer.experts["down"][expert], expert)
            else:
                readers = matrices["gate_up"].parts
                shift([readers[1], matrices["gate_up"].biases[1]], 9, matrices["down"].parts, 9)
            shift([norms["ffn_norm"]], 7, readers, 7)

    rewrite(folder, plant)


def logits_of(folder):
    with LLM(folder, backend="cpu", dtype="float32", threads=1, max_model_len=128) as llm:
        return llm.forward([random_prompt(96)["prompt_token_ids"]])[0]


def error_between(exact, logits):
    """Relative, and of the median token: one that goes to other experts is far off for a good reason."""
    return float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).median())


def to_dtype(dtype):
    return lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()}


def in_float32(tensors, module):
    return tensors[f"{module}.weight"].to(torch.float32) * tensors[f"{module}.weight_scale"]
