"""The batches of each step: groups, the ends of epochs, and one count on all ranks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from fnhooks.base import digests, nested, ranks, rng
from fnhooks.base.messages import warn
from fnhooks.current import shared
from fnhooks.data import loaders, rebatching, seeking
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.places import Peek, Place
from fnhooks.state import State, Stop
from fnhooks.verdicts import Verdict


class Group(list[Any]):
    """The batches of one step under `accumulate=`. Its type tells it from a batch that is a list.

    Examples:
        >>> _ = fh.fit(fh.State(), range(3), lambda state, group: print(group), accumulate=2)
        [0, 1]
        [2]
    """


class Interrupted(Exception):
    """Fetching failed while a stop was pending, as when a signal has killed the workers."""


@attrs.define
class Feeding:
    """What hooks and the feed know of each other. Hooks are opened before there is a feed."""

    feed: Feed | None = None
    watchers: set[object] = attrs.Factory(set)  # While there are any, `marks` is kept up.
    marks: digests.Marks | None = None  # Of the latest batch, before the step could change it.
    is_dying: bool = False  # Whether the process will not outlive the run's close.


class Feed:
    """`take()` gives a step's batch or group, or END after an epoch whose end was not foreseen."""

    def __init__(
        self,
        data: Iterable[Any],
        state: State,
        *,
        accumulate: int,
        skip_by_index: bool,
        look_ahead: bool,
        may_leave: bool,  # Whether the loop may be left between a fetch and its step.
        pending_stop: Callable[[], Stop | None] | None,
    ) -> None:
        self.cursor = cursor = Cursor(data, state)
        self.accumulate, self._skip_by_index = accumulate, skip_by_index
        self.one_shot, self.live = loaders.is_one_shot(data), loaders.is_live(data)
        self.may_run_out = self.one_shot or isinstance(data, Iterator)
        guarded = pending_stop is not None and cursor.contents.has_workers
        mine = cursor.length, loaders.is_streamed(cursor.contents.parts), guarded
        lengths, streamed, guards = zip(*ranks.gather(mine, "the data"), strict=True)
        self.length = None if None in lengths else min(lengths)
        self.steps_per_epoch = None if self.length is None else -(-self.length // accumulate)
        self._pending_stop, self._guarded = pending_stop, any(guards)
        self._uneven = len(lengths) > 1 and (any(streamed) or set(lengths) != {self.length or -1})
        self._plain = accumulate == 1 and not self._guarded and not self._uneven
        # A batch that is left is kept. Until one has shown that a file can hold it, mark the way.
        self._marks = may_leave and not self.live and not cursor.is_quiet
        # With a length, the look ahead finds the end and so fetches nothing.
        self._peek_from = math.inf if self.live else self.length or (1 if look_ahead else math.inf)
        self._this_pass = self.length  # It differs from `length` after a change of batch size.
        self.held: Any = END  # What was taken, until its step says END.
        self._mark: Peek | None = None  # How things stood before it was taken.
        self._stop: Stop | None = None
        self._warned = False
        self.at_edge = False  # Whether what was taken may be the last of its epoch.
        self._feeding = shared(Feeding)
        self._feeding.feed = self
        if self.live:
            shared(Verdict).excuse = "the data is live"

    def aim(
        self, state: State, stored: Any, resumed: bool, iterator: Any, ahead: Sequence[Any]
    ) -> State:
        """Note where `state` stands: at the `stored` place, unless its counters have moved on.

        Returns the state with `epoch_step` in today's steps, which may be of another size.
        """
        cursor, place = self.cursor, stored and Place.of(stored)
        if (
            not place
            or place.epoch != state.epoch
            or place.epoch_step not in (None, state.epoch_step)
        ):
            place = Place(epoch=state.epoch, taken=state.epoch_step * self.accumulate)
        elif not resumed:  # A returned state may go on with other data.
            place = place.unchecked()
        if state.step or state.epoch or state.epoch_step or resumed or place.peek:
            cursor.aim(rebatching.in_todays_batches(place, cursor))
        if cursor.shift and self.length:
            self._this_pass = min(ranks.gather(cursor.pass_length() or 0, "an epoch's length"))
            self._peek_from = min(self._this_pass, self.length)
        if not resumed and (self.one_shot or (self.may_run_out and iterator is not None)):
            self._go_on(iterator is cursor.data, ahead)
        if place.accumulate not in (None, self.accumulate):
            shared(Verdict).change = "accumulate has changed"
        same_steps = (
            place.accumulate in (None, self.accumulate)
            and state.steps_per_epoch in (None, self.steps_per_epoch)
            and place.taken == cursor.taken
        )
        if same_steps or not cursor.taken or not self.steps_per_epoch:
            return state
        return state.evolve(epoch_step=max(0, self.steps_per_epoch - self._steps_left()))

    def _go_on(self, is_the_same: bool, ahead: Sequence[Any]) -> None:
        """Skip nothing: the data is an iterator that stands at the goal already."""
        cursor, ahead = self.cursor, ahead if is_the_same else ()
        goal, cursor.goal = cursor.goal, None
        if goal and (cursor.taken or ahead):
            # Asked for its iterator again, a hand-written one might begin anew.
            is_under_way = is_the_same and isinstance(cursor.data, Iterator)
            cursor.items, cursor.passes = cursor.data if is_under_way else iter(cursor.data), 1
            cursor.start, cursor.peeked, cursor.ahead = goal.start, goal.peek, list(ahead)

    def _steps_left(self) -> int:
        length = self._this_pass if self.cursor.shift else self.length
        return max(0, -((self.cursor.taken - (length or 0)) // self.accumulate))

    def place(self, state: State) -> dict[str, Any]:
        steps = {"epoch_step": state.epoch_step, "accumulate": self.accumulate}
        return self.cursor.place().stored() | steps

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
        self._excusing(lambda: seeking.seek(self.cursor, self._skip_by_index))

    def take(self) -> Any:
        cursor = self.cursor
        if self._marks:
            self._mark = cursor.mark()
        self.held = batch = cursor.take() if self._plain else self._take_group()
        self.at_edge = not 0 < cursor.taken < self._peek_from
        if self._marks and not cursor.stateful and nested.is_plain(self._batches(batch)):
            self._marks, self._mark = False, None
        if self._feeding.watchers:
            self._feeding.marks = digests.marks(batch)
        return batch

    def _batches(self, taken: Any) -> list[Any]:
        return list(taken) if isinstance(taken, Group) and self.accumulate > 1 else [taken]

    def _take_group(self) -> Any:
        cursor, group = self.cursor, Group()
        before = (cursor.place(quick=True), rng.capture()) if self._guarded else None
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
            self.cursor.put_back(self._batches(held), self._mark)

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
        self._feeding.marks = self._look_ahead() if self._feeding.is_dying else None
        self.cursor.items = self._pending_stop = self._feeding.feed = None

    def _look_ahead(self) -> digests.Marks | None:
        """The marks of the next step's batches, if the data loses nothing by giving them."""
        cursor, group = self.cursor, Group()
        harmless = loaders.is_in_memory(cursor.data) or loaders.is_indexed(cursor.data)
        if not harmless or cursor.goal or self._uneven or self._stop:
            return None
        with contextlib.suppress(Exception):  # The signal may have killed the workers.
            while len(group) < self.accumulate and (batch := cursor.take()) is not END:
                group.append(batch)
            return digests.marks(group if self.accumulate > 1 else group[0])
        return None
