"""A checksum of every bit of a tensor, taken on its device. No file holds one."""

from __future__ import annotations

import zlib
from typing import Any

import torch

from fnhooks.base.digests import bytes_of

_MOST_WORDS = 2**20  # At a time.
_ODD, _ANOTHER_ODD = 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85


def checksum(tensor: torch.Tensor) -> int:
    """It needs less memory than the tensor has."""
    return zlib.crc32(repr([tensor.dtype, tensor.shape, _sums(tensor)]).encode())


def _sums(tensor: Any) -> object:
    if tensor.is_meta or not tensor.numel():
        return None
    if tensor.is_quantized:
        return _sums(tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return _sums(sparse.indices()), _sums(sparse.values())
    if tensor.is_cpu or tensor.nbytes % 4:
        return zlib.crc32(bytes_of(tensor))
    raw = tensor.resolve_conj().contiguous().reshape(-1).view(torch.uint8)
    words = (raw.clone() if raw.storage_offset() % 4 else raw).view(torch.int32)
    size = min(_MOST_WORDS, len(words) // 8 + 1)
    # Each place has its own weight, or a swap of two rows would go unseen.
    weights = torch.arange(1, size + 1, device=tensor.device).mul_(_ODD)
    weights.bitwise_xor_(weights >> 29).mul_(_ANOTHER_ODD)
    sums = [(piece * weights[: len(piece)]).sum() for piece in words.split(size)]
    return torch.stack(sums).tolist()
