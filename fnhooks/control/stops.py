"""Hooks that stop a run from outside: when a file appears, from another thread, or after a time.

A run can stop in two ways. An end is final, and fires `at_end`. A pause does not fire it, and a
resume goes on from there.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.engine import arguments
from fnhooks.engine.messages import warn
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import HookSpec, factory, with_role
from fnhooks.state import Hook, State


@factory
def stop_on_file(path: arguments.PathLike, *, pause: bool = False) -> Hook:
    """Stop the run when a file appears, and remove the file.

    Args:
        path: A local file to watch for.
        pause: Pause the run instead of ending it.

    Examples:
        >>> open("STOP", "w").close()
        >>> fh.fit(fh.State(), "abc", lambda s, b: None, stop_on_file("STOP")).step
        1
        >>> os.path.exists("STOP")
        False
    """
    file = arguments.path("path", path)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if not take_flag_file(file):
            return state, False
        return _stopped(state, f"stop_on_file: found {file}", pause), True

    return _request(hook, pause)


class CancelToken:
    """A flag for `stop_on_cancel`. Any thread can `cancel()` it, and it then stays `cancelled`.

    Examples:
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
    """Stop the run once a token is cancelled, from any thread.

    Args:
        token: A `CancelToken`. It stays cancelled, so give the next run a new one.
        pause: Pause the run instead of ending it.

    Examples:
        >>> token = CancelToken()
        >>> hook = stop_on_cancel(token)
        >>> fh.fit(fh.State(), "abc", lambda state, batch: token.cancel(), hook).stop_reason
        'stop_on_cancel: cancelled'
    """
    if not isinstance(token, CancelToken):
        raise TypeError(f"token must be a CancelToken(), got {token!r}")

    def hook(state: State, step: int) -> tuple[State, bool]:
        if not token.cancelled:
            return state, False
        return _stopped(state, "stop_on_cancel: cancelled", pause), True

    return _request(hook, pause)


@factory
def pause_after(seconds: float) -> Hook:
    """Pause the run before a job's time limit. Check `state.paused` when `fit` returns.

    Args:
        seconds: How long this call of `fit` may take, including the time to load a checkpoint and
            to replay the data. Rank 0's clock decides.

    Examples:
        >>> fh.fit(fh.State(), "abc", lambda s, b: None, pause_after(1e-9)).paused
        True
    """
    budget = arguments.positive("seconds", seconds)

    def open(scope: Scope) -> Iterator[Hook]:
        deadline = scope.clock() + budget
        refuse_if_nothing_saves(scope, "pause_after")

        def hook(state: State, step: int) -> tuple[State, bool]:
            if scope.clock() >= deadline and scope.is_main:
                return state.pause(f"pause_after: {budget:g} seconds are over"), True
            return state, False

        yield hook

    return with_role("polls", managed(open))


def _request(hook: Hook, pause: bool) -> Hook:
    """A hook that looks for a request from outside. It can also be called by hand."""

    def open(scope: Scope) -> Iterator[Hook]:
        refuse_if_nothing_saves(scope, "pause=True")
        yield hook

    return HookSpec(hook, call=hook, open=open if pause else None, role="polls")


def _stopped(state: State, reason: str, pause: bool) -> State:
    if pause:
        return state.pause(reason)
    return state.evolve(stop_reason=reason)


def take_flag_file(path: Path) -> bool:
    """Whether the file exists. If so it is removed, so that it takes effect only once."""
    if not os.path.isfile(path):
        return False
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        warn(
            f"remove {path} yourself: {error}. The file has taken effect, and will do so again for "
            "as long as it is there"
        )
    return True


def refuse_if_nothing_saves(scope: Scope, hook_name: str) -> None:
    """Raise at the start if the run has `resume=`, but no hook would save it at a pause.

    A hook that pauses calls this while it is opened.
    """

    def on_start(state: State) -> None:
        if scope.resume and not scope.shared(RunFolders).saved_to():
            raise ValueError(
                f"{hook_name} saves nothing for resume= to go on from; add checkpoint(folder) too"
            )

    scope.on_start(on_start)
