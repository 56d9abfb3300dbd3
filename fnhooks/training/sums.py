"""Running sums of the metrics over a window of steps, such as those between two log rows.

Reading a tensor waits for its device, so the sums stay on the device until they are reduced. They
can be put in `state.memory`, so that a resume in the middle of a window gives the same means.

Here a window sees two steps, goes through a checkpoint, and sees a third:

    >>> window = Window.empty(step=0)
    >>> window.add_step(State(step=1), {"loss": 4.0, "tokens": 10})
    >>> window.add_step(State(step=2), {"loss": 2.0, "tokens": 30})
    >>> saved = State(step=2).remember("key", window.to_memory())
    >>> saved.memory["key"]["sums"]["loss"]  # The weighted sum, and the weight.
    (6.0, 2)
    >>> window = Window.restore(saved, "key")
    >>> window.add_step(State(step=3), {"loss": 3.0, "tokens": 20})
    >>> totals = window.reduce("an example")  # All ranks must call this.
    >>> totals["loss"].mean, totals["tokens"].total
    (3.0, 60)

The stored form of a window is a dict, whose keys never change:

    "step"      the step after which the window begins
    "sums"      for each metric of the training step, (weighted sum, weight)
    "totals"    for those of them that came with weights, the plain total
    "recorded"  for each metric that a hook has recorded, (sum, count, step of the last value)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from toolz import merge_with

from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import is_scalar
from fnhooks.state import State
from fnhooks.training import metrics

_MAX_PENDING_TENSORS = 256


class Totals(NamedTuple):
    """What one metric adds up to. These may be tensors, until `reduce_over_ranks` reads them."""

    weighted_sum: Any
    weight: Any
    # The sum over all batches. It differs from `weighted_sum` where a step's value is a mean over
    # several batches, as with gradient accumulation.
    total: Any

    @property
    def mean(self) -> Any:
        """The weighted mean, or None if no value has counted, as when every step was skipped."""
        if not self.weight:
            return None
        return self.weighted_sum / self.weight


class Window:
    """One rank's sums of every scalar metric since `start_step`.

    Every metric is summed, whatever its owner will do with it, since the user may ask for another
    reduction after a resume.
    """

    def __init__(self, start_step: int, counted_step: int) -> None:
        self.start_step = start_step  # The window holds the steps after this one.
        self.sums: dict[str, MetricSums] = {}
        self.non_scalar_outputs: set[str] = set()  # What the training step returns besides numbers.
        # For a metric with no sums yet, values that were recorded up to this step are left out.
        self._counted_step = counted_step

    @staticmethod
    def empty(step: int) -> Window:
        """A window that begins after `step`."""
        return Window(start_step=step, counted_step=step)

    @staticmethod
    def restore(
        state: State, key: str, former_memories: Sequence[Mapping[str, Any]] = ()
    ) -> Window:
        """The window that is stored in `state.memory[key]`.

        After a change in the number of ranks, pass the `state.memory` of each rank that there was.
        Rank 0 then takes over all their sums and the others start empty, so that each counts once.
        """
        stored: Any = state.memory[key]
        if former_memories:
            inherited = []
            if ranks.is_main():
                inherited = [memory[key] for memory in former_memories if key in memory]
            stored = _join_stored(stored["step"], inherited)
        return Window._from_stored(stored, state.step)

    @staticmethod
    def _from_stored(stored: Mapping[str, Any], current_step: int) -> Window:
        start_step = stored["step"]
        # Earlier releases did not sum what hooks record, so those sums can only begin now.
        counted_step = max(start_step, 0) if "recorded" in stored else current_step
        window = Window(start_step, counted_step)
        totals = stored.get("totals", {})
        for name, sums in stored["sums"].items():
            window.sums[name] = MetricSums(
                sums[0], sums[1], totals.get(name), last_step=current_step
            )
        for name, (total, count, step) in stored.get("recorded", {}).items():
            window.sums[name] = MetricSums(total, count, last_step=step, from_hook=True)
        return window

    def to_memory(self) -> dict[str, Any]:
        """The stored form, for `state.remember`. Call `add_recorded` first."""
        stored: dict[str, Any] = {"step": self.start_step, "sums": {}, "totals": {}, "recorded": {}}
        for name, sums in self.sums.items():
            weighted_sum, weight, total = sums.totals()
            if sums.from_hook:
                stored["recorded"][name] = (weighted_sum, weight, sums.last_step)
            else:
                stored["sums"][name] = (weighted_sum, weight)
                if sums.has_separate_total:
                    stored["totals"][name] = total
        return stored

    def add_step(self, state: State, values: Mapping[str, Any]) -> None:
        """Add a training step's values, and what hooks have recorded since the step before."""
        self.add_step_values(state.step, values)
        self.add_recorded(state)

    def add_step_values(self, step: int, values: Mapping[str, Any]) -> None:
        """Add a training step's values. Nested ones count as `outer/inner`."""
        weights = values.weights if isinstance(values, metrics.WeightedMetrics) else None
        for name, value in metrics.flattened(values).items():
            if not is_scalar(value):
                self.non_scalar_outputs.add(name)
                continue
            if name not in self.sums:
                self.sums[name] = MetricSums()
            sums = self.sums[name]
            if weights is None:
                sums.add(value)
            else:
                weight, total = weights.contribution(name, value)
                sums.add_weighted(value, weight, total)
            sums.last_step = step
            sums.from_hook = False

    def add_recorded(self, state: State) -> None:
        """Add the scalars in `state.metrics` that are not counted yet. No step counts twice."""
        for name, step in state.recorded_at.items():
            if self._is_counted(name, step):
                continue
            for column, value in metrics.flattened({name: state.metrics.get(name)}).items():
                if self._is_counted(column, step) or not is_scalar(value):
                    continue
                if column not in self.sums:
                    self.sums[column] = MetricSums(from_hook=True)
                self.sums[column].add(value)
                self.sums[column].last_step = step

    def _is_counted(self, name: str, step: int) -> bool:
        sums = self.sums.get(name)
        return step <= (self._counted_step if sums is None else sums.last_step)

    def reduce(self, topic: str) -> dict[str, Totals]:
        """Each metric's totals over all ranks. All ranks must call it, with the same `topic`."""
        local = {name: sums.totals() for name, sums in self.sums.items()}
        return reduce_over_ranks(local, topic)


def reduce_over_ranks(local: Mapping[str, Any], topic: str) -> dict[str, Any]:
    """Add up each metric's `Totals` over the ranks, with one read of the device and one gather.

    Other values, such as text, may come along. Of such a metric the result is the value of the
    lowest rank that has one.
    """
    by_rank = ranks.gather(_to_host(local), topic)
    reduced: dict[str, Any] = merge_with(_reduce_metric, by_rank)
    return reduced


def _reduce_metric(values: list[Any]) -> Any:
    totals = [value for value in values if isinstance(value, Totals)]
    if not totals:
        return values[0]
    return Totals(
        weighted_sum=sum(part.weighted_sum for part in totals),
        weight=sum(part.weight for part in totals),
        total=sum(part.total for part in totals),
    )


def _to_host(values: Mapping[str, Any]) -> dict[str, Any]:
    """`metrics.to_host`, which also reads the numbers inside each `Totals`."""
    flat: dict[tuple[str, str], Any] = {}
    for name, value in values.items():
        if isinstance(value, Totals):
            for field, number in value._asdict().items():
                flat[name, field] = number
        else:
            flat[name, "value"] = value
    flat = metrics.to_host(flat)

    on_host: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Totals):
            on_host[name] = Totals(*(flat[name, field] for field in Totals._fields))
        else:
            on_host[name] = flat[name, "value"]
    return on_host


def _join_stored(start_step: int, windows: list[Mapping[str, Any]]) -> dict[str, Any]:
    """The stored form of one window that holds the sums of all these stored windows."""
    return {
        "step": start_step,
        "sums": merge_with(_join_entries, [stored.get("sums", {}) for stored in windows]),
        "totals": merge_with(sum, [_stored_totals(stored) for stored in windows]),
        "recorded": merge_with(_join_entries, [stored.get("recorded", {}) for stored in windows]),
    }


def _stored_totals(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Each metric's plain total, which is stored only where it differs from the weighted sum."""
    weighted_sums = {name: sums[0] for name, sums in stored.get("sums", {}).items()}
    return weighted_sums | dict(stored.get("totals", {}))


def _join_entries(entries: list[Sequence[Any]]) -> tuple[Any, ...]:
    """Add up the sums and the weights. A step that follows them is taken from the first entry."""
    weighted_sum = sum(entry[0] for entry in entries)
    weight = sum(entry[1] for entry in entries)
    return (weighted_sum, weight, *entries[0][2:])


class MetricSums:
    """The running sums of one metric on one rank."""

    def __init__(
        self,
        weighted_sum: Any = 0,
        weight: Any = 0,
        total: Any = None,
        *,
        last_step: int = 0,
        from_hook: bool = False,
    ) -> None:
        self._weighted_sum = _RunningSum(weighted_sum)
        self._weight = _RunningSum(weight)
        # Until a value comes with a weight, the total equals the weighted sum and is not kept.
        self._total = None if total is None else _RunningSum(total)
        self.last_step = last_step  # The step of the latest value.
        self.from_hook = from_hook  # False once the training step has given a value.

    @property
    def has_separate_total(self) -> bool:
        return self._total is not None

    def add(self, value: Any) -> None:
        """Add a value that counts once."""
        if self._total is not None:
            self._total.add(value)
        self._weighted_sum.add(value)
        self._weight.add(1)

    def add_weighted(self, value: Any, weight: Any, total: Any) -> None:
        """Add a value that has this `weight` in the mean, and adds `total` to the plain sum."""
        if self._total is None:
            self._total = _RunningSum(self._weighted_sum.value())
        self._total.add(total)
        self._weighted_sum.add(_times_weight(value, weight))
        self._weight.add(weight)

    def totals(self) -> Totals:
        weighted_sum = self._weighted_sum.value()
        weight = self._weight.value()
        total = weighted_sum if self._total is None else self._total.value()
        return Totals(weighted_sum, weight, total)


def _times_weight(value: Any, weight: Any) -> Any:
    """`value * weight`, except that a weight of zero also cancels NaN and infinity."""
    if isinstance(weight, torch.Tensor):
        return torch.where(weight.bool(), metrics.as_double(value) * weight, 0)
    if weight == 0:
        return weight
    if weight == 1:
        return value
    return metrics.as_double(value) * weight


class _RunningSum:
    """A sum in double precision. Tensors are collected, and added on their device many at once."""

    def __init__(self, start: Any) -> None:
        self._sum = start
        self._pending: list[torch.Tensor] = []

    def add(self, value: Any) -> None:
        # Never `+=`, which would change in place a tensor that a saved state holds too.
        if type(value) in (float, int) and not self._pending:
            self._sum = self._sum + value
        elif isinstance(value, torch.Tensor):
            self._pending.append(value)
            if len(self._pending) >= _MAX_PENDING_TENSORS:
                self._add_pending()
        else:
            self._sum = self.value() + arguments.as_scalar(value)

    def value(self) -> Any:
        if self._pending:
            self._add_pending()
        return self._sum

    def _add_pending(self) -> None:
        tensors = self._pending
        self._pending = []
        kinds = {(tensor.dtype, tensor.shape, tensor.device) for tensor in tensors}
        if len(kinds) > 1:  # They cannot be stacked as they are.
            device = tensors[-1].device
            tensors = [metrics.as_double(tensor).to(device) for tensor in tensors]
        values = metrics.as_double(torch.stack(tensors), (-1,))
        values[0] += self._sum
        if values.is_cpu:
            # `cumsum` adds in order, so the bits do not depend on when a checkpoint asked.
            self._sum = values.cumsum(0)[-1].clone()
        else:
            self._sum = values.sum()


class FormerRanks:
    """After a change in the number of ranks, the `state.memory` of each rank that there was."""

    def __init__(self) -> None:
        self.memories: list[Mapping[str, Any]] = []
