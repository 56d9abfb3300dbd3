"""A shell in a running job."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any, Literal

from fnhooks.base import arguments, ranks, rng
from fnhooks.base.messages import describe, warn
from fnhooks.control.stops import consumed
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.tree.spec import factory


@factory
def debug_shell(
    path: arguments.PathLike, *, shell: Literal["ipython", "pdb"] | None = None
) -> Hook:
    """Open a shell in a running job when a file appears, and remove the file.

    `state` and `step` are in reach. Leave with `exit` or `c`, and training goes on with `state` as
    you rebound it; `state = state.pause("why")` pauses the run. With no terminal it only warns.
    Time in the shell is left out of `timing.elapsed`.

    Args:
        path: The file to watch for.
        shell: `"ipython"` or `"pdb"`. By default IPython, if it is installed.

    Examples:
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
            if not ranks.gather(scope.is_main and consumed(file), "whether a shell opens")[0]:
                return state, False
            with scope.off_the_clock(), rng.preserved():  # Also on the ranks that wait.
                new = _rebound(state, shell) if scope.is_main else state
                reason, paused = ranks.gather((new.stop_reason, new.paused), "a shell")[0]
            return new.evolve(stop_reason=reason, paused=paused), reason != state.stop_reason

        yield hook

    return managed(open, together=True)


def _rebound(state: State, shell: str) -> State:
    if not _has_terminal():
        warn(f"no terminal for debug_shell at step {state.step}")
        return state
    names: dict[str, Any] = {"state": state, "step": state.step}
    _interact(shell, names)
    if isinstance(rebound := names.get("state"), State) and rebound.step == state.step:
        return rebound
    warn(f"state must stay this step's State, got {describe(rebound)}; ignored")
    return state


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
