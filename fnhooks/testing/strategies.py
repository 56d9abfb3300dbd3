"""Hypothesis strategies for the library's values."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st

import fnhooks as fh
from fnhooks.base import arguments

T = TypeVar("T")


def steps(max_step: int = 10**9) -> st.SearchStrategy[int]:
    """A strategy for steps: small ones, large ones, and those next to round numbers.

    Args:
        max_step: The largest.

    Examples:
        >>> find(steps(), lambda step: step > 5)
        6
    """
    max_step = arguments.whole("max_step", max_step)
    near_round = [step for step in landmarks(max_step) if step > 100] or [max_step]
    return (
        st.integers(1, min(100, max_step)) | st.integers(1, max_step) | st.sampled_from(near_round)
    )


def landmarks(limit: int) -> list[int]:
    """Round numbers and their neighbours, where faults like to be."""
    digits = range(len(str(limit)))
    rounds = {digit * 10**power for digit in range(1, 10) for power in digits}
    rounds |= {2**power for power in range(limit.bit_length())}
    return sorted({n + offset for n in rounds for offset in (-1, 0, 1) if 1 <= n + offset <= limit})


def _algebra(atoms: st.SearchStrategy[T]) -> st.SearchStrategy[T]:
    def combined(operation: Callable[..., T], *parts: T) -> T:
        with contextlib.suppress(ValueError):  # `~at_end` and the like are no triggers.
            return operation(*parts)
        return parts[0]

    def extend(inner: st.SearchStrategy[T]) -> st.SearchStrategy[T]:
        binary: st.SearchStrategy[Any] = st.sampled_from([operator.or_, operator.and_])
        negated = st.builds(combined, st.just(operator.invert), inner)
        return st.builds(combined, binary, inner, inner) | negated

    return st.recursive(atoms, extend, max_leaves=5)


def schedules(max_step: int = 50) -> st.SearchStrategy[fh.Schedule]:
    """A strategy for built-in schedules and their combinations.

    Args:
        max_step: About the largest number in them.

    Examples:
        >>> 1 in find(schedules(), lambda schedule: 2 in schedule and 1 not in schedule)
        False
    """
    step = st.integers(1, arguments.whole("max_step", max_step))
    small = st.integers(1, min(max_step, 7))
    return _algebra(
        st.one_of(
            st.builds(fh.Every, small | step),
            st.builds(fh.At, st.lists(step, max_size=5) | st.builds(range, step, step, small)),
            st.builds(lambda a, b: fh.Between(min(a, b), max(a, b)), step, step),
            st.builds(fh.Between, step),
            st.builds(lambda a, b, f: fh.Logarithmic(a, a + b, f), small, step, st.integers(2, 3)),
        )
    )


def _step_is_multiple(n: int, state: fh.State, step: int) -> bool:
    return step % n == 0


def triggers(max_step: int = 50, *, of: str | None = None) -> st.SearchStrategy[fh.Trigger]:
    """A strategy for combined triggers that go by the step, the epoch, the start and the end.

    Args:
        max_step: About the largest number in them.
        of: The name of a `count`, to draw triggers that go by it too.

    Examples:
        >>> find(triggers(), lambda trigger: trigger == fh.at_end)
        at_end
    """
    step, small = st.integers(1, arguments.whole("max_step", max_step)), st.integers(1, 5)
    unit = st.none() if of is None else st.sampled_from([None, arguments.text("of", of)])
    return _algebra(
        st.one_of(
            st.builds(fh.every, small, of=unit),
            st.builds(fh.at, st.lists(st.just(0) | step, max_size=4), of=unit),
            st.builds(fh.between, step, of=unit),
            st.builds(fh.on, schedules(max_step), of=unit),
            small.map(lambda n: fh.when(functools.partial(_step_is_multiple, n))),
            st.builds(fh.every_epoch, st.integers(1, 2)),
            st.builds(fh.once_reached, step),
            st.sampled_from([fh.at_start, fh.at_end]),
        )
    )


def metric_curves(
    min_size: int = 1, max_size: int = 50, *, allow_nan: bool = True
) -> st.SearchStrategy[list[float]]:
    """A strategy for a metric's values over a run: trends, plateaus, ties and spikes.

    Args:
        min_size: The fewest values.
        max_size: The most.
        allow_nan: Whether NaN and infinity occur.

    Examples:
        >>> find(metric_curves(3), lambda curve: True)
        [1.0, 1.0, 1.0]
    """
    move = st.sampled_from([0.0, -0.125, 0.125, -1e-6]) | st.floats(-1, 1)  # Eighths tie exactly.
    if arguments.flag("allow_nan", allow_nan):
        move = st.one_of(move, move, move, st.sampled_from([math.nan, math.inf, -math.inf]))

    def curve(moves: list[float]) -> list[float]:
        level, values = 1.0, []
        for move in moves:
            level += move if math.isfinite(move) else 0
            values.append(level if math.isfinite(move) else move)
        return values

    return st.lists(move, min_size=min_size, max_size=max_size).map(curve)


@st.composite
def states(draw: st.DrawFn, metrics: tuple[str, ...] = ("loss", "val/loss")) -> fh.State:
    """A strategy for states with no model, whose counters agree.

    Args:
        metrics: The names that have just been recorded.

    Examples:
        >>> find(states(), lambda state: True).metrics
        {'loss': 1.0, 'val/loss': 1.0}
    """
    step, per_epoch = draw(steps()), draw(st.integers(1, 1000))
    seconds = draw(st.floats(1e-4, 10))
    state = fh.State(
        step=step,
        max_steps=draw(st.none() | st.integers(step, 2 * step)),
        epoch=step // per_epoch,
        epoch_step=step % per_epoch,
        steps_per_epoch=per_epoch,
        timing=fh.Timing(elapsed=step * seconds, step_seconds=seconds),
    )
    return state.record({name: draw(metric_curves(1, 3))[-1] for name in metrics})


def for_all(strategy: st.SearchStrategy[T], check: Callable[[T], None], examples: int) -> None:
    """Run a seeded property that raises the one `AssertionError` of its smallest example."""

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
