"""`check_schedule`, which tests a user's own `Schedule`.

A schedule is a set of steps: `step in schedule` says whether a step is a member. A run does not
ask about every step. It jumps ahead to `schedule.next_check(step)`, which is called a hint here,
and after a resume it begins to ask in the middle. So a schedule must keep these laws:

- Membership is a real bool for any integer, and no step below 1 is a member.
- Membership does not depend on what was asked before.
- A hint lies after its step, and never beyond the next member.
- `.steps`, `on(schedule)`, `|`, `&` and `~` agree with membership.

The check first asks about the steps in rising order, and holds all else against those answers.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import random
import time
from collections.abc import Iterable, Iterator
from typing import NoReturn

from hypothesis import strategies as st

import fnhooks as fh
from fnhooks.engine import arguments
from fnhooks.engine.messages import describe
from fnhooks.testing.strategies import for_all, near_round_numbers

_FARTHEST_STEP = 10**10


def check_schedule(
    schedule: fh.Schedule | st.SearchStrategy[fh.Schedule], *, until: int | None = None
) -> None:
    """Raise `AssertionError`, with the law and the smallest step, if a schedule breaks a law.

    Args:
        schedule: A `Schedule`, or a Hypothesis strategy of them.
        until: The check asks about every step up to this one, and then about round and random steps
            up to ten billion. By default 70,000, or 12,000 for each of 12 schedules from a
            strategy.

    Examples:
        >>> class Tens(fh.Schedule):
        ...     def __contains__(self, step):
        ...         return step % 10 == 0
        >>> check_schedule(Tens())
        Traceback (most recent call last):
        AssertionError: <Tens> breaks the law that no step below 1 is a member, at step 0: ...
    """
    if until is not None:
        until = arguments.integer("until", until)

    def check_example(example: fh.Schedule) -> None:
        _ScheduleCheck(example, seconds=0.1).run(until or 12_000)

    if isinstance(schedule, st.SearchStrategy):
        for_all(schedule, check_example, examples=12)
    else:
        _ScheduleCheck(schedule, seconds=1.0).run(until or 70_000)


class _ScheduleCheck:
    """The check of one schedule.

    Each loop is cut short after a small multiple of `seconds`. That keeps a slow schedule from
    taking hours; a quick one never meets the limits.
    """

    def __init__(self, schedule: fh.Schedule, seconds: float) -> None:
        if not isinstance(schedule, fh.Schedule):
            raise TypeError(f"schedule must be a Schedule or a strategy of them, got {schedule!r}")
        self.original = schedule  # Only copies are asked, since a broken schedule may change.
        self.seconds = seconds
        self.random = random.Random(0)
        self.answers: dict[int, bool] = {}  # Membership by step, as asked in rising order.

    def run(self, until: int) -> None:
        self.check_steps_below_one()
        schedule = self.new_copy()
        self.record_answers(schedule, range(1, until + 1), 3 * self.seconds)
        last_consecutive_step = len(self.answers)
        self.record_answers(schedule, self.far_steps(), self.seconds)
        self.check_order_of_asking()
        self.check_hints()
        self.check_steps_and_trigger(last_consecutive_step)
        self.check_operators(min(last_consecutive_step, 2000))

    def new_copy(self) -> fh.Schedule:
        try:
            return copy.deepcopy(self.original)
        except TypeError:  # The schedule holds a generator or a lock.
            return self.original

    def fail(self, law: str, step: int, detail: str) -> NoReturn:
        name = describe(self.original)
        raise AssertionError(f"{name} breaks the law that {law}, at step {step}: {detail}")

    def is_member(self, schedule: fh.Schedule, step: int) -> bool:
        try:
            answer = schedule.__contains__(step)  # `in` would make a bool of anything.
        except Exception as error:
            self.fail("any integer can be asked about", step, f"__contains__ raised {error!r}")
        if type(answer) is not bool:
            self.fail("membership is a real bool", step, f"got {answer!r}; wrap it in bool(...)")
        return answer

    def record_answers(self, schedule: fh.Schedule, steps: Iterable[int], seconds: float) -> None:
        for step in _for_at_most(seconds, steps):
            self.answers[step] = self.is_member(schedule, step)

    def far_steps(self) -> list[int]:
        """Round steps and log-uniform random ones, which have not been asked about yet."""
        steps = set(near_round_numbers(_FARTHEST_STEP))
        for _ in range(300):
            steps.add(int(_FARTHEST_STEP ** self.random.random()))
        return sorted(steps - self.answers.keys())

    def known_members(self) -> list[int]:
        return sorted(step for step, is_member in self.answers.items() if is_member)

    def check_steps_below_one(self) -> None:
        for step in (0, -1, -2, -10, -1000):
            if self.is_member(self.new_copy(), step):
                self.fail("no step below 1 is a member", step, "begin with `step >= 1 and ...`")

    def check_order_of_asking(self) -> None:
        steps = sorted(self.answers)
        changed_steps = []

        # Each of these steps is the first that a new copy is asked about, as after a resume.
        spread_out = steps[:: len(steps) // 100 + 1]
        first_steps = sorted({*steps[:300], *self.known_members()[:300], *spread_out})
        for step in _for_at_most(self.seconds, first_steps):
            if self.is_member(self.new_copy(), step) != self.answers[step]:
                changed_steps.append(step)

        # One copy is asked backwards, then at random, and then from the beginning again.
        schedule = self.new_copy()
        shuffled = self.random.sample(steps, len(steps) // 4)
        for order in (steps[::-1], shuffled, steps[:1000]):
            for step in _for_at_most(self.seconds, order):
                if self.is_member(schedule, step) != self.answers[step]:
                    changed_steps.append(step)

        if changed_steps:
            step = min(changed_steps)
            self.fail(
                "membership is the same in any order of asking",
                step,
                f"counting up from step 1 it is {self.answers[step]}, but not when asked out "
                "of order, as after a resume. Work it out from the step alone, and change nothing",
            )

    def check_hints(self) -> None:
        members = self.known_members()
        schedule = self.new_copy()
        steps = [0, *sorted(self.answers)]
        for step in _for_at_most(5 * self.seconds, steps):
            self.checked_hint(schedule, step, members)

        # Go from hint to hint as a run does, which reaches the large members of a sparse schedule.
        step = 0
        for _ in _for_at_most(self.seconds, range(5000)):
            hint = self.checked_hint(schedule, step, members)
            if hint is None or hint >= _FARTHEST_STEP:
                break
            step = hint

        # Go back to early steps, as after a resume.
        for step in _for_at_most(self.seconds, reversed(steps[:301])):
            self.checked_hint(schedule, step, members)

    def checked_hint(self, schedule: fh.Schedule, step: int, members: list[int]) -> int | None:
        """`schedule.next_check(step)`, once it is seen to keep its two laws."""
        law = "next_check moves forward"
        try:
            hint = schedule.next_check(step)
        except Exception as error:
            self.fail(law, step, f"next_check({step}) raised {error!r}")
        if hint is not None and (type(hint) is not int or hint <= step):
            self.fail(law, step, f"next_check({step}) must be a larger int or None, got {hint!r}")

        member = self.find_later_member(schedule, step, hint, members)
        if member is not None and (hint is None or member < hint):
            skipped = self.first_member_between(schedule, step, member)
            detail = f"next_check({step}) is {hint}, so a run would skip step {skipped}"
            self.fail("next_check never jumps over a member", skipped, detail)
        return hint

    def find_later_member(
        self, schedule: fh.Schedule, step: int, hint: int | None, members: list[int]
    ) -> int | None:
        """The earliest member after `step` that is cheap to find, if there is one."""
        candidates = []
        index = bisect.bisect_right(members, step)
        if index < len(members):
            candidates.append(members[index])
        if hint is not None and hint - 1 not in self.answers:
            # The hint jumps over steps that were never asked about, so try a few of them.
            for probe in (step + 1, step + 2, (step + hint) // 2, hint - 2, hint - 1):
                if step < probe < hint and self.is_member(schedule, probe):
                    candidates.append(probe)
        return min(candidates, default=None)

    def first_member_between(self, schedule: fh.Schedule, step: int, member: int) -> int:
        """Look for a member after `step` that is smaller than `member`, for a clearer message."""
        for earlier in _for_at_most(1.0, range(step + 1, member)):
            if self.is_member(schedule, earlier):
                return earlier
        return member

    def check_steps_and_trigger(self, until: int) -> None:
        members = self.members_up_to(until)
        self.check_equal(".steps lists the members in order", self.new_copy().steps(until), members)
        fired: list[int] = []
        hook = fh.on(self.new_copy())(fh.tap(lambda state, step: fired.append(step)))
        fh.fit(fh.State(), range(until), lambda state, batch: None, hook)
        self.check_equal("on(schedule) fires on exactly the members", fired, members)

    def check_operators(self, until: int) -> None:
        members = self.members_up_to(until)
        all_steps = set(range(1, until + 1))
        every_third = set(range(3, until + 1, 3))
        for operator, combined, expected in (
            ("|", self.new_copy() | fh.Every(3), members | every_third),
            ("&", self.new_copy() & fh.Every(3), members & every_third),
            ("~", ~self.new_copy(), all_steps - members),
        ):
            self.check_equal(f"{operator} agrees with membership", combined.steps(until), expected)

    def members_up_to(self, until: int) -> set[int]:
        return {step for step in range(1, until + 1) if self.answers[step]}

    def check_equal(self, law: str, steps: Iterable[int], expected: set[int]) -> None:
        """Fail unless `steps` gives just the expected steps, in rising order."""
        actual = list(itertools.islice(steps, len(expected) + 1))  # A broken one may never end.
        if actual == sorted(expected):
            return
        missing_or_extra = set(actual) ^ expected
        step = min(missing_or_extra or actual)  # If none is, they are out of order or repeated.
        fault = "missing, or out of place" if step in expected else "there, but is no member"
        self.fail(law, step, f"that step is {fault}")


def _for_at_most(seconds: float, steps: Iterable[int]) -> Iterator[int]:
    """Yield the steps until the loop over them has taken so many seconds of processor time."""
    deadline = time.process_time() + seconds
    for step in steps:
        yield step
        if time.process_time() > deadline:
            return
