"""Where the time goes: `profile` traces some steps, and `time_report` sums up the whole run."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fnhooks.combinators import declare
from fnhooks.engine import arguments, ranks
from fnhooks.engine.formatting import format_duration
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import factory, no_op
from fnhooks.schedules import At, Schedule, Steps
from fnhooks.state import Hook, State
from fnhooks.wrappers import rng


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
    """Print the largest share first. Pickled hooks refer to this function by its name."""
    total = sum(seconds.values()) or 1.0
    for name in sorted(seconds, key=lambda name: seconds[name], reverse=True):
        with contextlib.suppress(OSError):  # A full disk or a closed pipe must not fail the run.
            print(f"{seconds[name] / total:6.1%}  {format_duration(seconds[name]):>8}  {name}")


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

        def with_timer(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
            return functools.partial(call_timed, name, call)

        def add_step(state: State, step_metrics: object) -> None:
            seconds["data"] += state.timing.data_seconds
            seconds["step"] += state.timing.step_seconds

        scope.wrap_hooks(with_timer, callbacks=True)
        scope.on_step(add_step)
        yield no_op
        if scope.is_main:
            report(dict(seconds))

    return declare(managed(open), stops=False)
