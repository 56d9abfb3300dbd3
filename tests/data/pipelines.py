"""Kinds of data, each of which carries something that a resume must bring back."""

import itertools
import random

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from support import Augmented, NoLength, Plain, Wrapped, samples
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, Sampler
from torch.utils.data import get_worker_info as worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

SIZE = 12
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def loader(dataset=None, kind=DataLoader, **options):
    dataset = samples(SIZE) if dataset is None else dataset
    has_order = "sampler" in options or isinstance(dataset, IterableDataset)
    return kind(dataset, **{"batch_size": 3, "shuffle": None if has_order else True} | options)


def drawing(*args, **options):
    """A stock sampler that draws within a pass, from a generator that the step moves too."""
    return RandomSampler(range(SIZE), *args, generator=torch.default_generator, **options)


def forever(data):
    while True:
        yield from data


class Buffered(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        buffer = []
        for sample in samples(SIZE):
            buffer.append(sample)
            if len(buffer) > 4:
                yield buffer.pop(self.draw(len(buffer)))
        yield from buffer


def normal_draw(count):
    """NumPy makes normal numbers in pairs, and keeps the second in reserve."""
    return int(abs(np.random.randn()) * 100) % count


class Prefetching(Wrapped):
    def __iter__(self):
        self.batches = iter(self.inner)
        self.upcoming = next(self.batches, None)
        while self.upcoming is not None:
            batch, self.upcoming = self.upcoming, next(self.batches, None)
            yield batch


class CountsItsPasses(Sampler):
    epoch = 0

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(SIZE), SIZE))


class ShufflesInPlace(CountsItsPasses):
    def __init__(self):
        self.indices = list(range(SIZE))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class DrawsAsItGoes(CountsItsPasses):
    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class KeepsAnIterator(CountsItsPasses):
    def __init__(self):
        self.offsets = itertools.count()

    def __iter__(self):
        return iter(torch.randperm(SIZE).roll(next(self.offsets)).tolist())


class HasAState(CountsItsPasses):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class ShufflesItsSamples(IterableDataset):
    def __init__(self):
        self.items = list(samples(SIZE))

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class ShufflesItsTensors(IterableDataset):
    def __init__(self):
        self.x, self.y = samples(SIZE).tensors

    def __iter__(self):
        order = torch.randperm(SIZE)
        self.x, self.y = self.x[order], self.y[order]
        return zip(self.x, self.y, strict=True)


class ShortEpochs:
    def __init__(self, inner, lazily):
        self.inner = inner
        self.batches = None if lazily else forever(inner)

    def __iter__(self):
        self.batches = self.batches or forever(self.inner)
        return itertools.islice(self.batches, 3)


class FirstThree(Wrapped):
    def __len__(self):
        return 3

    def __iter__(self):
        return itertools.islice(self.inner, 3)


class CountsItsReads(Plain):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.reads / 100, y


class MakesItsGenerator(Plain):
    rng = None

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng(worker_info().seed if worker_info() else 1)
        x, y = super().__getitem__(index)
        return x + self.rng.random(), y


class MixesWithTheLast(Plain):
    last = torch.zeros(3)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        x, self.last = x + self.last, x
        return x, y


READS = 0


class CountsInAGlobal(Plain):
    def __getitem__(self, index):
        global READS
        READS += 1
        x, y = super().__getitem__(index)
        return x + READS / 100, y


class Noisy(IterableDataset):
    passes = 0

    def __iter__(self):
        for index in range(worker_info().id, SIZE, 2):
            x, y = samples(SIZE)[index]
            yield x + torch.rand(3) + self.passes + worker_info().seed % 7, y
        self.passes += 1


class KnowsItsPlace(IterableDataset):
    place = 0

    def __init__(self, size=SIZE):
        self.size = size

    def __iter__(self):
        while self.place < self.size:
            x, y = samples(SIZE)[self.place]
            self.place += 1
            yield x + torch.rand(3), y
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class SavesItsPlace(DataLoader):
    taken = to_skip = 0

    def __iter__(self):
        self.taken, self.to_skip = self.to_skip, 0
        for batch in itertools.islice(super().__iter__(), self.taken, None):
            self.taken += 1
            yield batch

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.to_skip = state["taken"]


class SkipsWhatItGave(Wrapped):
    taken = 0

    def __iter__(self):
        for batch in itertools.islice(self.inner, self.taken, None):
            self.taken += 1
            yield batch
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class Shuffles(CountsItsPasses):
    def __iter__(self):
        return iter(torch.randperm(SIZE).tolist())


class ByEpoch(Plain):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.epoch, y


def looked_at(data):
    next(iter(data))
    return data


def accelerated(data, **options):
    return prepare_data_loader(data, num_processes=1, process_index=0, **options)


def in_this_process():
    def torch_draw(count):
        return int(torch.randint(count, ()))

    return {
        "endless": lambda: forever(loader()),
        "endless and augmented": lambda: forever(loader(Augmented(SIZE))),
        "a buffer by torch": lambda: loader(Buffered(torch_draw)),
        "a buffer by random": lambda: loader(Buffered(random.randrange)),
        "a buffer by NumPy": lambda: loader(Buffered(normal_draw)),
        "a prefetcher": lambda: Prefetching(loader(Augmented(SIZE))),
        "no length": lambda: NoLength(loader(Augmented(SIZE))),
        "the step's generator": lambda: loader(generator=torch.default_generator),
        "several shuffles a pass": lambda: loader(sampler=drawing(num_samples=30)),
        "draws with replacement": lambda: loader(sampler=drawing(True, 70), batch_size=10),
        "a count of passes": lambda: loader(sampler=CountsItsPasses()),
        "a shuffle in place": lambda: loader(sampler=ShufflesInPlace()),
        "a sampler that draws as it goes": lambda: loader(sampler=DrawsAsItGoes()),
        "a sampler with an iterator": lambda: loader(sampler=KeepsAnIterator()),
        "a sampler with a state": lambda: loader(sampler=HasAState()),
        "shuffled samples": lambda: loader(ShufflesItsSamples()),
        "shuffled tensors": lambda: loader(ShufflesItsTensors()),
        "a kept iterator": lambda: ShortEpochs(loader(), lazily=False),
        "an iterator that is made late": lambda: ShortEpochs(loader(), lazily=True),
        "a count of reads": lambda: loader(CountsItsReads(SIZE)),
        "a late generator": lambda: loader(MakesItsGenerator(SIZE)),
        "a dataset with a state": lambda: loader(KnowsItsPlace()),
        "the same, with a short batch": lambda: loader(KnowsItsPlace(11)),
        "a subclass with a state": lambda: loader(kind=SavesItsPlace, shuffle=False),
        "torchdata": lambda: loader(Augmented(SIZE), StatefulDataLoader),
        "torchdata, own sampler": lambda: loader(None, StatefulDataLoader, sampler=Shuffles()),
        "a wrapper with a state": lambda: SkipsWhatItGave(loader()),
        "Accelerate": lambda: accelerated(loader(Augmented(SIZE))),
        "stateful Accelerate": lambda: accelerated(loader(), use_stateful_dataloader=True),
        "seedable Accelerate": lambda: accelerated(loader(), use_seedable_sampler=True),
    }


def with_workers():
    def distributed(dataset):
        return loader(dataset, sampler=DistributedSampler(dataset, 1, 0), **PERSISTENT)

    return {
        "workers": lambda: loader(Augmented(SIZE), num_workers=2),
        "persistent": lambda: loader(Augmented(SIZE), **PERSISTENT),
        "persistent and looked at": lambda: looked_at(loader(Augmented(SIZE), **PERSISTENT)),
        "persistent and wrapped": lambda: Wrapped(loader(Augmented(SIZE), **PERSISTENT)),
        "persistent and cut short": lambda: FirstThree(loader(Augmented(SIZE), **PERSISTENT)),
        "persistent and iterable": lambda: loader(Noisy(), **PERSISTENT),
        "persistent, by epoch": lambda: distributed(ByEpoch(SIZE)),
        "persistent, with a count": lambda: loader(CountsItsReads(SIZE), **PERSISTENT),
        "a worker's late generator": lambda: loader(MakesItsGenerator(SIZE), **PERSISTENT),
        "a worker's last sample": lambda: loader(MixesWithTheLast(SIZE), num_workers=1),
        "a worker's global": lambda: loader(CountsInAGlobal(SIZE), num_workers=1),
        "indices drawn ahead": lambda: loader(sampler=DrawsAsItGoes(), num_workers=1),
        "torchdata's workers": lambda: loader(Augmented(SIZE), StatefulDataLoader, num_workers=2),
        "torchdata, persistent": lambda: loader(Augmented(SIZE), StatefulDataLoader, **PERSISTENT),
        "torchdata's stream": lambda: loader(KnowsItsPlace(6), StatefulDataLoader, num_workers=2),
        "Accelerate's workers": lambda: accelerated(loader(Augmented(SIZE), **PERSISTENT)),
    }


PIPELINES = in_this_process() | with_workers()
