"""Quick checksums of part of a value. Values with unequal ones are unequal."""

from __future__ import annotations

import ctypes
import math
import re
import struct
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, TypeAlias

import torch

from fnhooks.base.nested import leaves

_MOST_ELEMENTS = 4096  # Of one tensor or array.

# For each part of a batch: how surely a change in it is a change of the data, and its checksum.
Fingerprint: TypeAlias = list[tuple[int, int]]
_TENSOR, _TEXT_OR_FLOAT, _PATH, _UNSEEN = range(4)
_PATHS = re.compile(r"[/~\\]|\.\.?/|\w+:[/\\]|\S*[/\\]\S*$")
_TIMES = re.compile(r".{0,16}\d:\d\d:\d\d.{0,16}$|\d{10}[\d.]*$")


def digest(value: Any, counts: Callable[[Any], bool] | None = None, width: int = 16) -> int:
    """Of the numbers, text, tensors and arrays in `value` for which `counts` is true.

    It looks at the first `width` items of each container. Checkpoints hold its results.
    """
    total = 0
    for leaf in leaves(value, width):
        if counts is None or counts(leaf):
            total = zlib.crc32(_sample(leaf), total)
    return total


def is_on_host(leaf: Any) -> bool:
    """Whether it can be read without waiting for a device."""
    return not isinstance(leaf, torch.Tensor) or leaf.is_cpu


def of_batch(batch: Any) -> Fingerprint:
    """What `differ` needs to know a batch again in another process, or on another machine."""
    return [_mark(leaf) for leaf in leaves(batch, width=64)]


def differ(then: Fingerprint, now: Fingerprint, *, in_detail: bool) -> bool | None:
    """Whether they are of two batches, or None if nothing in them can tell.

    Only the surest kind of part that they have counts; `in_detail`, text and floats count too.
    """
    if len(then) != len(now):
        return True
    parts = [(max(old[0], new[0]), old[1] != new[1]) for old, new in zip(then, now, strict=True)]
    surest = min((kind for kind, _ in parts), default=_UNSEEN)
    if surest == _UNSEEN:
        return None
    counted = max(surest, _TEXT_OR_FLOAT) if in_detail else surest
    return any(changed for kind, changed in parts if kind <= counted)


def _mark(leaf: Any) -> tuple[int, int]:
    if isinstance(leaf, str | bytes | PurePath):
        text = leaf[:_MOST_ELEMENTS].decode("latin-1") if isinstance(leaf, bytes) else str(leaf)
        if isinstance(leaf, PurePath) or _PATHS.match(text):
            return _PATH, digest(PurePath(text).name)
        return _UNSEEN if _TIMES.match(text) else _TEXT_OR_FLOAT, digest(text)
    if not (sample := is_on_host(leaf) and _sample(leaf)):
        return _UNSEEN, 0
    number, kind = leaf, _TENSOR
    if getattr(leaf, "ndim", 2) <= 1 and leaf.itemsize == 8:  # As a loader collates numbers.
        (number,) = struct.unpack_from("d" if "float" in str(leaf.dtype) else "q", sample)
    if isinstance(number, float):
        uptime = time.monotonic()  # On a new machine it is small, as many ordinary floats are.
        is_uptime = 0 <= uptime - number < min(600, uptime / 10) and not number.is_integer()
        kind = _UNSEEN if is_uptime else _TEXT_OR_FLOAT
    if isinstance(number, int | float) and number >= 1e9:  # A time since 1970, or in nanoseconds.
        kind = _UNSEEN
    return kind, zlib.crc32(sample)


def _sample(leaf: Any) -> Any:
    if isinstance(leaf, int | float | str):
        return (hex(leaf) if isinstance(leaf, int) else ascii(leaf)).encode()
    if type(leaf) in (torch.Tensor, torch.nn.Parameter):
        odd = leaf.layout != torch.strided or leaf.is_meta or leaf.is_nested or leaf.is_quantized
        return b"" if odd else bytes_of(_thinned(leaf.detach()))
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


def bytes_of(tensor: Any) -> Any:
    """A dense tensor's bytes on the CPU, as a buffer. It needs no NumPy."""
    flat = (tensor if tensor.is_cpu else tensor.cpu()).detach().resolve_conj().contiguous()
    view = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    view.owner = flat  # It must outlive the view.
    return view
