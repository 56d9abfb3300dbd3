"""An epoch that goes on among other ranks. Each rank is played in turn, from the same file."""

import collections
import itertools
import tempfile
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import idle, load, noting, pause_at
from torch.utils.data import DataLoader, DistributedSampler

import fnhooks as fh


def attempt(data, steps, source, folder):
    hook = fh.chain(noting(seen := [], lambda state: state.batch), fh.checkpoint(folder))
    pause = lambda state, step: pause_at(step if len(seen) == steps else 0)(state, step)  # noqa: E731
    state = fh.fit(fh.State(), data, idle, fh.chain(hook, pause), max_epochs=1, resume=source)
    return [index for batch in seen for index in batch.tolist()], state


legs = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 3))


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(20, 60), st.lists(legs, min_size=2, max_size=4), st.booleans(), st.booleans())
def test_no_sample_is_lost_or_repeated_but_for_the_padding(size, legs, shuffle, drop_last):
    seen, folders = [], [None]
    for number, (replicas, batch_size, steps) in enumerate(legs, 1):
        sources, folders = itertools.cycle(folders), []
        for rank, source in zip(range(replicas), sources, strict=False):
            sampler = DistributedSampler(range(size), replicas, rank, shuffle, drop_last=drop_last)
            data, folder = (
                DataLoader(range(size), batch_size, sampler=sampler),
                tempfile.mkdtemp(dir="."),
            )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*the samples are the same")
                own, state = attempt(data, steps * (number < len(legs)), source, folder)
            seen, folders = seen + own, [*folders, folder]
        if not state.paused:
            break
    counts = collections.Counter(seen)
    lost, repeated = size - len(counts), len(seen) - len(counts)
    assert state.epoch == 1 and max(lost, repeated) < replicas and (drop_last or not lost)


def test_a_file_that_does_not_name_its_sampler_goes_on_in_another_order():
    def loader(replicas, batch_size):
        return DataLoader(range(96), batch_size, sampler=DistributedSampler(range(96), replicas, 0))

    attempt(loader(2, 4), 5, None, "a")
    saved = load("a/checkpoint-000000005.pt")
    del saved["ranks"][0]["data"]["sharing"]
    torch.save(saved | {"ranks": saved["ranks"] * 2}, "old.pt")
    with pytest.warns(fh.InexactResume, match="data order differs"):
        assert len(attempt(loader(1, 8), 0, "old.pt", "b")[0]) == 56
    with pytest.warns(fh.InexactResume, match="data order differs"):
        assert len(attempt(DataLoader(range(96), 8, shuffle=True), 0, "old.pt", "c")[0]) == 56
