"""The `progress_bar` hook: a tqdm bar in a terminal or a notebook, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from toolz import valfilter

from fnhooks.combinators import declare
from fnhooks.engine import arguments
from fnhooks.engine.formatting import format_metric, tqdm_class
from fnhooks.engine.messages import printable
from fnhooks.engine.scope import Report, Scope, managed
from fnhooks.engine.spec import factory, no_op
from fnhooks.state import Hook, State, expected_steps
from fnhooks.training.metrics import is_number_or_text, to_host

_INTERACTIVE_REFRESH_SECONDS = 0.2
_REDIRECTED_REFRESH_SECONDS = 30.0


@factory
def progress_bar(
    metrics: str | Iterable[str] = ("loss",), *, refresh_seconds: float | None = None
) -> Hook:
    """Show the run's progress on stderr. It waits for the device only when it redraws.

    With it, the lines on a resume and on a pause's checkpoint are logged as warnings and not as
    INFO, so that they reach stderr with no set-up of logging.

    Args:
        metrics: The names of the metrics to show beside the bar.
        refresh_seconds: The time between redraws, by default 0.2. If stderr is redirected, each
            redraw is a new line, and the default is 30.

    Examples:
        >>> progress_bar(["loss", "val/acc"])
        progress_bar(['loss', 'val/acc'])
    """
    if isinstance(metrics, str) or not isinstance(metrics, Iterable):
        metrics = [metrics]
    names = tuple(arguments.text("each of metrics", name) for name in metrics)
    if refresh_seconds is not None:
        refresh_seconds = arguments.positive("refresh_seconds", refresh_seconds)

    def open(scope: Scope) -> Iterator[Hook]:
        if not scope.is_main:
            yield no_op
            return
        scope.shared(Report).level = logging.WARNING
        bar = _ProgressBar(names, refresh_seconds)
        scope.on_start(bar.start)
        try:
            yield bar.hook
        finally:
            bar.close(scope.state)

    return declare(managed(open), stops=False)


class _ProgressBar:
    """The bar of one run, on rank 0."""

    def __init__(self, metric_names: tuple[str, ...], refresh_seconds: float | None) -> None:
        self._tqdm = tqdm_class()
        self._metric_names = metric_names
        self._is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        default = (
            _INTERACTIVE_REFRESH_SECONDS if self._is_interactive else _REDIRECTED_REFRESH_SECONDS
        )
        self._refresh_seconds = refresh_seconds or default
        self._bar: Any = None  # Made at the first draw, and only if interactive.
        # Where this call of `fit` began. The rate counts from there, not from step 0.
        self._first_step: int | None = None
        self._first_elapsed = 0.0
        self._next_draw_elapsed = 0.0

    def start(self, state: State) -> None:
        self._first_step = state.step
        self._first_elapsed = state.timing.elapsed

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        if state.timing.elapsed >= self._next_draw_elapsed:
            self._next_draw_elapsed = state.timing.elapsed + self._refresh_seconds
            self._draw(state)
        return state, False

    def close(self, state: State) -> None:
        try:
            self._draw(state)
        finally:
            if self._bar is not None:
                with contextlib.suppress(OSError):
                    self._bar.close()

    def _draw(self, state: State) -> None:
        if self._first_step is None:  # The run has failed before its start.
            return
        with contextlib.suppress(OSError):  # A full disk or a closed pipe must not end the run.
            postfix = self._format_metrics(state)
            if self._is_interactive:
                self._update_bar(state, postfix)
            else:
                self._print_line(state, postfix)

    def _format_metrics(self, state: State) -> str:
        latest = {name: state.metrics.get(name) for name in self._metric_names}
        shown = to_host(valfilter(is_number_or_text, latest))
        texts = [format_metric(name, value) for name, value in shown.items()]
        return printable(", ".join(texts))

    def _update_bar(self, state: State, postfix: str) -> None:
        if self._bar is None:
            self._bar = self._tqdm(
                total=expected_steps(state),
                initial=self._first_step,
                unit="step",
                postfix=postfix,
                dynamic_ncols=True,
                mininterval=0,  # `hook` decides when to redraw, so tqdm must not skip any update.
                miniters=0,
            )
        self._bar.total = expected_steps(state)
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(state.step - self._bar.n)

    def _print_line(self, state: State, postfix: str) -> None:
        line = self._tqdm.format_meter(
            state.step,
            total=expected_steps(state),
            initial=self._first_step,
            elapsed=state.timing.elapsed - self._first_elapsed,
            unit="step",
            postfix=postfix,
            ascii=True,
        )
        print(line, file=sys.stderr, flush=True)
