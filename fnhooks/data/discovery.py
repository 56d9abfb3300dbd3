"""The search for the loaders and generators that the data holds or uses. It only reads.

Checkpoints name generators by the order and the paths that it finds, so it must never change.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

import torch
from toolz import valfilter, valmap
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fnhooks.base import extras, nested, rng
from fnhooks.base.kinds import is_generator, named
from fnhooks.data import loaders
from fnhooks.data.object_graph import _OPAQUE, _fields, _Graph, _is_dead
from fnhooks.data.positions import RngStates
from fnhooks.state import State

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
