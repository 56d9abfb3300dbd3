"""Changing which indices a `DataLoader` loads in one pass, by standing in for its batch sampler.

A resume uses this to skip finished batches without loading them, and to go on from the same sample
with another batch size or number of ranks. For `DataLoader(range(10), batch_size=4)`:

    as it is                [0, 1, 2, 3]  [4, 5, 6, 7]  [8, 9]
    skipped = range(1, 2)   [0, 1, 2, 3]                [8, 9]
    batch_offset = 1        [0, 1, 2]     [3, 4, 5, 6]  [7, 8, 9]

With a `rank_offset`, the order that a `DistributedSampler` shares out begins so many samples later.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from torch.utils.data import BatchSampler

if TYPE_CHECKING:
    from fnhooks.data.journal import Journal


class BatchIndices:
    """A stand-in for a batch sampler, for one pass."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.skipped = range(0)  # The numbers of the batches to leave out.
        self.batch_offset = 0
        self.rank_offset = 0
        self.journal: Journal | None = None  # Of what the sampler draws.
        # Is given the number and the indices of each batch after the skipped ones.
        self.after_skipping: Callable[[int, Any], Any] | None = None
        self.sizes: deque[int | None] = deque()  # Of the batches given out, for `sizes.py`.
        self._number = 0  # Of the next batch.

    def __iter__(self) -> Self:
        # A loader with workers calls this twice, and the sampler may draw each time.
        batches = self.original
        if self.batch_offset or self.rank_offset:
            batches = _offset_batches(self.original, self.batch_offset, self.rank_offset)
        self._batches = iter(batches)
        return self

    def __next__(self) -> Any:
        self.skip()
        number = self._number
        indices = self._draw()
        self.sizes.append(operator.length_hint(indices) or None)
        if self.after_skipping and number >= self.skipped.stop:
            return self.after_skipping(number, indices)
        return indices

    def skip(self) -> None:
        """Pass over the skipped batches, if they come next."""
        while self._number in self.skipped:
            self._draw()

    def _draw(self) -> Any:
        self._number += 1
        if self.journal is None:
            return next(self._batches)
        return self.journal.fetch(self._batches.__next__)

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        if name in ("original", "state_dict", "load_state_dict", "update_state_dict"):
            raise AttributeError(name)  # torchdata would take the sampler's state for the pass's.
        return getattr(self.original, name)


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
