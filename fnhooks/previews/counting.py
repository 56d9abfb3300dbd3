"""Counting a schedule's steps without visiting them."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from typing import NamedTuple

from fnhooks import schedules
from fnhooks.base import ranges


class Tally(NamedTuple):
    """A schedule's steps up to `horizon`, as a signed sum of ranges or, failing that, a list."""

    terms: ranges.Terms
    listed: list[int]
    horizon: int

    def up_to(self, step: int) -> int:
        """How many of them are at most `step`."""
        return ranges.count(self.terms, step) + bisect.bisect_right(self.listed, step)

    def nth(self, n: int) -> int:
        """The n-th of them, from 1."""
        return ranges.first_with(lambda step: self.up_to(step) >= n, 0, self.horizon)


def tally(schedule: schedules.Schedule, until: int) -> Tally:
    """`horizon` is `until`, unless the schedule has to be asked about too many steps."""
    try:
        return Tally(schedules.terms(schedule, 0, until), [], until)
    except ranges.TooIrregular:
        most = schedules.MOST_CHECKS
        asked = list(itertools.islice(schedules.candidates(schedule, 0, until), most + 1))
        horizon = asked.pop() - 1 if len(asked) > most else until
        return Tally(Counter(), [step for step in asked if step in schedule], horizon)
