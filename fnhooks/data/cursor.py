"""Iterating over the user's data, epoch after epoch, in a way that can be saved at any batch.

A `Cursor` takes the batches, and draws the random numbers, that a plain `for` loop would. On the
way it records what `position()` needs. For the data `["a", "b"]`:

    call      returns   epoch   batches_taken   prefetched
    take()    "a"       0       1               []           It began a pass with `iter(data)`.
    peek()    False     0       1               ["b"]        The pass is not over.
    take()    "b"       0       2               []
    take()    END       1       0               []           The next `take` begins a new pass.

A position that is saved after the `peek` has one batch taken and a `Prefetch`, which says how the
generators stood before "b" was fetched. A resume passes over "a", and fetches "b" again from there.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from fnhooks.data import epochs, fingerprints, loaders
from fnhooks.data.discovery import DataParts
from fnhooks.data.positions import EpochStart, Position, Prefetch, RngStates, Sharding
from fnhooks.data.sampler_state import SamplerWatch
from fnhooks.engine import kinds
from fnhooks.state import State
from fnhooks.wrappers import rng, workers

END: Any = object()  # What a fetch gives at the end of a pass. None may be a batch.

# More generators than this are too slow to capture at each step. A replay brings them back.
_MAX_GENERATORS_PER_STEP = 16
# A fingerprint takes up to 0.2 ms, so after the first batches of a pass, only some get one.
_ALL_FINGERPRINTED_UNTIL = 256
_FINGERPRINT_PERIOD = 8
_FINGERPRINTS_KEPT = 4  # From a small shuffle buffer, one batch may well be the same by chance.
_NO_STATE = State()


class Cursor:
    """The iterator over the data, and the record of how it got where it is."""

    def __init__(
        self, data: Iterable[Any], state: State = _NO_STATE, epoch: int = 0, is_saved: bool = True
    ) -> None:
        """Without `is_saved`, no checkpoint is going to hold a position, so none is checked."""
        self.data: Any = data
        self.length = loaders.length(data)
        self.is_stateful = loaders.is_stateful(data)
        self.data_parts = DataParts(data, _NO_STATE if self.is_stateful else state, is_saved)
        self.sampler_watch = SamplerWatch(self.data_parts.parts)
        # Whether a fetch within a pass is sure to leave every generator as it is.
        self.fetch_keeps_rng = loaders.fetch_keeps_rng(data) and not self.data_parts.generators
        is_replayed_by_loading = not (
            loaders.is_in_memory(data) or self.is_stateful or loaders.can_skip_by_index(data, False)
        )
        self._is_saved = is_saved
        self._fingerprints_batches = is_saved and is_replayed_by_loading

        self.epoch = epoch
        self.batches_taken = 0  # In this epoch.
        self.batch_offset = 0  # See `positions.py`.
        self.last_epoch_length = 0
        self.passes_begun = 0  # By this cursor, which may have started at any epoch.
        self.iterator: Iterator[Any] | None = None  # None between two passes.
        self.epoch_start: EpochStart | None = None  # How the latest pass began.
        self.recent_batches: dict[int, fingerprints.Fingerprint] = {}  # See `Position`.
        self.prefetched: list[Any] = []  # Fetched but not taken. The last item may be END.
        self.prefetch: Prefetch | None = None  # How things stood before those were fetched.

        # The rest serves a resume; see `seeking.py`.
        self.target: Position | None = None  # Where to go before giving another batch.
        # `begin_pass` calls `set_epoch` inside this block once, to see what that call remakes.
        self.around_set_epoch: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        # Whether the data has just loaded a `state_dict` that was saved between two passes.
        self.loaded_between_passes = False

    # Taking batches.

    def take(self) -> Any:
        """The next batch, or END once between two passes."""
        if self.prefetched:
            batch = self.prefetched.pop(0)
            self.prefetch = None
        else:
            batch = self.fetch()
        if batch is END:
            self.end_pass()
        else:
            self.batches_taken += 1
            if self._fingerprints_batches:
                self._note_recent_batch(batch)
        return batch

    def _note_recent_batch(self, batch: Any) -> None:
        """Take the fingerprint now, since the training step may change its batch."""
        number = self.batches_taken
        is_due = number <= _ALL_FINGERPRINTED_UNTIL or number % _FINGERPRINT_PERIOD == 0
        if is_due:
            self.recent_batches[number] = fingerprints.with_attributes(batch)
            later_numbers = self.recent_batches.keys() - {1}  # The first is always kept.
            if len(later_numbers) > _FINGERPRINTS_KEPT:
                del self.recent_batches[min(later_numbers)]

    def peek(self) -> bool:
        """Whether the pass is over. If not, the batch that showed it waits for `take`."""
        if not self.prefetched:
            assert self.iterator is not None
            self.prefetch = Prefetch() if self.fetch_keeps_rng else self.before_next_batch()
            self.prefetched.append(next(self.iterator, END))
        is_over = self.prefetched[0] is END
        if is_over:
            self.end_pass()
        return is_over

    def fetch(self) -> Any:
        """Get a batch or END from the data itself, without counting it. It may begin a pass."""
        if self.iterator is None:
            return self._fetch_first()
        return next(self.iterator, END)

    def _fetch_first(self) -> Any:
        may_retry = self.loaded_between_passes
        self.loaded_between_passes = False
        threads_before = set(threading.enumerate())
        batch = next(self.begin_pass(), END)
        if batch is END and may_retry and self.epoch_start:
            # A state that was taken after a pass gives the empty rest of that pass first.
            self.data_parts.restore_rng(self.epoch_start.rng_states)
            batch = next(self.begin_pass(), END)

        new_threads = set(threading.enumerate()) - threads_before
        if not all(workers.is_dataloader_thread(thread) for thread in new_threads):
            self.data_parts.has_threads = True
        if self.length != 1 and not self.data_parts.uses_model:
            # A resume in the middle of this epoch compares the first batch, to notice data that
            # has changed. An epoch of one batch has no middle, and the model will have changed.
            self._note_first_batch(batch)
        if self.passes_begun == 2 and self.epoch and self.data_parts.loaders:
            epochs.warn_if_epoch_is_stuck(self.data, self.data_parts)
        return batch

    def _note_first_batch(self, batch: Any) -> None:
        fingerprint = fingerprints.of_batch(batch)
        self.epoch_start = attrs.evolve(self.epoch_start or EpochStart(), first_batch=fingerprint)
        # The objects in a list are used again in each epoch, and the step may well change them.
        if fingerprints.has_unread_leaves(fingerprint) and not loaders.is_in_memory(self.data):
            self.recent_batches[1] = fingerprints.with_attributes(batch)

    def _extras_for_replay(self) -> dict[str, Any]:
        if self.length == 1 or not self.data_parts.extras:  # One batch is never replayed.
            return {}
        return self.data_parts.extras.copy(include_large=self._is_saved)

    def begin_pass(self, set_epoch_in_wrappers: bool = True) -> Iterator[Any]:
        """Record how things stand, call `set_epoch`, and make the pass's iterator."""
        if not loaders.is_in_memory(self.data):
            self.epoch_start = EpochStart(
                rng_states=self.data_parts.capture_rng(global_states=rng.capture()),
                workers_started=self._workers_started(),
                set_epoch_in_wrappers=set_epoch_in_wrappers,
                sampler_state=self.sampler_watch.capture(),
                extras=self._extras_for_replay(),
            )
            with self.around_set_epoch:
                epochs.set_epoch(self.data, self.data_parts, self.epoch, set_epoch_in_wrappers)
            self.around_set_epoch = contextlib.nullcontext()
        iterator: Iterator[Any] = iter(self.data)
        self.iterator = iterator
        self.passes_begun += 1
        return iterator

    def end_pass(self) -> None:
        """Leave the pass. One that gave no batch does not count as an epoch."""
        if self.batches_taken > 0:
            self.epoch += 1
        self.last_epoch_length = self.batches_taken
        self.batches_taken = 0
        self.batch_offset = 0
        self.recent_batches = {}
        self._drop_iterator()

    def _drop_iterator(self) -> None:
        self.iterator = None
        self.prefetch = None
        self.prefetched.clear()

    # Undoing a `take`.

    def before_next_batch(self) -> Prefetch:
        """What it takes to fetch the next batch a second time."""
        if self.prefetch:
            return self.prefetch
        return Prefetch(
            rng_states=self._capture_rng_quickly(global_states=rng.capture()),
            loader_state=copy.deepcopy(self._loader_state()),
        )

    def put_back(self, batches: list[Any], before: Prefetch | None) -> None:
        """Undo the taking of these batches.

        `before` is what `before_next_batch` gave before they were taken. Without it, the position
        holds the batches themselves, if a second fetch might give others.
        """
        ended_the_pass = self.batches_taken == 0
        if ended_the_pass:
            self.epoch -= 1
            self.batches_taken = self.last_epoch_length
            self.batch_offset = self.epoch_start.batch_offset if self.epoch_start else 0
            self.prefetched.insert(0, END)
        self.batches_taken -= len(batches)
        self.prefetched[:0] = batches
        if before is None:
            before = self._prefetch_holding(batches)
        self.prefetch = attrs.evolve(before, count=len(self.prefetched))

    def _prefetch_holding(self, batches: list[Any]) -> Prefetch:
        rng_states = RngStates()
        if self.epoch_start and self.batches_taken == 0:  # Fetching them again begins the pass.
            rng_states = self.epoch_start.rng_states
        keep_batches = kinds.survives_saving(batches) and not self.fetch_keeps_rng
        return Prefetch(rng_states=rng_states, batches=batches if keep_batches else [])

    # The position.

    def position(self, *, quick: bool = False) -> Position:
        """Where the cursor stands. A `quick` one is taken before each fetch, in case that fails."""
        if self.target:
            return self.target
        if not quick:
            self.data_parts.search_again()
        is_in_a_pass = bool(self.batches_taken or self.prefetched)
        rank_offset = 0
        if self.epoch_start and self.batches_taken:
            rank_offset = self.epoch_start.rank_offset
        return Position(
            epoch=self.epoch,
            batches_taken=self.batches_taken,
            batch_offset=self.batch_offset,
            rank_offset=rank_offset,
            sharding=self.sharding,
            length=self.length,
            batch_sizes=self.batch_sizes(),
            workers_started=self._workers_started(),
            sampler_state={} if is_in_a_pass else self.sampler_watch.capture(),
            rng_states=self._capture_rng_quickly() if quick else self.data_parts.capture_rng(),
            loader_state=self.prefetch.loader_state if self.prefetch else self._loader_state(),
            epoch_start=self.epoch_start if is_in_a_pass else None,
            recent_batches=dict(self.recent_batches),
            prefetch=self.prefetch,
        )

    def set_target(self, target: Position) -> None:
        """Note where to go. Going there may be slow, so it is left to `seeking.seek`."""
        self.target = target
        self.epoch = target.epoch
        self.batches_taken = target.batches_taken
        self.batch_offset = target.batch_offset
        self.recent_batches = dict(target.recent_batches)
        self._drop_iterator()

    def continue_without_seeking(self, used_iterator: Any, prefetched: Sequence[Any]) -> None:
        """Drop the target, since the data is an iterator that stands there already.

        This serves a state that is passed to `fit` again in the same process. The earlier run left
        `used_iterator` in the middle of a pass, and had fetched `prefetched` from it. Those batches
        count only if `used_iterator` is this cursor's data.
        """
        is_same_iterator = used_iterator is self.data
        if not is_same_iterator:
            prefetched = ()
        target = self.target
        self.target = None
        if target is None or not (self.batches_taken or prefetched):
            return
        if is_same_iterator and isinstance(self.data, Iterator):
            self.iterator = self.data  # At `iter`, a hand-written iterator might begin anew.
        else:
            self.iterator = iter(self.data)
        self.passes_begun = 1
        self.epoch_start = target.epoch_start
        self.prefetch = target.prefetch
        self.prefetched = list(prefetched)

    def _capture_rng_quickly(self, global_states: dict[str, Any] | None = None) -> RngStates:
        if self.batches_taken and len(self.data_parts.generators) > _MAX_GENERATORS_PER_STEP:
            return RngStates(global_states=global_states)
        return self.data_parts.capture_rng(global_states)

    def _loader_state(self) -> Any:
        # Before its first pass, asking torchdata's loader for its state draws random numbers.
        if self.is_stateful and self.passes_begun:
            return self.data.state_dict()
        return None

    # Facts about the data.

    def epoch_length(self) -> int | None:
        """The batches of this epoch, which may not be `length` after a change of batch size."""
        if not self.batch_offset or self.length is None:
            return self.length
        loader = self.data_parts.loaders[0]
        is_streamed = loaders.is_streamed([loader.dataset])
        samples = loaders.length(loader.dataset if is_streamed else loader.sampler) or 0
        batch_sampler = loader.batch_sampler
        return loaders.count_batches(
            samples + self.batch_offset, batch_sampler.batch_size, batch_sampler.drop_last
        )

    def batch_sizes(self) -> list[int | None]:
        return [loaders.batch_size(loader) for loader in self.data_parts.loaders]

    @functools.cached_property
    def sharding(self) -> Sharding | None:
        """How the ranks share the samples, if another number of ranks could finish the epoch."""
        if len(self.data_parts.loaders) != 1:
            return None
        loader = self.data_parts.loaders[0]
        sharding = loaders.sharding(loader)
        if sharding and loaders.can_rebatch(self.data, loader):
            return sharding
        return None

    def _workers_started(self) -> bool:
        return any(workers.workers_started(loader) for loader in self.data_parts.loaders)
