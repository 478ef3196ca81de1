"""A tiny MoE whose routing has no near-ties, so that 16-bit runs can be held to a tight tolerance."""

import torch

from tests.tiny import VOCAB_SIZE, write_tiny


@torch.no_grad()
def write_steady(folder, model_type="qwen3_moe", **overrides):
    """Each token's embedding begins with a ranking of the experts. No layer changes that part, and each
    router reads only it, in an order of its own."""
    model = write_tiny(folder, model_type, **overrides)
    generator = torch.Generator().manual_seed(0)
    is_sigmoid = hasattr(model.config, "n_routed_experts")
    experts = model.config.n_routed_experts if is_sigmoid else model.config.num_experts
    ranks = torch.rand(VOCAB_SIZE, experts, generator=generator).argsort(-1)
    model.model.embed_tokens.weight[:, :experts] = ranks / experts - 0.5
    for layer in model.model.layers:
        mixer_output = layer.self_attn.o_proj if hasattr(layer, "self_attn") else layer.linear_attn.out_proj
        mixer_output.weight[:experts] = 0
        if not hasattr(layer.mlp, "experts"):
            layer.mlp.down_proj.weight[:experts] = 0
            continue
        layer.mlp.experts.down_proj[:, :experts] = 0
        if is_hybrid := hasattr(layer.mlp, "shared_expert"):
            layer.mlp.shared_expert.down_proj.weight[:experts] = 0
        if is_sigmoid:  # its groups would have near-ties of their own
            layer.mlp.shared_experts.down_proj.weight[:experts] = 0
            layer.mlp.gate.e_score_correction_bias.mul_(0.01)
        layer.post_attention_layernorm.weight[:experts] = 0 if is_hybrid else 1  # whose norms add 1
        layer.mlp.gate.weight.zero_()
        layer.mlp.gate.weight[range(experts), torch.randperm(experts, generator=generator)] = 3
    model.save_pretrained(folder)
    return model
