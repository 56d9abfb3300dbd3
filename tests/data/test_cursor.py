"""The way back to the same sample, through the data that people really have."""

import time

import pytest
import torch
from support import Wrapped, noting, pause_at, run
from torch.utils import data as td
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fnhooks as fh

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


def flat(batch):
    if isinstance(batch, dict):
        batch = list(batch.values())
    if isinstance(batch, list):
        return [n for part in batch for n in flat(part)]
    return torch.as_tensor(batch).flatten().tolist()


def seen_by(data, *hooks, folder="a", epochs=2, **options):
    """The samples that one call trains on."""
    torch.manual_seed(0)
    hook = fh.chain(noting(seen := [], lambda s: flat(s.batch)), fh.checkpoint(folder), *hooks)
    fh.fit(fh.State(), data(), lambda *_: None, hook, max_epochs=epochs, resume=folder, **options)
    return [n for batch in seen for n in batch]


class Counting(td.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        info = td.get_worker_info()
        return iter(range(info.id, self.size, info.num_workers) if info else range(self.size))


class Sized(Counting):
    def __len__(self):
        return self.size


SIZED = {
    "in order": lambda size: DataLoader(range(100), size),
    "shuffled": lambda size: DataLoader(range(100), size, shuffle=True),
    "workers": lambda size: DataLoader(
        range(100), size, True, num_workers=1, persistent_workers=True
    ),
    "iterable": lambda size: DataLoader(Sized(100), size),
    "wrapped": lambda size: Wrapped(DataLoader(range(100), size, shuffle=True)),
}


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize(
    "calls",  # (batch size, accumulate, the step to pause at)
    [
        [(5, 1, 12), (10, 1, 0)],
        [(10, 1, 6), (4, 1, 0)],
        [(5, 1, 12), (5, 4, 0)],
        [(5, 1, 3), (7, 1, 5), (7, 1, 6), (9, 2, 0)],
        [(1, 1, 1), (30, 1, 0)],
    ],
)
def test_another_batch_size_goes_on_from_the_same_sample(name, calls):
    seen, rows, ends, lengths = [], [], [], []
    watch = fh.log(lambda step, row: rows.append(row)), fh.every_epoch()(noting(ends))
    for size, accumulate, cut in calls:
        hooks = *watch, pause_at(cut), fh.at_start(noting(lengths, lambda s: s.max_steps))
        seen += seen_by(lambda size=size: SIZED[name](size), *hooks, accumulate=accumulate)
    assert seen == seen_by(lambda: SIZED[name](5), folder="whole")
    fractions = {row["step"]: row["epoch_fraction"] for row in rows}
    assert [fractions[step] for step in ends] == [1, 2] and ends[-1] == lengths[-1]
    assert all((f < 1) == (step < ends[0]) and 0 < f <= 2 for step, f in fractions.items())


def test_where_the_order_depends_on_the_batch_size_it_warns():
    seen_by(lambda: DataLoader(Counting(48), 4, num_workers=2), pause_at(3))
    with pytest.warns(UserWarning, match=r"batch size was \[4\] and is now \[6\]"):
        seen_by(lambda: DataLoader(Counting(48), 6, num_workers=2))


def hugging_face(streaming):
    import datasets

    table = datasets.Dataset.from_dict({"n": list(range(48))})
    return table.to_iterable_dataset(4) if streaming else table.with_format("torch")


def buffered():
    return hugging_face(True).shuffle(seed=1, buffer_size=6)


def distributed():
    return DataLoader(range(48), 4, sampler=td.DistributedSampler(range(48), 1, 0))


def own_generator():
    return DataLoader(range(48), 4, shuffle=True, generator=torch.Generator().manual_seed(1))


class Zipped:
    def __init__(self, **loaders):
        self.by_name = loaders

    def __iter__(self):
        return map(list, zip(*self.by_name.values(), strict=True))


class Noisy:
    def __init__(self):
        self.noise = torch.Generator().manual_seed(1)

    def __call__(self, items):
        return torch.tensor(items) + torch.rand((), generator=self.noise)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
EXACT = {
    "iterable, persistent": lambda: DataLoader(Counting(48), 4, **PERSISTENT),
    "iterable, unbatched": lambda: DataLoader(Counting(12), None, **PERSISTENT),
    "wrapped generator": lambda: Wrapped(own_generator()),
    "wrapped sampler": lambda: Wrapped(Wrapped(distributed())),
    "wrapped persistent": lambda: Wrapped(DataLoader(range(48), 4, True, **PERSISTENT)),
    "dict of loaders": lambda: Zipped(a=own_generator(), b=distributed()),
    "collate generator": lambda: DataLoader(range(48), 4, collate_fn=Noisy()),
    "table": lambda: DataLoader(hugging_face(False), 4, shuffle=True),
    "stream": lambda: DataLoader(buffered(), 4),
    "stream, persistent": lambda: DataLoader(buffered(), 4, **PERSISTENT),
    "stream, torchdata": lambda: StatefulDataLoader(hugging_face(True), 4),
    "stream, bare": lambda: hugging_face(True).batch(4),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_resume_sees_the_samples_of_the_unbroken_run(name):
    seen = [n for cut in (3, 12, 15, 0) for n in seen_by(EXACT[name], pause_at(cut), epochs=3)]
    assert seen == seen_by(EXACT[name], folder="whole", epochs=3)


def test_the_epoch_reaches_a_wrapped_sampler():
    assert seen_by(EXACT["wrapped sampler"]) == seen_by(distributed, folder="plain")


class SlowFirst(td.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.1 * (index == 0))
        return index


def test_data_that_is_out_of_order_warns():
    def data():
        return DataLoader(SlowFirst(), num_workers=2, in_order=False)

    seen_by(data, pause_at(3), epochs=1)
    with pytest.warns(UserWarning, match="in_order=False"):
        seen_by(data, epochs=1)


def test_a_shuffle_buffer_that_a_state_omits_loses_no_sample():
    def data():
        return StatefulDataLoader(buffered(), 4)

    seen = seen_by(data, pause_at(3), epochs=2) + seen_by(data, epochs=2)
    assert seen == seen_by(data, folder="whole", epochs=2)


@pytest.mark.parametrize("limit", [{"max_steps": 10}, {"max_epochs": 2}])
def test_a_split_inside_the_block_is_the_same_after_a_resume(limit):
    def own(seed, *hooks, **options):
        torch.manual_seed(seed)
        with fh.running(fh.State(), fh.chain(*hooks), **limit, **options) as own:
            part, _ = td.random_split(range(40), [20, 20])
            for batch in own.batches(DataLoader(part, 4, shuffle=True)):
                seen.append((batch.tolist(), torch.rand(())))
                own.step()

    seen = []
    for seed, cut in enumerate((3, 7, 0)):
        own(seed, fh.checkpoint("a"), pause_at(cut), resume="a")
    own(0)
    assert seen[:10] == seen[10:]


@pytest.mark.parametrize(("cut", "persistent"), [(2, False), (2, True), (4, False)])
def test_counts_that_a_state_dict_omits_are_restored(cut, persistent):
    from torchmetrics import SumMetric

    def count(*hooks, **options):
        (metric := SumMetric()).persistent(persistent)
        state = fh.State(extras={"sum": metric, "idle": torch.nn.ReLU()})
        hook = fh.chain(fh.every_epoch()(fh.tap(lambda *_: metric.reset())), *hooks)
        run(hook, 7, range(4), lambda state, batch: metric.update(1), state, **options)
        return metric.sum_value

    count(fh.checkpoint("a"), pause_at(cut))
    assert count(resume="a") == 3


def test_what_else_a_dataset_holds_is_left_alone():
    class Config(dict):
        __getattr__ = dict.__getitem__

    class Other(Counting):
        def set_epoch(self):
            raise AssertionError

    dataset = Counting(8)
    dataset.config, dataset.other, dataset.later = Config(), Other(1), lambda: unbound
    assert seen_by(lambda: Wrapped(DataLoader(dataset, 4))) == [*range(8)] * 2
    unbound = None
