"""A stand-in for a loader's sampler, through which a pass can begin at any sample."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler


class Indices:
    """Makes a pass's first batch `shift` samples short, and leaves out the `gap` after it."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.gap, self.shift = sampler, range(0), 0

    def __iter__(self) -> Iterator[Any]:
        batches = _shifted(self.sampler, self.shift) if self.shift else self.sampler
        self.current, gap = iter(batches), self.gap
        return (batch for number, batch in enumerate(self.current) if number not in gap)

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)


def _shifted(batches: BatchSampler, shift: int) -> Iterator[list[Any]]:
    indices: Any = iter(batches.sampler)
    yield list(itertools.islice(indices, batches.batch_size - shift))
    yield from BatchSampler(indices, batches.batch_size, batches.drop_last)


@contextlib.contextmanager
def indices_of(loader: Any) -> Iterator[Indices]:
    """Iterators that are made inside the block read their indices from the stand-in."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    indices = vars(loader)[name] = Indices(getattr(loader, name))
    try:
        yield indices
    finally:
        vars(loader)[name] = indices.sampler
        indices.gap, indices.shift = range(0), 0  # Persistent workers' iterator keeps the stand-in.
