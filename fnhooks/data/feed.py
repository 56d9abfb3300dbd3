"""What each step is fed: groups of batches, the ends of epochs, and the same count on all ranks."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from fnhooks.base import ranks, rng
from fnhooks.data import loaders
from fnhooks.data.cursor import END, Cursor, Place
from fnhooks.tree.plan import Stop


class Group(list[Any]):
    """The batches of one step under `accumulate=`. Its type tells it from a batch that is a list.

    >>> _ = fh.fit(fh.State(), range(3), lambda state, group: print(group), accumulate=2)
    [0, 1]
    [2]
    """


class Interrupted(Exception):
    """Fetching failed while a stop was pending, as when a signal has killed the workers."""


class Feed:
    """`take()` gives a step's batch or group, or END after an epoch whose end was not foreseen."""

    def __init__(
        self,
        data: Iterable[Any],
        accumulate: int,
        *,
        skip_by_index: bool,
        look_ahead: bool,
        pending_stop: Callable[[], Stop | None] | None,
    ) -> None:
        self.cursor = cursor = Cursor(data, skip_by_index)
        self.accumulate, self.one_shot = accumulate, loaders.is_one_shot(data)
        guarded = pending_stop is not None and loaders.has_workers(data)
        mine = cursor.length, loaders.is_streamed(data), guarded
        lengths, streamed, guards = zip(*ranks.gather(mine, "the data"), strict=True)
        self.length = None if None in lengths else min(lengths)
        self.steps_per_epoch = None if self.length is None else -(-self.length // accumulate)
        self._pending_stop, self._guarded = pending_stop, any(guards)
        self._uneven = len(lengths) > 1 and (any(streamed) or set(lengths) != {self.length or -1})
        self._stop: Stop | None = None
        self._warned = False
        # With a length, the look ahead finds the end and so fetches nothing.
        self.peek_from = self.length or (1 if look_ahead else math.inf)
        if loaders.is_live(data):
            self.peek_from = math.inf
        self.take: Callable[[], Any] = self._take_group
        if accumulate == 1 and not self._guarded and not self._uneven:
            self.take = cursor.take

    def seek(self) -> None:
        try:
            self.cursor.seek()
        except Exception:
            if not self._excused():
                raise

    def _take_group(self) -> Any:
        cursor, group = self.cursor, Group()
        before = (cursor.place(), rng.capture()) if self._guarded else None
        try:
            while len(group) < self.accumulate and not self._stop:
                if (batch := cursor.take()) is END:
                    break
                group.append(batch)
        except Exception:
            if not self._excused():
                raise
        size, stop = len(group), self._stop
        if self._guarded or self._uneven:
            sizes, stops = zip(*ranks.gather((size, stop), "the next batch"), strict=True)
            size, stop = min(sizes), min(filter(None, stops), default=None)
        if before and stop:
            cursor.aim(before[0])
            rng.restore(before[1])
            raise Interrupted(stop)
        if size < len(group):
            cursor.taken -= len(group) - size
            del group[size:]
            self._cut_short()
        return END if not group else group if self.accumulate > 1 else group[0]

    def peek(self) -> bool:
        """Whether the batches just trained on were the last of their epoch."""
        try:
            over = self.cursor.peek()
        except Exception:
            if not self._excused():
                raise
            over = False
        if self._uneven and any(ranks.gather(over, "the end of an epoch")) and not over:
            self._cut_short()
            return True
        return over

    def _excused(self) -> bool:
        if self._guarded and self._pending_stop:
            self._stop = self._pending_stop()
        return self._stop is not None

    def _cut_short(self) -> None:
        if self.cursor.taken:
            self.cursor.end_pass()
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"fnhooks: rank {ranks.world().rank} has more batches than another rank. "
                "Each epoch ends with the shortest rank, and the rest is left out",
                stacklevel=2,
            )

    def close(self) -> None:
        self.cursor.close()
        del self.cursor, self.take

    def place(self, untrained: bool) -> Place:
        """The position; with `untrained`, the one before the batches that were last taken."""
        place = self.cursor.place()
        if untrained and place["taken"]:
            return {**place, "taken": place["taken"] - self.accumulate, "loader": None}
        return place
