"""CPU kernels for the vendor's operators, written from its documents and test goldens."""

from npu_sim.kernels import (  # noqa: F401
    attention,
    combine,
    delta_rule,
    elementwise,
    experts,
    kv_write,
    latent,
    layouts,
    quantization,
    routing,
    weight_only,
)
from npu_sim.kernels.base import KERNELS, prepare, refuse_bfloat16

__all__ = ["KERNELS", "prepare", "refuse_bfloat16"]
