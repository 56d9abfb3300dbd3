"""The format of checkpoints and best files: written whole or not at all, and checked when read.

A file is one dict, written by `torch.save`, with a checksum at its end. Beside the caller's
content, the dict has these keys:

    "format"    The version of the format. `upgrades` brings older content up to date.
    "shards"    Only if a folder of shards belongs to the file: its name and its checksums.

A save has two parts. `prepare` needs the live tensors and all ranks. The `PendingWrite` that it
returns needs only rank 0, and can run in the background.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, cast

import torch

from fnhooks.checkpoints import upgrades
from fnhooks.checkpoints.storage import archives, folders, shards, stores, weights
from fnhooks.checkpoints.storage.encoding import Encoder, decode, format_path
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.checkpoints.upgrades import FORMAT
from fnhooks.engine import ranks
from fnhooks.engine.messages import warn
from fnhooks.wrappers import serialization, tensors

# In the content to be saved, the values that go into a separate file for this rank.
RANK_VALUES = "own"
# In what `read` returns, the file's `ShardFolder`. This key is not stored.
_SHARD_FOLDER = "shard_folder"


class DamagedFile(Exception):
    """A checkpoint or best file is cut short, or does not match its checksum.

    Examples:
        >>> open("empty.pt", "w").close()
        >>> try:
        ...     fh.load_weights("empty.pt", torch.nn.Linear(1, 1))
        ... except DamagedFile as error:
        ...     print(error)
        /...empty.pt is damaged: it is cut short or does not match its checksum
    """


# Writing


class PendingWrite(NamedTuple):
    """A file that is ready to be written. Call it to write it."""

    path: Location
    content: dict[str, Any]  # It is encoded already.

    def __call__(self) -> None:
        if self.content["kind"] == "checkpoint" and self.path.is_file():
            header = archives.read_header(self.path)
            if header and header["run_id"] != self.content["run_id"]:
                folders.set_aside(self.path)
        with folders.dropping_shards([self.path]):
            stores.write_atomically(self.path, functools.partial(archives.save, self.content))
        if listing := self.content.get("shards"):
            folders.mark_finished(folders.shard_folder_path(self.path, listing["token"]))


def prepare(
    path: Location, content: dict[str, Any], buffers: dict[str, torch.Tensor] | None = None
) -> PendingWrite:
    """Do the part of a save that needs the live tensors and all ranks, and return the rest.

    Only rank 0 calls the result. Given `buffers` to copy the tensors into, it may do so while
    training goes on.
    """
    encoder = Encoder(buffers if ranks.is_main() else None)
    encoded_content = encode_content(content, encoder)

    rank_encoder = Encoder()
    rank_values = [
        (keys, rank_encoder.encode(value, format_path(keys)))
        for keys, value in content.get(RANK_VALUES, ())
    ]

    # A tensor of which rank 0 has no shard either equals rank 0's, or is among `rank_values`.
    sharded = {
        key: tensor for key, tensor in encoder.sharded.items() if 0 in tensors.mesh_ranks(tensor)
    }
    sharded.update(rank_encoder.sharded)

    listing = shards.write_if_needed(path, sharded, rank_values)
    if listing is not None:
        encoded_content["shards"] = listing
    return PendingWrite(path, encoded_content)


def encode_content(content: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    """The dict that goes into the file itself. Raises `TypeError` for what cannot be saved."""
    fields = {
        key: encoder.encode(value, key) for key, value in content.items() if key != RANK_VALUES
    }
    return {"format": FORMAT} | fields


def copy(source: Location, target: Location) -> None:
    """Copy a file with its shards."""
    shards.copy_folders(source, target)
    stores.copy(source, target)


def prepare_copy(source: Location, target: Location) -> PendingWrite:
    """Begin a copy whose plain data the caller changes before writing it. One rank calls this."""
    shards.copy_folders(source, target)
    return PendingWrite(target, _load(source))


# Reading


def read(path: Location) -> dict[str, Any]:
    """Load the file onto the CPU, and check it and this rank's part of its shards.

    Sharded tensors and omitted frozen parameters come back as placeholders.
    """
    saved = _load(path)
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise ValueError(f"{path} was not written by fnhooks; open it with torch.load")
    if saved["format"] > FORMAT:
        raise ValueError(
            f"{path} has format version {saved['format']}, which is newer than this fnhooks "
            f"reads (up to {FORMAT}); upgrade fnhooks"
        )
    shard_folder = _checked_shard_folder(path, saved)
    content: dict[str, Any] = decode(saved, functools.partial(shards.Shard, shard_folder))
    upgrades.upgrade(content)
    weights.add_placeholders(content)
    return content | {_SHARD_FOLDER: shard_folder}


def read_on_all_ranks(path: Location) -> dict[str, Any]:
    """Call `read` on all ranks of a run. Damage that one rank finds is raised on all of them."""
    saved = {}
    local_damage = None
    try:
        saved = read(path)
    except DamagedFile as error:
        local_damage = str(error)
    for damage in ranks.gather(local_damage, "a file's soundness"):
        if damage:
            raise DamagedFile(damage)
    return saved


def unless_damaged(
    read: Callable[[Location], dict[str, Any]], path: Location
) -> dict[str, Any] | None:
    """`read(path)`, for a caller that can do without the file. Damage gives a warning and None."""
    try:
        return read(path)
    except DamagedFile as error:
        pass_over(str(error))
        return None


def pass_over(problem: str) -> None:
    """Tell of a file or a folder that cannot be used."""
    warn(f"{problem}; going on without it")


def read_rank_values(saved: dict[str, Any], rank: int) -> Any:
    """Load the values that a rank saved in a separate file. `saved` is the result of `read`."""
    shard_folder = saved[_SHARD_FOLDER]
    path = shard_folder.fetch(shards.rank_file_name(rank))
    values = serialization.load(path)
    return decode(values, functools.partial(shards.Shard, shard_folder))


def _load(path: Location) -> Any:
    """Load the file and verify its checksum, in one pass."""
    # The checksum is known only after the load. But torch must not run a damaged pickle, which
    # could ask for any amount of memory.
    if archives.read_pickle(path) is None:
        _check_whole_file(path)
    with path.open("rb") as file:
        reader = archives.ChecksumReader(file)
        try:
            saved = serialization.load(cast(BinaryIO, reader))
        except Exception:
            _check_whole_file(path)
            if reader.failure:
                raise reader.failure from None
            raise
        if not reader.is_intact():
            raise _checksum_error(path)
        return saved


def _check_whole_file(path: Location) -> None:
    if not path.is_file():
        raise DamagedFile(f"{path} is damaged: it has gone, or is a link that leads nowhere")
    if archives.is_damaged(path):
        raise _checksum_error(path) from None


def _checksum_error(path: Location) -> DamagedFile:
    return DamagedFile(f"{path} is damaged: it is cut short or does not match its checksum")


def _checked_shard_folder(path: Location, saved: dict[str, Any]) -> shards.ShardFolder:
    listing = saved.get("shards", shards.EMPTY_LISTING)
    shard_folder = shards.locate(path, listing)
    damaged = shards.first_damaged(shard_folder, listing)
    if damaged is not None:
        raise DamagedFile(f"{path} is damaged: its shard {damaged} is missing or has changed")
    return shard_folder


def read_checked_header(path: Location) -> dict[str, Any]:
    """Return the header, after checking the whole file and all its shards on this rank alone."""
    _check_whole_file(path)
    saved = archives.read_header(path) or {}
    with ranks.alone():
        _checked_shard_folder(path, saved)
    return saved
