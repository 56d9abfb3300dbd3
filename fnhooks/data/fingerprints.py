"""One checksum of a batch, which tells whether a resumed run gets the same data as before.

It covers only a sample of a large value. So different checksums prove that two batches differ,
while equal ones only make it likely that they are the same. Checkpoints store it.
"""

from __future__ import annotations

import zlib
from typing import Any

import torch

from fnhooks.engine import kinds
from fnhooks.wrappers import tensors

_WIDTH = 64  # So many items of each container in a batch are read.


def of_batch(batch: Any) -> int | None:
    """A checksum of the tensors, arrays and integers, or if it has none, of its text and floats.

    Beside a tensor, those are often a file's path or a time, which another job may well change.
    Returns None if nothing in the batch can be read without waiting for a device.
    """
    samples = []
    labels = []
    for leaf in kinds.leaves(batch, _WIDTH):
        checksum = tensors.quick_checksum(leaf)
        if checksum is None:
            continue
        if _is_text_or_floats(leaf):
            labels.append(checksum)
        else:
            samples.append(checksum)
    return combined(samples or labels)


def combined(checksums: list[int]) -> int | None:
    return zlib.crc32(repr(checksums).encode()) if checksums else None


def _is_text_or_floats(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):  # A loader collates Python's floats into such a vector.
        return type(leaf) is torch.Tensor and leaf.dtype == torch.float64 and leaf.ndim <= 1
    if kinds.is_array(leaf):
        return bool(leaf.dtype == "float64" and leaf.ndim <= 1)
    return isinstance(leaf, str | bytes | float)
