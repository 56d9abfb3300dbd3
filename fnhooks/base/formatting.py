"""Numbers and times, as people would say them."""

from __future__ import annotations

import math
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
