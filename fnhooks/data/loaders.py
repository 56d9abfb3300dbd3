"""What can be learnt about the user's data without changing it."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from fnhooks.base import arguments, rng
from fnhooks.base.messages import describe, warn
from fnhooks.data.reach import OPAQUE, reached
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


def stock_parts(data: Any) -> list[Any]:
    """The data, and what it holds under torch's own names. Files list generators in this order."""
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


def _may_give_data(value: Any) -> bool:
    gives = issubclass(kind := type(value), Iterable | Dataset) or hasattr(kind, "__getitem__")
    gives = gives or inspect.isfunction(value)
    return gives and not isinstance(value, (*OPAQUE, torch.nn.Module))


def parts(data: Any) -> list[Any]:
    """The data, with the loaders, samplers and datasets inside it, however they are wrapped."""
    found = [] if is_in_memory(data) else reached(data, _may_give_data).values()
    return list({id(part): part for part in [*stock_parts(data), *found]}.values())


def loaders_among(parts: list[Any]) -> list[Any]:
    return [part for part in parts if isinstance(part, DataLoader)]


def stock_generators(data: Any) -> list[Any]:
    values = (v for part in stock_parts(data) for v in getattr(part, "__dict__", {}).values())
    return list({id(value): value for value in values if rng.is_generator(value)}.values())


def other_generators(data: Any) -> dict[str, Any]:
    """Those of wrapped loaders, transforms and collate functions, by the path to each."""

    def follow(value: Any) -> bool:
        return rng.is_generator(value) or callable(value) or _may_give_data(value)

    if is_in_memory(data) or inspect.isgenerator(data):  # A generator's locals come and go.
        return {}
    stock, found = set(map(id, stock_generators(data))), reached(data, follow).items()
    return {path: v for path, v in found if rng.is_generator(v) and id(v) not in stock}


def generators(data: Any) -> list[Any]:
    """Every random number generator that the data holds."""
    return [*stock_generators(data), *other_generators(data).values()]


def epoch_setters(data: Any, parts: list[Any], stock_only: bool) -> list[Any]:
    """The `set_epoch` methods to call. Data that has its own passes the epoch on itself."""
    if hasattr(data, "set_epoch"):
        return [data.set_epoch]
    stock = stock_parts(data)
    wrapped = () if stock_only or is_one_shot(data) else parts[len(stock) :]
    holders = [*(p for p in stock if hasattr(p, "set_epoch")), *filter(takes_epoch, wrapped)]
    return [part.set_epoch for part in holders]


def takes_epoch(part: Any) -> bool:
    """It asks the class, since a dataset may hold a config that answers to any attribute."""
    return callable(getattr(type(part), "set_epoch", None)) and arguments.takes(part.set_epoch, 1)


def length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None
    except Exception as error:  # Some loaders say so that they have none, or none yet.
        warn(f"len(data) failed with {error!r}, so the data counts as having no length")
        return None


def batch_size(loader: Any) -> int | None:
    return getattr(loader.batch_sampler, "batch_size", None)


def can_rebatch(data: Any, loader: Any) -> bool:
    """Whether the data is this loader's batches, and their size does not change the order."""
    one_order = loader.num_workers <= 1 or not isinstance(loader.dataset, IterableDataset)
    ordinary = type(loader).__iter__ is DataLoader.__iter__ and not has_state_dict(loader)
    same = data is loader or (length(data) is not None and length(data) == length(loader))
    return one_order and ordinary and same and type(loader.batch_sampler) is BatchSampler


def is_one_shot(data: Any) -> bool:
    spent = isinstance(data, Iterator) and not _starts_anew(type(data))
    return spent or getattr(data, "one_shot", None) is True


def _starts_anew(kind: Any) -> bool:
    """Whether an iterator's own `__iter__` resets it, as in many a hand-written loader."""
    if not (inspect.isfunction(kind.__iter__) and inspect.isfunction(kind.__next__)):
        return False
    steps = dis.get_instructions(kind.__iter__)
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    resets = any("reset" in name for name in kind.__iter__.__code__.co_names)
    return resets or not stored.isdisjoint(kind.__next__.__code__.co_names)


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


def is_streamed(parts: list[Any]) -> bool:
    """Whether the data's length, if it has one, is only an estimate."""
    return any(isinstance(part, IterableDataset) for part in parts)


def is_indexed(data: Any) -> bool:
    """Whether it is an ordinary DataLoader, whose batches can be skipped by their indices."""
    ordinary = getattr(type(data), "__iter__", None) is DataLoader.__iter__
    return ordinary and not isinstance(data.dataset, IterableDataset)


def can_skip_by_index(data: Any, asked: bool) -> bool:
    """Workers' generators move on only by loading, so with them it must be safe or `asked` for."""
    return is_indexed(data) and (asked or not data.num_workers or is_surely_fixed(data))


def is_surely_fixed(loader: Any) -> bool:
    """Whether its kind alone shows that loading a batch draws no random number."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    plain = type(dataset) is TensorDataset or is_in_memory(dataset)
    return plain and loader.collate_fn is default_collate


def fetches_quietly(data: Any) -> bool:
    """Whether its kind shows that a fetch within a pass changes no global generator."""
    if not is_indexed(data):
        return is_in_memory(data)
    samplers = (s for s in (data.sampler, data.batch_sampler) if s is not None)
    stock = all(type(sampler).__module__.startswith("torch.") for sampler in samplers)
    return stock and bool(data.num_workers or is_surely_fixed(data))
