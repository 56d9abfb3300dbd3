"""Naming, writing and checking the folder of shards that belongs to a file.

Rank 0 writes a checkpoint, but some values exist only on other ranks. All ranks write those into
a folder beside the checkpoint first:

    checkpoint-000000100.pt
    checkpoint-000000100.pt.3fa85f64.shards/
        .metadata, __0_0.distcp, __1_0.distcp    The sharded tensors.
        own-1.pt                                 Large values in which rank 1 differs from rank 0.

The checkpoint stores a listing of that folder: `{"token": "3fa85f64", "files": {name: checksum}}`.
Each save draws a new token, so that a file that is being replaced keeps its shards until the end.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from toolz import merge

from fnhooks.checkpoints.storage import shards, stores, trailer
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.engine import ranks

Listing: TypeAlias = dict[str, Any]

EMPTY_LISTING: Listing = {"token": "", "files": {}}

_FOLDER_NAME = re.compile(r"(?P<file>.+\.pt)\.(?P<token>[0-9a-f]{8})\.shards")


def folder_path(path: Location, token: str) -> Location:
    return path.with_name(f"{path.name}.{token}.shards")


def owner_of(name: str) -> str | None:
    """The name of the file that a folder of shards belongs to. For any other name, None."""
    match = _FOLDER_NAME.fullmatch(name)
    return match["file"] if match else None


def shard_folders(path: Location) -> dict[str, Location]:
    """The folders of shards that are named after this file, by their token."""
    folders = {}
    for name in stores.list_names(path.parent):
        match = _FOLDER_NAME.fullmatch(name)
        if match and match["file"] == path.name:
            folders[match["token"]] = path.with_name(name)
    return folders


def rank_file_name(rank: int) -> str:
    return f"own-{rank}.pt"


class _ToWrite(NamedTuple):
    """What one rank has for the folder."""

    has_sharded: bool
    has_rank_values: bool


def write_if_needed(
    path: Location, sharded: dict[str, Any], rank_values: list[Any]
) -> Listing | None:
    """Write the folder for the file at `path`, and return its listing. All ranks must call this.

    If no rank has sharded tensors or values of its own, there is no folder and no listing.
    """
    by_rank = ranks.gather(_ToWrite(bool(sharded), bool(rank_values)), "what is sharded")
    any_sharded = any(rank.has_sharded for rank in by_rank)
    any_rank_values = any(rank.has_rank_values for rank in by_rank)
    if not (any_sharded or any_rank_values):
        return None

    token = ranks.broadcast(os.urandom(4).hex(), "a name for the shards")
    folder = folder_path(path, token)
    try:
        with stores.staged(folder) as local_folder:
            local_folder.mkdir(parents=True, exist_ok=True)
            if rank_values:
                rank_file = local_folder / rank_file_name(ranks.world().rank)
                stores.write_atomically(rank_file, functools.partial(trailer.save, rank_values))
            ranks.barrier("each rank's own values")
            if any_sharded:  # A rank that has no sharded tensor must take part too.
                shards.save(sharded, local_folder)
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
    return {name: trailer.checksum(local_folder / name) for name in names}


def copy(source: Location, target: Location) -> None:
    """Copy the shards of the file `source`, so that they belong to the file `target`."""
    for token, folder in shard_folders(source).items():
        for name in stores.list_names(folder):
            stores.copy(folder / name, folder_path(target, token) / name)


def locate(path: Location, listing: Listing) -> shards.ShardFolder:
    """Find the folder that the listing in the file at `path` describes."""
    folder = folder_path(path, listing["token"])
    if listing["files"] and not folder.exists():
        # `path` may be a link to a file that was moved together with its shards.
        folder = folder_path(path.resolve(), listing["token"])
    return shards.ShardFolder(folder)


def first_damaged(folder: shards.ShardFolder, listing: Listing) -> Location | None:
    """Check this rank's part of the files, and return the first that is missing or has changed."""
    checksums = listing["files"]
    for name in _assigned_to_this_rank(checksums):
        file = folder.location / Path(name).name
        if not file.is_file():
            return file
        if trailer.checksum(folder.fetch(file.name)) != checksums[name]:
            return file
    return None


def _assigned_to_this_rank(names: Iterable[str]) -> list[str]:
    """Divide the files among the ranks. As far as possible, a rank gets those that it wrote."""
    world = ranks.world()
    return [name for name in names if _writer_rank(name) % world.size == world.rank]


def _writer_rank(name: str) -> int:
    number = re.search(r"\d+", name)
    return int(number[0]) if number else 0
