"""Writing one run's checkpoints to one folder, in the foreground or the background."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import attrs

from fnhooks.base import ranks
from fnhooks.base.kinds import named
from fnhooks.base.messages import warn
from fnhooks.resume import health, snapshots
from fnhooks.resume.resuming import Source
from fnhooks.resume.witness import Witness
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import bases, files, folders, retention, stores
from fnhooks.storage.encoding import Encoder
from fnhooks.wrappers import parallel

OnSaved: TypeAlias = Callable[[Any], object] | None


def key_of(folder: stores.Location) -> str:
    return f"checkpoint:{folder.resolve()}"


class BeforeSaves(list[Callable[[State], None]]):
    """What is called before each checkpoint and best file."""

    def tell(self, state: State) -> None:
        for callback in self:
            callback(state)


@attrs.define
class _Began:
    base: bases.Base | None = None


def base_of(scope: Scope) -> bases.Base:
    """The frozen parameters as the run began. Call it while opening, before anything is loaded."""
    if (began := scope.shared(_Began)).base is None:
        # A state that has trained before, with none noted, may have trained what is frozen now.
        began.base = scope.notes.get("base", {}) if scope.state.step else bases.of(scope.state)
        scope.notes["base"] = began.base
    return began.base


class Saver(contextlib.AbstractContextManager["Saver"]):
    def __init__(
        self, scope: Scope, shelf: folders.Shelf, background: bool, thin: bool, on_saved: OnSaved
    ) -> None:
        self.scope, self.shelf, self.on_saved = scope, shelf, on_saved
        self.base = base_of(scope) if thin else None
        self.asked_at: int | None = None  # The last step at which its trigger fired.
        self.loaded_step: int | None = None
        self.tried = False
        self.buffers: dict[str, Any] = {}
        self.in_flight: Future[None] | None = None
        models = named(scope.state.model).values()
        scope.shared(Source).checks.append(self._check_folder)
        if ranks.world().size > 1 and any(map(parallel.is_flat_fsdp, models)):
            warn(snapshots.FLAT_FSDP)
        self.pool = ThreadPoolExecutor(1, "fnhooks-checkpoint") if background else None
        self.witness = Witness(
            scope, shelf.folder, self.pool.submit if self.pool else operator.call
        )

    def _check_folder(self) -> None:
        scope, shelf = self.scope, self.shelf
        held = folders.checkpoints(shelf.folder) if scope.is_main else {}
        if held and not self._continues(*max(held.items())):
            others = f"[{str(shelf.folder)!r}, ...]" if scope.resume else repr(str(shelf.folder))
            raise FileExistsError(
                f"{shelf.folder} holds checkpoints, up to step {max(held)}, that this run does not "
                f"continue. Pass resume={others} to go on from them, or use another folder"
            )

    def _continues(self, step: int, newest: stores.Location) -> bool:
        if (resume := self.scope.shared(Source).resume) is None:
            return step <= self.scope.state.step and self._run_id() == self.scope.run_id
        if resume.resolve() in (self.shelf.folder.resolve(), newest.resolve()):
            return True
        # It may be the second folder of the run that is being resumed from its first.
        source = resume.parent if resume.is_file() else resume
        if (
            source.resolve() == self.shelf.folder.resolve()
            or not folders.shelf(source).has_checkpoints
        ):
            return False
        return self._run_id() == folders.run_id_in(source) is not None

    def _run_id(self) -> str | None:
        return folders.run_id_in(self.shelf.folder)

    def start(self, state: State) -> None:
        file = self.scope.shared(Source).file
        if file and file.parent.resolve() == self.shelf.folder.resolve():
            self.loaded_step = state.step

    def after_first_step(self, state: State, metrics: object) -> None:
        self.scope.defer(self._try_out, last=True)

    def raise_if_failed(self, state: State, metrics: object) -> None:
        if self.in_flight and self.in_flight.done():
            self.wait()

    def _try_out(self, state: State) -> None:
        """Find now what could not be saved, and not hours from now."""
        if not self.tried:
            self.tried = True
            files.encoded(self._thinned(state, self.scope.snapshot(trial=True)), Encoder())

    def _thinned(self, state: State, content: dict[str, Any]) -> dict[str, Any]:
        if self.base:
            bases.thin(content, {"model": named(state.model), "extras": state.extras}, self.base)
        return content

    def save(self, state: State) -> None:
        if state.step == self.loaded_step:
            return
        self.tried, self.witness.subject = True, None
        self.wait()
        self.scope.shared(BeforeSaves).tell(state)
        ranks.wait("an earlier save")
        content, trained = self._thinned(state, self.scope.snapshot()), health.trained(state)
        content["scheduled"] = self.asked_at == state.step
        content["milestone"] = state.step in self.shelf.milestones
        content["non_finite"] = health.non_finite_shards(trained)
        path = folders.checkpoint_path(self.shelf.folder, state.step)
        write = files.prepare(path, content, self.buffers if self.pool else None)
        finish = functools.partial(self._finish, write, list(trained), self.shelf.abandoned)
        if self.scope.is_main and self.pool:
            self.in_flight = self.pool.submit(finish)
        elif self.scope.is_main:
            finish()
        ranks.wait("a save")
        self.witness.follow(content)

    def _finish(self, write: files.Pending, trained: list[health.Name], abandoned: Any) -> None:
        """What need not hold training up."""
        content = write.content
        content["non_finite"] = health.non_finite(content, trained)
        write()
        self.shelf.known[content["step"]] = retention.Entry.of(content)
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
