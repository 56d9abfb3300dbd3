"""The owner of the place in the data: groups, the ends of epochs, and one count on all ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fnhooks.base import ranks, rng
from fnhooks.base.messages import warn
from fnhooks.data import loaders
from fnhooks.data.cursor import END, Cursor, Place, place_at, without_checks
from fnhooks.state import State, Stop


class Group(list[Any]):
    """The batches of one step under `accumulate=`. Its type tells it from a batch that is a list.

    Examples:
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
        *,
        accumulate: int,
        skip_by_index: bool,
        look_ahead: bool,
        may_leave: bool,  # Whether the loop may be left between a fetch and its step.
        pending_stop: Callable[[], Stop | None] | None,
    ) -> None:
        self.cursor = cursor = Cursor(data, skip_by_index)
        self.accumulate = accumulate
        self.one_shot, self.live = loaders.is_one_shot(data), loaders.is_live(data)
        # An iterator that seems to reset itself may still give nothing in a later pass.
        self.may_run_out = self.one_shot or isinstance(data, Iterator)
        guarded = pending_stop is not None and cursor.has_workers
        mine = cursor.length, loaders.is_streamed(cursor.parts), guarded
        lengths, streamed, guards = zip(*ranks.gather(mine, "the data"), strict=True)
        self.length = None if None in lengths else min(lengths)
        self.steps_per_epoch = None if self.length is None else -(-self.length // accumulate)
        self._pending_stop, self._guarded = pending_stop, any(guards)
        self._uneven = len(lengths) > 1 and (any(streamed) or set(lengths) != {self.length or -1})
        self._plain = accumulate == 1 and not self._guarded and not self._uneven
        self._marks = may_leave and not self.live and not cursor.is_quiet
        # With a length, the look ahead finds the end and so fetches nothing.
        self._peek_from = math.inf if self.live else self.length or (1 if look_ahead else math.inf)
        self._this_pass = self.length  # It differs from `length` after a change of batch size.
        self.held: Any = END  # What was taken, until its step says END.
        self._mark: Place | None = None  # How things stood before it was taken.
        self._stop: Stop | None = None
        self._warned = False
        self.at_edge = False  # Whether what was taken may be the last of its epoch.

    def aim(self, state: State, place: Place | None, resumed: bool, ahead: Sequence[Any]) -> State:
        """Note where `state` stands: at `place`, unless its counters have moved on since.

        Returns the state with `epoch_step` in today's steps, which may be of another size.
        """
        counters = state.epoch, state.epoch_step
        if not place or (place["epoch"], place.get("epoch_step", state.epoch_step)) != counters:
            place = place_at(state.epoch, state.epoch_step * self.accumulate)
        elif not resumed:  # A returned state may go on with other data.
            place = without_checks(place)
        if state.step or any(counters) or resumed or place["peek"]:
            self.cursor.aim(place)
        if self.cursor.shift and self.length:
            self._this_pass = min(ranks.gather(self.cursor.pass_length() or 0, "an epoch's length"))
            self._peek_from = min(self._this_pass, self.length)
        if self.one_shot and not resumed:
            self.cursor.go_on(list(ahead))
        then = (
            place.get("accumulate", self.accumulate),
            state.steps_per_epoch or self.steps_per_epoch,
        )
        same = (
            then == (self.accumulate, self.steps_per_epoch) and place["taken"] == self.cursor.taken
        )
        if same or not self.cursor.taken or not self.steps_per_epoch:
            return state
        return state.evolve(epoch_step=max(0, self.steps_per_epoch - self._steps_left()))

    def _steps_left(self) -> int:
        length = self._this_pass if self.cursor.shift else self.length
        return max(0, -((self.cursor.taken - (length or 0)) // self.accumulate))

    def place(self, state: State) -> Place:
        return self.cursor.place() | {"epoch_step": state.epoch_step, "accumulate": self.accumulate}

    def steps_until(self, epoch: float) -> float:
        """The steps that are left until so many epochs are finished. Infinite if not known."""
        if not self.steps_per_epoch:
            return math.inf
        epochs = min(epoch - self.cursor.epoch, 1 if self.one_shot else math.inf)
        return (epochs - 1) * self.steps_per_epoch + self._steps_left() if epochs > 0 else 0

    @property
    def fell_short(self) -> bool:
        """Whether the last epoch had fewer batches than the data's length."""
        return self.cursor.last_length < min(self.length or 0, self._this_pass or 0)

    def seek(self) -> None:
        self._excusing(self.cursor.seek)

    def take(self) -> Any:
        cursor = self.cursor
        if self._marks:
            self._mark = cursor.mark()
        self.held = batch = cursor.take() if self._plain else self._take_group()
        self.at_edge = not 0 < cursor.taken < self._peek_from
        return batch

    def _take_group(self) -> Any:
        cursor, group = self.cursor, Group()
        before = (cursor.place(), rng.capture()) if self._guarded else None
        while len(group) < self.accumulate and not self._stop:
            if (batch := self._excusing(cursor.take)) is END:
                break
            group.append(batch)
        size, stop = len(group), self._stop
        if self._guarded or self._uneven:
            sizes, stops = zip(*ranks.gather((size, stop), "the next batch"), strict=True)
            size, stop = min(sizes), min(filter(None, stops), default=None)
        if before and stop:
            cursor.aim(before[0])
            rng.restore(before[1])
            self.held = END
            raise Interrupted(stop)
        if size < len(group):
            cursor.taken -= len(group) - size
            del group[size:]
            self._cut_short()
        return END if not group else group if self.accumulate > 1 else group[0]

    def put_back(self) -> None:
        """Count what was taken and not trained on as still to come."""
        held, self.held = self.held, END
        if held is not END:
            self.cursor.put_back(list(held) if self.accumulate > 1 else [held], self._mark)

    def ends_epoch(self) -> bool:
        """Whether the batches just trained on were the last of their epoch."""
        if not self.cursor.taken:
            return True
        over = self._excusing(self.cursor.peek) is True
        if self._uneven and any(ranks.gather(over, "the end of an epoch")) and not over:
            self._cut_short()
            return True
        return over

    def _excusing(self, fetch: Callable[[], Any]) -> Any:
        """`fetch()`, or END if it fails while a stop is pending."""
        try:
            return fetch()
        except Exception:
            if self._guarded and self._pending_stop:
                self._stop = self._pending_stop()
            if self._stop is None:
                raise
            return END

    def _cut_short(self) -> None:
        if self.cursor.taken:
            self.cursor.end_pass()
        if not self._warned:
            self._warned = True
            warn(
                f"rank {ranks.world().rank} has more batches than another rank. "
                "Each epoch ends with the shortest rank, and the rest is left out"
            )

    def close(self) -> None:
        """End a loader's workers now. In the garbage collector, that takes seconds."""
        self.cursor.close()
        self._pending_stop = None
