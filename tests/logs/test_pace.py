import json
import os

import pytest
import torch
from support import Clock, NoLength, noting, pause_at, run

import fnhooks as fh


def timed(hook, steps, seconds=2, clock=None, **options):
    clock = clock or Clock()
    return run(hook, steps, step=clock.takes(seconds), clock=clock, **options)


@pytest.mark.parametrize("trigger", [fh.every(1), fh.every(7), fh.at(910)])
def test_speed_and_time_left_are_right_after_a_resume_under_any_trigger(trigger):
    hook = trigger(fh.throughput(samples_per_step=8), fh.eta(until=950))
    timed(fh.chain(hook, fh.at(900)(fh.checkpoint("a")), pause_at(900)), 1000)
    assert timed(fh.chain(hook, pause_at(910)), 1000, resume="a").metrics == {
        "steps_per_second": 0.5,
        "samples_per_second": 4,
        "eta_seconds": 180,
        "eta_until_seconds": 80,
    }
    final = timed(fh.eta(until=950), 1000, resume="a").metrics
    assert final["eta_seconds"] == final["eta_until_seconds"] == 0


def test_time_left_allows_for_a_rare_slow_hook():
    clock = Clock()
    hook = fh.chain(fh.eta(), fh.every(100)(fh.tap(clock.takes(100))), pause_at(501))
    assert timed(hook, 1001, 1, clock).metrics["eta_seconds"] == pytest.approx(1000, rel=0.01)


def test_the_median_ignores_a_stall_and_the_window_forgets():
    def left(**options):
        hook = fh.chain(fh.eta(**options), pause_at(100))
        return timed(hook, 200, lambda state: 101 if state.step == 0 else 1).metrics["eta_seconds"]

    assert (left(), left(average="mean"), left(average="mean", window=50)) == (100, 200, 100)


def test_time_left_comes_from_an_epoch_limit_and_is_not_guessed():
    hook = fh.chain(fh.at_start(fh.eta(), fh.throughput()), fh.eta(), pause_at(4))
    assert timed(hook, None, data=range(5), max_epochs=2).metrics == {"eta_seconds": 12}
    assert timed(hook, None, data=NoLength(range(5)), max_epochs=2).metrics == {}


def test_the_console_shows_times_as_people_say_them(capsys):
    timed(fh.chain(fh.at(100)(fh.eta(), fh.log(fh.console())), pause_at(100)), 4000)
    assert capsys.readouterr().out == "step 100  epoch 0.10  eta=2h 10m\n"


def test_a_trace_holds_its_steps_and_no_others():
    def step(state, batch):
        with torch.profiler.record_function(f"my step {state.step + 1}"):
            pass

    run(fh.profile("a", steps=[1, 4, 5, 7, 8]), 7, step=step)
    traced = {}
    for name in os.listdir("a"):
        with open(f"a/{name}") as file:
            names = {event.get("name", "") for event in json.load(file)["traceEvents"]}
        traced[name.split(".")[0]] = sorted(int(n[8:]) for n in names if n.startswith("my step"))
    assert traced == {"steps-1-1": [1], "steps-4-5": [4, 5], "steps-7-7": [7]}


def test_the_time_report_names_each_hook_with_its_deferred_work(capsys):
    clock, reports = Clock(), []
    saver = fh.every(2)(fh.checkpoint("a", on_saved=lambda path: clock.takes(5)(None, None)))
    hook = fh.chain(saver, fh.tap(clock.takes(1)), fh.time_report(reports.append), noting([]))
    timed(fh.chain(hook, fh.time_report()), 4, 2, clock)
    assert {name: seconds for name, seconds in reports[0].items() if seconds} == {
        "step": 8,
        "checkpoint('a', on_saved=<lambda>)": 10,
        "tap(spend)": 4,
    }
    assert capsys.readouterr().out.split()[:3] == ["45.5%", "10s", "checkpoint('a',"]
