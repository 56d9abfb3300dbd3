"""The folder of shards beside a file."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from typing import Any

from toolz import merge

from fnhooks.base import ranks
from fnhooks.storage import shards, stores, trailer
from fnhooks.storage.stores import Location

OWN = "own-{}.pt"  # Among the shards, with a rank's number.

SHARDS = re.compile(r"(?P<file>.+\.pt)\.(?P<token>[0-9a-f]{8})\.shards")


def shard_folder(path: Location, token: str) -> Location:
    return path.with_name(f"{path.name}.{token}.shards")


def shard_folders(path: Location) -> dict[str, Location]:
    """The folders of shards that are named after this file, by their token."""
    matches = filter(None, map(SHARDS.fullmatch, stores.names(path.parent)))
    return {m["token"]: path.with_name(m[0]) for m in matches if m["file"] == path.name}


def write_shards(path: Location, tensors: dict[str, Any] | None, own: list[Any]) -> dict[str, Any]:
    # A new name each time, so that the file being replaced stays whole until the very end.
    token = ranks.gather(os.urandom(4).hex(), "a name for the shards")[0]
    folder = shard_folder(path, token)
    try:
        with stores.staged(folder) as local:
            local.mkdir(parents=True, exist_ok=True)
            if own:
                stores.replace(
                    local / OWN.format(ranks.world().rank), functools.partial(trailer.save, own)
                )
            ranks.wait("each rank's own values")
            if tensors is not None:
                shards.save(tensors, local)
            names = sorted(os.listdir(local))
            mine = share(names) if local == folder else names  # Else each rank has its own.
            checksums = {name: trailer.checksum(local / name) for name in mine}
        sums = ranks.gather(checksums, "checksums")
    except BaseException:
        with contextlib.suppress(OSError):
            stores.remove_tree(folder)
        raise
    return {"token": token, "files": merge(*sums)}


def copy_shards(source: Location, target: Location) -> None:
    for token, folder in shard_folders(source).items():
        for name in stores.names(folder):
            stores.copy(folder / name, shard_folder(target, token) / name)


def share(names: Iterable[str]) -> list[str]:
    """This rank's part of the shards' files: those that it wrote, as far as it can be."""
    writers = {name: int(found[0]) if (found := re.search(r"\d+", name)) else 0 for name in names}
    return [name for name in writers if writers[name] % ranks.world().size == ranks.world().rank]
