"""Where the time goes: a profiler trace of some steps, or a report on the whole run."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fnhooks.base import arguments, ranks, rng
from fnhooks.base.formatting import show_seconds
from fnhooks.combinators import declare
from fnhooks.run.scope import Scope, managed
from fnhooks.schedules import At, Schedule, Steps
from fnhooks.state import Hook, State
from fnhooks.tree.spec import factory, no_op


@factory
def profile(folder: arguments.PathLike, *, steps: Steps | Schedule) -> Hook:
    """Write a `torch.profiler` trace for each stretch of the steps that you pass it.

    It records those steps even under a trigger.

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
        profiler, first = None, 0

        def finish(state: State) -> None:
            nonlocal profiler
            if profiler is not None:
                running, profiler = profiler, None
                running.stop()
                name = f"steps-{first}-{state.step}.rank-{ranks.world().rank}.pt.trace.json"
                if state.step >= first:
                    running.export_chrome_trace(str(path / name))

        def switch(state: State) -> None:
            nonlocal profiler, first
            if profiler is not None:
                finish(state)
            elif state.stop_reason is None:
                profiler, first = _profiler(), state.step + 1
                profiler.start()

        def look_ahead(state: State, *_: object) -> None:
            if (state.step + 1 in schedule) != (profiler is not None):
                scope.defer(switch, last=True)

        scope.on_start(look_ahead)
        scope.on_step(look_ahead)
        try:
            yield no_op
        finally:
            finish(scope.state)

    return declare(managed(open), stops=False)


def _profiler() -> Any:
    """By default it would trace, and so initialise, a GPU that the run does not use."""
    kinds = {"CPU", *map(str.upper, rng.accelerators())}
    supported = torch.profiler.supported_activities()  # type: ignore[no-untyped-call]
    activities = [one for one in supported if one.name in kinds]
    return torch.profiler.profile(activities=activities, record_shapes=True)


def _print_report(seconds: Mapping[str, float]) -> None:
    total = sum(seconds.values()) or 1.0
    for name, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        with contextlib.suppress(OSError):
            print(f"{spent / total:6.1%}  {show_seconds(spent):>8}  {name}")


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

        def timed(name: str, call: Callable[..., Any], *args: Any) -> Any:
            began = scope.clock()
            try:
                return call(*args)
            finally:
                seconds[name] += scope.clock() - began

        def add_step(state: State, _: object) -> None:
            seconds["data"] += state.timing.data_seconds
            seconds["step"] += state.timing.step_seconds

        scope.wrap_hooks(lambda name, call: functools.partial(timed, name, call), callbacks=True)
        scope.on_step(add_step)
        yield no_op
        if scope.is_main:
            report(dict(seconds))

    return declare(managed(open), stops=False)
