"""A run's folder: the names in it, its lock, and the choice of a checkpoint to resume from."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnhooks.base import ranks
from fnhooks.base.messages import warn
from fnhooks.current import current
from fnhooks.storage import files

_CHECKPOINT = re.compile(r"checkpoint-(\d{9,})\.pt")
_LOCK = ".fnhooks-lock"

_held: dict[Path, object] = {}  # The operating system's lock does not tell threads apart.
_held_guard = threading.Lock()


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step:09d}.pt"


def best_path(folder: Path, metric: str) -> Path:
    return folder / ("best-" + re.sub(r"[^\w.-]", "_", metric) + ".pt")


def checkpoints(folder: Path) -> dict[int, Path]:
    """The folder's checkpoints by step, oldest first."""
    matches = map(_CHECKPOINT.fullmatch, os.listdir(folder) if folder.is_dir() else ())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    files.remove_shards(path)


def set_aside(path: Path) -> None:
    """Rename another run's file to the first free one of `name.1.ext`, `name.2.ext`, ..."""
    number = 1
    while (free := path.with_name(f"{path.stem}.{number}{path.suffix}")).exists():
        number += 1
    path.rename(free)
    for token, folder in files.shard_folders(path).items():
        folder.rename(files.shard_folder(free, token))
    warn(f"{path} is from another run and is now {free.name}")


def newest_sound(resume: Path) -> tuple[Path, dict[str, Any]] | None:
    """What `resume=` names: that file, or a folder's newest sound checkpoint, or nothing."""
    if resume.is_file():
        return resume, files.read_together(resume)
    if resume.suffix in (".pt", ".pth", ".ckpt") and not resume.is_dir():
        raise FileNotFoundError(f"resume must be a folder or an existing file, got {str(resume)!r}")
    names = ranks.gather([path.name for path in checkpoints(resume).values()], "checkpoints")[0]
    for name in reversed(names):
        try:
            return resume / name, files.read_together(resume / name)
        except files.DamagedFile as error:
            warn(f"{error}; trying the checkpoint before it")
    if names:
        raise files.DamagedFile(
            f"every checkpoint in {resume} is damaged: {', '.join(names)}. "
            "Restore one from a backup, or move them away to start afresh"
        )
    return None


@contextlib.contextmanager
def owned(folder: Path) -> Iterator[None]:
    """Make the folder, prove that it is writable, and keep other runs out of it."""
    if not ranks.is_main():
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"folder must be a writable directory ({error.strerror})"
        raise OSError(error.errno, reason, str(folder)) from None
    folder, run = folder.resolve(), current.get()
    with _held_guard:
        first = folder not in _held
        if _held.setdefault(folder, run) is not run:
            raise _in_use(folder)
    with contextlib.ExitStack() as stack:
        if first:
            stack.callback(_held.pop, folder)
            stack.enter_context(_locked(folder))
            _clear_leftovers(folder)
        yield


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    path = folder / _LOCK
    while True:
        with path.open("ab") as file:
            try:
                # `lockf`, not `flock`: loader workers that outlive a killed run do not inherit it.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise _in_use(folder) from None
                warn(f"cannot lock {folder}: {error}")
            if os.fstat(file.fileno()).st_nlink:  # Else its last owner has just removed it.
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _in_use(folder: Path) -> RuntimeError:
    return RuntimeError(f"another live run is using {folder}; stop it, or choose another folder")


def _clear_leftovers(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if path.name.startswith(".") and path.name.endswith(files.TEMPORARY):
            path.unlink(missing_ok=True)
        elif (match := files.SHARDS.fullmatch(path.name)) and not (folder / match["file"]).exists():
            files.remove_shards(folder / match["file"])
