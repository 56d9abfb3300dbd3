"""Two models with a real run's whole hook, against other loops that do the same work.

The loops are generators that take turns every few steps, since a shared machine's speed drifts
by more than the difference between them. It also runs under torchrun.
"""

import contextlib
import contextvars
import functools
import io
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import report, spread
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import fnhooks as fh

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import digits

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Job:
    """All that a loop is given. Each has its own model, folder and loaders."""

    loss_fn = staticmethod(digits.loss_fn)

    def __init__(self, kind, train, val, folder):
        self.steps, self.period, self.turn = (500, 250, 2) if kind == "wide" else (1000, 1000, 20)
        state = wide_state() if kind == "wide" else digits.new_state()
        self.bare, self.optimizer, self.folder = state.model, state.optimizer, folder
        self.model = DistributedDataParallel(self.bare) if RANKS > 1 else self.bare
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, self.steps)
        sampler = DistributedSampler(train, RANKS, RANK)
        workers = {"num_workers": 1, "persistent_workers": True} if kind == "workers" else {}
        self.loader = DataLoader(train, 32, sampler=sampler, generator=torch.Generator(), **workers)
        self.val = DataLoader(val, 256, generator=torch.Generator())

    def judges(self, step):
        return step % 500 == 0 or step in (10, 100)

    def ends_turn(self, step):
        return step % self.turn == 0


def wide_state():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Conv2d(n, 96, 3, padding=1), nn.ReLU()) for n in (1, 96, 96, 96))
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.3), nn.Linear(96 * 64, 10))
    return fh.State(model, torch.optim.AdamW(model.parameters()))


def with_fnhooks(job, protection=False, counting=False):
    folder, judging = job.folder, fh.every(500) | fh.at([10, 100]) | fh.at_end
    hook = fh.chain(
        *[fh.on_spike()(fh.roll_back(folder))] * protection,
        *[fh.count("samples", lambda batch: len(batch[1]))] * counting,
        fh.lr_schedule(job.scheduler),
        judging(
            fh.evaluate(fh.average(job.loss_fn, job.val)),
            fh.save_best(folder, "val/loss", mode="min"),
            fh.early_stop("val/loss", mode="min", patience=5),
        ),
        fh.every(job.period)(fh.checkpoint(folder, keep=3)),
        (fh.every(50) | judging)(fh.log(fh.jsonl(folder / "metrics.jsonl"))),
        fh.run_record(folder, config={"steps": job.steps}),
        fh.progress_bar(),
        fh.pause_on_signal(),
    )
    state, step = (
        fh.State(job.model, job.optimizer),
        fh.backprop(job.loss_fn, skip_nonfinite=protection),
    )
    with fh.running(state, hook, max_steps=job.steps, resume=folder) as run:
        for number, batch in enumerate(run.batches(job.loader), 1):
            run.step(step(run.state, batch))
            if job.ends_turn(number):
                yield


def save(content, path):
    if RANK == 0:
        with open(f"{path}.tmp", "wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.tmp", path)


def mean_over_ranks(value):
    if RANKS > 1:
        dist.all_reduce(value)
    return value.item() / RANKS


def by_hand(job, agree_on_stop=True):
    model, optimizer, scheduler, folder = job.model, job.optimizer, job.scheduler, job.folder

    def batches():
        for epoch in itertools.count():
            job.loader.sampler.set_epoch(epoch)
            yield from job.loader

    stop, best, waited, total = torch.zeros(1), float("inf"), 0, 0
    signal.signal(signal.SIGTERM, lambda *_: stop.fill_(1))
    with (
        open(f"{folder}/metrics.jsonl", "a") as log,
        tqdm(total=job.steps, disable=RANK > 0) as bar,
    ):
        for step, batch in zip(range(1, job.steps + 1), batches(), strict=False):
            optimizer.zero_grad()
            loss = digits.loss_fn(model, batch)
            loss.backward()
            optimizer.step()
            row = {"step": step, "lr": optimizer.param_groups[0]["lr"]}
            scheduler.step()
            total = total + loss.detach()
            if job.judges(step):
                model.eval()
                with torch.no_grad(), torch.random.fork_rng():
                    summed = sum(digits.loss_fn(model, b) * len(b[1]) for b in job.val)
                model.train()
                row["val/loss"], waited = mean_over_ranks(summed / len(job.val.dataset)), waited + 1
                if row["val/loss"] < best:
                    best, waited = row["val/loss"], 0
                    save(model.state_dict(), f"{folder}/best.pt")
            if step % 50 == 0:
                row["loss"], total = mean_over_ranks(total / 50), 0
                if RANK == 0:
                    print(json.dumps(row), file=log, flush=True)
            if RANKS > 1 and agree_on_stop:
                dist.all_reduce(stop)
            if step % job.period == 0 or stop:
                parts = [part.state_dict() for part in (model, optimizer, scheduler)]
                save([*parts, torch.get_rng_state(), random.getstate()], f"{folder}/last.pt")
            bar.update()
            if stop or waited >= 5:
                break
            if job.ends_turn(step):
                yield


def one_round(loops, kind, train, val):
    """The seconds that each loop takes. Each has its own random numbers."""
    jobs, running, rng, seconds = [], {}, {}, dict.fromkeys(loops, 0.0)
    bars = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as own,
        contextlib.redirect_stderr(bars),
        contextlib.redirect_stdout(bars),
    ):
        shared = [own]
        if RANKS > 1:
            dist.broadcast_object_list(shared)
        for name, loop in loops.items():
            (folder := Path(shared[0], name)).mkdir(exist_ok=True)
            jobs.append(job := Job(kind, train, val, folder))
            running[name], rng[name] = loop(job), torch.get_rng_state()
        contexts = {name: contextvars.copy_context() for name in loops}  # Each run is a context's.
        for turn in range(job.steps // job.turn + 1):  # In the last turn, they close.
            for name in random.Random(turn).sample(list(loops), len(loops)):
                torch.set_rng_state(rng[name])
                began = time.perf_counter()
                contexts[name].run(next, running[name], None)
                seconds[name] += time.perf_counter() - began
                rng[name] = torch.get_rng_state()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if RANKS > 1:
            dist.barrier()
    assert all(one.bare[-1].weight.equal(job.bare[-1].weight) for one in jobs), "unequal work"
    return {name: total / job.steps for name, total in seconds.items()}


def plan(kind):
    """The loops, and the rows: each with the two loops that it compares."""
    protected, deaf = (
        functools.partial(with_fnhooks, protection=True),
        functools.partial(by_hand, agree_on_stop=False),
    )
    if kind == "peers":
        import peers

        return {
            "ours": with_fnhooks,
            "ignite": peers.with_ignite,
            "lightning": peers.with_lightning,
        }, {
            "digits with the whole hook / the same job in Ignite": ("ours", "ignite"),
            "digits with the whole hook / the same job in Lightning": ("ours", "lightning"),
        }
    if kind == "wide":
        work = "the wide model with the whole hook, protection, the record and the trace / by hand"
        work = work if RANKS == 1 else f"the same on {RANKS} ranks / DDP by hand with no stop flag"
        return {"ours": protected, "hand": deaf}, {work: ("ours", "hand")}
    if kind == "workers":
        work = f"digits with a loader's worker, on {RANKS} ranks / DDP by hand with no stop flag"
        return {"ours": with_fnhooks, "deaf": deaf}, {work: ("ours", "deaf")}
    loops = {"ours": with_fnhooks, "hand": by_hand}
    if RANKS > 1:
        return loops | {"deaf": deaf}, {
            f"digits on {RANKS} ranks / DDP by hand that shares a stop flag": ("ours", "hand"),
            "the same / DDP by hand with no stop flag": ("ours", "deaf"),
        }
    return loops | {"protected": functools.partial(protected, counting=True)}, {
        "digits with the whole hook / by hand": ("ours", "hand"),
        "digits with protection and a count too / by hand without them": ("protected", "hand"),
    }


def main(kind):
    torch.set_num_threads(1)
    if RANKS > 1:
        dist.init_process_group("gloo")
    (train, val, _), (loops, rows) = digits.splits(), plan(kind)
    rounds = [
        one_round(loops, kind, train, val) for _ in range(4 if kind in ("wide", "workers") else 8)
    ][1:]
    times = {name: [seconds[name] for seconds in rounds] for name in loops}
    for work, names in rows.items() if RANK == 0 else ():
        report(work, *map(times.get, names))
    if RANKS > 1:
        dist.destroy_process_group()
    elif "hand" in times:
        print(f"| a step of that model, by hand | {spread(times['hand'], 1e3)} ms |")


if __name__ == "__main__":
    main(sys.argv[1])
