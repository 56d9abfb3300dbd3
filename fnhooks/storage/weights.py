"""A model's weights under the names that they have without compile, DDP or DataParallel."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from toolz import keymap, valfilter
from torch import nn
from torch.optim.swa_utils import AveragedModel

from fnhooks.base import extras
from fnhooks.base.kinds import named
from fnhooks.state import State
from fnhooks.storage import frozen_parameters, shards
from fnhooks.wrappers import naming, optim
from fnhooks.wrappers.naming import plain_name
from fnhooks.wrappers.tensors import is_sharded


class AverageWithoutCopy(abc.ABC):
    """The `ema` of a model that cannot be copied, such as a sharded one. It holds only weights."""

    model: nn.Module  # The one that is trained.
    n_averaged: torch.Tensor

    @abc.abstractmethod
    def swapped_in(self) -> contextlib.AbstractContextManager[nn.Module]:
        """In the block, `model` has the averaged weights. After it, it has its own again."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """In the form of `AveragedModel`'s."""


def pick_model(state: State, name: str | None) -> Any:
    """The state's model, or the one that `model=` names among its models and extras."""
    if name is None:
        return state.model
    models = {key: extra for key, extra in state.extras.items() if isinstance(extra, nn.Module)}
    models |= {key: model for key, model in named(state.model).items() if key}
    models |= {
        key: extra.model
        for key, extra in state.extras.items()
        if isinstance(extra, AverageWithoutCopy)
    }
    if name not in models:
        raise ValueError(f"model must name one of the state's models {list(models)}, got {name!r}")
    model = models[name]
    return model.module if isinstance(model, AveragedModel) else model


def state_dict_of(model: Any) -> Any:
    """The weights of a model, or of each in a mapping; any other object's `state_dict`."""
    if isinstance(model, Mapping):
        return {name: state_dict_of(one) for name, one in model.items()}
    if not isinstance(model, nn.Module):
        return None if model is None else optim.state_of(model)
    own, plain = model.state_dict(), functools.partial(plain_name, model)
    return naming.with_versions(keymap(plain, own), keymap(plain, naming.versions(own)))


def names_of(one_or_many: Any) -> list[str] | None:
    return list(one_or_many) if isinstance(one_or_many, Mapping) else None


def pairs(live: Any, saved: dict[str, Any], field: str) -> list[tuple[Any, Any]]:
    """Each live model or optimizer with what the file holds for it."""
    live = dict(live) if isinstance(live, Mapping) else live
    stored = saved[field] if saved[f"{field}_names"] is not None else {"": saved[field]}
    stored = {name: value for name, value in stored.items() if value is not None}
    if set(stored) != set(named(live)):
        wanted, held = ([name or f"one {field}" for name in side] for side in (named(live), stored))
        raise ValueError(f"it holds {held} for the {field}, but was given {wanted}")
    return [(one, stored[name]) for name, one in named(live).items()]


def check_fit(model: Any, weights: Any, strict: bool = True) -> None:
    """Raise before anything is loaded, since torch would load the part that fits."""
    if not isinstance(model, nn.Module):
        return
    own = state_dict_of(model)
    faults = [f"{key} is missing from the file" for key in own if strict and key not in weights]
    faults += [f"{key} is not in the model" for key in weights if strict and key not in own]
    tensors: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules(remove_duplicate=False):
        if not naming.resizes_on_load(module):
            tensors |= module.named_buffers(path, recurse=False)
    names = naming.names(model)
    for key, tensor in tensors.items():
        value = weights.get(name := names.get(key, key))
        if value is not None and not nn.parameter.is_lazy(tensor):
            saved, live = list(value.shape), list(tensor.shape)
            faults += [f"{name} has shape {saved}, not {live}"] * (saved != live)
            left_out = isinstance(value, frozen_parameters.Unchanged) and saved == live
            if left_out and frozen_parameters.checksum(tensor) != value.checksum:
                faults.append(f"it was saved on another base model: the frozen {name} differs")
    if faults:
        raise ValueError("; ".join(faults[:5]) + "; ..." * (len(faults) > 5))


def dtype_changes(matched: list[tuple[Any, Any]]) -> dict[int, str]:
    """By their ids, the parameters that have another dtype than in the file, each described."""
    return {
        id(parameter): f"{name} was {dtype} and is now {parameter.dtype}"
        for model, weights in matched
        if isinstance(model, nn.Module)
        for name, parameter in naming.named_parameters(model)
        if (dtype := getattr(weights.get(name), "dtype", None)) and dtype != parameter.dtype
    }


def load(model: Any, weights: Any, strict: bool = True) -> None:
    if not isinstance(model, nn.Module):
        live: Any = {}
        if isinstance(model, AverageWithoutCopy):
            former = naming.former_names(model.model).items()
            renames = {f"module.{old}": f"module.{new}" for old, new in former}
            weights, live = keymap(lambda key: renames.get(key, key), weights), model.state_dict()
        extras.load(model, shards.placed(weights, live, valfilter(is_sharded, live)))
        return
    own: Any = model.state_dict()
    names = {key: name for key in own if (name := plain_name(model, key)) in weights}
    saved = naming.versions(weights)
    versions = {k: saved.get(plain_name(model, k), now) for k, now in naming.versions(own).items()}
    items = {key: _or_own(weights[name], own[key]) for key, name in names.items()}
    renamed = naming.with_versions(items, versions)
    model.load_state_dict(shards.placed(renamed, own, valfilter(is_sharded, own)), strict=strict)


def _or_own(saved: Any, own: Any) -> Any:
    return own if isinstance(saved, frozen_parameters.Unchanged) else saved


def checked_pairs(
    saved: dict[str, Any], model: Any, path: object, strict: bool = True
) -> list[Any]:
    """`pairs` for the models, once all are known to fit."""
    try:
        matched = pairs(model, saved, "model")
        for one, weights in matched:
            check_fit(one, weights, strict)
    except ValueError as error:
        raise ValueError(f"{path} is sound but does not fit the model: {error}") from None
    return matched


def load_saved(saved: dict[str, Any], model: Any, path: object, strict: bool = True) -> None:
    for one, weights in checked_pairs(saved, model, path, strict):
        load(one, weights, strict)
