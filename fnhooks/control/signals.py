"""Pausing on a signal, and then letting the signal do what it would have done."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from fnhooks.base.messages import warn
from fnhooks.context import context_of
from fnhooks.control.stops import check_saves
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.tree.spec import factory, no_op

_watchers: dict[signal.Signals, object] = {}  # The outermost run that pauses on each signal.


@factory
def pause_on_signal(*signals: int, reraise: bool = True) -> Hook:
    """On a signal, finish the step, save and close, and then let the signal take its course.

    Put it last in the chain. A second Ctrl-C interrupts at once. It works on the main thread only.

    Args:
        *signals: By default SIGTERM and SIGINT.
        reraise: With `False`, as in a notebook, `fit` returns the paused state instead.

    Examples:
        >>> step = lambda state, batch: signal.raise_signal(signal.SIGINT)
        >>> state = fh.fit(fh.State(), "abc", step, pause_on_signal(reraise=False))
        >>> state.step, state.paused, state.stop_reason
        (1, True, 'received SIGINT')
    """
    watched = {_catchable(number) for number in signals or (signal.SIGTERM, signal.SIGINT)}

    def open(scope: Scope) -> Iterator[Hook]:
        if threading.current_thread() is not threading.main_thread():
            warn("pause_on_signal works on the main thread only; training goes on")
            yield no_op
            return
        received: list[signal.Signals] = []
        # A run inside another one's evaluation must finish, or that one would save a cut-short
        # result. So the signal stays with the outer run, which pauses after its step.
        run = Scope.current()
        mine = {number for number in watched if _watchers.get(number, run) is run}

        def hook(state: State, step: int) -> tuple[State, bool]:
            return (state.pause(_reason(received[0])), True) if received else (state, False)

        @contextlib.contextmanager
        def handling() -> Iterator[None]:
            with _noting(mine, received), _registered(mine, run):
                yield
            # A rank that paused for another rank's signal must not look finished either.
            received.extend(s for s in watched if scope.state.stop_reason == _reason(s))
            if received and reraise:
                _hand_on(received[0])

        def stop(state: State) -> None:
            context_of(scope).batch_recorder.is_dying |= state.stop_reason in [
                _reason(one) for one in fatal
            ]

        fatal = [
            number for number in mine if reraise and signal.getsignal(number) == signal.SIG_DFL
        ]
        check_saves(scope, "pause_on_signal")
        scope.on_stop(stop)
        scope.close_last(handling())
        scope.on_data_error(hook)
        yield hook

    return managed(open)


@contextlib.contextmanager
def _registered(numbers: set[signal.Signals], run: object) -> Iterator[None]:
    new = numbers - _watchers.keys()
    _watchers.update(dict.fromkeys(new, run))
    try:
        yield
    finally:
        for number in new:
            del _watchers[number]


def _catchable(number: Any) -> signal.Signals:
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"each of signals must be a signal such as signal.SIGTERM, got {number!r}")
    known = {int(member): member for member in signal.Signals}
    if number not in known or known[number].name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"each of signals must be one that can be caught, got {number!r}")
    return known[number]


def _reason(number: signal.Signals) -> str:
    return f"received {number.name}"


@contextlib.contextmanager
def _noting(watched: set[signal.Signals], received: list[signal.Signals]) -> Iterator[None]:
    owner, before = os.getpid(), dict[int, Any]()

    def install(number: int, handler: Any) -> None:
        before.setdefault(number, signal.signal(number, handler) or signal.SIG_DFL)

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if os.getpid() != owner and number == signal.SIGTERM:  # A forked child must stay killable.
            signal.signal(number, before[number])
            signal.raise_signal(number)
            return
        received.append(signal.Signals(number))
        if number != signal.SIGINT and hasattr(signal, "SIGCHLD"):
            # The signal may have killed loader workers too, and torch's handler for that
            # raises wherever this thread happens to be, also in the middle of a save.
            install(signal.SIGCHLD, signal.SIG_DFL)

    try:
        for number in watched:
            install(number, note)
        yield
    finally:
        while before:
            signal.signal(*before.popitem())


def _hand_on(number: signal.Signals) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # Death by a signal flushes nothing.
            stream.flush()
    signal.raise_signal(number)
    if signal.getsignal(number) == signal.SIG_DFL:  # A container's first process cannot die of it.
        raise SystemExit(128 + number)
