"""Bringing the data back to a saved position, and noticing on the way if the data has changed.

Most data cannot jump to a batch, so the epoch is replayed. For a shuffled stream that was saved
after 40 batches of epoch 2, `seek` does this:

    1. Restore the generators and the data's attributes to how they stood when epoch 2 began.
    2. Call `set_epoch(2)` and `iter(data)`, which gives the same shuffle as then.
    3. Fetch the first batch, and compare it with its saved checksum.
    4. Fetch 39 more batches and discard them. Each draws what it drew then; see `journal.py`.
    5. Fetch again any batch that had been fetched but not trained on.
    6. Put the global generators back, and give the data's own, and its attributes, their saved
       values.

There are two short cuts. A `DataLoader` over a map-style dataset passes over its sampler's indices
in step 4, and its workers are given their saved states. Data with a `state_dict` loads that.

A position counts batches, so it means another sample after a change of batch size or of ranks.
Where the order of the samples is known, `rebatched` converts it so that the epoch goes on from the
same sample; `positions.py` has an example of each offset. Otherwise the user is warned.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from fnhooks.data import loaders
from fnhooks.data.batch_indices import BatchIndices
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.feed import Feed
from fnhooks.data.positions import Bookmark, EpochStart, Position, Prefetch, Sharding
from fnhooks.data.resume_status import EXTRAS_REMEDY, ResumeStatus
from fnhooks.engine import alarm, ranks
from fnhooks.engine.formatting import best_effort_stderr, tqdm_class
from fnhooks.engine.kinds import has_state_dict
from fnhooks.wrappers import rng, workers

if TYPE_CHECKING:
    from fnhooks.data.worker_states import WorkerLink
    from fnhooks.loop import Run

_REPLAY_FAILED = (
    "fnhooks: the data failed while this resume was replaying the epoch's finished batches, "
    "without the training step. If the data takes what the step makes, keep that in "
    "State(extras=...) and pass live(data), which is not replayed"
)


def set_target(run: Run, feed: Feed, skip_by_index: bool) -> None:
    """Tell the feed where the run goes on. It goes there when the first batch is asked for."""
    state = run.state
    status = run.scope.shared(ResumeStatus)
    if feed.goes_on_live:
        return
    cursor = feed.cursor
    resumed = bool(run.origin.file)
    position = _position_to_go_on_from(run, feed.accumulate)
    _check_split(position, cursor)
    if not resumed:
        position = _for_live_objects(position, cursor, run.bookmark)
    if state.step or state.epoch or state.epoch_step or resumed or position.prefetch:
        cursor.set_target(rebatched(position, cursor, status))
        is_untouched = not resumed and _has_same_data(run.bookmark, cursor)
        if is_untouched and not (position.batches_taken or position.prefetch):
            cursor.target = None  # An earlier call of `fit` has left this very data there.
        else:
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


def _check_split(position: Position, cursor: Cursor) -> None:
    for sizes, checksum in position.split.items():
        if cursor.split.get(sizes, checksum) != checksum:
            raise ValueError(
                "the data is a Subset of other samples than the checkpoint was trained on, so the "
                "run would train on samples that it had held out. Give random_split a generator, "
                "as in generator=torch.Generator().manual_seed(0), and start the run afresh. To "
                "train on another split on purpose, use load_weights in place of resume="
            )


def _has_same_data(bookmark: Bookmark, cursor: Cursor) -> bool:
    return bookmark.data is not None and bookmark.data() is cursor.data


def _for_live_objects(position: Position, cursor: Cursor, bookmark: Bookmark) -> Position:
    """The position of a returned state. What the script has done to the data since then stands."""
    is_in_a_pass = bool(position.batches_taken or position.prefetch)
    start = position.epoch_start if is_in_a_pass and not position.earlier_passes else None
    if start and not _has_same_data(bookmark, cursor) and not cursor.attributes.continues_earlier:
        start = attrs.evolve(start, attributes=None, workers=[])
    return attrs.evolve(
        position,
        attributes=cursor.attributes.changed(),
        epoch_offset=cursor.epochs.offset(position.epoch + is_in_a_pass),
        epoch_start=start,  # An iterator that the data keeps cannot go back to an earlier pass.
        earlier_passes=[],
        journals=position.journals[-1:] if start else [],
    )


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
    holder = _holder_of_loader_state(cursor, target)
    is_unordered = any(map(_is_unordered, data_parts.loaders))
    if target.batches_taken and is_unordered:
        status.suspect("with in_order=False, samples may be lost or repeated; leave it out")

    with rng.preserved(), contextlib.ExitStack() as stack:
        if extras := data_parts.extras:  # Also if the data fails, since a save may follow.
            stack.callback(extras.load, extras.copy())
        _drop_iterators(cursor, target)
        if holder is not None:
            _load_loader_state(cursor, holder, target, status)
        elif loaders.is_live(cursor.data):  # It was not yet marked so when it was saved.
            cursor.begin_pass(fetch=False)
        elif target.batches_taken or target.epoch_start:
            _replay(cursor, target, status, skip_by_index)
        else:
            _start_persistent_workers(cursor, target.workers_started, target.workers)
        if target.prefetch:
            _prefetch_again(cursor, target.prefetch)
    cursor.set_epoch_in_wrappers = True

    if target.attributes is not None:
        cursor.attributes.restore(target.attributes)
    cursor.epochs.accept(target.epoch_offset)
    data_parts.search_again()  # The pass may have made a generator, or replaced one.
    is_running_ahead = data_parts.has_threads and cursor.iterator is not None
    # A thread's generator is where the replay has left it.
    missing = [] if is_running_ahead else data_parts.restore_rng(target.rng_states)
    if missing:
        status.suspect(
            f"the data has no generator for the saved state of data{missing[0]}. Make it before "
            f"the run and keep its name, or {EXTRAS_REMEDY}"
        )
    cursor.go_on(target)


def _holder_of_loader_state(cursor: Cursor, target: Position) -> Any:
    if target.loader_state is None:
        return None
    if cursor.state_holder is None and has_state_dict(cursor.data):
        return cursor.data  # An older file has the state of each such loader.
    return cursor.state_holder


def _drop_iterators(cursor: Cursor, target: Position) -> None:
    is_needed = target.epoch_start is not None and target.epoch_start.had_unused_iterator
    for loader in cursor.data_parts.loaders:
        keeps_one = workers.workers_started(loader) or workers.is_of_torchdata(loader)
        if keeps_one and not (is_needed and workers.has_unused_iterator(loader)):
            workers.drop_iterator(loader)


def _is_unordered(loader: Any) -> bool:
    return bool(loader.num_workers > 1 and not getattr(loader, "in_order", True))


# The ways to the position.


def _replay(cursor: Cursor, target: Position, status: ResumeStatus, skip_by_index: bool) -> None:
    """Go back to `epoch_start`, and from there through the finished batches."""
    if start := target.epoch_start:
        _start_persistent_workers(cursor, start.workers_started, start.workers)
        _restore_epoch_start(cursor, start)
        cursor.journals_to_replay = list(target.journals)
    else:
        _start_persistent_workers(cursor, target.workers_started, [])
    cursor.epoch -= len(target.earlier_passes)
    later_starts = list(target.later_starts)
    for fetches in target.earlier_passes:
        _discard_showing_progress(_fetches(cursor, fetches), fetches)
        cursor.iterator = None
        cursor.epoch += 1
        if later_starts:
            rng.restore(later_starts.pop(0))
    if not target.batches_taken:
        return

    indices = None
    skips = _can_skip(cursor, target, skip_by_index)
    if skips or target.batch_offset or target.rank_offset:
        indices = BatchIndices(workers.index_sampler(cursor.data_parts.loaders[0]))
        indices.batch_offset = target.batch_offset
        indices.rank_offset = target.rank_offset
        cursor.indices = indices
    to_load = target.batches_taken
    if indices is not None and skips:
        # At least one, to compare it. Whole rounds are skipped, so each worker keeps its turn.
        to_load = (to_load - 1) % max(1, cursor.data_parts.loaders[0].num_workers) + 1
        indices.skipped = range(to_load, target.batches_taken)
        if link := _link_with_states(cursor, target):
            indices.after_skipping = link.plan_skip(target.workers[0])

    batches = _fetches(cursor, to_load)
    next(batches, None)
    checksums = {target.first_batch, cursor.first_batch} - {None}
    if len(checksums) > 1:
        status.suspect(
            "the epoch begins with another batch than it did. Either the data has changed, or it "
            f"draws on something that is not saved: seed it, or {EXTRAS_REMEDY}"
        )
    if skips or loaders.is_in_memory(cursor.data):
        deque(batches, maxlen=0)
    else:
        _discard_showing_progress(batches, to_load)
    if indices is not None:
        with contextlib.suppress(StopIteration):  # The data may have become shorter.
            indices.skip()


def _can_skip(cursor: Cursor, target: Position, user_has_asked: bool) -> bool:
    loader = cursor.indexed
    if loader is None:
        return False
    if user_has_asked or loaders.loads_without_rng(loader):
        return True
    knows_workers = bool(_link_with_states(cursor, target))
    return target.can_skip and (knows_workers or not loader.num_workers)


def _link_with_states(cursor: Cursor, target: Position) -> WorkerLink | None:
    """The link to the first loader's workers, if the target has their states."""
    return cursor.links[0] if target.workers and target.workers[0] else None


def _load_loader_state(cursor: Cursor, holder: Any, target: Position, status: ResumeStatus) -> None:
    """Let data that has a `load_state_dict` find the position itself."""
    if target.batches_taken and target.epoch_start:
        _restore_epoch_start(cursor, target.epoch_start)
    holder.load_state_dict(target.loader_state)
    cursor.passes_begun = max(cursor.passes_begun, 1)  # The data may now be asked for its state.
    _give_to_workers(cursor, target.workers)
    if target.dataset_has_ended and holder is not cursor.data:
        cursor.fetches_by_pass = [target.batches_taken]
        cursor.epoch_start = target.epoch_start
        cursor.iterator = iter(())
    elif target.batches_taken:
        cursor.begin_pass(fetch=False)
        begins_late = inspect.isgenerator(cursor.iterator) and cursor.data_parts.loaders
        if begins_late and not isinstance(holder, loaders.Stream):  # That seeks for itself.
            _fetch_as_the_epoch_began(cursor, target, status)
    elif workers.is_of_torchdata(workers.bare_loader(holder)):
        cursor.start_workers(holder)  # torchdata applies its state here, and draws more than later.
    else:
        cursor.loaded_between_passes = True


def _fetch_as_the_epoch_began(cursor: Cursor, target: Position, status: ResumeStatus) -> None:
    """A generator begins its loader's pass at its first fetch, and the loader shuffles then."""
    cursor.prefetch = Prefetch(loader_state=target.loader_state)
    cursor.prefetched.append(cursor.fetch())
    in_this_process = [one for one in cursor.data_parts.loaders if not one.num_workers]
    if not all(map(loaders.loads_without_rng, in_this_process)):
        status.suspect(
            "the data's load_state_dict goes on in a new pass of its loader, so samples that draw "
            "random numbers get other ones. Without a state_dict, the data is resumed exactly"
        )


def _prefetch_again(cursor: Cursor, prefetch: Prefetch) -> None:
    """Repeat the fetches of the batches that were not trained on."""
    cursor.data_parts.restore_rng(prefetch.rng_states)
    cursor.prefetch = prefetch
    for _ in range(prefetch.count - len(cursor.prefetched)):
        cursor.prefetched.append(cursor.fetch())
    cursor.prefetched[: len(prefetch.batches)] = prefetch.batches


# Beginning the epoch as it began.


def _restore_epoch_start(cursor: Cursor, start: EpochStart) -> None:
    if start.attributes is not None:
        cursor.attributes.restore(start.attributes)
    cursor.epochs.accept(start.epoch_offset)
    cursor.set_epoch_in_wrappers = start.set_epoch_in_wrappers
    cursor.data_parts.search_again()
    cursor.data_parts.restore_rng(start.rng_states)
    if cursor.data_parts.extras:
        cursor.data_parts.extras.load(start.extras)


def _start_persistent_workers(cursor: Cursor, were_running: bool, states: list[Any]) -> None:
    """Start them if they were running, since a loader then draws less at the start of a pass."""
    if not were_running:
        return
    for loader in cursor.data_parts.loaders:
        if loader.persistent_workers and not workers.workers_started(loader):
            cursor.start_workers(loader)
    _give_to_workers(cursor, states)


def _give_to_workers(cursor: Cursor, states: list[Any]) -> None:
    """They get these states as their next pass begins."""
    for link, reports in zip(cursor.links, states, strict=False):
        if link is not None and reports:
            link.unsent = dict(reports)


# Discarding batches.


def _fetches(cursor: Cursor, count: int) -> Iterator[Any]:
    """An error in the data gets a note that it came from a replay."""
    try:
        for _ in range(count):
            batch = cursor.fetch()
            if batch is END:
                return
            yield batch
    except Exception as error:
        with contextlib.suppress(AttributeError):  # A frozen exception cannot take a note.
            error.add_note(_REPLAY_FAILED)
        raise


def _discard_showing_progress(batches: Iterable[Any], total: int) -> None:
    """On rank 0, draw a bar if it takes more than a second."""
    if ranks.is_main():
        title = "fnhooks: replaying finished batches"
        batches = tqdm_class()(
            batches, title, total, mininterval=1, delay=1, file=best_effort_stderr
        )
    for _ in batches:
        alarm.progress()


_RANKS_CHANGED = "the number of ranks has changed"


def rebatched(saved: Position, cursor: Cursor, status: ResumeStatus) -> Position:
    """The position in the cursor's data that corresponds to the saved one."""
    sharding = cursor.sharding
    replicas_changed = (
        saved.sharding is not None
        and sharding is not None
        and saved.sharding.num_replicas != sharding.num_replicas
    )
    if saved.saved_world_size or replicas_changed:
        return _for_other_ranks(saved, cursor, status)

    new_sizes = cursor.batch_sizes()
    old_sizes = saved.batch_sizes or new_sizes
    # Of several loaders, some may not be trained on, so only the data's length tells then.
    has_one_loader = len(old_sizes) == len(new_sizes) == 1
    if has_one_loader and old_sizes != new_sizes:
        return _for_other_batch_size(saved, old_sizes[0], cursor, status)
    if saved.length not in (None, cursor.length):
        return _for_other_length(saved, cursor, status)
    return saved


def data_changes(saved: Position, cursor: Cursor) -> list[str]:
    """How the data is seen to differ, without reading it. Other ranks may share it otherwise."""
    if saved.saved_world_size:
        return []
    if saved.length not in (None, cursor.length):
        return [f"the data had {saved.length} batches, and now has {cursor.length}"]
    if None not in (saved.contents, cursor.contents) and saved.contents != cursor.contents:
        return ["the data holds other values"]
    return []


def warn_of_other_ranks(status: ResumeStatus, ranks_then: int, ranks_now: int) -> None:
    """Tell the user that the data order differs, because the number of ranks has changed."""
    status.intended_change = _RANKS_CHANGED
    _warn_of_other_order(status, _describe_ranks(ranks_then, ranks_now))


# Another length or batch size.


def _for_other_length(saved: Position, cursor: Cursor, status: ResumeStatus) -> Position:
    position = _with_todays_sizes(saved, cursor)
    if not saved.batches_taken:
        status.intended_change = "the data has another length"
        return attrs.evolve(position, prefetch=None)
    status.inexact(
        f"the data had {saved.length} batches and now has {cursor.length}. The rest of this epoch "
        "therefore differs from an unbroken run. To avoid that, change the data at the end of an "
        "epoch"
    )
    return attrs.evolve(position, batch_offset=0, rank_offset=0)


def _for_other_batch_size(
    saved: Position, old_size: int | None, cursor: Cursor, status: ResumeStatus
) -> Position:
    status.intended_change = "the batch size has changed"
    position = _with_todays_sizes(saved, cursor)
    if not saved.batches_taken:
        return attrs.evolve(position, prefetch=None)
    loader = cursor.data_parts.loaders[0]
    new_size = loaders.batch_size(loader)
    if old_size and new_size:
        position = _after_samples(position, _samples_taken(saved, old_size), new_size)
    if old_size and loaders.can_rebatch(cursor.data, loader):
        return position
    status.inexact(
        f"the batch size was {[old_size]} and is now {[new_size]}, and this data cannot go on from "
        "the same sample. Change it at an epoch's end, or use a plain DataLoader"
    )
    return attrs.evolve(position, batch_offset=0, rank_offset=0)


def _with_todays_sizes(saved: Position, cursor: Cursor) -> Position:
    position = saved.without_checks()  # The first batch is bound to differ.
    if saved.batches_taken:  # So is the state of each worker.
        position = attrs.evolve(position, workers=[])
    return attrs.evolve(position, length=cursor.length, batch_sizes=cursor.batch_sizes())


def _samples_taken(position: Position, batch_size: int) -> int:
    """The samples that one rank has taken in this epoch."""
    return position.batches_taken * batch_size - position.batch_offset


def _after_samples(position: Position, samples: int, batch_size: int) -> Position:
    """The position after so many samples, counted as batches of which the first may be short."""
    batches = loaders.count_batches(samples, batch_size)
    batch_offset = batches * batch_size - samples
    return attrs.evolve(position, batches_taken=batches, batch_offset=batch_offset, prefetch=None)


# Another number of ranks.


def _for_other_ranks(saved: Position, cursor: Cursor, status: ResumeStatus) -> Position:
    """Let today's ranks share what is left of the epoch. The saved RNG states are dropped."""
    world_size = ranks.world().size
    status.intended_change = _RANKS_CHANGED
    if saved.saved_world_size:
        change = _describe_ranks(saved.saved_world_size, world_size)
    else:
        change = "the data is shared among another number of ranks"
    epoch_begin = Position(
        epoch=saved.epoch,
        batches_taken=0,
        length=cursor.length,
        batch_sizes=cursor.batch_sizes(),
        sharding=cursor.sharding,
    )

    old = saved.sharding
    new = cursor.sharding
    if old and new and old.has_same_order(new) and saved.batch_sizes:
        status.inexact(
            f"{change}; the samples are the same, and the bits are not. Training goes on with the "
            "samples that were left, but random draws and rounding differ, so the results will "
            "not equal those of an unbroken run"
        )
        if not saved.batches_taken:
            return epoch_begin
        samples_per_rank = _samples_taken(saved, saved.batch_sizes[0] or 0)
        samples_done = samples_per_rank * old.num_replicas + saved.rank_offset
        return _after_shared_samples(epoch_begin, samples_done, new, cursor)

    advice = ". To keep the order, give both runs a DataLoader with a DistributedSampler"
    _warn_of_other_order(status, change, advice)
    # Leave the same fraction of the epoch as was left.
    if saved.length and cursor.length:
        batches_taken = saved.batches_taken * cursor.length // saved.length
    else:
        batches_taken = saved.batches_taken * (saved.saved_world_size or world_size) // world_size
    return attrs.evolve(epoch_begin, batches_taken=batches_taken)


def _after_shared_samples(
    epoch_begin: Position, samples_done: int, sharding: Sharding, cursor: Cursor
) -> Position:
    """Each rank's position once all ranks together have taken `samples_done` samples."""
    batch_sampler = cursor.data_parts.loaders[0].batch_sampler
    sampler = batch_sampler.sampler
    samples_left = max(0, sharding.dataset_size - samples_done)
    drop_last = getattr(sampler, "drop_last", False)
    # The ranks take one sample each in a round, so rounds are counted as batches are.
    left_per_rank = loaders.count_batches(samples_left, sharding.num_replicas, drop_last)
    done_per_rank = len(sampler) - left_per_rank
    if not done_per_rank:
        return epoch_begin
    rank_offset = samples_done - done_per_rank * sharding.num_replicas
    position = attrs.evolve(epoch_begin, rank_offset=rank_offset)
    return _after_samples(position, done_per_rank, batch_sampler.batch_size)


def _describe_ranks(ranks_then: int, ranks_now: int) -> str:
    return f"the checkpoint is from {ranks_then} rank(s) and this run has {ranks_now}"


def _warn_of_other_order(status: ResumeStatus, change: str, advice: str = "") -> None:
    status.inexact(f"{change}, so the data order differs. Weights and optimizer are loaded{advice}")
