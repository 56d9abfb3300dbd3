"""Carrying the position in the data between a run's bookmark and its feed.

The bookmark gets its position from a checkpoint, or from a state that an earlier `fit` returned.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from fnhooks.data import rebatching, seeking
from fnhooks.data.feed import Feed
from fnhooks.data.positions import Position
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine.runtime import Runtime


def set_target(run: Runtime, feed: Feed, status: ResumeStatus, skip_by_index: bool) -> None:
    """Tell the feed where the run goes on. It goes there when the first batch is asked for."""
    state = run.state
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


def _position_to_go_on_from(run: Runtime, accumulate: int) -> Position:
    """The bookmark's, unless the state's counters have been moved since it was made."""
    state = run.state
    if run.bookmark.position:
        position = Position.from_stored(run.bookmark.position)
        if position.epoch == state.epoch and position.epoch_step in (None, state.epoch_step):
            # A returned state may go on with other data, which is no fault.
            return position if run.origin.file else position.without_checks()
    return Position(epoch=state.epoch, batches_taken=state.epoch_step * accumulate)


def stored_position(run: Runtime, feed: Feed | None) -> dict[str, Any] | None:
    """The run's position in the form that a checkpoint stores."""
    return feed.position(run.state) if feed else run.bookmark.position


def update_bookmark(run: Runtime, feed: Feed | None) -> None:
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
