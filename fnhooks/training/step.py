"""`backprop`, the usual training step. `_Backprop.step` does these things, in this order:

1. Zero the gradients.
2. Run the forward and the backward pass, on one batch or on each batch of a group.
3. With a `GradScaler`, unscale the gradients if anything is going to look at them.
4. Call `after_backward`.
5. With `skip_nonfinite`, stop here if the loss or a gradient is not finite on any rank.
6. Clip the gradients, call `before_update`, and step the optimizers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from fnhooks.data.feed import Group, feed_of
from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import by_name, modules_by_name
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import (
    Scope,
    call_within,
    note_if_training,
    scope_of,
    shared,
    warn_once,
)
from fnhooks.engine.spec import HookSpec, factory, spec_of
from fnhooks.state import State
from fnhooks.training import metrics
from fnhooks.training.accumulation import (
    accumulate_gradients,
    counts_by_length,
    refuse_token_labels,
    size_of,
)
from fnhooks.training.emitting import Steps, collecting, step_values
from fnhooks.training.metrics import BatchTotal, StepValues
from fnhooks.wrappers import naming, optim, parallel, rng, tensors
from fnhooks.wrappers.tensors import Device, to_device_async

# The name of `backprop`'s scaler among the extras. A second scaler has "#2" after it.
SCALER_EXTRA = "backprop:scaler"
# So many skipped steps in a row are not due to a bad batch, but to weights that have diverged.
_SKIPS_UNTIL_DIVERGED = 10
# After so many, `roll_back` has had its chance too.
_SKIPS_UNTIL_ERROR = 100
# A scaler halves its scale at each update that it skips. No warm-up takes it this low.
_LOWEST_SCALE = 2.0**-40
_STEPS_BETWEEN_SCALE_CHECKS = 50  # Reading the scale waits for the device.


@factory
def backprop(
    loss_fn: Callable[[Any, Any], torch.Tensor | Mapping[str, Any]],
    *,
    optimizer: str | None = None,
    clip_norm: float | None = None,
    autocast: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    after_backward: Callable[[State], object] | None = None,
    before_update: Callable[[State], object] | None = None,
    device: Device | None = None,
    batch_size: Callable[[Any], Any] | None = None,
    skip_nonfinite: bool = False,
    sync_each_batch: bool = False,
) -> Callable[[State, Any], dict[str, Any]]:
    """Make the usual training step: zero the gradients, forward, backward, clip, update.

    By default every optimizer of the state is stepped. Hooks can read the gradients afterwards.
    A model with dropout or running statistics is refused if it is wholly in eval mode.
    The backward pass runs on the calling thread, so that `emit` works in backward hooks.

    Args:
        loss_fn: `loss_fn(model, batch)` returns the batch's mean loss, or a mapping that holds it
            under `loss`. All that it returns is recorded, averaged over a step's batches.
        optimizer: The name of one of the state's optimizers. Only its gradients are zeroed,
            unscaled, checked and clipped, and only it is stepped. The backward pass still adds to
            any other gradient that the loss reaches.
        clip_norm: Clip the gradients to this norm, and record `grad_norm`. Infinity only records.
        autocast: A dtype such as `torch.bfloat16` for the forward pass.
        scaler: A `GradScaler`. It is saved in checkpoints. Unless the optimizer is fused, it waits
            for the device once a step. If several steps have a scaler each and are not always
            called in the same order, put the scalers in `state.extras`, which saves them by name.
            If overflows take its scale below 2**-40, the step raises `FloatingPointError`.
        after_backward: `after_backward(state)` is called once a step on the unscaled gradients,
            before `skip_nonfinite` checks them and before clipping. It may change them in place.
        before_update: `before_update(state)` is called between clipping and the update. What either
            function returns is dropped, so record values with `emit`.
        device: The device to move each batch to first, without waiting for the copy.
        batch_size: Weigh each batch by `batch_size(batch)`, such as its number of tokens. A step
            then has the gradient and the loss of one large batch, over all ranks, and log rows
            weigh their steps likewise. By default, a batch weighs as many samples as its
            `DataLoader` has collated, within each rank. Without a loader, the batches of a step
            weigh by the length that all their tensors have, or else alike.
        skip_nonfinite: Make no update when the loss or a gradient is not finite on any rank, and
            leave the model, its buffers and the optimizer as they were. It records `skipped` (0 or
            1), and keeps the bad values out of the metrics and rows. It waits for the device once a
            step. The 100th skipped step in a row raises `FloatingPointError`.
        sync_each_batch: Under `accumulate`, reduce the gradients after every batch. FSDP2 then
            keeps them sharded, which saves memory and costs more traffic. A DDP with
            `static_graph`, or a plain module of several wrapped parts, always does so.

    Examples:
        >>> model = torch.nn.Linear(1, 1)
        >>> state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> step = backprop(lambda model, x: model(x).square().mean(), clip_norm=1.0)
        >>> sorted(fh.fit(state, [torch.ones(4, 1)], step).metrics)
        ['grad_norm', 'loss']
    """
    arguments.function("loss_fn", loss_fn, "model, batch")
    if optimizer is not None and not isinstance(optimizer, str):
        raise TypeError(
            f"optimizer must be the name of an optimizer of the state, got {describe(optimizer)}"
        )
    _check_callback("after_backward", after_backward)
    _check_callback("before_update", before_update)
    arguments.function("batch_size", batch_size, "batch", optional=True)
    if clip_norm is not None and clip_norm != float("inf"):
        clip_norm = arguments.positive("clip_norm", clip_norm)
    if autocast is not None and not isinstance(autocast, torch.dtype):
        raise TypeError(f"autocast must be a dtype such as torch.bfloat16, got {autocast!r}")
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, got {scaler!r}")
    return _Backprop(
        loss_fn=loss_fn,
        optimizer_name=optimizer,
        clip_norm=clip_norm,
        autocast=autocast,
        scaler=scaler,
        after_backward=after_backward,
        before_update=before_update,
        device=device,
        batch_size=batch_size,
        skip_nonfinite=bool(skip_nonfinite),
        sync_each_batch=bool(sync_each_batch),
    ).step


def _check_callback(name: str, callback: Any) -> None:
    arguments.function(name, callback, "state", optional=True)
    if isinstance(callback, HookSpec) and callback.kind == "hook":
        raise TypeError(
            f"{name} must be a function of (state), got the hook {callback!r}; give hooks to fit"
        )


def _run_callback(name: str, callback: Callable[[State], object], state: State) -> None:
    result = callback(state)
    if isinstance(result, tuple) and result:  # It may be written as a hook is: `state, False`.
        result = result[0]
    if isinstance(result, State) and result is not state:
        raise TypeError(
            f"{name} returned a new state, but only hooks can change the state. "
            "To record a value, call emit(name, value)"
        )


@attrs.define(eq=False)
class _Backprop:
    loss_fn: Callable[[Any, Any], Any]
    optimizer_name: str | None
    clip_norm: float | None
    autocast: torch.dtype | None
    scaler: torch.amp.GradScaler | None
    after_backward: Callable[[State], object] | None
    before_update: Callable[[State], object] | None
    device: Device | None
    batch_size: Callable[[Any], Any] | None
    skip_nonfinite: bool
    sync_each_batch: bool
    # These serve only for errors, so a resume need not restore them.
    checked_modes: list[bool] | None = None  # Each model's `training`, at the last check.
    skipped_in_a_row: int = 0
    scaled_steps: int = 0

    def step(self, state: State, batch: Any) -> dict[str, Any]:
        scope = scope_of(state)  # The user's loop may have several runs open.
        # On autograd's own thread for a device, `emit` in a backward hook would find no run.
        with torch.autograd.set_multithreading_enabled(False):
            if scope is None:
                return self._step(state, batch)
            try:
                return call_within(scope, self._step, state, batch)
            except BaseException as error:
                note_if_training(scope, error)
                raise

    def _step(self, state: State, batch: Any) -> dict[str, Any]:
        optimizers = self._optimizers(state)
        self._prepare(state, batch)  # After a resume, this can leave gradients behind.
        for optimizer in optimizers:
            optimizer.zero_grad()  # First, so that hooks can read the gradients afterwards.
        saved_buffers = _save_buffers(state) if self.skip_nonfinite else []

        values = self._compute_gradients(state, batch)
        try:
            self._update(state, optimizers, values, saved_buffers)
        except BaseException:
            if self.scaler is not None:  # It would take the next gradients for unscaled ones.
                self.scaler.update(self.scaler.get_scale())
            raise
        torch.clear_autocast_cache()  # An outer autocast would go on with the old weights.
        return values

    def _update(
        self,
        state: State,
        optimizers: Collection[Any],
        values: dict[str, Any],
        saved_buffers: list[_SavedBuffer],
    ) -> None:
        """All that follows the backward pass. It adds its own metrics to `values`."""
        if self.scaler is not None:
            self._check_scale(self.scaler)
            # A scaler refuses an optimizer without gradients, as when its layers are all frozen.
            optimizers = [optimizer for optimizer in optimizers if _has_gradients(optimizer)]
            self._unscale_if_needed(self.scaler, optimizers)

        if self.after_backward is not None:
            _run_callback("after_backward", self.after_backward, state)

        if self.skip_nonfinite:
            is_finite = _is_finite_on_all_ranks(values["loss"], optimizers)
            values["skipped"] = 0 if is_finite else 1
            if not is_finite:
                self._skip(state, optimizers, values["loss"], saved_buffers)
                return
            self.skipped_in_a_row = 0

        if self.clip_norm is not None:
            parameters = _parameters_in_model_order(state, self._optimizers(state))
            values["grad_norm"] = parallel.clip_grad_norm(parameters, self.clip_norm)
        if self.scaler is not None:  # The gradients overflow whenever it tries too large a scale.
            norm = BatchTotal(values.get("grad_norm"), finite_only=True)
            _step_values().add_backprop_result(values, {"grad_norm": norm})
        if self.before_update:
            _run_callback("before_update", self.before_update, state)
        with tensors.without_autocast():
            self._step_optimizers(optimizers)

    def _optimizers(self, state: State) -> Collection[Any]:
        """The optimizers that this step updates."""
        optimizers = by_name(state.optimizer)
        if not optimizers:
            raise ValueError("backprop needs an optimizer, got none: State(model, optimizer)")
        if self.optimizer_name is None:
            return optimizers.values()
        if self.optimizer_name not in optimizers:
            names = [name for name in optimizers if name]
            raise ValueError(
                f"optimizer must name one of the state's optimizers {names}, got "
                f"{self.optimizer_name!r}; they are named by State(model, {{name: optimizer}})"
            )
        return [optimizers[self.optimizer_name]]

    def _prepare(self, state: State, batch: Any) -> None:
        scope = Scope.current()
        is_first_step = scope is not None and state.step == scope.first_step
        modes = [getattr(model, "training", True) for model in by_name(state.model).values()]
        if is_first_step or modes != self.checked_modes:
            _refuse_eval_mode(state, self._optimizers(state))
            self.checked_modes = modes
        if is_first_step and isinstance(batch, Group) and not self.batch_size:
            refuse_token_labels(batch[0])
        if self.autocast is not None:
            shared(Steps).compute_dtypes.add(self.autocast)
        if scope is not None and self.scaler is not None:
            is_saved = self.scaler in scope.state.extras.values()
            if not is_saved:  # A resume needs its scale.
                scope.keep(scope.claim_numbered(SCALER_EXTRA), self.scaler)
        has_just_resumed = is_first_step and state.step > 0
        # DDP's buckets decide the order of a sum over ranks. With two ranks, that changes no bits.
        if has_just_resumed and ranks.world().size > 2:
            self._rebuild_ddp_buckets(state, _as_batches(batch))

    def _rebuild_ddp_buckets(self, state: State, batches: list[Any]) -> None:
        """After a resume, bring the new DDP to the gradient buckets that the old one had.

        DDP regroups its gradients after its first backward passes, which changes the order of the
        sums over ranks. So those passes are run here, and buffers, extras and random generators are
        put back. The caller must zero the gradients that they leave.
        """
        from fnhooks.extras import stateful

        models = by_name(state.model).values()
        passes_needed = max(map(parallel.passes_to_rebuild_buckets, models), default=0)
        passes_before_resume = state.step * len(batches)
        for _ in range(min(passes_needed, passes_before_resume)):
            saved_buffers = _save_buffers(state)
            with rng.preserved(), stateful.preserved(state.extras), collecting():
                self._forward_backward(state, batches[0])
            _restore_buffers(saved_buffers)

    def _compute_gradients(self, state: State, batch: Any) -> dict[str, Any]:
        """Run the forward and backward passes of the step, and return its metrics."""
        batches = _as_batches(batch)
        sample_counts, full_size = _sample_counts(batches)
        is_ordinary = not isinstance(batch, Group) and sample_counts[0] == full_size
        if is_ordinary and not self.batch_size:
            return self._forward_backward(state, batch)
        values, totals = accumulate_gradients(
            batches,
            sample_counts,
            models_to_sync_once=() if self.sync_each_batch else by_name(state.model).values(),
            backward=functools.partial(self._forward_backward, state),
            batch_size=self.batch_size,
            # A full step has the weight 1, so that equal sizes change no bit of a row.
            weight=sum(sample_counts) / full_size,
            rank_sizes=self._rank_sizes_from_fetch(),
        )
        _step_values().add_backprop_result(values, totals)
        return values

    def _rank_sizes_from_fetch(self) -> list[float] | None:
        """Each rank's size of this step, if the fetch has brought them. Asks for the next ones."""
        feed = feed_of(Scope.current())
        # Under a step of the user's, the batch may have been changed since its fetch.
        is_fed_directly = feed is not None and spec_of(feed.train_step).call == self.step
        if feed is None or self.batch_size is None or not is_fed_directly:
            return None
        return feed.totals_by_rank("batch_size", functools.partial(size_of, self.batch_size))

    def _forward_backward(
        self, state: State, batch: Any, batch_count: int = 1, loss_factor: float | None = None
    ) -> dict[str, Any]:
        """Add the gradient of one of the step's batches, and return that batch's metrics."""
        batch = to_device_async(batch, self.device)
        if self.autocast is None:
            result = self.loss_fn(state.model, batch)
        else:
            with torch.autocast(self._autocast_device_type(state), self.autocast):
                result = self.loss_fn(state.model, batch)

        values: dict[str, Any] = dict(result) if isinstance(result, Mapping) else {"loss": result}
        loss = values.get("loss")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError(
                "loss_fn must return a one-element tensor, or a mapping with one under 'loss', "
                f"got {describe(result)}"
            )

        values = dict(parallel.with_gathered_weights_copied(values, state.model))

        if loss_factor is not None:
            loss = metrics.widened(loss) * loss_factor
        elif batch_count > 1:
            loss = loss / batch_count
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        with tensors.without_autocast():
            torch.autograd.backward(loss)
        return values

    def _autocast_device_type(self, state: State) -> str:
        """Where the forward pass computes, though some parameters may be offloaded to the CPU."""
        if self.device is not None:
            return torch.device(self.device).type
        for parameter in _parameters(by_name(state.optimizer).values()):
            if hasattr(parameter, "device_mesh"):
                return str(parameter.device_mesh.device_type)
            if not parameter.is_cpu:
                return parameter.device.type
        return "cpu"

    def _unscale_if_needed(self, scaler: torch.amp.GradScaler, optimizers: Iterable[Any]) -> None:
        """If nothing reads the gradients before the update, `scaler.step` unscales them itself."""
        has_callback = self.after_backward is not None or self.before_update is not None
        if self.clip_norm is not None or has_callback or self.skip_nonfinite:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)

    def _step_optimizers(self, optimizers: Collection[Any]) -> None:
        if self.scaler is None:
            for optimizer in optimizers:
                optimizer.step()
        elif optimizers:
            for optimizer in optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()

    def _skip(
        self,
        state: State,
        optimizers: Collection[Any],
        loss: torch.Tensor,
        saved_buffers: list[_SavedBuffer],
    ) -> None:
        """Undo what the forward and backward passes have done, and mark the step's metrics."""
        is_scaling = self.scaler is not None and self.scaler.is_enabled()
        is_scaler_overflow = is_scaling and bool(loss.isfinite())
        if not is_scaler_overflow:  # An overflow is how a scaler finds its scale.
            warn_once(
                "skipped",
                f"step {state.step + 1} was skipped, since its loss or a gradient is not finite. "
                "Later skipped steps give no warning, and are recorded in the metric `skipped`",
            )
        may_need_lower_scale = self.scaler is not None and self.scaler.get_scale() > 1
        if not may_need_lower_scale:
            self.skipped_in_a_row += 1
        if self.scaler is not None and optimizers:
            self.scaler.update()
        for optimizer in optimizers:
            optimizer.zero_grad()
        _restore_buffers(saved_buffers)
        if self.skipped_in_a_row >= _SKIPS_UNTIL_ERROR:
            self.skipped_in_a_row = 0
            raise _not_training(f"skip_nonfinite has skipped {_SKIPS_UNTIL_ERROR} steps in a row")

        _step_values().skipped = True
        # Skipping cannot mend a model that has diverged, so its NaN loss is recorded after all,
        # for `on_spike` and `fail_on_nan` to see.
        _step_values().has_diverged = _has_diverged(state)

    def _check_scale(self, scaler: torch.amp.GradScaler) -> None:
        self.scaled_steps += 1
        is_due = self.scaled_steps % _STEPS_BETWEEN_SCALE_CHECKS == 0
        if is_due and scaler.get_scale() < _LOWEST_SCALE:
            raise _not_training("the scaler has skipped so many updates that its scale is near 0")


def _not_training(reason: str) -> FloatingPointError:
    return FloatingPointError(
        f"{reason}, so the model is not being trained. "
        "torch.autograd.detect_anomaly() finds the operation whose gradient is not finite"
    )


def _step_values() -> StepValues:
    """Where to note how the current step's metrics count in a log's row.

    Outside a run's step, this is a new object that nobody reads.
    """
    scope = Scope.current()
    if scope is not None and scope.training:
        return step_values(scope)
    return StepValues()


def _sample_counts(batches: list[Any]) -> tuple[list[int], int]:
    """The number of samples in each of the step's batches, and in a full step."""
    feed = feed_of(Scope.current())
    if feed is not None and len(feed.sizes) == len(batches) and all(feed.sizes):
        return feed.sizes, feed.cursor.full_size * feed.accumulate
    if len(batches) == 1:
        return [1], 1
    counts = counts_by_length(batches)
    return counts, sum(counts)


def _as_batches(batch: Any) -> list[Any]:
    return batch if isinstance(batch, Group) else [batch]


def _parameters(optimizers: Iterable[Any]) -> Iterator[torch.Tensor]:
    for optimizer in optimizers:
        yield from optim.parameters(optimizer)


def _has_gradients(optimizer: Any) -> bool:
    return any(parameter.grad is not None for parameter in optim.parameters(optimizer))


def _parameters_in_model_order(state: State, optimizers: Iterable[Any]) -> list[torch.Tensor]:
    """What the optimizers update, in the model's order, on which the bits of a norm depend."""
    remaining = {id(parameter): parameter for parameter in _parameters(optimizers)}
    ordered = []
    for model in modules_by_name(state.model).values():
        for parameter in model.parameters():
            if id(parameter) in remaining:
                ordered.append(remaining.pop(id(parameter)))
    return ordered + list(remaining.values())


# Skipping a step.


def _is_finite_on_all_ranks(loss: torch.Tensor, optimizers: Iterable[Any]) -> bool:
    """Whether the loss and every gradient are finite on all ranks."""
    checked = [loss]
    for parameter in _parameters(optimizers):
        if parameter.grad is not None:
            checked.append(parameter.grad)
    answers = ranks.gather(tensors.all_finite_and_read(checked, loss), "whether to skip the step")
    is_finite = all(finite for finite, _ in answers)
    losses = [value for _, value in answers if value is not None]
    if is_finite and len(losses) == len(answers):  # This spares `on_spike` a read and an exchange.
        mean = metrics.mean_of_ranks(losses)
        _step_values().checked_loss = metrics.CheckedLoss(loss, tensors.version(loss), mean)
    return is_finite


def _has_diverged(state: State) -> bool:
    """Whether a step was skipped because of the model, and not because of its batch."""
    from fnhooks.training import finiteness

    # A skipped step records no NaN loss, so this counts from the last loss that was recorded.
    skipped_in_a_row = state.step + 1 - state.recorded_at.get("loss", 0)
    return not finiteness.is_finite(state) or skipped_in_a_row >= _SKIPS_UNTIL_DIVERGED


class _SavedBuffer(NamedTuple):
    module: nn.Module
    name: str
    buffer: torch.Tensor
    value: torch.Tensor  # A copy of what the buffer held.


def _save_buffers(state: State) -> list[_SavedBuffer]:
    """Copy the buffers of all the state's models."""
    saved = []
    for model in modules_by_name(state.model).values():
        for module, name, buffer in naming.buffers_with_modules(model):
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                saved.append(_SavedBuffer(module, name, buffer, buffer.detach().clone()))
    return saved


def _restore_buffers(saved_buffers: list[_SavedBuffer]) -> None:
    for saved in saved_buffers:
        # An expanded buffer refuses to be written to, so it cannot have changed either.
        with contextlib.suppress(RuntimeError):
            saved.buffer.detach().copy_(saved.value)
        setattr(saved.module, saved.name, saved.buffer)  # The module may have replaced it.


# Refusing a model that is left in eval mode, as `from_pretrained` leaves it.


def _refuse_eval_mode(state: State, optimizers: Iterable[Any]) -> None:
    """A model that these optimizers do not train, such as a teacher, may be in any mode."""
    trained = {parameter for parameter in _parameters(optimizers) if parameter.requires_grad}
    for model in modules_by_name(state.model).values():
        modules = list(_without_wrappers(model).modules())
        if any(module.training for module in modules) or trained.isdisjoint(model.parameters()):
            continue
        if any(map(_depends_on_mode, modules)):
            raise ValueError(
                f"the whole {type(modules[0]).__name__} is in eval mode, which turns off its "
                "dropout and running statistics; call model.train(). To train without them on "
                "purpose, call model.train() and then eval() on those layers"
            )


def _without_wrappers(model: nn.Module) -> nn.Module:
    """A wrapper, such as DDP, is made in training mode, whatever the mode of its one child."""
    children = list(model.children())
    is_wrapper = len(children) == 1 and any(True for _ in children[0].children())
    return _without_wrappers(children[0]) if is_wrapper else model


def _depends_on_mode(module: nn.Module) -> bool:
    # Attention and recurrent layers keep their dropout as a number.
    rates = [value for name, value in vars(module).items() if "dropout" in name]
    if "Dropout" in type(module).__name__:
        rates.append(getattr(module, "p", 0.0))
    has_dropout = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return has_dropout or bool(getattr(module, "track_running_stats", False))
