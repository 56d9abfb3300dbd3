"""Read-only containers, and `freeze`, which copies a value into them.

A `State` is immutable, so its metrics and its memory must not change after it is made: neither
through the state, nor through a list or a tensor that the caller still holds.

The containers are subclasses of the built-in ones and not proxies. That way they equal plain dicts
and lists, can be pickled, and are read at full speed.
"""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import torch

from fnhooks.engine import ranks

K = TypeVar("K")
V = TypeVar("V")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "a State is immutable; make a new one with state.record({...}), "
        "state.remember(key, value) or state.evolve(...)"
    )


class FrozenDict(dict[K, V]):
    """A dict that raises `TypeError` on any change."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[V]):
    """A list that raises `TypeError` on any change."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDeque(deque[V]):
    """A deque that raises `TypeError` on any change. Its copies are ordinary deques."""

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
    """A frozen copy of `mapping` in which `key` is set to `value`."""
    copied = FrozenDict(mapping)
    dict.__setitem__(copied, key, value)  # Nobody has seen it yet, and this saves a second copy.
    return copied


def freeze(value: Any, copy_arrays: bool = True) -> Any:
    """Copy plain data so that it holds no autograd graph and the caller can no longer change it.

    With `copy_arrays=False`, arrays and tensors of more than one element share their memory with
    the original. Objects of unknown types are returned as they are. The value must have passed
    `kinds.check_nesting`.
    """
    kind = type(value)
    if kind in _ALREADY_FROZEN:
        return value
    if isinstance(value, torch.Tensor):
        return _freeze_tensor(value, copy_arrays)
    if isinstance(value, Mapping):
        return FrozenDict({key: freeze(item, copy_arrays) for key, item in value.items()})
    if isinstance(value, list):
        return FrozenList([freeze(item, copy_arrays) for item in value])
    if isinstance(value, tuple):
        items = [freeze(item, copy_arrays) for item in value]
        is_named_tuple = hasattr(kind, "_make")
        return kind._make(items) if is_named_tuple else tuple(items)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, deque):
        return FrozenDeque([freeze(item, copy_arrays) for item in value], value.maxlen)
    if isinstance(value, bytearray):
        return bytes(value)
    if hasattr(value, "__array__") and (copy_arrays or getattr(value, "size", None) == 1):
        return copy.copy(value)
    return value


class Stacked(dict[str, Any]):
    """Values by name, of which some are views of a few vectors."""

    # Each vector, by the names of its elements.
    vectors: Mapping[tuple[str, ...], torch.Tensor] = FrozenDict()


def freeze_together(values: Mapping[str, Any]) -> Stacked:
    """`freeze` each value but copy no array. Numbers take one copy for each device and dtype."""
    names_by_kind = defaultdict(list)
    frozen = Stacked(values)
    for name, value in values.items():
        if type(value) is torch.Tensor and value.ndim == 0 and not value.is_sparse:
            names_by_kind[value.dtype, value.device].append(name)
        else:
            frozen[name] = freeze(value, copy_arrays=False)
    frozen.vectors = {}
    for names in names_by_kind.values():
        vector = torch.stack([values[name] for name in names]).detach()
        frozen.update(zip(names, vector.unbind(), strict=True))
        frozen.vectors[tuple(names)] = vector
    return frozen


def _freeze_tensor(tensor: Any, copy_arrays: bool) -> Any:
    is_dtensor = type(tensor) is not torch.Tensor and hasattr(tensor, "full_tensor")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.numel() != 1:
        return tensor.clone() if copy_arrays else tensor
    if is_dtensor:
        _check_can_gather(tensor)
        tensor = tensor.full_tensor()
    # A single number is always copied. It may be a parameter, or the output of a CUDA graph, and
    # the next step would overwrite those.
    return tensor.clone()


def _check_can_gather(dtensor: Any) -> None:
    is_replicated = all(placement.is_replicate() for placement in dtensor.placements)
    if ranks.world().alone and dtensor.device_mesh.size() > 1 and not is_replicated:
        raise RuntimeError(
            "a number that is computed from a sharded tensor needs all ranks to record it; leave "
            "main_process out"
        )
