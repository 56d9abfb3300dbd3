"""A best file holds the weights that were judged, in this history."""

import contextlib
import os

import pytest
from support import count_up, counter_state, crash_at, load, noting, run, scripted

import fnhooks as fh


def count(steps, *hooks, **options):
    return run(fh.chain(*hooks), steps, step=count_up, state=counter_state(), **options)


def judge(**options):
    """Every evaluation is better than the last."""
    score = fh.evaluate(lambda model, step: -step)
    return score, fh.save_best("a", "val/loss", mode="min", **options)


@pytest.mark.parametrize("keep", [1, 9])
def test_restore_best_does_not_silently_load_a_killed_attempts_later_weights(keep):
    hooks = (
        fh.every(5)(*judge(keep=keep)),
        fh.at(20)(fh.checkpoint("a", final=False)),
        fh.at(22)(
            fh.restore_best("a", "val/loss"), noting(seen := [], lambda s: s.model.weight.item())
        ),
    )
    with pytest.raises(ZeroDivisionError):
        count(40, *hooks, crash_at(36))
    if keep > 1:
        count(22, *hooks, resume="a")
        assert seen == [20, 20]
    else:
        with pytest.warns(fh.InexactResume, match="at step 22 lacks weights.*of step 35"):
            count(22, *hooks, resume="a")


def test_a_mean_that_lacks_a_damaged_file_is_told():
    damage = fh.tap(lambda *_: os.truncate("a/best-val_loss.step-000000003.pt", 99))
    restore = fh.at_end(damage, fh.restore_best("a", "val/loss", average=True))
    with pytest.warns(UserWarning, match="000003.pt is damaged"):
        assert count(4, *judge(keep=3), restore).model.weight == 3


@pytest.mark.parametrize("replace", [fh.roll_back, lambda a: fh.restore_best(a, "val/loss")])
def test_weights_that_replaced_those_which_were_judged_are_not_saved_under_that_value(replace):
    score, save = judge()
    hook = fh.every(2)(fh.checkpoint("a"), score, fh.at(4)(replace("a")), save)
    state, saved = count(5, hook, fh.at(5)(save)), load("a/best-val_loss.pt")
    assert (saved["step"], saved["model"]["weight"], state.best["val/loss"].step) == (2, 2, 2)


def mean_at_end():
    return fh.at_end(fh.restore_best("a", "val/loss", average=True))


def test_a_mean_of_fewer_files_is_no_loss_if_keep_was_lowered_or_never_reached():
    assert count(4, *judge(keep=9), fh.checkpoint("a"), mean_at_end()).model.weight == 2.5
    assert (
        count(5, *judge(keep=2), fh.checkpoint("a"), mean_at_end(), resume="a").model.weight == 4.5
    )


def stage(folder, values, keep, *hooks, **options):
    """It evaluates at every second step and saves at every fourth. `values` are by step."""
    return count(
        len(values),
        fh.every(2)(scripted("m", values)),
        fh.between(2)(fh.save_best(folder, "m", mode="min", keep=keep)),
        fh.every(4)(fh.checkpoint(folder, keep=None)),
        *hooks,
        **options,
    )


MILESTONE = "parent/checkpoint-000000004.pt"
FALLING = [8, 8, 4, 4, 2, 2]


@pytest.mark.parametrize(("keep", "inherited", "weight"), [(1, False, 8), (2, True, 4)])
def test_a_branch_from_an_old_milestone_has_its_best_value_only_with_the_weights(
    keep, inherited, weight
):
    stage("parent", FALLING, keep)
    seen = []
    watch = fh.at(5)(noting(seen, lambda state: "m" in state.best))
    restore = fh.at_end(fh.restore_best("branch", "m"))
    state = stage("branch", [9] * 7 + [7], keep, watch, restore, resume=["branch", MILESTONE])
    assert (seen, state.model.weight, state.best["m"].step) == ([inherited], weight, weight)
    assert load("parent/best-m.pt")["step"] == 6


@pytest.mark.parametrize("killed_at", [None, 7, 9])
def test_a_branch_that_is_killed_ends_with_the_mean_of_the_unbroken_one(killed_at):
    stage("parent", FALLING[:4], 3)
    values = [9, 9, 9, 9, 3, 3, 9, 9, 5, 5]
    mean = fh.at_end(fh.restore_best("branch", "m", average=True))
    for cut in [killed_at, None] if killed_at else [None]:
        with contextlib.suppress(ZeroDivisionError):
            state = stage("branch", values, 3, mean, crash_at(cut), resume=["branch", "parent"])
    assert state.model.weight.item() == pytest.approx((4 + 6 + 10) / 3)


def test_a_lost_best_file_is_told_and_putting_it_back_helps():
    stage("a", FALLING, 1)
    os.rename("a/best-m.pt", "hidden")
    with pytest.warns(UserWarning, match="Put that file back"):
        stage("a", [9] * 7, 1, resume="a")
    os.rename("hidden", "a/best-m.pt")
    restore = fh.at_end(fh.restore_best("a", "m"))
    assert stage("a", [9] * 8, 1, restore, resume="a").model.weight == 6


@pytest.mark.parametrize("keep", [1, 3])
def test_a_branch_does_not_miss_the_runners_up_that_stayed_with_its_parent(keep):
    def train(folder, steps, sign, keep):
        hook = fh.chain(
            fh.save_best(folder, "loss", mode="max", keep=keep),
            fh.checkpoint(folder),
            fh.at_end(fh.restore_best(folder, "loss", average=True)),
        )
        sources = sorted({folder, "parent"})
        return run(hook, steps, step=lambda state, batch: sign * state.step, resume=sources)

    best = train("parent", 6, sign=1, keep=3).best
    assert train("branch", 7, sign=-1, keep=keep).best == best
