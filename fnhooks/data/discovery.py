"""The search for the loaders and generators that the data holds or uses. It only reads.

Checkpoints name generators by the order and the paths that it finds, so it must never change.
"""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import os
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from toolz import valfilter, valmap
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fnhooks.base import extras, nested, rng
from fnhooks.base.kinds import is_generator, named
from fnhooks.data import loaders
from fnhooks.data.positions import RngStates
from fnhooks.state import State

_OPAQUE = (type, str, torch.Tensor, ModuleType)
_MOST_ITEMS, _MOST_PARTS = 64, 10_000  # A longer list holds samples, not loaders.
_ENTRIES = ("__iter__", "__next__", "__getitem__", "__getitems__", "__call__")
_HOLDS_ONE = ("base_dataloader", "batch_sampler", "sampler", "dataset")
_HOLDS_MANY = ("loaders", "datasets")


class Found(NamedTuple):
    stock_parts: list[Any]  # The data, and what it holds under torch's own names.
    other_parts: list[Any]  # The loaders, samplers and datasets that are wrapped otherwise.
    stock_generators: dict[str, Any]
    other_generators: dict[str, Any]
    touched: list[Any]  # All that these hold or use.


def search(data: Any, *, again: bool = False) -> Found:
    """`again`, it stays out of iterators, whose contents come and go as the data is read."""
    stock = _stock_parts(data)
    fields = {f"{path}.{k}": v for path, part in stock.items() for k, v in _fields(part).items()}
    paths = {id(v): path for path, v in reversed(fields.items()) if is_generator(v)}
    own = {path: value for path, value in fields.items() if paths.get(id(value)) == path}
    graph, known = _Graph(again), {*map(id, stock.values()), *paths}
    parts = graph.reached(data, _may_give_data).values()
    anything = {} if type(data) is GeneratorType else graph.reached(data, _may_draw)
    others = {path: v for path, v in anything.items() if is_generator(v) and id(v) not in known}
    touched = [item for edges in graph.edges.values() for _, item in edges]
    return Found([*stock.values()], [p for p in parts if id(p) not in known], own, others, touched)


def _fields(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _is_dead(value: Any) -> bool:
    """Whether it is a proxy that stands for nothing any more."""
    try:
        return value.__class__ is None
    except ReferenceError:
        return True


def _stock_parts(data: Any) -> dict[str, Any]:
    seen = {id(data)}
    for path, part in (queue := [("", data)]):
        fields = _fields(part)
        inner = [(name, fields.get(name)) for name in _HOLDS_ONE]
        for name in _HOLDS_MANY:
            if isinstance(fields.get(name), list | tuple):
                inner += [(f"{name}.{index}", item) for index, item in enumerate(fields[name])]
        for name, item in inner:
            if item is not None and id(item) not in seen and not _is_dead(item):
                seen.add(id(item))
                queue.append((f"{path}.{name}", item))
    return dict(queue)


def _may_give_data(value: Any) -> bool:
    kind = type(value)
    gives = issubclass(kind, Iterable | Dataset | FunctionType) or hasattr(kind, "__getitem__")
    return gives and not issubclass(kind, (*_OPAQUE, torch.nn.Module))


def _may_draw(value: Any) -> bool:
    return callable(value) or _may_give_data(value) or is_generator(value)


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


_MOST_BYTES = 2**21  # Of an extra whose state is copied at the start of each pass.


class DataParts:
    def __init__(self, data: Any, state: State) -> None:
        self._data, found = data, search(() if loaders.is_in_memory(data) else data)
        self.stock_parts, self.parts = found.stock_parts, found.stock_parts + found.other_parts
        self.loaders: list[Any] = [part for part in self.parts if isinstance(part, DataLoader)]
        self.has_workers = any(loader.num_workers > 0 for loader in self.loaders)
        self.has_threads = any(map(_is_for_threads, found.touched))
        self._stock, self._others = found.stock_generators, found.other_generators
        # The data's code may be out of the search's reach, so what is declared plainly counts too.
        self._touched = set(map(id, found.touched)) - {id(data)}
        self._extras = valfilter(self._may_use, {} if loaders.is_in_memory(data) else state.extras)
        # Whether it uses something that has moved on since the pass began, and cannot be put back.
        self.moves_on = not self._touched.isdisjoint(map(id, named(state.model).values()))

    def _may_use(self, extra: Any) -> bool:
        used = id(extra) in self._touched and not isinstance(extra, nn.Module | DataLoader)
        return used or extras.is_generator_or_namespace(extra)

    def search_again(self) -> None:
        """For generators that have been made or replaced since."""
        if not loaders.is_in_memory(self._data):
            found = search(self._data, again=True)
            self._stock = found.stock_generators
            self._others |= found.other_generators

    @property
    def owners(self) -> dict[str, Any]:
        """The generators that were found, by their paths."""
        return self._stock | self._others

    @property
    def generators(self) -> list[Any]:
        return [*self.owners.values(), *filter(is_generator, self._extras.values())]

    def draws(self) -> dict[str, Any]:
        """The fields of `Draws` for the data's own generators."""
        return {
            "generators": list(map(rng.get_state, self._stock.values())),
            "names": list(self._stock),
            "others": valmap(rng.get_state, self._others),
        }

    def restore(self, saved: RngStates) -> list[str]:
        """Returns the paths of the saved generators that found no owner."""
        if saved.rng:
            rng.restore(saved.rng)
        stock = saved.generators or []
        names = saved.names or [f"[{number}]" for number in range(len(stock))]
        if len(stock) == len(self._stock) and set(names) != self._stock.keys():
            names = list(self._stock)  # One has been renamed, or the file has no names.
        owners, states = self.owners, dict(zip(names, stock, strict=True))
        states |= saved.others
        for path in states.keys() & owners.keys():
            rng.set_state(owners[path], states[path])
        return sorted(states.keys() - owners.keys())

    def extras_now(self) -> dict[str, Any]:
        """A copy of the state of each small extra that the data may use."""
        states = valmap(extras.state_of, self._extras)
        for name in [k for k, v in states.items() if nested.size(v, _MOST_BYTES) > _MOST_BYTES]:
            self.moves_on |= id(self._extras.pop(name)) in self._touched
            del states[name]
        return {name: extras.deep_copy(state) for name, state in states.items()}

    def load_extras(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._extras.keys():
            extras.load(self._extras[name], extras.deep_copy(states[name]))


def _is_for_threads(value: Any) -> bool:
    return issubclass(type(value), threading.Thread) or type(value).__module__ == "queue"
