"""`preview`: when each hook will run, worked out from the triggers alone."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, SupportsInt

import attrs

from fnhooks import schedules
from fnhooks.base import arguments, ranges
from fnhooks.base.formatting import clipped, format_table
from fnhooks.base.messages import describe
from fnhooks.combinators import chain
from fnhooks.schedules import At, Between, Complement, Intersection, Schedule, Union
from fnhooks.state import Hook, State
from fnhooks.tree.conditions import When, count_key
from fnhooks.tree.events import START, Event
from fnhooks.tree.spec import spec_of
from fnhooks.tree.triggers import RunLengths, Trigger, hook_paths

_WIDTH = 24
_NEVER, _ALWAYS = At([]), Between(1)


class Row(NamedTuple):
    """One position of a hook. `count`, `first` and `last` are None where they cannot be known."""

    hook: str
    trigger: str
    count: int | None  # type: ignore[assignment]
    first: int | None
    last: int | None
    depends_on: str
    timeline: str


@attrs.frozen(repr=False)
class Preview:
    rows: tuple[Row, ...]
    max_steps: int

    def __repr__(self) -> str:
        table = [("hook", "trigger", "fires", "first", "last", f"0 to {self.max_steps:,}", "")]
        for row in self.rows:
            fires = "?" if row.count is None else f"{row.count:,}" if row.count else "NEVER"
            first, last = ("" if step is None else f"{step:,}" for step in (row.first, row.last))
            note = row.depends_on and f"depends on {row.depends_on}"
            hook = clipped(row.hook, 36)
            trigger = clipped(row.trigger, 36)
            table.append((hook, trigger, fires, first, last, row.timeline, note))
        return format_table(table, align="<<>>><<")


def preview(
    hook: Hook, max_steps: SupportsInt, *, steps_per_epoch: SupportsInt | None = None
) -> Preview:
    """Show when each hook would run in a fresh run. It calls no hook and touches no file.

    Args:
        hook: What you would give to `fit`.
        max_steps: The run's length.
        steps_per_epoch: An epoch's length, for `every_epoch`.

    Returns:
        A table to print. Its `rows` hold the same.

    Examples:
        >>> hook = fh.chain((fh.every(400) | fh.at_end)(fh.checkpoint("a")), fh.at(5000)(fh.eta()))
        >>> preview(hook, 1000)
        hook             trigger              fires  first   last  0 to 1,000
        checkpoint('a')  every(400) | at_end      3    400  1,000  .........|.........|...|
        eta()            at(5000)             NEVER                ........................
    """
    end = arguments.whole("max_steps", max_steps)
    epoch = None if steps_per_epoch is None else arguments.whole("steps_per_epoch", steps_per_epoch)
    places = list(hook_paths(chain(hook)))
    lengths = RunLengths(end, epoch, any(spec_of(p.hook).key == count_key("run") for p in places))
    return Preview(tuple(_row(place.hook, place.trigger, lengths) for place in places), end)


def steps_so_far(trigger: Trigger, state: State) -> Schedule | None:
    """The steps at which it has fired in a run that stands here, if the trigger alone tells."""
    epoch = state.steps_per_epoch
    if epoch and state.step != state.epoch * epoch + state.epoch_step:  # They were not all alike.
        epoch = None
    lengths = RunLengths(state.max_steps or 0, epoch, count_key("run") in state.memory)
    plans = (atom.planned_steps(lengths) for atom in trigger.atoms())
    if trigger.named_events & START or any(isinstance(plan, str) for plan in plans):
        return None
    return trigger.holds(_Sets(Event.STEP, lengths, maybe=False))


def _row(hook: Hook, trigger: Trigger, lengths: RunLengths) -> Row:
    end = lengths.run
    plans = (atom.planned_steps(lengths) for atom in trigger.atoms())
    unknown = dict.fromkeys(plan for plan in plans if isinstance(plan, str))
    sure = _Firings(trigger, lengths, maybe=False)
    possible = _Firings(trigger, lengths, maybe=True) if unknown else sure
    edges = [-1, *(end * column // _WIDTH for column in range(1, _WIDTH + 1))]
    timeline = ""
    for low, high in itertools.pairwise(edges):
        if sure.up_to(high) > sure.up_to(low):
            timeline += "|"
        else:
            unseen = high > possible.steps.horizon
            timeline += "?" if unseen or possible.up_to(high) > possible.up_to(low) else "."
    names, count = (describe(hook), repr(trigger) or "every step"), sure.up_to(end)
    if (horizon := min(sure.steps.horizon, possible.steps.horizon)) < end:
        unknown[f"steps after {horizon:,}, which were not asked"] = None
    elif count == possible.up_to(end):
        return Row(*names, count, sure.first(), sure.last(), "", timeline)
    first = sure.first() if sure.first() == possible.first() else None
    return Row(*names, None, first, None, " and ".join(unknown), timeline)


class _Firings:
    """The steps at which a trigger fires for sure, or with `maybe`, at which it can."""

    def __init__(self, trigger: Trigger, lengths: RunLengths, maybe: bool) -> None:
        self.end = end = lengths.run
        schedule = trigger.holds(_Sets(Event.STEP, lengths, maybe))
        if end in trigger.holds_by_event(_Sets(Event.END, lengths, maybe)):
            schedule = Union((schedule, At(end)))
        self.at_zero = 1 in trigger.holds_by_event(_Sets(Event.FRESH_START, lengths, maybe))
        self.steps = tally(schedule, end)

    def up_to(self, step: int) -> int:
        return self.at_zero + self.steps.up_to(step) if step >= 0 else 0

    def first(self) -> int | None:
        return 0 if self.at_zero else self.steps.nth(1) if self.up_to(self.end) else None

    def last(self) -> int | None:
        count = self.steps.up_to(self.end)
        return self.steps.nth(count) if count else self.first()


class _Sets(NamedTuple):
    """The logic whose values are sets of steps. At the start, each is all or none."""

    event: Event
    lengths: RunLengths
    maybe: bool  # The answer to what only a run can tell.

    def atom(self, trigger: Trigger) -> Schedule:
        if trigger.named_events & self.event:
            return _ALWAYS
        if self.event is Event.FRESH_START and not isinstance(trigger, When):
            return _NEVER
        plan = trigger.planned_steps(self.lengths)
        return plan if isinstance(plan, Schedule) else _ALWAYS if self.maybe else _NEVER

    def negated(self, trigger: Trigger) -> Schedule:
        return Complement(trigger.holds(self._replace(maybe=not self.maybe)))

    def any(self, values: Iterable[Schedule]) -> Schedule:
        return Union(tuple(values))

    def all(self, values: Iterable[Schedule]) -> Schedule:
        return Intersection((_ALWAYS, *values))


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
