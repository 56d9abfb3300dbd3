"""The sharded tensors of a file, which `torch.distributed.checkpoint` keeps in a folder."""

from __future__ import annotations

import contextlib
import functools
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fnhooks.base import extras, ranks
from fnhooks.storage import stores
from fnhooks.wrappers.tensors import is_sharded


class Pieces:
    """The files in a folder of shards. From a store, a rank fetches each that it needs once."""

    def __init__(self, folder: stores.Location) -> None:
        self.folder = folder

    @functools.cached_property
    def here(self) -> Path:
        if isinstance(self.folder, Path):
            return self.folder
        weakref.finalize(self, shutil.rmtree, temporary := tempfile.mkdtemp(), ignore_errors=True)
        return Path(temporary)

    def local(self, name: str) -> Path:
        if not (path := self.here / Path(name).name).exists():
            stores.copy(self.folder / path.name, path)
        return path


class Shard(NamedTuple):
    """Stands for a sharded tensor that has not been read yet."""

    pieces: Pieces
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
        detached = {key: tensor.detach() for key, tensor in tensors.items()}
        dcp.save(detached, checkpoint_id=folder, process_group=ranks.world().group)


def placed(saved: Any, like: dict[Any, Any], into: dict[Any, Any] | None = None) -> Any:
    """`saved` with its shards read, and its tensors laid out as the live ones in `like` are.

    All are nested dicts. Where `like` has a tensor for a dict, it serves all tensors in it. Where
    `into` has one that fits, that is filled and takes the saved one's place.
    """
    wanted: dict[Pieces, dict[str, Any]] = {}
    filled: set[int] = set()

    def place(value: Any, live: Any, home: Any) -> Any:
        if isinstance(value, dict):
            for key, item in value.items():
                inner = live.get(key) if isinstance(live, dict) else live
                value[key] = place(item, inner, home.get(key) if isinstance(home, dict) else None)
            return value
        if type(value) in (list, tuple):
            return type(value)(place(item, live, None) for item in value)
        if not isinstance(value, Shard | torch.Tensor) or is_sharded(value):
            return value
        fills = extras.fits(home, value) and id(home) not in filled  # Two may begin as one.
        filled.add(id(home))
        live = home if fills else live
        spread = is_sharded(live) and list(live.shape) == list(value.shape)
        if isinstance(value, Shard):
            if fills:
                target = home.detach()
            elif spread:
                target = torch.empty_like(live, dtype=value.dtype)
            else:
                target = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            return wanted.setdefault(value.pieces, {}).setdefault(value.key, target)
        if spread:
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value, live.device_mesh, live.placements, src_data_rank=None)
        if fills:
            home.detach().copy_(value)
        return home if fills else value

    saved = place(saved, like, into)
    for pieces, tensors in wanted.items():
        _read(pieces, tensors)
    return saved


def _read(pieces: Pieces, tensors: dict[str, Any]) -> None:
    """Each rank reads its own part."""
    with _dcp() as dcp:

        class Reader(dcp.FileSystemReader):  # type: ignore[name-defined, misc]
            def read_data(self, plan: Any, planner: Any) -> Any:
                for item in plan.items:
                    self.pieces.local(self.storage_data[item.storage_index].relative_path)
                return super().read_data(plan, planner)

        reader = Reader(pieces.local(".metadata").parent)
        reader.pieces = pieces  # Not in a closure, which the class would keep alive.
        dcp.load(tensors, storage_reader=reader, no_dist=True)
