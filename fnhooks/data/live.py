"""Data that cannot be read again, such as a camera's frames. A resume goes on from now."""

from __future__ import annotations

import queue
from collections.abc import Iterable, Iterator
from typing import Any, Self

from fnhooks.data.loaders import Stream
from fnhooks.engine.messages import describe


class _Live(Stream):
    """The iterator that `live` returns."""

    is_live = True
    is_one_shot = True

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._items)

    # Data with a state of its own is never replayed, and this one's state is always "now".
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def live(stream: Iterable[Any] | queue.Queue[Any]) -> Iterator[Any]:
    """Mark data as live: it is never read ahead, and a resume does not replay it.

    Use `live` for a camera, and for endless data that keeps no state, such as random crops of a
    corpus.

    Args:
        stream: An iterable, or a queue. Putting `None` in the queue ends the data.

    Examples:
        >>> frames = queue.Queue()
        >>> for frame in ("a", "b", None):
        ...     frames.put(frame)
        >>> list(live(frames))
        ['a', 'b']
    """
    if isinstance(stream, Iterable):
        return _Live(iter(stream))
    if not hasattr(stream, "get"):
        raise TypeError(f"stream must be an iterable or a queue, got {describe(stream)}")

    def until_none() -> Iterator[Any]:
        while (frame := stream.get()) is not None:
            yield frame

    return _Live(until_none())
