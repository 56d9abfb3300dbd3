"""A target stream paired with a source to replay."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from fnhooks.base.messages import describe
from fnhooks.current import current_context
from fnhooks.data import loaders, rebatching, seeking
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.positions import Position


class _Paired:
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
        return {
            "target": self._target.position().stored(),
            "source": self._source.position().stored(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        status = current_context().resume_status
        for cursor, name in ((self._target, "target"), (self._source, "source")):
            cursor.set_target(rebatching.rebatched(Position.of(state[name]), cursor, status))
            seeking.seek(cursor, status)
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
