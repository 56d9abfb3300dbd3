"""Pairing a target stream with source data that is repeated beside it.

Adapting to a stream often mixes in batches of the original training data. `zip(target,
itertools.cycle(source))` would cache the source and could not be resumed; `paired` saves a position
in each of the two.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from fnhooks.data import loaders, rebatching, seeking
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.positions import Position
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import shared


def paired(target: Iterable[Any], source: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    """Pair each batch of one iterable with the next batch of another. Nothing is cached.

    Args:
        target: The data that sets the length. A pass over the pairs is one pass over it.
        source: The data to pair it with, which starts a new pass whenever it runs out.

    Examples:
        >>> list(paired("abc", [1, 2]))
        [('a', 1), ('b', 2), ('c', 1)]
    """
    loaders.check_data("target", target)
    loaders.check_data("source", source, again=True)
    if loaders.length(source) == 0:
        raise ValueError(f"source must not be empty, got {describe(source)}")
    return _Paired(target, source)


class _Paired(loaders.Stream):
    """The iterable that `paired` returns. The source keeps its position from epoch to epoch."""

    def __init__(self, target: Iterable[Any], source: Iterable[Any]) -> None:
        self.loaders = (target, source)  # Where a run looks for workers and generators.
        self.is_one_shot = loaders.is_one_shot(target)
        self.is_live = loaders.is_live(target)
        self._target = Cursor(target)
        self._source = Cursor(source)
        self._epoch = 0
        self._just_loaded = False  # Whether the next pass goes on from a loaded state.

    def __len__(self) -> int:
        return len(self._target.data)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if epoch == 0 and self._next_pass_starts_over():  # A new run with old data.
            self._source = Cursor(self._source.data)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if self._next_pass_starts_over():
            self._target = Cursor(self._target.data, epoch=self._epoch)
        self._just_loaded = False
        return self._pairs()

    def _next_pass_starts_over(self) -> bool:
        return not self._just_loaded and not self.is_one_shot

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        while (target := self._target.take()) is not END:
            source = self._source.take()
            if source is END:  # The next `take` begins a new pass.
                source = self._source.take()
            if source is END:
                raise ValueError(f"source must not be empty, got {describe(self._source.data)}")
            yield target, source

    def state_dict(self) -> dict[str, Any]:
        return {
            "target": self._target.stored_position(),
            "source": self._source.stored_position(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        status = shared(ResumeStatus)
        for name, cursor in (("target", self._target), ("source", self._source)):
            saved = Position.from_stored(state[name])
            cursor.set_target(rebatching.rebatched(saved, cursor, status))
            seeking.seek(cursor, status)
        self._just_loaded = True
