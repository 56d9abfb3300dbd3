import pytest
import torch
from support import assert_same, mse, new_state, pause_at, seed, shuffled
from torch import nn

import fnhooks as fh


def gan():
    seed()
    models = {"g": nn.Sequential(nn.Linear(1, 1), nn.Dropout()), "d": nn.Linear(1, 1)}
    optimizers = {name: torch.optim.Adam(model.parameters()) for name, model in models.items()}
    return fh.State(models, optimizers)


def d_loss(models, batch):
    return models["d"](models["g"](torch.randn(8, 1))).square().mean()


def g_loss(models, batch):
    return -d_loss(models, batch)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_for_each_optimizer_equals_the_hand_written_loop_across_a_resume(scaled):
    plain = gan()
    for _ in range(4):
        for name, loss_fn in [("d", d_loss), ("g", g_loss)]:
            plain.optimizer[name].zero_grad()
            loss_fn(plain.model, None).backward()
            nn.utils.clip_grad_norm_(plain.model[name].parameters(), 0.01)
            plain.optimizer[name].step()

    def train(*hooks):
        scaler = torch.amp.GradScaler("cpu", growth_interval=3) if scaled else None
        d_step = fh.backprop(d_loss, optimizer="d", clip_norm=0.01, scaler=scaler)
        g_step = fh.backprop(g_loss, optimizer="g", clip_norm=0.01, scaler=scaler)

        def step(state, batch):
            return {"d": d_step(state, batch), "g": g_step(state, batch)}

        return fh.fit(gan(), range(4), step, fh.chain(fh.checkpoint("a"), *hooks), resume="a")

    train(pause_at(2))
    assert_same(train().model, plain.model)


def test_another_optimizers_gradients_and_mode_are_not_looked_at():
    state = gan()
    other = state.model["g"].eval()[0].weight
    other.grad = torch.full_like(other, torch.nan)
    step = fh.backprop(d_loss, optimizer="d", skip_nonfinite=True, clip_norm=1)
    state = fh.fit(state, [0], step)
    assert state.metrics["skipped"] == 0 and state.metrics["grad_norm"].isfinite()
    assert other.grad.isnan().all() and other.isfinite().all()


def test_an_optimizer_that_the_state_lacks_is_named():
    with pytest.raises(ValueError, match=r"optimizers \['g', 'd'\], got 'c'"):
        fh.fit(gan(), [0], fh.backprop(d_loss, optimizer="c"))
    with pytest.raises(TypeError, match="optimizer must be the name"):
        fh.backprop(d_loss, optimizer=gan().optimizer["d"])


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1e-3}])
def test_after_backward_sees_unscaled_and_unclipped_gradients_once_a_step(options):
    def gradients(**options):
        def look(state):
            seen.append(state.model[0].weight.grad.clone())

        seen = []
        step = fh.backprop(mse, after_backward=look, **options)
        fh.fit(new_state(), shuffled(), step, max_steps=1, accumulate=2)
        return seen

    assert_same(gradients(scaler=torch.amp.GradScaler("cpu"), **options), gradients())
    assert len(gradients()) == 1


@pytest.mark.parametrize("name", ["after_backward", "before_update"])
def test_a_new_state_from_inside_the_step_is_refused_and_emit_works(name):
    def train(callback):
        return fh.fit(new_state(), shuffled(), fh.backprop(mse, **{name: callback}))

    with pytest.raises(TypeError, match=f"{name} returned a new state.*emit"):
        train(lambda state: state.record({"x": 1}))
    train(lambda state: state)
    assert train(lambda state: fh.emit("x", 1)).metrics["x"] == 1


@pytest.mark.filterwarnings("ignore:.*was skipped")
@pytest.mark.parametrize(("scaled", "skip"), [(False, True), (True, False), (True, True)])
def test_a_long_series_of_skipped_updates_raises_and_a_short_one_does_not(scaled, skip):
    def loss_fn(model, batch):
        return (model[0].bias.sum() * 0 + batch).sqrt()

    def train(batches):
        scaler = torch.amp.GradScaler("cpu") if scaled else None
        step = fh.backprop(loss_fn, skip_nonfinite=skip, scaler=scaler)
        return fh.fit(new_state(), batches, step)

    assert train([0] * 30 + [1] * 80).step == 110
    with pytest.raises(FloatingPointError, match="not being trained"):
        train([0] * 150)
