"""Find a model inside its wrappers, which may be nested in any order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

DATA_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def unwrapped(model: Any) -> Any:
    """The module inside any DDP, `DataParallel` or `torch.compile` around the whole model."""
    if isinstance(model, DATA_PARALLEL):
        return unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return unwrapped(model._orig_mod)
    return model


def outside_in(model: Any) -> Iterator[Any]:
    """Yield the model, what it wraps, what that wraps, and so on.

    Any module counts as a wrapper if just one of its children is trained. That covers
    `torch.compile`, DDP, activation checkpointing, and a user's module that adds a loss or a
    frozen teacher.
    """
    yield model
    if not isinstance(model, nn.Module):
        return
    trained = filter(_is_trained, model.children())
    first = next(trained, None)
    second = next(trained, None)
    if first is not None and second is None:
        yield from outside_in(first)


def ddps_in(model: Any) -> list[DistributedDataParallel]:
    """Every DDP that is the model or any part of it."""
    if not isinstance(model, nn.Module):
        return []
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
