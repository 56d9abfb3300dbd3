"""Looking into a running job: a shell at a step, and every thread's stack when it hangs."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any, Literal

from fnhooks.combinators import chain, declare
from fnhooks.control.stops import take_flag_file
from fnhooks.engine import alarm, arguments, ranks
from fnhooks.engine.messages import describe, warn
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import factory, with_role
from fnhooks.state import Hook, State
from fnhooks.wrappers import rng


@factory
def debug_shell(
    path: arguments.PathLike, *, shell: Literal["ipython", "pdb"] | None = None
) -> Hook:
    """Open a shell in a running job when a file appears, and remove the file.

    The shell has the variables `state` and `step`. Leave it with `exit` or `c`, and training goes
    on with whatever you have assigned to `state`; `state = state.pause("why")` pauses the run. If
    the job has no terminal, the hook only warns. Time in the shell is left out of `timing.elapsed`.

    Args:
        path: The file to watch for.
        shell: `"ipython"` or `"pdb"`. By default IPython, if it is installed.

    Examples:
        >>> fh.every(10)(debug_shell("runs/a/SHELL", shell="pdb"))
        every(10)(debug_shell('runs/a/SHELL', shell='pdb'))
    """
    file = arguments.path("path", path)
    shell_name = _choose_shell(shell)

    def open(scope: Scope) -> Iterator[Hook]:
        def hook(state: State, step: int) -> tuple[State, bool]:
            file_found = scope.is_main and take_flag_file(file)
            shell_opens = ranks.broadcast(file_found, "whether a shell opens")
            if not shell_opens:
                return state, False
            with scope.off_the_clock(), rng.preserved():  # Also on the ranks that only wait.
                edited = _edit_in_shell(state, shell_name) if scope.is_main else state
                # If the user has stopped the run on rank 0, all ranks stop.
                reason, paused = ranks.broadcast((edited.stop_reason, edited.paused), "a shell")
            should_stop = reason != state.stop_reason
            return edited.evolve(stop_reason=reason, paused=paused), should_stop

        yield hook

    return with_role("polls", managed(open, together=True))


def _choose_shell(shell: str | None) -> str:
    has_ipython = importlib.util.find_spec("IPython") is not None  # An import would be slow.
    if shell is None:
        return "ipython" if has_ipython else "pdb"
    arguments.one_of("shell", shell, ("ipython", "pdb"))
    if shell == "ipython" and not has_ipython:
        arguments.import_optional("IPython", "ipython")  # Its error says what to install.
    return shell


def _edit_in_shell(state: State, shell: str) -> State:
    """Open the shell, and return the state that the user has left in the variable `state`."""
    if not _has_terminal():
        warn(
            f"no terminal for debug_shell at step {state.step}. Training goes on. To get a shell, "
            "run the job in the foreground of a terminal, such as one in tmux"
        )
        return state
    variables: dict[str, Any] = {"state": state, "step": state.step}
    _interact(shell, variables)
    edited = variables.get("state")
    if isinstance(edited, State) and edited.step == state.step:
        return edited
    warn(
        f"state must stay this step's State, got {describe(edited)}; ignored. Training goes on "
        "with the state from before the shell. Assign to `state` only a state that is made from "
        "it, such as state.evolve(...)"
    )
    return state


def _has_terminal() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    try:
        is_in_foreground = os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, AttributeError):  # There is no job control, as on Windows.
        return True
    return is_in_foreground  # A background job would freeze when it read from the terminal.


def _interact(shell: str, variables: dict[str, Any]) -> None:
    step = variables["step"]
    exit_command = "exit" if shell == "ipython" else "c"
    print(f"\nfnhooks: `state` and `step` are those of step {step}; `{exit_command}` trains on.")
    if shell == "ipython":
        embed = arguments.import_optional("IPython.terminal.embed", "ipython")
        ipython = embed.InteractiveShellEmbed(banner1="", confirm_exit=False)
        ipython(local_ns=variables)
    else:
        import pdb

        pdb.Pdb(nosigint=True).run("None", variables)


@factory
def watchdog(seconds: float, *, exit: bool = True) -> Hook:
    """Print every thread's stack to stderr when no step has finished for so long, and exit.

    The watchdog sees every step, under any trigger. It also works when the main thread is stuck in
    C code. It is off during `debug_shell` and after the run.

    Args:
        seconds: How long to wait for a step. Make it longer than anything that may come between two
            steps: an evaluation, a save, a compilation, loading at the start, and `at_end`. The
            watchdog may wait up to a second more.
        exit: Whether the process then exits with status 1, so that the job is started again.

    Examples:
        >>> fh.fit(fh.State(), "abc", lambda state, batch: None, watchdog(600)).step
        3
    """
    seconds = arguments.positive("seconds", seconds)
    seconds = arguments.number("seconds", seconds, 0, 1e9)  # More would overflow the timer.
    exit = arguments.flag("exit", exit)

    def open(scope: Scope) -> Iterator[Hook]:
        scope.close_last(alarm.armed((seconds, exit)))
        scope.on_start(alarm.progress)
        scope.on_step(alarm.progress)
        yield chain()  # The callbacks do all the work.

    return declare(managed(open), stops=False)
