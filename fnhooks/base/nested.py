"""Walking nested containers. Other kinds may load their items from files, and stay shut."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections import UserDict, deque
from collections.abc import Iterator
from typing import Any

import torch

_LEAF_BYTES = 32


def leaves(value: Any, width: int = 2**24) -> Iterator[Any]:
    """What `value` holds, level by level, from the first `width` items of each container."""
    for part in itertools.islice(queue := [value], 8 * width):
        if dataclasses.is_dataclass(type(part)):
            queue += [getattr(part, field.name, None) for field in dataclasses.fields(part)]
        elif isinstance(part, dict | UserDict):
            queue += itertools.islice(part.values(), width)
        elif isinstance(part, list | tuple | deque):
            queue += itertools.islice(part, width)
        else:
            yield part


def size(value: Any, most: float = math.inf) -> int:
    """About how many bytes it holds. It stops counting when that is past `most`."""
    total = 0
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):  # A sparse tensor has no `nbytes`.
            total += leaf.numel() * leaf.element_size()
        elif isinstance(leaf, str | bytes):
            total += len(leaf)
        else:
            total += getattr(leaf, "nbytes", _LEAF_BYTES)
        if total > most:
            break
    return total


def survives_saving(value: Any) -> bool:
    """Whether it would come back from a file as the very same kinds of things."""
    if type(value) is dict:
        return survives_saving(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(survives_saving, value))
    if (numpy := sys.modules.get("numpy")) and type(value) is numpy.ndarray:
        return value.dtype.char in "?bhilqBHILQefd"
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)
