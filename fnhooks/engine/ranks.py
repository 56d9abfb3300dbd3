"""Which ranks are running the current code together, and `gather`, through which they agree.

A run sets the current `World` for its duration. Outside a run, and inside `main_process`, the
world has one rank, so code that calls `gather` needs no special case for a single process. The
real exchange between processes is in `wrappers/distributed.py`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


def _exchange_with_nobody(value: Any, topic: str) -> list[Any]:
    return [value]


def _broadcast_to_nobody(value: Any, topic: str) -> Any:
    return value


class OutOfStep(RuntimeError):
    """The ranks have met at different exchanges. All of them raise it."""


class Link(Protocol):
    """What decides how long the ranks wait for each other; see `wrappers/links.py`."""

    def waiting_at_most(self, seconds: float) -> AbstractContextManager[None]:
        """Within the block, give up on a rank after so long, whatever it is doing."""

    def watching(self, training_step: Callable[[], int | None]) -> AbstractContextManager[None]:
        """Within the block, tell the others which step a run is at, or None for slow work."""

    def long_wait(self) -> AbstractContextManager[None]:
        """Within the block, wait long for the other ranks, and have them wait long for this one."""

    def announce_slow_work(self) -> None:
        """Tell the others now that this rank may take long."""


class World(NamedTuple):
    """A group of ranks, as one of them sees it. The defaults describe a single process."""

    rank: int = 0
    size: int = 1
    exchange: Callable[[Any, str], list[Any]] = _exchange_with_nobody  # It implements `gather`.
    alone: bool = False  # Other ranks exist but do not run this code, as inside `main_process`.
    broadcast: Callable[[Any, str], Any] = _broadcast_to_nobody
    link: Link | None = None


_world: ContextVar[World] = ContextVar("fnhooks.world", default=World())  # noqa: B039


def world() -> World:
    """The ranks that are running the current code."""
    return _world.get()


def is_main() -> bool:
    return world().rank == 0


def gather(value: T, topic: str = "gather") -> list[T]:
    """Return every rank's value, as a list in rank order. All ranks must call it at the same point.

    Outside a run, the list holds only this rank's value.

    Args:
        value: Anything that can be pickled.
        topic: A label for this exchange. If ranks meet with different topics, they get an error
            instead of a hang.

    Examples:
        >>> gather(0.5)
        [0.5]
    """
    return world().exchange(value, topic)


def broadcast(value: T, topic: str) -> T:
    """Return rank 0's value. As with `gather`, all ranks must call it, and all wait for all."""
    received: T = world().broadcast(value, topic)
    return received


def barrier(topic: str) -> None:
    """A barrier for slow work on one rank. The training group's time-out does not apply to it."""
    with long_wait():
        gather(None, topic)


def long_wait() -> AbstractContextManager[None]:
    """Within the block, the training group's time-out does not apply to this rank's waits."""
    link = world().link
    return link.long_wait() if link else contextlib.nullcontext()


@contextlib.contextmanager
def slow_work() -> Iterator[None]:
    """Like `long_wait`, and the others are told at once, in case the block holds the GIL."""
    link = world().link
    with long_wait():
        if link:
            link.announce_slow_work()
        yield


@contextlib.contextmanager
def use_world(ranks: World) -> Iterator[None]:
    """Make `ranks` the current world within the block."""
    token = _world.set(ranks)
    try:
        yield
    finally:
        _world.reset(token)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Act as a single process within the block, because the other ranks do not run it."""
    other_ranks_exist = world().alone or world().size > 1
    with use_world(World(alone=other_ranks_exist)):
        yield
