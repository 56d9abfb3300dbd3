"""Evaluating a model in the middle of a run, so that training goes on as if nothing had happened.

`average` takes a metric's mean over a data set and over all ranks. `eval_context` switches to eval
mode and afterwards puts back the modes and the random generators. `eval_weights` gives a model the
weights to evaluate, where those are not the ones that it trains with.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from fnhooks.data import loaders
from fnhooks.data.discovery import DataParts
from fnhooks.data.feed import feed_of
from fnhooks.engine import arguments, ranks
from fnhooks.engine.frozen import freeze
from fnhooks.engine.kinds import by_name, is_scalar, modules_by_name
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import Scope, warn_once
from fnhooks.engine.spec import factory
from fnhooks.state import State
from fnhooks.training import metrics
from fnhooks.training.averaging import SwappedAverage, pick_model
from fnhooks.training.devices import Device, to_device_async
from fnhooks.training.emitting import collecting
from fnhooks.training.sums import Sums, added_up, on_host, reduce_over_ranks
from fnhooks.wrappers import optim, parallel, rng, tensors, workers

_in_eval_context: ContextVar[bool] = ContextVar("fnhooks.in_eval_context", default=False)
_seed: ContextVar[int | None] = ContextVar("fnhooks.evaluation_seed", default=None)


@factory
def average(
    fn: Callable[[Any, Any], Any],
    data: Iterable[Any],
    *,
    device: Device | None = None,
    batch_size: Callable[[Any], int] | None = None,
) -> Callable[[Any], Any]:
    """Make a function for `evaluate` that averages over data, and over all ranks.

    You can also call the function by itself, as on a test set. It then uses eval mode and no
    gradients too, and puts back modes and random generators afterwards.

    Args:
        fn: `fn(model, batch)` returns the batch's mean, a value for each sample, or a mapping of
            those. From a mapping with a `loss`, logits and the like are left out.
        data: An iterable of batches that can be passed over more than once.
        device: The device to move each batch to first.
        batch_size: `batch_size(batch)` gives a batch's weight. By default that is the length of its
            first tensor.

    Examples:
        >>> batches = [torch.tensor([1.0, 0.0]), torch.tensor([0.0, 0.0]), torch.tensor([0.0])]
        >>> average(lambda model, batch: batch.mean(), batches)(None)
        0.2
    """
    arguments.function("fn", fn, "model, batch")
    arguments.function("batch_size", batch_size, "batch", optional=True)
    loaders.check_data("data", data, again=True)
    data_generators = DataParts(data, State()).generators
    size_of = batch_size or _default_batch_size

    def mean_over_data(model: Any) -> Any:
        sums = Sums()
        is_mapping = False
        # `evaluate` has set eval mode already. Setting it again would undo what the user's function
        # has done since, such as turning dropout on.
        outer = _training_rng_preserved() if _in_eval_context.get() else eval_context(model)
        with outer, rng.preserved(data_generators, but=("random", "numpy")):
            _seed_if_asked(data_generators)
            for batch, is_padding in _padded_batches(_data_for_one_pass(data), model):
                size = size_of(batch)
                # What the model emits for a padding batch is collected, and thrown away.
                with collecting() if is_padding else contextlib.nullcontext():
                    result = fn(model, to_device_async(batch, device))
                is_mapping = isinstance(result, Mapping)
                if size and not is_padding:
                    _add_batch(sums, result, size)
        with ranks.long_wait():  # In the user's own loop, an evaluation looks like a step.
            gathered = ranks.gather((on_host(sums.totals()), is_mapping))
        by_rank, are_mappings = zip(*gathered, strict=True)
        means = {name: totals.mean for name, totals in added_up(by_rank).items()}
        if not means:
            raise ValueError(f"data must hold at least one sample, got an empty {describe(data)}")
        return means if any(are_mappings) else means["loss"]

    return mean_over_data


def _add_batch(sums: Sums, result: Any, size: int) -> None:
    """Add what the user's function has returned for a batch of `size` samples."""
    values = _without_outputs(result, size) if isinstance(result, Mapping) else {"loss": result}
    for name, value in named_metrics(values).items():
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
        f"fn must return the batch's mean or a value per sample, got {describe(value)} for {name!r}"
    )


def _default_batch_size(batch: Any) -> int:
    """The length of the first tensor or array in the batch, or else of a list of samples."""
    leaves = list(_leaves(batch))
    for leaf in leaves:
        if _is_array(leaf):
            return int(leaf.shape[0])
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


def _seed_if_asked(generators: Iterable[Any]) -> None:
    """Under `evaluate(seed=)`, seed the data's own generators, which training may share."""
    seed = _seed.get()
    if seed is None:
        return
    # Each gets another seed, so that none repeats the numbers of a global generator.
    for offset, generator in enumerate(generators, 1):
        rng.seed(generator, seed + offset)


def _data_for_one_pass(data: Any) -> Any:
    """The data, or a form of it with an iterator of its own where the one it keeps will not do."""
    feed = feed_of(Scope.current())
    if feed and feed.cursor.data is data:  # The training's pass must be left alone.
        return workers.with_own_iterator(data)
    if _seed.get() is not None and getattr(data, "persistent_workers", False):
        # Such workers are seeded only when they start, and the loader draws their seed only then.
        return workers.with_own_iterator(data)
    return data


def _padded_batches(data: Iterable[Any], model: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each batch, and whether it is only padding.

    A sharded forward pass needs every rank to take part, but ranks may have unequal data. So a rank
    repeats its last batch until all have finished.
    """
    is_sharded = ranks.world().size > 1 and any(map(parallel.is_fsdp2, _all_modules(model)))
    had_batch = False
    batch = None
    for batch in data:
        had_batch = True
        if is_sharded:
            _any_rank_has_more(has_more=True, had_batch=True)
        yield batch, False
    while is_sharded and _any_rank_has_more(has_more=False, had_batch=had_batch):
        yield batch, True


def _any_rank_has_more(has_more: bool, had_batch: bool) -> bool:
    gathered = ranks.gather((has_more, had_batch), "a batch to evaluate")
    any_has_more = any(rank_has_more for rank_has_more, _ in gathered)
    all_had_batch = all(rank_had_batch for _, rank_had_batch in gathered)
    if any_has_more and not all_had_batch:
        raise ValueError("with a sharded model, data must give every rank at least one batch")
    return any_has_more


@contextlib.contextmanager
def eval_context(*models: Any) -> Iterator[None]:
    """Use eval mode and no gradients in the block, and put back modes and generators after it.

    Each argument is a model or a mapping of models. The last is the one that is evaluated.
    """
    modes = {module: module.training for model in models for module in _all_modules(model)}
    with contextlib.ExitStack() as undo:
        token = _in_eval_context.set(True)
        undo.callback(_in_eval_context.reset, token)
        undo.enter_context(_training_rng_preserved())
        undo.enter_context(torch.no_grad())
        # The evaluation may turn gradients on, and `emit` in a backward hook needs this thread.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.callback(_restore_modes, modes)
        for module in _all_modules(models[-1]):
            parallel.prepare_for_evaluation(module, undo)
        for model in models:
            for root in modules_by_name(model).values():
                root.eval()
        yield


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the global generators for the block. It belongs in `eval_context`, which undoes that."""
    if seed is None:
        yield
        return
    feed = feed_of(Scope.current())
    if feed and feed.cursor.data_parts.has_threads:
        warn_once(
            "seed with threads",
            "evaluate seeds only torch's generators, since a thread of the training data may be "
            "drawing from those of random and NumPy. In the evaluation, draw from torch",
        )
        rng.seed_globals(seed, but=("random", "numpy"))
    else:
        rng.seed_globals(seed)
    token = _seed.set(seed)
    try:
        yield
    finally:
        _seed.reset(token)


def _all_modules(model: Any) -> list[nn.Module]:
    """Every module and submodule of a model, or of a mapping of models."""
    return [module for root in modules_by_name(model).values() for module in root.modules()]


def _restore_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.train(training)  # A module may do more in `train` than set the flag.
    for module, training in modes.items():
        if module.training != training:  # It has two parents, and the second has changed it again.
            module.training = training


def _training_rng_preserved() -> contextlib.AbstractContextManager[None]:
    """A block after which the global generators, and those of the training data, are put back."""
    feed = feed_of(Scope.current())
    if not feed:
        return rng.preserved([])
    data_parts = feed.cursor.data_parts
    if data_parts.has_threads:
        # The data's thread draws during the block, and would repeat any draws that were undone.
        # torch's generator is put back even so, since every loader of an evaluation draws from it.
        return rng.preserved(but=("random", "numpy"))
    return rng.preserved(data_parts.all_generators)


@contextlib.contextmanager
def eval_weights(state: State, name: str | None) -> Iterator[Any]:
    """Yield the model that `name` picks, with the weights that are to be evaluated or exported.

    These differ from the training weights for an `ema` that has no copy of the model, and under a
    schedule-free optimizer. After the block, the model has its training weights again.
    """
    model = pick_model(state, name)
    extra = state.extras.get(name or "")
    with contextlib.ExitStack() as undo:
        if isinstance(extra, SwappedAverage):
            undo.enter_context(extra.swapped_in())
        elif extra is None:  # The model is the state's own, and not a copy such as an `ema`'s.
            for optimizer in optimizers_in_train_mode(state):
                _switch_to_eval(optimizer, undo)
        yield model


def _switch_to_eval(optimizer: Any, undo: contextlib.ExitStack) -> None:
    # The optimizer's `train()` brings the weights back only up to rounding. `undo` runs in reverse
    # order, so it calls `train()` and then overwrites the weights with exact copies.
    for parameter in optim.parameters(optimizer):
        local_shard = tensors.local_shard(parameter.detach())
        undo.callback(local_shard.copy_, tensors.cpu_copy(parameter))
    undo.callback(optimizer.train)
    optimizer.eval()


def optimizers_in_train_mode(state: State) -> list[Any]:
    """The optimizers that have an eval mode, as schedule-free ones do, and are not in it now."""
    result = []
    for wrapped in by_name(state.optimizer).values():
        optimizer = optim.bare_optimizer(wrapped)
        has_modes = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
        if not has_modes or not getattr(optimizer, "training", True):
            continue
        if all(group.get("train_mode", True) for group in optimizer.param_groups):
            result.append(optimizer)
    return result


# Larger arrays are not split into a metric for each element.
_MAX_VECTOR_ELEMENTS = 1000
_MAX_MATRIX_ELEMENTS = 100


# Turning what an evaluation returns or emits into flat, named metrics.


def named_metrics(result: Any, prefix: str = "") -> dict[str, Any]:
    """A nested mapping with its keys joined by `/`, under `prefix`. A scalar is named `loss`."""
    if result is None:
        return {}
    if not isinstance(result, Mapping):
        if not is_scalar(result):
            raise TypeError(f"fn must return a scalar, a mapping or None, got {describe(result)}")
        result = {"loss": result}
    flat = metrics.flattened(result, f"{prefix}/" if prefix else "")
    return {name: tensors.gather_full(value) for name, value in flat.items()}


def by_class(values: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers in small arrays, such as a score for each class, as `name/0`, `name/1`, ..."""
    numbers = {}
    for name, value in values.items():
        for index, number in _elements(value).items():
            suffix = "/".join(map(str, index))
            numbers[f"{name}/{suffix}"] = number
    return numbers


def _elements(value: Any) -> dict[tuple[int, ...], Any]:
    """The numbers of a small vector or matrix, by their index. Anything else has none."""
    if isinstance(value, list | tuple) and all(map(is_scalar, value)):
        if len(value) > _MAX_VECTOR_ELEMENTS:
            return {}
        return {(index,): number for index, number in enumerate(value)}

    is_vector_or_matrix = hasattr(value, "tolist") and getattr(value, "ndim", 0) in (1, 2)
    if not is_vector_or_matrix or is_scalar(value):
        return {}
    limit = _MAX_VECTOR_ELEMENTS if value.ndim == 1 else _MAX_MATRIX_ELEMENTS
    if math.prod(value.shape) > limit:
        return {}
    indices = itertools.product(*[range(length) for length in value.shape])
    return dict(zip(indices, value.reshape(-1).tolist(), strict=True))


def emitted_means(emitted: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each scalar metric's mean over all that any rank has emitted.

    Any other metric gets this rank's last value. All ranks must call this together.
    """
    sums = Sums()
    for name, values in emitted.items():
        if all(map(is_scalar, values)):
            for value in values:
                sums.add(name, value)
    reduced = reduce_over_ranks(sums.totals(), "what was emitted")
    last_values = {name: values[-1] for name, values in emitted.items()}
    return last_values | {name: totals.mean for name, totals in reduced.items()}
