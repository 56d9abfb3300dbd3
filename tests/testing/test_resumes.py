"""A gallery of scripts with hidden state, each of which `check_resume` must explain."""

import gc
import itertools
import os
import random
import tempfile
import warnings
import weakref

import pytest
import torch
from support import mse, new_state, noisy_mse, shuffled

import fnhooks as fh
from fnhooks import online
from fnhooks.testing import check_resume


def script(change):
    """`change(state)` gives what differs from a sound script: `data`, `step` or `hook`."""

    def train(hook, folder):
        state = new_state()
        parts = {"data": shuffled(), "step": fh.backprop(noisy_mse), "hook": fh.chain()}
        parts |= change(state, folder) if change.__code__.co_argcount == 2 else change(state)
        hook = fh.chain(hook, parts["hook"])
        return fh.fit(state, parts["data"], parts["step"], hook, max_steps=999, resume=folder)

    return train


def rotating(state):
    """The data's order follows a count that a hook keeps in a closure."""
    batches, epochs = list(shuffled()), []

    class Rotating:
        def __iter__(self):
            return iter(batches[len(epochs) :] + batches[: len(epochs)])

    count = fh.tap(lambda state, step: epochs.append(object()))
    return {"data": Rotating(), "hook": fh.every(len(batches))(count)}


def unsaved_scheduler(state):
    scheduler = torch.optim.lr_scheduler.LambdaLR(state.optimizer, lambda step: 0.9**step)
    return {"hook": fh.tap(lambda state, step: scheduler.step())}


def own_generator(state):
    noise = torch.Generator().manual_seed(0)
    return {"step": fh.backprop(lambda model, b: mse(model, b) * torch.rand((), generator=noise))}


def lazy_draw(state):
    drawn = []
    return {"hook": fh.tap(lambda state, step: drawn or drawn.append(random.random()))}


def counting(use):
    def change(state):
        calls = itertools.count(1)
        return {"hook": lambda state, step: use(state, next(calls))}

    return change


def set_eps(state, calls):
    state.optimizer.param_groups[0]["eps"] = calls * 1e-8
    return state, False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (rotating, "first in its batch.*set_epoch"),
        (unsaved_scheduler, r"after step 1.*at step 2.*learning rate.*lr_schedule"),
        (own_generator, r"weights '0\.weight'.*generator or counter"),
        (lazy_draw, "generator 'random'.*first call"),
        (counting(set_eps), r"first in its optimizer.*\['eps'\]"),
        (counting(lambda s, n: (s.record({"n": n}), False)), "metric 'n': 1, not 2.*remember"),
        (counting(lambda s, n: (s.remember("n", n), False)), "memory 'n'.*closure"),
        (counting(lambda s, n: (s, n == 12)), "at step 12, first in its stop"),
        (lambda state: {"hook": fh.at_start(fh.tap(lambda *_: random.seed()))}, "not determin"),
    ],
)
def test_hidden_state_is_named_with_its_remedy(change, message):
    with pytest.raises(AssertionError, match=message):
        check_resume(script(change))


@pytest.mark.parametrize("saving", [{}, {"background": True}, {"final": False}])
def test_a_sound_script_passes_and_leaves_no_files(saving, tmp_path, monkeypatch):
    def busy(state, folder):
        judge = (
            fh.evaluate(fh.average(mse, shuffled())),
            fh.save_best(folder, "val/loss", mode="min"),
        )
        logged = fh.eta(), fh.throughput(), fh.log(fh.jsonl(folder / "log"))
        timed = fh.every_seconds(4)(*judge, fh.checkpoint(folder, **saving))
        return {"hook": fh.chain(timed, fh.every(3)(*logged), fh.ema(0.9), online.frame_rate())}

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    check_resume(script(busy), steps=12)
    assert [name for name in os.listdir(tmp_path) if name.startswith("tmp")] == []


def test_a_doubt_about_the_resume_is_settled_and_other_warnings_come_through():
    with pytest.raises(AssertionError) as raised:
        check_resume(script(rotating), cuts=[8])
    assert "may not be exact" in raised.value.__notes__[0]

    class Noisy:  # A resume cannot tell that it keeps nothing of what it draws.
        batches = tuple(shuffled())

        def __iter__(self):
            return ((x + torch.rand(3), y) for x, y in self.batches)

    own = fh.at(4)(fh.tap(lambda state, step: warnings.warn("mine", stacklevel=1)))
    with pytest.warns(UserWarning) as warned:
        check_resume(script(lambda state: {"data": Noisy(), "hook": own}), cuts=[3])
    assert [str(warning.message) for warning in warned] == ["mine"] * 2


def test_the_cuts_can_be_chosen():
    check_resume(script(rotating), cuts=[2])
    with pytest.raises(ValueError, match="below steps=20, got"):
        check_resume(script(rotating), cuts=[20])


def test_a_script_that_ignores_the_hook_or_the_folder_is_told():
    def ignoring(use_hook):
        return lambda hook, folder: fh.fit(
            fh.State(), range(9), lambda s, b: None, *[hook][:use_hook]
        )

    for use_hook, message in ((0, "must chain the hook"), (1, "resume=folder")):
        with pytest.raises(ValueError, match=message):
            check_resume(ignoring(use_hook))


def test_by_default_it_goes_on_past_the_first_epoch_or_says_that_it_could_not():
    def stepped_each_epoch(samples):
        def change(state):
            scheduler = torch.optim.lr_scheduler.LambdaLR(state.optimizer, lambda n: 0.5**n)
            hook = fh.every_epoch()(fh.tap(lambda state, step: scheduler.step()))
            return {"data": shuffled(samples), "hook": hook}

        return script(change)

    with pytest.raises(AssertionError, match="learning rate"):
        check_resume(stepped_each_epoch(4 * 23))
    with pytest.warns(UserWarning, match="reached no epoch's end"):
        check_resume(stepped_each_epoch(4 * 200))


def test_it_keeps_no_model_of_an_earlier_attempt_alive():
    def change(state):
        models.add(state.model)
        alive.append(len(models))
        return {}

    models, alive = weakref.WeakSet(), []
    new_state()  # The first optimizer imports much, and that holds on to its callers for a while.
    gc.disable()
    try:
        check_resume(script(change))
    finally:
        gc.enable()
    assert len(alive) == 9 and max(alive) == 1


def test_the_key_that_differs_within_a_value_is_named():
    def train(hook, folder):
        calls = []

        def count(state, step):
            calls.append(step)
            return state.remember("seen", {"same": 0, "deep": [{"calls": len(calls)}]}), False

        hooks = fh.chain(count, hook)
        fh.fit(fh.State(), range(4), lambda state, batch: None, hooks, resume=folder)

    with pytest.raises(AssertionError, match=r"memory 'seen'\['deep'\]\[0\]\['calls'\]: 1, not 2"):
        check_resume(train)
