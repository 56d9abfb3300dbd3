import contextlib
import gc
import math
import queue
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    Wrapped,
    assert_same,
    count_up,
    counter_state,
    echo,
    finish,
    idle,
    mse,
    new_state,
    noisy_mse,
    noting,
    run,
    scripted,
    seed,
    shuffled,
    start,
)
from torch.utils.data import DataLoader, IterableDataset

import fnhooks as fh
from fnhooks.testing import metric_curves

NAN = math.nan


def test_evaluation_sees_the_weights_of_its_step():
    seen = []
    hook = (fh.at(0) | fh.every(3))(fh.evaluate(lambda model: seen.append(model.weight.item())))
    state = run(hook, 6, step=count_up, state=counter_state())
    assert seen == [0, 3, 6] and state.metrics == {}


@pytest.mark.parametrize(
    ("result", "prefix", "expected"),
    [
        (torch.tensor(0.5), "val", {"val/loss": 0.5}),
        ({"a": np.float32(1), "b": {"c": "text"}}, "test", {"test/a": 1, "test/b/c": "text"}),
        ({"a": 1}, "", {"a": 1}),
    ],
)
def test_results_are_recorded_under_the_prefix(result, prefix, expected):
    assert run(fh.evaluate(lambda model: result, prefix=prefix), 1).metrics == expected


def test_model_picks_one_by_name():
    state = fh.State({"g": torch.nn.Linear(1, 2), "d": torch.nn.Linear(1, 3)})
    hook = fh.evaluate(lambda model: model.out_features, model="d")
    assert hook(state, 1)[0].metrics == {"val/loss": 3}
    with pytest.raises(ValueError, match=r"\['g', 'd'\], got 'x'"):
        fh.evaluate(print, model="x")(state, 1)


@pytest.mark.parametrize("raises", [False, True])
def test_evaluation_leaves_modes_and_generators_as_they_were(raises):
    def draws():
        return torch.rand(1), random.random(), np.random.rand()

    def fn(model):
        inside.extend([torch.is_grad_enabled(), *(m.training for m in model.modules())])
        draws()
        if raises:
            raise KeyError

    expected, inside = new_state() and draws(), []
    state = new_state()
    state.model[1].eval()
    with pytest.raises(KeyError) if raises else contextlib.nullcontext():
        fh.evaluate(fn)(state, 1)
    assert inside == [False] * 6 and draws() == expected
    assert [m.training for m in state.model.modules()] == [True, True, False, True, True]


@pytest.mark.parametrize("own_loader", [False, True])
def test_adding_evaluation_changes_no_bit_even_with_a_shared_generator_or_loader(own_loader):
    def weights(evaluating):
        generator = torch.Generator().manual_seed(1)
        workers = {"num_workers": 1, "persistent_workers": True} if own_loader else {}
        loader, other = shuffled(generator=generator, **workers), shuffled(generator=generator)
        fn = fh.average(mse, loader) if own_loader else lambda m: noisy_mse(m, next(iter(other)))
        hook = (fh.at(0) | fh.every(3))(fh.evaluate(fn)) if evaluating else fh.chain()
        return fh.fit(new_state(), loader, fh.backprop(noisy_mse), hook, max_steps=12).model

    assert_same(weights(True), weights(False))


VALUES = torch.tensor([1.0, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("data", "fn", "expected"),
    [
        (DataLoader(VALUES, 2), lambda m, b: b.mean(), 0.2),
        (DataLoader(VALUES, 2), lambda m, b: b, 0.2),
        (DataLoader([{"id": "a", "x": v} for v in VALUES], 2), lambda m, b: b["x"].mean(), 0.2),
        ([[1, 0], [0, 0], [0]], lambda m, b: {"a": {"b": sum(b) / len(b)}}, {"a/b": 0.2}),
        ([(np.ones((1, 7)), 1), (np.ones((4, 7)), 0)], lambda m, b: b[1], 0.2),
    ],
)
def test_average_weights_by_batch_size(data, fn, expected):
    assert fh.average(fn, data)(None) == expected


def test_average_refuses_what_it_cannot_average():
    with pytest.raises(TypeError, match="more than once"):
        fh.average(mse, iter([1]))
    with pytest.raises(ValueError, match="at least one sample"):
        fh.average(mse, [])(None)
    with pytest.raises(TypeError, match="batch_size="):
        fh.average(lambda m, b: 1, [object()])(None)
    assert fh.average(lambda m, b: b, [1, 4], batch_size=lambda b: b)(None) == 17 / 5


def test_a_value_that_is_not_finite_is_never_best():
    hook = fh.chain(
        fh.track_best("loss", mode="min"), noting(seen := [], lambda s: s.best.get("loss"))
    )
    run(hook, 5, [NAN, 0.5, NAN, 0.4, -math.inf], echo)
    assert seen == [None, (0.5, 2), (0.5, 2), (0.4, 4), (0.4, 4)]
    assert run(hook, 2, [NAN], echo).best == {}


@pytest.mark.parametrize(
    ("values", "options", "stop"),
    [
        ([3, 2, 1, 0], {}, None),
        ([1, 1, 1], {}, 3),
        ([1, 2, 0, 1, 1], {}, 5),
        ([NAN, NAN, 0], {}, 2),
        ([1, 2, 3, 3, 3], {"mode": "max"}, 5),
        ([1, 0.75, 0.5, 0], {"min_delta": 0.5}, 3),
        ([1, 0.75, 0.25, 0, -1], {"min_delta": 0.5}, None),  # Small gains add up.
        ([-100, -105, -109, -200], {"min_delta": 0.1, "relative": True}, 3),
    ],
)
def test_early_stop_stops_at(values, options, stop):
    hook = fh.early_stop("loss", **{"mode": "min", "patience": 2} | options)
    state = fh.fit(fh.State(), values, echo, hook)
    assert (state.step if "early_stop" in state.stop_reason else None) == stop


@given(metric_curves(), st.integers(1, 5))
def test_best_and_early_stop_agree_with_a_plain_loop(curve, patience):
    best, last = None, 0
    for step, value in enumerate(curve, 1):
        if math.isfinite(value) and (best is None or value < best[0]):
            best, last = (value, step), step
        if step - last == patience:
            break
    hooks = fh.track_best("loss", mode="min"), fh.early_stop("loss", mode="min", patience=patience)
    state = fh.fit(fh.State(), curve, echo, fh.chain(*hooks))
    assert (state.step, state.best.get("loss")) == (step, best)


def test_a_value_counts_once():
    stopper = fh.between(5)(fh.early_stop("val/loss", mode="min", patience=2))
    assert run(fh.chain(fh.every(5)(fh.evaluate(lambda model: 1.0)), stopper), 100).step == 15


@pytest.mark.parametrize(
    "hook",
    [
        fh.track_best("los", mode="min"),
        fh.early_stop("los", mode="min", patience=1),
        fh.fail_on_nan("los"),
    ],
)
def test_a_misspelt_metric_is_an_error_at_once(hook):
    with pytest.raises(KeyError, match=r"(?s)\['loss'\].*after evaluate.*same trigger.*at step 1"):
        run(hook, 5, step=echo)


def test_two_hooks_never_share_a_key_silently():
    def stopper(patience, **options):
        return fh.early_stop("m", mode="min", patience=patience, **options)

    flat = scripted("m", [1] * 9)
    with pytest.raises(ValueError, match="name="):
        run(fh.chain(flat, stopper(5), stopper(2)), 9)
    with pytest.raises(ValueError, match="name="):
        run(fh.chain(fh.track_best("m", mode="min"), fh.save_best("a", "m", mode="max")), 9)
    assert run(fh.chain(flat, stopper(5), stopper(2, name="quick")), 9).step == 3
    assert run(fh.chain(flat, stopper(2), stopper(2)), 9).step == 3


def test_arguments_are_checked_when_built():
    with pytest.raises(TypeError, match="mode"):
        fh.track_best("loss")
    with pytest.raises(ValueError, match="mode must be one of 'min', 'max', got 'minimum'"):
        fh.track_best("loss", mode="minimum")
    with pytest.raises(ValueError, match="patience must be at least 1, got 0"):
        fh.early_stop("loss", mode="min", patience=0)
    with pytest.raises(ValueError, match="min_delta"):
        fh.early_stop("loss", mode="min", patience=1, min_delta=-1)


@pytest.mark.parametrize("value", [NAN, torch.tensor(math.inf), torch.tensor([1, NAN])])
def test_fail_on_nan_raises(value):
    with pytest.raises(FloatingPointError, match="at step 2"):
        run(fh.chain(scripted("loss", [torch.ones(2), value]), fh.fail_on_nan()), 2)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [(lambda model, n: n, 3), (lambda model, *, step: step, 3), (lambda model, other=7: other, 7)],
)
def test_an_evaluation_can_learn_the_step(fn, expected):
    assert run(fh.evaluate(fn), 3).metrics == {"val/loss": expected}


def test_what_an_evaluation_emits_is_averaged_and_what_it_returns_wins():
    def fn(model):
        for value in (1, 2, 6):
            fh.emit("size", torch.tensor(value)), fh.emit("loss", value)
        return 9

    assert run(fh.evaluate(fn, prefix="test"), 1).metrics == {"test/size": 3, "test/loss": 9}


def test_judging_one_model_trains_no_other():
    models = {"g": torch.nn.Linear(1, 1), "d": torch.nn.BatchNorm1d(1)}
    hook = fh.evaluate(lambda g: models["d"](g(torch.randn(4, 1))).mean(), model="g")
    run(hook, 1, state=fh.State(models))
    assert models["d"].num_batches_tracked == 0 and models["d"].training


def test_an_evaluation_whose_worker_dies_is_started_again_with_a_warning():
    code = """
import os, torch, support, fnhooks as fh

def collate(items):
    if not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), 9)
    return torch.tensor(items)

data = torch.utils.data.DataLoader(range(8), 4, num_workers=1, collate_fn=collate)
print(support.run(fh.evaluate(fh.average(lambda model, batch: batch, data)), 1).metrics)
"""
    out, errors = finish(start("-c", code))
    assert out == "{'val/loss': 3.5}\n" and "lost a loader's worker, and is started once" in errors


class Prefetching:
    """Its thread gets three batches ahead whenever `go` is called."""

    def __init__(self, chance):
        self.chance = chance

    def __iter__(self):
        self.ready, self.wanted = queue.Queue(), threading.Semaphore(0)
        threading.Thread(target=self.fill, daemon=True).start()
        for _ in range(8):
            self.go(1)
            yield self.ready.get()

    def fill(self):
        for _ in range(8):
            self.wanted.acquire()
            self.ready.put(self.chance.random())

    def go(self, count):
        self.wanted.release(count)
        deadline = time.monotonic() + 0.1
        while self.ready.qsize() < count and time.monotonic() < deadline:
            time.sleep(0.001)


class Drawing(IterableDataset):
    def __init__(self, chance):
        self.chance = chance

    def __iter__(self):
        return (self.chance.random() for _ in range(8))


KINDS = {
    "a thread with its own generator": lambda: Prefetching(random.Random(0)),
    "a thread with Python's": lambda: Prefetching(random),
    "a thread with NumPy's": lambda: Prefetching(np.random),
    "its own generator": lambda: DataLoader(Drawing(np.random.default_rng(0)), 2),
    "Python's": lambda: Wrapped(DataLoader(Drawing(random), 2)),
    "shuffled": lambda: DataLoader(range(8), 2, shuffle=True),
    "a generator=": lambda: DataLoader(
        range(8), 2, True, generator=torch.Generator().manual_seed(1)
    ),
}


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from(list(KINDS)), st.sets(st.integers(1, 8), min_size=1, max_size=3), st.booleans()
)
@example("a thread with its own generator", {2}, False)
@example("a thread with Python's", {2}, True)
def test_a_run_with_evaluations_takes_the_batches_of_a_plain_loop(kind, steps, averaged):
    def judge(model, batch=None):
        data.go(3) if isinstance(data, Prefetching) else next(iter(data))
        return 0

    seed()
    data = KINDS[kind]()
    plain = [torch.as_tensor(batch).tolist() for _ in range(2) for batch in data]
    seed()
    data, note = KINDS[kind](), noting(seen := [], lambda s: torch.as_tensor(s.batch).tolist())
    fn = fh.average(judge, DataLoader([0], shuffle=True)) if averaged else judge
    fh.fit(fh.State(), data, idle, fh.chain(note, fh.at(steps)(fh.evaluate(fn))), max_epochs=2)
    assert seen == plain


def test_no_hook_keeps_a_loader_an_optimizer_or_a_sink_until_a_collection():
    def train():
        state, validation, sink = new_state(), shuffled(), lambda step, row: None
        hook = fh.chain(
            fh.lr_schedule(torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.9)),
            fh.evaluate(fh.average(mse, validation)),
            fh.log(sink),
        )
        run(hook, 2, shuffled(), fh.backprop(mse), state)
        return map(weakref.ref, [validation, state.optimizer, sink])

    train()  # What torch imports at its first optimizer holds on to that one.
    gc.disable()
    try:
        assert [one() for one in list(train())] == [None] * 3
    finally:
        gc.enable()
