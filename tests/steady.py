"""A tiny Qwen3-MoE whose routing has no near-ties, so that 16-bit runs can be held to a tight tolerance."""

import torch

from tests.tiny import VOCAB_SIZE, write_tiny


@torch.no_grad()
def write_steady(folder, **overrides):
    """Each token's embedding begins with a ranking of the experts. No layer changes that part, and each
    router reads only it, in an order of its own."""
    model = write_tiny(folder, **overrides)
    generator, experts = torch.Generator().manual_seed(0), model.config.num_experts
    ranks = torch.rand(VOCAB_SIZE, experts, generator=generator).argsort(-1)
    model.model.embed_tokens.weight[:, :experts] = ranks / experts - 0.5
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:experts] = 0
        if not hasattr(layer.mlp, "experts"):
            layer.mlp.down_proj.weight[:experts] = 0
            continue
        layer.mlp.experts.down_proj[:, :experts] = 0
        layer.post_attention_layernorm.weight[:experts] = 1
        layer.mlp.gate.weight.zero_()
        layer.mlp.gate.weight[range(experts), torch.randperm(experts, generator=generator)] = 3
    model.save_pretrained(folder)
    return model
