"""Counting a schedule's steps without visiting them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from fnhooks import schedules
from fnhooks.schedules import Schedule

MOST_TERMS = 20_000
MOST_CHECKS = 1_000_000

# A set of steps as a signed sum of ranges: `~a` is `all - a`, and two ranges meet in a range.
Terms: TypeAlias = Counter[range]


class _TooIrregular(Exception):
    pass


class Tally(NamedTuple):
    """A schedule's steps up to `horizon`, as a signed sum of ranges or, failing that, a list."""

    terms: Terms
    listed: list[int]
    horizon: int

    def up_to(self, step: int) -> int:
        """How many of them are at most `step`."""
        spans = ((r.start, min(r.stop, step + 1), r.step, sign) for r, sign in self.terms.items())
        counted = sum(sign * len(range(*span)) for *span, sign in spans)
        return counted + bisect.bisect_right(self.listed, step)

    def nth(self, n: int) -> int:
        """The n-th of them, from 1."""
        return bisect.bisect_left(range(self.horizon + 1), n, key=self.up_to)


def tally(schedule: Schedule, until: int) -> Tally:
    """`horizon` is `until`, unless the schedule has to be asked about too many steps."""
    try:
        return Tally(_terms(schedule, until), [], until)
    except _TooIrregular:
        asked = list(itertools.islice(schedules.candidates(schedule, until), MOST_CHECKS + 1))
        horizon = asked.pop() - 1 if len(asked) > MOST_CHECKS else until
        return Tally(Counter(), [step for step in asked if step in schedule], horizon)


def _terms(schedule: Schedule, until: int) -> Terms:
    everything = Counter([range(1, until + 1)])
    if isinstance(schedule, schedules.Complement):
        return _minus(everything, _terms(schedule.part, until))
    if isinstance(schedule, schedules.Intersection):
        result = everything
        for part in schedule.parts:
            result = _product(result, _terms(part, until))
        return result
    if isinstance(schedule, schedules.Union):
        outside = schedules.Intersection(tuple(~part for part in schedule.parts))
        return _minus(everything, _terms(outside, until))
    ranges = list(itertools.islice(_ranges(schedule, until + 1), MOST_TERMS + 1))
    return _product(everything, Counter(ranges))


def _ranges(schedule: Schedule, stop: int) -> Iterator[range]:
    if type(schedule) is schedules.Every:
        yield range(schedule.n, stop, schedule.n)
    elif type(schedule) is schedules.Between:
        yield range(schedule.first, stop if schedule.last is None else schedule.last + 1)
    elif type(schedule) is schedules.Logarithmic:
        for first, last, interval in schedule.stretches():
            yield range(-(-first // interval) * interval, last + 1 if last else stop, interval)
    elif type(schedule) is schedules.At and isinstance(schedule.members, range):
        yield schedule.members
    else:
        for checks, step in enumerate(schedules.candidates(schedule, stop - 1)):
            if checks > MOST_TERMS:
                raise _TooIrregular
            if step in schedule:
                yield range(step, step + 1)


def _minus(a: Terms, b: Terms) -> Terms:
    result = a.copy()
    result.subtract(b)
    return result


def _product(a: Terms, b: Terms) -> Terms:
    if len(a) * len(b) > 10 * MOST_TERMS:
        raise _TooIrregular
    result: Terms = Counter()
    for (x, x_sign), (y, y_sign) in itertools.product(a.items(), b.items()):
        if common := _common(x, y):
            result[common] += x_sign * y_sign
    result = Counter({common: sign for common, sign in result.items() if sign})
    if len(result) > MOST_TERMS:
        raise _TooIrregular
    return result


def _common(a: range, b: range) -> range:
    """The members of both, by the Chinese remainder theorem."""
    divisor, period = math.gcd(a.step, b.step), math.lcm(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    turns = (b.start - a.start) // divisor * pow(a.step // divisor, -1, b.step // divisor)
    low = max(a.start, b.start)
    return range(low + (a.start + turns * a.step - low) % period, min(a.stop, b.stop), period)
