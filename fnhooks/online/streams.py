"""Data for online training: a live stream, and a target paired with a source to replay."""

from __future__ import annotations

import queue
from collections.abc import Iterable, Iterator
from typing import Any, Self

from fnhooks.base.messages import describe
from fnhooks.data import loaders
from fnhooks.data.cursor import END, Cursor


class _Live:
    is_live = True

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
    """Mark a stream such as a camera's as live: it is never read ahead, and never replayed.

    Args:
        stream: An iterable, or a queue that `None` ends.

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


class _Paired:
    has_cursors = True

    def __init__(self, target: Iterable[Any], source: Iterable[Any]) -> None:
        self.loaders = (target, source)  # Where a run looks for workers and generators.
        self.one_shot, self.is_live = loaders.is_one_shot(target), loaders.is_live(target)
        self._target, self._source = Cursor(target), Cursor(source)
        self._epoch, self._loaded = 0, False

    def __len__(self) -> int:
        return len(self._target.data)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if epoch == 0 and not self._loaded and not self.one_shot:  # A new run with old data.
            self._source = Cursor(self._source.data)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if not self._loaded and not self.one_shot:
            self._target = Cursor(self._target.data)
            self._target.epoch = self._epoch
        self._loaded = False
        return self._pairs()

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        while (target := self._target.take()) is not END:
            if (source := self._source.take()) is END and (source := self._source.take()) is END:
                raise ValueError(f"source must not be empty, got {describe(self._source.data)}")
            yield target, source

    def state_dict(self) -> dict[str, Any]:
        return {"target": self._target.place(), "source": self._source.place()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for cursor, name in ((self._target, "target"), (self._source, "source")):
            cursor.aim(state[name])
            cursor.seek()
        self._loaded = True


def paired(target: Iterable[Any], source: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    """Pair each batch of one iterable with the next batch of another. Nothing is cached.

    Args:
        target: It sets the length.
        source: It starts a new pass when it runs out.

    Examples:
        >>> list(paired("abc", [1, 2]))
        [('a', 1), ('b', 2), ('c', 1)]
    """
    for name, data in (("target", target), ("source", source)):
        loaders.check_data(name, data, again=name == "source")
    if loaders.length(source) == 0:
        raise ValueError(f"source must not be empty, got {describe(source)}")
    return _Paired(target, source)
