"""After a kill, a resume is compared with the steps that followed its checkpoint."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    Augmented,
    NoLength,
    Reads,
    Wrapped,
    crash_at,
    echo,
    finish,
    idle,
    mse,
    new_state,
    noisy_mse,
    noting,
    pause_at,
    run,
    seed,
    shuffled,
    start,
    wait_for,
)
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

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
    assert caplog.messages == [
        "fnhooks: this resume is verified: the same as before in steps 6 to 9"
    ]
    assert not list(Path().glob("*/.*"))


def test_an_error_leaves_the_steps_so_far_and_a_pause_none(caplog):
    killed_and_resumed(sound, kill=7)
    run(fh.chain(fh.every(3)(fh.checkpoint("b")), pause_at(8)), 9)
    assert os.listdir("b") and not list(Path("b").glob(".*"))
    run(fh.chain(), 9, resume="b")
    assert "in steps 6 to 7" in caplog.messages[0] and "not verified" in caplog.messages[1]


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


@pytest.mark.parametrize("form", ["text {}".format, "/data/{}.jpg".format, lambda n: (0, f"{n}")])
def test_text_is_compared(form):
    def make(attempt):
        return fh.State(), [[form(n + attempt * (n == 7))] for n in range(20)], idle

    with pytest.warns(fh.InexactResume, match="step 8 has another batch"):
        killed_and_resumed(make)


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
            lambda s, b: (draws and random.random() and None) or None,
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


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_workers_whose_generators_no_state_holds_are_found():
    with pytest.warns(fh.InexactResume, match="step 3 has another batch"):
        killed_and_resumed(
            lambda n: (new_state(n), StatefulDataLoader(Augmented(), 4, num_workers=1), idle),
            at=2,
            kill=4,
        )


def dying(kind):
    """Its process dies of SIGTERM after the last step of the first epoch."""
    passes, fetched = itertools.count(), Path(f"{kind}.fetched")

    class Rolled(IterableDataset):
        def __iter__(self):
            for index in np.roll(range(8), next(passes) * (kind != "sound")).tolist():
                fetched.write_text(f"{index}")
                yield index

    data = (
        DataLoader(Rolled(), 2) if kind == "stream" else DataLoader(range(8), 2, sampler=Rolled())
    )
    hook = fh.chain(
        fh.at(99)(fh.checkpoint(kind)), fh.every_epoch()(noting([])), fh.pause_on_signal()
    )

    def step(state, batch):
        batch += 1  # A step may change its batch.
        if state.step == 3:
            signal.raise_signal(signal.SIGTERM)

    run(hook, 6, data, step, resume=kind)


def test_a_process_that_dies_of_a_signal_fetches_one_batch_but_not_from_a_stream(caplog):
    code = f"""
import multiprocessing, runpy
dying = runpy.run_path({__file__!r})["dying"]
for kind in ("sound", "rolled", "stream"):
    (child := multiprocessing.get_context("fork").Process(target=dying, args=[kind])).start()
    child.join()
    assert child.exitcode == -15
"""
    finish(start("-c", code))
    assert Path("stream.fetched").read_text() == "7" and len(os.listdir("stream")) == 1
    dying("sound")
    assert "not verified, since no steps were noted" in caplog.text
    with pytest.warns(fh.InexactResume, match="step 5 has another batch"):
        dying("rolled")


def test_on_a_machine_that_has_just_started_a_small_float_is_not_taken_for_a_time(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 120.0)
    run(fh.checkpoint("a"), 1, NoLength([0.25, 0.5]))
    with pytest.warns(fh.InexactResume, match="another batch"):
        run(fh.chain(), 2, NoLength([0.75, 0.5]), resume="a")


def test_equal_batches_with_no_loss_do_not_verify(caplog):
    killed_and_resumed(lambda attempt: (fh.State(), range(99), idle))
    assert "not verified, since the step returns no loss" in caplog.text


def test_one_equal_loss_does_not_verify_the_update_that_follows_it(caplog):
    killed_and_resumed(sound, kill=6)
    assert "not verified, since only one step was compared" in caplog.text


def cosine_by_hand(declared):
    def make(attempt):
        state = new_state()
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(state.optimizer, 1000)
        update = fh.backprop(mse)

        def step(state, batch):
            loss = update(state, batch)
            cosine.step()
            return loss

        return state.evolve(extras={"cosine": cosine} if declared else {}), shuffled(), step

    return make


def test_a_scheduler_that_was_not_saved_is_found_by_the_rate(caplog):
    with pytest.warns(fh.InexactResume, match=r"step 51 has the learning rate .*extras"):
        killed_and_resumed(cosine_by_hand(declared=False), at=50, kill=55)
    killed_and_resumed(cosine_by_hand(declared=True), at=50, kill=55, folder="b")
    assert "is verified" in caplog.text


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
    with pytest.warns(UserWarning) as said:
        train(1)
    assert [one.category for one in said] == [UserWarning, fh.InexactResume]
    assert "possible cause is that the config has changed" in str(said[1].message)


def endless(loader):
    while True:
        yield from loader


def shuffle_buffer(loader):
    buffer = []
    for batch in endless(loader):
        buffer.append(batch)
        if len(buffer) == 4:
            yield buffer.pop(torch.randint(4, ()).item())


def paused_and_resumed(make_data, cut):
    """Whether the resume is exact."""

    def train(*hooks, **options):
        return run(fh.chain(*hooks), cut + 4, make_data(), fh.backprop(mse), new_state(), **options)

    train(fh.checkpoint("a"), pause_at(cut))
    return train(resume="a").model[0].weight.equal(train().model[0].weight)


@pytest.mark.parametrize(
    ("make_data", "cut"),
    [
        (lambda: endless(shuffled()), 7),
        (lambda: endless(shuffled()), 272),
        (lambda: shuffle_buffer(DataLoader(shuffled().dataset, 4)), 12),
    ],
)
def test_after_a_pause_a_replay_that_gives_another_batch_is_told(make_data, cut, caplog):
    assert not paused_and_resumed(make_data, cut)
    (advice,) = (one.message for one in caplog.records if one.levelname == "WARNING")
    assert "generator of its own" in advice and "live(data)" in advice


def test_both_remedies_for_a_replay_work(caplog):
    def crops():
        return (shuffled().dataset[torch.randint(20, (4,))] for _ in itertools.count())

    for make_data in (
        lambda: endless(shuffled(generator=torch.Generator().manual_seed(0))),
        lambda: fh.live(crops()),
    ):
        assert paused_and_resumed(make_data, 7)
        shutil.rmtree("a")
    assert {one.levelname for one in caplog.records} == {"INFO"}


def test_losses_that_differ_near_zero_are_neither_verified_nor_called_inexact(caplog):
    def make(attempt):
        noise = random.Random(0)
        return fh.State(), range(99), lambda state, batch: noise.random() * 1e-8

    killed_and_resumed(make)
    assert caplog.messages == [
        "fnhooks: this resume is not verified, since its losses are so near 0 that their "
        "difference may be rounding"
    ]


def test_live_data_does_not_excuse_another_loss_on_the_same_batch():
    def crops():
        while True:
            yield torch.rand(3)

    def make(attempt):
        noise = random.Random(0)
        return fh.State(), fh.live(crops()), lambda state, batch: batch.sum() * noise.random()

    with pytest.warns(fh.InexactResume, match="step 6 has loss="):
        killed_and_resumed(make)


@pytest.mark.filterwarnings("ignore:This process")
def test_lost_sampler_state_is_told_if_the_batch_fetched_before_a_signal_cannot_be_compared():
    class Shuffle:
        def __init__(self):
            self.passes = 0

        def __len__(self):
            return 5

        def __iter__(self):
            self.passes += 1
            return iter(random.Random(self.passes).sample(range(5), 5))

    def train(*hooks):
        data = DataLoader(range(5), sampler=Shuffle(), collate_fn=iter)  # It cannot be read.
        run(fh.chain(fh.checkpoint("a"), *hooks), 14, data, resume="a")

    terminate = fh.tap(lambda state, step: os.kill(os.getpid(), signal.SIGTERM))
    hooks = fh.at(7)(terminate), fh.pause_on_signal()
    child = multiprocessing.get_context("fork").Process(target=train, args=hooks)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGTERM and WITNESS.exists()
    with pytest.warns(fh.InexactResume, match="passes"):
        train()
