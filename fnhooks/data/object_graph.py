"""Walking from an object to all that it holds or uses. The walk only reads.

An object *holds* its attributes, its items, and a function's closure. It *uses* what the user's own
code in it names. This dataset holds `samples`, and uses `CONFIG` and `CONFIG.rng`:

    class Noisy(Dataset):
        def __getitem__(self, index):
            return self.samples[index] + CONFIG.rng.random()

From a loader over it, the walk reaches the generator by the path ".dataset.rng". Checkpoints name
generators by these paths, so neither the paths nor the order of the walk may ever change.
"""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, TypeAlias

import torch

Edge: TypeAlias = tuple[Any, Any]  # An attribute's name, a key or an index, and the object there.

OPAQUE_TYPES = (type, str, torch.Tensor, ModuleType)  # The walk does not look inside these.
_MAX_CONTAINER_LENGTH = 64  # A longer list holds samples, not loaders.
_MAX_OBJECTS = 10_000
# The methods through which a loader calls the user's code.
_ENTRY_POINTS = ("__iter__", "__next__", "__getitem__", "__getitems__", "__call__")


class ObjectGraph:
    """Remembers what each object holds or uses, so that several walks work it out once."""

    def __init__(self, skip_iterators: bool) -> None:
        self._skip_iterators = skip_iterators
        self._edges_by_id: dict[int, list[Edge]] = {}
        self._deep_edges_by_id: dict[int, list[Edge]] = {}
        self._functions: dict[FunctionType, None] = {}  # A set that keeps its order.
        self._used_by_lookalikes: dict[object, list[Edge]] = {}

    def walk(
        self, root: Any, should_follow: Callable[[Any], bool], *, deep: bool = False
    ) -> dict[str, Any]:
        """The root and what it leads to at any depth, breadth first, by the path to each.

        A `deep` walk also goes into iterators such as `map`, and on to what a Python generator's
        code names. Its paths must not be stored.
        """
        queue = [("", root)]  # It grows while the loop runs.
        seen_ids = {id(root)}
        paths = {""}
        for parent_path, parent in itertools.islice(queue, _MAX_OBJECTS):
            edges = self._edges(parent)
            if deep:
                edges = edges + self._deep_edges(parent)
            for name, child in edges:
                if id(child) in seen_ids or not should_follow(child) or is_dead_proxy(child):
                    continue
                if self._skip_iterators and isinstance(child, Iterator):
                    continue
                path = f"{parent_path}.{name}"
                while path in paths:  # An attribute and a global may have the same name.
                    path += "'"
                seen_ids.add(id(child))
                paths.add(path)
                queue.append((path, child))
        return dict(queue)

    def neighbours(self) -> list[Any]:
        """All that the walked objects hold or use, whether a walk followed it or not."""
        edge_lists = [*self._edges_by_id.values(), *self._deep_edges_by_id.values()]
        return [child for edges in edge_lists for _, child in edges]

    def variables(self) -> list[Any]:
        """What the globals and the closures hold now, in the user's functions that were reached."""
        values: list[Any] = []
        for function in self._functions:
            values += [value for _, value in _look_up({}, function)]
        return values

    def _without_functions(self, edges: list[Edge]) -> list[Edge]:
        self._functions.update((child, None) for _, child in edges if _is_user_function(child))
        return [(name, child) for name, child in edges if type(child) is not FunctionType]

    def _edges(self, parent: Any) -> list[Edge]:
        if id(parent) not in self._edges_by_id:
            contents = list(_contents(parent))
            key = _lookalike_key(parent, contents)
            if key not in self._used_by_lookalikes:
                self._used_by_lookalikes[key] = self._without_functions(_used(parent))
            self._edges_by_id[id(parent)] = contents + self._used_by_lookalikes[key]
        return self._edges_by_id[id(parent)]

    def _deep_edges(self, parent: Any) -> list[Edge]:
        if type(parent) is GeneratorType:
            edges = self._without_functions(_used_by_frame(parent))
        elif _is_c_iterator(parent):
            edges = list(enumerate(gc.get_referents(parent)))
        else:
            return []
        self._deep_edges_by_id[id(parent)] = edges
        return edges


def _lookalike_key(value: Any, contents: list[Edge]) -> object:
    """Objects of one class that hold the same things use the same things, and may be thousands."""
    if type(value) in (FunctionType, MethodType):
        return id(value)
    plain_types = (*OPAQUE_TYPES, int, float, list)
    ids = [id(child) for _, child in contents if not issubclass(type(child), plain_types)]
    return (type(value), *ids)


def named_by(function: Any) -> list[Any]:
    """What a function or a `partial` holds, and what the user's code in it names."""
    edges = [*_contents(function), *_used(getattr(function, "func", function))]
    return [value for _, value in edges]


def attributes_of(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def is_dead_proxy(value: Any) -> bool:
    """Whether the value is a proxy that stands for nothing any more."""
    try:
        return value.__class__ is None
    except ReferenceError:
        return True


# What an object holds.


def _contents(value: Any) -> Iterable[Edge]:
    if isinstance(value, OPAQUE_TYPES):
        return ()
    if isinstance(value, list | tuple | dict):
        return _items(value) if len(value) <= _MAX_CONTAINER_LENGTH else ()
    if inspect.isgenerator(value):
        return inspect.getgeneratorlocals(value).items()
    if inspect.isfunction(value):
        return _closure_and_defaults(value)
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    edges: list[Edge] = list(attributes_of(value).items())
    for cls in type(value).__mro__:
        for name in vars(cls).get("__slots__", ()):
            edges.append((name, getattr(value, name, None)))
    return edges


def _items(container: Any) -> Iterable[Edge]:
    if not isinstance(container, dict):
        return enumerate(container)
    if any(issubclass(type(key), torch.Tensor) for key in container):  # Its text reads a device.
        return enumerate(container.values())
    return container.items()


def _is_c_iterator(value: Any) -> bool:
    """Whether the value is an iterator such as `map` or `islice`, which has no attributes."""
    return type(getattr(type(value), "__next__", None)) is WrapperDescriptorType


def _closure_and_defaults(function: FunctionType) -> list[Edge]:
    edges: list[Edge] = []
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        # `cell.cell_contents` would raise for a variable that has no value yet.
        edges += [(name, content) for content in gc.get_referents(cell)]
    edges += enumerate(function.__defaults__ or ())
    edges += _contents(function.__kwdefaults__)
    return edges


# What an object's code uses.


def _used(part: Any) -> list[Edge]:
    """What the part's code names: a global, or an attribute of another object, such as a config.

    Two collections grow in turn until neither does: the names in the user's functions that have
    been reached, and the objects that those names give on any object that has been reached.
    """
    if not _runs_user_code(part):
        return []
    names = dict.fromkeys(_ENTRY_POINTS)  # A set that keeps its order.
    reached: dict[int, Edge] = {id(part): ("", part)}
    previous_size = 0
    while True:
        size = len(names) + len(reached)
        if size == previous_size or size >= _MAX_OBJECTS:
            break
        previous_size = size
        for value_id, (_, value) in list(reached.items()):
            try:
                for name, child in _look_up(names, value):
                    reached.setdefault(id(child), (name, child))
            except Exception:  # A proxy that stands for nothing yet, or for nothing any more.
                reached[value_id] = ("", None)
    return list(reached.values())


def _used_by_frame(generator: Any) -> list[Edge]:
    """What a Python generator's code names, such as a global, and what the code there names."""
    frame = generator.gi_frame
    if frame is None or _is_library(frame.f_code.co_filename):
        return []
    names = _names_in(frame.f_code)
    scope = {name: frame.f_globals[name] for name in names if name in frame.f_globals}
    scope.update(inspect.getgeneratorlocals(generator))
    # A function with the generator's code stands in for it, with its variables as defaults.
    closure = tuple(CellType() for _ in frame.f_code.co_freevars)
    stand_in = FunctionType(frame.f_code, {}, None, tuple(scope.values()), closure)
    return _used(stand_in)


def _look_up(names: dict[str, None], value: Any) -> Iterator[Edge]:
    """What these names can mean on `value`. A user's function adds its own names to `names`."""
    if inspect.ismethod(value):
        if _is_user_function(value.__func__):
            yield "self", value.__self__
            yield value.__name__, value.__func__
    elif isinstance(value, property):
        yield "code", value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield "code", value.__func__
    elif _is_user_function(value):
        names_in_code = _names_in(value.__code__)
        names.update(dict.fromkeys(names_in_code))
        yield from _contents(value)
        for name in names_in_code:
            if name in value.__globals__:
                yield name, value.__globals__[name]
    elif not isinstance(value, (*OPAQUE_TYPES, FunctionType)):
        instance_namespace = dict(_contents(value))
        class_namespaces = [vars(cls) for cls in type(value).__mro__[:-1]]  # All but `object`.
        for namespace in (instance_namespace, *class_namespaces):
            yield from [(name, namespace[name]) for name in names if name in namespace]


def _runs_user_code(part: Any) -> bool:
    if inspect.ismethod(part) or _is_user_function(part):
        return True
    for cls in type(part).__mro__:
        if any(_is_user_function(vars(cls).get(name)) for name in _ENTRY_POINTS):
            return True
    return False


def is_user_class(kind: type) -> bool:
    return any(_is_user_function(member) for cls in kind.__mro__ for member in vars(cls).values())


def _is_user_function(value: Any) -> bool:
    """Whether the value is a function from outside Python, the installed packages and fnhooks."""
    if type(value) is not FunctionType:
        return False
    return not _is_library(value.__code__.co_filename)


@functools.cache
def _is_library(file: str) -> bool:
    """Packages may lie outside this environment, as with `pip install --user` or in a container."""
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return True
    editable = [Path(__file__).parent.parent, Path(torch.__file__).parent]
    folders = [*editable, Path(sysconfig.get_path("stdlib"))]
    return file.startswith("<frozen") or any(Path(file).is_relative_to(one) for one in folders)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> list[str]:
    """The names of the globals and attributes in this code, and in the functions nested in it."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_in(constant)
    return names
