"""Reaching the open run from code that gets no `Scope`: a layer's `forward`, or a plain hook."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from fnhooks.context import RunContext, context_of
from fnhooks.engine import arguments, ranks
from fnhooks.engine.frozen import freeze
from fnhooks.engine.messages import logger, warn
from fnhooks.engine.scope import Scope, training_scopes
from fnhooks.schedules import Schedule
from fnhooks.training.metrics import StepValues, append_value
from fnhooks.wrappers import parallel


def current_context() -> RunContext:
    """The context of the run that is open on this thread. Outside a run, an empty one."""
    return context_of(Scope.current())


def warn_once(topic: object, message: str) -> None:
    """Warn of a result that is wrong or lost, once a run for each topic."""
    if _is_new(topic):
        warn(message)


def advise_once(topic: object, message: str) -> None:
    """Give advice on a script that may be sound, once a run for each topic.

    It goes to the logger, since users may have made our warnings errors.
    """
    if _is_new(topic) and ranks.is_main():
        logger.warning("fnhooks: %s", message)


def _is_new(topic: object) -> bool:
    told = current_context().topics_told
    is_new = topic not in told
    told.add(topic)
    return is_new


def step_values(scope: Scope) -> StepValues:
    """What the training step that is under way has emitted. The loop takes it after the step."""
    context = context_of(scope)
    if context.step_values is None:
        context.step_values = StepValues()
    return context.step_values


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
    destinations = [emitted for scope, emitted in _destinations() if _is_due(schedule, scope)]
    if destinations:
        frozen = _frozen(value() if callable(value) else value)
        for emitted in destinations:
            append_value(emitted.setdefault(name, []), frozen)


def _frozen(value: Any) -> Any:
    scope = Scope.current()
    if scope is not None:
        value = parallel.with_gathered_weights_copied(value, scope.state.model)
    return freeze(value, copy_arrays=False)


def _destinations() -> list[_Collector]:
    """Where emitted values go now. It is empty if nothing would read them."""
    collector = _collector.get()
    # A run that is started inside another one's evaluation keeps its values to itself.
    if collector is not None and collector.scope is Scope.current():
        return [collector]
    scopes = training_scopes()
    if len(scopes) == 1:
        return [_Collector(scopes[0], step_values(scopes[0]).emitted)]
    # Each run gets the value for now, and `assign_emitted` leaves it with one of them.
    return [_Collector(scope, context_of(scope).unassigned_values) for scope in scopes]


def assign_emitted(stepping: Scope) -> None:
    """Give the run that has taken a step what was emitted while it was not clear whose that was."""
    for name, values in context_of(stepping).unassigned_values.items():
        step_values(stepping).emitted.setdefault(name, []).extend(values)
    for scope in training_scopes():
        context_of(scope).unassigned_values.clear()


def _is_due(schedule: Schedule | None, scope: Scope | None) -> bool:
    if schedule is None:
        return True
    if scope is None:
        return False
    # A step that is under way is not yet counted in `state.step`.
    step = scope.state.step + 1 if scope.training else scope.state.step
    return step in schedule
