"""Tell apart the kinds of value that users give us, and look inside nested ones such as batches.

`leaves` opens only dataclasses, dicts, lists, tuples and deques. Any other container counts as a
leaf, since it might load its items from files when they are read.

What enters a state passes `check_nesting`, so other code may recurse into it with no guard.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import sys
from collections import UserDict, deque
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fnhooks.engine import arguments


def by_name(one_or_many: Any) -> Mapping[str, Any]:
    """`state.model` or `state.optimizer` as a mapping by name. A single one has the name ""."""
    if isinstance(one_or_many, dict):  # `State` has turned any other mapping into a dict.
        return one_or_many
    if one_or_many is None:
        return {}
    return {"": one_or_many}


def modules_by_name(one_or_many: Any) -> dict[str, nn.Module]:
    """Like `by_name`, but only the models that are torch modules."""
    models = by_name(one_or_many)
    return {name: model for name, model in models.items() if isinstance(model, nn.Module)}


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_optimizer(value: Any) -> bool:
    """True too for a wrapper around one, which need not be a `torch.optim.Optimizer`."""
    return hasattr(value, "param_groups")


def is_generator(value: Any) -> bool:
    """Whether `value` is a random number generator of torch, NumPy or `random`."""
    kind = type(value)  # `isinstance` would raise on a weak proxy whose object has died.
    if kind is random.Random or torch.Generator in kind.__mro__:
        return True
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is None:
        return False
    return issubclass(kind, numpy_random.Generator | numpy_random.RandomState)


def is_scalar(value: Any) -> bool:
    """Whether `value` is one real number. A tensor is not read, so no device is waited for."""
    if isinstance(value, (float, int)):
        return True
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.dtype.is_complex
    return arguments.as_scalar(value) is not None


def are_equal(left: object, right: object) -> bool:
    """`==`, for values that may hold tensors or arrays. Two of those count as different."""
    try:
        return bool(left == right)
    except (RuntimeError, ValueError):
        return False


_NUMBERS = {type(None), bool, int, float, complex}
ATOMS = _NUMBERS | {str, bytes}
_USUAL_LEAVES = ATOMS | {torch.Tensor}
_BYTES_PER_ITEM = 32
_SAVABLE_NUMPY_DTYPES = "?bhilqBHILQefd"  # Bool, the integers, and floats of up to 64 bits.


def leaves(value: Any, width: int = 2**24) -> Iterator[Any]:
    """Yield the leaves of `value`, breadth first, from the first `width` items of each container.

    At most `8 * width` values are visited in all, so a container that holds itself ends too.
    """
    queue = [value]  # It grows while the loop reads it.
    for item in itertools.islice(queue, 8 * width):
        items = _items(item)
        if items is None:
            yield item
        else:
            queue.extend(itertools.islice(items, width))


def _items(value: Any) -> Collection[Any] | None:
    """What a container holds, or None for a leaf."""
    if type(value) in _USUAL_LEAVES:
        return None
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, (dict, UserDict)):
        return value.values()
    return value if isinstance(value, (list, tuple, deque)) else None


def parts(value: Any) -> Iterator[Any]:
    """Yield `value` and all that it holds, each once. Numbers, which may be many, are left out."""
    seen = {}
    queue = [value]  # It grows while the loop reads it.
    for part in queue:
        if id(part) not in seen:
            seen[id(part)] = part
            yield part
            items = _items(part)
            if items and not _NUMBERS.issuperset(map(type, items)):
                queue.extend(item for item in items if type(item) not in _NUMBERS)


def is_flat(value: Any) -> bool:
    """Whether it is a plain list, deque or dict that holds only numbers and text."""
    if type(value) is dict:
        return ATOMS.issuperset(map(type, value.values())) and ATOMS.issuperset(map(type, value))
    return type(value) in (list, deque) and ATOMS.issuperset(map(type, value))


def estimate_bytes(value: Any, limit: float = math.inf) -> int:
    """Estimate how many bytes `value` holds. The count stops as soon as it is past `limit`."""
    total = 0
    for part in parts(value):
        if isinstance(part, torch.Tensor):  # A sparse tensor has no `nbytes`.
            total += part.numel() * part.element_size()
        elif isinstance(part, (str, bytes)):
            total += len(part)
        else:
            total += getattr(part, "nbytes", 0) + _BYTES_PER_ITEM * len(_items(part) or ())
        if total > limit:
            break
    return total


def are_same(left: Any, right: Any) -> bool:
    """Whether two nested values have equal contents. If in doubt, as for a NaN, they have not."""
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        are_dense = left.layout == right.layout == torch.strided
        return are_dense and left.dtype == right.dtype and left.equal(right.to(left.device))
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return list(left) == list(right) and all(are_same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple | deque) and isinstance(right, list | tuple | deque):
        return len(left) == len(right) and all(map(are_same, left, right))
    if hasattr(left, "shape") or hasattr(right, "shape"):
        if type(left) is not type(right):
            return False
        return left.shape == right.shape and bool((left == right).all())
    return bool(left == right)


def survives_saving(value: Any) -> bool:
    """Whether `value` would come back from a checkpoint with exactly the same types in it."""
    try:
        check_nesting({"": value}, "")
    except TypeError:
        return False
    return _has_plain_types(value)


def _has_plain_types(value: Any) -> bool:
    if type(value) is dict:
        return all(_has_plain_types(key) and _has_plain_types(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(_has_plain_types(item) for item in value)
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        return value.dtype.char in _SAVABLE_NUMPY_DTYPES
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor or a NumPy array."""
    kind = type(value)  # `isinstance` would ask a proxy for its `__class__`.
    numpy = sys.modules.get("numpy")
    return issubclass(kind, torch.Tensor) or (numpy is not None and issubclass(kind, numpy.ndarray))


# The limit on nesting

_CONTAINERS = (dict, list, tuple, deque, SimpleNamespace, Mapping)
# A container is copied and saved once for each path to it, and the paths can double at each level.
_MAX_REPEATS = 100_000


def check_nesting(values: Mapping[Any, Any], field: str) -> None:
    """Raise `TypeError` for a value that holds itself, is too deep, or repeats its parts too often.

    The error names it as `field[key]`.
    """
    if _USUAL_LEAVES.issuperset(map(type, values.values())):
        return
    for key, value in values.items():
        if isinstance(value, _CONTAINERS) and not _is_within_limits(value):
            raise TypeError(
                f"{field}[{key!r}] holds itself, is nested more than {arguments.MAX_DEPTH} levels "
                f"deep, or repeats the containers that it shares over {_MAX_REPEATS:,} times; "
                "keep each part once, and refer to it by a key"
            )


def _is_within_limits(value: Any) -> bool:
    """Go down level by level. A container that has several paths to it is opened once."""
    opened: dict[int, list[Any]] = {}  # By id. It holds the containers, so no id is used twice.
    repeats = 0
    level = [value]
    for _ in range(arguments.MAX_DEPTH):
        next_level = []
        for container in level:
            if id(container) in opened:
                repeats += len(opened[id(container)])
            else:
                opened[id(container)] = _nested_items(container)
            if repeats > _MAX_REPEATS:
                return False
            next_level += opened[id(container)]
        if not next_level:
            return True
        level = next_level
    return False


def _nested_items(container: Any) -> list[Any]:
    """The containers that are directly in this one."""
    items = container
    if isinstance(container, (dict, Mapping)):  # The first is quicker.
        items = container.values()
    elif isinstance(container, SimpleNamespace):
        items = vars(container).values()
    if _USUAL_LEAVES.issuperset(map(type, items)):
        return []
    return [item for item in items if isinstance(item, _CONTAINERS)]
