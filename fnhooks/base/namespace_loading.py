"""Loading the namespaces among the extras by the notes that `namespaces.py` describes.

For each path, several objects are in play:

    saved     the plain value from the file
    live      what is at that path now
    origin    what the saved object was as the run began, if the script has kept it since
    target    the object to fill in place, usually the origin. Without one, a new object is made
"""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Collection, Mapping, MutableMapping, MutableSequence
from types import SimpleNamespace
from typing import Any

import attrs
import torch
from torch import nn

from fnhooks.base import namespaces, nested, rng
from fnhooks.base.kinds import has_state_dict, is_generator
from fnhooks.base.namespaces import KeyPath, Notes, Origins, is_array


@attrs.define
class NamespaceLoader:
    """One load of any number of namespaces, which may share objects."""

    origins: Origins
    notes: Notes
    untouched_ids: Collection[int] = ()  # The objects that are to stay as they are.
    # Whether to fill new objects too, since the data has just made them and may still hold them.
    fills_new_objects: bool = False
    _results_by_path: dict[KeyPath, Any] = attrs.Factory(dict)
    _filled_by_id: dict[int, Any] = attrs.Factory(dict)
    _results_by_origin_path: dict[KeyPath, Any] = attrs.Factory(dict)

    def load(self, name: str, namespace: Any, saved: dict[str, Any]) -> None:
        self._filled_by_id[id(namespace)] = namespace
        self._results_by_origin_path[(name,)] = namespace
        self._load_namespace(namespace, saved, (name,), namespace)

    def _restored(self, saved: Any, path: KeyPath, live: Any) -> Any:
        """The object that belongs at `path`, where `live` is now."""
        if id(live) in self.untouched_ids and _is_mutable(live):
            return live
        origin_path = self.notes.kept.get(path)
        if origin_path in self._results_by_origin_path:
            return self._results_by_origin_path[origin_path]
        first_path = self.notes.aliases.get(path)
        if first_path in self._results_by_path:
            return self._results_by_path[first_path]

        target = self._target(saved, path, live)
        if target is not None and id(target) in self.untouched_ids:
            return target
        self._filled_by_id[id(target)] = target
        result = self._load_value(target, saved, path, live)
        self._results_by_path[path] = result
        if origin_path:
            self._results_by_origin_path[origin_path] = result
        return result

    def _target(self, saved: Any, path: KeyPath, live: Any) -> Any:
        """The object to fill in place, or None."""
        target = self.origins.at(self.notes.kept.get(path))
        if target is None and self.fills_new_objects and not self.origins.path_of(live):
            # A tensor may be a constant of the script's, so it stays only if it is right already.
            is_numeric = isinstance(live, torch.Tensor) or is_array(live)
            if _is_mutable(live) and (not is_numeric or nested.are_same(live, saved)):
                target = live
        return None if id(target) in self._filled_by_id else target

    def _load_value(self, target: Any, saved: Any, path: KeyPath, live: Any) -> Any:
        kind, *details = self.notes.kinds.get(path, ("plain",))
        if kind == "generator":
            generator = target if is_generator(target) else _new_generator(saved, *details)
            rng.set_state(generator, saved)
            return generator
        if kind == "object":
            return self._load_object(target, saved, path, live)
        is_subclass = kind == "subclass" or "subclass" in details
        if target is None and is_subclass:
            target = copy.copy(self.origins.at(path))
        if kind == "namespace":
            namespace = target if namespaces.is_namespace(target) else SimpleNamespace()
            self._load_namespace(namespace, saved, path, live)
            return namespace
        value = namespaces.with_items(saved, self._restored_items(saved, path, live))
        if target is not None and _try_fill(target, value):
            return target
        return _as_kind(value, kind, details)

    def _restored_items(self, saved: Any, path: KeyPath, live: Any) -> dict[Any, Any]:
        """The items of a saved container that are to be other objects than they are in it."""
        if not isinstance(saved, dict | list | tuple | deque):
            return {}
        live_items = dict(namespaces.children(live))
        changed = {}
        items = saved.items() if isinstance(saved, dict) else enumerate(saved)
        for key, item in items:
            item_path = (*path, key)
            is_noted = item_path in self.notes.kinds or item_path in self.notes.kept
            if is_noted or type(item) not in namespaces.ATOMS:
                restored = self._restored(item, item_path, live_items.get(key))
                if restored is not item:
                    changed[key] = restored
        return changed

    def _load_namespace(self, namespace: Any, saved: Any, path: KeyPath, live: Any) -> None:
        values = saved | self._restored_items(saved, path, live)
        attributes = vars(namespace)
        # An attribute that the script has gained since the save keeps the value that it was given.
        given = set(self.origins.attribute_names(namespace))
        given.difference_update(self.notes.deleted.get(path, ()))
        for name in attributes.keys() - values.keys() - given:
            del attributes[name]
        attributes.update(values)

    def _load_object(self, target: Any, saved: Any, path: KeyPath, live: Any) -> Any:
        """We cannot build an object that has a `state_dict`, so we copy one that exists."""
        if not has_state_dict(target):
            target = live if has_state_dict(live) else self.origins.at(path)
            if not has_state_dict(target):  # The script no longer makes it.
                return live
            if self.origins.path_of(target) and self._may_copy(target):
                target = copy.deepcopy(target)
        target.load_state_dict(saved)
        return target

    def _may_copy(self, instance: Any) -> bool:
        """A copy would part a scheduler from its optimizer, or a new optimizer from its module."""
        if hasattr(instance, "optimizer") or hasattr(instance, "param_groups"):
            return False
        return not self._an_optimizer_was_replaced()

    def _an_optimizer_was_replaced(self) -> bool:
        replaced_paths = self.notes.kinds.keys() - self.notes.kept.keys()
        return any(hasattr(self.origins.at(path), "param_groups") for path in replaced_paths)


def _is_mutable(value: Any) -> bool:
    return type(value) not in namespaces.ATOMS and not isinstance(value, tuple)


def _new_generator(state: Any, library: str, device_type: str = "cpu") -> Any:
    if library == "torch":
        return torch.Generator(device_type)
    if library == "random":
        return random.Random()
    import numpy

    bit_generator = getattr(numpy.random, state["bit_generator"])()
    return getattr(numpy.random, library)(bit_generator)


def _as_kind(value: Any, kind: str, details: list[str]) -> Any:
    if kind == "parameter":
        return nn.Parameter(value, requires_grad=details == ["trained"])
    if kind == "trained":
        return value.requires_grad_()
    if kind == "scalar":
        import numpy

        return numpy.dtype(details[0]).type(value)
    return value


def can_fill_tensor(live: Any, saved: Any) -> bool:
    if not isinstance(live, torch.Tensor) or not isinstance(saved, torch.Tensor):
        return False
    if not live.layout == saved.layout == torch.strided:
        return False
    is_expanded = 0 in live.stride() and not live.is_contiguous()
    return live.dtype == saved.dtype and live.shape == saved.shape and not is_expanded


def _try_fill(live: Any, saved: Any) -> bool:
    """Give `live` the contents of `saved`. Returns False if they do not fit."""
    if can_fill_tensor(live, saved):
        live.detach().copy_(saved)
    elif is_array(live) and is_array(saved):
        if not (live.flags.writeable and live.shape == saved.shape and live.dtype == saved.dtype):
            return nested.are_same(live, saved)
        live[...] = saved
    elif isinstance(live, dict | set | list | deque | bytearray):
        return _try_refill(live, saved)
    else:  # It may be read-only, as a config is.
        return nested.are_same(live, saved) or _try_refill(live, saved)
    return True


def _try_refill(live: Any, saved: Any) -> bool:
    are_mappings = isinstance(live, MutableMapping) and isinstance(saved, Mapping)
    are_sets = isinstance(live, set) and isinstance(saved, set)
    are_sequences = isinstance(live, MutableSequence) and isinstance(saved, MutableSequence)
    if not (are_mappings or are_sets or are_sequences):
        return False
    live.clear()
    if are_sequences:
        live.extend(saved)
    else:
        live.update(saved)
    return True
