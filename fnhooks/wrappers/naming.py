"""A model's modules, parameters and buffers, under their names without any wrapper."""

from __future__ import annotations

import inspect
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fnhooks.wrappers import parallel

_PARALLEL = (DistributedDataParallel, nn.DataParallel)
# So that a model's `state_dict` is asked for only when its parts have changed.
_names: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()


def unwrapped(model: Any) -> Any:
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


def names(model: nn.Module) -> dict[str, str]:
    """For the path of each parameter and buffer, its `plain_name` in the `state_dict`."""
    paths = [path for path, _ in _members(model)]
    if list(_names.get(model, ())) != paths:
        keys = defaultdict(list)
        for key, value in _live_state_dict(model).items():
            keys[id(value)].append(key)
        _names[model] = found = {}
        for path, tensor in _members(model):
            own = keys[id(tensor)]  # A tied one has several.
            found[path] = plain_name(model, path if path in own or not own else own.pop(0))
    return _names.get(model, {})


def _members(model: nn.Module) -> list[tuple[str, Any]]:
    return [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]


def _live_state_dict(model: nn.Module) -> Mapping[str, Any]:
    if parallel.is_flat_fsdp(model):  # Its own needs all ranks, and holds copies.
        return {}
    takes_it = inspect.signature(model.state_dict).parameters.keys() & {"keep_vars", "kwargs"}
    return (
        model.state_dict(keep_vars=True)
        if takes_it
        else nn.Module.state_dict(model, keep_vars=True)
    )


def former_names(model: nn.Module) -> dict[str, str]:
    """Today's name for each that earlier releases took from a tensor's path."""
    return {plain_name(model, path): name for path, name in names(model).items()}


def named_parameters(model: nn.Module, **options: Any) -> list[tuple[str, Any]]:
    return _named(model, list(model.named_parameters(**options)))


def named_buffers(model: nn.Module) -> list[tuple[str, Any]]:
    return _named(model, list(model.named_buffers()))


def _named(model: nn.Module, members: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    known = _names.get(model, {})
    known = known if all(path in known for path, _ in members) else names(model)
    return [(known[path], tensor) for path, tensor in members]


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
