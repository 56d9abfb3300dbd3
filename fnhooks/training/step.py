"""`backprop`, the usual training step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from fnhooks import metrics
from fnhooks.base import arguments, ranks, rng
from fnhooks.base.kinds import modules, named
from fnhooks.base.messages import describe, warn
from fnhooks.current import collecting, step_values, warn_once
from fnhooks.data.feed import Group
from fnhooks.metrics import MetricWeights
from fnhooks.resume import finiteness
from fnhooks.resume.snapshots import SCALER_EXTRA
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import optimizers as stored
from fnhooks.training.accumulation import accumulated
from fnhooks.training.devices import Device, to_device_async
from fnhooks.tree.spec import HookSpec, factory
from fnhooks.wrappers import naming, parallel
from fnhooks.wrappers.tensors import all_finite


@factory
def backprop(
    loss_fn: Callable[[Any, Any], Any],
    *,
    clip_norm: float | None = None,
    autocast: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    before_update: Callable[[State], object] | None = None,
    device: Device | None = None,
    batch_size: Callable[[Any], Any] | None = None,
    skip_nonfinite: bool = False,
    sync_each_batch: bool = False,
) -> Callable[[State, Any], dict[str, Any]]:
    """Make the usual training step: zero the gradients, forward, backward, clip, update.

    It steps every optimizer of the state. Hooks can read the gradients afterwards.

    Args:
        loss_fn: `loss_fn(model, batch)` returns the batch's mean loss, or a mapping that holds it
            under `loss`. All that it returns is recorded, averaged over a group.
        clip_norm: Clip the gradients to this norm, and record `grad_norm`. Infinity only records.
        autocast: A dtype such as `torch.bfloat16` for the forward pass.
        scaler: A `GradScaler`. It is saved in checkpoints. Unless the optimizer is fused, it waits
            for the device once a step.
        before_update: `before_update(state)` is called between clipping and the update.
        device: Move each batch there first, without waiting for the copy.
        batch_size: Weigh each batch by `batch_size(batch)`, such as its number of tokens. A step
            then has the gradient and the loss of one large batch, over all ranks, and log rows
            weigh their steps likewise. By default, the batches of a group weigh alike.
        skip_nonfinite: Make no update when the loss or a gradient is not finite on any rank, and
            leave the model, its buffers and the optimizer as they were. It records `skipped` (0 or
            1), and keeps the bad values out of the metrics and rows. It waits for the device once a
            step.
        sync_each_batch: Under `accumulate`, reduce the gradients after every batch. FSDP2 then
            keeps them sharded, which saves memory and costs more traffic.

    Examples:
        >>> model = torch.nn.Linear(1, 1)
        >>> state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> step = backprop(lambda model, x: model(x).square().mean(), clip_norm=1.0)
        >>> sorted(fh.fit(state, [torch.ones(4, 1)], step).metrics)
        ['grad_norm', 'loss']
    """
    arguments.function("loss_fn", loss_fn, "model, batch")
    arguments.function("before_update", before_update, "state", optional=True)
    if isinstance(before_update, HookSpec) and before_update.kind == "hook":
        raise TypeError(
            f"before_update must be a function of (state), got the hook {before_update!r}; "
            "give hooks to fit"
        )
    arguments.function("batch_size", batch_size, "batch", optional=True)
    if clip_norm is not None and clip_norm != float("inf"):
        clip_norm = arguments.positive("clip_norm", clip_norm)
    if autocast is not None and not isinstance(autocast, torch.dtype):
        raise TypeError(f"autocast must be a dtype such as torch.bfloat16, got {autocast!r}")
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, got {scaler!r}")
    return _Backprop(
        loss_fn,
        clip_norm,
        autocast,
        scaler,
        before_update,
        device,
        batch_size,
        bool(skip_nonfinite),
        bool(sync_each_batch),
    ).step


@attrs.define
class _Backprop:
    loss_fn: Callable[[Any, Any], Any]
    clip_norm: float | None
    autocast: torch.dtype | None
    scaler: torch.amp.GradScaler | None
    before_update: Callable[[State], object] | None
    device: Device | None
    batch_size: Callable[[Any], Any] | None
    skip_nonfinite: bool
    sync_each_batch: bool
    warned: bool = False

    def step(self, state: State, batch: Any) -> dict[str, Any]:
        optimizers, models = named(state.optimizer).values(), named(state.model).values()
        if not optimizers:
            raise ValueError("backprop needs an optimizer, got none: State(model, optimizer)")
        self._prepare(Scope.current(), state, batch)
        for optimizer in optimizers:
            optimizer.zero_grad()  # First, so that hooks can read the gradients afterwards.
        restore = buffers_restorer(models) if self.skip_nonfinite else None
        if isinstance(batch, Group) or self.batch_size:
            backward = functools.partial(self._backward, state)
            unsynced = () if self.sync_each_batch else models
            values = accumulated(_batches(batch), unsynced, backward, self.batch_size, _weighing())
        else:
            values = self._backward(state, batch)
        if self.scaler:
            _weighing().finite_only = {"grad_norm"}
        if not self._update(state, optimizers, values) and restore:
            restore()
            _weighing().skipped_but_for = {"loss"} if shows_its_loss(state) else ()
        return values

    def _prepare(self, scope: Scope | None, state: State, batch: Any) -> None:
        is_first = scope is not None and state.step == scope.first_step
        if not self.warned and (models := named(state.model).values()):
            self._check_modes(models, thoroughly=is_first)
        if self.scaler is not None and scope and self.scaler not in scope.state.extras.values():
            scope.keep(scope.claim_numbered(SCALER_EXTRA), self.scaler)  # For its scale.
        if is_first and state.step and ranks.world().size > 2:
            self._rehearse(state, _batches(batch))

    def _check_modes(self, models: Iterable[Any], thoroughly: bool) -> None:
        if all_in_eval_mode(models):
            self.warned = True
            warn("the whole model is in eval mode; call model.train()")
        elif thoroughly and (part := trained_in_eval_mode(models)):
            self.warned = True
            warn(f"{part} is being trained in eval mode, without dropout; call model.train()")

    def _backward(
        self, state: State, batch: Any, divisor: int = 1, factor: float | None = None
    ) -> dict[str, Any]:
        batch = to_device_async(batch, self.device)
        if self.autocast is None:
            result = self.loss_fn(state.model, batch)
        else:
            with torch.autocast(self._device_type(state), self.autocast):
                result = self.loss_fn(state.model, batch)
        is_named = not isinstance(result, torch.Tensor) and isinstance(result, Mapping)
        values = dict(result) if is_named else {"loss": result}
        loss = values.get("loss")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError(
                "loss_fn must return a one-element tensor, or a mapping with one under 'loss', "
                f"got {describe(result)}"
            )
        if factor is not None:
            loss = metrics.widened(loss) * factor
        elif divisor > 1:
            loss = loss / divisor
        torch.autograd.backward(loss if self.scaler is None else self.scaler.scale(loss))
        return values

    def _device_type(self, state: State) -> str:
        """Where the forward pass computes, though some parameters may be offloaded to the CPU."""
        if self.device is not None:
            return torch.device(self.device).type
        held = (p for one in named(state.optimizer).values() for p in stored.parameters(one))
        return next((p.device.type for p in held if not p.is_cpu), "cpu")

    def _update(self, state: State, optimizers: Iterable[Any], values: dict[str, Any]) -> bool:
        """Returns False if the step is skipped."""
        if (scaler := self.scaler) is not None:
            # A scaler refuses an optimizer whose layers are all still frozen.
            optimizers = [
                one for one in optimizers if any(p.grad is not None for p in stored.parameters(one))
            ]
            looked_at = self.clip_norm is not None or self.before_update or self.skip_nonfinite
            for optimizer in optimizers if looked_at else ():
                scaler.unscale_(optimizer)
        if self.skip_nonfinite:
            values["skipped"] = int(not is_sound(values["loss"], optimizers))
            if values["skipped"]:
                self._skip(state, optimizers, values["loss"])
                return False
        if self.clip_norm is not None:
            values["grad_norm"] = parallel.clip_grad_norm(_in_models_order(state), self.clip_norm)
        if self.before_update:
            self.before_update(state)
        for optimizer in optimizers:
            optimizer.step() if scaler is None else scaler.step(optimizer)
        if scaler is not None and optimizers:
            scaler.update()
        return True

    def _skip(self, state: State, optimizers: Iterable[Any], loss: torch.Tensor) -> None:
        scaled = self.scaler is not None and self.scaler.is_enabled()
        if not (scaled and loss.isfinite()):  # An overflow is how a scaler finds its scale.
            warn_once(
                "skipped",
                f"step {state.step + 1} was skipped, since its loss or a gradient is not finite. "
                "Later ones are only recorded, as `skipped`",
            )
        if self.scaler is not None and optimizers:
            self.scaler.update()
        for optimizer in optimizers:
            optimizer.zero_grad()

    def _rehearse(self, state: State, batches: list[Any]) -> None:
        """After a resume, bring a new DDP to the grouping of gradients that the old one had."""
        models = named(state.model).values()
        passes = max(map(parallel.passes_to_rebuild_buckets, models), default=0)
        for _ in range(min(passes, state.step * len(batches))):
            restore = buffers_restorer(models)
            with rng.preserved(), collecting():
                self._backward(state, batches[0])
            restore()


def _weighing() -> MetricWeights:
    """That of the step which is under way."""
    scope = Scope.current()
    return step_values(scope).weighing if scope and scope.training else MetricWeights()


def _in_models_order(state: State) -> list[torch.Tensor]:
    """What the optimizers update, in the model's order, on which the bits of a norm depend."""
    updated = {id(p): p for one in named(state.optimizer).values() for p in stored.parameters(one)}
    models = modules(state.model).values()
    own = [updated.pop(id(p)) for model in models for p in model.parameters() if id(p) in updated]
    return own + list(updated.values())


def _batches(batch: Any) -> list[Any]:
    return batch if isinstance(batch, Group) else [batch]


def all_in_eval_mode(models: Iterable[Any]) -> bool:
    for model in models:
        if getattr(model, "training", True) or any(part.training for part in model.modules()):
            return False
    return True


def trained_in_eval_mode(models: Iterable[Any]) -> str | None:
    """The name of a part that is trained with its dropout off, as a wrapped pretrained one is.

    Single layers in eval mode, and frozen backbones, are left so on purpose.
    """
    for model in (model for model in models if isinstance(model, nn.Module)):
        trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
        for name, part in model.named_modules():
            if part.training or next(part.children(), None) is None:
                continue
            inside = trained.intersection(part.parameters())
            dropouts = (m for m in part.modules() if "Dropout" in type(m).__name__)
            if inside and (
                inside == trained or any(getattr(m, "p", 0) and not m.training for m in dropouts)
            ):
                return name or type(model).__name__
    return None


# So many skipped steps in a row are no bad batch, but weights that have been wrecked.
_LONGEST_STREAK = 10


def buffers_restorer(models: Iterable[Any]) -> Callable[[], None]:
    """A function that puts the buffers back as they are now, such as BatchNorm's statistics."""
    kept = [
        (module, name, buffer, buffer.detach().clone())
        for model in models
        if isinstance(model, nn.Module)
        for module, name, buffer in naming.buffers(model)
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]

    def restore() -> None:
        for module, name, buffer, before in kept:
            with contextlib.suppress(RuntimeError):  # An expanded one cannot have been written to.
                buffer.detach().copy_(before)
            setattr(module, name, buffer)

    return restore


def is_sound(loss: torch.Tensor, optimizers: Iterable[Any]) -> bool:
    """Whether the loss and every gradient are finite on all ranks."""
    gradients = [
        g for one in optimizers for p in stored.parameters(one) if (g := p.grad) is not None
    ]
    return all(ranks.gather(all_finite([loss, *gradients]), "whether to skip the step"))


def shows_its_loss(state: State) -> bool:
    """Whether a skipped step's loss is to be recorded, so that `on_spike` sees it.

    Skipping has dealt with a bad batch, but it cannot mend the weights.
    """
    streak = state.step + 1 - state.recorded_at.get("loss", 0)
    return not finiteness.is_finite(state) or streak >= _LONGEST_STREAK
