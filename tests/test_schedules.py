import functools
import itertools
import operator

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given

from fnhooks import At, Between, Every, Logarithmic
from fnhooks.testing import schedules, steps

UNTIL = 150
ALL = set(range(1, UNTIL + 1))


def members(schedule):
    return {step for step in range(-3, UNTIL + 1) if step in schedule}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Every(50), [50, 100, 150]),
        (At(5), [5]),
        (At([9, 2, 9]), [2, 9]),
        (At(range(30, 0, -10)), [10, 20, 30]),
        (At([]), []),
        (Between(148), [148, 149, 150]),
        (Between(2, 2), [2]),
        (Logarithmic(4, 32), [4, 8, 16, 32, 64, 96, 128]),
        (Logarithmic(5, 40, 3), [5, 10, 15, 30, 80, 120]),
    ],
)
def test_built_in_schedules_hold_the_documented_steps(schedule, expected):
    assert list(schedule.steps(UNTIL)) == sorted(members(schedule)) == expected


@given(schedules(), schedules())
def test_the_operators_are_those_of_sets(a, b):
    assert members(a | b) == members(a) | members(b)
    assert members(a & b) == members(a) & members(b)
    assert members(~a) == ALL - members(a)


@given(schedules())
def test_skipping_by_hints_finds_every_member(schedule):
    assert list(schedule.steps(UNTIL)) == sorted(members(schedule))


@given(steps(), steps(20), steps(5000), steps(4))
def test_logarithmic_follows_its_definition(step, start, more, factor):
    factor, cap = factor + 1, start + more
    powers = [start * factor**k for k in range(40) if start * factor**k <= step]
    expected = bool(powers) and step % min(powers[-1], cap) == 0
    assert (step in Logarithmic(start, cap, factor)) == expected


def test_an_empty_intersection_is_not_searched_without_a_bound():
    never = Every(2) & ~Every(2)
    assert never.next_check(10) == 12
    assert list(never.steps(1000)) == []


def test_a_range_is_never_expanded():
    schedule = At(range(10, 10**30, 10))
    assert 10**29 in schedule
    assert schedule.next_check(10**29) == 10**29 + 10


@pytest.mark.parametrize("n", [1e3, np.int64(1000), torch.tensor(1000), np.array(1000)])
def test_whole_numbers_are_taken_as_people_type_them(n):
    assert Every(n) == Every(1000) and type(Every(n).n) is int
    assert At(n) == At([n]) == At(1000)


def test_arrays_and_tensors_list_steps():
    assert At(np.array([3, 1])) == At(torch.tensor([1, 3])) == At({1, 3})


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Every(0), ValueError, "n must be at least 1, got 0"),
        (lambda: Every(2.5), ValueError, "whole number.*2.5"),
        (lambda: Every(float("inf")), ValueError, "whole number"),
        (lambda: Every(True), TypeError, "got True"),
        (lambda: Every(torch.tensor(True)), TypeError, "whole number"),
        (lambda: Every("5"), TypeError, "got '5'"),
        (lambda: At([0]), ValueError, "at least 1"),
        (lambda: At("12"), TypeError, "got '12'"),
        (lambda: At(itertools.count(1)), ValueError, "at most 1,000,000"),
        (lambda: Between(5, 4), ValueError, "last must be at least 5, got 4"),
        (lambda: Logarithmic(8, 4), ValueError, "max_interval"),
        (lambda: Logarithmic(factor=1), ValueError, "factor"),
    ],
)
def test_bad_numbers_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_schedules_are_frozen_values():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        Every(2).n = 3
    assert repr(~Every(2) & (At(1) | Between(3))) == "(~Every(2) & (At(1) | Between(3)))"
    assert len({Every(2) | At(1), Every(2) | At(1)}) == 1


def test_thousands_of_schedules_fold():
    folded = functools.reduce(operator.or_, (At(2 * n) for n in range(1, 10_001)))
    assert list(folded.steps(7)) == [2, 4, 6]
