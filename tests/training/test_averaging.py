import pytest
import torch
from torch import nn

import fnhooks as fh


def replace_parameter(model):
    model[0].weight = nn.Parameter(torch.full((2, 2), 7.0))


def replace_layer(model):
    model[0] = nn.Linear(2, 2)


def replace_data(model):
    model[0].weight.data = torch.full((2, 2), 7.0)


def replace_buffer(model):
    model[1].running_mean = torch.full((2,), 7.0)


CHANGES = {
    "parameter": replace_parameter,
    "layer": replace_layer,
    "data": replace_data,
    "buffer": replace_buffer,
    "cast": lambda model: model.double(),
    "cast of one layer": lambda model: model[1].double(),
    "frozen": lambda model: model.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_average_follows_a_model_that_changes_in_mid_run(change):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    expected = {}

    @torch.no_grad()
    def step(state, batch):
        if batch == 3:
            CHANGES[change](model)
        for tensor in model.state_dict().values():
            tensor += batch
        for name, weight in model.named_parameters():
            expected[name] = (expected.get(name, weight) + weight) / 2
        expected.update(model.named_buffers())

    averaged = fh.fit(fh.State(model), range(6), step, fh.ema(0.5)).extras["ema"].module
    torch.testing.assert_close(dict(averaged.state_dict()), expected, check_dtype=False)


def test_a_layer_that_grows_in_place_is_averaged_afresh():
    model = nn.Linear(1, 1)

    def step(state, batch):
        model.weight.data = torch.full((2 if batch >= 3 else 1, 1), float(batch))

    averaged = fh.fit(fh.State(model), range(5), step, fh.ema(0.5)).extras["ema"].module
    assert averaged.weight.tolist() == [[3.5], [3.5]]


@pytest.mark.parametrize(("is_ready", "copies"), [(False, 1), (True, 2)])
def test_the_model_is_copied_again_only_if_more_than_its_values_has_changed(is_ready, copies):
    made = []

    class Counted(nn.Linear):
        def __setstate__(self, state):
            made.append(1)
            super().__setstate__(state)

    model = Counted(1, 1)
    model.is_ready = False
    state = fh.fit(
        fh.State(model), "abc", lambda *_: setattr(model, "is_ready", is_ready), fh.ema(0.5)
    )
    assert (state.extras["ema"].module.is_ready, len(made)) == (is_ready, copies)
