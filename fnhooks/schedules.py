"""Schedules: immutable sets of steps. Integers only; nothing here knows of torch or a state."""

from __future__ import annotations

import abc
import bisect
import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, SupportsInt, TypeAlias

import attrs

from fnhooks.base import arguments, ranges

Steps: TypeAlias = SupportsInt | Iterable[SupportsInt]

MOST_LISTED_STEPS = MOST_CHECKS = 1_000_000


class Schedule(abc.ABC):
    """An immutable set of steps from 1 on. Subclass it and write `__contains__`.

    Schedules combine with `|`, `&` and `~`, and `on(schedule)` makes a trigger of one.

    Examples:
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
        return members(self, 0, arguments.whole("until", until, minimum=0))

    def __or__(self, other: Schedule) -> Schedule:
        if not isinstance(other, Schedule):
            return NotImplemented
        return _shallow(Union(_parts(self, Union) + _parts(other, Union)), self, other)

    def __and__(self, other: Schedule) -> Schedule:
        if not isinstance(other, Schedule):
            return NotImplemented
        parts = _parts(self, Intersection) + _parts(other, Intersection)
        return _shallow(Intersection(parts), self, other)

    def __invert__(self) -> Schedule:
        return _shallow(Complement(self), self)


def candidates(schedule: Schedule, step: int, until: int) -> Iterator[int]:
    """The steps after `step` and up to `until` that the schedule's hints do not rule out."""
    while (hint := schedule.next_check(step)) is not None:
        step = max(hint, step + 1)
        if step > until:
            return
        yield step


def members(schedule: Schedule, after: int, until: int, most: float = math.inf) -> Iterator[int]:
    """Its steps after `after` and up to `until`. Where the hints miss and miss, it counts instead.

    It raises `TooIrregular` rather than ask about more than `most` steps in a row in vain.
    """
    misses, steps = 0, candidates(schedule, after, until)
    while (step := next(steps, None)) is not None:
        if step in schedule:
            misses = 0
            yield step
        elif (misses := misses + 1) > most:
            raise ranges.TooIrregular
        elif misses == 1000 and _is_built_in(schedule):
            with contextlib.suppress(ranges.TooIrregular):
                rest = functools.partial(ranges.count, terms(schedule, step, until))
                first = ranges.first_with(lambda last: rest(last) > 0, step, until + 1)  # noqa: B023
                steps = candidates(schedule, first - 1, until)


@attrs.frozen(init=False, repr=False)
class Every(Schedule):
    """A schedule of the steps n, 2n, 3n, ...

    Args:
        n: The period.

    Examples:
        >>> list(Every(4).steps(12))
        [4, 8, 12]
    """

    n: int

    def __init__(self, n: SupportsInt) -> None:
        object.__setattr__(self, "n", arguments.whole("n", n))  # `torch.compile` can trace this.

    def __contains__(self, step: int) -> bool:
        return step >= 1 and step % self.n == 0

    def next_check(self, step: int) -> int:
        return (max(step, 0) // self.n + 1) * self.n

    def __repr__(self) -> str:
        return f"Every({self.n})"


@attrs.frozen(init=False, repr=False)
class At(Schedule):
    """A schedule of the given steps.

    Args:
        steps: One step, a `range`, which is never expanded, or any iterable of at most 1,000,000.

    Examples:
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
    """A schedule of every step in a range.

    Args:
        first: The first step.
        last: The last step, which is included. By default there is none.

    Examples:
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
    """A schedule whose interval grows with the step: often at first, and seldom later.

    Its steps are the multiples of the largest `start * factor**k` that is not above the step.

    Args:
        start: The first step, and the first interval.
        max_interval: The interval stops growing here.
        factor: By how much it grows each time.

    Examples:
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
class _Composed(Schedule):
    depth: int = attrs.field(default=1, kw_only=True, eq=False)


def _shallow(composed: _Composed, *parts: Schedule) -> Schedule:
    flat = None if isinstance(composed, Complement) else type(composed)
    # One that the first release pickled has no depth.
    nested = [part for part in parts if isinstance(part, _Composed) and hasattr(part, "depth")]
    depth = arguments.depth("schedules", nested, flat)
    return attrs.evolve(composed, depth=depth)


@attrs.frozen(repr=False)
class Union(_Composed):
    parts: tuple[Schedule, ...]

    def __contains__(self, step: int) -> bool:
        return any(step in part for part in self.parts)

    def next_check(self, step: int) -> int | None:
        return earliest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' | '.join(map(repr, self.parts))})"


@attrs.frozen(repr=False)
class Intersection(_Composed):
    parts: tuple[Schedule, ...]

    def __contains__(self, step: int) -> bool:
        return all(step in part for part in self.parts)

    def next_check(self, step: int) -> int | None:
        return latest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' & '.join(map(repr, self.parts))})"


@attrs.frozen(repr=False)
class Complement(_Composed):
    part: Schedule

    def __contains__(self, step: int) -> bool:
        return step >= 1 and step not in self.part

    def __repr__(self) -> str:
        return f"~{self.part!r}"


def _parts(schedule: Schedule, kind: type[Union | Intersection]) -> tuple[Schedule, ...]:
    # Kept flat, so that folding thousands of schedules needs no deep recursion.
    return schedule.parts if isinstance(schedule, kind) else (schedule,)


def _is_built_in(schedule: Schedule) -> bool:
    if isinstance(schedule, Complement):
        return _is_built_in(schedule.part)
    if isinstance(schedule, Union | Intersection):
        return all(map(_is_built_in, schedule.parts))
    return type(schedule) in (Every, At, Between, Logarithmic)


def terms(schedule: Schedule, after: int, until: int) -> ranges.Terms:
    """Its steps after `after` and up to `until`, as a signed sum of ranges."""
    result = everything = Counter([range(after + 1, until + 1)])
    if isinstance(schedule, Complement):
        return ranges.minus(everything, terms(schedule.part, after, until))
    if not isinstance(schedule, Union | Intersection):
        listed = itertools.islice(_ranges(schedule, after, until + 1), ranges.MOST_TERMS + 1)
        return ranges.product(everything, Counter(listed))
    either = isinstance(schedule, Union)  # It is what lies outside none of the parts.
    for part in schedule.parts:
        own = terms(part, after, until)
        result = ranges.product(result, ranges.minus(everything, own) if either else own)
    return ranges.minus(everything, result) if either else result


def _ranges(schedule: Schedule, after: int, stop: int) -> Iterator[range]:
    if type(schedule) is Every:
        yield range(schedule.n, stop, schedule.n)
    elif type(schedule) is Between:
        yield range(schedule.first, stop if schedule.last is None else schedule.last + 1)
    elif type(schedule) is Logarithmic:
        for first, last, interval in schedule.stretches():
            yield range(-(-first // interval) * interval, last + 1 if last else stop, interval)
    elif type(schedule) is At and isinstance(schedule.members, range):
        yield schedule.members
    else:
        for checks, step in enumerate(candidates(schedule, after, stop - 1)):
            if checks > ranges.MOST_TERMS:
                raise ranges.TooIrregular
            if step in schedule:
                yield range(step, step + 1)
