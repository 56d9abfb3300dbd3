"""The files of one metric's best weights: which are this run's, and which of them to keep.

With `save_best("run", "loss", keep=3)`, the folder has the best weights and two runners-up:

    best-loss.pt
    best-loss.step-000000200.pt
    best-loss.step-000000500.pt

These files are written at once, and checkpoints only now and then. So after a kill they may be
ahead of the resumed run: it goes on from step 600, while `best-loss.pt` is of step 700. They may
also be another run's, or be inherited from the run that this one has branched off. A branch
inherits its parent's best value only if the weights that reached it are still there.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs
from toolz import dissoc, unique

from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.storage import files, folders, stores
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import notes, ranks
from fnhooks.engine.messages import logger, warn
from fnhooks.engine.scope import Scope, shared
from fnhooks.state import State
from fnhooks.training import metrics
from fnhooks.training.metrics import MetricValue, Mode


def _runner_up_path(best_path: Location, step: int) -> Location:
    return best_path.with_name(f"{best_path.stem}.step-{step:09d}.pt")


def _list_runners_up(best_path: Location) -> list[Location]:
    pattern = re.compile(re.escape(best_path.stem) + r"\.step-\d{9,}\.pt")
    names = sorted(stores.list_names(best_path.parent))
    return [best_path.with_name(name) for name in names if pattern.fullmatch(name)]


def _list_files(best_path: Location) -> list[Location]:
    best = [best_path] if best_path.exists() else []
    return best + _list_runners_up(best_path)


def _is_inherited(header: Mapping[str, Any], state: State, first_step: int) -> bool:
    """Whether the file has this run's best value, and that is from before this `fit` began."""
    is_from_before = first_step > 0 and header["step"] <= first_step
    return is_from_before and state.best.get(header["metric"]) == (header["value"], header["step"])


def is_from_before_the_branch(step: int, scope: Scope | None) -> bool:
    """Whether the run is a branch, and this step was taken by its parent."""
    return scope is not None and step <= scope.notes.get(notes.BRANCH_STEP, -1)


# Writing, for `save_best`.


@attrs.define
class BestFiles:
    """Only rank 0 touches the files. All ranks know what they hold, and so decide alike."""

    scope: Scope
    path: Location
    metric: str
    mode: Mode
    max_runners_up: int
    best: MetricValue | None = None  # That of the file, which may be ahead of the state.
    runners_up: list[MetricValue] = attrs.Factory(list)
    # Others' files, which are set aside when this run first writes.
    foreign: list[Location] = attrs.Factory(list)

    def start(self, state: State, is_checkpoint_folder: bool) -> State:
        """Find out what the folder holds already. All ranks must call it.

        Returns the state, without its best value if that is a parent's whose weights are gone.
        """
        keeps_best = True
        if ranks.is_main():
            keeps_best = self._scan_folder(state, is_checkpoint_folder)
            self._prune()
        found = (self.best, self.runners_up, keeps_best)
        self.best, self.runners_up, keeps_best = ranks.broadcast(found, "the best files")
        return state if keeps_best else state.evolve(best=dissoc(state.best, self.metric))

    def _scan_folder(self, state: State, is_checkpoint_folder: bool) -> bool:
        """Returns whether the state may keep its best value."""
        history = self.scope.shared(History)
        if history.is_branch and is_checkpoint_folder:
            self._set_earlier_attempt_aside(state)
        if history.loaded_file and self.metric in state.best and not self.path.exists():
            self._inherit(history.loaded_file.with_name(self.path.name), state)
        inherited_paths = self._classify_files(state, is_checkpoint_folder)
        if history.is_branch:
            return self.path in inherited_paths
        if not inherited_paths:
            self._warn_if_best_is_lost(state)
        return True

    def _classify_files(self, state: State, is_checkpoint_folder: bool) -> list[Location]:
        """Set `best`, `runners_up` and `foreign`. Returns the files that are inherited."""
        is_new_run = not self.scope.shared(History).loaded_file and not state.step
        inherited_paths = []
        for path in _list_files(self.path):
            header = None if is_new_run else self._header(path)
            if header is None:
                self.foreign.append(path)
                continue
            inherited = _is_inherited(header, state, self.scope.first_step)
            if inherited:
                inherited_paths.append(path)
            is_parents = inherited or is_from_before_the_branch(header["step"], self.scope)
            # What a run inherits stays its parent's file, unless it lies in the run's own folder.
            written_by_us = header["run_id"] == self.scope.run_id
            is_ours = written_by_us or (is_parents and is_checkpoint_folder)
            if not is_ours:
                self.foreign.append(path)
            elif path == self.path:
                self.best = MetricValue(header["value"], header["step"])
            else:
                self.runners_up.append(MetricValue(header["value"], header["step"]))
        return inherited_paths

    def _set_earlier_attempt_aside(self, state: State) -> None:
        """A branch that was killed before its first checkpoint begins again as another run."""
        for path in _list_files(self.path):
            header = self._header(path)
            if header and not _is_inherited(header, state, self.scope.first_step):
                new_path = folders.set_aside(path, quietly=True)
                logger.info("fnhooks: %s is from before this branch, and is now %s", path, new_path)

    def _header(self, path: Location) -> dict[str, Any] | None:
        """None for a file that is damaged, or that was judged by another metric or mode."""
        header = files.unless_damaged(files.read_checked_header, path)
        if header and header.get("metric") == self.metric and header["mode"] == self.mode:
            return header
        return None

    def _inherit(self, parents_best: Location, state: State) -> None:
        """Copy the weights of the state's best value. The parent may have bettered them since."""
        runner_up = _runner_up_path(parents_best, state.best[self.metric].step)
        for source in (parents_best, runner_up):
            header = self._header(source) if source.is_file() else None
            if header and _is_inherited(header, state, self.scope.first_step):
                files.copy(source, self.path)
                return

    def _warn_if_best_is_lost(self, state: State) -> None:
        best_of_run = state.best.get(self.metric)
        if best_of_run is None:
            return
        file_is_missing_or_older = self.best is None or (
            self.best.step < best_of_run.step and self._beats(best_of_run.value, self.best)
        )
        if file_is_missing_or_older:
            warn(
                f"{self.path} does not hold this run's best weights, of step {best_of_run.step}. "
                "Put that file back; a better value will write a new one"
            )

    def path_for(self, latest: MetricValue, is_best_of_run: bool) -> Location | None:
        """The file for the weights that gave this value, or None if they are not among the best."""
        if is_best_of_run and self._beats(latest.value, self.best):
            return self.path
        if self.best is not None and self.best.step == latest.step:
            return None
        # The value must beat one of its own step, or the worst runner-up if there is no free place.
        rival = next((other for other in self.runners_up if other.step == latest.step), None)
        if rival is None and len(self.runners_up) >= self.max_runners_up:
            if not self.runners_up:
                return None
            rival = self._ranked_runners_up()[-1]
        if self._beats(latest.value, rival):
            return _runner_up_path(self.path, latest.step)
        return None

    def _beats(self, value: float, rival: MetricValue | None) -> bool:
        return metrics.improves(value, None if rival is None else rival.value, self.mode)

    def add(self, latest: MetricValue, write: files.PendingWrite) -> None:
        """Write a file. At every moment, each set of weights that is kept is whole in some file."""
        is_new_best = write.path == self.path
        demoted = None
        if is_new_best and self.max_runners_up and self.best and self.best.step != latest.step:
            demoted = self.best
        if ranks.is_main():
            while self.foreign:
                path = self.foreign.pop()
                if path.exists():
                    folders.set_aside(path)
            if demoted and self.path.exists():
                files.copy(self.path, _runner_up_path(self.path, demoted.step))
            write()
        if is_new_best:
            self.best = latest
            if demoted:
                self.runners_up = [*self.runners_up, demoted]
        else:
            others = [other for other in self.runners_up if other.step != latest.step]
            self.runners_up = [*others, latest]
        self._prune()

    def _ranked_runners_up(self) -> list[MetricValue]:
        """The best comes first, and of equal values the earliest."""
        sign = 1 if self.mode == "min" else -1
        return sorted(self.runners_up, key=lambda other: (sign * other.value, other.step))

    def _prune(self) -> None:
        ranked = self._ranked_runners_up()
        if self.best is not None:
            ranked = [other for other in ranked if other.step != self.best.step]
        kept = ranked[: self.max_runners_up]
        if ranks.is_main():
            dropped = [other for other in self.runners_up if other not in kept]
            folders.remove([_runner_up_path(self.path, other.step) for other in dropped])
        self.runners_up = kept


# Values that are out of date. If `roll_back` or `restore_best` loads other weights between
# `evaluate` and `save_best`, the value that was recorded says nothing about the live weights.

# `state.memory[_PASSED_OVER + metric]` is the step of such a value.
_PASSED_OVER = "save_best passed over:"


class _Replacement:
    """The step at which a hook last loaded other weights into the model, with the metrics then."""

    latest: tuple[int, Mapping[str, Any]] | None = None


def note_weights_replaced(state: State) -> None:
    shared(_Replacement).latest = (state.step, state.metrics)


def is_of_replaced_weights(scope: Scope, state: State, metric: str, latest: MetricValue) -> bool:
    """Whether the model has been given other weights since this value was recorded."""
    replaced_at, metrics_before = scope.shared(_Replacement).latest or (None, {})
    if replaced_at != state.step:
        return latest.step == state.memory.get(_PASSED_OVER + metric)
    if latest.step != state.step:
        return False
    # The value and the new weights are both of this step. If `evaluate` has run again since the
    # weights were loaded, the metric is a new object, even if its value is equal.
    recorded_again = metrics_before.get(metric) is not state.metrics.get(metric)
    return not any(ranks.gather(recorded_again, "a value's weights"))


def passed_over(state: State, metric: str, latest: MetricValue) -> State:
    """The state in which `is_of_replaced_weights` knows this value at later steps too."""
    return state.remember(_PASSED_OVER + metric, latest.step)


# Reading, for `restore_best`.


def files_to_restore(
    path: Location, header: Mapping[str, Any], state: State, average: bool
) -> list[Location]:
    """The file with the best weights, and then any runners-up that are to be averaged with them."""
    scope = Scope.current()  # None if the hook is called by hand, outside a run.
    run_id = ranks.broadcast(scope.run_id if scope else None, "a run's id")  # Files have rank 0's.
    if header["run_id"] == run_id:
        return _files_of_this_attempt(path, header, state, average)

    is_foreign = scope is not None and not _is_inherited(header, state, scope.first_step)
    if is_foreign and path.name in shared(folders.RunFolders).get(path.parent).best_files:
        raise FileNotFoundError(
            f"{path} is from another run, and this run has not saved a best {header['metric']!r} "
            "there. To load that one on purpose, use load_weights"
        )
    if not average:
        return [path]
    # A branch may have added runners-up of its own to the best file that it has inherited.
    return [path, *_sound_runners_up(path, header, None if is_foreign else run_id)]


def _sound_runners_up(
    best_path: Location, best_header: Mapping[str, Any], run_id: str | None
) -> dict[Location, int]:
    """The runners-up of the best file's run or of `run_id`, each with its step.

    All ranks must call it.
    """
    run_ids = (best_header["run_id"], run_id or "")
    paths = _list_runners_up(best_path) if ranks.is_main() else []
    step_by_name = {}
    for path in paths:
        header = files.unless_damaged(files.read_checked_header, path)
        if not header:
            continue
        is_parents = is_from_before_the_branch(header["step"], Scope.current())
        is_of_this_history = header["run_id"] in run_ids or is_parents
        if is_of_this_history and header["step"] != best_header["step"]:
            step_by_name[path.name] = header["step"]
    step_by_name = ranks.broadcast(step_by_name, "the best files")
    return {best_path.with_name(name): step for name, step in step_by_name.items()}


def _files_of_this_attempt(
    path: Location, header: Mapping[str, Any], state: State, average: bool
) -> list[Location]:
    """The files with the weights that an unbroken run would restore now. It warns if some are gone.

    `path` is this run's best file. But an attempt that was killed may have written it at a step
    that this attempt has not reached, or at which this attempt has judged otherwise.
    """
    file_is_current = _is_current(header, state)
    if file_is_current and not average:
        return [path]
    runners_up = _sound_runners_up(path, header, None)
    reached = {other: step for other, step in runners_up.items() if step <= state.step}
    source = path
    best_of_run = state.best.get(header["metric"])
    if best_of_run and not file_is_current:
        source = next((other for other, step in reached.items() if step == best_of_run.step), path)

    lacks_the_best = not file_is_current and source == path
    lacks_a_runner_up = not file_is_current or reached != runners_up
    if lacks_the_best or (average and lacks_a_runner_up):
        shared(ResumeStatus).inexact(
            f"restore_best at step {state.step} lacks weights that this run has judged: an attempt "
            f"that was cut has replaced them in {path.parent}, or they were lost. That is, "
            "save_best chose weights whose file is gone, or was overwritten before the run was "
            "interrupted. restore_best uses those that are there, of step "
            f"{runners_up.get(source, header['step'])}. To prevent this, save a checkpoint at each "
            "evaluation, or raise save_best's keep="
        )
    if not average:
        return [source]
    return list(unique([source, *reached]))


def _is_current(header: Mapping[str, Any], state: State) -> bool:
    """Whether the best file is the one that this attempt would have written by now."""
    if header["step"] > state.step:
        return False
    best_of_run = state.best.get(header["metric"])
    if best_of_run is None or best_of_run.step == header["step"]:
        return True
    # What `at_end` judges is in no checkpoint, and so not in the `best` of an extended run.
    return bool(header["at_end"])
