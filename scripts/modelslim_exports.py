"""Exports tiny seeded models with Ascend's own ModelSlim, and compares our logits with its simulated ones.

    pip install --target /tmp/exporter --no-deps msmodelslim==26.1.0 accelerate bracex easydict einops \
        pygtrie scipy wcmatch transformers==4.57.1 tokenizers==0.22.1 huggingface_hub==0.36.2
    PYTHONPATH=/tmp/exporter python -m scripts.modelslim_exports export /tmp/exports [NAME ...]
    python -m scripts.modelslim_exports compare /tmp/exports

Static scales of 16-bit models are multiplied in 16 bits when saved, so only float32 ones agree closely.
Exporting needs transformers 4, whose experts are separate projections, so it has packages of its own.
"""

import argparse
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

EXPECTED_FILE = "expected.safetensors"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 64, "eos_token_id": 63}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16}
ROUTERS = ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]


def linear(scope, include="*", weights="int8"):
    """Without a scope, the inputs stay float."""
    inputs = {"scope": scope, "dtype": "int8", "symmetric": scope == "per_token", "method": "minmax"}
    inputs = (
        inputs if scope else {"scope": "per_tensor", "dtype": "float", "symmetric": True, "method": "none"}
    )
    weight = {"scope": "per_channel", "dtype": weights, "symmetric": True, "method": "minmax"}
    return {
        "type": "linear_quant",
        "qconfig": {"act": inputs, "weight": weight},
        "include": [include],
        "exclude": ["*.mlp.gate"],
    }


STATIC, DYNAMIC, MIX = linear("per_tensor"), linear("per_token"), linear("pd_mix")
DEPLOYED = [linear("per_tensor", "*self_attn*"), linear("per_token", "*mlp*")]
SHIFT = {"type": "iter_smooth", "symmetric": False, "enable_subgraph_type": ["norm-linear"]}
ROTATE = {"type": "quarot"}


def by_token(forward):
    """The pipeline's simulation of dynamic scales takes each maximum over the tokens, where the device takes
    it over a token's channels. So it gets one token at a time, already rounded, which it leaves as it is."""

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        rows = ((x / scale).round() * scale).flatten(0, -2).split(1)
        return torch.cat([forward(row) for row in rows]).unflatten(0, x.shape[:-1])

    return rounded


@dataclass(frozen=True)
class Pipeline:
    """The exporter's current interface."""

    family: str
    dtype: str
    steps: list
    tied: bool = False
    sharded: bool = False

    def export(self, source, out, calibration):
        from msmodelslim.core.const import DeviceType
        from msmodelslim.core.context import ContextFactory, ContextManager
        from msmodelslim.core.quant_service.modelslim_v1.save import AscendV1Config
        from msmodelslim.core.runner.pipeline_parallel_runner import PPRunner
        from msmodelslim.model.qwen2_5.model_adapter import Qwen25ModelAdapter
        from msmodelslim.model.qwen3.model_adapter import Qwen3ModelAdapter
        from msmodelslim.model.qwen3_moe.model_adapter import Qwen3MoeModelAdapter
        from msmodelslim.processor.base import AutoProcessorConfig

        adapters = {
            "qwen2": Qwen25ModelAdapter,
            "qwen3": Qwen3ModelAdapter,
            "qwen3_moe": Qwen3MoeModelAdapter,
        }

        class OfTokenIds(adapters[self.family]):
            def _load_tokenizer(self, trust_remote_code=False):
                return None

            def handle_dataset(self, dataset, device):
                return dataset

        adapter = OfTokenIds(self.family, source)
        model, runner = adapter.init_model(DeviceType.CPU), PPRunner(adapter=adapter)
        with ContextManager(ContextFactory().create()):
            for step in self.steps:
                runner.add_processor(AutoProcessorConfig.model_validate(step))
            runner.add_processor(AscendV1Config(save_directory=str(out), part_file_size=int(self.sharded)))
            runner.run(model=model, calib_data=calibration, device=DeviceType.CPU)
        for module in model.modules():
            if type(module).__name__.startswith(("W8A8Dynamic", "W8A8PDMix", "W4A8Dynamic")):
                module.forward = by_token(module.forward)
        return model


@dataclass(frozen=True)
class Calibrator:
    """The older interface, which the makers' recipes for Qwen still use. It simulates dynamic scales with an
    offset, which the device does not have, and W8A8_MIX as static, so those agree only to int8's error."""

    family: str
    dtype: str
    smoothing: str | None = None
    options: dict = field(default_factory=dict)
    mixture: dict | None = None
    sizes: dict = field(default_factory=dict)
    form: str = "safe_tensor"
    tied: bool = False
    sharded: bool = False

    def export(self, source, out, calibration):
        from msmodelslim.pytorch.llm_ptq import anti_outlier, llm_ptq_tools
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto").eval()
        if self.smoothing:
            config = anti_outlier.AntiOutlierConfig(anti_method=self.smoothing, dev_type="cpu")
            anti_outlier.AntiOutlier(model, calib_data=calibration, cfg=config).process()
        kept = ["lm_head", *(ROUTERS if self.family == "qwen3_moe" else [])]
        options = {"mm_tensor": False, "disable_names": kept, "w_bit": 8, "a_bit": 8} | self.options
        config = llm_ptq_tools.QuantConfig(dev_type="cpu", **options)
        calibrator = llm_ptq_tools.Calibrator(
            model, config, calib_data=calibration, disable_level="L0", mix_cfg=self.mixture
        )
        calibrator.run()
        calibrator.save(str(out), save_type=[self.form], part_file_size=1 if self.sharded else None)
        shutil.copy(source / "config.json", out)
        return model


MIXTURE = {"*.mlp.*": "w8a8_dynamic", "*": "w8a8"}
IN_GROUPS = {"w_bit": 4, "is_lowbit": True, "open_outlier": False, "group_size": 32}
TWO_GROUPS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
RECIPES = {
    "w4a8": Pipeline(
        "qwen3_moe", "float32", [linear(None, "*self_attn*"), linear("per_token", "*mlp*", "int4")]
    ),
    "w8a16": Pipeline("qwen2", "float32", [linear(None)]),
    "old-w8a16": Calibrator("qwen3", "float32", options={"a_bit": 16, "w_sym": False}),
    "old-w4a16": Calibrator(
        "qwen3",
        "float32",
        options=IN_GROUPS | {"a_bit": 16, "w_sym": False},
        form="ascendV1",
        sizes=TWO_GROUPS,
    ),
    "old-w4a16-unpacked": Calibrator("qwen3", "float32", options=IN_GROUPS | {"a_bit": 16}, sizes=TWO_GROUPS),
    "old-w4a8": Calibrator(
        "qwen3", "float32", options=IN_GROUPS | {"is_dynamic": True}, form="ascendV1", sizes=TWO_GROUPS
    ),
    "dynamic": Pipeline("qwen3", "bfloat16", [DYNAMIC]),
    "dynamic-float32": Pipeline("qwen2", "float32", [DYNAMIC], sharded=True),
    "static": Pipeline("qwen2", "bfloat16", [STATIC], tied=True, sharded=True),
    "static-float16": Pipeline("qwen2", "float16", [STATIC], sharded=True),
    "static-float32": Pipeline("qwen3", "float32", [SHIFT, STATIC]),
    "mix": Pipeline("qwen2", "bfloat16", [MIX], tied=True, sharded=True),
    "mix-float32": Pipeline("qwen2", "float32", [SHIFT, MIX]),
    "moe": Pipeline("qwen3_moe", "bfloat16", DEPLOYED, sharded=True),
    "moe-shifted": Pipeline("qwen3_moe", "float32", [SHIFT, *DEPLOYED], sharded=True),
    "moe-static": Pipeline("qwen3_moe", "float32", [STATIC]),
    "rotated": Pipeline("qwen3", "float32", [ROTATE, STATIC]),
    "rotated-online": Pipeline("qwen3", "float32", [ROTATE | {"online": True, "max_tp_size": 2}, STATIC]),
    "old-dynamic": Calibrator("qwen3", "bfloat16", options={"is_dynamic": True}, sharded=True),
    "old-m1": Calibrator("qwen2", "float32", "m1", sharded=True),
    "old-m2": Calibrator("qwen2", "float16", "m2"),
    "old-m4-mix": Calibrator("qwen3", "bfloat16", "m4", {"pdmix": True}, form="ascendV1", sharded=True),
    "old-moe": Calibrator("qwen3_moe", "bfloat16", "m4", mixture=MIXTURE, form="ascendV1"),
    "old-moe-float32": Calibrator("qwen3_moe", "float32", "m4", mixture=MIXTURE, form="ascendV1"),
    "old-per-tensor": Calibrator("qwen3", "float32", "m4", {"mm_tensor": True}),
    "old-per-tensor-dynamic": Calibrator("qwen3", "float32", options={"mm_tensor": True, "is_dynamic": True}),
    "old-int8-head": Calibrator(
        "qwen2", "float32", options={"disable_names": [], "disable_last_linear": False}, tied=True
    ),
}


def export(recipe, out):
    from tests.tiny import write_tiny

    generator = torch.Generator().manual_seed(0)
    *calibration, tokens = (
        torch.randint(SIZES["vocab_size"], (8, 32), generator=generator) for _ in range(3)
    )
    sizes = SIZES | (EXPERTS if recipe.family == "qwen3_moe" else {}) | getattr(recipe, "sizes", {})
    out.mkdir(0o750, parents=True)
    with tempfile.TemporaryDirectory() as source, torch.no_grad():
        model = write_tiny(Path(source), recipe.family, tie_word_embeddings=recipe.tied, **sizes)
        tokens = tokens[:, :6].contiguous()
        unquantized = model(tokens).logits
        model.to(getattr(torch, recipe.dtype)).save_pretrained(source)
        for path in Path(source).glob("tokenizer*"):
            path.unlink()
        model = recipe.export(Path(source), out, [[ids, torch.ones_like(ids)] for ids in calibration])
        logits = model.float()(tokens).logits
    save_file({"tokens": tokens, "logits": logits, "unquantized": unquantized}, out / EXPECTED_FILE)


def compare(folder, backend):
    """Errors are each position's largest."""
    from ascend_llm import LLM, CheckpointError

    expected = load_file(folder / EXPECTED_FILE)
    try:
        llm = LLM(folder, backend=backend, dtype="float32", skip_tokenizer_init=True)
    except CheckpointError as error:
        return f"refused: {error}"
    ours, theirs, unquantized = llm.forward(expected["tokens"]), expected["logits"], expected["unquantized"]
    pairs = {
        "ours-theirs": ours - theirs,
        "ours-float": ours - unquantized,
        "theirs-float": theirs - unquantized,
    }
    errors = {name: difference.abs().amax(-1) for name, difference in pairs.items()}
    figures = "  ".join(f"{name} median {e.median():.1e} max {e.max():.1e}" for name, e in errors.items())
    return f"{(errors['ours-theirs'] < 1e-5).float().mean():4.0%} within 1e-5  {figures}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["export", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"By default all: {', '.join(RECIPES)}")
    parser.add_argument("--backend", default="reference")
    arguments = parser.parse_args()
    for name in arguments.names or RECIPES:
        folder = arguments.folder / name
        if arguments.action == "export":
            export(RECIPES[name], folder)
        elif (folder / EXPECTED_FILE).exists():
            print(f"{name:24}{compare(folder, arguments.backend)}")


if __name__ == "__main__":
    main()
