"""A quick checksum of part of a value. Values with unequal digests are unequal."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
import zlib
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fnhooks.base import wrappers

_MOST_ELEMENTS = 4096  # Of one tensor or array.


def digest(value: Any, counts: Callable[[Any], bool] | None = None, width: int = 16) -> int:
    """Of the numbers, text, tensors and arrays in `value` for which `counts` is true.

    It looks at the first `width` items of each container.
    """
    total = 0
    for leaf in leaves(value, width):
        if counts is None or counts(leaf):
            total = zlib.crc32(_sample(leaf), total)
    return total


def is_on_host(leaf: Any) -> bool:
    """Whether it can be read without waiting for a device."""
    return not isinstance(leaf, torch.Tensor) or leaf.is_cpu


def leaves(value: Any, width: int) -> Iterator[Any]:
    """Other kinds of container may load their items from a file, and are left closed."""
    for part in itertools.islice(queue := [value], 8 * width):
        if dataclasses.is_dataclass(type(part)):
            queue += [getattr(part, field.name, None) for field in dataclasses.fields(part)]
        elif isinstance(part, dict | UserDict):
            queue += itertools.islice(part.values(), width)
        elif isinstance(part, list | tuple | deque):
            queue += itertools.islice(part, width)
        else:
            yield part


def _sample(leaf: Any) -> Any:
    if isinstance(leaf, int | float | str):
        return (hex(leaf) if isinstance(leaf, int) else ascii(leaf)).encode()
    if type(leaf) in (torch.Tensor, torch.nn.Parameter):
        odd = leaf.layout != torch.strided or leaf.is_meta or leaf.is_nested or leaf.is_quantized
        return b"" if odd else wrappers.bytes_of(_thinned(leaf.detach()))
    numpy = sys.modules.get("numpy")
    if numpy and (type(leaf) is numpy.ndarray or isinstance(leaf, numpy.generic)):
        return _thinned(leaf).tobytes() if leaf.dtype.kind in "biufc" else b""
    return b""


def _thinned(array: Any) -> Any:
    """A view of elements that are spread over the whole of it."""
    while (size := math.prod(array.shape)) > _MOST_ELEMENTS:
        longest = max(range(array.ndim), key=array.shape.__getitem__)
        array = array[(slice(None),) * longest + (slice(None, None, -(-size // _MOST_ELEMENTS)),)]
    return array
