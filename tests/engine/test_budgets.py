"""`max_counts`: a budget is a limit, and all that shows a run's progress follows it."""

import json
from pathlib import Path

import pytest
from support import Clock, assert_same_run, idle, mse, new_state, noting, pause_at, shuffled

import fnhooks as fh
from fnhooks.__main__ import main

TOKENS = fh.count("tokens", lambda batch: batch)


def spend(budget, *hooks, data=(10, 30), step=idle, **options):
    hook = fh.chain(*hooks, TOKENS)
    return fh.fit(fh.State(), data, step, hook, max_counts={"tokens": budget}, **options)


@pytest.mark.parametrize(
    ("budget", "limits", "step", "reason"),
    [
        (80, {}, 4, "max_counts={'tokens': 80}"),
        (81, {}, 5, "max_counts={'tokens': 81}"),
        (0, {}, 0, "max_counts={'tokens': 0}"),
        (1e3, {"max_steps": 3}, 3, "max_steps=3"),
        (1e3, {"max_epochs": 2}, 4, "max_epochs=2"),
    ],
)
def test_the_first_limit_ends_the_run_over_as_many_epochs_as_it_takes(budget, limits, step, reason):
    state = spend(budget, **limits)
    assert (state.step, state.stop_reason, state.progress) == (step, f"reached {reason}", 1)


def test_your_own_loop_takes_a_budget_too():
    with fh.running(fh.State(), TOKENS, max_counts={"tokens": 100}) as run:
        for _ in run.batches([10, 30]):
            run.step()
    assert (run.state.step, run.state.epoch) == (6, 3)


def test_a_raised_budget_goes_on_and_the_same_one_says_why_not(caplog):
    assert spend(50, fh.checkpoint("a"), resume="a").step == 3
    assert spend(50, fh.checkpoint("a"), resume="a").step == 3 and "raise the limit" in caplog.text
    assert spend(100, fh.checkpoint("a"), resume="a").metrics["tokens"] == 120


def test_progress_is_the_furthest_along_of_the_limits():
    spend(100, noting(seen := [], lambda state: state.progress), max_steps=5)
    assert seen == [0.2, 0.4, 0.6, 0.8, 1]
    spend(100, noting(seen := [], lambda state: state.progress), max_steps=500)
    assert seen == [0.1, 0.4, 0.5, 0.8, 0.9, 1]


@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        (fh.every(0.25, of="run"), [2, 3, 4, 6]),
        (fh.every(1, of="run"), [6]),
        (fh.at([0, 0.1, 0.85], of="run"), [0, 1, 5]),
        (fh.between(0.4, 0.6, of="run"), [2, 3, 4]),
        (fh.between(0, 0.1, of="run"), [1]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("limits", [{}, {"max_epochs": 100}])
def test_fractions_of_the_run_follow_the_budget(trigger, steps, limits):
    spend(100, trigger(noting(seen := [])), **limits)
    assert seen == steps


def test_the_bar_the_eta_and_the_table_follow_the_budget(capsys):
    clock, etas = Clock(), []
    hooks = fh.eta(), noting(etas, lambda state: state.metrics["eta_seconds"]), fh.progress_bar()
    saving = fh.run_record("a"), fh.checkpoint("b"), pause_at(2)
    options = {"data": [10], "step": clock.takes(1), "clock": clock, "max_epochs": 9500}
    spend(290, *hooks, *saving, **options)
    assert etas == [28, 27] and " 2/29 " in capsys.readouterr().err
    assert json.loads(Path("a/run.json").read_text())["expected_steps"] == 29
    main(["a", "b"])
    assert capsys.readouterr().out.count(" 2/29 ") == 2


@pytest.mark.parametrize("cut", [1, 4, 5])
def test_a_run_with_a_rate_that_follows_its_budget_resumes_exactly(cut):
    def train(*hooks, **options):
        hook = fh.chain(
            fh.count("samples", lambda batch: len(batch[0])),
            fh.lr_schedule(lambda state, step: 1 - state.progress),
            fh.every(0.3, of="run")(fh.ema(0.5)),
            *hooks,
        )
        budget = {"samples": 45}
        return fh.fit(new_state(), shuffled(), fh.backprop(mse), hook, max_counts=budget, **options)

    train(fh.checkpoint("a"), pause_at(cut))
    assert_same_run(train(resume="a"), train())


@pytest.mark.parametrize(
    ("budget", "error", "words"),
    [
        ({"token": 5}, ValueError, r"nothing counts 'token'"),
        ({"tokens": -1}, ValueError, r"max_counts\['tokens'\] must be at least 0"),
        (5, TypeError, "max_counts must be a mapping"),
    ],
)
def test_a_wrong_budget_is_refused_before_the_first_step(budget, error, words):
    with pytest.raises(error, match=words):
        fh.fit(fh.State(), [1], lambda state, batch: 1 / 0, TOKENS, max_counts=budget)


def test_the_eta_of_a_count_that_began_in_mid_run_goes_by_its_own_steps():
    clock, etas = Clock(), []
    options = {"data": [4] * 999, "step": clock.takes(1), "clock": clock}
    fh.fit(fh.State(), [4] * 999, clock.takes(1), fh.checkpoint("a"), max_steps=300, clock=clock)
    hooks = fh.eta(), noting(etas, lambda state: state.metrics["eta_seconds"]), fh.checkpoint("a")
    spend(40, *hooks, pause_at(302), resume="a", **options)
    spend(40, *hooks, resume="a", **options)
    assert etas == list(range(9, -1, -1))
