"""How fast a run goes, and where its time goes: `throughput`, `eta`, `profile` and `time_report`.

`throughput` and `eta` take the time from `state.timing` and keep what they remember in
`state.memory`. So they carry on after a resume, and a test needs no clock.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from fnhooks.combinators import declare
from fnhooks.engine import arguments, ranks
from fnhooks.engine.formatting import format_duration
from fnhooks.engine.messages import printable
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import HookSpec, factory, no_op
from fnhooks.schedules import At, Schedule, Steps
from fnhooks.state import Hook, State, count_totals, expected_steps
from fnhooks.wrappers import rng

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


@factory
def profile(folder: arguments.PathLike, *, steps: Steps | Schedule) -> Hook:
    """Write a `torch.profiler` trace for each stretch of consecutive steps in `steps`.

    `profile` records the steps that you pass it, even under a trigger.

    Args:
        folder: A local folder for the traces.
        steps: One step, several, or a `Schedule`.

    Examples:
        >>> hook = profile("traces", steps=range(3, 6))
        >>> _ = fh.fit(fh.State(), range(9), lambda state, batch: None, hook)
        >>> os.listdir("traces")
        ['steps-3-5.rank-0.pt.trace.json']
    """
    path = arguments.path("folder", folder)
    schedule = steps if isinstance(steps, Schedule) else At(steps)

    def open(scope: Scope) -> Iterator[Hook]:
        path.mkdir(parents=True, exist_ok=True)
        tracer = _Tracer(scope, path, schedule)
        scope.on_start(tracer.prepare_next_step)
        scope.on_step(tracer.prepare_next_step)
        try:
            yield no_op
        finally:
            tracer.stop(scope.state)

    return declare(managed(open), stops=False)


class _Tracer:
    """Starts and stops the profiler between steps, so that a trace holds whole steps."""

    def __init__(self, scope: Scope, folder: Path, schedule: Schedule) -> None:
        self._scope = scope
        self._folder = folder
        self._schedule = schedule
        self._profiler: Any = None  # None unless a trace is being recorded.
        self._first_step = 0  # The first step of that trace.

    def prepare_next_step(self, state: State, step_metrics: object = None) -> None:
        should_trace = state.step + 1 in self._schedule
        is_tracing = self._profiler is not None
        if should_trace != is_tracing:
            # Last of all, since this step's hooks and deferred work belong to this step.
            self._scope.defer(self._toggle, last=True)

    def _toggle(self, state: State) -> None:
        if self._profiler is not None:
            self.stop(state)
        elif state.stop_reason is None:
            self._profiler = _make_profiler()
            self._first_step = state.step + 1
            self._profiler.start()

    def stop(self, state: State) -> None:
        """Stop the profiler if it is running, and write its trace if that holds a step."""
        profiler = self._profiler
        if profiler is None:
            return
        self._profiler = None
        profiler.stop()
        if state.step >= self._first_step:
            name = f"steps-{self._first_step}-{state.step}.rank-{ranks.world().rank}.pt.trace.json"
            profiler.export_chrome_trace(str(self._folder / name))


def _make_profiler() -> Any:
    # By default the profiler would trace, and so initialise, a GPU that the run does not use.
    devices_in_use = {"CPU"} | {name.upper() for name in rng.accelerators()}
    supported = torch.profiler.supported_activities()  # type: ignore[no-untyped-call]
    activities = [activity for activity in supported if activity.name in devices_in_use]
    return torch.profiler.profile(activities=activities, record_shapes=True)


def _print_report(seconds: Mapping[str, float]) -> None:
    """Print the largest share first."""
    total = sum(seconds.values()) or 1.0
    for name, share in Counter(seconds).most_common():
        with contextlib.suppress(OSError):  # A full disk or a closed pipe must not fail the run.
            print(f"{share / total:6.1%}  {format_duration(share):>8}  {printable(name)}")


@factory
def time_report(report: Callable[[Mapping[str, float]], object] = _print_report) -> Hook:
    """When the run closes, report the seconds that it spent on data, steps and each hook.

    Args:
        report: `report(seconds by name)`. By default it prints a table.

    Examples:
        >>> hook = fh.chain(time_report(lambda seconds: print(list(seconds))), fh.fail_on_nan())
        >>> _ = fh.fit(fh.State(), [0.5], lambda state, loss: loss, hook)
        ['data', 'step', 'time_report(<lambda>)', 'fail_on_nan()']
    """
    arguments.function("report", report, "seconds by name")

    def open(scope: Scope) -> Iterator[Hook]:
        seconds = defaultdict(float, data=0.0, step=0.0)
        seconds_in_hooks = 0.0

        def call_timed(name: str, call: Callable[..., Any], *args: Any) -> Any:
            nonlocal seconds_in_hooks
            start = scope.clock()
            in_hooks_before = seconds_in_hooks
            try:
                return call(*args)
            finally:
                # A wrapper calls its hook, whose time is counted under that hook's name.
                in_inner_hooks = seconds_in_hooks - in_hooks_before
                own_seconds = scope.clock() - start - in_inner_hooks
                seconds[name] += own_seconds
                seconds_in_hooks += own_seconds

        def add_step(state: State, step_metrics: object) -> None:
            seconds["data"] += state.timing.data_seconds
            seconds["step"] += state.timing.step_seconds

        scope.wrap_hooks(
            lambda name, call: functools.partial(call_timed, name, call), callbacks=True
        )
        scope.on_step(add_step)
        yield no_op
        if scope.is_main:
            report(dict(seconds))

    return declare(managed(open), stops=False)
