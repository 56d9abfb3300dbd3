"""The small interface to storage: a `Location` is a `Path` or a `Url`, and these take either."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, cast

from fnhooks.base import arguments
from fnhooks.storage import locks, urls
from fnhooks.storage.urls import TEMPORARY, Url

Location: TypeAlias = Path | Url


def location(name: str, value: Any) -> Location:
    url = arguments.url(value)
    return arguments.path(name, value) if url is None else urls.parsed(name, url)


def identity(place: Location) -> str:
    """Text that is equal for two names of one place, and holds no secret."""
    return str(place.resolve()) if isinstance(place, Path) else place.identity


def public(place: Location) -> Any:
    """What users are handed: a `Path`, or the text of a URL."""
    return place if isinstance(place, Path) else place.text


def names(folder: Location) -> list[str]:
    """What is in the folder now. One that is not there is empty."""
    if isinstance(folder, Url):
        return folder.names()
    return os.listdir(folder) if folder.is_dir() else []


class _Eager(io.RawIOBase):
    """A file whose bytes start for the disk as they are written, so that fsync waits for few."""

    PIECE = 1 << 22  # Whole pages, so that none is sent twice.

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.written, self.sent = file, 0, 0

    def write(self, chunk: Any) -> int:
        self.file.write(chunk)
        self.written += len(chunk)
        if size := (self.written - self.sent) // self.PIECE * self.PIECE:
            with contextlib.suppress(OSError):  # It is only advice.
                os.posix_fadvise(self.file.fileno(), self.sent, size, os.POSIX_FADV_DONTNEED)
            self.sent += size
        return len(chunk)


def replace(path: Location, write: Callable[[BinaryIO], object]) -> None:
    """Write so that `path` is always whole: on a disk, beside the target, then fsync and rename."""
    if isinstance(path, Url):
        return path.replace(write)
    temporary = path.with_name(f".{path.name}{TEMPORARY}")
    path.parent.mkdir(parents=True, exist_ok=True)  # Someone may have moved it away.
    try:
        with temporary.open("wb") as file:
            write(cast(BinaryIO, _Eager(file)) if sys.platform == "linux" else file)
            file.flush()
            _sync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def copy(source: Location, target: Location) -> None:
    if isinstance(source, Url) and isinstance(target, Url) and source.shares_store(target):
        return source.copy_to(target)
    if isinstance(source, Path) and isinstance(target, Path) and not source.is_symlink():
        with contextlib.suppress(OSError):  # Our files never change in place, so they can share.
            target.parent.mkdir(exist_ok=True)
            return os.link(source, target)
    with source.open("rb") as old:
        replace(target, functools.partial(shutil.copyfileobj, old))


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Url):
        return folder.remove_tree()
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def staged(folder: Location) -> Iterator[Path]:
    """A local folder whose files are durable in `folder` after the block."""
    if isinstance(folder, Path):
        yield folder
        _sync_folder(folder)
        return
    with tempfile.TemporaryDirectory() as local:
        yield Path(local)
        for name in os.listdir(local):
            copy(Path(local, name), folder / name)


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[None]:
    """Make the folder and prove that it is writable. On a disk, keep other runs out of it too."""
    if isinstance(folder, Url):
        folder.names()
        (probe := folder / f".probe{TEMPORARY}").replace(lambda file: file.write(b"0"))
        is_listed = probe.name in folder.names()
        probe.unlink()
        if not is_listed:
            raise ValueError(f"folder must list what is written to it, but {folder} does not")
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"folder must be a writable directory ({error.strerror})"
        raise OSError(error.errno, reason, str(folder)) from None
    with locks.locked(folder):
        yield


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
