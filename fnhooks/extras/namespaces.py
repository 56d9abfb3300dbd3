"""Saving a `SimpleNamespace` among the extras, and noting how it is to come back.

One rule serves every depth. An object that the script has kept since the run began is filled in
place, since the script may have another name for it. One that the script has replaced is replaced,
since it may still need the first. `Origins` remembers the objects that the run began with, and a
save stores `Notes` beside the plain values. `namespace_loading.py` reads them.

Objects that were one at the save are one again after the load. So the notes also give an `Address`
for each value that is a part of a model or the like, and for each such part of a value.

A replacement that has a `state_dict` is loaded into a copy of the first, so it needs the same
class, shapes and settings. Of a user's own list or dict, only the items are saved. NumPy refuses
to `resize` in place an array that the run began with, so a script must replace that.

A path begins with the extra's name: `("tracker", "stats", "mean")` is `tracker.stats["mean"]`.

To support another class of value, give it a plain form in `plain_values` and a kind in `_kind_of`,
and rebuild it in `NamespaceLoader._load_by_kind`. What has no plain form is refused at the save, by
`storage/encoding.py`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
from toolz import valfilter
from torch import nn

from fnhooks.engine.arguments import MAX_DEPTH
from fnhooks.engine.kinds import ATOMS, check_nesting, has_state_dict, is_array, is_generator
from fnhooks.extras import object_parts
from fnhooks.extras.object_parts import KeyPath, Modes, with_items
from fnhooks.wrappers import rng

# `(root, path, keys)` is the part at `keys` of the object at `path`. With the root "state", that is
# a path in `Origins.state_objects`; with "kept", in `Origins`; and with "saved", in the namespaces.
Address: TypeAlias = tuple[str, KeyPath, KeyPath]

# The first key in the path of an object that `once_reached` has made. No extra can have this name.
_ONCE_REACHED_ROOT = None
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
    shared: Mapping[KeyPath, Address] = {}  # For a value that the state or a kept module holds too.
    links: Mapping[KeyPath, dict[KeyPath, Address]] = {}  # The parts of an object that others hold.
    modes: Mapping[KeyPath, Modes] = {}  # Of a new module.
    step: int | None = None


def is_namespace(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) and not has_state_dict(value)


def is_numpy_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _is_numpy_scalar(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


def children(value: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a namespace or a container, except for plain numbers and text."""
    if not isinstance(value, (dict, list, tuple, deque, SimpleNamespace)):
        return []
    held: Any = vars(value) if isinstance(value, SimpleNamespace) else value
    is_dict = isinstance(held, dict)
    if ATOMS.issuperset(map(type, held.values() if is_dict else held)) or has_state_dict(value):
        return []
    items = held.items() if is_dict else enumerate(held)
    return [(key, item) for key, item in items if type(item) not in ATOMS]


def walk_extras(extras: Mapping[str, Any]) -> list[tuple[KeyPath, Any]]:
    """Each namespace and each object in it, depth first, with its path."""
    spaces = valfilter(is_namespace, extras)
    check_once = functools.cache(lambda: check_nesting(spaces, "extras"))
    found = []
    opened_ids = set()

    def visit(path: KeyPath, value: Any) -> None:
        found.append((path, value))
        if items := children(value):
            may_be_past_limits = id(value) in opened_ids or len(path) > MAX_DEPTH
            if may_be_past_limits:  # The check takes as long as the walk.
                check_once()
            opened_ids.add(id(value))
            for key, child in items:
                visit((*path, key), child)

    for name, space in spaces.items():
        visit((name,), space)
    return found


def plain_values(namespace: SimpleNamespace) -> Any:
    """It and each namespace in it as a dict, with each generator or object as its state."""
    changed: dict[KeyPath, dict[Any, Any]] = defaultdict(dict)  # The items, by container's path.
    for path, value in reversed(walk_extras({"": namespace})):
        if _has_state(value):
            plain = rng.get_state(value) if is_generator(value) else value.state_dict()
            check_nesting({path[-1]: plain}, "extras[...]")
        elif isinstance(value, SimpleNamespace):
            plain = vars(value) | changed[path]
        elif path in changed:
            plain = with_items(value, changed[path])
        else:
            continue
        changed[path[:-1]][path[-1]] = plain
    return changed[()][""]


class Origins:
    """The objects that a resumed script has too, before anything is loaded into the namespaces."""

    def __init__(self) -> None:
        # The run sets these two. The objects are its models and so on, with their parts.
        self.state_objects: Callable[[], dict[KeyPath, Any]] = dict
        self.step: Callable[[], int | None] = lambda: None
        self._references: dict[KeyPath, Any] = {}
        self._paths_by_id: dict[int, KeyPath] = {}
        self._attribute_names: dict[KeyPath, list[str]] = {}  # Of each namespace.
        self._settings: dict[KeyPath, dict[str, str]] = {}  # Of each container of a user's class.

    def add(self, extras: Mapping[str, Any]) -> None:
        for path, value in walk_extras(extras):
            self._add(path, value)

    @contextlib.contextmanager
    def adding_new_objects(self, extras: Mapping[str, Any]) -> Iterator[None]:
        """Add what the block puts in the namespaces. It is for code that a resume repeats."""
        # These are held, so that no new object is given one of their ids.
        from_training = {
            id(value): value for _, value in walk_extras(extras) if not self.path_of(value)
        }
        yield
        # Adding an object at a path drops the one that an earlier block had put there. If that one
        # has only moved, the second pass adds it at its new path.
        for _ in range(2):
            for path, value in walk_extras(extras):
                if id(value) not in from_training and not self.path_of(value):
                    self._add((_ONCE_REACHED_ROOT, *path), value)

    def _add(self, path: KeyPath, value: Any) -> None:
        if not _has_identity(value):
            return
        # A tensor that the script lets go of must not stay in memory for our sake.
        self._references[path] = weakref.ref(value) if is_array(value) else value
        if self.path_of(value) is None:
            self._paths_by_id[id(value)] = path
        if is_namespace(value):
            self._attribute_names[path] = list(vars(value))
        elif _is_container_of_own_class(value):
            self._settings[path] = object_parts.settings_of(value)

    def at(self, path: KeyPath | None) -> Any:
        """The object that was at this path, or None."""
        reference = self._references.get(path or ())
        return reference() if isinstance(reference, weakref.ref) else reference

    def path_of(self, value: Any) -> KeyPath | None:
        path = self._paths_by_id.get(id(value))
        return path if self.at(path) is value else None

    def template_path(self, path: KeyPath) -> KeyPath:
        """Where `at` has the object from which a resume makes a new one for this path."""
        later_path = (_ONCE_REACHED_ROOT, *path)
        return later_path if later_path in self._references else path

    def template_for(self, path: KeyPath) -> Any:
        return self.at(self.template_path(path))

    def attribute_names(self, namespace: Any) -> list[str]:
        return self._attribute_names.get(self.path_of(namespace) or (), [])

    def notes_on(self, extras: Mapping[str, Any], for_saving: bool = False) -> Notes:
        """With `for_saving`, a value that a resume would not give back raises `TypeError`."""
        values = dict(walk_extras(extras))
        notes = Notes({}, {}, {}, {}, step=self.step())
        first_paths: dict[int, KeyPath] = {}
        for path, value in values.items():
            if origin := self.path_of(value):
                notes.kept[path] = origin
            elif _has_identity(value):
                first_path = first_paths.setdefault(id(value), path)
                if first_path != path:
                    notes.aliases[path] = first_path
            if kind := _kind_of(value):
                notes.kinds[path] = kind
                lost = [name for name in self.attribute_names(value) if name not in vars(value)]
                if lost:
                    notes.deleted[path] = lost
            if for_saving and isinstance(value, (dict, set, frozenset)) and _has_numpy_keys(value):
                raise _refusal(path, "its NumPy keys would come back as Python's. Use .item()")
        objects = [value for value in values.values() if type(value) not in _REBUILDABLE_TYPES]
        if any(is_array(value) or _has_state(value) for value in objects):
            notes = self._with_addresses(notes, values)  # It looks at the whole model.
        if for_saving:
            for path in notes.kinds:
                self._check_can_come_back(path, values[path], notes)
        return notes

    def _with_addresses(self, notes: Notes, values: dict[KeyPath, Any]) -> Notes:
        addresses = self._addresses(notes, values)
        shared = {}
        links = {}
        modes = {}
        for path, value in values.items():
            if id(value) not in addresses or path in notes.aliases:
                continue
            root, _, keys = addresses[id(value)]
            is_owned_elsewhere = root == "state" or bool(keys)
            if is_owned_elsewhere:
                shared[path] = addresses[id(value)]
            elif has_state_dict(value):
                links[path] = self._links(value, path, addresses)
                if root == "saved" and isinstance(value, nn.Module):
                    modes[path] = object_parts.modes_of(value, skipped=links[path])
        return notes._replace(shared=shared, links=links, modes=modes)

    def _addresses(self, notes: Notes, values: dict[KeyPath, Any]) -> dict[int, Address]:
        """By id, where a resume finds each object: in the state, else kept, else saved."""
        addresses: dict[int, Address] = {}
        for path, value in self.state_objects().items():
            addresses.setdefault(id(value), ("state", path, ()))
        kept = {origin: values[path] for path, origin in notes.kept.items()}
        for root, by_path in (("kept", kept), ("saved", values)):
            for path, value in by_path.items():
                if _has_identity(value):
                    addresses.setdefault(id(value), (root, path, ()))
            for path, module in valfilter(_is_module, by_path).items():
                for keys, part in object_parts.of_module(module):
                    addresses.setdefault(id(part), (root, path, keys))
        return addresses

    def _links(
        self, holder: Any, path: KeyPath, addresses: dict[int, Address]
    ) -> dict[KeyPath, Address]:
        """By their keys, the addresses of the holder's parts that are not its own."""
        own_root, own_path, _ = addresses[id(holder)]
        template = self.template_for(path) if own_root == "saved" else None

        def address_of(keys: KeyPath, part: Any) -> Address | None:
            address = addresses.get(id(part))
            if address and address[:2] != (own_root, own_path):
                return address
            if origin := self.path_of(part):
                return ("kept", origin, ())
            if _has_identity(part) and part is object_parts.get(template, keys):
                return ("kept", self.template_path(path), keys)
            return None

        return object_parts.find(holder, address_of)

    def _check_can_come_back(self, path: KeyPath, value: Any, notes: Notes) -> None:
        if not _needs_existing_instance(value) or path in notes.shared or path in notes.aliases:
            return
        check_nesting({path[-1]: value}, "extras[...]")  # The walk opens no `UserDict`.
        first_path = notes.kept.get(path) or self.template_path(path)
        first = self.at(first_path)
        name = type(value).__name__
        if type(first) is not type(value):
            raise _refusal(
                path,
                f"a resume could not make a {name}, and there was none to load into when the run "
                "began. Put one there before fit, or use plain data",
            )
        lost = []
        if first_path in self._settings:
            lost = object_parts.changed_settings(self._settings[first_path], value)
        elif first is not value and has_state_dict(value):
            lost = object_parts.lost_in_loading(first, value)
        if lost:
            raise _refusal(
                path,
                f"a resume would load this {name} into the one that the run began with, and lose "
                f"its {', '.join(lost)}. Put that in a state_dict, or make the object under "
                "once_reached, which a resume repeats",
            )


def _refusal(path: KeyPath, reason: str) -> TypeError:
    keys = "".join(f"[{key!r}]" for key in path)
    return TypeError(f"cannot save extras{keys}: {reason}")


def _has_numpy_keys(keys: Iterable[Any]) -> bool:
    if ATOMS.issuperset(map(type, keys)):
        return False
    return any(
        _has_numpy_keys(key) if isinstance(key, tuple) else _is_numpy_scalar(key) for key in keys
    )


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _has_state(value: Any) -> bool:
    return type(value) not in _REBUILDABLE_TYPES and (has_state_dict(value) or is_generator(value))


def _is_container_of_own_class(value: Any) -> bool:
    is_plain = type(value) in _REBUILDABLE_TYPES
    return not is_plain and isinstance(value, list | dict | deque | set) and not _has_state(value)


def _has_identity(value: Any) -> bool:
    return not isinstance(value, tuple) and not _is_numpy_scalar(value)


def _needs_existing_instance(value: Any) -> bool:
    """Whether the value is saved as plain data, from which its class cannot be built again."""
    if has_state_dict(value):
        return True
    if type(value) in _REBUILDABLE_TYPES or type(value) is SimpleNamespace:
        return False
    if is_numpy_array(value):
        return type(value) is not sys.modules["numpy"].ndarray
    return isinstance(value, SimpleNamespace | Mapping | MutableSequence | set)


def _kind_of(value: Any) -> tuple[str, ...]:
    if type(value) in _REBUILDABLE_TYPES:
        return ()
    if isinstance(value, torch.Tensor):
        if isinstance(value, nn.Parameter):
            return ("parameter", "trained" if value.requires_grad else "frozen")
        return ("trained",) if value.requires_grad and value.is_leaf else ()
    if is_generator(value):
        return ("generator", *rng.kind_of(value))
    if has_state_dict(value):
        return ("object",)
    if isinstance(value, SimpleNamespace):
        return ("namespace",) if type(value) is SimpleNamespace else ("namespace", "subclass")
    if _is_numpy_scalar(value):
        return ("scalar", value.dtype.str)
    return ("subclass",) if _needs_existing_instance(value) else ()
