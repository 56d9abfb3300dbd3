"""Bringing the data back to a saved position, and noticing on the way if the data has changed.

Most data cannot jump to a batch, so the epoch is replayed. For a shuffled `DataLoader` that was
saved after 40 batches of epoch 2, `seek` does this:

    1. Restore the generators to how they stood when epoch 2 began.
    2. Call `set_epoch(2)` and `iter(loader)`, which gives the same shuffle as then.
    3. Fetch the first batch, and compare it with its saved fingerprint.
    4. Fetch 39 more batches and discard them. The last few are compared with their fingerprints.
    5. Fetch again any batch that had been fetched but not trained on.
    6. Put the global generators back, and give the data's own their states from the save.

There are two faster ways. Where it is safe, step 4 passes over the sampler's indices and loads no
sample. Data with a `state_dict` of its own loads that state in place of step 4.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
from torch.utils.data import DataLoader

from fnhooks.data import batch_indices, loaders, rebatching
from fnhooks.data.batch_checks import check_first_batch, checking_recent_batches
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.feed import Feed
from fnhooks.data.positions import Position, Prefetch, SamplerState
from fnhooks.data.resume_status import EXTRAS_REMEDY, ResumeStatus
from fnhooks.engine import alarm, ranks
from fnhooks.engine.bars import best_effort_stderr, tqdm_class
from fnhooks.wrappers import rng, workers

if TYPE_CHECKING:
    from fnhooks.loop import Run

_LONG_REPLAY_SECONDS = 60
_REPLAY_FAILED = (
    "fnhooks: the data failed while this resume was replaying the epoch's finished batches, "
    "without the training step. If the data takes what the step makes, keep that in "
    "State(extras=...) and pass live(data), which is not replayed"
)


def set_target(run: Run, feed: Feed, skip_by_index: bool) -> None:
    """Tell the feed where the run goes on. It goes there when the first batch is asked for."""
    state = run.state
    status = run.scope.shared(ResumeStatus)
    cursor = feed.cursor
    resumed = bool(run.origin.file)
    position = _position_to_go_on_from(run, feed.accumulate)
    if state.step or state.epoch or state.epoch_step or resumed or position.prefetch:
        cursor.set_target(rebatching.rebatched(position, cursor, status))
        feed.plan_seek(functools.partial(seek, cursor, status, skip_by_index))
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


def seek(cursor: Cursor, status: ResumeStatus, skip_by_index: bool = False) -> None:
    """Go to the cursor's target. The global generators and the extras are left as they are."""
    target = cursor.target
    if target is None:
        return
    data_parts = cursor.data_parts
    has_loader_state = cursor.is_stateful and target.loader_state is not None
    if target.batches_taken:
        message = _inexact_setting(cursor, has_loader_state)
        if message:
            status.suspect(message)

    with rng.preserved(), _extras_preserved(cursor):
        for loader in data_parts.loaders:
            workers.drop_workers(loader)
        if has_loader_state:
            _load_loader_state(cursor, target, status)
        elif not target.batches_taken:
            _start_persistent_workers(cursor, target)
        elif loaders.is_live(cursor.data):  # It was not yet marked so when it was saved.
            cursor.begin_pass()
        elif loaders.can_skip_by_index(cursor.data, skip_by_index):
            _skip_by_index(cursor, target, status)
        else:
            _replay(cursor, target, status)
        if target.prefetch:
            _prefetch_again(cursor, target.prefetch)

    data_parts.search_again()  # The pass may have made a generator, or replaced one.
    missing_paths = data_parts.restore_rng(target.rng_states)
    cursor.target = None
    if cursor.iterator is None:  # The next `set_epoch` may yet make what is missing.
        cursor.around_set_epoch = _reporting_lost_state(
            cursor, target.sampler_state, missing_paths, status.suspect
        )
    elif missing_paths:
        status.suspect(_describe_missing_generators(missing_paths))


@contextlib.contextmanager
def _extras_preserved(cursor: Cursor) -> Iterator[None]:
    """Undo what the block does to the data's extras, also if it fails: a save may follow."""
    extras = cursor.data_parts.extras
    states = extras.copy() if extras else {}
    try:
        yield
    finally:
        if extras:
            extras.load(states)


# The ways to the position.


def _replay(cursor: Cursor, target: Position, status: ResumeStatus) -> None:
    """Begin the epoch again, and fetch and discard its finished batches."""
    lost_state: list[str] = []
    _watch_next_set_epoch(cursor, target, report=lost_state.append)
    with contextlib.ExitStack() as stack:
        if target.batch_offset or target.rank_offset:
            stack.enter_context(_with_stand_in_sampler(cursor, target))
        else:
            _start_persistent_workers(cursor, target)
        iterator = _begin_epoch_again(cursor, target)
        batches = _noting_failure(_next_items(iterator, target.batches_taken))
        first_batch = next(batches, END)
        check_first_batch(status, target, first_batch, lost_state)
        other_batches = checking_recent_batches(first_batch, batches, target, status)
        if loaders.is_in_memory(cursor.data):
            _discard(other_batches)
        else:
            _discard_showing_progress(other_batches, target.batches_taken)


def _skip_by_index(cursor: Cursor, target: Position, status: ResumeStatus) -> None:
    """Begin the epoch again, and load none of its finished batches but the first, to compare it."""
    lost_state: list[str] = []
    _watch_next_set_epoch(cursor, target, report=lost_state.append)
    epoch_start = target.epoch_start
    batches_to_load = 1 if epoch_start and epoch_start.first_batch else 0
    has_workers = cursor.data.num_workers > 0
    with _with_stand_in_sampler(cursor, target) as indices:
        if has_workers:  # They are handed their indices within `iter`, so say it beforehand.
            indices.skipped = range(batches_to_load, target.batches_taken)
        iterator = _begin_epoch_again(cursor, target)
        first_batch = next(iterator, END) if batches_to_load else None
        check_first_batch(status, target, first_batch, lost_state)
        if not has_workers:  # The indices are drawn as they are needed, so drop them now.
            _discard(_next_items(indices.current, target.batches_taken - batches_to_load))


def _load_loader_state(cursor: Cursor, target: Position, status: ResumeStatus) -> None:
    """Let data that has a `load_state_dict` find the position itself."""
    if target.batches_taken and loaders.has_stock_order(cursor.data):
        # With torch's own samplers one more pass changes nothing, so the first batch is checked.
        _start_persistent_workers(cursor, target)
        first_batch = next(_begin_epoch_again(cursor, target), END)
        check_first_batch(status, target, first_batch, lost_state=[])
        workers.drop_iterator(cursor.data)
    cursor.data.load_state_dict(target.loader_state)
    cursor.passes_begun = max(cursor.passes_begun, 1)  # The data may now be asked for its state.
    if target.batches_taken:
        _begin_epoch_again(cursor, target)
    elif isinstance(cursor.data, DataLoader):
        iter(cursor.data)  # torchdata applies its state here, and draws more than at other times.
    else:
        cursor.loaded_between_passes = True


def _prefetch_again(cursor: Cursor, prefetch: Prefetch) -> None:
    """Repeat the fetches of the batches that were not trained on."""
    cursor.data_parts.restore_rng(prefetch.rng_states)
    cursor.prefetch = prefetch
    for _ in range(prefetch.count):
        cursor.prefetched.append(cursor.fetch())
    # A batch that the position holds replaces its second fetch, which may have drawn other numbers.
    cursor.prefetched[: len(prefetch.batches)] = prefetch.batches


# Beginning the epoch as it began.


def _start_persistent_workers(cursor: Cursor, target: Position) -> None:
    """Start them if they were running, since a loader then draws less at the start of a pass."""
    if target.epoch_start:
        were_running = target.epoch_start.workers_started
    else:
        were_running = target.workers_started
    if not were_running:
        return
    for loader in cursor.data_parts.loaders:
        if loader.persistent_workers:
            iter(loader)


@contextlib.contextmanager
def _with_stand_in_sampler(
    cursor: Cursor, target: Position
) -> Iterator[batch_indices.BatchIndices]:
    """Start the persistent workers, and give the target's offsets to a pass begun in the block."""
    with batch_indices.standing_in(cursor.data_parts.loaders[0]) as indices:
        # Their iterator keeps the sampler that it is made with, which must be the stand-in.
        _start_persistent_workers(cursor, target)
        indices.batch_offset = target.batch_offset
        indices.rank_offset = target.rank_offset
        yield indices


def _begin_epoch_again(cursor: Cursor, target: Position) -> Iterator[Any]:
    epoch_start = target.epoch_start
    if epoch_start:
        cursor.data_parts.restore_rng(epoch_start.rng_states)
        if cursor.data_parts.extras:
            cursor.data_parts.extras.load(epoch_start.extras)
        iterator = cursor.begin_pass(epoch_start.set_epoch_in_wrappers)
    else:
        iterator = cursor.begin_pass()
        epoch_start = cursor.epoch_start
    if epoch_start:
        cursor.epoch_start = attrs.evolve(
            epoch_start, batch_offset=target.batch_offset, rank_offset=target.rank_offset
        )
    return iterator


# Discarding batches.


def _next_items(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    # `islice` would call `iter` again, at which a hand-written iterator may start anew.
    for _ in range(count):
        item = next(iterator, END)
        if item is END:
            return
        yield item


def _noting_failure(batches: Iterator[Any]) -> Iterator[Any]:
    """Pass on replayed batches. An error in the data gets a note that it came from a replay."""
    try:
        yield from batches
    except Exception as error:
        with contextlib.suppress(AttributeError):  # A frozen exception cannot take a note.
            error.add_note(_REPLAY_FAILED)
        raise


def _discard(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def _discard_showing_progress(batches: Iterable[Any], total: int) -> None:
    """On rank 0, draw a bar, and say once how to avoid a replay that is going to be long."""
    started_at = time.monotonic()
    may_advise = ranks.is_main()
    if ranks.is_main():
        title = "fnhooks: replaying finished batches"
        batches = tqdm_class()(
            batches, title, total, initial=1, mininterval=1, file=best_effort_stderr
        )
    for done, _ in enumerate(batches, 1):
        alarm.progress()
        seconds = time.monotonic() - started_at
        expected_seconds = seconds / done * total
        if may_advise and seconds > 1 and expected_seconds > _LONG_REPLAY_SECONDS:
            may_advise = False
            logging.getLogger("fnhooks").warning(
                "fnhooks: replaying %d finished batches will take about %.0f minutes. If the data "
                "is endless and keeps nothing, pass live(data); for a DataLoader whose dataset "
                "draws no random numbers, pass skip_by_index=True",
                total,
                expected_seconds / 60,
            )


# Signs that the data is not as it was.


def _inexact_setting(cursor: Cursor, has_loader_state: bool) -> str | None:
    """Describe a setting with which no resume in the middle of an epoch can be exact."""
    for loader in cursor.data_parts.loaders:
        if loader.num_workers > 1 and not getattr(loader, "in_order", True):
            return "with in_order=False, samples may be lost or repeated; leave it out"
    if has_loader_state and any(map(workers.is_hf_shuffle_buffer, cursor.data_parts.parts)):
        return (
            "the stream's state omits the samples in its shuffle buffer, so they are lost. "
            "A plain DataLoader replays the epoch and loses none"
        )
    return None


def _watch_next_set_epoch(
    cursor: Cursor, target: Position, report: Callable[[str], object]
) -> None:
    """Have the next `set_epoch` report any sampler state that the resume has lost."""
    saved = target.epoch_start.sampler_state if target.epoch_start else {}
    cursor.around_set_epoch = _reporting_lost_state(cursor, saved, [], report)


@contextlib.contextmanager
def _reporting_lost_state(
    cursor: Cursor, saved: SamplerState, missing_paths: list[str], report: Callable[[str], object]
) -> Iterator[None]:
    """Report lost sampler state or generators, unless the `set_epoch` in the block remakes them."""
    attributes_before = cursor.sampler_watch.attributes()
    yield
    if missing_paths:
        cursor.data_parts.search_again()
    if message := cursor.sampler_watch.describe_lost_state(saved, attributes_before):
        report(message)
        return
    generators = cursor.data_parts.generators_by_path
    still_missing = [path for path in missing_paths if path not in generators]
    if still_missing:
        report(_describe_missing_generators(still_missing))


def _describe_missing_generators(paths: list[str]) -> str:
    listed = ", ".join(f"data{path}" for path in paths[:3])
    return (
        f"the data has no generator for the saved state of {listed}. "
        f"Make it before the run and keep its name, or {EXTRAS_REMEDY}"
    )
