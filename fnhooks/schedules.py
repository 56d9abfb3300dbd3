"""Schedules: immutable sets of steps, such as `Every(100) | At(5)`.

A schedule answers `step in schedule`. So that a run need not ask at every step, a schedule also
gives a hint: `next_check(step)` is the next step that may be a member. A hint may be too early,
but never too late. `Every(4) & Every(6)` hints at 6 after step 0, though its first member is 12.

This file has the base class, the four simple schedules, the three that the operators make, and
then the functions that list and count steps. It deals in integers only, and knows nothing of
torch or of a `State`.
"""

from __future__ import annotations

import abc
import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsInt, TypeAlias

import attrs

from fnhooks.engine import arguments

Steps: TypeAlias = SupportsInt | Iterable[SupportsInt]

MAX_LISTED_STEPS = 1_000_000  # The longest list of steps that `At` takes.
MAX_CHECKS = 1_000_000  # How many steps a search may test one by one before it gives up.
_MISSES_BEFORE_SKIPPING = 1000  # See `members`.


class Schedule(abc.ABC):
    """An immutable set of steps from 1 on. To make your own, subclass it and write `__contains__`.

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
        """The next step after `step` that may be a member, or None if no later step is one.

        The answer may be too early, but never too late. Override this to let a run skip steps.
        """
        return step + 1

    def steps(self, until: int) -> Iterator[int]:
        """Iterate over the schedule's steps in order, up to and including `until`."""
        return members(self, 0, arguments.integer("until", until, minimum=0))

    def __or__(self, other: Schedule) -> Schedule:
        if not isinstance(other, Schedule):
            return NotImplemented
        return _join(Union, self, other)

    def __and__(self, other: Schedule) -> Schedule:
        if not isinstance(other, Schedule):
            return NotImplemented
        return _join(Intersection, self, other)

    def __invert__(self) -> Schedule:
        return Complement(self, depth=_depth_above([self]))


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
        # Unlike `__attrs_init__`, this is a call that `torch.compile` can trace.
        object.__setattr__(self, "n", arguments.integer("n", n))

    def __contains__(self, step: int) -> bool:
        return step >= 1 and step % self.n == 0

    def next_check(self, step: int) -> int:
        return _next_multiple(self.n, after=max(step, 0))

    def __repr__(self) -> str:
        return f"Every({self.n})"


@attrs.frozen(init=False, repr=False)
class At(Schedule):
    """A schedule of the given steps.

    Args:
        steps: One step, a `range`, or any other iterable of at most 1,000,000 steps. A `range` is
            never expanded, so it may have any length.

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
        if isinstance(members, range):  # `bisect` calls `len`, which overflows on a long range.
            passed = max(0, (step - members.start) // members.step + 1)
            remaining = members[passed:]
            return remaining[0] if remaining else None
        index = bisect.bisect_right(members, step)
        return members[index] if index < len(members) else None

    def __repr__(self) -> str:
        return f"At({format_steps(self.members)})"


def ordered_steps(steps: Any, minimum: int) -> tuple[int, ...] | range:
    """Check one step or several, and return them sorted and without repeats."""
    if isinstance(steps, range):
        ascending = steps if steps.step > 0 else steps[::-1]
        if ascending:
            arguments.integer("each of steps", ascending[0], minimum)
        return ascending
    distinct = {arguments.integer("each of steps", step, minimum) for step in listed(steps)}
    return tuple(sorted(distinct))


def listed(steps: Any) -> list[Any]:
    """One value or an iterable of them, as a list."""
    # Text and 0-d tensors pass for iterables, but each is one value.
    is_single = isinstance(steps, str | bytes) or getattr(steps, "ndim", None) == 0
    if is_single or not isinstance(steps, Iterable):
        return [steps]
    values = list(itertools.islice(steps, MAX_LISTED_STEPS + 1))
    if len(values) > MAX_LISTED_STEPS:
        raise ValueError(
            f"steps may list at most {MAX_LISTED_STEPS:,} steps, got a longer or endless "
            f"{type(steps).__name__}; use a range, every(n) or a Schedule of your own"
        )
    return values


def format_steps(steps: tuple[int, ...] | range) -> str:
    """Format the result of `ordered_steps` as a user would type it."""
    if isinstance(steps, range):
        return repr(steps)
    if len(steps) == 1:
        return repr(steps[0])
    return repr(list(steps))


@attrs.frozen(init=False, repr=False)
class Between(Schedule):
    """A schedule of every step in a range.

    Args:
        first: The first step.
        last: The last step, which is included. By default the range has no end.

    Examples:
        >>> list(Between(3, 5).steps(100))
        [3, 4, 5]
    """

    first: int
    last: int | None

    def __init__(self, first: SupportsInt, last: SupportsInt | None = None) -> None:
        first = arguments.integer("first", first)
        if last is not None:
            last = arguments.integer("last", last, minimum=first)
        self.__attrs_init__(first, last)

    def __contains__(self, step: int) -> bool:
        return self.first <= step and (self.last is None or step <= self.last)

    def next_check(self, step: int) -> int | None:
        if self.last is not None and step >= self.last:
            return None
        return max(step + 1, self.first)

    def __repr__(self) -> str:
        if self.last is None:
            return f"Between({self.first})"
        return f"Between({self.first}, {self.last})"


@attrs.frozen(init=False)
class Logarithmic(Schedule):
    """A schedule whose interval grows with the step: it fires often at first, and seldom later.

    The interval at a step is the largest `start * factor**k` that is not above that step, but at
    most `max_interval`. The step is a member if it is a multiple of that interval.

    Args:
        start: The first step, and the first interval.
        max_interval: The interval stops growing here.
        factor: The interval is multiplied by this each time it grows.

    Examples:
        >>> list(Logarithmic(4, 32).steps(130))
        [4, 8, 16, 32, 64, 96, 128]
    """

    start: int
    max_interval: int
    factor: int

    def __init__(self, start: int = 1024, max_interval: int = 65536, factor: int = 2) -> None:
        start = arguments.integer("start", start)
        max_interval = arguments.integer("max_interval", max_interval, minimum=start)
        factor = arguments.integer("factor", factor, minimum=2)
        self.__attrs_init__(start, max_interval, factor)

    def stretches(self, until: int) -> Iterator[range]:
        """Yield the steps of each interval, in order. Those of the last one end at `until`."""
        interval = self.start
        while interval < self.max_interval:
            yield range(interval, interval * self.factor, interval)
            interval *= self.factor
        first = _next_multiple(self.max_interval, after=interval - 1)
        yield range(first, until + 1, self.max_interval)

    def __contains__(self, step: int) -> bool:
        return self.next_check(step - 1) == step

    def next_check(self, step: int) -> int:
        for stretch in self.stretches(step):
            multiple = max(stretch.start, _next_multiple(stretch.step, after=step))
            if multiple < stretch.stop:
                break
        return multiple


def _next_multiple(n: int, after: int) -> int:
    return (after // n + 1) * n


# What the operators make


@attrs.frozen(repr=False)
class _Composed(Schedule):
    """A schedule that is made of others. Its depth is stored, so that combining stays quick."""

    depth: int = attrs.field(default=1, kw_only=True, eq=False)


@attrs.frozen(repr=False)
class Union(_Composed):
    """`a | b`."""

    parts: tuple[Schedule, ...]

    def __contains__(self, step: int) -> bool:
        return any(step in part for part in self.parts)

    def next_check(self, step: int) -> int | None:
        return earliest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' | '.join(map(repr, self.parts))})"


@attrs.frozen(repr=False)
class Intersection(_Composed):
    """`a & b`."""

    parts: tuple[Schedule, ...]

    def __contains__(self, step: int) -> bool:
        return all(step in part for part in self.parts)

    def next_check(self, step: int) -> int | None:
        return latest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return f"({' & '.join(map(repr, self.parts))})"


@attrs.frozen(repr=False)
class Complement(_Composed):
    """`~part`."""

    part: Schedule

    def __contains__(self, step: int) -> bool:
        return step >= 1 and step not in self.part

    def __repr__(self) -> str:
        return f"~{self.part!r}"


def _join(kind: type[Union | Intersection], left: Schedule, right: Schedule) -> Schedule:
    """`(a | b) | c` becomes one union of three parts, so a fold of thousands is not deep."""
    left_parts = left.parts if isinstance(left, kind) else (left,)
    right_parts = right.parts if isinstance(right, kind) else (right,)
    return kind(left_parts + right_parts, depth=_depth_above([left, right], flat=kind))


def _depth_above(operands: list[Schedule], flat: type | None = None) -> int:
    """The depth of a schedule made of `operands`. Raises if that is too deep."""
    composed = [part for part in operands if isinstance(part, _Composed)]
    return arguments.nesting_depth("schedules", composed, flat)


def earliest(hints: Iterable[int | None]) -> int | None:
    """The `next_check` of a union, given that of each of its parts."""
    return min((hint for hint in hints if hint is not None), default=None)


def latest(hints: Iterable[int | None]) -> int | None:
    """The `next_check` of an intersection, given that of each of its parts.

    This does not search for a step that all parts share, since there may be none.
    """
    result = 0
    for hint in hints:
        if hint is None:
            return None
        result = max(result, hint)
    return result


# Listing a schedule's steps. Each function covers the steps with `after < step <= until`.


def candidates(schedule: Schedule, after: int, until: int) -> Iterator[int]:
    """Yield the steps that the schedule's `next_check` does not rule out."""
    step = _next_candidate(schedule, after)
    while step is not None and step <= until:
        yield step
        step = _next_candidate(schedule, step)


def _next_candidate(schedule: Schedule, after: int) -> int | None:
    hint = schedule.next_check(after)
    if hint is None:
        return None
    return max(hint, after + 1)  # Move on even if a user's schedule gives a hint in the past.


def members(
    schedule: Schedule, after: int, until: int, max_misses: float = math.inf
) -> Iterator[int]:
    """Yield the schedule's steps. Raises `TooIrregular` after more than `max_misses` in a row.

    A miss is a candidate that turns out not to be a member. `~Between(1, 10**9)` would begin with
    a billion of them, so after many misses the next member is found by arithmetic where possible.
    """
    misses = 0
    step = _next_candidate(schedule, after)
    while step is not None and step <= until:
        if step in schedule:
            misses = 0
            yield step
        else:
            misses += 1
            if misses > max_misses:
                raise TooIrregular
            if misses == _MISSES_BEFORE_SKIPPING and _is_built_in(schedule):
                step = _end_of_gap(schedule, step, until)
        step = _next_candidate(schedule, step)


def _end_of_gap(schedule: Schedule, after: int, until: int) -> int:
    """The step just before the next member, or `after` if arithmetic cannot find that."""
    try:
        remaining = as_ranges(schedule, after, until)
    except TooIrregular:
        return after

    def has_member_by(step: int) -> bool:
        return count_up_to(remaining, step) > 0

    return first_true(has_member_by, after, until + 1) - 1


def _is_built_in(schedule: Schedule) -> bool:
    """Whether the schedule is made of this file's classes only, with no subclass of a user's."""
    if isinstance(schedule, Complement):
        return _is_built_in(schedule.part)
    if isinstance(schedule, Union | Intersection):
        return all(_is_built_in(part) for part in schedule.parts)
    return type(schedule) in (Every, At, Between, Logarithmic)


def as_ranges(schedule: Schedule, after: int, until: int) -> Terms:
    """The schedule's steps as ranges that are added and subtracted, which are quick to count.

    Raises `TooIrregular` if that takes too many ranges.
    """
    everything = Counter([range(after + 1, until + 1)])
    if isinstance(schedule, Complement):
        return subtract(everything, as_ranges(schedule.part, after, until))
    if isinstance(schedule, Intersection):
        in_all_parts = everything
        for part in schedule.parts:
            in_all_parts = intersect(in_all_parts, as_ranges(part, after, until))
        return in_all_parts
    if isinstance(schedule, Union):
        in_no_part = Intersection(tuple(map(Complement, schedule.parts)))
        return as_ranges(Complement(in_no_part), after, until)
    # One range more than is allowed is enough for `intersect` to raise.
    pieces = itertools.islice(_disjoint_ranges(schedule, after, until), MAX_TERMS + 1)
    return intersect(everything, Counter(pieces))


def _disjoint_ranges(schedule: Schedule, after: int, until: int) -> Iterator[range]:
    """Yield the steps of a schedule that has no parts. The ranges may reach beyond the bounds."""
    # These tests are on the exact type, since a subclass may have other members.
    if type(schedule) is Every:
        yield range(schedule.n, until + 1, schedule.n)
    elif type(schedule) is Between:
        last = until if schedule.last is None else schedule.last
        yield range(schedule.first, last + 1)
    elif type(schedule) is Logarithmic:
        yield from schedule.stretches(until)
    elif type(schedule) is At and isinstance(schedule.members, range):
        yield schedule.members
    else:
        for checks, step in enumerate(candidates(schedule, after, until)):
            if checks > MAX_TERMS:
                raise TooIrregular
            if step in schedule:
                yield range(step, step + 1)


# Counting the members of a huge set without visiting them.
#
# `preview` must say at once how often `every(2) | every(3)` fires in a billion steps. For that, a
# set is written as ranges that are added or subtracted, by inclusion and exclusion:
#
#     multiples of 2 or 3  =  range(2, n, 2) + range(3, n, 3) - range(6, n, 6)
#
# Two ranges intersect in a range, and the complement of `a` is `everything - a`.

MAX_TERMS = 20_000

# Each range with its coefficient: 1 if it is added once, -1 if it is subtracted once, and so on.
Terms: TypeAlias = Counter[range]


class TooIrregular(Exception):
    """The set needs too many ranges, or too many membership tests, to be worked out quickly."""


def count_up_to(terms: Terms, last: int) -> int:
    """How many members of the set are at most `last`."""
    total = 0
    for term, coefficient in terms.items():
        final = min(term.stop - 1, last)
        if final >= term.start:
            length = (final - term.start) // term.step + 1  # `len` overflows on a long range.
            total += coefficient * length
    return total


def subtract(whole: Terms, subset: Terms) -> Terms:
    """The members of `whole` that are not in `subset`."""
    result = whole.copy()
    result.subtract(subset)  # Unlike `-`, this keeps negative coefficients.
    return result


def intersect(a: Terms, b: Terms) -> Terms:
    """The members of both sets. The two sums are multiplied out, term by term."""
    if len(a) * len(b) > 10 * MAX_TERMS:
        raise TooIrregular
    products: Terms = Counter()
    for term_a, term_b in itertools.product(a.items(), b.items()):
        range_a, coefficient_a = term_a
        range_b, coefficient_b = term_b
        if common := _intersect_ranges(range_a, range_b):
            products[common] += coefficient_a * coefficient_b
    result = Counter({term: coefficient for term, coefficient in products.items() if coefficient})
    if len(result) > MAX_TERMS:
        raise TooIrregular
    return result


def _intersect_ranges(a: range, b: range) -> range:
    """The members of both ranges, by the Chinese remainder theorem."""
    gcd = math.gcd(a.step, b.step)
    offset = b.start - a.start
    if offset % gcd:
        return range(0)
    # Solve `a.start + k * a.step == b.start` modulo `b.step`, which gives one point on both grids.
    k = offset // gcd * pow(a.step // gcd, -1, b.step // gcd)
    on_both_grids = a.start + k * a.step
    period = math.lcm(a.step, b.step)
    start = max(a.start, b.start)
    first = start + (on_both_grids - start) % period
    return range(first, min(a.stop, b.stop), period)


def first_true(predicate: Callable[[int], bool], low: int, high: int) -> int:
    """Bisect for the lowest number from `low` on that passes `predicate`, or else return `high`.

    All numbers after one that passes must pass too. Unlike in `bisect`, they may exceed 64 bits.
    """
    while low < high:
        middle = (low + high) // 2
        if predicate(middle):
            high = middle
        else:
            low = middle + 1
    return low
