"""Keeping a second live run out of a folder."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fnhooks.base.messages import warn

_LOCK = ".fnhooks-lock"
_descriptors: set[int] = set()


def in_use(folder: object) -> RuntimeError:
    return RuntimeError(f"another live run is using {folder}; stop it, or choose another folder")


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
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise in_use(folder) from None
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
