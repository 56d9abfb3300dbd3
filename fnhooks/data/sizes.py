"""How many samples a `DataLoader` has collated into each batch, whatever shape the batch has.

With a dataset that has indices, those are counted as the batch sampler gives them. An iterable
dataset has none, so its `collate_fn` is made to return the number together with the batch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from fnhooks.data import loaders
from fnhooks.data.batch_indices import BatchIndices
from fnhooks.wrappers import workers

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
