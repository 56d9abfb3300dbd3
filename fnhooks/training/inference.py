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
from toolz import concat, dissoc, isdistinct, unique
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from fnhooks.data import fingerprints, loaders
from fnhooks.data.batch_indices import with_sizes
from fnhooks.data.discovery import DataParts
from fnhooks.engine import arguments, ranks
from fnhooks.engine.frozen import freeze
from fnhooks.engine.kinds import is_array, is_scalar
from fnhooks.engine.messages import describe
from fnhooks.engine.spec import factory
from fnhooks.state import State
from fnhooks.training import evaluation
from fnhooks.training.accumulation import lengths_in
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
        left_out: set[str] = set()
        with inference.results(model, weight_of) as results:
            for batch, result, weight in results:
                is_mapping = isinstance(result, Mapping)
                if weight and not batch.is_padding:
                    left_out |= _add_batch(sums, result, weight)
            means = _means_without(left_out, sums)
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
    sample of a `DistributedSampler` is there once. Other data is taken as this rank's share. Shares
    of different data sets are joined in the order of the ranks, and equal ones count once. Modes
    and generators are as under `average`.

    Args:
        fn: `fn(model, batch)` returns a tensor, an array or a list with an entry for each sample,
            or tuples and mappings of those.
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
        share = _Share([], [], [])
        with inference.results(model, lambda batch: batch.size or 1) as results:
            for batch, result, _ in results:
                size = len(batch.indices) if batch.indices else None
                output = _map_columns(functools.partial(_on_cpu, size), [result])
                if not batch.is_padding:
                    share.add(batch, output)
            shares = ranks.gather(share, "predictions")
        # Each rank may have the whole set. Under tensor parallelism, several have the same part.
        shares = list(unique(shares, key=lambda share: repr([share.indices, share.checksums])))
        outputs = list(concat(share.outputs for share in shares))
        if not outputs:
            raise _no_samples(data)
        rows = _rows_in_order([share.indices for share in shares], inference.is_shared_out)
        return _map_columns(functools.partial(_joined, rows), outputs)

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
        parts = DataParts(data, State())
        self.generators = parts.generators
        self.inner_loaders = parts.loaders
        self.is_shared_out = _distributed_sampler(self._indexed_loader(data)) is not None
        if not self.is_shared_out and any(map(_pads, parts.parts)):
            raise ValueError(
                f"data pads the ranks' shares with samples that would count twice, and they cannot "
                f"be taken out of {describe(data)}. Pass a DataLoader with a DistributedSampler"
            )

    @contextlib.contextmanager
    def results(
        self, model: Any, weight_of: Callable[[_Batch], int]
    ) -> Iterator[Iterator[tuple[_Batch, Any, int]]]:
        """Each batch with its result and weight. In the block, `gather` joins those taking part."""
        emitted = Sums()
        left_out: set[str] = set()

        def run(batch: _Batch) -> tuple[_Batch, Any, int]:
            weight = weight_of(batch)
            with collecting() as emitted_by_batch:
                result = self.fn(model, to_device_async(batch.content, self.device))
            if weight and not batch.is_padding:
                not_scalars = evaluation.add_emitted(emitted, emitted_by_batch, weight)
                left_out.update(not_scalars)
                for name, value in not_scalars.items():
                    emit(name, value)
            return batch, result, weight

        with (
            self._ranks_taking_part(model),
            ranks.long_wait(),  # In the user's own loop, an evaluation looks like a step.
            evaluation.data_pass(model, self.data, self.generators) as data,
        ):
            yield map(run, _padded_if_sharded(self._batches(data), model))
            for name, mean in _means_without(left_out, emitted).items():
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
        if self.all_ranks is None and not self.is_shared_out:
            raise ValueError(
                f"outside a run, on {process_count} ranks, pass all_ranks=True if every rank makes "
                "this call with its share of the data, or all_ranks=False for this rank's alone"
            )
        return ranks.use_world(parallel.world_for_new_run(model))

    def _batches(self, data: Any) -> Iterator[_Batch]:
        loader = self._indexed_loader(data)
        if sampler := _distributed_sampler(loader):
            takes_all = ranks.world().size == 1 and self.all_ranks is not False
            listed, padding_from = _share_of_rank(loader, sampler, takes_all)
        elif self.needs_indices and loader is not None and _gives_lists(loader):
            listed = [list(indices) for indices in workers.index_sampler(loader)]
            padding_from = len(listed)
        else:
            yield from (_Batch(content, size) for content, size in with_sizes(data))
            return
        with workers.with_index_sampler(
            loader, listed if _gives_lists(loader) else [*concat(listed)]
        ):
            for number, (content, size) in enumerate(with_sizes(data)):
                yield _Batch(content, size, listed[number], number >= padding_from)

    def _indexed_loader(self, data: Any) -> Any:
        """The loader, if the data gives a batch for each entry of its sampler, in that order."""
        if (
            not loaders.is_from_loader(data) and len(self.inner_loaders) == 1
        ):  # As in `tqdm(loader)`.
            is_as_long = loaders.length(data) == loaders.length(self.inner_loaders[0])
            data = self.inner_loaders[0] if is_as_long else None
        loader = workers.bare_loader(data)
        is_indexed = loaders.batches_by_index(data) and not workers.has_unused_iterator(loader)
        return loader if is_indexed and getattr(loader, "in_order", True) else None


def _means_without(left_out: set[str], sums: Sums) -> dict[str, Any]:
    """An output for each sample looks like a scalar in a batch of one, but not in the others."""
    left_out = left_out.union(*ranks.gather(left_out, "the names of outputs"))
    return dict(dissoc(sums.means("an average"), *left_out))


def _gives_lists(loader: Any) -> bool:
    return loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)


def _is_of_accelerate(sampler: Any) -> bool:
    return type(sampler).__name__ == "BatchSamplerShard" and sampler.num_processes > 1


def _pads(sampler: Any) -> bool:
    """Whether it repeats samples, so that all ranks have as many."""
    if _is_of_accelerate(sampler):
        return sampler.even_batches and not sampler.drop_last
    is_stock = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    return is_stock and sampler.total_size > len(sampler.dataset)


def _distributed_sampler(loader: Any) -> Any:
    """The loader's `DistributedSampler`, or None. A subclass may share the data in another way."""
    if loader is None:
        return None
    batches = workers.index_sampler(loader)
    if _is_of_accelerate(batches):
        return _in_place_of_accelerate(batches, loader.dataset)
    sampler = getattr(batches, "sampler", None) if isinstance(batches, BatchSampler) else batches
    if not isinstance(sampler, DistributedSampler):
        return None
    methods = [type(sampler).__iter__, type(batches).__iter__]
    is_stock = all(method.__module__.startswith(("torch.", "torchdata.")) for method in methods)
    return sampler if is_stock else None


def _in_place_of_accelerate(shard: Any, dataset: Any) -> Any:
    """A sampler that shares out the same samples, if Accelerate's takes each of the set once."""
    order = getattr(shard.batch_sampler, "sampler", None)
    if not isinstance(order, SequentialSampler | RandomSampler):
        return None
    if getattr(order, "replacement", False) or loaders.length(order) != len(dataset):
        return None
    return DistributedSampler(dataset, shard.num_processes, shard.process_index, shuffle=False)


def _share_of_rank(loader: Any, sampler: Any, takes_all: bool) -> tuple[list[list[int]], int]:
    """The indices of this rank's batches, and how many of those batches count.

    A last batch of nothing but padding stays, since the model may need all ranks for each batch.
    """
    replicas, rank = (1, 0) if takes_all else (sampler.num_replicas, sampler.rank)
    padded: Any = DistributedSampler(sampler.dataset, replicas, rank, sampler.shuffle, sampler.seed)
    padded.set_epoch(sampler.epoch)
    original = workers.index_sampler(loader)
    batch_size = getattr(original, "batch_size", 1)
    if getattr(original, "split_batches", False):  # Accelerate's size is then that of all ranks.
        batch_size //= sampler.num_replicas
    drop_last = getattr(original, "drop_last", False)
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


class _Share(NamedTuple):
    """What one rank has predicted."""

    outputs: list[Any]  # Of each batch.
    indices: list[Any]  # Of each sample, if they are known.
    checksums: list[Any]  # Of each batch and its output, on several ranks.

    def add(self, batch: _Batch, output: Any) -> None:
        self.outputs.append(output)
        self.indices.extend(batch.indices or ())
        if ranks.world().size > 1:
            unknown = ranks.world().rank  # Then this share is like no other.
            self.checksums.append(fingerprints.of_batch(batch.content) or unknown)
            self.checksums.append(fingerprints.of_batch(output))


def _map_columns(function: Callable[[list[Any]], Any], outputs: list[Any]) -> Any:
    """Call the function on the outputs' tensors or lists at each place, and keep their nesting."""
    outputs = list(map(_as_column, outputs))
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


def _as_column(output: Any) -> Any:
    if type(output) is tuple and all(isinstance(item, str) for item in output):
        return list(output)  # That is how a loader collates texts.
    return _as_tensor(output)


def _as_tensor(value: Any) -> Any:
    return torch.as_tensor(value) if is_array(value) and not torch.is_tensor(value) else value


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


def _rows_in_order(indices_by_rank: list[list[Any]], is_shared_out: bool) -> list[int] | None:
    """The rows of the joined outputs in the data set's order, or None if that is not known."""
    places = [(rank, index) for rank, indices in enumerate(indices_by_rank) for index in indices]
    if not places or not all(is_scalar(index) for _, index in places):
        return None
    indices = [int(index) for _, index in places]
    if is_shared_out or isdistinct(indices):  # They are places in one data set.
        row_by_index = {index: row for row, index in enumerate(indices)}
        return [row_by_index[index] for index in sorted(row_by_index)]
    return sorted(range(len(places)), key=places.__getitem__)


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
    lengths = lengths_in(batch)
    if not lengths:
        raise TypeError(f"cannot tell the size of the batch {describe(batch)}; pass batch_size=fn")
    if len(lengths) > 1:
        raise ValueError(
            f"cannot tell the size of a batch whose tensors have the lengths {sorted(lengths)}; "
            "pass batch_size=fn"
        )
    return lengths.pop()


def _add_batch(sums: Sums, result: Any, size: int) -> set[str]:
    """Add what `fn` has returned for a batch of `size` samples. Returns the names left out."""
    returned = result if isinstance(result, Mapping) else {"loss": result}
    values = _without_outputs(returned, size)
    for name, value in evaluation.named_metrics(values).items():
        # A copy, since the next batch may overwrite the tensor, as a CUDA graph does.
        sums.add(name, freeze(_batch_mean(name, _as_tensor(value), size)), size)
    return returned.keys() - values.keys()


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

    return {name: value for name, value in result.items() if name == "loss" or is_metric(value)}


def _batch_mean(name: str, value: Any, size: int) -> Any:
    if is_scalar(value):
        return value
    if isinstance(value, torch.Tensor) and value.shape in ((size,), (size, 1)):
        return value.float().mean()
    raise TypeError(
        f"fn must return the batch's mean or a value per sample, got {describe(value)} for "
        f"{name!r}. The batch counts as {size} samples; if that is wrong, pass batch_size=fn"
    )
