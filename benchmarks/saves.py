"""A checkpoint of 300 MB: training's wait for it, the memory that it takes, and the resume."""

import functools
import os
import resource
import sys
import tempfile
import threading
import time

import torch
from measuring import interleaved, report
from torch import nn

import fnhooks as fh
from fnhooks.wrappers.tensors import all_finite

TRAINING_SECONDS = 1  # Between the first step and the first save.


def peak_megabytes():
    unit = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def torch_save(model, fsync):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        began = time.perf_counter()
        torch.save(model.state_dict(), path := f"{folder}/model.pt")
        if fsync:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        return time.perf_counter() - began


def checkpoint(model, background, earlier_saves=0):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        saved = threading.Semaphore(0)
        hook = fh.checkpoint(
            folder, background=background, final=False, on_saved=lambda path: saved.release()
        )
        with fh.running(fh.State(model), fh.between(2)(hook)) as run:
            run.step()
            time.sleep(TRAINING_SECONDS * background)
            for _ in range(earlier_saves):
                run.step()
                saved.acquire()
            began = time.perf_counter()
            run.step()
            return time.perf_counter() - began


def finite_check(model):
    began = time.perf_counter()
    assert all_finite(model.parameters())
    return time.perf_counter() - began


def resumes(model):
    def plain():
        began = time.perf_counter()
        model.load_state_dict(torch.load(f"{folder}/plain.pt", weights_only=True))
        return time.perf_counter() - began

    def ours():
        began = time.perf_counter()
        with fh.running(fh.State(model), resume=folder, max_steps=2):
            return time.perf_counter() - began

    with tempfile.TemporaryDirectory(dir=".") as folder:
        fh.fit(fh.State(model), [0], lambda state, batch: None, fh.checkpoint(folder))
        torch.save(model.state_dict(), f"{folder}/plain.pt")
        times = interleaved({"ours": ours, "plain": plain}, rounds=11)
    work = "a resume of 300 MB, check included / `torch.load` and `load_state_dict`"
    report(work, times["ours"], times["plain"])


def main():
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(75)))
    before = peak_megabytes()
    checkpoint(model, background=False)
    grown = peak_megabytes() - before
    contenders = {
        "save": functools.partial(torch_save, model, fsync=False),
        "first": functools.partial(checkpoint, model, background=True),
        "later": functools.partial(checkpoint, model, background=True, earlier_saves=1),
        "fsync": functools.partial(torch_save, model, fsync=True),
        "foreground": functools.partial(checkpoint, model, background=False),
    }
    times = interleaved(contenders, rounds=11)
    for which in ("first", "later"):
        work = f"wait for 300 MB in the background, a {which} save / `torch.save`"
        report(work, times[which], times["save"])
    report(
        "300 MB in the foreground, finite check included / `torch.save` and fsync",
        times["foreground"],
        times["fsync"],
    )
    checks = [finite_check(model) for _ in times["foreground"]]
    report("the finite check / that save", checks, times["foreground"])
    print(f"| peak memory added by that save | {grown:.1f} MB |")
    resumes(model)


if __name__ == "__main__":
    main()
