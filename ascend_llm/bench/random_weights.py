"""A model's folder without its weights: enough to plan it, or to load it with random ones."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ascend_llm.checkpoint.fields import Fields, read_text
from ascend_llm.checkpoint.formats import declared_quant_config
from ascend_llm.checkpoint.formats.modelslim import DESCRIPTION_PATTERN
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.errors import check_integer
from ascend_llm.models.families import family_of


@contextlib.contextmanager
def config_folder(model: str, layers: int | None = None, revision: str | None = None) -> Iterator[Path]:
    """model: a config file, a folder or a hub name. Keeps the first `layers` layers."""
    path = Path(model).expanduser()
    path = path if path.is_file() else ModelSource.find(model, revision).folder / "config.json"
    fields = Fields.read(path)
    descriptions = list(path.parent.glob(DESCRIPTION_PATTERN)) if path.name == "config.json" else []
    # These run here so that errors name the user's file, not our copy.
    family = family_of(fields)
    depth = family.read_config(family.text_fields(fields)).num_layers
    if not descriptions:
        declared_quant_config(fields)
    whole = json.loads(read_text(path))
    config = (family.wrapped_names and whole.get("text_config")) or whole
    if layers is not None:
        config["num_hidden_layers"] = check_integer("--layers", layers, 1, depth)
        for key in ("layer_types", "mlp_layer_types", "indexer_types"):
            if config.get(key):
                config[key] = config[key][:layers]
        if config.get("mlp_only_layers"):
            config["mlp_only_layers"] = [layer for layer in config["mlp_only_layers"] if layer < layers]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(whole))
        for description in descriptions:
            shutil.copyfile(description, Path(folder, description.name))
        yield Path(folder)
