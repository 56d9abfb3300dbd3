"""Tensors that may be sharded over ranks."""

from __future__ import annotations

import sys
from typing import Any


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Any:
    """The tensor, or of a sharded one, this rank's part."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """The tensor, with the parts of a sharded one joined. All ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
