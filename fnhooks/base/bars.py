"""tqdm, imported when it is first used."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def bar_class() -> Any:
    """With no lock between processes: a forked one that is killed holding it hangs all others."""
    from tqdm import auto, std

    own: Any = type("tqdm", (auto.tqdm,), {})
    own.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]
    return own
