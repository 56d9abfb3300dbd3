"""Turning the user's data into the batch of each step.

The `Cursor` gives one batch after another. The `Feed` adds what a run needs on top of that:

- Under `accumulate=`, it groups the batches of one step.
- It finds the end of an epoch right after the epoch's last step, so that `every_epoch` can fire.
- It keeps the ranks at the same number of batches, since one that went on alone would hang.
- When a signal has killed the loader's workers, it turns the failed fetch into a clean stop.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import attrs
from typing_extensions import TypeVar

from fnhooks.data import fingerprints, loaders
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.positions import Bookmark, Prefetch
from fnhooks.engine import ranks
from fnhooks.engine.messages import warn
from fnhooks.engine.scope import Scope
from fnhooks.state import State, Stop
from fnhooks.wrappers import rng

_RAN_OUT = Stop(False, "the data ran out: it is a one-shot iterator")


BatchT = TypeVar("BatchT", default=Any)
_Item = TypeVar("_Item", covariant=True)


class _Indexable(Protocol[_Item]):
    """What a `for` loop can take by index, as it does a `Dataset`."""

    def __getitem__(self, index: int, /) -> _Item: ...


Data: TypeAlias = Iterable[BatchT] | _Indexable[BatchT]


class EpochBoundary(NamedTuple):
    """The end of a pass over the data, or of all the data."""

    epochs: int  # How many are finished.
    stop: Stop | None = None  # Why the data cannot go on, if it cannot.
    fires_hooks: bool = True  # Whether `every_epoch` may fire here. For live data it may not.


class Group(list[BatchT]):
    """The batches of one step under `accumulate=`. Its type tells it from a batch that is a list.

    Examples:
        >>> _ = fh.fit(fh.State(), range(3), lambda state, group: print(group), accumulate=2)
        [0, 1]
        [2]
    """


@attrs.define
class BatchRecorder:
    """Holds a fingerprint of each batch as it is fetched, while the resume trace wants one."""

    watchers: set[object] = attrs.Factory(set)  # The objects that want fingerprints.
    fingerprint: int | None = None  # Of the latest batch.


class Feed:
    """The batches of a run, made of any iterable."""

    def __init__(
        self,
        data: Iterable[Any],
        scope: Scope,
        *,
        accumulate: int,
        look_ahead: bool,  # Whether a hook must know at once that a step has ended an epoch.
        may_leave: bool,  # Whether the user's own loop may `break` between a fetch and its step.
        may_be_interrupted: bool,  # Whether an `on_data_error` hook may turn an error into a stop.
        is_saved: bool,  # Whether the run writes checkpoints.
        earlier: Bookmark,  # That of the state which the run has begun with.
    ) -> None:
        self.goes_on_live = any(cursor.data is data for cursor in earlier.cursors or ())
        if earlier.cursors and self.goes_on_live:
            self.cursor: Cursor = earlier.cursors.pop()
        else:
            self.cursor = Cursor(data, scope.state, is_saved=is_saved, earlier=earlier.attributes)
        self._is_handed_on = False  # Whether a bookmark has the cursor.
        self.accumulate = accumulate
        self.is_one_shot = loaders.is_one_shot(data)
        self.is_live = loaders.is_live(data)
        self.at_epoch_boundary = False  # Whether the batch just taken may be its epoch's last.
        self.sizes: list[int] = []  # Of the batches of the latest step; see `Cursor.size`.
        self.train_step: Any = None  # Under `fit`, the function that gets each batch.
        self._measures: dict[str, Callable[[Any], Any]] = {}  # See `totals_by_rank`.
        self._totals: dict[str, list[Any]] = {}
        self._scope = scope
        self._recorder = scope.shared(BatchRecorder)
        self._pending_seek: Callable[[], None] | None = None
        self._stop: Stop | None = None  # The stop that takes the place of a failed fetch's error.
        self._warned_of_uneven_ranks = False

        self._compare_with_other_ranks(may_be_interrupted)
        self.steps_per_epoch = None if self.length is None else self._steps_for(self.length)
        self._epoch_length = self.length  # Of the resumed epoch, if that has a batch offset.
        self._takes_single_batches = accumulate == 1 and not self._ranks_agree_on_each_fetch

        self._looks_ahead = look_ahead and not self.is_live
        # Once so many batches of an epoch are taken, each step is followed by a peek for the end.
        self._peek_from: float = math.inf
        if self.length and not self.is_live:
            self._peek_from = self.length  # That peek finds the end, and so fetches nothing.
        elif self._looks_ahead:
            self._peek_from = 1

        # After such a `break`, `put_back` needs the generators as they were before the fetch.
        self._records_fetches = may_leave and not self.is_live and not self.cursor.can_fetch_again
        self._before_last_batch: Prefetch | None = None

    def _compare_with_other_ranks(self, may_be_interrupted: bool) -> None:
        """Settle what must be the same on all ranks, so that they make the same exchanges."""
        data_parts = self.cursor.data_parts
        is_streamed = loaders.is_streamed(data_parts.parts)
        workers_may_die = may_be_interrupted and data_parts.has_workers
        answers = ranks.gather((self.cursor.length, is_streamed, workers_may_die), "the data")
        lengths: list[Any] = [length for length, _, _ in answers]
        any_is_streamed = any(streamed for _, streamed, _ in answers)

        self.length: int | None = None if None in lengths else min(lengths)
        surely_even = bool(self.length) and len(set(lengths)) == 1 and not any_is_streamed
        self._ranks_may_be_uneven = len(lengths) > 1 and not surely_even
        self._workers_may_die = any(may_die for _, _, may_die in answers)
        self._ranks_agree_on_each_fetch = self._workers_may_die or self._ranks_may_be_uneven

    # The position.

    def position(self, state: State) -> dict[str, Any]:
        """The position in the form that a checkpoint stores."""
        return self.cursor.stored_position(epoch_step=state.epoch_step, accumulate=self.accumulate)

    def bookmark(self, earlier: Bookmark, state: State) -> Bookmark:
        """The bookmark with which the state that the run returns can go on from here."""
        cursor = self.cursor
        position = self.position(state)
        attributes = cursor.attributes if position["attributes"] else None
        bookmark = earlier._replace(
            position=position, iterator=None, prefetched=(), data=None, attributes=attributes
        )
        with contextlib.suppress(TypeError):  # A list takes no weak reference, and needs none.
            bookmark = bookmark._replace(data=weakref.ref(cursor.data))
        self._is_handed_on = cursor.cannot_go_back() and not self.is_one_shot
        bookmark = bookmark._replace(cursors=[cursor] if self._is_handed_on else None)
        is_partly_used = cursor.iterator is cursor.data or (self.is_one_shot and cursor.prefetched)
        if is_partly_used:
            return bookmark._replace(iterator=cursor.data, prefetched=tuple(cursor.prefetched))
        return bookmark

    def plan_seek(self, seek: Callable[[], None]) -> None:
        """After the cursor has been given a target: `seek()` will take it there when asked to."""
        if self.cursor.batch_offset and self.length:  # This epoch is cut into other batches.
            lengths = ranks.gather(self.cursor.epoch_length() or 0, "an epoch's length")
            self._epoch_length = min(lengths)
            self._peek_from = min(self._epoch_length, self.length)
        self._pending_seek = seek

    def seek(self) -> None:
        """Go to the position at which the run goes on, which may mean replaying batches."""
        seek = self._pending_seek
        self._pending_seek = None
        if seek is not None:
            with ranks.slow_work():
                self._unless_stopping(seek)

    def steps_left(self) -> int:
        """The steps that are left in this epoch, or 0 if the data has no length."""
        length = self._epoch_length if self.cursor.batch_offset else self.length
        batches_left = (length or 0) - self.cursor.batches_taken
        return self._steps_for(max(0, batches_left))

    def steps_until(self, epochs: float) -> float:
        """The steps that are left until so many epochs are finished. Infinite if not known."""
        if not self.steps_per_epoch:
            return math.inf
        epochs_left = epochs - self.cursor.epoch
        if self.is_one_shot:
            epochs_left = min(epochs_left, 1)
        if epochs_left <= 0:
            return 0
        return (epochs_left - 1) * self.steps_per_epoch + self.steps_left()

    def _steps_for(self, batches: int) -> int:
        return loaders.count_batches(batches, self.accumulate)

    # Taking a step's batches.

    def take(self) -> Any:
        """The next step's batch, or an `EpochBoundary` in its place."""
        cursor = self.cursor
        if self._records_fetches:
            self._before_last_batch = cursor.before_next_batch()
        if self._takes_single_batches:
            batch = cursor.take()
            self.sizes = [cursor.size]
        else:
            batch = self._take_group()
        if batch is END:
            return self._boundary_in_place_of_a_batch()
        pass_has_ended = cursor.batches_taken == 0  # A short last group has met the end.
        self.at_epoch_boundary = pass_has_ended or cursor.batches_taken >= self._peek_from
        if self._recorder.watchers:
            self._recorder.fingerprint = fingerprints.of_batch(batch)
        return batch

    def put_back(self, batch: Any) -> None:
        """Undo the taking of a batch that was not trained on."""
        batches = batch if self.accumulate > 1 else [batch]
        self.cursor.put_back(batches, self._before_last_batch)

    def _take_group(self) -> Any:
        """Take a step's batches, and as many on every rank. Returns END if there are none."""
        cursor = self.cursor
        if self._workers_may_die:
            position_before = cursor.position(quick=True)
            rng_before = rng.capture()
        group = Group()
        self.sizes = []
        while len(group) < self.accumulate and not self._stop:
            batch = self._unless_stopping(cursor.take)
            if batch is END:
                break
            group.append(batch)
            self.sizes.append(cursor.size)

        size, stop = self._agree_on_group(group)
        if self._workers_may_die and stop:
            # A fetch has failed on some rank, so all stop as if this step had not begun.
            cursor.set_target(position_before)
            rng.restore(rng_before)
            self._stop = stop
            return END
        if size < len(group):
            cursor.batches_taken -= len(group) - size
            del group[size:]
            del self.sizes[size:]
            self._end_epoch_early()
        if not group:
            return END
        return group if self.accumulate > 1 else group[0]

    def totals_by_rank(self, key: str, measure: Callable[[Any], Any]) -> list[Any] | None:
        """Each rank's sum of `measure` over this step's batches, if the fetch has exchanged them.

        From the first call on, each fetch does so, and all measures share that one exchange.
        """
        if ranks.world().size > 1 and key not in self._measures:
            self._measures[key] = measure
            self._ranks_agree_on_each_fetch = True
            self._takes_single_batches = False
        return self._totals.pop(key, None)

    def _agree_on_group(self, group: Group) -> tuple[int, Stop | None]:
        """The size of the ranks' smallest group, and a stop if any of their fetches has failed."""
        if not self._ranks_agree_on_each_fetch:
            return len(group), self._stop
        measured = [list(map(measure, group)) for measure in self._measures.values()]
        answers = ranks.gather((len(group), self._stop, measured), "the next batch")
        size = min(rank_size for rank_size, _, _ in answers)
        for index, key in enumerate(self._measures):
            self._totals[key] = [sum(values[index][:size]) for _, _, values in answers]
        stops = [stop for _, stop, _ in answers if stop]
        return size, min(stops, default=None)

    def _unless_stopping(self, fetch: Callable[[], Any]) -> Any:
        """Return `fetch()`, or END if it fails while a stop is pending."""
        try:
            return fetch()
        except Exception:
            if self._workers_may_die:
                self._stop = self._scope.pending_stop()
            if self._stop is None:
                raise
            return END

    # The end of an epoch.

    def ends_epoch(self) -> EpochBoundary | None:
        """After a step that was `at_epoch_boundary`: the boundary, if the epoch has ended."""
        if self.cursor.batches_taken and not self._peek_on_all_ranks():
            return None
        return EpochBoundary(self.cursor.epoch, _RAN_OUT if self.is_one_shot else None)

    def _peek_on_all_ranks(self) -> bool:
        """Whether the epoch is over on any rank. If so, it is ended on this one too."""
        is_over_here = self._unless_stopping(self.cursor.peek) is True
        if not self._ranks_may_be_uneven:
            return is_over_here
        is_over_anywhere = any(ranks.gather(is_over_here, "the end of an epoch"))
        if is_over_anywhere and not is_over_here:
            self._end_epoch_early()
        return is_over_anywhere

    def _end_epoch_early(self) -> None:
        if self.cursor.batches_taken:
            self.cursor.end_pass()
        if not self._warned_of_uneven_ranks:
            self._warned_of_uneven_ranks = True
            warn(
                "this rank has more batches than another rank. "
                "Each epoch ends with the shortest rank, and the rest is left out",
                any_rank=True,
            )

    def _boundary_in_place_of_a_batch(self) -> EpochBoundary:
        """Work out why the data has given no batch."""
        cursor = self.cursor
        state = self._scope.state
        if self._stop:
            return EpochBoundary(state.epoch, self._stop)
        if cursor.epoch > state.epoch:
            stop = _RAN_OUT if self.is_one_shot else None
            return EpochBoundary(cursor.epoch, stop, fires_hooks=not self.is_live)
        if state.step and (self.is_one_shot or isinstance(cursor.data, Iterator)):
            return EpochBoundary(cursor.epoch, _RAN_OUT)
        raise ValueError(
            f"data must hold at least one batch, got an empty {type(cursor.data).__name__} "
            f"in epoch {state.epoch}"
        )

    # Closing.

    def close(self) -> None:
        """End a loader's workers now. In the garbage collector, that takes seconds."""
        if not self._is_handed_on:
            self.cursor.iterator = None


def feed_of(scope: Scope | None) -> Feed | None:
    """The feed of the scope's run. Hooks open before there is one, and a loop may have none."""
    return None if scope is None else scope._run.feed
