"""The layer that loads a checkpoint into a run, and lets its hooks take snapshots."""

from __future__ import annotations

from typing import Any

from fnhooks.base import ranks, rng
from fnhooks.base.kinds import named
from fnhooks.base.messages import warn
from fnhooks.base.resume_status import ResumeStatus
from fnhooks.current import shared
from fnhooks.data import rebatching
from fnhooks.data.feed import Feed
from fnhooks.data.positions import Position
from fnhooks.resume import (
    bookmarks,
    finiteness,
    optimizer_settings,
    restoring,
    retuning,
    snapshots,
    trace,
)
from fnhooks.run.layers import LayerScope
from fnhooks.run.runtime import new_run_id
from fnhooks.state import State, Stop, has_ended
from fnhooks.storage import folders, stores, weights
from fnhooks.storage.history import History
from fnhooks.storage.stores import Location
from fnhooks.wrappers import parallel


class Resumption:
    def __init__(self, entries: list[Location], reopen: bool, retune: bool) -> None:
        self.entries, self.reopen, self.retune = entries, reopen, retune
        self.unclaimed: dict[str, Any] = {}  # Loaded extras that nobody has asked for so far.
        self.rng: dict[str, Any] | None = None  # The checkpoint's.
        self.scripts_rng: dict[str, Any] | None = None  # As the user's block first found it.

    def join(self, scope: LayerScope) -> None:
        self.scope, callbacks = scope, scope.callbacks
        scope.shared(History).entries = self.entries
        if first := scope.shared(History).first():
            scope.origin.resume = stores.public(first)
        callbacks.on_open.append(self._open)
        callbacks.on_started.append(self._restore_rng)  # The unbroken run did not start here.
        callbacks.on_keep.append(self._claim)
        callbacks.on_stopped.append(lambda: bookmarks.leave(scope))

    def _open(self) -> None:
        """Note how the script has set the run up, and load any checkpoint over that."""
        scope, stateless = self.scope, snapshots.summaries(self.scope.state)
        scope.callbacks.snapshot = lambda: snapshots.take(scope, self.unclaimed, stateless)
        snapshots.devices(scope.state)  # From here on, their generators are noted.
        self._note_settings()
        scope.after_reaching(self._note_settings)  # It may add a parameter group.
        if self.entries or folders.saved_to():
            finiteness.note_finite_buffers(scope, scope.state)
            history, is_finite = (
                scope.shared(History),
                finiteness.checkpoint_test(scope, scope.state),
            )
            if (saved := history.load(scope, is_finite)) and history.file:
                self._load(history.file, saved)
            if not scope.state.step:
                scope.on_step(
                    lambda state, _: finiteness.note_finite_buffers(scope, state), once=True
                )

    def _note_settings(self) -> None:
        notes = self.scope.notes
        notes["given"] = optimizer_settings.from_script(self.scope.state) | notes.get("given", {})

    def _load(self, path: Location, saved: Any) -> None:
        if saved["kind"] != "checkpoint":
            raise ValueError(
                f"resume needs a checkpoint, got the best file {path}; use load_weights"
            )
        scope, step = self.scope, saved["step"]
        branches, run_id = scope.shared(History).is_branch, saved["run_id"]
        if branches:
            run_id = ranks.gather(new_run_id(), "a branch's id")[0]
        own = restoring.own_part(scope.state, saved, path)
        self.rng, self.scripts_rng = own["rng"], own.get("block_rng") or rng.capture()
        scope.mark(run_id=run_id, place=own["data"])
        scope.origin.step, scope.state = step, restoring.counters(scope.state, saved, own)
        from_the_start = set(scope.notes["given"])
        scope.reach_again(step)
        scope.state = restoring.counters(scope.state, saved, own)
        script = retuning.Script(scope, saved, from_the_start, self.retune)
        self.unclaimed = restoring.load_objects(scope.state, saved, path)
        scope.notes.update(saved.get("notes", {}), given=script.settle())
        if "config" in saved:
            scope.notes[snapshots.CONFIG] = saved["config"]
        if branches:
            scope.notes.update(branched_at=step, parent=saved["run_id"], saves={})
        _check_extras(scope.state, saved, path, script.replaced)
        scope.origin.file = stores.public(path)
        if (entry := path if path in self.entries else path.parent) in self.entries:
            scope.origin.resume = stores.public(entry)
        if saved["stop_reason"] and not (saved["paused"] or saved["at_limit"] or self.reopen):
            scope.origin.end = Stop(False, saved["stop_reason"])
        self._restore_rng()
        if step and ranks.world().size > 2:
            scope.on_step(_check_first_sum, once=True)
        trace.TraceChecker(scope, path, saved)

    def _restore_rng(self) -> None:
        if self.rng:
            rng.restore(self.rng)

    def _claim(self, name: str, extra: Any) -> None:
        if name in self.unclaimed:
            weights.load(extra, self.unclaimed.pop(name))

    def before_block(self) -> None:
        """Let code before `run.batches`, such as a random split, draw what it first drew."""
        if self.scope.bookmark.place and self.scripts_rng:
            rng.restore(self.scripts_rng)
        self.scope.notes["block_rng"] = rng.capture()

    def set_target(self, feed: Feed, skip_by_index: bool) -> None:
        scope = self.scope
        bookmarks.set_target(feed, scope, skip_by_index)
        in_block = "block_rng" in scope.notes and scope.bookmark.place
        if in_block and scope.state.step == scope.first_step:
            self._restore_rng()

    def check_ended(self, feed: Feed) -> None:
        scope, place = self.scope, self.scope.bookmark.place
        if place and scope.resumed_from and has_ended(scope.state):
            rebatching.check_length(Position.of(place), feed.cursor, scope.shared(ResumeStatus))


def _check_extras(state: State, saved: dict[str, Any], path: object, told: set[str]) -> None:
    for name in sorted(state.extras.keys() - saved["extras"].keys() - told):
        if not getattr(state.extras[name], "may_start_afresh", False):
            warn(f"{path} does not hold {name!r}; it starts afresh")
    if saved.get("unsaved"):
        shared(ResumeStatus).inexact(
            f"the state_dict of {', '.join(saved['unsaved'])} is empty, "
            "so what it has counted starts again. For torchmetrics, call metric.persistent(True)"
        )


def _check_first_sum(state: State, metrics: object) -> None:
    if any(map(parallel.passes_to_rebuild_buckets, named(state.model).values())):
        shared(ResumeStatus).suspect(
            "on three or more ranks, a new DDP sums its first gradients in another order, which "
            "changes the last bits. backprop() makes up for that"
        )
