import collections
import dataclasses

import pytest
import torch
from support import assert_same, mse, new_state, noting, pause_at, seed, shuffled

import fnhooks as fh


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_backprop_equals_the_hand_written_step(accumulate, dtype):
    plain = new_state()
    for _ in range(2):
        batches = list(shuffled())
        for group in (batches[i : i + accumulate] for i in range(0, 5, accumulate)):
            plain.optimizer.zero_grad()
            losses = []
            for batch in group:
                with torch.autocast("cpu", torch.bfloat16, enabled=dtype is not None):
                    losses.append(mse(plain.model, batch))
                (losses[-1] / len(group)).backward()
            norm = torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.5)
            plain.optimizer.step()
    step = fh.backprop(mse, clip_norm=0.5, autocast=dtype)
    state = fh.fit(new_state(), shuffled(), step, max_epochs=2, accumulate=accumulate)
    assert_same([state.model, state.optimizer], [plain.model, plain.optimizer])
    assert state.metrics == {"loss": sum(losses) / len(losses), "grad_norm": norm}


def test_a_group_records_the_mean_of_each_value():
    def loss_fn(model, n):
        return {"loss": model[0].bias.sum() * 0 + n, "n": n, "text": str(n)}

    hook = noting(seen := [], lambda state: dict(state.metrics))
    fh.fit(new_state(), [1, 2, 6], fh.backprop(loss_fn), hook, accumulate=2)
    assert seen == [{"loss": 1.5, "n": 1.5, "text": "2"}, {"loss": 6, "n": 6, "text": "6"}]


def test_hooks_and_before_update_see_true_gradients_under_a_scaler():
    def gradients(**options):
        seen, look = [], lambda state: state.model[0].weight.grad.clone()
        step = fh.backprop(mse, before_update=lambda state: seen.append(look(state)), **options)
        fh.fit(new_state(), shuffled(), step, noting(seen, look), max_steps=1)
        return seen

    assert_same(gradients(scaler=torch.amp.GradScaler("cpu")), gradients())
    assert gradients()[1].abs().sum() > 0


def test_the_scaler_is_checkpointed_with_no_further_line():
    def scale(*hooks, **options):
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
        step = fh.backprop(mse, scaler=scaler)
        fh.fit(new_state(), shuffled(), step, fh.chain(*hooks), max_steps=8, **options)
        return scaler.get_scale()

    scale(fh.checkpoint("a"), pause_at(3))
    assert scale(resume="a") == scale() == 64


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.Sequential])
def test_a_whole_model_in_eval_mode_is_refused_unless_that_is_on_purpose(wrap):
    def train(*layers, on_purpose=False):
        model = wrap(torch.nn.Sequential(torch.nn.Linear(3, 1), *layers).eval())
        if on_purpose:
            model.train()
            layers[0].eval()
        state = fh.State(model, torch.optim.SGD(model.parameters()))
        return fh.fit(state, shuffled(), fh.backprop(mse)).step

    for layer in (torch.nn.Dropout(), torch.nn.BatchNorm1d(1)):
        with pytest.raises(ValueError, match=r"eval mode.*on purpose"):
            train(layer)
        assert train(layer, on_purpose=True) == 5
    assert train(torch.nn.Dropout(0.0)) == 5


def test_a_scaler_that_was_interrupted_unscales_the_next_gradients():
    def interrupt(*_):
        raise KeyboardInterrupt

    def train(state, step):
        seed()
        return fh.fit(state, [(torch.eye(3), torch.ones(3, 1))], step).model[0].weight

    step = fh.backprop(mse, clip_norm=1e9, scaler=torch.amp.GradScaler("cpu"))
    state = new_state()
    with state.optimizer.register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        train(state, step)
    assert_same(train(state, step), train(new_state(), fh.backprop(mse)))


def own_step(state, batch):
    state.optimizer.zero_grad()
    mse(state.model, batch).backward()
    state.optimizer.step()


@pytest.mark.parametrize("step", [fh.backprop(mse), own_step])
def test_an_outer_autocast_trains_as_the_steps_own_does(step):
    expected = fh.fit(new_state(), shuffled(), fh.backprop(mse, autocast=torch.bfloat16))
    with torch.autocast("cpu", torch.bfloat16):
        state = fh.fit(new_state(), shuffled(), step)
    assert_same(state.model, expected.model)


def test_an_infinite_clip_norm_leaves_gradients_whose_norm_overflows():
    step = fh.backprop(lambda model, _: model[0].weight.sum() * 1e30, clip_norm=float("inf"))
    state = fh.fit(new_state(), [0], step)
    assert (state.model[0].weight.grad == 1e30).all()


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="under 'loss'"):
        fh.fit(new_state(), [0], fh.backprop(lambda model, batch: {"los": 1}))
    with pytest.raises(ValueError, match="needs an optimizer"):
        fh.fit(fh.State(), [0], fh.backprop(mse))
    with pytest.raises(ValueError, match="clip_norm must be above 0, got 0"):
        fh.backprop(mse, clip_norm=0)
    with pytest.raises(TypeError, match="autocast must be a dtype"):
        fh.backprop(mse, autocast=True)


def test_to_device_keeps_the_shape_of_a_batch_and_leaves_the_original():
    Pair = collections.namedtuple("Pair", "x name")
    Box = dataclasses.make_dataclass("Box", ["x"], frozen=True)
    batch = {"pair": Pair(torch.ones(1), "a"), "boxes": [Box(torch.ones(1))]}
    moved = fh.to_device(batch, "meta")
    assert moved["pair"].x.is_meta and moved["pair"].name == "a" and moved["boxes"][0].x.is_meta
    assert not batch["boxes"][0].x.is_meta and not batch["pair"].x.is_meta
