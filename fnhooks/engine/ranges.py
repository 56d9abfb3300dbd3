"""Count the members of a huge set of integers without visiting them.

`preview` must say at once how often `every(2) | every(3)` fires in a billion steps. For that, a
set is written as ranges that are added or subtracted, by inclusion and exclusion:

    multiples of 2 or 3  =  range(2, n, 2) + range(3, n, 3) - range(6, n, 6)

The size of each range is simple arithmetic. The form is closed under all set operations: two
ranges intersect in a range, and the complement of `a` is `everything - a`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

MAX_TERMS = 20_000

# Each range with its coefficient: 1 if it is added once, -1 if it is subtracted once, and so on.
Terms: TypeAlias = Counter[range]


class TooIrregular(Exception):
    """The set needs too many ranges, or too many membership tests, to be worked out quickly."""


def count_up_to(terms: Terms, last: int) -> int:
    """How many members of the set are at most `last`."""
    total = 0
    for term, coefficient in terms.items():
        final = min(term.stop - 1, last)
        if final >= term.start:
            length = (final - term.start) // term.step + 1  # `len` overflows on a long range.
            total += coefficient * length
    return total


def subtract(whole: Terms, subset: Terms) -> Terms:
    """The members of `whole` that are not in `subset`."""
    result = whole.copy()
    result.subtract(subset)  # Unlike `-`, this keeps negative coefficients.
    return result


def intersect(a: Terms, b: Terms) -> Terms:
    """The members of both sets. The two sums are multiplied out, term by term."""
    if len(a) * len(b) > 10 * MAX_TERMS:
        raise TooIrregular
    products: Terms = Counter()
    for term_a, term_b in itertools.product(a.items(), b.items()):
        range_a, coefficient_a = term_a
        range_b, coefficient_b = term_b
        if common := _intersect_ranges(range_a, range_b):
            products[common] += coefficient_a * coefficient_b
    result = Counter({term: coefficient for term, coefficient in products.items() if coefficient})
    if len(result) > MAX_TERMS:
        raise TooIrregular
    return result


def _intersect_ranges(a: range, b: range) -> range:
    """The members of both ranges, by the Chinese remainder theorem."""
    gcd = math.gcd(a.step, b.step)
    offset = b.start - a.start
    if offset % gcd:
        return range(0)
    # Solve `a.start + k * a.step == b.start` modulo `b.step`, which gives one point on both grids.
    k = offset // gcd * pow(a.step // gcd, -1, b.step // gcd)
    on_both_grids = a.start + k * a.step
    period = math.lcm(a.step, b.step)
    start = max(a.start, b.start)
    first = start + (on_both_grids - start) % period
    return range(first, min(a.stop, b.stop), period)


def first_true(predicate: Callable[[int], bool], low: int, high: int) -> int:
    """Bisect for the lowest number from `low` on that passes `predicate`, or else return `high`.

    All numbers after one that passes must pass too. Unlike in `bisect`, they may exceed 64 bits.
    """
    while low < high:
        middle = (low + high) // 2
        if predicate(middle):
            high = middle
        else:
            low = middle + 1
    return low
