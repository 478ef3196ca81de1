"""A projection's weights on the host, between a checkpoint and a backend: a float tensor, or quantised."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

FLOAT = "float"


class QuantizedWeight(ABC):
    """Stands for a float matrix [out, in]."""

    @property
    @abstractmethod
    def format(self) -> str:
        """The name under which backends list their kernels for it."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @abstractmethod
    def dequantized(self) -> Tensor:
        """Returns float32 [out, in]."""

    def product(self, x: Tensor) -> Tensor:
        """What a kernel must compute: [rows, in] to float32 [rows, out]. Some formats also round x."""
        return x.float() @ self.dequantized().T

    def __len__(self) -> int:
        return self.shape[0]


Weight = Tensor | QuantizedWeight


def format_of(weight: Weight) -> str:
    return FLOAT if isinstance(weight, Tensor) else weight.format


def as_float(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantized()
