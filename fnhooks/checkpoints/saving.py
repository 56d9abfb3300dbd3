"""Writing one run's checkpoints to one folder: the work behind the `checkpoint` hook.

The hook itself only asks for a save. The save comes after the whole chain of hooks, so that the
checkpoint has what all of them have recorded at that step. It has two parts:

    Saver._save      on all ranks, while training waits: take the snapshot and prepare the write
    Saver._finish    on rank 0, perhaps on a thread: write the file, prune, and call `on_saved`

A run may save to several folders, such as a local disk and a bucket, and resume from any of them.
So each checkpoint also notes what the other folders should hold; see `_FolderNote`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypedDict

import attrs
from torch import nn

from fnhooks.checkpoints import upgrades
from fnhooks.checkpoints.resume import snapshots
from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.resume.trace import TraceWriter, steps_to_spare
from fnhooks.checkpoints.storage import files, folders, stores, weights
from fnhooks.checkpoints.storage.encoding import Encoder
from fnhooks.engine import notes, ranks
from fnhooks.engine.formatting import tqdm_class
from fnhooks.engine.kinds import by_name, modules_by_name
from fnhooks.engine.scope import Report, Scope
from fnhooks.schedules import Schedule
from fnhooks.state import State
from fnhooks.training import finiteness

OnSaved: TypeAlias = Callable[[Any], object] | None


class SaveOptions(NamedTuple):
    """The arguments of `checkpoint`, which describes them."""

    keep: int | None
    final: bool
    background: bool
    on_saved: OnSaved
    milestones: Schedule | None
    trainable_only: bool


class _FolderNote(TypedDict):
    """What the checkpoints in all of a run's folders store about one folder."""

    due: int | None  # The last step at which a save was due, for any reason.
    asked: list[int]  # The last two steps at which the trigger asked for one.
    lost: int | None  # The last step whose checkpoint the folder should have had, but lacked.


class Saver(contextlib.AbstractContextManager["Saver"]):
    """One `checkpoint` hook in one run. Leaving it waits for a save that is under way."""

    def __init__(
        self, scope: Scope, folder: folders.CheckpointFolder, options: SaveOptions
    ) -> None:
        self.scope = scope
        self.folder = folder
        self.options = options
        self.frozen_checksums = frozen_checksums_at_start(scope) if options.trainable_only else {}
        self.note_key = str(folder.folder)
        self.loaded_step: int | None = None  # After a resume, a step that needs no new save.
        self.written_step: int | None = None  # Of the last file that is whole.
        self.has_tried_saving = False
        snapshots.refuse_flat_fsdp(scope.state, ranks.world().size)

        # For saving in the background.
        self.pool = ThreadPoolExecutor(1, "fnhooks-checkpoint") if options.background else None
        self.in_flight: Future[None] | None = None
        self.buffers: dict[str, Any] = {}  # CPU memory that the tensors are copied to.

        self.submit: Callable[..., Any] = self.pool.submit if self.pool else operator.call
        self.trace = TraceWriter(scope, folder.folder, self.submit)

    def register(self) -> None:
        """Tell the other hooks that the folder gets checkpoints, and add the run's callbacks."""
        self.folder.is_saved_to = True
        self.scope.shared(Saves).folders.append(self.note_key)
        self.folder.keep = self.options.keep
        self.folder.wait_for_save = self.wait
        if self.options.milestones is not None:
            self.folder.milestones = self.options.milestones
        self.scope.on_start(self._on_start)
        self.scope.on_step(self._after_first_step, once=True)
        if self.options.background:
            self.scope.on_step(self._raise_if_save_failed)
        self.scope.on_stop(self._on_stop)
        finiteness.guard(self.scope)

    def __exit__(self, error_type: object, *_: object) -> None:
        if self.pool:
            self.pool.shutdown()
        # Break the cycle between the folder and this saver, which would keep the model in memory.
        self.folder.wait_for_save = lambda: None
        self.wait()
        self.trace.close(self.scope.state, failed=error_type is not None)
        state = self.scope.state
        if state.paused and state.step in (self.written_step, self.loaded_step):
            path = stores.short_text(folders.checkpoint_path(self.folder.folder, state.step))
            message = f"paused at step {state.step} ({state.stop_reason}), and saved {path}"
            with tqdm_class().external_write_mode(file=sys.stderr):  # A bar may still be open.
                self.scope.shared(Report).say(message)

    # Asking for a save.

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        if state.stop_reason is None:  # What `at_end` does must not be resumed from.
            self._request_save(step, by_trigger=True)
        return state, False

    def _on_stop(self, state: State) -> None:
        if self.options.final or (self.scope.under_at_end and not state.paused):
            self._request_save(state.step, by_trigger=False)

    def _request_save(self, step: int, *, by_trigger: bool) -> None:
        note = self._note()
        note["due"] = step
        if by_trigger and step not in note["asked"]:
            note["asked"] = [*note["asked"][-1:], step]
        self.scope.defer(self._save, last=True)

    def _note(self) -> _FolderNote:
        by_folder: dict[str, _FolderNote] = self.scope.notes.setdefault(notes.SAVES, {})
        return by_folder.setdefault(self.note_key, {"due": None, "asked": [], "lost": None})

    # Saving.

    def _save(self, state: State) -> None:
        if state.step == self.loaded_step or not finiteness.may_save(self.scope, state):
            return
        self.has_tried_saving = True
        self.trace.cancel()
        self.wait()
        self.folder.spared = steps_to_spare(self.scope)
        run_before_save_callbacks(self.scope, state)
        ranks.gather(None, "an earlier save")  # Not `barrier`: a rank may be stuck in the step.

        content = self._snapshot(state) | self._retention_flags(state.step)
        path = folders.checkpoint_path(self.folder.folder, state.step)
        write = files.prepare(path, content, self.buffers if self.pool else None)
        if self.scope.is_main:
            self.in_flight = self.submit(self._finish, write, self.folder.abandoned)
        ranks.barrier("a save")
        self.trace.begin(content)

    def _snapshot(self, state: State, *, trial: bool = False) -> dict[str, Any]:
        content = self.scope.snapshot(trial=trial)
        if self.frozen_checksums:
            live = {"model": by_name(state.model), "extras": state.extras}
            weights.omit_unchanged(content, live, self.frozen_checksums)
        return content

    def _retention_flags(self, step: int) -> dict[str, Any]:
        """The keys of a checkpoint by which pruning and `roll_back` judge it."""
        return {
            "non_finite": [],
            "scheduled": step in self._note()["asked"],
            "milestone": step in self.folder.milestones,
        }

    def _finish(self, write: files.PendingWrite, abandoned: folders.AbandonedRanges | None) -> None:
        """The part of a save that need not hold training up.

        `abandoned` is an argument, since a roll-back may change the folder's in the meantime.
        """
        content = write.content
        write()
        self.written_step = content["step"]
        self.folder.info_by_step[content["step"]] = folders.CheckpointInfo.from_header(content)
        self.folder.prune(content["step"], abandoned)
        if self.options.on_saved:
            self.options.on_saved(stores.path_or_url_text(write.path))

    def wait(self) -> None:
        """Wait for the save in the background, if there is one, and raise its error."""
        save = self.in_flight
        if save is None:
            return
        self.in_flight = None
        if save.exception():
            self.trace.cancel()
        save.result()

    def _raise_if_save_failed(self, state: State, metrics: object) -> None:
        if self.in_flight and self.in_flight.done():
            self.wait()

    # A trial after the first step.

    def _after_first_step(self, state: State, metrics: object) -> None:
        self.scope.defer(self._try_saving, last=True)

    def _try_saving(self, state: State) -> None:
        """Encode a snapshot, to find what cannot be saved now and not hours from now."""
        if self.has_tried_saving:
            return
        self.has_tried_saving = True
        encoder = Encoder()
        files.encode_content(self._snapshot(state, trial=True), encoder)
        if self.pool and self.scope.is_main:
            self.buffers = encoder.new_buffers()
            self.in_flight = self.pool.submit(_touch_pages, list(self.buffers.values()))

    # At the start, and after a resume.

    def _on_start(self, state: State) -> None:
        self._find_notes()
        self.folder.spared = steps_to_spare(self.scope)
        history = self.scope.shared(History)
        if history.loaded_file:
            if history.loaded_file.parent.resolve() == self.folder.folder.resolve():
                is_complete = notes.POSTPONED not in self.scope.notes
                self.loaded_step = state.step if is_complete else None
            elif not history.is_branch:
                self._catch_up(history.loaded_file, state)
        elif self.folder.margin is not None and self._note()["due"] is None:
            self._save_for_roll_back(state)
        self.folder.last_lost_step = self._note()["lost"]

    def _save_for_roll_back(self, state: State, *_: object) -> None:
        """Give `roll_back` a checkpoint from the start, or from when lazy modules have weights."""
        models = modules_by_name(state.model).values()
        if any(nn.parameter.is_lazy(weight) for model in models for weight in model.parameters()):
            self.scope.on_step(self._save_for_roll_back, once=True)
        else:
            self._request_save(state.step, by_trigger=True)

    def _find_notes(self) -> None:
        """Put each folder's note under the path that the folder has now, which may be another."""
        stored = self.scope.notes.get(notes.SAVES, {})
        paths = self.scope.shared(Saves).folders
        upgrades.name_folders(stored, paths)
        moves = snapshots.best_matches({old: old for old in stored}, {new: new for new in paths})
        self.scope.notes[notes.SAVES] = {new: stored[old] for old, new in moves.items()}

    def _catch_up(self, loaded: stores.Location, state: State) -> None:
        """The run was resumed from another of its folders, so this one may have fallen behind."""
        newest_step = -1
        if ranks.is_main():
            header = folders.newest_header(self.folder.folder) or {}
            newest_step = header.get("step", -1)
        note = self._note()
        missing = [step for step in note["asked"] if newest_step < step < state.step]
        if missing:
            note["lost"] = max(missing)
        if note["due"] == state.step:
            self.loaded_step = state.step
            self.scope.defer(functools.partial(self._copy_if_missing, loaded))

    def _copy_if_missing(self, loaded: stores.Location, state: State) -> None:
        """Copy the checkpoint that was loaded, if a kill came before this folder got its own."""
        path = folders.checkpoint_path(self.folder.folder, state.step)
        # If this folder has a file of that step, the resume has read it and found it unsound.
        was_passed_over = state.step in self.folder.info_by_step
        if ranks.is_main() and (was_passed_over or not path.exists()):
            write = files.prepare_copy(loaded, path)
            write.content["notes"][notes.SAVES] = self.scope.notes[notes.SAVES]
            write.content.update(self._retention_flags(state.step))
            self._finish(write, self.folder.abandoned)
        ranks.barrier("a save")


def _touch_pages(buffers: list[Any]) -> None:
    """Have the system hand their memory out now, which takes longer than a copy into it."""
    for buffer in buffers:
        ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)


# `save_best` uses these too.


def run_before_save_callbacks(scope: Scope, state: State) -> None:
    """Call it before each checkpoint and each best file."""
    for callback in scope.shared(Saves).before_save:
        callback(state)


def frozen_checksums_at_start(scope: Scope) -> weights.Checksums:
    """The frozen parameters as the run began. Call it while opening, before anything is loaded."""
    saves = scope.shared(Saves)
    if saves.frozen_at_start is None:
        if scope.state.step:
            # An earlier `fit` has trained this state, and perhaps also what is frozen now. So only
            # the checksums that it noted will do.
            saves.frozen_at_start = dict(scope.notes.get(notes.FROZEN_CHECKSUMS, {}))
        else:
            saves.frozen_at_start = weights.checksums_of(scope.state)
        scope.notes[notes.FROZEN_CHECKSUMS] = saves.frozen_at_start
    return saves.frozen_at_start


@attrs.define
class Saves:
    """What all hooks that save in one run have in common."""

    before_save: list[Callable[[State], None]] = attrs.Factory(list)  # Also of a best file.
    folders: list[str] = attrs.Factory(list)  # Of the `checkpoint` hooks, in their order.
    frozen_at_start: weights.Checksums | None = None  # For `trainable_only`.
