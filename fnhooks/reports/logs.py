"""`log`: what goes into a row, and when rows are written."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

from toolz import dissoc

from fnhooks import metrics
from fnhooks.base import arguments, notes, ranks
from fnhooks.base.kinds import is_scalar
from fnhooks.base.messages import describe, warn
from fnhooks.context import RunContext, context_of
from fnhooks.current import advise_once, warn_once
from fnhooks.reports.media import KINDS, Media
from fnhooks.reports.sinks import Row, Sink, Writer, as_sink
from fnhooks.reports.sums import Window, joined
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State, has_ended
from fnhooks.tree.spec import factory
from fnhooks.tree.triggers import Trigger

_COLUMNS = ("step", "epoch", "epoch_fraction")


@factory
def log(
    *sinks: Sink | Callable[[int, Row], object],
    reduce: Mapping[str, Literal["mean", "sum", "rate", "last"]] | None = None,
    epoch_step: bool = False,
    media: Mapping[str, Literal["image", "histogram"]] | None = None,
) -> Hook:
    """Write a row of the numbers and text that were recorded since the last one.

    The training step's values are averaged over those steps, on their device. It waits for the
    device once a row. Hooks' values are the latest. It writes after the whole chain, and when the
    run stops.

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
    opened = tuple(map(as_sink, sinks))
    rules = _choices("reduce", reduce, ("mean", "sum", "rate", "last"))
    drawn = _choices("media", media, KINDS)

    def open(scope: Scope) -> Iterator[Hook]:
        with contextlib.ExitStack() as stack:
            writers = [
                (s.key, stack.enter_context(_tolerant(s, scope))) for s in opened if scope.is_main
            ]
            key = scope.claim_numbered(
                notes.LOG_PREFIX + ",".join(str(sink.key) for sink in opened)
            )
            rows = context_of(scope).logs[key] = _Rows(scope, key, rules, drawn, writers)
            rows.epoch_step = bool(epoch_step)
            try:
                yield rows.hook
            except BaseException:
                with ranks.alone():  # After an error, the other ranks may not come.
                    scope.state = rows.write(scope.state, after_error=True)
                raise
            scope.state = rows.write(scope.state)

    return managed(open, together=True)


def _choices(argument: str, given: Any, options: tuple[str, ...]) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"{argument} must be a mapping such as {{'name': {options[1]!r}}}, got {given!r}"
        )
    for name, choice in (given or {}).items():
        arguments.one_of(f"{argument}[{name!r}]", choice, options)
    return dict(given or {})


def is_drawn(context: RunContext, name: str) -> bool:
    """Whether any log of the run draws this metric."""
    return any(one.draws(name) for one in context.logs.values())


def check_has_row(
    context: RunContext, names: Collection[str], triggers: list[Trigger], state: State
) -> None:
    """Tell the user if what an evaluation under these triggers has just recorded is in no row."""
    logs = list(context.logs.values())
    if state.stop_reason or any(one.has_written(name, state) for one in logs for name in names):
        return
    log_trigger = _as_text(logs[0].triggers)
    evaluation_trigger = _as_text(triggers)
    remedy = "log(...) as often"
    if log_trigger and evaluation_trigger:
        remedy = f"({log_trigger} | {evaluation_trigger})(log(...))"
    advise_once(
        "an evaluation with no row",
        f"no log row holds the evaluation of step {state.step}, so it is shown at a later "
        f"step, or never. To log each at its own step, write {remedy}",
    )


def _as_text(triggers: list[Trigger]) -> str:
    """Empty for a hook that runs at every step."""
    return " | ".join(text for text in map(repr, triggers) if text)


class _Rows:
    """The sums since the last row go to `state.memory[key]` for each checkpoint."""

    def __init__(
        self,
        scope: Scope,
        key: str,
        rules: Mapping[str, str],
        drawn: Mapping[str, str],
        writers: list[tuple[Any, Writer]],
    ) -> None:
        self.scope, self.key, self.rules, self.writers = scope, key, rules, writers
        self.drawn = drawn
        self.window: Window | None = None  # From the start on.
        self.since = self.until = 0.0  # The elapsed time at the last row, and at the last step.
        self.asked = self.epoch_step = False
        self.repeated_step: int | None = None  # Its row was written before a resume.
        self.saved: tuple[int, Window | None] | None = None  # What the last checkpoint holds.
        self.written: Mapping[str, Any] = {}
        scope.on_start(self.start)
        scope.on_step(self.add_step)
        scope.on_snapshot(self.before_snapshot)
        scope.on_stop(self.stop)

    @property
    def triggers(self) -> list[Trigger]:
        return self.scope.triggers

    def draws(self, name: str) -> bool:
        return name in self.drawn

    def has_written(self, name: str, state: State) -> bool:
        return name in self.rules or self.written.get(name) is state.metrics.get(name)

    def start(self, state: State) -> State:
        key = self._earlier_key(state)
        memory: Any = state.memory[key] if key else {"step": state.step or -1, "sums": {}}
        resumed = bool(self.scope.resumed_from)
        if resumed and not key:
            memory = {"step": state.step, "sums": {}}
        if key and (former := context_of(self.scope).former_memories):
            memory = joined(
                memory["step"], [one[key] for one in former if key in one and self.scope.is_main]
            )
        # A row after the window's own step was written on an error, and its steps will come again.
        kept = state.step if key and has_ended(state) else memory["step"]
        for label, writer in self.writers:
            if writer.rewind:
                writer.rewind(kept, key is not None and label in _labels(key))
        self.window, self.written = Window(memory, state.step), state.metrics
        times = (memory.get(name, state.timing.elapsed) for name in ("since", "until"))
        self.since, self.until = self.scope.notes.get(key or "", times)
        if state.step:
            self.scope.defer(self._without_orphans)
        if key and resumed and has_ended(state):
            # The closing row comes after the last checkpoint, so a kill may have prevented it.
            self.repeated_step = state.step
            state = self.write(state, repeated=True)
        self.saved = (state.step, self.window) if resumed else None
        return self.remembered(state)

    def _earlier_key(self, state: State) -> str | None:
        """The key of this log's window, also if its sinks have changed, and with them its key."""
        if self.key in state.memory:
            return self.key
        orphans = self._orphans(state) if state.step else []
        related = [key for key in orphans if _labels(key) & _labels(self.key)]
        # Of two logs that were joined, the window that began first covers both.
        return min(related or orphans, key=lambda key: state.memory[key]["step"], default=None)

    def _orphans(self, state: State) -> list[str]:
        live = context_of(self.scope).logs
        return [key for key in state.memory if key.startswith(notes.LOG_PREFIX) and key not in live]

    def _without_orphans(self, state: State) -> State:
        """Or a log that gets its old sinks back would find a stale window."""
        orphans = self._orphans(state)
        return state.evolve(memory=dissoc(dict(state.memory), *orphans)) if orphans else state

    def add_step(self, state: State, values: Mapping[str, Any]) -> None:
        assert self.window
        self.window.add_step(state, values)
        self.until = state.timing.elapsed

    def before_snapshot(self, state: State) -> State:
        self.saved = state.step, self.window
        return self.remembered(state)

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

    def write(self, state: State, after_error: bool = False, repeated: bool = False) -> State:
        if (window := self.window) is None:
            return state
        asked, self.asked = self.asked, False
        values = self._values(state, window)
        if not values and not (asked and state.step > window.step):
            return state
        row: dict[str, Any] = {"step": state.step, "epoch": state.epoch}
        if state.steps_per_epoch:
            row["epoch_fraction"] = state.epoch + state.epoch_step / state.steps_per_epoch
        if self.epoch_step:
            row["epoch_step"] = state.epoch_step
        taken = {*_COLUMNS, *row}
        row |= {f"metric/{name}" if name in taken else name: v for name, v in values.items()}
        # First, so that no interruption from here on makes the close write these steps again.
        self.window = Window({"step": state.step, "sums": {}}, state.step)
        self.since, self.written = self.until, state.metrics
        # A resume from this very step will count these steps again, in its first row.
        comes_again = after_error and self.saved == (state.step, window) and not has_ended(state)
        shown = (name for name in self.drawn if name in values and name in state.metrics)
        pictures = {name: Media(self.drawn[name], state.metrics[name]) for name in shown}
        for _, writer in self.writers:
            own = dissoc(row, *self.drawn) | (pictures if writer.draws else {})
            if writer.rewind:
                writer.write(own, repeated)
            elif not (comes_again and writer.counts):
                writer.write(own, state.step == self.repeated_step)
        ranks.wait("a log row's sinks")
        return self.remembered(state)

    def _values(self, state: State, window: Window) -> dict[str, Any]:
        window.add_recorded(state)
        mine: dict[tuple[str, int | None], Any] = {}
        for name, value in state.metrics.items():
            step, tally = state.recorded_at.get(name, -1), window.tallies.get(name)
            again = step == window.step and value is not self.written.get(name)
            rule, is_new = self.rules.get(name), step > window.step or again
            if name in self.drawn:
                mine |= {(name, None): None} if is_new else {}  # Rank 0 draws its own.
            elif tally and rule == "last" and is_scalar(value):
                mine |= {(name, 0): value, (name, 1): 1, (name, 2): value}
            elif tally and (rule or not tally.by_hook):
                mine |= {(name, part): value for part, value in enumerate(tally.sums())}
            elif is_new and metrics.is_number_or_text(value):
                mine[name, None] = value
            elif is_new and value is not None and name not in window.outputs:
                self._tell_left_out(name, state)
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

    def _tell_left_out(self, name: str, state: State) -> None:
        in_parts = f"{name}/0" in state.metrics or f"{name}/0/0" in state.metrics
        if self.scope.is_main and not in_parts and not is_drawn(context_of(self.scope), name):
            warn_once(
                name,
                f"{name!r} is too large for a log row, or is no number, and is left out. To draw "
                f"it, pass media={{{name!r}: 'image'}}, or 'histogram', to log",
            )


def _labels(key: str) -> set[str]:
    return set(re.sub(r"#\d+$", "", key.removeprefix(notes.LOG_PREFIX)).split(","))


@contextlib.contextmanager
def _tolerant(sink: Sink, scope: Scope) -> Iterator[Writer]:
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
    writer = stack.enter_context(sink.open(scope))
    try:
        yield writer._replace(write=lambda row, repeated: attempt(writer.write, row, repeated))
    finally:
        attempt(stack.close)
