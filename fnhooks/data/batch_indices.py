"""Changing which indices a `DataLoader` loads in one pass, by standing in for its batch sampler.

A resume uses this to skip finished batches without loading them, and to go on from the same sample
with another batch size or number of ranks. For `DataLoader(range(10), batch_size=4)`:

    as it is                [0, 1, 2, 3]  [4, 5, 6, 7]  [8, 9]
    skipped = range(1, 2)   [0, 1, 2, 3]                [8, 9]
    batch_offset = 1        [0, 1, 2]     [3, 4, 5, 6]  [7, 8, 9]

With a `rank_offset`, the order that a `DistributedSampler` shares out begins so many samples later.

The stand-in also counts the samples of each batch. An iterable dataset has no indices, so its
`collate_fn` is made to return that number together with the batch.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from torch.utils.data import BatchSampler, DataLoader

from fnhooks.data import loaders
from fnhooks.wrappers import workers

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
        self.sizes: deque[int | None] = deque()  # Of the batches given out, for `counting`.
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


_END = object()


def with_sizes(data: Iterable[Any]) -> Iterator[tuple[Any, int | None]]:
    """One pass over the data: each batch with its number of samples, or None if no loader tells.

    Examples:
        >>> [size for _, size in with_sizes(DataLoader(range(5), batch_size=2))]
        [2, 2, 1]
    """
    with counting(data) as with_size:
        batches = iter(data)
        item = next(batches, _END)  # A wrapper begins its loader's pass only now.
    while item is not _END:
        yield with_size(item)
        item = next(batches, _END)


@contextlib.contextmanager
def counting(
    data: Any, indices: BatchIndices | None = None
) -> Iterator[Callable[[Any], tuple[Any, int | None]]]:
    """Begin a pass in the block. The function turns each of its items into a batch and its size.

    `indices` is the stand-in that the loader's batch sampler already has, if any.
    """
    loader = workers.bare_loader(data)
    if not loaders.is_from_loader(data) or loader.batch_sampler is None:
        yield lambda batch: (batch, None)
    elif loaders.batches_by_index(data) and getattr(loader, "in_order", True):
        if indices is None:
            indices = BatchIndices(loader.batch_sampler)
        with workers.with_index_sampler(loader, indices):
            yield lambda batch: (batch, indices.sizes.popleft() if indices.sizes else None)
    elif type(data).__iter__ is DataLoader.__iter__ and not loader.persistent_workers:
        # Persistent workers would keep this function, and a subclass would see its pairs.
        collate_fn = functools.partial(_collate_and_count, loader.collate_fn)
        with workers.replaced(loader, collate_fn=collate_fn):
            yield tuple
    else:
        yield lambda batch: (batch, loader.batch_size if loader.drop_last else None)


def _collate_and_count(collate_fn: Callable[[Any], Any], samples: Any) -> tuple[Any, int]:
    size = len(samples)
    return collate_fn(samples), size
