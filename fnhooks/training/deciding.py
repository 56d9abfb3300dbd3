"""Reading the metric by which a hook decides: to keep a model, to stop, or to reduce the rate."""

from __future__ import annotations

import math

from fnhooks.state import State
from fnhooks.training import metrics
from fnhooks.training.emitting import advise_once, current_context
from fnhooks.training.metrics import MetricValue


def last_step_was_skipped() -> bool:
    """Whether `backprop` has skipped the latest step, and left its bad values out of the state."""
    return metrics.is_of_skipped_step(current_context().step_metrics)


def read_metric(state: State, name: str) -> MetricValue:
    """A metric's latest value over all ranks, or NaN if every step so far has been skipped."""
    try:
        return metrics.read(state, name)
    except metrics.MissingMetric:
        if last_step_was_skipped():
            return MetricValue(math.nan, step=-1)
        raise


def read_to_decide(state: State, name: str, hook_name: str) -> MetricValue:
    """`read_metric`, with advice if the hook sees only a few of the values that the steps return.

    A log shows the mean of those values under the same name, so the user may well expect that.
    """
    latest = read_metric(state, name)
    context = current_context()
    read_before = context.last_read.get((hook_name, name))
    context.last_read[hook_name, name] = latest.step
    if read_before is None or name not in context.step_metrics:
        return latest
    is_from_the_step = context.step_metrics[name] is state.metrics.get(name)
    missed_a_value = context.recorded_before_step.get(name, -1) > read_before
    if is_from_the_step and missed_a_value:
        advise_once(
            "one step's metric",
            f"{hook_name} goes by the {name!r} of a single step, and not by its mean since the "
            f"hook last ran. For the mean, put mean({name!r}) before it under the same trigger, "
            f"and give it the metric 'train/{name}'",
        )
    return latest
