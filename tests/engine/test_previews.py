import contextlib
import functools
import operator
import os

from hypothesis import given
from hypothesis import strategies as st
from support import fired, noting

import fnhooks as fh
from fnhooks.testing import schedules, triggers


def row(trigger, steps, **options):
    return fh.preview(trigger(noting([])), steps, **options).rows[0]


@given(st.lists(triggers(30), max_size=3), st.integers(1, 24), st.booleans())
def test_preview_agrees_with_what_fit_does(nested, steps, epochs_known):
    def trigger(hook):
        for one in nested:
            with contextlib.suppress(ValueError):
                hook = one(hook)
        return hook

    real = fired(trigger, steps, data=range(4))
    found = row(trigger, steps, steps_per_epoch=4 if epochs_known else None)
    if found.count is None:
        assert found.depends_on and ("when" in found.trigger or not epochs_known)
        assert found.first in (None, *real[:1])
    else:
        assert found[2:5] == (len(real), min(real, default=None), max(real, default=None))
    for column, mark in enumerate(found.timeline):
        span = range(steps * column // 24 + 1 if column else 0, steps * (column + 1) // 24 + 1)
        assert mark in ("?", "|" if set(span) & set(real) else ".")


@given(schedules(200), st.integers(1, 500))
def test_counting_agrees_with_listing(schedule, until):
    steps = list(schedule.steps(until))
    expected = (len(steps), min(steps, default=None), max(steps, default=None))
    assert row(fh.on(schedule), until)[2:5] == expected


@given(*[st.integers(1, 12)] * 4)
def test_two_ranges_are_counted_where_they_meet(a, b, m, n):
    both = fh.At(range(a, 200, m)) & fh.At(range(b, 200, n))
    assert row(fh.on(both), 200).count == len(set(range(a, 200, m)) & set(range(b, 200, n)))


def test_a_billion_steps_are_counted_and_not_visited():
    trigger = (fh.every(2) | fh.every(3) | fh.every(1_000_003)) & ~fh.between(1, 6)
    multiples = sum(1 for k in range(1, 1000) if k % 2 and k % 3)
    assert row(trigger, 10**9)[2:5] == (666_666_667 + multiples - 4, 8, 10**9)


def test_thousands_of_listed_steps_preview():
    trigger = functools.reduce(operator.or_, map(fh.at, range(1, 3000)), fh.every(5000))
    assert row(trigger, 10**9).count == 2999 + 200_000


def test_a_schedule_without_hints_is_not_guessed_beyond_what_was_asked():
    class Late(fh.Schedule):
        def __contains__(self, step):
            return step in (7, 10**8)

    assert row(fh.on(Late()), 1000).count == 1
    found = row(fh.on(Late()), 10**9)
    assert (found.count, found.first, found.timeline[:2]) == (None, 7, "|?")


def test_the_table_marks_what_never_fires_and_what_cannot_be_known():
    def boom(state, step):
        raise AssertionError

    hook = fh.chain(
        fh.at(5000)(fh.checkpoint("a")),
        (fh.when(boom) & fh.between(500))(boom),
        fh.every_seconds(5)(fh.log(fh.jsonl("a/log"))),
        fh.at_end(boom),
    )
    lines = str(fh.preview(hook, 1000)).splitlines()
    assert "NEVER" in lines[1] and lines[4].split()[2:5] == ["1", "1,000", "1,000"]
    assert lines[2].endswith("...........?????????????  depends on the state")
    assert lines[3].endswith("depends on the clock") and os.listdir() == []
