"""Look inside nested values, such as batches and state dicts.

Only dataclasses, dicts, lists, tuples and deques are opened. Any other container counts as a leaf,
since it might load its items from files when they are read.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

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
