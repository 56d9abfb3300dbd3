"""Interleaved timing, and the rows of the results table."""

import gc
import statistics


def interleaved(contenders, rounds):
    """Each contender returns its own measurement. They take turns, after one round of warm-up."""
    results = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            gc.collect()
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def spread(values, scale=1, digits=3):
    """The median, with the quartiles."""
    low, median, high = (v * scale for v in statistics.quantiles(values, method="inclusive"))
    return "{:g} ({:g} to {:g})".format(*(float(f"{v:.{digits}g}") for v in (median, low, high)))


def report(work, ours, theirs):
    """One row. The ratio is taken within each round, so that drift of the machine cancels."""
    print(f"| {work} | {spread(a / b for a, b in zip(ours, theirs, strict=True))} |", flush=True)
