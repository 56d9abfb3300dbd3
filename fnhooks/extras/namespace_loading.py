"""Loading the namespaces among the extras by the notes that `namespaces.py` describes.

For each path, several objects are in play:

    saved     the plain value from the file
    live      what is at that path now
    origin    what the saved object was as the run began, if the script has kept it since
    target    the object to fill in place, usually the origin. Without one, a new object is made
    template  what was at that path as the run began. We cannot build an object that has a
              `state_dict`, so a new one is a copy of the template

Objects with a `state_dict` are loaded last, once they hold the parts that they held at the save.
"""

from __future__ import annotations

import array
import copy
import functools
from collections import deque
from collections.abc import Collection, Mapping, MutableMapping, MutableSequence
from types import SimpleNamespace
from typing import Any

import attrs
import torch
from torch import nn

from fnhooks.engine import kinds
from fnhooks.engine.kinds import ATOMS, has_state_dict, is_array, is_generator, is_optimizer
from fnhooks.extras import namespaces, object_parts
from fnhooks.extras.namespaces import Address, Notes, Origins, is_numpy_array
from fnhooks.extras.object_parts import KeyPath, with_items
from fnhooks.wrappers import rng


@attrs.define
class NamespaceLoader:
    """One load of any number of namespaces, which may share objects."""

    origins: Origins
    notes: Notes
    untouched_ids: Collection[int] = ()  # The objects that are to stay as they are.
    # Whether to fill new objects too, since a replay of the data made them and may hold them.
    fills_new_objects: bool = False
    _results_by_path: dict[KeyPath, Any] = attrs.Factory(dict)
    _filled_by_id: dict[int, Any] = attrs.Factory(dict)
    _results_by_origin_path: dict[KeyPath, Any] = attrs.Factory(dict)
    _holders: dict[KeyPath, Any] = attrs.Factory(dict)  # The objects with a `state_dict`.
    _state_dicts: dict[KeyPath, Any] = attrs.Factory(dict)  # What is to be loaded into them.
    _loaded_paths: set[KeyPath] = attrs.Factory(set)

    def load(self, name: str, namespace: Any, saved: dict[str, Any]) -> None:
        self._filled_by_id[id(namespace)] = namespace
        self._results_by_origin_path[(name,)] = namespace
        self._load_namespace(namespace, saved, (name,), namespace)
        self._finish_holders()

    @functools.cached_property
    def _state_objects(self) -> dict[KeyPath, Any]:
        return self.origins.state_objects()

    @functools.cached_property
    def _state_ids(self) -> set[int]:
        return set(map(id, self._state_objects.values()))

    def _reuse_or_load(self, saved: Any, path: KeyPath, live: Any) -> Any:
        """The object that belongs at `path`, where `live` is now."""
        origin_path = self.notes.kept.get(path)
        first_path = self.notes.aliases.get(path)
        if id(live) in self.untouched_ids and _is_mutable(live):
            result = self._left_as_it_is(live, path)
        elif origin_path in self._results_by_origin_path:
            result = self._results_by_origin_path[origin_path]
        elif first_path in self._results_by_path:
            result = self._results_by_path[first_path]
        else:
            result = self._load_into_target(saved, path, live)
            if origin_path:
                self._results_by_origin_path[origin_path] = result
        self._results_by_path[path] = result
        return result

    def _load_into_target(self, saved: Any, path: KeyPath, live: Any) -> Any:
        target = self._target(saved, path, live)
        if target is not None and self._is_not_to_be_filled(target, path):
            return self._left_as_it_is(target, path)
        self._filled_by_id[id(target)] = target
        return self._load_by_kind(target, saved, path, live)

    def _left_as_it_is(self, value: Any, path: KeyPath) -> Any:
        if has_state_dict(value):  # A scheduler that goes on needs the restored optimizer.
            self._holders[path] = value
        return value

    def _target(self, saved: Any, path: KeyPath, live: Any) -> Any:
        """The object to fill in place, or None."""
        target = self.origins.at(self.notes.kept.get(path))
        if target is None and path in self.notes.shared:
            shared = self._object_at(self.notes.shared[path])
            target = shared if _has_shape_of(shared, saved) else None
        if target is None and self._may_be_held_by_data(saved, live):
            target = live
        return None if id(target) in self._filled_by_id else target

    def _may_be_held_by_data(self, saved: Any, live: Any) -> bool:
        if not (self.fills_new_objects and self._is_new(live)):
            return False
        # A tensor may be a constant of the script's, so it stays only if it is right already.
        return not is_array(live) or kinds.are_same(live, saved)

    def _is_new(self, value: Any) -> bool:
        if not _is_mutable(value) or self.origins.path_of(value):
            return False
        return id(value) not in self._state_ids

    def _is_not_to_be_filled(self, target: Any, path: KeyPath) -> bool:
        """Whether it is to stay untouched, or the state holds it too and sees to its contents.

        A replay loads the namespaces of an earlier step, which must not take the model there.
        """
        if id(target) in self.untouched_ids:
            return True
        root, _, _ = self.notes.shared.get(path, ("", (), ()))
        if root != "state":
            return False
        is_trained = isinstance(target, nn.Module | nn.Parameter) or is_optimizer(target)
        is_kept = path in self.notes.kept
        is_of_current_step = self.notes.step == self.origins.step()
        if is_of_current_step:  # Filling does no harm, but the state has loaded what it trains.
            return is_trained and not is_kept
        # Of another step's values, only those go in that the namespace has kept and none trains.
        return is_trained or not is_kept

    def _object_at(self, address: Address) -> Any:
        """None if the script has no such object, or if it is yet to be restored."""
        root, path, keys = address
        if root == "state":
            holder = self._state_objects.get(path)
        elif root == "kept":
            holder = self._results_by_origin_path.get(path, self.origins.at(path))
        else:
            holder = self._results_by_path.get(path)
        return object_parts.get(holder, keys)

    def _load_by_kind(self, target: Any, saved: Any, path: KeyPath, live: Any) -> Any:
        kind, *details = self.notes.kinds.get(path, ("plain",))
        if kind == "generator":
            generator = target if is_generator(target) else rng.new_generator(saved, *details)
            rng.set_state(generator, saved)
            return generator
        if kind == "object":
            return self._load_object(target, saved, path, live)
        is_subclass = kind == "subclass" or "subclass" in details
        if target is None and is_subclass:
            target = copy.copy(self.origins.template_for(path))
        if kind == "namespace":
            namespace = target if namespaces.is_namespace(target) else SimpleNamespace()
            self._load_namespace(namespace, saved, path, live)
            return namespace
        value = with_items(saved, self._restored_items(saved, path, live))
        if target is not None and try_fill(target, value):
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
            if is_noted or type(item) not in ATOMS:
                restored = self._reuse_or_load(item, item_path, live_items.get(key))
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

    # Objects with a `state_dict`

    def _load_object(self, target: Any, saved: Any, path: KeyPath, live: Any) -> Any:
        if not has_state_dict(target):
            target = self._instance_for_replaced(path, live)
        if target is None:  # The script no longer makes it.
            return live
        self._filled_by_id[id(target)] = target
        self._holders[path] = target
        self._state_dicts[path] = saved
        return target

    def _instance_for_replaced(self, path: KeyPath, live: Any) -> Any:
        """The object into which to load one that the script had made in mid-run, or None."""
        if has_state_dict(live) and self._is_new(live) and id(live) not in self._filled_by_id:
            return live
        template = self.origins.template_for(path)
        if not has_state_dict(template):
            return None
        if self._is_needed_elsewhere(template):
            return self._copy(template, path)
        if is_optimizer(template) or hasattr(template, "optimizer"):
            return template  # A copy of an optimizer loses its hooks and a subclass's attributes.
        try:
            return self._copy(template, path)
        except Exception:  # It may hold a lock, for example.
            return template

    def _is_needed_elsewhere(self, template: Any) -> bool:
        if id(template) in self._state_ids or id(template) in self._filled_by_id:
            return True
        origin_path = self.origins.path_of(template)
        is_linked = any(
            ("kept", origin_path, ()) in links.values() for links in self.notes.links.values()
        )
        return is_linked or origin_path in self.notes.kept.values()

    def _copy(self, template: Any, path: KeyPath) -> Any:
        """A deep copy, except for the parts that are not its own."""
        memo = {}
        for keys, address in self.notes.links.get(path, {}).items():
            old_part = object_parts.get(template, keys)
            new_part = self._object_at(address)
            if _is_mutable(old_part) and new_part is not None:
                memo[id(old_part)] = new_part
        return copy.deepcopy(template, memo)

    def _finish_holders(self) -> None:
        """An object that holds a part of a later namespace is loaded again with that one."""
        relinked_paths = {path for path in self._holders if self._link(path)}
        for path, state_dict in self._state_dicts.items():
            if path in relinked_paths or path not in self._loaded_paths:
                object_parts.set_modes(self._holders[path], self.notes.modes.get(path, {}))
                self._holders[path].load_state_dict(state_dict)
                self._link(path)  # Loading may have put the saved values in place of its parts.
                self._loaded_paths.add(path)

    def _link(self, path: KeyPath) -> bool:
        """Give an object the parts that it shared at the save. Returns whether it lacked any."""
        holder = self._holders[path]
        lacked_any = False
        for keys, address in self.notes.links.get(path, {}).items():
            part = self._object_at(address)
            if part is not None and part is not object_parts.get(holder, keys):
                object_parts.put(holder, keys, part)
                lacked_any = True
        return lacked_any


def _is_mutable(value: Any) -> bool:
    return type(value) not in ATOMS and not isinstance(value, tuple)


def _has_shape_of(live: Any, saved: Any) -> bool:
    """True too for what is no tensor or array."""
    return not is_array(live) or live.shape == getattr(saved, "shape", None)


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
    """`saved` may also be a file's description of a tensor, which has a dtype and a shape."""
    if not isinstance(live, torch.Tensor) or getattr(saved, "dtype", None) != live.dtype:
        return False
    if not live.layout == getattr(saved, "layout", torch.strided) == torch.strided:
        return False
    is_expanded = 0 in live.stride() and not live.is_contiguous()
    return list(live.shape) == list(saved.shape) and not is_expanded


def _was_given_other_data(live: Any, saved: Any) -> bool:
    """Whether a kept tensor had another shape at the save, as after `t.data = torch.cat(...)`."""
    if type(live) not in (torch.Tensor, nn.Parameter) or type(saved) is not torch.Tensor:
        return False
    are_alike = (live.layout, live.dtype, live.device) == (saved.layout, saved.dtype, saved.device)
    return are_alike and live.shape != saved.shape


def try_fill(live: Any, saved: Any) -> bool:
    """Give `live` the contents of `saved`. Returns False if they do not fit."""
    if can_fill_tensor(live, saved):
        live.detach().copy_(saved)
    elif _was_given_other_data(live, saved):
        live.data = saved
    elif is_numpy_array(live) and is_numpy_array(saved):
        if not (live.flags.writeable and live.shape == saved.shape and live.dtype == saved.dtype):
            return kinds.are_same(live, saved)
        live[...] = saved
    elif isinstance(live, dict | set | list | deque | bytearray):
        return _try_refill(live, saved)
    else:  # It may be read-only, as a config is.
        return kinds.are_same(live, saved) or _try_refill(live, saved)
    return True


def _try_refill(live: Any, saved: Any) -> bool:
    are_mappings = isinstance(live, MutableMapping) and isinstance(saved, Mapping)
    are_sets = isinstance(live, set) and isinstance(saved, set)
    are_sequences = isinstance(live, MutableSequence) and isinstance(saved, MutableSequence)
    if not (are_mappings or are_sets or are_sequences):
        return False
    if isinstance(live, array.array):  # It has no `clear` before Python 3.13.
        del live[:]
    else:
        live.clear()
    if are_sequences:
        live.extend(saved)
    else:
        live.update(saved)
    return True
