"""The hooks that watch how a run is doing: the best value, early stopping and NaN."""

from __future__ import annotations

import math
from typing import Any

import torch

from fnhooks.combinators import declare
from fnhooks.engine import arguments
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State
from fnhooks.training import finiteness, metrics
from fnhooks.training.metrics import MetricValue, Mode
from fnhooks.training.sums import checked_loss, judging, last_step_was_skipped


@factory
def track_best(metric: str, *, mode: Mode, name: str | None = None) -> Hook:
    """Keep a metric's best value and its step in `state.best`. NaN and infinity never count.

    Of a metric of the step, it takes the mean since it last ran, as `log` does. A value never
    counts while the weights are not finite. The hook waits for the device whenever it runs.

    Args:
        metric: The name of the metric to compare.
        mode: `"min"` or `"max"`.
        name: The key in `state.best`. By default the metric's name.

    Examples:
        >>> fh.fit(fh.State(), [3, 1, 2], lambda s, loss: loss, track_best("loss", mode="min")).best
        {'loss': Best(value=1.0, step=2)}
    """
    arguments.text("metric", metric)
    arguments.one_of("mode", mode, ("min", "max"))
    key = metric if name is None else arguments.text("name", name)
    passed_over = f"track_best passed over:{key}"

    def decide(state: State, latest: MetricValue) -> tuple[State, bool]:
        with_best = metrics.with_best(state, key, latest, mode)
        if with_best is state:
            return state, False
        # The weights may have been rolled back since they gave this value.
        was_passed_over = latest.step < state.step and latest.step == state.memory.get(passed_over)
        if was_passed_over or not finiteness.is_finite(state):
            return state.remember(passed_over, latest.step), False
        return with_best, False

    return judging(metric, decide, f"best:{key}", key_content=(metric, mode))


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

    Of a metric of the step, it takes the mean since it last ran, as `log` does. A value that a hook
    has recorded counts once, however often this one runs. NaN and infinity count as an evaluation
    without improvement. If the metric is on a device, the hook waits for the device.

    Args:
        metric: The name of the metric to compare.
        mode: `"min"` or `"max"`.
        patience: The run ends after this many values in a row without improvement.
        min_delta: A value must beat the last improvement by more than this.
        relative: Whether `min_delta` is a fraction of that value.
        name: Tells two of these hooks on one metric apart.

    Examples:
        >>> hook = early_stop("loss", mode="min", patience=2)
        >>> fh.fit(fh.State(), [3, 1, 2, 1, 0], lambda state, loss: loss, hook).stop_reason
        'early_stop: loss has not improved on 1 for 2 evaluations'
    """
    arguments.text("metric", metric)
    arguments.one_of("mode", mode, ("min", "max"))
    patience = arguments.integer("patience", patience)
    min_delta = arguments.number("min_delta", min_delta, minimum=0)
    label = metric if name is None else arguments.text("name", name)
    key = f"early_stop:{label}"

    def decide(state: State, latest: MetricValue) -> tuple[State, bool]:
        memory = state.memory.get(key, {"best": None, "waited": 0, "step": -1})
        if latest.step <= memory["step"]:  # This value has been counted already.
            return state, False

        best = memory["best"]
        margin = min_delta
        if relative and best is not None:
            margin = min_delta * abs(best)
        if metrics.improves(latest.value, best, mode, margin):
            best = latest.value
            waited = 0
        else:
            waited = memory["waited"] + 1
        state = state.remember(key, {"best": best, "waited": waited, "step": latest.step})
        if waited < patience:
            return state, False

        expected = "been finite" if best is None else f"improved on {best:.6g}"
        reason = f"early_stop: {metric} has not {expected} for {waited} evaluations"
        return state.evolve(stop_reason=reason), True

    return judging(metric, decide, key)


@factory
def fail_on_nan(metric: str = "loss") -> Hook:
    """Raise `FloatingPointError` when a metric is NaN or infinite, so that the step is not saved.

    The hook waits for the device whenever it runs.

    Args:
        metric: The name of the metric to check.

    Examples:
        >>> fail_on_nan()(fh.State().record({"loss": float("nan")}), 17)
        Traceback (most recent call last):
        FloatingPointError: loss is nan at step 17
    """
    arguments.text("metric", metric)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if checked_loss(state, metric) is not None:
            return state, False
        if metric in state.metrics:
            _check_finite(metric, state.metrics[metric], step)
        elif not last_step_was_skipped():  # A skipped step leaves its bad values out.
            raise metrics.MissingMetric(metric, sorted(state.metrics))
        return state, False

    return declare(hook, stops=False)


def _check_finite(name: str, value: Any, step: int) -> None:
    number = arguments.as_scalar(value)
    if number is None:
        # Without a device, `as_tensor` would move a tensor to the user's default device.
        device = value.device if torch.is_tensor(value) else "cpu"
        if not torch.as_tensor(value, device=device).isfinite().all():
            raise FloatingPointError(f"{name} holds nan or inf at step {step}")
    elif not math.isfinite(number):
        raise FloatingPointError(f"{name} is {number} at step {step}")
