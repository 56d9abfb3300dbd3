"""A gallery of broken schedules and hooks, each of which must be caught."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import find
from hypothesis import strategies as st
from support import echo, new_state, noting, run

import fnhooks as fh
from fnhooks import online
from fnhooks.testing import check_hook, check_schedule, metric_curves, replay, schedules


def schedule(contains, next_check=None, **methods):
    methods["__contains__"] = lambda self, step: contains(step)
    if next_check:
        methods["next_check"] = lambda self, step: next_check(step)
    return type("Broken", (fh.Schedule,), methods)()


class Doubling(fh.Schedule):
    """Right when asked from step 1 on, and wrong after a resume."""

    def __init__(self):
        self.interval = 4

    def __contains__(self, step):
        if step < 1 or step % self.interval:
            return False
        self.interval *= 2
        return True


def tens(step):
    return step >= 1 and step % 10 == 0


def square(step):
    return step >= 1 and math.isqrt(step) ** 2 == step


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Doubling(), "any order of asking, at step 4.*resume"),
        (schedule(lambda step: step % 10 == 0), "below 1.*at step 0"),
        (schedule(lambda step: step >= 1 and step % 2), r"real bool, at step 1.*bool\("),
        (schedule(lambda step: np.int64(step) > 0), "real bool"),
        (schedule(lambda step: math.log2(step) % 1 == 0), "at step 0.*raised ValueError"),
        (schedule(tens, lambda step: -(-step // 10) * 10), "moves forward, at step 0"),
        (schedule(tens, lambda step: step + 10), "jumps over a member, at step 10"),
        (schedule(tens, lambda step: step + 1 + (step == 9999)), "jumps.*at step 10000"),
        (schedule(tens, lambda step: step + 1 if step < 10**6 else None), "jumps.*at step 1000010"),
        (
            schedule(square, lambda step: (math.isqrt(step) + 1) ** 2 + (step >= 10**6)),
            "jumps.*at step 1002001",
        ),
        (schedule(tens, steps=lambda self, until: range(10, until, 10)), r"\.steps.*step 70000"),
        (schedule(tens, __invert__=lambda self: self), "~ agrees.*at step 1"),
        (
            st.integers(1, 50).map(
                lambda n: schedule(lambda s: s >= 1 and s % n == 0, lambda s: s + n)
            ),
            "jumps.*at step 2",
        ),
    ],
)
def test_a_broken_schedule_is_caught(broken, message):
    with pytest.raises(AssertionError, match=message):
        check_schedule(broken)


@pytest.mark.parametrize(
    "sound",
    [
        fh.Every(7),
        fh.At([1, 10_000, 10**9]),
        fh.At(range(5, 10**20, 1000)),
        fh.Between(9_999, 20_000),
        fh.Logarithmic(),
        fh.Every(2) & ~fh.Every(2),
        schedule(lambda step: False),
        schedules(),
    ],
)
def test_sound_schedules_pass(sound):
    check_schedule(sound)


def closure_counter():
    calls = itertools.count(1)
    return lambda state, step: (state, next(calls) == 20)


class BestOnSelf:
    best = math.inf

    def __call__(self, state, step):
        self.best = min(self.best, state.metrics["loss"])
        return state.record({"lowest": self.best}), False


def writes(state, step):
    state.memory["n"] = step
    return state, False


def in_place(state, step):
    return state.remember("total", state.memory.get("total", torch.zeros(1)).add_(1)), False


@pytest.mark.parametrize(
    ("make_hook", "message"),
    [
        (
            closure_counter,
            r"cut after step 1, it differs at step 20, first in its stop.*state\.remember",
        ),
        (BestOnSelf, "resumed run decides the same.*lowest"),
        (lambda: writes, r"old state is left alone.*state\.remember"),
        (lambda: in_place, "changed a value in place"),
        (lambda: lambda state, step: state, r"returns \(state, stop\)"),
        (
            lambda: lambda state, step: (state.remember("k", object()), False),
            r"saved.*memory\['k'\]",
        ),
    ],
)
def test_a_broken_hook_is_caught(make_hook, message):
    with pytest.raises(AssertionError, match=message):
        check_hook(make_hook)


@pytest.mark.parametrize(
    "metrics", [[{"m": 1}] * 25, {"m": [1] * 25}, st.just({"m": [1] * 25}), "m"]
)
def test_metrics_can_be_given_in_several_ways(metrics):
    with pytest.raises(AssertionError, match="'m': 1"):
        check_hook(closure_counter, metrics=metrics)


@pytest.mark.parametrize(
    "make_hook",
    [
        lambda: fh.early_stop("loss", mode="min", patience=3, min_delta=0.1, relative=True),
        fh.fail_on_nan,
        lambda: fh.every(2)(fh.track_best("loss", mode="max"), fh.throughput(), fh.eta()),
        lambda: fh.every_seconds(2.5)(fh.early_stop("loss", mode="max", patience=2)),
        lambda: fh.chain(
            online.detect_shift("loss", window=2, threshold=0.1),
            online.adapt(source_level=0, far_level=2, base_steps=4, lr=0.1),
        ),
    ],
)
def test_the_judging_hooks_pass(make_hook):
    check_hook(make_hook, steps=12)


def test_hooks_that_need_a_model_or_finite_values_pass():
    def make_hook():
        return fh.chain(fh.evaluate(lambda model: model[0].bias.sum()), fh.fail_on_nan())

    finite = st.fixed_dictionaries({"loss": metric_curves(2, 5, allow_nan=False)})
    check_hook(make_hook, metrics=finite, make_state=new_state)


def test_curves_hold_ties_and_nan():
    assert find(metric_curves(), lambda c: any(map(math.isnan, c)) and c[0] == c[-1] != 1)


def test_replay_says_which_hook_ran_when():
    hook = fh.chain(fh.every_epoch()(fh.eta()), fh.every_seconds(30)(fh.throughput()))
    state, ran = replay(hook, [{}] * 7, steps_per_epoch=2, step_seconds=10)
    assert ran == {"eta()": [2, 4, 6], "throughput()": [3, 6]} and state.timing.elapsed == 70


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_replay_of_a_log_stops_where_the_run_would_have(encoding):
    losses = iter([5, 4, math.nan, 4, 6, 3])
    evaluation = fh.every(20)(fh.evaluate(lambda model: next(losses)))
    run(fh.chain(evaluation, fh.every(5)(fh.log(fh.jsonl("log")))), 120, range(30), echo)
    Path("log").write_text(Path("log").read_text(), encoding, newline="\r\n")
    hook = fh.early_stop("val/loss", mode="min", patience=3)
    assert replay(fh.chain(hook, fh.every_epoch()(noting(epochs := []))), "log").state.step == 100
    assert epochs == [30, 60, 90]
    with pytest.raises(KeyError, match="val/los"):
        replay(fh.early_stop("val/los", mode="min", patience=3), "log")


def test_a_hook_that_pauses_by_a_count_of_its_own_is_caught():
    def make_hook():
        calls = itertools.count(1)
        return lambda state, step: (
            (state.pause("why"), True) if next(calls) == 5 else (state, False)
        )

    with pytest.raises(AssertionError, match="step 5, first in its pause"):
        check_hook(make_hook, steps=8)
