"""Optimizer state comes back as it was, on the parameter that it belonged to."""

import pytest
import torch
from support import assert_same, mse, new_state, pause_at, run, saved_steps, shuffled
from torch import nn

import fnhooks as fh


def train(make, steps, *hooks, folder="a"):
    model = new_state().model
    state = fh.State(model, make(list(model.parameters())))
    hook = fh.chain(fh.checkpoint(folder), *hooks)
    return fh.fit(state, shuffled(), fh.backprop(mse), hook, max_steps=steps, resume=folder)


def test_parameters_in_another_order_keep_their_moments():
    train(torch.optim.Adam, 3)
    resumed = train(lambda parameters: torch.optim.Adam(parameters[::-1]), 6)
    assert_same(resumed.model, train(torch.optim.Adam, 6, folder="whole").model)


def test_groups_in_another_order_keep_their_settings():
    def grouped(order):
        return lambda p: torch.optim.Adam(
            [{"params": p[:2], "lr": 0.1}, {"params": p[2:]}][::order]
        )

    train(grouped(1), 3)
    resumed = train(grouped(-1), 6)
    assert_same(resumed.model, train(grouped(1), 6, folder="whole").model)


def test_other_parameters_of_the_same_shapes_are_refused():
    train(lambda parameters: torch.optim.Adam(parameters[1:2]), 3)
    with pytest.raises(ValueError, match="holds other parameters"):
        train(lambda parameters: torch.optim.Adam(parameters[2:3]), 6)


def test_state_keeps_its_dtype_and_its_text():
    def state():
        model = nn.Linear(1, 1, dtype=torch.bfloat16)
        return fh.State(model, torch.optim.SGD(model.parameters()))

    kept = {"m": torch.tensor([1.001]), "n": [torch.tensor([257])], "kind": "text"}
    (first := state()).optimizer.state[first.model.bias] = kept
    run(fh.checkpoint("a"), 1, state=first)
    resumed = run(fh.chain(), 1, state=state(), resume="a")
    assert_same(resumed.optimizer.state[resumed.model.bias], kept)


def test_a_parameter_that_only_the_optimizer_holds_is_saved():
    def scale(*hooks, **options):
        model, scale = new_state().model, nn.Parameter(torch.ones(()))
        state = fh.State(model, torch.optim.Adam([*model.parameters(), scale], 0.1))
        step = fh.backprop(lambda model, batch: mse(model, batch) * scale)
        fh.fit(state, shuffled(), step, fh.chain(*hooks), max_steps=6, **options)
        return scale

    scale(fh.checkpoint("a"), pause_at(3))
    assert scale(resume="a") == scale() != 1


def test_a_tensor_rate_is_loaded_into_the_live_tensor():
    halving = fh.lr_schedule(lambda state, step: 0.5**step)
    train(lambda p: torch.optim.Adam(p, torch.tensor(1.0)), 9, halving, pause_at(2))
    rate = torch.tensor(1.0)
    state = train(lambda p: torch.optim.Adam(p, rate), 9, halving, fh.at_start(pause_at(2)))
    assert state.optimizer.param_groups[0]["lr"] is rate and rate == 0.25


def test_a_list_of_omegaconf_is_saved():
    from omegaconf import OmegaConf

    def make(parameters):
        return torch.optim.Adam([{"params": parameters, "betas": OmegaConf.create([0.8, 0.9])}])

    train(make, 3)
    assert_same(train(make, 6).model, train(make, 6, folder="whole").model)


def test_what_cannot_be_saved_is_found_before_the_second_step():
    (state := new_state()).optimizer.param_groups[0]["mine"] = object()
    with pytest.raises(TypeError, match=r"(?s)cannot save optimizer.*mine.*at step 1"):
        run(fh.every(99)(fh.checkpoint("a")), 200, state=state)
    assert saved_steps("a") == []


def test_a_schedule_free_optimizer_is_judged_at_its_evaluation_weights():
    from schedulefree import AdamWScheduleFree

    def make(parameters):
        (optimizer := AdamWScheduleFree(parameters, 0.1)).train()
        return optimizer

    def bias(model):
        return model[3].bias.sum()

    plain = train(make, 5, folder="plain")
    judge = fh.evaluate(lambda model: -bias(model).abs()), fh.save_best("a", "val/loss", mode="min")
    train(make, 2, fh.evaluate(bias))
    state = train(make, 5, fh.evaluate(bias, prefix="often"), fh.at(5)(*judge))
    assert_same(state.model, plain.model)
    plain.optimizer.eval()
    fh.load_weights("a/best-val_loss.pt", best := new_state().model)
    assert state.metrics["often/loss"] == bias(best) == bias(plain.model) != bias(state.model)
    closing = fh.at_end(fh.restore_best("a", "val/loss"), fh.evaluate(bias))
    assert train(make, 7, closing).metrics["val/loss"] == bias(best)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_that_changes_its_dtype_goes_on_with_a_warning(dtype):
    def attempt(steps, dtype):
        model = nn.Linear(1, 1, dtype=dtype)
        state = fh.State(model, torch.optim.Adam(model.parameters()))
        hook = fh.chain(fh.every(2)(fh.checkpoint("a")), fh.at(5)(fh.roll_back("a", margin=3)))
        step = fh.backprop(lambda model, x: model(x).sum())
        return run(hook, steps, [torch.ones(1, dtype=dtype)], step, state, resume="a")

    attempt(2, torch.float32)
    with pytest.warns(UserWarning, match=f"not exact.*bias was torch.float32 and is now {dtype}"):
        state = attempt(6, dtype)
    moments = state.optimizer.state[state.model.bias]
    assert (moments["step"], moments["exp_avg"].dtype) == (3, dtype)


class Counting(torch.optim.SGD):
    """It keeps a number beside its parameters' states, as MADGRAD does."""

    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        self.param_groups[0]["params"][0].data += self.state["k"]


class Joined:
    def __init__(self, parameters):
        self.parts = torch.optim.Adam(parameters[:1]), torch.optim.SGD(parameters[1:], momentum=0.9)
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states):
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


@pytest.mark.parametrize("make", [Counting, Joined])
def test_an_optimizer_with_a_state_of_its_own_form_resumes_and_rolls_back(make):
    def attempt(steps, folder):
        return train(make, steps, fh.at(5)(fh.roll_back(folder, margin=2)), folder=folder)

    attempt(2, "a")
    assert_same(attempt(7, "a").model, attempt(7, "whole").model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "hook"),
    [
        (lambda: nn.Sequential(nn.LazyLinear(2)), fh.chain()),
        (lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 2))), fh.ema(0.5)),
    ],
    ids=["lazy", "scripted"],
)
def test_an_unusual_model_resumes_exactly(build, hook):
    def attempt(steps, folder):
        torch.manual_seed(0)
        state = fh.State(model := build(), torch.optim.Adam(model.parameters()))
        step, hooks = fh.backprop(lambda model, x: model(x).sum()), (hook, fh.checkpoint(folder))
        state = run(fh.chain(*hooks), steps, [torch.ones(3)], step, state, resume=folder)
        return [part.state_dict() for part in (model, *state.extras.values())]

    attempt(2, "a")
    assert_same(attempt(5, "a"), attempt(5, "whole"))


@pytest.mark.filterwarnings("ignore:fnhooks.*starts afresh")
@pytest.mark.parametrize(("before", "after"), [(["a"], ["b"]), ([], ["b"]), (["a"], [])])
def test_a_parameter_whose_name_has_changed_is_matched_by_position_with_a_warning(before, after):
    def attempt(steps, names):
        model, head = nn.Linear(1, 1), nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.Adam([*model.parameters(), head.weight])
        state = fh.State(model, optimizer, extras=dict.fromkeys(names, head))
        step = fh.backprop(lambda model, x: head(model(x)).sum())
        run(fh.checkpoint("a"), steps, [torch.ones(1)], step, state, resume="a")
        return optimizer.state[head.weight]["step"]

    attempt(2, before)
    with pytest.warns(UserWarning, match="number 2 had another name"):
        assert attempt(5, after) == 5
