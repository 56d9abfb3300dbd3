"""Reading the metric by which a hook decides: to keep a model, to stop, or to reduce the rate."""

from __future__ import annotations

import math

from fnhooks.engine.scope import shared
from fnhooks.state import State
from fnhooks.training import metrics
from fnhooks.training.emitting import Steps
from fnhooks.training.metrics import MetricValue


def last_step_was_skipped() -> bool:
    """Whether `backprop` has skipped the latest step, and left its bad values out of the state."""
    return metrics.is_of_skipped_step(shared(Steps).latest)


def read_metric(state: State, name: str) -> MetricValue:
    """A metric's latest value over all ranks, or NaN if every step so far has been skipped."""
    try:
        return metrics.read(state, name)
    except metrics.MissingMetric:
        if last_step_was_skipped():
            return MetricValue(math.nan, step=-1)
        raise
