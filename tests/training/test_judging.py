"""Hooks judge a metric as a log shows it, and weights that are not finite are never best."""

import contextlib
import math

import pytest
import torch
from support import counter_state, crash_at, echo, load, pause_at, run

import fnhooks as fh

FALLING = [14.5, 1, 12, 2, 9.5, 3]  # The means of two fall, while every second value rises.


def falling(state, batch):
    return torch.tensor(FALLING[state.step] / 3)


def test_early_stop_and_a_plateau_go_by_the_mean_and_not_by_the_last_batch():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    hook = fh.every_epoch()(
        fh.early_stop("loss", mode="min", patience=1), fh.lr_schedule(plateau, metric="loss")
    )
    state = fh.fit(fh.State(None, optimizer), "ab", falling, hook, max_epochs=3)
    assert (state.stop_reason, optimizer.param_groups[0]["lr"]) == ("reached max_epochs=3", 1)


@pytest.mark.parametrize("cut", [pause_at(5), crash_at(6), pause_at(99)])
def test_the_best_is_the_row_of_a_log_also_after_a_resume_in_mid_window(cut):
    rows = []
    judges = fh.track_best("loss", mode="min", name="b"), fh.save_best("a", "loss", mode="min")
    hook = fh.chain(
        (fh.every(2) | fh.at_end)(*judges),
        fh.checkpoint("a"),
    )
    with contextlib.suppress(ZeroDivisionError):
        run(fh.chain(cut, hook), 6, step=falling, state=counter_state())
    state = run(hook, 6, step=falling, state=counter_state(), resume="a")
    run(fh.every(2)(fh.log(lambda step, row: rows.append(row))), 6, step=falling)
    assert state.best["b"] == state.best["loss"] == (rows[-1]["loss"], 6)
    assert load("a/best-loss.pt")["value"] == rows[-1]["loss"] == pytest.approx(6.25 / 3)


def test_called_by_hand_a_hook_reads_the_latest_value():
    hook = fh.track_best("loss", mode="min")
    state = run(lambda state, step: hook(state, step), 3, [3, 1, 2], echo)
    assert state.best["loss"] == (1, 2)


def wreck_at_2(state, batch):
    state.model.weight.data.fill_(math.nan if state.step else 1)
    return {"acc": state.step}


def test_weights_that_are_not_finite_are_never_best():
    state = run(fh.track_best("acc", mode="max"), 3, step=wreck_at_2, state=counter_state())
    assert state.best["acc"] == (0, 1)
    with pytest.raises(FloatingPointError):
        run(fh.save_best("a", "acc", mode="max"), 3, step=wreck_at_2, state=counter_state())
    assert load("a/best-acc.pt")["model"]["weight"] == 1


def test_weights_that_are_not_finite_are_not_loaded():
    run(fh.save_best("a", "acc", mode="max"), 1, step=wreck_at_2, state=counter_state())
    saved = load("a/best-acc.pt")
    saved["model"]["weight"].fill_(math.nan)
    torch.save(saved, "a/best-acc.pt")
    state = counter_state()
    with pytest.raises(ValueError, match="not finite"):
        fh.load_weights("a/best-acc.pt", state.model)
    with pytest.raises(ValueError, match="not finite"):
        fh.restore_best("a", "acc")(state, 0)
    assert state.model.weight.isfinite()


def test_a_load_that_loads_nothing_is_refused():
    run(fh.checkpoint("a"), 1, state=counter_state())
    with pytest.raises(ValueError, match="nothing would be loaded"):
        fh.load_weights("a", torch.nn.Sequential(torch.nn.Linear(1, 1)), strict=False)


def test_two_evaluations_cannot_record_one_name_at_different_steps():
    hook = fh.chain(fh.at(2)(fh.evaluate(lambda _: 1)), fh.at(3)(fh.evaluate(lambda _: 0)))
    with pytest.raises(ValueError, match="prefix="):
        run(hook, 3)
