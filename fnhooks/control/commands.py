"""`run_command`, a hook that runs another program, with the step and metrics in its arguments."""

from __future__ import annotations

import os
import shlex
import signal
import string
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fnhooks.combinators import declare
from fnhooks.engine import arguments, ranks
from fnhooks.engine.scope import warn_once
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State
from fnhooks.training import metrics

# What filling in the arguments, or running the program, may raise. None of it ends the training.
_FAILURES = (OSError, LookupError, ValueError, TypeError, subprocess.SubprocessError)


@factory
def run_command(
    command: str | Sequence[arguments.PathLike], *, timeout_seconds: float = 60.0
) -> Hook:
    """Run a program on rank 0 and wait for it. A failure warns, and training goes on.

    The program runs before that step's checkpoint is written; to act on the file, use `on_saved`.
    The hook waits for the device, to read the metrics.

    Args:
        command: A list of arguments, or a string that is split as a shell would split it. `{step}`,
            `{epoch}` and metrics are filled in after that, except in the program's name. No shell
            is used, so a value is only ever text in one argument. Write `{{` for a brace.
        timeout_seconds: The program and its children are ended after so long.

    Examples:
        >>> hook = fh.at_end(run_command("touch loss-{loss:.1f}-at-{step}"))
        >>> _ = fh.fit(fh.State(), [0.5], lambda state, loss: loss, hook)
        >>> os.listdir()
        ['loss-0.5-at-1']
    """
    timeout_seconds = arguments.positive("timeout_seconds", timeout_seconds)
    words = _checked_words(command)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if not ranks.is_main():
            return state, False
        values = {**state.metrics, "step": step, "epoch": state.epoch}
        try:
            argv = [_Filler().vformat(word, (), values) for word in words]
            _execute(argv, timeout_seconds)
        except _FAILURES as error:
            warn_once(
                (hook, type(error)), f"the command {command!r} failed at step {step}: {error}"
            )
        return state, False

    # We do not declare `stops=False`, so the ranks must agree on stopping after this hook. That
    # makes them wait for rank 0 in our own process group, which has a long time-out.
    return declare(hook)


class _Filler(string.Formatter):
    """Fills in whole names. `str.format` would read the dots and brackets in them as code."""

    def get_field(self, name: str, args: object, values: Mapping[str, Any]) -> tuple[Any, str]:
        if name not in values:
            raise metrics.MissingMetric(name, sorted(values))
        number = arguments.as_scalar(values[name])
        return (values[name] if number is None else number), name


def _checked_words(command: str | Sequence[arguments.PathLike]) -> list[str]:
    """The program's name and its arguments, with their fields still to be filled in."""
    try:
        parts = shlex.split(command) if isinstance(command, str) else command
        words = [os.fspath(part) for part in parts]
        fields = [_field_names(word) for word in words]
    except TypeError:
        raise TypeError(f"command must be a string or a list of strings, got {command!r}") from None
    except ValueError as error:
        raise ValueError(f"command must be well formed ({error}), got {command!r}") from None
    if not words or fields[0]:
        raise ValueError(f"command must begin with a program's fixed name, got {command!r}")
    return words


def _field_names(word: str) -> list[str]:
    return [name for _, name, _, _ in _Filler().parse(word) if name is not None]


def _execute(argv: list[str], timeout_seconds: float) -> None:
    # The program gets a session of its own, so that a time-out can end its children too.
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            process.wait(timeout_seconds)
        except BaseException:
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, argv)
