"""Seeing that a metric has jumped."""

from __future__ import annotations

import difflib
import math
import statistics
from typing import Any, ClassVar

import attrs

from fnhooks import metrics
from fnhooks.base import arguments
from fnhooks.base.frozen import FrozenDict, FrozenList
from fnhooks.current import warn_once
from fnhooks.state import State
from fnhooks.tree.plan import TriggerCheck
from fnhooks.tree.triggers import Trigger, TriggerWithMemory

_FEWEST_VALUES, _STREAK = 20, 3
_TOP_TENTH_SIGMAS = 1.2816  # For normally distributed values.
# What one deviation is at least: on a flat curve, or one near zero, any wiggle would be many.
_LEAST_SIZE, _OF_THE_LEVEL, _OF_THE_DESCENT, _MOST_LEVELS = 1e-6, 0.005, 0.01, 20
_NOTHING_SEEN: dict[str, Any] = {"seen": -1, "values": [], "high": [], "first": None}


def on_spike(metric: str = "loss", *, window: int = 128, factor: float = 6) -> Trigger:
    """Fire when a metric stays far above its recent values, is huge once, or is not finite.

    One high loss is usually a hard batch, so it waits for three in a row. Until it has seen 20
    values, only one that is not finite fires it. After firing it starts a new window, so a lasting
    change of level fires once. It waits for the device to read the metric at every step, and on
    several ranks it judges their mean.

    Args:
        metric: The name to watch.
        window: How many recent values to compare with.
        factor: How many robust deviations above their median are far. The guide has the rule.

    Examples:
        >>> losses = [1.0, 1.1, 0.9] * 10 + [50.0, 1.0]
        >>> report = fh.tap(lambda state, step: print("spike at", step))
        >>> _ = fh.fit(fh.State(), losses, lambda state, loss: loss, on_spike()(report))
        spike at 31
    """
    window = arguments.whole("window", window, minimum=2)
    return SpikeTrigger(
        arguments.text("metric", metric), window, arguments.positive("factor", factor)
    )


@attrs.frozen(repr=False, slots=False)
class SpikeTrigger(TriggerWithMemory):
    observes: ClassVar[bool] = True
    metric: str
    window: int
    factor: float

    def memory_key(self, first_hook: str) -> str:
        return f"on_spike:{self.metric}"

    def observed(self, memory: Any, state: State) -> Any:
        try:
            value, recorded = metrics.read(state, self.metric)
        except metrics.MissingMetric:
            self._check_name(state)
            return memory
        if recorded <= (known := _NOTHING_SEEN | (memory or {}))["seen"]:
            return memory
        recent, high, first = known["values"][-self.window :], known["high"], known["first"]
        far = huge = math.inf
        if len(recent) >= min(self.window, _FEWEST_VALUES):
            first = statistics.median(recent) if first is None else first
            far, huge = _limits(sorted(recent), first, self.factor)
        fired = None
        if not math.isfinite(value) or value > huge or (value > far and len(high) + 1 >= _STREAK):
            fired, recent, high = state.step, [], []
        elif value > far:  # It must not raise the bar for the next one.
            high = [*high, value]
        else:
            recent, high = [*recent, *high, value][-self.window :], []
        values = {"values": FrozenList(recent), "high": FrozenList(high)}
        return FrozenDict(values, seen=recorded, fired=fired, first=first)

    def _check_name(self, state: State) -> None:
        """The metric may come later, as an evaluation's does, so only a likely slip is told."""
        alike = [name for name in state.metrics if name.count("/") == self.metric.count("/")]
        close = state.step == 1 and difflib.get_close_matches(self.metric, alike, cutoff=0.85)
        if close or state.step == state.max_steps:
            names = sorted(state.metrics)
            warn_once(self, f"{self!r} has seen no value; the recorded names are {names}")

    def fires(self, check: TriggerCheck) -> bool:
        return bool((memory := check.memory(self)) and memory["fired"] == check.step)

    def __repr__(self) -> str:
        options = {"window": (self.window, 128), "factor": (self.factor, 6)}
        given = (f", {name}={now:g}" for name, (now, default) in options.items() if now != default)
        return f"on_spike({self.metric!r}{''.join(given)})"


def _limits(ordered: list[float], first: float, factor: float) -> tuple[float, float]:
    """Above which a value is far, and above which it is huge. `first` is the first median."""
    count, middle = len(ordered), statistics.median(ordered)
    flat = max(_LEAST_SIZE, _OF_THE_LEVEL * abs(middle))
    # Near zero, a hard batch is many times the level, but a wreck undoes much of the descent.
    slight = min(_OF_THE_DESCENT * (first - middle), _MOST_LEVELS * abs(middle))
    deviation = max((ordered[~(count // 10)] - middle) / _TOP_TENTH_SIGMAS, flat, slight)
    # A positive loss spreads by factors, and so much further than one that is a logarithm already.
    reach = (ordered[-1] - middle) * (10 if ordered[0] >= 0 else 5) / 6
    return middle + factor * deviation, middle + factor * max(reach, 10 * flat, deviation)
