"""`run_command`, a hook that runs another program, with the step and metrics in its arguments."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import signal
import string
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.engine import arguments, ranks
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import Scope, warn_once
from fnhooks.engine.spec import HookSpec, factory
from fnhooks.state import Hook, State, has_ended
from fnhooks.training import metrics

# What filling in the arguments, or running the program, may raise.
_FAILURES = (OSError, LookupError, ValueError, TypeError, subprocess.SubprocessError)
_PLAIN_TEXT = re.compile(r"\w[\w.,:/+@-]*")  # A shell reads it as one word, and as no option.
_TAKES_CODE = re.compile(r"-[a-z]*[ce]|--(command|eval|wrap)|-Command")
_JOIN_THEIR_ARGUMENTS = {"ssh", "watch", "tmux", "screen", "parallel", "cmd"}  # For a shell.


@factory
def run_command(
    command: str | Sequence[arguments.PathLike], *, timeout_seconds: float = 60.0
) -> Hook:
    """Run a program on rank 0 and wait for it, once the step's checkpoints and rows are written.

    A failure warns, and training goes on. Under `at_end`, it raises a `RuntimeError`.
    The hook waits for the device, to read the metrics.

    Args:
        command: A list of arguments, or a string that is split as a shell would split it. `{step}`,
            `{epoch}` and metrics are filled in after that, except in the program's name. No shell
            is used, so a value is only ever text in one argument. Text that would become an option,
            or code for `sh -c` or `ssh`, counts as a failure. Write `{{` for a brace.
        timeout_seconds: The program and its children are ended after so long.

    Examples:
        >>> hook = fh.at_end(run_command("touch loss-{loss:.1f}-at-{step}"))
        >>> _ = fh.fit(fh.State(), [0.5], lambda state, loss: loss, hook)
        >>> os.listdir()
        ['loss-0.5-at-1']
    """
    timeout_seconds = arguments.positive("timeout_seconds", timeout_seconds)
    words = _checked_words(command)

    def run(state: State, *, must_succeed: bool) -> None:
        failure = None
        with ranks.slow_work():
            if ranks.is_main():
                values = {**state.metrics, "step": state.step, "epoch": state.epoch}
                try:
                    _execute(_filled_in(words, values), timeout_seconds)
                except _FAILURES as error:
                    failure = str(error)
            failure = ranks.broadcast(failure, "a command")
        if failure is None:
            return
        message = f"the command {describe(command)} failed at step {state.step}: {failure}"
        if must_succeed:
            raise RuntimeError(message)
        warn_once(run, message)

    def open(scope: Scope) -> Iterator[Hook]:
        def run_after_the_saves(state: State) -> None:
            scope.shared(RunFolders).wait_for_saves()
            run(state, must_succeed=scope.under_at_end and has_ended(state))

        def queue_last(state: State) -> None:
            scope.defer(run_after_the_saves, last=True)  # By now, every save is in the queue.

        def hook(state: State, step: int) -> tuple[State, bool]:
            scope.defer(queue_last, last=True)
            return state, False

        yield hook

    def call_by_hand(state: State, step: int) -> tuple[State, bool]:
        if ranks.is_main():
            with ranks.alone():
                run(state, must_succeed=False)
        return state, False

    return HookSpec(open, call=call_by_hand, open=open, together=True)


def _filled_in(words: list[str], values: Mapping[str, Any]) -> list[str]:
    """The arguments. A text is refused where a program would read it as an option or as code."""
    argv: list[str] = []
    for word in words:
        filled = _Filler().vformat(word, (), values)
        names = [name for name in _field_names(word) if arguments.as_scalar(values[name]) is None]
        makes_an_option = filled.startswith("-") and not word.startswith("-") and "--" not in argv
        is_plain = all(_PLAIN_TEXT.fullmatch(str(values[name])) for name in names)
        if names and makes_an_option:
            raise ValueError(f"the text of {names[0]!r} would be an option; write -- ahead of it")
        if not is_plain and _is_code(word, argv):
            raise ValueError(
                f"the text of {names[0]!r} would be run as code. Give it an argument of its own, "
                f"as in: sh -c 'echo \"$1\"' sh {{{names[0]}}}"
            )
        argv.append(filled)
    return argv


def _is_code(word: str, earlier: list[str]) -> bool:
    """Whether the word is what `sh -c`, `python -c`, `sbatch --wrap` or `ssh` will interpret."""
    if _JOIN_THEIR_ARGUMENTS & {os.path.basename(other) for other in earlier}:
        return True
    options = itertools.takewhile(lambda other: other.startswith("-"), reversed(earlier))
    return any(_TAKES_CODE.fullmatch(option) for option in [*options, word.partition("=")[0]])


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
        raise TypeError(
            f"command must be a string or a list of strings, got {describe(command)}"
        ) from None
    except ValueError as error:
        raise ValueError(
            f"command must be well formed ({error}), got {describe(command)}"
        ) from None
    if not words or fields[0]:
        raise ValueError(f"command must begin with a program's fixed name, got {describe(command)}")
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
