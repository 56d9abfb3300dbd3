"""`check_schedule`: the laws that every schedule must keep."""

from __future__ import annotations

import bisect
import copy
import random
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from hypothesis import strategies as st

import fnhooks as fh
from fnhooks.base import arguments
from fnhooks.base.messages import describe
from fnhooks.testing.strategies import for_all, landmarks

_FARTHEST = 10**10


def check_schedule(
    schedule: fh.Schedule | st.SearchStrategy[fh.Schedule], *, until: int | None = None
) -> None:
    """Raise `AssertionError`, with the law and the smallest step, if a schedule breaks one.

    Args:
        schedule: A `Schedule`, or a Hypothesis strategy of them.
        until: Every step up to this is asked about, and then round and random ones up to ten
            billion. By default 70,000, or 12,000 for each of 12 schedules from a strategy.

    Examples:
        >>> class Tens(fh.Schedule):
        ...     def __contains__(self, step):
        ...         return step % 10 == 0
        >>> check_schedule(Tens())
        Traceback (most recent call last):
        AssertionError: <Tens> breaks the law that no step below 1 is a member, at step 0: ...
    """
    until = None if until is None else arguments.whole("until", until)
    if isinstance(schedule, st.SearchStrategy):
        for_all(schedule, lambda one: _Laws(one).check(until or 12_000, 0.1), examples=12)
    else:
        _Laws(schedule).check(until or 70_000, 1.0)


class _Laws:
    def __init__(self, schedule: fh.Schedule) -> None:
        if not isinstance(schedule, fh.Schedule):
            raise TypeError(f"schedule must be a Schedule or a strategy of them, got {schedule!r}")
        self.unasked = schedule  # Only copies are asked, since a broken one may change.
        self.answers: dict[int, bool] = {}

    def fresh(self) -> fh.Schedule:
        try:
            return copy.deepcopy(self.unasked)
        except TypeError:  # It holds a generator or a lock.
            return self.unasked

    def fail(self, law: str, step: int, found: str) -> NoReturn:
        name = describe(self.unasked)
        raise AssertionError(f"{name} breaks the law that {law}, at step {step}: {found}")

    def check(self, until: int, seconds: float) -> None:
        for step in (0, -1, -2, -10, -1000):
            if self.member(self.fresh(), step):
                self.fail("no step below 1 is a member", step, "begin with `step >= 1 and ...`")
        # Time limits keep a slow schedule from taking hours; a quick one never meets them.
        schedule, chance = self.fresh(), random.Random(0)
        for step in _for_at_most(3 * seconds, range(1, until + 1)):
            self.answers[step] = self.member(schedule, step)
        dense = len(self.answers)
        far = {*landmarks(_FARTHEST), *(int(_FARTHEST ** chance.random()) for _ in range(300))}
        for step in _for_at_most(seconds, sorted(far - self.answers.keys())):
            self.answers[step] = self.member(schedule, step)
        self.check_any_order(seconds, chance)
        self.check_hints(seconds)
        self.check_derived(dense)

    def member(self, schedule: fh.Schedule, step: int) -> bool:
        try:
            answer = schedule.__contains__(step)  # `in` would make a bool of anything.
        except Exception as error:
            self.fail("any integer can be asked about", step, f"__contains__ raised {error!r}")
        if type(answer) is not bool:
            self.fail("membership is a real bool", step, f"got {answer!r}; wrap it in bool(...)")
        return answer

    def check_any_order(self, seconds: float, chance: random.Random) -> None:
        steps, schedule = sorted(self.answers), self.fresh()
        members = [step for step in steps if self.answers[step]]
        first_asked = sorted({*steps[:300], *members[:300], *steps[:: len(steps) // 100 + 1]})
        wrong = [s for s in _for_at_most(seconds, first_asked) if self.differs(self.fresh(), s)]
        for order in (steps[::-1], chance.sample(steps, len(steps) // 4), steps[:1000]):
            wrong += [step for step in _for_at_most(seconds, order) if self.differs(schedule, step)]
        if wrong:
            self.fail(
                "membership is the same in any order of asking",
                min(wrong),
                f"counting up from step 1 it is {self.answers[min(wrong)]}, but not when asked out "
                "of order, as after a resume. Work it out from the step alone, and change nothing",
            )

    def differs(self, schedule: fh.Schedule, step: int) -> bool:
        return self.member(schedule, step) != self.answers[step]

    def check_hints(self, seconds: float) -> None:
        members = sorted(step for step, fires in self.answers.items() if fires)
        schedule, starts = self.fresh(), [0, *sorted(self.answers)]
        for step in _for_at_most(5 * seconds, starts):
            self.check_hint(schedule, step, members)
        # As a run does: from hint to hint, which reaches the large members of a sparse schedule.
        reached: int | None = 0
        for _ in _for_at_most(seconds, range(5000)):
            if reached is not None and reached < _FARTHEST:
                reached = self.check_hint(schedule, reached, members)
        for step in _for_at_most(seconds, starts[300::-1]):  # As after a resume.
            self.check_hint(schedule, step, members)

    def check_hint(self, schedule: fh.Schedule, step: int, members: list[int]) -> int | None:
        law = "next_check moves forward"
        try:
            hint: Any = schedule.next_check(step)
        except Exception as error:
            self.fail(law, step, f"next_check({step}) raised {error!r}")
        if hint is not None and (type(hint) is not int or hint <= step):
            self.fail(law, step, f"next_check({step}) must be a larger int or None, got {hint!r}")
        index = bisect.bisect_right(members, step)
        suspects = members[index : index + 1]
        if hint is not None and hint - 1 not in self.answers:
            inside = (step + 1, step + 2, (step + hint) // 2, hint - 2, hint - 1)
            suspects += [s for s in inside if step < s < hint and self.member(schedule, s)]
        if suspects and (hint is None or min(suspects) < hint):
            earlier = _for_at_most(1.0, range(step + 1, min(suspects)))
            missed = next((s for s in earlier if self.member(schedule, s)), min(suspects))
            found = f"next_check({step}) is {hint}, so a run would skip step {missed}"
            self.fail("next_check never jumps over a member", missed, found)
        return hint  # type: ignore[no-any-return]

    def check_derived(self, until: int) -> None:
        members = {step for step in range(1, until + 1) if self.answers[step]}
        self.agree(".steps lists the members in order", self.fresh().steps(until), members)
        fired: list[int] = []
        hook = fh.on(self.fresh())(fh.tap(lambda state, step: fired.append(step)))
        fh.fit(fh.State(), range(until), lambda state, batch: None, hook)
        self.agree("on(schedule) fires on exactly the members", fired, members)
        until = min(until, 2000)
        every, thirds = set(range(1, until + 1)), set(range(3, until + 1, 3))
        for sign, derived, expected in (
            ("|", self.fresh() | fh.Every(3), (members & every) | thirds),
            ("&", self.fresh() & fh.Every(3), members & thirds),
            ("~", ~self.fresh(), every - members),
        ):
            self.agree(f"{sign} agrees with membership", derived.steps(until), expected)

    def agree(self, law: str, steps: Iterable[int], expected: set[int]) -> None:
        found = [step for step, _ in zip(steps, range(len(expected) + 1), strict=False)]
        if found != sorted(expected):
            step = min(set(found) ^ expected, default=min(found, default=0))
            fault = "missing, or out of place" if step in expected else "there, but is no member"
            self.fail(law, step, f"that step is {fault}")


def _for_at_most(seconds: float, steps: Iterable[int]) -> Iterator[int]:
    deadline = time.process_time() + seconds
    for step in steps:
        yield step
        if time.process_time() > deadline:
            return
