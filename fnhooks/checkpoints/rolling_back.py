"""`roll_back`: going back to an earlier checkpoint in mid-run, as after a spike in the loss.

Only what training has changed goes back, while the step and the data go on. A roll-back at step 35
to the checkpoint of step 10 is remembered as the stretch `(10, 35)`. The checkpoints inside that
stretch, of steps 20 and 30, are abandoned: no later roll-back goes to them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from fnhooks.checkpoints import best_files
from fnhooks.checkpoints.resume import snapshots
from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.storage import files, folders, stores, weights
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import modules_by_name
from fnhooks.engine.messages import logger
from fnhooks.engine.scope import Scope, managed, will_save
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State
from fnhooks.training import finiteness, optimizer_settings

_MEMORY_KEY = "roll_back"  # In `state.memory`, the list of abandoned stretches.


@factory
def roll_back(folder: arguments.PathLike, *, margin: int = 20, limit: int = 10) -> Hook:
    """Put the models, optimizer state and extras back to an earlier checkpoint of this run.

    The step, the data, the generators, the learning rate, the best value and the logs go on, so
    the batches in between are skipped. The extras that the data uses go on too. The hook reports
    each roll-back on the `fnhooks` logger, and records their number as the metric `roll_backs`. It
    waits for the device.

    With this hook in the run, `checkpoint` also saves at the start, and keeps what `margin` needs.
    If the folder has no checkpoint to use, the run goes back to where it branched or was resumed.
    Failing that, the hook raises an error.

    Args:
        folder: Where `checkpoint` saves. Only checkpoints that its trigger asked for are used: none
            that a pause wrote, and none from a stretch that an earlier roll-back abandoned.
        margin: The hook takes the newest finite checkpoint that is at least so many steps old,
            since trouble starts before it shows. If none is that old, it takes the oldest.
        limit: One more roll-back than this raises `RuntimeError`.

    Examples:
        >>> state = fh.State(model := torch.nn.Linear(1, 1))
        >>> step = lambda state, n: {"bias": model.bias.data.fill_(n).item()}
        >>> hook = fh.chain(fh.every(10)(fh.checkpoint("run")), fh.at(35)(roll_back("run")))
        >>> fh.fit(state, range(1, 36), step, hook).metrics, model.bias.item()
        ({'bias': 35.0, 'roll_backs': 1}, 10.0)
    """
    path = stores.location("folder", folder)
    margin = arguments.integer("margin", margin, 0)
    limit = arguments.integer("limit", limit, 0)

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("roll_back needs every rank; take it out of main_process")
        will_save(scope)
        run_folder = scope.shared(RunFolders).get(path)
        run_folder.margin = max(margin, run_folder.margin or 0)
        scope.shared(finiteness.Health).may_heal = True
        rollback = _RollBack(scope, run_folder, margin, limit)
        scope.on_start(rollback.start)
        yield rollback.hook

    return managed(open, together=True)


@attrs.define(eq=False)
class _RollBack:
    """One `roll_back` hook in one run."""

    scope: Scope
    folder: folders.CheckpointFolder
    margin: int
    limit: int

    def start(self, state: State) -> None:
        self.folder.abandoned = state.memory.get(_MEMORY_KEY, [])
        path = self.folder.folder
        if not (self.folder.is_saved_to or self.scope.resumed_from):
            raise ValueError(
                f"roll_back has nothing to go back to: add a checkpoint hook for {path}"
            )

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        stretches = state.memory.get(_MEMORY_KEY, [])
        earlier_steps = [from_step for _, from_step in stretches]
        # `start` sets `abandoned`. Under `once_reached`, a resume calls this hook before that.
        has_started = self.folder.abandoned is not None
        another_trigger_came_first = bool(earlier_steps) and earlier_steps[-1] == step
        if not has_started or another_trigger_came_first:
            return state, False
        if len(stretches) >= self.limit:
            raise RuntimeError(
                f"roll_back has gone back limit={self.limit} times, at steps {earlier_steps}, and "
                "its trigger has fired again. Check the data and the learning rate, or raise the "
                "limit"
            )
        to_step = self._load_first_usable(state)
        if self.scope.is_main:
            message = "fnhooks: rolled back from step %d to the weights of step %d"
            logger.warning(message, step, to_step)
        stretches = [*stretches, (to_step, step)]
        self.folder.abandoned = stretches
        state = state.remember(_MEMORY_KEY, stretches)
        return state.record({"roll_backs": len(stretches)}), False

    def _load_first_usable(self, state: State) -> int:
        """Load the first candidate that is whole and finite, and return its step."""
        is_finite = finiteness.checkpoint_test(self.scope.notes, state)
        for path in self._candidates(state):
            saved = files.unless_damaged(files.read_on_all_ranks, path)
            if saved is None:
                continue
            lacks_a_trained_layer = weights.changed_since(saved, modules_by_name(state.model))
            if not lacks_a_trained_layer and is_finite(saved):
                self._load(state, saved, path)
                return int(saved["step"])
        error = RuntimeError if finiteness.is_finite(state) else FloatingPointError
        raise error(
            f"roll_back has no checkpoint to use at step {state.step}: none in "
            f"{self.folder.folder} is intact and finite, and holds all that is trained now"
        )

    def _load(self, state: State, saved: dict[str, Any], path: Location) -> None:
        with optimizer_settings.preserved(
            state, self.scope.notes[optimizer_settings.SETTINGS_NOTE]
        ):
            snapshots.roll_back_objects(state, saved, path, self.scope)
        best_files.note_weights_replaced(state)

    def _candidates(self, state: State) -> Iterator[Location]:
        """The checkpoints to try, in order. All ranks get the same ones."""
        steps_here = self._steps_in_folder(state) if self.scope.is_main else []
        topic = "the checkpoints to go back to"
        steps, last_lost = ranks.broadcast((steps_here, self.folder.last_lost_step), topic)
        if last_lost is not None:  # The run was resumed from elsewhere, and this folder has a gap.
            steps = [step for step in steps if step > last_lost]
        old_enough = [step for step in steps if step <= state.step - self.margin]
        too_recent = [step for step in steps if step > state.step - self.margin]

        if last_lost is not None and not old_enough:
            self.scope.shared(ResumeStatus).inexact(
                f"{self.folder.folder} has lost its checkpoints up to step {last_lost}, so "
                "roll_back cannot go back as far as the unbroken run would"
            )
        for step in [*reversed(old_enough), *too_recent]:
            yield folders.checkpoint_path(self.folder.folder, step)
        if branch_point := self.scope.shared(History).branch_point(self.scope):
            yield branch_point
        if resumed_from := self.scope.shared(History).loaded_file:
            yield resumed_from

    def _steps_in_folder(self, state: State) -> list[int]:
        """The steps of this run's checkpoints that a roll-back may go to, oldest first."""
        self.folder.wait_for_save()
        entries = self.folder.entries(state.step - 1)
        of_run = {
            step: entry for step, entry in entries.items() if entry.run_id == self.scope.run_id
        }
        abandoned = self.folder.abandoned or ()
        return folders.roll_back_candidates(of_run, self.folder.keep, abandoned, self.margin)
