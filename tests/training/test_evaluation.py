import random

import numpy as np
import pytest
import torch
from devices import on_each_device
from support import noting, run, seed
from torch.utils.data import DataLoader

import fnhooks as fh


def values_of(fn, **options):
    seen = []
    hook = fh.chain(fh.evaluate(fn, **options), noting(seen, lambda s: s.metrics["val/loss"]))
    run(hook, 3, step=lambda state, batch: torch.rand(1))
    return seen


@on_each_device
def test_a_seed_repeats_the_draws_of_an_evaluation_and_leaves_trainings_alone(device):
    def draw(model=None):
        return torch.rand(1, device=device).item() + random.random() + np.random.rand()

    def train(*hooks):
        def step(state, batch):
            drawn.append(draw())

        drawn = []
        seed()
        run(fh.chain(*hooks), 3, step=step)
        return drawn

    assert train(fh.evaluate(draw, seed=0)) == train()
    values = values_of(draw, seed=0)
    assert len(set(values)) == 1 and values != values_of(draw, seed=1)


@pytest.mark.parametrize(
    "options",
    [{}, {"generator": torch.Generator()}, {"num_workers": 1, "persistent_workers": True}],
)
def test_a_shuffled_loader_pairs_each_sample_with_the_same_noise(options):
    data = DataLoader(torch.arange(8.0), batch_size=4, shuffle=True, **options)
    noisy = fh.average(lambda model, batch: batch * torch.rand(4), data)
    assert len(set(values_of(noisy, seed=0))) == 1


def test_a_bad_seed_is_named():
    with pytest.raises(ValueError, match="seed must be at least 0, got -1"):
        fh.evaluate(print, seed=-1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_the_training_data_shares_is_seeded_and_put_back(workers):
    def train(*hooks):
        generator = torch.Generator().manual_seed(0)
        data = DataLoader(torch.arange(8.0), 4, shuffle=True, generator=generator)
        val = DataLoader(data.dataset, 4, shuffle=True, generator=generator, num_workers=workers)
        noisy = fh.average(lambda model, batch: batch * torch.rand(4), val)
        evaluations = [fh.evaluate(noisy, seed=0), *hooks] if hooks else []
        batches = []
        run(fh.chain(*evaluations), 6, data, lambda state, batch: batches.append(batch.tolist()))
        return batches

    values = []
    assert train(noting(values, lambda state: state.metrics["val/loss"])) == train()
    assert len(values) == 6 and len(set(values)) == 1


def test_two_evaluations_that_record_one_name_are_refused_at_any_step():
    hook = fh.chain(fh.at(2)(fh.evaluate(lambda _: 1)), fh.at(3)(fh.evaluate(lambda _: 0)))
    with pytest.raises(ValueError, match="prefix="):
        run(hook, 3)


def test_one_function_over_other_data_is_refused_before_the_first_step():
    validate, test = (fh.evaluate(fh.average(max, [number])) for number in (1, 2))
    with pytest.raises(ValueError, match="prefix="):
        run(fh.chain(validate, fh.at_end(test)), 3, step=lambda state, batch: 1 / 0)


def test_an_evaluation_that_is_written_twice_or_has_other_names_is_allowed():
    def loss(model, batch):
        return batch

    data = [1]
    hook = fh.chain(
        fh.evaluate(fh.average(loss, data)),
        fh.evaluate(lambda _: {"size": len(data)}),
        fh.at_end(fh.evaluate(fh.average(loss, data)), fh.evaluate(lambda _: {"size": len(data)})),
    )
    assert run(hook, 2).metrics == {"val/loss": 1, "val/size": 1}


def test_save_best_saves_the_average_that_was_evaluated(tmp_path):
    def step(state, batch):
        state.model.bias.data.fill_(batch)

    judge = fh.evaluate(lambda model: model.bias.item(), model="ema")
    hook = fh.chain(fh.ema(0.5), judge, fh.save_best(tmp_path, "val/loss", mode="max"))
    fh.fit(fh.State(torch.nn.Linear(1, 1)), [0, 4], step, hook)
    saved = torch.load(tmp_path / "best-val_loss.pt")
    assert saved["model"]["bias"].item() == saved["value"] == 2
