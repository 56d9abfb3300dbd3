"""Triggers that go by a share of the run, or of an epoch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Literal

import attrs

from fnhooks.base import arguments
from fnhooks.schedules import At, Between, Schedule
from fnhooks.state import State
from fnhooks.tree.conditions import count_key
from fnhooks.tree.plan import Walk
from fnhooks.tree.triggers import RunLengths, Trigger

_UNKNOWN = {
    "run": "the run's length; pass max_steps, or data that has a len()",
    "epoch": "an epoch's length; pass data that has a len(), or use every(n)",
}


def fraction(name: str, value: Any, most: float = 1) -> Fraction:
    """The share that was meant: 0.1 is a tenth, and `1 / 3` a third."""
    exact = isinstance(value, Fraction)
    number = arguments.number(f"{name}, as a share,", float(value) if exact else value, 0, most)
    if exact:
        return Fraction(value)
    if getattr(value, "itemsize", 8) < 8:  # float32 has so few digits.
        return Fraction(f"{number:.6g}")
    simple = Fraction(number).limit_denominator(10**6)
    return simple if math.isclose(simple, number, rel_tol=1e-14) else Fraction(repr(number))


def is_fraction(value: Any) -> bool:
    return isinstance(value, Fraction) or (arguments.scalar(value) or 0) % 1 > 0


def are_meant(of: str | None, values: Iterable[Any]) -> bool:
    """Whether these can be shares of the run. Larger whole numbers can only be a count's."""
    if of != "run":
        return False
    return any(map(is_fraction, values)) or all(arguments.scalar(v) in (0, 1) for v in values)


@attrs.frozen
class Multiples(Schedule):
    """The steps that reach or pass a multiple of `period`."""

    period: Fraction

    def __contains__(self, step: int) -> bool:
        return step >= 1 and self.next_check(step - 1) == step

    def next_check(self, step: int) -> int:
        steps, times = self.period.as_integer_ratio()
        return -(-(max(step, 0) * times // steps + 1) * steps // times)


@attrs.frozen(repr=False)
class Share(Trigger):
    kind: Literal["every", "at", "between"]
    shares: tuple[Fraction, ...]
    whole: Literal["run", "epoch"]
    counted: Trigger | None  # What it means in a run that has a `count("run")`.
    text: str = attrs.field(eq=False)

    def _length(self, state: State) -> int:
        length = state.max_steps if self.whole == "run" else state.steps_per_epoch
        if length is None:
            raise ValueError(f"{self!r} needs {_UNKNOWN[self.whole]}")
        return length

    def check(self, state: State) -> None:
        if self.counted is None or count_key("run") not in state.memory:
            self._length(state)

    def fires(self, walk: Walk) -> bool:
        state = walk.state
        if self.counted is not None and count_key("run") in state.memory:
            return self.counted.fires(walk)
        if not walk.step:
            return bool(self.wakes & walk.moment)
        length = self._length(state)
        done = walk.step if self.whole == "run" else state.epoch * length + state.epoch_step
        return done in _schedule(self.kind, self.shares, length)

    def planned(self, lengths: RunLengths) -> Schedule | str:
        if self.counted is not None and lengths.counts_run:
            return self.counted.planned(lengths)
        length = lengths.run if self.whole == "run" else lengths.epoch
        return _schedule(self.kind, self.shares, length) if length else "steps_per_epoch"

    def __repr__(self) -> str:
        return self.text


@functools.lru_cache(256)
def _schedule(kind: str, shares: tuple[Fraction, ...], length: int) -> Schedule:
    steps = [math.ceil(share * length) for share in shares]
    if kind == "at" or not steps[-1]:
        return At(filter(None, steps))
    if kind == "every":
        return Multiples(shares[0] * length)
    return Between(max(steps[0], 1), steps[1])
