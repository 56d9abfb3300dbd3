"""Changing which indices a `DataLoader` loads in one pass, by standing in for its batch sampler.

A resume uses this to skip finished batches without loading them, and to go on from the same sample
with another batch size or number of ranks. For `DataLoader(range(10), batch_size=4)`:

    as it is                [0, 1, 2, 3]  [4, 5, 6, 7]  [8, 9]
    skipped = range(1, 2)   [0, 1, 2, 3]                [8, 9]
    batch_offset = 1        [0, 1, 2]     [3, 4, 5, 6]  [7, 8, 9]

With a `rank_offset`, the order that a `DistributedSampler` shares out begins so many samples later.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler


@contextlib.contextmanager
def standing_in(loader: Any) -> Iterator[BatchIndices]:
    """Iterators that the loader makes inside the block read their indices from the stand-in."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    stand_in = BatchIndices(getattr(loader, name))
    vars(loader)[name] = stand_in  # A `DataLoader` refuses a plain assignment.
    try:
        yield stand_in
    finally:
        vars(loader)[name] = stand_in.sampler
        stand_in.clear_settings()  # The iterator of persistent workers keeps it for later passes.


class BatchIndices:
    """A stand-in for a batch sampler. Its settings apply to each pass that begins afterwards."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.clear_settings()

    def clear_settings(self) -> None:
        self.skipped = range(0)  # The numbers of the batches to leave out.
        self.batch_offset = 0
        self.rank_offset = 0

    def __iter__(self) -> Iterator[Any]:
        # This is no generator function, so that the sampler draws its numbers when it would alone.
        batches = self.sampler
        if self.batch_offset or self.rank_offset:
            batches = _offset_batches(self.sampler, self.batch_offset, self.rank_offset)
        self.current = iter(batches)  # Advancing this skips a batch, if there are no workers.
        skipped = self.skipped
        return (batch for number, batch in enumerate(self.current) if number not in skipped)

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        # `self.sampler` would recurse in a copy that has no attributes yet.
        return getattr(vars(self).get("sampler"), name)


def _offset_batches(
    batch_sampler: BatchSampler, batch_offset: int, rank_offset: int
) -> Iterator[list[Any]]:
    indices: Any
    if rank_offset:
        indices = _rotated_indices(batch_sampler.sampler, rank_offset)
    else:
        indices = iter(batch_sampler.sampler)
    yield list(itertools.islice(indices, batch_sampler.batch_size - batch_offset))
    yield from BatchSampler(indices, batch_sampler.batch_size, batch_sampler.drop_last)


def _rotated_indices(sampler: Any, rank_offset: int) -> Iterator[int]:
    """This rank's indices from a `DistributedSampler` whose order begins `rank_offset` later."""
    single_rank = copy.copy(sampler)
    single_rank.rank = 0
    single_rank.num_replicas = 1
    single_rank.num_samples = len(sampler.dataset)
    single_rank.total_size = len(sampler.dataset)
    order = list(single_rank)
    turns_of_this_rank = range(sampler.rank, sampler.total_size, sampler.num_replicas)
    # Past the end it pads with the order's first samples, as a `DistributedSampler` does.
    return (order[(turn + rank_offset) % len(order)] for turn in turns_of_this_rank)
