"""A checkpoint of 300 MB: training's wait for it, and the memory that it takes."""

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
from fnhooks.wrappers.finite import all_finite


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
        with fh.running(fh.State(model), hook) as run:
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
    times = interleaved(contenders, rounds=31)
    for which in ("first", "later"):
        work = f"wait for 300 MB in the background, a {which} save / `torch.save`"
        report(work, times[which], times["save"], 0.2)
    report(
        "300 MB in the foreground, finite check included / `torch.save` and fsync",
        times["foreground"],
        times["fsync"],
        1.15,
    )
    checks = [finite_check(model) for _ in times["foreground"]]
    report("the finite check / that save", checks, times["foreground"], 0.1)
    verdict = "met" if grown < 30 else "MISSED"
    print(f"| peak memory added by that save | {grown:.1f} MB | no second copy | {verdict} |")


if __name__ == "__main__":
    main()
