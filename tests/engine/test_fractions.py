"""Triggers by a share of the run or of an epoch."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import NoLength, fired, idle, noting, pause_at

import fnhooks as fh

shares = st.fractions(0, 1, max_denominator=100).filter(bool)


@given(shares, shares, st.integers(1, 120), st.sampled_from([float, Fraction]))
def test_a_share_fires_at_the_step_that_reaches_or_passes_it_as_the_preview_says(a, b, steps, kind):
    a, b = sorted([a, b])
    first, last = math.ceil(a * steps), math.ceil(b * steps)
    multiples = {math.ceil(k * a * steps) for k in range(1, int(1 / a) + 1)}
    for trigger, expected in [
        (fh.every(kind(a), of="run"), sorted(multiples)),
        (fh.at([0, kind(b), kind(a)], of="run"), sorted({0, first, last})),
        (fh.between(kind(a), kind(b), of="run"), list(range(first, last + 1))),
        (fh.between(kind(a), of="run"), list(range(first, steps + 1))),
    ]:
        assert fired(pickle.loads(pickle.dumps(trigger)), steps) == expected
        (row,) = fh.preview(trigger(fh.eta()), steps).rows
        assert (row.count, row.first, row.last) == (len(expected), expected[0], expected[-1])


def test_floating_point_moves_no_step():
    assert fired(fh.at([0.07, 0.1 * 3, np.float32(0.6)], of="run"), 100) == [7, 30, 60]
    assert fh.preview(fh.at(0.1234567, of="run")(fh.eta()), 10**7).rows[0].first == 1234567


@pytest.mark.parametrize(("n", "steps"), [(0.5, [12, 23, 35, 46]), (1.5, [35]), (2.0, [46])])
def test_a_share_of_an_epoch_also_across_a_resume(n, steps):
    options = {"data": range(23), "resume": "a"}
    before = fired(fh.every_epoch(n), 46, fh.checkpoint("a"), pause_at(12), **options)
    assert before + fired(fh.every_epoch(n), 46, **options) == steps
    (row,) = fh.preview(fh.every_epoch(n)(fh.eta()), 46, steps_per_epoch=23).rows
    assert (row.count, row.first) == (len(steps), steps[0])


def test_the_length_may_come_from_the_data():
    with fh.running(fh.State(), fh.every(0.5, of="run")(noting(seen := []))) as own:
        for _ in own.batches(range(6)):
            own.step()
    assert seen == [3, 6]


@pytest.mark.parametrize("trigger", [fh.every_epoch(0.5), fh.at(0.5, of="run"), fh.at(1, of="run")])
def test_an_unknown_length_is_an_error_at_the_start(trigger):
    with pytest.raises(ValueError, match=r"needs .* length"):
        fh.fit(fh.State(), data := NoLength(range(9)), idle, trigger(fh.eta()))
    assert not data.fetched


@pytest.mark.parametrize(
    "build",
    [
        lambda: fh.every(0, of="run"),
        lambda: fh.every(1.5, of="run"),
        lambda: fh.at([0.5, 10], of="run"),
        lambda: fh.between(0.6, 0.5, of="run"),
        lambda: fh.every_epoch(-0.5),
        lambda: fh.every(0.5),
    ],
)
def test_what_is_no_share_is_refused(build):
    with pytest.raises(ValueError, match="must be"):
        build()
