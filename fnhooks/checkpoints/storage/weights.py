"""Getting, checking and loading a model's weights, however the model is wrapped.

`torch.compile`, DDP and DataParallel add `_orig_mod.` or `module.` to the keys of a `state_dict`.
Files store the plain names, so that weights saved with one set of wrappers load with any other.

A state has one model or a mapping of them. In a file, "model_names" is None for one model, and
"model" is then its `state_dict`. Otherwise "model" maps each name to a `state_dict`. Optimizers are
stored in the same way.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from toolz import valfilter
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fnhooks.checkpoints import upgrades
from fnhooks.checkpoints.storage import shards
from fnhooks.engine.kinds import by_name
from fnhooks.extras import stateful
from fnhooks.state import State
from fnhooks.training.averaging import SwappedAverage
from fnhooks.wrappers import naming, parallel, tensors
from fnhooks.wrappers.tensors import is_sharded

_MAX_MISMATCHES_SHOWN = 5


# Getting weights


def state_dict_of(model: Any) -> Any:
    """The `state_dict` of any object, or of each in a mapping. A module's has the plain names."""
    if model is None:
        return None
    if isinstance(model, Mapping):
        return {name: state_dict_of(member) for name, member in model.items()}
    if not isinstance(model, nn.Module):
        return stateful.state_to_save(model)
    return naming.plain_state_dict(model)


def extras_to_save(extras: Mapping[str, Any]) -> dict[str, Any]:
    return stateful.states_of(extras, state_dict_of)


def names_of(one_or_many: Any) -> list[str] | None:
    """The names in a mapping of models or optimizers, or None for a single one."""
    return list(one_or_many) if isinstance(one_or_many, Mapping) else None


def qualified_name(model_name: str, key: str) -> str:
    """A key's name among several models, such as `critic.fc.bias`. A single model's name is ""."""
    return f"{model_name}.{key}".lstrip(".")


# Checking that saved weights fit


def stored_by_name(saved: dict[str, Any], field: str) -> dict[str, Any]:
    """The file's `state_dict` of each model or optimizer. A single one's name is ""."""
    is_single = saved[f"{field}_names"] is None
    stored = {"": saved[field]} if is_single else saved[field]
    return {name: value for name, value in stored.items() if value is not None}


def pair_with_saved(live: Any, saved: dict[str, Any], field: str) -> list[tuple[Any, Any]]:
    """Pair each live model or optimizer with its saved `state_dict`.

    `field` is "model" or "optimizer". Raises `ValueError` if the file has other names.
    """
    live_by_name = by_name(dict(live) if isinstance(live, Mapping) else live)
    stored = stored_by_name(saved, field)
    check_same_names(stored, live_by_name, field)
    return [(member, stored[name]) for name, member in live_by_name.items()]


def check_same_names(stored: Collection[str], live: Collection[str], field: str) -> None:
    if set(stored) != set(live):
        raise ValueError(
            f"it holds {sorted(stored)} for the {field}, but was given {sorted(live)}, where '' "
            f"stands for one {field} that has no name"
        )


def check_fit(model: Any, weights: Any, strict: bool = True, skipped: Collection[str] = ()) -> None:
    """Raise `ValueError` if the weights do not fit the model.

    Call this before anything is loaded, since torch would load the part that fits.
    """
    if not isinstance(model, nn.Module):
        return
    live = dict.fromkeys(key for key in state_dict_of(model) if key not in skipped)
    mismatches = []
    if strict:
        mismatches += [f"{key} is missing from the file" for key in live if key not in weights]
        mismatches += [f"{key} is not in the model" for key in weights if key not in live]
    mismatches.extend(_tensor_mismatches(model, weights))
    if mismatches:
        shown = "; ".join(mismatches[:_MAX_MISMATCHES_SHOWN])
        raise ValueError(f"{shown} ({len(mismatches)} in all)")


def _tensor_mismatches(model: nn.Module, weights: Any) -> Iterator[str]:
    """Describe each tensor of another shape, and each omitted frozen one of another value."""
    # A module with custom loading code may accept a buffer of another shape, so skip its buffers.
    fixed_shape: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    for prefix, module in model.named_modules(remove_duplicate=False):
        if not naming.has_custom_loading(module):
            fixed_shape.update(module.named_buffers(prefix, recurse=False))

    plain_names = naming.plain_names_by_path(model)
    for path, tensor in fixed_shape.items():
        name = plain_names[path]
        saved = weights.get(name)
        if saved is None or nn.parameter.is_lazy(tensor):
            continue
        is_omitted = isinstance(saved, Unchanged)
        if list(saved.shape) != list(tensor.shape):
            yield f"{name} has shape {list(saved.shape)}, not {list(tensor.shape)}"
        elif is_omitted and checksum(tensor) != saved.checksum:
            yield f"it was saved on another base model: the frozen {name} differs"


def dtype_changes(matched: list[tuple[Any, Any]]) -> dict[int, str]:
    """Describe each parameter that has another dtype than in the file, by its id."""
    changes = {}
    for model, weights in matched:
        if not isinstance(model, nn.Module):
            continue
        for name, parameter in naming.named_parameters(model):
            saved_dtype = getattr(weights.get(name), "dtype", None)
            if saved_dtype is not None and saved_dtype != parameter.dtype:
                changes[id(parameter)] = f"{name} was {saved_dtype} and is now {parameter.dtype}"
    return changes


# Loading weights


def load(model: Any, weights: Any, strict: bool = True) -> None:
    """Load the result of `state_dict_of` into one module, or into any other extra."""
    if isinstance(model, nn.Module):
        _load_module(model, weights, strict)
    elif isinstance(model, SwappedAverage):
        _load_average(model, weights)
    else:
        stateful.load(model, shards.read_and_place(weights))


def _load_module(model: nn.Module, weights: Any, strict: bool) -> None:
    live: Any = model.state_dict()
    by_live_key = {}
    for key in live:
        name = naming.plain_name(model, key)
        if name in weights:
            # A frozen parameter that the file left out keeps its live value.
            is_omitted = isinstance(weights[name], Unchanged)
            by_live_key[key] = live[key] if is_omitted else weights[name]

    saved_versions = naming.module_versions(weights)
    versions = {
        key: saved_versions.get(naming.plain_name(model, key), live_version)
        for key, live_version in naming.module_versions(live).items()
    }
    state_dict = naming.with_module_versions(by_live_key, versions)
    with parallel.loading_in_place(model):
        model.load_state_dict(_placed_like(live, state_dict), strict=strict)


def _load_average(average: SwappedAverage, weights: Any) -> None:
    renamed = upgrades.renamed_average(weights, average.model)
    stateful.load(average, _placed_like(average.state_dict(), renamed))


def _placed_like(live: dict[str, Any], weights: Any) -> Any:
    """Shard the weights as the live ones are. Live shards are filled in place, to save memory."""
    return shards.read_and_place(weights, like=live, into=valfilter(is_sharded, live))


# Leaving frozen parameters out of a file, so that fine-tuning does not save the base model.
#
# A frozen parameter that is still as it was when the run began will be there again when the script
# builds its model. So the file stores only its checksum and shape, and `check_fit` compares them.
#
# 1. `checksums_of` records the frozen parameters when the run begins.
# 2. `omit_unchanged` takes them out of the content of each file.
# 3. `add_placeholders` puts an `Unchanged` in the place of each when a file is read.

# The key under which a file lists the parameters that it leaves out. Each entry is a tuple of the
# field ("model" or "extras"), the module's name, the parameter's key, its checksum and its shape.
OMITTED = "base"

# By a frozen parameter's name, its checksums as the run began. Several models may share a name.
Checksums: TypeAlias = dict[str, set[int]]


class Unchanged(NamedTuple):
    """The placeholder for a parameter that the file leaves out, and the script's model has."""

    checksum: int
    shape: list[int]


class _CachedChecksum(NamedTuple):
    quick: int  # It covers this rank's shard, and shows whether the parameter has changed.
    stored: int  # It covers the whole parameter, and is the one that files store.


_checksum_cache: Any = WeakIdKeyDictionary()  # From a parameter to its `_CachedChecksum`.


def checksum(parameter: Any) -> int:
    """The checksum that files store for a parameter. All ranks must call this.

    It is computed again only if the parameter has changed.
    """
    # The values must be looked at, since a change through `.data` leaves no other trace.
    quick = tensors.checksum(tensors.local_shard(parameter.detach()))
    cached = _checksum_cache.get(parameter)
    has_changed = cached is None or cached.quick != quick
    if tensors.any_across_mesh(has_changed, parameter):
        stored = zlib.crc32(tensors.bytes_of(tensors.gather_full(parameter)))
        cached = _CachedChecksum(quick, stored)
        _checksum_cache[parameter] = cached
    return int(cached.stored)


def checksums_of(state: State) -> Checksums:
    """The checksums of the frozen parameters of the state's models."""
    checksums: Checksums = {}
    for model in by_name(state.model).values():
        for key, parameter in _frozen_parameters(model):
            checksums.setdefault(key, set()).add(checksum(parameter))
    return checksums


def omit_unchanged(
    content: dict[str, Any], live: Mapping[str, Mapping[str, Any]], at_start: Checksums
) -> None:
    """Take the unchanged frozen parameters out of a file's content, and list them there instead.

    `live` maps the fields "model" and "extras" to their modules, by name. An EMA's copies of the
    frozen parameters are left out too.
    """
    modules = [(field, *item) for field, by_field in live.items() for item in by_field.items()]
    for field, module_name, module in modules:
        for key, parameter in _frozen_parameters(module):
            # An `AveragedModel` keeps its copy of the model under `module`.
            key_in_model = key if field == "model" else key.removeprefix("module.")
            if key_in_model not in at_start:
                continue
            state_dict = _state_dict_in(content, field, module_name)
            current = checksum(parameter)
            if key in state_dict and current in at_start[key_in_model]:
                del state_dict[key]
                entry = (field, module_name, key, current, list(parameter.shape))
                content.setdefault(OMITTED, []).append(entry)


def add_placeholders(saved: dict[str, Any]) -> None:
    """Put an `Unchanged` in the place of each parameter that the file left out."""
    for field, module_name, key, *placeholder in saved.get(OMITTED, ()):
        _state_dict_in(saved, field, module_name)[key] = Unchanged(*placeholder)


def changed_since(saved: dict[str, Any], models: Mapping[str, nn.Module]) -> str | None:
    """The name of a parameter that the file left out and that has changed since, if any.

    All ranks must call this.
    """
    for name, stored in stored_by_name(saved, "model").items():
        if name in models:
            for key, parameter in naming.named_parameters(models[name], remove_duplicate=False):
                value = stored.get(key)
                if isinstance(value, Unchanged) and checksum(parameter) != value.checksum:
                    return key
    return None


def _frozen_parameters(model: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        return
    for key, parameter in naming.named_parameters(model, remove_duplicate=False):
        has_values = not parameter.is_meta and not nn.parameter.is_lazy(parameter)
        if has_values and not parameter.requires_grad:
            yield key, parameter


def _state_dict_in(content: dict[str, Any], field: str, module_name: str) -> Any:
    is_single_model = field == "model" and content["model_names"] is None
    if is_single_model:
        return content[field]
    return content[field][module_name]
