"""One file for each way that checkpoints store their weights."""

from collections.abc import Callable
from pathlib import Path

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats import awq, compressed_tensors, fp8, gptq, modelslim
from ascend_llm.checkpoint.formats.base import UNQUANTIZED, QuantConfig

# Readers of config.json's quantization_config, by its quant_method.
QUANT_METHODS: dict[str, Callable[[Fields], QuantConfig]] = {
    "awq": awq.read_config,
    "gptq": gptq.read_config,
    "compressed-tensors": compressed_tensors.ConfigGroups,
    "fp8": fp8.read_config,
}


def read_quant_config(config: Fields, folder: Path) -> QuantConfig:
    # ModelSlim's own file comes first, because some of its exports repeat it in config.json.
    return modelslim.Description.find(folder) or declared_quant_config(config)


def declared_quant_config(config: Fields) -> QuantConfig:
    section = config.section("quantization_config")
    if not section.values:
        return UNQUANTIZED
    method = section.text("quant_method", default="unnamed")
    if method not in QUANT_METHODS:
        raise config.error(
            f"{method} quantisation is not supported. Use a float checkpoint, one from ModelSlim, or one of "
            f"{', '.join(QUANT_METHODS)}."
        )
    return QUANT_METHODS[method](section)
