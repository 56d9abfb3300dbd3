"""The sharded tensors of a file, which `torch.distributed.checkpoint` keeps in a folder."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fnhooks.base import ranks
from fnhooks.storage import stores
from fnhooks.wrappers.tensors import is_sharded


class Shard(NamedTuple):
    """Stands for a sharded tensor that has not been read yet."""

    folder: stores.Location
    key: str
    shape: list[int]
    dtype: torch.dtype


@contextlib.contextmanager
def _dcp() -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp  # Slow to import, and most runs never need it.

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield dcp
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        # It is no `Exception`, and hides the cause, such as a full disk.
        raise next(iter(error.failures.values()))[0] from None


def save(tensors: dict[str, Any], folder: Path) -> None:
    """All ranks write their pieces."""
    if ranks.world().alone:
        raise RuntimeError("a sharded model is saved by all ranks; take this out of main_process")
    with _dcp() as dcp:
        dcp.save(tensors, checkpoint_id=folder, process_group=ranks.world().group)


def placed(saved: Any, like: dict[Any, Any]) -> Any:
    """`saved` with its shards read, and its tensors laid out as the live ones in `like` are.

    Both are nested dicts. Where `like` has a tensor for a dict, it serves all tensors in it.
    """
    wanted: dict[stores.Location, dict[str, Any]] = {}

    def place(value: Any, live: Any) -> Any:
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = place(item, live.get(key) if isinstance(live, dict) else live)
            return value
        if type(value) in (list, tuple):
            return type(value)(place(item, live) for item in value)
        if not isinstance(value, Shard | torch.Tensor) or is_sharded(value):
            return value
        spread = is_sharded(live) and list(live.shape) == list(value.shape)
        if isinstance(value, Shard):
            template = live if spread else torch.empty(value.shape, device="meta")
            target = torch.empty_like(template, dtype=value.dtype, device=None if spread else "cpu")
            return wanted.setdefault(value.folder, {}).setdefault(value.key, target)
        if spread:
            from torch.distributed.tensor import distribute_tensor

            return distribute_tensor(value, live.device_mesh, live.placements, src_data_rank=None)
        return value

    saved = place(saved, like)
    for folder, tensors in wanted.items():
        with _dcp() as dcp:  # Each rank reads its own part.
            dcp.load(tensors, checkpoint_id=stores.public(folder), no_dist=True)
    return saved
