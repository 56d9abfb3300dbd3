"""`emit`, which records a metric from anywhere inside a training step or an evaluation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs
import torch

from fnhooks.engine import arguments
from fnhooks.engine.frozen import freeze
from fnhooks.engine.kinds import check_nesting
from fnhooks.engine.scope import Scope, training_scopes
from fnhooks.schedules import Schedule
from fnhooks.training.metrics import StepValues, append_value
from fnhooks.wrappers import parallel


@attrs.define
class Steps:
    """What a run's training steps have noted, besides the results that they return."""

    values: StepValues | None = None  # Of the step that is under way.
    # What was emitted while several runs were open. It belongs to the one that steps next.
    unassigned: dict[str, list[Any]] = attrs.Factory(dict)
    latest: Mapping[str, Any] = attrs.Factory(dict)  # The metrics of the step that was taken last.
    compute_dtypes: set[torch.dtype] = attrs.Factory(set)  # Those that the step is known to use.


def step_values(scope: Scope) -> StepValues:
    """What the training step that is under way has emitted. The loop takes it after the step."""
    steps = scope.shared(Steps)
    if steps.values is None:
        steps.values = StepValues()
    return steps.values


class _Collector(NamedTuple):
    scope: Scope | None  # Of the run in which `collecting` was entered.
    emitted: dict[str, list[Any]]


_collector: ContextVar[_Collector | None] = ContextVar("fnhooks.collector", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, list[Any]]]:
    """What is emitted in the block goes to the dict that this yields, and not to the step."""
    collector = _Collector(Scope.current(), {})
    token = _collector.set(collector)
    try:
        yield collector.emitted
    finally:
        _collector.reset(token)


def emit(name: str, value: Any | Callable[[], Any], schedule: Schedule | None = None) -> None:
    """Record a metric from anywhere inside a training step or an evaluation, such as a layer.

    Several values in one step are averaged. Elsewhere, and on other threads, it does nothing.
    Where your own loop has several runs open, a value goes to the run whose `step` is called next.
    Under `torch.compile` it breaks the graph. With `fullgraph=True` it joins the graph instead: a
    function is then computed at every call, and a schedule other than `Every` must be built
    outside it and needs a recent torch. It is left out of CUDA graphs, so that it runs at every
    step. Before torch 2.13 it is not, so do not combine those with `fullgraph=True` there.

    It works in a backward hook under `backprop` and `evaluate`. On a device, torch otherwise runs
    such hooks on another thread, so a step of your own must call `backward` inside
    `with torch.autograd.set_multithreading_enabled(False):`.

    Args:
        name: The metric's name.
        value: The value, or a function that computes it and is called only when it is needed.
        schedule: Record only at the steps of this `Schedule`.

    Examples:
        >>> def train_step(state, batch):
        ...     emit("costly", lambda: batch * 100, fh.Every(2))
        >>> fh.fit(fh.State(), [1, 2, 3], train_step).metrics
        {'costly': 200}
    """
    arguments.text("name", name)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule such as Every(100), got {schedule!r}")
    if torch.compiler.is_dynamo_compiling():
        from fnhooks.wrappers import compiling

        compiling.trace_emit(emit, name, value, schedule)
        return
    destinations = _destinations(schedule)
    if not destinations:
        return
    if callable(value):
        value = value()
    check_nesting({name: value}, "metrics")
    scope = Scope.current()
    if scope is not None:
        value = parallel.with_gathered_weights_copied(value, scope.state.model)
    frozen = freeze(value, copy_arrays=False)
    for emitted in destinations:
        append_value(emitted.setdefault(name, []), frozen)


def _destinations(schedule: Schedule | None) -> list[dict[str, list[Any]]]:
    """Where emitted values go now. It is empty if nothing would read them."""
    collector = _collector.get()
    # A run that is started inside another one's evaluation keeps its values to itself.
    if collector is not None and collector.scope is Scope.current():
        return [collector.emitted] if _is_due(schedule, collector.scope) else []
    scopes = training_scopes()
    if len(scopes) == 1:
        return [step_values(scopes[0]).emitted] if _is_due(schedule, scopes[0]) else []
    # Each run gets the value for now, and `assign_emitted` leaves it with one of them.
    return [scope.shared(Steps).unassigned for scope in scopes if _is_due(schedule, scope)]


def assign_emitted(stepping: Scope) -> None:
    """Give the run that has taken a step what was emitted while it was not clear whose that was."""
    for name, values in stepping.shared(Steps).unassigned.items():
        step_values(stepping).emitted.setdefault(name, []).extend(values)
    for scope in training_scopes():
        scope.shared(Steps).unassigned.clear()


def _is_due(schedule: Schedule | None, scope: Scope | None) -> bool:
    if schedule is None:
        return True
    if scope is None:
        return False
    # A step that is under way is not yet counted in `state.step`.
    step = scope.state.step + 1 if scope.training else scope.state.step
    return step in schedule
