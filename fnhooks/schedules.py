"""Schedules: immutable sets of steps. Integers only; nothing here knows of torch or a state."""

from __future__ import annotations

import abc
import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, SupportsInt, TypeAlias

import attrs

from fnhooks.base import arguments

Steps: TypeAlias = SupportsInt | Iterable[SupportsInt]

MOST_LISTED_STEPS = 1_000_000


class Schedule(abc.ABC):
    """An immutable set of steps >= 1. Subclass it and write `__contains__`.

    >>> class Odd(Schedule):
    ...     def __contains__(self, step):
    ...         return step >= 1 and step % 2 == 1
    >>> list((Odd() & ~Every(3)).steps(12))
    [1, 5, 7, 11]
    """

    __slots__ = ()

    @abc.abstractmethod
    def __contains__(self, step: int) -> bool: ...

    def next_check(self, step: int) -> int | None:
        """A later step such that none before it fires, or None for never again."""
        return step + 1

    def steps(self, until: int) -> Iterator[int]:
        """The members in order, up to and including `until`."""
        until = arguments.whole("until", until, minimum=0)
        return (step for step in candidates(self, until) if step in self)

    def __or__(self, other: Schedule) -> Schedule:
        if not isinstance(other, Schedule):
            return NotImplemented
        return Union(_parts(self, Union) + _parts(other, Union))

    def __and__(self, other: Schedule) -> Schedule:
        if not isinstance(other, Schedule):
            return NotImplemented
        return Intersection(_parts(self, Intersection) + _parts(other, Intersection))

    def __invert__(self) -> Schedule:
        return Complement(self)


def candidates(schedule: Schedule, until: int) -> Iterator[int]:
    """The steps up to `until` that the schedule's hints do not rule out."""
    step = 0
    while (hint := schedule.next_check(step)) is not None:
        step = max(hint, step + 1)
        if step > until:
            return
        yield step


@attrs.frozen(init=False, repr=False)
class Every(Schedule):
    """Steps n, 2n, 3n, ...

    >>> list(Every(4).steps(12))
    [4, 8, 12]
    """

    n: int

    def __init__(self, n: SupportsInt) -> None:
        self.__attrs_init__(arguments.whole("n", n))

    def __contains__(self, step: int) -> bool:
        return step >= 1 and step % self.n == 0

    def next_check(self, step: int) -> int:
        return (max(step, 0) // self.n + 1) * self.n

    def __repr__(self) -> str:
        return f"Every({self.n})"


@attrs.frozen(init=False, repr=False)
class At(Schedule):
    """The given steps: one, or any iterable. A `range` is never expanded.

    >>> list(At([30, 10, 10]).steps(100))
    [10, 30]
    """

    members: tuple[int, ...] | range

    def __init__(self, steps: Steps) -> None:
        self.__attrs_init__(ordered_steps(steps, minimum=1))

    def __contains__(self, step: int) -> bool:
        return self.next_check(step - 1) == step

    def next_check(self, step: int) -> int | None:
        members = self.members
        if isinstance(members, range):  # Arithmetic, since `len` overflows on a long range.
            later = members[max(0, (step - members.start) // members.step + 1) :]
            return later[0] if later else None
        index = bisect.bisect_right(members, step)
        return members[index] if index < len(members) else None

    def __repr__(self) -> str:
        return f"At({show_steps(self.members)})"


def ordered_steps(steps: Any, minimum: int) -> tuple[int, ...] | range:
    """Steps as people type them, sorted and without repeats."""
    if isinstance(steps, range):
        if steps:
            arguments.whole("each of steps", min(steps[0], steps[-1]), minimum)
        return steps if steps.step > 0 else steps[::-1]
    is_one = isinstance(steps, str | bytes) or getattr(steps, "ndim", None) == 0
    if is_one or not isinstance(steps, Iterable):
        steps = [steps]
    listed = list(itertools.islice(steps, MOST_LISTED_STEPS + 1))
    if len(listed) > MOST_LISTED_STEPS:
        raise ValueError(
            f"steps may list at most {MOST_LISTED_STEPS:,} steps, got a longer or endless "
            f"{type(steps).__name__}; use a range, every(n) or a Schedule of your own"
        )
    return tuple(sorted({arguments.whole("each of steps", step, minimum) for step in listed}))


def show_steps(steps: tuple[int, ...] | range) -> str:
    if isinstance(steps, range):
        return repr(steps)
    return repr(steps[0] if len(steps) == 1 else list(steps))


@attrs.frozen(init=False, repr=False)
class Between(Schedule):
    """Each step from `first` to `last`, both included; without `last`, for ever.

    >>> list(Between(3, 5).steps(100))
    [3, 4, 5]
    """

    first: int
    last: int | None

    def __init__(self, first: SupportsInt, last: SupportsInt | None = None) -> None:
        first = arguments.whole("first", first)
        self.__attrs_init__(first, None if last is None else arguments.whole("last", last, first))

    def __contains__(self, step: int) -> bool:
        return self.first <= step and (self.last is None or step <= self.last)

    def next_check(self, step: int) -> int | None:
        return max(step + 1, self.first) if self.last is None or step < self.last else None

    def __repr__(self) -> str:
        return f"Between({self.first}{'' if self.last is None else f', {self.last}'})"


@attrs.frozen(init=False)
class Logarithmic(Schedule):
    """Multiples of an interval that grows with the step, from `start` to `max_interval`.

    >>> list(Logarithmic(4, 32).steps(130))
    [4, 8, 16, 32, 64, 96, 128]
    """

    start: int
    max_interval: int
    factor: int

    def __init__(self, start: int = 1024, max_interval: int = 65536, factor: int = 2) -> None:
        start = arguments.whole("start", start)
        max_interval = arguments.whole("max_interval", max_interval, minimum=start)
        self.__attrs_init__(start, max_interval, arguments.whole("factor", factor, minimum=2))

    def stretches(self) -> Iterator[tuple[int, int | None, int]]:
        """`(first step, last step, interval)` of each stretch; the final one has no last step."""
        first = self.start
        while first < self.max_interval:
            yield first, first * self.factor - 1, first
            first *= self.factor
        yield first, None, self.max_interval

    def __contains__(self, step: int) -> bool:
        return self.next_check(step - 1) == step

    def next_check(self, step: int) -> int:
        for first, last, interval in self.stretches():
            multiple = (max(step, first - 1) // interval + 1) * interval
            if last is None or multiple <= last:
                break
        return multiple


def earliest(hints: Iterable[int | None]) -> int | None:
    """The hint of a union, from the hints of its parts."""
    return min((hint for hint in hints if hint is not None), default=None)


def latest(hints: Iterable[int | None]) -> int | None:
    """The hint of an intersection. It looks for no common member, since there may be none."""
    result = 0
    for hint in hints:
        if hint is None:
            return None
        result = max(result, hint)
    return result


@attrs.frozen(repr=False)
class Union(Schedule):
    parts: tuple[Schedule, ...]

    def __contains__(self, step: int) -> bool:
        return any(step in part for part in self.parts)

    def next_check(self, step: int) -> int | None:
        return earliest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' | '.join(map(repr, self.parts))})"


@attrs.frozen(repr=False)
class Intersection(Schedule):
    parts: tuple[Schedule, ...]

    def __contains__(self, step: int) -> bool:
        return all(step in part for part in self.parts)

    def next_check(self, step: int) -> int | None:
        return latest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' & '.join(map(repr, self.parts))})"


@attrs.frozen(repr=False)
class Complement(Schedule):
    part: Schedule

    def __contains__(self, step: int) -> bool:
        return step >= 1 and step not in self.part

    def __repr__(self) -> str:
        return f"~{self.part!r}"


def _parts(schedule: Schedule, kind: type[Union | Intersection]) -> tuple[Schedule, ...]:
    # Kept flat, so that folding thousands of schedules needs no deep recursion.
    return schedule.parts if isinstance(schedule, kind) else (schedule,)
