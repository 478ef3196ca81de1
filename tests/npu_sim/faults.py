"""The planted faults that NPU_SIM_FAULTS names."""

from __future__ import annotations

import os
import signal
import threading

VARIABLE = "NPU_SIM_FAULTS"
_PLAIN = (
    "mask_past_512",
    "quantizers_truncate",
    "no_integer_bias",
    "unsorted_scales",
    "split_kv_unweighted",
    "cast_keeps_nd",
    "norms_drop_beta",
    "offsets_ignored",
    "nibbles_reversed",
    "decay_clamped",
    "key_rope_ignored",
    "store_pairs_halves",
    "indexer_without_relu",
    "bias_in_weights",
    "capture_fails",
    "replay_ignores_update",
    "replay_wrong",
    "replay_hangs",
    "late_update_ignored",
    "late_update_hangs",
    "sampler_not_captured",
    "sampler_replays_wrongly",
    "oldest_schemas",
    "aiv_hangs",
    "aiv_hangs_beside_attention",
    "all_gather_wrong",
)
_PER_OPERATOR = ("missing", "raises", "kills", "hangs", "wrong", "slot_major")
_COMBINES = ("npu_moe_token_unpermute", "npu_moe_finalize_routing")

#: Entries as written, such as "mask_past_512" and "raises:npu_swiglu".
active: set[str] = set()


def load() -> None:
    entries = {entry.strip() for entry in os.environ.get(VARIABLE, "").split(",")} - {""}
    if "slot_major" in entries:
        entries = entries - {"slot_major"} | {f"slot_major:{name}" for name in _COMBINES}
    for entry in entries:
        kind, _, operator = entry.partition(":")
        if kind not in (_PER_OPERATOR if operator else _PLAIN):
            known = ", ".join([*_PLAIN, *(f"{name}:OPERATOR" for name in _PER_OPERATOR)])
            raise ValueError(f"{VARIABLE} has an unknown fault {entry!r}. The faults are {known}.")
        if kind == "slot_major" and operator not in _COMBINES:
            raise ValueError(f"{VARIABLE}: slot_major applies to {' and '.join(_COMBINES)}, not {operator}.")
    active.clear()
    active.update(entries)


def named_operators() -> set[str]:
    return {entry.partition(":")[2] for entry in active} - {""}


def missing_operators() -> set[str]:
    return {name for name in named_operators() if f"missing:{name}" in active}


def strike(operator: str) -> None:
    """Raises, ends the process or never returns, if such a fault is planted on the operator."""
    if f"raises:{operator}" in active:
        raise RuntimeError(f"{operator} failed, error code is 561103 (planted by the simulated NPU)")
    if f"kills:{operator}" in active:
        os.kill(os.getpid(), signal.SIGKILL)  # unlike an abort, leaves no core file behind
    if f"hangs:{operator}" in active:
        threading.Event().wait()
