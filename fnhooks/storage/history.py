"""A run's checkpoints, in however many folders, as one history."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
from toolz import unique

from fnhooks.base import notes, ranks
from fnhooks.base.messages import warn
from fnhooks.run.scope import Scope
from fnhooks.storage import files, folders
from fnhooks.storage.stores import Location


class _Holding(NamedTuple):
    """What a folder, or a single file, holds."""

    run_id: str | None  # None: no header can be read.
    steps: list[int]
    is_file: bool = False

    @classmethod
    def of(cls, place: Location) -> _Holding:
        if not place.is_file():
            return cls(folders.run_id_in(place), list(folders.checkpoints(place)))
        saved = files.header(place) or {}
        return cls(saved.get("run_id"), [saved.get("step", 0)], is_file=True)


@attrs.define
class History:
    """The first entry of `resume=` with a checkpoint says which run this is."""

    entries: list[Location] = attrs.Factory(list)
    file: Location | None = None  # The checkpoint that was loaded.
    is_branch: bool = False  # Whether that was of a run which could still go on by itself.

    def first(self) -> Location | None:
        """The first entry that has a checkpoint; if none has, the very first."""
        if not self.entries:
            return None
        found = (i for i, e in enumerate(self.entries) if _is_file(e) or folders.checkpoints(e))
        return self.entries[ranks.gather(next(found, 0), "where to resume from")[0]]

    def load(
        self,
        scope: Scope,
        run_folders: folders.RunFolders,
        is_finite: Callable[[dict[str, Any]], bool],
    ) -> dict[str, Any] | None:
        """Read the run's newest sound and finite checkpoint, wherever it is."""
        saved_to = [folder.resolve() for folder in run_folders.saved_to()]
        places = list(
            unique([*self.entries, *run_folders.saved_to()], key=lambda one: one.resolve())
        )
        surveyed = ranks.gather(
            _survey(places, run_folders) if scope.is_main else [], "the checkpoints"
        )[0]
        held = {place: one for place, one in zip(places, surveyed, strict=True) if one.steps}
        own, allowed = self._own(held, saved_to)
        for place in held:
            if place.resolve() in saved_to and place not in allowed:
                self._check_goes_on(scope, place, held[place])
        if not own:
            self._check_fresh_start(saved_to)
            return None
        self.file, saved = _newest({place: held[place] for place in own}, is_finite, run_folders)
        homes = {_home(place, held[place]) for place in own if held[place].run_id}
        later = folders.checkpoints(self.file.parent) if self.file in own else {}
        leaves = max(later, default=0) > saved["step"] or (saved_to and homes.isdisjoint(saved_to))
        self.is_branch = ranks.gather(bool(leaves), "whether it is a branch")[0]
        return saved

    def _own(
        self, held: dict[Location, _Holding], saved_to: list[Location]
    ) -> tuple[list[Location], list[Location]]:
        """The places to resume from, and the folders with checkpoints that may be saved to."""
        listed = [place for place in held if place in self.entries]
        first = next((place for place in listed if held[place].run_id), None)
        run_id = first and held[first].run_id
        own = [place for place in listed if held[place].run_id in (None, run_id)]
        if first is None or (home := _home(first, held[first])) not in saved_to:
            return own, own
        # The run's other folders need not be listed.
        others = [place for place in held if place not in listed and held[place].run_id == run_id]
        if not held[first].is_file:
            return own + others, own + others
        (step,) = held[first].steps
        return own, own + [p for p in others if p.resolve() != home or held[p].steps[-1] == step]

    def _check_goes_on(self, scope: Scope, folder: Location, held: _Holding) -> None:
        """Only a state that a run has returned may continue checkpoints without loading one."""
        run_id = ranks.gather(scope.run_id, "a run's id")[0]  # Files have rank 0's.
        if self.entries or held.steps[-1] > scope.state.step or held.run_id != run_id:
            others = f"[{str(folder)!r}, ...]" if self.entries else repr(str(folder))
            raise FileExistsError(
                f"{folder} holds checkpoints, up to step {held.steps[-1]}, that this run does not "
                f"continue. Pass resume={others} to go on from them, or use another folder"
            )

    def _check_fresh_start(self, saved_to: list[Location]) -> None:
        stray = [entry for entry in self.entries if entry.resolve() not in saved_to]
        if stray and (saved_to or len(self.entries) > 1) and ranks.is_main():
            warn(
                f"resume names {stray[-1]}, which has no checkpoint and which this run does not "
                "save to, so the run starts afresh. Check that name"
            )

    def branch_point(self, scope: Scope) -> Location | None:
        """The parent's checkpoint that this run began from, if `resume=` still leads to it."""
        if (step := scope.notes.get(notes.BRANCH_STEP)) is None:
            return None
        paths = [*self.entries, *(folders.checkpoint_path(entry, step) for entry in self.entries)]

        def is_it(path: Location) -> bool:
            saved = (files.header(path) if path.is_file() else None) or {}
            parent = scope.notes.get(notes.PARENT_RUN, saved.get("run_id"))
            return (saved.get("step"), saved.get("run_id")) == (step, parent)

        found = [number for number, path in enumerate(paths) if scope.is_main and is_it(path)]
        return next((paths[number] for number in ranks.gather(found, "a branch point")[0]), None)


def _newest(
    held: dict[Location, _Holding],
    is_finite: Callable[[dict[str, Any]], bool],
    run_folders: folders.RunFolders,
) -> tuple[Location, dict[str, Any]]:
    paths = [
        (step, place if one.is_file else folders.checkpoint_path(place, step))
        for place, one in held.items()
        for step in one.steps
    ]
    if len(paths) == 1 and paths[0][1] in held:  # A file that is named has no stand-in.
        return paths[0][1], files.read_on_all_ranks(paths[0][1])
    return folders.newest_sound(paths, is_finite, run_folders)


def _home(place: Location, held: _Holding) -> Location:
    return (place.parent if held.is_file else place).resolve()


def _survey(places: list[Location], run_folders: folders.RunFolders) -> list[_Holding]:
    found: list[_Holding] = []
    for place in places:
        try:
            found.append(_Holding.of(place))
        except OSError as error:
            if place in run_folders.saved_to() or not any(one.run_id for one in found):
                raise
            warn(f"cannot see whether {place} has a newer checkpoint: {error}")
            found.append(_Holding(None, []))
    return found


def _is_file(entry: Location) -> bool:
    """Raises for what was meant to be a file, and is not there."""
    if entry.is_file():
        return True
    if entry.suffix in (".pt", ".pth", ".ckpt") and not entry.exists():
        raise FileNotFoundError(f"resume must be a folder or an existing file, got {str(entry)!r}")
    if entry.is_symlink() and not entry.exists():
        raise FileNotFoundError(f"resume must not be a link that leads nowhere, got {str(entry)!r}")
    return False
