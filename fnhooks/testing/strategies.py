"""Hypothesis strategies for steps, schedules, triggers, metric curves and states.

Users draw from them in property tests of their own hooks, and so do the library's tests.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st

import fnhooks as fh
from fnhooks.engine import arguments

T = TypeVar("T")


def steps(max_step: int = 10**9) -> st.SearchStrategy[int]:
    """A strategy for steps: small ones, large ones, and those next to round numbers.

    Args:
        max_step: The largest step to draw.

    Examples:
        >>> find(steps(), lambda step: step > 5)
        6
    """
    max_step = arguments.integer("max_step", max_step)
    small = st.integers(1, min(100, max_step))
    any_size = st.integers(1, max_step)
    near_round = [step for step in near_round_numbers(max_step) if step > 100]
    return small | any_size | st.sampled_from(near_round or [max_step])


def near_round_numbers(limit: int) -> list[int]:
    """Numbers such as 300 and 1024 and their neighbours, at which faults are most common."""
    round_numbers = {2**power for power in range(limit.bit_length())}
    for power in range(len(str(limit))):
        round_numbers.update(digit * 10**power for digit in range(1, 10))
    numbers: set[int] = set()
    for number in round_numbers:
        numbers.update((number - 1, number, number + 1))
    return sorted(number for number in numbers if 1 <= number <= limit)


def schedules(max_step: int = 50) -> st.SearchStrategy[fh.Schedule]:
    """A strategy for built-in schedules and their combinations.

    Args:
        max_step: About the largest number that appears in a schedule.

    Examples:
        >>> 1 in find(schedules(), lambda schedule: 2 in schedule and 1 not in schedule)
        False
    """
    step = st.integers(1, arguments.integer("max_step", max_step))
    small = st.integers(1, min(max_step, 7))
    simple_schedules = st.one_of(
        st.builds(fh.Every, small | step),
        st.builds(fh.At, st.lists(step, max_size=5) | st.builds(range, step, step, small)),
        st.builds(_between_in_any_order, step, step),
        st.builds(fh.Between, step),
        st.builds(_logarithmic, small, step, st.integers(2, 3)),
    )
    return _with_combinations(simple_schedules)


def _between_in_any_order(first: int, second: int) -> fh.Schedule:
    return fh.Between(min(first, second), max(first, second))


def _logarithmic(start: int, growth: int, factor: int) -> fh.Schedule:
    return fh.Logarithmic(start, max_interval=start + growth, factor=factor)


def triggers(max_step: int = 50, *, of: str | None = None) -> st.SearchStrategy[fh.Trigger]:
    """A strategy for combined triggers that go by the step, the epoch, the start and the end.

    Args:
        max_step: About the largest number that appears in a trigger.
        of: The name of a `count`, to draw triggers that go by that count too.

    Examples:
        >>> find(triggers(), lambda trigger: trigger == fh.at_end)
        at_end
    """
    step = st.integers(1, arguments.integer("max_step", max_step))
    small = st.integers(1, 5)
    unit = st.none() if of is None else st.sampled_from([None, arguments.text("of", of)])
    simple_triggers = st.one_of(
        st.builds(fh.every, small, of=unit),
        st.builds(fh.at, st.lists(st.just(0) | step, max_size=4), of=unit),
        st.builds(fh.between, step, of=unit),
        st.builds(fh.on, schedules(max_step), of=unit),
        small.map(lambda n: fh.when(functools.partial(_step_is_multiple, n))),
        st.builds(fh.every_epoch, st.integers(1, 2)),
        st.builds(fh.once_reached, step),
        st.sampled_from([fh.at_start, fh.at_end]),
    )
    return _with_combinations(simple_triggers)


def _step_is_multiple(n: int, state: fh.State, step: int) -> bool:
    return step % n == 0


def _with_combinations(leaves: st.SearchStrategy[T]) -> st.SearchStrategy[T]:
    """The schedules or triggers of `leaves`, and what `|`, `&` and `~` make of up to five."""

    def combined(operation: Callable[..., T], *operands: T) -> T:
        try:
            return operation(*operands)
        except ValueError:  # `~at_end` and the like are refused.
            return operands[0]

    def extend(operands: st.SearchStrategy[T]) -> st.SearchStrategy[T]:
        binary: st.SearchStrategy[Any] = st.sampled_from([operator.or_, operator.and_])
        joined = st.builds(combined, binary, operands, operands)
        negated = st.builds(combined, st.just(operator.invert), operands)
        return joined | negated

    return st.recursive(leaves, extend, max_leaves=5)


def metric_curves(
    min_size: int = 1, max_size: int = 50, *, allow_nan: bool = True
) -> st.SearchStrategy[list[float]]:
    """A strategy for a metric's values over a run: trends, plateaus, ties and spikes.

    Args:
        min_size: The fewest values in a curve.
        max_size: The most values in a curve.
        allow_nan: Whether NaN and infinity occur.

    Examples:
        >>> find(metric_curves(3), lambda curve: True)
        [1.0, 1.0, 1.0]
    """
    # Eighths add up without rounding, so a curve can return to exactly an earlier value.
    move = st.sampled_from([0.0, -0.125, 0.125, -1e-6]) | st.floats(-1, 1)
    if arguments.flag("allow_nan", allow_nan):
        not_finite = st.sampled_from([math.nan, math.inf, -math.inf])
        move = st.one_of(move, move, move, not_finite)
    return st.lists(move, min_size=min_size, max_size=max_size).map(_random_walk)


def _random_walk(moves: list[float]) -> list[float]:
    """Add up the moves, from 1. A move that is not finite is a single outlier in the curve."""
    level = 1.0
    values = []
    for move in moves:
        if math.isfinite(move):
            level += move
            values.append(level)
        else:
            values.append(move)
    return values


@st.composite
def states(draw: st.DrawFn, metrics: tuple[str, ...] = ("loss", "val/loss")) -> fh.State:
    """A strategy for states with no model, whose counters agree with each other.

    Args:
        metrics: The names of the metrics that have just been recorded.

    Examples:
        >>> find(states(), lambda state: True).metrics
        {'loss': 1.0, 'val/loss': 1.0}
    """
    step = draw(steps())
    steps_per_epoch = draw(st.integers(1, 1000))
    step_seconds = draw(st.floats(1e-4, 10))
    state = fh.State(
        step=step,
        max_steps=draw(st.none() | st.integers(step, 2 * step)),
        epoch=step // steps_per_epoch,
        epoch_step=step % steps_per_epoch,
        steps_per_epoch=steps_per_epoch,
        timing=fh.Timing(elapsed=step * step_seconds, step_seconds=step_seconds),
    )
    return state.record({name: draw(metric_curves(1, 3))[-1] for name in metrics})


def for_all(strategy: st.SearchStrategy[T], check: Callable[[T], None], examples: int) -> None:
    """Call `check` with examples that are the same every time.

    If it fails, only the `AssertionError` of the smallest failing example is raised.
    """

    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=True,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
        verbosity=Verbosity.quiet,
    )
    @given(strategy)
    def holds(value: T) -> None:
        check(value)

    holds()
