"""What the type of the user's data tells about it, without iterating over it.

`fit` takes any iterable, and how a resume gets back to a batch depends on its kind. A list is
free to read again, a `DataLoader` can skip indices, torchdata's loader has a `state_dict`, and a
generator gives one pass only.
"""

from __future__ import annotations

import inspect
import queue
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from fnhooks.data.positions import Sharding
from fnhooks.engine import ranks
from fnhooks.engine.kinds import has_state_dict
from fnhooks.engine.messages import describe
from fnhooks.wrappers import workers


class Stream:
    """The type of the data that `live` and `paired` return, which says itself how it behaves."""

    is_live: bool  # It must never be read ahead, and a resume does not replay it.
    is_one_shot: bool  # It gives one pass only.


# Any data.


def check_data(name: str, data: Any, again: bool = False) -> None:
    """Refuse what is not iterable. With `again`, also refuse what is iterable only once."""
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise TypeError(f"{name} must be an iterable of batches, got {describe(data)}")
    if again and is_one_shot(data):
        raise TypeError(
            f"{name} must be iterable more than once, like a list or a loader, got {describe(data)}"
        )


def length(data: Any) -> int | None:
    """`len(data)`, or None if the data has no length."""
    try:
        return len(data)
    except Exception:  # Loaders raise all kinds of errors when they have no length yet.
        return None


def is_one_shot(data: Any) -> bool:
    """Whether the data is sure to give one pass only."""
    if isinstance(data, Stream):
        return data.is_one_shot
    # An iterator whose `__iter__` is written in Python may begin anew.
    return isinstance(data, Iterator) and not inspect.isfunction(type(data).__iter__)


def is_live(data: Any) -> bool:
    return isinstance(data, Stream) and data.is_live


def is_in_memory(data: Any) -> bool:
    """Whether iterating over the data is free and draws no random number."""
    return type(data) in (list, tuple, range, str, torch.Tensor)


def state_holder(data: Any) -> Any:
    """What a resume loads a `state_dict` into, in place of a replay: the data or its dataset."""
    loader = workers.bare_loader(data)
    if not workers.is_loader(loader):
        return data if has_state_dict(data) else None
    is_iterable = isinstance(loader.dataset, IterableDataset)
    dataset_has_state = has_state_dict(loader.dataset)
    if not has_state_dict(loader):
        # Accelerate's wrapper reads ahead, so the dataset's state would be ahead too.
        is_read_directly = loader is data and _iterates_as_usual(loader) and not loader.num_workers
        can_load = is_read_directly and is_iterable and dataset_has_state
        return loader.dataset if can_load else None
    if is_iterable:
        # Without one, torchdata would replay too, but count those batches twice at the next save.
        return data if dataset_has_state else None
    # Skipping indices is as quick as torchdata's own way, and brings back Accelerate's shuffle.
    # That way would also draw anew the order of a sampler that keeps no state.
    sampler_has_state = any(map(has_state_dict, (loader.sampler, loader.batch_sampler)))
    can_skip = has_stock_order(loader) or not sampler_has_state
    is_plain = workers.is_of_torchdata(loader) and not dataset_has_state and can_skip
    return None if is_plain or loader is not data else data


def is_streamed(parts: list[Any]) -> bool:
    """Whether data with these parts has a length that is only an estimate, if it has one."""
    return any(isinstance(part, IterableDataset) for part in parts)


# Skipping batches.


def indexed_loader(data: Any) -> Any:
    """The loader whose batches the data's are, if those can be skipped by their indices."""
    loader = workers.bare_loader(data)
    if not batches_by_index(data):
        return None
    if workers.has_unused_iterator(loader):  # It is too late to stand in for its sampler.
        return None
    # Accelerate's wrapper loads a batch ahead. That must draw nothing in this process.
    return loader if loader is data or loader.num_workers or loads_without_rng(loader) else None


def is_from_loader(data: Any) -> bool:
    """Whether it is a loader, or Accelerate's wrapper that passes on each batch of one."""
    if type(data).__name__ == "DataLoaderShard":
        return not data.skip_batches
    return workers.is_loader(data)


def batches_by_index(data: Any) -> bool:
    """Whether each of the data's batches is what a loader makes of its sampler's next indices."""
    loader = workers.bare_loader(data)
    is_loaded = is_from_loader(data) and _iterates_as_usual(loader)
    return is_loaded and not isinstance(loader.dataset, IterableDataset)


def _iterates_as_usual(loader: Any) -> bool:
    iterate = getattr(type(loader), "__iter__", None)
    return iterate is DataLoader.__iter__ or workers.is_of_torchdata(loader)


def has_stock_order(data: Any) -> bool:
    """Whether the data is a loader whose order torch's own samplers settle as a pass begins."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    if _draws_as_it_goes(getattr(data.batch_sampler, "sampler", data.sampler)):
        return False
    parts = [part for part in (data, data.sampler, data.batch_sampler) if part is not None]
    return all(type(part).__module__.startswith(("torch.", "torchdata.")) for part in parts)


def _draws_as_it_goes(sampler: Any) -> bool:
    """Whether it draws within a pass from a generator that the step may move too."""
    if type(sampler) is not RandomSampler or sampler.generator is None:
        return False
    return sampler.replacement or len(sampler) > len(sampler.data_source)


def fetch_keeps_rng(data: Any) -> bool:
    """Whether the data's type shows that a fetch within a pass depends on no generator."""
    loader = indexed_loader(data)
    if loader is None:
        return is_in_memory(data)
    return has_stock_order(loader) and bool(loader.num_workers or loads_without_rng(loader))


def loads_without_rng(loader: Any) -> bool:
    """Whether types alone show that loading a batch draws no random number."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    only_looks_up = type(dataset) is TensorDataset or is_in_memory(dataset)
    return only_looks_up and loader.collate_fn is default_collate


# Batch sizes and ranks.


def batch_size(loader: Any) -> int | None:
    return getattr(loader.batch_sampler, "batch_size", None)


def cuts_evenly(data: Any, loader: Any) -> bool:
    """Whether the data is this loader's batches, of which only the last can be short."""
    is_stock = type(loader.batch_sampler).__module__.startswith(("torch.", "torchdata."))
    has_indices = not isinstance(loader.dataset, IterableDataset)
    is_in_order = getattr(loader, "in_order", True) and not getattr(data, "skip_batches", 0)
    batches = length(loader.batch_sampler) if is_stock and has_indices and is_in_order else None
    return batches is not None and batches == length(data)


def count_batches(items: int, size: int, drop_last: bool = False) -> int:
    """How many batches of this size the items make."""
    return int(items // size if drop_last else (items + size - 1) // size)


def can_rebatch(data: Any, loader: Any) -> bool:
    """Whether the data is this loader's batches, and their size does not change the order."""
    workers_interleave = loader.num_workers > 1 and isinstance(loader.dataset, IterableDataset)
    is_ordinary = type(loader).__iter__ is DataLoader.__iter__ and not has_state_dict(loader)
    same_batches = data is loader or (length(data) is not None and length(data) == length(loader))
    has_stock_batches = type(loader.batch_sampler) is BatchSampler
    return is_ordinary and same_batches and has_stock_batches and not workers_interleave


def sharding(loader: Any) -> Sharding | None:
    """How the ranks share the samples, if their order does not depend on the number of ranks."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        seed = int(sampler.seed) if sampler.shuffle else None
        return Sharding(sampler.num_replicas, len(sampler.dataset), seed)
    if type(sampler) is SequentialSampler and ranks.world().size == 1:
        return Sharding(num_replicas=1, dataset_size=len(sampler), seed=None)
    return None


class _Live(Stream):
    """The iterator that `live` returns."""

    is_live = True
    is_one_shot = True

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._items)

    # Data with a state of its own is never replayed, and this one's state is always "now".
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def live(stream: Iterable[Any] | queue.Queue[Any]) -> Iterator[Any]:
    """Mark data as live: it is never read ahead, and a resume does not replay it.

    Use `live` for a camera, and for endless data that keeps no state, such as random crops of a
    corpus.

    Args:
        stream: An iterable, or a queue. Putting `None` in the queue ends the data.

    Examples:
        >>> frames = queue.Queue()
        >>> for frame in ("a", "b", None):
        ...     frames.put(frame)
        >>> list(live(frames))
        ['a', 'b']
    """
    if isinstance(stream, Iterable):
        return _Live(iter(stream))
    if not hasattr(stream, "get"):
        raise TypeError(f"stream must be an iterable or a queue, got {describe(stream)}")

    def until_none() -> Iterator[Any]:
        while True:
            frame = stream.get()
            if frame is None:
                return
            yield frame

    return _Live(until_none())
