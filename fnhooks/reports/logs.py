"""`log`: what goes into a row, and when rows are written."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from fnhooks import metrics
from fnhooks.base import arguments, ranks
from fnhooks.base.messages import describe, warn
from fnhooks.reports.sinks import Row, Sink, Write, as_sink
from fnhooks.reports.windows import Window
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
    """The sums since the last row go to `state.memory[key]` for each checkpoint."""

    def __init__(
        self, scope: Scope, key: str, rules: Mapping[str, str], writers: list[Write]
    ) -> None:
        self.scope, self.key, self.rules, self.writers = scope, key, rules, writers
        self.window: Window | None = None  # From the start on.
        self.since = self.until = 0.0  # The elapsed time at the last row, and at the last step.
        self.asked = False
        self.repeated_step: int | None = None  # Its row was written before a resume.
        self.written: Mapping[str, Any] = {}
        scope.on_start(self.start)
        scope.on_step(self.add_step)
        scope.on_snapshot(self.remembered)
        scope.on_stop(self.stop)

    def start(self, state: State) -> State:
        memory = state.memory.get(self.key, {"step": state.step or -1, "sums": {}})
        self.window, self.written = Window(memory, state.step), state.metrics
        times = (memory.get(name, state.timing.elapsed) for name in ("since", "until"))
        self.since, self.until = self.scope.notes.get(self.key, times)
        if self.key in state.memory and self.scope.resumed_from and has_ended(state):
            # The closing row comes after the last checkpoint, so a kill may have prevented it.
            self.repeated_step = state.step
            return self.write(state)
        return self.remembered(state)

    def add_step(self, state: State, values: Mapping[str, Any]) -> None:
        assert self.window
        self.window.add_step(state, values)
        self.until = state.timing.elapsed

    def remembered(self, state: State) -> State:
        if self.window is None:
            return state
        self.window.add_recorded(state)
        self.scope.notes[self.key] = self.since, self.until
        return state.remember(self.key, self.window.memory())

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        self.asked = self.window is not None
        self.scope.defer(self.write_unless_ended)
        return state, False

    def stop(self, state: State) -> None:
        self.scope.defer(self.write_unless_ended)

    def write_unless_ended(self, state: State) -> State:
        # An ended run's row waits for the close, to share its step with a closing evaluation.
        return state if has_ended(state) else self.write(state)

    def write(self, state: State) -> State:
        if (window := self.window) is None:
            return state
        asked, self.asked = self.asked, False
        values = self._values(state, window)
        if not values and not (asked and state.step > window.step):
            return state
        row: dict[str, Any] = {"step": state.step, "epoch": state.epoch}
        if state.steps_per_epoch:
            row["epoch_fraction"] = state.epoch + state.epoch_step / state.steps_per_epoch
        row |= {f"metric/{name}" if name in _COLUMNS else name: v for name, v in values.items()}
        # First, so that no interruption from here on makes the close write these steps again.
        self.window = Window({"step": state.step, "sums": {}}, state.step)
        self.since, self.written = self.until, state.metrics
        for write in self.writers:
            write(dict(row), state.step == self.repeated_step)
        ranks.wait("a log row's sinks")
        return self.remembered(state)

    def _values(self, state: State, window: Window) -> dict[str, Any]:
        window.add_recorded(state)
        mine: dict[tuple[str, int | None], Any] = {}
        for name, value in state.metrics.items():
            step, tally = state.recorded_at.get(name, -1), window.tallies.get(name)
            again = step == window.step and value is not self.written.get(name)
            rule = self.rules.get(name)
            if tally and rule == "last" and metrics.is_scalar(value):
                mine |= {(name, 0): value, (name, 1): 1, (name, 2): value}
            elif tally and (rule or not tally.by_hook):
                mine |= {(name, part): value for part, value in enumerate(tally.sums())}
            elif (step > window.step or again) and metrics.is_number_or_text(value):
                mine[name, None] = value
        parts, row = ranks.gather(metrics.to_host(mine), "a log row"), {}
        for name in dict.fromkeys(name for part in parts for name, _ in part):
            weighed, weight, total = (sum(p.get((name, i), 0) for p in parts) for i in range(3))
            rule = self.rules.get(name)
            if not any((name, 0) in part for part in parts):
                row[name] = next(part[name, None] for part in parts if (name, None) in part)
            elif rule == "sum":
                row[name] = total
            elif rule == "rate":
                row |= {name: total / (self.until - self.since)} if self.until > self.since else {}
            elif weight:
                row[name] = weighed / weight
        return row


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
