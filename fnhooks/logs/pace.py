"""The `throughput` and `eta` hooks: how fast a run goes, and how long it has left.

Both take the time from `state.timing` and keep what they remember in `state.memory`. So they carry
on after a resume, and a test needs no clock.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import Literal, TypeAlias

from fnhooks.combinators import declare
from fnhooks.engine import arguments
from fnhooks.engine.conditions import count_totals
from fnhooks.engine.spec import HookSpec, factory
from fnhooks.state import Hook, State, expected_steps

# A step, and the seconds spent outside hooks up to it. Checkpoints store these as plain tuples.
_Sample: TypeAlias = tuple[int, float]
_SAMPLES_PER_WINDOW = 32  # `eta` keeps about so many, which bounds the cost of a call.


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
    kind = "throughput" if of is None else f"throughput of {arguments.text('of', of)}"
    key = _memory_key(kind, name)
    prefix = _metric_prefix(name)

    def hook(state: State, step: int) -> tuple[State, bool]:
        # The memory is the step and the elapsed time of the last call, and with `of` the count.
        last_step, last_elapsed, *last_count = state.memory.get(key, (0, 0.0, 0))
        steps = step - last_step
        seconds = state.timing.elapsed - last_elapsed
        if steps <= 0 or seconds <= 0:
            return state, False
        rates = {f"{prefix}steps_per_second": steps / seconds}
        if samples_per_step:
            rates[f"{prefix}samples_per_second"] = samples_per_step * steps / seconds
        memory: tuple[float, ...] = (step, state.timing.elapsed)
        if of:
            _, count = count_totals(state, of)
            rates[f"{prefix}{of}_per_second"] = (count - last_count[0]) / seconds
            memory = (*memory, count)
        return state.record(rates).remember(key, memory), False

    return HookSpec(hook, hook, key=key, stops=False, needs_count=of)


@factory
def eta(
    *,
    window: int = 1000,
    average: Literal["median", "mean"] = "median",
    until: int | None = None,
    name: str | None = None,
) -> Hook:
    """Record `eta_seconds`, the time that is left, if the run's length or budget is known.

    Args:
        window: The number of recent steps over which the time per step is measured. The time in
            hooks is not part of that: its mean over the whole run is added.
        average: `"median"`, which overlooks a stall, or `"mean"`.
        until: Also record `eta_until_seconds`, the time to this step.
        name: A prefix for the metrics, which tells two of these hooks apart.

    Examples:
        >>> state = fh.State(step=910, max_steps=1000, timing=fh.Timing(elapsed=1820.0))
        >>> eta(until=950)(state, 910)[0].metrics
        {'eta_seconds': 180.0, 'eta_until_seconds': 80.0}
    """
    window = arguments.integer("window", window)
    arguments.one_of("average", average, ("median", "mean"))
    if until is not None:
        until = arguments.integer("until", until)
    key = _memory_key("eta", name)
    prefix = _metric_prefix(name)

    def hook(state: State, step: int) -> tuple[State, bool]:
        timing = state.timing
        if step < 1 or timing.elapsed <= 0:
            return state, False
        samples = state.memory.get(key, [(0, 0.0)])
        samples = _add_sample(samples, step, timing.elapsed - timing.hook_seconds, window)
        # A median would overlook a rare, slow hook, so hooks count by their mean over the run.
        seconds_per_step = _seconds_per_step(samples, average) + timing.hook_seconds / step
        estimates = {}
        last_steps = {"eta_seconds": expected_steps(state), "eta_until_seconds": until}
        for metric, last_step in last_steps.items():
            if last_step is not None:
                estimates[prefix + metric] = max(0.0, (last_step - step) * seconds_per_step)
        return state.record(estimates).remember(key, samples), False

    return declare(hook, key=key, stops=False)


def _add_sample(
    earlier: Sequence[_Sample], step: int, seconds: float, window: int
) -> list[_Sample]:
    """The samples with one for this step, thinned out, and reaching just over `window` steps."""
    samples = [sample for sample in earlier if sample[0] < step]
    if len(samples) > 1:
        last_step, _ = samples[-1]
        step_before, _ = samples[-2]
        min_spacing = min(window, step) / _SAMPLES_PER_WINDOW
        if last_step - step_before < min_spacing:
            samples.pop()
    samples.append((step, seconds))
    # The oldest sample can go once the next one reaches back to the start of the window.
    window_start = step - window
    while samples[1][0] <= window_start:
        del samples[0]
    return samples


def _seconds_per_step(samples: list[_Sample], average: str) -> float:
    if average == "mean":
        return _slope(samples[0], samples[-1])
    return statistics.median(_slope(first, last) for first, last in itertools.pairwise(samples))


def _slope(first: _Sample, last: _Sample) -> float:
    first_step, first_seconds = first
    last_step, last_seconds = last
    return (last_seconds - first_seconds) / (last_step - first_step)


def _memory_key(kind: str, name: str | None) -> str:
    if name is None:
        return kind
    return f"{kind}:{arguments.text('name', name)}"


def _metric_prefix(name: str | None) -> str:
    return "" if name is None else f"{name}/"
