"""Text that is equal for equal values, for comparing two runs."""

from __future__ import annotations

import dataclasses
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from fnhooks.base import fingerprints
from fnhooks.wrappers import optim, tensors

_MOST_SHOWN = 8


def fingerprint(value: Any) -> str:
    """NaN equals NaN. Small values stay readable, and large ones become a checksum."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{k!r}: {fingerprint(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(fingerprint, value))) + "}"
    if isinstance(value, list | tuple | deque):
        return "[" + ", ".join(map(fingerprint, value)) + "]"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return fingerprint({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if isinstance(value, torch.Tensor):
        tensor = tensors.local(value)
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return "<no values>"
        tensor = tensor.detach().to_dense().cpu()
        if tensor.numel() <= _MOST_SHOWN:
            return repr(tensor.tolist())
        return (
            f"<{list(tensor.shape)} with checksum {zlib.crc32(fingerprints.bytes_of(tensor)):08x}>"
        )
    if hasattr(value, "tolist"):
        text = repr(value.tolist())
        return text if len(text) < 200 else f"<array with checksum {zlib.crc32(text.encode()):08x}>"
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def optimizer_state(optimizer: Any) -> Any:
    groups, moments = getattr(optimizer, "param_groups", ()), optim.parameter_states(optimizer)
    return [g | {"params": [moments.get(p) for p in g["params"]]} for g in groups]
