"""The hooks that write to a run's folder: checkpoints, and the best model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from fnhooks import metrics
from fnhooks.base import arguments, ranks
from fnhooks.base.kinds import modules, named
from fnhooks.combinators import declare
from fnhooks.context import context_of
from fnhooks.metrics import MetricValue, Mode
from fnhooks.resume import best_files, saving, snapshots
from fnhooks.resume.saving import OnSaved
from fnhooks.run.scope import Scope, managed
from fnhooks.schedules import Schedule
from fnhooks.state import Best, Hook, State, has_ended
from fnhooks.storage import files, folders, frozen_parameters, loading, per_rank, stores, weights
from fnhooks.storage.stores import Location
from fnhooks.training.evaluation import eval_weights, in_train_mode
from fnhooks.tree.spec import factory


@factory
def checkpoint(
    folder: arguments.PathLike,
    *,
    keep: int | None = 3,
    final: bool = True,
    background: bool = False,
    on_saved: OnSaved = None,
    milestones: Schedule | None = None,
    trainable_only: bool = False,
) -> Hook:
    """Save all that a resume needs. It saves after the whole chain, wherever it stands in it.

    It waits for the device at each save, and once more four steps later, for the witness's losses.

    Args:
        folder: A path, or a URL such as `s3://bucket/run`. It must hold no other run's checkpoints.
        keep: How many checkpoints stay; `None` keeps all. One whose weights or statistics are not
            finite never pushes out a finite one.
        final: Also save when the run ends or pauses, whatever the trigger.
        background: Let training go on while the file is written. Training waits only for a copy of
            the tensors on the CPU, whose memory is set aside from the first step on. An error
            surfaces at a later step.
        on_saved: `on_saved(path)` is called on rank 0 once the file is whole, on the saving thread.
            For a URL, `path` is text.
        milestones: A checkpoint that is written at a step of this `Schedule` is never pruned, and
            does not count toward `keep`. It does not add steps to the trigger.
        trainable_only: Leave out frozen parameters that have not changed since the run began, such
            as the base model under LoRA. The file then loads only onto that same base.

    Examples:
        >>> hook = fh.every(2)(checkpoint("run", keep=2))
        >>> _ = fh.fit(fh.State(), range(9), lambda state, batch: None, hook, max_steps=7)
        >>> sorted(os.listdir("run"))
        ['checkpoint-000000006.pt', 'checkpoint-000000007.pt']
        >>> fh.fit(fh.State(), range(9), lambda state, batch: print(batch), hook, resume="run").step
        7
        8
        9
    """
    path = stores.location("folder", folder)
    keep = None if keep is None else arguments.whole("keep", keep)
    arguments.function("on_saved", on_saved, "path", optional=True)
    if not isinstance(milestones, Schedule | None):
        raise TypeError(f"milestones must be a Schedule such as Every(10_000), got {milestones!r}")

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("checkpoint needs every rank's part; take it out of main_process")
        with (
            context_of(scope).folders.owned(path) as shelf,
            saving.Saver(scope, shelf, background, trainable_only, on_saved) as saver,
        ):
            shelf.has_checkpoints, shelf.keep, shelf.wait = True, keep, saver.wait
            shelf.milestones = shelf.milestones if milestones is None else milestones

            def hook(state: State, step: int) -> tuple[State, bool]:
                if state.stop_reason is None:  # What `at_end` does must not be resumed from.
                    saver.ask(step, scheduled=True)
                return state, False

            def stop(state: State) -> None:
                if final or (scope.under_at_end and not state.paused):
                    saver.ask(state.step, scheduled=False)

            scope.on_start(saver.start)
            scope.on_step(saver.after_first_step, once=True)
            if background:
                scope.on_step(saver.raise_if_failed)
            scope.on_stop(stop)
            yield hook

    return managed(open, key=saving.key_of(path), together=True)


@factory
def save_best(
    folder: arguments.PathLike,
    metric: str,
    *,
    mode: Mode,
    model: str | None = None,
    on_saved: OnSaved = None,
    keep: int = 1,
    trainable_only: bool = False,
) -> Hook:
    """Track a metric's best value in `state.best`, and write the weights that reached it.

    It writes at once, so put it after `evaluate` under the same trigger. The file is
    `best-<metric>.pt`, with `_` for characters such as `/`. NaN and infinity are never the best.
    It says what it did on the `fnhooks` logger, at INFO. It waits for the device whenever it runs.

    Args:
        folder: A path or a URL. Another run's best file there is renamed, never overwritten.
        metric: The name of the value to judge by.
        mode: `"min"` or `"max"`.
        model: Which model to save, if the state has several, or the name of an `ema`.
        on_saved: `on_saved(path)` is called on rank 0 for each file that is written.
        keep: How many sets of weights to hold. Those after the best are in
            `best-<metric>.step-<step>.pt`.
        trainable_only: As for `checkpoint`.

    Examples:
        >>> hook = fh.chain(fh.evaluate(lambda _: 0.5), save_best("run", "val/loss", mode="min"))
        >>> _ = fh.fit(fh.State(torch.nn.Linear(1, 1)), "ab", lambda state, batch: None, hook)
        >>> saved = torch.load("run/best-val_loss.pt", weights_only=True)
        >>> saved["value"], saved["step"], list(saved["model"])
        (0.5, 1, ['weight', 'bias'])
    """
    path = folders.best_path(stores.location("folder", folder), arguments.text("metric", metric))
    keep = arguments.whole("keep", keep)
    arguments.one_of("mode", mode, ("min", "max"))
    arguments.function("on_saved", on_saved, "path", optional=True)
    if model is not None:
        arguments.text("model", model)

    def open(scope: Scope) -> Iterator[Hook]:
        scope.claim(f"best:{metric}", (metric, mode))
        held = best_files.BestFiles(scope, path, metric, mode, keep)
        base = saving.base_of(scope) if trainable_only else {}
        first_step: int | None = None

        def start(state: State) -> None:
            nonlocal first_step
            weights.pick_model(state, model)
            held.start(state, own_folder=shelf.has_checkpoints)
            first_step = state.step

        def write(state: State, reading: MetricValue, target: Location) -> None:
            about = {"kind": "best", "metric": metric, "mode": mode, "source": model}
            saving.before_save(scope, state)
            with eval_weights(state, model) as picked:
                content = about | reading._asdict() | {"run_id": scope.run_id}
                content["at_end"] = has_ended(state)
                content |= snapshots.config_of(scope.notes)
                content |= {
                    "model": weights.state_dict_of(picked),
                    "model_names": weights.names_of(picked),
                }
                per_rank.add_rank_weights(content, modules(picked))
                frozen_parameters.omit_unchanged(
                    content, {"model": named(picked)} if base else {}, base
                )
                held.add(reading, files.prepare(target, content))
            _say("saved %s, with %s=%.6g of step %d", target, metric, *reading)
            if on_saved and scope.is_main:
                on_saved(stores.public(target))
            ranks.wait("a best file")

        def hook(state: State, step: int) -> tuple[State, bool]:
            if first_step is None:  # Under `once_reached`, before the weights are loaded.
                return state, False
            reading = metrics.read(state, metric)
            if best_files.is_of_other_weights(context_of(scope), state, metric, reading):
                _say("%s=%.6g is of weights that have been replaced", metric, reading.value)
                return state.remember(best_files.PASSED_OVER + metric, reading.step), False
            state = metrics.with_best(state, metric, reading, mode)
            target = held.place_for(reading, is_best=state.best.get(metric) == Best(*reading))
            if has_ended(state) and held.best and reading.value == held.best.value:
                target = None  # It is the best weights, judged again after `restore_best`.
            if target and reading.step == state.step:
                write(state, reading, target)
            elif not target and reading.step == state.step:
                best = held.best or state.best.get(metric)
                known = (
                    "the best is {:.6g}, of step {}".format(*best) if best else "there is no best"
                )
                _say("%s=%.6g is not better; %s", metric, reading.value, known)
            elif target and not 0 < reading.step <= first_step:  # Else an earlier call judged it.
                raise ValueError(
                    f"{metric!r} was recorded at step {reading.step}, but the weights are those of "
                    f"step {state.step}. Put save_best after evaluate, under the same trigger"
                )
            return state, False

        with context_of(scope).folders.owned(path.parent) as shelf:
            shelf.best_files.add(path.name)
            scope.on_start(start)
            yield hook
            if has_ended(scope.state) and scope.is_main:
                held.tell_if_ahead(scope.state)

    return managed(open, key=best_files.key_of(path), together=True)


def _say(message: str, *values: object) -> None:
    if ranks.is_main():
        logging.getLogger("fnhooks").info(f"fnhooks: {message}", *values)


@factory
def restore_best(folder: arguments.PathLike, metric: str, *, average: bool = False) -> Hook:
    """Load the weights that `save_best` wrote, into the model that they came from.

    The weights of an `ema` go back into that average, not into the trained model. In a run that
    saves a best file there itself, it refuses one from another run. It waits for the device.

    Args:
        folder: As given to `save_best`.
        metric: As given to `save_best`.
        average: Load the mean of all the sets that `save_best(keep=...)` holds.

    Examples:
        >>> fh.at_end(restore_best("run", "val/loss"))
        at_end(restore_best('run', 'val/loss'))
    """
    path = folders.best_path(stores.location("folder", folder), arguments.text("metric", metric))

    def hook(state: State, step: int) -> tuple[State, bool]:
        if not ranks.gather(path.exists(), "a best file")[0]:
            raise FileNotFoundError(
                f"there is no {path}; save_best writes it at the first finite value of "
                f"{metric!r}. Metrics with a best value: {list(state.best)}"
            )
        saved, run = files.read_on_all_ranks(path), Scope.current()
        if saved["metric"] != metric:
            raise ValueError(f"{path} holds the best {saved['metric']!r}, not {metric!r}")
        run_id = ranks.gather(run.run_id if run else None, "a run's id")[0]  # Files have rank 0's.
        own = run_id in (None, saved["run_id"]) or best_files.is_inherited(
            saved, state, run.first_step if run else 0
        )
        if not own and path.name in context_of(run).folders.get(path.parent).best_files:
            raise FileNotFoundError(
                f"{path} is from another run, and this run has not saved a best {metric!r} "
                "there. To load that one on purpose, use load_weights"
            )
        source, others = path, list[stores.Location]()
        if run and saved["run_id"] == run_id:
            source, others = best_files.of_this_history(
                path, saved, state, average, context_of(run).resume_status
            )
        elif average:
            others = list(best_files.sound_runners_up(path, saved, run_id if own else None))
        saved = saved if source == path else files.read_on_all_ranks(source)
        saved = per_rank.with_rank_weights(saved, source)
        if average:
            picked = weights.pick_model(state, saved["source"])
            saved |= loading.mean([(source, saved), *((one, None) for one in others)], picked)
        _restore(state, saved, source)
        best_files.note_replaced(context_of(run), state)
        return state, False

    return declare(hook, together=True)


def _restore(state: State, saved: dict[str, Any], path: Location) -> None:
    extra = state.extras.get(saved["source"])
    if isinstance(extra, weights.AverageWithoutCopy):
        loaded = {f"module.{key}": value for key, value in saved["model"].items()}
        weights.load(extra, loaded | {"n_averaged": extra.n_averaged})
        return
    switched = in_train_mode(state) if extra is None else []
    for optimizer in switched:
        optimizer.eval()  # The file has the weights of that mode.
    weights.load_saved(saved, weights.pick_model(state, saved["source"]), path)
    for optimizer in () if has_ended(state) else switched:
        optimizer.train()
