"""Running a model for evaluation: without a trace, and averaged over data and ranks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from toolz import unique
from torch import nn

from fnhooks import metrics
from fnhooks.base import arguments, ranks, rng
from fnhooks.base.kinds import is_scalar, modules, named
from fnhooks.base.messages import describe
from fnhooks.current import collecting, current_context
from fnhooks.data import loaders
from fnhooks.data.discovery import DataParts
from fnhooks.state import State
from fnhooks.storage import optimizers, weights
from fnhooks.training.devices import Device, to_device_async
from fnhooks.training.eval_results import flattened
from fnhooks.tree.spec import factory
from fnhooks.wrappers import optim, parallel, tensors, workers

_is_judging: ContextVar[bool] = ContextVar("fnhooks.is_judging", default=False)


def _modules(model: Any) -> list[Any]:
    return [module for root in modules(model).values() for module in root.modules()]


@contextlib.contextmanager
def eval_context(*models: Any) -> Iterator[None]:
    """Eval mode and no gradients in the block; after it, all is as it was."""
    parts = list(unique(m for one in models for m in _modules(one)))
    with contextlib.ExitStack() as stack:
        stack.callback(_is_judging.reset, _is_judging.set(True))
        stack.enter_context(_draws_undone())
        stack.enter_context(torch.no_grad())
        stack.callback(_set_modes, [(module, module.training) for module in parts])
        for module in _modules(models[-1]):  # The one that is judged.
            parallel.ready_for_evaluation(module, stack)
        for root in (root for one in models for root in modules(one).values()):
            root.eval()
        yield


def _draws_undone() -> contextlib.AbstractContextManager[None]:
    """Data with a thread of its own draws meanwhile, and would repeat what was undone.

    torch's generator is put back even then, since every loader of an evaluation draws from it.
    """
    feed = current_context().feed
    if feed and feed.cursor.data_parts.has_threads:
        return rng.preserved(but=("random", "numpy"))
    return rng.preserved(feed.cursor.data_parts.generators if feed else [])


@contextlib.contextmanager
def eval_weights(state: State, name: str | None) -> Iterator[Any]:
    """The model that `name` picks, with the weights that are to be judged or shipped."""
    model, extra = weights.pick_model(state, name), state.extras.get(name or "")
    with contextlib.ExitStack() as stack:
        if isinstance(extra, weights.AverageWithoutCopy):
            stack.enter_context(extra.swapped_in())
        for optimizer in in_train_mode(state) if extra is None else ():
            # Its `train()` would not bring back the very same bits.
            for parameter in optimizers.parameters(optimizer):
                stack.callback(tensors.local(parameter.detach()).copy_, tensors.on_host(parameter))
            stack.callback(optimizer.train)
            optimizer.eval()
        yield model


def in_train_mode(state: State) -> list[Any]:
    """The optimizers that train at other weights than those to judge, as schedule-free ones do."""
    bare = map(optim.bare_optimizer, named(state.optimizer).values())
    return [
        one
        for one in bare
        if hasattr(one, "train") and hasattr(one, "eval") and getattr(one, "training", True)
        if all(group.get("train_mode", True) for group in one.param_groups)
    ]


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:
        if module.training != training:
            module.train(training)  # A module may do more in `train` than set the flag.
    for module, training in modes:
        if module.training != training:  # A module with two parents.
            module.training = training


@factory
def average(
    fn: Callable[[Any, Any], Any],
    data: Iterable[Any],
    *,
    device: Device | None = None,
    batch_size: Callable[[Any], int] | None = None,
) -> Callable[[Any], Any]:
    """Make a function for `evaluate` that averages over data, and over all ranks.

    Called by itself, as on a test set, it too uses eval mode and no gradients, and leaves no trace.

    Args:
        fn: `fn(model, batch)` returns the batch's mean, a value for each sample, or a mapping of
            those. From a mapping with a `loss`, logits and the like are left out.
        data: An iterable of batches that can be passed over more than once.
        device: Move each batch there first.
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
    generators = DataParts(data, State()).generators

    def mean_over_data(model: Any) -> Any:
        totals: dict[tuple[str, str], Any] = {}
        named_values = False
        # Inside `evaluate`, the modes are as its function wants them, such as with dropout on.
        quiet = _draws_undone() if _is_judging.get() else eval_context(model)
        with quiet, rng.preserved(generators, but=("random", "numpy")):
            for batch, counts in _in_step(_apart(data), model):
                size = (batch_size or _size_of)(batch) * counts
                with contextlib.nullcontext() if counts else collecting():
                    result = fn(model, to_device_async(batch, device))
                named_values = isinstance(result, Mapping)
                values = _averageable(result, size) if named_values else {"loss": result}
                for name, value in flattened(values).items() if size else ():
                    total = metrics.double(_batch_mean(name, value, size)) * size
                    totals[name, "sum"] = totals.get((name, "sum"), 0.0) + total
                    totals[name, "size"] = totals.get((name, "size"), 0) + size
        parts, kinds = zip(*ranks.gather((metrics.to_host(totals), named_values)), strict=True)
        sums = {key: sum(p.get(key, 0) for p in parts) for part in parts for key in part}
        if not sums:
            raise ValueError(f"data must hold at least one sample, got an empty {describe(data)}")
        means = {name: sums[name, "sum"] / sums[name, "size"] for name, _ in sums}
        return means if any(kinds) else means["loss"]

    return mean_over_data


def _apart(data: Any) -> Any:
    """The data. If it is being trained on too, in a form that leaves that pass alone."""
    feed = current_context().feed
    return workers.with_own_iterator(data) if feed and feed.cursor.data is data else data


def _in_step(batches: Iterable[Any], model: Any) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether it counts. A sharded forward pass needs every rank to take part."""
    sharded = ranks.world().size > 1 and any(map(parallel.is_fsdp, _modules(model)))
    last: list[Any] = []

    def others_go_on(more: bool) -> bool:
        mores, haves = zip(*ranks.gather((more, bool(last)), "a batch to evaluate"), strict=True)
        if any(mores) and not all(haves):
            raise ValueError("with a sharded model, data must give every rank at least one batch")
        return any(mores)

    for batch in batches:
        last = [batch]
        if sharded:
            others_go_on(True)
        yield batch, True
    while sharded and others_go_on(False):
        yield last[0], False


def _averageable(result: Mapping[str, Any], size: int) -> Mapping[str, Any]:
    """Of a model's whole output, such as Hugging Face's, all but the logits and the like."""

    def is_output(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.ndim > 1 and value.numel() > 1 and (len(value) == size or whole_output)
        return not is_scalar(value) and not isinstance(value, Mapping)

    whole_output = dataclasses.is_dataclass(result)
    return {k: v for k, v in result.items() if not is_output(v)} if "loss" in result else result


def _batch_mean(name: str, value: Any, size: int) -> Any:
    if is_scalar(value):
        return value.detach() if isinstance(value, torch.Tensor) else value
    if isinstance(value, torch.Tensor) and value.shape == (size,):
        return value.detach().float().mean()
    raise TypeError(
        f"fn must return the batch's mean or a value per sample, got {describe(value)} for {name!r}"
    )


def _size_of(batch: Any) -> int:
    """The length of the first tensor or array in the batch, or else of a list of samples."""
    leaves = list(_leaves(batch))
    for leaf in leaves:
        if getattr(leaf, "shape", None):
            return int(leaf.shape[0])
    if leaves and isinstance(leaves[0], list | tuple):
        return len(leaves[0])
    if is_scalar(batch) or isinstance(batch, str):
        return 1
    raise TypeError(f"cannot tell the size of the batch {describe(batch)}; pass batch_size=fn")


def _leaves(batch: Any) -> Iterator[Any]:
    items = list(batch.values()) if isinstance(batch, Mapping) else batch
    nested = isinstance(items, list | tuple) and any(
        isinstance(item, list | tuple | Mapping) or getattr(item, "shape", None) for item in items
    )
    if not nested and not isinstance(batch, Mapping):
        yield batch
        return
    for item in items:
        yield from _leaves(item)
