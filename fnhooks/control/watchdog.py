"""`watchdog`, which shows where a job hangs and ends it, so that it can be started again.

The timer itself is `faulthandler`'s. This hook only restarts it after every step.
"""

from __future__ import annotations

from collections.abc import Iterator

from fnhooks.combinators import chain, declare
from fnhooks.engine import alarm, arguments
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import factory
from fnhooks.state import Hook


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
    exit = bool(exit)

    def open(scope: Scope) -> Iterator[Hook]:
        scope.close_last(alarm.armed((seconds, exit)))
        scope.on_start(alarm.progress)
        scope.on_step(alarm.progress)
        yield chain()  # The callbacks do all the work.

    return declare(managed(open), stops=False)
