"""Whether all that training needs is finite: parameters, optimizer moments and running statistics.

Weights with NaN in them are never saved, and a run that saves does not end well with them. But not
every infinity is a fault, since an attention mask is full of `-inf` on purpose. So only these are
tested: the optimizers' moments, and the trained parameters and the buffers that began finite.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import torch
from toolz import concat
from torch import nn

from fnhooks.engine import notes, ranks
from fnhooks.engine.kinds import by_name, modules_by_name
from fnhooks.engine.scope import Scope, shared, warn_once
from fnhooks.state import State, has_ended
from fnhooks.wrappers import naming, optim, tensors

# The owner and the key, such as ("encoder", "fc.weight") or ("optimizer", "3.exp_avg"). The owner
# of a single model's tensors is "". Checkpoints store these, so they are plain tuples.
TensorName: TypeAlias = tuple[str, str]


@attrs.define
class Health:
    """What the hooks of one run know about weights that are not finite."""

    may_heal: bool = False  # Whether the run has a `roll_back`.
    masks: set[TensorName] = attrs.Factory(set)  # The parameters that began with `-inf` in them.


def guard(scope: Scope) -> None:
    """Keep the run from ending well with weights that are not finite. Call it while opening."""
    parameters = trained_parameters(scope.state)
    if scope.state.step == 0:
        masks = [name for name in _non_finite_among(parameters) if _is_mask(parameters[name])]
        scope.shared(Health).masks.update(masks)

    def note_buffers(state: State, *_: object) -> None:
        note_finite_buffers(scope.notes, state)

    def start(state: State) -> None:
        if state.step == 0:
            note_buffers(state)
            scope.on_step(note_buffers, once=True)

    def check(state: State) -> None:
        may_save(scope, state)

    scope.on_start(start)
    scope.on_stop(lambda state: scope.defer(check, last=True))


def may_save(scope: Scope, state: State) -> bool:
    """True if all is finite, and False if a `roll_back` may yet heal the run. Otherwise it raises.

    All ranks must call it, and all get the same outcome.
    """
    parameters = trained_parameters(state)
    buffers = _buffers(state)
    statistics = scope.notes.get(notes.FINITE_BUFFERS, ())
    tested = parameters | {name: buffers[name] for name in statistics if name in buffers}
    by_rank = ranks.gather(_faults(tested | _moments(state)), "whether the weights are finite")
    faults = [name for rank_faults in by_rank for name in rank_faults]
    if not faults:
        return True
    problem = f"{' '.join(faults[0]).strip()} is not finite at step {state.step}"
    if has_ended(state) or not scope.shared(Health).may_heal:
        raise FloatingPointError(
            f"{problem}, so these weights are not saved; earlier files stay. Check the data and "
            "the learning rate, or use backprop(skip_nonfinite=True) and on_spike()(roll_back(...))"
        )
    shows_in_the_loss = any(name in parameters for name in faults)
    if not shows_in_the_loss:
        warn_once(Health, f"{problem}, so nothing is saved until roll_back has healed the run")
    return False


def is_finite(state: State) -> bool:
    """Whether the trained parameters are finite on every rank. All ranks must call it."""
    finite_here = not _faults(trained_parameters(state))
    return all(ranks.gather(finite_here, "whether the weights are finite"))


def trained_parameters(state: State) -> dict[TensorName, Any]:
    """A parameter that is frozen or in no optimizer is left out, as it may be a mask of `-inf`."""
    trainable = {
        (model_name, key): parameter
        for model_name, model in modules_by_name(state.model).items()
        for key, parameter in naming.named_parameters(model)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    optimized_ids = {
        id(parameter)
        for optimizer in by_name(state.optimizer).values()
        for parameter in optim.parameters(optimizer)
    }
    optimized = {name: value for name, value in trainable.items() if id(value) in optimized_ids}
    return optimized or trainable  # The step may use an optimizer that is not in the state.


def note_finite_buffers(run_notes: dict[str, Any], state: State) -> None:
    """Note which buffers are meant to be finite: all but those that are a mask on some rank.

    All ranks must call it before the first step, and again after it, as it may have filled a mask.
    """
    buffers = _buffers(state)
    were_finite = set(run_notes.get(notes.FINITE_BUFFERS, ()))
    masks = [
        name
        for name in _non_finite_among(buffers)
        if name not in were_finite or _is_mask(buffers[name])
    ]
    all_buffers, all_masks = zip(*ranks.gather((list(buffers), masks), "the masks"), strict=True)
    run_notes[notes.FINITE_BUFFERS] = sorted(set(concat(all_buffers)) - set(concat(all_masks)))


def checkpoint_test(run_notes: dict[str, Any], state: State) -> Callable[[dict[str, Any]], bool]:
    """A function that says whether a checkpoint of this run is finite."""
    parameters = list(trained_parameters(state))
    live_buffers = run_notes.get(notes.FINITE_BUFFERS, [])

    def is_finite_checkpoint(saved: dict[str, Any]) -> bool:
        buffers = saved.get("notes", {}).get(notes.FINITE_BUFFERS, live_buffers)
        weights = saved.get("model") or {}
        stored = {}
        for model_name, key in [*parameters, *buffers]:
            of_model = weights.get(model_name, {}) if model_name else weights
            stored[model_name, key] = of_model.get(key)
        return not saved.get("non_finite") and not _faults(stored)

    return is_finite_checkpoint


def _buffers(state: State) -> dict[TensorName, Any]:
    return {
        (model_name, key): buffer
        for model_name, model in modules_by_name(state.model).items()
        for key, buffer in naming.named_buffers(model)
        if not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()
    }


def _moments(state: State) -> dict[TensorName, Any]:
    moments: dict[TensorName, Any] = {}
    for name, optimizer in by_name(state.optimizer).items():
        by_parameter = getattr(optimizer, "state", {})
        for index, parameter in enumerate(optim.parameters(optimizer)):
            entry = by_parameter.get(parameter)
            if isinstance(entry, dict):
                owner = f"optimizer {name}".strip()
                moments |= {(owner, f"{index}.{key}"): value for key, value in entry.items()}
    return moments


def _faults(values: dict[TensorName, Any]) -> list[TensorName]:
    """The tensors that are not finite, but for parameters that have been masks all along."""
    masks = shared(Health).masks
    names = _non_finite_among({k: v for k, v in values.items() if torch.is_tensor(v)})
    return [name for name in names if not (name in masks and _is_mask(values[name]))]


def _is_mask(tensor: torch.Tensor) -> bool:
    """Whether it has neither NaN nor `+inf`."""
    return bool((tensors.local_shard(tensor) < torch.inf).all())


def _non_finite_among(by_name: dict[TensorName, Any]) -> list[TensorName]:
    floats = {k: v for k, v in by_name.items() if v.is_floating_point() or v.is_complex()}
    if tensors.all_finite(floats.values()):  # The usual case, in one test for all of them.
        return []
    return [name for name, tensor in floats.items() if not tensors.all_finite([tensor])]
