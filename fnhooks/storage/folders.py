"""A run's folder: the names in it, its lock, and which of its checkpoints are sound."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import attrs

from fnhooks.base import ranks
from fnhooks.base.messages import warn
from fnhooks.schedules import At, Schedule
from fnhooks.storage import files, shard_files, stores
from fnhooks.storage.stores import Location
from fnhooks.storage.urls import TEMPORARY

L = TypeVar("L", bound=Location)

_CHECKPOINT = re.compile(r"checkpoint-(\d{9,})\.pt")


def checkpoint_path(folder: Location, step: int) -> Location:
    return folder / f"checkpoint-{step:09d}.pt"


def best_path(folder: Location, metric: str) -> Location:
    return folder / ("best-" + re.sub(r"[^\w.-]", "_", metric) + ".pt")


def checkpoints(folder: Location) -> dict[int, Location]:
    """The folder's checkpoints by step, oldest first."""
    matches = map(_CHECKPOINT.fullmatch, stores.names(folder))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def remove(paths: list[Location]) -> None:
    """Remove these files of one folder, with their shards."""
    for path in paths:
        path.unlink(missing_ok=True)
    gone = {path.name for path in paths}
    for name in stores.names(paths[0].parent) if paths else ():
        if (match := shard_files.SHARDS.fullmatch(name)) and match["file"] in gone:
            stores.remove_tree(paths[0].with_name(name))


def numbered_path(path: L, number: int) -> L:
    return cast(L, path.with_name(f"{path.stem}.{number}{path.suffix}"))


def set_aside_count(path: Location) -> int:
    return next(n for n in itertools.count() if not numbered_path(path, n + 1).exists())


def set_aside(path: L) -> L:
    """Rename another run's file to the first free one of `name.1.ext`, `name.2.ext`, ..."""
    free = numbered_path(path, set_aside_count(path) + 1)
    for token, folder in shard_files.shard_folders(path).items():
        if stores.names(folder):  # Some stores go on listing a folder that has been emptied.
            folder.rename(shard_files.shard_folder(free, token))  # type: ignore[arg-type]
    path.rename(free)  # type: ignore[arg-type]
    warn(f"{path} is from another run and is now {free.name}")
    return free


def newest_header(folder: Location) -> dict[str, Any] | None:
    """That of the newest checkpoint whose header can be read."""
    return next(filter(None, map(files.header, reversed(checkpoints(folder).values()))), None)


def run_id_in(folder: Location) -> str | None:
    return (newest_header(folder) or {}).get("run_id")


def newest_sound(
    paths: Sequence[tuple[int, Location]],
    is_finite: Callable[[dict[str, Any]], bool],
    run_folders: RunFolders,
) -> tuple[Location, dict[str, Any]]:
    """Of these steps and checkpoints, the newest that is whole and finite, or else whole."""
    spoilt: list[Location] = []
    for step, path in sorted(paths, key=lambda found: -found[0]):
        try:
            saved = files.read_on_all_ranks(path)
        except files.DamagedFile as error:
            warn(f"{error}; trying the checkpoint before it")
        else:
            if is_finite(saved):
                if spoilt:
                    names = ", ".join(one.name for one in spoilt)
                    warn(f"weights or statistics are not finite in {names}; resuming from {path}")
                return path, saved
            spoilt.append(path)
            del saved
        run_folders.get(path.parent).known[step] = Entry()
    where = " and ".join(dict.fromkeys(str(path.parent) for _, path in paths))
    if not spoilt:
        raise files.DamagedFile(
            f"every checkpoint in {where} is damaged: {', '.join(path.name for _, path in paths)}. "
            "Restore one from a backup, or move them away to start afresh"
        )
    warn(f"no checkpoint in {where} is finite; resuming from the newest, {spoilt[0].name}")
    return spoilt[0], files.read_on_all_ranks(spoilt[0])


@attrs.define
class CheckpointFolder:
    """What the hooks of one run that use one folder know of it."""

    folder: Location
    is_owned: bool = False
    has_checkpoints: bool = False
    best_files: set[str] = attrs.Factory(set)  # The names of those that the run writes.
    keep: int | None = None
    milestones: Schedule = attrs.Factory(lambda: At([]))
    wait: Callable[[], None] = lambda: None  # For a save in the background.
    abandoned: Stretches | None = None  # None unless the run rolls back to this folder.
    lost: int | None = None  # After a resume from elsewhere, the last step that it should have had.
    known: dict[int, Entry] = attrs.Factory(dict)

    def entries(self, last: int) -> dict[int, Entry]:
        """The checkpoints up to a step. Later ones were passed over, and will be written anew."""
        found = {step: path for step, path in checkpoints(self.folder).items() if step <= last}
        for step in found.keys() - self.known.keys():
            saved = files.header(found[step])
            self.known[step] = Entry.of(saved) if saved else Entry()
        milestones = {
            s: self.known[s]._replace(milestone=True) for s in found if s in self.milestones
        }
        return {step: self.known[step] for step in found} | milestones

    def prune(self, last: int, abandoned: Stretches | None) -> None:
        if self.keep:
            unwanted = surplus(self.entries(last), self.keep, abandoned)
            remove([checkpoint_path(self.folder, step) for step in unwanted])
            for step in unwanted:
                del self.known[step]


class RunFolders:
    """The folders that the hooks of one run use."""

    def __init__(self) -> None:
        self._by_resolved_path: dict[Location, CheckpointFolder] = {}

    def get(self, folder: Location) -> CheckpointFolder:
        return self._by_resolved_path.setdefault(folder.resolve(), CheckpointFolder(folder))

    def saved_to(self) -> list[Location]:
        """The folders that the run writes checkpoints to."""
        return [one.folder for one in self._by_resolved_path.values() if one.has_checkpoints]

    @contextlib.contextmanager
    def owned(self, folder: Location) -> Iterator[CheckpointFolder]:
        """Make the folder, prove that it is writable, and keep other runs out of it."""
        known = self.get(folder)
        if known.is_owned or not ranks.is_main():
            yield known
            return
        with stores.locked(folder):
            known.is_owned, names = True, set(stores.names(folder))
            for name in names:  # What a kill has left behind.
                if name.startswith(".") and name.endswith(TEMPORARY):
                    (folder / name).unlink(missing_ok=True)
                elif (match := shard_files.SHARDS.fullmatch(name)) and match["file"] not in names:
                    stores.remove_tree(folder / name)
            yield known


class Entry(NamedTuple):
    run_id: str | None = None  # None: the file cannot be read.
    finite: bool = False
    scheduled: bool = True  # Not written only because the run stopped there.
    milestone: bool = False

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Entry:
        finite, scheduled = not saved.get("non_finite"), saved.get("scheduled", True)
        return cls(saved["run_id"], finite, scheduled, saved.get("milestone", False))


Stretches = Sequence[Sequence[int]]  # Of each roll-back, the steps that it went to and from.


def candidates(entries: Mapping[int, Entry], keep: int | None, abandoned: Stretches) -> list[int]:
    """What a roll-back may go to, oldest first: the same whether or not the run was ever cut."""
    usable = [
        step
        for step, entry in sorted(entries.items())
        if entry.finite and entry.scheduled and not any(to < step < of for to, of in abandoned)
    ]
    newest = {*[step for step in usable if not entries[step].milestone][-(keep or 0) :]}
    return [step for step in usable if step in newest or entries[step].milestone]


def surplus(entries: Mapping[int, Entry], keep: int, abandoned: Stretches | None) -> list[int]:
    """What to remove. `abandoned` is None in a run that never rolls back to this folder.

    A checkpoint that is not finite never pushes out a finite one.
    """
    entries = {step: entry for step, entry in entries.items() if not entry.milestone}
    finite = [step for step, entry in sorted(entries.items()) if entry.finite]
    kept = set(finite[-keep:] if abandoned is None else candidates(entries, keep, abandoned))
    kept |= set(finite[-1:])  # Where a resume goes on.
    since = [step for step in sorted(entries) if step > max(finite, default=-1)]
    return sorted(entries.keys() - kept - set(since[-max(1, keep - len(kept)) :]))
