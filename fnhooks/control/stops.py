"""Stopping a run from outside: a file, a token and a time budget."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from fnhooks.base import arguments
from fnhooks.base.messages import warn
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.tree.declared import declare, factory


def _stop(state: State, reason: str, pause: bool) -> tuple[State, bool]:
    return state.pause(reason) if pause else state.evolve(stop_reason=reason), True


def consumed(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        warn(f"remove {path} yourself: {error}")
    return True


@factory
def stop_on_file(path: arguments.PathLike, *, pause: bool = False) -> Hook:
    """Stop when the file appears, and remove it.

    >>> open("STOP", "w").close()
    >>> fh.fit(fh.State(), "abc", lambda s, b: None, stop_on_file("STOP")).step
    1
    >>> os.path.exists("STOP")
    False
    """
    file = arguments.path("path", path)

    def hook(state: State, step: int) -> tuple[State, bool]:
        return (
            _stop(state, f"stop_on_file: found {file}", pause) if consumed(file) else (state, False)
        )

    return declare(hook)


class CancelToken:
    """A flag that any thread can set, once and for good.

    >>> token = CancelToken()
    >>> token.cancel()
    >>> token.cancelled
    True
    """

    def __init__(self) -> None:
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True

    @property
    def cancelled(self) -> bool:
        return self._cancelled


@factory
def stop_on_cancel(token: CancelToken, *, pause: bool = False) -> Hook:
    """Stop once the token is cancelled.

    >>> token = CancelToken()
    >>> fh.fit(fh.State(), "abc", lambda s, b: token.cancel(), stop_on_cancel(token)).stop_reason
    'stop_on_cancel: cancelled'
    """
    if not isinstance(token, CancelToken):
        raise TypeError(f"token must be a CancelToken(), got {token!r}")

    def hook(state: State, step: int) -> tuple[State, bool]:
        return (
            _stop(state, "stop_on_cancel: cancelled", pause) if token.cancelled else (state, False)
        )

    return declare(hook)


@factory
def pause_after(seconds: float) -> Hook:
    """Pause once this call has taken so long, loading and replaying included.

    >>> fh.fit(fh.State(), "abc", lambda s, b: None, pause_after(1e-9)).paused
    True
    """
    budget = arguments.positive("seconds", seconds)

    def open(scope: Scope) -> Iterator[Hook]:
        deadline = scope.clock() + budget

        def hook(state: State, step: int) -> tuple[State, bool]:
            if scope.clock() >= deadline and scope.is_main:
                return state.pause(f"pause_after: {budget:g} seconds are over"), True
            return state, False

        yield hook

    return managed(open)
