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

    with pytest.warns(UserWarning, match=f"{name} is no longer finite at step 3") as said:
        train(fh.at(3)(fh.tap(fault)))
    assert (saved_steps("a"), len(said)) == ([2, 6], 1)
    with pytest.warns(UserWarning, match="not finite in .*resuming from .*002.pt"):
        assert train().model[1].running_var.isfinite().all()


def test_a_mask_that_the_first_step_fills_is_no_fault():
    def step(state, batch):
        state.model.mask.fill_(-math.inf)

    for steps in (3, 5):
        (model := nn.Linear(1, 1)).register_buffer("mask", torch.zeros(2))
        fh.fit(fh.State(model), "ab", step, fh.checkpoint("a", keep=1), max_steps=steps, resume="a")
    assert saved_steps("a") == [5]
