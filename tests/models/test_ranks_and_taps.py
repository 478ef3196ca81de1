"""The decoder's two seams: weights sliced for a rank, and observers of its intermediates."""

import pytest
import torch

from ascend_llm import InvalidInputError
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.cache import Cache
from ascend_llm.runtime.runners import EagerRunner
from ascend_llm.runtime.steps import Segment, build_step
from tests.conftest import TARGETS
from tests.tiny import random_prompt, write_tiny

TOKENS = random_prompt(11)["prompt_token_ids"]
on_the_host = pytest.mark.parametrize("host", TARGETS["cpu"], ids=lambda target: target.name)


def run(folder, host, replacements=None):
    """Returns every tap of one prefill, as it was before any replacement."""
    stored, backend, taps = StoredModel(ModelSource.find(folder)), host.backend(), {}
    stored.check()
    decoder = Decoder(stored, backend)

    def observe(name, tensor):
        taps[name] = tensor.clone()
        return replacements[name].clone() if name in (replacements or {}) else None

    segment = Segment(TOKENS, 0, [0], stored.config.rope_for(len(TOKENS)), len(TOKENS))
    step = build_step([segment], backend.page_size, backend.device)
    taps["returned"] = decoder.forward({backend: step}, Cache(decoder.layers, 1).tensors, observe)
    taps["unobserved"] = EagerRunner(decoder, 1).run([segment])
    return taps


def test_qwen3_235b_splits_as_usual():
    assert [Rank(index, 8).heads(4)[0] for index in range(8)] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert (Rank(3, 16).heads(64), Rank(3, 16).share(1536)) == (range(12, 16), slice(288, 384))


def test_an_impossible_split_lists_the_possible_ones(tiny_moe):
    with pytest.raises(InvalidInputError, match=r"over 3 ranks\. Use one of \[1, 2, 4\]"):
        StoredModel(ModelSource.find(tiny_moe[0]), Rank(0, 3)).check()


@on_the_host
def test_taps_hold_what_transformers_modules_give(host, tiny_moe):
    folder, model = tiny_moe
    modules = {"embed": "model.embed_tokens", "final_norm": "model.norm", "logits": "lm_head"} | {
        f"layers.1.{tap}": f"model.layers.1.{module}"
        for tap, module in {
            "attn_norm": "input_layernorm",
            "attn.q": "self_attn.q_proj",
            "attn.k_norm": "self_attn.k_norm",
            "attn.v": "self_attn.v_proj",
            "attn.out": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "moe.out": "mlp",
        }.items()
    }
    expected = {}
    hooks = [
        model.get_submodule(module).register_forward_hook(
            lambda _, i, out, tap=tap: expected.update({tap: out})
        )
        for tap, module in modules.items()
    ]
    with torch.no_grad():
        model(torch.tensor([TOKENS]))
    for hook in hooks:
        hook.remove()
    taps = run(folder, host)
    for name in modules:
        torch.testing.assert_close(taps[name].flatten(), expected[name].flatten(), atol=1e-4, rtol=0)
    assert torch.equal(taps["returned"], taps["unobserved"])
    assert (taps["layers.1.moe.counts"] == 0).any()  # empty experts were part of it


@on_the_host
def test_a_replacement_at_any_tap_reaches_the_logits(host, tmp_path):
    write_tiny(tmp_path, mlp_only_layers=[0])
    plain = run(tmp_path, host)
    for name in plain.keys() - {"returned", "unobserved"}:
        changed = run(tmp_path, host, replacements={name: plain[name].roll(1, 0)})
        assert (changed["returned"] - plain["returned"]).abs().max() > 1e-3, name
