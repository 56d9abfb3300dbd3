"""Gradient accumulation: one step over several batches, each with its part of the gradient.

Batches of one size weigh alike, so each loss is divided by their number. If the loader has collated
different numbers of samples, each loss is multiplied by its share of this rank's samples. With
`batch_size`, the ranks exchange their sizes, for the gradient of one large batch over all of them:

    rank 0 has batches of 2 and 6 samples, and rank 1 has batches of 1 and 3
    DDP averages the ranks' gradients, so each rank divides by their mean size, (8 + 4) / 2 = 6
    the factors are 2/6 and 6/6 on rank 0, and 1/6 and 3/6 on rank 1

The metrics of the batches are averaged likewise. `metrics.py` shows how a log counts them.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from fnhooks.engine import arguments, ranks
from fnhooks.engine.frozen import freeze
from fnhooks.engine.kinds import check_nesting, is_scalar
from fnhooks.training import metrics
from fnhooks.training.emitting import collecting, emit
from fnhooks.training.metrics import BatchTotal, MetricWeights
from fnhooks.wrappers import parallel

# `backward(batch, number of batches, loss factor or None)` runs the forward and the backward pass
# on one batch, and returns that batch's metrics.
Backward: TypeAlias = Callable[[Any, int, float | None], dict[str, Any]]


def accumulate_gradients(
    batches: Sequence[Any],
    loader_sizes: list[int],
    models_to_sync_once: Iterable[Any],
    backward: Backward,
    batch_size: Callable[[Any], Any] | None,
    weights: MetricWeights,
    rank_sizes: list[float] | None,
) -> dict[str, Any]:
    """Run `backward` on each batch, and return the means of their metrics.

    The gradients of `models_to_sync_once` are reduced over the ranks only at the last batch.
    The step's size and the metrics' totals are noted in `weights`. `rank_sizes` are the ranks'
    sums of `batch_size`, if they have exchanged those already.
    """
    if batch_size:
        sizes = _measure([size_of(batch_size, batch) for batch in batches], rank_sizes)
        weights.step_size = sum(sizes.per_batch)
    elif len(set(loader_sizes)) > 1:
        sizes = _Sizes(loader_sizes, [size / sum(loader_sizes) for size in loader_sizes])
    else:
        sizes = _Sizes([None] * len(batches), [None] * len(batches))
    indices = _indices_to_run(sizes)

    returned: dict[str, _BatchValues] = defaultdict(_BatchValues)
    emitted: dict[str, _BatchValues] = defaultdict(_BatchValues)
    latest_values: dict[str, Any] = {}
    with contextlib.ExitStack() as no_sync:
        if len(indices) > 1:
            for model in models_to_sync_once:
                no_sync.enter_context(parallel.without_sync(model))
        for index in indices:
            if index == indices[-1]:
                no_sync.close()
            with collecting() as emitted_by_batch:
                values = backward(batches[index], len(batches), sizes.loss_factors[index])
                check_nesting(values, "metrics")
                values = freeze(values, copy_arrays=False)
            size = sizes.per_batch[index]
            latest_values.update(values)
            for name, value in metrics.flattened(values).items():
                returned[name].add(value, size)
            for name, emitted_values in emitted_by_batch.items():
                emitted[name].add(metrics.mean_or_last(emitted_values), size)

    for name, mean in _means(emitted, weights).items():
        emit(name, mean)
    means = _nested_like(latest_values, _means(returned, weights))
    if sizes.spans_ranks:
        means["loss"] = _loss_over_ranks(means["loss"], sizes)
        weights.totals["loss"] = BatchTotal(means["loss"], weights.totals["loss"].total)
    return means


def refuse_token_labels(batch: Any) -> None:
    """Only the user knows what a loss over tokens divides by, and so what its batch weighs."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return
    has_a_row_per_text = labels.ndim == 2 and labels.shape[1] > 1
    if has_a_row_per_text or labels.shape == getattr(batch.get("input_ids"), "shape", None):
        raise ValueError(
            "accumulate needs batch_size when a batch has labels for each token, to weigh it by "
            "what its loss divides by. Add to backprop:\n"
            '    batch_size=lambda batch: (batch["labels"] != -100).sum()\n'
            'For a causal language model, which shifts them, count batch["labels"][..., 1:]'
        )


class _Sizes(NamedTuple):
    """The sizes of a step's batches. If those weigh alike, each size and each factor is None."""

    per_batch: list[Any]
    loss_factors: list[Any]
    rank_count: int = 1  # How many ranks have exchanged their sizes.

    @property
    def spans_ranks(self) -> bool:
        return self.rank_count > 1


def size_of(batch_size: Callable[[Any], Any], batch: Any) -> float:
    return arguments.number("batch_size(batch)", batch_size(batch), minimum=0)


def _measure(sizes: list[float], rank_sizes: list[float] | None) -> _Sizes:
    rank_sizes = rank_sizes or ranks.gather(sum(sizes), "the size of a step")
    # The ranks' gradients are averaged, so each rank divides by their mean size.
    factors = [size * len(rank_sizes) / sum(rank_sizes) if size else 0.0 for size in sizes]
    return _Sizes(sizes, factors, len(rank_sizes))


def _indices_to_run(sizes: _Sizes) -> list[int]:
    """The mean over no samples is NaN, so an empty batch is left out unless ranks wait for it."""
    if sizes.spans_ranks:
        indices = list(range(len(sizes.per_batch)))
    else:
        indices = [index for index, size in enumerate(sizes.per_batch) if size != 0]
    return indices or [0]  # The step needs a loss, even if all its batches are empty.


@attrs.define
class _BatchValues:
    """One metric's value from each batch. Empty batches count only if there are no others."""

    values: list[Any] = attrs.Factory(list)
    sizes: list[Any] = attrs.Factory(list)

    def add(self, value: Any, size: float | None) -> None:
        has_nonempty_batch = bool(self.sizes) and self.sizes[-1] != 0
        if size == 0 and has_nonempty_batch:
            return
        if size != 0 and not has_nonempty_batch:
            self.values.clear()
            self.sizes.clear()
        metrics.append_value(self.values, value)
        self.sizes.append(size)


def _means(by_name: dict[str, _BatchValues], weights: MetricWeights) -> dict[str, Any]:
    """Each scalar metric's mean, and any other's last value. The totals go into `weights`."""
    means = {}
    for name, batch_values in by_name.items():
        if all(map(is_scalar, batch_values.values)):
            weights.totals[name] = metrics.step_mean(batch_values.values, batch_values.sizes)
            means[name] = weights.totals[name].mean
        else:
            means[name] = batch_values.values[-1]
    return means


def _nested_like(
    values: Mapping[Any, Any], flat: dict[str, Any], prefix: str = ""
) -> dict[Any, Any]:
    """The `flat` values, in the nested mappings that the loss function has returned."""
    nested = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            nested[key] = _nested_like(value, flat, f"{prefix}{key}/")
        else:
            nested[key] = flat[f"{prefix}{key}"]
    return nested


def _loss_over_ranks(local_loss: Any, sizes: _Sizes) -> Any:
    """The mean loss over the samples of all ranks, given the mean over this rank's."""
    fraction_of_samples = sum(sizes.loss_factors) / sizes.rank_count
    local_part = metrics.widened(local_loss).reshape(()) * fraction_of_samples
    if sum(sizes.per_batch) == 0:  # The loss may be NaN, which a fraction of 0 does not remove.
        local_part = local_part.new_zeros(())
    return parallel.all_reduce_sum(local_part)
