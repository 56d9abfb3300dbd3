"""What the kind of the user's data tells about it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from fnhooks.base import ranks
from fnhooks.base.kinds import has_state_dict
from fnhooks.base.messages import describe, warn
from fnhooks.data.positions import Sharing


def check_data(name: str, data: Any, again: bool = False) -> None:
    """Refuse what is not iterable; with `again`, also what is iterable only once."""
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise TypeError(f"{name} must be an iterable of batches, got {describe(data)}")
    if again and is_one_shot(data):
        raise TypeError(
            f"{name} must be iterable more than once, like a list or a loader, got {describe(data)}"
        )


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


def sharing(loader: Any) -> Sharing | tuple[()]:
    """How its sampler shares out an order that does not depend on the number of ranks, if so."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        seed = int(sampler.seed) if sampler.shuffle else None
        return Sharing(sampler.num_replicas, len(sampler.dataset), seed)
    alone = type(sampler) is SequentialSampler and ranks.world().size == 1
    return Sharing(1, len(sampler), None) if alone else ()


def is_one_shot(data: Any) -> bool:
    """Whether it is sure to give one pass. An iterator with code of its own may begin anew."""
    built_in = isinstance(data, Iterator) and not inspect.isfunction(type(data).__iter__)
    return built_in or getattr(data, "one_shot", None) is True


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


def has_stock_order(data: Any) -> bool:
    """Whether it is a loader that takes its samples by index, from torch's own samplers."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    kinds = (type(one) for one in (data, data.sampler, data.batch_sampler) if one is not None)
    return all(kind.__module__.startswith(("torch.", "torchdata.")) for kind in kinds)


def fetches_quietly(data: Any) -> bool:
    """Whether its kind shows that a fetch within a pass changes no global generator."""
    if not is_indexed(data):
        return is_in_memory(data)
    return has_stock_order(data) and bool(data.num_workers or is_surely_fixed(data))
