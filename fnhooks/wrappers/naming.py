"""A model's modules, parameters and buffers, under their names without any wrapper."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def bare(model: Any) -> Any:
    """The module inside any wrappers around the whole of it."""
    while isinstance(model, _PARALLEL) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, _PARALLEL) else model._orig_mod
    return model


def plain_name(model: Any, key: str) -> str:
    """A key of the model's `state_dict`, without what wrappers at any depth add to it."""
    kept = []
    for part in key.split("."):
        if part != "_orig_mod" and not (part == "module" and isinstance(model, _PARALLEL)):
            kept.append(part)
        children = getattr(model, "_modules", {})  # A scripted module's has no `get`.
        model = children[part] if part in children else None  # noqa: SIM401
    return ".".join(kept)


def named_parameters(model: nn.Module, **options: Any) -> Iterator[tuple[str, Any]]:
    """The model's parameters, each with its `plain_name`."""
    for key, parameter in model.named_parameters(**options):
        yield plain_name(model, key), parameter


def named_buffers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for key, buffer in model.named_buffers():
        yield plain_name(model, key), buffer


def versions(state_dict: Any) -> dict[str, Any]:
    """The version of each module, which torch keeps beside a `state_dict`'s items."""
    return getattr(state_dict, "_metadata", {})


def with_versions(items: Mapping[str, Any], versions: dict[str, Any]) -> Any:
    state_dict: Any = OrderedDict(items)
    if versions:
        state_dict._metadata = versions
    return state_dict


def buffers(module: Any) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each buffer with its module and name, in a fraction of the time of `named_buffers`."""
    for one in (modules := [module]):
        for name, buffer in one._buffers.items():
            yield one, name, buffer
        modules += [child for child in one._modules.values() if child is not None]


def resizes_on_load(module: nn.Module) -> bool:
    """Whether it has loading code of its own, which may take a buffer of another shape."""
    loader = type(module)._load_from_state_dict
    return bool(module._load_state_dict_pre_hooks) or not loader.__module__.startswith("torch.nn.")
