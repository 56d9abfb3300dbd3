"""The sums of what was recorded since a log's last row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from toolz import merge_with

from fnhooks import metrics
from fnhooks.base import arguments
from fnhooks.base.kinds import is_scalar
from fnhooks.state import State

_MOST_WAITING = 256


class Sum:
    """A total in double precision. Tensors wait to be added together, on their device."""

    __slots__ = ("total", "waiting")

    def __init__(self, total: Any = 0) -> None:
        self.total = total
        self.waiting: list[torch.Tensor] = []

    def add(self, value: Any) -> None:
        if type(value) in (float, int) and not self.waiting:
            self.total = self.total + value
        elif isinstance(value, torch.Tensor):
            self.waiting.append(value)
            if len(self.waiting) >= _MOST_WAITING:
                self.value()
        else:
            self.total = self.value() + arguments.scalar(value)

    def value(self) -> Any:
        waiting, self.waiting = self.waiting, []
        if len({(value.dtype, value.shape, value.device) for value in waiting}) > 1:
            waiting = [metrics.double(value).to(waiting[-1].device) for value in waiting]
        if waiting:
            values = metrics.double(torch.stack(waiting), (-1,))
            values[0] += self.total
            # In order on the CPU, so that the bits do not depend on when a checkpoint asked.
            self.total = values.cumsum(0)[-1].clone() if values.is_cpu else values.sum()
        return self.total


class Tally:
    """One metric's sums. `total` is kept only once it differs from `weighed`."""

    __slots__ = ("by_hook", "step", "total", "weighed", "weight")

    def __init__(self, weighed: Any = 0, weight: Any = 0, total: Any = None) -> None:
        self.weighed, self.weight = Sum(weighed), Sum(weight)
        self.total = None if total is None else Sum(total)
        self.step, self.by_hook = 0, False  # Of the last value.

    def add(self, value: Any, weight: Any = 1, total: Any = None) -> None:
        if total is not None and self.total is None:
            self.total = Sum(self.weighed.value())
        if self.total:
            self.total.add(value if total is None else total)
        self.weighed.add(value if total is None else _weighed(value, weight))
        self.weight.add(weight)

    def sums(self) -> tuple[Any, Any, Any]:
        return self.weighed.value(), self.weight.value(), (self.total or self.weighed).value()


def _weighed(value: Any, weight: Any) -> Any:
    if isinstance(weight, torch.Tensor):
        return torch.where(weight.bool(), metrics.double(value) * weight, 0)
    return weight and (value if weight == 1 else metrics.double(value) * weight)


def joined(step: int, memories: list[Any]) -> dict[str, Any]:
    """One window's memory with the sums of all these."""

    def added(found: list[Any]) -> tuple[Any, ...]:
        return *map(sum, list(zip(*found, strict=True))[:2]), *found[0][2:]

    rules = {"sums": added, "totals": sum, "recorded": added}
    parts = {k: merge_with(rule, [one.get(k, {}) for one in memories]) for k, rule in rules.items()}
    return {"step": step, **parts}


class Window:
    """Every number is summed whatever `reduce` says, since that may change before a resume."""

    def __init__(self, memory: Mapping[str, Any], counted: int) -> None:
        self.step: int = memory["step"]  # Of the last row.
        self.tallies: dict[str, Tally] = {}
        self.outputs: set[str] = set()  # The step's own values that are no numbers.
        self._floor = max(self.step, 0) if "recorded" in memory else counted
        for name, sums in memory["sums"].items():
            self.tallies[name] = tally = Tally(sums[0], sums[1], memory.get("totals", {}).get(name))
            tally.step = counted
        for name, (total, count, step) in memory.get("recorded", {}).items():
            self.tallies[name] = tally = Tally(total, count)
            tally.step, tally.by_hook = step, True

    def add_step(self, state: State, values: Mapping[str, Any]) -> None:
        """Add a step's own values, and what hooks have recorded since the step before."""
        weighing = values.weighing if isinstance(values, metrics.WeightedMetrics) else None
        for name, value in values.items():
            if is_scalar(value):
                tally = self.tallies.get(name) or self.tallies.setdefault(name, Tally())
                tally.add(value, *weighing.of(name, value)) if weighing else tally.add(value)
                tally.step, tally.by_hook = state.step, False
            else:
                self.outputs.add(name)
        self.add_recorded(state)

    def add_recorded(self, state: State) -> None:
        for name, step in state.recorded_at.items():
            tally = self.tallies.get(name)
            if step > (tally.step if tally else self._floor) and is_scalar(
                value := state.metrics.get(name)
            ):
                if tally is None:
                    tally = self.tallies[name] = Tally()
                    tally.by_hook = True
                tally.add(value)
                tally.step = step

    def memory(self) -> dict[str, Any]:
        steps = {name: tally for name, tally in self.tallies.items() if not tally.by_hook}
        return {
            "step": self.step,
            "sums": {name: tally.sums()[:2] for name, tally in steps.items()},
            "totals": {name: tally.sums()[2] for name, tally in steps.items() if tally.total},
            "recorded": {k: (*t.sums()[:2], t.step) for k, t in self.tallies.items() if t.by_hook},
        }
