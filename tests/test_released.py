"""What users have stored stays theirs."""

import json
import pickletools
import re
import shutil
import sys
from pathlib import Path

import pytest
import released_runs
import torch
from support import ROOT, load, mse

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


def test_the_fourth_release_was_cut_with_sums_and_rates_under_way():
    def saved(name):
        return load(FIXTURES / "release-4" / name / "checkpoint-000000007.pt")

    windows = saved("sums_after_a_crash")["memory"]
    assert windows["log:log.jsonl"]["totals"]["n"] == 2
    assert windows["mean:train:loss"]["totals"]["n"] == 3
    assert saved("past_cut")["notes"]["cuts"] == {"lr_schedule:score": [(6, 0.5)]}
    assert saved("branch")["notes"]["branched_at"] == 4
    assert "place" in saved("namespace_of_the_data")["ranks"][0]["data"]["start"]["extras"]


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


def test_the_record_and_the_best_file_of_the_fourth_release_go_on():
    copy = shutil.copytree(FIXTURES / "release-4" / "record_and_best", "a")
    before = json.loads(Path("a/run.json").read_text())
    released_runs.trace(released_runs.record_and_best, copy, 0)
    record = json.loads(Path("a/run.json").read_text())
    assert (record["run_id"], record["config"]) == (before["run_id"], before["config"])
    assert [attempt["last_step"] for attempt in record["attempts"]] == [7, 16]
    assert record["best"] == {"score": {"value": 2, "step": 12}}
    kept = {load(path)["step"] for path in Path("a").glob("best-score*.pt")}
    assert kept == {4, 12}


def state_by_the_recipe(version):
    shutil.copy(FIXTURES / version / "state.pickle", ".")
    changelog = (ROOT / "CHANGELOG.md").read_text()
    section = changelog.partition("### Reading an old pickled State")[2]
    recipe = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    exec(recipe, names := {})
    return names["state"]


@pytest.mark.parametrize("version", released_runs.ALONE)
def test_the_recipe_in_the_changelog_reads_a_state_that_a_release_pickled(version):
    state = state_by_the_recipe(version)
    assert (state.step, state.epoch, state.epoch_step, state.steps_per_epoch) == (4, 1, 1, 3)
    assert (state.stop_reason, state.paused) == ("reached max_steps=4", False)
    assert (state.memory["k"], state.recorded_at["loss"]) == ([{"a": 4}], 4)
    assert state.metrics["loss"].item() == pytest.approx(0.6386, abs=1e-4)
    assert state.timing.elapsed > state.timing.step_seconds > 0
    assert [batch[2].tolist() for batch in state.batch] == [[18, 14, 9, 6], [12, 8, 2, 11]]
    weight = state.model[0].weight
    assert weight.sum().item() == pytest.approx(-0.71638, abs=1e-5)
    assert state.optimizer.state[weight]["step"] == 4 == state.extras["ema"].n_averaged


def test_the_recipe_reads_best_values_budgets_and_deques():
    state = state_by_the_recipe("release-4")
    assert (state.best, state.max_counts) == ({"score": fh.Best(1, step=2)}, {"samples": 99})
    assert (list(state.memory["recent"]), state.memory["recent"].maxlen) == ([3, 4], 2)


@pytest.mark.parametrize("version", released_runs.ALONE)
def test_a_state_from_the_recipe_trains_on(version):
    state, data = state_by_the_recipe(version), released_runs.numbered()
    state = fh.fit(state, data, fh.backprop(mse), fh.ema(0.5), max_steps=6, accumulate=2)
    assert (state.step, state.epoch, state.extras["ema"].n_averaged) == (6, 2, 6)


@pytest.mark.parametrize("version", released_runs.ALONE)
def test_the_recipe_imports_no_module_of_ours_that_the_pickle_names(version, monkeypatch):
    pickled = (FIXTURES / version / "state.pickle").read_bytes()
    texts = {str(argument) for _, argument, _ in pickletools.genops(pickled)}
    modules = {text for text in texts if text.startswith("fnhooks.")}
    assert "fnhooks.state" in modules
    state_class = fh.State  # This loads its module.
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)  # Importing it now fails.
    assert isinstance(state_by_the_recipe(version), state_class)
