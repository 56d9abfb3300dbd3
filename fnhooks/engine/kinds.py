"""Tell apart the kinds of object in a `State`, and treat one model like a dict of several."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fnhooks.engine import arguments


def by_name(one_or_many: Any) -> Mapping[str, Any]:
    """`state.model` or `state.optimizer` as a mapping by name. A single one has the name ""."""
    if isinstance(one_or_many, dict):  # `State` has turned any other mapping into a dict.
        return one_or_many
    if one_or_many is None:
        return {}
    return {"": one_or_many}


def modules_by_name(one_or_many: Any) -> dict[str, nn.Module]:
    """Like `by_name`, but only the models that are torch modules."""
    models = by_name(one_or_many)
    return {name: model for name, model in models.items() if isinstance(model, nn.Module)}


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_optimizer(value: Any) -> bool:
    """True too for a wrapper around one, which need not be a `torch.optim.Optimizer`."""
    return hasattr(value, "param_groups")


def is_generator(value: Any) -> bool:
    """Whether `value` is a random number generator of torch, NumPy or `random`."""
    kind = type(value)  # `isinstance` would raise on a weak proxy whose object has died.
    if kind is random.Random or torch.Generator in kind.__mro__:
        return True
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is None:
        return False
    return issubclass(kind, numpy_random.Generator | numpy_random.RandomState)


def is_scalar(value: Any) -> bool:
    """Whether `value` is one real number. A tensor is not read, so no device is waited for."""
    if isinstance(value, (float, int)):
        return True
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.dtype.is_complex
    return arguments.as_scalar(value) is not None


def are_equal(left: object, right: object) -> bool:
    """`==`, for values that may hold tensors or arrays. Two of those count as different."""
    try:
        return bool(left == right)
    except (RuntimeError, ValueError):
        return False
