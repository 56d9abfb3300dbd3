"""A run's folder: the names in it, its lock, and the choice of a checkpoint to resume from."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from fnhooks.base import ranks
from fnhooks.base.messages import warn
from fnhooks.current import current
from fnhooks.storage import files, locks

_CHECKPOINT = re.compile(r"checkpoint-(\d{9,})\.pt")


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step:09d}.pt"


def best_path(folder: Path, metric: str) -> Path:
    return folder / ("best-" + re.sub(r"[^\w.-]", "_", metric) + ".pt")


def checkpoints(folder: Path) -> dict[int, Path]:
    """The folder's checkpoints by step, oldest first."""
    matches = map(_CHECKPOINT.fullmatch, os.listdir(folder) if folder.is_dir() else ())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def remove(paths: list[Path]) -> None:
    """Remove these files of one folder, with their shards."""
    for path in paths:
        path.unlink(missing_ok=True)
    gone = {path.name for path in paths}
    for name in os.listdir(paths[0].parent) if paths else ():
        if (match := files.SHARDS.fullmatch(name)) and match["file"] in gone:
            shutil.rmtree(paths[0].with_name(name), ignore_errors=True)


def _aside(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}")


def set_aside_so_far(path: Path) -> int:
    return next(n for n in itertools.count() if not os.path.lexists(_aside(path, n + 1)))


def set_aside(path: Path) -> Path:
    """Rename another run's file to the first free one of `name.1.ext`, `name.2.ext`, ..."""
    path.rename(free := _aside(path, set_aside_so_far(path) + 1))
    for token, folder in files.shard_folders(path).items():
        folder.rename(files.shard_folder(free, token))
    warn(f"{path} is from another run and is now {free.name}")
    return free


def newest_sound(resume: Path) -> tuple[Path, dict[str, Any]] | None:
    """What `resume=` names: that file, or a folder's newest sound checkpoint, or nothing."""
    if resume.is_file():
        return resume, files.read_together(resume)
    if resume.suffix in (".pt", ".pth", ".ckpt") and not resume.is_dir():
        raise FileNotFoundError(f"resume must be a folder or an existing file, got {str(resume)!r}")
    if resume.is_symlink() and not resume.exists():
        raise FileNotFoundError(
            f"resume must not be a link that leads nowhere, got {str(resume)!r}"
        )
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


@attrs.define
class Shelf:
    """What the hooks of one run that use one folder know of it."""

    has_checkpoints: bool = False


def shelves() -> dict[Path, Shelf]:
    """Those of the current run, by their resolved folder."""
    found: dict[Path, Shelf] = (
        run.scratch.setdefault("shelves", {}) if (run := current.get()) else {}
    )
    return found


def is_branch(resume: Path, source: Path, step: int) -> bool:
    """Whether a run that loads `source` leaves behind a run that could still go on by itself."""
    saved_to = [folder for folder, shelf in shelves().items() if shelf.has_checkpoints]
    elsewhere = bool(saved_to) and source.parent.resolve() not in saved_to
    return elsewhere or (resume == source and max(checkpoints(source.parent), default=0) > step)


@contextlib.contextmanager
def owned(folder: Path) -> Iterator[Shelf]:
    """Make the folder, prove that it is writable, and keep other runs out of it."""
    first = folder.resolve() not in shelves()
    shelf = shelves().setdefault(folder.resolve(), Shelf())
    if not first or not ranks.is_main():
        yield shelf
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"folder must be a writable directory ({error.strerror})"
        raise OSError(error.errno, reason, str(folder)) from None
    with locks.locked(folder):
        _clear_leftovers(folder)
        yield shelf


def _clear_leftovers(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if path.name.startswith(".") and path.name.endswith(files.TEMPORARY):
            path.unlink(missing_ok=True)
        elif (match := files.SHARDS.fullmatch(path.name)) and not (folder / match["file"]).exists():
            files.remove_shards(folder / match["file"])
