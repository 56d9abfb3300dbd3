"""The tqdm class for our progress bars, and a stream for them that cannot end a run."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any


@functools.cache
def tqdm_class() -> Any:
    """A subclass of tqdm that locks between threads only. The first call imports tqdm.

    By default, tqdm also locks between processes. If a forked process is killed while it holds
    that lock, all the others hang.
    """
    from tqdm import auto, std

    subclass: Any = type("tqdm", (auto.tqdm,), {})
    subclass.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]
    return subclass


class _BestEffortStderr:
    """Writes to stderr and ignores errors, since a full disk or closed pipe must not end a run."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


best_effort_stderr = _BestEffortStderr()
