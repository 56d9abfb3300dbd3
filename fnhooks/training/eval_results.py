"""Turning what an evaluation returns or emits into flat, named metrics.

With the prefix `val`, the result `{"acc": {"top1": 0.9}, "iou": [0.5, 0.7]}` becomes:

    flattened    {"val/acc/top1": 0.9, "val/iou": [0.5, 0.7]}
    by_class     {"val/iou/0": 0.5, "val/iou/1": 0.7}
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fnhooks.engine import ranks
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.messages import describe
from fnhooks.training import metrics
from fnhooks.wrappers import tensors

# Larger arrays are not split into a metric for each element.
_MAX_VECTOR_ELEMENTS = 1000
_MAX_MATRIX_ELEMENTS = 100


def flattened(result: Any, prefix: str = "") -> dict[str, Any]:
    """A nested mapping with its keys joined by `/`, under `prefix`. A scalar is named `loss`."""
    if result is None:
        return {}
    if not isinstance(result, Mapping):
        if not is_scalar(result):
            raise TypeError(f"fn must return a scalar, a mapping or None, got {describe(result)}")
        result = {"loss": result}
    flat = metrics.flattened(result, f"{prefix}/" if prefix else "")
    return {name: tensors.gather_full(value) for name, value in flat.items()}


def by_class(values: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers in small arrays, such as a score for each class, as `name/0`, `name/1`, ..."""
    numbers = {}
    for name, value in values.items():
        for index, number in _elements(value).items():
            suffix = "/".join(map(str, index))
            numbers[f"{name}/{suffix}"] = number
    return numbers


def _elements(value: Any) -> dict[tuple[int, ...], Any]:
    """The numbers of a small vector or matrix, by their index. Anything else has none."""
    if isinstance(value, list | tuple) and all(map(is_scalar, value)):
        if len(value) > _MAX_VECTOR_ELEMENTS:
            return {}
        return {(index,): number for index, number in enumerate(value)}

    is_vector_or_matrix = hasattr(value, "tolist") and getattr(value, "ndim", 0) in (1, 2)
    if not is_vector_or_matrix or is_scalar(value):
        return {}
    limit = _MAX_VECTOR_ELEMENTS if value.ndim == 1 else _MAX_MATRIX_ELEMENTS
    if math.prod(value.shape) > limit:
        return {}
    indices = itertools.product(*[range(length) for length in value.shape])
    return dict(zip(indices, value.reshape(-1).tolist(), strict=True))


def means_over_ranks(emitted: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each scalar metric's mean over all that any rank has emitted.

    Any other metric gets this rank's last value. All ranks must call this together.
    """
    local_sums = {}
    for name, values in emitted.items():
        if all(map(is_scalar, values)):
            local_sums[name] = sum(map(metrics.as_double, values))
    local_sums = metrics.to_host(local_sums)
    sums_and_counts = {name: (total, len(emitted[name])) for name, total in local_sums.items()}

    rank_sums = defaultdict(list)
    counts: dict[str, int] = defaultdict(int)
    for from_rank in ranks.gather(sums_and_counts, "what was emitted"):
        for name, (total, count) in from_rank.items():
            rank_sums[name].append(total)
            counts[name] += count

    result = {name: values[-1] for name, values in emitted.items()}
    for name, sums in rank_sums.items():
        result[name] = sum(sums) / counts[name]
    return result
