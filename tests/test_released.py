"""What users have stored and imported stays theirs."""

import importlib
import json
import pickle
import shutil
from pathlib import Path

import pytest
import released_runs
import torch
from support import ROOT, echo, load, mse, new_state, noting, rows_in, run, saved_steps

import fnhooks as fh

FIXTURES = ROOT / "tests" / "fixtures"
RUNS = [(version, build) for version, builds in released_runs.ALONE.items() for build in builds]


@pytest.mark.parametrize(("version", "build"), RUNS)
def test_a_paused_run_of_a_release_goes_on_as_it_did_then(version, build):
    copy = shutil.copytree(FIXTURES / version / build.__name__, "a")
    released_runs.check(build, FIXTURES / version, copy)


def test_the_fixtures_hold_what_they_are_meant_to_pin():
    def saved(name):
        return load(FIXTURES / "version-2" / name / "checkpoint-000000007.pt")

    assert len(saved("other_generators")["ranks"][0]["data"]["others"]) == 2
    assert saved("carried")["ranks"][0]["data"]["start"]["carried"]["CountsItsPasses#1"]["passes"]
    assert saved("own_state")["ranks"][1]["own"]
    memory = saved("healing")["memory"]
    assert (memory["roll_back"], memory["count:samples"]) == ([(2, 5)], (24, 28))
    assert memory["on_spike:level"]["values"] == [1, 1.1]


@pytest.mark.parametrize("release", ["version-2", "release-3"])
def test_a_hook_that_a_release_pickled_runs_as_one_built_today(release):
    hook, step, mean = pickle.loads((FIXTURES / release / "hook.pickle").read_bytes())
    assert repr(hook) == repr(released_runs.every_kind_of_hook())
    assert (repr(step), mean(float)) == ("backprop(call)", 1)
    state = run(hook, 9, [1, 2, 3], echo, new_state())
    assert (state.step, state.metrics["n"], state.best["val/loss"]) == (9, 18, (1, 0))
    assert [row["step"] for row in rows_in("log")] == [3, 6, 9] == saved_steps("a")


def test_a_hook_that_the_first_release_pickled_runs_as_one_built_today():
    hook, step, mean = pickle.loads((FIXTURES / "version-1" / "hook.pickle").read_bytes())
    assert hook == released_runs.hooks_of_the_first_release()
    assert (repr(step), mean(float)) == ("backprop(call)", 1)
    state = run(hook, 9, [1, 2, 3], echo, new_state())
    assert [row["step"] for row in rows_in("log")] == [3, 6, 9] == saved_steps("a")
    assert state.best["val/loss"] == (1, 0)
    schedule = hook.hooks[0].trigger.parts[0].schedule
    assert list((schedule | fh.At(3)).steps(6)) == [2, 3, 6]


def test_what_only_the_third_release_could_pickle_loads():
    hook, state, live, table = pickle.loads((FIXTURES / "release-3" / "values.pickle").read_bytes())
    today = released_runs.values_of_the_third_release()
    assert (repr(hook), repr(table)) == (repr(today[0]), repr(today[3]))
    run(hook, 10, [1, 2, 3, 4, 5, 6], echo)
    assert [row["step"] for row in rows_in("log")] == [0, 3, 5, 6, 7, 8, 9, 10]
    assert (list(state.memory["recent"]), list(live)) == ([1, 2], [1, 2])
    assert run(fh.ema(0.5), 3, state=state).extras["ema"].n_averaged == 3


def test_the_trace_that_the_third_release_wrote_verifies_a_resume(caplog):
    caplog.set_level("INFO", "fnhooks")
    shutil.copytree(FIXTURES / "release-3" / "two_folders" / "slow", "a")
    state, data, _ = released_runs.mid_epoch(None)
    step = fh.backprop(mse, scaler=torch.amp.GradScaler("cpu", 4, growth_interval=3))
    fh.fit(state, data, step, fh.tap(released_runs.draw), max_steps=8, resume="a")
    assert "verified: the same as before in steps 6 to 7" in caplog.text


def test_the_record_that_the_third_release_wrote_goes_on():
    copy = shutil.copytree(FIXTURES / "release-3" / "recorded", "a")
    released_runs.trace(released_runs.recorded, copy, 0)
    record = json.loads(Path("a/run.json").read_text())
    assert [(one["status"], one["last_step"]) for one in record["attempts"]] == [
        ("paused", 7),
        ("ended", 16),
    ]


@pytest.mark.parametrize("version", released_runs.ALONE)
def test_a_state_that_a_release_pickled_goes_on(version):
    state = pickle.loads((FIXTURES / version / "state.pickle").read_bytes())
    assert (state.step, state.memory, type(state.batch)) == (4, {"k": [{"a": 4}]}, fh.Group)
    with pytest.raises(TypeError, match="immutable"):
        state.memory["k"].append(1)
    seen = [index for batch in state.batch for index in batch[2].tolist()]
    note = noting(groups := [], lambda state: state.batch)
    data, hook = released_runs.mid_epoch(None)[1], fh.chain(fh.ema(0.5), note)
    state = fh.fit(state, data, fh.backprop(mse), hook, max_epochs=2, accumulate=2)
    seen += [index for group in groups for batch in group for index in batch[2].tolist()]
    assert sorted(seen) == list(range(20)) and state.extras["ema"].n_averaged == 6


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("hooks", "Best Hook State declare early_stop evaluate fail_on_nan track_best"),
        ("schedules", "At Between Every Logarithmic Schedule"),
        (
            "combinators",
            "At Between Every Hook Schedule State Trigger at at_end at_start between chain declare "
            "every every_epoch every_seconds main_process on once_reached stop_if tap when",
        ),
    ],
)
def test_public_names_stay_in_their_modules(module, names):
    found = importlib.import_module(f"fnhooks.{module}")
    assert all(getattr(found, name) is getattr(fh, name) for name in names.split())


def test_every_name_that_a_pickle_can_hold_is_still_there():
    for line in (FIXTURES / "pickled-names.txt").read_text().splitlines():
        module, name = line.split()
        assert hasattr(importlib.import_module(module), name), line


def test_every_name_that_is_pickled_today_is_listed():
    values = [released_runs.returned_state(), released_runs.every_kind_of_hook()]
    values += [released_runs.values_of_the_third_release(), released_runs.newest_values()]
    listed = set((FIXTURES / "pickled-names.txt").read_text().splitlines())
    assert released_runs.pickled_names(*values) <= listed
