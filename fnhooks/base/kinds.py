"""Telling apart the kinds of object that a state holds."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fnhooks.base import arguments


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_generator(value: Any) -> bool:
    """Whether it draws random numbers. It asks the type, which even a dead proxy has."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if kind is random.Random or torch.Generator in kind.__mro__:
        return True
    return numpy is not None and issubclass(kind, numpy.Generator | numpy.RandomState)


def named(one_or_many: Any) -> Mapping[str, Any]:
    """A state's model or optimizer as a mapping. A single one has the name ""."""
    if isinstance(one_or_many, dict):  # A state makes a dict of any mapping.
        return one_or_many
    return {} if one_or_many is None else {"": one_or_many}


def modules(one_or_many: Any) -> dict[str, nn.Module]:
    """`named`, less any that is no torch module."""
    return {name: one for name, one in named(one_or_many).items() if isinstance(one, nn.Module)}


def is_scalar(value: Any) -> bool:
    """Whether it is one real number. A tensor is not read."""
    if isinstance(value, (float, int)):
        return True
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.dtype.is_complex
    return arguments.scalar(value) is not None
