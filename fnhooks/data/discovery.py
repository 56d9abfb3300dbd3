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

`Epochs` calls `set_epoch` before each pass on every part that has it. If the script has set an
epoch itself, as with `sampler.set_epoch(5)` before `fit`, the passes count on from there.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
import zlib
from collections.abc import Iterable
from concurrent.futures import Executor
from types import FunctionType, GeneratorType
from typing import TYPE_CHECKING, Any, NamedTuple

from toolz import unique, valfilter, valmap
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from fnhooks.data import fingerprints, loaders
from fnhooks.data.attributes import is_iterator
from fnhooks.data.object_graph import (
    OPAQUE_TYPES,
    ObjectGraph,
    attributes_of,
    is_dead_proxy,
    is_user_class,
)
from fnhooks.data.positions import RngStates
from fnhooks.engine import arguments
from fnhooks.engine.kinds import by_name, has_state_dict, is_generator
from fnhooks.state import State
from fnhooks.wrappers import rng, workers

if TYPE_CHECKING:
    from fnhooks.extras.stateful import UsedExtras

_STOCK_ATTRIBUTES = ("base_dataloader", "batch_sampler", "sampler", "dataset")
NO_STATE = State()
_STOCK_LIST_ATTRIBUTES = ("loaders", "datasets")


class DataParts:
    """What one piece of data is made of, with the means to save and restore its generators."""

    def __init__(self, data: Any, state: State = NO_STATE, is_saved: bool = False) -> None:
        self.data = data
        is_in_memory = loaders.is_in_memory(data)
        self._root = () if is_in_memory else data
        graph = self.graph = ObjectGraph(skip_iterators=False)
        self.stock_parts = list(_stock_parts(self._root).values())  # The data comes first.
        givers = graph.walk(self._root, _may_give_data).values()
        self.parts = list(unique([*self.stock_parts, *givers], key=id))
        self._other_generators: dict[str, Any] = {}
        self._find_generators(graph)
        self.loaders: list[Any] = list(filter(workers.is_loader, self.parts))
        self.has_workers = any(loader.num_workers > 0 for loader in self.loaders)
        # Whether a thread of the data may draw at any time, so that its draws must not be undone.
        self.has_threads = any(map(_is_thread_or_queue, graph.neighbours()))

        model_ids = {id(model) for model in by_name(state.model).values()}
        reached = self._reach(skipped_ids=model_ids, deep=True).values()
        self._saved_elsewhere = [*by_name(state.model).values(), *state.extras.values()]
        self._used = graph.neighbours()  # Held, so that no other object is given one of their ids.
        # A checkpoint need not hold the generators inside an iterator, since a replay brings them
        # back. An evaluation puts them back, unless a thread may draw from them at any time.
        has_pool = any(issubclass(type(value), Executor) for value in self._used)
        may_draw_at_any_time = has_pool or any(map(_is_thread_or_queue, self._used))
        inner_loaders = [] if may_draw_at_any_time else filter(workers.is_loader, reached)
        self._inner_generators = [
            generator
            for loader in inner_loaders
            for generator in _stock_generators(loader).values()
        ]
        self.used_ids = set(map(id, self._used)) - {id(data)}
        self.extras: UsedExtras | None = None
        if state.extras and not is_in_memory:
            from fnhooks.extras import stateful

            self.extras = stateful.UsedExtras(
                state.extras, self.used_ids, self.ids_in_use, is_saved
            )
        # If so, a replay may give other batches through no fault of the data.
        self.uses_model = not model_ids.isdisjoint(self.used_ids)

    def _reach(self, skipped_ids: set[int], deep: bool = False) -> dict[str, Any]:
        def should_follow(value: Any) -> bool:
            return _may_lead_to_generator(value) and id(value) not in skipped_ids

        return self.graph.walk(self._root, should_follow, deep=deep)

    def _find_generators(self, graph: ObjectGraph) -> None:
        self._stock_generators = _stock_generators(self._root)
        if type(self._root) is GeneratorType:  # A Python generator, unlike the random ones below.
            return
        stock_ids = set(map(id, self._stock_generators.values()))
        for path, value in graph.walk(self._root, _may_lead_to_generator).items():
            if is_generator(value) and id(value) not in stock_ids:
                self._other_generators[path] = value

    @property
    def ids_in_use(self) -> set[int]:
        """The ids of the data's parts and of all that they use, except for what training moves."""
        used = [value for value in self._used if not _is_moved_by_training(value)]
        return {id(value) for value in (*self.parts, *used)}

    def holders(self) -> dict[str, Any]:
        """By path, the parts and transforms whose attributes a checkpoint holds."""
        saved_ids = set(map(id, self._saved_elsewhere))
        for module in self._saved_elsewhere:
            if isinstance(module, nn.Module):
                saved_ids.update(map(id, module.modules()))
        if isinstance(self.data, loaders.Stream):  # It saves what it holds by itself.
            return {}
        return dict(valfilter(_has_own_attributes, self._reach(saved_ids)))

    def iterators(self) -> list[Any]:
        """The iterators that the data holds or uses."""
        # Persistent workers' iterator begins anew at each pass, and is no such one.
        own_ids = {id(self.data), *(id(workers.iterator_of(loader)) for loader in self.loaders)}
        return [value for value in self._used if is_iterator(value) and id(value) not in own_ids]

    def split(self) -> dict[str, int]:
        """A checksum of the indices by which the data is cut from a larger set, by their counts."""
        cuts = [part for part in self.parts if isinstance(part, Subset | SubsetRandomSampler)]
        all_indices = [cut.indices for cut in cuts]
        listed = [one.tolist() if hasattr(one, "tolist") else one for one in all_indices]
        return {repr(list(map(len, listed))): zlib.crc32(repr(listed).encode())}

    def contents(self) -> int | None:
        """A checksum of some of the samples, if they are in memory."""
        if loaders.is_in_memory(self.data):
            return fingerprints.of_batch(self.data)
        tensors = [part.tensors for part in self.parts if type(part) is TensorDataset]
        return fingerprints.of_batch(tensors)

    def search_again(self) -> None:
        """Look for generators that have been made or replaced since the last search."""
        self._find_generators(ObjectGraph(skip_iterators=True))  # Their contents come and go.

    @property
    def generators_by_path(self) -> dict[str, Any]:
        """The generators that the search has found."""
        return self._stock_generators | self._other_generators

    @property
    def generators(self) -> list[Any]:
        """The data's generators that a checkpoint holds, including those among the extras."""
        declared = self.extras.generators if self.extras else []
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


def _stock_generators(data: Any) -> dict[str, Any]:
    """The generators among the stock parts' attributes, each under the first path to it."""
    found: dict[int, tuple[str, Any]] = {}
    for path, part in _stock_parts(data).items():
        for name, value in valfilter(is_generator, attributes_of(part)).items():
            found.setdefault(id(value), (f"{path}.{name}", value))
    return dict(found.values())


def _has_own_attributes(value: Any) -> bool:
    """Whether it is a sampler, a dataset or a user's object, and so may keep something."""
    kind = type(value)
    if not hasattr(value, "__dict__") or inspect.isroutine(value) or is_generator(value):
        return False
    if issubclass(kind, DataLoader):
        return is_user_class(kind) and not has_state_dict(kind)
    if has_state_dict(kind) and not issubclass(kind, nn.Module):
        # An iterable's `state_dict` is its position, which a replay brings back.
        return issubclass(kind, Sampler | Dataset) and not issubclass(kind, IterableDataset)
    if issubclass(kind, Dataset):
        return kind is Subset or not kind.__module__.startswith("torch.")
    return issubclass(kind, Sampler) or is_user_class(kind)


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


_EPOCH_ATTRIBUTES = ("epoch", "_epoch", "current_epoch", "iteration")  # The last is Accelerate's.


class _Told(NamedTuple):
    epoch: int | None = 0  # As we have left it. Any other value is the script's.
    offset: int = 0  # By how much its epochs are ahead of the run's.


# By a part's id. It outlasts a run, so that a later one does not take our epoch for the script's.
_told: dict[int, _Told] = {}


class Epochs:
    """The parts of one piece of data that take an epoch, the outermost first."""

    def __init__(self, data_parts: DataParts) -> None:
        data = data_parts.data
        stock = list(filter(_takes_epoch, data_parts.stock_parts))
        self._stock_count = len(stock)
        self._parts = (
            stock if loaders.is_one_shot(data) else list(filter(_takes_epoch, data_parts.parts))
        )
        if isinstance(data, loaders.Stream):  # It has epochs of its own for what it holds.
            self._parts = [part for part in stock if part is data]
        elif _takes_epoch(data):
            # It should pass the epoch on. We make up for that where we can see that it has not.
            inner = [part for part in self._parts[1:] if _epoch_of(part) is not None]
            self._parts = [data, *inner]

    def set(self, epoch: int, in_wrappers: bool = True) -> None:
        """Begin the run's pass number `epoch`."""
        offset = self.offset(epoch)
        parts = self._parts if in_wrappers else self._parts[: self._stock_count]
        epochs_before = [_epoch_of(part) for part in parts]
        for part, before in zip(parts, epochs_before, strict=True):
            outer_part_has_set_it = _epoch_of(part) != before
            if not outer_part_has_set_it:
                part.set_epoch(epoch + offset)
        self.accept(offset)

    def offset(self, next_epoch: int) -> int:
        """By how much the data's epoch is ahead of the run's in the next pass."""
        offset = 0
        for part in self._parts:
            told = _told.get(id(part), _Told())
            current = _epoch_of(part)
            if current is not None and current != told.epoch:
                return current - next_epoch
            offset = offset or told.offset
        return offset

    def accept(self, offset: int) -> None:
        """Go on with this offset, whatever epochs the parts have now."""
        for part in self._parts:
            with contextlib.suppress(TypeError):  # It takes no weak reference.
                if id(part) not in _told:
                    weakref.finalize(part, _told.pop, id(part))
                _told[id(part)] = _Told(_epoch_of(part), offset)


def _takes_epoch(part: Any) -> bool:
    # Ask the class, since a dataset may hold a config that answers to any attribute.
    has_method = callable(getattr(type(part), "set_epoch", None))
    has_method = has_method or "set_epoch" in getattr(part, "__dict__", ())
    return has_method and arguments.accepts_arguments(part.set_epoch, 1)


def _epoch_of(part: Any) -> int | None:
    """The epoch that a part has, if it keeps that under a usual name."""
    attributes = getattr(part, "__dict__", {})
    for name in _EPOCH_ATTRIBUTES:
        value = attributes.get(name, getattr(type(part), name, None))
        number = arguments.as_scalar(value)  # Hugging Face keeps it in a shared tensor.
        if type(number) is int:
            return max(number, 0)
    return None
