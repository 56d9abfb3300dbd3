"""Runs whose first half a release has stored in `fixtures/`, with what it did in the second.

To pin a release, list its runs below and run this file with its code, alone and on two ranks:

    python tests/released_runs.py tests/fixtures/NAME
    torchrun --nproc-per-node 2 tests/released_runs.py tests/fixtures/NAME

`version-1` and `version-2` are of the first two releases. The third kept format 2, and added keys.
"""

import collections
import contextlib
import importlib
import io
import json
import operator
import os
import pickle
import random
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import Clock, NoLength, Wrapped, mse, network, pause_at, rows_in, samples, seed
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

import fnhooks as fh
from fnhooks import online

RANK = int(os.environ.get("RANK", 0))
CUT, STEPS = 7, 16


class Numbered(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        x, y = samples()[index]
        return x + torch.rand(3), y, index


def state_of(model):
    return fh.State(model, torch.optim.Adam(model.parameters(), lr=0.05))


def mid_epoch(folder):
    return state_of(network()), DataLoader(Numbered(), 4, shuffle=True), fh.chain()


def looking_ahead(folder):
    items = [(*samples()[index], index) for index in range(20)]
    loader = DataLoader(items, 4, shuffle=True, generator=torch.Generator().manual_seed(3))
    epochs = fh.every_epoch()(lambda state, step: (state.record({"epoch_at": step}), False))
    data = NoLength(None)
    data.items = data.dataset = loader
    return state_of(network()), data, epochs


def with_memory(folder):
    state = state_of(network())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=1, factor=0.5)
    scores = dict(zip(range(2, 17, 2), [5, 3, 4, 4, 2.5, 6, 7, 8], strict=True))
    hook = fh.chain(
        fh.every(2)(
            lambda state, step: (state.record({"score": scores[step]}), False),
            fh.save_best(folder, "score", mode="min"),
            fh.track_best("score", mode="max", name="worst"),
            fh.early_stop("score", mode="min", patience=3),
            fh.lr_schedule(plateau, metric="score"),
        ),
        fh.ema(0.9),
        fh.every_seconds(3)(fh.throughput(), fh.eta()),
        online.frame_rate(),
        fh.every(3)(fh.log(fh.jsonl(f"{folder}/log.jsonl"), reduce={"n": "sum", "r": "rate"})),
    )
    return state, DataLoader(Numbered(), 4, shuffle=True), hook


def adapting(folder):
    hook = fh.chain(
        lambda state, step: (state.record({"level": step // 4}), False),
        online.detect_shift("level", window=2, threshold=0.5),
        online.adapt(source_level=0, far_level=4, base_steps=4, lr=0.01),
    )
    return state_of(network()), DataLoader(Numbered(), 4, shuffle=True), hook


def rate_function(folder):
    hook = fh.every(3)(fh.lr_schedule(lambda state, step: 0.9**step))
    return state_of(network()), DataLoader(Numbered(), 4, shuffle=True), hook


def split():
    return DataLoader(data := Numbered(), 2, sampler=DistributedSampler(data))


def two_ranks(folder):
    return state_of(nn.parallel.DistributedDataParallel(network())), split(), fh.chain()


def sharded(folder):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Sequential(nn.Linear(3, 7), nn.Dropout(0.3), nn.Linear(7, 1)))
    return state_of(model), split(), fh.chain()


class Jittering:
    def __init__(self):
        self.noise = np.random.default_rng(4)

    def __call__(self, items):
        x, y, index = default_collate(items)
        return x, y, index + 100 * int(self.noise.integers(99))


def other_generators(folder):
    order = torch.Generator().manual_seed(3)
    loader = DataLoader(Numbered(), 4, shuffle=True, generator=order, collate_fn=Jittering())
    return state_of(network()), Wrapped(loader), fh.chain()


class CountsItsPasses:
    def __init__(self):
        self.passes, self.order = 0, list(range(20))

    def __len__(self):
        return 20

    def __iter__(self):
        self.passes += 1
        self.order = random.sample(range(20), 20)
        return iter(self.order)


def carried(folder):
    loader = DataLoader(Numbered(), 4, sampler=CountsItsPasses())
    return state_of(network()), Wrapped(loader), fh.chain()


def healing(folder):
    def level(state, step):
        return state.record({"level": 1e4 if step in (5, 11) else 1 + step % 2 / 10}), False

    hook = fh.chain(
        fh.count("samples", lambda batch: len(batch[0])),
        fh.every(12, of="samples")(lambda state, step: (state.record({"at": step}), False)),
        fh.at([2, 4])(fh.checkpoint(f"{folder}/back", final=False)),
        level,
        fh.on_spike("level", window=4)(fh.roll_back(f"{folder}/back", margin=2)),
    )
    return state_of(network()), DataLoader(Numbered(), 4, shuffle=True), hook


def own_state(folder):
    model = nn.parallel.DistributedDataParallel(network(), broadcast_buffers=False)

    def mean(state, step):
        return state.record({"mean": model.module[1].running_mean.sum()}), False

    return state_of(model), split(), mean


def declared_extras(folder):
    kept = SimpleNamespace(total=torch.zeros(()), seen=[], inner=SimpleNamespace(calls=0))
    noise = random.Random(5)

    def use(state, step):
        kept.total += step
        kept.seen.append(step)
        kept.inner.calls += 1
        values = {"total": kept.total, "seen": len(kept.seen), "calls": kept.inner.calls}
        return state.record(values | {"noise": noise.random()}), False

    state = state_of(network()).evolve(extras={"kept": kept, "noise": noise})
    return state, DataLoader(Numbered(), 4, shuffle=True), use


def recorded(folder):
    state = state_of(network())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=0, factor=0.5)
    hook = fh.chain(
        fh.run_record(folder, {"width": 8}),
        fh.ema(0.9, debias=True),
        fh.every(0.125, of="run")(
            lambda state, step: (state.record({"score": step % 6}), False),
            fh.save_best(folder, "score", mode="min", keep=2),
            fh.lr_schedule(plateau, metric="score"),
        ),
        fh.every_epoch(0.5)(fh.log(fh.jsonl(f"{folder}/log.jsonl"), reduce={"n": "sum"})),
    )
    return state, DataLoader(Numbered(), 4, shuffle=True), hook


def two_folders(folder):
    hook = fh.chain(
        fh.every(5)(fh.checkpoint(f"{folder}/slow", final=False)),
        fh.at(12)(fh.roll_back(f"{folder}/slow", margin=4)),
    )
    return state_of(network()), DataLoader(Numbered(), 4, shuffle=True), hook


def own_weights(folder):
    return state_of(network()), split(), fh.chain()


# By release: the runs of one process, and those of two ranks.
ALONE = {
    "version-1": [mid_epoch, looking_ahead, with_memory, adapting, rate_function],
    "version-2": [other_generators, carried, healing],
    "release-3": [declared_extras, recorded, two_folders],
}
ON_RANKS = {
    "version-1": [two_ranks, sharded],
    "version-2": [own_state],
    "release-3": [own_weights],
}


def draw(state, step):
    return [torch.randint(9999, ()).item(), random.randrange(9999), int(np.random.randint(9999))]


def trace(build, folder, value, *hooks):
    """The samples, draws, metrics and decisions of each step."""
    seed(value + RANK)
    state, data, hook = build(folder)
    steps, clock = [], Clock()
    update = fh.backprop(mse, scaler=torch.amp.GradScaler("cpu", 4, growth_interval=3))

    def step(state, batch):
        clock.now += 1
        return update(state, batch) | {"n": 1, "r": 2}

    def note(state, step):
        seen = {"step": step, "epoch": state.epoch, "samples": state.batch[2].tolist()}
        seen["draws"] = draw(state, step)
        seen["best"] = {name: list(best) for name, best in state.best.items()}
        seen["scale"] = state.extras["backprop:scaler"].get_scale()
        steps.append((seen, {name: float(value) for name, value in state.metrics.items()}))

    hook = fh.chain(hook, fh.tap(note), fh.at(CUT)(fh.checkpoint(folder, final=False)), *hooks)
    state = fh.fit(state, data, step, hook, max_steps=STEPS, resume=folder, clock=clock)
    log = Path(folder, "log.jsonl")
    rows = rows_in(log) if log.exists() else []
    return {"steps": steps, "reason": state.stop_reason, "rows": rows}


def check(build, version, copy):
    """Resume `copy` of the stored folder, and compare with what the release did."""
    expected = json.loads((version / f"{build.__name__}.rank-{RANK}.json").read_text())
    found = trace(build, copy, 99)
    assert found["reason"] == expected["reason"] and found["steps"][0][0]["step"] == CUT + 1
    for (seen, metrics), (then, old) in zip(found["steps"], expected["steps"], strict=True):
        # Over gloo, the FSDP of torch 2.7 sums the gradients, and so trains on otherwise.
        apart = build is sharded and torch.__version__ < "2.8" and seen["step"] > CUT + 1
        # A bias before BatchNorm has only rounding for a gradient, which Adam makes a real step.
        # So with another torch, the running mean is the same only until the first update.
        has_other_rounding = not torch.__version__.startswith("2.13")
        if build is own_state and has_other_rounding and seen["step"] > CUT + 1:
            del metrics["mean"], old["mean"]
        close = metrics == pytest.approx(old, rel=1e-3)
        assert seen == then and (apart or close), (metrics, old)
    assert found["rows"] == [pytest.approx(row, rel=1e-3) for row in expected["rows"]]


def returned_state():
    hook = fh.chain(fh.ema(0.5), lambda state, step: (state.remember("k", [{"a": step}]), False))
    seed(0)
    state, data, _ = mid_epoch(None)
    return fh.fit(state, data, fh.backprop(mse), hook, max_steps=4, accumulate=2)


def every_kind_of_hook():
    """All that a pickle can name. Its functions are Python's own, so that it names no test."""
    steps = fh.Every(2) & ~fh.At([4]) | fh.Between(8, 9) | fh.Logarithmic(16, 32)
    trigger = fh.on(steps) | fh.every_epoch(2) & ~fh.when(operator.is_) | fh.at(0) | fh.at_end
    rare = fh.every_seconds(1e6) | fh.once_reached(99) | fh.on_spike() | fh.between(999, of="n")
    return fh.chain(
        fh.count("n", abs),
        trigger(fh.evaluate(bool), fh.save_best("a", "val/loss", mode="min"), fh.eta()),
        fh.every(6, of="n")(fh.log(fh.jsonl("log"), fh.console()), fh.checkpoint("a")),
        fh.main_process(fh.progress_bar(), fh.throughput(), fh.time_report()),
        fh.declare(fh.tap(operator.is_), key="mine"),
        fh.lr_schedule(operator.length_hint),
        fh.ema(0.5),
        fh.track_best("loss", mode="min"),
        fh.early_stop("loss", mode="max", patience=9),
        fh.stop_if(operator.is_),
        fh.fail_on_nan(),
        rare(fh.roll_back("a"), fh.restore_best("a", "val/loss"), fh.run_command("true")),
        rare(fh.debug_shell("SHELL", shell="pdb"), fh.profile("traces", steps=99)),
        fh.stop_on_file("STOP"),
        fh.stop_on_cancel(fh.CancelToken()),
        fh.pause_after(1e6),
        fh.pause_on_signal(),
        fh.watchdog(1e6),
        online.detect_shift("loss", window=2, threshold=99),
        online.on_shift(online.adapt(source_level=0, far_level=4, base_steps=4, lr=0.01)),
        online.frame_rate(),
    )


def hooks_of_the_first_release():
    steps = fh.Every(2) & ~fh.At([4]) | fh.Between(8, 9) | fh.Logarithmic(16, 32)
    trigger = fh.on(steps) | fh.every_epoch(2) & ~fh.when(operator.is_) | fh.at(0) | fh.at_end
    return fh.chain(
        trigger(fh.evaluate(bool), fh.save_best("a", "val/loss", mode="min"), fh.eta()),
        fh.every(3)(fh.log(fh.jsonl("log"), fh.console()), fh.checkpoint("a")),
        (fh.every_seconds(1e6) | fh.once_reached(99))(fh.restore_best("a", "val/loss")),
        (fh.at_start | fh.between(99))(fh.main_process(fh.throughput())),
        fh.once_reached(2)(fh.tap(operator.is_)),
        fh.at(99)(fh.declare(operator.is_, key="mine")),
        fh.lr_schedule(operator.length_hint),
        fh.pause_on_signal(),
    )


def values_of_the_third_release():
    """What it can pickle and the second could not."""
    parts = fh.every(0.5, of="run") | fh.at([0, 1], of="run") | fh.every_epoch(0.5)
    hook = fh.chain(
        fh.run_record("a", {"lr": 1}),
        (parts | fh.between(0.7, 0.8, of="run"))(fh.log(fh.jsonl("log"), media={"x": "image"})),
        fh.at(99)(fh.declare(operator.is_, key="mine", stops=False)),
    )
    half = fh.State(nn.Linear(1, 1).bfloat16())
    averaged = fh.fit(half, "ab", lambda state, batch: None, fh.ema(0.5))
    remembered = averaged.remember("recent", collections.deque([1, 2], 2))
    return hook, remembered, fh.live([1, 2]), fh.preview(hook, 10)


def newest_values():
    """What can be pickled today and could not in the third release."""
    return []


def names_in(data):
    """Our classes and functions that a pickle names, each as `module name`."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("fnhooks"):
                names.add(f"{module} {name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(data)).load()
    return names


def pickled_names(*values):
    """The names in the pickles of these values, and of every public one."""
    modules = map(importlib.import_module, ("fnhooks", "fnhooks.online", "fnhooks.testing"))
    public = [getattr(module, name) for module in modules for name in module.__all__]
    names = set()
    for value in public:
        with contextlib.suppress(AttributeError):  # Hypothesis makes some strategies in a closure.
            names |= names_in(pickle.dumps(value))
    return names | names_in(pickle.dumps(values))


def store(version):
    for build in (ON_RANKS if dist.is_initialized() else ALONE)[version.name]:
        folder, copy = version / build.__name__, Path(tempfile.gettempdir(), build.__name__)
        trace(build, folder, 0, pause_at(CUT))
        if RANK == 0:
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(folder, copy)
        if dist.is_initialized():
            dist.barrier()
        found = trace(build, copy, 1)
        (version / f"{build.__name__}.rank-{RANK}.json").write_text(json.dumps(found) + "\n")
    if not dist.is_initialized():
        (version / "state.pickle").write_bytes(pickle.dumps(returned_state()))
        with contextlib.chdir("/"):  # A hook's key holds its folder's whole path.
            parts = every_kind_of_hook(), fh.backprop(operator.call), fh.average(operator.call, [1])
        (version / "hook.pickle").write_bytes(pickle.dumps(parts))
        with contextlib.chdir("/"):
            newer = values_of_the_third_release()
        (version / "values.pickle").write_bytes(pickle.dumps(newer))
        listing = version.parent / "pickled-names.txt"
        names = {*listing.read_text().splitlines()} | pickled_names(returned_state(), parts, newer)
        listing.write_text("".join(f"{name}\n" for name in sorted(names)))


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    store(Path(sys.argv[1]))
