"""The kernels against the vendor's shape functions, and calls against other releases' schemas."""

import pytest
import torch
import torch_npu
from npu_sim import build, kernels, oldest_schema_problems, planted, record, releases


def half(*shape):
    return torch.rand(shape).half()


def ints(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)


PAGES = half(2, 128, 128)
ATTENTION = {"input_layout": "BSND", "block_table": ints(2, 1), "block_size": 128, "num_key_value_heads": 1}
ROUTING = {
    "expert_num": 6,
    "active_expert_range": [0, 6],
    "expert_tokens_num_type": 1,
    "expert_tokens_num_flag": True,
}
GROUPS = {"group_list": torch.tensor([1, 2]), "split_item": 2, "group_type": 0, "group_list_type": 1}
ROWS, STACK, ENDS = ints(3, 16).char(), ints(2, 16, 64).char(), torch.tensor([1, 3])
QKV, STATE = torch.rand(3, 2, 1, 128).bfloat16().unbind(), torch.rand(2, 1, 128, 128).bfloat16()
DELTA = {"beta": torch.rand(2, 1).bfloat16(), "scale": 0.5, "actual_seq_lengths": torch.ones(2).int()}
LATENTS, ROTARY_KEYS = half(2, 128, 1, 512), half(2, 128, 1, 64)
SPARSE = {"block_table": ints(2, 1), "layout_query": "TND", "sparse_mode": 3}
SPARSE |= {"actual_seq_lengths_query": ints(2) + 1}
CALLS = {
    "npu_moe_gating_top_k": (
        (torch.rand(3, 8), 2),
        {"bias": torch.rand(8), "group_select_mode": 1, "norm_type": 1},
    ),
    "npu_kv_rmsnorm_rope_cache": (
        (half(2, 1, 1, 576), half(512), *half(2, 2, 1, 1, 64), torch.arange(2), ROTARY_KEYS, LATENTS),
        {"cache_mode": "PA"},
    ),
    "npu_lightning_indexer": (
        (half(2, 4, 128), half(2, 128, 1, 128), half(2, 4)),
        SPARSE | {"actual_seq_lengths_key": ints(2) + 9, "layout_key": "PA_BSND", "sparse_count": 8},
    ),
    "npu_sparse_flash_attention": (
        (half(2, 4, 512), LATENTS, LATENTS, ints(2, 1, 4), 0.1),
        SPARSE
        | {"actual_seq_lengths_kv": ints(2) + 9, "layout_kv": "PA_BSND", "attention_mode": 2}
        | {"query_rope": half(2, 4, 64), "key_rope": ROTARY_KEYS},
    ),
    "npu_chunk_gated_delta_rule": (QKV, DELTA | {"initial_state": STATE}),
    "npu_recurrent_gated_delta_rule": ((*QKV, STATE), DELTA | {"ssm_state_indices": ints(2)}),
    "npu_moe_gating_top_k_softmax": ((half(3, 4), None, 2), {}),
    "npu_moe_gating_top_k_softmax_v2": ((half(3, 4),), {"k": 2, "output_softmax": True}),
    "npu_moe_init_routing": ((half(3, 8), ints(3, 2), ints(3, 2), 3), {}),
    "npu_moe_compute_expert_tokens": ((ints(4), 4), {}),
    "npu_moe_init_routing_v2": ((half(3, 8), ints(3, 2)), ROUTING),
    "npu_grouped_matmul": (([half(3, 8)], [half(2, 8, 16)]), GROUPS),
    "npu_dynamic_quant": ((half(3, 8),), {}),
    "npu_quantize": ((half(3, 8), half(8), half(8), torch.qint8, -1, False), {}),
    "npu_quant_matmul": (
        (ints(3, 8).char(), ints(8, 16).char(), torch.rand(16)),
        {"pertoken_scale": torch.rand(3), "output_dtype": torch.float16},
    ),
    "npu_weight_quant_batchmatmul": ((half(3, 8), ints(8, 2), half(16)), {}),
    "npu_format_cast": ((half(3, 8), 29), {}),
    "npu_grouped_matmul_swiglu_quant": ((ROWS, STACK, ENDS, torch.rand(2, 64), torch.rand(3)), {}),
    "npu_grouped_matmul_swiglu_quant_v2": ((ROWS, [STACK], [torch.rand(2, 64)], torch.rand(3), ENDS), {}),
    "npu_add_rms_norm_dynamic_quant": ((half(3, 8), half(3, 8), half(8)), {"output_mask": [True, False]}),
    "npu_add_rms_norm_quant": ((half(3, 8), half(3, 8), half(8), torch.ones(8), ints(8)), {}),
    "npu_swiglu": ((half(3, 8),), {}),
    "npu_moe_token_unpermute": ((half(6, 8), ints(6), half(3, 2)), {}),
    "npu_moe_finalize_routing": ((half(6, 8), None, None, None, half(3, 2), ints(6), None, 2), {}),
    "npu_rms_norm": ((half(3, 2, 8), half(8)), {}),
    "npu_add_rms_norm": ((half(3, 8), half(3, 8), half(8)), {}),
    "npu_rotary_mul": ((half(3, 2, 8), half(3, 1, 8), half(3, 1, 8)), {}),
    "npu_apply_rotary_pos_emb": ((*(half(3, heads, 64) for heads in (2, 1, 1, 1)), "TND"), {}),
    "npu_scatter_pa_kv_cache": ((*half(2, 3, 2, 16), half(1, 2, 8, 16), half(1, 2, 8, 16), ints(3)), {}),
    "npu_scatter_nd_update": ((half(4, 8), ints(2, 1), half(2, 8)), {}),
    "npu_scatter_nd_update_": ((half(4, 8), ints(2, 1), half(2, 8)), {}),
    "npu_fused_infer_attention_score": (
        (half(2, 3, 2, 128), PAGES, PAGES),
        ATTENTION | {"num_heads": 2, "actual_seq_lengths_kv": [3, 4], "softmax_lse_flag": True},
    ),
    "npu_fused_infer_attention_score_v2": (
        (half(2, 3, 2, 128), PAGES, PAGES),
        ATTENTION | {"num_query_heads": 2, "actual_seq_kvlen": [3, 4]},
    ),
}


@pytest.fixture(autouse=True)
def _any_stack_counts_as_nz(monkeypatch):
    """Only shapes and schemas matter here."""
    monkeypatch.setattr(kernels.experts, "is_nz", lambda weight: True)


def on_npu(value):
    if isinstance(value, list):
        return [on_npu(item) for item in value]
    return value.npu() if isinstance(value, torch.Tensor) else value


def call(name, **more):
    args, kwargs = CALLS[name]
    return getattr(torch_npu, name)(*map(on_npu, args), **{k: on_npu(v) for k, v in kwargs.items()}, **more)


# The cast has no meta kernel. The norm's gives its unused outputs another shape than its adapter does.
@pytest.mark.parametrize(
    "name", sorted(kernels.KERNELS.keys() - {"npu_format_cast", "npu_add_rms_norm_dynamic_quant"})
)
def test_a_kernel_agrees_with_the_vendors_meta_kernel(name):
    op = getattr(torch.ops.npu, name).default

    def cpu_kernel(*args, **kwargs):
        if name == "npu_apply_rotary_pos_emb":  # its schema does not admit that it works in place
            args = (args[0].clone(), args[1].clone(), *args[2:])
        if name == "npu_kv_rmsnorm_rope_cache":  # nor does this one's
            args = (*args[:5], args[5].clone(), args[6].clone())
        return kernels.prepare(op._schema, args, kwargs)()

    with torch.library._scoped_library("npu", "IMPL") as library:
        library.impl(name, cpu_kernel, "CPU")
        torch.library.opcheck(op, *CALLS[name], test_utils=("test_schema", "test_faketensor"))


def test_the_oldest_release_lacks_six_operators_and_differs_in_one_default():
    with record() as seen:
        for name in CALLS:
            call(name)
    assert len(seen.calls) == len(CALLS)
    assert oldest_schema_problems(seen.calls) == [
        "npu_moe_init_routing_v2 defaults to quant_mode=0 in torch-npu 2.7.1: pass it",
        "torch-npu 2.7.1 has no npu_chunk_gated_delta_rule",
        "torch-npu 2.7.1 has no npu_grouped_matmul_swiglu_quant_v2",
        "torch-npu 2.7.1 has no npu_lightning_indexer",
        "torch-npu 2.7.1 has no npu_moe_gating_top_k_softmax_v2",
        "torch-npu 2.7.1 has no npu_recurrent_gated_delta_rule",
        "torch-npu 2.7.1 has no npu_sparse_flash_attention",
    ]


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_the_newest_release_has_the_schemas_that_are_simulated(name):
    """So any call that passes here fits that release too, with the same defaults."""
    packet = getattr(torch.ops.npu, name)
    simulated = {str(getattr(packet, overload)._schema) for overload in packet.overloads()}
    newest = releases._schemas(build.NEWEST_RELEASE)[name]
    assert simulated == {str(torch._C.parse_schema(f"npu::{text}")) for text in newest}


def test_newer_arguments_are_found_even_at_their_defaults():
    with record() as seen:
        call("npu_scatter_pa_kv_cache", cache_mode="PA_NZ")
        torch_npu.npu_rotary_mul(*map(on_npu, CALLS["npu_rotary_mul"][0]), "half", None)
    positional, keyword = oldest_schema_problems(seen.calls)
    assert "5 positional" in positional and "no argument cache_mode" in keyword


def test_the_oldest_schemas_can_be_enforced():
    key, cache, slots = half(1, 2, 16).npu(), torch.zeros(1, 8, 2, 16).half().npu(), ints(1).npu()
    with planted("oldest_schemas"):
        with pytest.raises(RuntimeError, match="no argument cache_mode"):
            torch_npu.npu_scatter_pa_kv_cache(key, key, cache, cache.clone(), slots, cache_mode="Norm")
        torch_npu.npu_scatter_pa_kv_cache(key, key, cache, cache.clone(), slots)
    assert torch.equal(cache[0, :1], key)
