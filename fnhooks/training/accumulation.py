"""One step over several batches: each batch's share of the gradient, and of the metrics."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from toolz import valmap

from fnhooks import metrics
from fnhooks.base import arguments, ranks
from fnhooks.base.frozen import freeze
from fnhooks.base.kinds import is_scalar
from fnhooks.current import collecting, emit
from fnhooks.metrics import MetricWeights
from fnhooks.wrappers import distributed, parallel

Backward = Callable[[Any, int, float | None], dict[str, Any]]  # (batch, divisor, factor)
Found = dict[str, list[tuple[Any, Any]]]  # By name: each batch's value, and its size.


def accumulated(
    batches: Sequence[Any],
    models: Iterable[Any],
    backward: Backward,
    batch_size: Callable[[Any], Any] | None,
    weighing: MetricWeights,
) -> dict[str, Any]:
    """Go backward through each batch, with one sync at the end, and return the values' means."""
    sizes: list[Any] = [None] * len(batches)
    factors: list[Any] = sizes
    if batch_size:
        sizes = [arguments.number("batch_size(batch)", batch_size(batch), 0) for batch in batches]
        weighing.weight = sum(sizes)
        everyones = ranks.gather(weighing.weight, "the size of a step")
        # The ranks' gradients are averaged, so each rank divides by their mean size.
        factors = [size and size * len(everyones) / sum(everyones) for size in sizes]
    # The mean over no samples is NaN, so an empty batch is left out unless ranks wait for it.
    chosen = [i for i, size in enumerate(sizes) if size != 0 or len(everyones) > 1] or [0]
    returned: Found = {}
    emitted: Found = {}
    with contextlib.ExitStack() as unsynced:
        for model in models if len(chosen) > 1 else ():
            unsynced.enter_context(parallel.without_sync(model))
        for index in chosen:
            if index == chosen[-1]:
                unsynced.close()
            with collecting() as own:
                values = freeze(backward(batches[index], len(batches), factors[index]), False)
            _add(returned, values, sizes[index])
            _add(emitted, valmap(metrics.mean_or_last, own), sizes[index])
    for name, value in _combined(emitted, weighing).items():
        emit(name, value)
    values = _combined(returned, weighing)
    if batch_size and len(everyones) > 1:
        share = metrics.widened(values["loss"]).reshape(()) * (sum(factors) / len(everyones))
        values["loss"] = distributed.all_reduce_sum(share if sum(sizes) else share.new_zeros(()))
        weighing.totals["loss"] = values["loss"], weighing.totals["loss"][1]
    return values


def _add(found: Found, values: Mapping[str, Any], size: Any) -> None:
    """Of what is no number, such as logits, only the last counts, so earlier ones are let go."""
    for name, value in values.items():
        earlier = found.setdefault(name, [])
        if earlier and size != 0 and not is_scalar(earlier[-1][0]):
            earlier[-1] = None, earlier[-1][1]
        earlier.append((value, size))


def _combined(results: Found, weighing: MetricWeights) -> dict[str, Any]:
    combined = {}
    for name, found in results.items():
        found = [(value, size) for value, size in found if size != 0] or found
        values, sizes = zip(*found, strict=True)
        combined[name] = values[-1]
        if all(map(is_scalar, values)):
            total = sum(map(metrics.widened, values)) if len(values) > 1 else values[0]
            if len(values) > 1 and all(sizes):
                combined[name] = sum(metrics.widened(v) * (s / sum(sizes)) for v, s in found)
            elif len(values) > 1:
                combined[name] = total / len(values)
            weighing.totals[name] = combined[name], total
    return combined
