"""The stages of a mixture-of-experts layer as checked functions, cut as Ascend's operators cut them.

T is the number of tokens, K the experts for each token, E the experts and H the hidden size. Routing sorts
the T*K (token, slot) pairs by expert, keeping token order within an expert. The **row index** is
token-major and used to gather: entry `t*K + k` holds the expanded row of token t's k-th expert.

Each function runs where its tensors are: CPU tensors in our extension, others in that device's backend.
Checking index values waits for the device, so the engine itself calls backends directly.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_llm.backends import extension, select
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.extension import shared_kernels
from ascend_llm.backends.interface import Backend
from ascend_llm.errors import InvalidInputError, check_integer

__all__ = [
    "forward_permutation",
    "grouped_matmul",
    "moe_finalize",
    "moe_gating_top_k_softmax",
    "moe_init_routing",
    "pack_mask",
    "stack_experts",
]

_FLOATS = tuple(select.DTYPES.values())
_INTEGERS = (torch.int32, torch.int64)
_MAX_EXPERTS = 10240  # the vendor's limit for routing


def moe_gating_top_k_softmax(logits: Tensor, k: int, *, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    """Takes the softmax of router logits [T, E] and keeps the k largest; ties go to the lower id.

    Returns weights [T, k] in the logits' dtype, heaviest first, and int32 expert ids [T, k]. The weights
    sum to 1 only with `renormalize`.
    """
    _check("logits", logits, _FLOATS, "T, E")
    k = check_integer("k", k, 1, logits.shape[1])
    backend = _backend_for(logits)
    weights, expert_ids = backend.gating(_activations(backend, logits), k, renormalize)
    return weights.to(logits.dtype), expert_ids


def moe_init_routing(x: Tensor, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each row of x [T, H] to its experts, given as ids [T, K].

    Returns the expanded rows [T*K, H], the int32 row index [T*K] and int64 rows for each expert [E]
    (counts, not running sums).
    """
    _check("x", x, _FLOATS, "T, H")
    _check("expert_ids", expert_ids, _INTEGERS, "T, K", like=x, T=len(x))
    num_experts = check_integer("num_experts", num_experts, 1, _MAX_EXPERTS)
    backend = _backend_for(x)
    ids = _indices("expert_ids", expert_ids, num_experts)
    expanded, row_index, counts = backend.init_routing(_activations(backend, x), ids, num_experts)
    return expanded.to(x.dtype), row_index, counts


def grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor, *, cumulative: bool = False) -> Tensor:
    """Multiplies the first counts[0] rows of x [M, in] by weight[0], the next counts[1] by weight[1], ...

    weight is [E, in, out], as `stack_experts` makes it. counts [E] may hold zeros and must sum to M; with
    `cumulative` it holds running sums instead. Returns [M, out], summed in float32.
    """
    _check("x", x, _FLOATS, "M, inputs")
    _check("weight", weight, (x.dtype,), "E, inputs, outputs", like=x, inputs=x.shape[1])
    _check("counts", counts, _INTEGERS, "E", like=x, E=len(weight))
    sizes = counts.cpu().long()
    if cumulative:
        sizes = sizes.diff(prepend=sizes.new_zeros(1))
    if sizes.min() < 0 or sizes.max() > len(x) or sizes.sum() != len(x):
        wanted = "rise to" if cumulative else "be non-negative and sum to"
        raise InvalidInputError(
            f"counts must {wanted} the {len(x)} rows of x, got {counts.tolist()}. "
            "Pass cumulative=True for running sums, and only for them."
        )
    backend = _backend_for(x)
    if not isinstance(backend, CpuBackend):
        return backend.grouped_matmul(_activations(backend, x), weight.detach(), sizes.to(x.device))
    # The kernels read their own layout, so the experts in use are repacked first.
    used = sizes.nonzero().flatten().tolist()
    packed = backend.load_experts(len(used), ([weight.detach()[expert].T] for expert in used))
    return backend.grouped_matmul(_activations(backend, x), packed, sizes[used]).to(x.dtype)


def moe_finalize(rows: Tensor, row_index: Tensor, weights: Tensor) -> Tensor:
    """Returns [T, H] with `out[t] = sum over k of weights[t, k] * rows[row_index[t*K + k]]`, in float32 sums.

    rows is [T*K, H] and weights [T, K]. The index comes from `moe_init_routing`, or from
    `forward_permutation` for a manual finalize that does not trust the routing.
    """
    _check("weights", weights, _FLOATS, "T, K")
    _check("rows", rows, _FLOATS, "TK, H", like=weights, TK=weights.numel())
    _check("row_index", row_index, _INTEGERS, "TK", like=weights, TK=weights.numel())
    backend = _backend_for(rows)
    index = _indices("row_index", row_index, len(rows))
    return backend.finalize(_activations(backend, rows), index, _activations(backend, weights)).to(rows.dtype)


def forward_permutation(expert_ids: Tensor) -> Tensor:
    """Returns the int32 row index [T*K] from the expert ids [T, K] alone: a stable sort's inverse."""
    _check("expert_ids", expert_ids, _INTEGERS, "T, K")
    ids = _indices("expert_ids", expert_ids, _MAX_EXPERTS).cpu().flatten()
    row_index, counts = torch.empty_like(ids), torch.empty(_MAX_EXPERTS, dtype=torch.int64)
    shared_kernels().forward_permutation(ids.numpy(), row_index.numpy(), counts.numpy())
    return row_index.to(expert_ids.device)


def stack_experts(weights: Sequence[Tensor] | Tensor) -> Tensor:
    """Turns E matrices [out, in], as checkpoints store them, into one contiguous [E, in, out]."""
    is_list = isinstance(weights, Sequence) or (isinstance(weights, Tensor) and weights.ndim == 3)
    if not is_list or not len(weights):
        raise InvalidInputError("weights must be a non-empty list of [out, in] tensors, or one [E, out, in].")
    first = weights[0]
    _check("weights[0]", first, _FLOATS, "outputs, inputs")
    for expert, weight in enumerate(weights):
        sizes = {"outputs": first.shape[0], "inputs": first.shape[1]}
        _check(f"weights[{expert}]", weight, (first.dtype,), "outputs, inputs", like=first, **sizes)
    experts = ([weight.detach().cpu()] for weight in weights)
    return extension.stack_experts(len(weights), experts, first.dtype).to(first.device)


def pack_mask(mask: Tensor, words: int | None = None) -> Tensor:
    """Packs a bool mask [..., rows, columns] into int32 [..., rows, words].

    Column j is bit `j % 32` of word `j // 32`, so column 31 makes its word negative. `words` defaults to
    the fewest that hold the columns.
    """
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.ndim < 2:
        raise InvalidInputError(f"mask must be a bool tensor [..., rows, columns], got {_describe(mask)}.")
    fewest = (mask.shape[-1] + 31) // 32
    words = fewest if words is None else check_integer("words", words, fewest)
    rows = mask.cpu().flatten(0, -2).contiguous()
    packed = torch.empty(len(rows), words, dtype=torch.int32)
    shared_kernels().pack_mask(rows.numpy(), packed.numpy())
    return packed.view(*mask.shape[:-1], words).to(mask.device)


def _backend_for(tensor: Tensor) -> Backend:
    return _backend_on(tensor.device, tensor.dtype)


@functools.cache
def _backend_on(device: torch.device, dtype: torch.dtype) -> Backend:
    return select.create_backend(*select.resolve("auto", device), dtype)


def _activations(backend: Backend, tensor: Tensor) -> Tensor:
    return tensor.detach().to(backend.activation_dtype).contiguous()


def _indices(name: str, tensor: Tensor, end: int) -> Tensor:
    low, high = map(int, tensor.cpu().aminmax())
    if low < 0 or high >= end:
        raise InvalidInputError(f"{name} must lie in [0, {end}), but holds {low if low < 0 else high}.")
    return tensor.int().contiguous()


def _check(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    axes: str,
    like: Tensor | None = None,
    **sizes: int,
) -> None:
    wanted = [sizes.get(axis, axis) for axis in axes.split(", ")]
    if (
        not isinstance(tensor, Tensor)
        or tensor.dtype not in dtypes
        or tensor.ndim != len(wanted)
        or not tensor.numel()
        or any(isinstance(size, int) and size != got for size, got in zip(wanted, tensor.shape, strict=True))
    ):
        kinds = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        shape = ", ".join(map(str, wanted))
        raise InvalidInputError(
            f"{name} must be a non-empty {kinds} tensor [{shape}], got {_describe(tensor)}."
        )
    if like is not None and tensor.device != like.device:
        raise InvalidInputError(f"{name} is on {tensor.device}; move it to {like.device}, with the others.")


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return type(value).__name__
