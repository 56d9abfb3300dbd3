"""Generators and namespaces in `State(extras=...)`."""

import collections
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_same, mse, new_state, noting, pause_at, run, shuffled

import fnhooks as fh

GENERATORS = {
    "Python": (random.Random, lambda chance: chance.random()),
    "NumPy": (np.random.default_rng, lambda chance: chance.random()),
    "legacy": (np.random.RandomState, lambda chance: chance.rand()),
    "torch": (
        torch.Generator().manual_seed,
        lambda chance: torch.rand((), generator=chance).item(),
    ),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_where_it_was(name):
    def train(value, *hooks, **options):
        make, draw = GENERATORS[name]
        note = noting(seen := [], lambda state: draw(chance))
        state = fh.State(extras={"chance": (chance := make(value))})
        run(fh.chain(note, *hooks), 9, shuffled(), state=state, **options)
        return seen

    assert train(0, fh.checkpoint("a"), pause_at(3)) + train(1, resume="a") == train(0)


def test_a_namespace_is_restored_in_place():
    def train(*hooks, **options):
        replay, table, zeros = collections.deque(maxlen=3), np.zeros(4), torch.zeros(1)
        kept = SimpleNamespace(replay=replay, table=table, hidden=None, a=zeros, b=zeros, calls=0)
        kept.inner = SimpleNamespace(chance=random.Random(0), norm=torch.nn.BatchNorm1d(3))

        def loss_fn(model, batch):
            replay.append(batch[0])
            table[kept.calls % 4] += kept.inner.chance.random()
            kept.calls, kept.a, kept.b = kept.calls + 1, kept.a + 1, kept.b + 2
            before = 0 if kept.hidden is None else kept.hidden.detach()
            kept.hidden = model(kept.inner.norm(replay[0])) + before / 2
            return mse(model, batch) * table.sum() * (kept.b - kept.a) + kept.hidden.mean()

        state = new_state().evolve(extras={"kept": kept})
        run(fh.chain(*hooks), 12, shuffled(), fh.backprop(loss_fn), state, **options)
        return [state.model, kept.inner.norm, kept.calls]

    train(fh.checkpoint("a"), pause_at(7))
    assert_same(train(resume="a"), train())


def test_other_objects_are_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"extras\['x'\].*SimpleNamespace.*got \[1\]"):
        fh.State(extras={"x": [1]})
