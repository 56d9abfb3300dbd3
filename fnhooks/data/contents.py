"""What the data is made of, and the states of what it draws on."""

from __future__ import annotations

import threading
from typing import Any

from toolz import valfilter, valmap
from torch import nn
from torch.utils.data import DataLoader

from fnhooks.base import extras, nested, rng
from fnhooks.base.kinds import is_generator, named
from fnhooks.data import loaders, reach
from fnhooks.data.places import Draws
from fnhooks.state import State

_MOST_BYTES = 2**21  # Of an extra whose state is copied at the start of each pass.


class Contents:
    def __init__(self, data: Any, state: State) -> None:
        self._data, found = data, reach.search(() if loaders.is_in_memory(data) else data)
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
        return used or extras.is_plain(extra)

    def search_again(self) -> None:
        """For generators that have been made or replaced since."""
        if not loaders.is_in_memory(self._data):
            found = reach.search(self._data, again=True)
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

    def restore(self, saved: Draws) -> list[str]:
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
        return {name: extras.copied(state) for name, state in states.items()}

    def load_extras(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._extras.keys():
            extras.load(self._extras[name], extras.copied(states[name]))


def _is_for_threads(value: Any) -> bool:
    return issubclass(type(value), threading.Thread) or type(value).__module__ == "queue"
