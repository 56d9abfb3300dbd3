"""Save and load the objects in `State(extras=...)`.

An extra is one of three things:

- an object with `state_dict` and `load_state_dict`, such as a scheduler or a `GradScaler`;
- a random number generator of torch, NumPy or `random`;
- a `SimpleNamespace`, whose attributes are plain data or further extras.

`namespaces.py` has the rule by which the objects in a namespace come back.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from toolz import dissoc, get_in, valfilter, valmap
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from fnhooks.engine import kinds
from fnhooks.engine.kinds import has_state_dict, is_generator, is_optimizer
from fnhooks.extras import namespaces
from fnhooks.extras.namespace_loading import NamespaceLoader, can_fill_tensor, try_fill
from fnhooks.extras.namespaces import Notes, Origins, is_namespace
from fnhooks.extras.object_parts import KeyPath
from fnhooks.wrappers import optim, rng


class LoadsInPlace:
    """Marks an extra of ours whose `load_state_dict` copies into its existing tensors."""


class OptionalExtra:
    """Marks an extra of ours that older checkpoints lack. It may start afresh with no warning."""


def is_generator_or_namespace(value: Any) -> bool:
    """Whether `value` is one of the two kinds of extra that need no `state_dict`."""
    return is_generator(value) or is_namespace(value)


def state_of(extra: Any) -> Any:
    """What to save for an extra. Like a `state_dict`, the result may share memory with it."""
    if is_generator(extra):
        return rng.get_state(extra)
    return namespaces.plain_values(extra) if is_namespace(extra) else extra.state_dict()


def states_of(extras: Mapping[str, Any], get_state: Callable[[Any], Any]) -> dict[str, Any]:
    """The state of each extra. One that is past the limit on nesting is refused by its name."""
    states: dict[str, Any] = valmap(get_state, extras)
    spaces = valfilter(is_namespace, extras)  # `plain_values` has checked these.
    kinds.check_nesting(dissoc(states, *spaces), "extras")
    return states


def load(extra: Any, saved: Any) -> None:
    """Load what `state_of` has returned. A namespace that has notes needs a `NamespaceLoader`."""
    if is_generator(extra):
        rng.set_state(extra, saved)
    elif is_namespace(extra):
        _load_namespace(extra, saved)
    else:
        extra.load_state_dict(saved)


def _load_namespace(namespace: SimpleNamespace, saved: dict[str, Any]) -> None:
    """Without notes, each attribute is filled in place if it can be."""
    attributes = vars(namespace)
    loaded_ids = set()
    for name, saved_value in saved.items():
        live = attributes.get(name)
        if is_generator_or_namespace(live) or has_state_dict(live):
            load(live, saved_value)
        # Two attributes that began as one object may have parted since. The first keeps it.
        elif id(live) in loaded_ids or not _try_load_in_place(live, saved_value):
            attributes[name] = saved_value
        loaded_ids.add(id(live))


def _try_load_in_place(live: Any, saved: Any) -> bool:
    is_tensor = isinstance(live, torch.Tensor)
    are_alike = can_copy_into(live, saved) if is_tensor else type(live) is type(saved)
    return are_alike and try_fill(live, saved)


def can_copy_into(live: Any, saved: Any) -> bool:
    """Whether `live` is a dense, contiguous tensor with the dtype and the shape of `saved`."""
    return can_fill_tensor(live, saved) and bool(live.is_contiguous())


def keys_loaded_in_place(extra: Any, saved: Any) -> list[str]:
    """The keys of `saved` that `load` will copy into the extra's existing tensors on a device."""
    if not isinstance(extra, LoadsInPlace) or not saved:
        return []
    items = state_of(extra).items()
    return [key for key, live in items if can_copy_into(live, saved.get(key)) and not live.is_cpu]


def paths_loaded_in_place(origins: Origins, notes: Notes, saved: Any) -> Iterator[KeyPath]:
    """The paths in the saved extras of the tensors that a `NamespaceLoader` copies into others."""
    for path, origin_path in notes.kept.items():
        origin = origins.at(origin_path)
        if can_fill_tensor(origin, get_in(path, saved)) and not origin.is_cpu:
            yield path


@contextlib.contextmanager
def preserved(extras: Mapping[str, Any]) -> Iterator[None]:
    """Undo what forward and backward passes in the block do to the extras."""
    spaces = valfilter(is_namespace, extras)
    origins = Origins()
    origins.add(spaces)
    loader = NamespaceLoader(origins, origins.notes_on(spaces))
    # Hold the objects, so that the very same ones come back.
    held = namespaces.walk_extras(spaces)
    before = deep_copy(states_of(extras, _state_that_a_pass_may_change))
    yield
    for name, extra in extras.items():
        if name in spaces:
            loader.load(name, extra, before[name])
        elif kinds.are_same(before[name], _state_that_a_pass_may_change(extra)):
            continue
        elif isinstance(extra, nn.Module):
            extra.load_state_dict(before[name], strict=False)
        else:
            load(extra, before[name])
    held.clear()


def _state_that_a_pass_may_change(extra: Any) -> Any:
    """None for what only an update or a fetch changes. A module's parameters are left out too."""
    if isinstance(extra, LoadsInPlace | DataLoader) or is_optimizer(extra):
        return None
    if not isinstance(extra, nn.Module):
        return state_of(extra)
    state = extra.state_dict()
    for name, _ in extra.named_parameters(remove_duplicate=False):
        state.pop(name, None)
    return state


def deep_copy(state: Any) -> Any:
    """Like `copy.deepcopy`, but it also copies tensors with an autograd graph, detached."""
    memo = {}  # `deepcopy` takes what is in here as copied already.
    for part in kinds.parts(state):
        if isinstance(part, torch.Tensor):
            memo[id(part)] = part.detach().clone()
        elif kinds.is_flat(part):
            memo[id(part)] = copy.copy(part)
    return copy.deepcopy(state, memo)


def state_to_save(value: Any) -> Any:
    """What to save for an optimizer, a scheduler or another extra. All ranks must call it."""
    if hasattr(value, "param_groups"):
        optimizer = optim.bare_optimizer(value)
        if optim.is_zero_redundancy(optimizer):
            optimizer.consolidate_state_dict()  # This gathers all the shards on rank 0.
            return value.state_dict() if optimizer.rank == 0 else {}
        with optim.without_orphans(optimizer):
            return state_of(value)
    state = state_of(value)
    if isinstance(optim.bare_scheduler(value), LRScheduler):
        kinds.check_nesting(state, type(value).__name__)
        return _without_functions(state)
    return state


def _without_functions(state: Any) -> Any:
    """In some versions of torch, a scheduler's state holds a method. The script makes that anew."""
    if type(state) is dict:
        return {
            key: _without_functions(value)
            for key, value in state.items()
            if not inspect.isroutine(value)
        }
    if type(state) is list:
        return [_without_functions(item) for item in state]
    return state


# Of an extra whose state is copied at the start of each pass in case the data uses it. One that the
# data is seen to use is copied whatever its size.
_MAX_EXTRA_BYTES = 2**21
_NOTES_KEY = "fnhooks:namespaces"  # Among the copied extras.


class UsedExtras:
    """The extras that the data uses. A replay of an epoch begins with them as they were then.

    The two sets of ids are those that `DataParts` has under these names.
    """

    def __init__(
        self, extras: Mapping[str, Any], used_ids: set[int], ids_in_use: set[int], is_saved: bool
    ) -> None:
        self._ids_in_use = ids_in_use

        def may_use(extra: Any) -> bool:
            if id(extra) in used_ids and not isinstance(extra, nn.Module | DataLoader):
                return True
            if namespaces.is_namespace(extra) and not is_saved:
                return self._is_seen_to_use(extra)
            # The search may miss a use, so an extra that is a generator or a namespace counts too.
            return is_generator_or_namespace(extra)

        self._extras: dict[str, Any] = valfilter(may_use, extras)
        self.generators = [extra for extra in self._extras.values() if is_generator(extra)]
        self.origins = namespaces.Origins()  # A run that saves puts its own here.
        if not is_saved:
            self.origins.add(self._extras)

    def _is_seen_to_use(self, extra: Any) -> bool:
        held = [value for _, value in namespaces.walk_extras({"": extra})]
        return not self._ids_in_use.isdisjoint(map(id, [extra, *held]))

    def copy(self, include_large: bool = True) -> dict[str, Any]:
        """A copy of the state of each extra that the data uses, or that is small and it may use."""
        states = states_of(self._extras, state_of)
        copies = {}
        for name, state in states.items():
            if any(map(nn.parameter.is_lazy, kinds.parts(state))):
                continue  # A lazy module has nothing to copy before its first forward pass.
            is_small = kinds.estimate_bytes(state, _MAX_EXTRA_BYTES) <= _MAX_EXTRA_BYTES
            if is_small or (include_large and self._is_seen_to_use(self._extras[name])):
                copies[name] = deep_copy(state)
            else:
                del self._extras[name]
        notes = self.origins.notes_on(self._extras)
        if notes.kinds:
            copies[_NOTES_KEY] = notes._asdict()
        return copies

    def load(self, states: dict[str, Any]) -> None:
        stored = states.get(_NOTES_KEY)
        notes = namespaces.Notes(**stored) if stored else namespaces.Notes({}, {}, {}, {})
        loader = NamespaceLoader(self.origins, notes, fills_new_objects=True)
        for name, extra in self._extras.items():
            if name not in states:
                continue
            state = deep_copy(states[name])
            if namespaces.is_namespace(extra) and (name,) in notes.kinds:
                loader.load(name, extra, state)
            else:
                load(extra, state)
