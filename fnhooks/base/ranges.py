"""Sets of integers as signed sums of ranges, which can be counted without visiting them.

The complement of `a` is `all - a`, and two ranges meet in a range.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

MOST_TERMS = 20_000

Terms: TypeAlias = Counter[range]


class TooIrregular(Exception):
    pass


def count(terms: Terms, last: int) -> int:
    """How many members are at most `last`. It is arithmetic, since `len` overflows."""
    return sum(
        sign * max(0, -((r.start - min(r.stop, last + 1)) // r.step)) for r, sign in terms.items()
    )


def first_with(test: Callable[[int], bool], low: int, high: int) -> int:
    """The lowest number from `low` to `high` that passes a test which all later ones pass too."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if test(middle) else (middle + 1, high)
    return low


def minus(a: Terms, b: Terms) -> Terms:
    result = a.copy()
    result.subtract(b)
    return result


def product(a: Terms, b: Terms) -> Terms:
    if len(a) * len(b) > 10 * MOST_TERMS:
        raise TooIrregular
    result: Terms = Counter()
    for (x, x_sign), (y, y_sign) in itertools.product(a.items(), b.items()):
        if common := _common(x, y):
            result[common] += x_sign * y_sign
    result = Counter({common: sign for common, sign in result.items() if sign})
    if len(result) > MOST_TERMS:
        raise TooIrregular
    return result


def _common(a: range, b: range) -> range:
    """The members of both, by the Chinese remainder theorem."""
    divisor, period = math.gcd(a.step, b.step), math.lcm(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    turns = (b.start - a.start) // divisor * pow(a.step // divisor, -1, b.step // divisor)
    low = max(a.start, b.start)
    return range(low + (a.start + turns * a.step - low) % period, min(a.stop, b.stop), period)
