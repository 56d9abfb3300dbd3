"""Triggers that go by a fraction of the run, as `every(0.1, of="run")` does, or of an epoch.

Each fires at the first step that reaches or passes its fraction: in a run of 10 steps,
`every(0.25, of="run")` fires at 3, 5, 8 and 10. The arithmetic is exact, so that a float's
rounding never moves a step. In a run with a budget, the fractions are those of `state.progress`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import attrs

from fnhooks.engine import arguments
from fnhooks.engine.plan import TriggerCheck
from fnhooks.engine.triggers import RunLengths, Trigger
from fnhooks.schedules import At, Between, Schedule
from fnhooks.state import State, count_key, exact_progress

Kind: TypeAlias = Literal["every", "at", "between"]

_WHAT_IS_NEEDED = {
    "run": "the run's length; pass max_steps or max_counts, or data that has a len()",
    "epoch": "an epoch's length; pass data that has a len(), or use every(n)",
}


def exact_fraction(name: str, value: Any, most: float = 1) -> Fraction:
    """The fraction that the user meant: 0.1 is a tenth, and `1 / 3` is a third."""
    label = f"{name}, as a fraction,"
    if isinstance(value, Fraction):
        arguments.number(label, float(value), 0, most)
        return value
    number = arguments.number(label, value, 0, most)
    is_float32_or_less = getattr(value, "itemsize", 8) < 8
    if is_float32_or_less:
        return Fraction(f"{number:.6g}")
    simple = Fraction(number).limit_denominator(10**6)
    if math.isclose(simple, number, rel_tol=1e-14):
        return simple
    return Fraction(repr(number))


def is_fraction(value: Any) -> bool:
    """Whether it is a `Fraction`, or a number that is not whole."""
    if isinstance(value, Fraction):
        return True
    number = arguments.as_scalar(value)
    return number is not None and number % 1 > 0


def are_fractions_of_run(of: str | None, values: Collection[Any]) -> bool:
    """Whether these can be fractions of the run. `every(5, of="run")` can only mean a `count`."""
    if of != "run":
        return False
    if any(is_fraction(value) for value in values):
        return True
    return all(arguments.as_scalar(value) in (0, 1) for value in values)


@attrs.frozen
class Multiples(Schedule):
    """The steps that reach or pass a multiple of `period`: for 5/2, these are 3, 5, 8, 10, ..."""

    period: Fraction

    def __contains__(self, step: int) -> bool:
        return step >= 1 and self.next_check(step - 1) == step

    def next_check(self, step: int) -> int:
        periods_passed = max(step, 0) // self.period
        return math.ceil((periods_passed + 1) * self.period)


@attrs.frozen(repr=False, slots=False)
class OnFraction(Trigger):
    """`every`, `at` or `between` with fractions of the run, or `every_epoch` with a fraction."""

    kind: Kind
    fractions: tuple[Fraction, ...]
    of: Literal["run", "epoch"]
    # In a run that has a `count("run", ...)`, `every(1, of="run")` is this trigger instead.
    on_count: Trigger | None
    text: str = attrs.field(eq=False)

    def validate(self, state: State) -> None:
        goes_by_count = self.on_count is not None and _counts_run(state)
        if not goes_by_count and not self._goes_by_budget(state):
            self._length(state)

    def fires(self, check: TriggerCheck) -> bool:
        state = check.state
        if self.on_count is not None and _counts_run(state):
            return self.on_count.fires(check)
        if check.step == 0:
            return check.event in self.named_events
        if self._goes_by_budget(state):
            return self._fires_between(
                exact_progress(state, before_step=True), exact_progress(state)
            )
        length = self._length(state)
        schedule = _schedule(self.kind, self.fractions, length)
        if self.of == "run":
            return check.step in schedule
        return state.epoch * length + state.epoch_step in schedule

    def planned_steps(self, lengths: RunLengths) -> Schedule | str:
        if self.on_count is not None and lengths.counts_run:
            return self.on_count.planned_steps(lengths)
        length = lengths.run if self.of == "run" else lengths.epoch
        if not length:
            return "steps_per_epoch"
        return _schedule(self.kind, self.fractions, length)

    def _goes_by_budget(self, state: State) -> bool:
        return self.of == "run" and bool(state.max_counts)

    def _fires_between(self, before: Fraction, after: Fraction) -> bool:
        """Whether it fires at a step that takes the run's progress from `before` to `after`."""
        if self.kind == "every":
            (period,) = self.fractions
            return after // period > before // period
        if self.kind == "at":
            return any(before < fraction <= after for fraction in self.fractions)
        first, last = self.fractions
        return after >= first and before < last

    def _length(self, state: State) -> int:
        length = state.max_steps if self.of == "run" else state.steps_per_epoch
        if length is None:
            raise ValueError(f"{self!r} needs {_WHAT_IS_NEEDED[self.of]}")
        return length

    def __repr__(self) -> str:
        return self.text


def _counts_run(state: State) -> bool:
    return count_key("run") in state.memory


@functools.lru_cache(256)
def _schedule(kind: Kind, fractions: tuple[Fraction, ...], length: int) -> Schedule:
    """The steps of a trigger, where the whole run or epoch has `length` steps."""
    steps = [math.ceil(fraction * length) for fraction in fractions]
    if kind == "at" or steps[-1] == 0:  # A last step of 0, as in a run of 0 steps, leaves no steps.
        return At(step for step in steps if step > 0)
    if kind == "every":
        return Multiples(fractions[0] * length)
    first, last = steps
    return Between(max(first, 1), last)
