"""Format numbers, durations and tables for people to read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any


def show(name: str, value: Any) -> str:
    """`name=value` for people, with a time as they would say it."""
    if isinstance(value, int | float) and name.endswith("_seconds"):
        return f"{name.removesuffix('_seconds')}={show_seconds(value)}"
    return f"{name}={show_number(value) if isinstance(value, float) else repr(value)}"


def show_number(value: Any) -> Any:
    """A float to four digits or more. Any other value stays as it is."""
    if not isinstance(value, float):
        return value
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def show_seconds(seconds: float) -> str:
    """
    >>> [show_seconds(seconds) for seconds in (0.25, 59.7, 200, 7300, 200_000, math.inf)]
    ['0.25s', '1m 00s', '3m 20s', '2h 01m', '2d 07h', 'inf']
    """
    if not math.isfinite(seconds):
        return str(seconds)
    whole = round(seconds)
    for unit, size, part, part_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60)):
        if whole >= size:
            return f"{whole // size}{unit} {whole % size // part_size:02d}{part}"
    return f"{whole // 60}m {whole % 60:02d}s" if whole >= 60 else f"{seconds:.2g}s"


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


def clipped(text: str, width: int) -> str:
    """Shorten `text` to at most `width` characters. Three dots show that it was cut."""
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."
