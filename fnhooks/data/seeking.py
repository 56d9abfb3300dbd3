"""The way back to a place in the data, and the signs on it that the data is not as it was."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
from torch.utils.data import DataLoader

from fnhooks.base import alarm, fingerprints, ranks, rng
from fnhooks.base.bars import bar_class, patient_stderr
from fnhooks.base.resume_status import DECLARE, ResumeStatus
from fnhooks.data import loaders
from fnhooks.data.batch_indices import indices_of
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.positions import EpochStart, LookAhead, Position, SamplerState
from fnhooks.wrappers import workers

_LONG_REPLAY_SECONDS = 60
_ANOTHER_BATCH = (
    "the epoch begins with another batch than it did. Either the data has changed, or it draws on "
    "something that is not saved: seed it, use no persistent workers with a random dataset, or "
    + DECLARE
)


def seek(cursor: Cursor, status: ResumeStatus, skip_by_index: bool = False) -> None:
    """Go to the cursor's goal. The global generators and the extras are left as they are."""
    if (goal := cursor.target) is None:
        return
    contents, own_state = cursor.data_parts, cursor.stateful and goal.loader is not None
    extras, suspect = contents.extras_now(), status.suspect
    if goal.taken and (loss := _known_loss(cursor, own_state)):
        suspect(loss)
    with rng.preserved():
        for loader in contents.loaders:
            workers.drop_workers(loader)
        if own_state:
            _load(cursor, goal, status)
        elif goal.taken:
            _skip(cursor, goal, status, loaders.can_skip_by_index(cursor.data, skip_by_index))
        else:
            _start_workers(cursor, goal)
        if goal.peek:
            _fetch_again(cursor, goal.peek)
    contents.load_extras(extras)
    cursor.target, ownerless = None, _restore(cursor, goal)
    if cursor.items is None:
        cursor.watching = _watching(cursor, goal.carried, ownerless, suspect)
    elif ownerless:
        suspect(_no_owner(ownerless))


def _known_loss(cursor: Cursor, own_state: bool) -> str | None:
    contents = cursor.data_parts
    if any(one.num_workers > 1 and not getattr(one, "in_order", True) for one in contents.loaders):
        return "with in_order=False, samples may be lost or repeated; leave it out"
    if own_state and any(map(workers.drops_its_buffer, contents.parts)):
        return (
            "the stream's state omits the samples in its shuffle buffer, so they are lost. "
            "A plain DataLoader replays the epoch and loses none"
        )
    return None


def _restore(cursor: Cursor, goal: Position) -> list[str]:
    cursor.data_parts.search_again()  # The pass may have made a generator, or replaced one.
    return cursor.data_parts.restore(goal)


def _no_owner(paths: list[str]) -> str:
    return (
        f"the data has no generator for the saved state of data{', data'.join(paths[:3])}. "
        f"Make it before the run and keep its name, or {DECLARE}"
    )


@contextlib.contextmanager
def _watching(
    cursor: Cursor, carried: SamplerState, ownerless: list[str], report: Callable[[str], object]
) -> Iterator[None]:
    """Report what the data has lost, but for what the `set_epoch` in the block makes anew."""
    before = cursor.carryover.attributes()
    yield
    if ownerless:
        cursor.data_parts.search_again()
    if lost := cursor.carryover.lost(carried, before):
        report(lost)
    elif ownerless := [path for path in ownerless if path not in cursor.data_parts.owners]:
        report(_no_owner(ownerless))


def _start_workers(cursor: Cursor, goal: Position) -> None:
    """A loader whose workers are running draws less at the start of a pass."""
    for loader in cursor.data_parts.loaders if (goal.start or goal).workers_started else ():
        if loader.persistent_workers:
            iter(loader)


def _fetch_again(cursor: Cursor, peek: LookAhead) -> None:
    cursor.data_parts.restore(peek)
    cursor.peeked = peek
    for _ in range(peek.count):
        cursor.ahead.append(cursor.first() if cursor.items is None else next(cursor.items, END))
    cursor.ahead[: len(peek.batches)] = peek.batches


def _load(cursor: Cursor, goal: Position, status: ResumeStatus) -> None:
    if goal.taken and loaders.has_stock_order(cursor.data):  # So one more pass changes nothing.
        _start_workers(cursor, goal)
        _check_first(status, goal.start, next(_begin_again(cursor, goal), END), [])
        workers.drop_iterator(cursor.data)
    cursor.data.load_state_dict(goal.loader)
    cursor.passes += not cursor.passes
    if goal.taken:
        _begin_again(cursor, goal)
    elif isinstance(cursor.data, DataLoader):
        iter(cursor.data)  # torchdata applies its state here, and draws more than at other times.
    else:
        cursor.just_loaded = True


def _begin_again(cursor: Cursor, goal: Position) -> Iterator[Any]:
    if start := goal.start:
        cursor.data_parts.restore(start)
        cursor.data_parts.load_extras(start.extras)
    items = cursor.begin(start.wrapped_too if start else True)
    if start := start or cursor.start:
        cursor.start = attrs.evolve(start, shift=goal.shift, lag=goal.lag)
    return items


def _skip(cursor: Cursor, goal: Position, status: ResumeStatus, by_index: bool) -> None:
    """Pass over the finished batches. By index, only the first is loaded, to be compared."""
    lost: list[str] = []
    cursor.watching = _watching(cursor, goal.start.carried if goal.start else {}, [], lost.append)
    loaded = int(not by_index or bool(goal.start and goal.start.first))
    with contextlib.ExitStack() as stack:
        if stands_in := by_index or goal.shift or goal.lag:
            indices = stack.enter_context(indices_of(cursor.data_parts.loaders[0]))
        _start_workers(cursor, goal)
        if stands_in:
            indices.shift, indices.lag = goal.shift, goal.lag
        if by_index and cursor.data.num_workers:  # They are handed their indices within `iter`.
            indices.gap = range(loaded, goal.taken)
        items = _begin_again(cursor, goal)
        _check_first(status, goal.start, next(items, END) if loaded else None, lost)
        if by_index:
            items = iter(()) if cursor.data.num_workers else indices.current
        # Not `islice`: it would call `iter` again, at which a hand-written iterator may start anew.
        rest = map(next, itertools.repeat(items, goal.taken - loaded))
        if by_index or loaders.is_in_memory(cursor.data):
            sum(1 for _ in rest)
        else:
            _replay(rest, goal.taken)


def _check_first(
    status: ResumeStatus, start: EpochStart | None, batch: Any, lost: list[str]
) -> None:
    """The first batch is better evidence than the attributes that were `lost`."""
    differs, first = None, start and start.first
    if isinstance(first, int):
        differs = first != fingerprints.digest(batch, _counted_by_version_2)
    elif isinstance(first, list):
        differs = fingerprints.differ(first, fingerprints.of_batch(batch), in_detail=False)
    if differs or (lost and differs is None):
        status.suspect(lost[0] if lost else _ANOTHER_BATCH)


def _counted_by_version_2(leaf: Any) -> bool:
    return fingerprints.is_on_host(leaf) and not isinstance(leaf, str | float)


def _replay(batches: Iterable[Any], total: int) -> None:
    began, told = time.monotonic(), not ranks.is_main()
    if ranks.is_main():
        title = "fnhooks: replaying finished batches"
        batches = bar_class()(batches, title, total, initial=1, mininterval=1, file=patient_stderr)
    for done, _ in enumerate(batches, 1):
        alarm.progress()
        seconds = time.monotonic() - began
        if not told and seconds > 1 and seconds / done * total > _LONG_REPLAY_SECONDS:
            told = True
            logging.getLogger("fnhooks").warning(
                "fnhooks: replaying %d finished batches will take about %.0f minutes. If the data "
                "is endless and keeps nothing, pass live(data); for a DataLoader whose dataset "
                "draws no random numbers, pass skip_by_index=True",
                total,
                seconds / done * total / 60,
            )
