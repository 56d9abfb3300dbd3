"""What training changes beyond the state's `state_dict`s: it is saved, or the run is refused.

Of the state's models, a checkpoint holds these:

    "modules"          each module's changed attributes, such as a counter or `training`
    "requires_grad"    of each parameter that has been frozen or unfrozen
    "gradients"        those that are waiting for an update
    "accumulated"      the batches that each `Accelerator` has counted towards an update

Only changes since the run began are saved, so an edit of the script applies to all the rest.
"""

from __future__ import annotations

import gc
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from toolz import dissoc, unique, valmap
from torch import nn

from fnhooks.checkpoints.storage import shards
from fnhooks.data.attributes import Attributes
from fnhooks.data.feed import feed_of
from fnhooks.data.object_graph import OPAQUE_TYPES, ObjectGraph
from fnhooks.engine import kinds
from fnhooks.engine.kinds import by_name, has_state_dict, is_optimizer, modules_by_name
from fnhooks.engine.scope import Scope
from fnhooks.extras.namespaces import walk_extras
from fnhooks.state import LOOP_WAS_LEFT, State
from fnhooks.training.step import _Backprop
from fnhooks.wrappers import naming, optim, parallel, rng, tensors

_USED_VERSION = "_fnhooks_used_version"  # On a gradient: its version when an optimizer used it.


class ModelState:
    """One for each run that saves or resumes."""

    def __init__(self) -> None:
        self._attributes = Attributes({}, of_data=False)
        self._first_requires_grad: dict[str, bool] = {}
        self.may_have_waiting_gradients = True
        self._accelerators: list[Any] = []

    def start(self, scope: Scope) -> None:
        """Call it before anything is loaded."""
        holders = _holders(scope.state)
        self._watch(holders)
        self._accelerators = optim.accumulating_accelerators(holders.values())
        for optimizer in _torch_optimizers(holders):
            scope.close_last(optimizer.register_step_post_hook(_mark_gradients_as_used))

    def watch(self, state: State) -> None:
        """Note how the modules and parameters begin that have not been seen so far."""
        self._watch(_holders(state))

    def _watch(self, holders: dict[str, Any]) -> dict[str, Any]:
        """Returns the parameters."""
        self._attributes = Attributes(_modules(holders), of_data=False, earlier=self._attributes)
        parameters = _parameters(holders)
        for path, parameter in parameters.items():
            self._first_requires_grad.setdefault(path, parameter.requires_grad)
        return parameters

    def entries(self, state: State) -> dict[str, Any]:
        """Its part of a checkpoint."""
        holders = _holders(state)
        parameters = self._watch(holders)
        modules = self._attributes.changed()
        if state.stop_reason == LOOP_WAS_LEFT:  # The code after the loop may have called `eval()`.
            modules = valmap(lambda changes: dissoc(changes, "training"), modules)
        return {
            "modules": modules,
            "requires_grad": {
                path: parameter.requires_grad
                for path, parameter in parameters.items()
                if parameter.requires_grad != self._first_requires_grad[path]
            },
            "gradients": {path: one.grad.detach() for path, one in self._waiting(holders).items()},
            "accumulated": [accelerator.step for accelerator in self._accelerators],
        }

    def restore_attributes(self, state: State, saved: dict[str, Any]) -> None:
        """Call it before the weights are loaded, so that a `state_dict` has the last word."""
        self.watch(state)
        self._attributes.apply(saved["modules"])

    def restore_gradients(self, state: State, saved: dict[str, Any]) -> None:
        """Call it after the weights are loaded, which gives a lazy parameter its shape."""
        for accelerator, count in zip(self._accelerators, saved["accumulated"], strict=False):
            accelerator.step = count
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
        gradient = parameter.grad
        if gradient is not None:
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


# Refusing a run whose training changes an object that no checkpoint would hold.
#
# The training step is searched for objects with a `state_dict` and for generators. A scheduler is
# found through its optimizer instead, so also in the user's own loop.

TrainStep = Callable[[State, Any], Any]

_WATCHED_STEPS = 16  # More than one, since a step may update its critic only now and then.


def watched_step(train_step: TrainStep, scope: Scope) -> TrainStep:
    """`train_step`, with a check around its first calls."""
    if isinstance(getattr(train_step, "__self__", None), _Backprop):
        scope.shared(ModelState).may_have_waiting_gradients = False
    saved_ids = _saved_ids(scope)
    suspects = _stateful_objects(train_step, saved_ids)
    if not suspects:
        return train_step
    last_watched = scope.state.step + _WATCHED_STEPS

    def step(state: State, batch: Any) -> Any:
        if state.step >= last_watched:
            return train_step(state, batch)
        before = {path: _fingerprint(value, saved_ids) for path, value in suspects.items()}
        result = train_step(state, batch)
        changed = {
            path: value
            for path, value in suspects.items()
            if _fingerprint(value, saved_ids) != before[path]
        }
        if changed:
            _refuse_objects(scope, changed)
        return result

    return step


def _refuse_objects(scope: Scope, changed: dict[str, Any]) -> None:
    saved_ids = _saved_ids(scope)  # `backprop` adds its scaler to the extras during its first step.
    names = [path.rpartition(".")[2] for path, one in changed.items() if id(one) not in saved_ids]
    if names:
        entries = ", ".join(f'"{name}": {name}' for name in names)
        _refuse(
            scope,
            f"the training step changes {', '.join(names)}, which no checkpoint would hold, so a "
            f"resume would go wrong. Add to the state: State(..., extras={{{entries}}})",
        )


def watch_schedulers(scope: Scope) -> None:
    """Call it after the first step. An earlier run's scheduler does no harm, unless it steps."""
    given = list(kinds.by_name(scope.state.optimizer).values())
    if not given:
        return
    holders = gc.get_referrers(*unique([*given, *map(optim.bare_optimizer, given)], key=id))
    # Python gives either the scheduler, or the dict of its attributes.
    found = [vars(one) if _is_torch_scheduler(one) else one for one in holders]
    schedulers = [
        one for one in found if type(one) is dict and optim.are_attributes_of_a_scheduler(one)
    ]
    saved_ids = _saved_ids(scope)
    counts = [(one, one["last_epoch"]) for one in schedulers if id(one) not in saved_ids]

    def check(state: State, metrics: object) -> None:
        stepped = {id(one) for one, count in counts if one["last_epoch"] != count}
        if stepped and stepped - _saved_ids(scope):
            _refuse(
                scope,
                "a scheduler sets the optimizer's learning rate, but no checkpoint would hold it, "
                "so a resume would begin its schedule again. Add it to the state: "
                'State(..., extras={"scheduler": scheduler})',
            )

    if counts:
        scope.on_step(check)


def _is_torch_scheduler(value: Any) -> bool:
    return issubclass(type(value), torch.optim.lr_scheduler.LRScheduler)


def _refuse(scope: Scope, message: str) -> None:
    """Raise after the hooks of this step, and after the saves that they ask for."""

    def fail(state: State) -> None:
        raise ValueError(message)

    scope.defer(lambda state: scope.defer(fail, last=True), last=True)


def _saved_ids(scope: Scope) -> set[int]:
    """The ids of all that a checkpoint holds, and of the dicts of their attributes."""
    state = scope.state
    modules = [*modules_of(state).values(), *kinds.by_name(state.model).values()]
    roots = [*kinds.by_name(state.optimizer).values(), *state.extras.values()]
    saved = [*modules, *rng.global_generator_objects()]
    for optimizer in kinds.by_name(state.optimizer).values():
        saved += optim.parameters(optimizer)  # Also those that no module of the state holds.
    for root in roots:
        saved += ObjectGraph(skip_iterators=True).walk(root, _may_hold_state).values()
    for module in modules:
        if isinstance(module, nn.Module):
            saved += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            saved += filter(kinds.is_generator, vars(module).values())
    saved += [vars(one) for one in saved if _is_torch_scheduler(one)]
    feed = feed_of(scope)
    return set(map(id, saved)) | (feed.cursor.data_parts.ids_in_use if feed else set())


def _may_hold_state(value: Any) -> bool:
    kind = type(value)
    is_plain = issubclass(kind, (*OPAQUE_TYPES, int, float, logging.Logger))
    return not (is_plain or issubclass(kind, Scope | State))


def _stateful_objects(train_step: TrainStep, saved_ids: set[int]) -> dict[str, Any]:
    """By their paths, the outermost objects with a state that the step refers to."""

    def should_follow(value: Any) -> bool:
        return id(value) not in saved_ids and _may_hold_state(value)

    graph = ObjectGraph(skip_iterators=True)
    reached = graph.walk(train_step, should_follow)
    for path, value in list(reached.items()):
        if inspect.ismethod(value) and isinstance(value.__self__, _Backprop):
            parts = graph.walk(value.__self__, should_follow)
            reached |= {f"{path}.self{inner}": part for inner, part in parts.items()}

    found: dict[str, Any] = {}
    for path, value in unique(reached.items(), key=lambda item: id(item[1])):
        is_submodule = f".{naming.CHILDREN}." in path
        if kinds.is_generator(value) or (kinds.has_state_dict(type(value)) and not is_submodule):
            found[path or "train_step"] = value
    return found


def _persistent_buffers(module: nn.Module) -> list[torch.Tensor]:
    caches = naming.unsaved_buffers(module)
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name not in caches]


def _fingerprint(value: Any, saved_ids: set[int]) -> Any:
    """It reads only a sample of each tensor, and nothing from a device."""
    if kinds.is_generator(value):
        return rng.plain_state(value)
    if isinstance(value, nn.Module):
        # A frozen teacher in training mode updates its statistics, but does not use them.
        parts = [one for one in value.modules() if not hasattr(one, "track_running_stats")]
        buffers = [buffer for part in parts for buffer in _persistent_buffers(part)]
        weights = [one for one in (*value.parameters(), *buffers) if not nn.parameter.is_lazy(one)]
        counters = [one for one in vars(value).values() if type(one) in (int, float)]
        leaves = [*weights, *counters]
    else:
        try:
            leaves = list(kinds.leaves(value.state_dict(), width=256))
        except Exception:  # It may have no state before its first use.
            return None
    return [
        tensors.quick_checksum(leaf) if tensors.is_on_host(leaf) else tensors.version(leaf)
        for leaf in leaves
        if not (isinstance(leaf, torch.Tensor) and (id(leaf) in saved_ids or leaf.is_inference()))
    ]
