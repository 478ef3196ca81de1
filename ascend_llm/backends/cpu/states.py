"""Recurrent states in the layout that csrc/kernels/kernels.h describes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ascend_llm import _C
from ascend_llm.backends.cpu.memory import HUGE_PAGE, as_array, map_zeros
from ascend_llm.backends.shapes import DeltaShape


class StripStates(NamedTuple):
    """One layer's. A state is cut into strips of columns, each of which stays in a core's first cache."""

    windows: NDArray[np.float32]
    logged_inputs: NDArray[np.float32]
    states: NDArray[np.float32]
    logged_keys: NDArray[np.float32]
    logged_updates: NDArray[np.float32]
    logged_decays: NDArray[np.float32]

    @classmethod
    def of(cls, shape: DeltaShape, slots: int, log_rows: int) -> "StripStates":
        strips = shape.value_heads * math.ceil(shape.value_size / _C.STRIP_WIDTH)
        return cls(
            _zeros(slots, shape.conv_width - 1, shape.channels),
            _zeros(log_rows, shape.channels),
            _zeros(slots, strips, shape.key_size, _C.STRIP_WIDTH),
            _zeros(log_rows, shape.key_heads, shape.key_size),
            _zeros(log_rows, strips, _C.STRIP_WIDTH),
            _zeros(log_rows, shape.value_heads),
        )


def _zeros(count: int, *shape: int) -> NDArray[np.float32]:
    """An entry takes memory only once it is used, and a small one must not take a huge page."""
    each = 4 * math.prod(shape)
    return as_array(map_zeros(count * each, huge_pages=each >= HUGE_PAGE), (count, *shape), torch.float32)
