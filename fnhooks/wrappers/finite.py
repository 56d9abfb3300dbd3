"""Whether tensors hold NaN or infinity, at the cost of reading them once."""

from __future__ import annotations

import cmath
from collections.abc import Iterable
from typing import Any

import torch

from fnhooks.wrappers import tensors


def all_finite(tensors: Iterable[Any]) -> bool:
    """Of a sharded tensor, it looks at this rank's part. It waits for each device once."""
    total, elsewhere = 0.0, []
    for tensor in (dense := [t if _is_plain(t) else _dense(t) for t in tensors]):
        if tensor.is_cpu:
            total += tensor.sum().item()
        elif not tensor.is_meta:
            elsewhere.append(tensor)
    if elsewhere:
        total += torch.nn.utils.get_total_norm(elsewhere).item()
    # A finite total proves it. Any other may only have overflowed.
    return cmath.isfinite(total) or all(bool(tensor.isfinite().all()) for tensor in dense)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.dtype is torch.float32 and not tensor.is_sparse


def _dense(tensor: Any) -> Any:
    tensor = tensors.local(tensor.detach() if tensor.requires_grad else tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return tensor.float() if tensor.itemsize == 1 else tensor
