"""The format of checkpoints and best files: written whole or not at all, and checked when read."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import torch

from fnhooks.base import ranks
from fnhooks.storage import frozen_parameters, shard_files, shards, stores, trailer
from fnhooks.storage.encoding import Encoder, decode, spelled
from fnhooks.storage.shard_files import shard_folders as shard_folders
from fnhooks.storage.stores import Location
from fnhooks.wrappers.tensors import holders

FORMAT = 2  # The newest that is read. A file has the oldest version that holds what it holds.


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


class PendingWrite(NamedTuple):
    """A file that is ready to be written. Call it to write it."""

    path: Location
    content: dict[str, Any]

    def __call__(self) -> None:
        stores.replace(self.path, functools.partial(trailer.save, self.content))
        for token, folder in shard_folders(self.path).items():
            if token != self.content.get("shards", {}).get("token"):
                stores.remove_tree(folder)


def prepare(
    path: Location, content: dict[str, Any], buffers: dict[str, torch.Tensor] | None = None
) -> PendingWrite:
    """Do the part of a save that needs the live tensors and all ranks, and return the rest.

    The rest is for rank 0. With `buffers` to copy into, it may run while training goes on.
    """
    encoder = Encoder(buffers if ranks.is_main() else None)
    plain, apart = encoded(content, encoder), Encoder()
    own = [(keys, apart.encode(value, spelled(keys))) for keys, value in content.get("own", ())]
    # A tensor of which rank 0 has no part either equals rank 0's, or is among this rank's own.
    sharded = {k: v for k, v in encoder.sharded.items() if 0 in holders(v)} | apart.sharded
    counts = ranks.gather((len(sharded), len(own)), "what is sharded")
    is_sharded = any(count for count, _ in counts)
    if is_sharded or any(count for _, count in counts):
        plain["shards"] = shard_files.write_shards(path, sharded if is_sharded else None, own)
    return PendingWrite(path, plain)


def encoded(content: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    plain = {key: encoder.encode(value, key) for key, value in content.items() if key != "own"}
    return {"format": 2 if "base" in plain else encoder.version} | plain


def copy(source: Location, target: Location) -> None:
    shard_files.copy_shards(source, target)
    stores.copy(source, target)


def prepare_copy(source: Location, target: Location) -> PendingWrite:
    """For a copy whose plain data is to be changed. One rank calls it."""
    shard_files.copy_shards(source, target)
    return PendingWrite(target, _load(source))


def _load(path: Location) -> Any:
    with _checked(path) as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def read(path: Location) -> dict[str, Any]:
    """Load the file onto the CPU, and check all of it."""
    saved = _load(path)
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise ValueError(f"{path} was not written by fnhooks; open it with torch.load")
    if saved["format"] > FORMAT:
        raise ValueError(
            f"{path} has format version {saved['format']}, which is newer than this fnhooks "
            f"reads (up to {FORMAT}); upgrade fnhooks"
        )
    pieces = _checked_shards(path, saved)
    saved = decode(saved, functools.partial(shards.Shard, pieces))
    frozen_parameters.add_placeholders(saved)
    return cast(dict[str, Any], saved | {"pieces": pieces})


def own_values(saved: dict[str, Any], rank: int) -> Any:
    """Those that a rank has in a file of its own, beside one that has been `read`."""
    own = torch.load(saved["pieces"].local(shard_files.OWN.format(rank)), "cpu", weights_only=True)
    return decode(own, functools.partial(shards.Shard, saved["pieces"]))


@contextlib.contextmanager
def _checked(path: Location) -> Iterator[BinaryIO]:
    """What the block makes of a damaged file, be it a value or an error, does not count."""
    if not path.is_file():
        raise DamagedFile(f"{path} is damaged: it has gone, or is a link that leads nowhere")
    damaged = DamagedFile(f"{path} is damaged: it is cut short or does not match its checksum")
    with path.open("rb") as file:
        checking = trailer.Checking(file)
        try:
            yield cast(BinaryIO, checking)
        except Exception:
            if checking.is_sound():
                raise
            raise damaged from None
        if not checking.is_sound():
            raise damaged


def _checked_shards(path: Location, saved: dict[str, Any]) -> shards.Pieces:
    listing = saved.get("shards", {"token": "", "files": {}})
    folder = shard_files.shard_folder(path, listing["token"])
    if listing["files"] and not folder.exists():  # They have moved with the file, behind a link.
        folder = shard_files.shard_folder(path.resolve(), listing["token"])
    pieces = shards.Pieces(folder)
    for name in shard_files.share(listing["files"]):
        piece = folder / Path(name).name
        if (
            not piece.is_file()
            or trailer.checksum(pieces.local(piece.name)) != listing["files"][name]
        ):
            raise DamagedFile(f"{path} is damaged: its shard {piece} is missing or has changed")
    return pieces


class _Inert:
    def __init__(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = __init__


class _HeaderReader(pickle.Unpickler):
    """Builds plain data alone, and so can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, key: Any) -> None:
        return None


def header(path: Location) -> dict[str, Any] | None:
    """A file's plain data, without reading its tensors. None if even that is damaged."""
    try:
        with path.open("rb", 1 << 18) as file, trailer.archive(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            saved = _HeaderReader(io.BytesIO(archive.read(name))).load()
    except (FileNotFoundError, IsADirectoryError, *trailer.BAD_ARCHIVE, pickle.UnpicklingError):
        return None
    return saved if isinstance(saved, dict) and "run_id" in saved else None


def checked_header(path: Location) -> dict[str, Any]:
    """The header of a file that this rank alone has checked whole."""
    with _checked(path):
        saved = header(path) or {}
    with ranks.alone():
        _checked_shards(path, saved)
    return saved


def read_on_all_ranks(path: Location) -> dict[str, Any]:
    """`read` on all ranks of a run: damage that one of them finds is raised on all."""
    saved, problem = {}, None
    try:
        saved = read(path)
    except DamagedFile as error:
        problem = str(error)
    if problem := next(filter(None, ranks.gather(problem, "a file's soundness")), None):
        raise DamagedFile(problem)
    return saved
