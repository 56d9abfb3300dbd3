"""`backprop`, the usual training step, and moving batches to a device."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import nn

from fnhooks import metrics
from fnhooks.base import arguments, ranks, rng, wrappers
from fnhooks.base.frozen import FrozenDict, freeze
from fnhooks.base.messages import describe, warn
from fnhooks.base.wrappers import is_sharded
from fnhooks.current import current, muted
from fnhooks.data.feed import Group
from fnhooks.state import State, named
from fnhooks.tree.declared import factory

T = TypeVar("T")
Device = torch.device | str | int


def to_device(batch: T, device: Device, *, non_blocking: bool = False) -> T:
    """The batch with every tensor in it on `device`, however it is nested.

    >>> to_device({"x": [torch.ones(2)], "name": "a"}, "meta")
    {'x': [tensor(..., device='meta', size=(2,))], 'name': 'a'}
    """

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=non_blocking)
        if callable(getattr(value, "to", None)):  # A PackedSequence, or a tokenizer's output.
            return value.to(device)
        if isinstance(value, Mapping):
            writable = isinstance(value, MutableMapping) and not isinstance(value, FrozenDict)
            moved: Any = copy.copy(value) if writable else {}
            for key, item in value.items():
                moved[key] = move(item)
            return moved
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(move, value))
        if isinstance(value, deque):
            return deque(map(move, value), value.maxlen)
        if fields := getattr(value, "__dataclass_fields__", None):
            value = copy.copy(value)
            for name in fields:
                object.__setattr__(value, name, move(getattr(value, name)))
        return value

    return move(batch)  # type: ignore[no-any-return]


@factory
def backprop(
    loss_fn: Callable[[Any, Any], Any],
    *,
    clip_norm: float | None = None,
    autocast: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    before_update: Callable[[State], object] | None = None,
    device: Device | None = None,
) -> Callable[[State, Any], dict[str, Any]]:
    """The usual training step: zero the gradients, forward, backward, clip, update.

    `loss_fn(model, batch)` returns a loss, or a mapping that holds `loss`.

    >>> model = torch.nn.Linear(1, 1)
    >>> state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0.1))
    >>> step = backprop(lambda model, x: model(x).square().mean(), clip_norm=1.0)
    >>> sorted(fh.fit(state, [torch.ones(4, 1)], step).metrics)
    ['grad_norm', 'loss']
    """
    arguments.function("loss_fn", loss_fn, "model, batch")
    arguments.function("before_update", before_update, "state", optional=True)
    if clip_norm is not None and clip_norm != float("inf"):  # Infinity only records the norm.
        clip_norm = arguments.positive("clip_norm", clip_norm)
    if autocast is not None and not isinstance(autocast, torch.dtype):
        raise TypeError(f"autocast must be a dtype such as torch.bfloat16, got {autocast!r}")
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, got {scaler!r}")
    warned = False

    def backward(state: State, batch: Any, share: int) -> dict[str, Any]:
        batch = batch if device is None else to_device(batch, device)
        if autocast is None:
            result = loss_fn(state.model, batch)
        else:
            with torch.autocast(_parameters(state)[0].device.type, autocast):
                result = loss_fn(state.model, batch)
        is_named = not isinstance(result, torch.Tensor) and isinstance(result, Mapping)
        values = dict(result) if is_named else {"loss": result}
        loss = values.get("loss")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError(
                "loss_fn must return a one-element tensor, or a mapping with one under 'loss', "
                f"got {describe(result)}"
            )
        loss = loss / share if share > 1 else loss
        torch.autograd.backward(loss if scaler is None else scaler.scale(loss))
        return values

    def train_step(state: State, batch: Any) -> dict[str, Any]:
        nonlocal warned
        optimizers, models = named(state.optimizer).values(), named(state.model).values()
        if not optimizers:
            raise ValueError("backprop needs an optimizer, got none: State(model, optimizer)")
        if not warned and models and not any(map(_is_training, models)):
            warned = True
            warn("the whole model is in eval mode; call model.train()")
        if (
            scaler is not None
            and (run := current.get())
            and scaler not in run.state.extras.values()
        ):
            run.keep(run.claim_numbered("backprop:scaler"), scaler)  # A resume needs its scale.
        if state.step and ranks.world().size > 2 and any(map(wrappers.sums_in_first_order, models)):
            with _undone(models):  # After a resume, a rehearsal brings DDP to where it was.
                backward(state, batch[0] if isinstance(batch, Group) else batch, 1)
        for optimizer in optimizers:
            optimizer.zero_grad()  # First, so that hooks can read the gradients afterwards.
        if isinstance(batch, Group):
            values = _accumulated(batch, models, lambda one: backward(state, one, len(batch)))
        else:
            values = backward(state, batch, 1)
        if scaler is not None and (clip_norm is not None or before_update):
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if clip_norm is not None:
            norm: Any = nn.utils.clip_grad_norm_(_parameters(state), clip_norm)
            values["grad_norm"] = norm.full_tensor() if is_sharded(norm) else norm
        if before_update:
            before_update(state)
        for optimizer in optimizers:
            optimizer.step() if scaler is None else scaler.step(optimizer)
        if scaler is not None:
            scaler.update()
        return values

    return train_step


def _is_training(model: Any) -> bool:
    return getattr(model, "training", True) or any(part.training for part in model.modules())


@contextlib.contextmanager
def _undone(models: Any) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for model in models for buffer in model.buffers()]
    with rng.preserved(), muted():
        yield
    for buffer, before in buffers:
        buffer.copy_(before)


def _parameters(state: State) -> list[torch.Tensor]:
    """What the optimizers update, in the model's order, on which the bits of a norm depend."""
    groups = (group for one in named(state.optimizer).values() for group in one.param_groups)
    updated = {id(parameter): parameter for group in groups for parameter in group["params"]}
    models = (model for model in named(state.model).values() if isinstance(model, nn.Module))
    own = [updated.pop(id(p)) for model in models for p in model.parameters() if id(p) in updated]
    return own + list(updated.values())


def _accumulated(
    group: Group, models: Any, backward: Callable[[Any], dict[str, Any]]
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(wrappers.without_sync(model))
        results = [freeze(backward(batch), copy_arrays=False) for batch in group[:-1]]
    results.append(freeze(backward(group[-1]), copy_arrays=False))
    names = dict.fromkeys(name for result in results for name in result)
    return {n: metrics.mean_or_last([r[n] for r in results if n in r]) for n in names}
