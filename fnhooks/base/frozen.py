"""Containers that refuse writes, and the copying that keeps an old state unchanged."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import torch

K = TypeVar("K")
V = TypeVar("V")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "a State is immutable; make a new one with state.record({...}), "
        "state.remember(key, value) or state.evolve(...)"
    )


# Subclasses rather than proxies: they equal plain dicts and lists, pickle, and read at full speed.
class FrozenDict(dict[K, V]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[V]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDeque(deque[V]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = appendleft = clear = extend = extendleft = insert = _refuse
    pop = popleft = remove = reverse = rotate = _refuse

    def copy(self) -> deque[V]:  # type: ignore[override]
        return deque(self, self.maxlen)

    __copy__ = copy  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> deque[V]:
        return copy.deepcopy(self.copy(), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDeque, (list(self), self.maxlen)


_ALREADY_FROZEN = frozenset({int, float, bool, str, type(None), FrozenDict, FrozenList})


def with_item(mapping: Mapping[K, V], key: K, value: V) -> FrozenDict[K, V]:
    """A frozen copy with one more item, at the cost of one copy."""
    dict.__setitem__(copied := FrozenDict(mapping), key, value)
    return copied


def freeze(value: Any, copy_arrays: bool = True) -> Any:
    """A copy of plain data that holds no graph and that the caller can no longer change.

    Without `copy_arrays`, tensors and arrays of more than one element share their storage.
    """
    kind = type(value)
    if kind in _ALREADY_FROZEN:
        return value
    if isinstance(value, torch.Tensor):
        value = value.detach() if value.requires_grad else value
        if kind is not torch.Tensor and hasattr(value, "full_tensor") and value.numel() == 1:
            value = value.full_tensor()  # A number on a mesh.
        # One element is copied always: a parameter or a CUDA graph writes to it again.
        return value.clone() if copy_arrays or value.numel() == 1 else value
    if isinstance(value, Mapping):
        return FrozenDict({key: freeze(item, copy_arrays) for key, item in value.items()})
    if isinstance(value, list):
        return FrozenList([freeze(item, copy_arrays) for item in value])
    if isinstance(value, tuple):
        items = [freeze(item, copy_arrays) for item in value]
        return kind._make(items) if hasattr(kind, "_make") else tuple(items)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, deque):
        return FrozenDeque([freeze(item, copy_arrays) for item in value], value.maxlen)
    if isinstance(value, bytearray):
        return bytes(value)
    if copy_arrays and hasattr(value, "__array__"):
        return copy.copy(value)
    return value
