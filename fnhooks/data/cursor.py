"""A position in the user's data, and the way back to it in a new process."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from torch.utils.data import DataLoader

from fnhooks.base import ranks, rng, wrappers
from fnhooks.base.messages import warn
from fnhooks.data import loaders

Place: TypeAlias = dict[str, Any]

END: Any = object()


def place_at(epoch: int, taken: int) -> Place:
    """A place of which only the counters are known."""
    unknown = dict.fromkeys(("length", "start", "generators", "loader", "peek"))
    return {"epoch": epoch, "taken": taken, "workers_started": False, **unknown}


class Cursor:
    """Pass after pass over the data. It draws exactly what a plain `for` loop would draw."""

    def __init__(self, data: Iterable[Any], skip_by_index: bool = False) -> None:
        self.data: Any = data
        self.length = loaders.length(data)
        self.epoch = self.taken = self.last_length = 0
        self.ahead: list[Any] = []  # What is fetched but not taken; END may be the last of it.
        self._skip_by_index = skip_by_index
        self._stateful, self._in_memory = loaders.is_stateful(data), loaders.is_in_memory(data)
        self._generators = loaders.generators(data)
        self._epoch_setters = loaders.epoch_setters(data)
        self._items: Iterator[Any] | None = None
        self._start: Place | None = None  # How the latest pass began.
        self._peek: Place | None = None  # How things stood before `ahead` was fetched.
        self._goal: Place | None = None  # Where `seek` will go.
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
        return batch

    def peek(self) -> bool:
        """Whether the pass is over. If not, the batch that showed it waits for `take`."""
        if not self.ahead:
            assert self._items is not None
            self._peek = self.mark()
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
        self.taken -= len(batches)
        self.ahead[:0] = batches + [END] * ended
        unmarked = (not self.taken and self._start) or {"generators": None}
        self._peek = {"loader": None, **(mark or unmarked), "count": len(self.ahead)}

    def end_pass(self) -> None:
        self.epoch += self.taken > 0
        self.last_length, self.taken, self._items, self._peek = self.taken, 0, None, None
        self.ahead.clear()

    def close(self) -> None:
        """Let go of the iterator, which ends a loader's workers."""
        self._items = None

    def _begin(self) -> Iterator[Any]:
        if not self._in_memory:
            self._start = {**self._random(), "workers_started": wrappers.workers_started(self.data)}
        for set_epoch in self._epoch_setters:
            set_epoch(self.epoch)
        items: Iterator[Any] = iter(self.data)
        self._items, self._used = items, True
        return items

    def _random(self) -> Place:
        return {"rng": rng.capture(), "generators": list(map(rng.get_state, self._generators))}

    def _set_random(self, saved: Place) -> None:
        if "rng" in saved:
            rng.restore(saved["rng"])
        if len(saved["generators"] or ()) == len(self._generators):
            for generator, state in zip(self._generators, saved["generators"] or (), strict=True):
                rng.set_state(generator, state)

    def _loader_state(self) -> Any:
        # Before its first pass, asking torchdata's loader for its state draws random numbers.
        return self.data.state_dict() if self._stateful and self._used else None

    def place(self) -> Place:
        return self._goal or {
            "epoch": self.epoch,
            "taken": self.taken,
            "length": self.length,
            "start": self._start if self.taken or self.ahead else None,
            "workers_started": wrappers.workers_started(self.data),
            "generators": list(map(rng.get_state, self._generators)),
            "loader": self._peek["loader"] if self._peek else self._loader_state(),
            "peek": self._peek,
        }

    def aim(self, place: Place) -> None:
        """Note where to go. Going there may be slow, so it waits until `seek`."""
        self._goal, self.epoch, self.taken = place, place["epoch"], place["taken"]
        self._items = self._peek = None
        self.ahead.clear()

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
        if self.taken and goal["length"] not in (None, self.length):
            _inexact(f"the data had {goal['length']} batches and now has {self.length}")
        outside = rng.capture()
        with rng.preserved():
            started = (goal["start"] or goal)["workers_started"]
            own_state = self._stateful and goal["loader"] is not None
            if isinstance(self.data, DataLoader) and self.data.num_workers:
                _check_workers(self.data, started, own_state and self.taken > 0)
            loaders.drop_workers(self.data)
            if own_state:
                self._load(goal)
            elif self.taken:
                self._skip(goal, started, outside)
            elif started:
                iter(self.data)
            if goal["peek"]:
                self._fetch_again(goal["peek"])
        self._set_random(goal)
        self._goal = None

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
        if goal["start"]:
            self._set_random(goal["start"])
        items = self._begin()
        self._start = goal["start"] or self._start
        return items

    def _skip(self, goal: Place, started: bool, outside: dict[str, Any]) -> None:
        data = self.data
        if loaders.is_indexed(data) and (
            self._skip_by_index or not data.num_workers or loaders.is_surely_fixed(data)
        ):
            with loaders.indices_of(data) as indices:
                if started:
                    iter(data)
                # Workers are handed indices within `iter`; without workers, at each `next`.
                indices.skip = self.taken if data.num_workers else 0
                self._begin_again(goal)
            if not data.num_workers:
                _discard(itertools.islice(indices.current, self.taken), outside)
            return
        if started:
            iter(data)
        done: Iterable[Any] = itertools.islice(self._begin_again(goal), self.taken)
        if not self._in_memory and ranks.is_main():
            from tqdm.auto import tqdm

            done = tqdm(done, "fnhooks: replaying finished batches", self.taken, mininterval=1)
        _discard(done, outside)


def _discard(done: Iterable[Any], outside: dict[str, Any]) -> None:
    first = None
    for _ in done:
        first = first or rng.capture()
    last = rng.capture()
    if first and (shared := rng.changed(first, last) & rng.changed(last, outside)):
        _inexact(
            f"the data draws from the global {' and '.join(sorted(shared))} generator between "
            "batches, and so does training. That is harmless unless the data keeps what it drew "
            "(a shuffle buffer, a batch fetched ahead); to be sure, give it a generator of its own"
        )


def _check_workers(loader: Any, started: bool, own_state: bool) -> None:
    if (started or own_state) and loaders.seems_random(loader):
        cause = "persistent workers are seeded only once" if started else "its state omits theirs"
        _inexact(f"the dataset draws random numbers in the loader's workers, and {cause}")


def _inexact(cause: str) -> None:
    warn(f"this resume may not be exact: {cause}")
