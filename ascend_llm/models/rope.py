"""Rotary position embeddings: frequencies from a config, and their angles on the host."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ascend_llm.checkpoint.fields import Fields

TABLE_BLOCK = 256
KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


class Rope:
    def __init__(
        self, frequencies: NDArray[np.floating], magnitude: float = 1.0, kind: str | None = None
    ) -> None:
        self.kind = kind  # one of KINDS, or None in a family whose config offers no choice
        self.frequencies = frequencies.astype(np.float32)  # [rotary_size / 2]
        self.magnitude = magnitude
        self._table = np.empty((2, 0, len(frequencies)), np.float32)

    def cos_sin(self, positions: list[int]) -> NDArray[np.float32]:
        """Returns [2, positions, rotary_size / 2]. From a table, so a position always has the same bits."""
        known, needed = self._table.shape[1], max(positions) + 1
        if needed > known:
            size = math.ceil(max(needed, 1.5 * known) / TABLE_BLOCK) * TABLE_BLOCK
            # Models were trained with the angle rounded to float32.
            angles = (np.arange(known, size, dtype=np.float32)[:, None] * self.frequencies).astype(np.float64)
            rows = np.stack([np.cos(angles), np.sin(angles)]) * self.magnitude
            self._table = np.concatenate([self._table, rows.astype(np.float32)], 1)
        return self._table.take(positions, 1)

    def query_scale(self, positions: list[int]) -> NDArray[np.float32] | None:
        """A factor on each rotated query, for families that have one."""
        return None


def base_frequencies(base: float, head_size: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, head_size, 2, dtype=np.float64) / head_size)


def read_rope(
    config: Fields, head_size: int, max_positions: int, default_share: float | None = None
) -> tuple[Rope, int]:
    """Also returns the number of positions, which scaling extends.

    `default_share` is given for a family whose RoPE may span only a share of each head.
    """
    fields = _rope_fields(config)
    kind = fields.text("rope_type", default="default")
    base = fields.number("rope_theta", default=config.number("rope_theta", default=10000.0))
    share = config.number("partial_rotary_factor", default=default_share or 1.0)
    share = fields.number("partial_rotary_factor", default=share)
    size = int(head_size * share)
    if kind not in KINDS:
        raise config.error(f"the RoPE type {kind!r} is not supported, only {', '.join(KINDS)}.")
    if base <= 1:
        raise config.error(f"rope_theta must be above 1, got {base}.")
    if share != 1 and default_share is None:
        raise config.error("partial_rotary_factor is not supported: RoPE must span the whole head.")
    if size % 2 or not 0 < size <= head_size:
        raise config.error(
            f"partial_rotary_factor ({share}) must leave RoPE an even part of the head size ({head_size})."
        )
    frequencies = base_frequencies(base, size)
    if kind in ("default", "dynamic"):  # dynamic scaling changes nothing within max_positions
        return Rope(frequencies, kind=kind), max_positions

    # As in transformers, a length at the top of the config outranks the one among the RoPE settings.
    trained = fields.integer("original_max_position_embeddings", default=max_positions)
    trained = config.integer("original_max_position_embeddings", default=trained)
    factor = fields.number("factor", default=max_positions / trained if kind == "yarn" else None)
    magnitude = 1.0
    slowed: NDArray[np.float64]  # for each frequency, the share that is divided by the factor
    if kind == "linear":
        slowed = np.ones_like(frequencies)
    elif kind == "llama3":
        low, high = fields.number("low_freq_factor"), fields.number("high_freq_factor")
        turns = trained * frequencies / (2 * math.pi)
        slowed = 1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    else:
        slowed, magnitude = _yarn(fields, base, size, trained, factor)
    # Llama 3 states the length that its scaling reaches, and its factor is not the ratio of the two lengths.
    if kind != "llama3" or max_positions <= trained:
        max_positions = max(max_positions, int(trained * factor))
    return Rope(frequencies * (1 - slowed + slowed / factor), magnitude, kind), max_positions


def yarn_score_factor(config: Fields) -> float:
    """What latent attention multiplies its scores by, also those of the part that RoPE does not turn."""
    fields = _rope_fields(config)
    if fields.text("rope_type", default="default") == "default":
        return 1.0
    weight = fields.number("mscale_all_dim", default=0.0, allow_zero=True)
    return _yarn_magnitude(fields.number("factor"), weight) ** 2 if weight else 1.0


def _yarn_magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _rope_fields(config: Fields) -> Fields:
    """People add `rope_scaling` by hand, also to files that already have `rope_parameters`."""
    values: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling"):
        section = _for_all_layers(config, config.section(key))
        values |= section.values
        if section.has("rope_type") or section.has("type"):
            values["rope_type"] = section.text("rope_type", "type")
        elif values.get("rope_type") in (None, "default") and section.number("factor", default=1.0) != 1:
            raise config.error(f'{key} has a factor but no type. Add one, such as "rope_type": "yarn".')
    return Fields(values, config.origin)


def _for_all_layers(config: Fields, section: Fields) -> Fields:
    """Settings may be listed by layer type. Those of a type that no layer has do not matter."""
    if not any(isinstance(value, dict) for value in section.values.values()):
        return section
    rotating = [kind for kind in config.texts("layer_types") if kind != "linear_attention"]
    first, *others = rotating or ["full_attention"]
    settings = section.section(first)
    if not settings.values or any(section.values.get(other) != settings.values for other in others):
        raise config.error("the layers have different RoPE settings, or none. Give one set for all layers.")
    return settings


def _yarn(
    fields: Fields, base: float, head_size: int, trained: int, factor: float
) -> tuple[NDArray[np.float64], float]:
    """Returns the share of each frequency that is slowed, and the factor on cos and sin."""

    def setting(key: str) -> float:
        return fields.number(key, default=0.0, allow_zero=True)  # transformers reads 0 as not given

    def index_that_turns(times: float) -> float:
        return head_size * math.log(trained / (2 * math.pi * times)) / (2 * math.log(base))

    low = index_that_turns(setting("beta_fast") or 32)
    high = index_that_turns(setting("beta_slow") or 1)
    if fields.flag("truncate", default=True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    slowed = np.clip((np.arange(head_size // 2) - low) / (high - low or 0.001), 0, 1)
    own, shared = setting("mscale"), setting("mscale_all_dim")
    usual = (
        _yarn_magnitude(factor, own) / _yarn_magnitude(factor, shared)
        if own and shared
        else _yarn_magnitude(factor, 1)
    )
    return slowed, fields.number("attention_factor", default=usual)
