"""What fnhooks may cost a device: no wait between rows, little memory, and no tensor moved."""

import collections
import inspect
import re
import types

import pytest
import torch
from devices import memory, on_an_accelerator, state_on, waits
from support import (
    Augmented,
    assert_same,
    mse,
    network,
    pause_at,
    run,
    shuffled,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fnhooks as fh
from fnhooks import online
from fnhooks.wrappers.tensors import checksum


def readme(state, device):
    judging = fh.every(500) | fh.at(1) | fh.at_end
    return fh.chain(
        fh.lr_schedule(lr_scheduler.CosineAnnealingLR(state.optimizer, 2000)),
        judging(
            fh.evaluate(fh.average(mse, shuffled(), device=device)),
            fh.save_best("a", "val/loss", mode="min"),
            fh.early_stop("val/loss", mode="min", patience=5),
        ),
        fh.every(1000)(fh.checkpoint("a")),
        (fh.every(50) | judging)(fh.log(fh.jsonl("a/log"))),
        fh.run_record("a", config={"lr": 0.01}),
        fh.progress_bar(),
        fh.pause_on_signal(),
    )


def waits_in_steps(device, state, hook, accumulate=1, **options):
    """From the third step on, over the ends of two epochs."""
    step = fh.backprop(mse, device=device, **options)
    with fh.running(state, hook, max_steps=14) as own:
        batches = own.batches(shuffled(), accumulate=accumulate)
        for _ in range(2):
            own.step(step(own.state, next(batches)))
        with waits(device) as found:
            for _ in range(10):
                own.step(step(own.state, next(batches)))
    return found


@on_an_accelerator
def test_the_hook_of_the_readme_never_waits_between_rows(device):
    state = state_on(device)
    assert waits_in_steps(device, state, readme(state, device)) == []


# Each as it runs at every step.
BUILT_IN = {
    fh.checkpoint: lambda: fh.checkpoint("a"),
    fh.count: lambda: fh.count("n", lambda batch: len(batch[0])),
    fh.debug_shell: lambda: fh.debug_shell("SHELL"),
    fh.early_stop: lambda: fh.early_stop("loss", mode="min", patience=99),
    fh.ema: lambda: fh.ema(0.9, debias=True),
    fh.eta: fh.eta,
    fh.evaluate: lambda: fh.evaluate(lambda model: model[0].bias.sum()),
    fh.fail_on_nan: fh.fail_on_nan,
    fh.mean: fh.mean,
    fh.log: lambda: fh.log(lambda step, row: None),
    fh.lr_schedule: lambda: fh.lr_schedule(lambda state, step: 0.99**step),
    fh.on_spike: lambda: fh.on_spike()(fh.eta()),
    fh.pause_after: lambda: fh.pause_after(1e6),
    fh.pause_on_signal: fh.pause_on_signal,
    fh.profile: lambda: fh.profile("a", steps=[99]),
    fh.progress_bar: lambda: fh.progress_bar(refresh_seconds=1e-9),
    fh.restore_best: lambda: fh.chain(
        fh.at(1)(fh.save_best("a", "loss", mode="min")), fh.restore_best("a", "loss")
    ),
    fh.roll_back: lambda: fh.chain(fh.at(1)(fh.checkpoint("a")), fh.at(9)(fh.roll_back("a"))),
    fh.run_command: lambda: fh.run_command("true {loss}"),
    fh.run_record: lambda: fh.run_record("a"),
    fh.save_best: lambda: fh.save_best("a", "loss", mode="min"),
    fh.stop_on_cancel: lambda: fh.stop_on_cancel(fh.CancelToken()),
    fh.stop_on_file: lambda: fh.stop_on_file("STOP"),
    fh.throughput: fh.throughput,
    fh.time_report: fh.time_report,
    fh.track_best: lambda: fh.track_best("loss", mode="min"),
    fh.watchdog: lambda: fh.watchdog(600),
    online.detect_shift: lambda: online.detect_shift("loss", window=1000, threshold=1),
}


def test_every_built_in_hook_is_listed():
    functions = filter(inspect.isfunction, (getattr(fh, name) for name in fh.__all__))
    hooks = {one for one in functions if one.__annotations__.get("return") == "Hook"}
    of_users_code = {fh.chain, fh.declare, fh.main_process, fh.managed, fh.stop_if, fh.tap}
    assert hooks - of_users_code <= BUILT_IN.keys()


@on_an_accelerator
@pytest.mark.parametrize("built_in", BUILT_IN, ids=lambda built_in: built_in.__name__)
def test_a_built_in_waits_only_if_its_docstring_says_so(device, built_in):
    found = waits_in_steps(device, state_on(device), BUILT_IN[built_in]())
    assert not found or re.search(
        r"waits\s+for\s+the\s+device", built_in.__doc__.split("Args:")[0]
    ), found


@on_an_accelerator
@pytest.mark.parametrize("accumulate", [1, 2])
def test_backprop_does_not_wait_to_upload_weigh_or_clip(device, accumulate):
    log = fh.every(99)(fh.log(print))
    options = {"clip_norm": 1, "batch_size": lambda batch: len(batch[0])}
    assert waits_in_steps(device, state_on(device), log, accumulate, **options) == []
    skipping = waits_in_steps(device, state_on(device), log, accumulate, skip_nonfinite=True)
    assert len(skipping) == 10


@on_an_accelerator
def test_a_protected_step_waits_once(device):
    protection = fh.on_spike()(fh.roll_back("a")), fh.fail_on_nan()
    hook = fh.chain(*protection, fh.every(99)(fh.checkpoint("a")))
    with fh.running(state_on(device), hook, max_steps=30) as own:
        step = fh.backprop(mse, device=device, skip_nonfinite=True)
        batches = own.batches(shuffled())
        for _ in range(10):  # The resume trace reads the losses of the first steps.
            own.step(step(own.state, next(batches)))
        with waits(device) as found:
            for _ in range(10):
                own.step(step(own.state, next(batches)))
    assert len(found) == 10


class Still(torch.optim.Optimizer):
    """Two groups with a rate on the device, which only a fused or capturable step leaves unread."""

    def __init__(self, model, device):
        rates = [torch.tensor(rate, device=device) for rate in (0.5, 0.25)]
        groups = [
            {"params": [p], "lr": lr} for p, lr in zip(model.parameters(), rates, strict=False)
        ]
        super().__init__(groups, {})

    def step(self):
        pass


@on_an_accelerator
@pytest.mark.parametrize("kinds", ["scheduler", "function", "scheduler and function"])
def test_rates_on_the_device_are_read_only_for_a_row(device, kinds):
    state, rows = fh.State(model := network().to(device), optimizer := Still(model, device)), []
    hooks = [fh.every(99)(fh.log(lambda step, row: rows.append(row)))]
    if "scheduler" in kinds:
        hooks.append(fh.lr_schedule(lr_scheduler.ExponentialLR(optimizer, 0.5)))
    if "function" in kinds:
        hooks.append(fh.lr_schedule(lambda state, step: 0.5**step))
    assert waits_in_steps(device, state, fh.chain(*hooks)) == []
    factor = 0.5 ** (22 if "and" in kinds else 11)
    assert [rows[0][name] / factor for name in ("lr", "lr/0", "lr/1")] == [0.5, 0.5, 0.25]


def large_state(device, dtype):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16))).to(device, dtype)
    kept = types.SimpleNamespace(bank=torch.zeros(4, 128, 128, device=device))
    return fh.State(model, torch.optim.Adam(model.parameters()), extras={"kept": kept})


@on_an_accelerator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("background", [False, True])
def test_no_save_load_or_average_adds_a_tenth_of_the_model(device, dtype, background):
    state, batch = large_state(device, dtype), torch.ones(1, 128, device=device, dtype=dtype)
    size = sum(parameter.nbytes for parameter in state.model.parameters())
    step = fh.backprop(lambda model, x: model(x).sum())
    hook = fh.chain(
        fh.ema(0.9),
        fh.at(2)(
            fh.checkpoint("a", background=background),
            fh.evaluate(lambda model: model(batch).sum(), model="ema"),
            fh.save_best("a", "val/loss", mode="min", keep=2),
        ),
        fh.at(3)(fh.roll_back("a", margin=0)),
        fh.at(4)(fh.restore_best("a", "val/loss", average=True)),
    )
    with fh.running(state, hook, max_steps=4) as own:
        while not own.stopped:
            values = step(own.state, batch)
            with memory(device) as measured:
                own.step(values)
            assert max(measured.added, measured.kept * (own.state.step > 2)) <= size / 10
    state = large_state(device, dtype)
    with memory(device) as measured:
        resumed = fh.running(state, hook, max_steps=5, resume="a").__enter__()
    resumed.__exit__(None, None, None)
    averages = 1 if dtype is torch.float32 else 3
    assert measured.added <= size / 10 and measured.kept <= size * (2.1 + averages)


@on_an_accelerator
def test_a_roll_back_keeps_the_tensors_that_a_captured_graph_would_hold(device):
    def addresses(state):
        moments = state.optimizer.state.values()
        return [tensor.data_ptr() for own in moments for tensor in own.values()]

    seen = []
    note = fh.at([3, 4])(fh.tap(lambda state, step: seen.append(addresses(state))))
    hook = fh.chain(fh.at(1)(fh.checkpoint("a")), fh.at(4)(fh.roll_back("a", margin=3)), note)
    run(hook, 4, shuffled(), fh.backprop(mse, device=device), state_on(device))
    assert seen[0] == seen[1]


class Scaled(nn.Linear):
    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


class Adopting:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def devices_in(value):
    if isinstance(value, torch.Tensor):
        return value.device.type
    if hasattr(value, "state_dict") or isinstance(value, types.SimpleNamespace):
        return devices_in(value.state_dict() if hasattr(value, "state_dict") else vars(value))
    if isinstance(value, dict):
        return {key: found for key, item in value.items() if (found := devices_in(item))}
    is_sequence = isinstance(value, list | tuple | collections.deque)
    return devices_in(dict(enumerate(value))) if is_sequence else None


@on_an_accelerator
def test_every_tensor_comes_back_on_its_device(device):
    def both():
        return torch.rand(2), torch.rand(2, device=device)

    def remember(state, step):
        kept = state.extras["kept"]
        kept.late, kept.first, kept.second = both()[1], both()[1], both()[1]
        kept.queue.append(both())
        return state.remember("mine", {"both": both()}).record({"mine": both()[1].sum()}), False

    def train(steps, *hooks):
        (model := Scaled(3, 1, device=device, dtype=torch.bfloat16)).scale = both()
        optimizer = Still(model, device)
        same = both()[1]
        kept = types.SimpleNamespace(late=None, queue=collections.deque(), first=same, second=same)
        state = fh.State(model, optimizer, extras={"kept": kept, "own": Adopting(both())})
        hook = fh.chain(
            fh.lr_schedule(lr_scheduler.ExponentialLR(optimizer, 0.5)),
            fh.ema(0.5),
            fh.at(2)(remember, fh.checkpoint("a")),
            fh.every(99)(fh.log(print)),
            *hooks,
        )
        state = run(hook, steps, step=lambda state, _: both()[1].sum(), state=state, resume="a")
        fields = state.model, state.optimizer, state.extras, state.memory, state.metrics
        return devices_in(fields)

    expected = train(3)
    assert expected[3] == {"mine": {"both": {0: "cpu", 1: device}}}
    assert train(3) == train(4) == train(6, fh.at(5)(fh.roll_back("a"))) == expected


@on_an_accelerator
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_no_worker_touches_the_device(device, kind, persistent):
    def train(value, *hooks, **options):
        loader = kind(shuffled().dataset, 4, num_workers=1, persistent_workers=persistent)
        judge = fh.evaluate(
            fh.average(mse, DataLoader(Augmented(), 10, num_workers=1), device=device)
        )
        state, step = state_on(device, value), fh.backprop(mse, device=device)
        hook = fh.chain(fh.at(8)(judge), *hooks)
        return fh.fit(state, loader, step, hook, max_steps=11, **options)

    train(0, fh.checkpoint("a", background=True), fh.pause_on_signal(), pause_at(7))
    assert_same(train(1, resume="a").model, train(0).model)


@on_an_accelerator
def test_a_checksum_on_the_device_sees_every_bit_and_its_place(device):
    table = torch.zeros(1000, 8)
    table[3, 1] = table[700, 2] = 1
    swapped, negated = table.clone(), table.clone()
    swapped[[3, 700]] = table[[700, 3]]
    negated[[10, 20], 1] = -0.0
    found = [checksum(one.to(device)) for one in (table, table, swapped, negated, table.roll(1, 0))]
    assert found[0] == found[1] and len(set(found)) == 4
    on_device = table.to(device)
    with memory(device) as measured:
        checksum(on_device)
    assert measured.added <= table.nbytes
