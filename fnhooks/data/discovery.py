"""Finding the loaders, samplers, datasets and random generators inside the user's data.

A resume must restore every generator that the data draws from, and the data may be any wrapper
around any loaders. So it is searched, in two ways:

- *Stock* parts are reached through torch's own attribute names, such as `.sampler` and `.dataset`.
  A stock generator is an attribute of such a part, as ".sampler.generator" is.
- *Other* parts and generators are reached in any other way, such as through an attribute of the
  user's wrapper, a closure or a global. `object_graph.py` finds those.

The search only reads. Checkpoints name generators by the order and the paths that it finds, so
those must never change. A further, deep walk finds what else the data uses, such as an extra or
the model. Nothing is stored by its order or its paths.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

from toolz import unique, valfilter, valmap
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from fnhooks.data import loaders
from fnhooks.data.object_graph import OPAQUE_TYPES, ObjectGraph, attributes_of, is_dead_proxy
from fnhooks.data.positions import RngStates
from fnhooks.engine import nested
from fnhooks.engine.kinds import by_name, is_generator
from fnhooks.extras import namespaces, stateful
from fnhooks.extras.namespace_loading import NamespaceLoader
from fnhooks.state import State
from fnhooks.wrappers import rng

_STOCK_ATTRIBUTES = ("base_dataloader", "batch_sampler", "sampler", "dataset")
_STOCK_LIST_ATTRIBUTES = ("loaders", "datasets")
# Of an extra whose state is copied at the start of each pass in case the data uses it. One that the
# data is seen to use is copied whatever its size.
_MAX_EXTRA_BYTES = 2**21
_WIDTH_OF_LAZY_CHECK = 1024  # So many items of each container are searched for a lazy tensor.
_NOTES_KEY = "fnhooks:namespaces"  # Among the copied extras.


class DataParts:
    """What one piece of data is made of, with the means to save and restore its generators."""

    def __init__(self, data: Any, state: State) -> None:
        self._data = data
        is_in_memory = loaders.is_in_memory(data)
        searched = () if is_in_memory else data
        graph = ObjectGraph(skip_iterators=False)
        result = search(searched, graph)
        self.stock_parts = result.stock_parts
        self.other_parts = result.other_parts
        self.parts = result.stock_parts + result.other_parts
        self.loaders: list[Any] = [part for part in self.parts if isinstance(part, DataLoader)]
        self.has_workers = any(loader.num_workers > 0 for loader in self.loaders)
        # Whether a thread of the data may draw at any time, so that its draws must not be undone.
        self.has_threads = any(_is_thread_or_queue(value) for value in graph.neighbours())
        self._stock_generators = result.stock_generators
        self._other_generators = result.other_generators

        model_ids = {id(model) for model in by_name(state.model).values()}
        reached = _walk_deep(searched, graph, skipped_ids=model_ids)
        self._used = graph.neighbours()  # Held, so that no other object is given one of their ids.
        # A checkpoint need not hold the generators inside an iterator, since a replay brings them
        # back. An evaluation puts them back, unless a thread may draw from them at any time.
        has_pool = any(issubclass(type(value), Executor) for value in self._used)
        may_draw_at_any_time = has_pool or any(map(_is_thread_or_queue, self._used))
        self._inner_generators = [] if may_draw_at_any_time else _generators_of_loaders(reached)
        self._used_ids = {id(value) for value in self._used} - {id(data)}
        self.origins = namespaces.Origins()  # The run puts its own here.
        self._extras = {} if is_in_memory else valfilter(self._may_use, state.extras)
        # If so, a replay may give other batches through no fault of the data.
        self.uses_model = not model_ids.isdisjoint(self._used_ids)

    @property
    def ids_in_use(self) -> set[int]:
        """The ids of the data's parts and of all that they use, except for what training moves."""
        used = [value for value in self._used if not _is_moved_by_training(value)]
        return {id(value) for value in (*self.parts, *used)}

    def _is_seen_to_use(self, extra: Any) -> bool:
        ids = self.ids_in_use
        return any(id(value) in ids for _, value in namespaces.walk(extra, ()))

    def _may_use(self, extra: Any) -> bool:
        if id(extra) in self._used_ids and not isinstance(extra, nn.Module | DataLoader):
            return True
        # The search may miss a use, so an extra that is a generator or a namespace always counts.
        return stateful.is_generator_or_namespace(extra)

    def search_again(self) -> None:
        """Look for generators that have been made or replaced since the last search."""
        if not loaders.is_in_memory(self._data):
            result = search(self._data, ObjectGraph(skip_iterators=True))
            self._stock_generators = result.stock_generators
            self._other_generators |= result.other_generators

    @property
    def generators_by_path(self) -> dict[str, Any]:
        """The generators that the search has found."""
        return self._stock_generators | self._other_generators

    @property
    def generators(self) -> list[Any]:
        """The data's generators that a checkpoint holds, including those among the extras."""
        declared = [extra for extra in self._extras.values() if is_generator(extra)]
        return [*self.generators_by_path.values(), *declared]

    @property
    def all_generators(self) -> list[Any]:
        """`generators`, and those of any `DataLoader` inside a Python generator or a `map`."""
        return list(unique([*self.generators, *self._inner_generators], key=id))

    def capture_rng(self, global_states: dict[str, Any] | None = None) -> RngStates:
        """The states of the data's own generators, together with any that are passed in."""
        stock = self._stock_generators
        return RngStates(
            global_states=global_states,
            stock_states=[rng.get_state(generator) for generator in stock.values()],
            stock_paths=list(stock),
            other_states=valmap(rng.get_state, self._other_generators),
        )

    def restore_rng(self, saved: RngStates) -> list[str]:
        """Restore the saved states. Returns the paths at which the data has no generator now."""
        if saved.global_states:
            rng.restore(saved.global_states)
        states = self._stock_states_by_path(saved) | saved.other_states
        generators = self.generators_by_path
        for path in states.keys() & generators.keys():
            rng.set_state(generators[path], states[path])
        return sorted(states.keys() - generators.keys())

    def _stock_states_by_path(self, saved: RngStates) -> dict[str, Any]:
        states = saved.stock_states or []
        paths = saved.stock_paths or [f"[{index}]" for index in range(len(states))]
        same_count = len(states) == len(self._stock_generators)
        if same_count and set(paths) != self._stock_generators.keys():
            # A generator has been renamed, or the file has no paths, so go by their order.
            paths = list(self._stock_generators)
        return dict(zip(paths, states, strict=True))

    def copy_extras(self, include_large: bool = True) -> dict[str, Any]:
        """A copy of the state of each extra that the data uses, or that is small and it may use."""
        states = valmap(stateful.state_of, self._extras)
        copies = {}
        for name, state in states.items():
            if any(map(nn.parameter.is_lazy, nested.leaves(state, _WIDTH_OF_LAZY_CHECK))):
                continue  # A lazy module has nothing to copy before its first forward pass.
            is_small = nested.estimate_bytes(state, _MAX_EXTRA_BYTES) <= _MAX_EXTRA_BYTES
            if is_small or (include_large and self._is_seen_to_use(self._extras[name])):
                copies[name] = stateful.deep_copy(state)
            else:
                del self._extras[name]
        notes = self.origins.notes_on(self._extras)
        if notes.kinds:
            copies[_NOTES_KEY] = notes._asdict()
        return copies

    @contextlib.contextmanager
    def extras_preserved(self) -> Iterator[None]:
        """Undo what the block does to the data's extras, also if it fails: a save may follow."""
        states = self.copy_extras()
        try:
            yield
        finally:
            self.load_extras(states)

    def load_extras(self, states: dict[str, Any]) -> None:
        stored = states.get(_NOTES_KEY)
        notes = namespaces.Notes(**stored) if stored else namespaces.Notes({}, {}, {}, {})
        loader = NamespaceLoader(self.origins, notes, fills_new_objects=True)
        for name, extra in self._extras.items():
            if name not in states:
                continue
            state = stateful.deep_copy(states[name])
            if namespaces.is_namespace(extra) and (name,) in notes.kinds:
                loader.load(name, extra, state)
            else:
                stateful.load(extra, state)


class SearchResult(NamedTuple):
    stock_parts: list[Any]  # The data itself comes first.
    other_parts: list[Any]
    stock_generators: dict[str, Any]  # By path.
    other_generators: dict[str, Any]  # By path.


def search(data: Any, graph: ObjectGraph | None = None) -> SearchResult:
    """Find the data's parts and generators.

    Once the data is being read, pass a graph that skips iterators, whose contents come and go.
    """
    stock_parts = _stock_parts(data)
    stock_generators = _generators_of(stock_parts)
    stock_ids = {id(value) for value in (*stock_parts.values(), *stock_generators.values())}

    graph = graph or ObjectGraph(skip_iterators=False)
    parts = graph.walk(data, _may_give_data)
    other_generators = {}
    if type(data) is not GeneratorType:  # A Python generator, unlike the random ones below.
        for path, value in graph.walk(data, _may_lead_to_generator).items():
            if is_generator(value) and id(value) not in stock_ids:
                other_generators[path] = value
    return SearchResult(
        stock_parts=list(stock_parts.values()),
        other_parts=[part for part in parts.values() if id(part) not in stock_ids],
        stock_generators=stock_generators,
        other_generators=other_generators,
    )


def _walk_deep(data: Any, graph: ObjectGraph, skipped_ids: set[int]) -> list[Any]:
    """What the data leads to by any way, also from inside a Python generator or a `map`."""

    def should_follow(value: Any) -> bool:
        return _may_lead_to_generator(value) and id(value) not in skipped_ids

    return list(graph.walk(data, should_follow, deep=True).values())


def _generators_of_loaders(values: list[Any]) -> list[Any]:
    generators: list[Any] = []
    for value in values:
        if isinstance(value, DataLoader):
            generators += _generators_of(_stock_parts(value)).values()
    return generators


def _stock_parts(data: Any) -> dict[str, Any]:
    """The data and what it holds under torch's own names, breadth first, by the path to each."""
    queue = [("", data)]  # It grows while the loop runs.
    seen_ids = {id(data)}
    for path, part in queue:
        for name, child in _stock_children(part).items():
            if child is not None and id(child) not in seen_ids and not is_dead_proxy(child):
                seen_ids.add(id(child))
                queue.append((f"{path}.{name}", child))
    return dict(queue)


def _stock_children(part: Any) -> dict[str, Any]:
    attributes = attributes_of(part)
    children = {name: attributes.get(name) for name in _STOCK_ATTRIBUTES}
    for name in _STOCK_LIST_ATTRIBUTES:
        if isinstance(attributes.get(name), list | tuple):
            for index, child in enumerate(attributes[name]):
                children[f"{name}.{index}"] = child
    return children


def _generators_of(parts: dict[str, Any]) -> dict[str, Any]:
    """The generators among the parts' attributes, each under the first path that leads to it."""
    generators = {}
    seen_ids = set()
    for path, part in parts.items():
        for name, value in attributes_of(part).items():
            if is_generator(value) and id(value) not in seen_ids:
                seen_ids.add(id(value))
                generators[f"{path}.{name}"] = value
    return generators


def _may_give_data(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (*OPAQUE_TYPES, nn.Module)):
        return False
    return issubclass(kind, Iterable | Dataset | FunctionType) or hasattr(kind, "__getitem__")


def _may_lead_to_generator(value: Any) -> bool:
    return callable(value) or _may_give_data(value) or is_generator(value)


def _is_moved_by_training(value: Any) -> bool:
    """A module, an optimizer, or an object around a module with weights, as a user's EMA is."""
    kind = type(value)
    if issubclass(kind, nn.Module | Optimizer):
        return True
    if not hasattr(kind, "state_dict"):
        return False
    parts = attributes_of(value).values()
    modules = [part for part in parts if issubclass(type(part), nn.Module)]
    return any(list(module.parameters()) for module in modules)


def _is_thread_or_queue(value: Any) -> bool:
    return issubclass(type(value), threading.Thread) or type(value).__module__ == "queue"
