"""Running a program from a hook."""

from __future__ import annotations

import logging
import os
import shlex
import signal
import string
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from fnhooks import metrics
from fnhooks.base import arguments, ranks
from fnhooks.combinators import declare
from fnhooks.state import Hook, State
from fnhooks.tree.spec import factory

_logger = logging.getLogger("fnhooks")


@factory
def run_command(
    command: str | Sequence[arguments.PathLike], *, timeout_seconds: float = 60.0
) -> Hook:
    """Run a program on rank 0 and wait for it. A failure is logged, and training goes on.

    It runs before that step's checkpoint is written; to act on the file, use `on_saved`. It
    waits for the device, to read the metrics.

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

    return declare(hook)  # Ranks agree after it, and so wait for it on our own group.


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
