"""How fast a run goes, and how long it has left. Both are pure functions of `state.timing`."""

from __future__ import annotations

import itertools
import statistics
from typing import Literal

from fnhooks.base import arguments
from fnhooks.combinators import declare
from fnhooks.state import Hook, State
from fnhooks.tree.conditions import count_totals
from fnhooks.tree.spec import HookSpec, factory

_STRETCHES = 32  # The window is cut into about so many, which bounds the cost of a call.


def _names(name: str | None, kind: str) -> tuple[str, str]:
    """The memory key, and the prefix of the metrics."""
    return (kind, "") if name is None else (f"{kind}:{arguments.text('name', name)}", f"{name}/")


@factory
def throughput(
    *, samples_per_step: float | None = None, name: str | None = None, of: str | None = None
) -> Hook:
    """Record `steps_per_second` since this hook last ran.

    Args:
        samples_per_step: Also record `samples_per_second`.
        name: A prefix for the metrics, which tells two of these hooks apart.
        of: The name of a `count`. Also record `<of>_per_second`, such as `tokens_per_second`.

    Examples:
        >>> state = fh.State(step=10, timing=fh.Timing(elapsed=20.0))
        >>> throughput(samples_per_step=64)(state, 10)[0].metrics
        {'steps_per_second': 0.5, 'samples_per_second': 32.0}
    """
    if samples_per_step is not None:
        samples_per_step = arguments.positive("samples_per_step", samples_per_step)
    key, prefix = _names(
        name, "throughput" if of is None else f"throughput of {arguments.text('of', of)}"
    )

    def hook(state: State, step: int) -> tuple[State, bool]:
        last_step, then, *counted = state.memory.get(key, (0, 0.0, 0))
        if step <= last_step or (seconds := state.timing.elapsed - then) <= 0:
            return state, False
        rates = {f"{prefix}steps_per_second": (step - last_step) / seconds}
        if samples_per_step:
            rates[f"{prefix}samples_per_second"] = samples_per_step * (step - last_step) / seconds
        now: tuple[float, ...] = step, state.timing.elapsed
        if of:
            now += (total := count_totals(state, of)[1],)
            rates[f"{prefix}{of}_per_second"] = (total - counted[0]) / seconds
        return state.record(rates).remember(key, now), False

    return HookSpec(hook, hook, key=key, stops=False, needs_count=of)


@factory
def eta(
    *,
    window: int = 1000,
    average: Literal["median", "mean"] = "median",
    until: int | None = None,
    name: str | None = None,
) -> Hook:
    """Record `eta_seconds`, the time that is left, if the run's length is known.

    Args:
        window: Over how many recent steps the pace is taken. Hooks count by their mean over the
            run.
        average: `"median"`, which overlooks a stall, or `"mean"`.
        until: Also record `eta_until_seconds`, the time to this step.
        name: A prefix for the metrics, which tells two of these hooks apart.

    Examples:
        >>> state = fh.State(step=910, max_steps=1000, timing=fh.Timing(elapsed=1820.0))
        >>> eta(until=950)(state, 910)[0].metrics
        {'eta_seconds': 180.0, 'eta_until_seconds': 80.0}
    """
    window = arguments.whole("window", window)
    arguments.one_of("average", average, ("median", "mean"))
    until = None if until is None else arguments.whole("until", until)
    key, prefix = _names(name, "eta")

    def hook(state: State, step: int) -> tuple[State, bool]:
        timing = state.timing
        if step < 1 or timing.elapsed <= 0:
            return state, False
        # Marks of (step, seconds outside hooks). A median would overlook a rare, slow hook,
        # so hooks count by their mean over the whole run.
        marks = [mark for mark in state.memory.get(key, [(0, 0.0)]) if mark[0] < step]
        if len(marks) > 1 and marks[-1][0] - marks[-2][0] < min(window, step) / _STRETCHES:
            marks.pop()
        marks.append((step, timing.elapsed - timing.hook_seconds))
        while marks[1][0] <= step - window:
            del marks[0]
        stretches = itertools.pairwise(marks) if average == "median" else [(marks[0], marks[-1])]
        paces = ((t1 - t0) / (s1 - s0) for (s0, t0), (s1, t1) in stretches)
        pace = statistics.median(paces) + timing.hook_seconds / step
        ends = {f"{prefix}eta_seconds": state.max_steps, f"{prefix}eta_until_seconds": until}
        left = {k: max(0.0, (end - step) * pace) for k, end in ends.items() if end is not None}
        return state.record(left).remember(key, marks), False

    return declare(hook, key=key, stops=False)
