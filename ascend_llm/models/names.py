"""What a checkpoint calls the tensors of the shared blocks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FusedExperts:
    router: str  # [experts, hidden_size]
    gate_up: str  # [experts, 2 * expert_size, hidden_size], gate rows first
    down: str  # [experts, hidden_size, expert_size]


@dataclass(frozen=True)
class MtpNames:
    """The modules of a multi-token prediction head. Its prefixes take the target's number of layers."""

    layer: str
    prefix: str  # of the rest
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True)
class TensorNames:
    """Module names, without ".weight" or ".bias". Those from `attention_norm` on follow a layer's prefix."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    fused_qkv: str | None = None  # in place of those three: all query rows, then key, then value
    output: str = "self_attn.o_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    ffn_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    expert_gate: str = "mlp.experts.{}.gate_proj"
    expert_up: str = "mlp.experts.{}.up_proj"
    expert_down: str = "mlp.experts.{}.down_proj"
    # Whole tensor names. The first form that a checkpoint has replaces the four names above.
    fused_experts: tuple[FusedExperts, ...] = ()
    shared_expert: str = "mlp.shared_expert.{}_proj"  # with gate, up or down
    shared_expert_gate: str = "mlp.shared_expert_gate"
    delta: str = "linear_attn."  # before the names of a gated delta layer's modules
    latent: str = "self_attn."  # and before those of latent attention
    norm_offset: float = 0.0  # the norms named here multiply by their stored weight plus this
    mtp: MtpNames | None = None
    # Beginnings of the tensors of parts that are not the decoder's, such as a vision tower.
    left_out: tuple[str, ...] = ()
    # Endings of stored buffers that do not change the result.
    harmless: tuple[str, ...] = ("rotary_emb.inv_freq",)
