"""`replay`: a real hook over recorded metrics, with no model."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import fnhooks as fh
from fnhooks.base import arguments
from fnhooks.base.messages import warn
from fnhooks.metrics import MissingMetric
from fnhooks.reports import jsonlines
from fnhooks.tree.spec import no_op

Rows = Mapping[int, Mapping[str, Any]]  # By step.


class Replay(NamedTuple):
    state: fh.State
    ran: dict[str, list[int]]  # Each hook's name, with the steps at which it ran.


def replay(
    hook: fh.Hook,
    rows: Iterable[Mapping[str, Any]] | arguments.PathLike,
    *,
    steps_per_epoch: int | None = None,
    step_seconds: float = 1.0,
) -> Replay:
    """Run a real hook over recorded metrics, with no model. Hooks that write files do write them.

    Args:
        hook: The hook. One whose metric comes only later in the rows waits for it.
        rows: Mappings of metrics, one a step, or the path of a JSON Lines log.
        steps_per_epoch: An epoch's length. By default what the log shows.
        step_seconds: How long each step takes on the run's clock.

    Returns:
        `(state, ran)`: the last state, and for each hook the steps at which it ran.

    Examples:
        >>> rows = [{"val/loss": loss} for loss in (3, 1, 2, 2, 0)]
        >>> state, ran = replay(fh.early_stop("val/loss", mode="min", patience=2), rows)
        >>> state.step, ran
        (4, {"early_stop('val/loss', mode='min', patience=2)": [1, 2, 3, 4]})
    """
    per_epoch = (
        None if steps_per_epoch is None else arguments.whole("steps_per_epoch", steps_per_epoch)
    )
    if isinstance(rows, str | os.PathLike):
        by_step, logged_epoch = _read(rows)
        per_epoch = per_epoch or logged_epoch
    else:
        by_step = numbered(rows)
    if not by_step or not max(by_step):
        raise ValueError(f"rows must hold at least one step, got {rows!r}")
    names = {name for row in by_step.values() for name in row}
    ran: dict[str, list[int]] = {}

    def watched(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def hook(state: fh.State, step: int) -> Any:
            try:
                result = call(state, step)
            except MissingMetric as error:
                if error.args[0] not in names:
                    raise
                return state, False  # It is logged only later, so the hook waits for it.
            steps.append(step)
            return result

        steps = [] if call is no_op else ran.setdefault(name, [])
        return hook

    def watch(scope: fh.Scope) -> Iterator[fh.Hook]:
        scope.wrap_hooks(watched)
        yield no_op

    whole = fh.chain(fh.managed(watch), hook)
    seconds = arguments.positive("step_seconds", step_seconds)
    return Replay(run_rows(fh.State(), whole, by_step, per_epoch, seconds), ran)


def numbered(rows: Iterable[Mapping[str, Any]]) -> Rows:
    by_step = dict(enumerate(rows, 1))
    for row in by_step.values():
        if not isinstance(row, Mapping):
            raise TypeError(f"each of rows must be a mapping such as {{'loss': 0.5}}, got {row!r}")
    return by_step


def run_rows(
    state: fh.State,
    hook: fh.Hook,
    rows: Rows,
    steps_per_epoch: int | None,
    step_seconds: float = 1.0,
    resume: arguments.PathLike | None = None,
) -> fh.State:
    """A real run, whose steps return the rows and take `step_seconds` on a clock of their own."""
    now, last = 0.0, max(rows)

    def train_step(state: fh.State, batch: int) -> Mapping[str, Any] | None:
        nonlocal now
        now += step_seconds
        return rows.get(state.step + 1)

    state, data = state.record(rows.get(0, {})), range(steps_per_epoch or last)
    return fh.fit(state, data, train_step, hook, max_steps=last, resume=resume, clock=lambda: now)


def _read(path: arguments.PathLike) -> tuple[Rows, int | None]:
    """The log's rows, and the length of an epoch if they show it."""
    rows: dict[int, dict[str, Any]] = {}
    per_epoch = None
    jsonlines.check_form(file := arguments.path("rows", path))
    listed = [row for _, row in jsonlines.lines(file) if row]
    absent = _absent_columns(listed, path)
    for row in listed:
        step, _, fraction = row.pop("step"), row.pop("epoch", 0), row.pop("epoch_fraction", 0)
        row.pop("epoch_step", None)
        if isinstance(fraction, int | float) and fraction > 0:
            per_epoch = round(step / fraction)
        kept = {k: v for k, v in row.items() if not (k in absent and _is_null(v))}
        rows.setdefault(step, {}).update({k: math.nan if v is None else v for k, v in kept.items()})
    return rows, per_epoch


def _is_null(value: Any) -> bool:
    return value is None or value == "" or value != value


def _absent_columns(rows: list[dict[str, Any]], path: object) -> set[str]:
    """Those where `null` means no value, as it does once a dataframe has filled all columns."""
    absent, unsure = set(), []
    for name in rows[0] if rows and all(row.keys() == rows[0].keys() for row in rows) else ():
        nulls = [_is_null(row[name]) for row in rows]
        if nulls != sorted(nulls):  # Else it has diverged, and stayed so.
            absent |= {name} if 2 * sum(nulls) >= len(nulls) else set()
            unsure.append(f"{name!r} as {'no value' if name in absent else 'NaN'}")
    if unsure:
        warn(
            f"every row of {path} has every column, so null may be NaN or no value. It is read in "
            f"{', '.join(unsure)}; to decide yourself, pass the rows as mappings"
        )
    return absent
