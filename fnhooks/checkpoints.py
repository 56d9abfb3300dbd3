"""The hooks that write to a run's folder: checkpoints, and the best model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks import metrics
from fnhooks.base import arguments, ranks, wrappers
from fnhooks.base.messages import warn
from fnhooks.current import current, is_claimed
from fnhooks.metrics import Mode, with_best
from fnhooks.run import health, snapshots
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Best, Hook, State, has_ended, named
from fnhooks.storage import files, folders, retention, weights
from fnhooks.storage.encoding import Encoder
from fnhooks.training.evaluation import in_train_mode, judged
from fnhooks.tree.declared import declare, factory

OnSaved: TypeAlias = Callable[[Path], object] | None


@factory
def checkpoint(
    folder: arguments.PathLike,
    *,
    keep: int | None = 3,
    final: bool = True,
    background: bool = False,
    on_saved: OnSaved = None,
) -> Hook:
    """Save all that a resume needs, after the chain, and when the run stops.

    >>> hook = fh.every(2)(checkpoint("run", keep=2))
    >>> _ = fh.fit(fh.State(), range(9), lambda state, batch: None, hook, max_steps=5)
    >>> sorted(os.listdir("run"))
    ['checkpoint-000000004.pt', 'checkpoint-000000005.pt']
    >>> fh.fit(fh.State(), range(9), lambda state, batch: print(batch), hook, resume="run").step
    5
    6
    7
    8
    9
    """
    path = arguments.path("folder", folder)
    keep = None if keep is None else arguments.whole("keep", keep)
    arguments.function("on_saved", on_saved, "path", optional=True)

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("checkpoint needs every rank's part; take it out of main_process")
        with folders.owned(path) as shelf, _Saver(scope, shelf, on_saved) as saver:
            shelf.has_checkpoints, shelf.keep, shelf.wait = True, keep, saver.wait
            if background:
                saver.pool = ThreadPoolExecutor(1, "fnhooks-checkpoint")
                scope.on_step(lambda state, _: saver.wait(block=False))

            def ask(state: State) -> None:
                scope.defer(saver.save, last=True)

            def hook(state: State, step: int) -> tuple[State, bool]:
                if state.stop_reason is None:  # What `at_end` does must not be resumed from.
                    saver.asked_at = step
                    ask(state)
                return state, False

            def stop(state: State) -> None:
                if final or (scope.under_at_end and not state.paused):
                    ask(state)

            def first_step(state: State, _: object) -> None:
                if not saver.tried:
                    scope.defer(saver.try_out, last=True)

            scope.on_step(first_step)
            scope.on_start(saver.start)
            scope.on_stop(stop)
            yield hook

    return managed(open, key=f"checkpoint:{path.resolve()}", together=True)


class _Saver(contextlib.AbstractContextManager["_Saver"]):
    def __init__(self, scope: Scope, shelf: folders.Shelf, on_saved: OnSaved) -> None:
        self.scope, self.shelf, self.on_saved = scope, shelf, on_saved
        self.folder = folder = shelf.folder
        self.asked_at: int | None = None
        self.pool: ThreadPoolExecutor | None = None
        self.buffers: dict[str, Any] = {}
        self.in_flight: Future[None] | None = None
        self.loaded_step: int | None = None
        self.tried = False
        models = named(scope.state.model).values()
        if ranks.world().size > 1 and any(map(wrappers.is_flat_fsdp, models)):
            warn(snapshots.FLAT_FSDP)
        held = folders.checkpoints(folder) if scope.is_main else {}
        if held and not self._continues(*max(held.items())):
            raise FileExistsError(
                f"{folder} holds checkpoints, up to step {max(held)}, that this run does not "
                f"continue. Pass resume={str(folder)!r} to go on from them, or use another folder"
            )

    def _continues(self, step: int, newest: Path) -> bool:
        if resume := self.scope.resume:
            return resume.resolve() in (self.folder.resolve(), newest.resolve())
        if step > self.scope.state.step:
            return False
        return (files.header(newest) or {}).get("run_id") == self.scope.run_id

    def start(self, state: State) -> None:
        if (source := self.scope.resumed_from) and source.parent.resolve() == self.folder.resolve():
            self.loaded_step = state.step

    def try_out(self, state: State) -> None:
        """Find now what could not be saved, and not hours from now."""
        if not self.tried:
            self.tried = True
            files.encoded(self.scope.snapshot(trial=True), Encoder())

    def save(self, state: State) -> None:
        if state.step == self.loaded_step:
            return
        self.tried = True
        self.wait()
        ranks.wait("an earlier save")
        path, trained = folders.checkpoint_path(self.folder, state.step), health.trained(state)
        content = self.scope.snapshot() | {"scheduled": self.asked_at == state.step}
        content["non_finite"] = health.non_finite_shards(trained)
        write = files.prepare(path, content, self.buffers if self.pool else None)
        finish = functools.partial(self._finish, write, list(trained), self.shelf.abandoned)
        if self.scope.is_main and self.pool:
            self.in_flight = self.pool.submit(finish)
        elif self.scope.is_main:
            finish()
        ranks.wait("a save")

    def _finish(self, write: files.Pending, trained: list[health.Name], abandoned: Any) -> None:
        """What need not hold training up."""
        content = write.content
        content["non_finite"] = health.non_finite(content, trained)
        write()
        self.shelf.known[content["step"]] = retention.Entry.of(content)
        self.shelf.prune(content["step"], abandoned)
        if self.on_saved:
            self.on_saved(write.path)

    def wait(self, block: bool = True) -> None:
        if (save := self.in_flight) and (block or save.done()):
            self.in_flight = None
            save.result()

    def __exit__(self, *error: object) -> None:
        if self.pool:
            self.pool.shutdown()
        self.wait()


@factory
def save_best(
    folder: arguments.PathLike,
    metric: str,
    *,
    mode: Mode,
    model: str | None = None,
    on_saved: OnSaved = None,
) -> Hook:
    """Track the metric's best value, and write the weights that reached it, at once.

    >>> hook = fh.chain(fh.evaluate(lambda model: 0.5), save_best("run", "val/loss", mode="min"))
    >>> _ = fh.fit(fh.State(torch.nn.Linear(1, 1)), "ab", lambda state, batch: None, hook)
    >>> saved = torch.load("run/best-val_loss.pt", weights_only=True)
    >>> saved["value"], saved["step"], list(saved["model"])
    (0.5, 1, ['weight', 'bias'])
    """
    arguments.text("metric", metric)
    arguments.one_of("mode", mode, ("min", "max"))
    path = folders.best_path(arguments.path("folder", folder), metric)
    arguments.function("on_saved", on_saved, "path", optional=True)
    if model is not None:
        arguments.text("model", model)

    def open(scope: Scope) -> Iterator[Hook]:
        scope.claim(f"best:{metric}", (metric, mode))
        stored: float | None = None  # The file's value; it may be newer than the checkpoint.
        first_step: int | None = None
        foreign = False

        def start(state: State) -> None:
            nonlocal stored, first_step, foreign
            weights.pick(state, model)
            first_step, foreign = state.step, ranks.gather(path.exists(), "a best file")[0]
            saved = _read_best(path) if foreign and (scope.resumed_from or state.step) else None
            if saved and (saved["metric"], saved["mode"]) == (metric, mode):
                # What it inherits stays the parent's file, unless this is the run's own folder.
                inherited = _is_inherited(saved, state)
                if saved["run_id"] == scope.run_id or (inherited and shelf.has_checkpoints):
                    stored, foreign = saved["value"], False
                if inherited or not foreign:
                    return
            if metric in state.best and scope.is_main and not _inherit(path, state, scope):
                warn(
                    f"{path} does not hold this run's best weights, of step "
                    f"{state.best[metric].step}. Put that file back; "
                    "a better value will write a new one"
                )

        def hook(state: State, step: int) -> tuple[State, bool]:
            nonlocal stored, foreign
            if first_step is None:  # Under `once_reached`, before the weights are loaded.
                return state, False
            reading = metrics.read(state, metric)
            state = with_best(state, metric, reading, mode)
            is_best = state.best.get(metric) == Best(*reading)
            if not is_best or not metrics.improves(reading.value, stored, mode):
                return state, False
            if reading.step != state.step:
                if 0 < reading.step <= first_step:  # Judged before this run began.
                    return state, False
                raise ValueError(
                    f"{metric!r} was recorded at step {reading.step}, but the weights are those of "
                    f"step {state.step}. Put save_best after evaluate, under the same trigger"
                )
            if foreign and scope.is_main and path.exists():
                folders.set_aside(path)
            about = {"kind": "best", "metric": metric, "mode": mode, "source": model}
            with judged(state, model) as picked:
                content = {"model": weights.of(picked), "model_names": weights.names_of(picked)}
                write = files.prepare(
                    path, about | reading._asdict() | content | {"run_id": scope.run_id}
                )
                if scope.is_main:
                    write()
            stored, foreign = reading.value, False
            if on_saved and scope.is_main:
                on_saved(path)
            ranks.wait("a best file")
            return state, False

        with folders.owned(path.parent) as shelf:
            scope.on_start(start)
            yield hook

    return managed(open, key=f"save_best:{path.parent.resolve() / path.name}", together=True)


def _read_best(path: Path) -> dict[str, Any] | None:
    try:
        return files.read_together(path, lazily=True)
    except files.DamagedFile as error:
        warn(f"{error}; the next best value will replace it")
        return None


def _is_inherited(saved: dict[str, Any], state: State) -> bool:
    """Whether it is the very best value that this run has had from the one that it branched off."""
    run = current.get()
    carried = run is not None and saved["step"] <= run.first_step > 0
    return carried and state.best.get(saved["metric"]) == (saved["value"], saved["step"])


def _inherit(path: Path, state: State, scope: Scope) -> bool:
    """Copy the best file of the run that this one branches off, if it is still the best."""
    source = scope.resumed_from and scope.resumed_from.with_name(path.name)
    if not source or path.exists() or not source.is_file():
        return False
    with ranks.alone():
        if not (saved := _read_best(source)) or not _is_inherited(saved, state):
            return False
    files.copy(source, path)
    return True


@factory
def restore_best(folder: arguments.PathLike, metric: str) -> Hook:
    """Load the weights that `save_best` wrote, into the model that they came from.

    >>> fh.at_end(restore_best("run", "val/loss"))
    at_end(restore_best('run', 'val/loss'))
    """
    path = folders.best_path(arguments.path("folder", folder), arguments.text("metric", metric))

    def hook(state: State, step: int) -> tuple[State, bool]:
        if not ranks.gather(path.exists(), "a best file")[0]:  # Also waits for rank 0's write.
            raise FileNotFoundError(
                f"there is no {path}; save_best({str(folder)!r}, {metric!r}, ...) writes it at "
                f"the first finite value. Metrics with a best value: {list(state.best)}"
            )
        saved = files.read_together(path)
        if saved["metric"] != metric:
            raise ValueError(f"{path} holds the best {saved['metric']!r}, not {metric!r}")
        run = current.get()
        own = not run or saved["run_id"] == run.run_id or _is_inherited(saved, state)
        if not own and is_claimed(f"save_best:{path.parent.resolve() / path.name}"):
            raise FileNotFoundError(
                f"{path} is from another run, and this run has not saved a best {metric!r} "
                "there. To load that one on purpose, use load_weights"
            )
        _restore(state, saved, path)
        return state, False

    return declare(hook, together=True)


def _restore(state: State, saved: dict[str, Any], path: Path) -> None:
    extra = state.extras.get(saved["source"])
    if hasattr(extra, "standing_in"):
        loaded = {f"module.{key}": value for key, value in saved["model"].items()}
        weights.load(extra, loaded | {"n_averaged": extra.n_averaged})  # type: ignore[union-attr]
        return
    switched = in_train_mode(state) if extra is None else []
    for optimizer in switched:
        optimizer.eval()  # The file has the weights of that mode.
    weights.load_saved(saved, weights.pick(state, saved["source"]), path)
    for optimizer in () if has_ended(state) else switched:
        optimizer.train()
