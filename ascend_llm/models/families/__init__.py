"""A family is data: a reader for its config.json, and the names of its tensors."""

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.families import granite_moe, llama, qwen, qwen1
from ascend_llm.models.families.family import Family

FAMILIES = {
    "granitemoe": granite_moe.GRANITE_MOE,
    "llama": llama.LLAMA,
    "qwen": qwen1.QWEN1,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
}


def family_of(config: Fields, *, from_modelslim: bool = False) -> Family:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        raise config.error(f"the model type {model_type!r} is not supported, only {', '.join(FAMILIES)}.")
    architectures = config.values.get("architectures")
    if isinstance(architectures, list) and architectures:
        architecture = str(architectures[0])
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise config.error(
                f"the architecture {architecture} does not generate text. Use a causal language model."
            )
    quantization = config.section("quantization_config")
    if quantization.values and not from_modelslim:  # some exports repeat their description
        method = quantization.text("quant_method", default="unnamed")
        raise config.error(
            f"{method} quantisation is not supported. Use the model's float release, or a ModelSlim W8A8 one."
        )
    return FAMILIES[model_type]
