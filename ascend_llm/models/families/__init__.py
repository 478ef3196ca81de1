"""A family is data: a reader for its config.json, and the names of its tensors."""

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.families import deepseek, glm, granite_moe, llama, qwen, qwen1, qwen_hybrid
from ascend_llm.models.families.family import Family

FAMILIES = {
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "deepseek_v32": deepseek.DEEPSEEK_V32,
    "glm4_moe": glm.GLM4_MOE,
    "glm_moe_dsa": glm.GLM_MOE_DSA,
    "granitemoe": granite_moe.GRANITE_MOE,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "llama": llama.LLAMA,
    "qwen": qwen1.QWEN1,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen_hybrid.QWEN3_5,
    "qwen3_5_moe": qwen_hybrid.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_MOE,
    "qwen3_5_text": qwen_hybrid.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.QWEN3_NEXT,
}


def family_of(config: Fields) -> Family:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        raise config.error(f"the model type {model_type!r} is not supported, only {', '.join(FAMILIES)}.")
    family, architectures = FAMILIES[model_type], config.values.get("architectures")
    if isinstance(architectures, list) and architectures:
        architecture = str(architectures[0])
        is_wrapper = family.wrapped_names and architecture.endswith("ForConditionalGeneration")
        if not is_wrapper and not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise config.error(
                f"the architecture {architecture} does not generate text. Use a causal language model."
            )
    return family
