"""The timer behind `watchdog`, which dumps every thread's stack when the process hangs.

It uses `faulthandler`, whose timer needs no Python thread, so a stuck C call cannot block it. A
process has only one such timer. Nested `armed` blocks share it, and the innermost one is in force.
"""

from __future__ import annotations

import contextlib
import faulthandler
import math
import os
import time
from collections.abc import Iterator
from typing import TypeAlias

_STDERR_DESCRIPTOR = 2  # `sys.stderr` may have been replaced by something that is not a file.


Timeout: TypeAlias = tuple[float, bool]  # The seconds, and whether the process then exits.

_timeouts: dict[object, Timeout | None] = {}  # One for each open `armed` block, the innermost last.
_restart_at = math.inf  # From this `time.monotonic()` on, `progress` restarts the timer.


@contextlib.contextmanager
def armed(timeout: Timeout | None) -> Iterator[None]:
    """Dump all stacks if the block goes too long without calling `progress`.

    None turns the timer off for the block.
    """
    if timeout is None and not _timeouts:
        yield  # If the timer is running, someone else has set it. Leave it alone.
        return
    block = object()
    _timeouts[block] = timeout
    try:
        _restart_timer()
        yield
    finally:
        if block in _timeouts:  # In a forked child, they have been cleared.
            del _timeouts[block]
            _restart_timer()


def progress(state: object = None, metrics: object = None) -> None:
    """Tell the timer that work goes on. The unused arguments let it be an `on_step` callback."""
    if time.monotonic() >= _restart_at:
        _restart_timer()


def _restart_timer() -> None:
    global _restart_at
    timeout = next(reversed(_timeouts.values()), None)
    if timeout is None:
        _restart_at = math.inf
        faulthandler.cancel_dump_traceback_later()
        return
    seconds, exit = timeout
    # Setting the timer is too slow to do at every step. So it is set `slack` seconds too long, and
    # is restarted at most once in that time.
    slack = min(seconds / 10, 1.0)
    _restart_at = time.monotonic() + slack
    faulthandler.dump_traceback_later(seconds + slack, file=_STDERR_DESCRIPTOR, exit=exit)


def _cancel_before_fork() -> None:
    """A child does not inherit the timer's thread. To set its own, it would wait for that one."""
    if _timeouts:
        faulthandler.cancel_dump_traceback_later()


def _restart_after_fork() -> None:
    if _timeouts:
        _restart_timer()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_cancel_before_fork,
        after_in_parent=_restart_after_fork,
        after_in_child=_timeouts.clear,
    )
