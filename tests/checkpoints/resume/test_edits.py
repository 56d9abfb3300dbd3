"""After an edit, the rate is the one that the new script would have had at that step."""

import tempfile
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import mse, new_state, pause_at, run, shuffled
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

import fnhooks as fh

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")

# Each takes the optimizer, the first rate, and a setting from 2 to 5.
CHAINABLE = {
    "constant": lambda o, rate, n: lr.ConstantLR(o, 1 / n, n + 2),
    "linear": lambda o, rate, n: lr.LinearLR(o, 0.01 * n, total_iters=n + 2),
    "exponential": lambda o, rate, n: lr.ExponentialLR(o, 1 - 0.05 * n),
    "step": lambda o, rate, n: lr.StepLR(o, n, 0.5),
    "multistep": lambda o, rate, n: lr.MultiStepLR(o, [n, 2 * n]),
    "polynomial": lambda o, rate, n: lr.PolynomialLR(o, 20, n),
    "cosine": lambda o, rate, n: lr.CosineAnnealingLR(o, 5 * n, 1e-4),
    "restarts": lambda o, rate, n: lr.CosineAnnealingWarmRestarts(o, n),
    "multiplicative": lambda o, rate, n: lr.MultiplicativeLR(o, lambda step: 1 - 0.05 * n),
    "lambda": lambda o, rate, n: lr.LambdaLR(o, lambda step: n / (n + step)),
}
SCHEDULERS = CHAINABLE | {
    "one cycle": lambda o, rate, n: lr.OneCycleLR(o, rate, 10 * n),
    "cyclic": lambda o, rate, n: lr.CyclicLR(o, rate / 10, rate, n),
    "swa": lambda o, rate, n: SWALR(o, rate / 10, 2 * n),
    "plateau": lambda o, rate, n: lr.ReduceLROnPlateau(o, factor=0.5, patience=2),
}


def rates(folder, rate, schedulers, *hooks, steps=12):
    """Those of the steps that this call takes. `schedulers(optimizer)` gives the hooks."""
    optimizer, used = torch.optim.SGD([torch.zeros(1)], rate, momentum=0.9), []

    def step(state, batch):
        used.append(optimizer.param_groups[0]["lr"])
        return 1.0

    hook = fh.chain(*schedulers(optimizer), fh.every(99)(fh.checkpoint(folder)), *hooks)
    run(hook, steps, step=step, state=fh.State(None, optimizer), resume=folder)
    return used


def hooks_of(*schedulers):
    return [
        fh.lr_schedule(one, name=f"{n}", metric="loss" if hasattr(one, "patience") else None)
        for n, one in enumerate(schedulers)
    ]


@st.composite
def scripts(draw):
    """A function of a first rate and the settings, which gives what `rates` takes."""
    layout = draw(st.sampled_from(["side by side", "chained", "in sequence"]))
    kinds = SCHEDULERS if layout == "side by side" else CHAINABLE
    names = draw(st.lists(st.sampled_from(list(kinds)), min_size=1, max_size=3, unique=True))
    triggers = [draw(st.sampled_from([fh.every(1), fh.every(2), fh.between(3)])) for _ in names]

    def script(rate, numbers):
        def schedulers(optimizer):
            built = [kinds[name](optimizer, rate, n) for name, n in zip(names, numbers)]  # noqa: B905
            if layout == "chained":
                built = [lr.ChainedScheduler(built)]
            elif layout == "in sequence":
                built = [lr.SequentialLR(optimizer, built, [3, 7][: len(built) - 1])]
            return [under(hook) for under, hook in zip(triggers, hooks_of(*built), strict=False)]

        return rate, schedulers

    return script


values = st.tuples(st.sampled_from([0.1, 0.02]), st.tuples(*[st.integers(2, 5)] * 3))


@settings(max_examples=settings().max_examples * 3 // 2)
@given(scripts(), values, values, st.integers(1, 11))
def test_the_rates_are_the_new_scripts(script, old, new, cut):
    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        rates(a, *script(*old), pause_at(cut))
        assert rates(a, *script(*new)) == pytest.approx(rates(b, *script(*new))[cut:], rel=1e-9)


@pytest.mark.parametrize(("gamma", "expected"), [(0.99, 0.0179), (0.9, 0.00628)])
def test_a_chain_that_begins_with_a_warm_up(gamma, expected):
    def chained(gamma):
        parts = lambda o: [lr.LinearLR(o, 0.01), lr.ExponentialLR(o, gamma)]  # noqa: E731
        return lambda optimizer: hooks_of(lr.ChainedScheduler(parts(optimizer)))

    rates("a", 0.01, chained(0.99), pause_at(11))
    assert rates("a", 0.02, chained(gamma)) == pytest.approx([expected], rel=1e-3)


def test_a_plateaus_past_cuts_are_kept_when_its_patience_changes():
    def both(patience):
        return lambda o: hooks_of(lr.LinearLR(o), lr.ReduceLROnPlateau(o, patience=patience))

    rates("a", 0.1, both(2), pause_at(11))
    assert rates("a", 0.1, both(50), steps=13) == pytest.approx([1e-4] * 2)
    assert rates("a", 0.2, both(50), steps=14) == pytest.approx([2e-4])


def test_a_higher_floor_lifts_a_plateaus_rate():
    def plateau(floor):
        return lambda o: hooks_of(lr.ReduceLROnPlateau(o, patience=2, min_lr=floor))

    rates("a", 0.1, plateau(0), pause_at(11))
    assert rates("a", 0.1, plateau(0.01)) == pytest.approx([0.01])


@pytest.mark.parametrize(("rate", "gamma"), [(0.1, 0.5), (0.2, 0.5), (0.1, 0.9)])
@pytest.mark.parametrize("name", ["scheduler", "decay"])
def test_a_scheduler_in_a_namespace_follows_the_script(name, rate, gamma):
    def attempt(rate, gamma, *hooks):
        optimizer = torch.optim.SGD([torch.zeros(1)], rate)
        scheduler = lr.ExponentialLR(optimizer, gamma)
        state = fh.State(None, optimizer, extras={"own": SimpleNamespace(**{name: scheduler})})
        hook = fh.chain(fh.checkpoint("a"), *hooks)
        run(hook, 5, step=lambda state, batch: scheduler.step(), state=state, resume="a")
        return optimizer.param_groups[0]["lr"]

    attempt(0.1, 0.5, pause_at(3))
    assert attempt(rate, gamma) == pytest.approx(rate * gamma**5)


def test_a_key_that_the_script_has_added_to_a_group_is_there(caplog):
    def attempt(steps, **keys):
        state = fh.State(None, torch.optim.SGD([{"params": [torch.zeros(1)], **keys}]))
        return run(fh.checkpoint("a"), steps, state=state, resume="a").optimizer.param_groups[0]

    attempt(1)
    assert attempt(2, lr_scale=0.5)["lr_scale"] == 0.5
    assert "lr_scale" in caplog.text


def test_a_rate_that_cannot_be_worked_out_is_refused_and_nothing_is_lost():
    def now_and_then(length):
        def schedulers(o):
            cosine, steady = hooks_of(lr.CosineAnnealingLR(o, length, 0.01), lr.StepLR(o, 2))
            return [fh.when(lambda state, step: step % 3 == 0)(cosine), steady]

        return schedulers

    rates("a", 0.1, now_and_then(9), pause_at(8))
    with pytest.raises(ValueError, match="cannot be worked out"):
        rates("a", 0.1, now_and_then(20))
    assert rates("a", 0.1, now_and_then(9)) == rates("b", 0.1, now_and_then(9))[8:]


def test_a_setting_of_another_packages_optimizer_outlasts_a_roll_back():
    from transformers.optimization import Adafactor

    def attempt(steps, **settings):
        state = fh.State(model := new_state().model, Adafactor(model.parameters(), **settings))
        hook = fh.chain(fh.every(2)(fh.checkpoint("a")), fh.at(5)(fh.roll_back("a", margin=3)))
        step = fh.backprop(mse)
        return fh.fit(state, shuffled(), step, hook, max_steps=steps, resume="a")

    attempt(2)
    state = attempt(6, clip_threshold=0.5)
    assert (state.optimizer.param_groups[0]["clip_threshold"], state.metrics["roll_backs"]) == (
        0.5,
        1,
    )
