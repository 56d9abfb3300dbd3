"""Steering a run from outside: a file, a token, a time budget, a command and a shell."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import shlex
import signal
import string
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from fnhooks import metrics
from fnhooks.base import arguments, ranks, rng
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.tree.declared import declare, describe, factory

_logger = logging.getLogger("fnhooks")


def _stop(state: State, reason: str, pause: bool) -> tuple[State, bool]:
    return state.pause(reason) if pause else state.evolve(stop_reason=reason), True


def _consumed(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(f"fnhooks: remove {path} yourself: {error}", stacklevel=2)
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
            _stop(state, f"stop_on_file: found {file}", pause)
            if _consumed(file)
            else (state, False)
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


@factory
def run_command(
    command: str | Sequence[arguments.PathLike], *, timeout_seconds: float = 60.0
) -> Hook:
    """Run a program and wait for it, with `{step}`, `{epoch}` and metrics filled in. No shell.

    >>> hook = fh.at_end(run_command("touch loss-{loss:.1f}-at-{step}"))
    >>> _ = fh.fit(fh.State(), [0.5], lambda state, loss: loss, hook)
    >>> os.listdir()
    ['loss-0.5-at-1']
    """
    timeout_seconds = arguments.positive("timeout_seconds", timeout_seconds)
    try:
        words = (
            shlex.split(command) if isinstance(command, str) else [os.fspath(w) for w in command]
        )
        templates = [list(string.Formatter().parse(word)) for word in words]
    except TypeError:
        raise TypeError(f"command must be a string or a list of strings, got {command!r}") from None
    except ValueError as error:
        raise ValueError(f"command must be well formed ({error}), got {command!r}") from None
    if not words or any(field is not None for _, field, _, _ in templates[0]):
        raise ValueError(f"command must begin with a program's fixed name, got {command!r}")

    def hook(state: State, step: int) -> tuple[State, bool]:
        if ranks.is_main():
            values = {**state.metrics, "step": step, "epoch": state.epoch}
            try:
                _execute([_filled(template, values) for template in templates], timeout_seconds)
            except (
                OSError,
                LookupError,
                ValueError,
                TypeError,
                subprocess.SubprocessError,
            ) as error:
                _logger.warning(
                    "fnhooks: the command %r failed at step %d: %s", command, step, error
                )
        return state, False

    return declare(hook, stops=False)


def _filled(template: list[Any], values: dict[str, Any]) -> str:
    # Not `str.format`, which would read the dots and brackets in a name as code.
    word = ""
    for literal, name, spec, _ in template:
        word += literal
        if name is not None:
            if name not in values:
                raise metrics.MissingMetric(name, sorted(values))
            number = arguments.scalar(values[name])
            word += format(values[name] if number is None else number, spec)
    return word


def _execute(words: list[str], timeout_seconds: float) -> None:
    # In a session of its own, so that a time-out ends the command's children too.
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            process.wait(timeout_seconds)
        except BaseException:
            process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)


@factory
def debug_shell(
    path: arguments.PathLike, *, shell: Literal["ipython", "pdb"] | None = None
) -> Hook:
    """When the file appears, open a shell with `state` and `step`. Leave it to train on.

    >>> fh.every(10)(debug_shell("runs/a/SHELL", shell="pdb"))
    every(10)(debug_shell('runs/a/SHELL', shell='pdb'))
    """
    file = arguments.path("path", path)
    shell = shell or ("ipython" if importlib.util.find_spec("IPython") else "pdb")
    arguments.one_of("shell", shell, ("ipython", "pdb"))
    if shell == "ipython" and not importlib.util.find_spec("IPython"):
        arguments.extra("IPython", "ipython")

    def open(scope: Scope) -> Iterator[Hook]:
        def hook(state: State, step: int) -> tuple[State, bool]:
            if not scope.is_main or not _consumed(file):
                return state, False
            if not _has_terminal():
                warnings.warn(f"fnhooks: no terminal for debug_shell at step {step}", stacklevel=2)
                return state, False
            names: dict[str, Any] = {"state": state, "step": step}
            with scope.off_the_clock(), rng.preserved():
                _interact(shell, names)
            if isinstance(rebound := names.get("state"), State) and rebound.step == state.step:
                return rebound, rebound.stop_reason != state.stop_reason
            message = (
                f"fnhooks: state must stay this step's State, got {describe(rebound)}; ignored"
            )
            warnings.warn(message, stacklevel=2)
            return state, False

        yield hook

    return managed(open)


def _has_terminal() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    with contextlib.suppress(OSError, AttributeError):
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()  # A background job would freeze.
    return True


def _interact(shell: str, names: dict[str, Any]) -> None:
    leave = "exit" if shell == "ipython" else "c"
    print(f"\nfnhooks: `state` and `step` are those of step {names['step']}; `{leave}` trains on.")
    if shell == "ipython":
        embed = arguments.extra("IPython.terminal.embed", "ipython")
        embed.InteractiveShellEmbed(banner1="", confirm_exit=False)(local_ns=names)
    else:
        import pdb

        pdb.Pdb(nosigint=True).run("None", names)
