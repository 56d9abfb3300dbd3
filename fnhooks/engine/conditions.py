"""The single triggers behind `every`, `at`, `when` and the like, which `|`, `&` and `~` combine.

The functions in `combinators.py` check the user's arguments and build these. A `text` field holds
the call as the user wrote it, for the repr.
"""

from __future__ import annotations

from typing import Any

import attrs

from fnhooks.engine.messages import describe
from fnhooks.engine.plan import TriggerCheck
from fnhooks.engine.ranges import TooIrregular
from fnhooks.engine.triggers import RunLengths, Trigger, TriggerWithMemory
from fnhooks.schedules import MAX_CHECKS, At, Every, Schedule, members
from fnhooks.state import Predicate, State, count_key


def count_totals(state: State, name: str) -> tuple[int, int]:
    """The total of `count(name, ...)` before the last step, and after it."""
    if count_key(name) not in state.memory:
        raise missing_count(name)
    before, after = state.memory[count_key(name)]
    return before, after


def missing_count(name: str, user: str | None = None) -> ValueError:
    user = user or f"of={name!r}"
    return ValueError(f"nothing counts {name!r} for {user}; add count({name!r}, fn) to the hook")


@attrs.frozen(repr=False, slots=False)
class OnSchedule(Trigger):
    """`every`, `at`, `between`, `on` and `once_reached`: the step is in a schedule."""

    schedule: Schedule
    text: str = attrs.field(eq=False)

    def fires(self, check: TriggerCheck) -> bool:
        if check.step == 0:  # No schedule holds 0, so `at(0)` names the start as an event.
            return check.event in self.named_events
        return check.step in self.schedule

    def planned_steps(self, lengths: RunLengths) -> Schedule:
        return self.schedule

    def listed_steps(self) -> tuple[int, ...] | None:
        if self.named_events or not isinstance(self.schedule, At):
            return None
        steps = self.schedule.members
        return None if isinstance(steps, range) else steps

    def next_check(self, step: int) -> int | None:
        return self.schedule.next_check(step)

    def __repr__(self) -> str:
        return self.text


@attrs.frozen(repr=False, slots=False)
class OnceReached(OnSchedule):
    """`once_reached(k)`. Like `at(k)`, but it also fires on a resume from step k or later."""

    k: int


@attrs.frozen(repr=False, slots=False)
class AtEvent(Trigger):
    """`at_start` and `at_end`."""

    text: str = attrs.field(eq=False)

    def fires(self, check: TriggerCheck) -> bool:
        return check.event in self.named_events

    def planned_steps(self, lengths: RunLengths) -> Schedule:
        return At([])

    def next_check(self, step: int) -> None:
        return None

    def __repr__(self) -> str:
        return self.text


@attrs.frozen(repr=False, slots=False)
class OnCount(Trigger):
    """A trigger that goes by the total of the `count` that is named `of`, and not by the step."""

    of: str
    text: str = attrs.field(eq=False)

    def planned_steps(self, lengths: RunLengths) -> str:
        return f"the count of {self.of}"

    def __repr__(self) -> str:
        return f"{self.text.removesuffix(')')}, of={self.of!r})"


@attrs.frozen(repr=False, slots=False)
class CountPasses(OnCount):
    """`every(1000, of="tokens")`: this step took the total to or past a member of a schedule."""

    schedule: Schedule

    def fires(self, check: TriggerCheck) -> bool:
        before, after = count_totals(check.state, self.of)
        if check.step == 0:
            return check.event in self.named_events
        try:
            passed = members(self.schedule, before, after, MAX_CHECKS)
            return next(passed, None) is not None
        except TooIrregular:
            raise ValueError(
                f"{self!r} may ask its schedule about at most {MAX_CHECKS:,} values in one step, "
                f"and the count rose by {after - before:,}; give the schedule a next_check"
            ) from None


@attrs.frozen(repr=False, slots=False)
class CountWithin(OnCount):
    """`between(first, last, of="tokens")`: the total is in that range."""

    first: int
    last: float  # Infinite where there is no end.

    def fires(self, check: TriggerCheck) -> bool:
        _, total = count_totals(check.state, self.of)
        return self.first <= total <= self.last


@attrs.frozen(repr=False, slots=False)
class When(Trigger):
    """`when(predicate)`."""

    predicate: Predicate

    def fires(self, check: TriggerCheck) -> bool:
        answers = check.ask_ranks(lambda: self.predicate(check.state, check.step))
        return any(answers)

    def __repr__(self) -> str:
        return f"when({describe(self.predicate)})"


@attrs.frozen(repr=False, slots=False)
class EveryEpoch(Trigger):
    """`every_epoch(n)`, for a whole number n."""

    n: int

    def fires(self, check: TriggerCheck) -> bool:
        state = check.state
        epoch_has_ended = state.epoch > 0 and state.epoch_step == 0
        return epoch_has_ended and state.epoch % self.n == 0

    def planned_steps(self, lengths: RunLengths) -> Schedule | str:
        if not lengths.epoch:
            return "steps_per_epoch"
        return Every(self.n * lengths.epoch)

    def __repr__(self) -> str:
        return "every_epoch()" if self.n == 1 else f"every_epoch({self.n})"


@attrs.frozen(repr=False, slots=False)
class EverySeconds(TriggerWithMemory):
    """`every_seconds(s)`. It remembers `timing.elapsed` of when its hooks last finished."""

    seconds: float

    def memory_key(self, first_hook: str) -> str:
        return f"every_seconds:{first_hook}"

    def after_hooks(self, memory: Any, elapsed: float) -> float:
        return elapsed

    def fires(self, check: TriggerCheck) -> bool:
        last_finished = check.memory(self) or 0.0
        waited = check.state.timing.elapsed - last_finished
        answers = check.ask_ranks(lambda: waited >= self.seconds)
        return answers[0]  # Rank 0's clock decides.

    def planned_steps(self, lengths: RunLengths) -> str:
        return "the clock"

    def __repr__(self) -> str:
        return f"every_seconds({self.seconds:.12g})"
