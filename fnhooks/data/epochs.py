"""Telling the data which epoch begins."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DistributedSampler

from fnhooks.base import arguments
from fnhooks.base.messages import warn
from fnhooks.data import discovery, loaders
from fnhooks.data.discovery import DataParts


def setters(data: Any, contents: DataParts, wrapped_too: bool) -> list[Any]:
    """The `set_epoch` methods to call. Data that has its own passes the epoch on itself."""
    if hasattr(data, "set_epoch"):
        return [data.set_epoch]
    holders = [part for part in contents.stock_parts if hasattr(part, "set_epoch")]
    if wrapped_too and not loaders.is_one_shot(data):
        holders += filter(_takes_epoch, contents.parts[len(contents.stock_parts) :])
    return [part.set_epoch for part in holders]


def _takes_epoch(part: Any) -> bool:
    """It asks the class, since a dataset may hold a config that answers to any attribute."""
    return callable(getattr(type(part), "set_epoch", None)) and arguments.takes(part.set_epoch, 1)


def check_arrived(data: Any, contents: DataParts) -> None:
    """Warn if, in a later epoch, the code that loads the samples still has the first one's."""
    for dataset in (one.dataset for one in contents.loaders if one.persistent_workers):
        found = discovery.search(dataset)
        for part in filter(_takes_epoch, found.stock_parts + found.other_parts):
            if not any(map(_is_shared, getattr(part, "__dict__", {}).values())):
                return warn(
                    f"set_epoch cannot reach the copies of {type(part).__name__} in persistent "
                    "workers, so every epoch is the first; use persistent_workers=False"
                )
    samplers = [part for part in contents.parts if isinstance(part, DistributedSampler)]
    # A subclass may lack both attributes, as those of transformers lack the first.
    stuck = samplers and all(
        getattr(one, "shuffle", True) and getattr(one, "epoch", None) == 0 for one in samplers
    )
    if stuck and not loaders.is_stateful(data):
        warn(
            f"set_epoch cannot reach the DistributedSampler in {type(data).__name__}, so every "
            "epoch has one order; pass the epoch on in your own set_epoch"
        )


def _is_shared(value: Any) -> bool:
    if issubclass(type(value), torch.Tensor):
        return bool(value.is_shared())
    return type(value).__module__.startswith("multiprocessing")
