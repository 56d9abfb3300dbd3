"""Keeping a second live run out of a folder."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from fnhooks.base.messages import warn

_LOCK = ".fnhooks-lock"
_descriptors: set[int] = set()


def _takes(descriptor: int, kind: int) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_held(folder: Path) -> bool | None:
    """Whether a live run is using the folder, or None if its file system cannot tell."""
    if sys.platform == "win32":
        return None
    import fcntl

    descriptor = None
    try:
        descriptor = os.open(folder / _LOCK if (folder / _LOCK).exists() else folder, os.O_RDONLY)
        return not _takes(descriptor, fcntl.LOCK_SH)
    except OSError:
        return None
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """`flock`, since a POSIX lock is dropped when the process merely copies its file."""
    if sys.platform == "win32":
        yield
        return
    path = folder / _LOCK
    # The folder's own lock outlasts a deleted file, and the file's reaches other machines.
    with _flocked(folder, os.O_RDONLY, folder):
        while True:
            with _flocked(path, os.O_RDWR | os.O_CREAT, folder) as descriptor:
                if os.fstat(descriptor).st_nlink:  # Else its last owner has just removed it.
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return


@contextlib.contextmanager
def _flocked(path: Path, flags: int, folder: Path) -> Iterator[int]:
    import fcntl

    _descriptors.add(descriptor := os.open(path, flags, 0o666))
    try:
        try:
            if not _takes(descriptor, fcntl.LOCK_EX):
                time.sleep(0.1)  # `is_held` has it for a moment.
                if not _takes(descriptor, fcntl.LOCK_EX):
                    raise RuntimeError(
                        f"another live run is using {folder}; stop it, or choose another folder"
                    )
        except OSError as error:
            if path != folder:
                warn(f"cannot lock {folder}: {error}")
        yield descriptor
    finally:
        if descriptor in _descriptors:
            _descriptors.remove(descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child may not have closed its copy yet.
            os.close(descriptor)


def _let_go() -> None:
    """Loader workers can outlive a killed run, and must not hold its lock."""
    while _descriptors:
        os.close(_descriptors.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go)
