"""Cheap checksums of batches, which tell whether a resumed run gets the same data as before.

A checksum covers only a sample of a large value. So different checksums prove that two values
differ, while equal ones only make it likely that they are the same.

Not every change in a batch is a change of the data. Take this batch:

    {"pixels": tensor(...), "file": "/scratch/job17/cat.png", "loaded_at": 1767000000.5}

In another job, the folder and the time differ, though the sample is the same. So a fingerprint
holds a checksum for each leaf of the batch, together with how reliable that kind of leaf is. Here,
`differ` goes by the pixels alone. It would use the file's name if there were nothing better.

Checkpoints store these checksums and the codes of the kinds, so neither may change.
"""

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

# The kind and the checksum of each leaf. The pairs are plain tuples because they are stored.
Fingerprint: TypeAlias = list[tuple[int, int]]

# The kinds of leaf, from the most reliable to the least.
_TENSOR_OR_INT = 0
_TEXT_OR_FLOAT = 1
_PATH = 2
_IGNORED = 3  # A leaf that looks like a time, or that cannot be read.

_MAX_ELEMENTS = 4096  # The size of the sample of one tensor or array.

# Text that begins like an absolute path, a relative path or a URL, or is one word with a slash.
_LOOKS_LIKE_PATH = re.compile(r"[/~\\]|\.\.?/|\w+:[/\\]|\S*[/\\]\S*$")
# Short text around "9:41:07", or the digits of a Unix time.
_LOOKS_LIKE_TIME = re.compile(r".{0,16}\d:\d\d:\d\d.{0,16}$|\d{10}[\d.]*$")


def of_batch(batch: Any) -> Fingerprint:
    """A fingerprint by which `differ` recognises the batch in another process or machine."""
    return [_fingerprint_leaf(leaf) for leaf in leaves(batch, width=64)]


def differ(saved: Fingerprint, current: Fingerprint, *, in_detail: bool) -> bool | None:
    """Whether the fingerprints are of different batches, or None if no leaf can tell.

    Only the most reliable kind of leaf that they have is compared. With `in_detail`, text and
    floats are compared even if there are tensors.
    """
    if len(saved) != len(current):
        return True
    kinds = []
    changed_kinds = []
    for (old_kind, old_checksum), (new_kind, new_checksum) in zip(saved, current, strict=True):
        kind = max(old_kind, new_kind)  # The less reliable of the two.
        kinds.append(kind)
        if old_checksum != new_checksum:
            changed_kinds.append(kind)
    most_reliable = min(kinds, default=_IGNORED)
    if most_reliable == _IGNORED:
        return None
    last_compared = max(most_reliable, _TEXT_OR_FLOAT) if in_detail else most_reliable
    return any(kind <= last_compared for kind in changed_kinds)


def are_same(saved: Fingerprint | None, current: Fingerprint | None) -> bool:
    """Whether every leaf of both batches could be read, and none has changed."""
    if not saved or not current or any(kind == _IGNORED for kind, _ in current):
        return False
    return [tuple(leaf) for leaf in saved] == current  # JSON has made lists of the pairs.


def digest(value: Any, include: Callable[[Any], bool] | None = None, width: int = 16) -> int:
    """One checksum of the numbers, text, tensors and arrays in `value`.

    It covers the first `width` items of each container, and with `include`, only the leaves for
    which that returns True.
    """
    checksum = 0
    for leaf in leaves(value, width):
        if include is None or include(leaf):
            checksum = zlib.crc32(_sample_bytes(leaf), checksum)
    return checksum


def is_on_host(leaf: Any) -> bool:
    """Whether `leaf` can be read without waiting for a device."""
    return not isinstance(leaf, torch.Tensor) or leaf.is_cpu


def bytes_of(tensor: Any) -> Any:
    """A dense tensor's bytes on the CPU, as a buffer. This works without NumPy."""
    on_cpu = tensor if tensor.is_cpu else tensor.cpu()
    contiguous = on_cpu.detach().resolve_conj().contiguous()
    buffer = (ctypes.c_char * contiguous.nbytes).from_address(contiguous.data_ptr())
    buffer.owner = contiguous  # Keep the memory alive for as long as the buffer.
    return buffer


def _fingerprint_leaf(leaf: Any) -> tuple[int, int]:
    if isinstance(leaf, str | bytes | PurePath):
        return _fingerprint_text(leaf)
    if not is_on_host(leaf):
        return _IGNORED, 0
    sample = _sample_bytes(leaf)
    if not sample:
        return _IGNORED, 0
    return _numeric_kind(leaf, sample), zlib.crc32(sample)


def _fingerprint_text(leaf: str | bytes | PurePath) -> tuple[int, int]:
    text = leaf[:_MAX_ELEMENTS].decode("latin-1") if isinstance(leaf, bytes) else str(leaf)
    if isinstance(leaf, PurePath) or _LOOKS_LIKE_PATH.match(text):
        return _PATH, digest(PurePath(text).name)  # The folder may differ between machines.
    if _LOOKS_LIKE_TIME.match(text):
        return _IGNORED, digest(text)
    return _TEXT_OR_FLOAT, digest(text)


def _numeric_kind(leaf: Any, sample: Any) -> int:
    """The kind of a number, a tensor or an array whose `_sample_bytes` are `sample`."""
    # A loader collates Python numbers into a vector of float64 or int64. Judge that by its first.
    is_collated = hasattr(leaf, "ndim") and leaf.ndim <= 1 and leaf.itemsize == 8
    if is_collated:
        format_code = "d" if "float" in str(leaf.dtype) else "q"
        (number,) = struct.unpack_from(format_code, sample)
    elif isinstance(leaf, int | float):
        number = leaf
    else:
        return _TENSOR_OR_INT
    if _may_be_clock_reading(number):
        return _IGNORED
    return _TEXT_OR_FLOAT if isinstance(number, float) else _TENSOR_OR_INT


def _may_be_clock_reading(number: int | float) -> bool:
    if number >= 1e9:  # Seconds since 1970, or any clock in nanoseconds.
        return True
    if not isinstance(number, float) or number.is_integer():
        return False
    # It may be a recent `time.monotonic()`. Just after boot, that is as small as many ordinary
    # floats are, so the window is narrower then.
    uptime = time.monotonic()
    return 0 <= uptime - number < min(600, uptime / 10)


def _sample_bytes(leaf: Any) -> Any:
    """The bytes of `leaf` that go into a checksum. A leaf that we cannot read has none."""
    if isinstance(leaf, int):
        return hex(leaf).encode()
    if isinstance(leaf, float | str):
        return ascii(leaf).encode()
    if type(leaf) in (torch.Tensor, torch.nn.Parameter):
        if leaf.layout != torch.strided or leaf.is_meta or leaf.is_nested or leaf.is_quantized:
            return b""
        return bytes_of(_subsample(leaf.detach()))
    numpy = sys.modules.get("numpy")
    is_numpy = numpy and (type(leaf) is numpy.ndarray or isinstance(leaf, numpy.generic))
    if is_numpy and leaf.dtype.kind in "biufc":  # Bool, int, unsigned, float or complex.
        return _subsample(leaf).tobytes()
    return b""


def _subsample(array: Any) -> Any:
    """A view of at most `_MAX_ELEMENTS` elements, spread over the whole tensor or array."""
    while math.prod(array.shape) > _MAX_ELEMENTS:
        stride = math.ceil(math.prod(array.shape) / _MAX_ELEMENTS)
        longest_dim = array.shape.index(max(array.shape))
        index = [slice(None)] * longest_dim + [slice(None, None, stride)]
        array = array[tuple(index)]
    return array
