"""What is learnt about data of the shapes that people and other libraries give it."""

import random
import weakref

import pytest
import torch
from support import Plain, Wrapped, idle, noting, pause_at, run
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset

import fnhooks as fh
from fnhooks.data import discovery, object_graph
from fnhooks.wrappers import rng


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


class Rewinds(Restarts):
    def _rewind(self):
        super().__iter__()

    def __iter__(self):
        self._rewind()
        return self


@pytest.mark.parametrize("kind", [Restarts, Resets, Rewinds])
@pytest.mark.parametrize("cut", [2, 3, 4])
def test_an_iterator_that_starts_anew_gives_every_epoch_and_resumes(kind, cut):
    torch.manual_seed(0)
    data, by_hand = kind(), []
    for _ in range(3):
        by_hand.extend(data)  # In Python 3.13, a comprehension would call `iter` twice.
    hook = fh.chain(noting(seen := [], lambda state: state.batch), fh.checkpoint("a"))
    torch.manual_seed(0)
    for stop in (cut, 0):
        state = fh.fit(
            fh.State(), kind(), idle, fh.chain(hook, pause_at(stop)), max_epochs=3, resume="a"
        )
    assert seen == by_hand and state.stop_reason == "reached max_epochs=3"
    assert fh.average(lambda model, batch: batch, kind())(None) == 1


def test_an_iterator_that_starts_anew_goes_on_where_it_is_with_a_returned_state():
    note, data = noting(seen := [], lambda state: state.batch), Rewinds()
    run(note, 6, data, state=run(note, 2, data))
    assert sorted(seen[:3]) == sorted(seen[3:]) == [0, 1, 2]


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

    state = fh.fit(fh.State(), Unsure(), idle, max_epochs=2)
    assert (state.step, state.steps_per_epoch) == (6, None)


def test_a_distributed_sampler_without_torchs_attributes_gets_each_epoch():
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

    sampler = DistributedLengthGroupedSampler(2, lengths=[1] * 4, num_replicas=1, rank=0)
    assert isinstance(sampler, DistributedSampler) and not hasattr(sampler, "shuffle")
    assert run(fh.chain(), 5, DataLoader(range(4), 2, sampler=sampler)).epoch == sampler.epoch == 2


def test_the_data_is_looked_through_at_the_start_and_at_a_save(monkeypatch):
    original, calls = object_graph._used, []
    data = DataLoader(range(4), 2)
    judge = fh.evaluate(fh.average(lambda model, batch: 1, data))
    monkeypatch.setattr(object_graph, "_used", lambda part: calls.append(part) or original(part))
    run(fh.chain(judge, fh.at([3, 6])(fh.checkpoint("a", final=False))), 9, data)
    # Also to try a save after the first step, and for the state that is returned.
    assert sum(part is data for part in calls) == 5


def test_thousands_of_parts_that_point_back_at_their_dataset_are_looked_into_once(monkeypatch):
    class Sample:
        def __init__(self, owner):
            self.owner, self.number = owner, torch.ones(1)

        def __getitem__(self, index):
            return self.owner.groups[index]

    original, calls, dataset = object_graph._used, [], Plain()
    dataset.groups = [[Sample(dataset) for _ in range(50)] for _ in range(50)]
    monkeypatch.setattr(object_graph, "_used", lambda part: calls.append(part) or original(part))
    assert len(discovery.DataParts(dataset).parts) > 2500
    assert sum(isinstance(part, Sample) for part in calls) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_thousand_generators_are_not_read_at_each_step(workers, monkeypatch):
    parts = [Plain(2) for _ in range(1000)]
    for part in parts:
        part.chance = random.Random(0)
    data, reads = DataLoader(ConcatDataset(parts), 2, num_workers=workers), []
    monkeypatch.setattr(rng, "get_state", lambda generator: reads.append(1))
    with fh.running(fh.State(), fh.pause_on_signal(), max_steps=50) as own:
        for _ in own.batches(data):
            own.step()
    assert 1000 <= len(reads) <= 4000


def test_a_dataset_may_hold_a_dead_proxy():
    class Holds(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    data = Holds()
    data.gone = data.dataset = weakref.proxy(torch.nn.ReLU())
    for steps in (1, 2, 5):
        assert run(fh.checkpoint("a"), steps, DataLoader(data, 2), resume="a").step == steps


def test_workers_that_open_a_file_and_draw_nothing_resume_in_silence():
    class Opened(Plain):
        def __getitem__(self, index):
            return self.file[index]

    def open_file(worker):
        torch.utils.data.get_worker_info().dataset.file = range(20)

    for steps in (7, 9):
        data = DataLoader(
            Opened(), 4, num_workers=1, persistent_workers=True, worker_init_fn=open_file
        )
        state = run(fh.checkpoint("a"), steps, data, resume="a")
    assert state.batch.tolist() == [12, 13, 14, 15]


def test_the_batch_size_of_a_loader_that_is_not_trained_on_may_change():
    for steps, size in ((2, 4), (3, 8)):
        data = Wrapped(DataLoader(range(20), 4))
        data.validation = DataLoader(range(20), size)
        state = run(fh.checkpoint("a"), steps, data, resume="a")
    assert state.batch.tolist() == [8, 9, 10, 11]
