"""Telling a feed where its run stands."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from fnhooks.base.resume_status import ResumeStatus
from fnhooks.data import rebatching, seeking
from fnhooks.data.cursor import Cursor
from fnhooks.data.feed import Feed, Feeding
from fnhooks.data.positions import Position
from fnhooks.run.layers import LayerScope
from fnhooks.run.runtime import Bookmark


def set_target(feed: Feed, scope: LayerScope, skip_by_index: bool) -> None:
    """At the bookmark's place, unless the state's counters have moved on since."""
    state, cursor, status = scope.state, feed.cursor, scope.shared(ResumeStatus)
    resumed, bookmark = bool(scope.resumed_from), scope.bookmark
    place = Position.of(bookmark.place) if bookmark.place else None
    if not place or place.epoch != state.epoch or place.epoch_step not in (None, state.epoch_step):
        place = Position(epoch=state.epoch, taken=state.epoch_step * feed.accumulate)
    elif not resumed:  # A returned state may go on with other data.
        place = place.unchecked()
    if state.step or state.epoch or state.epoch_step or resumed or place.peek:
        cursor.set_target(rebatching.rebatched(place, cursor, status))
        feed.measure_pass()
        feed.seek_target = functools.partial(seeking.seek, cursor, status, skip_by_index)
    was_under_way = bookmark.iterator is not None and isinstance(cursor.data, Iterator)
    if not resumed and (feed.one_shot or was_under_way):
        _go_on(cursor, bookmark)
    if feed.live:
        status.reason_not_verified = "the data is live"
    if place.accumulate not in (None, feed.accumulate):
        status.intended_change = "accumulate has changed"
    same_steps = (
        place.accumulate in (None, feed.accumulate)
        and state.steps_per_epoch in (None, feed.steps_per_epoch)
        and place.taken == cursor.taken
    )
    if cursor.taken and feed.steps_per_epoch and not same_steps:
        scope.state = state.evolve(epoch_step=max(0, feed.steps_per_epoch - feed.steps_left()))


def _go_on(cursor: Cursor, bookmark: Bookmark) -> None:
    """Skip nothing: the data is an iterator that stands at the goal already."""
    is_the_same = bookmark.iterator is cursor.data
    goal, cursor.target, ahead = cursor.target, None, list(bookmark.ahead if is_the_same else ())
    if goal and (cursor.taken or ahead):
        # Asked for its iterator again, a hand-written one might begin anew.
        is_under_way = is_the_same and isinstance(cursor.data, Iterator)
        cursor.items, cursor.passes = cursor.data if is_under_way else iter(cursor.data), 1
        cursor.start, cursor.peeked, cursor.ahead = goal.start, goal.peek, ahead


def place(scope: LayerScope) -> dict[str, Any] | None:
    feed = scope.shared(Feeding).feed
    return feed.position(scope.state) if feed else scope.bookmark.place


def leave(scope: LayerScope) -> None:
    """Let the state that is returned go on from here."""
    scope.mark(place=place(scope))
    if feed := scope.shared(Feeding).feed:
        cursor = feed.cursor
        under_way = cursor.items is cursor.data or (feed.one_shot and bool(cursor.ahead))
        iterator, ahead = (cursor.data, tuple(cursor.ahead)) if under_way else (None, ())
        scope.mark(iterator=iterator, ahead=ahead)
