"""Keeping a second live run out of a local folder.

The locks are `flock`s. The system releases them when a process dies, and unlike a POSIX lock, one
is not dropped when the process merely copies the locked file. Nothing is locked on Windows.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from fnhooks.engine.messages import warn

_LOCK_FILE = ".fnhooks-lock"
_open_descriptors: set[int] = set()  # Those through which this process holds or seeks a lock.


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder for the block. Raises `RuntimeError` if another run has locked it."""
    if sys.platform == "win32":
        yield
        return
    # There are two locks. The one on the folder still holds if someone deletes the lock file, and
    # the one on the file is seen by other machines. A `FileLock` could not lock the folder.
    with _flocked(folder, os.O_RDONLY, folder), _holding(folder / _LOCK_FILE, folder):
        yield


def locked_file(path: Path) -> contextlib.AbstractContextManager[None]:
    """As `locked`, for one name in a folder that runs may share. The file may be replaced."""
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
