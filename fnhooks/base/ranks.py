"""The ranks that run this code together, and the one function through which they agree."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class World(NamedTuple):
    rank: int = 0
    size: int = 1
    exchange: Callable[[Any, str], list[Any]] = lambda value, topic: [value]  # As `gather`.
    group: Any = None  # For the layers that exchange tensors.
    alone: bool = False  # Inside `main_process`, while other ranks exist.


_world: ContextVar[World] = ContextVar("fnhooks.world", default=World())  # noqa: B039
world = _world.get


def is_main() -> bool:
    return world().rank == 0


@contextlib.contextmanager
def among(ranks: World) -> Iterator[None]:
    token = _world.set(ranks)
    try:
        yield
    finally:
        _world.reset(token)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Act as a single process: the other ranks are not running this code."""
    with among(World(alone=world().alone or world().size > 1)):
        yield


def gather(value: T, topic: str = "gather") -> list[T]:
    """Every rank's value, as a list in rank order. All ranks must call it at the same point.

    Outside a run, it sees only its own rank.

    Args:
        value: Anything that can be pickled.
        topic: Ranks that meet with different topics get an error instead of a hang.

    Examples:
        >>> gather(0.5)
        [0.5]
    """
    return world().exchange(value, topic)


def wait(topic: str) -> None:
    """Wait for rank 0's slow work here, where no time-out of the training's group applies."""
    gather(None, topic)
