"""Format numbers, durations, tables and progress bars for people to read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

_UNITS = (("d", 24 * 3600), ("h", 3600), ("m", 60), ("s", 1))  # Each with its seconds.


def format_metric(name: str, value: Any) -> str:
    """Format a metric as `name=value`. A name that ends in `_seconds` is shown as a duration.

    >>> format_metric("loss", 0.123456), format_metric("eta_seconds", 200)
    ('loss=0.1235', 'eta=3m 20s')
    """
    if isinstance(value, int | float) and name.endswith("_seconds"):
        return f"{name.removesuffix('_seconds')}={format_duration(value)}"
    if isinstance(value, float):
        return f"{name}={format_number(value)}"
    return f"{name}={value!r}"


def format_number(value: Any) -> Any:
    """Format a float with at least four significant digits. Other values are returned unchanged."""
    if not isinstance(value, float):
        return value
    if 1e4 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def format_duration(seconds: float) -> str:
    """Format a duration in its two largest units.

    >>> [format_duration(seconds) for seconds in (0.25, 59.7, 200, 7300, 200_000, math.inf)]
    ['0.25s', '1m 00s', '3m 20s', '2h 01m', '2d 07h', 'inf']
    """
    if not math.isfinite(seconds):
        return str(seconds)
    for (unit, length), (next_unit, next_length) in itertools.pairwise(_UNITS):
        count, rest = divmod(round(seconds), length)
        if count > 0:
            return f"{count}{unit} {rest // next_length:02d}{next_unit}"
    return f"{seconds:.2g}s"


def format_table(rows: Sequence[Sequence[str]], align: str = "") -> str:
    """Lay out rows of text in columns, two spaces apart.

    `align` has a `<` (left) or a `>` (right) for each column. The default is all left.

    >>> print(format_table([("name", "steps"), ("baseline", "20")], align="<>"))
    name      steps
    baseline     20
    """
    columns = zip(*rows, strict=True)
    widths = [max(len(cell) for cell in column) for column in columns]
    align = align or "<" * len(widths)
    lines = []
    for row in rows:
        cells = [
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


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
