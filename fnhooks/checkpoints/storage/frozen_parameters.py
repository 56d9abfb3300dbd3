"""Leaving frozen parameters out of a file, so that fine-tuning does not save the base model.

A frozen parameter that is still as it was when the run began will be there again when the script
builds its model. So the file stores only its checksum and shape, and loading checks that the live
parameter matches them.

1. `checksums_of` records the frozen parameters when the run begins.
2. `omit_unchanged` takes them out of the content of each file.
3. `add_placeholders` puts an `Unchanged` in the place of each when a file is read.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fnhooks.engine.kinds import by_name
from fnhooks.state import State
from fnhooks.wrappers import naming, tensors

OMITTED = "base"  # The key under which a file lists the parameters that it leaves out.

# By a frozen parameter's name, its checksums as the run began. Several models may share a name.
Checksums: TypeAlias = dict[str, set[int]]


class Unchanged(NamedTuple):
    """The placeholder for a parameter that the file leaves out, and the script's model has."""

    checksum: int
    shape: list[int]


class _Omitted(NamedTuple):
    """One parameter that a file leaves out. It is stored as a plain tuple, so keep this order."""

    field: str  # "model" or "extras".
    module_name: str
    key: str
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
    omitted: list[_Omitted] = []
    for field, modules in live.items():
        for module_name, module in modules.items():
            omitted.extend(_unchanged_in(content, field, module_name, module, at_start))
    for entry in omitted:
        del _state_dict_in(content, entry.field, entry.module_name)[entry.key]
    if omitted:
        content[OMITTED] = [tuple(entry) for entry in omitted]


def _unchanged_in(
    content: dict[str, Any], field: str, module_name: str, module: Any, at_start: Checksums
) -> Iterator[_Omitted]:
    for key, parameter in _frozen_parameters(module):
        # An `AveragedModel` keeps its copy of the model under `module`.
        key_in_model = key if field == "model" else key.removeprefix("module.")
        start_checksums = at_start.get(key_in_model)
        if not start_checksums or key not in _state_dict_in(content, field, module_name):
            continue
        current = checksum(parameter)
        if current in start_checksums:
            yield _Omitted(field, module_name, key, current, list(parameter.shape))


def add_placeholders(saved: dict[str, Any]) -> None:
    """Put an `Unchanged` in the place of each parameter that the file left out."""
    for entry in _omitted_from(saved):
        state_dict = _state_dict_in(saved, entry.field, entry.module_name)
        state_dict[entry.key] = Unchanged(entry.checksum, entry.shape)


def changed_since(saved: dict[str, Any], models: Mapping[str, nn.Module]) -> str | None:
    """The name of a parameter that the file left out and that has changed since, if any.

    All ranks must call this.
    """
    live = {
        ("model", module_name, key): parameter
        for module_name, model in models.items()
        for key, parameter in naming.named_parameters(model, remove_duplicate=False)
    }
    for entry in _omitted_from(saved):
        parameter = live.get((entry.field, entry.module_name, entry.key))
        if parameter is not None and checksum(parameter) != entry.checksum:
            return entry.key
    return None


def _omitted_from(saved: dict[str, Any]) -> list[_Omitted]:
    return [_Omitted(*entry) for entry in saved.get(OMITTED, ())]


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
