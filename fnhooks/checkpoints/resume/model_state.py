"""What training changes in a model, and no `state_dict` holds.

    "modules"          each module's changed attributes, such as a counter or `training`
    "requires_grad"    of each parameter that has been frozen or unfrozen
    "gradients"        those that are waiting for an update

Only changes since the run began are saved, so an edit of the script applies to all the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from toolz import dissoc, valmap
from torch import nn

from fnhooks.checkpoints.storage import shards
from fnhooks.data.attributes import Attributes
from fnhooks.engine.kinds import by_name, has_state_dict, is_optimizer, modules_by_name
from fnhooks.engine.scope import Scope
from fnhooks.extras.namespaces import walk_extras
from fnhooks.state import LOOP_WAS_LEFT, State
from fnhooks.wrappers import naming, optim, parallel, tensors

_USED_VERSION = "_fnhooks_used_version"  # On a gradient: its version when an optimizer used it.


class ModelState:
    """One for each run that saves or resumes."""

    def __init__(self) -> None:
        self._attributes = Attributes({}, of_data=False)
        self._first_requires_grad: dict[str, bool] = {}
        self.may_have_waiting_gradients = True

    def start(self, scope: Scope) -> None:
        """Call it before anything is loaded."""
        self.watch(scope.state)
        for optimizer in _torch_optimizers(_holders(scope.state)):
            scope.close_last(optimizer.register_step_post_hook(_mark_gradients_as_used))

    def watch(self, state: State) -> None:
        """Note how the modules and parameters begin that have not been seen so far."""
        holders = _holders(state)
        self._attributes = Attributes(_modules(holders), of_data=False, earlier=self._attributes)
        for path, parameter in _parameters(holders).items():
            self._first_requires_grad.setdefault(path, parameter.requires_grad)

    def entries(self, state: State) -> dict[str, Any]:
        """Its part of a checkpoint."""
        self.watch(state)
        holders = _holders(state)
        modules = self._attributes.changed()
        if state.stop_reason == LOOP_WAS_LEFT:  # The code after the loop may have called `eval()`.
            modules = valmap(lambda changes: dissoc(changes, "training"), modules)
        return {
            "modules": modules,
            "requires_grad": {
                path: parameter.requires_grad
                for path, parameter in _parameters(holders).items()
                if parameter.requires_grad != self._first_requires_grad[path]
            },
            "gradients": {path: one.grad.detach() for path, one in self._waiting(holders).items()},
        }

    def restore_attributes(self, state: State, saved: dict[str, Any]) -> None:
        """Call it before the weights are loaded, so that a `state_dict` has the last word."""
        self.watch(state)
        self._attributes.apply(saved["modules"])

    def restore_gradients(self, state: State, saved: dict[str, Any]) -> None:
        """Call it after the weights are loaded, which gives a lazy parameter its shape."""
        parameters = _parameters(_holders(state))
        gradients = shards.read_and_place(saved["gradients"], like=parameters)
        for path, parameter in parameters.items():
            if path in saved["requires_grad"]:
                parameter.requires_grad = saved["requires_grad"][path]
            if path in gradients:
                parameter.grad = gradients[path].to(parameter.device, parameter.dtype, copy=True)

    def drop_waiting_gradients(self, state: State) -> None:
        """After a roll-back, they belong to weights that are gone, and may be the reason for it."""
        for parameter in self._waiting(_holders(state)).values():
            parameter.grad = None

    def _waiting(self, holders: dict[str, Any]) -> dict[str, Any]:
        if not self.may_have_waiting_gradients:
            return {}
        trained = {id(one) for each in _torch_optimizers(holders) for one in optim.parameters(each)}
        return {
            path: parameter
            for path, parameter in _parameters(holders).items()
            if id(parameter) in trained and _is_waiting(parameter.grad)
        }


def _mark_gradients_as_used(optimizer: Any, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    for parameter in optim.parameters(optimizer):
        if (gradient := parameter.grad) is not None:
            setattr(gradient, _USED_VERSION, tensors.version(gradient))


def _is_waiting(gradient: Any) -> bool:
    if gradient is None or getattr(gradient, _USED_VERSION, None) == tensors.version(gradient):
        return False
    # `zero_grad(set_to_none=False)` leaves zeros. All ranks must decide alike for a sharded one.
    return tensors.is_sharded(gradient) or gradient.is_sparse or bool(gradient.any())


def _holders(state: State) -> dict[str, Any]:
    holders = {f"model/{name}": model for name, model in modules_by_name(state.model).items()}
    holders |= {f"optimizer/{name}": one for name, one in by_name(state.optimizer).items()}
    holders |= {f"extras/{name}": extra for name, extra in state.extras.items()}
    for keys, value in walk_extras(state.extras):
        if has_state_dict(value) or is_optimizer(value):
            holders["/".join(map(str, ("extras", *keys)))] = value
    return holders


def _torch_optimizers(holders: dict[str, Any]) -> list[torch.optim.Optimizer]:
    bare = [optim.bare_optimizer(one) for one in holders.values() if is_optimizer(one)]
    return [one for one in bare if optim.takes_step_hooks(one)]


def modules_of(state: State) -> dict[str, nn.Module]:
    """Each module of the models and extras once, by a path that does not depend on wrappers."""
    return _modules(_holders(state))


def _modules(holders: dict[str, Any]) -> dict[str, nn.Module]:
    found: dict[int, tuple[str, nn.Module]] = {}
    for name, holder in holders.items():
        if isinstance(holder, nn.Module) and not parallel.uses_fsdp1(holder):
            for path, module in _without_wrappers(name, holder):
                found.setdefault(id(module), (path, module))
    return dict(found.values())


def _without_wrappers(path: str, root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in root.named_modules():
        wraps_a_child = any(child in naming.WRAPPED for child, _ in module.named_children())
        if not (wraps_a_child or isinstance(module, parallel.DATA_PARALLEL)):
            parts = naming.plain_name(root, name).split(".")
            yield (
                ".".join([path, *(part for part in parts if part not in ("", *naming.WRAPPED))]),
                module,
            )


def _parameters(holders: dict[str, Any]) -> dict[str, Any]:
    """Each parameter once. One that no module holds goes by its place in its optimizer."""
    found: dict[int, tuple[str, Any]] = {}
    for path, module in _modules(holders).items():
        for name, parameter in module.named_parameters(recurse=False):
            found.setdefault(id(parameter), (f"{path}.{name}", parameter))
    for path, holder in holders.items():
        for index, parameter in enumerate(optim.parameters(holder)):
            found.setdefault(id(parameter), (f"{path}.{index}", parameter))
    return dict(found.values())
