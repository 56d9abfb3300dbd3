"""The kinds of object whose state a checkpoint can hold."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_generator(value: Any) -> bool:
    """Whether it draws random numbers. It asks the type, which even a dead proxy has."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if kind is random.Random or torch.Generator in kind.__mro__:
        return True
    return numpy is not None and issubclass(kind, numpy.Generator | numpy.RandomState)
