"""Calling `set_epoch` on the data before each pass, and warning where the call has no effect.

A `DistributedSampler` repeats one order until it is told the epoch. A plain loop has to remember
that call; here it is made for every sampler and dataset that the data holds.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DistributedSampler

from fnhooks.data import discovery, loaders
from fnhooks.data.discovery import DataParts
from fnhooks.engine import arguments
from fnhooks.engine.messages import warn


def set_epoch(data: Any, data_parts: DataParts, epoch: int, in_wrappers: bool) -> None:
    """Tell the data the epoch. With `in_wrappers`, also tell what a user's wrapper holds."""
    if hasattr(data, "set_epoch"):  # Such data passes the epoch on itself.
        data.set_epoch(epoch)
        return
    receivers = [part for part in data_parts.stock_parts if hasattr(part, "set_epoch")]
    if in_wrappers and not loaders.is_one_shot(data):
        receivers += [part for part in data_parts.other_parts if _takes_epoch(part)]
    for part in receivers:
        part.set_epoch(epoch)


def _takes_epoch(part: Any) -> bool:
    # Ask the class, since a dataset may hold a config that answers to any attribute.
    has_method = callable(getattr(type(part), "set_epoch", None))
    return has_method and arguments.accepts_arguments(part.set_epoch, 1)


def warn_if_epoch_is_stuck(data: Any, data_parts: DataParts) -> None:
    """In a later epoch, warn if the code that loads the samples still has the first epoch."""
    stuck_part = _part_copied_to_persistent_workers(data_parts)
    if stuck_part is not None:
        warn(
            f"set_epoch cannot reach the copies of {type(stuck_part).__name__} in persistent "
            "workers, so every epoch is the first; use persistent_workers=False. Persistent "
            "workers keep their own copy of the data, which never learns the new epoch"
        )
        return
    samplers = [part for part in data_parts.parts if isinstance(part, DistributedSampler)]
    if samplers and all(map(_shuffles_as_in_epoch_0, samplers)) and not loaders.is_stateful(data):
        warn(
            f"set_epoch cannot reach the DistributedSampler in {type(data).__name__}, so every "
            "epoch has one order; pass the epoch on in your own set_epoch, by calling "
            "sampler.set_epoch(epoch) there"
        )


def _part_copied_to_persistent_workers(data_parts: DataParts) -> Any:
    """A part of a dataset that takes the epoch but cannot pass it to the workers, or None."""
    for loader in data_parts.loaders:
        if not loader.persistent_workers:
            continue
        in_dataset = discovery.search(loader.dataset)
        for part in in_dataset.stock_parts + in_dataset.other_parts:
            if _takes_epoch(part) and not _has_shared_memory(part):
                return part
    return None


def _has_shared_memory(part: Any) -> bool:
    """Whether one of its attributes is shared between processes, and so may carry the epoch."""
    for value in getattr(part, "__dict__", {}).values():
        if issubclass(type(value), torch.Tensor):
            if value.is_shared():
                return True
        elif type(value).__module__.startswith("multiprocessing"):
            return True
    return False


def _shuffles_as_in_epoch_0(sampler: Any) -> bool:
    # A subclass may lack both attributes, as those of transformers lack `shuffle`.
    return bool(getattr(sampler, "shuffle", True) and getattr(sampler, "epoch", None) == 0)
