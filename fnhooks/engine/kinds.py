"""Tell apart the kinds of value that users give us, and look inside nested ones such as batches.

Only dataclasses, dicts, lists, tuples and deques are opened. Any other container counts as a leaf,
since it might load its items from files when they are read.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import sys
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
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


_DEFAULT_LEAF_BYTES = 32
_SAVABLE_NUMPY_DTYPES = "?bhilqBHILQefd"  # Bool, the integers, and floats of up to 64 bits.


def leaves(value: Any, width: int = 2**24) -> Iterator[Any]:
    """Yield the leaves of `value`, breadth first, from the first `width` items of each container.

    At most `8 * width` values are visited in all, so a container that holds itself ends too.
    """
    queue = [value]  # It grows while the loop reads it.
    for item in itertools.islice(queue, 8 * width):
        if dataclasses.is_dataclass(type(item)):
            queue.extend(getattr(item, field.name, None) for field in dataclasses.fields(item))
        elif isinstance(item, dict | UserDict):
            queue.extend(itertools.islice(item.values(), width))
        elif isinstance(item, list | tuple | deque):
            queue.extend(itertools.islice(item, width))
        else:
            yield item


def estimate_bytes(value: Any, limit: float = math.inf) -> int:
    """Estimate how many bytes `value` holds. The count stops as soon as it is past `limit`."""
    total = 0
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):  # A sparse tensor has no `nbytes`.
            total += leaf.numel() * leaf.element_size()
        elif isinstance(leaf, str | bytes):
            total += len(leaf)
        else:
            total += getattr(leaf, "nbytes", _DEFAULT_LEAF_BYTES)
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
    if type(value) is dict:
        return all(survives_saving(key) and survives_saving(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(survives_saving(item) for item in value)
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        return value.dtype.char in _SAVABLE_NUMPY_DTYPES
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor or a NumPy array."""
    kind = type(value)  # `isinstance` would ask a proxy for its `__class__`.
    numpy = sys.modules.get("numpy")
    return issubclass(kind, torch.Tensor) or (numpy is not None and issubclass(kind, numpy.ndarray))
