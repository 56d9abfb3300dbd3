"""Carrying the position in the data between a run's bookmark and its feed.

The bookmark gets its position from a checkpoint, or from a state that an earlier `fit` returned.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fnhooks.data import rebatching, seeking
from fnhooks.data.feed import Feed
from fnhooks.data.positions import Position
from fnhooks.data.resume_status import ResumeStatus

if TYPE_CHECKING:
    from fnhooks.loop import Run


def new_run_id() -> str:
    return os.urandom(8).hex()


class Bookmark(NamedTuple):
    """What a returned state carries in `_bookmark`, so that `fit` can go on from it."""

    run_id: str
    position: dict[str, Any] | None = None  # In the data, in the form that checkpoints store.
    iterator: Any = None  # The data itself, if it is an iterator that is partly used up.
    prefetched: tuple[Any, ...] = ()  # Batches that were taken from it, and not trained on.
    hook_extras: tuple[str, ...] = ()  # The extras that hooks added.
    notes: dict[str, Any] | None = None  # See `Scope.notes`.

    def __reduce__(self) -> tuple[Any, ...]:
        # An iterator cannot be pickled, so a pickle only says that there was one.
        had_iterator = None if self.iterator is None else True
        return Bookmark, tuple(self._replace(iterator=had_iterator, prefetched=()))

    def __deepcopy__(self, memo: object) -> Self:
        return self


def set_target(run: Run, feed: Feed, skip_by_index: bool) -> None:
    """Tell the feed where the run goes on. It goes there when the first batch is asked for."""
    state = run.state
    status = run.scope.shared(ResumeStatus)
    cursor = feed.cursor
    resumed = bool(run.origin.file)
    position = _position_to_go_on_from(run, feed.accumulate)
    if state.step or state.epoch or state.epoch_step or resumed or position.prefetch:
        cursor.set_target(rebatching.rebatched(position, cursor, status))
        feed.plan_seek(functools.partial(seeking.seek, cursor, status, skip_by_index))
    is_used_iterator = run.bookmark.iterator is not None and isinstance(cursor.data, Iterator)
    if not resumed and (feed.is_one_shot or is_used_iterator):
        cursor.continue_without_seeking(run.bookmark.iterator, run.bookmark.prefetched)
    if feed.is_live:
        status.reason_for_other_batches = "the data is live"
    same_accumulate = position.accumulate in (None, feed.accumulate)
    if not same_accumulate:
        status.intended_change = "accumulate has changed"
    same_epoch_length = state.steps_per_epoch in (None, feed.steps_per_epoch)
    same_batches_taken = position.batches_taken == cursor.batches_taken
    same_steps = same_accumulate and same_epoch_length and same_batches_taken
    # If the epoch is now cut into other steps, count `epoch_step` back from the steps that remain.
    if cursor.batches_taken and feed.steps_per_epoch and not same_steps:
        run.state = state.evolve(epoch_step=max(0, feed.steps_per_epoch - feed.steps_left()))


def _position_to_go_on_from(run: Run, accumulate: int) -> Position:
    """The bookmark's, unless the state's counters have been moved since it was made."""
    state = run.state
    if run.bookmark.position:
        position = Position.from_stored(run.bookmark.position)
        if position.epoch == state.epoch and position.epoch_step in (None, state.epoch_step):
            # A returned state may go on with other data, which is no fault.
            return position if run.origin.file else position.without_checks()
    return Position(epoch=state.epoch, batches_taken=state.epoch_step * accumulate)


def stored_position(run: Run, feed: Feed | None) -> dict[str, Any] | None:
    """The run's position in the form that a checkpoint stores."""
    return feed.position(run.state) if feed else run.bookmark.position


def update_bookmark(run: Run, feed: Feed | None) -> None:
    """Note the position, so that the state which the run returns can go on from it."""
    run.bookmark = run.bookmark._replace(position=stored_position(run, feed))
    if feed is None:
        return
    cursor = feed.cursor
    is_partly_used = cursor.iterator is cursor.data or (
        feed.is_one_shot and bool(cursor.prefetched)
    )
    if is_partly_used:
        prefetched = tuple(cursor.prefetched)
        run.bookmark = run.bookmark._replace(iterator=cursor.data, prefetched=prefetched)
    else:
        run.bookmark = run.bookmark._replace(iterator=None, prefetched=())
