"""Several folders are one history."""

import contextlib
import math
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_same,
    assert_same_run,
    count_up,
    counter_state,
    crash_at,
    echo,
    load,
    new_state,
    noisy_mse,
    noting,
    pause_at,
    rows_in,
    run,
    saved_steps,
    shuffled,
)

import fnhooks as fh

BOTH = ["near", "far"]


def count(steps, *hooks, **options):
    """The steps that this call takes, and the weight that it ends with."""
    hook = fh.chain(noting(seen := []), *hooks)
    state = run(hook, steps, step=count_up, state=counter_state(), **options)
    return seen, state.model.weight.item()


def savers(**options):
    return fh.every(2)(fh.checkpoint("near")), fh.every(10)(fh.checkpoint("far", **options))


def crash(steps, *hooks, **options):
    with pytest.raises(ZeroDivisionError):
        count(999, *hooks, crash_at(steps), **options)


def spoil(step):
    return fh.at(step)(fh.tap(lambda state, step: state.model.weight.data.mul_(math.nan)))


@pytest.mark.parametrize("resume", [BOTH, "near"])
def test_a_job_that_comes_back_to_its_first_machine_goes_on_from_the_newest(resume):
    count(200, *savers(), pause_at(4), resume=BOTH)
    os.rename("near", "first machine")
    count(200, *savers(), pause_at(100), resume=BOTH)
    shutil.rmtree("near")
    os.rename("first machine", "near")
    assert count(102, *savers(), resume=resume) == ([101, 102], 102)


def test_a_folder_whose_files_are_all_empty_gives_way_to_the_other():
    crash(25, *savers(), resume=BOTH)
    for path in Path("near").glob("*.pt"):
        os.truncate(path, 0)
    with pytest.warns(UserWarning, match="is damaged"):
        assert count(22, *savers(), resume=BOTH) == ([21, 22], 22)


def test_a_wrecked_run_goes_on_from_the_folder_with_its_newest_checkpoint():
    with pytest.raises(FloatingPointError):
        count(19, *savers(), spoil(11), resume=BOTH)
    for path in Path("near").glob("*010.pt"):
        path.unlink()
    assert count(12, *savers(), resume=BOTH) == ([11, 12], 12)


def test_the_first_entry_says_which_run_it_is():
    count(3, fh.checkpoint("a"))
    count(9, fh.checkpoint("b"))
    assert count(4, fh.checkpoint("a"), resume=["a", "b"]) == ([4], 4)


@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_a_kill_cut_off_is_made_up(background):
    hooks = savers(keep=1, milestones=fh.Every(20), background=background)
    crash(21, *hooks, resume=BOTH)
    Path("far/checkpoint-000000020.pt").unlink()
    count(40, *hooks, resume=BOTH)
    made_up = load("far/checkpoint-000000020.pt")
    assert saved_steps("far") == [20, 30, 40] and made_up["model"]["weight"] == 20
    assert made_up["milestone"] and made_up["scheduled"]


@pytest.mark.parametrize(("margin", "expected"), [(1, 22), (5, None)])
def test_after_a_lost_folder_a_roll_back_is_the_unbroken_runs_or_warns(margin, expected):
    hooks = *savers(), fh.at(23)(fh.roll_back("near", margin=margin))
    crash(21, *hooks, resume=BOTH)
    shutil.rmtree("near")
    lost = pytest.warns(fh.InexactResume, match="has lost its checkpoints up to step 18")
    with contextlib.nullcontext() if expected else lost:
        assert count(23, *hooks, resume=BOTH)[1] == (expected or 20)


@pytest.mark.parametrize("cut", [0, 7])
def test_a_branch_that_turns_nan_before_its_first_checkpoint_goes_back_to_where_it_began(cut):
    count(6, fh.checkpoint("parent"))
    back = fh.at(9)(fh.roll_back("branch"))
    hooks = fh.every(50)(fh.checkpoint("branch")), spoil(8), back
    count(10, *hooks, pause_at(cut or 10), resume=["branch", "parent"])
    assert count(11, *hooks, resume=["branch", "parent"])[1] == 8


def test_a_misspelt_parent_is_refused():
    with pytest.raises(FileNotFoundError, match="parnet"):
        count(1, fh.checkpoint("branch"), resume=["branch", "parnet"])


@pytest.mark.filterwarnings("ignore:fnhooks.*is from another run")
def test_a_parent_that_is_resumed_keeps_its_branchs_rows():
    def attempt(steps, mark, folder, resume):
        hook = fh.chain(fh.log(fh.jsonl("log.jsonl")), fh.checkpoint(folder))
        run(hook, steps, [mark] * 9, echo, resume=resume)

    attempt(2, 1, "parent", "parent")
    with warnings.catch_warnings(action="ignore", category=fh.InexactResume):
        attempt(4, 2, "branch", ["branch", "parent"])
    attempt(5, 1, "parent", "parent")
    logs = [[row["loss"] for row in rows_in(path)] for path in sorted(Path().glob("log*"))]
    assert [1, 1, 2, 2] in logs and logs[-1] == [1] * 5


attempts = st.tuples(
    st.sampled_from(["parent", "branch"]),
    st.sampled_from([pause_at, crash_at]),
    st.integers(1, 17),
    st.sampled_from([None, "lost", "stale", "cut off"]),
)


@pytest.mark.filterwarnings("ignore:fnhooks.*is from another run")
@settings(max_examples=settings().max_examples // 5)
@given(st.lists(attempts, max_size=5), st.integers(1, 3), st.integers(2, 6), st.booleans())
def test_runs_in_two_folders_each_that_share_a_log_equal_unbroken_ones(cuts, short, long, back):
    def attempt(home, name, *others):
        near, far = home / name / "near", home / name / "far"
        hook = fh.chain(
            fh.every(short)(fh.checkpoint(near)),
            fh.every(long)(fh.checkpoint(far, keep=2, milestones=fh.Every(long * 2))),
            fh.at([13] * back)(fh.roll_back(far, margin=1)),
            fh.log(fh.jsonl(home / "log")),
            *others,
        )
        step = fh.backprop(lambda *both: noisy_mse(*both) * (1 + (name == "branch")))
        resume = [near, far, *[home / "start/checkpoint-000000003.pt"] * (name == "branch")]
        with warnings.catch_warnings():  # A branch's first steps are not its parent's.
            warnings.filterwarnings("ignore", "fnhooks.*step 4 has loss")
            state = fh.fit(new_state(), shuffled(), step, hook, max_steps=18, resume=resume)
        return state, rows_in(home / "log"), saved_steps(far)

    def mishap(near, far, kind):
        old, newest = near.with_name("old"), max(far.glob("*.pt"), default=None)
        if kind == "cut off" and newest and (near / newest.name) == max(near.glob("*.pt")):
            newest.unlink()
        elif kind == "stale" and not old.exists():
            shutil.copytree(near, old)
        elif kind in ("lost", "stale") and newest:
            shutil.rmtree(near)
            if kind == "stale":
                old.rename(near)

    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        whole = {}
        for home in (Path(a), Path(b)):
            attempt(home, "parent", pause_at(3))
            shutil.copytree(home / "parent/near", home / "start")
        for name in ("branch", "parent"):
            whole[name] = attempt(Path(a), name)
        for name, cut, step, kind in cuts:
            with contextlib.suppress(ZeroDivisionError):
                attempt(Path(b), name, cut(step))
            if saved_steps(Path(b, name, "near")):
                mishap(Path(b, name, "near"), Path(b, name, "far"), kind)
        for name, (state, rows, kept) in whole.items():
            resumed, own_rows, own_kept = attempt(Path(b), name)
            assert_same_run(resumed, state)
            assert_same(own_rows, rows)
            assert {s for s in kept if s % (long * 2) == 0} <= set(own_kept)
