"""Choosing the checkpoint to resume from, when a run's checkpoints are in several places.

A run may save often to a local disk and now and then to a bucket:

    resume=["/scratch/run", "s3://bucket/run"]

The first entry that has a checkpoint says which run this is. Of all that run's checkpoints, the
newest usable one is loaded, wherever it is. A folder that the run saves to must not hold
checkpoints that it does not continue, since it would overwrite or remove them.

A "place" here is a folder or a single file. Rank 0's view of the places decides for all ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
from toolz import unique

from fnhooks.checkpoints.storage import archives, files, folders
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.engine import notes, ranks
from fnhooks.engine.messages import warn
from fnhooks.engine.scope import Scope

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt")


class _Contents(NamedTuple):
    """The checkpoints that one place holds."""

    run_id: str | None  # None if no header can be read.
    steps: list[int]  # Oldest first.
    is_file: bool = False
    is_damaged: bool = False  # Whether damage is why no header can be read.


class _RunPlaces(NamedTuple):
    """The places with checkpoints that belong to the run being resumed."""

    to_load_from: list[Location]
    may_save_to: list[Location]


@attrs.define
class History:
    """Where a run may resume from, and where it did."""

    entries: list[Location] = attrs.Factory(list)  # The places that `resume=` names.
    loaded_file: Location | None = None  # The checkpoint that was loaded.
    # Whether that checkpoint is from a run that could still go on by itself, apart from this one.
    is_branch: bool = False

    def first_source(self) -> Location | None:
        """The first entry that has a checkpoint, or the very first if none has."""
        if not self.entries:
            return None
        first_index = 0
        for index, entry in enumerate(self.entries):
            if _names_a_file(entry) or folders.checkpoints(entry):
                first_index = index
                break
        first_index = ranks.broadcast(first_index, "where to resume from")
        return self.entries[first_index]

    def load(
        self,
        scope: Scope,
        run_folders: folders.RunFolders,
        is_finite: Callable[[dict[str, Any]], bool],
    ) -> dict[str, Any] | None:
        """Read the run's newest intact and finite checkpoint. Return None if it has none."""
        save_folders = [folder.resolve() for folder in run_folders.saved_to()]
        contents = self._find_checkpoints(scope, run_folders)
        run_places = self._places_of_this_run(contents, save_folders)
        sources = {place: contents[place] for place in run_places.to_load_from}
        if sources and all(source.is_file and source.is_damaged for source in sources.values()):
            # This raises `DamagedFile`, which says more than a refusal of the file's folder would.
            _read_newest(sources, is_finite, run_folders)
        for place in contents:
            if place.resolve() in save_folders and place not in run_places.may_save_to:
                self._check_run_continues(scope, place, contents[place])

        if not sources:
            self._warn_of_likely_typo(save_folders)
            return None
        loaded = _read_newest(sources, is_finite, run_folders)
        self.loaded_file = loaded.path
        is_branch = _starts_a_branch(loaded, sources, save_folders)
        self.is_branch = ranks.broadcast(is_branch, "whether it is a branch")
        return loaded.saved

    def branch_point(self, scope: Scope) -> Location | None:
        """The parent's checkpoint that this run began from, if `resume=` still leads to it."""
        step = scope.notes.get(notes.BRANCH_STEP)
        if step is None:
            return None
        # Each entry may be the file itself, or the folder that holds it.
        paths = self.entries + [folders.checkpoint_path(entry, step) for entry in self.entries]
        matches = []
        if scope.is_main:
            matches = [i for i, path in enumerate(paths) if _is_branch_point(path, step, scope)]
        matches = ranks.broadcast(matches, "a branch point")
        return paths[matches[0]] if matches else None

    def _find_checkpoints(
        self, scope: Scope, run_folders: folders.RunFolders
    ) -> dict[Location, _Contents]:
        """What each entry and each folder that the run saves to holds. Empty ones are left out."""
        all_places = [*self.entries, *run_folders.saved_to()]
        places = list(unique(all_places, key=lambda place: place.resolve()))
        listed = _list_places(places, run_folders) if scope.is_main else []
        listed = ranks.broadcast(listed, "the checkpoints")
        return {
            place: contents
            for place, contents in zip(places, listed, strict=True)
            if contents.steps
        }

    def _places_of_this_run(
        self, contents: dict[Location, _Contents], save_folders: list[Location]
    ) -> _RunPlaces:
        """Pick the places that have the run id of the first readable entry of `resume=`.

        A place is "named" if `resume=` lists it, and "unnamed" if the run only saves to it. Take a
        run that saves to "a" and "b", which both hold its checkpoints up to step 200:

            resume=                        loads from    may save to
            "a"                            a, b          a, b
            "a/checkpoint-000000200.pt"    that file     a, b
            "a/checkpoint-000000100.pt"    that file     b only, so `load` raises for a
        """
        entries = [place for place in contents if place in self.entries]
        readable = [place for place in entries if contents[place].run_id]
        first = readable[0] if readable else None
        run_id = None if first is None else contents[first].run_id
        # A place whose headers are all damaged may be this run's too.
        named = [place for place in entries if contents[place].run_id in (None, run_id)]
        if first is None:
            return _RunPlaces(to_load_from=named, may_save_to=named)
        first_folder = _folder_of(first, contents[first])
        if first_folder not in save_folders:
            return _RunPlaces(to_load_from=named, may_save_to=named)

        # The run goes on in its own folder, so `resume=` need not name its other folders.
        others = [place for place in contents if place not in entries]
        unnamed = [
            place
            for place in others
            if contents[place].run_id == run_id or contents[place].is_damaged
        ]
        if not contents[first].is_file:
            return _RunPlaces(to_load_from=named + unnamed, may_save_to=named + unnamed)

        # `resume=` names one file. The run may save beside it only if no checkpoint there is newer.
        (step,) = contents[first].steps
        continued = [
            place
            for place in unnamed
            if place.resolve() != first_folder or contents[place].steps[-1] == step
        ]
        return _RunPlaces(to_load_from=named, may_save_to=named + continued)

    def _check_run_continues(self, scope: Scope, folder: Location, contents: _Contents) -> None:
        """Raise if the run would save among checkpoints that it does not resume from.

        The one exception is a run without `resume=` that goes on from a returned state: `fit` was
        given the state of the run that wrote them, at their newest step or later.
        """
        run_id = ranks.broadcast(scope.run_id, "a run's id")  # Files store rank 0's id.
        newest_step = contents.steps[-1]
        is_continued = contents.run_id == run_id and newest_step <= scope.state.step
        if is_continued and not self.entries:
            return
        suggestion = repr(str(folder))
        if self.entries:
            suggestion = f"[{suggestion}, ...]"
        raise FileExistsError(
            f"{folder} holds checkpoints, up to step {newest_step}, that this run does not "
            f"continue. Pass resume={suggestion} to go on from them, or use another folder"
        )

    def _warn_of_likely_typo(self, save_folders: list[Location]) -> None:
        """For a run that starts afresh: an empty entry is normal only if the run saves there."""
        not_saved_to = [entry for entry in self.entries if entry.resolve() not in save_folders]
        has_other_places = bool(save_folders) or len(self.entries) > 1
        if not_saved_to and has_other_places and ranks.is_main():
            warn(
                f"resume names {not_saved_to[-1]}, which has no checkpoint and which this run does "
                "not save to, so the run starts afresh. Check that name"
            )


def _list_places(places: list[Location], run_folders: folders.RunFolders) -> list[_Contents]:
    """What each place holds.

    A place may be out of reach only if an earlier one has a checkpoint, and the run does not save
    to it.
    """
    listed: list[_Contents] = []
    for place in places:
        try:
            listed.append(_contents_of(place))
        except OSError as error:
            has_checkpoint = any(contents.run_id for contents in listed)
            if place in run_folders.saved_to() or not has_checkpoint:
                raise
            warn(
                f"cannot see whether {place} has a newer checkpoint: {error}. The run resumes from "
                "the checkpoints that it can see. If that folder may have a newer one, start the "
                "job again when it can be read"
            )
            listed.append(_Contents(run_id=None, steps=[]))
    return listed


def _contents_of(place: Location) -> _Contents:
    is_file = place.is_file()
    paths = {folders.step_in_name(place) or 0: place} if is_file else folders.checkpoints(place)
    header = folders.newest_header_among(paths)
    if header is None:
        is_damaged = all(archives.is_damaged(path) for path in paths.values() if path.is_file())
        return _Contents(None, list(paths), is_file, is_damaged)
    steps = [header.get("step", 0)] if is_file else list(paths)
    return _Contents(header["run_id"], steps, is_file)


def _read_newest(
    sources: dict[Location, _Contents],
    is_finite: Callable[[dict[str, Any]], bool],
    run_folders: folders.RunFolders,
) -> LoadedCheckpoint:
    steps_and_paths = []
    for place, contents in sources.items():
        for step in contents.steps:
            path = place if contents.is_file else folders.checkpoint_path(place, step)
            steps_and_paths.append((step, path))
    if len(steps_and_paths) == 1:
        _, path = steps_and_paths[0]
        if path in sources:  # `resume=` names just this file, so there is none to fall back on.
            return LoadedCheckpoint(path, files.read_on_all_ranks(path))
    return read_newest_usable(steps_and_paths, is_finite, run_folders)


def _starts_a_branch(
    loaded: LoadedCheckpoint,
    sources: dict[Location, _Contents],
    save_folders: list[Location],
) -> bool:
    """Whether the run goes back to an older file by name, or saves only to new folders."""
    if loaded.path in sources:
        newest_step = max(folders.checkpoints(loaded.path.parent), default=0)
        if newest_step > loaded.saved["step"]:
            return True
    source_folders = {
        _folder_of(place, contents) for place, contents in sources.items() if contents.run_id
    }
    return bool(save_folders) and source_folders.isdisjoint(save_folders)


def _is_branch_point(path: Location, step: int, scope: Scope) -> bool:
    header = archives.read_header(path) if path.is_file() else None
    if header is None:
        return False
    parent_id = scope.notes.get(notes.PARENT_RUN, header["run_id"])
    return bool(header.get("step") == step and header["run_id"] == parent_id)


def _folder_of(place: Location, contents: _Contents) -> Location:
    folder = place.parent if contents.is_file else place
    return folder.resolve()


def _names_a_file(entry: Location) -> bool:
    """Whether the entry is a file. Raises if it was meant to be one, and is not there."""
    if entry.is_file():
        return True
    if entry.suffix in _FILE_SUFFIXES and not entry.exists():
        raise FileNotFoundError(f"resume must be a folder or an existing file, got {str(entry)!r}")
    if entry.is_symlink() and not entry.exists():
        raise FileNotFoundError(f"resume must not be a link that leads nowhere, got {str(entry)!r}")
    return False


class LoadedCheckpoint(NamedTuple):
    path: Location
    saved: dict[str, Any]


def read_newest_usable(
    steps_and_paths: Sequence[tuple[int, Location]],
    is_finite: Callable[[dict[str, Any]], bool],
    run_folders: folders.RunFolders,
) -> LoadedCheckpoint:
    """Read the newest checkpoint that is intact and finite, or else the newest that is intact.

    Those that were skipped are marked as unusable in `run_folders`. All ranks must call this.
    """
    non_finite: list[Location] = []
    for step, path in sorted(steps_and_paths, key=lambda pair: pair[0], reverse=True):
        try:
            saved = files.read_on_all_ranks(path)
        except files.DamagedFile as error:
            warn(f"{error}; trying the checkpoint before it")
        else:
            if is_finite(saved):
                if non_finite:
                    names = ", ".join(skipped.name for skipped in non_finite)
                    warn(f"weights or statistics are not finite in {names}; resuming from {path}")
                return LoadedCheckpoint(path, saved)
            non_finite.append(path)
            del saved  # Free its memory before the next one is read.
        run_folders.get(path.parent).info_by_step[step] = folders.UNUSABLE

    paths = [path for _, path in steps_and_paths]
    where = " and ".join(unique(str(path.parent) for path in paths))
    if not non_finite:
        names = ", ".join(path.name for path in paths)
        raise files.DamagedFile(
            f"every checkpoint in {where} is damaged: {names}. "
            "Restore one from a backup, or move them away to start afresh"
        )
    newest = non_finite[0]
    warn(f"no checkpoint in {where} is finite; resuming from the newest, {newest.name}")
    return LoadedCheckpoint(newest, files.read_on_all_ranks(newest))
