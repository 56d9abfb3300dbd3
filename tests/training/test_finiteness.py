"""Sound means all that training needs."""

import math

import pytest
import torch
from support import mse, new_state, saved_steps, shuffled
from torch import nn

import fnhooks as fh


def overflow(state, step):
    state.model(torch.randn(4, 3) * 1e30)


def spoil_a_moment(state, step):
    state.optimizer.state[state.model[0].bias]["exp_avg_sq"].fill_(math.inf)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("fault", "name"), [(overflow, "1.running_var"), (spoil_a_moment, "optimizer 1.exp_avg_sq")]
)
def test_a_statistic_or_moment_that_is_no_longer_finite_pushes_out_no_sound_file(
    fault, name, background
):
    def train(*hooks):
        hook = fh.chain(fh.checkpoint("a", keep=1, background=background), *hooks)
        return fh.fit(new_state(), shuffled(), fh.backprop(mse), hook, max_steps=6, resume="a")

    with pytest.raises(FloatingPointError, match=f"{name} is not finite at step 3"):
        train(fh.at(3)(fh.tap(fault)))
    assert saved_steps("a") == [2]
    assert train().model[1].running_var.isfinite().all()


def test_a_statistic_that_no_roll_back_heals_is_told_of_and_raises_at_the_end():
    hook = fh.chain(fh.checkpoint("a"), fh.at(9)(fh.roll_back("a")), fh.at(3)(fh.tap(overflow)))
    with (
        pytest.warns(UserWarning, match="nothing is saved"),
        pytest.raises(FloatingPointError, match="step 5"),
    ):
        fh.fit(new_state(), shuffled(), fh.backprop(mse), hook, max_steps=5)
    assert saved_steps("a") == [0, 1, 2]


@pytest.mark.parametrize(
    "saver",
    [lambda: fh.checkpoint("a", final=False), lambda: fh.save_best("a", "loss", mode="min")],
)
def test_weights_that_are_wrecked_after_the_last_save_raise_at_the_end(saver):
    wreck = fh.tap(lambda state, step: state.model[0].bias.data.fill_(math.nan))
    hook = fh.chain(fh.at(2)(saver()), fh.at(3)(wreck))
    with pytest.raises(FloatingPointError, match="step 4"):
        fh.fit(new_state(), shuffled(), fh.backprop(mse), hook, max_steps=4)


def test_a_mask_that_the_first_step_fills_is_no_fault():
    def step(state, batch):
        state.model.mask.fill_(-math.inf)

    for steps in (3, 5):
        (model := nn.Linear(1, 1)).register_buffer("mask", torch.zeros(2))
        fh.fit(fh.State(model), "ab", step, fh.checkpoint("a", keep=1), max_steps=steps, resume="a")
    assert saved_steps("a") == [5]


def test_one_nan_batch_raises_and_leaves_the_best_file():
    data = [(x * (math.nan if n == 2 else 1), y) for n, (x, y) in enumerate(shuffled())]
    scores = iter([0.1, 0.2, 0.9])
    best = fh.save_best("a", "val/accuracy", mode="max")
    hook = fh.chain(fh.evaluate(lambda _: {"accuracy": next(scores)}), best, fh.checkpoint("a"))
    with pytest.raises(FloatingPointError, match="step 3"):
        fh.fit(new_state(), data, fh.backprop(mse), hook)
    assert torch.load("a/best-val_accuracy.pt")["step"] == 2 and saved_steps("a") == [1, 2]
