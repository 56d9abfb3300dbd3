"""What an object holds or uses."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_OPAQUE = (type, str, torch.Tensor, ModuleType)
_MOST_ITEMS, _MOST_PARTS = 64, 10_000  # A longer list holds samples, not loaders.
_ENTRIES = ("__iter__", "__next__", "__getitem__", "__getitems__", "__call__")


def _fields(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _is_dead(value: Any) -> bool:
    """Whether it is a proxy that stands for nothing any more."""
    try:
        return value.__class__ is None
    except ReferenceError:
        return True


class _Graph:
    """What each object holds or uses, worked out once."""

    def __init__(self, again: bool) -> None:
        self.again = again
        self.edges: dict[int, list[tuple[Any, Any]]] = {}
        self.alike: dict[object, list[tuple[Any, Any]]] = {}

    def reached(self, data: Any, follow: Callable[[Any], bool]) -> dict[str, Any]:
        """The data and what it leads to at any depth, by the path that leads there."""
        seen, paths = {id(data)}, {""}
        for path, part in itertools.islice(queue := [("", data)], _MOST_PARTS):
            for name, item in self._from(part):
                if id(item) in seen or not follow(item) or _is_dead(item):
                    continue
                if self.again and isinstance(item, Iterator):
                    continue
                seen.add(id(item))
                while (there := f"{path}.{name}") in paths:
                    name = f"{name}'"
                paths.add(there)
                queue.append((there, item))
        return dict(queue)

    def _from(self, part: Any) -> list[tuple[Any, Any]]:
        if id(part) not in self.edges:
            held = list(_held_by(part))
            # Objects of one class that hold the same things use the same, and may be thousands.
            leads = (
                id(v) for _, v in held if not issubclass(type(v), (*_OPAQUE, int, float, list))
            )
            key = id(part) if type(part) in (FunctionType, MethodType) else (type(part), *leads)
            if key not in self.alike:
                self.alike[key] = _used(part)
            self.edges[id(part)] = held + self.alike[key]
        return self.edges[id(part)]


def _held_by(value: Any) -> Iterable[tuple[Any, Any]]:
    """What an object holds, each with its name."""
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return items if len(value) <= _MOST_ITEMS else ()
    if inspect.isgenerator(value):
        return inspect.getgeneratorlocals(value).items()
    if inspect.isfunction(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closed = [(name, held) for name, cell in cells for held in gc.get_referents(cell)]
        return [*closed, *enumerate(value.__defaults__ or ()), *_held_by(value.__kwdefaults__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    return [*_fields(value).items(), *((name, getattr(value, name, None)) for name in slots)]


@functools.cache
def _libraries() -> tuple[str, ...]:
    ours = os.path.join(Path(__file__).parent.parent, "")  # It may be installed as editable.
    return ("<frozen", ours, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return [*code.co_names, *itertools.chain(*inner)]


def _is_users(value: Any) -> bool:
    return type(value) is FunctionType and not value.__code__.co_filename.startswith(_libraries())


def _one_step_on(value: Any, names: dict[str, None]) -> Iterator[tuple[Any, Any]]:
    """What these names can mean on `value`. The user's own code adds those that it uses."""
    if inspect.ismethod(value):
        if _is_users(value.__func__):
            yield from (("self", value.__self__), (value.__name__, value.__func__))
    elif isinstance(value, property | staticmethod | classmethod):
        yield "code", value.fget if isinstance(value, property) else value.__func__
    elif _is_users(value):
        names |= dict.fromkeys(own := _names_in(value.__code__))
        yield from _held_by(value)
        yield from ((name, value.__globals__[name]) for name in own if name in value.__globals__)
    elif not isinstance(value, (*_OPAQUE, FunctionType)):
        for space in (dict(_held_by(value)), *map(vars, type(value).__mro__[:-1])):
            yield from [(name, space[name]) for name in names if name in space]


def _used(part: Any) -> list[tuple[Any, Any]]:
    """What its code names: a global, or an attribute of some other object, such as a config."""
    entries = (vars(kind).get(name) for kind in type(part).__mro__ for name in _ENTRIES)
    if not (inspect.ismethod(part) or any(map(_is_users, (part, *entries)))):
        return []
    names, found, size = dict.fromkeys(_ENTRIES), {id(part): ("", part)}, 0
    while size < len(names) + len(found) < _MOST_PARTS:
        size = len(names) + len(found)
        for key, (_, value) in list(found.items()):
            try:
                for name, item in _one_step_on(value, names):
                    found.setdefault(id(item), (name, item))
            except Exception:  # A proxy that stands for nothing yet, or for nothing any more.
                found[key] = "", None
    return [(name, item) for name, item in found.values() if type(item) is not FunctionType]
