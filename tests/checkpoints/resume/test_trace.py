"""After a kill, a resume is compared with the steps that followed its checkpoint."""

import contextlib
import itertools
import json
import logging
import os
import random
import shutil
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    Reads,
    Wrapped,
    crash_at,
    echo,
    idle,
    mse,
    new_state,
    noisy_mse,
    noting,
    pause_at,
    run,
    seed,
    shuffled,
    wait_for,
)
from torch.utils.data import DataLoader, IterableDataset

import fnhooks as fh

WITNESS = Path("a/.fnhooks-witness")


@pytest.fixture(autouse=True)
def verdicts(caplog):
    caplog.set_level(logging.INFO, "fnhooks")


def killed_and_resumed(make, at=5, kill=10, folder="a", **options):
    """`make(attempt)` gives the state, the data and the step."""
    for attempt in range(2):
        state, data, step = make(attempt)
        hook = fh.chain(
            fh.at(at)(fh.checkpoint(folder, **options)), crash_at(0 if attempt else kill)
        )
        with contextlib.suppress(ZeroDivisionError):
            run(hook, at + 6, data, step, state, resume=folder)


def sound(attempt):
    return new_state(attempt), shuffled(), fh.backprop(noisy_mse)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("folder", ["a", "memory://witness"])
def test_an_exact_resume_is_verified_and_leaves_no_witness(folder, background, caplog):
    killed_and_resumed(sound, folder=f"{folder}{background}", background=background)
    assert caplog.messages[1:] == [
        "fnhooks: this resume is verified: the same as before in steps 6 to 9"
    ]
    assert not list(Path().glob("*/.*"))


def test_an_error_leaves_the_steps_so_far_and_a_pause_none(caplog):
    killed_and_resumed(sound, kill=7)
    run(fh.chain(fh.every(3)(fh.checkpoint("b")), pause_at(8)), 9)
    assert os.listdir("b") and not list(Path("b").glob(".*"))
    run(fh.chain(), 9, resume="b")
    assert "in steps 6 to 7" in caplog.messages[1] and "not verified" in caplog.messages[-1]


def test_a_batchs_text_is_no_difference_if_one_step_with_the_same_loss_is_all_there_is(caplog):
    def make(attempt):
        batches = [(torch.tensor(float(index)), f"on node {attempt}") for index in range(99)]
        return fh.State(), batches, lambda state, batch: batch[0]

    killed_and_resumed(make, kill=6)
    assert "verified: the same as before in step 6" in caplog.text


@pytest.mark.parametrize("background", [False, True])
def test_it_is_on_the_disk_four_steps_after_the_checkpoint_as_a_kill_would_find_it(
    background, caplog
):
    def copy(state, step):
        wait_for(WITNESS.exists)
        shutil.copytree("a", "b")

    saver = fh.at(2)(fh.checkpoint("a", background=background))
    run(fh.chain(saver, fh.at(6)(fh.tap(copy))), 7, step=echo)
    run(fh.chain(), 9, step=echo, resume="b")
    assert "verified: the same as before in steps 3 to 6" in caplog.text


def test_a_counter_in_the_steps_closure_is_found_by_the_loss():
    def make(attempt):
        calls = itertools.count(1)
        return fh.State(), range(99), lambda state, batch: {"g_loss": torch.tensor(1 / next(calls))}

    with pytest.warns(
        fh.InexactResume, match=r"step 6 has g_loss=1, and had 0.1666.*extras"
    ) as said:
        killed_and_resumed(make)
    assert len(said) == 1 and issubclass(fh.InexactResume, UserWarning)


def test_rounding_is_no_difference(caplog):
    killed_and_resumed(
        lambda n: (fh.State(), range(99), lambda s, b: torch.tensor(b * (1 + n * 3e-7)))
    )
    assert "verified: the same as before in steps 6 to 9, but for rounding" in caplog.text


def test_the_losses_are_read_once():
    with Reads() as reads:
        saver = fh.at(2)(fh.checkpoint("a", final=False))
        hook = fh.chain(saver, noting(seen := [], lambda state: reads.count))
        run(hook, 8, step=lambda state, batch: torch.ones(()))
    assert seen[2] == seen[4] < seen[5] == seen[7]


INCIDENTAL = {
    "times": lambda node: [time.time(), time.time_ns(), time.perf_counter(), time.ctime(node)],
    "paths": lambda node: [
        f"/scratch/node{node}/tmp{node}",
        f"node{node}/x.jpg",
        f"/my data {node}",
    ],
}


@pytest.mark.parametrize("kind", INCIDENTAL)
@pytest.mark.parametrize("sample", [torch.tensor, "text {}".format])
def test_paths_and_times_raise_no_alarm(kind, sample, caplog):
    def make(node):
        items = [(sample(n), *INCIDENTAL[kind](node)) for n in range(40)]
        return fh.State(), DataLoader(items, 2), lambda state, batch: 1.0

    killed_and_resumed(make)
    assert "is verified" in caplog.text


def test_a_duration_or_a_name_raises_no_alarm_where_the_loss_agrees(caplog):
    def make(node):
        return fh.State(), [(n, 0.01 * node, f"node{node}") for n in range(40)], lambda s, b: b[0]

    killed_and_resumed(make)
    assert "is verified" in caplog.text


@pytest.mark.parametrize("damage", ["cut", "flipped", "other", "folder"])
def test_a_damaged_witness_is_none(damage, caplog):
    for folder in "ab":
        with pytest.raises(ZeroDivisionError):
            run(fh.chain(fh.at(2)(fh.checkpoint(folder)), crash_at(7)), 9, step=echo)
    content = WITNESS.read_bytes()
    other = Path("b", WITNESS.name).read_bytes()
    forms = {"cut": content[:30], "flipped": content.replace(b": 3}", b": 7}"), "other": other}
    WITNESS.unlink()
    WITNESS.write_bytes(forms[damage]) if damage in forms else WITNESS.mkdir()
    assert run(fh.at(3)(fh.checkpoint("a")), 9, step=echo, resume="a").step == 9
    assert "not verified" in caplog.text


@pytest.mark.parametrize("change", [{"lr": 0.5}, {"size": 5}, {"accumulate": 2}, {}])
def test_a_change_that_was_asked_for_is_not_verified_and_no_warning(change, caplog):
    def train(*hooks, lr=0.05, size=4, accumulate=1):
        model, data = new_state().model, DataLoader(shuffled(60).dataset, size)
        state, options = fh.State(model, torch.optim.SGD(model.parameters(), lr)), {"retune": True}
        run(
            fh.chain(*hooks),
            9,
            data,
            fh.backprop(mse),
            state,
            resume="a",
            accumulate=accumulate,
            **options,
        )

    with pytest.raises(ZeroDivisionError):
        train(fh.at(2)(fh.checkpoint("a")), crash_at(7))
    train(**change)
    assert ("not verified" if change else "is verified") in caplog.text


@pytest.mark.parametrize("wrap", [iter, fh.live])
def test_endless_data_that_draws_for_each_batch_is_verified(wrap, caplog):
    def make(attempt):
        batches = (shuffled().dataset[torch.randint(20, (4,))] for _ in itertools.count())
        return new_state(attempt), wrap(batches), fh.backprop(mse)

    killed_and_resumed(make)
    assert "is verified" in caplog.text


def test_a_live_stream_that_has_moved_on_is_not_verified(caplog):
    killed_and_resumed(lambda attempt: (fh.State(), fh.live(itertools.count(100 * attempt)), echo))
    assert "not verified, since the data is live" in caplog.text


class Hidden(IterableDataset):
    """`kind` says what it keeps out of a checkpoint's sight."""

    def __init__(self, kind, attempt):
        self.kind, self.order, self.passes = kind, list(range(12)), 0
        self.draw = random.Random(attempt if kind == "unseeded" else 0).random

    def __iter__(self):
        self.passes += 1
        if self.kind == "in place":
            random.shuffle(self.order)
        pool = list(np.roll(self.order, self.passes * (self.kind == "passes")))
        while pool:
            item = pool.pop(random.randrange(len(pool)) if self.kind == "buffer" else 0)
            yield item + (self.draw() if self.kind in ("unseeded", "closure") else 0)


WRAPS = {
    "loader": lambda items: DataLoader(items, 3),
    "wrapped": lambda items: Wrapped(
        DataLoader(items, 3, collate_fn=lambda b: {"x": torch.tensor(b)})
    ),
    "text": lambda items: DataLoader(items, 3, collate_fn=lambda b: [f"{n}" for n in b]),
    "sampler": lambda items: DataLoader(
        type("Same", (), {"__getitem__": lambda _, n: n})(), 3, sampler=items
    ),
}


@given(
    kind=st.sampled_from(["statistics", "passes", "in place", "buffer", "unseeded", "closure"]),
    wrap=st.sampled_from(list(WRAPS)),
    at=st.integers(1, 10),
    accumulate=st.integers(1, 2),
    draws=st.booleans(),
)
def test_after_a_kill_it_warns_if_and_only_if_the_next_steps_differ(
    kind, wrap, at, accumulate, draws
):
    def attempt(number, folder):
        seed(number)
        hook = fh.chain(
            fh.at(at)(fh.checkpoint(folder)),
            noting(seen := [], lambda s: repr(s.batch)),
            crash_at(at + 4),
        )
        data, step = (
            WRAPS[wrap](Hidden(kind, number)),
            lambda s, b: (draws and random.random() and None) or zlib.crc32(repr(b).encode()),
        )
        with pytest.raises(ZeroDivisionError):
            run(hook, 99, data, step, resume=folder, accumulate=accumulate)
        return seen[-4:]

    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        differ = attempt(0, folder) != attempt(1, folder)
    assert [one.category for one in said] == [fh.InexactResume] * differ


def test_equal_batches_with_no_loss_do_not_verify(caplog):
    killed_and_resumed(lambda attempt: (fh.State(), range(99), idle))
    assert "not verified, since too few losses" in caplog.text


def test_one_equal_loss_does_not_verify_the_update_that_follows_it(caplog):
    killed_and_resumed(sound, kill=6)
    assert "not verified, since too few losses" in caplog.text


def test_a_decay_that_was_not_saved_is_found_by_the_rate():
    def make(attempt):
        calls = itertools.count(1)
        update = fh.backprop(mse)

        def step(state, batch):
            state.optimizer.param_groups[0]["lr"] = 0.01 / next(calls)
            return update(state, batch)

        return new_state(), shuffled(), step

    with pytest.warns(fh.InexactResume, match=r"step 6 has the learning rate .*extras"):
        killed_and_resumed(make)


def test_a_rate_that_follows_a_raised_limit_is_no_warning(caplog):
    def train(steps, *hooks):
        hook = fh.chain(fh.lr_schedule(lambda state, step: 1 - state.progress), *hooks)
        run(hook, steps, shuffled(), fh.backprop(mse), new_state(), resume="a")

    with pytest.raises(ZeroDivisionError):
        train(1000, fh.at(2)(fh.checkpoint("a")), crash_at(7))
    train(10)
    assert "not verified, since the run's length has changed" in caplog.text


def test_a_running_mean_beside_the_loss_is_not_compared(caplog):
    def make(attempt):
        seen = []
        step = lambda state, n: {"loss": n, "avg_loss": seen.append(n) or np.mean(seen)}  # noqa: E731
        return fh.State(), range(99), step

    killed_and_resumed(make)
    assert "is verified" in caplog.text


def test_a_changed_config_does_not_hide_a_difference():
    def train(attempt, *hooks):
        calls = itertools.count()
        hook = fh.chain(fh.run_record("a", {"started": attempt}), *hooks)
        run(hook, 9, step=lambda state, batch: next(calls), resume="a")

    with pytest.raises(ZeroDivisionError):
        train(0, fh.at(2)(fh.checkpoint("a")), crash_at(7))
    with pytest.warns(fh.InexactResume, match="possible cause is that the config has changed"):
        train(1)


def test_losses_that_differ_near_zero_are_neither_verified_nor_called_inexact(caplog):
    def make(attempt):
        calls = itertools.count(1)
        return fh.State(), range(99), lambda state, batch: next(calls) * 1e-9

    killed_and_resumed(make)
    assert caplog.messages[1:] == [
        "fnhooks: this resume is not verified, since its losses are so near 0 that their "
        "difference may be rounding"
    ]


def test_live_data_does_not_excuse_another_loss_on_the_same_batch():
    def crops():
        while True:
            yield torch.rand(3)

    def make(attempt):
        calls = itertools.count(1)
        return fh.State(), fh.live(crops()), lambda state, batch: batch.sum() * next(calls)

    with pytest.warns(fh.InexactResume, match="step 6 has loss="):
        killed_and_resumed(make)


def test_another_batch_is_named_as_the_cause_of_another_loss():
    def make(attempt):
        return fh.State(), [n + attempt * (n == 7) for n in range(20)], echo

    with pytest.warns(fh.InexactResume, match="step 8 has another batch"):
        killed_and_resumed(make)


@pytest.mark.parametrize("first_other_step", [3, 5])
def test_the_checkpoint_of_an_inexact_resume_outlives_pruning_and_restarts(first_other_step):
    def step(state, batch):
        return batch + (state.step + 1 >= first_other_step)

    with pytest.raises(ZeroDivisionError):
        run(fh.chain(fh.at(2)(fh.checkpoint("a")), crash_at(7)), 20, range(99), echo)
    with pytest.warns(fh.InexactResume, match=f"step {first_other_step} has") as said:
        run(fh.chain(fh.checkpoint("a", keep=1), pause_at(9)), 20, range(99), step, resume="a")
    run(fh.checkpoint("a", keep=1), 20, range(99), step, resume="a")
    assert len(said) == 1
    assert sorted(int(path.stem[-9:]) for path in Path("a").glob("*.pt")) == [2, 20]


def test_a_trace_with_lists_for_batches_and_no_rates_verifies_and_spares_nothing(caplog):
    with pytest.raises(ZeroDivisionError):
        run(fh.chain(fh.at(2)(fh.checkpoint("a")), crash_at(7)), 9, step=echo)
    trace = json.loads(WITNESS.read_bytes().partition(b"\n")[2])
    trace["ranks"] = [[[[[0, 1]], losses] for _, losses, _ in trace["ranks"][0]]]
    content = json.dumps(trace).encode()
    WITNESS.write_bytes(b"%d\n%s" % (zlib.crc32(content), content))
    run(fh.checkpoint("a", keep=1), 9, step=echo, resume="a")
    assert "is verified" in caplog.text and len(list(Path("a").glob("*.pt"))) == 1
