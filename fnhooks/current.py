"""The run that is under way on this thread, for code that is handed no `Scope`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from fnhooks.base import arguments
from fnhooks.base.frozen import freeze
from fnhooks.base.kinds import is_scalar
from fnhooks.base.messages import warn
from fnhooks.metrics import StepValues
from fnhooks.run.scope import Scope
from fnhooks.schedules import Schedule

T = TypeVar("T")


def shared(kind: type[T]) -> T:
    """`Scope.shared` of the current run. Outside a run, a new object."""
    return scope.shared(kind) if (scope := Scope.current()) else kind()


class _Topics(set[object]):
    """What the run has warned of."""


def warn_once(topic: object, message: str) -> None:
    """Warn once a run about each topic."""
    if topic not in (said := shared(_Topics)):
        said.add(topic)
        warn(message)


_collector: ContextVar[tuple[Scope | None, dict[str, list[Any]]] | None] = ContextVar(
    "fnhooks.collector", default=None
)


def emit(name: str, value: Any | Callable[[], Any], schedule: Schedule | None = None) -> None:
    """Record a metric from anywhere inside a training step or an evaluation, such as a layer.

    Several values in one step are averaged. Elsewhere, and on other threads, it does nothing.
    Under `torch.compile` it breaks the graph. With `fullgraph=True` it joins the graph instead: a
    function is then computed at every call, and a schedule other than `Every` must be built
    outside it and needs a recent torch.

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

        return compiling.at_run_time(emit, name, value, schedule)
    scope, collector = Scope.current(), _collector.get()
    in_step = scope is not None and scope.training
    if collector and collector[0] is scope:  # Else it belongs to a run round this one.
        emitted = collector[1]
    elif scope and in_step:
        emitted = StepValues.of(scope).emitted
    else:
        return
    if schedule is None or (scope and scope.state.step + in_step in schedule):
        frozen = freeze(value() if callable(value) else value, copy_arrays=False)
        values = emitted.setdefault(name, [])
        if values and not is_scalar(values[-1]):  # Of such values, only the last one counts.
            values[-1] = None
        values.append(frozen)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, list[Any]]]:
    """What is emitted in the block goes to the dict that this yields, and not to the step."""
    token = _collector.set((Scope.current(), emitted := dict[str, list[Any]]()))
    try:
        yield emitted
    finally:
        _collector.reset(token)
