"""Judging by a metric: its latest value, the same on every rank, and whether that is better."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

from fnhooks.base import arguments, ranks
from fnhooks.base.frozen import with_item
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
        if state.metrics.get("skipped"):  # As every step so far has been, with its values.
            return Reading(math.nan, -1)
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


def with_best(state: State, key: str, reading: Reading, mode: Mode) -> State:
    best = state.best.get(key)
    if improves(reading.value, best.value if best else None, mode):
        return replace(state, {"best": with_item(state.best, key, Best(*reading))})
    return state
