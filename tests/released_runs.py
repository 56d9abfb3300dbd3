"""Runs whose first half a release has stored in `fixtures/`, with what it did in the second.

To pin a release, list its runs below and run this file with its code, alone and on two ranks:

    python tests/released_runs.py tests/fixtures/NAME
    torchrun --nproc-per-node 2 tests/released_runs.py tests/fixtures/NAME

A run is a function of its folder. It gives the state, the data, a hook and any options of `fit`.
Once it is pinned, it must not change. Use only public names here.
"""

import collections
import contextlib
import functools
import json
import os
import pickle
import random
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import (
    Clock,
    NoLength,
    Wrapped,
    crash_at,
    mse,
    network,
    pause_at,
    rows_in,
    samples,
    seed,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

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
    plateau = lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=1, factor=0.5)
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
    plateau = lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=0, factor=0.5)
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


def numbered(**options):
    return DataLoader(Numbered(), 4, shuffle=True, **options)


def plain_items():
    return [(*samples()[index], index) for index in range(20)]


def for_ever(loader):
    while True:
        yield from loader


def endless_loop(folder):
    order = torch.Generator().manual_seed(3)
    loader = DataLoader(plain_items(), 4, shuffle=True, generator=order)
    return state_of(network()), for_ever(loader), fh.chain()


def endless_loop_on_the_global_generator(folder):
    return state_of(network()), for_ever(numbered()), fh.chain()


class Infinite(IterableDataset):
    def __iter__(self):
        items, picks = plain_items(), random.Random(6)
        while True:
            yield picks.choice(items)


def endless_dataset(folder):
    return state_of(network()), DataLoader(Infinite(), 4), fh.chain()


def workers(folder):
    return state_of(network()), numbered(num_workers=2), fh.chain()


def persistent_workers(folder):
    loader = DataLoader(plain_items(), 4, shuffle=True, num_workers=2, persistent_workers=True)
    return state_of(network()), loader, fh.chain()


def persistent_workers_that_draw(folder):
    return state_of(network()), numbered(num_workers=2, persistent_workers=True), fh.chain()


def namespaces(folder):
    model, total = network(), torch.zeros(2)
    kept = SimpleNamespace(total=total, same=total, weight=model[0].weight, hidden=None)
    kept.noise, kept.recent = torch.Generator().manual_seed(5), collections.deque(maxlen=3)
    other = SimpleNamespace(total=total, counts=np.zeros(2), by_name={"steps": (0,)})

    def use(state, step):
        kept.total += torch.rand(2, generator=kept.noise)
        kept.recent.append(step)
        kept.hidden = torch.ones(1) if kept.hidden is None else kept.hidden / 2 + step
        other.counts[step % 2] += step
        other.by_name["steps"] += (step,)
        values = {
            "total": total.sum(),
            "same": kept.same.sum(),
            "others_total": other.total.sum(),
            "weight": kept.weight.sum(),
            "hidden": kept.hidden,
            "recent": sum(kept.recent),
            "counts": other.counts[0],
            "steps": sum(other.by_name["steps"]),
        }
        return state.record(values), False

    return state_of(model).evolve(extras={"kept": kept, "other": other}), numbered(), use


class ReadsANamespace:
    def __init__(self, place):
        self.place = place

    def __iter__(self):
        place, items = self.place, plain_items()
        place.order = place.order[torch.randperm(20, generator=place.shuffling)]
        for indices in place.order.split(4):
            place.served += 1
            x, y, index = default_collate([items[index] for index in indices])
            yield x, y, index + 100 * place.served


def namespace_of_the_data(folder):
    shuffling = torch.Generator().manual_seed(3)
    place = SimpleNamespace(order=torch.arange(20), shuffling=shuffling, served=0)
    return state_of(network()).evolve(extras={"place": place}), ReadsANamespace(place), fh.chain()


def scoring(*scores):
    """A hook that records these scores at steps 2, 4, 6 and so on."""
    return lambda state, step: (state.record({"score": scores[step // 2 - 1]}), False)


def branch(folder):
    """It left its parent at step 4, and has the parent's best weights until step 12."""
    parent = f"{folder}/parent"

    def judged(folder, config):
        best = fh.save_best(folder, "score", mode="min")
        scores = scoring(3, 2, 4, 5, 6, 1, 7, 8)
        return fh.chain(fh.run_record(folder, config), fh.every(2)(scores, best))

    if not os.path.exists(parent):
        state = state_of(network())
        warm_up = fh.lr_schedule(lr_scheduler.LinearLR(state.optimizer, 0.1, total_iters=8))
        saving = fh.at(4)(fh.checkpoint(parent))
        hook = fh.chain(warm_up, judged(parent, {"stage": "base"}), saving)
        fh.fit(state, numbered(), scaled_update(), hook, max_steps=4)
    state = state_of(network())
    hook = fh.chain(
        fh.lr_schedule(lr_scheduler.CosineAnnealingLR(state.optimizer, 12)),
        judged(folder, {"stage": "cool-down"}),
        fh.at(9)(fh.restore_best(folder, "score")),
    )
    return state, numbered(), hook, {"resume": [folder, parent]}


def schedulers(folder):
    state = state_of(network())
    warm_up = lr_scheduler.LambdaLR(state.optimizer, lambda count: (count + 1) / 5)
    decay = lr_scheduler.CosineAnnealingLR(state.optimizer, 12)
    both = lr_scheduler.SequentialLR(state.optimizer, [warm_up, decay], [4])
    return state, numbered(), fh.lr_schedule(both)


def past_cut(folder):
    """The plateau cut the rate at step 6, and cuts it again at step 12."""
    state = state_of(network())
    decay = lr_scheduler.ExponentialLR(state.optimizer, 0.9)
    plateau = lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=1, factor=0.5)
    hook = fh.chain(
        fh.lr_schedule(decay),
        fh.every(2)(scoring(3, 4, 4, 2, 5, 5, 1, 1), fh.lr_schedule(plateau, metric="score")),
    )
    return state, numbered(), hook


def past_cut_retuned(folder):
    """The script's rate has changed at the resume, so the stored cut must be applied to it."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02 if os.path.exists(folder) else 0.05)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)
    hook = fh.every(2)(scoring(3, 4, 4, 2, 5, 5, 1, 1), fh.lr_schedule(plateau, metric="score"))
    return fh.State(model, optimizer), numbered(), hook, {"retune": True}


def budget(folder):
    """The budget ends the run at step 14, and a rate function follows it."""
    hook = fh.chain(
        fh.count("samples", lambda batch: len(batch[0])),
        fh.lr_schedule(lambda state, step: 1 - state.progress),
        fh.every(10, of="samples")(lambda state, step: (state.record({"at": step}), False)),
    )
    return state_of(network()), numbered(), hook, {"max_counts": {"samples": 54}}


def open_windows(folder):
    """At the cut, the mean holds three steps and the log holds two."""
    sums = fh.log(fh.jsonl(f"{folder}/log.jsonl"), reduce={"n": "sum", "r": "rate"})
    return fh.chain(fh.every(4)(fh.mean("loss")), fh.every(5)(sums))


def sums(folder):
    return state_of(network()), numbered(), open_windows(folder)


def sums_after_a_crash(folder):
    return sums(folder)


def record_and_best(folder):
    """Step 11 goes on from the best weights, which were saved before the cut."""
    best = fh.save_best(folder, "score", mode="min", keep=2)
    hook = fh.chain(
        fh.run_record(folder, {"lr": 0.05, "model": {"widths": [3, 8, 1]}}),
        fh.every(2)(scoring(5, 3, 4, 4, 6, 2, 7, 8), best),
        fh.at(10)(fh.restore_best(folder, "score")),
    )
    return state_of(network()), numbered(), hook


def sums_and_namespaces_of_ranks(folder):
    kept = SimpleNamespace(total=torch.zeros(()))

    def add_up(state, step):
        kept.total += state.batch[2].sum()
        return state.record({"total": kept.total}), False

    state = state_of(nn.parallel.DistributedDataParallel(network())).evolve(extras={"kept": kept})
    return state, split(), fh.chain(add_up, open_windows(folder))


# By release: the runs of one process, and those of two ranks.
ALONE = {
    "version-1": [mid_epoch, looking_ahead, with_memory, adapting, rate_function],
    "version-2": [other_generators, carried, healing],
    "release-3": [declared_extras, recorded, two_folders],
    "release-4": [
        endless_loop,
        endless_loop_on_the_global_generator,
        endless_dataset,
        workers,
        persistent_workers,
        persistent_workers_that_draw,
        namespaces,
        namespace_of_the_data,
        branch,
        schedulers,
        past_cut,
        past_cut_retuned,
        budget,
        sums,
        sums_after_a_crash,
        record_and_best,
    ],
}
ON_RANKS = {
    "version-1": [two_ranks, sharded],
    "version-2": [own_state],
    "release-3": [own_weights],
    "release-4": [sums_and_namespaces_of_ranks],
}
# A pause closes the window of a log, so these crash in the step after their checkpoint.
CRASHED = [sums_after_a_crash, sums_and_namespaces_of_ranks]
# Their files lack what an exact resume needs. They go on as they did then, and may warn.
INEXACT = [endless_loop_on_the_global_generator, persistent_workers_that_draw]


def draw(state, step):
    return [torch.randint(9999, ()).item(), random.randrange(9999), int(np.random.randint(9999))]


def scaled_update():
    return fh.backprop(mse, scaler=torch.amp.GradScaler("cpu", 4, growth_interval=3))


def trace(build, folder, value, *hooks):
    """The samples, draws, metrics and decisions of each step."""
    seed(value + RANK)
    state, data, hook, *own_options = build(folder)
    options = {"max_steps": STEPS, "resume": folder} | dict(*own_options)
    steps, clock = [], Clock()
    update = scaled_update()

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
    with warnings.catch_warnings():
        if build in INEXACT:
            warnings.simplefilter("ignore")
        state = fh.fit(state, data, step, hook, clock=clock, **options)
    log = Path(folder, "log.jsonl")
    rows = rows_in(log) if log.exists() else []
    return {"steps": steps, "reason": state.stop_reason, "rows": rows}


@functools.cache
def rounding():
    """Weights after plain training. Where these are the same, torch and the CPU round alike."""
    seed(0)
    state = state_of(network())
    for batch in numbered():
        state.optimizer.zero_grad()
        mse(state.model, batch).backward()
        state.optimizer.step()
    return nn.utils.parameters_to_vector(state.model.parameters()).tolist()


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
    rounded_then = version / "rounding.json"
    if rounded_then.exists() and json.loads(rounded_then.read_text()) == rounding():
        assert json.loads(json.dumps(found)) == expected


def returned_state():
    def remember(state, step):
        recent = collections.deque([step - 1, step], maxlen=2)
        return state.remember("k", [{"a": step}]).remember("recent", recent), False

    hook = fh.chain(
        fh.ema(0.5),
        remember,
        fh.count("samples", lambda batch: len(batch[0])),
        fh.every(2)(scoring(1, 2), fh.track_best("score", mode="min")),
    )
    seed(0)
    state, data, _ = mid_epoch(None)
    limits = {"max_steps": 4, "max_counts": {"samples": 99}}
    return fh.fit(state, data, fh.backprop(mse), hook, accumulate=2, **limits)


def wait_for_all_ranks():
    if dist.is_initialized():
        dist.barrier()


def store(version):
    """A run is paused in one place and resumed in another, as it is in the tests."""
    version.mkdir(exist_ok=True)
    scratch = Path(tempfile.gettempdir(), version.name)
    for build in (ON_RANKS if dist.is_initialized() else ALONE)[version.name]:
        paused, copy = scratch / "paused" / build.__name__, scratch / build.__name__
        with contextlib.suppress(ZeroDivisionError):
            trace(build, paused, 0, crash_at(CUT + 1) if build in CRASHED else pause_at(CUT))
        wait_for_all_ranks()
        if RANK == 0:
            shutil.copytree(paused, version / build.__name__)
            paused.rename(copy)
        wait_for_all_ranks()
        found = trace(build, copy, 1)
        (version / f"{build.__name__}.rank-{RANK}.json").write_text(json.dumps(found) + "\n")
    wait_for_all_ranks()
    if RANK == 0:
        shutil.rmtree(scratch)
    if not dist.is_initialized():
        (version / "state.pickle").write_bytes(pickle.dumps(returned_state()))
        (version / "rounding.json").write_text(json.dumps(rounding()) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    store(Path(sys.argv[1]))
