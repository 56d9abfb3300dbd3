"""The run that is under way on this thread, for code that is not handed the state."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from fnhooks.base import arguments
from fnhooks.base.frozen import freeze
from fnhooks.schedules import Schedule
from fnhooks.state import State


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

    @property
    def data(self) -> Any: ...
    def claim_numbered(self, key: str) -> str: ...
    def keep(self, name: str, stateful: Any) -> None: ...


current: ContextVar[Current | None] = ContextVar("fnhooks.current", default=None)


def emit(name: str, value: Any | Callable[[], Any], schedule: Schedule | None = None) -> None:
    """Record a metric from anywhere inside the training step. Elsewhere it does nothing.

    With a `schedule` it records on those steps only, and a callable `value` is called only then.

    >>> def train_step(state, batch):
    ...     emit("costly", lambda: batch * 100, fh.Every(2))
    >>> fh.fit(fh.State(), [1, 2, 3], train_step).metrics
    {'costly': 200}
    """
    arguments.text("name", name)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule such as Every(100), got {schedule!r}")
    run = current.get()
    if run and run.phase is Phase.TRAINING and (schedule is None or run.state.step + 1 in schedule):
        frozen = freeze(value() if callable(value) else value, copy_arrays=False)
        run.emitted.setdefault(name, []).append(frozen)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Make `emit` do nothing, also where the block is inside a training step."""
    run = current.get()
    if run is None or run.phase is not Phase.TRAINING:
        yield
        return
    run.phase = Phase.HOOKS
    try:
        yield
    finally:
        run.phase = Phase.TRAINING
