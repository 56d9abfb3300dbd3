"""Cheap checksums of batches, which tell whether a resumed run gets the same data as before.

A checksum covers only a sample of a large value. So different checksums prove that two values
differ, while equal ones only make it likely that they are the same.

Not every change in a batch is a change of the data. Take this batch:

    {"pixels": tensor(...), "file": "/scratch/job17/cat.png", "loaded_at": 1767000000.5}

In another job, the folder and the time differ, though the sample is the same. So a fingerprint
holds a checksum for each leaf of the batch, together with how reliable that kind of leaf is. Here,
`differ` goes by the pixels alone. It would use the file's name if there were nothing better.

A batch may also be an object of any class, or a subclass of tensor. `with_attributes` reads those.
An attribute may be no part of the sample, as a count of reads is not, so a difference that only
`with_attributes` shows goes to the logger, and gives no Python warning.

Checkpoints store these checksums and the codes of the kinds, so neither may change.
"""

from __future__ import annotations

import itertools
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

from fnhooks.engine.kinds import attribute_leaves, leaves
from fnhooks.wrappers.tensors import bytes_of, is_on_host

# The kind and the checksum of each leaf. The pairs are plain tuples because they are stored.
Fingerprint: TypeAlias = list[tuple[int, int]]

# The kinds of leaf, from the most reliable to the least.
_TENSOR_OR_INT = 0
_TEXT_OR_FLOAT = 1
_PATH = 2
_IGNORED = 3  # A leaf that looks like a time, or that cannot be read.

_UNREADABLE = (_IGNORED, 0)  # The fingerprint of a leaf that cannot be read.
_MAX_ELEMENTS = 4096  # The size of the sample of one tensor or array.
_WIDTH = 64  # So many items of each container in a batch are read.
_MAX_ATTRIBUTES = 64  # Of all the objects in a batch together.
_PLAIN_TYPES = (bool, int, float, str, bytes)

# Text that begins like an absolute path, a relative path or a URL, or is one word with a slash.
_LOOKS_LIKE_PATH = re.compile(r"[/~\\]|\.\.?/|\w+:[/\\]|\S*[/\\]\S*$")
# Short text around "9:41:07", or the digits of a Unix time.
_LOOKS_LIKE_TIME = re.compile(r".{0,16}\d:\d\d:\d\d.{0,16}$|\d{10}[\d.]*$")


def of_batch(batch: Any) -> Fingerprint:
    """A fingerprint by which `differ` recognises the batch in another process or machine."""
    return [_fingerprint_leaf(leaf) for leaf in leaves(batch, _WIDTH)]


def with_attributes(batch: Any) -> Fingerprint:
    """`of_batch`, followed by the attributes of the objects in the batch, the nearest first."""
    fingerprint = []
    attributes: list[Any] = []  # It grows while the second loop reads it.
    for leaf in leaves(batch, _WIDTH):
        fingerprint.append(_fingerprint_leaf(_without_subclass(leaf)))
        if fingerprint[-1] == _UNREADABLE and len(attributes) < _MAX_ATTRIBUTES:
            attributes += _attributes_to_read(leaf)
    for attribute in itertools.islice(attributes, _MAX_ATTRIBUTES):
        if _is_plain_data(attribute):
            fingerprint.append(_fingerprint_leaf(_without_subclass(attribute)))
        elif len(attributes) < _MAX_ATTRIBUTES:
            attributes += _attributes_to_read(attribute)
    return fingerprint


def has_unread_leaves(fingerprint: Fingerprint) -> bool:
    """Whether `with_attributes` may tell more about the batch than this result of `of_batch`."""
    return _UNREADABLE in fingerprint


def _attributes_to_read(value: Any) -> list[Any]:
    """If an object holds tensors, its nested objects are skipped, since one may be its dataset."""
    attributes = [
        attribute
        for attribute in attribute_leaves(value, _WIDTH)
        if type(attribute) is not torch.nn.Parameter  # Training changes it.
    ]
    if any(map(_is_tensor_or_array, attributes)):
        return list(filter(_is_plain_data, attributes))
    return attributes


def _is_tensor_or_array(value: Any) -> bool:
    kind = type(value)  # `isinstance` would ask a proxy for its `__class__`.
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and issubclass(kind, numpy.ndarray | numpy.generic)
    return is_array or issubclass(kind, torch.Tensor)


def _is_plain_data(value: Any) -> bool:
    kind = type(value)
    return kind in _PLAIN_TYPES or issubclass(kind, PurePath) or _is_tensor_or_array(value)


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


def differ_where_repeatable(
    saved: Fingerprint, current: Fingerprint, known_pair: tuple[Fingerprint, Fingerprint]
) -> bool:
    """Whether a leaf has changed, however unreliable its kind, that is the same in `known_pair`.

    That pair is of one batch in both processes, so it shows which leaves change by themselves.
    This tells two batches of texts apart if their labels are equal, and ignores a load time.
    """
    if len(saved) != len(current):
        return True
    if len(known_pair[0]) != len(known_pair[1]):
        return False
    incidental = _changed_leaves(*known_pair)
    if incidental and len(saved) != len(known_pair[0]):  # They are at other indices here.
        return False
    return bool(_changed_leaves(saved, current) - incidental)


def _changed_leaves(saved: Fingerprint, current: Fingerprint) -> set[int]:
    """The indices of the leaves that can be compared, and have another checksum."""
    changed = set()
    for index, (old, new) in enumerate(zip(saved, current, strict=True)):
        old_kind, old_checksum = old
        new_kind, new_checksum = new
        if old_checksum != new_checksum and _IGNORED not in (old_kind, new_kind):
            changed.add(index)
    return changed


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


def _fingerprint_leaf(leaf: Any) -> tuple[int, int]:
    if isinstance(leaf, str | bytes | PurePath):
        return _fingerprint_text(leaf)
    if not is_on_host(leaf):
        return _UNREADABLE
    sample = _sample_bytes(leaf)
    if not sample:
        return _UNREADABLE
    return _numeric_kind(leaf, sample), zlib.crc32(sample)


def _without_subclass(leaf: Any) -> Any:
    """A plain view of a subclass of tensor or array, made without running the subclass's code.

    None if there is no such view. Any other leaf is returned as it is.
    """
    kind = type(leaf)
    if kind is torch.Tensor or kind in _PLAIN_TYPES:
        return leaf
    if issubclass(kind, torch.Tensor):
        # Such a subclass, as `DTensor` is, computes every operation itself, even a view.
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        try:
            return torch.Tensor.as_subclass(leaf, torch.Tensor)
        except RuntimeError:  # A sparse tensor has no view.
            return None
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(kind, numpy.ndarray):
        return numpy.asarray(leaf)
    return leaf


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
    if isinstance(leaf, int | float):  # This includes NumPy's `float64`.
        number = leaf
    elif is_collated and "complex" not in str(leaf.dtype):
        format_code = "d" if "float" in str(leaf.dtype) else "q"
        (number,) = struct.unpack_from(format_code, sample)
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
