"""Turning what an evaluation returns or emits into named metrics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from toolz import merge_with

from fnhooks.base import ranks
from fnhooks.base.kinds import is_scalar
from fnhooks.base.messages import describe
from fnhooks.metrics import double, to_host
from fnhooks.wrappers.tensors import whole


def means_over_ranks(emitted: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each name's mean over all that any rank emitted; of what is no number, this rank's last."""
    numbers = {name: values for name, values in emitted.items() if all(map(is_scalar, values))}
    sums = to_host({name: sum(map(double, values)) for name, values in numbers.items()})
    parts = ranks.gather(
        {name: (sums[name], len(numbers[name])) for name in sums}, "what was emitted"
    )
    means = merge_with(lambda found: sum(t for t, _ in found) / sum(n for _, n in found), *parts)
    return {**{name: values[-1] for name, values in emitted.items()}, **means}


def flattened(result: Any, prefix: str = "") -> dict[str, Any]:
    """A scalar as `loss`, or a nested mapping with its keys joined by `/`, under `prefix`."""
    if result is None:
        return {}
    if not isinstance(result, Mapping):
        if not is_scalar(result):
            raise TypeError(f"fn must return a scalar, a mapping or None, got {describe(result)}")
        result = {"loss": result}
    flat = {}
    for key, value in result.items():
        name = f"{prefix}/{key}" if prefix else str(key)
        flat.update(flattened(value, name) if isinstance(value, Mapping) else {name: whole(value)})
    return flat


def by_class(values: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers in small arrays, such as a score for each class, as `name/0`, `name/1`, ..."""
    numbers = {}
    for name, value in values.items():
        if isinstance(value, list | tuple) and value and all(map(is_scalar, value)):
            items, shape = list(value), (len(value),)
        elif (
            hasattr(value, "tolist")
            and getattr(value, "ndim", 0) in (1, 2)
            and not is_scalar(value)
        ):
            items, shape = None, tuple(value.shape)
        else:
            continue
        if math.prod(shape) > (1000 if len(shape) == 1 else 100):
            continue
        flat = value.reshape(-1).tolist() if items is None else items
        for index, item in zip(itertools.product(*map(range, shape)), flat, strict=True):
            numbers["/".join([name, *map(str, index)])] = item
    return numbers
