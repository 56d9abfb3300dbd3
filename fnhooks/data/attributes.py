"""The attributes that have changed on some objects, so that a resume can change them again.

A resumed script builds its sampler anew, and the count of passes in this one would begin again:

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(self.size, generator=seeded(self.passes)).tolist())

So a checkpoint holds each attribute that has changed since `fit` began, if it is a number, a flag,
a text or a random generator. Of a model's modules, it also holds tensors and plain data. Of the
data, it holds orders, weights and a sampler's plain data, but never what may be a sample.
"""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils.data import Sampler

from fnhooks.engine import kinds
from fnhooks.wrappers import naming, rng, tensors, workers

# By an object's path and an attribute's name: how the value is stored, and what is stored.
Changes: TypeAlias = dict[str, dict[str, tuple[str, Any]]]

_NUMBERS = (int, float)
_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, dict, set, deque)
_SUMMARY_ITEMS = 256  # A change in a longer container is noticed by its length or by these items.
_STATE_DICT = ""  # In place of an attribute's name, for an object that says itself what to save.
_MISSING = object()
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training"}


class _Initial(NamedTuple):
    """An attribute as the run began."""

    value: Any
    summary: Any
    contents: Any  # A list's items or a generator's state, which may change in place.


_NEW = _Initial(_MISSING, _MISSING, None)


class Attributes:
    """Watches the attributes of some objects, which are given by their paths.

    Args:
        holders: The objects.
        of_data: Whether they are parts of the data. If not, they are modules.
        earlier: What watched them in an earlier call of `fit`. Changes then count from its start.
    """

    def __init__(
        self, holders: Mapping[str, Any], *, of_data: bool, earlier: Attributes | None = None
    ) -> None:
        self._holders = holders
        self._of_data = of_data
        self._initial: dict[str, dict[str, _Initial]] = {}
        self.continues_earlier = False  # Whether `earlier` has watched any of these objects.
        for path, holder in holders.items():
            if earlier is not None and earlier._holders.get(path) is holder:
                self._initial[path] = earlier._initial[path]
                self.continues_earlier = True
            else:
                values = self._values(holder)
                self._initial[path] = {name: _initial(value) for name, value in values.items()}

    def _values(self, holder: Any) -> dict[str, Any]:
        if not self._of_data:
            return _values_of_module(holder)
        if kinds.has_state_dict(type(holder)) and not isinstance(holder, torch.nn.Module):
            return {_STATE_DICT: holder.state_dict()}
        values = vars(holder).items()
        return {name: value for name, value in values if not _is_left_out(name, value)}

    def _changed_values(self, path: str) -> Iterator[tuple[str, Any, _Initial]]:
        for name, value in self._values(self._holders[path]).items():
            initial = self._initial[path].get(name, _NEW)
            if self._of_data and value is initial.value and kinds.is_generator(value):
                continue  # A position has the generators that the data has had from the start.
            if name == _STATE_DICT or _summary(value) != initial.summary:
                yield name, value, initial

    def changed(self) -> Changes:
        """A copy of what has changed and can be stored."""
        changes: Changes = {}
        for path, holder in self._holders.items():
            stored = {}
            has_new_handle = False
            for name, value, initial in self._changed_values(path):
                if entry := self._stored(holder, name, value, initial):
                    stored[name] = entry
                elif initial.value is None or initial is _NEW:
                    has_new_handle |= self._of_data or not _is_collection(value)
            if has_new_handle:
                # `self.is_open = True` must not come back without the file that was opened.
                stored = {name: entry for name, entry in stored.items() if entry[0] != "flag"}
            if stored:
                changes[path] = stored
        return changes

    def _stored(
        self, holder: Any, name: str, value: Any, initial: _Initial
    ) -> tuple[str, Any] | None:
        if name == _STATE_DICT:
            return "state_dict", copy.deepcopy(value)
        if kinds.is_generator(value):
            return "generator", (rng.kind_of(value), rng.get_state(value))
        if _is_number(value) or (name == "training" and not self._of_data):
            return "value", value
        if type(value) in _SCALARS:
            was_text = isinstance(initial.value, str) and bool(initial.value)
            may_be_a_sample = self._of_data and isinstance(value, str) and not was_text
            return None if may_be_a_sample else ("flag", value)
        if not self._of_data:
            from fnhooks.extras import stateful  # Only a run that saves gets here.

            # A cached table must come back together with the number that tells its length.
            return ("value", stateful.deep_copy(value)) if kinds.survives_saving(value) else None
        if order := _order_among(value, initial.contents):
            return "order", torch.tensor(order, device="cpu")
        if kinds.survives_saving(value) and _holds_no_sample(holder, value, initial):
            return "value", copy.deepcopy(value)
        return None

    def restore(self, changes: Changes) -> None:
        """Make the attributes what they were when `changed` returned this."""
        for path, holder in self._holders.items():
            saved = changes.get(path, {})
            for name, value, initial in list(self._changed_values(path)):
                if name not in saved:
                    _reset(holder, name, value, initial)
        self.apply(changes)

    def apply(self, changes: Changes) -> None:
        """Set the attributes that `changes` has, and leave the others as they are."""
        for path, holder in self._holders.items():
            for name, (form, stored) in changes.get(path, {}).items():
                _restore(holder, name, form, stored, self._initial[path].get(name, _NEW))

    def unsaved(self) -> dict[tuple[str, str], Any]:
        """A summary of each container or tensor that has changed, and that `changed` leaves out."""
        found = {}
        for path, holder in self._holders.items():
            for name, value, initial in self._changed_values(path):
                if _is_collection(value) and not self._stored(holder, name, value, initial):
                    found[path, name] = _summary(value)
        return found

    def carried(self) -> dict[tuple[str, str], Any]:
        """The part of `unsaved` that a next pass may depend on, such as a buffer of samples.

        That leaves out a map-style dataset's cache, and a wrapper's latest batch.
        """
        return {
            (path, name): summary
            for (path, name), summary in self.unsaved().items()
            if hasattr(self._holders[path], "__iter__")
            and _is_collection(self._initial[path].get(name, _NEW).value)
        }

    def iterators(self) -> list[Any]:
        """The iterators that the objects hold. Only a replay can bring one back."""
        items = [item for holder in self._holders.values() for item in vars(holder).items()]
        return [
            value for name, value in items if is_iterator(value) and not _is_left_out(name, value)
        ]


def _is_left_out(name: str, value: Any) -> bool:
    """An open file, or the iterator of a loader's persistent workers, which begins anew."""
    return issubclass(type(value), io.IOBase) or workers.is_loaders_iterator(name, value)


def is_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


def _initial(value: Any) -> _Initial:
    contents = None
    if type(value) is list:
        contents = list(value)
    elif kinds.is_generator(value):
        contents = rng.get_state(value)
    return _Initial(value, _summary(value), contents)


def _is_number(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_of_numpy = numpy is not None and issubclass(type(value), numpy.integer | numpy.floating)
    return is_of_numpy or type(value) in _NUMBERS


def _values_of_module(module: torch.nn.Module) -> dict[str, Any]:
    """Its own attributes, and the buffers that its `state_dict` leaves out."""
    values = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
    if not isinstance(module, torch.jit.ScriptModule):
        values |= naming.unsaved_buffers(module)
    return values


def _is_collection(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS) or kinds.is_array(value)


def summaries(values: Collection[Any]) -> list[Any]:
    return [_summary(value) for value in values if not kinds.is_generator(value)]


def _summary(value: Any, depth: int = 2) -> Any:
    """Something cheap that changes, within one process, if the value is replaced or changed."""
    if type(value) in _SCALARS or _is_number(value):
        return repr(value) if value != value else (type(value), value)
    if kinds.is_generator(value):
        return rng.plain_state(value)
    if issubclass(type(value), torch.Tensor) and not (value.is_cpu or value.is_inference()):
        return id(value), tensors.version(value)
    if kinds.is_array(value):
        return id(value), tensors.quick_checksum(value)
    if issubclass(type(value), _CONTAINERS) and depth:
        items = value if isinstance(value, list | tuple) else _items(value)
        width = _SUMMARY_ITEMS if depth == 2 else 8
        some = items[:: len(items) // width + 1]
        return len(value), [_summary(item, depth - 1) for item in some]
    return id(value)


def _items(container: Any) -> list[Any]:
    items = container.values() if isinstance(container, dict) else container
    return list(itertools.islice(items, _SUMMARY_ITEMS))


def _order_among(value: Any, initial_items: Any) -> list[int] | None:
    """Where each item of a shuffled list stood at first. None for any other value."""
    if type(value) is not list or type(initial_items) is not list:
        return None
    places = {id(item): place for place, item in enumerate(initial_items)}
    with contextlib.suppress(KeyError):
        return [places[id(item)] for item in value]
    return None


def _holds_no_sample(holder: Any, value: Any, initial: _Initial) -> bool:
    """A sampler deals in indices. Elsewhere, whole numbers are taken for indices or counts.

    A list of fractions that keeps its length is taken for a setting, such as a mixture's weights.
    """
    if isinstance(holder, Sampler):
        return True
    is_as_long = type(value) in (list, tuple, dict) and type(initial.value) is type(value)
    is_as_long = is_as_long and len(value) == initial.summary[0]
    if isinstance(value, dict):
        value = list(value.values())
    items = value.tolist() if kinds.is_array(value) else value
    if not isinstance(items, list | tuple):
        return _is_number(items)
    if not all(type(item) is int for item in items):
        return is_as_long and all(map(_is_number, items))
    # An iterable's numbers may be tokens that are left over, unless they are an order.
    return not hasattr(holder, "__iter__") or sorted(items) == list(range(len(items)))


def _reset(holder: Any, name: str, value: Any, initial: _Initial) -> None:
    """Undo a change, as far as that is safe."""
    if kinds.is_generator(value) and value is initial.value:
        rng.set_state(value, initial.contents)
    elif _order_among(value, initial.contents):
        value[:] = initial.contents
    elif _is_number(value) or kinds.is_generator(value):
        vars(holder)[name] = initial.value
        if initial is _NEW:  # The class may have a default.
            del vars(holder)[name]


def _restore(holder: Any, name: str, form: str, stored: Any, initial: _Initial) -> None:
    live = vars(holder).get(name)
    if form == "state_dict":
        holder.load_state_dict(copy.deepcopy(stored))
    elif form == "generator":
        kind, state = stored
        if not kinds.is_generator(live):
            live = vars(holder)[name] = rng.new_generator(state, *kind)
        rng.set_state(live, state)
    elif form == "order":
        # The script may have been given other data since.
        if type(live) is list and int(stored.max()) < len(initial.contents or ()):
            live[:] = [initial.contents[place] for place in stored.tolist()]
    elif isinstance(holder, torch.nn.Module) and name in naming.buffers(holder):
        naming.buffers(holder)[name] = copy.deepcopy(stored)
    elif type(live) is list and type(stored) is list:
        live[:] = copy.deepcopy(stored)  # In place, since a pass that is under way may hold it.
    else:
        vars(holder)[name] = copy.deepcopy(stored)
