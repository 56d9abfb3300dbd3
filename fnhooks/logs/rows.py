"""The `log` hook: what goes into a row of metrics, and when rows are written.

A log adds up the metrics of every step in a `Window` (see sums.py), whatever its trigger. When the
trigger fires, it reduces the window over the ranks to one row, hands the row to its sinks (see
sinks.py), and begins a new window.

A resumed run must write the same rows as an unbroken one. Say there is a row every 100 steps and a
checkpoint at step 250, and the job is killed at step 320. The checkpoint holds the sums of steps
201 to 250. The resume restores those, and has the sinks take back their rows after step 200. It
then writes the row of step 300 again, with the same means.

An evaluation between two rows gets a row of its own, with what hooks have recorded at that step.
That row leaves the window open, and a resume keeps it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from toolz import dissoc

from fnhooks.engine import arguments, notes, ranks
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.scope import Scope, managed, warn_once
from fnhooks.engine.spec import factory
from fnhooks.logs.jsonlines import Row
from fnhooks.logs.media import MEDIA_KINDS, Media, drawing, local_part
from fnhooks.logs.sinks import OpenSink, Sink, as_sink
from fnhooks.state import Hook, State, has_ended
from fnhooks.training import metrics
from fnhooks.training.metrics import Drawn, EvaluationListeners
from fnhooks.training.sums import Totals, Window, reduce_over_ranks

_REDUCTIONS = ("mean", "sum", "rate", "last")
_RESERVED_COLUMNS = ("step", "epoch", "epoch_fraction")


@factory
def log(
    *sinks: Sink | Callable[[int, Row], object],
    reduce: Mapping[str, Literal["mean", "sum", "rate", "last"]] | None = None,
    epoch_step: bool = False,
    media: Mapping[str, Literal["image", "histogram"]] | None = None,
) -> Hook:
    """Write a row of the numbers and text that were recorded since the last row.

    The training step's values are averaged over those steps on their device, so `log` waits for
    the device only once a row. Of a value that a hook records, the row holds the latest. The row
    is written after all other hooks of the step have run. A last row is written when the run stops,
    and each `evaluate` gets a row at its own step.

    A sink that fails is offered its rows again with each later row, and up to 1,000 can wait. If
    any is unwritten when the run closes, that is an error.

    Args:
        *sinks: `console()`, `jsonl(path)`, `tensorboard(folder)`, `wandb(run)`, or any function
            `(step, row)`.
        reduce: Another rule for some names: `"mean"`, `"sum"`, `"rate"` (the sum per second) or
            `"last"`. Sums and rates total every batch on every rank.
        epoch_step: Add the column `epoch_step`, the steps taken in the current epoch.
        media: The metrics to draw, each as `"image"` or `"histogram"`. An image is of shape (H, W),
            (C, H, W) or (N, C, H, W), from 0 to 1 or of uint8; or it is PIL's or W&B's. TensorBoard
            and W&B draw the latest, functions get it as it is, and other sinks leave it out.

    Examples:
        >>> hook = fh.every(2)(log(lambda step, row: print(row)))
        >>> _ = fh.fit(fh.State(), [4, 2, 1], lambda state, loss: loss, hook)
        {'step': 2, 'epoch': 0, 'epoch_fraction': 0.666..., 'loss': 3.0}
        {'step': 3, 'epoch': 1, 'epoch_fraction': 1.0, 'loss': 1.0}
    """
    if not sinks:
        raise ValueError("log needs at least one sink, such as console() or jsonl(path), got none")
    all_sinks = [as_sink(sink) for sink in sinks]
    reductions = _checked_choices("reduce", reduce, _REDUCTIONS)
    media_kinds = _checked_choices("media", media, MEDIA_KINDS)

    def open(scope: Scope) -> Iterator[Hook]:
        with contextlib.ExitStack() as stack:
            open_sinks = []
            if scope.is_main:
                for sink in all_sinks:
                    assert sink.open is not None
                    open_sinks.append(OpenSink(sink, stack.enter_context(sink.open(scope))))
            description = repr([scope.triggers, all_sinks, reductions])
            key = scope.claim_numbered(_memory_key(all_sinks), description)
            open_log = _Log(scope, key, open_sinks, reductions, media_kinds, epoch_step)
            scope.shared(_OpenLogs).add(key)
            scope.shared(Drawn).names.update(media_kinds)
            try:
                yield open_log.hook
            except BaseException:
                with ranks.alone():  # After an error, the other ranks may not come.
                    open_log.close(after_error=True)
                raise
            open_log.close(after_error=False)

    return managed(open, together=True)


def _checked_choices(argument: str, choices: Any, allowed: tuple[str, ...]) -> dict[str, str]:
    """Check an argument that maps names of metrics to one of the `allowed` words."""
    if choices is None:
        return {}
    if not isinstance(choices, Mapping):
        raise TypeError(
            f"{argument} must be a mapping such as {{'name': {allowed[1]!r}}}, got {choices!r}"
        )
    for name, choice in choices.items():
        arguments.one_of(f"{argument}[{name!r}]", choice, allowed)
    return dict(choices)


def _memory_key(sinks: list[Sink]) -> str:
    """A log's key in `state.memory` lists the labels of its sinks: `log:console,a.jsonl`."""
    return notes.LOG_PREFIX + ",".join(str(sink.key) for sink in sinks)


def _sink_labels(key: str) -> set[str]:
    """The labels in a memory key, which may end in a number such as `#2`."""
    labels = re.sub(r"#\d+$", "", key.removeprefix(notes.LOG_PREFIX))
    return set(labels.split(","))


class _Log:
    """One `log` during one run. Every rank has one, but only that of rank 0 has sinks."""

    def __init__(
        self,
        scope: Scope,
        key: str,
        sinks: list[OpenSink],
        reductions: Mapping[str, str],
        media_kinds: Mapping[str, str],
        has_epoch_step: bool,
    ) -> None:
        self._scope = scope
        self._key = key  # In `state.memory` for the window, and in the notes for its times.
        self._sinks = sinks
        self._reductions = reductions
        self._media_kinds = media_kinds
        self._has_epoch_step = has_epoch_step

        self._window: Window | None = None  # None until the run has started.
        # For rates: `timing.elapsed` at the window's start, and at its latest step.
        self._start_seconds = 0.0
        self._end_seconds = 0.0
        self._metrics_at_last_row: Mapping[str, Any] = {}
        # The metrics that have had an evaluation's row in this window, each with that row's step.
        self._evaluated: dict[str, int] = {}
        self._trigger_has_fired = False
        self._has_evaluation = False  # Whether one is waiting for its row.
        self._repeated_step: int | None = None  # Its row may have been written before a resume.
        # The step of the latest checkpoint, and the window that was open then.
        self._at_checkpoint: tuple[int, Window | None] | None = None

        scope.on_start(self._start)
        scope.on_step(self._add_step)
        scope.on_snapshot(self._before_snapshot)
        scope.on_stop(self._on_stop)
        scope.shared(EvaluationListeners).append(self._on_evaluation)

    # Starting and resuming.

    def _start(self, state: State) -> State:
        is_resumed = bool(self._scope.resumed_from)
        stored_key = self._find_stored_key(state)
        window = self._first_window(state, stored_key)
        continues_ended_run = stored_key is not None and has_ended(state)
        stored = state.memory[stored_key] if stored_key else {}
        self._evaluated = dict(stored.get("evaluated", {}))
        # Any later row was written on an error, and its steps will come again.
        last_row_step = max([window.start_step, *self._evaluated.values()])
        last_kept_step = state.step if continues_ended_run else last_row_step
        self._rewind_sinks(last_kept_step, stored_key)

        self._window = window
        self._metrics_at_last_row = state.metrics
        # A checkpoint may have the times in the stored window, and not in the notes.
        times = [stored.get(name, state.timing.elapsed) for name in ("since", "until")]
        self._start_seconds, self._end_seconds = self._scope.notes.get(str(stored_key), times)
        if state.step:
            self._scope.defer(self._forget_orphans)
        if continues_ended_run and is_resumed:
            # The closing row comes after the last checkpoint, so a kill may have prevented it.
            self._repeated_step = state.step
            state = self.write_row(state, repeated=True)
        if is_resumed:
            self._at_checkpoint = (state.step, self._window)
        return self._store_window(state)

    def _find_stored_key(self, state: State) -> str | None:
        """The key of this log's stored window, also if its sinks, and so its key, have changed."""
        if self._key in state.memory:
            return self._key
        if not state.step:
            return None
        orphans = self._orphan_keys(state)
        with_common_sink = [key for key in orphans if _sink_labels(key) & _sink_labels(self._key)]
        candidates = with_common_sink or orphans
        # Of two logs that were joined, the window that began first covers both.
        return min(candidates, key=lambda key: state.memory[key]["step"], default=None)

    def _orphan_keys(self, state: State) -> list[str]:
        """The keys of the stored windows that belong to no log of this run."""
        open_logs = self._scope.shared(_OpenLogs)
        return [
            key for key in state.memory if key.startswith(notes.LOG_PREFIX) and key not in open_logs
        ]

    def _forget_orphans(self, state: State) -> State:
        """If they stayed, a log that later gets its old sinks back would find a stale window."""
        orphans = self._orphan_keys(state)
        return state.evolve(memory=dissoc(dict(state.memory), *orphans)) if orphans else state

    def _first_window(self, state: State, stored_key: str | None) -> Window:
        if stored_key is not None:
            return Window.restore(state, stored_key)
        if state.step == 0 and not self._scope.resumed_from:
            # A fresh run may write a row for step 0, such as that of a first evaluation.
            return Window(start_step=-1)
        return Window(state.step)

    def _rewind_sinks(self, last_kept_step: int, stored_key: str | None) -> None:
        unwritten = self._scope.notes.pop(f"{notes.UNWRITTEN_PREFIX}{stored_key}", {})
        for sink in self._sinks:
            has_logged = stored_key is not None and sink.label in _sink_labels(stored_key)
            sink.rewind(last_kept_step, has_logged, unwritten.get(sink.label, []))

    # Summing and saving.

    def _add_step(self, state: State, values: Mapping[str, Any]) -> None:
        assert self._window is not None
        self._window.add_step(state.step, values)
        self._window.add_recorded(state)
        self._end_seconds = state.timing.elapsed

    def _before_snapshot(self, state: State) -> State:
        self._write_evaluation(state)
        self._at_checkpoint = (state.step, self._window)
        return self._store_window(state)

    def _store_window(self, state: State) -> State:
        if self._window is None:
            return state
        self._window.add_recorded(state)
        self._scope.notes[self._key] = (self._start_seconds, self._end_seconds)
        unwritten = {sink.label: sink.rows_to_save() for sink in self._sinks}
        self._scope.notes[notes.UNWRITTEN_PREFIX + self._key] = unwritten
        stored = self._window.to_memory()
        if self._evaluated:
            stored["evaluated"] = self._evaluated
        return state.remember(self._key, stored)

    # Writing rows.

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        self._trigger_has_fired = self._window is not None
        self._scope.defer(self._write_unless_ended)
        return state, False

    def _on_stop(self, state: State) -> None:
        self._scope.defer(self._write_unless_ended)

    def _write_unless_ended(self, state: State) -> State:
        # An ended run's row waits for the close, to share its step with a closing evaluation.
        if has_ended(state):
            return state
        return self.write_row(state)

    def _on_evaluation(self) -> None:
        self._has_evaluation = True
        self._scope.defer(self._write_evaluation)

    def _write_evaluation(self, state: State) -> None:
        """Write what hooks have recorded at this step, unless a whole row is about to hold it.

        The values are rank 0's, as in any row, so an evaluation on that rank alone works too.
        """
        window = self._window
        row_follows = self._trigger_has_fired or state.stop_reason is not None
        if window is None or row_follows or not self._has_evaluation:
            return
        self._has_evaluation = False
        summed = window.from_step | self._reductions.keys()
        recorded = {}
        for name, value in state.metrics.items():
            is_of_this_step = state.recorded_at.get(name) == state.step
            has_own_row = summed.isdisjoint(metrics.flattened({name: value}))
            if is_of_this_step and has_own_row and self._is_new(name, state, window):
                recorded[name] = value
        columns = metrics.flattened(recorded)
        local = self._local_values(state, window)
        values = metrics.to_host({name: local[name] for name in local if name in columns})
        if values:
            self._evaluated = self._evaluated | dict.fromkeys(recorded, state.step)
            self._metrics_at_last_row = {**self._metrics_at_last_row, **recorded}
            self._send(state, values, self._sinks)

    def close(self, after_error: bool) -> None:
        """Write the last row. If a sink has lost any, all ranks raise."""
        state = self.write_row(self._scope.state, after_error)
        errors = [sink.finish() for sink in self._sinks]
        self._scope.state = self._store_window(state)
        message = ranks.broadcast("; ".join(filter(None, errors)), "a log's close")
        if message:
            raise RuntimeError(message)

    def write_row(self, state: State, after_error: bool = False, repeated: bool = False) -> State:
        """Write the window as a row, unless there is nothing to write. All ranks must call it."""
        window = self._window
        if window is None:
            return state
        row_is_due = self._trigger_has_fired and state.step > window.start_step
        self._trigger_has_fired = False
        values = self._reduced_values(state, window)
        if not values and not row_is_due:
            return state

        shares_evaluations_row = state.step in self._evaluated.values()
        # This comes first, so that no interruption can make the close write these steps again.
        self._window = Window(state.step)
        self._start_seconds = self._end_seconds
        self._metrics_at_last_row = state.metrics
        self._evaluated = {}
        self._has_evaluation = False

        # Say step 251 fails, just after the checkpoint of step 250. This row holds steps 201 to
        # 250, but so does the checkpoint's window, and the resume counts them again in row 300.
        is_in_checkpoint = self._at_checkpoint == (state.step, window)
        will_come_again = after_error and is_in_checkpoint and not has_ended(state)
        sinks = self._sinks
        if will_come_again:
            # A resume keeps the row of an evaluation, and all that has been merged into it.
            sinks = [sink for sink in sinks if sink.may_repeat(shares_evaluations_row)]
        self._send(state, values, sinks, repeated)
        ranks.barrier("a log row's sinks")
        return self._store_window(state)

    def _send(
        self, state: State, values: Mapping[str, Any], sinks: list[OpenSink], repeated: bool = False
    ) -> None:
        row = dissoc(self._make_row(state, values), *self._media_kinds)
        media = self._media(state, values) if sinks else {}
        for sink in sinks:
            sink_row = row | media if sink.writer.takes_media else row
            # For a sink that cannot merge rows, any row of the repeated step counts as repeated.
            is_repeated = repeated if sink.writer.rewind else state.step == self._repeated_step
            sink.write(sink_row, is_repeated)

    def _make_row(self, state: State, values: Mapping[str, Any]) -> Row:
        row: Row = {"step": state.step, "epoch": state.epoch}
        if state.steps_per_epoch:
            row["epoch_fraction"] = state.epoch + state.epoch_step / state.steps_per_epoch
        if self._has_epoch_step:
            row["epoch_step"] = state.epoch_step
        reserved = {*_RESERVED_COLUMNS, *row}
        for name, value in values.items():
            column = f"metric/{name}" if name in reserved else name
            row[column] = value
        return row

    def _media(self, state: State, values: Mapping[str, Any]) -> dict[str, Media]:
        """This rank's images and histograms, of the metrics that are in the row."""
        media = {}
        latest = metrics.flattened(state.metrics)
        for name, kind in self._media_kinds.items():
            if name in values and name in latest:
                with drawing(name):
                    media[name] = Media(kind, local_part(latest[name]))
        return media

    def _reduced_values(self, state: State, window: Window) -> dict[str, Any]:
        """The metrics of the row, as Python values that are the same on all ranks."""
        window.add_recorded(state)
        local = self._local_values(state, window)
        seconds = self._end_seconds - self._start_seconds
        values = {}
        for name, reduced in reduce_over_ranks(local, "a log row").items():
            reduction = self._reductions.get(name)
            if not isinstance(reduced, Totals):
                values[name] = reduced
            elif reduction == "sum":
                values[name] = reduced.total
            elif reduction == "rate":
                if seconds > 0:
                    values[name] = reduced.total / seconds
            elif reduced.mean is not None:
                values[name] = reduced.mean
        return values

    def _local_values(self, state: State, window: Window) -> dict[str, Any]:
        """This rank's part of the row: for each metric, its `Totals` or its latest value."""
        local: dict[str, Any] = {}
        summed = window.sums.totals()
        for name, value, is_new in self._columns(state, window, summed):
            reduction = self._reductions.get(name)
            totals = summed.get(name)
            if name in self._media_kinds:
                if is_new:
                    local[name] = None  # Only the name is sent, since rank 0 draws its own value.
            elif totals is not None and reduction == "last" and is_scalar(value):
                local[name] = Totals(weighted_sum=value, weight=1, total=value)
            elif totals is not None and (reduction is not None or name in window.from_step):
                local[name] = totals
            elif is_new and metrics.is_number_or_text(value):
                local[name] = value
            elif is_new and value is not None and name not in window.non_scalar_outputs:
                self._warn_left_out(name, state)
        return local

    def _columns(
        self, state: State, window: Window, summed: Iterable[str]
    ) -> Iterator[tuple[str, Any, bool]]:
        """Each metric's name, latest value and `_is_new`. A nested one is named `outer/inner`."""
        names = set()
        for outer, outer_value in state.metrics.items():
            is_new = self._is_new(outer, state, window)
            for name, value in metrics.flattened({outer: outer_value}).items():
                names.add(name)
                yield name, value, is_new
        # A later step's mapping may lack a key, and a checkpoint saves no mapping at all.
        for name in summed:
            needs_latest = self._reductions.get(name) == "last"
            if "/" in name and name not in names and not needs_latest:
                yield name, None, False

    def _is_new(self, name: str, state: State, window: Window) -> bool:
        """Whether the metric's latest value was recorded after the last row was written."""
        step = state.recorded_at.get(name, -1)
        if step in (window.start_step, self._evaluated.get(name)):
            # A hook may have recorded it again after the row, in that same step.
            return state.metrics[name] is not self._metrics_at_last_row.get(name)
        return step > window.start_step

    def _warn_left_out(self, name: str, state: State) -> None:
        is_logged_in_parts = f"{name}/0" in state.metrics or f"{name}/0/0" in state.metrics
        if not self._scope.is_main or is_logged_in_parts or name in self._scope.shared(Drawn).names:
            return
        warn_once(
            name,
            f"{name!r} is too large for a log row, or is no number, and is left out. To draw "
            f"it, pass media={{{name!r}: 'image'}}, or 'histogram', to log",
        )


class _OpenLogs(set[str]):
    """The keys in `state.memory` of a run's open logs."""
