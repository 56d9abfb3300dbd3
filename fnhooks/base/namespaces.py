"""Saving a `SimpleNamespace` among the extras, and noting how it is to come back.

One rule serves every depth. An object that the script has kept since the run began is filled in
place, since the script may have another name for it. One that the script has replaced is replaced,
since it may still need the first. `Origins` remembers the objects that the run began with, and a
save stores `Notes` beside the plain values. `namespace_loading.py` reads them.

A path begins with the extra's name: `("tracker", "stats", "mean")` is `tracker.stats["mean"]`.

To support another class of value, give it a plain form in `plain_values` and a kind in `_kind_of`,
and rebuild it in `NamespaceLoader._load_value`. What has no plain form is refused at the save, by
`storage/encoding.py`.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from fnhooks.base import rng
from fnhooks.base.kinds import has_state_dict, is_generator

KeyPath: TypeAlias = tuple[Any, ...]

ATOMS = {type(None), bool, int, float, complex, str, bytes}
_REBUILDABLE_TYPES = {list, deque, dict, OrderedDict, Counter, defaultdict, set, bytearray}


class Notes(NamedTuple):
    """What the plain values do not tell, by path. A file stores it as a dict of these fields.

    The kinds are:

        ("parameter", "trained" or "frozen")    ("trained",), for a tensor that requires grad
        ("generator", library, ...)             ("scalar", NumPy's dtype)
        ("object",), which has a state_dict     ("subclass",) of a container
        ("namespace",)                          ("namespace", "subclass")
    """

    kept: dict[KeyPath, KeyPath]  # Where the object was as the run began.
    aliases: dict[KeyPath, KeyPath]  # The first path that leads to the same new object.
    kinds: dict[KeyPath, tuple[str, ...]]  # What the value was, where its plain form hides that.
    deleted: dict[KeyPath, list[str]]  # The attributes that a namespace has lost since it began.


def is_namespace(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) and not has_state_dict(value)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _is_numpy_scalar(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and items of a namespace or a container, except for plain numbers and text."""
    if has_state_dict(value):
        return ()
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, SimpleNamespace):
        items = vars(value).items()
    elif isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple | deque) and not ATOMS.issuperset(map(type, value)):
        items = enumerate(value)
    else:
        return ()
    return [(key, item) for key, item in items if type(item) not in ATOMS]


def walk(value: Any, path: KeyPath, parents: tuple[int, ...] = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `value` and each object in it, with its path."""
    yield path, value
    if id(value) not in parents:
        for key, child in children(value):
            yield from walk(child, (*path, key), (*parents, id(value)))


def _walk_extras(extras: Mapping[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    for name, extra in extras.items():
        if is_namespace(extra):
            yield from walk(extra, (name,))


def plain_values(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """`value` with each namespace in it as a dict, and each generator or object as its state."""
    if is_generator(value):
        return rng.get_state(value)
    if has_state_dict(value):
        return value.state_dict()
    if id(value) in parents:  # It holds itself, which the save is going to refuse.
        return value
    changed = {}
    for key, child in children(value):
        plain = plain_values(child, (*parents, id(value)))
        if plain is not child:
            changed[key] = plain
    if isinstance(value, SimpleNamespace):
        return vars(value) | changed
    return with_items(value, changed)


def with_items(container: Any, changed: Mapping[Any, Any]) -> Any:
    """The container, or a copy of it if any items are to be changed."""
    if not changed:
        return container
    if isinstance(container, tuple):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        return getattr(type(container), "_make", tuple)(items)
    result = copy.copy(container)
    for key, item in changed.items():
        result[key] = item
    return result


class Origins:
    """The objects that the namespaces among the extras held as the run began."""

    def __init__(self) -> None:
        self._references: dict[KeyPath, Any] = {}
        self._paths_by_id: dict[int, KeyPath] = {}
        self._attribute_names: dict[int, list[str]] = {}  # By the id of each namespace.

    def add(self, extras: Mapping[str, Any]) -> None:
        for path, value in _walk_extras(extras):
            self._add(path, value)

    def add_new_objects(self, extras: Mapping[str, Any]) -> None:
        """Add what has a `state_dict` and is new, after code that a resume repeats has made it."""
        for path, value in _walk_extras(extras):
            if has_state_dict(value) and self.path_of(value) is None:
                self._add(path, value)

    def _add(self, path: KeyPath, value: Any) -> None:
        if isinstance(value, tuple) or _is_numpy_scalar(value):
            return
        # A tensor that the script lets go of must not stay in memory for our sake.
        may_be_large = isinstance(value, torch.Tensor) or is_array(value)
        self._references[path] = weakref.ref(value) if may_be_large else value
        if self.path_of(value) is None:
            self._paths_by_id[id(value)] = path
        if is_namespace(value):
            self._attribute_names[id(value)] = list(vars(value))

    def at(self, path: KeyPath | None) -> Any:
        """The object that was at this path, or None."""
        reference = self._references.get(path or ())
        return reference() if isinstance(reference, weakref.ref) else reference

    def path_of(self, value: Any) -> KeyPath | None:
        path = self._paths_by_id.get(id(value))
        return path if self.at(path) is value else None

    def attribute_names(self, namespace: Any) -> list[str]:
        return self._attribute_names.get(id(namespace), [])

    def notes_on(self, extras: Mapping[str, Any]) -> Notes:
        notes = Notes({}, {}, {}, {})
        first_paths: dict[int, KeyPath] = {}
        for path, value in _walk_extras(extras):
            if kind := _kind_of(value):
                notes.kinds[path] = kind
            if origin := self.path_of(value):
                notes.kept[path] = origin
            elif not isinstance(value, tuple) and not _is_numpy_scalar(value):
                first_path = first_paths.setdefault(id(value), path)
                if first_path != path:
                    notes.aliases[path] = first_path
            lost = [name for name in self.attribute_names(value) if name not in vars(value)]
            if lost:
                notes.deleted[path] = lost
        return notes

    def check_can_come_back(self, extras: Mapping[str, Any]) -> None:
        """Raise `TypeError` for a new object of a class that a resume could not make."""
        for path, value in _walk_extras(extras):
            if not _needs_existing_instance(value) or self.path_of(value):
                continue
            if type(self.at(path)) is not type(value):
                where = "extras" + "".join(f"[{key!r}]" for key in path)
                raise TypeError(
                    f"cannot save {where}: a resume could not make a {type(value).__name__}, and "
                    "there was none to load into when the run began. Put one there before fit, or "
                    "use plain data"
                )


def _needs_existing_instance(value: Any) -> bool:
    """Whether the value is saved as plain data, from which its class cannot be built again."""
    if has_state_dict(value):
        return True
    if type(value) in _REBUILDABLE_TYPES or type(value) is SimpleNamespace:
        return False
    if is_array(value):
        return type(value) is not sys.modules["numpy"].ndarray
    return isinstance(value, SimpleNamespace | Mapping | MutableSequence | set)


def _kind_of(value: Any) -> tuple[str, ...]:
    if isinstance(value, torch.Tensor):
        if isinstance(value, nn.Parameter):
            return ("parameter", "trained" if value.requires_grad else "frozen")
        return ("trained",) if value.requires_grad and value.is_leaf else ()
    if is_generator(value):
        return ("generator", *_generator_kind(value))
    if has_state_dict(value):
        return ("object",)
    if isinstance(value, SimpleNamespace):
        return ("namespace",) if type(value) is SimpleNamespace else ("namespace", "subclass")
    if _is_numpy_scalar(value):
        return ("scalar", value.dtype.str)
    return ("subclass",) if _needs_existing_instance(value) else ()


def _generator_kind(generator: Any) -> tuple[str, ...]:
    if isinstance(generator, torch.Generator):
        return ("torch", generator.device.type)
    if hasattr(generator, "getstate"):
        return ("random",)
    return ("Generator",) if hasattr(generator, "bit_generator") else ("RandomState",)
