"""`on_spike`: a trigger that fires when a metric, usually the loss, has jumped or is diverging.

The trigger keeps a window of recent values, and takes two thresholds from their median and spread.
If the losses are about 1.0 and the thresholds come out as 1.5 and 2.0:

    1.0  1.7  1.1        does not fire: one high value is a hard batch
    1.0  1.7  1.6  1.8   fires at the third high value in a row
    1.0  2.5             fires at once, as NaN and infinity do

A value is high at `factor` deviations above the median. One deviation is the distance from the
median to the 90th percentile, over 1.28, with lower bounds for curves that are flat or near zero.

A steady rise fills the window, and lifts those thresholds ahead of itself. So the trigger also
keeps a ceiling, which never rises, and fires when the median of the latest values is above that.

After a spike the window begins anew. If `roll_back` has healed the run, the healthy window's bound
on a huge value holds until the new one has thresholds, since bad batches often come in a row.
"""

from __future__ import annotations

import difflib
import math
import statistics
from typing import Any, ClassVar, NamedTuple

import attrs

from fnhooks.combinators import Trigger, TriggerWithMemory
from fnhooks.engine import arguments
from fnhooks.engine.frozen import FrozenDict, FrozenList
from fnhooks.engine.scope import Scope, warn_once
from fnhooks.engine.tree import Now
from fnhooks.state import State, expected_steps
from fnhooks.training import metrics
from fnhooks.training.sums import read_metric

_DEFAULT_WINDOW = 128
_DEFAULT_FACTOR = 6
_MIN_VALUES = 20  # With fewer in the window, there are no thresholds yet.
_STREAK_LENGTH = 3
_LEVEL_LENGTH = 20  # The median of so many latest values is compared with the ceiling.
_SIGMAS_AT_90TH_PERCENTILE = 1.2816  # For normally distributed values.

# Lower bounds on one deviation. Without them, any wiggle of a curve that is flat or near zero
# would be many deviations.
_MIN_DEVIATION = 1e-6
_MIN_FRACTION_OF_MEDIAN = 0.005
_MIN_FRACTION_OF_DESCENT = 0.01
_DESCENT_BOUND_IN_MEDIANS = 20  # The bound from the descent is at most this many times the median.
# The ceiling holds for the rest of the run, in which a smooth curve may wander by a few percent.
_MIN_FRACTION_OF_MEDIAN_FOR_CEILING = 0.05

# The trigger's memory, before it has seen a value. Checkpoints store these keys.
_EMPTY_MEMORY: dict[str, Any] = {
    "seen": -1,  # The step at which the latest value was recorded.
    "values": [],  # The window.
    "high": [],  # The current streak of high values, which are not in the window yet.
    "first": None,  # The first median, from which the descent is measured.
    "ceiling": math.inf,  # The lowest ceiling of any window since the last spike.
    "fired": None,  # The step of the latest value, if that was a spike.
    "peak": -math.inf,  # The largest value that was no spike. Earlier weights may give it again.
    "healthy": math.inf,  # What the last healthy window took for huge, also for earlier weights.
}

# With only these hooks in a run, a metric can come from nowhere but the training step.
_RECORD_NO_METRIC = ("checkpoint(", "roll_back(", "save_best(", "watchdog(", "log(", "tap(")


def on_spike(
    metric: str = "loss", *, window: int = _DEFAULT_WINDOW, factor: float = _DEFAULT_FACTOR
) -> Trigger:
    """Fire when a metric stays far above its recent values, is huge once, or is not finite.

    One high loss is usually a hard batch, so the trigger waits for three in a row. It also fires
    on a slow divergence, once the metric has climbed far above its lowest level. Until it has seen
    20 values, only NaN or infinity fires it. After firing it starts a new window, so a lasting
    change of level fires once; but after a `roll_back`, a huge value fires it again at once. It
    waits for the device to read the metric at every step. On several ranks it watches their mean.

    Args:
        metric: The name of the metric to watch.
        window: How many recent values to compare with.
        factor: How many robust deviations above their median count as far above. For normally
            distributed values, one deviation is the standard deviation.

    Examples:
        >>> losses = [1.0, 1.1, 0.9] * 10 + [50.0, 1.0]
        >>> report = fh.tap(lambda state, step: print("spike at", step))
        >>> _ = fh.fit(fh.State(), losses, lambda state, loss: loss, on_spike()(report))
        spike at 31
    """
    window = arguments.integer("window", window, minimum=2)
    metric = arguments.text("metric", metric)
    factor = arguments.positive("factor", factor)
    return SpikeTrigger(metric, window, factor)


@attrs.frozen(repr=False, slots=False)
class SpikeTrigger(TriggerWithMemory):
    observes: ClassVar[bool] = True
    metric: str
    window: int
    factor: float

    def memory_key(self, first_hook: str) -> str:
        return f"on_spike:{self.metric}"

    def holds(self, now: Now) -> bool:
        memory = now.memory(self)
        return bool(memory) and memory["fired"] == now.step

    def observed(self, memory: Any, state: State) -> Any:
        """The memory after this step. The run calls this at every step, before `holds`."""
        try:
            latest = read_metric(state, self.metric)
        except metrics.MissingMetric:
            self._check_name(state)
            return memory
        before = _EMPTY_MEMORY | (memory or {})
        if latest.step <= before["seen"]:
            return memory

        recent = before["values"][-self.window :]
        streak = before["high"]
        first_median = before["first"]
        healthy_bound = before["healthy"]
        if before["fired"] not in (None, state.recorded_at.get("roll_backs")):
            healthy_bound = math.inf  # Nothing has healed the run, so it has a new level.
        thresholds = _Thresholds(high=math.inf, huge=healthy_bound, ceiling=math.inf)
        if len(recent) >= min(self.window, _MIN_VALUES):
            if first_median is None:
                first_median = statistics.median(recent)
            thresholds = _thresholds(recent, first_median, self.factor)
            descent = before["peak"] - min(recent)
            healthy_bound = max(thresholds.huge, before["peak"] + descent)

        ceiling = min(before["ceiling"], thresholds.ceiling)
        value = latest.value
        level = statistics.median([*recent[-_LEVEL_LENGTH:], *streak, value][-_LEVEL_LENGTH:])
        is_high = value > thresholds.high
        completes_streak = is_high and len(streak) + 1 >= _STREAK_LENGTH
        has_jumped = not math.isfinite(value) or value > thresholds.huge or completes_streak
        is_spike = has_jumped or level > ceiling
        if is_spike:
            recent = []
            streak = []
            ceiling = math.inf
        elif is_high:  # In the window, it would raise the thresholds for the rest of its streak.
            streak = [*streak, value]
        else:
            recent = [*recent, *streak, value][-self.window :]
            streak = []
        return FrozenDict(
            values=FrozenList(recent),
            high=FrozenList(streak),
            seen=latest.step,
            fired=state.step if is_spike else None,
            first=first_median,
            ceiling=ceiling,
            peak=max([before["peak"], *recent]),
            healthy=healthy_bound,
        )

    def _check_name(self, state: State) -> None:
        """The metric is missing. It may come later, as an evaluation's does."""
        problem = f"{self!r} has seen no value; the recorded names are {sorted(state.metrics)}"
        if state.step == 1 and (self._has_similar_name(state) or _only_the_step_records(state)):
            raise ValueError(f"{problem}. Check the name, or record it from the first step on")
        if state.step == expected_steps(state):
            warn_once(self, problem)

    def _has_similar_name(self, state: State) -> bool:
        depth = self.metric.count("/")  # "val/loss" is no misspelling of "loss".
        candidates = [name for name in state.metrics if name.count("/") == depth]
        return bool(difflib.get_close_matches(self.metric, candidates, cutoff=0.85))

    def __repr__(self) -> str:
        shown = [repr(self.metric)]
        if self.window != _DEFAULT_WINDOW:
            shown.append(f"window={self.window:g}")
        if self.factor != _DEFAULT_FACTOR:
            shown.append(f"factor={self.factor:g}")
        return f"on_spike({', '.join(shown)})"


def _only_the_step_records(state: State) -> bool:
    scope = Scope.current()
    is_replay = state.model is None and state.batch is None  # Its rows hold what hooks recorded.
    if scope is None or is_replay:
        return False
    return all(leaf.name.startswith(_RECORD_NO_METRIC) for leaf in scope._run.tree.callers())


class _Thresholds(NamedTuple):
    high: float  # A streak of values above this is a spike.
    huge: float  # One value above this is a spike.
    ceiling: float  # A level above this is a divergence, however slowly it was reached.


def _thresholds(recent: list[float], first_median: float, factor: float) -> _Thresholds:
    ordered = sorted(recent)
    median = statistics.median(ordered)
    top_tenth = len(ordered) // 10
    percentile_90 = ordered[-1 - top_tenth]
    spread = (percentile_90 - median) / _SIGMAS_AT_90TH_PERCENTILE

    flat_bound = max(_MIN_DEVIATION, _MIN_FRACTION_OF_MEDIAN * abs(median))
    # Near zero, a hard batch is many times the median, but a divergence undoes much of the descent.
    descent = first_median - median
    descent_bound = min(_MIN_FRACTION_OF_DESCENT * descent, _DESCENT_BOUND_IN_MEDIANS * abs(median))
    deviation = max(spread, flat_bound, descent_bound)

    # At the default factor, a huge value is this many times as far above the median as the window's
    # largest. A positive loss spreads by factors, and so much further than a logarithmic one.
    multiple = 10 if ordered[0] >= 0 else 5
    largest_excess = ordered[-1] - median
    huge_deviation = max(largest_excess * multiple / _DEFAULT_FACTOR, 10 * flat_bound, deviation)

    ceiling_deviation = max(deviation, _MIN_FRACTION_OF_MEDIAN_FOR_CEILING * abs(median))
    if len(recent) < _DEFAULT_WINDOW:  # A few values may be calm by luck, so allow more.
        ceiling_deviation *= math.sqrt(_DEFAULT_WINDOW / len(recent))
    return _Thresholds(
        high=median + factor * deviation,
        huge=median + factor * huge_deviation,
        ceiling=median + factor * ceiling_deviation,
    )
