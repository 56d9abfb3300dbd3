"""Tensors that may be sharded over ranks."""

from __future__ import annotations

import sys
from typing import Any

import torch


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
