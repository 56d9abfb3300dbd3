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
_SHARD_FOLDER_NAME = re.compile(r"(?P<file>.+\.pt)\.[0-9a-f]{8}\.shards")
# A folder of shards gets this file once its checkpoint is whole, which may then be moved anywhere.
_FINISHED_MARK = ".finished"


# The files in a folder


def checkpoint_path(folder: Location, step: int) -> Location:
    return folder / f"checkpoint-{step:09d}.pt"


def best_path(folder: Location, metric: str) -> Location:
    safe_name = re.sub(r"[^\w.-]", "_", metric)
    return folder / f"best-{safe_name}.pt"


def checkpoints(folder: Location) -> dict[int, Location]:
    """The folder's checkpoints by step, oldest first."""
    matches = map(_CHECKPOINT_NAME.fullmatch, stores.list_names(folder))
    paths = {int(match[1]): folder / match[0] for match in matches if match}
    return dict(sorted(paths.items()))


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
    names = [name for name in stores.list_names(path.parent) if owner_of(name) == path.name]
    return {name.split(".")[-2]: path.with_name(name) for name in names}


def find_shards(path: Location, token: str) -> Location:
    """The folder with this token beside the file, which may have been renamed since."""
    own = shard_folder_path(path, token)
    names = [name for name in stores.list_names(path.parent) if name.endswith(f".{token}.shards")]
    return own if own.name in names or not names else path.with_name(min(names))


def shards_of(path: Location) -> dict[str, Location]:
    """The folder of shards that the file lists, by its token. A damaged file goes by its name."""
    if not path.is_file():
        return {}
    header = archives.read_header(path)
    if header is None:
        return shard_folders(path)
    token = header.get("shards", {}).get("token")
    return {token: find_shards(path, token)} if token else {}


def mark_finished(shard_folder: Location) -> None:
    stores.write_atomically(shard_folder / _FINISHED_MARK, lambda file: file.write(b"0"))


def _is_finished(shard_folder: Location) -> bool:
    return (shard_folder / _FINISHED_MARK).exists()


@contextlib.contextmanager
def dropping_shards(paths: list[Location]) -> Iterator[None]:
    """The block removes or replaces these files of one folder. Remove their shards after it."""
    folder = paths[0].parent
    paths_by_name = {path.name: path for path in paths}
    shard_names: set[str] = set()
    for name in stores.list_names(folder):
        if path := paths_by_name.get(owner_of(name) or ""):
            shard_names.update(shards.name for shards in shards_of(path).values())
            if not _is_finished(folder / name):
                shard_names.add(name)
    yield
    _remove_unless_listed(folder, shard_names)


def _remove_unless_listed(folder: Location, shard_names: set[str]) -> None:
    """Remove these folders of shards, except those that a file lists, such as a renamed one."""
    if not shard_names:
        return
    names = set(stores.list_names(folder))
    owners_of_others = set(map(owner_of, names - shard_names))
    listed: set[str] = set()
    for name in names:
        has_other_shards = name in owners_of_others and _CHECKPOINT_NAME.fullmatch(name)
        if not has_other_shards and not owner_of(name):
            with contextlib.suppress(PermissionError):  # Then it is someone else's file.
                listed.update(shards.name for shards in shards_of(folder / name).values())
    for name in shard_names - listed:
        stores.remove_tree(folder / name)


def remove(paths: list[Location]) -> None:
    """Remove these files, which are all in one folder, and their shards."""
    if not paths:
        return
    with dropping_shards(paths):
        for path in paths:
            path.unlink(missing_ok=True)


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

    run_id: str | None = None  # None for a damaged file, which is taken for this run's.
    usable: bool = False  # False if it is damaged, or its weights are not finite.
    scheduled: bool = True  # False if it was written only because the run stopped there.
    milestone: bool = False  # A milestone is never removed.

    @classmethod
    def from_header(cls, saved: Mapping[str, Any]) -> CheckpointInfo:
        """The facts about a checkpoint with this content or header."""
        return cls(
            run_id=saved["run_id"],
            usable=not saved["non_finite"],
            scheduled=saved["scheduled"],
            milestone=saved["milestone"],
        )


_FOREIGN = CheckpointInfo(run_id="")  # Nothing shows that this file is a checkpoint of this run.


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
    steps = [
        step
        for step, entry in sorted(entries.items())
        if entry.usable and entry.scheduled
        if not any(target < step < origin for target, origin in abandoned)
    ]
    ordinary = [step for step in steps if not entries[step].milestone]
    if not keep:
        return steps
    too_recent = [step for step in ordinary if ordinary[-1] + 1 - step < margin]
    unneeded = ordinary[: -max(keep, len(too_recent) + 1)]
    return [step for step in steps if step not in unneeded]


def steps_to_remove(
    entries: Mapping[int, CheckpointInfo],
    keep: int,
    abandoned: AbandonedRanges | None,
    margin: int = 0,
) -> list[int]:
    """The steps of the checkpoints that `keep` has no room for.

    A checkpoint that is not usable never pushes out one that is. `abandoned` is None in a run that
    never rolls back to this folder.
    """
    removable = {step: entry for step, entry in entries.items() if not entry.milestone}
    usable_steps = sorted(step for step, entry in removable.items() if entry.usable)
    if abandoned is None:
        kept = set(usable_steps[-keep:])
    else:
        kept = set(roll_back_candidates(removable, keep, abandoned, margin))
    kept.update(usable_steps[-1:])  # A resume goes on from the newest usable one.
    kept.update(sorted(removable)[-1:])  # It may only be unreadable for the moment.
    return sorted(removable.keys() - kept)


# What a run knows about its folders


@attrs.define
class CheckpointFolder:
    """What one run knows about one folder. All hooks that use the folder share this."""

    folder: Location
    protect: Callable[[Location], None] | None = None  # From `stores.locked`, once it is locked.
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
    steps_at_start: set[int] = attrs.Factory(set)  # Of the checkpoints that the run has found.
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
                self.info_by_step[step] = self._read_info(step, path)
            entry = self.info_by_step[step]
            if step in self.milestones:
                entry = entry._replace(milestone=True)
            entries[step] = entry
        return entries

    def _read_info(self, step: int, path: Location) -> CheckpointInfo:
        header = archives.read_header(path)
        if header and header["kind"] == "checkpoint":
            return CheckpointInfo.from_header(header)
        # One that has appeared since the start may be another run's, and still being copied.
        if step in self.steps_at_start and path.is_file() and archives.is_damaged(path):
            return CheckpointInfo()
        return _FOREIGN

    def prune(self, last: int, abandoned: AbandonedRanges | None) -> None:
        """Remove this run's checkpoints up to the new one, `last`, that `keep` has no room for.

        `abandoned` is `self.abandoned` as it was when the save began, since a save may end in the
        background.
        """
        if not self.keep:
            return
        own_ids = (self.info_by_step[last].run_id, None)
        own = {step: entry for step, entry in self.entries(last).items() if entry.run_id in own_ids}
        unneeded = steps_to_remove(own, self.keep, abandoned, self.margin or 0)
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
            header = archives.read_header(path) or {}
            self.get(path.parent).info_by_step[step] = CheckpointInfo(header.get("run_id"))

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
        with contextlib.ExitStack() as stack:
            if ranks.is_main() and not record.protect:
                record.protect = stack.enter_context(stores.locked(folder))
                record.protect(record.folder)
                _remove_leftovers(record.folder)
                record.steps_at_start = set(checkpoints(folder))
            if record.protect:
                record.protect(folder)
            yield record


def _remove_leftovers(folder: Location) -> None:
    """Remove what a kill has left: half-written files, and shards that never got their file."""
    names = set(stores.list_names(folder))
    unfinished = set()
    for name in names:
        owner = owner_of(name)
        if name.startswith(".") and name.endswith(TEMPORARY_SUFFIX):
            (folder / name).unlink(missing_ok=True)
        elif owner and owner not in names and not _is_finished(folder / name):
            unfinished.add(name)
    _remove_unless_listed(folder, unfinished)
