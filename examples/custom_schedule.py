"""A schedule of your own, its property test, and a preview of what it will do.

Run it as a script, or with pytest.
"""

import math

import attrs
from hypothesis import strategies as st

import fnhooks as fh
from fnhooks.testing import check_schedule


@attrs.frozen
class Squares(fh.Schedule):
    """Steps scale * 1, scale * 4, scale * 9, ..."""

    scale: int

    def __contains__(self, step):
        return step >= 1 and step == self.scale * math.isqrt(step // self.scale) ** 2

    def next_check(self, step):
        return self.scale * (math.isqrt(step // self.scale) + 1) ** 2


def test_squares_keeps_the_laws():
    check_schedule(st.builds(Squares, st.integers(1, 1000)))


if __name__ == "__main__":
    test_squares_keeps_the_laws()
    print(fh.preview(fh.on(Squares(100))(fh.checkpoint("runs/a")), max_steps=100_000))
