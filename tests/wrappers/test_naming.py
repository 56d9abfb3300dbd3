"""A parameter's name is its key in the `state_dict`, whatever is wrapped round its layer."""

import math
import threading

import pytest
import torch
from support import assert_same, load, mse, pause_at, run, saved_steps, seed, shuffled
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fnhooks as fh
from fnhooks.wrappers import naming


class Hidden(nn.Module):
    """A user's own wrapper, which takes its prefix out as torch's do."""

    def __init__(self, layer):
        super().__init__()
        self.inside = layer
        self.register_state_dict_post_hook(lambda _, held, at, __: rename(held, f"{at}inside.", at))
        self.register_load_state_dict_pre_hook(
            lambda _, held, at, *__: rename(held, at, f"{at}inside.")
        )

    def forward(self, x):
        return self.inside(x)


def rename(held, old, new):
    for key in [key for key in held if key.startswith(old)]:
        held[new + key.removeprefix(old)] = held.pop(key)


def compiled(layer):
    return torch.compile(checkpoint_wrapper(layer), backend="eager")


wrappers = pytest.mark.parametrize("wrap", [checkpoint_wrapper, Hidden])


def state_with(wrap, dtype=torch.float32):
    seed(0)
    layers = nn.Linear(3, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 1)
    model = nn.Sequential(*map(wrap, layers)).to(dtype)
    return fh.State(model, torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, Hidden, compiled])
def test_names_are_those_of_the_bare_model(wrap):
    for model in (state_with(wrap).model, wrap(state_with(wrap).model)):
        assert set(naming.plain_names_by_path(model).values()) == set(
            state_with(lambda layer: layer).model.state_dict()
        )


@wrappers
def test_nan_in_a_wrapped_layer_is_seen_and_a_frozen_one_is_left_out(wrap):
    wreck = fh.tap(lambda state, step: list(state.model.parameters())[-1].data.fill_(math.nan))
    hook = fh.chain(fh.at(2)(wreck), fh.checkpoint("a", keep=1, trainable_only=True))
    with pytest.raises(FloatingPointError, match=r"2\.bias"):
        run(hook, 3, state=state_with(wrap))
    saved = load("a/checkpoint-000000001.pt")
    assert saved_steps("a") == [1]
    assert "0.weight" not in saved["model"]


@wrappers
def test_a_run_with_an_average_goes_on_with_or_without_the_wrapper(wrap):
    def train(wrap, *hooks, **options):
        state = state_with(wrap, torch.bfloat16)
        state.model[1].eval()  # Its statistics would count a pass that is computed again.
        step = fh.backprop(lambda model, batch: mse(model, [one.bfloat16() for one in batch]))
        state = run(fh.chain(fh.ema(0.9), *hooks), 6, shuffled(), step, state, **options)
        return [state.model, state.optimizer, state.extras]

    train(wrap, fh.checkpoint("a"), pause_at(3))
    assert_same(train(lambda layer: layer, resume="a"), train(wrap))


def test_a_file_that_names_parameters_by_their_paths_resumes_silently():
    run(
        fh.checkpoint("a"), 1, shuffled(), fh.backprop(mse), state := state_with(checkpoint_wrapper)
    )
    saved = load("a/checkpoint-000000001.pt")
    torch.save(saved | {"parameters": {"": list(dict(state.model.named_parameters()))}}, "old.pt")
    resumed = run(fh.chain(), 1, shuffled(), state=state_with(checkpoint_wrapper), resume="old.pt")
    assert_same(resumed.optimizer, state.optimizer)


@pytest.mark.parametrize("can_be_copied", [True, False])
def test_averages_that_a_file_names_by_their_paths_go_on_exactly(can_be_copied):
    def train(steps, *hooks, **options):
        state = state_with(checkpoint_wrapper, torch.bfloat16)
        state.model.lock = None if can_be_copied else threading.Lock()
        step = fh.backprop(lambda model, batch: mse(model, [one.bfloat16() for one in batch]))
        return run(fh.chain(fh.ema(0.9), *hooks), steps, shuffled(), step, state, **options)

    model, saved = train(3, fh.checkpoint("a")).model, load("a/checkpoint-000000003.pt")
    averages = saved["extras"]["ema:float32" if can_be_copied else "ema"]
    for path, parameter in model.named_parameters():
        old = path if can_be_copied else f"module.{path}"
        averages[old] = averages.pop(name := old.replace("_checkpoint_wrapped_module.", ""))
        if not can_be_copied:  # The model's own weights stood under today's names, and first.
            averages[name], averages[old] = parameter.detach(), averages.pop(old)
    torch.save(saved, "old.pt")
    assert_same(train(6, resume="old.pt").extras, train(6).extras)
