"""What needs a new process for each measurement: the import, and a long run's time and memory."""

import compileall
import functools
import subprocess
import sys
from pathlib import Path

from measuring import interleaved, report, spread

IMPORT = """
import gc, time, torch
gc.collect()  # Or a full collection of torch's objects may fall into either import.
began = time.perf_counter()
{}
print(time.perf_counter() - began)
"""

LONG_RUN = """
import tempfile, time, torch, fnhooks as fh
from saves import peak_megabytes
with tempfile.TemporaryDirectory() as folder:
    hook = fh.chain(
        fh.every(100)(fh.eta(), fh.throughput(), fh.log(fh.jsonl(folder + "/log"))),
        fh.every(10_000)(fh.checkpoint(folder)),
    )
    state, loss, began = fh.State(torch.nn.Linear(8, 8)), torch.tensor(0.5), time.process_time()
    fh.fit(state, range(1000), lambda state, batch: loss, hook, max_steps={0})
    print((time.process_time() - began) / {0}, peak_megabytes())
"""


def measured(code):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=sys.path[0], stdout=subprocess.PIPE, check=True
    )
    return [float(word) for word in done.stdout.split()]


def compare(template, ours, theirs, rounds):
    """For both, a list of each figure that the code prints."""
    contenders = {
        value: functools.partial(measured, template.format(value)) for value in (ours, theirs)
    }
    return [list(zip(*rows, strict=True)) for rows in interleaved(contenders, rounds).values()]


def main():
    compileall.compile_dir(Path(__file__).parent.parent / "fnhooks", quiet=1)  # As pip does.
    usual = (
        "from fnhooks import State, average, backprop, fit, standard"  # A name loads its module.
    )
    ours, theirs = compare(IMPORT, usual, "import ignite.engine, ignite.handlers", rounds=7)
    report("importing the quick start's names / Ignite's engine and handlers", ours[0], theirs[0])
    long, short = compare(LONG_RUN, 1_000_000, 100_000, rounds=3)
    report("time a step, 1,000,000 steps / 100,000", long[0], short[0])
    grown = [a - b for a, b in zip(long[1], short[1], strict=True)]
    print(f"| peak memory, 1,000,000 steps less 100,000 | {spread(grown)} MB |")


if __name__ == "__main__":
    main()
