"""The run that is under way on this thread, for code that is not handed the state."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from fnhooks.base import arguments
from fnhooks.base.frozen import freeze
from fnhooks.base.messages import warn
from fnhooks.schedules import Schedule
from fnhooks.state import State, Stop

T = TypeVar("T")


class Phase(enum.Enum):
    NEW = "not yet entered"
    OPEN = "its hooks are open, and it waits for its data to start"
    FETCHING = "it is fetching a batch"
    TRAINING = "the user's step is under way"
    HOOKS = "its hooks are running, or one of them has raised"
    STOPPED = "it has ended or paused"
    FAILED = "it was closed without stopping"


class Current(Protocol):
    state: State
    phase: Phase
    emitted: dict[str, list[Any]]
    weighing: Any
    scratch: dict[Any, Any]

    @property
    def first_step(self) -> int: ...
    @property
    def run_id(self) -> str: ...
    def pending_stop(self) -> Stop | None: ...
    def is_claimed(self, key: str) -> bool: ...
    def claim_numbered(self, key: str) -> str: ...
    def keep(self, name: str, stateful: Any) -> None: ...


current: ContextVar[Current | None] = ContextVar("fnhooks.current", default=None)
_collector: ContextVar[tuple[Current | None, dict[str, list[Any]]] | None] = ContextVar(
    "fnhooks.collector", default=None
)


def is_claimed(key: str) -> bool:
    return bool((run := current.get()) and run.is_claimed(key))


def shared(kind: type[T]) -> T:
    """The run's one object of this class. Outside a run, a new one."""
    if (run := current.get()) is None:
        return kind()
    if kind not in run.scratch:
        run.scratch[kind] = kind()
    found: T = run.scratch[kind]
    return found


def warn_once(topic: object, message: str) -> None:
    """Warn once a run about each topic."""
    said = run.scratch.setdefault("warnings", set()) if (run := current.get()) else set()
    if topic not in said:
        said.add(topic)
        warn(message)


def emit(name: str, value: Any | Callable[[], Any], schedule: Schedule | None = None) -> None:
    """Record a metric from anywhere inside a training step or an evaluation, such as a layer.

    Several values in one step are averaged. Elsewhere, and on other threads, it does nothing.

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
    run, collector = current.get(), _collector.get()
    in_step = run is not None and run.phase is Phase.TRAINING
    if collector and collector[0] is run:  # Else it belongs to a run round this one.
        emitted = collector[1]
    elif run and in_step:
        emitted = run.emitted
    else:
        return
    if schedule is None or (run and run.state.step + in_step in schedule):
        frozen = freeze(value() if callable(value) else value, copy_arrays=False)
        emitted.setdefault(name, []).append(frozen)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, list[Any]]]:
    """What is emitted in the block goes to the dict that this yields, and not to the step."""
    token = _collector.set((current.get(), emitted := dict[str, list[Any]]()))
    try:
        yield emitted
    finally:
        _collector.reset(token)
