"""Hooks that stop a run from outside: by a file, another thread, a time limit or a signal.

A run can stop in two ways. An end is final, and fires `at_end`. A pause does not fire it, and a
resume goes on from there.

When a cluster sends SIGTERM in the middle of a step, `pause_on_signal` does this:

1. Our handler only notes the signal, and the step goes on.
2. After the step, the hook pauses the run, so `checkpoint` saves and the logs are closed.
3. Last of all, the earlier handlers are put back and the signal is raised again. So the process
   ends as it would have without us, and does not look as if it had finished its training.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.engine import arguments
from fnhooks.engine.messages import warn
from fnhooks.engine.scope import BeforeKill, Scope, managed
from fnhooks.engine.spec import HookSpec, factory, with_role
from fnhooks.state import LOOP_WAS_LEFT, Hook, State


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


# For each signal, the outermost open run that pauses on it. A run inside another run's evaluation
# must finish, or the outer run would save a cut-short result. So the signal stays with the outer
# run, which pauses after its step.
_owners: dict[signal.Signals, Scope | None] = {}


@factory
def pause_on_signal(*signals: int, reraise: bool = True) -> Hook:
    """On a signal, finish the step, save and close, and then let the signal take its course.

    Put this hook last in the chain. A second Ctrl-C interrupts at once. The hook works on the main
    thread only.

    Args:
        *signals: The signals to pause on. By default SIGTERM and SIGINT.
        reraise: With `False`, as in a notebook, `fit` returns the paused state instead.

    Examples:
        >>> step = lambda state, batch: signal.raise_signal(signal.SIGINT)
        >>> state = fh.fit(fh.State(), "abc", step, pause_on_signal(reraise=False))
        >>> state.step, state.paused, state.stop_reason
        (1, True, 'received SIGINT')
    """
    signals = signals or (signal.SIGTERM, signal.SIGINT)
    watched = {_checked_signal(number) for number in signals}

    def open(scope: Scope) -> Iterator[Hook]:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "pause_on_signal works on the main thread only, so no signal would pause this run. "
                "Call fit on the main thread, or use stop_on_cancel(token, pause=True)"
            )
        pause = _SignalPause(scope, watched, reraise)
        refuse_if_nothing_saves(scope, "pause_on_signal")
        scope.on_stop(pause.on_stop)
        scope.close_last(pause.handling_signals())
        scope.on_data_error(pause.hook)  # The signal may have killed the loader's workers.
        yield pause.hook

    return with_role("polls", managed(open))


def _checked_signal(number: Any) -> signal.Signals:
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"each of signals must be a signal such as signal.SIGTERM, got {number!r}")
    if number not in list(signal.Signals) or signal.Signals(number).name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"each of signals must be one that can be caught, got {number!r}")
    return signal.Signals(number)


class _SignalPause:
    """What one `pause_on_signal` keeps during one run."""

    def __init__(self, scope: Scope, watched: set[signal.Signals], reraise: bool) -> None:
        self.scope = scope
        self.watched = watched
        self.reraise = reraise
        self.received: list[signal.Signals] = []
        self.run = Scope.current()  # Unlike `scope`, this is one object for all hooks of the run.
        self.owned = {number for number in watched if _owners.get(number, self.run) is self.run}
        # The signals that would kill the process if we did not handle them.
        self.fatal = [number for number in self.owned if _has_default_handler(number)]

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        reason = _stop_reason(self.received[0]) if self.received else self._reason_of_owner()
        if reason is None:
            return state, False
        return state.pause(reason), True

    def _reason_of_owner(self) -> str | None:
        """Why the run that owns a signal has paused, if it is for that signal.

        That run is then open beside this one, in the user's own loop, and this one must pause too.
        """
        for number in self.watched - self.owned:
            owner = _owners.get(number)
            if owner is not None and owner.state.stop_reason == _stop_reason(number):
                return _stop_reason(number)
        return None

    def on_stop(self, state: State) -> State | None:
        reason = self._reason_of_owner()
        if reason is not None and state.stop_reason == LOOP_WAS_LEFT:
            return state.pause(reason)  # The loop was left because the other run has paused.
        return None

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Note the signals during the block, and raise the first of them again after it."""
        claimed = self.owned - _owners.keys()  # Another hook of this run may have claimed some.
        _owners.update(dict.fromkeys(claimed, self.run))
        try:
            with _recording_signals(self.owned, self.received):
                yield
        finally:
            for number in claimed:
                del _owners[number]
        # A rank that has paused for another rank's signal must not look finished either.
        for number in self.owned:
            if self.scope.state.stop_reason == _stop_reason(number):
                self.received.append(number)
        if self.received and self.reraise:
            _raise_again(self.received[0], self.scope.shared(BeforeKill))


def _stop_reason(number: signal.Signals) -> str:
    return f"received {number.name}"


def _has_default_handler(number: signal.Signals) -> bool:
    return signal.getsignal(number) == signal.SIG_DFL


@contextlib.contextmanager
def _recording_signals(
    signals: set[signal.Signals], received: list[signal.Signals]
) -> Iterator[None]:
    """During the block, these signals do nothing but get appended to `received`."""
    training_pid = os.getpid()
    previous_handlers: dict[int, Any] = {}

    def install(number: int, handler: Any) -> None:
        previous = signal.signal(number, handler)
        # A handler that was installed from C is given as None, and cannot be put back.
        previous_handlers.setdefault(number, previous or signal.SIG_DFL)

    def on_signal(number: int, frame: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and number in received
        if is_second_ctrl_c:
            raise KeyboardInterrupt
        is_forked_child = os.getpid() != training_pid
        if is_forked_child and number == signal.SIGTERM:  # A child must stay killable.
            signal.signal(number, previous_handlers[number])
            signal.raise_signal(number)
            return
        received.append(signal.Signals(number))
        if number != signal.SIGINT and hasattr(signal, "SIGCHLD"):
            # The signal may have killed loader workers too, and torch's handler for that
            # raises wherever this thread happens to be, also in the middle of a save.
            install(signal.SIGCHLD, signal.SIG_DFL)

    try:
        for number in signals:
            install(number, on_signal)
        yield
    finally:
        while previous_handlers:  # A signal that arrives now may still add an entry.
            restored, handler = previous_handlers.popitem()
            signal.signal(restored, handler)


def _raise_again(number: signal.Signals, before_kill: BeforeKill) -> None:
    if _has_default_handler(number):  # No `finally` and no `atexit` will run.
        for callback in before_kill.values():
            callback(128 + number)
    for stream in (sys.stdout, sys.stderr):  # Death by a signal flushes nothing.
        with contextlib.suppress(Exception):
            stream.flush()
    signal.raise_signal(number)
    if _has_default_handler(number):  # A container's first process cannot die of a signal.
        raise SystemExit(128 + number)
