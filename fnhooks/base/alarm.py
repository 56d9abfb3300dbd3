"""The process's one `faulthandler` timer. It needs no Python thread, so no C call can block it."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import os
import time
from collections.abc import Iterator

_STDERR = 2  # The descriptor, since `sys.stderr` may be no file.
_wanted: list[tuple[float, bool] | None] = []  # (seconds, exit). The last is in force; None is off.
_renew_at = math.inf


def _set() -> None:
    global _renew_at
    if not _wanted or _wanted[-1] is None:
        _renew_at = math.inf
        faulthandler.cancel_dump_traceback_later()
        return
    # Setting the timer is slow, so it runs a little long and is set again only that often.
    seconds, exit = _wanted[-1]
    slack = min(seconds / 10, 1.0)
    _renew_at = time.monotonic() + slack
    faulthandler.dump_traceback_later(seconds + slack, file=_STDERR, exit=exit)


def progress(state: object = None, metrics: object = None) -> None:
    """Say that work goes on. It has the shape of an `on_step` callback."""
    if time.monotonic() >= _renew_at:
        _set()


@contextlib.contextmanager
def armed(wanted: tuple[float, bool] | None) -> Iterator[None]:
    """Dump every thread's stack when the block makes no progress for so long; with None, never."""
    if wanted is None and not _wanted:  # The timer may be someone else's.
        yield
        return
    _wanted.append(wanted)
    try:
        _set()
        yield
    finally:
        if wanted in _wanted:  # Else this is a forked child.
            _wanted.remove(wanted)
            _set()


def _before_fork() -> None:
    """A child has no thread for the timer, and would wait for one for ever to set its own."""
    if _wanted:
        faulthandler.cancel_dump_traceback_later()


def _in_parent() -> None:
    if _wanted:
        _set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_in_parent, after_in_child=_wanted.clear
    )
