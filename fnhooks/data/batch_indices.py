"""A stand-in for a loader's batch sampler."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler


class Indices:
    """Makes a pass's first batch `shift` samples short, and leaves out the `gap` after it.

    With a `lag`, the order that the ranks share begins so many samples later.
    """

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.gap, self.shift, self.lag = sampler, range(0), 0, 0

    def __iter__(self) -> Iterator[Any]:
        is_moved = self.shift or self.lag
        batches = _moved(self.sampler, self.shift, self.lag) if is_moved else self.sampler
        self.current, gap = iter(batches), self.gap
        return (batch for number, batch in enumerate(self.current) if number not in gap)

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)


def _moved(batches: BatchSampler, shift: int, lag: int) -> Iterator[list[Any]]:
    indices: Any = _turned(batches.sampler, lag) if lag else iter(batches.sampler)
    yield list(itertools.islice(indices, batches.batch_size - shift))
    yield from BatchSampler(indices, batches.batch_size, batches.drop_last)


def _turned(sampler: Any, lag: int) -> Iterator[int]:
    """As a `DistributedSampler` does, it pads with the order's first samples."""
    alone = copy.copy(sampler)
    alone.rank, alone.num_replicas = 0, 1
    alone.num_samples = alone.total_size = len(sampler.dataset)
    order, own = list(alone), range(sampler.rank, sampler.total_size, sampler.num_replicas)
    return (order[(position + lag) % len(order)] for position in own)


@contextlib.contextmanager
def indices_of(loader: Any) -> Iterator[Indices]:
    """Iterators that are made inside the block read their indices from the stand-in."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    indices = vars(loader)[name] = Indices(getattr(loader, name))
    try:
        yield indices
    finally:
        vars(loader)[name] = indices.sampler
        # Persistent workers' iterator keeps the stand-in.
        indices.gap, indices.shift, indices.lag = range(0), 0, 0
