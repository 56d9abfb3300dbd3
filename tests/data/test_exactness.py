"""Whatever the data carries, a run takes a plain loop's batches, and a resume the same."""

import itertools
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pipelines
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import PERSISTENT, PIPELINES, SIZE, loader
from support import Augmented, Plain, Wrapped, pause_at, run, samples, seed
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, random_split

import fnhooks as fh
from fnhooks.data import journal

STEPS = 11


def noting_step(seen):
    """It moves every global generator, as dropout and mixup do."""

    def step(state, batch):
        batches = batch if isinstance(batch, fh.Group) else [batch]
        noise = torch.rand(()).item() + random.random() + np.random.randn()
        seen.append(([one[0].tolist() for one in batches], noise))

    return step


def train(build, cuts=(), steps=STEPS, hook=(), **options):
    """What the steps have seen, in a run that is paused at each cut and built anew."""
    seen = []
    with tempfile.TemporaryDirectory() as folder:
        for cut in (*cuts, None):
            seed()
            hooks = fh.chain(*hook, pause_at(cut), fh.at([])(fh.checkpoint(folder)))
            run(hooks, steps, build(), noting_step(seen), resume=folder, **options)
    return seen


def by_hand(build, steps=STEPS):
    seed()
    data, seen = build(), []
    step = noting_step(seen)
    for epoch in itertools.count():
        for batch in data:
            step(None, batch)
            if len(seen) == steps:
                return seen
        assert epoch < steps


@pytest.mark.parametrize("name", PIPELINES)
def test_a_run_that_is_cut_again_and_again_takes_the_batches_of_a_plain_loop(name):
    build = PIPELINES[name]
    expected = train(build) if name == "persistent, by epoch" else by_hand(build)
    assert train(build, cuts=[3, 4, 6, 7, 9]) == expected


@settings(max_examples=settings().max_examples // 2)
@given(
    name=st.sampled_from(list(PIPELINES)),
    cuts=st.sets(st.integers(1, 7), min_size=1, max_size=2).map(sorted),
    accumulate=st.integers(1, 3),
    looks_ahead=st.booleans(),
)
def test_cut_and_resumed_equals_unbroken(name, cuts, accumulate, looks_ahead):
    hook = [fh.every_epoch()(fh.chain())] if looks_ahead else []
    options = {"steps": 8, "hook": hook, "accumulate": accumulate}
    assert train(PIPELINES[name], cuts, **options) == train(PIPELINES[name], **options)


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("cut", [4, 6])
def test_a_returned_state_goes_on_with_the_same_batches(name, cut):
    seed()
    data, seen = PIPELINES[name](), []
    step = noting_step(seen)
    state = run(fh.chain(), cut, data, step)
    run(fh.chain(), STEPS, data, step, state)
    assert seen == train(PIPELINES[name])


@pytest.mark.parametrize("name", ["the step's generator", "several shuffles a pass"])
@pytest.mark.parametrize("cut", [3, 4, 5])
def test_a_loop_that_is_left_after_a_fetch_resumes_with_that_batch(name, cut):
    seen = []
    for last in (cut, None):
        seed()
        hook = fh.at_end(fh.checkpoint("a"))
        with fh.running(fh.State(), hook, max_steps=STEPS, resume="a", reopen=True) as own:
            for batch in own.batches(PIPELINES[name]()):
                if own.state.step == last:
                    break
                own.step(noting_step(seen)(own.state, batch))
    assert [batch for batch, _ in seen] == [batch for batch, _ in by_hand(PIPELINES[name])]


def test_spawned_workers_resume_exactly():
    def build():
        options = {"num_workers": 1, "persistent_workers": True}
        return loader(Augmented(SIZE), multiprocessing_context="spawn", **options)

    assert train(build, cuts=[6]) == by_hand(build)


def test_a_full_journal_stops_growing_and_stays_exact(monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 5)
    build = PIPELINES["endless and augmented"]
    sizes = []
    for steps in (20, 80):
        seed()
        run(fh.at_end(fh.checkpoint(str(steps))), steps, build(), noting_step(seen := []))
        sizes.append(next(Path(str(steps)).glob("*.pt")).stat().st_size)
    assert sizes[1] < sizes[0] + 1000
    assert train(build, cuts=[3, 30, 70], steps=80) == seen
    seed()
    run(fh.chain(), 80, build(), noting_step(unsaved := []))
    assert unsaved == seen


@pytest.mark.parametrize("data", [[1, 2], loader(Plain()), fh.live(iter("ab"))])
def test_lists_stock_loaders_and_live_data_keep_no_journal(data, monkeypatch):
    monkeypatch.setattr(journal, "Journal", None)
    assert run(fh.checkpoint("a"), 2, data).step == 2


class NotesItsReads(Augmented):
    def __getitem__(self, index):
        with open("reads", "a") as file:
            file.write(".")
        return super().__getitem__(index)


def test_a_resume_with_workers_loads_few_of_the_finished_batches():
    def build():
        return DataLoader(NotesItsReads(200), shuffle=True, num_workers=2)

    run(fh.at_end(fh.checkpoint("a")), 150, build())
    os.remove("reads")
    run(fh.chain(), 151, build(), resume="a")
    assert len(Path("reads").read_text()) < 10


def test_a_dataset_with_a_state_is_loaded_and_not_replayed(monkeypatch):
    run(fh.at_end(fh.checkpoint("a")), 3, loader(pipelines.KnowsItsPlace()))
    reads = []
    monkeypatch.setattr(pipelines, "samples", lambda size: reads.append(1) or samples(size))
    run(fh.chain(), 4, loader(pipelines.KnowsItsPlace()), resume="a")
    assert len(reads) == 3


class KeepsTexts(IterableDataset):
    def __init__(self):
        self.texts = [f"private {index}" for index in range(SIZE)]
        self.left_over, self.last = [], None

    def __iter__(self):
        random.shuffle(self.texts)
        for text in self.texts:
            self.last = text
            self.left_over.append(text)
            if len(self.left_over) > 2:
                yield self.left_over.pop(0)


@pytest.mark.parametrize("cut", [2, 15])
def test_a_checkpoint_holds_no_sample_even_of_a_batch_that_was_left(cut):
    def texts(last):
        seed()
        seen = []
        hook = fh.at([])(fh.checkpoint(folder))
        with fh.running(fh.State(), hook, max_steps=30, resume=folder, reopen=True) as own:
            for text in own.batches(KeepsTexts()):
                if own.state.step == last:
                    break
                seen.append(text)
                own.step()
        return seen

    folder = "a"
    before = texts(cut)
    assert not any(b"private" in path.read_bytes() for path in Path("a").glob("*.pt"))
    resumed = before + texts(None)
    folder = "b"
    assert resumed == texts(None)


@pytest.mark.parametrize("cut", [2, 3])
def test_a_resume_whose_split_differs_is_refused(cut):
    def build():
        return loader(random_split(samples(18), [9, 9])[0])

    run(fh.at_end(fh.checkpoint("a")), cut, build())
    with pytest.raises(ValueError, match="random_split"):
        run(fh.at_start(lambda state, step: 1 / 0), 5, build(), resume="a")


def test_what_a_hook_has_set_on_the_dataset_comes_back():
    def build():
        built.append(loader(pipelines.CountsItsReads(SIZE)))
        return built[-1]

    built = []
    harder = fh.at(2)(fh.tap(lambda state, step: setattr(built[-1].dataset, "reads", 500)))
    assert train(build, [3, 8], hook=[harder]) == train(build, hook=[harder]) != train(build)


# `set_epoch`.


def orders(epochs):
    sampler = DistributedSampler(range(8), 1, 0)
    return [index for epoch in epochs for index in sampler.set_epoch(epoch) or sampler]


def indices_of(data, state=None, **options):
    seen = []
    state = fh.fit(state or fh.State(), data, lambda state, index: seen.append(index), **options)
    return seen, state


@pytest.mark.parametrize("wrap", [lambda data: data, Wrapped, pipelines.accelerated])
def test_an_epoch_that_the_script_has_set_is_never_undone(wrap):
    sampler = DistributedSampler(range(8), 1, 0)
    data = wrap(DataLoader(range(8), sampler=sampler, collate_fn=sum))
    assert indices_of(data, max_epochs=2)[0] == indices_of(data, max_epochs=2)[0] == orders([0, 1])
    for epoch in (0, 1, 2, 5, 5):
        (data if hasattr(data, "set_epoch") else sampler).set_epoch(epoch)
        seen, state = indices_of(data)
        assert seen == orders([epoch])
    assert indices_of(data, state, max_epochs=3)[0] == orders([6, 7])


def test_the_epoch_that_the_script_has_set_counts_on_after_a_resume():
    def build():
        sampler = DistributedSampler(range(SIZE), 1, 0)
        sampler.set_epoch(5)
        return loader(sampler=sampler)

    assert train(build, cuts=[2, 4, 9]) == train(build)


def test_the_epoch_reaches_a_sampler_that_its_wrapper_forgets():
    class Forgets(Wrapped):
        def set_epoch(self, epoch):
            pass

    data = DataLoader(range(8), sampler=DistributedSampler(range(8), 1, 0), collate_fn=sum)
    assert indices_of(Forgets(data), max_epochs=3)[0] == orders([0, 1, 2])


class EpochAsSample(IterableDataset):
    def set_epoch(self, epoch):
        self.told = epoch

    def __iter__(self):
        return iter([self.told])


def test_persistent_workers_learn_the_epoch():
    data = DataLoader(EpochAsSample(), None, **PERSISTENT)
    assert indices_of(data, max_epochs=3)[0] == [0, 0, 1, 1, 2, 2]
    build = PIPELINES["persistent, by epoch"]
    dataset = pipelines.ByEpoch(SIZE)
    expected = train(lambda: loader(dataset, sampler=DistributedSampler(dataset, 1, 0)))
    assert [batch for batch, _ in train(build)] == [batch for batch, _ in expected]


def test_an_evaluation_on_accelerates_training_loader_changes_no_batch():
    built = []

    def build():
        built.append(PIPELINES["Accelerate's workers"]())
        return built[-1]

    evaluation = fh.evaluate(lambda model: fh.average(lambda model, batch: 1.0, built[-1])(model))
    assert train(build, hook=[fh.every(3)(evaluation)]) == train(build)


@pytest.mark.parametrize("cut", [3, 4, 6])
def test_a_datas_settings_that_a_hook_has_changed_come_back(cut):
    class Mixed(Plain):
        def __init__(self):
            super().__init__(SIZE)
            self.mix = [0.5, 0.5]

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x * self.mix[0], y

    def build():
        subsets.append(torch.utils.data.Subset(Mixed(), list(range(SIZE))))
        return loader(subsets[-1])

    def change(state, step):
        subsets[-1].dataset.mix = [0.9, 0.1]
        subsets[-1].indices = [index // 2 for index in range(SIZE)]

    subsets, hook = [], [fh.at(2)(fh.tap(change))]
    assert train(build, [cut], hook=hook) == train(build, hook=hook)


def test_a_wrapper_with_a_state_that_skips_samples_which_draw_loses_none_and_says_so():
    def build():
        return pipelines.SkipsWhatItGave(loader(Plain(SIZE)))

    with pytest.warns(fh.InexactResume, match="state_dict"):
        resumed = train(build, [2], steps=4)
    assert [batch for batch, _ in resumed] == [batch for batch, _ in by_hand(build, 4)]
