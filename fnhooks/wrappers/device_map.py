"""Which device each tensor of a value is on, so that it can go back there from a file."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from toolz import get_in

from fnhooks.wrappers import tensors

DeviceMap: TypeAlias = list[
    tuple[tuple[Any, ...], str]
]  # The keys that lead there, and the device.


def of(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """The tensors that are not on the CPU. Shards are placed as they are read."""
    if isinstance(value, torch.Tensor):
        if not (value.is_cpu or value.is_meta or tensors.is_sharded(value)):
            yield path, str(value.device)
    elif isinstance(value, dict | list | tuple | deque):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in (int, float):
                yield from of(item, (*path, key))


def left_to_us(content: dict[str, Any]) -> DeviceMap:
    """Those of a checkpoint's models and optimizers that `load_state_dict` takes as they come."""
    found = of({field: content[field] for field in ("model", "optimizer", "extras")})
    return [
        (path, device)
        for path, device in found
        if "param_groups" in path or any(str(key).endswith("_extra_state") for key in path)
    ]


def restore(
    saved: dict[str, Any], placing: DeviceMap, then: Mapping[str, int], now: Mapping[str, int]
) -> None:
    """`then` and `now` give the run's own device of each kind. Without one, the CPU will do."""
    for path, name in placing:
        kind, _, index = name.partition(":")
        module, tensor = getattr(torch, kind, None), get_in(path, saved)
        if isinstance(tensor, torch.Tensor) and module and module.is_available():
            number = int(index or 0)
            if number == then.get(kind) or number >= module.device_count():
                number = now.get(kind, 0)
            _put(saved, path, tensor.to(torch.device(kind, number)))


def _put(holder: Any, path: tuple[Any, ...], value: Any) -> Any:
    key, *rest = path
    item = _put(holder[key], tuple(rest), value) if rest else value
    if isinstance(holder, tuple):
        return (*holder[:key], item, *holder[key + 1 :])
    holder[key] = item
    return holder
