"""Finding and setting what an object with a `state_dict` holds, such as an optimizer's parameters.

A `state_dict` has values, but does not say which objects they belong to. A part is named by the
keys that lead to it: `("param_groups", 0, "params", 2)` is `holder.param_groups[0]["params"][2]`.
"""

from __future__ import annotations

import copy
import itertools
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from fnhooks.engine.kinds import ATOMS, is_optimizer

KeyPath: TypeAlias = tuple[Any, ...]
# For each submodule its `training`, and for each tensor its `requires_grad` and its dtype.
Modes: TypeAlias = dict[KeyPath, Any]
_Found = TypeVar("_Found")

_NOT_PARTS = (type, types.FunctionType, types.ModuleType, *weakref.ProxyTypes)
_MAX_PARTS = 20_000  # An object may hold a whole dataset.


def find(holder: Any, identify: Callable[[KeyPath, Any], _Found | None]) -> dict[KeyPath, _Found]:
    """Each result of `identify(keys, part)`. The search enters a part only if that is None."""
    found = {}
    opened_ids = {id(holder)}
    queue: list[tuple[KeyPath, Any]] = [((), holder)]  # It grows while the loop reads it.
    for parent_keys, parent in queue:
        for key, part in _direct_parts(parent):
            keys = (*parent_keys, key)
            identity = identify(keys, part)
            if identity is not None:
                found[keys] = identity
            elif id(part) not in opened_ids and len(queue) < _MAX_PARTS:
                opened_ids.add(id(part))
                queue.append((keys, part))
    return found


def _direct_parts(holder: Any) -> Iterator[tuple[Any, Any]]:
    items: Iterable[tuple[Any, Any]]
    if isinstance(holder, nn.Module):
        public = [(name, part) for name, part in vars(holder).items() if not name.startswith("_")]
        items = itertools.chain(
            public,
            _children_with_duplicates(holder),
            holder.named_parameters(recurse=False, remove_duplicate=False),
            holder.named_buffers(recurse=False, remove_duplicate=False),
        )
    elif isinstance(holder, dict):
        items = holder.items()
    elif isinstance(holder, list | tuple):
        items = enumerate(holder)
    else:
        items = getattr(holder, "__dict__", {}).items()
    for key, part in itertools.islice(items, _MAX_PARTS):
        is_part = type(part) not in ATOMS and not issubclass(type(part), _NOT_PARTS)
        if is_part and type(key) in (str, int):
            yield key, part


def _children_with_duplicates(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, submodule in module.named_modules(remove_duplicate=False):
        if name and "." not in name:
            yield name, submodule


def get(holder: Any, keys: KeyPath) -> Any:
    """The part at these keys, or None."""
    for key in keys:
        if isinstance(holder, dict):
            holder = holder.get(key)
        elif isinstance(holder, list | tuple):
            holder = holder[key] if key in range(len(holder)) else None
        else:
            holder = getattr(holder, str(key), None)
    return holder


def put(holder: Any, keys: KeyPath, part: Any) -> None:
    """Set the part at these keys, if the holder has a place for it."""
    parent = get(holder, keys[:-1])
    key = keys[-1]
    if isinstance(parent, dict):
        parent[key] = part
    elif isinstance(parent, list | tuple):
        if key not in range(len(parent)):
            return
        if isinstance(parent, list):
            parent[key] = part
        elif keys[:-1]:
            put(holder, keys[:-1], with_items(parent, {key: part}))
    elif isinstance(parent, nn.Module):
        setattr(parent, key, part)
    elif hasattr(parent, "__dict__"):
        vars(parent)[key] = part


def with_items(container: Any, changed: Mapping[Any, Any]) -> Any:
    """The container, or a copy of it if any items are to be changed."""
    if not changed:
        return container
    if isinstance(container, tuple):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        return getattr(type(container), "_make", tuple)(items)
    result = copy.copy(container)
    for key, item in changed.items():
        result[key] = item
    return result


# Modules


def of_module(module: nn.Module) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the module itself, and its submodules, parameters and buffers, with their keys."""
    named = (module.named_modules(), module.named_parameters(), module.named_buffers())
    for name, part in itertools.chain(*named):
        keys = tuple(name.split(".")) if name else ()
        yield keys, part


def modes_of(module: nn.Module, skipped: Mapping[KeyPath, Any]) -> Modes:
    """What `load_state_dict` does not set, except in the `skipped` parts."""
    modes: Modes = {}
    for keys, part in of_module(module):
        if any(keys[:length] in skipped for length in range(len(keys) + 1)):
            continue
        is_module = isinstance(part, nn.Module)
        modes[keys] = part.training if is_module else (part.requires_grad, part.dtype)
    return modes


def set_modes(module: nn.Module, modes: Modes) -> None:
    for keys, mode in modes.items():
        part = get(module, keys)
        if isinstance(part, nn.Module):
            part.training = mode
        elif isinstance(part, torch.Tensor):
            requires_grad, dtype = mode
            if part.dtype != dtype:
                part.data = part.data.to(dtype)
            if isinstance(part, nn.Parameter):
                part.requires_grad = requires_grad


def settings_of(value: Any) -> dict[str, str]:
    """As text, the attributes of an object or a container that saving it may leave out."""
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, list | dict | deque | set):
        mirrored = value if isinstance(value, dict) else ()  # Some dicts show items as attributes.
        return {name: repr(item) for name, item in attributes.items() if name not in mirrored}
    settings = {}
    parts = value.named_modules() if isinstance(value, nn.Module) else [("", value)]
    for prefix, part in parts:
        settings[f"{prefix}.__class__".lstrip(".")] = type(part).__name__
        for name, item in getattr(part, "__dict__", {}).items():
            items = item if isinstance(item, tuple) else [item]
            is_setting = not name.startswith("_") and name != "training"
            if is_setting and ATOMS.issuperset(map(type, items)):
                settings[f"{prefix}.{name}".lstrip(".")] = repr(item)
    return settings


def changed_settings(before: dict[str, str], value: Any) -> list[str]:
    return [name for name, now in settings_of(value).items() if before.get(name) != now]


def lost_in_loading(first: Any, replacement: Any) -> list[str]:
    """What would differ if the state of `replacement` were loaded into `first`, of its class."""
    misfit = ["tensors' number or shape"]
    if is_optimizer(first):
        return [] if _group_sizes(first) == _group_sizes(replacement) else misfit
    is_module = isinstance(first, nn.Module)
    has_same_shapes = not is_module or _shapes(first) == _shapes(replacement)
    if has_same_shapes and not changed_settings(settings_of(first), replacement):
        return []
    try:  # Its own loading code may restore the settings, and accept other shapes.
        loaded = copy.deepcopy(first)
        loaded.load_state_dict(replacement.state_dict())
    except Exception:  # Of another object that cannot be copied, nothing can be told.
        return misfit if is_module else []
    return changed_settings(settings_of(loaded), replacement)


def _group_sizes(optimizer: Any) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _shapes(module: nn.Module) -> dict[KeyPath, Any]:
    return {
        keys: part.shape
        for keys, part in of_module(module)
        if isinstance(part, torch.Tensor) and not nn.parameter.is_lazy(part)
    }
