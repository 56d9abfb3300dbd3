"""The single triggers, which the algebra combines."""

from __future__ import annotations

import operator
from typing import Any, ClassVar

import attrs

from fnhooks.base.messages import describe
from fnhooks.base.ranges import TooIrregular
from fnhooks.schedules import MOST_CHECKS, At, Every, Schedule, members
from fnhooks.state import Predicate, State
from fnhooks.tree.plan import Walk
from fnhooks.tree.triggers import RunLengths, Trigger, TriggerWithMemory


def count_key(name: str) -> str:
    """Where the memory has `count`'s totals before and after the last step."""
    return f"count:{name}"


def count_totals(state: State, name: str) -> tuple[int, int]:
    if (found := state.memory.get(count_key(name))) is None:
        raise uncounted(name)
    return found  # type: ignore[no-any-return]


def uncounted(name: str) -> ValueError:
    return ValueError(
        f"nothing counts {name!r} for of={name!r}; add count({name!r}, fn) to the hook"
    )


@attrs.frozen(repr=False)
class On(Trigger):
    has_hints: ClassVar[bool] = True
    schedule: Schedule
    text: str = attrs.field(eq=False)

    def fires(self, walk: Walk) -> bool:
        return walk.step in self.schedule if walk.step else bool(self.wakes & walk.moment)

    def planned(self, lengths: RunLengths) -> Schedule:
        return self.schedule

    def listed(self) -> tuple[int, ...] | None:
        members = self.schedule.members if isinstance(self.schedule, At) else None
        return members if isinstance(members, tuple) and not self.wakes else None

    def next_check(self, step: int) -> int | None:
        return self.schedule.next_check(step)

    def __repr__(self) -> str:
        return self.text


@attrs.frozen(repr=False)
class Counted(Trigger):
    """It goes by the total of a `count`, and not by the step."""

    of: str
    passed: Schedule | None  # It fires when the total passes one of these,
    within: tuple[int, float]  # or else while the total is in this range.
    text: str = attrs.field(eq=False)

    def fires(self, walk: Walk) -> bool:
        before, total = count_totals(walk.state, self.of)
        if self.passed is None:
            return self.within[0] <= total <= self.within[1]
        if not walk.step:
            return bool(self.wakes & walk.moment)
        try:
            return next(members(self.passed, before, total, MOST_CHECKS), None) is not None
        except TooIrregular:
            raise ValueError(
                f"{self!r} may ask its schedule about at most {MOST_CHECKS:,} values in one step, "
                f"and the count rose by {total - before:,}; give the schedule a next_check"
            ) from None

    def planned(self, lengths: RunLengths) -> str:
        return f"the count of {self.of}"

    def __repr__(self) -> str:
        return f"{self.text.removesuffix(')')}, of={self.of!r})"


@attrs.frozen(repr=False)
class When(Trigger):
    predicate: Predicate

    def fires(self, walk: Walk) -> bool:
        return walk.agreed(lambda: self.predicate(walk.state, walk.step), any)

    def __repr__(self) -> str:
        return f"when({describe(self.predicate)})"


@attrs.frozen(repr=False)
class EveryEpoch(Trigger):
    n: int

    def fires(self, walk: Walk) -> bool:
        state = walk.state
        return state.epoch_step == 0 and state.epoch > 0 and state.epoch % self.n == 0

    def planned(self, lengths: RunLengths) -> Schedule | str:
        return Every(self.n * lengths.epoch) if lengths.epoch else "steps_per_epoch"

    def __repr__(self) -> str:
        return f"every_epoch({self.n if self.n > 1 else ''})"


@attrs.frozen(repr=False)
class EverySeconds(TriggerWithMemory):
    seconds: float

    def memory_key(self, first_hook: str) -> str:
        return f"every_seconds:{first_hook}"

    def after_hooks(self, memory: Any, elapsed: float) -> float:
        return elapsed

    def fires(self, walk: Walk) -> bool:
        waited = walk.state.timing.elapsed - (walk.memory(self) or 0.0)
        return walk.agreed(lambda: waited >= self.seconds, operator.itemgetter(0))

    def planned(self, lengths: RunLengths) -> str:
        return "the clock"

    def __repr__(self) -> str:
        return f"every_seconds({self.seconds:.12g})"


@attrs.frozen(repr=False)
class OnceReached(On):
    k: int


@attrs.frozen(repr=False)
class Edge(On):
    def fires(self, walk: Walk) -> bool:
        return bool(self.wakes & walk.moment)
