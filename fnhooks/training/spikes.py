"""Seeing that a metric has jumped."""

from __future__ import annotations

import difflib
import math
import statistics
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs

from fnhooks import readings
from fnhooks.base import arguments
from fnhooks.base.frozen import FrozenDict, FrozenList
from fnhooks.current import warn_once
from fnhooks.state import State
from fnhooks.tree.algebra import Remembering, Trigger
from fnhooks.tree.plan import Walk

_FEWEST_VALUES = 20
_MAD_TO_SIGMA, _TOP_TENTH_SIGMAS = 1.4826, 1.2816  # For normally distributed values.
_LEAST_SHARE, _LEAST_SIZE = 0.005, 1e-6  # Of a deviation: on a flat curve, any wiggle is many.


def on_spike(metric: str = "loss", *, window: int = 128, factor: float = 6) -> Trigger:
    """Fire when a newly recorded value is not finite, or far above the recent ones.

    Until it has seen 20 values, only one that is not finite fires it. After firing it starts a new
    window, so a lasting change of level fires once. It reads the metric at every step, and on
    several ranks it judges their mean.

    Args:
        metric: The name to watch.
        window: How many recent values to compare with.
        factor: How many robust deviations above their median make a spike. The deviation comes
            from the median absolute deviation of the logarithms. If a value is negative, it comes
            from that of the values, or from their top tenth where that lies further out.

    Examples:
        >>> losses = [1.0, 1.1, 0.9] * 10 + [50.0, 1.0]
        >>> report = fh.tap(lambda state, step: print("spike at", step))
        >>> _ = fh.fit(fh.State(), losses, lambda state, loss: loss, on_spike()(report))
        spike at 31
    """
    window = arguments.whole("window", window, minimum=2)
    return OnSpike(arguments.text("metric", metric), window, arguments.positive("factor", factor))


@attrs.frozen(repr=False)
class OnSpike(Remembering):
    watches: ClassVar[bool] = True
    metric: str
    window: int
    factor: float

    def memory_key(self, first_hook: str) -> str:
        return f"on_spike:{self.metric}"

    def observed(self, memory: Any, state: State) -> Any:
        try:
            value, recorded = readings.read(state, self.metric)
        except readings.MissingMetric:
            self._check_name(state)
            return memory
        if memory and recorded <= memory["seen"]:
            return memory
        recent = memory["values"][-self.window :] if memory else []
        enough = len(recent) >= min(self.window, _FEWEST_VALUES)
        if not math.isfinite(value) or (enough and _is_spike(value, recent, self.factor)):
            return {"seen": recorded, "fired": state.step, "values": []}
        values = FrozenList([*recent, value][-self.window :])
        return FrozenDict(seen=recorded, fired=None, values=values)

    def _check_name(self, state: State) -> None:
        """The metric may come later, as an evaluation's does, so only a likely slip is told."""
        alike = [name for name in state.metrics if name.count("/") == self.metric.count("/")]
        close = state.step == 1 and difflib.get_close_matches(self.metric, alike, cutoff=0.85)
        if close or state.step == state.max_steps:
            names = sorted(state.metrics)
            warn_once(self, f"{self!r} has seen no value; the recorded names are {names}")

    def fires(self, walk: Walk) -> bool:
        return bool((memory := walk.memory(self)) and memory["fired"] == walk.step)

    def __repr__(self) -> str:
        options = {"window": (self.window, 128), "factor": (self.factor, 6)}
        given = (f", {name}={now:g}" for name, (now, default) in options.items() if now != default)
        return f"on_spike({self.metric!r}{''.join(given)})"


def _is_spike(value: float, recent: Sequence[float], factor: float) -> bool:
    ordered, count = sorted(recent), len(recent)
    middle = (ordered[count // 2] + ordered[~(count // 2)]) / 2
    if value - middle <= factor * max(_LEAST_SHARE * abs(middle), _LEAST_SIZE):
        return False
    scale = _log if middle > 0 and ordered[0] >= 0 else float  # A loss spreads by its level.
    middle = scale(middle)
    rise = (scale(value) - middle) / factor
    # Half of the values are no nearer than these two, which settles most steps at no cost.
    near = (abs(scale(ordered[index]) - middle) for index in (count // 4 + 1, ~(count // 4 + 1)))
    if count >= 8 and rise <= _MAD_TO_SIGMA * min(near):
        return False
    deviation = _MAD_TO_SIGMA * statistics.median([abs(scale(one) - middle) for one in ordered])
    if scale is float:  # With no logarithm to even it out, a loss spreads further up than down.
        deviation = max(deviation, (ordered[~(count // 10)] - middle) / _TOP_TENTH_SIGMAS)
    # Where most values are one and the same, the highest shows what else is usual.
    return rise > (deviation or (scale(ordered[-1]) - middle) / 2)


def _log(value: float) -> float:
    return math.log(value) if value else -math.inf
