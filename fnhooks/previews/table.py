"""`preview`: when each hook will run, worked out from the triggers alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple, SupportsInt

import attrs

from fnhooks.base import arguments
from fnhooks.combinators import (
    Both,
    Combined,
    Edge,
    Either,
    EveryEpoch,
    EverySeconds,
    Not,
    On,
    OnceReached,
    Trigger,
    When,
    chain,
)
from fnhooks.previews import counting
from fnhooks.schedules import At, Between, Every, Intersection, Schedule, Union
from fnhooks.state import Hook
from fnhooks.tree.declared import describe
from fnhooks.tree.plan import Moment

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
            table.append(
                (_clipped(row.hook), _clipped(row.trigger), fires, first, last, row.timeline, note)
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join(map("{:{}{}}".format, line, "<<>>><<", widths)).rstrip() for line in table
        )


def _clipped(text: str) -> str:
    return text if len(text) <= 36 else text[:33] + "..."


def preview(
    hook: Hook, max_steps: SupportsInt, *, steps_per_epoch: SupportsInt | None = None
) -> Preview:
    """When each hook would run in a fresh run of `max_steps`. No hook or predicate is called.

    >>> hook = fh.chain((fh.every(400) | fh.at_end)(fh.checkpoint("a")), fh.at(5000)(fh.eta()))
    >>> preview(hook, 1000)
    hook             trigger              fires  first   last  0 to 1,000
    checkpoint('a')  every(400) | at_end      3    400  1,000  .........|.........|...|
    eta()            at(5000)             NEVER                ........................
    """
    end = arguments.whole("max_steps", max_steps)
    epoch = None if steps_per_epoch is None else arguments.whole("steps_per_epoch", steps_per_epoch)
    return Preview(tuple(_row(*position, end, epoch) for position in _positions(chain(hook))), end)


def _positions(
    hook: Hook, above: tuple[Trigger, ...] = ()
) -> Iterator[tuple[Hook, tuple[Trigger, ...]]]:
    if not isinstance(hook, Combined):
        yield hook, above
        return
    for inner in hook.hooks:
        yield from _positions(inner, above if hook.trigger is None else (*above, hook.trigger))


def _row(hook: Hook, above: tuple[Trigger, ...], end: int, epoch: int | None) -> Row:
    trigger = above[0] if len(above) == 1 else Both(above)
    causes = {
        When: "the state",
        EverySeconds: "the clock",
        EveryEpoch: None if epoch else "steps_per_epoch",
    }
    unknown = dict.fromkeys(filter(None, (causes.get(type(atom)) for atom in trigger.atoms())))
    sure = _Firings(trigger, end, epoch, maybe=False)
    possible = _Firings(trigger, end, epoch, maybe=True) if unknown else sure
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

    def __init__(self, trigger: Trigger, end: int, epoch: int | None, maybe: bool) -> None:
        self.end, self.epoch = end, epoch
        schedule = self._holds(trigger, Moment.STEP, maybe)
        if end in self._woken(trigger, Moment.END, maybe):
            schedule |= At(end)
        self.at_zero = 1 in self._woken(trigger, Moment.FRESH, maybe)
        self.steps = counting.tally(schedule, end)

    def up_to(self, step: int) -> int:
        return self.at_zero + self.steps.up_to(step) if step >= 0 else 0

    def first(self) -> int | None:
        return 0 if self.at_zero else self.steps.nth(1) if self.up_to(self.end) else None

    def last(self) -> int | None:
        count = self.steps.up_to(self.end)
        return self.steps.nth(count) if count else self.first()

    def _holds(self, trigger: Trigger, moment: Moment, maybe: bool) -> Schedule:
        """Where it is true when asked as usual. At the start, that is always or never."""
        if isinstance(trigger, Not):
            return ~self._holds(trigger.part, moment, not maybe)
        if isinstance(trigger, Both | Either):
            listed = trigger.merged if isinstance(trigger, Either) else trigger.parts
            parts = tuple(self._holds(part, moment, maybe) for part in listed)
            return Union(parts) if isinstance(trigger, Either) else Intersection((_ALWAYS, *parts))
        if isinstance(trigger, Edge) or (moment is Moment.FRESH and not isinstance(trigger, When)):
            return _ALWAYS if trigger.wakes & moment else _NEVER
        if isinstance(trigger, On):
            return trigger.schedule
        if isinstance(trigger, OnceReached):
            return At(trigger.k)
        if isinstance(trigger, EveryEpoch) and self.epoch:
            return Every(trigger.n * self.epoch)
        return _ALWAYS if maybe else _NEVER

    def _woken(self, trigger: Trigger, moment: Moment, maybe: bool) -> Schedule:
        if not isinstance(trigger, Both | Either):
            return self._holds(trigger, moment, maybe) if trigger.wakes & moment else _NEVER
        woken = Union(tuple(self._woken(part, moment, maybe) for part in trigger.parts))
        return woken & self._holds(trigger, moment, maybe)
