"""tqdm, imported when it is first used."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any


@functools.cache
def bar_class() -> Any:
    """With no lock between processes: a forked one that is killed holding it hangs all others."""
    from tqdm import auto, std

    own: Any = type("tqdm", (auto.tqdm,), {})
    own.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]
    return own


class _PatientStderr:
    """A full disk or a closed pipe must not end the run."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


patient_stderr = _PatientStderr()
