"""A run's folder: the names in it, its lock, and the choice of a checkpoint to resume from."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from fnhooks.base import ranks
from fnhooks.base.messages import warn
from fnhooks.current import current
from fnhooks.storage import files, locks, retention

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


def newest_sound(
    resume: Path, is_finite: Callable[[dict[str, Any]], bool]
) -> tuple[Path, dict[str, Any]] | None:
    """What `resume=` names: that file, or a folder's newest sound, finite checkpoint, or none."""
    if resume.is_file():
        return resume, files.read_together(resume)
    if resume.suffix in (".pt", ".pth", ".ckpt") and not resume.is_dir():
        raise FileNotFoundError(f"resume must be a folder or an existing file, got {str(resume)!r}")
    if resume.is_symlink() and not resume.exists():
        raise FileNotFoundError(
            f"resume must not be a link that leads nowhere, got {str(resume)!r}"
        )
    steps, spoilt = ranks.gather(list(checkpoints(resume)), "checkpoints")[0], list[Path]()
    for step in reversed(steps):
        try:
            saved = files.read_together(path := checkpoint_path(resume, step))
        except files.DamagedFile as error:
            warn(f"{error}; trying the checkpoint before it")
        else:
            if is_finite(saved):
                if spoilt:
                    names = ", ".join(one.name for one in spoilt)
                    warn(f"the trained parameters are not finite in {names}; resuming from {path}")
                return path, saved
            spoilt.append(path)
            del saved
        shelf(resume).known[step] = retention.Entry()
    if spoilt:
        warn(f"no checkpoint in {resume} is finite; resuming from the newest, {spoilt[0].name}")
        return spoilt[0], files.read_together(spoilt[0])
    if steps:
        names = ", ".join(checkpoint_path(resume, step).name for step in steps)
        raise files.DamagedFile(
            f"every checkpoint in {resume} is damaged: {names}. "
            "Restore one from a backup, or move them away to start afresh"
        )
    return None


@attrs.define
class Shelf:
    """What the hooks of one run that use one folder know of it."""

    folder: Path
    is_owned: bool = False
    has_checkpoints: bool = False
    keep: int | None = None
    wait: Callable[[], None] = lambda: None  # For a save in the background.
    abandoned: retention.Stretches | None = None  # None unless the run rolls back to this folder.
    known: dict[int, retention.Entry] = attrs.Factory(dict)

    def entries(self, last: int) -> dict[int, retention.Entry]:
        """The checkpoints up to a step. Later ones were passed over, and will be written anew."""
        found = {step: path for step, path in checkpoints(self.folder).items() if step <= last}
        for step in found.keys() - self.known.keys():
            saved = files.header(found[step])
            self.known[step] = retention.Entry.of(saved) if saved else retention.Entry()
        return {step: self.known[step] for step in found}

    def prune(self, last: int, abandoned: retention.Stretches | None) -> None:
        if self.keep:
            surplus = retention.surplus(self.entries(last), self.keep, abandoned)
            remove([checkpoint_path(self.folder, step) for step in surplus])
            for step in surplus:
                del self.known[step]


def shelf(folder: Path) -> Shelf:
    return shelves().setdefault(folder.resolve(), Shelf(folder))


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
    shared = shelf(folder)
    first, shared.is_owned = not shared.is_owned, True
    if not first or not ranks.is_main():
        yield shared
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"folder must be a writable directory ({error.strerror})"
        raise OSError(error.errno, reason, str(folder)) from None
    with locks.locked(folder):
        _clear_leftovers(folder)
        yield shared


def _clear_leftovers(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if path.name.startswith(".") and path.name.endswith(files.TEMPORARY):
            path.unlink(missing_ok=True)
        elif (match := files.SHARDS.fullmatch(path.name)) and not (folder / match["file"]).exists():
            files.remove_shards(folder / match["file"])
