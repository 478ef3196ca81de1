"""Spreads the layers over several devices, which then run one after another in one process."""

import itertools
from collections.abc import Mapping
from fractions import Fraction

from ascend_llm.errors import InvalidInputError, check_integer, quote


def assign_layers(device_map: Mapping[str, int], layers: int) -> list[str]:
    """fastllm's rule: with the devices in the order of their names, layer i (from 1) goes to the first one
    at which the running share reaches i / layers."""
    check_device_map(device_map)
    names = sorted(device_map)
    running = list(itertools.accumulate(device_map[name] for name in names))
    return [
        next(
            name
            for name, end in zip(names, running, strict=True)
            if Fraction(end, running[-1]) >= Fraction(i, layers)
        )
        for i in range(1, layers + 1)
    ]


def check_device_map(device_map: object) -> None:
    if not isinstance(device_map, Mapping) or not all(isinstance(name, str) for name in device_map):
        raise InvalidInputError(f'device_map must be like {{"npu:0": 3, "cpu": 1}}, got {quote(device_map)}.')
    if not sum(check_integer(f"The share of {name}", share, 0) for name, share in device_map.items()):
        raise InvalidInputError("device_map gives no device a share. Give one a share above 0.")
