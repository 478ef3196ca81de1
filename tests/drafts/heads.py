"""Draft heads for tiny models, made by transformers and by speculators, which are also their oracles."""

import functools
import importlib
import json
import sys
from types import ModuleType
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests.tiny import FAMILY_SIZES, VOCAB_SIZE, write_tiny
from tests.vendor import installed

QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def write_target(folder, family, **sizes):
    """MtpModel copies the last layer's classes, so a hybrid must end in attention, as published ones do."""
    if "layer_types" in FAMILY_SIZES.get(family, {}):
        sizes["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    return write_tiny(folder, family, **sizes)


def randomise(parameters, adds_one=False):
    generator = torch.Generator().manual_seed(1)
    for name, parameter in parameters:
        noise = torch.randn(parameter.shape, generator=generator)
        is_norm = "norm" in name and not adds_one and not name.endswith("bias")
        parameter.data = 0.2 * noise + is_norm if noise.ndim == 1 else noise * noise.shape[-1] ** -0.5


class Mtp:
    def __init__(self, target):
        self.target, self.is_qwen = target, hasattr(target.config, "linear_key_head_dim")
        target.config.num_mtp_layers = 1
        if kinds := getattr(target.config, "layer_types", None):
            target.config.mtp_layer_types = kinds[-1:]
        if getattr(target.config, "mlp_layer_types", None):
            target.config.mtp_mlp_layer_types = ["sparse"]
        self.model = MtpModel(target, 1).eval()
        self.own = self.model.layers[0]
        randomise(self.own.named_parameters(), self.is_qwen)
        # GLM-5's layer also returns its choice of keys, which MtpModel does not expect.
        self.own.mtp_block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)

    def save(self, folder, change=lambda tensors: None):
        """Into the target's own file, under the published names."""
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in self.own.state_dict().items():
            module, rest = name.split(".", 1)
            if self.is_qwen:
                name = f"mtp.{QWEN_NAMES[module]}.{rest}"
            else:
                module = {"post_norm": "shared_head.norm.", "mtp_block": ""}.get(module, f"{module}.")
                name = f"model.layers.{self.target.config.num_hidden_layers}.{module}{rest}"
            tensors[name] = tensor.clone()
        change(tensors)
        save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
        return {"method": "mtp"}

    def first_logits(self, texts):
        """[texts, tokens - 1, vocabulary]"""
        return self.model.shared_head(self._run(self._target_states(texts), texts))

    @torch.no_grad()
    def logits(self, text, guessed):
        states = self._target_states(torch.tensor([text]))
        for count in range(len(guessed) + 1):
            own = self._run(states, torch.tensor([text + guessed[:count]]))
            states = torch.cat([states, own[:, -1:]], 1)
        return self.model.shared_head(own[0, -1])

    def target_ids(self):
        return torch.arange(VOCAB_SIZE)

    @torch.no_grad()
    def _target_states(self, texts):
        return self.target(texts[:, :-1], output_hidden_states=True).hidden_states[-1]

    def _run(self, states, texts):
        positions = torch.arange(1, texts.shape[1]).expand(len(texts), -1)
        cache = MtpCache(config=self.model.config)
        return self.model.forward_layer(0, states, positions, cache, input_ids=texts[:, 1:])


@functools.cache
def speculators():
    """Its packages' own __init__ files import a training stack, which the model does not need."""
    folder = installed("speculators==0.9.0", "loguru==0.7.3")
    for name in ("speculators", "speculators.models", "speculators.models.eagle3"):
        package = sys.modules.setdefault(name, ModuleType(name))
        package.__path__ = [str(folder.joinpath(*name.split(".")))]
    for name in ("speculators.losses", "speculators.models.eagle3.metrics"):
        sys.modules[name] = mock.MagicMock()
    base = importlib.import_module("speculators.config")
    sys.modules["speculators"].SpeculatorModelConfig = base.SpeculatorModelConfig
    config = importlib.import_module("speculators.models.eagle3.config").Eagle3SpeculatorConfig
    config.model_rebuild(_types_namespace={"torch": torch})
    sys.modules["speculators.models.eagle3"].Eagle3SpeculatorConfig = config
    return config, importlib.import_module("speculators.models.eagle3.core").Eagle3DraftModel


class Eagle3:
    TOKENS = 130  # every second token of the target's

    def __init__(self, target, layers=(2, 1, 0), kind="llama", **flags):
        self.target, self.layers, self.flags = target, list(layers), flags
        sizes = {"hidden_size": target.config.hidden_size, "intermediate_size": 72, "vocab_size": VOCAB_SIZE}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "num_hidden_layers": 1}
        rope = {"rope_type": "default", "rope_theta": 500.0}
        self.layer = transformers.AutoConfig.for_model(kind, **sizes, rope_parameters=rope)
        self.layer._attn_implementation = "eager"
        config, model = speculators()
        self.config = config(
            transformer_layer_config=self.layer,
            draft_vocab_size=self.TOKENS,
            eagle_aux_hidden_state_layer_ids=self.layers,
            **flags,
        )
        self.model = self.own = model(self.config).eval()
        randomise(self.model.named_parameters())
        self.model.d2t.copy_(torch.arange(self.TOKENS))
        self._seen = []
        self.model.lm_head.register_forward_hook(lambda _, __, logits: self._seen.append(logits))

    def share_embedding(self):
        self.model.embed_tokens.weight.data = self.target.get_input_embeddings().weight.data.clone()
        return self

    def save(self, folder):
        """As speculators does."""
        self.model.save_pretrained(folder)
        return {"method": "eagle3", "model": folder}

    def save_flat(self, folder, change=lambda tensors: None, **settings):
        """As the authors and SpecForge do, without the embedding."""
        folder.mkdir(exist_ok=True)
        tensors = {
            name.replace("layers.0.", "midlayer."): tensor.clone()
            for name, tensor in self.model.state_dict().items()
            if not name.startswith(("verifier", "embed_tokens"))
        }
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        config = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": self.TOKENS, **settings}
        (folder / "config.json").write_text(json.dumps(self.layer.to_dict() | config))
        return {"method": "eagle3", "model": folder}

    def first_logits(self, texts):
        return self._run(texts, 1).view(len(texts), -1, self.TOKENS)

    @torch.no_grad()
    def logits(self, text, guessed):
        return self._run(torch.tensor([text + guessed]), 1 + len(guessed))[0, len(text) - 2]

    def target_ids(self):
        return 2 * torch.arange(self.TOKENS)

    def _run(self, texts, steps):
        """Its later steps are fed the tokens that follow in the text."""
        with torch.no_grad():
            states = self.target(texts[:, :-1], output_hidden_states=True).hidden_states
        joined = torch.cat([states[layer] for layer in self.layers], -1).flatten(0, 1)[None]
        owners = torch.arange(len(texts)).repeat_interleave(texts.shape[1] - 1)[None]
        positions = torch.arange(1, texts.shape[1]).repeat(len(texts))[None]
        self._seen.clear()
        with torch.compiler.set_stance("force_eager"):
            self.model(joined, texts[:, 1:].reshape(1, -1), owners, position_ids=positions, ttt_steps=steps)
        return self._seen[-1]


class SmallModel:
    """The oracle of a draft model."""

    def __init__(self, model):
        self.model = model

    @torch.no_grad()
    def logits(self, text, guessed):
        return self.model(torch.tensor([text + guessed])).logits[0, -1]

    def target_ids(self):
        return torch.arange(VOCAB_SIZE)
