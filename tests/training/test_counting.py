"""Triggers that go by a count of tokens or samples."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Clock, fired, idle, new_state, noting, pause_at, rows_in, run
from torch.utils.data import DataLoader

import fnhooks as fh
from fnhooks.testing import schedules

COUNT = fh.count("n", lambda batch: batch)


def steps_of(trigger, sizes, **options):
    return fired(trigger, None, COUNT, data=sizes, **options)


@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        (fh.every(10, of="n"), [2, 4, 6]),
        (fh.at([0, 4, 11, 39], of="n"), [0, 1, 4]),
        (fh.between(10, 45, of="n"), [2, 3, 4, 5]),
        (fh.between(0, 9, of="n"), [1]),
        (fh.on(fh.Logarithmic(4, 64), of="n"), [1, 2, 4]),
        (fh.every(10, of="n") & ~fh.at(4) | fh.at(1), [1, 2, 6]),
        (fh.at_end & fh.every(25, of="n"), [6]),
    ],
)
def test_triggers_fire_where_the_total_passes(trigger, expected):
    assert steps_of(trigger, [4, 6, 0, 35, 0, 5]) == expected  # Totals: 4, 10, 10, 45, 45, 50.


@given(schedules(), st.lists(st.integers(0, 20), min_size=1, max_size=12), st.integers(1, 3))
def test_any_schedule_agrees_with_a_plain_loop(schedule, sizes, accumulate):
    totals = [
        0,
        *itertools.accumulate(
            sum(sizes[i : i + accumulate]) for i in range(0, len(sizes), accumulate)
        ),
    ]
    spans = enumerate(itertools.pairwise(totals), 1)
    expected = [step for step, (a, b) in spans if any(n in schedule for n in range(a + 1, b + 1))]
    assert steps_of(fh.on(schedule, of="n"), sizes, accumulate=accumulate) == expected


def test_the_total_is_exact_and_a_huge_jump_is_not_searched():
    sizes, gap = [2**60, torch.tensor(1), 2**60], ~fh.Between(1, 2**61) | fh.Every(2) & ~fh.Every(2)
    assert steps_of(fh.on(gap, of="n"), sizes) == [3]
    fh.fit(fh.State(), sizes, idle, fh.chain(fh.at_end(fh.log(fh.jsonl("log"))), COUNT))
    assert rows_in("log")[0]["n"] == 2**61 + 1
    never = type("Never", (fh.Schedule,), {"__contains__": lambda self, step: False})()
    with pytest.raises(ValueError, match="next_check"):
        steps_of(fh.on(never, of="n"), sizes)


def test_it_survives_a_resume_with_another_batch_size():
    def attempt(size, *hooks):
        marks = fh.every(30, of="samples")(noting(seen, lambda state: state.metrics["samples"]))
        hook = fh.chain(marks, fh.count("samples", len), fh.checkpoint("a"), *hooks)
        return fh.fit(fh.State(), DataLoader(range(100), size), idle, hook, resume="a")

    seen = []
    attempt(4, pause_at(10))
    assert attempt(7).metrics["samples"] == 100 and seen == [32, 61, 96]


def test_a_rate_function_reads_it_from_the_first_step():
    rate = fh.lr_schedule(lambda state, step: 1 + state.metrics["n"])
    hook = fh.chain(rate, noting(seen := [], lambda state: state.metrics["lr"]), COUNT)
    fh.fit(new_state(), [3, 6, 1], idle, hook)
    assert seen == pytest.approx([0.05, 0.2, 0.5])


def test_throughput_goes_by_it():
    clock, hook = Clock(), fh.chain(fh.every(2)(fh.throughput(of="n"), fh.throughput()), COUNT)
    state = run(hook, 4, [1, 1, 10, 30], clock.takes(2), clock=clock)
    assert state.metrics == {"n": 42, "n_per_second": 10, "steps_per_second": 0.5}


@pytest.mark.parametrize("hook", [fh.at(9)(fh.every(5, of="m")(fh.eta())), fh.throughput(of="m")])
def test_a_name_that_nothing_counts_is_an_error_at_the_start(hook):
    with pytest.raises(ValueError, match=r"nothing counts 'm'.*count\('m', fn\)"):
        run(fh.chain(COUNT, hook), 1, step=lambda state, batch: 1 / 0)


def test_mistakes_are_named_and_previews_say_what_they_depend_on():
    with pytest.raises(ValueError, match=r"fn\(batch\) must be a whole number.*0\.5"):
        run(COUNT, 1, [0.5])
    hook = (fh.every(1e6, of="n") | fh.between(0, of="n"))(fh.eta())
    assert repr(hook) == "(every(1000000, of='n') | between(0, of='n'))(eta())"
    assert fh.preview(hook, 9).rows[0].depends_on == "the count of n"
