"""Writing one run's checkpoints to one folder, in the foreground or the background."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

from fnhooks.base import forks, notes, ranks
from fnhooks.base.kinds import named
from fnhooks.base.messages import warn
from fnhooks.context import context_of
from fnhooks.resume import finiteness, snapshots
from fnhooks.resume.trace import TraceWriter
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import files, folders, frozen_parameters, stores
from fnhooks.storage.encoding import Encoder
from fnhooks.wrappers import parallel

OnSaved: TypeAlias = Callable[[Any], object] | None


def key_of(folder: stores.Location) -> str:
    return f"checkpoint:{stores.identity(folder)}"


def before_save(scope: Scope, state: State) -> None:
    """Call it before each checkpoint and best file."""
    for callback in context_of(scope).before_save:
        callback(state)


def base_of(scope: Scope) -> frozen_parameters.Checksums:
    """The frozen parameters as the run began. Call it while opening, before anything is loaded."""
    context = context_of(scope)
    if context.frozen_at_start is None:
        if scope.state.step:  # With none noted, it may have trained what is frozen now.
            context.frozen_at_start = dict(scope.notes.get(notes.FROZEN_CHECKSUMS, {}))
        else:
            context.frozen_at_start = frozen_parameters.checksums_of(scope.state)
        scope.notes[notes.FROZEN_CHECKSUMS] = context.frozen_at_start
    return context.frozen_at_start


def _touch(buffers: list[Any]) -> None:
    """Have the system hand their memory out now, which takes longer than a copy into it."""
    for buffer in buffers:
        ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)


class Saver(contextlib.AbstractContextManager["Saver"]):
    def __init__(
        self,
        scope: Scope,
        shelf: folders.CheckpointFolder,
        background: bool,
        thin: bool,
        on_saved: OnSaved,
    ) -> None:
        self.scope, self.shelf, self.on_saved = scope, shelf, on_saved
        self.base = base_of(scope) if thin else None
        self.number = len(
            context_of(scope).folders.saved_to()
        )  # Its path may be another on the next machine.
        self.loaded_step: int | None = None
        self.tried = self.warned = False
        self.buffers: dict[str, Any] = {}
        self.in_flight: Future[None] | None = None
        models = named(scope.state.model).values()
        if ranks.world().size > 1 and any(map(parallel.is_flat_fsdp, models)):
            warn(snapshots.FLAT_FSDP)
        self.pool = ThreadPoolExecutor(1, "fnhooks-checkpoint") if background else None
        self.witness = TraceWriter(
            scope, shelf.folder, self.pool.submit if self.pool else operator.call
        )

    @property
    def note(self) -> dict[str, Any]:
        """What the checkpoints in all folders know of this one.

        It was last `due` at a step, and its trigger `asked` at the two latest steps listed.
        """
        saves: dict[int, dict[str, Any]] = self.scope.notes.setdefault(notes.SAVES, {})
        return saves.setdefault(self.number, {"due": None, "asked": [], "lost": None})

    def ask(self, step: int, *, scheduled: bool) -> None:
        note = self.note
        note["due"] = step
        if scheduled and step not in note["asked"]:
            note["asked"] = [*note["asked"][-1:], step]
        self.scope.defer(self.save, last=True)

    def start(self, state: State) -> None:
        history, folder = context_of(self.scope).history, self.shelf.folder
        if history.file and history.file.parent.resolve() == folder.resolve():
            self.loaded_step = state.step
        elif history.file and not history.is_branch:
            has = (folders.newest_header(folder) or {}).get("step", -1) if ranks.is_main() else -1
            lacks = [step for step in self.note["asked"] if has < step < state.step]
            self.note["lost"] = max(lacks, default=self.note["lost"])
            if self.note["due"] == state.step:
                self.loaded_step = state.step
                self.scope.defer(functools.partial(self._make_up, history.file))
        self.shelf.lost = self.note["lost"]

    def _make_up(self, source: stores.Location, state: State) -> None:
        """Copy the checkpoint that was loaded, since a kill has cut this folder's own off."""
        path = folders.checkpoint_path(self.shelf.folder, state.step)
        if ranks.is_main() and (state.step in self.shelf.known or not path.exists()):
            write = files.prepare_copy(source, path)
            write.content["notes"][notes.SAVES] = self.scope.notes[notes.SAVES]
            write.content.update(self._kind(state.step))
            self._finish(write, list(finiteness.trained_parameters(state)), self.shelf.abandoned)
        ranks.wait("a save")

    def _kind(self, step: int) -> dict[str, bool]:
        return {"scheduled": step in self.note["asked"], "milestone": step in self.shelf.milestones}

    def after_first_step(self, state: State, metrics: object) -> None:
        self.scope.defer(self._try_out, last=True)

    def raise_if_failed(self, state: State, metrics: object) -> None:
        if self.in_flight and self.in_flight.done():
            self.wait()

    def _try_out(self, state: State) -> None:
        """Find now what could not be saved, and not hours from now."""
        if not self.tried:
            self.tried, encoder = True, Encoder()
            files.encoded(self._thinned(state, self.scope.snapshot(trial=True)), encoder)
            if self.pool and self.scope.is_main:
                self.buffers = encoder.new_buffers()
                self.in_flight = self.pool.submit(_touch, list(self.buffers.values()))

    def _thinned(self, state: State, content: dict[str, Any]) -> dict[str, Any]:
        if self.base:
            frozen_parameters.omit_unchanged(
                content, {"model": named(state.model), "extras": state.extras}, self.base
            )
        return content

    def save(self, state: State) -> None:
        if state.step == self.loaded_step:
            return
        self.tried, self.witness.subject = True, None
        self.wait()
        before_save(self.scope, state)
        ranks.wait("an earlier save")
        content = self._thinned(state, self.scope.snapshot()) | self._kind(state.step)
        trained = finiteness.trained_parameters(state)
        content["non_finite"] = finiteness.non_finite_elsewhere(content, trained)
        path = folders.checkpoint_path(self.shelf.folder, state.step)
        write = files.prepare(path, content, self.buffers if self.pool else None)
        finish = functools.partial(self._finish, write, list(trained), self.shelf.abandoned)
        if self.scope.is_main and self.pool:
            self.in_flight = self.pool.submit(finish)
        elif self.scope.is_main:
            finish()
        ranks.wait("a save")
        self.witness.follow(content)

    def _finish(
        self, write: files.PendingWrite, trained: list[finiteness.Name], abandoned: Any
    ) -> None:
        """What need not hold training up."""
        content = write.content
        with forks.no_fork:
            content["non_finite"] = spoilt = finiteness.non_finite(content, trained)
        write()
        if spoilt and set(spoilt).isdisjoint(trained) and not self.warned:  # No loss shows that.
            self.warned = True
            warn(
                f"{' '.join(spoilt[0]).strip()} is no longer finite at step {content['step']}, so "
                "a resume will go back to the last checkpoint in which it was"
            )
        self.shelf.known[content["step"]] = folders.Entry.of(content)
        self.shelf.prune(content["step"], abandoned)
        if self.on_saved:
            self.on_saved(stores.public(write.path))

    def wait(self) -> None:
        if save := self.in_flight:
            self.in_flight = None
            if save.exception():
                self.witness.subject = None
            save.result()

    def __exit__(self, error: object, *_: object) -> None:
        if self.pool:
            self.pool.shutdown()
        self.shelf.wait = lambda: None  # Or the two would hold each other, and so the model.
        self.wait()
        self.witness.close(self.scope.state, failed=error is not None)
