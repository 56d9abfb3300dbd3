"""What users have stored and imported stays theirs."""

import importlib
import pickle
import shutil

import pytest
import released_runs
from support import ROOT, mse, noting

import fnhooks as fh

VERSION_1 = ROOT / "tests" / "fixtures" / "version-1"


@pytest.mark.parametrize("build", released_runs.ALONE, ids=lambda build: build.__name__)
def test_a_paused_run_of_version_1_goes_on_as_it_did_then(build):
    released_runs.check(build, VERSION_1, shutil.copytree(VERSION_1 / build.__name__, "a"))


def test_a_state_that_version_1_pickled_goes_on():
    state = pickle.loads((VERSION_1 / "state.pickle").read_bytes())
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
