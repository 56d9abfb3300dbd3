"""Running through the batches that a resumed epoch has finished."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fnhooks.base import alarm, ranks, rng
from fnhooks.base.bars import bar_class
from fnhooks.data.doubts import batch_digest


class Replay(NamedTuple):
    first: int  # The first batch's digest.
    after_first: dict[str, Any]  # The states of the global generators.
    after_last: dict[str, Any]


class _Stderr:
    """A full disk or a closed pipe must not end the run."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def discard(items: Iterator[Any], count: int, visibly: bool) -> Replay | None:
    """Returns None if there was nothing to discard."""
    # Not `islice`: it would call `iter` again, at which a hand-written iterator may start anew.
    done: Iterable[Any] = map(next, itertools.repeat(items, count))
    if visibly and ranks.is_main():
        done = bar_class()(
            done, "fnhooks: replaying finished batches", count, mininterval=1, file=_Stderr()
        )
    first = None
    for batch in done:
        first = first or (batch_digest(batch), rng.capture())
        alarm.progress()
    return Replay(*first, rng.capture()) if first else None
