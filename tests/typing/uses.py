"""Uses of the library. mypy and pyright must each flag exactly the lines that end in `wrong`."""

import functools
from collections.abc import Iterator
from typing import Any, assert_type

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh


class Net(nn.Module):
    def embed(self, x: Tensor) -> Tensor:
        return x


def loss_fn(model: Net, batch: Tensor) -> Tensor:
    return model.embed(batch).sum()


def train_step(state: fh.State[Net, Adam], batch: Tensor) -> dict[str, Tensor]:
    return {"loss": state.model.embed(batch)}


def group_step(state: fh.State[Net, Adam], batches: fh.Group[Tensor]) -> float:
    return float(len(batches))


def typed_hook(state: fh.State[Net, Adam], step: int) -> tuple[fh.State[Net, Adam], bool]:
    return state.record({"done": state.progress}), False


@fh.every(1e3)
def bare_hook(state: fh.State, step: int) -> tuple[fh.State, bool]:
    state.model.anything()
    return state.remember("a", 1), False


def timed(hook: fh.Hook) -> fh.Hook:
    @functools.wraps(hook)
    def wrapper(state: fh.State, step: int) -> tuple[fh.State, bool]:
        return hook(state, step)

    return wrapper


@fh.managed
def owner(scope: fh.Scope) -> Iterator[fh.Hook]:
    scope.on_stop(lambda state: print(state.step))
    yield bare_hook


def no_step(state: fh.State) -> fh.State:
    return state


def no_stop(state: fh.State, step: int) -> fh.State:
    return state


net = Net()
adam = Adam(net.parameters())
state = fh.State(net, adam)
tensors = [torch.ones(1)]
dataset = TensorDataset(torch.ones(1))

# The types are kept.
assert_type(state, fh.State[Net, Adam])
assert_type(fh.State(), fh.State[Any, Any])
assert_type(fh.State(net).model, Net)
assert_type(fh.State({"g": net}).model["g"], Net)
assert_type(state.record({}).remember("k", 1).pause("why").evolve(step=1), fh.State[Net, Adam])
assert_type(state.evolve(optimizer=SGD(net.parameters())), fh.State[Net, SGD])
assert_type(state.progress, float)
assert_type(fh.fit(state, tensors, train_step, typed_hook), fh.State[Net, Adam])
assert_type(fh.fit(state, tensors, group_step, accumulate=2).model, Net)
assert_type(fh.fit(state, tensors, fh.backprop(loss_fn)).model, Net)
assert_type(fh.load_weights("a", net, strict=False).missing_keys, list[str])
assert_type(fh.load_weights("a", net, skip="head.*", prefix="body."), None)
assert_type(fh.load_weights(["a"], net, skip=["a.*"], strict=False).missing_keys, list[str])
with fh.running(state, max_steps=1) as run:
    assert_type(run.state, fh.State[Net, Adam])
    for tensor in run.batches(tensors):
        assert_type(tensor, Tensor)
        run.step(train_step(run.state, tensor))
        run.step(loss_fn(net, tensor))

# These are right.
judge = fh.at([1, 2]) | ~fh.when(lambda state, step: step > 3) | fh.at([0.5], of="run") | fh.at_end
hook: fh.Hook = fh.chain(
    typed_hook,
    timed(fh.checkpoint("a")),
    judge(owner, fh.mean("loss"), fh.log(fh.console(), lambda step, row: None)),
    fh.evaluate(fh.average(loss_fn, DataLoader(dataset))),
    fh.lr_schedule(torch.optim.lr_scheduler.ReduceLROnPlateau(adam), metric="train/loss"),
    fh.lr_schedule(lambda state, step: 1 - state.progress),
)
fh.fit(state, DataLoader(dataset), fh.backprop(loss_fn), hook, max_steps=1e4, accumulate=4)
fh.fit(state, dataset, lambda state, batch: None)
fh.fit(fh.State(), [1], fh.backprop(lambda model, batch: model(batch)), hook)
fh.backprop(loss_fn, optimizer="d", after_backward=lambda state: print(state.step))
fh.evaluate(fh.average(loss_fn, tensors), seed=0)

# These are not.
fh.chain(no_step)  # wrong
fh.every(2)(no_stop)  # wrong
fh.chain(fh.every(2))  # wrong
fh.chain(fh.checkpoint)  # wrong
fh.chain([hook])  # wrong
fh.every("2")  # wrong
fh.on(fh.every(2))  # wrong
_ = fh.every(2) | hook  # wrong
fh.track_best("loss", mode="lowest")  # wrong
fh.save_best("a", "loss")  # wrong
fh.mean(["loss"])  # wrong
fh.State(step="1")  # wrong
state.step = 1  # wrong
state.metrics["loss"] = 1  # wrong
state.evolve(setp=1)  # wrong
state.evolve(stop_reason=1)  # wrong
state.record({}).model.embed("text")  # wrong
state.optimizer.setp()  # wrong
fh.fit(state, ["text"], train_step)  # wrong
fh.fit(state, tensors, group_step)  # wrong
fh.fit(fh.State(net, SGD(net.parameters())), tensors, train_step)  # wrong
fh.backprop(typed_hook)  # wrong
fh.fit(state, 5, train_step)  # wrong
fh.backprop(no_step)  # wrong
fh.backprop(loss_fn, optimizer=adam)  # wrong
run.step("loss")  # wrong
next(run.batches(tensors)).upper()  # wrong
_ = fh.load_weights("a", net).missing_keys  # wrong
fh.load_weights("a", net, skip=1)  # wrong
