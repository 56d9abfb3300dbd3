"""File operations that work alike on a local disk and in an object store.

A `Location` is a `Path` or a `Url`. What both can do, such as `/`, `open` and `exists`, is called
on them directly. The functions here cover what differs between the two.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, cast

import filelock

from fnhooks.checkpoints.storage import urls
from fnhooks.checkpoints.storage.urls import TEMPORARY_SUFFIX, Url
from fnhooks.engine import arguments
from fnhooks.engine.messages import warn

Location: TypeAlias = Path | Url

_WRITEBACK_BYTES = 4 * 2**20  # A whole number of pages, so that no page is sent twice.


def location(name: str, value: Any) -> Location:
    """Check a user's path or URL. `name` is the argument's name, for the error."""
    url = arguments.as_url(value)
    if url is None:
        return arguments.path(name, value)
    return urls.parse(name, url)


def identity(place: Location) -> str:
    """Text that is equal for two names of one place, and holds no secret."""
    if isinstance(place, Url):
        return place.identity
    return str(place.resolve())


def path_or_url_text(place: Location) -> Any:
    """The form that users are handed: a `Path`, or the text of a URL."""
    if isinstance(place, Url):
        return place.text
    return place


def short_text(place: Location) -> str:
    """For a message: a path within the working folder is given from there."""
    if isinstance(place, Path) and place.is_relative_to(Path.cwd()):
        return str(place.relative_to(Path.cwd()))
    return str(place)


def list_names(folder: Location) -> list[str]:
    """The names of what is in the folder now. A folder that does not exist is empty."""
    if isinstance(folder, Url):
        return folder.names()
    return os.listdir(folder) if folder.is_dir() else []


def write_atomically(path: Location, write: Callable[[BinaryIO], object]) -> None:
    """Write a file with `write(file)`, so that `path` is never seen half written.

    On a disk, this writes a temporary file beside the target, syncs it and renames it. A file
    that is replaced keeps its permissions.
    """
    if isinstance(path, Url):
        path.replace(write)
        return
    temporary = path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)  # Someone may have moved the folder away.
    try:
        with temporary.open("wb") as file:
            _copy_permissions(path, temporary)
            writer = _EarlyWriteback(file) if sys.platform == "linux" else file
            write(cast(BinaryIO, writer))
            file.flush()
            _sync_file(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _copy_permissions(source: Path, target: Path) -> None:
    """Do what can be done: `source` may be missing, and some mounts have no permissions."""
    with contextlib.suppress(OSError):
        shutil.copymode(source, target)
        if sys.platform != "win32":
            os.chown(target, -1, source.stat().st_gid)


def copy(source: Location, target: Location) -> None:
    """Copy a file, without moving its bytes through this process where that is possible."""
    if isinstance(source, Url) and isinstance(target, Url) and source.is_in_same_bucket(target):
        source.copy_to(target)
        return
    if isinstance(source, Path) and isinstance(target, Path) and not source.is_symlink():
        # Our files never change in place, so a hard link is as good as a copy.
        with contextlib.suppress(OSError):
            target.parent.mkdir(exist_ok=True)
            os.link(source, target)
            return
    with source.open("rb") as source_file:
        write_atomically(target, functools.partial(shutil.copyfileobj, source_file))


def remove_tree(folder: Location) -> None:
    """Remove a folder of files, if it exists."""
    if isinstance(folder, Url):
        folder.remove_tree()
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def staged(folder: Location) -> Iterator[Path]:
    """Give the block a local folder to write into. After it, the files are durable in `folder`."""
    if isinstance(folder, Path):
        yield folder
        _sync_folder(folder)
        return
    with tempfile.TemporaryDirectory() as local_folder:
        yield Path(local_folder)
        for name in os.listdir(local_folder):
            copy(Path(local_folder, name), folder / name)


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[Callable[[Location], None]]:
    """Make the folder, prove that it is writable, and be its only writer during the block.

    On a disk a second run is refused, and in a store the older run stops. Call the block's value
    with each name of the folder through which this run writes.
    """
    if isinstance(folder, Url):
        with urls.Claim(folder) as claim:
            yield claim.protect
    else:
        _make_writable_folder(folder)
        with _locked_folder(folder):
            yield lambda name: None


def _make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"folder must be a writable directory ({error.strerror})"
        raise OSError(error.errno, reason, str(folder)) from None


class _EarlyWriteback(io.RawIOBase):
    """A file whose bytes start for the disk as they are written, so that fsync waits for few."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._bytes_written = 0
        self._bytes_sent = 0

    def write(self, chunk: Any) -> int:
        self._file.write(chunk)
        self._bytes_written += len(chunk)
        unsent = self._bytes_written - self._bytes_sent
        size = unsent - unsent % _WRITEBACK_BYTES
        if size:
            # Told that pages are not needed, Linux starts to write them out. It is only advice.
            with contextlib.suppress(OSError):
                descriptor = self._file.fileno()
                os.posix_fadvise(descriptor, self._bytes_sent, size, os.POSIX_FADV_DONTNEED)
            self._bytes_sent += size
        return len(chunk)


def _sync_file(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        mount_has_no_fsync = error.errno in (errno.EINVAL, errno.ENOTSUP)
        if not mount_has_no_fsync:
            raise


def _sync_folder(folder: Path) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot, and need not.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


# Keeping a second live run out of a local folder.
#
# The locks are `flock`s. The system releases them when a process dies, and unlike a POSIX lock, one
# is not dropped when the process merely copies the locked file. Nothing is locked on Windows.

_LOCK_FILE = ".fnhooks-lock"
_open_descriptors: set[int] = set()  # Those through which this process holds or seeks a lock.


@contextlib.contextmanager
def _locked_folder(folder: Path) -> Iterator[None]:
    """Lock the folder for the block. Raises `RuntimeError` if another run has locked it."""
    if sys.platform == "win32":
        yield
        return
    # There are two locks. The one on the folder still holds if someone deletes the lock file, and
    # the one on the file is seen by other machines. A `FileLock` could not lock the folder.
    with _flocked(folder, os.O_RDONLY, folder), _holding(folder / _LOCK_FILE, folder):
        yield


def locked_file(path: Path) -> contextlib.AbstractContextManager[None]:
    """Keep other runs off one name in a folder that runs may share. The file may be replaced."""
    if sys.platform == "win32":
        return contextlib.nullcontext()
    return _holding(path.with_name(f".{path.name}{_LOCK_FILE}"), path)


@contextlib.contextmanager
def _holding(lock_file: Path, guarded: Path) -> Iterator[None]:
    while True:
        with _flocked(lock_file, os.O_RDWR | os.O_CREAT, guarded) as descriptor:
            if os.fstat(descriptor).st_nlink == 0:
                continue  # The file's last owner has just removed it, so make a new one.
            try:
                yield
            finally:
                lock_file.unlink(missing_ok=True)
            return


def is_locked(folder: Path) -> bool | None:
    """Whether a live run is using the folder, or None if its file system cannot tell."""
    if sys.platform == "win32":
        return None
    import fcntl

    lock_file = folder / _LOCK_FILE
    try:
        descriptor = os.open(lock_file if lock_file.exists() else folder, os.O_RDONLY)
    except OSError:
        return None
    try:
        # filelock has only exclusive locks, for which NFS wants the right to write.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False


@contextlib.contextmanager
def _flocked(path: Path, open_flags: int, folder: Path) -> Iterator[int]:
    """Open and lock `path`, which is the folder or its lock file, and give its descriptor."""
    descriptor = os.open(path, open_flags, 0o666)
    _open_descriptors.add(descriptor)
    try:
        try:
            _lock_or_raise(descriptor, folder)
        except OSError as error:  # The file system has no locks.
            if path != folder:
                warn(
                    f"cannot lock {folder}: {error}. Training goes on, but nothing keeps a second "
                    "run out of this folder, so make sure that only one uses it"
                )
        yield descriptor
    finally:
        if descriptor in _open_descriptors:  # A forked child has closed it already.
            _open_descriptors.remove(descriptor)
            with contextlib.suppress(OSError):
                filelock.unlock_descriptor(descriptor)  # A child may still have its copy.
            os.close(descriptor)


def _lock_or_raise(descriptor: int, folder: Path) -> None:
    if filelock.lock_descriptor(descriptor, blocking=False):
        return
    time.sleep(0.1)  # `is_locked` in another process takes the lock for a moment.
    if not filelock.lock_descriptor(descriptor, blocking=False):
        raise RuntimeError(f"another live run is using {folder}; stop it, or choose another path")


def _close_inherited_descriptors() -> None:
    """A `DataLoader`'s workers can outlive a killed run, and must not keep its lock."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_descriptors)
