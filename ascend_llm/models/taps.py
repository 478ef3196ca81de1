"""Named points at which an observer sees, and may replace, the decoder's intermediates."""

from collections.abc import Callable

from torch import Tensor

# Called with a name such as "layers.7.moe.topk_idx". It returns a replacement of the same shape, dtype and
# device, or None. To keep the tensor it must copy it: a later operation may work in place.
Observer = Callable[[str, Tensor], Tensor | None]
Tap = Callable[[str, Tensor], Tensor]


def untapped(name: str, tensor: Tensor) -> Tensor:
    return tensor


def tap_for(observer: Observer | None, prefix: str = "") -> Tap:
    if observer is None:
        return untapped

    def tap(name: str, tensor: Tensor) -> Tensor:
        replacement = observer(prefix + name, tensor)
        return tensor if replacement is None else replacement

    return tap
