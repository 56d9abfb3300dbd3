"""The files of one metric's best weights: which are this run's, and which of them to keep."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fnhooks import readings
from fnhooks.base import ranks
from fnhooks.base.messages import warn
from fnhooks.readings import Mode, Reading
from fnhooks.resume.resuming import Source
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import files, folders, stores
from fnhooks.storage.stores import Location


def key_of(path: Location) -> str:
    return f"save_best:{path.parent.resolve() / path.name}"


def runner_up(best: Location, step: int) -> Location:
    return best.with_name(f"{best.stem}.step-{step:09d}.pt")


def runners_up(best: Location) -> list[Location]:
    pattern = re.compile(re.escape(best.stem) + r"\.step-\d{9,}\.pt")
    return [
        best.with_name(name)
        for name in sorted(stores.names(best.parent))
        if pattern.fullmatch(name)
    ]


def is_inherited(saved: Mapping[str, Any], state: State) -> bool:
    """Whether it is the very best value that this run has had from the one that it branched off."""
    carried = (scope := Scope.current()) is not None and saved["step"] <= scope.first_step > 0
    return carried and state.best.get(saved["metric"]) == (saved["value"], saved["step"])


class BestFiles:
    """Rank 0 touches the files. All ranks know what they hold, and so decide alike."""

    def __init__(self, scope: Scope, path: Location, metric: str, mode: Mode, keep: int) -> None:
        self.scope, self.path, self.metric, self.mode, self.keep = scope, path, metric, mode, keep
        self.best: Reading | None = None  # It may be newer than the checkpoint.
        self.others: list[Reading] = []
        self.foreign: list[Location] = []  # They are set aside when this run first writes.

    def start(self, state: State, own_folder: bool) -> None:
        if ranks.is_main():
            self._find(state, own_folder)
            self._prune()
        self.best, self.others = ranks.gather((self.best, self.others), "the best files")[0]

    def _find(self, state: State, own_folder: bool) -> None:
        source, inherited = self.scope.shared(Source).file, False
        if source and self.metric in state.best and not self.path.exists():
            self._copy_if_inherited(source.with_name(self.path.name), state)
        for path in [self.path] * self.path.exists() + runners_up(self.path):
            saved = self._header(path) if source or state.step else None
            inherited = inherited or (saved is not None and is_inherited(saved, state))
            # What it inherits stays the parent's file, unless it lies in this run's own folder.
            if not saved or not (
                saved["run_id"] == self.scope.run_id or (own_folder and is_inherited(saved, state))
            ):
                self.foreign.append(path)
            elif path == self.path:
                self.best = Reading(saved["value"], saved["step"])
            else:
                self.others.append(Reading(saved["value"], saved["step"]))
        if self.metric in state.best and not self.best and not inherited:
            warn(
                f"{self.path} does not hold this run's best weights, of step "
                f"{state.best[self.metric].step}. Put that file back; a better value will write "
                "a new one"
            )

    def _header(self, path: Location) -> dict[str, Any] | None:
        try:
            saved = files.checked_header(path)
        except files.DamagedFile as error:
            warn(f"{error}; the next best value will replace it")
            return None
        return (
            saved if (saved.get("metric"), saved.get("mode")) == (self.metric, self.mode) else None
        )

    def _copy_if_inherited(self, source: Location, state: State) -> None:
        if source.is_file() and (saved := self._header(source)) and is_inherited(saved, state):
            files.copy(source, self.path)

    def place_for(self, reading: Reading, is_best: bool) -> Location | None:
        """The file for these weights, if they are among the best."""
        if is_best and readings.improves(reading.value, self.best and self.best.value, self.mode):
            return self.path
        rival = next(
            (one for one in (self.best, *self.others) if one and one.step == reading.step), None
        )
        if rival is not None and rival is self.best:
            return None
        if rival is None and len(self.others) >= self.keep - 1:
            if not self.others:
                return None
            rival = self._ranked()[-1]
        good = readings.improves(reading.value, rival and rival.value, self.mode)
        return runner_up(self.path, reading.step) if good else None

    def add(self, reading: Reading, write: files.Pending) -> None:
        """At every moment, each set of weights that is to be kept is whole in some file."""
        path = write.path
        demoted = self.best if path == self.path and self.keep > 1 else None
        demoted = None if demoted and demoted.step == reading.step else demoted
        if ranks.is_main():
            while self.foreign:
                if (other := self.foreign.pop()).exists():
                    folders.set_aside(other)
            if demoted and self.path.exists():
                files.copy(self.path, runner_up(self.path, demoted.step))
            write()
        if path == self.path:
            self.best, self.others = reading, [*self.others, *filter(None, [demoted])]
        else:
            self.others = [*(one for one in self.others if one.step != reading.step), reading]
        self._prune()

    def _ranked(self) -> list[Reading]:
        sign = 1 if self.mode == "min" else -1
        return sorted(self.others, key=lambda one: (sign * one.value, one.step))

    def _prune(self) -> None:
        distinct = [one for one in self._ranked() if not self.best or one.step != self.best.step]
        kept = distinct[: self.keep - 1]
        if ranks.is_main():
            folders.remove(
                [runner_up(self.path, one.step) for one in self.others if one not in kept]
            )
        self.others = kept
