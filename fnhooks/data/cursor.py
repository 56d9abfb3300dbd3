"""A position in the user's data, and the way back to it in a new process."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from toolz import dissoc, valmap
from torch.utils.data import DataLoader

from fnhooks.base import rng, wrappers
from fnhooks.data import doubts, loaders
from fnhooks.data.carryover import Carryover
from fnhooks.data.indices import indices_of
from fnhooks.data.replaying import discard

Place: TypeAlias = dict[str, Any]

END: Any = object()


def place_at(epoch: int, taken: int) -> Place:
    """A place of which only the counters are known."""
    unknown = dict.fromkeys(("length", "start", "generators", "loader", "peek"))
    return {"epoch": epoch, "taken": taken, "workers_started": False, **unknown}


def without_checks(place: Place) -> Place:
    """The place, less what would show that the data is not as it was."""
    start = place["start"] and dissoc(place["start"], "first", "carried")
    return dissoc(place, "carried") | {"start": start}  # type: ignore[no-any-return]


class Cursor:
    """Pass after pass over the data. It draws exactly what a plain `for` loop would draw."""

    def __init__(self, data: Iterable[Any], skip_by_index: bool = False) -> None:
        self.data: Any = data
        self.length = loaders.length(data)
        self.epoch = self.taken = self.last_length = 0
        self.shift = 0  # After a change of batch size, the samples that this pass's first lacks.
        self.ahead: list[Any] = []  # What is fetched but not taken; END may be the last of it.
        self._by_index = loaders.can_skip_by_index(data, skip_by_index)
        self._stateful, self._in_memory = loaders.is_stateful(data), loaders.is_in_memory(data)
        # Looking through the data can be slow, so it is done here and not again.
        self.parts = loaders.parts(data)
        self._loaders = loaders.loaders_among(self.parts)
        self._stock, self._others = loaders.stock_generators(data), loaders.other_generators(data)
        self.generators = [*self._stock, *self._others.values()]
        self.has_workers = any(loader.num_workers > 0 for loader in self._loaders)
        self.is_quiet = loaders.fetches_quietly(data) and not self.generators
        self._carryover = Carryover(self.parts, self.generators)
        setters = functools.partial(loaders.epoch_setters, data, self.parts)
        self._epoch_setters = functools.cache(setters)
        self._items: Iterator[Any] | None = None
        self._start: Place | None = None  # How the latest pass began.
        self._peek: Place | None = None  # How things stood before `ahead` was fetched.
        self._goal: Place | None = None  # Where `seek` will go.
        self._passes = 0
        self._used = self._just_loaded = False

    def take(self) -> Any:
        """The next batch, or END once between two passes."""
        if self.ahead:
            batch, self._peek = self.ahead.pop(0), None
        elif self._items is not None:
            batch = next(self._items, END)
        else:
            batch = self._first()
        if batch is END:
            self.end_pass()
        else:
            self.taken += 1
        return batch

    def _first(self) -> Any:
        retry, self._just_loaded = self._just_loaded, False
        batch = next(self._begin(), END)
        if batch is END and retry and self._start:
            # A state that was taken after a pass gives the empty rest of that pass first.
            self._set_random(self._start)
            batch = next(self._begin(), END)
        if self._start and not (self._by_index or self._stateful):  # A resume would replay it.
            self._start["first"] = doubts.batch_digest(batch)
        if self._passes == 2 and self.epoch and self._loaders:
            doubts.check_epoch_arrived(self.data, self.parts)
        return batch

    def peek(self) -> bool:
        """Whether the pass is over. If not, the batch that showed it waits for `take`."""
        if not self.ahead:
            assert self._items is not None
            self._peek = {"generators": None, "loader": None} if self.is_quiet else self.mark()
            self.ahead.append(next(self._items, END))
        if over := self.ahead[0] is END:
            self.end_pass()
        return over

    def mark(self) -> Place:
        """What it takes to fetch the next batch again."""
        return self._peek or {**self._random(), "loader": copy.deepcopy(self._loader_state())}

    def put_back(self, batches: list[Any], mark: Place | None) -> None:
        """Undo the taking of these batches. Without a mark, that drew no random number."""
        if ended := not self.taken:
            self.epoch, self.taken = self.epoch - 1, self.last_length
            self.shift = (self._start or {}).get("shift", 0)
        self.taken -= len(batches)
        self.ahead[:0] = batches + [END] * ended
        unmarked = (not self.taken and self._start) or {"generators": None}
        self._peek = {"loader": None, **(mark or unmarked), "count": len(self.ahead)}

    def end_pass(self) -> None:
        self.epoch += self.taken > 0
        self.last_length, self.taken, self.shift = self.taken, 0, 0
        self._items = self._peek = None
        self.ahead.clear()

    def close(self) -> None:
        """Let go of the iterator, which ends a loader's workers."""
        self._items = None

    def pass_length(self) -> int | None:
        """The batches of this pass, which are not `length` after a change of batch size."""
        if not self.shift or self.length is None:
            return self.length
        loader = self._loaders[0]
        streamed = loaders.is_streamed([loader.dataset])
        samples = loaders.length(loader.dataset if streamed else loader.sampler)
        whole, rest = divmod((samples or 0) + self.shift, loader.batch_sampler.batch_size)
        return int(whole + (rest > 0 and not loader.batch_sampler.drop_last))

    def _begin(self, wrapped_too: bool = True) -> Iterator[Any]:
        if not self._in_memory:
            self._start = self._random() | {"workers_started": self._workers_started()}
            self._start |= {"wrapped_too": wrapped_too, "carried": self._carryover.so_far()}
            for set_epoch in self._epoch_setters(not wrapped_too):
                set_epoch(self.epoch)
        items: Iterator[Any] = iter(self.data)
        self._items, self._used, self._passes = items, True, self._passes + 1
        return items

    def _workers_started(self) -> bool:
        return any(map(wrappers.workers_started, self._loaders))

    def _own_random(self) -> Place:
        return {
            "generators": list(map(rng.get_state, self._stock)),
            "others": valmap(rng.get_state, self._others),
        }

    def _random(self) -> Place:
        return {"rng": rng.capture(), **self._own_random()}

    def _set_random(self, saved: Place) -> None:
        stock, others = self._stock, self._others
        if "rng" in saved:
            rng.restore(saved["rng"])
        if len(saved["generators"] or ()) == len(stock):
            for generator, state in zip(stock, saved["generators"] or (), strict=True):
                rng.set_state(generator, state)
        for path in others.keys() & saved.get("others", {}).keys():
            rng.set_state(others[path], saved["others"][path])

    def _loader_state(self) -> Any:
        # Before its first pass, asking torchdata's loader for its state draws random numbers.
        return self.data.state_dict() if self._stateful and self._used else None

    def place(self) -> Place:
        return self._goal or {
            "epoch": self.epoch,
            "taken": self.taken,
            "shift": self.shift,
            "length": self.length,
            "batch_sizes": list(map(loaders.batch_size, self._loaders)),
            "start": self._start if self.taken or self.ahead else None,
            "workers_started": self._workers_started(),
            "carried": {} if self.taken or self.ahead else self._carryover.so_far(),
            **self._own_random(),
            "loader": self._peek["loader"] if self._peek else self._loader_state(),
            "peek": self._peek,
        }

    def aim(self, place: Place) -> None:
        """Note where to go. Going there may be slow, so it waits until `seek`."""
        self._goal = place = self._in_todays_batches(place)
        self.epoch, self.taken, self.shift = place["epoch"], place["taken"], place.get("shift", 0)
        self._items = self._peek = None
        self.ahead.clear()

    def _in_todays_batches(self, place: Place) -> Place:
        """The same sample, if the batch size has changed."""
        now = list(map(loaders.batch_size, self._loaders))
        then = place.get("batch_sizes", now)
        if not place["taken"]:
            return place if then == now else place | {"peek": None}
        if then == now or len(then) != len(now):
            if place["length"] in (None, self.length):
                return place
            doubt = f"the data had {place['length']} batches and now has {self.length}"
        else:
            doubt = (
                f"the batch size was {then} and is now {now}, and this data cannot go on from the "
                "same sample. Change it at an epoch's end, or use a plain DataLoader"
            )
        moved = {"length": self.length, "batch_sizes": now, "shift": 0, "doubt": doubt}
        moved["start"] = place["start"] and dissoc(place["start"], "first")
        if then != now and len(then) == len(now) == 1 and then[0] and now[0]:
            samples = place["taken"] * then[0] - place.get("shift", 0)
            moved |= {"taken": -(-samples // now[0]), "peek": None}
            if loaders.can_rebatch(self.data, self._loaders[0]):
                moved |= {"shift": -samples % now[0], "doubt": None}
        return place | moved

    def go_on(self, ahead: list[Any]) -> None:
        """Skip nothing: the data is an iterator that stands at the goal already."""
        goal, self._goal = self._goal, None
        if goal and (self.taken or ahead):
            self._items, self._used = iter(self.data), True
            self._start, self._peek, self.ahead = goal["start"], goal["peek"], list(ahead)

    def seek(self) -> None:
        """Go to the place given to `aim`. The global generators are left as they are."""
        if (goal := self._goal) is None:
            return
        outside = rng.capture()
        with rng.preserved():
            started = (goal["start"] or goal)["workers_started"]
            own_state = self._stateful and goal["loader"] is not None
            if doubt := goal.get("doubt") or self._doubt(goal, started, own_state):
                doubts.inexact(doubt)
            for loader in self._loaders:
                wrappers.drop_workers(loader)
            if own_state:
                self._load(goal)
            elif self.taken:
                if (shown := self._skip(goal, started, outside)) and not doubt:
                    doubts.inexact(shown)
            elif started:
                self._start_workers()
            if goal["peek"]:
                self._fetch_again(goal["peek"])
        self._set_random(goal)
        self._goal = None

    def _doubt(self, goal: Place, started: bool, own_state: bool) -> str | None:
        """What can be seen to stand in the way of an exact resume, before it is tried."""
        if own_state and getattr(self.data, "has_cursors", False):  # Those check for themselves.
            return None
        doubt = doubts.of_loaders(self.parts, self.taken > 0, started, own_state)
        if doubt or own_state:
            return doubt
        carried = (goal["start"] or goal).get("carried", {})
        return self._carryover.lost(carried, between_passes=self.epoch > 0 and not self.taken)

    def _start_workers(self) -> None:
        """A loader whose workers are running draws less at the start of a pass."""
        for loader in self._loaders:
            if loader.persistent_workers:
                iter(loader)

    def _fetch_again(self, peek: Place) -> None:
        self._set_random(peek)
        self._peek = peek
        for _ in range(peek.get("count", 1)):
            self.ahead.append(self._first() if self._items is None else next(self._items, END))

    def _load(self, goal: Place) -> None:
        self.data.load_state_dict(goal["loader"])
        self._used = True
        if self.taken:
            self._begin_again(goal)
        elif isinstance(self.data, DataLoader):
            iter(self.data)  # torchdata applies its state here, and draws more than at other times.
        else:
            self._just_loaded = True

    def _begin_again(self, goal: Place) -> Iterator[Any]:
        if start := goal["start"]:
            self._set_random(start)
        # A pass that version 1 began goes on as it was: it set no epoch inside a user's wrapper.
        items = self._begin(not start or start.get("wrapped_too", False))
        if start := start or self._start:
            self._start = start | {"shift": self.shift}
        return items

    def _skip(self, goal: Place, started: bool, outside: dict[str, Any]) -> str | None:
        """Pass over the finished batches. Returns any doubt that this has raised."""
        data, by_index = self.data, self._by_index
        only = self._loaders[0] if len(self._loaders) == 1 else None
        with contextlib.ExitStack() as stack:
            indices = None
            if only is not None and (loaders.is_indexed(only) or self.shift):
                indices = stack.enter_context(indices_of(only))
            if started:
                self._start_workers()
            if indices is not None:
                # Workers are handed indices within `iter`; without workers, at each `next`.
                indices.skip = self.taken if by_index and data.num_workers else 0
                indices.shift = self.shift
            items = self._begin_again(goal)
            if by_index and indices is not None:
                items = iter(()) if data.num_workers else indices.current
            replay = discard(items, self.taken, visibly=not by_index and not self._in_memory)
        if replay is None:
            return None
        if not by_index and (goal["start"] or {}).get("first", replay.first) != replay.first:
            return doubts.ANOTHER_BATCH
        # A wrapper that has asked its loader for no more than it gave holds nothing back.
        wrapped = not by_index and loaders.is_indexed(only)
        if wrapped and indices is not None and indices.served == self.taken:
            return None
        drawn = rng.changed(replay.after_first, replay.after_last)
        shared = drawn & rng.changed(replay.after_last, outside)
        return doubts.shared_generators(shared) if shared else None
