"""`preview`: a table of when each hook will run, worked out from the triggers alone.

A run evaluates a trigger to a bool at each step. Here the same trigger is evaluated once, to the
`Schedule` of all steps at which it fires, and those are counted by arithmetic.

Some triggers depend on what only a run can tell, such as the clock. So each trigger is evaluated
twice: to the steps at which it is certain to fire, and to those at which it possibly does. For
`every(100) | when(f)`, the first are the multiples of 100, and the second are all steps. Where the
two differ, the table shows a question mark.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter
from fractions import Fraction
from typing import NamedTuple, SupportsInt

import attrs

from fnhooks import combinators, schedules
from fnhooks.combinators import Trigger, all_of, chain, tree_of
from fnhooks.engine import arguments
from fnhooks.engine.formatting import format_table
from fnhooks.engine.messages import clipped, describe
from fnhooks.engine.tree import START, Event
from fnhooks.schedules import At, Between, Complement, Every, Intersection, Schedule, Union
from fnhooks.state import Hook, State

_TIMELINE_WIDTH = 24
_NAME_WIDTH = 36
_NEVER = At([])
_ALWAYS = Between(1)


class RunLengths(NamedTuple):
    """What is known of a run without running it."""

    run: int  # Its steps.
    epoch: int | None  # The steps of an epoch.


class Row(NamedTuple):
    """One hook at one place in the tree. Its numbers are None where they cannot be known."""

    hook: str
    trigger: str
    count: int | None  # type: ignore[assignment]  # How often the hook runs.
    first: int | None  # The first step at which it runs. The start of the run is step 0.
    last: int | None
    depends_on: str  # Why the count is not known, such as "the clock".
    timeline: str  # For each slice of the run: "|" if the hook runs, "?" if it may, or ".".


@attrs.frozen(repr=False)
class Preview:
    """The result of `preview`. It prints as a table."""

    rows: tuple[Row, ...]
    max_steps: int

    def __repr__(self) -> str:
        header = ["hook", "trigger", "fires", "first", "last", f"0 to {self.max_steps:,}", ""]
        body = [_cells(row) for row in self.rows]
        return format_table([header, *body], align="<<>>><<")


def _cells(row: Row) -> list[str]:
    fires = "?" if row.count is None else f"{row.count:,}"
    return [
        clipped(row.hook, _NAME_WIDTH),
        clipped(row.trigger, _NAME_WIDTH),
        "NEVER" if row.count == 0 else fires,
        "" if row.first is None else f"{row.first:,}",
        "" if row.last is None else f"{row.last:,}",
        row.timeline,
        f"depends on {row.depends_on}" if row.depends_on else "",
    ]


def preview(
    hook: Hook, max_steps: SupportsInt, *, steps_per_epoch: SupportsInt | None = None
) -> Preview:
    """Show when each hook would run in a fresh run. No hook is called and no file is touched.

    Schedules of your own are counted step by step. If that takes too long, the rest shows as `?`.

    Args:
        hook: The hook that you would pass to `fit`.
        max_steps: The number of steps in the run.
        steps_per_epoch: The number of steps in an epoch, which `every_epoch` needs.

    Returns:
        A table to print. Its attribute `rows` holds the same information as data.

    Examples:
        >>> hook = fh.chain((fh.every(400) | fh.at_end)(fh.checkpoint("a")), fh.at(5000)(fh.eta()))
        >>> preview(hook, 1000)
        hook             trigger              fires  first   last  0 to 1,000
        checkpoint('a')  every(400) | at_end      3    400  1,000  .........|.........|...|
        eta()            at(5000)             NEVER                ........................
    """
    max_steps = arguments.integer("max_steps", max_steps)
    if steps_per_epoch is not None:
        steps_per_epoch = arguments.integer("steps_per_epoch", steps_per_epoch)
    lengths = RunLengths(max_steps, steps_per_epoch)
    leaves = tree_of(chain(hook)).leaves()
    rows = tuple(_make_row(leaf.hook, all_of(leaf.place.triggers), lengths) for leaf in leaves)
    return Preview(rows, max_steps)


def steps_so_far(trigger: Trigger, state: State) -> Schedule | None:
    """The schedule that the trigger has followed in the run that has reached `state`.

    Returns None if the trigger alone does not tell, or if it also fires at the start of a run.
    """
    epoch_length = state.steps_per_epoch
    if epoch_length and state.step != state.epoch * epoch_length + state.epoch_step:
        epoch_length = None  # The epochs have not all had this length.
    run_length = 0 if state.max_counts else state.max_steps  # With a budget, steps do not tell.
    lengths = RunLengths(run_length or 0, epoch_length)
    if trigger.named_events & START or _unknowns(trigger, lengths):
        return None
    return _Planner(Event.STEP, lengths, unknown_fires=False).holds(trigger)


def _unknowns(trigger: Trigger, lengths: RunLengths) -> list[str]:
    """What the trigger depends on that only a run can tell, in words and without repeats."""
    planned = [planned_steps(atom, lengths) for atom in trigger.atoms()]
    return list(dict.fromkeys(words for words in planned if isinstance(words, str)))


def _make_row(hook: Hook, trigger: Trigger, lengths: RunLengths) -> Row:
    max_steps = lengths.run
    unknowns = _unknowns(trigger, lengths)
    certain = _Firings(trigger, lengths, unknown_fires=False)
    possible = _Firings(trigger, lengths, unknown_fires=True) if unknowns else certain

    horizon = min(certain.horizon, possible.horizon)
    if horizon < max_steps:
        unknowns.append(f"steps after {horizon:,}, which were not asked")
    count = certain.count_up_to(max_steps)
    all_known = horizon >= max_steps and count == possible.count_up_to(max_steps)
    first_is_known = all_known or certain.nth(1) == possible.nth(1)
    return Row(
        hook=describe(hook),
        trigger=repr(trigger) or "every step",
        count=count if all_known else None,
        first=certain.nth(1) if first_is_known else None,
        last=certain.nth(count) if all_known else None,
        depends_on="" if all_known else " and ".join(unknowns),
        timeline=_timeline(certain, possible, max_steps),
    )


def _timeline(certain: _Firings, possible: _Firings, max_steps: int) -> str:
    timeline = ""
    after = -1  # The first slice includes the start, which is step 0.
    for column in range(1, _TIMELINE_WIDTH + 1):
        until = max_steps * column // _TIMELINE_WIDTH
        if certain.any_between(after, until):
            timeline += "|"
        elif until > possible.horizon or possible.any_between(after, until):
            timeline += "?"
        else:
            timeline += "."
        after = until
    return timeline


class _Firings:
    """When a trigger fires in a whole run. The start counts as step 0, the end as the last step.

    With `unknown_fires`, these are the steps at which it possibly fires, and else the certain ones.
    """

    def __init__(self, trigger: Trigger, lengths: RunLengths, unknown_fires: bool) -> None:
        def planner(event: Event) -> _Planner:
            return _Planner(event, lengths, unknown_fires)

        schedule = planner(Event.STEP).holds(trigger)
        fires_at_end = lengths.run in planner(Event.END).wakes(trigger)
        if fires_at_end:
            schedule = Union((schedule, At(lengths.run)))
        # A schedule cannot hold step 0. For the start it has all steps or none, so ask about any.
        fires_at_start = 1 in planner(Event.FRESH_START).wakes(trigger)
        self.listed = [0] if fires_at_start else []  # The steps that `terms` lacks.
        self.horizon = lengths.run  # Nothing is known about the steps after this one.
        try:
            self.terms = schedules.as_ranges(schedule, 0, lengths.run)
        except schedules.TooIrregular:
            self.terms = Counter()
            self._list_one_by_one(schedule)

    def _list_one_by_one(self, schedule: Schedule) -> None:
        for checks, step in enumerate(schedules.candidates(schedule, 0, self.horizon)):
            if checks == schedules.MAX_CHECKS:
                self.horizon = step - 1
                return
            if step in schedule:
                self.listed.append(step)

    def count_up_to(self, step: int) -> int:
        return schedules.count_up_to(self.terms, step) + bisect.bisect_right(self.listed, step)

    def any_between(self, after: int, until: int) -> bool:
        return self.count_up_to(until) > self.count_up_to(after)

    def nth(self, n: int) -> int | None:
        """The step of the n-th firing, counting from 1. None if there is no such firing."""
        if not 1 <= n <= self.count_up_to(self.horizon):
            return None
        return schedules.first_true(lambda step: self.count_up_to(step) >= n, 0, self.horizon)


class _Planner(NamedTuple):
    """A trigger's `holds` and `wakes` for one event, as the steps at which they are true."""

    event: Event
    lengths: RunLengths
    unknown_fires: bool  # What to assume of an atom that only a run can evaluate.

    def holds(self, trigger: Trigger) -> Schedule:
        if isinstance(trigger, combinators.AnyOf):
            return Union(tuple(map(self.holds, trigger.merged_parts)))
        if isinstance(trigger, combinators.AllOf):
            return Intersection((_ALWAYS, *map(self.holds, trigger.parts)))
        if isinstance(trigger, combinators.Negation):
            # `~a` is certain where `a` is not even possible, and possible where it is not certain.
            opposite = self._replace(unknown_fires=not self.unknown_fires)
            return Complement(opposite.holds(trigger.part))
        if self.event in trigger.named_events:
            return _ALWAYS
        if self.event is Event.FRESH_START and not isinstance(trigger, combinators.When):
            return _NEVER  # Before the first step, only a predicate can be true.
        planned = planned_steps(trigger, self.lengths)
        if isinstance(planned, Schedule):
            return planned
        return _ALWAYS if self.unknown_fires else _NEVER

    def wakes(self, trigger: Trigger) -> Schedule:
        if self.event not in trigger.named_events:
            return _NEVER
        if not isinstance(trigger, combinators.Junction):
            return self.holds(trigger)
        by_any_part = Union(tuple(map(self.wakes, trigger.parts)))
        return Intersection((by_any_part, self.holds(trigger)))


def planned_steps(atom: Trigger, lengths: RunLengths) -> Schedule | str:
    """A single trigger's steps, or else in words what they depend on."""
    match atom:
        case combinators.OnSchedule():
            return atom.schedule
        case combinators.AtEvent():
            return _NEVER
        case combinators.EveryEpoch():
            return Every(atom.n * lengths.epoch) if lengths.epoch else "steps_per_epoch"
        case combinators.OnFraction():
            length = lengths.run if atom.of == "run" else lengths.epoch
            return _steps_of_fractions(atom, length) if length else "steps_per_epoch"
        case combinators.OnCount():
            return f"the count of {atom.of}"
        case combinators.EverySeconds():
            return "the clock"
    return "the state"


def _steps_of_fractions(atom: combinators.OnFraction, length: int) -> Schedule:
    """The trigger's steps, where the whole run or epoch has `length` steps."""
    steps = [math.ceil(fraction * length) for fraction in atom.fractions]
    if atom.kind == "at" or steps[-1] == 0:
        return At(step for step in steps if step > 0)
    if atom.kind == "every":
        return _Multiples(atom.fractions[0] * length)
    first, last = steps
    return Between(max(first, 1), last)


@attrs.frozen
class _Multiples(Schedule):
    """The steps that reach or pass a multiple of `period`: for 5/2, these are 3, 5, 8, 10, ..."""

    period: Fraction

    def __contains__(self, step: int) -> bool:
        return step >= 1 and self.next_check(step - 1) == step

    def next_check(self, step: int) -> int:
        periods_passed = max(step, 0) // self.period
        return math.ceil((periods_passed + 1) * self.period)
