"""Whether the parameters that a run trains are finite, in its models and in its files."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from toolz import get_in
from torch import nn

from fnhooks.base import ranks
from fnhooks.base.kinds import modules, named
from fnhooks.state import State
from fnhooks.storage import optimizers
from fnhooks.wrappers import naming, tensors
from fnhooks.wrappers.finite import all_finite

Name = tuple[str, str]  # Of the model, and of the parameter.


def trained(state: State) -> dict[Name, Any]:
    """A frozen parameter, or one that no optimizer holds, may be a mask of `-inf`."""
    found = {
        (name, key): parameter
        for name, model in modules(state.model).items()
        for key, parameter in naming.named_parameters(model)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    held = {id(p) for one in named(state.optimizer).values() for p in optimizers.parameters(one)}
    return {name: parameter for name, parameter in found.items() if id(parameter) in held} or found


def is_finite(state: State) -> bool:
    """All ranks must call it."""
    return all(ranks.gather(all_finite(trained(state).values()), "whether the weights are finite"))


def non_finite_shards(parameters: dict[Name, Any]) -> list[Name]:
    """All ranks must call it, since each sees only its own parts."""
    if not (sharded := {k: p for k, p in parameters.items() if tensors.is_sharded(p)}):
        return []
    mine = _non_finite(sharded)
    return sorted({name for names in ranks.gather(mine, "finite shards") for name in names})


def non_finite(saved: dict[str, Any], names: Iterable[Name]) -> list[Name]:
    """Which of these are not finite in a checkpoint. For shards, that is what it says itself."""
    flagged = [(model, key) for model, key in saved.get("non_finite", ())]
    stored = {name: get_in(_path(name), saved) for name in {*names, *flagged}}
    whole = {name: value for name, value in stored.items() if isinstance(value, torch.Tensor)}
    found = {name for name in flagged if name not in whole} | set(_non_finite(whole))
    for part in saved.get("ranks", ()):  # Where another rank's parameters differ from rank 0's.
        own = dict(part.get("own", ()))
        found.update(_non_finite({name: own[at] for name in whole if (at := _path(name)) in own}))
    return sorted(found)


def _path(name: Name) -> tuple[str, ...]:
    """The keys that lead to a parameter in a checkpoint. A single model has no name."""
    return "model", *filter(None, name)


def _non_finite(tensors: dict[Name, Any]) -> list[Name]:
    if all_finite(tensors.values()):
        return []
    return [name for name, tensor in tensors.items() if not all_finite([tensor])]
