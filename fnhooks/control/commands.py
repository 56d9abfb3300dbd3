"""`run_command`, a hook that runs another program, with the step and metrics in its arguments."""

from __future__ import annotations

import os
import shlex
import signal
import string
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from fnhooks.combinators import declare
from fnhooks.engine import arguments, ranks
from fnhooks.engine.messages import logger
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State
from fnhooks.training import metrics

# What filling in the arguments, or running the program, may raise. None of it ends the training.
_FAILURES = (OSError, LookupError, ValueError, TypeError, subprocess.SubprocessError)


class _Piece(NamedTuple):
    """A part of one argument. "loss-{loss:.1f}" is one piece: `("loss-", "loss", ".1f")`."""

    text: str
    field_name: str | None  # None if no value follows the text.
    format_spec: str


@factory
def run_command(
    command: str | Sequence[arguments.PathLike], *, timeout_seconds: float = 60.0
) -> Hook:
    """Run a program on rank 0 and wait for it. A failure is logged, and training goes on.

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
    templates = _parse_command(command)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if not ranks.is_main():
            return state, False
        values = {**state.metrics, "step": step, "epoch": state.epoch}
        try:
            argv = [_fill_in(template, values) for template in templates]
            _execute(argv, timeout_seconds)
        except _FAILURES as error:
            logger.warning("fnhooks: the command %r failed at step %d: %s", command, step, error)
        return state, False

    # We do not declare `stops=False`, so the ranks must agree on stopping after this hook. That
    # makes them wait for rank 0 in our own process group, which has a long time-out.
    return declare(hook)


def _parse_command(command: str | Sequence[arguments.PathLike]) -> list[list[_Piece]]:
    """A template for the program's name, and one for each of its arguments."""
    try:
        if isinstance(command, str):
            words = shlex.split(command)
        else:
            words = [os.fspath(word) for word in command]
        templates = [_parse_word(word) for word in words]
    except TypeError:
        raise TypeError(f"command must be a string or a list of strings, got {command!r}") from None
    except ValueError as error:
        raise ValueError(f"command must be well formed ({error}), got {command!r}") from None
    if not templates or any(piece.field_name is not None for piece in templates[0]):
        raise ValueError(f"command must begin with a program's fixed name, got {command!r}")
    return templates


def _parse_word(word: str) -> list[_Piece]:
    return [
        _Piece(text, field_name, format_spec or "")
        for text, field_name, format_spec, _ in string.Formatter().parse(word)
    ]


def _fill_in(template: list[_Piece], values: dict[str, Any]) -> str:
    # `str.format` would read the dots and brackets in a metric's name as code.
    word = ""
    for piece in template:
        word += piece.text
        if piece.field_name is None:
            continue
        if piece.field_name not in values:
            raise metrics.MissingMetric(piece.field_name, sorted(values))
        value = values[piece.field_name]
        number = arguments.as_scalar(value)
        word += format(value if number is None else number, piece.format_spec)
    return word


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
