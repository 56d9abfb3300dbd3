"""Metrics that may be tensors: summing them, reading them from their device, and comparing them.

Reading a tensor waits for its device, so sums and means stay on the device until a number is
needed. Only `to_host` and `read` wait, and `StepValues.merged_with` after a skipped step.

A step records one value for each metric, even if it has taken several batches. `WeightedMetrics`
tells a log how that value counts in a row. With `backprop(..., batch_size=len)` and `accumulate`:

    step   batch sizes   batch losses   recorded loss              weight   total
    1      2 and 6       4.0 and 2.0    (2*4.0 + 6*2.0) / 8 = 2.5  8        4.0 + 2.0 = 6.0
    2      1 and 1       7.0 and 3.0    (1*7.0 + 1*3.0) / 2 = 5.0  2        7.0 + 3.0 = 10.0

A row for both steps has the mean (8*2.5 + 2*5.0) / 10 = 3.0, which is the mean over all ten
samples. Its sum is 6.0 + 10.0, the sum over all four batches, as a count of tokens needs.
Without `batch_size`, the batches of a step weigh alike, and each step has the weight 1.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import torch
from toolz import valfilter

from fnhooks.engine import arguments, ranks
from fnhooks.engine.frozen import Stacked, with_item
from fnhooks.engine.kinds import check_nesting, is_scalar
from fnhooks.engine.messages import describe
from fnhooks.state import Best, State, frozen_metrics, replace
from fnhooks.wrappers import tensors

Mode: TypeAlias = Literal["min", "max"]


# Reading a metric from the state, and keeping its best value.


class MetricValue(NamedTuple):
    value: float
    step: int  # The step at which the value was recorded.


class MissingMetric(KeyError):
    def __init__(self, name: str, recorded: list[str]) -> None:
        super().__init__(name, recorded)

    def __str__(self) -> str:
        name, recorded = self.args
        return (
            f"the metric {name!r} has not been recorded; the recorded names are "
            f"{recorded}. Check the name, and put this hook after evaluate(...) under the "
            "same trigger"
        )


def read(state: State, name: str) -> MetricValue:
    """A metric's latest value, averaged over the ranks that recorded it at that step.

    All ranks must call this together.
    """
    local = _read_on_this_rank(state, name)
    if local is not None and ranks.world().size == 1:
        return local
    recorded = [entry for entry in ranks.gather(local, name) if entry is not None]
    if not recorded:
        raise MissingMetric(name, sorted(state.metrics))
    latest_step = max(entry.step for entry in recorded)
    values = [entry.value for entry in recorded if entry.step == latest_step]
    return MetricValue(mean_of_ranks(values), latest_step)


def mean_of_ranks(values: list[float]) -> float:
    if len(set(values)) == 1:  # Summing and dividing equal values could round them.
        return values[0]
    return sum(values) / len(values)


def _read_on_this_rank(state: State, name: str) -> MetricValue | None:
    if name not in state.metrics:
        return None
    number = arguments.as_scalar(state.metrics[name])
    if number is None:
        raise TypeError(f"{name!r} must be one number, got {describe(state.metrics[name])}")
    return MetricValue(float(number), state.recorded_at.get(name, state.step))


def improves(value: float, best: float | None, mode: str, margin: float = 0.0) -> bool:
    """Whether `value` beats `best` by more than `margin`. NaN and infinity never do."""
    if not math.isfinite(value):
        return False
    if best is None:
        return True
    if mode == "min":
        return value < best - margin
    return value > best + margin


def with_best(state: State, key: str, latest: MetricValue, mode: Mode) -> State:
    """The state with `latest` as `state.best[key]`, if it beats the value that is there."""
    best = state.best.get(key)
    best_value = best.value if best else None
    if not improves(latest.value, best_value, mode):
        return state
    return replace(state, {"best": with_item(state.best, key, Best(latest.value, latest.step))})


# Arithmetic on values that may be Python numbers, NumPy scalars or tensors.


def is_number_or_text(value: Any) -> bool:
    return isinstance(value, str) or is_scalar(value)


def is_half(value: Any) -> bool:
    """Whether the value is a float tensor of less than 32 bits, such as bfloat16."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 4


def widened(value: Any) -> Any:
    """The value in a type of at least 32 bits, which can hold a sum of such values."""
    is_narrow = getattr(value, "itemsize", 4) < 4
    if not is_narrow:
        return value
    if not isinstance(value, torch.Tensor):  # A NumPy scalar.
        return value.item()
    return value.float() if value.is_floating_point() else value.long()


def as_double(value: Any, shape: tuple[int, ...] = ()) -> Any:
    """A scalar in the highest precision that its device has. A tensor is not read."""
    if type(value) in (int, float):
        return value
    if not isinstance(value, torch.Tensor):
        return arguments.as_scalar(value)
    dtype = torch.float32 if value.is_mps else torch.float64
    return value.reshape(shape).to(dtype)


def stacked(scalars: list[torch.Tensor], device: torch.device) -> Any:
    """One-element tensors as a new vector on `device`, in its highest precision."""
    kinds = {(scalar.dtype, scalar.ndim, scalar.device) for scalar in scalars}
    if len(kinds) > 1:  # They cannot be stacked as they are.
        scalars = [as_double(scalar).to(device) for scalar in scalars]
    return as_double(torch.stack(scalars), (-1,))


def to_host(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values with each scalar as a Python number. It waits only once for each device."""
    result = dict(values)
    names_by_device = defaultdict(list)
    for name, value in values.items():
        if not is_scalar(value):
            continue
        if isinstance(value, torch.Tensor):
            names_by_device[value.device].append(name)
        else:
            result[name] = arguments.as_scalar(value)
    for device, names in names_by_device.items():
        vector = stacked([values[name] for name in names], device)
        result.update(zip(names, vector.tolist(), strict=True))
    return result


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The values of nested mappings by their paths: `{"d": {"loss": 1}}` is `{"d/loss": 1}`."""
    flat = {}
    for key, value in values.items():
        if type(value) is not torch.Tensor and isinstance(value, Mapping):  # The first is quicker.
            check_nesting({key: value}, "metrics")
            flat.update(flattened(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def append_value(values: list[Any], value: Any) -> None:
    """Add to the values that one metric has had within a step or an evaluation.

    Only scalars are averaged. Of anything else, such as logits, the last one is recorded, so an
    earlier one is replaced with None to free its memory.
    """
    if values and not is_scalar(values[-1]):
        values[-1] = None
    values.append(value)


def step_mean(values: list[Any], sizes: Sequence[Any] = ()) -> BatchTotal:
    """The mean and the sum of a scalar's values within one step, weighted if they have `sizes`.

    It is what the step records, so it keeps the values' own precision, unlike the sums over steps.
    """
    if len(values) == 1:
        return BatchTotal(mean=values[0], total=values[0])
    values = [widened(value) for value in values]
    total = sum(values)
    if not any(sizes):
        return BatchTotal(total / len(values), total)
    step_size = sum(sizes)
    mean = sum(value * (size / step_size) for value, size in zip(values, sizes, strict=True))
    return BatchTotal(mean, total)


def mean_or_last(values: list[Any]) -> Any:
    """The mean of the values if they are all scalars, and otherwise the last one."""
    return step_mean(values).mean if all(map(is_scalar, values)) else values[-1]


# How a step's metrics count in a log's row. The module's docstring has an example.


class BatchTotal(NamedTuple):
    """How one metric of a step counts in a row, where it does not simply count once.

    `total` counts only if the step records the very object `mean`. A step that wraps `backprop` and
    returns `2 * loss` has made the total stale, so the row's sum gets `2 * loss` instead.
    """

    mean: Any = None
    total: Any = None  # Over the step's batches. None stands for the recorded value.
    weight: float = 1
    finite_only: bool = False  # Whether NaN and infinity are left out of a row.


BatchTotals: TypeAlias = dict[str, BatchTotal]
_ONCE = BatchTotal()


class WeightedMetrics(Stacked):
    """A step's metrics, together with how they count in a log's row."""

    totals: BatchTotals
    skipped: bool  # After a skipped step, NaN and infinity are left out of the row.
    mean_loss: float | None = None  # Over the ranks, if `skip_nonfinite` has read it already.

    def count_once(self, names: Sequence[str]) -> bool:
        """Whether each of these metrics simply counts once, in the mean and in the sum."""
        return not self.skipped and self.totals.keys().isdisjoint(names)

    def contribution(self, name: str, value: Any) -> tuple[Any, Any]:
        """The weight of the step's `value` in a row's mean, and what it adds to the row's sum."""
        _, total, weight, finite_only = self.totals.get(name, _ONCE)
        if total is None:
            total = value
        if not (self.skipped or finite_only):
            return weight, total
        if isinstance(value, torch.Tensor):
            is_finite = value.isfinite().reshape(())  # A mask, since an `if` would wait for it.
            return is_finite * weight, torch.where(is_finite, total, 0)
        return (weight, total) if math.isfinite(value) else (0, 0)


class CheckedLoss(NamedTuple):
    """A loss that `skip_nonfinite` has read and found finite, on all ranks."""

    tensor: torch.Tensor
    version: int  # The step may go on to change it in place.
    mean: float


@attrs.define
class StepValues:
    """What `emit` and `backprop` have noted during a step, besides the result that it returns."""

    emitted: dict[str, list[Any]] = attrs.Factory(dict)
    checked_loss: CheckedLoss | None = None
    skipped: bool = False  # NaN and infinity are then not recorded,
    has_diverged: bool = False  # except for the loss of a model that has diverged.
    _totals: BatchTotals = attrs.Factory(dict)
    # The step may nest the whole result of a `backprop`, or rename one of its tensors. Both are
    # known by their identity. A Python number is not, since two equal ones may be one object.
    _results: list[tuple[object, BatchTotals]] = attrs.Factory(list)
    _by_tensor_id: dict[int, BatchTotal] = attrs.Factory(dict)

    def add_backprop_result(self, values: Mapping[str, Any], totals: BatchTotals) -> None:
        """Its names keep their weights, even if the step goes on to compute with their values."""
        self._totals |= totals
        self._results.append((values, totals))
        for total in totals.values():
            if torch.is_tensor(total.mean):
                self._by_tensor_id[id(total.mean)] = total

    def merged_with(self, result: Mapping[str, Any], batches: int) -> WeightedMetrics:
        """The step's frozen metrics, given what it has returned and how many batches it took."""
        returned = frozen_metrics(result)
        emitted = self._emitted_means(batches)  # These are frozen already.
        merged = WeightedMetrics(emitted | returned)
        if isinstance(returned, Stacked):
            merged.vectors = returned.vectors
        merged.totals = self._totals
        merged.skipped = self.skipped
        if self._totals:
            self._find_results(result)
            for name, value in flattened(result).items():
                total = self._totals.get(name)
                if total and total.mean is not value:
                    self._totals[name] = total._replace(total=None)
        if self.skipped:
            for name in valfilter(_is_nonfinite_scalar, merged):
                if name != "loss" or not self.has_diverged:
                    del merged[name]
        checked = self.checked_loss
        is_returned = checked is not None and result.get("loss") is checked.tensor
        if checked and is_returned and tensors.version(checked.tensor) == checked.version:
            merged.mean_loss = checked.mean
        return merged

    def _find_results(self, returned: Mapping[Any, Any], prefix: str = "") -> None:
        """Note the totals of each `backprop` under the names that the step has given its values."""
        for values, totals in self._results:
            if values is returned:
                self._totals |= {prefix + name: total for name, total in totals.items()}
        for key, value in returned.items():
            if id(value) in self._by_tensor_id:
                self._totals[f"{prefix}{key}"] = self._by_tensor_id[id(value)]
            elif isinstance(value, Mapping):
                self._find_results(value, f"{prefix}{key}/")

    def _emitted_means(self, batches: int) -> dict[str, Any]:
        """Average each emitted metric, and note its total over the batches."""
        means = {}
        for name, values in self.emitted.items():
            mean = values[0] if len(values) == 1 else mean_or_last(values)
            means[name] = mean
            if name not in self._totals and len(values) > 1 and batches > 1 and is_scalar(mean):
                # Which batch a value came from is not known. With more values than batches, as
                # from several layers, each batch counts as their mean.
                at_most_one_per_batch = len(values) <= batches
                total = step_mean(values).total if at_most_one_per_batch else mean * batches
                self._totals[name] = BatchTotal(mean, total)
        return means


def _is_nonfinite_scalar(value: Any) -> bool:
    number = arguments.as_scalar(value) if is_scalar(value) else None
    return number is not None and not math.isfinite(number)


class Drawn:
    """The metrics that a run's logs draw as images or histograms."""

    def __init__(self) -> None:
        self.names: set[str] = set()


class EvaluationListeners(list[Callable[[], None]]):
    """What `evaluate` calls whenever it runs. So a run's logs learn that a row is due."""
