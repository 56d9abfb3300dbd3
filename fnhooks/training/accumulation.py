"""Gradient accumulation: one step over several batches, each with its part of the gradient.

Batches of one size weigh alike, so each loss is divided by their number. If they have different
numbers of samples, each loss is multiplied by its share of this rank's samples. With
`batch_size`, the ranks exchange their sizes, for the gradient of one large batch over all of them:

    rank 0 has batches of 2 and 6 samples, and rank 1 has batches of 1 and 3
    DDP averages the ranks' gradients, so each rank divides by their mean size, (8 + 4) / 2 = 6
    the factors are 2/6 and 6/6 on rank 0, and 1/6 and 3/6 on rank 1

The metrics of the batches are averaged likewise. `metrics.py` shows how a log counts them.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from toolz import valmap

from fnhooks.engine import arguments, ranks
from fnhooks.engine.frozen import freeze
from fnhooks.engine.kinds import check_nesting, is_scalar
from fnhooks.training import metrics
from fnhooks.training.emitting import collecting, emit
from fnhooks.training.metrics import BatchTotals
from fnhooks.wrappers import parallel

# `backward(batch, number of batches, loss factor or None)` runs the forward and the backward pass
# on one batch, and returns that batch's metrics.
Backward: TypeAlias = Callable[[Any, int, float | None], dict[str, Any]]


def accumulate_gradients(
    batches: Sequence[Any],
    sample_counts: list[int],
    models_to_sync_once: Iterable[Any],
    backward: Backward,
    batch_size: Callable[[Any], Any] | None,
    weight: float,
    rank_sizes: list[float] | None,
) -> tuple[dict[str, Any], BatchTotals]:
    """Run `backward` on each batch, and return the means and the totals of their metrics.

    The gradients of `models_to_sync_once` are reduced over the ranks only at the last batch.
    `weight` is the step's in a row, unless there is a `batch_size`. `rank_sizes` are the ranks'
    sums of that, if they have exchanged those already.
    """
    is_last_sample = sample_counts == [1] and weight < 1  # A loader's short batch of one.
    sizes: list[Any] = [None] * len(batches)  # None if the batches weigh alike.
    loss_factors = sizes
    rank_count = 1  # How many ranks have exchanged their sizes.
    if batch_size:
        sizes = [size_of(batch_size, batch) for batch in batches]
        weight = sum(sizes)
        rank_sizes = rank_sizes or ranks.gather(weight, "the size of a step")
        rank_count = len(rank_sizes)
        # The ranks' gradients are averaged, so each rank divides by their mean size.
        loss_factors = [size * rank_count / sum(rank_sizes) if size else 0.0 for size in sizes]
    elif len(set(sample_counts)) > 1:
        sizes = sample_counts
        loss_factors = [size / sum(sizes) for size in sizes]
    # The mean over no samples is NaN, so an empty batch is left out unless ranks wait for it.
    # The step needs a loss, even if all its batches are empty.
    indices = [index for index, size in enumerate(sizes) if size != 0 or rank_count > 1] or [0]

    returned = _BatchValues()
    emitted = _BatchValues()
    latest_values: dict[str, Any] = {}
    with contextlib.ExitStack() as no_sync:
        if len(indices) > 1:
            for model in models_to_sync_once:
                parallel.stop_sync(model, no_sync)
        for index in indices:
            if index == indices[-1]:
                no_sync.close()
            with collecting() as emitted_by_batch:
                values = backward(batches[index], len(batches), loss_factors[index])
                check_nesting(values, "metrics")
                values = freeze(values, copy_arrays=False)
            if sizes[index] != 0 or weight == 0:  # Empty batches count only if all are empty.
                latest_values.update(values)
                returned.add(metrics.flattened(values), sizes[index])
                emitted.add(valmap(metrics.mean_or_last, emitted_by_batch), sizes[index])

    totals: BatchTotals = {}
    for name, mean in emitted.means(totals, weight, is_last_sample).items():
        emit(name, mean)
    means = _nested_like(latest_values, returned.means(totals, weight, is_last_sample))
    if rank_count > 1:
        means["loss"] = _loss_over_ranks(means["loss"], sum(loss_factors) / rank_count)
        totals["loss"] = totals["loss"]._replace(mean=means["loss"])
    return means, totals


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
            'For a causal language model, which shifts them, count batch["labels"][..., 1:]. '
            'For several labels of one sample, count len(batch["labels"])'
        )


def size_of(batch_size: Callable[[Any], Any], batch: Any) -> float:
    return arguments.number("batch_size(batch)", batch_size(batch), minimum=0)


class _BatchValues:
    """Each metric's value from each batch, and the sizes of those batches."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._sizes: dict[str, list[Any]] = defaultdict(list)

    def add(self, values: Mapping[str, Any], size: float | None) -> None:
        for name, value in values.items():
            metrics.append_value(self._values[name], value)
            self._sizes[name].append(size)

    def means(self, totals: BatchTotals, weight: float, is_last_sample: bool) -> dict[str, Any]:
        """Each scalar metric's mean, and any other's last value. It adds to `totals`.

        In a short batch of one sample, an output for each sample looks like a scalar. It is none.
        """
        means = {}
        for name, values in self._values.items():
            means[name] = values[-1]
            is_output = is_last_sample and name != "loss" and _has_rows(values[-1])
            if is_output or not all(map(is_scalar, values)):
                totals[name] = metrics.BatchTotal(means[name], total=0, weight=0)
            else:
                totals[name] = metrics.step_mean(values, self._sizes[name])._replace(weight=weight)
                means[name] = totals[name].mean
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


def _loss_over_ranks(local_loss: Any, fraction_of_samples: float) -> Any:
    """The mean loss over the samples of all ranks, given the mean over this rank's."""
    local_part = metrics.widened(local_loss).reshape(()) * fraction_of_samples
    if not fraction_of_samples:  # The loss may be NaN, which a fraction of 0 does not remove.
        local_part = local_part.new_zeros(())
    return parallel.all_reduce_sum(local_part)


# The size of a batch that comes from no loader.


def counts_by_length(batches: Sequence[Any]) -> list[int]:
    """Each batch's length. If one is empty or has no clear length, they all count as 1."""
    counts = []
    for batch in batches:
        lengths = lengths_in(batch)
        if len(lengths) != 1 or 0 in lengths:
            return [1] * len(batches)
        counts.append(lengths.pop())
    return counts


def lengths_in(batch: Any) -> set[int]:
    """The lengths of the tensors and arrays in the batch, or else of its list of samples."""
    leaves = list(_leaves(batch))
    lengths = {int(leaf.shape[0]) for leaf in leaves if _has_rows(leaf)}
    if lengths:
        return lengths
    if leaves and isinstance(leaves[0], list | tuple):
        return {len(leaves[0])}
    return {1} if is_scalar(batch) or isinstance(batch, str) else set()


def _leaves(batch: Any) -> Iterator[Any]:
    """What the batch's containers hold. A list of plain samples, such as texts, is one leaf."""
    if isinstance(batch, Mapping):
        for item in batch.values():
            yield from _leaves(item)
    elif isinstance(batch, list | tuple) and not all(map(_is_plain_sample, batch)):
        for item in batch:
            yield from _leaves(item)
    else:
        yield batch


def _is_plain_sample(value: Any) -> bool:
    return not isinstance(value, list | tuple | Mapping) and not _has_rows(value)


def _has_rows(value: Any) -> bool:
    """Whether the value is a tensor or an array with at least one dimension."""
    return bool(getattr(value, "shape", None))
