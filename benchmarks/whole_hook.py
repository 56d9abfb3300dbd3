"""The digits model with the README's whole hook, against a hand-written loop for the same work.

The loops are generators that take turns every few steps, since a shared machine's speed drifts
by more than the difference between them. It also runs under torchrun.
"""

import contextlib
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
from measuring import report
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import fnhooks as fh

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import digits

STEPS, TURN = 1000, 20
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def with_fnhooks(model, optimizer, scheduler, loader, val, folder, protected=False):
    healing = fh.on_spike()(fh.roll_back(folder)), fh.count("samples", lambda batch: len(batch[1]))
    hook = fh.chain(
        *healing if protected else (),
        fh.lr_schedule(scheduler),
        (fh.every(500) | fh.at([10, 100]) | fh.at_end)(
            fh.evaluate(fh.average(digits.loss_fn, val)),
            fh.save_best(folder, "val/loss", mode="min"),
            fh.early_stop("val/loss", mode="min", patience=5),
        ),
        fh.every(1000)(fh.checkpoint(folder, keep=3)),
        fh.every(50)(fh.log(fh.jsonl(f"{folder}/metrics.jsonl"))),
        fh.progress_bar(),
        fh.pause_on_signal(),
    )
    step = fh.backprop(digits.loss_fn, skip_nonfinite=protected)
    with fh.running(fh.State(model, optimizer), hook, max_steps=STEPS, resume=folder) as run:
        for number, batch in enumerate(run.batches(loader), 1):
            run.step(step(run.state, batch))
            if number % TURN == 0:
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


def by_hand(model, optimizer, scheduler, loader, val, folder, agree_on_stop=True):
    def batches():
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    stop, best, waited, total = torch.zeros(1), float("inf"), 0, 0
    signal.signal(signal.SIGTERM, lambda *_: stop.fill_(1))
    with open(f"{folder}/metrics.jsonl", "a") as log, tqdm(total=STEPS, disable=RANK > 0) as bar:
        for step, batch in zip(range(1, STEPS + 1), batches(), strict=False):
            optimizer.zero_grad()
            loss = digits.loss_fn(model, batch)
            loss.backward()
            optimizer.step()
            row = {"step": step, "lr": optimizer.param_groups[0]["lr"]}
            scheduler.step()
            total = total + loss.detach()
            if step % 500 == 0 or step in (10, 100):
                model.eval()
                with torch.no_grad(), torch.random.fork_rng():
                    summed = sum(digits.loss_fn(model, b) * len(b[1]) for b in val)
                model.train()
                row["val/loss"], waited = mean_over_ranks(summed / len(val.dataset)), waited + 1
                if row["val/loss"] < best:
                    best, waited = row["val/loss"], 0
                    save(model.state_dict(), f"{folder}/best.pt")
            if step % 50 == 0:
                row["loss"], total = mean_over_ranks(total / 50), 0
                if RANK == 0:
                    print(json.dumps(row), file=log, flush=True)
            if RANKS > 1 and agree_on_stop:
                dist.all_reduce(stop)
            if step % 1000 == 0 or stop:
                parts = [part.state_dict() for part in (model, optimizer, scheduler)]
                save([*parts, torch.get_rng_state(), random.getstate()], f"{folder}/last.pt")
            bar.update()
            if stop or waited >= 5:
                break
            if step % TURN == 0:
                yield


def one_round(loops, train, val):
    """The seconds that each loop takes. Each has its own model, folder and random numbers."""
    running, rng, models, seconds = {}, {}, [], dict.fromkeys(loops, 0.0)
    with tempfile.TemporaryDirectory() as own, contextlib.redirect_stderr(io.StringIO()):
        shared = [own]
        if RANKS > 1:
            dist.broadcast_object_list(shared)
        for name, loop in loops.items():
            state = digits.new_state()
            model = DistributedDataParallel(state.model) if RANKS > 1 else state.model
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(state.optimizer, STEPS)
            loader = DataLoader(train, 32, sampler=DistributedSampler(train, RANKS, RANK))
            (folder := Path(shared[0], name)).mkdir(exist_ok=True)
            running[name] = loop(
                model, state.optimizer, scheduler, loader, DataLoader(val, 256), folder
            )
            rng[name] = torch.get_rng_state()
            models.append(state.model)
        for turn in range(STEPS // TURN + 1):  # In the last turn, they close.
            for name in list(loops)[:: 1 if turn % 2 else -1]:
                torch.set_rng_state(rng[name])
                began = time.perf_counter()
                next(running[name], None)
                seconds[name] += time.perf_counter() - began
                rng[name] = torch.get_rng_state()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if RANKS > 1:
            dist.barrier()
    assert all(model[-1].weight.equal(models[0][-1].weight) for model in models), "unequal work"
    return seconds


def main():
    torch.set_num_threads(1)
    train, val, _ = digits.splits()
    loops = {"ours": with_fnhooks, "hand": by_hand}
    if RANKS > 1:
        dist.init_process_group("gloo")
        loops["deaf"] = functools.partial(by_hand, agree_on_stop=False)
    else:
        loops["protected"] = functools.partial(with_fnhooks, protected=True)
    rounds = [one_round(loops, train, val) for _ in range(8 if RANKS == 1 else 6)][1:]
    times = {name: [seconds[name] for seconds in rounds] for name in loops}
    if RANKS == 1:
        report("digits with the whole hook / by hand", times["ours"], times["hand"], 1.02)
        work = "digits with spike protection, skipping and a count too / by hand without them"
        report(work, times["protected"], times["hand"], 1.08)
        return
    if RANK == 0:
        report(
            f"the same on {RANKS} ranks / DDP by hand that shares a stop flag",
            times["ours"],
            times["hand"],
            1.03,
        )
        report("the same / DDP by hand with no flag", times["ours"], times["deaf"], 1.1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
