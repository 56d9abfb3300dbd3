"""`replay`, which runs a real hook over recorded metrics, with no model.

It answers questions such as "where would `early_stop` with this patience have ended my run?". The
run is a real call of `fit`, whose training step only returns the next row of metrics.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import fnhooks as fh
from fnhooks.engine import arguments
from fnhooks.engine.messages import logger
from fnhooks.engine.previews import RunLengths, planned_steps
from fnhooks.engine.spec import no_op
from fnhooks.logs import jsonlines
from fnhooks.schedules import candidates
from fnhooks.state import replace
from fnhooks.training.metrics import MissingMetric

Rows = Mapping[int, Mapping[str, Any]]  # By step, the metrics of that step.
_LONG_GAP = 100  # In steps between two rows.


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

    Where two rows are more than 100 steps apart, it takes only those steps between them that a
    trigger names by steps, epochs or fractions, and at most 100 for each trigger.

    Args:
        hook: The hook. If its metric first appears in a later row, the hook waits for that row.
        rows: A mapping of metrics for each step, or the path of a JSON Lines log. A `null` there is
            NaN, but in a column that is mostly `null` between its values, it is no value.
        steps_per_epoch: An epoch's length. By default, the length that the log shows.
        step_seconds: How long each step takes on the run's clock.

    Returns:
        `(state, ran)`: the last state, and for each hook the steps at which it ran.

    Examples:
        >>> rows = [{"val/loss": loss} for loss in (3, 1, 2, 2, 0)]
        >>> state, ran = replay(fh.early_stop("val/loss", mode="min", patience=2), rows)
        >>> state.step, ran
        (4, {"early_stop('val/loss', mode='min', patience=2)": [1, 2, 3, 4]})
    """
    if steps_per_epoch is not None:
        steps_per_epoch = arguments.integer("steps_per_epoch", steps_per_epoch)
    if isinstance(rows, str | os.PathLike):
        by_step, logged_epoch_length = _read_log(rows)
        steps_per_epoch = steps_per_epoch or logged_epoch_length
    else:
        by_step = rows_by_step(rows)
    if max(by_step, default=0) == 0:
        raise ValueError(f"rows must hold at least one step, got {rows!r}")

    metric_names = {name for row in by_step.values() for name in row}
    ran: dict[str, list[int]] = {}

    def recording_steps(name: str, call: Callable[..., Any]) -> fh.Hook:
        steps = [] if call is no_op else ran.setdefault(name, [])

        def recorded(state: fh.State, step: int) -> Any:
            try:
                result = call(state, step)
            except MissingMetric as error:
                missing_name = error.args[0]
                if missing_name not in metric_names:
                    raise
                return state, False  # The metric is logged only later, so the hook waits for it.
            steps.append(step)
            return result

        return recorded

    @fh.managed
    def watch(scope: fh.Scope) -> Iterator[fh.Hook]:
        scope.wrap_hooks(recording_steps)
        yield no_op

    step_seconds = arguments.positive("step_seconds", step_seconds)
    state = run_rows(fh.State(), fh.chain(watch, hook), by_step, steps_per_epoch, step_seconds)
    return Replay(state, ran)


def rows_by_step(rows: Iterable[Mapping[str, Any]]) -> Rows:
    """Number the rows from step 1."""
    by_step = dict(enumerate(rows, start=1))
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
    """Make a real run whose steps return the rows, and take `step_seconds` on a made-up clock."""
    last_step = max(rows)
    epoch_length = steps_per_epoch or last_step
    has_long_gaps = any(step - before > _LONG_GAP for before, step in _gaps(rows))
    jumps = _jump_through(rows, epoch_length)
    now = 0.0

    def train_step(state: fh.State, batch: int) -> Mapping[str, Any] | None:
        nonlocal now
        step = next(jumps) if has_long_gaps else state.step + 1
        now += step_seconds * (step - state.step)
        return rows.get(step)

    # A run that jumps counts its epochs itself, so its data must not end one.
    data = range(sys.maxsize if has_long_gaps else epoch_length)
    state = state.record(rows.get(0, {}))  # What was logged at the start, before any step.
    return fh.fit(
        state, data, train_step, hook, max_steps=last_step, resume=resume, clock=lambda: now
    )


def _gaps(rows: Rows) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(sorted({0, *rows}))


def _jump_through(rows: Rows, epoch_length: int) -> Iterator[int]:
    """Each `next` has the loop count the step that is under way as the next one worth taking."""
    scope = fh.Scope.current()
    assert scope is not None
    lengths = RunLengths(max(rows), epoch_length)
    triggers = [atom for gate in scope._run.tree.gates() for atom in gate.atoms]
    planned = [planned_steps(trigger, lengths) for trigger in triggers]
    schedules = [schedule for schedule in planned if isinstance(schedule, fh.Schedule)]
    for before, row_step in _gaps(rows):
        steps = {row_step}
        is_short = row_step - before <= _LONG_GAP
        followed = [fh.Every(1)] if is_short else schedules
        for schedule in followed:
            steps.update(itertools.islice(candidates(schedule, before, row_step), _LONG_GAP))
        for step in sorted(steps):
            epoch, epoch_step = divmod(step, epoch_length)
            counters = {"step": step - 1, "epoch": epoch, "epoch_step": epoch_step - 1}
            scope.state = replace(scope.state, counters | {"steps_per_epoch": epoch_length})
            yield step


def _read_log(path: arguments.PathLike) -> tuple[Rows, int | None]:
    """The log's rows, and the steps of an epoch if they show that."""
    file = arguments.path("rows", path)
    jsonlines.check_is_json_lines(file)
    lines = [row for _, row in jsonlines.read_lines(file) if row]
    sparse_columns = _sparse_columns(lines)

    rows: dict[int, dict[str, Any]] = {}
    steps_per_epoch = None
    for line in lines:
        step = line.pop("step")
        line.pop("epoch", None)
        line.pop("epoch_step", None)
        epochs_done = line.pop("epoch_fraction", 0)
        if isinstance(epochs_done, int | float) and 1e-18 < epochs_done <= step:
            steps_per_epoch = round(step / epochs_done)
        row = rows.setdefault(step, {})  # Several lines may be of one step.
        for name, value in line.items():
            if name in sparse_columns and _is_null(value):
                continue
            row[name] = math.nan if value is None else value  # JSON has no NaN.
    return rows, steps_per_epoch


def _sparse_columns(lines: list[dict[str, Any]]) -> set[str]:
    """The columns in which `null` means "no value at this step". Elsewhere it means NaN.

    A log that has been through a dataframe has every column in every line, with `null` in the gaps.
    """
    if not lines or any(line.keys() != lines[0].keys() for line in lines):
        return set()
    sparse = set()
    for name in lines[0]:
        nulls = [_is_null(line[name]) for line in lines]
        has_gaps = nulls != sorted(nulls)  # Nulls only at the end are a metric that has diverged.
        if has_gaps and 2 * sum(nulls) >= len(nulls):
            sparse.add(name)
            logger.info("fnhooks: replay reads a null in %r as no value, since it has gaps", name)
    return sparse


def _is_null(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or value == "" or is_nan
