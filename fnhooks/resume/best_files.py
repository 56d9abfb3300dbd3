"""The files of one metric's best weights: which are this run's, and which of them to keep."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

from fnhooks import metrics
from fnhooks.base import ranks
from fnhooks.base.messages import warn
from fnhooks.base.resume_status import ResumeStatus
from fnhooks.context import RunContext, context_of
from fnhooks.metrics import MetricValue, Mode
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import files, folders, stores
from fnhooks.storage.stores import Location

PASSED_OVER = "save_best passed over:"  # With the metric, the memory key of that value's step.


def key_of(path: Location) -> str:
    return f"save_best:{stores.identity(path.parent)}/{path.name}"


def runner_up(best: Location, step: int) -> Location:
    return best.with_name(f"{best.stem}.step-{step:09d}.pt")


def runners_up(best: Location) -> list[Location]:
    pattern = re.compile(re.escape(best.stem) + r"\.step-\d{9,}\.pt")
    return [
        best.with_name(name)
        for name in sorted(stores.names(best.parent))
        if pattern.fullmatch(name)
    ]


def is_inherited(saved: Mapping[str, Any], state: State, first_step: int) -> bool:
    """Whether it is the very best value that this run has had from the one that it branched off."""
    carried = first_step > 0 and saved["step"] <= first_step
    return carried and state.best.get(saved["metric"]) == (saved["value"], saved["step"])


def note_replaced(context: RunContext, state: State) -> None:
    context.weights_replaced = (state.step, state.metrics)


def is_of_other_weights(
    context: RunContext, state: State, metric: str, reading: MetricValue
) -> bool:
    """Whether the model has been given other weights since this value was recorded."""
    replaced_at, metrics_then = context.weights_replaced or (None, {})
    if replaced_at != state.step:
        return reading.step == state.memory.get(PASSED_OVER + metric)
    is_new = metrics_then.get(metric) is not state.metrics.get(metric)
    return reading.step == state.step and not any(ranks.gather(is_new, "a value's weights"))


def sound_runners_up(
    path: Location, best: Mapping[str, Any], run_id: str | None
) -> dict[Location, int]:
    """The other sets of weights that the run of `best` has kept, each with its step."""
    found = {}
    for other in runners_up(path) if ranks.is_main() else ():
        try:
            saved = files.checked_header(other)
        except files.DamagedFile as error:
            warn(f"{error}; restore_best does without it")
            continue
        if saved.get("run_id") in (best["run_id"], run_id or "") and saved["step"] != best["step"]:
            found[other.name] = saved["step"]
    shared_out = ranks.gather(found, "the best files")[0]
    return {path.with_name(name): step for name, step in shared_out.items()}


def of_this_history(
    path: Location, saved: dict[str, Any], state: State, average: bool, status: ResumeStatus
) -> tuple[Location, list[Location]]:
    """The file of the run's best weights, and with `average` those of the next best.

    An attempt that was killed may have written one at a step that this one has not reached, or at
    which it has judged otherwise.
    """
    best = state.best.get(saved["metric"])
    # What `at_end` judges is in no checkpoint, and so not in the `best` of an extended run.
    is_right = saved["step"] <= state.step and (
        best is None or best.step == saved["step"] or saved.get("at_end", True)
    )
    others = sound_runners_up(path, saved, None) if average or not is_right else {}
    past = {other: step for other, step in others.items() if step <= state.step}
    source = path
    if not is_right:
        source = next((p for p, step in past.items() if best and step == best.step), path)
    if (source == path and not is_right) or (average and (not is_right or past != others)):
        status.inexact(
            f"restore_best at step {state.step} lacks weights that this run has judged: an attempt "
            f"that was cut has replaced them in {path.parent}, or they were lost. It uses those "
            f"that are there, of step {others.get(source, saved['step'])}"
        )
    return source, [other for other in past if other != source and average]


class BestFiles:
    """Rank 0 touches the files. All ranks know what they hold, and so decide alike."""

    def __init__(self, scope: Scope, path: Location, metric: str, mode: Mode, keep: int) -> None:
        self.scope, self.path, self.metric, self.mode, self.keep = scope, path, metric, mode, keep
        self.best: MetricValue | None = None  # It may be newer than the checkpoint.
        self.others: list[MetricValue] = []
        self.foreign: list[Location] = []  # They are set aside when this run first writes.

    def start(self, state: State, own_folder: bool) -> None:
        if ranks.is_main():
            self._find(state, own_folder)
            self._prune()
        self.best, self.others = ranks.gather((self.best, self.others), "the best files")[0]

    def _find(self, state: State, own_folder: bool) -> None:
        source, inherited = context_of(self.scope).history.file, False
        if source and self.metric in state.best and not self.path.exists():
            self._copy_if_inherited(source.with_name(self.path.name), state)
        for path in [self.path] * self.path.exists() + runners_up(self.path):
            saved = self._header(path) if source or state.step else None
            inherited = inherited or (
                saved is not None and is_inherited(saved, state, self.scope.first_step)
            )
            # What it inherits stays the parent's file, unless it lies in this run's own folder.
            if not saved or not (
                saved["run_id"] == self.scope.run_id
                or (own_folder and is_inherited(saved, state, self.scope.first_step))
            ):
                self.foreign.append(path)
            elif path == self.path:
                self.best = MetricValue(saved["value"], saved["step"])
            else:
                self.others.append(MetricValue(saved["value"], saved["step"]))
        best = state.best.get(self.metric)
        is_stale = best and self.best and self.best.step < best.step and self._beats(best.value)
        if best and (is_stale or not self.best) and not inherited:
            warn(
                f"{self.path} does not hold this run's best weights, of step "
                f"{state.best[self.metric].step}. Put that file back; a better value will write "
                "a new one"
            )

    def _beats(self, value: float) -> bool:
        return metrics.improves(value, self.best and self.best.value, self.mode)

    def tell_if_ahead(self, state: State) -> None:
        best, held = state.best.get(self.metric), self.best
        if best and held and best.step != held.step > self.scope.first_step:
            message = "fnhooks: %s holds %s=%.6g of step %d, from an attempt that was cut"
            logging.getLogger("fnhooks").warning(message, self.path, self.metric, *held)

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
        if (
            source.is_file()
            and (saved := self._header(source))
            and is_inherited(saved, state, self.scope.first_step)
        ):
            files.copy(source, self.path)

    def place_for(self, reading: MetricValue, is_best: bool) -> Location | None:
        """The file for these weights, if they are among the best."""
        if is_best and self._beats(reading.value):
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
        good = metrics.improves(reading.value, rival and rival.value, self.mode)
        return runner_up(self.path, reading.step) if good else None

    def add(self, reading: MetricValue, write: files.PendingWrite) -> None:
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

    def _ranked(self) -> list[MetricValue]:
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
