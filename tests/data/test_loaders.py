"""What is learnt about data of the shapes that people and other libraries give it."""

import pytest
import torch
from support import idle, noting, pause_at, run
from torch.utils.data import DataLoader, DistributedSampler

import fnhooks as fh
from fnhooks.data import reach


class Restarts:
    def __iter__(self):
        self.left = torch.randperm(3).tolist()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class Resets(Restarts):
    def __len__(self):
        return 3

    def reset(self):
        super().__iter__()

    def __iter__(self):
        self.reset()
        return self


@pytest.mark.parametrize("kind", [Restarts, Resets])
@pytest.mark.parametrize("cut", [2, 3, 4])
def test_an_iterator_that_starts_anew_gives_every_epoch_and_resumes(kind, cut):
    torch.manual_seed(0)
    data = kind()
    by_hand = [batch for _ in range(3) for batch in data]
    hook = fh.chain(noting(seen := [], lambda state: state.batch), fh.checkpoint("a"))
    torch.manual_seed(0)
    for stop in (cut, 0):
        state = fh.fit(
            fh.State(), kind(), idle, fh.chain(hook, pause_at(stop)), max_epochs=3, resume="a"
        )
    assert seen == by_hand and state.stop_reason == "reached max_epochs=3"
    assert fh.average(lambda model, batch: batch, kind())(None) == 1


def test_an_iterator_that_only_counts_its_passes_goes_on_where_it_is():
    class Counts(Restarts):
        def __iter__(self):
            self.passes = getattr(self, "passes", 0) + 1
            return self

    (data := Counts()).left = [3, 2, 1]
    state = run(fh.chain(), 9, data, state=run(fh.chain(), 1, data))
    assert (state.step, state.batch) == (3, 3) and "ran out" in state.stop_reason


def test_an_iterator_that_begins_only_once_runs_out():
    class Lazy(Restarts):
        left = None

        def __iter__(self):
            self.left = [3, 2, 1] if self.left is None else self.left
            return self

    state = run(fh.chain(), 9, Lazy())
    assert state.step == 3 and "ran out" in state.stop_reason


def test_data_whose_length_fails_has_none():
    class Unsure:
        def __iter__(self):
            return iter("abc")

        def __len__(self):
            raise ValueError("the length is undefined")

    with pytest.warns(UserWarning, match="is undefined.*counts as having no length") as warned:
        state = fh.fit(fh.State(), Unsure(), idle, max_epochs=2)
    assert (state.step, state.steps_per_epoch, len(warned)) == (6, None, 1)


def test_a_distributed_sampler_without_torchs_attributes_gets_each_epoch():
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

    sampler = DistributedLengthGroupedSampler(2, lengths=[1] * 4, num_replicas=1, rank=0)
    assert isinstance(sampler, DistributedSampler) and not hasattr(sampler, "shuffle")
    assert run(fh.chain(), 5, DataLoader(range(4), 2, sampler=sampler)).epoch == sampler.epoch == 2


def test_the_data_is_looked_through_as_often_however_long_the_run(monkeypatch):
    original, calls = reach._used, []
    monkeypatch.setattr(reach, "_used", lambda part: calls.append(part) or original(part))
    data = DataLoader(range(4), 2)
    run(fh.chain(fh.evaluate(lambda model: 1), fh.checkpoint("a")), 9, data)
    assert sum(part is data for part in calls) == 2
