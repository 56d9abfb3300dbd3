"""Laws of one pass over the tree, and of the stop that follows it."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Clock, NoLength, fired, noting, run

import fnhooks as fh


def asking(kind, number):
    def hook(state, step):
        if kind == "pause":
            return state.pause(f"pause {number}"), True
        return state.evolve(stop_reason=f"end {number}"), kind == "end"

    return hook


@given(st.lists(st.sampled_from(["pause", "end", "nothing"]), max_size=5), st.integers(1, 2))
def test_the_first_end_wins_and_then_a_limit_and_then_the_first_pause(kinds, max_steps):
    state = run(fh.chain(*(asking(kind, n) for n, kind in enumerate(kinds))), max_steps)
    if "end" in kinds:
        expected = f"end {kinds.index('end')}"
    elif "pause" in kinds and max_steps > 1:
        expected = f"pause {kinds.index('pause')}"
    else:
        expected = f"reached max_steps={max_steps}"
    assert (state.stop_reason, state.paused) == (expected, expected.startswith("pause"))


@given(st.integers(1, 9), st.integers(0, 9))
def test_a_timer_counts_from_the_end_of_the_work_that_its_hooks_deferred(period, deferred):
    clock, seen = Clock(), []

    @fh.managed
    def slow(scope):
        yield fh.tap(lambda *_: scope.defer(lambda state: clock.takes(deferred)(state, None)))

    run(fh.every_seconds(period)(slow, noting(seen)), 20, step=clock.takes(1), clock=clock)
    assert seen == list(range(period, 21, period))


def test_no_epoch_has_ended_at_the_start():
    assert fired(fh.at_start & fh.every_epoch(), 3) == []
    assert fired(fh.at_start & ~fh.every_epoch(), 3) == [0]


@given(st.integers(1002, 10**9), st.integers(-2, 2))
def test_a_count_that_crosses_a_long_gap_fires_just_if_it_reaches_a_member(gap, beyond):
    count = fh.count("n", lambda batch: gap + beyond)
    assert fired(fh.on(~fh.Between(1, gap), of="n"), 1, count) == ([1] if beyond > 0 else [])
    assert list((~fh.Between(1, gap)).steps(gap + 2)) == [gap + 1, gap + 2]


@pytest.mark.parametrize("fields", [{"timing": (1, 2)}, {"best": {"loss": (1,)}}])
def test_a_tuple_of_another_length_is_refused_by_its_field(fields):
    with pytest.raises(TypeError, match=f"{next(iter(fields))}.* must be a"):
        fh.State(**fields)


def test_a_negated_epoch_trigger_knows_the_ends_of_data_without_a_length():
    assert fired(~fh.every_epoch(), 6, data=NoLength("abc")) == [1, 2, 4, 5]


def test_a_frozen_exception_rises_and_everything_is_closed():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def step(state, batch):
        raise Frozen

    with pytest.raises(Frozen):
        run(fh.chain(), 1, step=step)
    assert fh.Scope.current() is None


@given(st.integers(2, 5))
def test_a_trigger_that_observes_sees_every_step_under_one_that_skips_some(period):
    losses = [1.0, 1.1] * 20 + [1e6] * period
    seen = []
    hook = fh.every(1)(fh.between(41)(fh.on_spike()(noting(seen))))
    run(hook, len(losses), losses, lambda state, loss: loss)
    assert seen == [41]


def test_a_hook_with_a_key_that_a_managed_one_yields_claims_that_key():
    @fh.managed
    def outer(scope):
        yield fh.declare(lambda state, step: (state, False), key="k")

    with pytest.raises(ValueError, match="both use 'k'"):
        run(fh.chain(outer, fh.declare(lambda state, step: (state, False), key="k")), 1)
