"""A step's values beside those that it returns: what it emits, and how each counts in a row."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from typing import Any

import attrs
import torch

from fnhooks import metrics
from fnhooks.base import arguments
from fnhooks.base.kinds import is_scalar
from fnhooks.run.runtime import Amendment
from fnhooks.run.scope import Scope
from fnhooks.state import frozen_metrics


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


@attrs.define
class StepValues:
    """What the step that is under way has said. It is called to amend that step's result."""

    emitted: dict[str, list[Any]] = attrs.Factory(dict)
    weighing: Weighing = attrs.Factory(Weighing)

    @classmethod
    def of(cls, scope: Scope) -> StepValues:
        amendment = scope.shared(Amendment)
        if not isinstance(amendment.amend, StepValues):
            amendment.amend = cls()
        return amendment.amend

    def __call__(self, result: Mapping[str, Any], batches: int) -> Weighed:
        values, weighing = self._emitted_means(result, batches) | dict(result), self.weighing
        if (shown := weighing.skipped_but_for) is not None:
            values = {k: v for k, v in values.items() if k in shown or not _is_bad(v)}
        weighed = Weighed(frozen_metrics(values))
        for name, (mean, total) in weighing.totals.items():
            if name in values and values[name] is mean:
                weighing.totals[name] = weighed[name], total
        weighed.weighing = weighing
        return weighed

    def _emitted_means(self, result: Mapping[str, Any], batches: int) -> dict[str, Any]:
        means, totals = {}, self.weighing.totals
        for name, values in self.emitted.items():
            means[name] = mean = metrics.mean_or_last(values)
            if name in totals:  # `backprop` has combined them, and `emit` has copied that.
                if name not in result:
                    totals[name] = mean, totals[name][1]
            elif len(values) > 1 and batches > 1 and is_scalar(mean):
                per_batch = len(values) <= batches
                totals[name] = (
                    mean,
                    sum(map(metrics.widened, values)) if per_batch else mean * batches,
                )
        return means


def _is_bad(value: Any) -> bool:
    return is_scalar(value) and not math.isfinite(arguments.scalar(value) or 0)
