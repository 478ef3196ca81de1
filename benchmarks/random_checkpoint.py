"""Writes a model with random weights, so that the peers can load the same model as we do."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.layout import Layout
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.util.files import whole_folder

LINEAR, FULL = "linear_attention", "full_attention"
LONGEST_HALF_LIFE = 10_000  # tokens


def write_hybrid(config_file: Path, folder: Path, layer_types: list[str], **changes: int) -> Path:
    config = json.loads(config_file.read_text()) | changes
    name = "Qwen3_5MoeForCausalLM" if "num_experts" in config else "Qwen3_5ForCausalLM"
    config |= {"architectures": [name], "layer_types": layer_types, "num_hidden_layers": len(layer_types)}
    return write_random(config, folder, fuses_experts=True)


def write_random(config: dict, folder: Path, *, fuses_experts: bool = False) -> Path:
    """A folder that exists is taken as it is."""
    if folder.exists():
        return folder
    layers = range(config["num_hidden_layers"])
    folder.parent.mkdir(exist_ok=True)
    with whole_folder(folder) as draft:
        (draft / "config.json").write_text(json.dumps(config))
        stored, files = StoredModel(ModelSource(draft), random_weights=True), {}
        fused = {
            stored.family.names.layer.format(i) + "mlp.experts.down_proj" for i in layers if fuses_experts
        }
        layout = Layout(stored.config, stored.family.names, fused, Rank())
        for number, pieces in enumerate([layout.ends(), *map(layout.layer, layers)]):
            whole = {piece.name: Piece(piece.name, piece.shape, offset=piece.offset) for piece in pieces}
            file = f"model-{number}.safetensors"
            save_file(
                {name: _values(stored.shards, whole[name]) for name in whole}, draft / file, {"format": "pt"}
            )
            files |= dict.fromkeys(whole, file)
        (draft / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _values(shards: Shards, piece: Piece) -> Tensor:
    """The heads' half-lives lie evenly on a logarithmic scale, from one token to the longest."""
    if piece.name.endswith("A_log"):
        return -torch.linspace(0, math.log(LONGEST_HALF_LIFE), piece.shape[0]).bfloat16()
    values = shards.read(piece)
    return values * 16 if "conv1d" in piece.name else values.clone()  # it sums only four inputs
