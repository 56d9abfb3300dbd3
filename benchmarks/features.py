"""What each feature costs, as a ratio of CPU time to the plain torch code for the same job."""

import contextlib
import copy
import functools
import gc
import io
import json
import shutil
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from measuring import interleaved, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh
from fnhooks.__main__ import main as command_line

STEPS = 100
ROW_STEPS = 50
METRICS = {f"metric {index}": torch.tensor(float(index)) for index in range(200)}


def timed(work):
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        work(Path(folder))
        return time.process_time() - began


def no_step(state, batch):
    return None


def no_sink(step, row):
    return None


def summing_by_hand(folder):
    sums = dict.fromkeys(METRICS, 0)
    for step in range(1, STEPS + 1):
        for name, value in METRICS.items():
            sums[name] = sums[name] + value.detach()
        if step % ROW_STEPS == 0:
            no_sink(step, {name: total.item() / ROW_STEPS for name, total in sums.items()})
            sums = dict.fromkeys(METRICS, 0)


def logging(scratch):
    hook = fh.every(ROW_STEPS)(fh.log(no_sink))
    return lambda _: fh.fit(fh.State(), range(STEPS), lambda *_: METRICS, hook), summing_by_hand


def emitting(scratch):
    def step(state, batch):
        for name, value in METRICS.items():
            fh.emit(name, value)

    def by_hand(folder):
        for _ in range(STEPS):
            no_sink(0, {name: value.detach() for name, value in METRICS.items()})

    return lambda _: fh.fit(fh.State(), range(STEPS), step), by_hand


def averaging(scratch):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(500)))

    @torch.no_grad()
    def by_hand(folder):
        averages, weights = list(copy.deepcopy(model).parameters()), list(model.parameters())
        for _ in range(STEPS):
            torch._foreach_lerp_(averages, weights, 0.01)

    return lambda _: fh.fit(fh.State(model), range(STEPS), no_step, fh.ema(0.99)), by_hand


def starting_epochs(scratch):
    def train(extras, folder):
        fh.fit(fh.State(extras=extras), [1, 2], no_step, max_epochs=STEPS)

    space = SimpleNamespace(losses=[float(index) for index in range(20_000)])
    return functools.partial(train, {"space": space}), functools.partial(train, {})


def saving(scratch):
    rows = [{"step": index, "loss": index / 7, "name": "row"} for index in range(8_000)]
    saves = 3

    def train(folder):
        state = fh.State(extras={"space": SimpleNamespace(rows=rows)})
        fh.fit(state, range(saves), no_step, fh.checkpoint(folder))

    def by_hand(folder):
        for step in range(saves):
            torch.save({"rows": rows}, folder / f"{step}.pt")

    return train, by_hand


def loading(scratch):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(100)))
    fh.fit(fh.State(model), [1], no_step, fh.checkpoint(scratch / "run"))
    (path,) = (scratch / "run").glob("*.pt")
    return (
        lambda _: fh.load_weights(scratch / "run", model),
        lambda _: model.load_state_dict(torch.load(path, weights_only=True)["model"]),
    )


def resuming_logs(scratch):
    def train(count, steps, *hooks):
        logs = (fh.every(2 + index)(fh.log(no_sink)) for index in range(count))
        hook = fh.chain(*logs, *hooks)
        folder = scratch / str(count)
        fh.fit(fh.State(), range(9), lambda *_: 1.0, hook, max_steps=steps, resume=folder)

    for count in (200, 20):
        train(count, 1, fh.checkpoint(scratch / str(count)))
    return lambda _: train(200, 2), lambda _: train(20, 2)


def small_batches():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    samples = TensorDataset(torch.randn(8_000, 32), torch.randint(10, (8_000,)))
    return model, DataLoader(samples, 16)


def cross_entropy(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def evaluating(scratch):
    model, loader = small_batches()

    @torch.no_grad()
    def by_hand(folder):
        float(sum(cross_entropy(model, batch) * len(batch[1]) for batch in loader))

    return lambda _: fh.average(cross_entropy, loader)(model), by_hand


def predicting(scratch):
    model, loader = small_batches()

    @torch.no_grad()
    def by_hand(folder):
        torch.cat([model(x) for x, _ in loader])

    return lambda _: fh.predict(lambda model, batch: model(batch[0]), loader)(model), by_hand


def accumulating(scratch):
    model, loader = small_batches()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def by_hand(folder):
        for number, batch in enumerate(loader, 1):
            (cross_entropy(model, batch) / 4).backward()
            if number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()

    def train(folder):
        fh.fit(fh.State(model, optimizer), loader, fh.backprop(cross_entropy), accumulate=4)

    return train, by_hand


def saving_many_modules(scratch):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(1000)))
    saves = 5

    def by_hand(folder):
        for step in range(saves):
            torch.save(model.state_dict(), folder / f"{step}.pt")

    return lambda folder: fh.fit(
        fh.State(model), range(saves), no_step, fh.checkpoint(folder)
    ), by_hand


def listing_runs(scratch):
    for number in range(300):
        config = {f"key {index}": number % (index + 1) for index in range(30)}
        if number < 2:
            fh.fit(fh.State(), [1], no_step, fh.run_record(scratch / str(number), config))
        else:
            shutil.copytree(scratch / str(number % 2), scratch / str(number))

    def table(folder):
        with contextlib.redirect_stdout(io.StringIO()):
            command_line([str(scratch)])

    return table, lambda _: [json.loads(path.read_text()) for path in scratch.glob("*/run.json")]


# Each job returns our work and what it is compared with. Both take an empty folder.
JOBS = {
    "`log` with 200 metrics / sums by hand": logging,
    "`emit` of 200 tensors / a dict by hand": emitting,
    "`ema` of 1,000 tensors / `_foreach_lerp_`": averaging,
    "short epochs with a namespace of 20,000 floats / with none": starting_epochs,
    "saving a namespace of 8,000 dicts / `torch.save`": saving,
    "`load_weights(folder)` / `torch.load`": loading,
    "a resume with 200 logs / with 20": resuming_logs,
    "`average` over small batches / a loop": evaluating,
    "`predict` over small batches / a loop": predicting,
    "`accumulate=4` over small batches / a loop": accumulating,
    "checkpoints of 1,000 small modules / `torch.save`": saving_many_modules,
    "the table of 300 runs / parsing their records": listing_runs,
}


def main():
    torch.set_num_threads(1)
    gc.freeze()  # Or a pass over all of torch's objects would count against one side.
    for name, job in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            ours, plain = (functools.partial(timed, work) for work in job(Path(scratch)))
            times = interleaved({"ours": ours, "plain": plain}, rounds=5)
        report(name, times["ours"], times["plain"])


if __name__ == "__main__":
    main()
