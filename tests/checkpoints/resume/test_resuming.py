"""An interrupted run equals an unbroken one."""

import contextlib
import random
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ROOT,
    Augmented,
    Clock,
    NoLength,
    Plain,
    Stream,
    Wrapped,
    assert_same,
    assert_same_run,
    crash_at,
    echo,
    end_at,
    finish,
    fired,
    load,
    mse,
    new_state,
    noisy_mse,
    noting,
    passing_on,
    pause_at,
    run,
    samples,
    saved_steps,
    scripted,
    seed,
    shuffled,
    start,
)
from torch.utils import data as td
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fnhooks as fh
from fnhooks.online import live, paired
from fnhooks.testing import triggers

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:Detected call of")


def generator():
    return torch.Generator().manual_seed(3)


class OwnGenerators(td.IterableDataset):
    def __init__(self):
        self.order, self.noise = random.Random(1), np.random.default_rng(2)

    def __iter__(self):
        for index in self.order.sample(range(20), 20):
            x, y = samples()[index]
            yield x + self.noise.random(), y


class Positioned:
    """A loader with a `state_dict`, whose state after a pass stands at the end of that pass."""

    def __init__(self):
        self.batches, self.at, self.start = list(DataLoader(samples(), 4)), 0, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        return self.rest()

    def rest(self):
        while self.at < len(self.batches):
            self.at += 1
            yield self.batches[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def distributed():
    return DataLoader(samples(), 4, sampler=td.DistributedSampler(samples(), 1, 0))


def with_replacement():
    sampler = td.RandomSampler(samples(), True, num_samples=40, generator=generator())
    return DataLoader(samples(), 8, sampler=sampler)


LOADERS = {
    "list": lambda: list(DataLoader(samples(), 4)),
    "no length": lambda: NoLength(shuffled()),
    "shuffled": shuffled,
    "generator": lambda: shuffled(generator=generator()),
    "random items": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "set_epoch": distributed,
    "weighted": lambda: DataLoader(samples(), 4, sampler=td.WeightedRandomSampler([1] * 20, 20)),
    "replacement": with_replacement,
    "no batching": lambda: DataLoader(list(DataLoader(samples(), 4)), None, shuffle=True),
    "iterable": lambda: DataLoader(Stream(), 4),
    "own generators": lambda: DataLoader(OwnGenerators(), 4),
    "state_dict": Positioned,
    "torchdata": lambda: StatefulDataLoader(Augmented(), 4, shuffle=True),
    "torchdata generator": lambda: StatefulDataLoader(Plain(), 4, True, generator=generator()),
    "torchdata iterable": lambda: StatefulDataLoader(Stream(), 4),
    "wrapped": lambda: Wrapped(DataLoader(Augmented(), 4, True, generator=generator())),
    "wrapped set_epoch": lambda: Wrapped(distributed()),
    "paired": lambda: paired(shuffled(), DataLoader(Augmented(12), 4, True, generator=generator())),
    "paired no length": lambda: paired(DataLoader(Stream(), 4), shuffled(8)),
}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
WORKER_LOADERS = {
    "workers": lambda: shuffled(num_workers=2),
    "workers generator": lambda: DataLoader(Plain(), 4, True, num_workers=2, generator=generator()),
    "workers random items": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "workers iterable": lambda: DataLoader(Stream(), 8, num_workers=2),
    "persistent": lambda: shuffled(**PERSISTENT),
    "persistent replayed": lambda: DataLoader(Plain(), 4, shuffle=True, **PERSISTENT),
    "torchdata workers": lambda: StatefulDataLoader(Plain(), 4, shuffle=True, num_workers=2),
    "torchdata persistent": lambda: StatefulDataLoader(samples(), 4, shuffle=True, **PERSISTENT),
}


def any_loss(model, batch):
    if isinstance(batch[0], torch.Tensor):
        return noisy_mse(model, batch)
    return mse(model, batch[0]) + mse(model, batch[1])


HALF = {"batch_size": lambda batch: len(batch[0])}


def train(make_loader, make_hook=lambda state: fh.chain(), *others, value=0, half=False, **options):
    """`value` seeds the process: a resumed run must owe nothing to it."""
    state = new_state(value)
    if half:
        state.model.bfloat16().register_forward_pre_hook(lambda model, x: x[0].bfloat16())
    step = fh.backprop(any_loss, **HALF if half else {})
    hook = fh.chain(make_hook(state), *others)
    return fh.fit(state, make_loader(), step, hook, **{"max_steps": 12} | options)


@pytest.mark.parametrize("look_ahead", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_at_any_step_is_exact(name, look_ahead):
    def hook(state):
        return fh.every_epoch()(noting([])) if look_ahead else fh.chain()

    whole = train(LOADERS[name], hook, fh.checkpoint("a", keep=None))
    for cut in range(1, 12):
        resumed = train(LOADERS[name], hook, value=1, resume=f"a/checkpoint-{cut:09d}.pt")
        assert_same_run(resumed, whole)


@pytest.mark.parametrize("name", [*LOADERS, "torchdata workers", "persistent"])
def test_a_run_that_is_resumed_again_and_again_is_exact(name):
    make = (LOADERS | WORKER_LOADERS)[name]
    for steps in (1, 2, 4, 5, 6, 7, 12):
        options = {"value": steps - 1, "max_steps": steps, "resume": "a"}
        resumed = train(make, lambda state: fh.checkpoint("a"), **options)
    assert_same_run(resumed, train(make))


@pytest.mark.parametrize("name", WORKER_LOADERS)
def test_a_resume_with_workers_is_exact(name):
    whole = train(WORKER_LOADERS[name], lambda state: fh.checkpoint("a", keep=None))
    for cut in (2, 5, 7):
        resumed = train(WORKER_LOADERS[name], value=1, resume=f"a/checkpoint-{cut:09d}.pt")
        assert_same_run(resumed, whole)


@pytest.mark.parametrize("name", LOADERS)
def test_a_run_extended_by_epochs_equals_one_that_was_long_from_the_start(name):
    options = {"max_steps": None, "max_epochs": 3}
    whole = train(LOADERS[name], **options)
    train(LOADERS[name], lambda state: fh.checkpoint("a"), **options | {"max_epochs": 1})
    assert_same_run(train(LOADERS[name], value=1, resume="a", **options), whole)


def jitter(state, step):
    state.model[0].bias.data += torch.rand(8) / 100
    return state.remember("jitters", state.memory.get("jitters", 0) + 1), False


PARTS = {
    "judge": lambda state, folder: fh.chain(
        fh.evaluate(fh.average(mse, shuffled())),
        fh.save_best(folder, "val/loss", mode="min"),
        fh.early_stop("val/loss", mode="min", patience=3),
    ),
    "scheduler": lambda state, folder: fh.lr_schedule(
        torch.optim.lr_scheduler.MultiStepLR(state.optimizer, [2, 5], 0.5)
    ),
    "function": lambda state, folder: fh.lr_schedule(lambda state, step: 1 / (1 + step)),
    "ema": lambda state, folder: fh.ema(0.7),
    "mean": lambda state, folder: fh.mean("loss"),
    "jitter": lambda state, folder: jitter,
    "log": lambda state, folder: fh.log(lambda step, row: None),
}
# What is tied to the start of a call, by design, happens once more on a resume.
steady = triggers(14, of="batches").filter(
    lambda t: "at_start" not in repr(t) and "once_reached" not in repr(t)
)


@settings(max_examples=settings().max_examples * 6 // 10)
@given(
    parts=st.dictionaries(st.sampled_from(list(PARTS)), steady, max_size=4),
    name=st.sampled_from(list(LOADERS)),
    accumulate=st.integers(1, 3),
    cuts=st.lists(st.tuples(st.integers(1, 13), st.sampled_from([pause_at, crash_at])), max_size=3),
    period=st.integers(1, 4),
    half=st.booleans(),
    wrap=st.sampled_from([fh.chain, passing_on, lambda hook: passing_on(passing_on(hook))]),
)
def test_any_hooks_loader_and_cuts_give_the_unbroken_run(
    parts, name, accumulate, cuts, period, half, wrap
):
    def attempt(folder, *others, wrap=fh.chain):
        def make_hook(state):
            hooks = (
                trigger(
                    wrap(PARTS[part](state, folder)),
                    noting(decisions, lambda s, p=part: (s.step, p)),
                )
                for part, trigger in parts.items()
            )
            counting = fh.count("batches", lambda batch: 2)
            return fh.chain(*map(wrap, [fh.every(period)(fh.checkpoint(folder)), *hooks, counting]))

        options = {"value": int(bool(saved_steps(folder))), "resume": folder, "max_steps": 14}
        return train(LOADERS[name], make_hook, *others, accumulate=accumulate, half=half, **options)

    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        decisions = []
        whole = attempt(a)
        expected, decisions = set(decisions), []
        for step, cut in [*cuts, (0, pause_at)]:
            with contextlib.suppress(ZeroDivisionError), warnings.catch_warnings():
                if not saved_steps(b):  # Cut before its first checkpoint, it begins as a new run.
                    warnings.filterwarnings("ignore", "fnhooks.*is from another run")
                if not (resumed := attempt(b, cut(step), wrap=wrap)).paused:
                    break
        assert_same_run(resumed, whole)
        assert set(decisions) == expected
        for best in Path(a).glob("best*"):
            assert_same(load(best)["model"], load(Path(b, best.name))["model"])


def test_a_new_process_resumes_exactly():
    code = """
import support as s, fnhooks as fh
for cut in (5, 7):
    step, hook = fh.backprop(s.noisy_mse), fh.checkpoint(f"{cut}")
    fh.fit(s.new_state(9), s.shuffled(), step, hook, max_steps=12, resume=f"{cut}")
"""
    whole = train(shuffled)
    for cut in (5, 7):
        train(shuffled, lambda state: fh.chain(), fh.checkpoint(f"{cut}"), max_steps=cut)
    finish(start("-c", code))
    for cut in (5, 7):
        assert_same(load(f"{cut}/checkpoint-000000012.pt")["model"], whole.model.state_dict())


def test_a_resume_sees_the_rest_of_the_epoch_and_then_the_next():
    run(fh.checkpoint("a"), 3, range(10))
    run(noting(seen := [], lambda state: state.batch), 12, range(10), resume="a")
    assert seen == [3, 4, 5, 6, 7, 8, 9, 0, 1]


def test_finished_batches_are_skipped_without_being_loaded(capsys):
    run(fh.every(1000)(fh.checkpoint("a")), 1000, DataLoader(Plain(1100), shuffle=True))
    run(fh.chain(), 1001, DataLoader(Plain(1100), shuffle=True, collate_fn=print), resume="a")
    printed = capsys.readouterr()
    assert 1 <= printed.out.count("[(") <= 2 and printed.err == ""


@pytest.mark.parametrize("by_index", [False, True])
def test_with_workers_batches_are_not_replayed(by_index, capsys):
    make = WORKER_LOADERS["persistent replayed"]
    whole = train(make, lambda state: fh.at(8)(fh.checkpoint("a", final=False)))
    assert_same_run(train(make, resume="a", skip_by_index=by_index), whole)
    assert "replaying" not in capsys.readouterr().err


def test_a_generator_is_replayed_and_a_live_stream_is_not():
    for wrap, expected in ((iter, [3]), (live, [0])):
        run(fh.checkpoint(wrap.__name__), 3, wrap(range(9)))
        run(noting(seen := [], lambda state: state.batch), 4, wrap(range(9)), resume=wrap.__name__)
        assert seen == expected


def test_persistent_workers_that_draw_resume_exactly():
    def make():
        return DataLoader(Augmented(), 4, **PERSISTENT)

    train(make, lambda state: fh.checkpoint("a"), max_steps=7)
    assert_same_run(train(make, resume="a"), train(make))


def test_a_finished_run_that_is_resumed_with_other_data_is_refused():
    fh.fit(fh.State(), range(10), echo, fh.checkpoint("a"))
    with pytest.raises(ValueError, match=r"had 10 batches.*folder of its own"):
        fh.fit(fh.State(), range(8), echo, resume="a")


def test_data_of_another_length_warns():
    run(fh.checkpoint("a"), 3, range(10))
    with pytest.warns(UserWarning, match="had 10 batches and now has 8"):
        run(fh.chain(), 4, range(8), resume="a")


def test_what_the_start_draws_does_not_change_a_resumed_run():
    def hook(state):
        return fh.at_start(fh.tap(lambda state, step: torch.rand(1)))

    train(shuffled, hook, fh.checkpoint("a"), pause_at(3))
    assert_same_run(train(shuffled, hook, resume="a"), train(shuffled, hook))


def test_an_own_loop_without_batches_resumes_exactly():
    def own(*hooks, **options):
        seed(len(options))
        with fh.running(fh.State(), fh.chain(*hooks), max_steps=6, **options) as own:
            while not own.stopped:
                own.step(random.random() + np.random.rand() + torch.rand(1))
        return own.state.metrics

    own(fh.checkpoint("a"), pause_at(2))
    assert own(resume="a") == own()


def test_patience_survives_a_resume_a_new_hook_and_a_changed_patience():
    losses = scripted("loss", [1.0, 1.1, 1.2, 1.3, 1.4])
    run(fh.chain(losses, fh.early_stop("loss", mode="min", patience=9), fh.checkpoint("a")), 3)
    hook = fh.chain(fh.eta(), losses, fh.early_stop("loss", mode="min", patience=3))
    assert run(hook, 5, resume="a").step == 4


def test_resuming_an_ended_run_trains_nothing_says_why_and_fires_the_end(caplog):
    hook = fh.chain(fh.checkpoint("a"), fh.at_end(scripted("closing", {5: 1})))
    first = run(hook, 5, step=echo)
    before = Path("a/checkpoint-000000005.pt").read_bytes()
    for limit in (5, 3):
        again = run(hook, limit, step=lambda state, batch: 1 / 0, resume="a")
        assert (again.step, again.metrics) == (5, first.metrics)
    assert "reached max_steps=3" in caplog.text and "raise the limit" in caplog.text
    assert Path("a/checkpoint-000000005.pt").read_bytes() == before


@pytest.mark.parametrize("limit", [4, 9])
def test_a_run_that_a_hook_ended_goes_on_only_when_reopened(limit, caplog):
    run(fh.chain(fh.checkpoint("a"), end_at(4)), limit)
    state = run(fh.checkpoint("a"), 9, resume="a")
    assert (state.step, state.stop_reason) == (4, "asked") and "reopen=True" in caplog.text
    assert run(fh.checkpoint("a"), 9, resume="a", reopen=True).step == 9


def test_the_start_fires_on_a_resume_and_step_zero_does_not():
    run(fh.chain(fh.checkpoint("a"), fh.at_start(pause_at(0))), 5)
    assert saved_steps("a") == [0]
    assert fired(fh.at(0), 1, resume="a") == [] and fired(fh.at_start, 1, resume="a") == [0]


def test_elapsed_time_and_timers_go_on_across_a_resume():
    clock = Clock()
    options = {"step": clock.takes(10), "clock": clock}
    assert fired(fh.every_seconds(30), 4, fh.checkpoint("a"), **options) == [3]
    clock.now += 1000
    assert fired(fh.every_seconds(30), 9, resume="a", **options) == [6, 9]


@pytest.mark.parametrize("cut", [2, 5, 8])
def test_once_reached_rebuilds_the_optimizer_in_the_order_of_the_steps(cut):
    def staged(*hooks, **options):
        model = new_state().model.requires_grad_(False)
        state = fh.State(model, torch.optim.Adam(model[3].requires_grad_().parameters()))

        def unfreeze(index):
            return fh.tap(
                lambda state, step: state.optimizer.add_param_group(
                    {"params": state.model[index].requires_grad_().parameters(), "lr": 0.1 + index}
                )
            )

        stages = fh.once_reached(5)(unfreeze(0)), fh.once_reached(3)(unfreeze(1))
        hook = fh.chain(fh.lr_schedule(lambda state, step: 0.9**step), *stages, *hooks)
        return fh.fit(
            state, shuffled(), fh.backprop(mse, clip_norm=1), hook, max_steps=12, **options
        )

    staged(fh.checkpoint("a"), pause_at(cut))
    assert_same_run(staged(resume="a"), staged())


def test_a_moved_folder_still_works(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    run(fh.checkpoint(Path("a")), 3)
    shutil.move("a", "b")
    run(fh.checkpoint("~/b", keep=2), 5, resume="~/b")
    assert saved_steps("b") == [4, 5]


def test_the_version_1_files_always_load():
    folder = ROOT / "tests" / "fixtures" / "version-1"
    state = new_state(5)
    scheduler = torch.optim.lr_scheduler.StepLR(state.optimizer, 2, 0.5)
    hook = fh.chain(
        fh.lr_schedule(scheduler),
        fh.ema(0.9),
        fh.at_start(noting(loaded := [], lambda state: state)),
        fh.at_start(fh.evaluate(fh.average(mse, shuffled()), prefix="again")),
        fh.every(10)(fh.log(lambda step, row: None)),
        fh.early_stop("val/loss", mode="min", patience=5),
    )
    end = fh.fit(state, shuffled(), fh.backprop(mse), hook, max_steps=9, resume=folder)
    assert (loaded[0].step, loaded[0].epoch, loaded[0].epoch_step, end.step) == (7, 1, 2, 9)
    assert loaded[0].best["val/loss"].step == 7 and scheduler.last_epoch == 9
    assert loaded[0].memory["early_stop:val/loss"]["step"] == 7
    assert loaded[0].memory["log:<lambda>"]["sums"]["loss"][1] == 7
    assert end.metrics["again/loss"] == pytest.approx(loaded[0].metrics["val/loss"], rel=1e-4)
    assert end.extras["ema"].n_averaged == 9
    fh.load_weights(folder / "best-val_loss.pt", model := new_state(6).model)
    assert_same(model.state_dict(), load(folder / "checkpoint-000000007.pt")["model"])
