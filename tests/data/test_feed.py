"""The place in the data, when one's own loop leaves or skips batches."""

import types

import numpy as np
import pytest
from support import Augmented, NoLength, assert_same, fired, mse, new_state, noting, run, shuffled
from torch import Generator
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fnhooks as fh

LOADERS = {
    "list": lambda: list(shuffled(40)),
    "shuffled": lambda: shuffled(40),
    "generator": lambda: shuffled(40, generator=Generator().manual_seed(1)),
    "random items": lambda: DataLoader(Augmented(40), 4, shuffle=True),
    "torchdata": lambda: StatefulDataLoader(Augmented(40), 4, shuffle=True),
}


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("name", LOADERS)
def test_leaving_between_a_fetch_and_its_step_resumes_exactly(name, accumulate):
    def train(folder, leave_after=None):
        state, data, step = new_state(), LOADERS[name](), fh.backprop(mse)
        hook = fh.at_end(fh.checkpoint(folder))
        with fh.running(state, hook, max_steps=12, resume=folder, reopen=True) as own:
            for batch in own.batches(data, accumulate=accumulate):
                if own.state.step == leave_after:
                    break
                own.step(step(own.state, batch))
        return own.state

    whole = train("whole")
    for cut in (0, 2, 3, 4, 9, 10):
        train(f"{cut}", cut)
        resumed = train(f"{cut}")
        assert_same([resumed.model, resumed.epoch], [whole.model, whole.epoch])


def test_a_batch_of_an_iterator_that_was_left_is_not_lost():
    with fh.running(fh.State(), max_steps=9) as own:
        for batch in own.batches(numbers := iter(range(7)), accumulate=2):
            if batch == [2, 3]:
                break
            own.step()
    run(noting(seen := [], lambda s: s.batch), 9, numbers, state=own.state, accumulate=2)
    assert seen == [[2, 3], [4, 5], [6]]


@pytest.mark.parametrize("data", [range(4), NoLength(range(4))])
def test_skipping_an_epochs_last_batch_still_ends_the_epoch(data):
    with fh.running(fh.State(), fh.every_epoch()(noting(seen := [])), max_epochs=2) as own:
        for batch in own.batches(data):
            if batch != 3:
                own.step()
    assert seen == [3, 6]


def test_a_batch_that_was_read_ahead_never_joins_other_data():
    hook = fh.chain(fh.every_epoch()(noting([])), noting(seen := [], lambda state: state.batch))
    for _ in range(20):  # The new iterator tends to get the address of the old one.
        state = run(hook, 1, iter([0, "old"]))
        run(hook, 2, iter(["new"]), state=state)
    assert set(seen) == {0, "new"}


def test_an_own_loop_with_an_epoch_limit_starts_as_fit_does():
    hook = fh.at_start(noting(seen := [], lambda state: state.max_steps))
    fh.fit(fh.State(), "abc", lambda state, batch: None, hook)
    with fh.running(fh.State(), hook, max_epochs=1) as own:
        list(map(own.step, own.batches([1, 2, 3])))
    assert seen == [3, 3] and fired(fh.every_epoch(), 3, data="abc") == [3]


@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: types.SimpleNamespace(x=x)])
def test_a_random_array_that_was_left_comes_again_whether_a_file_can_hold_it_or_not(wrap):
    class Noise:
        def __iter__(self):
            return (wrap(np.random.rand(2)) for _ in range(6))

    def seen(folder, leave_after=None):
        found, hook = [], fh.at_end(fh.checkpoint(folder))
        with fh.running(new_state(), hook, resume=folder, reopen=True) as own:
            for batch in own.batches(Noise()):
                if own.state.step == leave_after:
                    break
                found.append([*getattr(batch, "__dict__", batch)["x"], np.random.rand()])
                own.step()
        return found

    assert seen("a", 3) + seen("a") == seen("b")
