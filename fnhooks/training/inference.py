"""`average` and `predict`: one pass of a model over a data set, which the ranks may share.

Both run a function on each batch, and then gather what it has returned. A `DistributedSampler` pads
the ranks' shares to one length, so its indices are listed beforehand and the padding is taken out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from toolz import concat
from torch.utils.data import BatchSampler, DistributedSampler

from fnhooks.data import loaders
from fnhooks.data.batch_indices import with_sizes
from fnhooks.data.discovery import DataParts
from fnhooks.engine import arguments, ranks
from fnhooks.engine.frozen import freeze
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.messages import describe
from fnhooks.engine.spec import factory
from fnhooks.state import State
from fnhooks.training import evaluation
from fnhooks.training.emitting import collecting, emit
from fnhooks.training.sums import Sums
from fnhooks.wrappers import parallel, tensors, workers
from fnhooks.wrappers.tensors import Device, to_device, to_device_async


@factory
def average(
    fn: Callable[[Any, Any], Any],
    data: Iterable[Any],
    *,
    device: Device | None = None,
    batch_size: Callable[[Any], int] | None = None,
    all_ranks: bool | None = None,
) -> Callable[[Any], Any]:
    """Make a function for `evaluate` that averages over data, and over all ranks.

    You can also call the function by itself, as on a test set. It then uses eval mode and no
    gradients too, and puts back modes and random generators afterwards. Each sample of a
    `DistributedSampler` counts once. What `emit` records meanwhile weighs as its batch does.

    Args:
        fn: `fn(model, batch)` returns the batch's mean, a value for each sample, or a mapping of
            those. From a mapping with a `loss`, logits and the like are left out.
        data: An iterable of batches that can be passed over more than once.
        device: The device to move each batch to first.
        batch_size: `batch_size(batch)` gives a batch's weight. By default that is the number of
            samples that the loader has put in it, or else the length that all its tensors have.
        all_ranks: Whether all ranks call the function together, each with its share of the data.
            They do inside a run, and with a `DistributedSampler`. Otherwise, on several ranks, you
            must say so.

    Examples:
        >>> batches = [torch.tensor([1.0, 0.0]), torch.tensor([0.0, 0.0]), torch.tensor([0.0])]
        >>> average(lambda model, batch: batch.mean(), batches)(None)
        0.2
    """
    arguments.function("batch_size", batch_size, "batch", optional=True)
    inference = _Inference(fn, data, device, all_ranks)

    def weight_of(batch: _Batch) -> int:
        if batch_size:
            return batch_size(batch.content)
        return batch.size or _common_length(batch.content)

    def mean_over_data(model: Any) -> Any:
        sums = Sums()
        is_mapping = False
        with inference.results(model, weight_of) as results:
            for batch, result, weight in results:
                is_mapping = isinstance(result, Mapping)
                if weight and not batch.is_padding:
                    _add_batch(sums, result, weight)
            means = sums.means("an average")
            is_mapping = any(ranks.gather(is_mapping, "an average's form"))
        if not means:
            raise _no_samples(data)
        return means if is_mapping else means["loss"]

    return mean_over_data


@factory
def predict(
    fn: Callable[[Any, Any], Any],
    data: Iterable[Any],
    *,
    device: Device | None = None,
    all_ranks: bool | None = None,
) -> Callable[[Any], Any]:
    """Make a function of a model that gives `fn`'s outputs for a whole data set, on every rank.

    The outputs are joined on the CPU, in the data set's order, even if the loader shuffles. Each
    sample of a `DistributedSampler` is there once. Other data is taken as this rank's share, and
    the shares are joined in the order of the ranks. Modes and generators are as under `average`.

    Args:
        fn: `fn(model, batch)` returns a tensor or a list with an entry for each sample, or tuples
            and mappings of those.
        data: An iterable of batches that can be passed over more than once.
        device: The device to move each batch to first.
        all_ranks: As for `average`.

    Examples:
        >>> loader = torch.utils.data.DataLoader(range(3), batch_size=2, shuffle=True)
        >>> predict(lambda model, batch: (batch * 10, batch.tolist()), loader)(None)
        (tensor([ 0, 10, 20]), [0, 1, 2])
    """
    inference = _Inference(fn, data, device, all_ranks, needs_indices=True)

    def outputs_for_data(model: Any) -> Any:
        outputs = []
        places: list[tuple[int, Any]] = []  # For each sample, the data set and the index in it.
        is_shared = _distributed_sampler(data) is not None
        with inference.results(model, lambda batch: batch.size or 1) as results:
            data_set = 0 if is_shared else ranks.world().rank
            for batch, result, _ in results:
                size = len(batch.indices) if batch.indices else None
                output = _map_columns(functools.partial(_on_cpu, size), [result])
                if not batch.is_padding:
                    outputs.append(output)
                    places += [(data_set, index) for index in batch.indices or ()]
            outputs_by_rank = ranks.gather(outputs, "predictions")
            places = list(concat(ranks.gather(places, "the order of predictions")))
        outputs = list(concat(outputs_by_rank))
        if not outputs:
            raise _no_samples(data)
        return _map_columns(functools.partial(_joined, _rows_in_order(places, is_shared)), outputs)

    return outputs_for_data


def _no_samples(data: Any) -> ValueError:
    return ValueError(f"data must hold at least one sample, got an empty {describe(data)}")


# The pass over the data.


class _Batch(NamedTuple):
    content: Any
    size: int | None  # The number of samples, if a loader tells it.
    indices: list[Any] | None = None  # In the data set, if they were listed beforehand.
    is_padding: bool = False  # It is run only to keep the ranks in step.


class _Inference:
    """Runs `fn` on each batch of the data. It keeps nothing from one pass to the next."""

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        data: Iterable[Any],
        device: Device | None,
        all_ranks: bool | None,
        needs_indices: bool = False,
    ) -> None:
        arguments.function("fn", fn, "model, batch")
        loaders.check_data("data", data, again=True)
        self.fn = fn
        self.data = data
        self.device = device
        self.all_ranks = None if all_ranks is None else arguments.flag("all_ranks", all_ranks)
        self.needs_indices = needs_indices
        self.generators = DataParts(data, State()).generators

    @contextlib.contextmanager
    def results(
        self, model: Any, weight_of: Callable[[_Batch], int]
    ) -> Iterator[Iterator[tuple[_Batch, Any, int]]]:
        """Each batch with its result and weight. In the block, `gather` joins those taking part."""
        emitted = Sums()

        def run(batch: _Batch) -> tuple[_Batch, Any, int]:
            weight = weight_of(batch)
            with collecting() as emitted_by_batch:
                result = self.fn(model, to_device_async(batch.content, self.device))
            if weight and not batch.is_padding:
                not_scalars = evaluation.add_emitted(emitted, emitted_by_batch, weight)
                for name, value in not_scalars.items():
                    emit(name, value)
            return batch, result, weight

        with (
            self._ranks_taking_part(model),
            ranks.long_wait(),  # In the user's own loop, an evaluation looks like a step.
            evaluation.data_pass(model, self.data, self.generators) as data,
        ):
            yield map(run, _padded_if_sharded(self._batches(data), model))
            for name, mean in emitted.means("what was emitted").items():
                emit(name, mean)

    def _ranks_taking_part(self, model: Any) -> contextlib.AbstractContextManager[None]:
        if self.all_ranks is False:
            return ranks.alone()
        world = ranks.world()
        if self.all_ranks and world.alone:
            raise ValueError("all_ranks=True needs every rank; take it out of main_process")
        _, process_count = parallel.rank_and_size()
        is_settled = world.alone or world.size == process_count  # As it is inside a run.
        if is_settled:
            return contextlib.nullcontext()
        if self.all_ranks is None and _distributed_sampler(self.data) is None:
            raise ValueError(
                f"outside a run, on {process_count} ranks, pass all_ranks=True if every rank makes "
                "this call with its share of the data, or all_ranks=False for this rank's alone"
            )
        return ranks.use_world(parallel.world_for_new_run(model))

    def _batches(self, data: Any) -> Iterator[_Batch]:
        if sampler := _distributed_sampler(data):
            takes_all = ranks.world().size == 1 and self.all_ranks is not False
            listed, padding_from = _share_of_rank(data, sampler, takes_all)
        elif self.needs_indices and _is_indexed(data) and data.batch_sampler is not None:
            listed = [list(indices) for indices in data.batch_sampler]
            padding_from = len(listed)
        else:
            yield from (_Batch(content, size) for content, size in with_sizes(data))
            return
        stand_in = list(concat(listed)) if data.batch_sampler is None else listed
        with workers.with_index_sampler(data, stand_in):
            for number, (content, size) in enumerate(with_sizes(data)):
                yield _Batch(content, size, listed[number], number >= padding_from)


def _is_indexed(data: Any) -> bool:
    """Whether this is a loader that gives a batch for each entry of its sampler, in that order."""
    return loaders.indexed_loader(data) is data and getattr(data, "in_order", True)


def _distributed_sampler(data: Any) -> Any:
    """The loader's `DistributedSampler`, or None. A subclass may share the data in another way."""
    if not _is_indexed(data):
        return None
    is_batched_as_usual = isinstance(data.batch_sampler, BatchSampler)
    sampler = getattr(data.batch_sampler, "sampler", None) if is_batched_as_usual else data.sampler
    if not isinstance(sampler, DistributedSampler):
        return None
    methods = [type(part).__iter__ for part in (sampler, data.batch_sampler) if part is not None]
    is_stock = all(method.__module__.startswith(("torch.", "torchdata.")) for method in methods)
    return sampler if is_stock else None


def _share_of_rank(loader: Any, sampler: Any, takes_all: bool) -> tuple[list[list[int]], int]:
    """The indices of this rank's batches, and how many of those batches count.

    A last batch of nothing but padding stays, since the model may need all ranks for each batch.
    """
    replicas, rank = (1, 0) if takes_all else (sampler.num_replicas, sampler.rank)
    padded: Any = DistributedSampler(sampler.dataset, replicas, rank, sampler.shuffle, sampler.seed)
    padded.set_epoch(sampler.epoch)
    batch_size = getattr(loader.batch_sampler, "batch_size", 1)
    drop_last = getattr(loader.batch_sampler, "drop_last", False)
    batches = list(BatchSampler(padded, batch_size, drop_last))
    sample_count = len(range(rank, len(sampler.dataset), replicas))
    if sum(map(len, batches)) <= sample_count:
        return batches, len(batches)
    if len(batches[-1]) == 1:
        return batches, len(batches) - 1
    batches[-1].pop()  # A rank never has more than one sample of padding.
    return batches, len(batches)


def _padded_if_sharded(batches: Iterator[_Batch], model: Any) -> Iterator[_Batch]:
    """A sharded forward pass needs every rank, so each repeats its last batch until all end."""
    is_sharded = any(map(parallel.is_fsdp2, evaluation.all_modules(model)))
    if not is_sharded:
        yield from batches
        return
    last: Any = None
    while True:
        batch = next(batches, None)
        have_batch = ranks.gather(batch is not None, "a batch to evaluate")
        if not any(have_batch):
            return
        if last is None and not all(have_batch):
            raise ValueError("with a sharded model, data must give every rank at least one batch")
        last = batch or last._replace(is_padding=True)
        yield last


# Joining the outputs of `predict`.


def _map_columns(function: Callable[[list[Any]], Any], outputs: list[Any]) -> Any:
    """Call the function on the outputs' tensors or lists at each place, and keep their nesting."""
    forms = set(map(_form, outputs))
    if len(forms) > 1:
        raise ValueError(
            f"fn must return the same keys and shapes for every batch, got {sorted(forms)}. "
            "Return samples of unequal shapes in a list"
        )
    first: Any = outputs[0]
    if isinstance(first, Mapping):
        return {key: _map_columns(function, [output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple):
        items = [_map_columns(function, list(column)) for column in zip(*outputs, strict=True)]
        return getattr(first, "_make", tuple)(items)  # A named tuple keeps its class.
    return function(outputs)


def _on_cpu(size: int | None, column: list[Any]) -> Any:
    """A copy of one batch's tensor or list, since the next batch may overwrite it."""
    (output,) = column
    has_entries = isinstance(output, list) or (torch.is_tensor(output) and output.ndim > 0)
    if not has_entries or size not in (None, len(output)):
        raise TypeError(
            "fn must return tensors or lists with an entry for each sample of the batch"
            f"{f', which has {size}' if size else ''}, got {describe(output)}"
        )
    if isinstance(output, list):
        return to_device(output, "cpu")
    return tensors.gather_full(output).detach().to("cpu", copy=True)


def _rows_in_order(places: list[tuple[int, Any]], is_shared: bool) -> list[int] | None:
    """The rows of the joined outputs in the data set's order, or None if that is not known."""
    if not places or not all(is_scalar(index) for _, index in places):
        return None
    rows: Iterable[int] = range(len(places))
    if is_shared:  # Under tensor parallelism, several ranks have the same samples.
        rows = {place: row for row, place in enumerate(places)}.values()
    return sorted(rows, key=places.__getitem__)


def _joined(rows: list[int] | None, column: list[Any]) -> Any:
    if isinstance(column[0], list):
        entries = list(concat(column))
        return entries if rows is None else [entries[row] for row in rows]
    return torch.cat(column) if rows is None else torch.cat(column)[rows]


def _form(output: Any) -> str:
    if isinstance(output, Mapping):
        return f"the keys {sorted(map(str, output))}"
    if isinstance(output, tuple):
        return f"a tuple of {len(output)}"
    return f"rows of shape {list(output.shape[1:])}" if torch.is_tensor(output) else "a list"


# Weighing the batches of `average`.


def _common_length(batch: Any) -> int:
    """The length of the tensors and arrays in the batch, or else of its lists of samples."""
    leaves = list(_leaves(batch))
    lengths = {int(leaf.shape[0]) for leaf in leaves if _is_array(leaf)}
    if len(lengths) > 1:
        raise ValueError(
            f"cannot tell the size of a batch whose tensors have the lengths {sorted(lengths)}; "
            "pass batch_size=fn"
        )
    if lengths:
        return lengths.pop()
    if leaves and isinstance(leaves[0], list | tuple):
        return len(leaves[0])
    if is_scalar(batch) or isinstance(batch, str):
        return 1
    raise TypeError(f"cannot tell the size of the batch {describe(batch)}; pass batch_size=fn")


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
    return not isinstance(value, list | tuple | Mapping) and not _is_array(value)


def _is_array(value: Any) -> bool:
    """Whether the value is a tensor or an array with at least one dimension."""
    return bool(getattr(value, "shape", None))


def _add_batch(sums: Sums, result: Any, size: int) -> None:
    """Add what the user's function has returned for a batch of `size` samples."""
    values = _without_outputs(result, size) if isinstance(result, Mapping) else {"loss": result}
    for name, value in evaluation.named_metrics(values).items():
        # A copy, since the next batch may overwrite the tensor, as a CUDA graph does.
        sums.add(name, freeze(_batch_mean(name, value, size)), size)


def _without_outputs(result: Mapping[str, Any], size: int) -> Mapping[str, Any]:
    """Leave the logits and the like out of a model's whole output, such as Hugging Face's."""
    if "loss" not in result:
        return result
    is_model_output = dataclasses.is_dataclass(result)

    def is_metric(value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return is_scalar(value) or isinstance(value, Mapping)
        if value.ndim <= 1 or value.numel() <= 1:
            return True
        has_row_per_sample = len(value) == size
        return not has_row_per_sample and not is_model_output

    return {name: value for name, value in result.items() if is_metric(value)}


def _batch_mean(name: str, value: Any, size: int) -> Any:
    if is_scalar(value):
        return value
    if isinstance(value, torch.Tensor) and value.shape == (size,):
        return value.float().mean()
    raise TypeError(
        f"fn must return the batch's mean or a value per sample, got {describe(value)} for "
        f"{name!r}. The batch counts as {size} samples; if that is wrong, pass batch_size=fn"
    )
