"""Going back to an earlier checkpoint."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator

from fnhooks.base import arguments, notes, ranks
from fnhooks.base.kinds import modules
from fnhooks.base.messages import describe, warn
from fnhooks.context import context_of
from fnhooks.resume import best_files, finiteness, optimizer_settings, restoring
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.storage import files, folders, frozen_parameters, stores
from fnhooks.tree.spec import factory

_KEY = "roll_back"


@factory
def roll_back(folder: arguments.PathLike, *, margin: int = 20, limit: int = 10) -> Hook:
    """Put the models, optimizer state and extras back to an earlier checkpoint of this run.

    The step, the data, the generators, the learning rate, the best value and the logs go on, so
    the batches in between are skipped. It says so on the `fnhooks` logger, and records the total
    as `roll_backs`. If the folder has no checkpoint to use, a branch goes back to where it began,
    and weights that are not finite to where the run was resumed. Failing that, it warns if the
    weights are finite, and raises `FloatingPointError` if not. It waits for the device.

    Args:
        folder: Where `checkpoint` saves. It uses only checkpoints that the trigger asked for, not
            those of a pause, and none from a stretch that an earlier roll-back abandoned.
        margin: It takes the newest finite checkpoint that is so many steps old, since trouble
            starts before it shows. If none is, it takes the oldest.
        limit: One more roll-back than this raises `RuntimeError`.

    Examples:
        >>> state = fh.State(model := torch.nn.Linear(1, 1))
        >>> step = lambda state, n: {"bias": model.bias.data.fill_(n).item()}
        >>> hook = fh.chain(fh.every(10)(fh.checkpoint("run")), fh.at(35)(roll_back("run")))
        >>> fh.fit(state, range(1, 36), step, hook).metrics, model.bias.item()
        ({'bias': 35.0, 'roll_backs': 1}, 10.0)
    """
    path = stores.location("folder", folder)
    margin, limit = arguments.whole("margin", margin, 0), arguments.whole("limit", limit, 0)

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("roll_back needs every rank; take it out of main_process")
        shelf = context_of(scope).folders.get(path)

        def start(state: State) -> None:
            shelf.abandoned = state.memory.get(_KEY, [])
            if not (shelf.has_checkpoints or scope.resumed_from or folders.checkpoints(path)):
                warn(f"roll_back has nothing to go back to: add checkpoint({describe(folder)})")

        def hook(state: State, step: int) -> tuple[State, bool]:
            done = state.memory.get(_KEY, [])
            if shelf.abandoned is None or (done and done[-1][1] == step):
                return state, False  # It is before the start, or another trigger came first.
            if len(done) >= limit:
                raise RuntimeError(
                    f"roll_back has gone back limit={limit} times, at steps "
                    f"{[end for _, end in done]}, and is asked again. Look at the data and the "
                    "rate, or raise the limit"
                )
            if (target := _restored(state, scope, shelf, margin)) is None:
                if not finiteness.is_finite(state):
                    raise FloatingPointError(
                        f"the weights are not finite at step {step}, and {path} has no checkpoint "
                        "to go back to. Save one early, with (at(0) | every(n))(checkpoint(...))"
                    )
                warn(f"roll_back has no checkpoint to use at step {step}; training goes on")
                return state, False
            if scope.is_main:
                message = "fnhooks: rolled back from step %d to the weights of step %d"
                logging.getLogger("fnhooks").warning(message, step, target)
            shelf.abandoned = done = [*done, (target, step)]
            return state.remember(_KEY, done).record({"roll_backs": len(done)}), False

        scope.on_start(start)
        yield hook

    return managed(open, together=True)


def _restored(
    state: State, scope: Scope, shelf: folders.CheckpointFolder, margin: int
) -> int | None:
    """Load the checkpoint that is to be used, and return its step."""
    is_finite = finiteness.checkpoint_test(scope.notes, state)
    for path in _candidates(state, scope, shelf, margin):
        try:
            saved = files.read_on_all_ranks(path)
        except files.DamagedFile as error:
            warn(f"{error}; trying another checkpoint")
            continue
        if changed := frozen_parameters.changed_since(saved, modules(state.model)):
            warn(f"{path} left out {changed}, which is trained now; trying another checkpoint")
        elif is_finite(saved):
            feed = context_of(scope).feed
            with optimizer_settings.preserved(state, scope.notes[notes.SCRIPT_SETTINGS]):
                restoring.roll_back_objects(
                    state, saved, path, feed.cursor.data_parts.parts if feed else []
                )
            best_files.note_replaced(context_of(scope), state)
            return int(saved["step"])
    return None


def _candidates(
    state: State, scope: Scope, shelf: folders.CheckpointFolder, margin: int
) -> Iterator[stores.Location]:
    """The checkpoints to try, in order."""
    steps = []
    if scope.is_main:
        shelf.wait()
        own = {s: e for s, e in shelf.entries(state.step - 1).items() if e.run_id == scope.run_id}
        steps = folders.candidates(own, shelf.keep, shelf.abandoned or ())
    steps, lost = ranks.gather((steps, shelf.lost), "the checkpoints to go back to")[0]
    steps = [step for step in steps if lost is None or step > lost]
    old = [step for step in steps if step <= state.step - margin]
    differs = lost is not None and not old and len(steps) < (shelf.keep or math.inf)
    if differs:
        context_of(scope).resume_status.inexact(
            f"{shelf.folder} has lost its checkpoints up to step {lost}, so roll_back cannot go "
            "back as far as the unbroken run would"
        )
    for step in [*reversed(old), *steps[len(old) :]]:
        yield folders.checkpoint_path(shelf.folder, step)
    history = context_of(scope).history
    if point := history.branch_point(scope):
        yield point
    # An unbroken run would not have this one, so it is for where that is of no concern.
    if history.file and (
        differs or not context_of(scope).folders.saved_to() or not finiteness.is_finite(state)
    ):
        yield history.file
