"""A best file holds the weights that were judged, in this history."""

import os

import pytest
from support import count_up, counter_state, crash_at, load, noting, run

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
    with pytest.warns(UserWarning, match="000003.pt is damaged.*restore_best does without it"):
        assert count(4, *judge(keep=3), restore).model.weight == 3


@pytest.mark.parametrize("replace", [fh.roll_back, lambda a: fh.restore_best(a, "val/loss")])
def test_weights_that_replaced_those_which_were_judged_are_not_saved_under_that_value(replace):
    score, save = judge()
    hook = fh.every(2)(fh.checkpoint("a"), score, fh.at(4)(replace("a")), save)
    state, saved = count(5, hook, fh.at(5)(save)), load("a/best-val_loss.pt")
    assert (saved["step"], saved["model"]["weight"], state.best["val/loss"].step) == (2, 2, 2)
