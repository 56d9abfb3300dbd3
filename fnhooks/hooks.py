"""The hooks that judge a run: evaluation, the best value, early stopping and NaN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fnhooks import metrics
from fnhooks.base import arguments
from fnhooks.base.messages import warn
from fnhooks.combinators import declare
from fnhooks.current import collecting, current_context, warn_once
from fnhooks.metrics import Mode, with_best
from fnhooks.reports import logs
from fnhooks.run.scope import Scope
from fnhooks.state import Best as Best  # It has been importable from here since the first release.
from fnhooks.state import Hook, State
from fnhooks.training import eval_results
from fnhooks.training.evaluation import eval_context, eval_weights
from fnhooks.tree.spec import HookSpec, factory
from fnhooks.wrappers import workers


@factory
def evaluate(fn: Callable[..., Any], *, prefix: str = "val", model: str | None = None) -> Hook:
    """Run an evaluation and record its results. It leaves no trace on training.

    All the state's models are in eval mode, gradients are off, and modes and random generators are
    put back afterwards. What `emit` records meanwhile is averaged and recorded too. It waits for
    the device, to read the results.

    Args:
        fn: `fn(model)`, or `fn(model, step)` if it needs the step. A scalar is recorded as
            `<prefix>/loss`, a mapping under `<prefix>/`, and `None` not at all. A small vector,
            such as a score for each class, also as `<name>/0`, `<name>/1`, ... `average` makes one.
        prefix: What the names begin with. Give two evaluations different ones.
        model: Which model `fn` gets, if the state has several, or the name of an `ema`.

    Examples:
        >>> state, stop = evaluate(lambda model: {"acc": {"top1": 0.9}})(fh.State(), 1)
        >>> state.metrics
        {'val/acc/top1': 0.9}
    """
    arguments.function("fn", fn, "model", exact=False)
    if prefix != "":
        arguments.text("prefix", prefix)
    if model is not None:
        arguments.text("model", model)

    # Only where `fn(model)` would fail, so that a second argument with a default keeps it.
    wants_step = not arguments.takes(fn, 1)
    by_name = wants_step and not arguments.takes(fn, 2)

    def run(state: State, step: int) -> tuple[Any, dict[str, list[Any]]]:
        with (
            eval_weights(state, model) as picked,
            eval_context(state.model, picked),
            collecting() as emitted,
        ):
            if by_name:
                return fn(picked, step=step), emitted
            return fn(picked, step) if wants_step else fn(picked), emitted

    def hook(state: State, step: int) -> tuple[State, bool]:
        try:
            result, emitted = run(state, step)
        except Exception as error:
            # A signal to the process group kills loader workers, which shows as any of several
            # errors. This step must still finish, so that the run can pause after it.
            pausing = (scope := Scope.current()) is not None and scope.pending_stop()
            if not pausing and not str(error).startswith("DataLoader worker"):
                raise
            if not pausing:
                warn(
                    f"the evaluation at step {step} lost a loader's worker, and is started once "
                    f"more; what it counts outside its result is counted again. It was: {error}"
                )
            workers.drop_dead_workers()
            result, emitted = run(state, step)
        values = eval_results.flattened(eval_results.means_over_ranks(emitted), prefix.rstrip("/"))
        values |= eval_results.flattened(result, prefix.rstrip("/"))
        _check_names(values, (fn, model), step)
        context = current_context()
        if context.logs and values and (scope := Scope.current()):
            check = functools.partial(logs.check_has_row, context, list(values), scope.triggers)
            scope.defer(check, last=True)
        numbers = eval_results.by_class(
            {k: v for k, v in values.items() if not logs.is_drawn(context, k)}
        )
        return state.record(metrics.to_host(numbers | values)), False

    return declare(hook, together=True)


def _check_names(names: Iterable[str], who: Any, step: int) -> None:
    last = current_context().evaluations
    for name in names:
        if (other := last.get(name)) and other[0] == step and other[1] != who:
            warn_once(
                (id(who[0]), who[1]),
                f"a second evaluate replaces the first one's {name!r}; give it its own prefix=",
            )
        last[name] = step, who


@factory
def track_best(metric: str, *, mode: Mode, name: str | None = None) -> Hook:
    """Keep a metric's best value and its step in `state.best`. NaN and infinity never count.

    It waits for the device whenever it runs, if the metric is there.

    Args:
        metric: The name of the value to judge by.
        mode: `"min"` or `"max"`.
        name: Its key in `state.best`. By default the metric's name.

    Examples:
        >>> fh.fit(fh.State(), [3, 1, 2], lambda s, loss: loss, track_best("loss", mode="min")).best
        {'loss': Best(value=1.0, step=2)}
    """
    arguments.text("metric", metric)
    arguments.one_of("mode", mode, ("min", "max"))
    key = metric if name is None else arguments.text("name", name)

    def hook(state: State, step: int) -> tuple[State, bool]:
        return with_best(state, key, metrics.read(state, metric), mode), False

    return HookSpec(hook, hook, key=f"best:{key}", key_content=(metric, mode), together=True)


@factory
def early_stop(
    metric: str,
    *,
    mode: Mode,
    patience: int,
    min_delta: float = 0.0,
    relative: bool = False,
    name: str | None = None,
) -> Hook:
    """End the run when a metric has stopped improving.

    Each recorded value counts once, however often the hook runs. NaN and infinity count as an
    evaluation without improvement. It waits for the device, if the metric is there.

    Args:
        metric: The name of the value to judge by.
        mode: `"min"` or `"max"`.
        patience: The run ends at this many values in a row that are no better.
        min_delta: A value must beat the last one that counted as better by more than this.
        relative: Whether `min_delta` is a share of that value.
        name: Tells two of these hooks on one metric apart.

    Examples:
        >>> hook = early_stop("loss", mode="min", patience=2)
        >>> fh.fit(fh.State(), [3, 1, 2, 1, 0], lambda state, loss: loss, hook).stop_reason
        'early_stop: loss has not improved on 1 for 2 evaluations'
    """
    arguments.text("metric", metric)
    arguments.one_of("mode", mode, ("min", "max"))
    patience = arguments.whole("patience", patience)
    min_delta = arguments.number("min_delta", min_delta, minimum=0)
    key = f"early_stop:{metric if name is None else arguments.text('name', name)}"

    def hook(state: State, step: int) -> tuple[State, bool]:
        value, recorded = metrics.read(state, metric)
        seen = state.memory.get(key, {"best": None, "waited": 0, "step": -1})
        if recorded <= seen["step"]:
            return state, False
        best, waited = seen["best"], seen["waited"] + 1
        if metrics.improves(value, best, mode, min_delta * (abs(best or 0) if relative else 1)):
            best, waited = value, 0
        state = state.remember(key, {"best": best, "waited": waited, "step": recorded})
        if waited < patience:
            return state, False
        fault = "been finite" if best is None else f"improved on {best:.6g}"
        reason = f"early_stop: {metric} has not {fault} for {waited} evaluations"
        return state.evolve(stop_reason=reason), True

    return declare(hook, key=key, together=True)


@factory
def fail_on_nan(metric: str = "loss") -> Hook:
    """Raise `FloatingPointError` when a metric is NaN or infinite, so that the step is not saved.

    It waits for the device whenever it runs.

    Args:
        metric: The name to check.

    Examples:
        >>> fail_on_nan()(fh.State().record({"loss": float("nan")}), 17)
        Traceback (most recent call last):
        FloatingPointError: loss is nan at step 17
    """
    arguments.text("metric", metric)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if metric not in state.metrics:
            if state.metrics.get("skipped"):
                return state, False
            raise metrics.MissingMetric(metric, sorted(state.metrics))
        value = state.metrics[metric]
        if (number := arguments.scalar(value)) is not None:
            if not math.isfinite(number):
                raise FloatingPointError(f"{metric} is {number} at step {step}")
        elif not torch.as_tensor(value).isfinite().all():
            raise FloatingPointError(f"{metric} holds nan or inf at step {step}")
        return state, False

    return declare(hook, stops=False)
