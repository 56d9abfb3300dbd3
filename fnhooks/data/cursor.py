"""A position in the user's data, pass after pass."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from fnhooks.base import fingerprints, nested, rng
from fnhooks.data import loaders
from fnhooks.data.discovery import DataParts
from fnhooks.data.epochs import check_arrived, setters
from fnhooks.data.positions import EpochStart, LookAhead, Position, Sharing
from fnhooks.data.sampler_state import SamplerWatch
from fnhooks.state import State
from fnhooks.wrappers import workers

END: Any = object()

_MOST_MARKED = 16  # More generators are too slow to note at each step. A replay brings them back.
_NO_STATE = State()


class Cursor:
    """It takes the batches, and draws the numbers, that a plain `for` loop would."""

    def __init__(self, data: Iterable[Any], state: State = _NO_STATE) -> None:
        self.data: Any = data
        self.length, self.stateful = loaders.length(data), loaders.is_stateful(data)
        self.data_parts = DataParts(data, _NO_STATE if self.stateful else state)
        self.carryover = SamplerWatch(self.data_parts.parts)
        self.is_quiet = loaders.fetches_quietly(data) and not self.data_parts.generators
        self.epoch = self.taken = self.shift = self.last_length = self.passes = 0
        self.items: Iterator[Any] | None = None
        self.start: EpochStart | None = None  # How the latest pass began.
        self.ahead: list[Any] = []  # What is fetched but not taken; END may be the last of it.
        self.peeked: LookAhead | None = None  # How things stood before that was fetched.
        self.target: Position | None = None  # Where it is to go, before it gives another batch.
        # After a resume, it looks at the data before and after the next `set_epoch`.
        self.watching: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self.just_loaded = False  # Whether the data has been given a state from between passes.

    def take(self) -> Any:
        """The next batch, or END once between two passes."""
        if self.ahead:
            batch, self.peeked = self.ahead.pop(0), None
        elif self.items is not None:
            batch = next(self.items, END)
        else:
            batch = self.first()
        if batch is END:
            self.end_pass()
        else:
            self.taken += 1
        return batch

    def first(self) -> Any:
        """Begin a pass, and fetch from it."""
        retry, self.just_loaded = self.just_loaded, False
        threads = set(threading.enumerate())
        batch = next(self.begin(), END)
        if batch is END and retry and self.start:
            # A state that was taken after a pass gives the empty rest of that pass first.
            self.data_parts.restore(self.start)
            batch = next(self.begin(), END)
        started = set(threading.enumerate()) - threads
        self.data_parts.has_threads |= not all(map(workers.is_loaders_thread, started))
        if self.length != 1 and not self.data_parts.moves_on:
            self.start = attrs.evolve(
                self.start or EpochStart(), first=fingerprints.of_batch(batch)
            )
        if self.passes == 2 and self.epoch and self.data_parts.loaders:
            check_arrived(self.data, self.data_parts)
        return batch

    def begin(self, wrapped_too: bool = True) -> Iterator[Any]:
        if not loaders.is_in_memory(self.data):
            self.start = EpochStart(
                rng=rng.capture(),
                **self.data_parts.draws(),
                workers_started=self._workers_started(),
                wrapped_too=wrapped_too,
                carried=self.carryover.so_far(),
                extras=self.data_parts.extras_now(),
            )
            with self.watching:
                for set_epoch in setters(self.data, self.data_parts, wrapped_too):
                    set_epoch(self.epoch)
            self.watching = contextlib.nullcontext()
        items: Iterator[Any] = iter(self.data)
        self.items, self.passes = items, self.passes + 1
        return items

    def peek(self) -> bool:
        """Whether the pass is over. If not, the batch that showed it waits for `take`."""
        if not self.ahead:
            assert self.items is not None
            self.peeked = LookAhead() if self.is_quiet else self.mark()
            self.ahead.append(next(self.items, END))
        if over := self.ahead[0] is END:
            self.end_pass()
        return over

    def mark(self) -> LookAhead:
        """What it takes to fetch the next batch again."""
        if self.peeked:
            return self.peeked
        return LookAhead(
            rng=rng.capture(), **self._quick_draws(), loader=copy.deepcopy(self._own_state())
        )

    def _quick_draws(self) -> dict[str, Any]:
        many = self.taken and len(self.data_parts.generators) > _MOST_MARKED
        return {} if many else self.data_parts.draws()

    def put_back(self, batches: list[Any], mark: LookAhead | None) -> None:
        """Undo the taking of these batches. Without a mark, the place holds them if it must."""
        if ended := not self.taken:
            self.epoch, self.taken = self.epoch - 1, self.last_length
            self.shift = self.start.shift if self.start else 0
        self.taken -= len(batches)
        self.ahead[:0] = batches + [END] * ended
        if mark is None:
            before = self.start.stored() if self.start and not self.taken else {}
            kept = batches if nested.survives_saving(batches) and not self.is_quiet else []
            mark = LookAhead.of(before | {"batches": kept})
        self.peeked = attrs.evolve(mark, count=len(self.ahead))

    def end_pass(self) -> None:
        self.epoch += self.taken > 0
        self.last_length, self.taken, self.shift = self.taken, 0, 0
        self.items = self.peeked = None
        self.ahead.clear()

    def pass_length(self) -> int | None:
        """The batches of this pass, which are not `length` after a change of batch size."""
        if not self.shift or self.length is None:
            return self.length
        loader = self.data_parts.loaders[0]
        streamed = loaders.is_streamed([loader.dataset])
        samples = loaders.length(loader.dataset if streamed else loader.sampler)
        whole, rest = divmod((samples or 0) + self.shift, loader.batch_sampler.batch_size)
        return int(whole + (rest > 0 and not loader.batch_sampler.drop_last))

    @functools.cached_property
    def sharing(self) -> Sharing | tuple[()]:
        found = self.data_parts.loaders
        sharing = loaders.sharing(found[0]) if len(found) == 1 else ()
        return sharing if sharing and loaders.can_rebatch(self.data, found[0]) else ()

    def _workers_started(self) -> bool:
        return any(map(workers.workers_started, self.data_parts.loaders))

    def _own_state(self) -> Any:
        # Before its first pass, asking torchdata's loader for its state draws random numbers.
        return self.data.state_dict() if self.stateful and self.passes else None

    def position(self, *, quick: bool = False) -> Position:
        """A `quick` one is taken before each fetch, in case that fails."""
        if self.target:
            return self.target
        if not quick:
            self.data_parts.search_again()
        in_a_pass = self.taken or self.ahead
        return Position(
            epoch=self.epoch,
            taken=self.taken,
            shift=self.shift,
            lag=self.start.lag if self.start and self.taken else 0,
            sharing=self.sharing,
            length=self.length,
            batch_sizes=list(map(loaders.batch_size, self.data_parts.loaders)),
            workers_started=self._workers_started(),
            carried={} if in_a_pass else self.carryover.so_far(),
            **self._quick_draws() if quick else self.data_parts.draws(),
            loader=self.peeked.loader if self.peeked else self._own_state(),
            start=self.start if in_a_pass else None,
            peek=self.peeked,
        )

    def set_target(self, place: Position) -> None:
        """Note where to go. Going there may be slow, so it is left to `seeking.seek`."""
        self.target, self.epoch, self.taken, self.shift = (
            place,
            place.epoch,
            place.taken,
            place.shift,
        )
        self.items = self.peeked = None
        self.ahead.clear()
