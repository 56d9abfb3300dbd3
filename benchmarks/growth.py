"""Whether cost grows with the work: each job at ten times its size, over the job itself."""

import functools
import gc
import os
import tempfile
import time
from pathlib import Path

from measuring import interleaved, report

import fnhooks as fh


def timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def with_hooks(make, count):
    def work():
        hook = fh.chain(*map(make, range(count)))
        fh.fit(fh.State(), [1.0] * 10, lambda state, loss: loss, hook)

    return timed(work)


def pruning(count):
    with tempfile.TemporaryDirectory() as folder:
        train = functools.partial(fh.fit, fh.State(), range(10**6), lambda *_: None, resume=folder)
        train(fh.at_end(fh.checkpoint(folder)), max_steps=count)
        (newest,) = Path(folder).iterdir()
        for step in range(1, count):
            os.link(newest, newest.with_name(f"checkpoint-{step:09d}.pt"))
        return timed(lambda: train(fh.checkpoint(folder, keep=1), max_steps=count + 1))


def listing(count):
    schedule = (fh.Every(7) | fh.Every(11)) & ~fh.Between(count)
    return timed(lambda: list(schedule.steps(10**18)))


JOBS = {
    "`track_best` hooks": (
        lambda n: with_hooks(lambda i: fh.track_best("loss", mode="min", name=f"{i}"), n),
        200,
    ),
    "`log` hooks": (lambda n: with_hooks(lambda i: fh.log(lambda step, row: None), n), 100),
    "files to prune": (pruning, 500),
    "steps of a schedule to list": (listing, 10_000),
}


def main():
    gc.freeze()  # Or only the larger job would set off a pass over all of torch's objects.
    for name, (job, size) in JOBS.items():
        times = interleaved({n: functools.partial(job, n) for n in (size, 10 * size)}, rounds=5)
        report(f"{10 * size:,} {name} / {size:,}", times[10 * size], times[size])


if __name__ == "__main__":
    main()
