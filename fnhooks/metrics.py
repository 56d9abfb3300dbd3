"""Sums and means of numbers that may be tensors, and reading them from their device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import torch

from fnhooks.base import arguments, ranks
from fnhooks.base.frozen import with_item
from fnhooks.base.kinds import is_scalar
from fnhooks.base.messages import describe
from fnhooks.state import Best, State, frozen_metrics, replace


def is_number_or_text(value: Any) -> bool:
    return isinstance(value, str) or is_scalar(value)


def is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 4


def widened(value: Any) -> Any:
    """The value in a type that can hold a sum of such values."""
    if not isinstance(value, torch.Tensor):
        return value.item() if getattr(value, "itemsize", 4) < 4 else value
    return value.float() if is_half(value) else value.long() if value.itemsize < 4 else value


def double(value: Any, shape: tuple[int, ...] = ()) -> Any:
    """A scalar in the highest precision of its device, without reading it."""
    if not isinstance(value, torch.Tensor):
        return arguments.scalar(value)
    return value.reshape(shape).to(torch.float32 if value.is_mps else torch.float64)


def mean_or_last(values: list[Any]) -> Any:
    if len(values) > 1 and all(map(is_scalar, values)):
        return sum(map(widened, values)) / len(values)
    return values[-1]


def to_host(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values with each scalar as a Python number, in one read for each device."""
    result, by_device = dict(values), defaultdict(list)
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and is_scalar(value):
            by_device[value.device].append(name)
        elif is_scalar(value):
            result[name] = arguments.scalar(value)
    for names in by_device.values():
        stacked = torch.stack([double(values[name]) for name in names])
        result.update(zip(names, stacked.tolist(), strict=True))
    return result


Mode: TypeAlias = Literal["min", "max"]


class MissingMetric(KeyError):
    def __init__(self, name: str, recorded: list[str]) -> None:
        super().__init__(name, recorded)

    def __str__(self) -> str:
        return (
            f"the metric {self.args[0]!r} has not been recorded; the recorded names are "
            f"{self.args[1]}. Check the name, and put this hook after evaluate(...) under the "
            "same trigger"
        )


class MetricValue(NamedTuple):
    value: float
    step: int


def read(state: State, name: str) -> MetricValue:
    """A metric's latest value and its step. Ranks that recorded it at that step are averaged."""
    mine = None
    if name in state.metrics:
        if (value := arguments.scalar(state.metrics[name])) is None:
            raise TypeError(f"{name!r} must be one number, got {describe(state.metrics[name])}")
        mine = float(value), state.recorded_at.get(name, state.step)
    if mine and ranks.world().size == 1:
        return MetricValue(*mine)
    if not (found := [reading for reading in ranks.gather(mine, name) if reading]):
        if state.metrics.get("skipped"):  # As every step so far has been, with its values.
            return MetricValue(math.nan, -1)
        raise MissingMetric(name, sorted(state.metrics))
    step = max(step for _, step in found)
    return MetricValue(mean([value for value, recorded in found if recorded == step]), step)


def mean(values: list[float]) -> float:
    """Exactly their value, when all are equal."""
    return values[0] if len(set(values)) == 1 else sum(values) / len(values)


def improves(value: float, best: float | None, mode: str, margin: float = 0.0) -> bool:
    if not math.isfinite(value):
        return False
    return best is None or (value < best - margin if mode == "min" else value > best + margin)


def with_best(state: State, key: str, reading: MetricValue, mode: Mode) -> State:
    best = state.best.get(key)
    if improves(reading.value, best.value if best else None, mode):
        return replace(state, {"best": with_item(state.best, key, Best(*reading))})
    return state


@attrs.define
class MetricWeights:
    """How a step's values count in a row, where that is not once each."""

    weight: float = 1  # Of the values in `totals`, in a mean.
    totals: dict[str, tuple[Any, Any]] = attrs.Factory(dict)  # (a group's mean, its total)
    finite_only: Container[str] = ()
    # After a skipped step, no value that is not finite counts, and only these are recorded.
    skipped_but_for: Container[str] | None = None

    def of(self, name: str, value: Any) -> tuple[Any, Any]:
        """The value's weight in a mean, and its part of a sum."""
        weight, total = 1 if name not in self.totals else self.weight, value
        if name in self.totals and self.totals[name][0] is value:
            total = self.totals[name][1]
        if name not in self.finite_only and self.skipped_but_for is None:
            return weight, total
        if not isinstance(value, torch.Tensor):
            return (weight, total) if math.isfinite(value) else (0, 0)
        finite = value.isfinite().reshape(())
        return finite * weight, torch.where(finite, total, 0)


class WeightedMetrics(dict[str, Any]):
    """A step's own metrics, with their weighing."""

    weighing: MetricWeights


@attrs.define
class StepValues:
    """What the step that is under way has said. It is called to amend that step's result."""

    emitted: dict[str, list[Any]] = attrs.Factory(dict)
    weighing: MetricWeights = attrs.Factory(MetricWeights)

    def merged_with(self, result: Mapping[str, Any], batches: int) -> WeightedMetrics:
        """The step's frozen metrics, given what it has returned for so many batches."""
        values, weighing = self._emitted_means(result, batches) | dict(result), self.weighing
        if (shown := weighing.skipped_but_for) is not None:
            values = {k: v for k, v in values.items() if k in shown or not _is_bad(v)}
        weighed = WeightedMetrics(frozen_metrics(values))
        for name, (mean, total) in weighing.totals.items():
            if name in values and values[name] is mean:
                weighing.totals[name] = weighed[name], total
        weighed.weighing = weighing
        return weighed

    def _emitted_means(self, result: Mapping[str, Any], batches: int) -> dict[str, Any]:
        means, totals = {}, self.weighing.totals
        for name, values in self.emitted.items():
            means[name] = mean = mean_or_last(values)
            if name in totals:  # `backprop` has combined them, and `emit` has copied that.
                if name not in result:
                    totals[name] = mean, totals[name][1]
            elif len(values) > 1 and batches > 1 and is_scalar(mean):
                per_batch = len(values) <= batches
                totals[name] = (
                    mean,
                    sum(map(widened, values)) if per_batch else mean * batches,
                )
        return means


def _is_bad(value: Any) -> bool:
    return is_scalar(value) and not math.isfinite(arguments.scalar(value) or 0)
