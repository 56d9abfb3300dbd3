"""Looking inside the user's objects for what they hold or use. It calls none of their methods."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

OPAQUE = (type, str, torch.Tensor, type(inspect))
_MOST_ITEMS, _MOST_PARTS = 64, 10_000  # A longer list holds samples, not loaders.
_ENTRIES = ("__iter__", "__next__", "__getitem__", "__getitems__", "__call__")


def _held(value: Any) -> Iterable[tuple[Any, Any]]:
    """What an object holds, each with its name."""
    if isinstance(value, OPAQUE):
        return ()
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return items if len(value) <= _MOST_ITEMS else ()
    if inspect.isgenerator(value):
        return inspect.getgeneratorlocals(value).items()
    if inspect.isfunction(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closed = [(name, held) for name, cell in cells for held in gc.get_referents(cell)]
        return [*closed, *enumerate(value.__defaults__ or ()), *_held(value.__kwdefaults__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    return [*getattr(value, "__dict__", {}).items(), *((n, getattr(value, n, None)) for n in slots)]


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
        yield from _held(value)
        yield from ((name, value.__globals__[name]) for name in own if name in value.__globals__)
    elif not isinstance(value, (*OPAQUE, FunctionType)):
        for space in (dict(_held(value)), *map(vars, type(value).__mro__[:-1])):
            yield from [(name, space[name]) for name in names if name in space]


def _used(part: Any) -> Iterable[tuple[Any, Any]]:
    """What its code names: a global, or an attribute of some other object, such as a config."""
    entries = (vars(kind).get(name) for kind in type(part).__mro__ for name in _ENTRIES)
    if not (inspect.ismethod(part) or any(map(_is_users, (part, *entries)))):
        return ()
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


def reached(data: Any, follow: Callable[[Any], bool]) -> dict[str, Any]:
    """The data and what it holds or uses at any depth, by the path that leads there."""
    seen, paths = {id(data)}, {""}
    for path, part in itertools.islice(queue := [("", data)], _MOST_PARTS):
        for name, item in [*_held(part), *_used(part)]:
            if id(item) not in seen and follow(item):
                seen.add(id(item))
                while (there := f"{path}.{name}") in paths:
                    name = f"{name}'"
                paths.add(there)
                queue.append((there, item))
    return dict(queue)
