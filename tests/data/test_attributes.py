"""Data whose order depends on its earlier passes: a resume is exact, or it warns once."""

import contextlib
import itertools
import random
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Wrapped, idle, noting, run, seed
from torch.utils.data import DataLoader, IterableDataset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

import fnhooks as fh


class Order:
    """Six batches of four, as a sampler."""

    def __init__(self):
        self.indices, self.passes, self.generator = list(range(24)), 0, None

    def __len__(self):
        return 24


class CountsAtTheEnd(Order):
    def __iter__(self):
        yield from random.Random(self.passes).sample(self.indices, 24)
        self.passes += 1


class InPlace(Order):
    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class InPlaceByEpoch(Order):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        random.Random(getattr(self, "epoch", 0)).shuffle(self.indices)
        return iter(self.indices)


class LateGenerator(Order):
    def __iter__(self):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return iter(torch.randperm(24, generator=self.generator).tolist())


class NewGenerator(Order):
    def __init__(self):
        self.generator = random.Random(1)

    def __iter__(self):
        self.generator = random.Random(self.generator.random())
        return iter(self.generator.sample(range(24), 24))


class Stream(InPlace, IterableDataset):
    pass


class Buckets:
    def __init__(self):
        self.batches = np.arange(24).reshape(6, 4)

    def __len__(self):
        return 6

    def __iter__(self):
        np.random.shuffle(self.batches)
        yield from self.batches.tolist()


class Tensors:
    def __init__(self):
        self.tensors = [torch.arange(24)]

    def __len__(self):
        return 6

    def __iter__(self):
        order = torch.randperm(24)
        self.tensors = [tensor[order] for tensor in self.tensors]
        return iter(self.tensors[0].split(4))


def sampled(kind):
    return lambda: DataLoader(range(24), 4, sampler=kind())


def batches(data, steps, folder="a", hook=None):
    seed()
    seen = noting(found := [], lambda state: torch.as_tensor(state.batch).tolist())
    hook = fh.chain(hook or fh.chain(), seen, fh.checkpoint(folder))
    fh.fit(fh.State(), data(), idle, hook, max_steps=steps, resume=folder)
    return found


@contextlib.contextmanager
def one_warning(words):
    with pytest.warns(fh.InexactResume, match=words) as warned:
        yield
    assert sum("fnhooks" in str(one.message) for one in warned) == 1


def assert_exact(data, cut):
    assert batches(data, cut) + batches(data, 20) == batches(data, 20, "whole")


CARRYING = {
    "CountsAtTheEnd": sampled(CountsAtTheEnd),
    "InPlace": sampled(InPlace),
    "InPlaceByEpoch": sampled(InPlaceByEpoch),
    "Stream": lambda: DataLoader(Stream(), 4),
    "Buckets": lambda: DataLoader(range(24), batch_sampler=Buckets()),
    "Tensors": Tensors,
}


@pytest.mark.parametrize("name", CARRYING)
@pytest.mark.parametrize("cut", [2, 6, 8, 12])
def test_an_order_that_depends_on_earlier_passes_resumes_exactly(name, cut):
    assert_exact(CARRYING[name], cut)


class KeepsStatistics(Order):
    def __init__(self):
        super().__init__()
        self.generator, self.given = torch.Generator().manual_seed(1), []

    def __iter__(self):
        self.passes, self.began = self.passes + 1, time.time()
        for index in torch.randperm(24, generator=self.generator).tolist():
            self.given.append(index)
            yield index


class ShufflesACopy(Order):
    def __iter__(self):
        self.indices = sorted(self.indices)
        random.shuffle(self.indices)
        return iter(self.indices)


class CountsAndIsTold(Order):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch, self.passes = self.epoch + 1, self.passes + 1
        return iter(random.Random(self.epoch).sample(self.indices, 24))


@pytest.mark.parametrize("kind", [KeepsStatistics, ShufflesACopy, CountsAndIsTold])
def test_an_equal_first_batch_clears_the_attributes_that_have_changed(kind):
    def data():
        (sampler := kind()).epoch = 0
        return DataLoader(range(24), 4, sampler=sampler)

    assert batches(data, 8) + batches(data, 20) == batches(data, 20, "whole")


class SeededByEpoch(Order):
    def set_epoch(self, epoch):
        self.epoch, self.generator = epoch, np.random.default_rng([1, epoch])
        self.indices = self.generator.permutation(24).tolist()

    def __iter__(self):
        return (index + self.generator.random() for index in self.indices)


class Numbers:
    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("cut", [2, 6, 8, 12])
@pytest.mark.parametrize("kind", [SeededByEpoch, NewGenerator])
def test_a_generator_that_each_pass_makes_anew_resumes_exactly(kind, cut):
    def data():
        return DataLoader(Numbers(), 4, sampler=kind())

    assert batches(data, cut) + batches(data, 20) == batches(data, 20, "whole")


@pytest.mark.parametrize("cut", [6, 8])
def test_a_generator_that_is_made_at_its_first_use_resumes_exactly(cut):
    assert_exact(sampled(LateGenerator), cut)


class ShuffledWhenTold(Order):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.indices)

    def __iter__(self):
        return iter(self.indices)


@pytest.mark.parametrize("cut", [6, 8])
def test_a_shuffle_in_place_in_set_epoch_resumes_exactly(cut):
    assert_exact(sampled(ShuffledWhenTold), cut)


@pytest.mark.parametrize("cut", [2, 6, 8, 12])
def test_what_a_sampler_keeps_in_the_extras_resumes_exactly_and_is_advanced_once_a_pass(cut):
    class Curriculum(Order):
        def __iter__(self):
            self.kept.level += 1
            self.kept.chance.shuffle(self.kept.order)
            return iter(self.kept.order)

    def train(steps, folder="a"):
        sampler = Curriculum()
        sampler.kept = SimpleNamespace(level=0, chance=random.Random(0), order=list(range(24)))
        note = noting(seen := [], lambda state: (state.batch.tolist(), sampler.kept.level))
        state, data = (
            fh.State(extras={"kept": sampler.kept}),
            DataLoader(range(24), 4, sampler=sampler),
        )
        run(fh.chain(note, fh.checkpoint(folder)), steps, data, state=state, resume=folder)
        return seen

    assert train(cut) + train(20) == train(20, "whole")


SPLITS = {
    "in order": lambda part: DataLoader(part, 4),
    "workers": lambda part: DataLoader(part, 4, num_workers=1),
    "torchdata": lambda part: StatefulDataLoader(part, 4),
    "a list": lambda part: list(DataLoader(part, 4)),
}


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize(("name", "cut"), [*((name, 2) for name in SPLITS), ("in order", 6)])
def test_a_split_that_is_not_seeded_is_noticed(name, cut):
    def data():
        part, _ = random_split(range(48), [24, 24], torch.Generator().manual_seed(next(seeds)))
        return SPLITS[name](part)

    seeds = itertools.count()
    batches(data, cut)
    refused = pytest.raises(ValueError, match="random_split")
    with one_warning("another batch") if name == "a list" else refused:
        batches(data, 20)


def test_a_count_that_the_script_brings_back_itself_gives_no_warning():
    def train(steps, folder="a"):
        sampler = CountsAtTheEnd()
        told = fh.tap(lambda state, step: setattr(sampler, "passes", state.epoch))
        return batches(sampled(lambda: sampler), steps, folder, fh.at_start(told))

    assert train(8) + train(12) + train(20) == train(20, "whole")


class WithASecondTask(Wrapped):
    def __init__(self):
        self.inner, self.other = DataLoader(range(24), 4), itertools.cycle(torch.arange(5))

    def __iter__(self):
        return (batch + 100 * next(self.other) for batch in self.inner)


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(10_000)[:24].tolist())


def counting_in_a_closure():
    passes = itertools.count()

    class Rolled:
        def __iter__(self):
            return iter(torch.arange(24).roll(next(passes)).split(4))

    return Rolled()


def test_a_replay_that_begins_with_another_batch_warns():
    def data():
        return DataLoader(Unseeded(), 4)

    batches(data, 8)
    with one_warning("the epoch begins with another batch"):
        batches(data, 20)


class Endless(DataLoader):
    """It keeps its workers by keeping one iterator, as the loaders of timm and YOLO do."""

    def __init__(self):
        order = torch.utils.data.RandomSampler(range(24), num_samples=999)
        super().__init__(range(24), 4, sampler=order)
        self.other = super().__iter__()

    def __len__(self):
        return 6

    def __iter__(self):
        return itertools.islice(self.other, 6)


@pytest.mark.parametrize(
    ("data", "cut"),
    [(WithASecondTask, 6), (WithASecondTask, 8), (Endless, 6), (counting_in_a_closure, 8)],
)
def test_an_iterator_that_outlasts_its_pass_resumes_exactly(data, cut):
    assert_exact(data, cut)


@pytest.mark.parametrize("cut", [6, 8])
def test_an_iterator_that_is_made_anew_for_each_pass_gives_no_warning(cut):
    class Prefetcher(Wrapped):
        def __init__(self):
            self.inner = DataLoader(range(24), 4, shuffle=True)
            self.ahead = iter(self.inner)

        def __iter__(self):
            self.ahead = iter(self.inner)
            yield from self.ahead

    assert batches(Prefetcher, cut) + batches(Prefetcher, 20) == batches(Prefetcher, 20, "whole")


def test_times_and_paths_in_a_batch_may_differ():
    def train(scratch, steps):
        data = ({"x": torch.tensor(n), "at": time.time(), "file": scratch} for n in range(9))
        hook = fh.checkpoint("a")
        return fh.fit(fh.State(), data, idle, hook, max_steps=steps, resume="a").batch["x"]

    assert [train("/node1", 3), train("/node2", 4)] == [2, 3]


def test_a_returned_state_may_go_on_with_other_data():
    state = fh.fit(fh.State(), Wrapped(DataLoader(range(24), 4)), idle, max_steps=2)
    with warnings.catch_warnings(action="error"):
        state = fh.fit(state, Wrapped(DataLoader(range(100, 124), 4)), idle, max_steps=3)
    assert state.batch.tolist() == [108, 109, 110, 111]
