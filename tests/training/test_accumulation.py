"""The arithmetic of a step over several batches."""

import copy

import pytest
import torch
from support import run
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fnhooks as fh


def linear(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Linear(2, 1, dtype=dtype)
    return fh.State(model, torch.optim.SGD(model.parameters(), lr=0))


def rows_of(data, step, state=None, reduce=None, period=2, **options):
    rows = []
    hook = fh.every(period)(fh.log(lambda step, row: rows.append(row), reduce=reduce))
    fh.fit(state or linear(), data, step, hook, **options)
    return rows


def test_sums_and_rates_total_every_batch_and_means_stay_means():
    def loss_fn(model, batch):
        fh.emit("emitted", 10), fh.emit("layers", 5), fh.emit("layers", 15)
        return {"loss": model.bias.sum(), "tokens": torch.tensor(10), "speed": 10, "mean": 10}

    def own_step(state, group):
        for _ in group:
            fh.emit("emitted", 10), fh.emit("layers", 5), fh.emit("layers", 15)
        return {"tokens": 40, "speed": 40, "mean": 10}

    reduce = {"tokens": "sum", "emitted": "sum", "layers": "sum", "speed": "rate"}
    for inner in (fh.backprop(loss_fn), own_step):
        now = [0.0]

        def step(state, group, inner=inner, now=now):
            now[0] += 1
            return inner(state, group)

        (row,) = rows_of(range(8), step, None, reduce, accumulate=4, clock=lambda now=now: now[0])
        assert [row[name] for name in [*reduce, "mean"]] == [80, 80, 80, 40, 10]


def square(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("sizes", [[1, 3], [0, 4], [2, 0, 2]])
def test_a_weighed_group_is_one_large_batch(sizes):
    x, whole, state = torch.arange(8.0).view(4, 2), linear(), linear()
    (loss := square(whole.model, x)).backward()
    step = fh.backprop(square, batch_size=len)
    state = fh.fit(state, x.split(sizes), step, accumulate=len(sizes))
    torch.testing.assert_close(state.model.weight.grad, whole.model.weight.grad)
    torch.testing.assert_close(state.metrics["loss"], loss.detach())
    (row,) = rows_of(x.split(sizes), step, period=9)
    assert row["loss"] == pytest.approx(loss.item())


def test_the_batches_of_a_list_weigh_by_their_length():
    x, whole = torch.arange(8.0).view(4, 2), linear()
    square(whole.model, x).backward()
    state = fh.fit(linear(), x.split([3, 1]), fh.backprop(square), accumulate=2)
    torch.testing.assert_close(state.model.weight.grad, whole.model.weight.grad)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_output_for_each_sample_is_in_no_row_after_a_last_batch_of_one(accumulate):
    def loss_fn(model, x):
        return {"loss": square(model, x), "outputs": model(x)}

    loader = torch.utils.data.DataLoader(torch.ones(3, 2), 2)
    (row,) = rows_of(loader, fh.backprop(loss_fn), period=9, accumulate=accumulate)
    assert "loss" in row and "outputs" not in row


def test_half_precision_losses_are_averaged_in_full_precision():
    def loss_fn(model, value):
        fh.emit("emitted", torch.tensor(value, dtype=torch.bfloat16))
        return model.bias.sum() * 0 + value

    state = fh.fit(linear(torch.bfloat16), [256.0] + [1.0] * 7, fh.backprop(loss_fn), accumulate=8)
    assert state.metrics["loss"].item() == state.metrics["emitted"].item() == 263 / 8


def test_a_result_in_a_static_buffer_is_copied():
    buffer = torch.zeros(())

    class Graphed(torch.autograd.Function):
        """As a CUDA graph does, it returns the same memory each time."""

        forward = staticmethod(lambda ctx, weight, value: buffer.fill_(value).detach())
        backward = staticmethod(lambda ctx, gradient: (None, None))

    step = fh.backprop(lambda model, value: Graphed.apply(model.bias, value))
    assert fh.fit(linear(), [1, 3], step, accumulate=2).metrics["loss"] == 2


def test_a_scaler_passes_over_a_frozen_optimizer_and_its_overflows():
    state, frozen = linear(), nn.Linear(1, 1).requires_grad_(False)
    optimizers = {"a": state.optimizer, "b": torch.optim.SGD(frozen.parameters())}
    state = fh.State(nn.ModuleList([state.model, frozen]), optimizers)
    scaler, x = torch.amp.GradScaler("cpu", 2.0**16), torch.ones(1, 2)
    step = fh.backprop(lambda m, x: m[0](x).sum(), clip_norm=9, autocast=torch.half, scaler=scaler)
    (row,) = rows_of([x] * 3, step, state, period=3)
    assert scaler.get_scale() == 2**15 and row["grad_norm"] == pytest.approx(3**0.5)


def test_an_average_of_half_precision_weights_moves_and_resumes():
    def average(steps, **options):
        nn.init.ones_((state := linear(torch.bfloat16)).model.bias)
        jump = fh.at(1)(fh.tap(lambda state, step: state.model.bias.data.fill_(2)))
        hook = fh.chain(fh.ema(0.999), jump, fh.at_end(fh.checkpoint(f"{len(options)}")))
        return run(hook, steps, range(2000), state=state, **options).extras

    average(500, resume="1")
    resumed, whole = average(1001, resume="1"), average(1001)
    assert whole["ema"].module.bias.item() == pytest.approx(1.63, abs=0.01)
    assert resumed["ema:float32"].averages["bias"] == whole["ema:float32"].averages["bias"]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(1)
        self.register_buffer("cache", torch.zeros(1).expand(2), persistent=False)
        self.register_buffer("mean", None)

    def forward(self, x):
        self.cache = torch.ones(len(self.cache) + 1)
        self.mean = self.layer(x).mean()
        return self.mean


@pytest.mark.parametrize("lock", [False, True])
def test_an_average_follows_a_model_whatever_it_holds(lock):
    import threading

    model = Restless()
    if lock:
        model(torch.ones(2))
        model.lock = threading.Lock()
    state, biases = fh.State(model, torch.optim.SGD(model.parameters(), lr=1)), []
    note = fh.tap(lambda state, step: biases.append(copy.copy(model.layer.bias.item())))
    judge = fh.evaluate(lambda m: {"bias": m.layer.bias.item(), "cache": len(m.cache)}, model="ema")
    hook = fh.chain(fh.ema(0.5), judge, note)
    state = fh.fit(state, [torch.ones(2)] * 2, fh.backprop(lambda model, x: model(x)), hook)
    assert state.metrics["val/bias"] == pytest.approx(sum(biases) / 2)
    assert state.metrics["val/cache"] == len(model.cache) and biases[0] != biases[1]


@pytest.mark.parametrize("where", ["returned", "emitted", "evaluated"])
def test_the_logits_of_earlier_batches_are_let_go(where):
    def loss(model, x):
        alive.append(sum(not one.expired() for one in storages))
        storages.append(StorageWeakRef((logits := model(x)).untyped_storage()))
        if where != "returned":
            fh.emit("logits", logits)
        return {"loss": logits.sum()} | ({"logits": logits} if where == "returned" else {})

    alive, storages, model = [], [], torch.nn.Linear(2, 3)
    state, data = (
        fh.State(model, torch.optim.SGD(model.parameters(), 0)),
        list(torch.randn(16, 4, 2)),
    )
    if where == "evaluated":
        state, _ = fh.evaluate(fh.average(loss, data), prefix="")(state, 1)
    else:
        state = fh.fit(state, data, fh.backprop(loss), accumulate=16)
    assert max(alive) == 1 and state.metrics["logits"].equal(model(data[-1]))
