"""Moving batches to a device."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from fnhooks.base import arguments
from fnhooks.base.frozen import FrozenDict

T = TypeVar("T")
Device = torch.device | str | int


def to_device(batch: T, device: Device, *, non_blocking: bool = False) -> T:
    """A copy of the batch with every tensor in it on `device`.

    Args:
        batch: A tensor, or any nesting of mappings, sequences and dataclasses. Objects with a
            `to` method of their own are moved by that.
        device: Where to.
        non_blocking: As for `Tensor.to`.

    Examples:
        >>> to_device({"x": [torch.ones(2)], "name": "a"}, "meta")
        {'x': [tensor(..., device='meta', size=(2,))], 'name': 'a'}
    """

    non_blocking = arguments.flag("non_blocking", non_blocking)

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=non_blocking)
        if callable(getattr(value, "to", None)):  # A PackedSequence, or a tokenizer's output.
            can = non_blocking and _takes_non_blocking(value.__class__)
            return value.to(device, non_blocking=True) if can else value.to(device)
        if isinstance(value, Mapping):
            writable = isinstance(value, MutableMapping) and not isinstance(value, FrozenDict)
            moved: Any = copy.copy(value) if writable else {}
            for key, item in value.items():
                moved[key] = move(item)
            return moved
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(move, value))
        if isinstance(value, deque):
            return deque(map(move, value), value.maxlen)
        if fields := getattr(value, "__dataclass_fields__", None):
            value = copy.copy(value)
            for name in fields:
                object.__setattr__(value, name, move(getattr(value, name)))
        return value

    return move(batch)  # type: ignore[no-any-return]


def to_device_async(batch: T, device: Device | None) -> T:
    """`to_device` that does not wait, where later work on the device is sure to."""
    if device is None:
        return batch
    return to_device(batch, device, non_blocking=torch.device(device).type not in ("cpu", "mps"))


@functools.cache
def _takes_non_blocking(kind: type) -> bool:
    to = getattr(kind, "to", None)
    named = inspect.isfunction(to) and "non_blocking" in inspect.signature(to).parameters
    return named or kind is PackedSequence
