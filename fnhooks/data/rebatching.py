"""Translating a saved position for data with another batch size, length or number of ranks.

A position counts batches, so it means another sample once the batches are cut differently. Where
the order of the samples is known, the position is converted so that the epoch goes on from the same
sample; `positions.py` has an example of each offset that this takes. Otherwise the user is warned.
"""

from __future__ import annotations

import attrs

from fnhooks.data import loaders
from fnhooks.data.cursor import Cursor
from fnhooks.data.positions import Position, Sharding
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import ranks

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
