"""What can be learnt about the user's data, and done with it, without changing it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from fnhooks.base import rng, wrappers
from fnhooks.base.messages import describe
from fnhooks.state import has_state_dict

_HOLDS_ONE = ("base_dataloader", "batch_sampler", "sampler", "dataset")
_HOLDS_MANY = ("loaders", "datasets")


def check_data(name: str, data: Any, again: bool = False) -> None:
    """Refuse what is not iterable; with `again`, also what is iterable only once."""
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise TypeError(f"{name} must be an iterable of batches, got {describe(data)}")
    if again and is_one_shot(data):
        raise TypeError(
            f"{name} must be iterable more than once, like a list or a loader, got {describe(data)}"
        )


def parts(data: Any) -> list[Any]:
    """The data, with the loaders, samplers and datasets inside it."""
    found = {id(data): data}
    for part in (queue := [data]):
        fields = getattr(part, "__dict__", {})
        inner = [fields.get(name) for name in _HOLDS_ONE]
        for name in _HOLDS_MANY:
            inner += fields[name] if isinstance(fields.get(name), list | tuple) else []
        for item in inner:
            if item is not None and id(item) not in found:
                found[id(item)] = item
                queue.append(item)
    return queue


def generators(data: Any) -> list[Any]:
    """The random number generators that the data and its parts hold as attributes."""
    values = (value for part in parts(data) for value in getattr(part, "__dict__", {}).values())
    return list({id(value): value for value in values if rng.is_generator(value)}.values())


def epoch_setters(data: Any) -> list[Any]:
    """The `set_epoch` methods to call. Data that has its own passes the epoch on itself."""
    holders = [data] if hasattr(data, "set_epoch") else parts(data)
    return [part.set_epoch for part in holders if hasattr(part, "set_epoch")]


def length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def is_one_shot(data: Any) -> bool:
    return isinstance(data, Iterator) or getattr(data, "one_shot", None) is True


def is_live(data: Any) -> bool:
    return getattr(data, "is_live", None) is True


def is_in_memory(data: Any) -> bool:
    """Whether iterating it is free and draws no random number."""
    return type(data) in (list, tuple, range, str, torch.Tensor)


def is_stateful(data: Any) -> bool:
    dataset = data.dataset if isinstance(data, DataLoader) else None
    if isinstance(dataset, IterableDataset) and not has_state_dict(dataset):
        # torchdata would replay it too, but counts those batches twice, which spoils the next save.
        return False
    # Accelerate's loaders have the two methods even where they do not work.
    return has_state_dict(data) and getattr(data, "use_stateful_dataloader", True)


def is_streamed(data: Any) -> bool:
    """Whether its length, if it has one, is only an estimate."""
    return any(isinstance(part, IterableDataset) for part in parts(data))


def has_workers(data: Any) -> bool:
    return any(isinstance(part, DataLoader) and part.num_workers > 0 for part in parts(data))


def drop_workers(data: Any) -> None:
    for part in parts(data):
        wrappers.drop_workers(part)


def is_indexed(data: Any) -> bool:
    """Whether it is an ordinary DataLoader, whose batches can be skipped by their indices."""
    ordinary = getattr(type(data), "__iter__", None) is DataLoader.__iter__
    return ordinary and not isinstance(data.dataset, IterableDataset)


def is_surely_fixed(loader: Any) -> bool:
    """Whether its kind alone shows that loading a batch draws no random number."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    plain = type(dataset) is TensorDataset or is_in_memory(dataset)
    return plain and loader.collate_fn is default_collate


def fetches_quietly(data: Any) -> bool:
    """Whether its kind shows that a fetch within a pass changes no generator."""
    if not is_indexed(data):
        return is_in_memory(data)
    samplers = (data.sampler, data.batch_sampler or data.sampler)
    stock = all(type(sampler).__module__.startswith("torch.") for sampler in samplers)
    return stock and not generators(data) and bool(data.num_workers or is_surely_fixed(data))


def seems_random(loader: Any) -> bool:
    """Whether loading a few samples draws random numbers. A worker tries, to leave no trace."""
    if is_surely_fixed(loader):
        return False
    probe: Any = _Probe(loader.dataset, loader.collate_fn if loader.batch_sampler else None)
    context = loader.multiprocessing_context
    return all(DataLoader(probe, None, num_workers=1, multiprocessing_context=context))


class _Probe:
    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self.collate = dataset, collate

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> bool:
        size, unshared = 8 if self.collate else None, torch.Generator()
        before = rng.capture()
        try:
            next(iter(DataLoader(self.dataset, size, collate_fn=self.collate, generator=unshared)))
        except Exception:  # It may need its own `worker_init_fn`, so nothing can be said.
            return True
        return bool(rng.changed(before, rng.capture()))


class Indices:
    """Stands in for a loader's sampler, to leave out the first `skip` batches of a pass."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.skip = sampler, 0

    def __iter__(self) -> Iterator[Any]:
        self.current = itertools.islice(self.sampler, self.skip, None)
        return self.current

    def __len__(self) -> int:
        return len(self.sampler)


@contextlib.contextmanager
def indices_of(loader: Any) -> Iterator[Indices]:
    """Iterators that are made inside the block read their indices from the stand-in."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    indices = vars(loader)[name] = Indices(getattr(loader, name))
    try:
        yield indices
    finally:
        vars(loader)[name], indices.skip = indices.sampler, 0
