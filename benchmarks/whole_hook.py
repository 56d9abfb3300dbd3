"""The digits model with the README's whole hook, against a hand-written loop for the same work.

It also runs under torchrun.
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
from measuring import interleaved, report
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import fnhooks as fh

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import digits

STEPS = 1000
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def with_fnhooks(model, optimizer, scheduler, loader, val, folder):
    hook = fh.chain(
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
    step = fh.backprop(digits.loss_fn)
    fh.fit(fh.State(model, optimizer), loader, step, hook, max_steps=STEPS, resume=folder)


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
    before = signal.signal(signal.SIGTERM, lambda *_: stop.fill_(1))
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
    signal.signal(signal.SIGTERM, before)


def seconds(loop, train, val, weights):
    state = digits.new_state()
    model = DistributedDataParallel(state.model) if RANKS > 1 else state.model
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(state.optimizer, STEPS)
    loader = DataLoader(train, 32, sampler=DistributedSampler(train, RANKS, RANK))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        if RANKS > 1:
            dist.broadcast_object_list(shared := [folder])
            folder = shared[0]
        began = time.perf_counter()
        loop(model, state.optimizer, scheduler, loader, DataLoader(val, 256), folder)
        taken = time.perf_counter() - began
        if RANKS > 1:
            dist.barrier()
    weights.add(state.model[-1].weight.sum().item())
    return taken


def main():
    torch.set_num_threads(1)
    train, val, _ = digits.splits()
    loops, weights = {"ours": with_fnhooks, "hand": by_hand}, set()
    if RANKS > 1:
        dist.init_process_group("gloo")
        loops["deaf"] = functools.partial(by_hand, agree_on_stop=False)
    contenders = {k: functools.partial(seconds, v, train, val, weights) for k, v in loops.items()}
    times = interleaved(contenders, rounds=25 if RANKS == 1 else 11)
    assert len(weights) == 1, "the loops did not do the same training"
    if RANKS == 1:
        report("digits with the whole hook / by hand", times["ours"], times["hand"], 1.03)
        return
    if RANK == 0:
        report(f"the same on {RANKS} ranks / DDP by hand", times["ours"], times["hand"], 1.10)
        report("the same / DDP by hand that cannot agree on a stop", times["ours"], times["deaf"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
