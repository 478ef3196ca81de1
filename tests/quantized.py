"""Tiny ModelSlim folders. Their reference is transformers, with each projection's input and weights rounded
and widened again, as the exporter simulates them. It shares no code with the package."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

from tests.steady import write_steady
from tests.tiny import END, write_tiny

DYNAMIC, STATIC, MIX, FLOAT = "W8A8_DYNAMIC", "W8A8", "W8A8_MIX", "FLOAT"


def usual(name):
    """As Qwen3-MoE is deployed: static attention and dynamic experts."""
    if name.endswith(("lm_head", "mlp.gate")):
        return FLOAT
    return STATIC if "self_attn" in name else DYNAMIC


def everywhere(kind):
    return lambda name: FLOAT if usual(name) == FLOAT else kind


class Rounded(nn.Module):
    def __init__(self, linear, kind, low, high):
        super().__init__()
        self.kind, self.bias = kind, linear.bias
        self.weight_scale = linear.weight.abs().amax(1).clamp(min=1e-8) / 127
        self.values = (linear.weight / self.weight_scale[:, None]).round()
        self.input_scale = torch.tensor([(high - low) / 255])
        self.input_offset = (-low / self.input_scale).round() - 128
        self.deq_scale = self.input_scale * self.weight_scale
        self.whole_bias = ((0 if self.bias is None else self.bias) / self.deq_scale).round()

    def forward(self, x):
        weight, bias = self.values * self.weight_scale[:, None], self.bias
        if self.kind == STATIC:
            steps = (x / self.input_scale + self.input_offset).round().clamp(-128, 127)
            x, bias = (steps - self.input_offset) * self.input_scale, self.whole_bias * self.deq_scale
        else:
            scale = x.abs().amax(-1, keepdim=True) / 127
            x = (x / scale).round() * scale
        return nn.functional.linear(x, weight, bias)

    def tensors(self, scales_as_bits):
        tensors = {"weight": self.values.to(torch.int8)}
        if self.kind != STATIC:
            scale = self.weight_scale[:, None]
            tensors |= {"weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
        if self.kind != DYNAMIC:
            tensors |= {
                "input_scale": self.input_scale,
                "input_offset": self.input_offset,
                "deq_scale": self.deq_scale.view(torch.int32).long() if scales_as_bits else self.deq_scale,
                "quant_bias": (self.whole_bias - self.values.sum(1) * self.input_offset).int(),
            }
        return tensors


class NamedExperts(nn.ModuleList):
    """In place of transformers' fused experts."""

    def __init__(self, fused):
        super().__init__()
        for gate_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True):
            weights = zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True)
            self.append(nn.ModuleDict({name: _linear(weight) for name, weight in weights}))

    def forward(self, x, expert_ids, shares):
        outputs = [e["down_proj"](nn.functional.silu(e["gate_proj"](x)) * e["up_proj"](x)) for e in self]
        chosen = torch.stack(outputs, 1)[torch.arange(len(x))[:, None], expert_ids]
        return (chosen * shares[..., None]).sum(1)


def _linear(weight):
    linear = nn.Linear(*weight.T.shape, bias=False)
    linear.weight.data = weight.clone()
    return linear


def _add_smoothing_biases(model, generator):
    for name, module in model.named_modules():
        if name.endswith(("input_layernorm", "q_norm", "model.norm", "q_proj", "k_proj", "v_proj", "o_proj")):
            module.bias = nn.Parameter(0.3 * torch.randn(len(module.weight), generator=generator))
            if name.endswith("o_proj"):
                module.bias *= module.weight.any(1)  # a steady model's routing stays steady
            if name.endswith("norm"):
                module.register_forward_hook(lambda norm, _, out: out + norm.bias)


@torch.no_grad()
def write_quantized(folder, kind_of=usual, family=None, *, biases=False, old=False, **overrides):
    """Without a `family`, a Qwen3-MoE with steady routing. `biases` adds them to norms and attention.
    `old` gives the older export of a float16 model. Returns the reference."""
    model = write_tiny(folder, family, **overrides) if family else write_steady(folder, **overrides)
    (folder / "model.safetensors").unlink()
    generator = torch.Generator().manual_seed(1)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = NamedExperts(layer.mlp.experts)
    if biases:
        _add_smoothing_biases(model, generator)

    linears = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    ranges = {}

    def note_range(linear, inputs):
        ranges[linear] = inputs[0].min().item(), inputs[0].max().item()

    hooks = [linear.register_forward_pre_hook(note_range) for linear in linears.values()]
    model(torch.randint(END, (1, 64), generator=generator))
    for hook in hooks:
        hook.remove()

    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    types = dict.fromkeys(tensors, FLOAT)
    for name, linear in linears.items():
        if (kind := kind_of(name)) != FLOAT:
            model.set_submodule(name, rounded := Rounded(linear, kind, *ranges[linear]))
            own = {f"{name}.{key}": tensor.clone() for key, tensor in rounded.tensors(old).items()}
            tensors, types = tensors | own, types | dict.fromkeys(own, kind)
    if old:
        for name in [name for name in tensors if name.endswith("input_layernorm.bias")]:
            for key in (name, name.replace(".bias", ".weight")):
                smoothed = key.replace("layernorm.", "layernorm.module.")
                tensors[smoothed], types[smoothed] = tensors[key], STATIC
                tensors[key] = torch.ones_like(tensors[key])

    weights, description = ("weight_w8a8", "description_w8a8") if old else ("weights", "description")
    save_file(tensors, folder / f"quant_model_{weights}.safetensors")
    header = {"model_quant_type": STATIC} | ({} if old else {"version": "1.0.0", "group_size": 0})
    (folder / f"quant_model_{description}.json").write_text(json.dumps(header | types))
    return model
