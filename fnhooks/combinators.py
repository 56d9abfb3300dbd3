"""The public functions that say when hooks run, and that make and join hooks.

    chain(
        every(100)(evaluate(validate), save_best("run", "val/loss", mode="min")),
        (every_epoch() | at_end)(checkpoint("run")),
    )

Each function checks its arguments, and returns an immutable value from `tree/`. Nothing runs until
that value is given to `fit`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, SupportsInt

import attrs

from fnhooks.engine import arguments, conditions, fractions
from fnhooks.engine.events import EVERY_EVENT, NO_EVENT, START, Event
from fnhooks.engine.messages import describe
from fnhooks.engine.spec import factory, spec_of
from fnhooks.engine.triggers import HookGroup, Trigger, check_is_hook, flatten_chains
from fnhooks.schedules import (
    MAX_LISTED_STEPS,
    At,
    Between,
    Every,
    Schedule,
    Steps,
    format_steps,
    ordered_steps,
)
from fnhooks.state import Hook, Predicate, State


def chain(*hooks: Hook) -> Hook:
    """Join hooks into one. All run, in order, and the run stops afterwards if any asked to.

    Args:
        *hooks: The hooks. With none, the result does nothing.

    Examples:
        >>> chain(chain(fh.fail_on_nan()), chain(), fh.progress_bar())
        chain(fail_on_nan(), progress_bar())
    """
    return HookGroup(None, flatten_chains(hooks))


def main_process(*hooks: Hook) -> Hook:
    """Open and run hooks on rank 0 only. With one process it changes nothing.

    Args:
        *hooks: Any but `checkpoint`, `roll_back`, `count` and those that run a sharded model.

    Examples:
        >>> fired(lambda hook: main_process(every(2)(hook)), steps=4)
        [2, 4]
    """
    return HookGroup(None, flatten_chains(hooks), main_only=True)


def on(schedule: Schedule, *, of: str | None = None) -> Trigger:
    """Fire after the steps of any schedule.

    Args:
        schedule: A built-in `Schedule`, or your own.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more members.

    Examples:
        >>> fired(on(fh.Logarithmic(2, 8)), steps=24)
        [2, 4, 8, 16, 24]
    """
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be an instance of Schedule, got {schedule!r}")
    return _on_schedule(schedule, f"on({describe(schedule)})", of)


def _on_schedule(schedule: Schedule, text: str, of: str | None, **events: Any) -> Trigger:
    """The trigger for a schedule of steps, or with `of`, for one of a count's totals."""
    if of is None:
        return conditions.OnSchedule(schedule, text, **events)
    return conditions.CountPasses(arguments.text("of", of), text, schedule, **events)


def _on_fractions_of_run(
    kind: fractions.Kind, values: list[Any], text: str, make_on_count: Callable[[], Trigger]
) -> Trigger:
    """The trigger for `of="run"`. `make_on_count` makes what it means if a count has that name."""
    exact = tuple(fractions.exact_fraction(f"each number of {kind}", value) for value in values)
    if kind == "between" and exact[0] > exact[1]:
        raise ValueError(f"last must be at least first, got between({text})")
    if kind == "every":
        arguments.positive("n", float(exact[0]))
    named_events = Event.FRESH_START if kind == "at" and 0 in exact else NO_EVENT
    are_whole = not any(fractions.is_fraction(value) for value in values)
    on_count = make_on_count() if are_whole else None
    text = f"{kind}({text}, of='run')"
    return fractions.OnFraction(kind, exact, "run", on_count, text, named_events=named_events)


def every(n: SupportsInt, *, of: str | None = None) -> Trigger:
    """Fire after steps n, 2n, 3n, ... of the run. No epoch or resume shifts them.

    Args:
        n: The period.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more multiples of n. With
            `"run"`, n is a fraction of the run, unless a `count` has that name.

    Examples:
        >>> fired(every(4), steps=10), fired(every(0.25, of="run"), steps=10)
        ([4, 8], [3, 5, 8, 10])
    """
    if fractions.are_fractions_of_run(of, [n]):
        return _on_fractions_of_run("every", [n], str(n), lambda: _every(n, of))
    return _every(n, of)


def _every(n: SupportsInt, of: str | None) -> Trigger:
    schedule = Every(n)
    return _on_schedule(schedule, f"every({schedule.n})", of)


def at(steps: Steps, *, of: str | None = None) -> Trigger:
    """Fire after these steps.

    Args:
        steps: One step, a `range`, or any iterable of at most 1,000,000. Step 0 is before the first
            step of a fresh run.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more of them. With `"run"`, they are
            fractions of the run, as for `every`.

    Examples:
        >>> fired(at([3, 0]), steps=10)
        [0, 3]
    """
    if of != "run" or isinstance(steps, range):
        return _at(steps, of)
    if isinstance(steps, Iterable) and arguments.as_scalar(steps) is None:
        values: list[Any] = list(itertools.islice(steps, MAX_LISTED_STEPS + 1))
        text = describe(values)
    else:
        values = [steps]
        text = describe(steps)
    if values and fractions.are_fractions_of_run(of, values):
        return _on_fractions_of_run("at", values, text, lambda: _at(values, of))
    return _at(values, of)


def _at(steps: Steps, of: str | None) -> Trigger:
    listed = ordered_steps(steps, minimum=0)
    text = f"at({format_steps(listed)})"
    if not listed or listed[0] > 0:
        return _on_schedule(At(listed), text, of)
    # A schedule cannot hold step 0, which is the event of a fresh start.
    later = listed[1:]
    possible_events = EVERY_EVENT if later else Event.FRESH_START
    return _on_schedule(
        At(later), text, of, possible_events=possible_events, named_events=Event.FRESH_START
    )


def between(
    first: SupportsInt, last: SupportsInt | None = None, *, of: str | None = None
) -> Trigger:
    """Fire after each step in a range.

    Args:
        first: The first step.
        last: The last step, which is included. By default there is none.
        of: The name of a `count`, to fire while its total is in the range. With `"run"`, both
            ends are fractions of the run, as for `every`.

    Examples:
        >>> fired(between(3, 5), steps=10)
        [3, 4, 5]
    """
    if of is None:
        schedule = Between(first, last)
        return conditions.OnSchedule(schedule, repr(schedule).lower())
    ends = [first, 1 if last is None else last]
    text = str(first) if last is None else f"{first}, {last}"
    if fractions.are_fractions_of_run(of, ends):
        return _on_fractions_of_run("between", ends, text, lambda: _count_within(first, last, of))
    return _count_within(first, last, of)


def _count_within(first: SupportsInt, last: SupportsInt | None, of: str) -> Trigger:
    low = arguments.integer("first", first, minimum=0)
    high = math.inf if last is None else arguments.integer("last", last, low)
    text = f"between({low})" if last is None else f"between({low}, {high})"
    return conditions.CountWithin(arguments.text("of", of), text, low, high)


def when(predicate: Predicate) -> Trigger:
    """Fire after each step at which a test is true.

    Args:
        predicate: `predicate(state, step)`. Above a hook that needs all ranks, it fires on all of
            them if it is true on any.

    Examples:
        >>> fired(when(lambda state, step: step > 8), steps=10)
        [9, 10]
    """
    arguments.function("predicate", predicate, "state, step")
    if isinstance(predicate, Trigger):
        raise TypeError(f"predicate must be a function, got {predicate!r}; use it without when()")
    return conditions.When(predicate)


def every_epoch(n: SupportsInt = 1) -> Trigger:
    """Fire at the step that took the last batch of an epoch.

    On data with no length, it fetches one batch ahead to know that.

    Args:
        n: Only for every n-th epoch. A share such as 0.5 fires at each step that reaches or passes
            a multiple of it, and needs data with a length.

    Examples:
        >>> fired(every_epoch(), steps=10, batches=5), fired(every_epoch(0.5), steps=10, batches=5)
        ([5, 10], [3, 5, 8, 10])
    """
    event = Event.LATE_EPOCH_END
    if not fractions.is_fraction(n):
        return conditions.EveryEpoch(arguments.integer("n", n), named_events=event)
    fraction = fractions.exact_fraction("n", n, most=math.inf)
    arguments.positive("n", float(fraction))
    text = f"every_epoch({n})"
    return fractions.OnFraction("every", (fraction,), "epoch", None, text, named_events=event)


def every_seconds(s: float) -> Trigger:
    """Fire when so much time has passed since the hooks beneath it last finished.

    Args:
        s: Seconds of `timing.elapsed`, which goes on across resumes. Rank 0's clock decides.

    Examples:
        >>> fired(every_seconds(3600), steps=10)
        []
    """
    return conditions.EverySeconds(arguments.positive("s", s))


def once_reached(k: SupportsInt) -> Trigger:
    """Fire after one step, and again on a resume at or past it, before the weights are loaded.

    It is for changes that no `state_dict` holds: unfreezing layers, or adding a parameter group. On
    a resume, what the hooks record, defer or ask for is dropped.

    Args:
        k: The step.

    Examples:
        >>> fired(once_reached(3), steps=10)
        [3]
    """
    k = arguments.integer("k", k)
    return conditions.OnceReached(At(k), f"once_reached({k})", k, named_events=Event.BEFORE_LOAD)


at_start: Trigger = conditions.AtEvent("at_start", possible_events=START, named_events=START)
"""Fires when a run begins, fresh or resumed."""
at_end: Trigger = conditions.AtEvent("at_end", possible_events=Event.END, named_events=Event.END)
"""Fires when a run has ended, but not on a pause or an error."""


@factory
def tap(fn: Callable[[State, int], object]) -> Hook:
    """Make a hook of a function that only looks.

    Args:
        fn: `fn(state, step)`. What it returns is ignored.

    Examples:
        >>> state, stop = tap(lambda state, step: print("step", step))(fh.State(), 7)
        step 7
    """
    arguments.function("fn", fn, "state, step")

    def hook(state: State, step: int) -> tuple[State, bool]:
        fn(state, step)
        return state, False

    return declare(hook, stops=False)


@factory
def stop_if(predicate: Predicate, reason: str | None = None) -> Hook:
    """Make a hook that ends the run when a test is true.

    Args:
        predicate: `predicate(state, step)`.
        reason: What `state.stop_reason` then says.

    Examples:
        >>> hook = stop_if(lambda state, step: state.metrics["loss"] < 1, "good enough")
        >>> state = fh.fit(fh.State(), [2.0, 0.5, 0.1], lambda state, batch: batch, hook)
        >>> state.step, state.stop_reason
        (2, 'good enough')
    """
    arguments.function("predicate", predicate, "state, step")
    why = f"stop_if({describe(predicate)})" if reason is None else arguments.text("reason", reason)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if predicate(state, step):
            return state.evolve(stop_reason=why), True
        return state, False

    return declare(hook)


def declare(
    hook: Hook, *, key: str | None = None, together: bool = False, stops: bool = True
) -> Hook:
    """Tell a run what it must know of a hook. Most hooks work without this.

    Args:
        hook: One hook, not a combined one.
        key: The memory key that it uses. A run refuses two different hooks with one key.
        together: All ranks must run it at the same steps, and they stop alike. A hook that calls
            `gather` needs this.
        stops: `False` promises that it never stops a run, so ranks need not agree after it.

    Examples:
        >>> def count(state, step):
        ...     return state.remember("count", state.memory.get("count", 0) + 1), False
        >>> fh.fit(fh.State(), "abc", lambda s, batch: None, declare(count, key="count")).memory
        {'count': 3}
    """
    check_is_hook(hook)
    if isinstance(hook, HookGroup):
        raise TypeError(f"hook must be a single hook, got the combined hook {hook!r}")
    spec = spec_of(hook)
    return attrs.evolve(
        spec,
        key=spec.key if key is None else arguments.text("key", key),
        together=arguments.flag("together", together) or spec.together,
        stops=arguments.flag("stops", stops) and spec.stops,
    )
