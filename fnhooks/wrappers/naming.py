"""Name a model's parameters and buffers in a way that does not depend on its wrappers.

A checkpoint must load whether or not the model is compiled or wrapped in DDP. But wrappers add to
the names. Under DDP and an activation checkpointing wrapper, one tensor goes by three:

    path        module.block.<wrapper>.weight    from `named_parameters()`
    key         module.block.weight              from `state_dict()`
    plain name  block.weight                     what we store

This module also holds the few other uses of the private attributes of `nn.Module`.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from toolz import dissoc, keymap
from torch import nn

from fnhooks.wrappers import parallel

# The names under which `torch.compile` and activation checkpointing hold the module that they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
CHILDREN = "_modules"  # The attribute in which a module keeps its submodules.

# The results of `plain_names_by_path`, so that it calls a model's `state_dict` only when the
# model's paths have changed.
_names_cache: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()


def plain_name(model: Any, key: str) -> str:
    """A key of the model's `state_dict`, without the parts that wrappers at any depth add to it."""
    kept = []
    parent = model
    for part in key.split("."):
        # A user's own submodule may be called "module" too, so the parent's type decides.
        added_by_ddp = part == "module" and isinstance(parent, parallel.DATA_PARALLEL)
        added_by_compile = part == "_orig_mod"
        if not (added_by_ddp or added_by_compile):
            kept.append(part)
        children = getattr(parent, "_modules", {})  # In a scripted module, this has no `get`.
        parent = children[part] if part in children else None  # noqa: SIM401
    return ".".join(kept)


def plain_names_by_path(model: nn.Module) -> dict[str, str]:
    """Map the path of each parameter and buffer to its plain name."""
    paths = [path for path, _ in _parameters_and_buffers(model)]
    if list(_names_cache.get(model, {})) != paths:
        _names_cache[model] = _match_paths_to_keys(model)
    return _names_cache.get(model, {})


def _match_paths_to_keys(model: nn.Module) -> dict[str, str]:
    keys_by_id = defaultdict(list)  # A tied tensor has several keys.
    for key, value in _live_state_dict(model).items():
        keys_by_id[id(value)].append(key)
    plain_names = {}
    for path, tensor in _parameters_and_buffers(model):
        keys = keys_by_id[id(tensor)]
        is_renamed = bool(keys) and path not in keys
        key = keys.pop(0) if is_renamed else path
        plain_names[path] = plain_name(model, key)
    return plain_names


def _parameters_and_buffers(model: nn.Module) -> list[tuple[str, Any]]:
    return [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]


def _live_state_dict(model: nn.Module) -> Mapping[str, Any]:
    """A `state_dict` that holds the model's very tensors, so that they can be matched by `id`."""
    if parallel.uses_fsdp1(model):  # Its `state_dict` needs all ranks, and holds copies.
        return {}
    arguments = inspect.signature(model.state_dict).parameters
    if "keep_vars" in arguments or "kwargs" in arguments:
        return model.state_dict(keep_vars=True)
    return nn.Module.state_dict(model, keep_vars=True)


def named_parameters(model: nn.Module, **options: Any) -> list[tuple[str, Any]]:
    """`model.named_parameters(**options)`, with plain names."""
    return _with_plain_names(model, list(model.named_parameters(**options)))


def named_buffers(model: nn.Module) -> list[tuple[str, Any]]:
    """`model.named_buffers()`, with plain names."""
    return _with_plain_names(model, list(model.named_buffers()))


def _with_plain_names(model: nn.Module, tensors: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    plain_names = _names_cache.get(model, {})
    if any(path not in plain_names for path, _ in tensors):
        plain_names = plain_names_by_path(model)
    return [(plain_names[path], tensor) for path, tensor in tensors]


def plain_state_dict(model: nn.Module) -> Any:
    """The model's `state_dict`, with plain names."""
    state_dict = model.state_dict()
    rename = functools.partial(plain_name, model)
    versions = keymap(rename, module_versions(state_dict))
    return with_module_versions(keymap(rename, state_dict), versions)


def module_versions(state_dict: Any) -> dict[str, Any]:
    """The version of each submodule, which torch keeps in an attribute of a `state_dict`."""
    return getattr(state_dict, "_metadata", {})


def with_module_versions(items: Mapping[str, Any], versions: dict[str, Any]) -> Any:
    """Make a `state_dict` of `items` that carries these versions of its submodules."""
    state_dict: Any = OrderedDict(items)
    if versions:
        state_dict._metadata = versions
    return state_dict


def buffers_with_modules(model: Any) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield `(submodule, attribute name, buffer)`, in a fraction of the time of `named_buffers`."""
    queue = [model]  # It grows while the loop reads it.
    for module in queue:
        for name, buffer in module._buffers.items():
            yield module, name, buffer
        queue.extend(child for child in module._modules.values() if child is not None)


def registered(model: Any) -> tuple[list[str], list[Any]]:
    """The names and the tensors that all submodules have registered. It makes no paths."""
    names: list[str] = []
    tensors = []
    queue = [model]  # It grows while the loop reads it.
    for module in queue:
        if module is None:
            continue
        if parameters := module._parameters:
            names += parameters.keys()
            tensors += parameters.values()
        if buffers := module._buffers:
            names += buffers.keys()
            tensors += buffers.values()
        if children := module._modules:
            names += children.keys()
            queue += children.values()
    return names, [tensor for tensor in tensors if tensor is not None]


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides its parameters, buffers and submodules."""
    return dict(dissoc(vars(module), "_parameters", "_buffers", "_modules"))


def has_custom_loading(module: nn.Module) -> bool:
    """Whether the module has custom loading code, which may accept a buffer of another shape."""
    has_load_hooks = bool(module._load_state_dict_pre_hooks)
    load_method = type(module)._load_from_state_dict
    return has_load_hooks or not load_method.__module__.startswith("torch.nn.")


def unsaved_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers that its `state_dict` leaves out."""
    unsaved = module._non_persistent_buffers_set
    return {name: one for name, one in module._buffers.items() if name in unsaved}


def buffers(module: nn.Module) -> dict[str, Any]:
    """The dict in which the module keeps its own buffers, also those that are None."""
    return module._buffers
