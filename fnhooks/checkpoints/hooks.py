"""The hooks that write to a run's folder and read from it: checkpoints, and the best model.

`checkpoint` saves all that a resume needs; its work is done in `saving.py`. `save_best` and
`restore_best` deal in weights alone; `best_files.py` keeps track of their files.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import attrs

from fnhooks.checkpoints import best_files, loading, saving
from fnhooks.checkpoints.best_files import BestFiles
from fnhooks.checkpoints.resume import snapshots
from fnhooks.checkpoints.saving import OnSaved
from fnhooks.checkpoints.storage import files, folders, per_rank, stores, weights
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.combinators import declare
from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import by_name, modules_by_name
from fnhooks.engine.messages import logger
from fnhooks.engine.scope import Scope, managed, will_save
from fnhooks.engine.spec import factory, with_role
from fnhooks.schedules import Schedule
from fnhooks.state import Best, Hook, State, has_ended
from fnhooks.training import finiteness, metrics
from fnhooks.training.averaging import SwappedAverage, pick_model
from fnhooks.training.evaluation import eval_weights, evaluated_extra, optimizers_in_train_mode
from fnhooks.training.metrics import MetricValue, Mode
from fnhooks.training.sums import JudgedMetric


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
    """Save all that a resume needs. The save comes after the whole chain, wherever this hook is.

    The hook waits for the device at each save. It waits once more four steps later, to note the
    losses that a resume checks itself against.

    Args:
        folder: A path, or a URL such as `s3://bucket/run`. It must hold no other run's checkpoints.
        keep: How many checkpoints stay; `None` keeps all. Weights or statistics that are not
            finite are never saved: they raise `FloatingPointError`.
        final: Also save when the run ends or pauses, whatever the trigger.
        background: Let training go on while the file is written. Training waits only for a copy of
            the tensors on the CPU, whose memory is set aside from the first step on. If the write
            fails, the error is raised at a later step.
        on_saved: `on_saved(path)` is called on rank 0 once the file is whole, on the saving thread.
            For a URL, `path` is text.
        milestones: A checkpoint that is written at a step of this `Schedule` is never pruned, and
            does not count toward `keep`. The trigger alone still decides when to save.
        trainable_only: Leave out frozen parameters that have not changed since the run began, such
            as the base model under LoRA. The file then loads only onto that same base model.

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
    if keep is not None:
        keep = arguments.integer("keep", keep)
    arguments.function("on_saved", on_saved, "path", optional=True)
    if not isinstance(milestones, Schedule | None):
        raise TypeError(f"milestones must be a Schedule such as Every(10_000), got {milestones!r}")
    options = saving.SaveOptions(keep, final, background, on_saved, milestones, trainable_only)

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("checkpoint needs every rank's part; take it out of main_process")
        will_save(scope)
        with (
            scope.shared(RunFolders).locked(path) as run_folder,
            saving.Saver(scope, run_folder, options) as saver,
        ):
            saver.register()
            yield saver.hook

    hook = managed(open, key=f"checkpoint:{stores.identity(path)}", together=True)
    return with_role("saves", hook)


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

    The hook writes at once, so put it after `evaluate`, under the same trigger. The file is
    `best-<metric>.pt`, with `_` for characters such as `/`. Of a metric of the step, it takes
    the mean since it last ran, as `log` does. A value or weights that are not finite are never the
    best. The hook says what it did on the `fnhooks` logger, at INFO, and waits for the device
    whenever it runs.

    Args:
        folder: A path or a URL. Another run's best file there is renamed, never overwritten.
        metric: The name of the value to judge by.
        mode: `"min"` or `"max"`.
        model: Which model to save, if the state has several, or the name of an `ema`. By default
            the `ema` that `evaluate` has measured the metric on, or else the state's model.
        on_saved: `on_saved(path)` is called on rank 0 for each file that is written.
        keep: How many sets of weights to keep. The runners-up are in
            `best-<metric>.step-<step>.pt`.
        trainable_only: Leave out frozen parameters that have not changed, as `checkpoint` can.

    Examples:
        >>> hook = fh.chain(fh.evaluate(lambda _: 0.5), save_best("run", "val/loss", mode="min"))
        >>> _ = fh.fit(fh.State(torch.nn.Linear(1, 1)), "ab", lambda state, batch: None, hook)
        >>> saved = torch.load("run/best-val_loss.pt", weights_only=True)
        >>> saved["value"], saved["step"], list(saved["model"])
        (0.5, 1, ['weight', 'bias'])
    """
    path = _best_path(folder, metric)
    keep = arguments.integer("keep", keep)
    arguments.one_of("mode", mode, ("min", "max"))
    arguments.function("on_saved", on_saved, "path", optional=True)
    if model is not None:
        arguments.text("model", model)

    def open(scope: Scope) -> Iterator[Hook]:
        scope.claim(f"best:{metric}", (metric, mode))
        finiteness.guard(scope)
        kept = BestFiles(scope, path, metric, mode, max_runners_up=keep - 1)
        judged = JudgedMetric(scope, metric, "save_best")
        frozen_checksums = saving.frozen_checksums_at_start(scope) if trainable_only else {}
        saver = _BestSaver(scope, kept, judged, model, on_saved, frozen_checksums)
        with scope.shared(RunFolders).locked(path.parent) as run_folder:
            run_folder.best_files.add(path.name)
            scope.on_start(functools.partial(saver.start, run_folder))
            yield saver.hook

    key = f"save_best:{stores.identity(path.parent)}/{path.name}"
    return managed(open, key=key, together=True)


def _best_path(folder: arguments.PathLike, metric: str) -> Location:
    return folders.best_path(stores.location("folder", folder), arguments.text("metric", metric))


@attrs.define
class _BestSaver:
    """One `save_best` hook in one run."""

    scope: Scope
    kept: BestFiles
    judged: JudgedMetric
    model_name: str | None
    on_saved: OnSaved
    frozen_checksums: weights.Checksums
    first_step: int | None = None  # None until the run has started.

    def start(self, run_folder: folders.CheckpointFolder, state: State) -> State:
        pick_model(state, self.model_name)  # It refuses a wrong name before any step.
        self.first_step = state.step
        return self.kept.start(state, is_checkpoint_folder=run_folder.is_saved_to)

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        if self.first_step is None:  # Under `once_reached`, before the weights are loaded.
            return state, False
        metric = self.kept.metric
        latest = self.judged.read(state)
        if best_files.is_of_replaced_weights(self.scope, state, metric, latest):
            _log_info(f"{metric}={latest.value:.6g} is ignored: its weights have been replaced")
            return best_files.passed_over(state, metric, latest), False

        is_of_live_weights = latest.step == state.step
        if not is_of_live_weights and best_files.is_from_before_the_branch(latest.step, self.scope):
            return state, False  # The parent's value counts only if its weights were inherited.

        if is_of_live_weights and not finiteness.may_save(self.scope, state):
            return best_files.passed_over(state, metric, latest), False

        state = metrics.with_best(state, metric, latest, self.kept.mode)
        path = self._path_for(state, latest)
        judged_by_earlier_call = 0 < latest.step <= self.first_step
        if is_of_live_weights and path:
            self._write(state, latest, path)
        elif is_of_live_weights:
            _log_info(f"{metric}={latest.value:.6g} is not better")
        elif path and not judged_by_earlier_call:
            raise ValueError(
                f"{metric!r} was recorded at step {latest.step}, but the weights are those of "
                f"step {state.step}. Put save_best after evaluate, under the same trigger"
            )
        return state, False

    def _path_for(self, state: State, latest: MetricValue) -> Location | None:
        best_on_disk = self.kept.best
        if has_ended(state) and best_on_disk and latest.value == best_on_disk.value:
            return None  # These are the best weights, judged again after `restore_best`.
        is_best_of_run = state.best.get(self.kept.metric) == Best(latest.value, latest.step)
        return self.kept.path_for(latest, is_best_of_run)

    def _write(self, state: State, latest: MetricValue, path: Location) -> None:
        saving.run_before_save_callbacks(self.scope, state)
        source = self.model_name or evaluated_extra(state, self.kept.metric)
        with eval_weights(state, source) as model:
            content = self._content(state, latest, model) | {"source": source}
            self.kept.add(latest, files.prepare(path, content))
        _log_info(f"saved {path}, with {self.kept.metric}={latest.value:.6g} of step {latest.step}")
        if self.on_saved and self.scope.is_main:
            self.on_saved(stores.path_or_url_text(path))
        ranks.barrier("a best file")

    def _content(self, state: State, latest: MetricValue, model: Any) -> dict[str, Any]:
        """What a best file holds."""
        content = {
            "kind": "best",
            "metric": self.kept.metric,
            "mode": self.kept.mode,
            "value": latest.value,
            "step": latest.step,
            "run_id": self.scope.run_id,
            "at_end": has_ended(state),
            **snapshots.config_entry(self.scope.notes),
            "model": weights.state_dict_of(model),
            "model_names": weights.names_of(model),
        }
        per_rank.add_rank_weights(content, modules_by_name(model))
        if self.frozen_checksums:
            live = {"model": by_name(model)}
            weights.omit_unchanged(content, live, self.frozen_checksums)
        return content


def _log_info(message: str) -> None:
    if ranks.is_main():
        logger.info("fnhooks: %s", message)


@factory
def restore_best(folder: arguments.PathLike, metric: str, *, average: bool = False) -> Hook:
    """Load the weights that `save_best` wrote, into the model that they came from.

    The weights of an `ema` go back into that average, not into the trained model. If the run has a
    `save_best` for the same file, the hook refuses a file from another run. It waits for the
    device.

    Args:
        folder: As given to `save_best`.
        metric: As given to `save_best`.
        average: Load the mean of all the sets of weights that `save_best(keep=...)` has kept.

    Examples:
        >>> fh.at_end(restore_best("run", "val/loss"))
        at_end(restore_best('run', 'val/loss'))
    """
    path = _best_path(folder, metric)

    def hook(state: State, step: int) -> tuple[State, bool]:
        _restore_best(state, path, metric, average)
        return state, False

    return declare(hook, together=True)


def _restore_best(state: State, path: Location, metric: str, average: bool) -> None:
    exists_for_rank_0 = ranks.broadcast(path.exists(), "a best file")
    if not exists_for_rank_0:
        raise FileNotFoundError(
            f"there is no {path}; save_best writes it at the first finite value of "
            f"{metric!r}. Metrics with a best value: {list(state.best)}"
        )
    saved = files.read_on_all_ranks(path)
    if saved["metric"] != metric:
        raise ValueError(f"{path} holds the best {saved['metric']!r}, not {metric!r}")

    paths = best_files.files_to_restore(path, saved, state, average)
    if paths[0] != path:
        saved = files.read_on_all_ranks(paths[0])
    _log_info(f"restore_best loads {', '.join(file.name for file in paths)}")
    model = pick_model(state, saved["source"])
    matches = loading.mean_weights(paths, model, first_content=saved)
    _load_best_weights(state, state.extras.get(saved["source"]), matches)
    best_files.note_weights_replaced(state)


def _load_best_weights(state: State, extra: Any, matches: list[loading.Match]) -> None:
    """`extra` is the one that the weights were saved from, if they are not the model's."""
    if isinstance(extra, SwappedAverage):
        averaged = {f"module.{key}": value for key, value in matches[0].stored.items()}
        weights.load(extra, averaged | {"n_averaged": extra.n_averaged})
        return
    # A schedule-free optimizer gives the model other weights in eval mode. The file has those.
    switched = optimizers_in_train_mode(state) if extra is None else []
    for optimizer in switched:
        optimizer.eval()
    for match in matches:
        match.load(strict=True)
    if not has_ended(state):
        for optimizer in switched:
            optimizer.train()
