"""Named tensors that the host fills, and that reach a device in one copy."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

InputSpecs = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]  # int32 or float32, and a shape
ALIGNMENT = 128  # numbers; device operators like aligned inputs


class DeviceInputs:
    """The tensors keep their addresses, so a recorded step can read them. On the CPU they are the arrays."""

    def __init__(self, specs: InputSpecs, device: torch.device) -> None:
        spans, end = {}, 0
        for name, (_, shape) in specs.items():
            spans[name] = slice(end, end + math.prod(shape))
            end = math.ceil(spans[name].stop / ALIGNMENT) * ALIGNMENT
        self._staged = self._uploaded = torch.zeros(end, dtype=torch.int32, device="cpu")
        if device.type != "cpu":
            self._uploaded = torch.empty_like(self._staged, device=device)
        staged = self._staged.numpy()
        arrays = {torch.int32: staged, torch.float32: staged.view(np.float32)}
        tensors = {torch.int32: self._uploaded, torch.float32: self._uploaded.view(torch.float32)}
        self.host: dict[str, NDArray[Any]] = {}
        self.tensors: dict[str, Tensor] = {}
        for name, (dtype, shape) in specs.items():
            self.host[name] = arrays[dtype][spans[name]].reshape(shape)
            self.tensors[name] = tensors[dtype][spans[name]].view(shape)

    def upload(self) -> None:
        if self._uploaded is not self._staged:
            self._uploaded.copy_(self._staged)
