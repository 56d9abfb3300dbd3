"""Metrics: what a step records, and reading them as the same numbers on every rank."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import torch
from toolz import merge_with, valmap

from fnhooks.base import arguments, ranks
from fnhooks.base.frozen import freeze, with_item
from fnhooks.base.messages import describe
from fnhooks.state import Best, State, replace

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


class Reading(NamedTuple):
    value: float
    step: int


def is_scalar(value: Any) -> bool:
    """Whether it is one real number. A tensor is not read."""
    if isinstance(value, (float, int)):
        return True
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.dtype.is_complex
    return arguments.scalar(value) is not None


def is_number_or_text(value: Any) -> bool:
    return isinstance(value, str) or is_scalar(value)


@attrs.define
class Weighing:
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


class Weighed(dict[str, Any]):
    """A step's own metrics, with their weighing."""

    weighing: Weighing


def of_step(
    result: Any, emitted: dict[str, list[Any]], weighing: Weighing | None, batches: int
) -> dict[str, Any]:
    """What the training step returned, over what it emitted, in a step of so many batches."""
    if type(result) is not dict and (
        isinstance(result, torch.Tensor) or not isinstance(result, Mapping)
    ):
        if result is not None and not is_scalar(result):
            raise TypeError(
                "train_step must return a mapping of metrics, a scalar or None, "
                f"got {describe(result)}"
            )
        result = {} if result is None else {"loss": result}
    if emitted:
        weighing, means = weighing or Weighing(), valmap(mean_or_last, emitted)
        for name, values in emitted.items():
            if name in weighing.totals:  # `backprop` has combined them, and `emit` has copied that.
                if name not in result:
                    weighing.totals[name] = means[name], weighing.totals[name][1]
            elif len(values) > 1 and batches > 1 and is_scalar(means[name]):
                total = (
                    sum(map(widened, values)) if len(values) <= batches else means[name] * batches
                )
                weighing.totals[name] = means[name], total
        result = means | dict(result)
        emitted.clear()
    if weighing and (shown := weighing.skipped_but_for) is not None:
        bad = [
            k
            for k, v in result.items()
            if is_scalar(v) and not math.isfinite(arguments.scalar(v) or 0)
        ]
        result = {k: v for k, v in result.items() if k in shown or k not in bad}
    metrics = {} if weighing is None else Weighed()
    for name, value in result.items():
        metrics[name if type(name) is str and name else arguments.text("a metric's name", name)] = (
            frozen
        ) = freeze(value, False)
        if weighing and name in weighing.totals and weighing.totals[name][0] is value:
            weighing.totals[name] = frozen, weighing.totals[name][1]
    if weighing:
        metrics.weighing = weighing  # type: ignore[attr-defined]
    return metrics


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


def means_over_ranks(emitted: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each name's mean over all that any rank emitted; of what is no number, this rank's last."""
    numbers = {name: values for name, values in emitted.items() if all(map(is_scalar, values))}
    sums = to_host({name: sum(map(double, values)) for name, values in numbers.items()})
    parts = ranks.gather(
        {name: (sums[name], len(numbers[name])) for name in sums}, "what was emitted"
    )
    means = merge_with(lambda found: sum(t for t, _ in found) / sum(n for _, n in found), *parts)
    return {**{name: values[-1] for name, values in emitted.items()}, **means}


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
        flat.update(flattened(value, name) if isinstance(value, Mapping) else {name: value})
    return flat


def by_class(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The numbers in small arrays, such as a score for each class, as `name/0`, `name/1`, ...

    Also the names of the vectors and tables that are too large for that.
    """
    numbers, too_large = {}, []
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
            too_large.append(name)
            continue
        flat = value.reshape(-1).tolist() if items is None else items
        for index, item in zip(itertools.product(*map(range, shape)), flat, strict=True):
            numbers["/".join([name, *map(str, index)])] = item
    return numbers, too_large


def read(state: State, name: str) -> Reading:
    """A metric's latest value and its step. Ranks that recorded it at that step are averaged."""
    mine = None
    if name in state.metrics:
        if (value := arguments.scalar(state.metrics[name])) is None:
            raise TypeError(f"{name!r} must be one number, got {describe(state.metrics[name])}")
        mine = float(value), state.recorded_at.get(name, state.step)
    if mine and ranks.world().size == 1:
        return Reading(*mine)
    if not (found := [reading for reading in ranks.gather(mine, name) if reading]):
        raise MissingMetric(name, sorted(state.metrics))
    step = max(step for _, step in found)
    return Reading(mean([value for value, recorded in found if recorded == step]), step)


def mean(values: list[float]) -> float:
    """Exactly their value, when all are equal."""
    return values[0] if len(set(values)) == 1 else sum(values) / len(values)


def improves(value: float, best: float | None, mode: str, margin: float = 0.0) -> bool:
    if not math.isfinite(value):
        return False
    return best is None or (value < best - margin if mode == "min" else value > best + margin)


def show(name: str, value: Any) -> str:
    """`name=value` for people, with a time as they would say it."""
    if isinstance(value, int | float) and name.endswith("_seconds") and math.isfinite(value):
        return f"{name.removesuffix('_seconds')}={show_seconds(value)}"
    if isinstance(value, float):
        return f"{name}={value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{name}={value:.4g}"
    return f"{name}={value!r}"


def show_seconds(seconds: float) -> str:
    """
    >>> [show_seconds(seconds) for seconds in (0.25, 59.7, 200, 7300, 200_000)]
    ['0.25s', '1m 00s', '3m 20s', '2h 01m', '2d 07h']
    """
    whole = round(seconds)
    for unit, size, part, part_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60)):
        if whole >= size:
            return f"{whole // size}{unit} {whole % size // part_size:02d}{part}"
    return f"{whole // 60}m {whole % 60:02d}s" if whole >= 60 else f"{seconds:.2g}s"


def with_best(state: State, key: str, reading: Reading, mode: Mode) -> State:
    best = state.best.get(key)
    if improves(reading.value, best.value if best else None, mode):
        return replace(state, {"best": with_item(state.best, key, Best(*reading))})
    return state
