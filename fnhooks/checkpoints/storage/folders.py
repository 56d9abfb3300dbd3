"""A run's folder: the names of its files, and which checkpoints to keep. It needs no torch.

    run/
        checkpoint-000000100.pt
        checkpoint-000000200.pt
        best-loss.pt
        best-loss.1.pt    Another run's file, which was set aside.

Several hooks may use one folder. They share one `CheckpointFolder`, which `RunFolders` hands out.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import attrs

from fnhooks.checkpoints.storage import archives, stores
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.checkpoints.storage.urls import TEMPORARY_SUFFIX
from fnhooks.engine import ranks
from fnhooks.engine.messages import warn
from fnhooks.schedules import At, Schedule

L = TypeVar("L", bound=Location)

# For each roll-back, the step that it went back to and the step that it came from. Only the steps
# between the two are abandoned: `(100, 103)` abandons 101 and 102.
AbandonedRanges: TypeAlias = Sequence[Sequence[int]]

_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d{9,})\.pt")
_SHARD_FOLDER_NAME = re.compile(r"(?P<file>.+\.pt)\.(?P<token>[0-9a-f]{8})\.shards")


# The files in a folder


def checkpoint_path(folder: Location, step: int) -> Location:
    return folder / f"checkpoint-{step:09d}.pt"


def best_path(folder: Location, metric: str) -> Location:
    safe_name = re.sub(r"[^\w.-]", "_", metric)
    return folder / f"best-{safe_name}.pt"


def checkpoints(folder: Location) -> dict[int, Location]:
    """The folder's checkpoints by step, oldest first."""
    steps_and_paths = []
    for name in stores.list_names(folder):
        if match := _CHECKPOINT_NAME.fullmatch(name):
            steps_and_paths.append((int(match[1]), folder / name))
    return dict(sorted(steps_and_paths))


def step_in_name(path: Location) -> int | None:
    """The step that a checkpoint is named after. For any other name, None."""
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def shard_folder_path(path: Location, token: str) -> Location:
    return path.with_name(f"{path.name}.{token}.shards")


def owner_of(name: str) -> str | None:
    """The name of the file that a folder of shards belongs to. For any other name, None."""
    match = _SHARD_FOLDER_NAME.fullmatch(name)
    return match["file"] if match else None


def shard_folders(path: Location) -> dict[str, Location]:
    """The folders of shards that are named after this file, by their token."""
    folders = {}
    for name in stores.list_names(path.parent):
        match = _SHARD_FOLDER_NAME.fullmatch(name)
        if match and match["file"] == path.name:
            folders[match["token"]] = path.with_name(name)
    return folders


def remove(paths: list[Location]) -> None:
    """Remove these files, which are all in one folder, and their shards."""
    if not paths:
        return
    for path in paths:
        path.unlink(missing_ok=True)
    folder = paths[0].parent
    removed_names = {path.name for path in paths}
    for name in stores.list_names(folder):
        if owner_of(name) in removed_names:
            stores.remove_tree(folder / name)


def set_aside(path: L, *, quietly: bool = False) -> L:
    """Rename another run's file, and warn of that."""
    free = rename_to_numbered(path)
    if not quietly:
        warn(f"{path} is from another run and is now {free.name}")
    return free


def rename_to_numbered(path: L) -> L:
    """Rename a file to the first free one of `name.1.ext`, `name.2.ext`, ..."""
    free = numbered_path(path, set_aside_count(path) + 1)
    for token, folder in shard_folders(path).items():
        if stores.list_names(folder):  # Some stores go on listing a folder that has been emptied.
            folder.rename(shard_folder_path(free, token))  # type: ignore[arg-type]
    path.rename(free)  # type: ignore[arg-type]
    return free


def set_aside_count(path: Location) -> int:
    """How many earlier files of this name have been set aside."""
    count = 0
    while numbered_path(path, count + 1).exists():
        count += 1
    return count


def numbered_path(path: L, number: int) -> L:
    return cast(L, path.with_name(f"{path.stem}.{number}{path.suffix}"))


def newest_header(folder: Location) -> dict[str, Any] | None:
    """The header of the folder's newest checkpoint whose header can be read."""
    return newest_header_among(checkpoints(folder))


def newest_header_among(paths: dict[int, Location]) -> dict[str, Any] | None:
    """`newest_header`, for a caller that has the result of `checkpoints` already."""
    for path in reversed(paths.values()):
        if header := archives.read_header(path):
            return header
    return None


# Which checkpoints to keep


class CheckpointInfo(NamedTuple):
    """The facts about one checkpoint that decide whether it is kept."""

    run_id: str | None = None  # None if the file cannot be read.
    finite: bool = False
    scheduled: bool = True  # False if it was written only because the run stopped there.
    milestone: bool = False  # A milestone is never removed.

    @classmethod
    def from_header(cls, saved: Mapping[str, Any]) -> CheckpointInfo:
        """The facts about a checkpoint with this content or header."""
        return cls(
            run_id=saved["run_id"],
            finite=not saved["non_finite"],
            scheduled=saved["scheduled"],
            milestone=saved["milestone"],
        )


_UNUSABLE = CheckpointInfo()


def roll_back_candidates(
    entries: Mapping[int, CheckpointInfo],
    keep: int | None,
    abandoned: AbandonedRanges,
    margin: int = 0,
) -> list[int]:
    """The steps that a roll-back may go back to, oldest first.

    Only scheduled checkpoints count, so the answer is the same whether or not the run was ever
    interrupted. They are the last `keep`, and any older ones that `margin` needs now or later.
    """
    milestones = []
    ordinary = []
    for step, entry in sorted(entries.items()):
        is_abandoned = any(target < step < origin for target, origin in abandoned)
        if is_abandoned or not entry.finite or not entry.scheduled:
            continue
        if entry.milestone:
            milestones.append(step)
        else:
            ordinary.append(step)
    if keep and ordinary:
        next_step = ordinary[-1] + 1
        old_enough = [step for step in ordinary if step <= next_step - margin]
        too_recent_count = len(ordinary) - len(old_enough)
        ordinary = ordinary[-max(keep, too_recent_count + 1) :]
    return sorted(milestones + ordinary)


def steps_to_remove(
    entries: Mapping[int, CheckpointInfo],
    keep: int,
    abandoned: AbandonedRanges | None,
    margin: int = 0,
) -> list[int]:
    """The steps of the checkpoints that `keep` has no room for.

    A checkpoint that is not finite never pushes out a finite one. `abandoned` is None in a run
    that never rolls back to this folder.
    """
    removable = {step: entry for step, entry in entries.items() if not entry.milestone}
    finite_steps = sorted(step for step, entry in removable.items() if entry.finite)
    if abandoned is None:
        kept = set(finite_steps[-keep:])
    else:
        kept = set(roll_back_candidates(removable, keep, abandoned, margin))
    kept.update(finite_steps[-1:])  # A resume goes on from the newest finite one.
    kept.update(sorted(removable)[-1:])  # It may only be unreadable for the moment.
    return sorted(removable.keys() - kept)


# What a run knows about its folders


@attrs.define
class CheckpointFolder:
    """What one run knows about one folder. All hooks that use the folder share this."""

    folder: Location
    is_owned: bool = False  # Whether this run has taken the folder's lock.
    is_saved_to: bool = False  # Whether a `checkpoint` hook of this run saves here.
    best_files: set[str] = attrs.Factory(set)  # The names of the best files that the run writes.
    keep: int | None = None
    milestones: Schedule = attrs.Factory(lambda: At([]))
    spared: set[int] = attrs.Factory(set)  # Steps that are not pruned, whatever `keep` says.
    # Waits for a save that runs in the background.
    wait_for_save: Callable[[], None] = lambda: None
    abandoned: AbandonedRanges | None = None  # None unless the run rolls back to this folder.
    margin: int | None = None  # The largest of the `roll_back` hooks that go back to this folder.
    # After a resume from elsewhere, the last step whose checkpoint should be here and is not.
    last_lost_step: int | None = None
    info_by_step: dict[int, CheckpointInfo] = attrs.Factory(dict)  # A cache.

    def entries(self, last: int) -> dict[int, CheckpointInfo]:
        """The checkpoints up to the step `last`.

        Later ones were skipped by the resume, and will be written again.
        """
        entries = {}
        for step, path in checkpoints(self.folder).items():
            if step > last:
                break
            if step not in self.info_by_step:
                header = archives.read_header(path)
                self.info_by_step[step] = (
                    CheckpointInfo.from_header(header)
                    if header and header["kind"] == "checkpoint"
                    else _UNUSABLE
                )
            entry = self.info_by_step[step]
            if step in self.milestones:
                entry = entry._replace(milestone=True)
            entries[step] = entry
        return entries

    def prune(self, last: int, abandoned: AbandonedRanges | None) -> None:
        """Remove the checkpoints up to the step `last` that `keep` has no room for.

        `abandoned` is `self.abandoned` as it was when the save began, since a save may end in the
        background.
        """
        if not self.keep:
            return
        unneeded = steps_to_remove(self.entries(last), self.keep, abandoned, self.margin or 0)
        steps = set(unneeded) - self.spared
        remove([checkpoint_path(self.folder, step) for step in sorted(steps)])
        for step in steps:
            del self.info_by_step[step]


class RunFolders:
    """The folders that the hooks of one run use."""

    def __init__(self) -> None:
        self._by_resolved_path: dict[Location, CheckpointFolder] = {}

    def get(self, folder: Location) -> CheckpointFolder:
        return self._by_resolved_path.setdefault(folder.resolve(), CheckpointFolder(folder))

    def mark_unusable(self, path: Location) -> None:
        """Note that a checkpoint is damaged or not finite, which its header may not show."""
        step = step_in_name(path)
        if step is not None:
            self.get(path.parent).info_by_step[step] = _UNUSABLE

    def wait_for_saves(self) -> None:
        """Wait until each checkpoint that is being written in the background is whole."""
        for record in self._by_resolved_path.values():
            record.wait_for_save()

    def saved_to(self) -> list[Location]:
        """The folders that the run writes checkpoints to."""
        records = self._by_resolved_path.values()
        return [record.folder for record in records if record.is_saved_to]

    @contextlib.contextmanager
    def locked(self, folder: Location) -> Iterator[CheckpointFolder]:
        """Make the folder, prove that it is writable, and keep other runs out during the block."""
        record = self.get(folder)
        if record.is_owned or not ranks.is_main():
            yield record
            return
        with stores.locked(folder):
            record.is_owned = True
            _remove_leftovers(folder)
            yield record


def _remove_leftovers(folder: Location) -> None:
    """Remove what a killed run has left: half-written files, and shards without their file."""
    names = set(stores.list_names(folder))
    for name in names:
        owner = owner_of(name)
        if name.startswith(".") and name.endswith(TEMPORARY_SUFFIX):
            (folder / name).unlink(missing_ok=True)
        elif owner is not None and owner not in names:
            stores.remove_tree(folder / name)
