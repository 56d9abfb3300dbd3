"""The progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from fnhooks.base import arguments
from fnhooks.base.bars import bar_class
from fnhooks.base.formatting import show
from fnhooks.combinators import declare
from fnhooks.metrics import is_number_or_text, to_host
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.tree.spec import factory, no_op


class _Bar:
    """A tqdm bar in a terminal or a notebook; elsewhere, whole lines at a slow pace."""

    def __init__(self, names: tuple[str, ...], refresh_seconds: float | None) -> None:
        self.tqdm, self.names = bar_class(), names
        self.interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.interval = refresh_seconds or (0.2 if self.interactive else 30.0)
        self.bar: Any = None
        self.first: State | None = None
        self.next_draw = 0.0

    def start(self, state: State) -> None:
        self.first = state.evolve(batch=None, metrics={})

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        if state.timing.elapsed >= self.next_draw:
            self.next_draw = state.timing.elapsed + self.interval
            self.draw(state)
        return state, False

    def draw(self, state: State) -> None:
        with contextlib.suppress(OSError):  # A full disk or a closed pipe must not end the run.
            self._draw(state)

    def _draw(self, state: State) -> None:
        if (first := self.first) is None:
            return
        chosen = {name: state.metrics[name] for name in self.names if name in state.metrics}
        values = to_host({n: v for n, v in chosen.items() if is_number_or_text(v)})
        shown: Any = {"total": state.max_steps, "unit": "step", "initial": first.step}
        shown["postfix"] = ", ".join(show(name, value) for name, value in values.items())
        if not self.interactive:
            seconds = state.timing.elapsed - first.timing.elapsed
            line = self.tqdm.format_meter(state.step, elapsed=seconds, ascii=True, **shown)
            print(line, file=sys.stderr, flush=True)
            return
        if self.bar is None:
            self.bar = self.tqdm(mininterval=0, miniters=0, dynamic_ncols=True, **shown)
        self.bar.total = state.max_steps
        self.bar.set_postfix_str(shown["postfix"], refresh=False)
        self.bar.update(state.step - self.bar.n)

    def close(self, state: State) -> None:
        try:
            self.draw(state)
        finally:
            if self.bar is not None:
                with contextlib.suppress(OSError):
                    self.bar.close()


@factory
def progress_bar(
    metrics: str | Iterable[str] = ("loss",), *, refresh_seconds: float | None = None
) -> Hook:
    """Show the run's progress on stderr. It waits for the device only when it redraws.

    Args:
        metrics: The names to show beside it.
        refresh_seconds: By default 0.2, and in a redirected log a line every 30 seconds.

    Examples:
        >>> progress_bar(["loss", "val/acc"])
        progress_bar(['loss', 'val/acc'])
    """
    listed = (
        metrics if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
    )
    names = tuple(arguments.text("each of metrics", name) for name in listed)
    if refresh_seconds is not None:
        refresh_seconds = arguments.positive("refresh_seconds", refresh_seconds)

    def open(scope: Scope) -> Iterator[Hook]:
        if not scope.is_main:
            yield no_op
            return
        bar = _Bar(names, refresh_seconds)
        scope.on_start(bar.start)
        try:
            yield bar.hook
        finally:
            bar.close(scope.state)

    return declare(managed(open), stops=False)
