"""Saving and loading sharded tensors (DTensors), through `torch.distributed.checkpoint`.

No rank should need the memory for a whole sharded tensor. So reading a file gives only a `Shard`
placeholder for each. Once the live tensor is known, `read_and_place` reads just the part that this
rank needs, even if the model is now sharded in another way, or not at all.

Rank 0 writes a checkpoint, but some values exist only on other ranks. All ranks write those into
a folder beside the checkpoint first:

    checkpoint-000000100.pt
    checkpoint-000000100.pt.3fa85f64.shards/
        .metadata, __0_0.distcp, __1_0.distcp    The sharded tensors.
        own-1.pt                                 Large values in which rank 1 differs from rank 0.
        .finished                                It is added once the checkpoint is whole.

The checkpoint stores a listing of that folder: `{"token": "3fa85f64", "files": {name: checksum}}`.
Each save draws a new token, so that a file that is being replaced keeps its shards until the end.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from toolz import merge

from fnhooks.checkpoints.storage import archives, folders, stores
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.engine import ranks
from fnhooks.extras import stateful
from fnhooks.wrappers import distributed, serialization
from fnhooks.wrappers.tensors import is_sharded


class ShardFolder:
    """A folder of shards to read. From an object store, a rank downloads what it needs once."""

    def __init__(self, location: stores.Location) -> None:
        self.location = location

    def fetch(self, name: str) -> Path:
        """Return a local path to one of the folder's files."""
        path = self._local_folder / Path(name).name
        if not path.exists():
            stores.copy(self.location / path.name, path)
        return path

    @functools.cached_property
    def _local_folder(self) -> Path:
        if isinstance(self.location, Path):
            return self.location
        downloads = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, downloads, ignore_errors=True)
        return Path(downloads)


class Shard(NamedTuple):
    """The placeholder for a sharded tensor that has not been read yet."""

    folder: ShardFolder
    key: str
    shape: list[int]
    dtype: torch.dtype


def _save_tensors(tensors: dict[str, Any], folder: Path) -> None:
    """Write this rank's shards of the tensors. All ranks must call this."""
    if ranks.world().alone:
        raise RuntimeError("a sharded model is saved by all ranks; take this out of main_process")
    with _distributed_checkpoint() as dcp:
        detached = {key: tensor.detach() for key, tensor in tensors.items()}
        dcp.save(detached, checkpoint_id=folder, process_group=distributed.group_for_saves())


def read_and_place(
    saved: Any, like: dict[Any, Any] | None = None, into: dict[Any, Any] | None = None
) -> Any:
    """Return `saved` with its placeholders read, and its tensors sharded as the live ones are.

    Args:
        saved: Nested dicts, such as a `state_dict`. They are changed in place.
        like: The live tensors, under the same keys. A tensor in the place of a dict serves for
            all tensors in that dict, as a parameter does for its moments.
        into: Tensors to reuse, under the same keys. One that fits is filled with the saved
            values, and takes the saved tensor's place in the result.
    """
    placer = _Placer()
    placed = placer.place(saved, like, into)
    for folder, targets in placer.to_read.items():
        _read(folder, targets)
    return placed


class _Placer:
    """One walk over a saved value. It collects the shards, so that all are read in one call."""

    def __init__(self) -> None:
        self.to_read: dict[ShardFolder, dict[str, Any]] = {}  # The tensors to fill, by their keys.
        self._seen_destinations: set[int] = set()

    def place(self, value: Any, like: Any, into: Any) -> Any:
        if isinstance(value, dict):
            for key, item in value.items():
                item_like = like.get(key) if isinstance(like, dict) else like
                item_into = into.get(key) if isinstance(into, dict) else None
                value[key] = self.place(item, item_like, item_into)
            return value
        if type(value) in (list, tuple):
            return type(value)(self.place(item, like, None) for item in value)
        if isinstance(value, Shard):
            return self._place_shard(value, like, into)
        if isinstance(value, torch.Tensor) and not is_sharded(value):
            return self._place_whole_tensor(value, like, into)
        return value

    def _place_shard(self, shard: Shard, like: Any, into: Any) -> Any:
        if self._claim(into, shard):
            target = into.detach()
        elif _gives_sharding(like, shard):
            target = torch.empty_like(like, dtype=shard.dtype)
        else:
            target = torch.empty(shard.shape, dtype=shard.dtype, device="cpu")
        targets = self.to_read.setdefault(shard.folder, {})
        return targets.setdefault(shard.key, target)

    def _place_whole_tensor(self, tensor: torch.Tensor, like: Any, into: Any) -> Any:
        if self._claim(into, tensor):
            into.detach().copy_(_sharded_like(into, tensor))
            return into
        return _sharded_like(like, tensor)

    def _claim(self, destination: Any, saved: Any) -> bool:
        """Whether `destination` may be filled with `saved`.

        Each is filled only once, since two entries may begin as one tensor and differ later.
        """
        is_free = id(destination) not in self._seen_destinations
        self._seen_destinations.add(id(destination))
        return is_free and stateful.can_copy_into(destination, saved)


def _gives_sharding(live: Any, saved: Shard | torch.Tensor) -> bool:
    """Whether `saved` is to be sharded as `live` is."""
    return is_sharded(live) and list(live.shape) == list(saved.shape)


def _sharded_like(live: Any, tensor: torch.Tensor) -> torch.Tensor:
    if not _gives_sharding(live, tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    # Each rank has the whole tensor already, so there is no source rank.
    return distribute_tensor(tensor, live.device_mesh, live.placements, src_data_rank=None)


def _read(folder: ShardFolder, targets: dict[str, Any]) -> None:
    """Fill this rank's part of the target tensors. The ranks do not communicate."""
    from fnhooks.wrappers.shard_reader import ShardReader

    with _distributed_checkpoint() as dcp:
        dcp.load(targets, storage_reader=ShardReader(folder.fetch), no_dist=True)


@contextlib.contextmanager
def _distributed_checkpoint() -> Iterator[Any]:
    """Give the block `torch.distributed.checkpoint`, and unwrap the errors that it raises."""
    import torch.distributed.checkpoint as dcp  # It is slow to import, and most runs never need it.

    try:
        with warnings.catch_warnings(), serialization.without_skip_data():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield dcp
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        # This is no `Exception`, and it hides the cause, such as a full disk.
        cause, _ = next(iter(error.failures.values()))
        raise cause from None


Listing: TypeAlias = dict[str, Any]

EMPTY_LISTING: Listing = {"token": "", "files": {}}


def rank_file_name(rank: int) -> str:
    return f"own-{rank}.pt"


def write_if_needed(
    path: Location, sharded: dict[str, Any], rank_values: list[Any]
) -> Listing | None:
    """Write the folder for the file at `path`, and return its listing. All ranks must call this.

    If no rank has sharded tensors or values of its own, there is no folder and no listing.
    """
    by_rank = ranks.gather((bool(sharded), bool(rank_values)), "what is sharded")
    any_sharded, any_rank_values = map(any, zip(*by_rank, strict=True))
    if not (any_sharded or any_rank_values):
        return None

    token = ranks.broadcast(os.urandom(4).hex(), "a name for the shards")
    folder = folders.shard_folder_path(path, token)
    try:
        with stores.staged(folder) as local_folder:
            local_folder.mkdir(parents=True, exist_ok=True)
            if rank_values:
                rank_file = local_folder / rank_file_name(ranks.world().rank)
                stores.write_atomically(rank_file, functools.partial(archives.save, rank_values))
            ranks.barrier("each rank's own values")
            if any_sharded:  # A rank that has no sharded tensor must take part too.
                _save_tensors(sharded, local_folder)
            checksums = _checksums(local_folder, is_shared=local_folder == folder)
        checksums_by_rank = ranks.gather(checksums, "checksums")
    except BaseException:
        with contextlib.suppress(OSError):
            stores.remove_tree(folder)
        raise
    return {"token": token, "files": merge(*checksums_by_rank)}


def _checksums(local_folder: Path, is_shared: bool) -> dict[str, int]:
    """This rank's part of the checksums. For an object store, each rank has its own folder."""
    names = sorted(os.listdir(local_folder))
    if is_shared:
        names = _assigned_to_this_rank(names)
    return {name: archives.checksum(local_folder / name) for name in names}


def copy_folders(source: Location, target: Location) -> None:
    """Copy the shards of the file `source`, so that they belong to the file `target`."""
    for token, folder in folders.shards_of(source).items():
        for name in stores.list_names(folder):
            stores.copy(folder / name, folders.shard_folder_path(target, token) / name)


def locate(path: Location, listing: Listing) -> ShardFolder:
    """Find the folder that the listing in the file at `path` describes."""
    folder = folders.shard_folder_path(path, listing["token"])
    if listing["files"] and not folder.exists():
        # `path` may be a link to a file that was moved together with its shards, or be renamed.
        folder = folders.find_shards(path.resolve(), listing["token"])
        if not folder.exists():
            folder = folders.find_shards(path, listing["token"])
    return ShardFolder(folder)


def first_damaged(folder: ShardFolder, listing: Listing) -> Location | None:
    """Check this rank's part of the files, and return the first that is missing or has changed."""
    checksums = listing["files"]
    for name in _assigned_to_this_rank(checksums):
        file = folder.location / Path(name).name
        if not file.is_file():
            return file
        if archives.checksum(folder.fetch(file.name)) != checksums[name]:
            return file
    return None


def _assigned_to_this_rank(names: Iterable[str]) -> list[str]:
    """Divide the files among the ranks. As far as possible, a rank gets those that it wrote."""
    world = ranks.world()
    return [name for name in names if _writer_rank(name) % world.size == world.rank]


def _writer_rank(name: str) -> int:
    number = re.search(r"\d+", name)
    return int(number[0]) if number else 0
