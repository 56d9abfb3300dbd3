"""Moving a batch to a device, whatever containers its tensors are in."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from fnhooks.engine import arguments
from fnhooks.engine.frozen import FrozenDict

T = TypeVar("T")
Device = torch.device | str | int


def to_device(batch: T, device: Device, *, non_blocking: bool = False) -> T:
    """A copy of the batch with every tensor in it on `device`.

    Args:
        batch: A tensor, or any nesting of mappings, sequences and dataclasses. Objects with a
            `to` method of their own are moved by that method.
        device: The device to move the tensors to.
        non_blocking: As for `Tensor.to`.

    Examples:
        >>> to_device({"x": [torch.ones(2)], "name": "a"}, "meta")
        {'x': [tensor(..., device='meta', size=(2,))], 'name': 'a'}
    """
    non_blocking = arguments.flag("non_blocking", non_blocking)
    moved: T = _move(batch, device, non_blocking)
    return moved


def to_device_async(batch: T, device: Device | None) -> T:
    """`to_device` without waiting for the copy, on devices where later work is sure to wait."""
    if device is None:
        return batch
    is_safe = torch.device(device).type not in ("cpu", "mps")
    return to_device(batch, device, non_blocking=is_safe)


def _move(value: Any, device: Device, non_blocking: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=non_blocking)

    if callable(getattr(value, "to", None)):  # A PackedSequence, or a tokenizer's output.
        if non_blocking and _takes_non_blocking(value.__class__):
            return value.to(device, non_blocking=True)
        return value.to(device)

    if isinstance(value, Mapping):
        is_writable = isinstance(value, MutableMapping) and not isinstance(value, FrozenDict)
        moved: Any = copy.copy(value) if is_writable else {}  # A copy keeps the mapping's class.
        for key, item in value.items():
            moved[key] = _move(item, device, non_blocking)
        return moved

    if isinstance(value, list | tuple | deque):
        items = (_move(item, device, non_blocking) for item in value)
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        if hasattr(value, "_make"):  # A named tuple.
            return value._make(items)
        return type(value)(items)

    if dataclasses.is_dataclass(type(value)):
        moved = copy.copy(value)
        for name, item in _attributes_to_move(moved).items():
            item = _move(item, device, non_blocking)
            object.__setattr__(moved, name, item)  # The dataclass may be frozen.
        return moved

    return value


def _attributes_to_move(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, and its other tensors, such as a mask that `__post_init__` has made.

    Any other attribute stays the same object, since all batches may share it, as a vocabulary.
    """
    stored = getattr(instance, "__dict__", {})
    attributes = {name: value for name, value in stored.items() if torch.is_tensor(value)}
    for field in dataclasses.fields(instance):
        if hasattr(instance, field.name):  # One with `init=False` may be unset.
            attributes[field.name] = getattr(instance, field.name)
    return attributes


@functools.cache
def _takes_non_blocking(kind: type) -> bool:
    if kind is PackedSequence:  # Its `to` takes `**kwargs`.
        return True
    to = getattr(kind, "to", None)
    return inspect.isfunction(to) and "non_blocking" in inspect.signature(to).parameters
