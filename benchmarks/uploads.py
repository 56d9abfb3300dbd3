"""A checkpoint of 300 MB to an S3 server on loopback, beside `torch.save` through fsspec."""

import functools
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import torch
from measuring import interleaved, report
from torch import nn

import fnhooks as fh

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import buckets


def plain(model):
    began = time.perf_counter()
    with fsspec.open("s3://bucket/plain/model.pt", "wb") as file:
        torch.save(model.state_dict(), file)
    return time.perf_counter() - began


def checkpoint(model):
    with fh.running(fh.State(model), fh.checkpoint("s3://bucket/ours", final=False)) as run:
        began = time.perf_counter()
        run.step()
        seconds = time.perf_counter() - began
    buckets.client().rm("bucket/ours", recursive=True)
    return seconds


def main():
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(75)))
    with tempfile.TemporaryDirectory() as folder, buckets.serving(folder):
        times = interleaved({way: functools.partial(way, model) for way in (plain, checkpoint)}, 5)
    report("300 MB to a bucket / `torch.save` through fsspec", times[checkpoint], times[plain])


if __name__ == "__main__":
    main()
