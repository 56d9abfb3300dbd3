"""Sums and means of numbers that may be tensors, and reading them from their device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from fnhooks.base import arguments
from fnhooks.base.kinds import is_scalar


def is_number_or_text(value: Any) -> bool:
    return isinstance(value, str) or is_scalar(value)


def is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 4


def widened(value: Any) -> Any:
    """The value in a type that can hold a sum of such values."""
    if not isinstance(value, torch.Tensor):
        return value.item() if getattr(value, "itemsize", 4) < 4 else value
    return value.float() if is_half(value) else value.long() if value.itemsize < 4 else value


def double(value: Any, shape: tuple[int, ...] = ()) -> Any:
    """A scalar in the highest precision of its device, without reading it."""
    if not isinstance(value, torch.Tensor):
        return arguments.scalar(value)
    return value.reshape(shape).to(torch.float32 if value.is_mps else torch.float64)


def mean_or_last(values: list[Any]) -> Any:
    if len(values) > 1 and all(map(is_scalar, values)):
        return sum(map(widened, values)) / len(values)
    return values[-1]


def to_host(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values with each scalar as a Python number, in one read for each device."""
    result, by_device = dict(values), defaultdict(list)
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and is_scalar(value):
            by_device[value.device].append(name)
        elif is_scalar(value):
            result[name] = arguments.scalar(value)
    for names in by_device.values():
        stacked = torch.stack([double(values[name]) for name in names])
        result.update(zip(names, stacked.tolist(), strict=True))
    return result
