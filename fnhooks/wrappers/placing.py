"""Which device each tensor of a value is on, so that it can go back there from a file."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from toolz import get_in

from fnhooks.wrappers import tensors

Placing: TypeAlias = list[tuple[tuple[Any, ...], str]]  # The keys that lead there, and the device.


def of(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """The tensors that are not on the CPU. Shards are placed as they are read."""
    if isinstance(value, torch.Tensor):
        if not (value.is_cpu or value.is_meta or tensors.is_sharded(value)):
            yield path, str(value.device)
    elif isinstance(value, dict | list | tuple | deque):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in (int, float):
                yield from of(item, (*path, key))


def restore(
    saved: dict[str, Any], placing: Placing, then: Mapping[str, int], now: Mapping[str, int]
) -> None:
    """`then` and `now` give the run's own device of each kind. Without one, the CPU will do."""
    for path, name in placing:
        device, tensor = torch.device(name), get_in(path, saved)
        module = getattr(torch, device.type, None)
        if isinstance(tensor, torch.Tensor) and module and module.is_available():
            moved = device.index == then.get(device.type) or device.index >= module.device_count()
            index = now.get(device.type, 0) if moved else device.index
            _put(saved, path, tensor.to(torch.device(device.type, index)))


def _put(holder: Any, path: tuple[Any, ...], value: Any) -> Any:
    key, *rest = path
    item = _put(holder[key], tuple(rest), value) if rest else value
    if isinstance(holder, tuple):
        return (*holder[:key], item, *holder[key + 1 :])
    holder[key] = item
    return holder
