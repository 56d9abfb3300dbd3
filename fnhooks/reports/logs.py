"""`log`: what goes into a row, and when rows are written."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from fnhooks import metrics
from fnhooks.base import arguments, ranks
from fnhooks.base.frozen import FrozenDict
from fnhooks.base.messages import describe, warn
from fnhooks.reports.sinks import Row, Sink, Write, as_sink
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State, has_ended
from fnhooks.tree.declared import factory

_COLUMNS = ("step", "epoch", "epoch_fraction")


@factory
def log(
    *sinks: Sink | Callable[[int, Row], object],
    reduce: Mapping[str, Literal["mean", "sum", "rate", "last"]] | None = None,
) -> Hook:
    """Write a row of what was recorded since the last one, with the steps' values averaged.

    >>> hook = fh.every(2)(log(lambda step, row: print(row)))
    >>> _ = fh.fit(fh.State(), [4, 2, 1], lambda state, loss: loss, hook)
    {'step': 2, 'epoch': 0, 'epoch_fraction': 0.666..., 'loss': 3.0}
    {'step': 3, 'epoch': 1, 'epoch_fraction': 1.0, 'loss': 1.0}
    """
    if not sinks:
        raise ValueError("log needs at least one sink, such as console() or jsonl(path), got none")
    if not isinstance(reduce, Mapping | None):
        raise TypeError(f"reduce must be a mapping such as {{'seen': 'sum'}}, got {reduce!r}")
    opened, rules = tuple(map(as_sink, sinks)), dict(reduce or {})
    for name, rule in rules.items():
        arguments.one_of(f"reduce[{name!r}]", rule, ("mean", "sum", "rate", "last"))

    def open(scope: Scope) -> Iterator[Hook]:
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(_tolerant(s, scope)) for s in opened if scope.is_main]
            key = scope.claim_numbered("log:" + ",".join(str(sink.key) for sink in opened))
            rows = _Rows(scope, key, rules, writers)
            try:
                yield rows.hook
            except BaseException:
                with ranks.alone():  # After an error, the other ranks may not come.
                    rows.write(scope.state)
                raise
            scope.state = rows.write(scope.state)

    return managed(open, together=True)


class _Rows:
    """The sums since the last row are in `state.memory[key]`, so that a checkpoint holds them."""

    def __init__(
        self, scope: Scope, key: str, rules: Mapping[str, str], writers: list[Write]
    ) -> None:
        self.scope, self.key, self.rules, self.writers = scope, key, rules, writers
        self.timed = "rate" in rules.values()
        self.started = self.asked = False
        self.repeated_step: int | None = None  # Its row was written before a resume.
        self.written: Mapping[str, Any] = {}
        scope.on_start(self.start)
        scope.on_step(self.add_step)
        scope.on_stop(self.stop)

    def start(self, state: State) -> State:
        self.started, self.written = True, state.metrics
        if self.key not in state.memory:
            return self._restart(state, state.step or -1)
        if self.scope.resumed_from and has_ended(state):
            # The closing row comes after the last checkpoint, so a kill may have prevented it.
            self.repeated_step = state.step
            return self.write(state)
        return state

    def _restart(self, state: State, step: int) -> State:
        now = state.memory.get(self.key, {}).get("until", state.timing.elapsed)
        times = {"since": now, "until": now} if self.timed else {}
        return state.remember(self.key, {"step": step, "sums": {}, **times})

    def add_step(self, state: State, values: Mapping[str, Any]) -> State:
        if self.rules and (others := [name for name in self.rules if name not in values]):
            self.scope.defer(lambda later: self._add(later, _recorded_now(later, others)))
        return self._add(state, values)

    def _add(self, state: State, values: Mapping[str, Any]) -> State:
        window = state.memory[self.key]
        sums = dict(window["sums"])
        for name, value in values.items():
            if metrics.is_scalar(value):
                total, count = sums.get(name, (0, 0)) if self.rules.get(name) != "last" else (0, 0)
                sums[name] = metrics.add(total, value), count + 1
        window = FrozenDict(window, sums=FrozenDict(sums))
        if self.timed:
            window = FrozenDict(window, until=state.timing.elapsed)
        return state.remember(self.key, window)

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        self.asked = self.started
        self.scope.defer(self.write_unless_ended)
        return state, False

    def stop(self, state: State) -> None:
        self.scope.defer(self.write_unless_ended)

    def write_unless_ended(self, state: State) -> State:
        # An ended run's row waits for the close, to share its step with a closing evaluation.
        return state if has_ended(state) else self.write(state)

    def write(self, state: State) -> State:
        if not self.started:
            return state
        window, asked, self.asked = state.memory[self.key], self.asked, False
        values = self._values(state, window)
        if not values and not (asked and state.step > window["step"]):
            return state
        row: dict[str, Any] = {"step": state.step, "epoch": state.epoch}
        if state.steps_per_epoch:
            row["epoch_fraction"] = state.epoch + state.epoch_step / state.steps_per_epoch
        row |= {f"metric/{name}" if name in _COLUMNS else name: v for name, v in values.items()}
        for write in self.writers:
            write(dict(row), state.step == self.repeated_step)
        self.written = state.metrics
        return self._restart(state, state.step)

    def _values(self, state: State, window: Mapping[str, Any]) -> dict[str, Any]:
        mine = {}
        for name, value in state.metrics.items():
            step = state.recorded_at.get(name, -1)
            again = step == window["step"] and value is not self.written.get(name)
            if name in window["sums"]:
                mine[name] = window["sums"][name][0]
            elif (step > window["step"] or again) and metrics.is_number_or_text(value):
                mine[name] = value
        counts = {name: count for name, (_, count) in window["sums"].items()}
        parts = ranks.gather((metrics.to_host(mine), counts), "a log row")
        row: dict[str, Any] = {}
        for name in dict.fromkeys(name for values, _ in parts for name in values):
            sums = [(values[name], counts[name]) for values, counts in parts if name in counts]
            total, count = sum(s[0] for s in sums), sum(s[1] for s in sums)
            if not sums:
                row[name] = next(values[name] for values, _ in parts if name in values)
            elif self.rules.get(name) == "sum":
                row[name] = total
            elif self.rules.get(name) != "rate":
                row[name] = total / count
            elif (seconds := window["until"] - window.get("since", window["until"])) > 0:
                row[name] = total / seconds
        return row


def _recorded_now(state: State, names: list[str]) -> dict[str, Any]:
    return {
        name: state.metrics[name] for name in names if state.recorded_at.get(name) == state.step
    }


@contextlib.contextmanager
def _tolerant(sink: Sink, scope: Scope) -> Iterator[Write]:
    """Once a sink is open, its failures are warnings: one for each spell of them."""
    failing = False

    def attempt(action: Callable[..., object], *args: Any) -> None:
        nonlocal failing
        try:
            action(*args)
            failing = False
        except Exception as error:
            if not failing:
                failing, step = True, scope.state.step
                message = f"the sink {describe(sink)} failed at step {step}, with {error!r}"
                warn(f"{message}; training goes on")

    stack = contextlib.ExitStack()
    assert sink.open
    write = stack.enter_context(sink.open(scope))
    try:
        yield lambda row, repeated: attempt(write, row, repeated)
    finally:
        attempt(stack.close)
