"""The format of checkpoints and best files: written whole or not at all, and checked when read."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import pickle
import re
import shutil
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import torch

from fnhooks.base import ranks
from fnhooks.storage import shards
from fnhooks.storage.encoding import Encoder, decode

FORMAT = 2  # The newest that is read. A file has the oldest version that holds what it holds.
TEMPORARY = ".fnhooks-tmp"
SHARDS = re.compile(r"(?P<file>.+\.pt)\.(?P<token>[0-9a-f]{8})\.shards")

_BAD_ARCHIVE = (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError, zlib.error)
_ZIP_END = b"PK\x05\x06"
_NO_COMMENT = b"\0\0"  # How every zip archive that `torch.save` writes ends.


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


def _seal(checksum: int) -> bytes:
    """Takes the place of the empty comment of the archive, where `torch.load` ignores it."""
    comment = b"fnhooks crc32 %08x" % checksum
    return struct.pack("<H", len(comment)) + comment


def _checksum(file: BinaryIO, size: int = sys.maxsize) -> int:
    checksum = 0
    while chunk := file.read(min(size, 1 << 20)):
        checksum, size = zlib.crc32(chunk, checksum), size - len(chunk)
    return checksum


class _Sealing:
    """A file that is summed as it is written, and sealed with no seek: bucket mounts have none."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum, self.tail = file, 0, b""
        self.error: BaseException | None = None

    def write(self, chunk: bytes) -> int:
        try:
            view, held = memoryview(chunk).cast("B"), len(_NO_COMMENT)
            self.checksum = zlib.crc32(view, self.checksum)
            if len(view) < held:
                view, self.tail = memoryview(self.tail + view), b""
            self.file.write(self.tail)
            self.file.write(view[:-held])
            self.tail = bytes(view[-held:])  # The seal takes the place of the very last ones.
            return len(chunk)
        except BaseException as error:
            self.error = self.error or error
            raise

    def flush(self) -> None:
        pass


class Pending(NamedTuple):
    """A file that is ready to be written. Call it to write it."""

    path: Path
    content: dict[str, Any]

    def __call__(self) -> None:
        _write(self.path, self.content)


def prepare(
    path: Path, content: dict[str, Any], buffers: dict[str, torch.Tensor] | None = None
) -> Pending:
    """Do the part of a save that needs the live tensors and all ranks, and return the rest.

    The rest is for rank 0. With `buffers` to copy into, it may run while training goes on.
    """
    encoder = Encoder(buffers if ranks.is_main() else None)
    plain = encoded(content, encoder)
    if encoder.sharded:
        plain["shards"] = _write_shards(path, encoder.sharded)
    return Pending(path, plain)


def encoded(content: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    plain = {key: encoder.encode(value, key) for key, value in content.items()}
    return {"format": encoder.version} | plain


def shard_folder(path: Path, token: str) -> Path:
    return path.with_name(f"{path.name}.{token}.shards")


def shard_folders(path: Path) -> dict[str, Path]:
    """The folders of shards that are named after this file, by their token."""
    names = os.listdir(path.parent) if path.parent.is_dir() else ()
    matches = filter(None, map(SHARDS.fullmatch, names))
    return {m["token"]: path.with_name(m[0]) for m in matches if m["file"] == path.name}


def _write_shards(path: Path, tensors: dict[str, Any]) -> dict[str, Any]:
    # A new name each time, so that the file being replaced stays whole until the very end.
    token = ranks.gather(os.urandom(4).hex(), "a name for the shards")[0]
    folder = shard_folder(path, token)
    try:
        shards.save(tensors, folder)
        mine = _share(sorted(os.listdir(folder)))
        sums = ranks.gather({name: _file_checksum(folder / name) for name in mine}, "checksums")
        _sync_folder(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return {"token": token, "files": {k: v for part in sums for k, v in part.items()}}


def _write(path: Path, encoded: dict[str, Any]) -> None:
    def save(file: BinaryIO) -> None:
        sealing = _Sealing(file)
        try:
            torch.save(encoded, cast(BinaryIO, sealing))
        except RuntimeError:  # torch reports a full disk as "unexpected pos".
            if sealing.error:
                raise sealing.error from None
            raise
        file.write(_seal(sealing.checksum))

    replace(path, save)
    remove_shards(path, spare=encoded.get("shards", {}).get("token"))


def replace(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write beside the target, fsync and rename, so that `path` is always whole."""
    temporary = path.with_name(f".{path.name}{TEMPORARY}")
    path.parent.mkdir(parents=True, exist_ok=True)  # Someone may have moved it away.
    try:
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            _sync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def copy(source: Path, target: Path) -> None:
    for token, folder in shard_folders(source).items():
        shutil.copytree(folder, shard_folder(target, token), dirs_exist_ok=True)
    with source.open("rb") as old:
        replace(target, functools.partial(shutil.copyfileobj, old))


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # The mount has no such thing.
            raise


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some network file systems cannot, and need not.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_shards(path: Path, spare: str | None = None) -> None:
    for token, folder in shard_folders(path).items():
        if token != spare:
            shutil.rmtree(folder, ignore_errors=True)


def read(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """Check the whole file, then load it onto the CPU. `lazily` maps its tensors instead."""
    _check(path)
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise ValueError(f"{path} was not written by fnhooks; open it with torch.load")
    if saved["format"] > FORMAT:
        raise ValueError(
            f"{path} has format version {saved['format']}, which is newer than this fnhooks "
            f"reads (up to {FORMAT}); upgrade fnhooks"
        )
    listing = saved.get("shards", {"token": "", "files": {}})
    folder = shard_folder(path, listing["token"])
    if listing["files"] and not folder.exists():  # They have moved with the file, behind a link.
        folder = shard_folder(path.resolve(), listing["token"])
    for name in _share(sorted(listing["files"])):
        piece = folder / Path(name).name
        if not piece.is_file() or _file_checksum(piece) != listing["files"][name]:
            raise DamagedFile(f"{path} is damaged: its shard {piece} is missing or has changed")
    return cast(dict[str, Any], decode(saved, functools.partial(shards.Shard, folder)))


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


def header(path: Path) -> dict[str, Any] | None:
    """A file's plain data, without reading its tensors. None if even that is damaged."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            saved = _HeaderReader(io.BytesIO(archive.read(name))).load()
    except (FileNotFoundError, IsADirectoryError, *_BAD_ARCHIVE, pickle.UnpicklingError):
        return None
    return saved if isinstance(saved, dict) and "run_id" in saved else None


def read_together(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """`read` on all ranks of a run: damage that one of them finds is raised on all."""
    saved, problem = {}, None
    try:
        saved = read(path, lazily=lazily)
    except DamagedFile as error:
        problem = str(error)
    if problem := next(filter(None, ranks.gather(problem, "a file's soundness")), None):
        raise DamagedFile(problem)
    return saved


def _check(path: Path) -> None:
    if not path.is_file():
        raise DamagedFile(f"{path} is damaged: it has gone, or is a link that leads nowhere")
    with path.open("rb") as file:
        body = max(0, path.stat().st_size - len(_seal(0)))
        checksum, tail = zlib.crc32(_NO_COMMENT, _checksum(file, body)), file.read()
    if tail == _seal(checksum):
        return
    # A file that a user has loaded and saved again has no seal, but the archive's own checksums.
    if tail[-22:].startswith(_ZIP_END) and tail.endswith(_NO_COMMENT):
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is None:
                    return
        except _BAD_ARCHIVE:
            pass
    raise DamagedFile(f"{path} is damaged: it is cut short or does not match its checksum")


def _file_checksum(path: Path) -> int:
    with path.open("rb") as file:
        return _checksum(file)


def _share(names: list[str]) -> list[str]:
    return names[ranks.world().rank :: ranks.world().size]
