"""Tensors that may be sharded over ranks."""

from __future__ import annotations

import cmath
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from fnhooks.base.fingerprints import bytes_of


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Any:
    """The tensor, or of a sharded one, this rank's part."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def on_host(tensor: Any) -> Any:
    """A copy of this rank's part, which takes no room on the device."""
    return local(tensor.detach()).to("cpu", copy=True)


def whole(tensor: Any) -> Any:
    """The tensor, with the parts of a sharded one joined. All ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def holders(sharded: Any) -> list[int]:
    """The ranks that have a part of it."""
    return list(sharded.device_mesh.mesh.flatten().tolist())


def on_any_holder(flag: bool, tensor: Any) -> bool:
    """Whether `flag` is true on any rank that has a part of the tensor. Those must all call it."""
    if not is_sharded(tensor):
        return flag
    from torch.distributed.tensor import DTensor, Partial

    mesh, own = tensor.device_mesh, local(tensor).new_full((), flag, dtype=torch.float32)
    return bool(DTensor.from_local(own, mesh, [Partial()] * mesh.ndim).full_tensor())


def all_finite(tensors: Iterable[Any]) -> bool:
    """Of a sharded tensor, it looks at this rank's part. It waits for each device once."""
    total, elsewhere = 0.0, []
    for tensor in (dense := [t if _is_float32(t) else _dense(t) for t in tensors]):
        if tensor.is_cpu:
            total += tensor.sum().item()
        elif not tensor.is_meta:
            elsewhere.append(tensor)
    if elsewhere:
        total += torch.nn.utils.get_total_norm(elsewhere).item()
    # A finite total proves it. Any other may only have overflowed.
    return cmath.isfinite(total) or all(bool(tensor.isfinite().all()) for tensor in dense)


def _is_float32(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.dtype is torch.float32 and not tensor.is_sparse


def _dense(tensor: Any) -> Any:
    tensor = local(tensor.detach() if tensor.requires_grad else tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return tensor.float() if tensor.itemsize == 1 else tensor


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
