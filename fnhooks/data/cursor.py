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
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from fnhooks.data import fingerprints, loaders
from fnhooks.data.attributes import Attributes
from fnhooks.data.discovery import NO_STATE, DataParts, Epochs
from fnhooks.data.positions import EpochStart, Position, Prefetch, RngStates, Sharding
from fnhooks.engine.kinds import has_state_dict
from fnhooks.state import State
from fnhooks.wrappers import rng, workers

if TYPE_CHECKING:  # These are loaded only for data that needs them.
    from fnhooks.data.batch_indices import BatchIndices
    from fnhooks.data.journal import Journal
    from fnhooks.data.worker_states import WorkerLink

END: Any = object()  # What a fetch gives at the end of a pass. None may be a batch.

# More generators than this are too slow to capture at each step. A replay brings them back.
_MAX_GENERATORS_PER_STEP = 16


class Cursor:
    """The iterator over the data, and the record of how it got where it is.

    Args:
        data: Any iterable.
        state: That of the run, whose extras the data may use.
        epoch: The one to begin with.
        is_saved: Whether a checkpoint is going to hold a position.
        earlier: What has watched the data's attributes in an earlier call of `fit`.
    """

    def __init__(
        self,
        data: Iterable[Any],
        state: State = NO_STATE,
        epoch: int = 0,
        is_saved: bool = True,
        earlier: Attributes | None = None,
    ) -> None:
        self.data: Any = data
        self.length = loaders.length(data)
        self._is_saved = is_saved

        # A resume gets back to a batch in one of three ways: it loads the `state_dict` of
        # `state_holder`, it skips the indices of `indexed`, or it replays the batches.
        self.state_holder = loaders.state_holder(data)
        self.data_parts = DataParts(
            data, state if self.state_holder is None else NO_STATE, is_saved
        )
        if any(map(workers.is_hf_shuffle_buffer, self.data_parts.parts)):
            self.state_holder = None  # Its state would lack the samples in that buffer.
        self.indexed = loaders.indexed_loader(data) if self.state_holder is None else None
        has_short_cut = self.state_holder is not None or self.indexed is not None
        self.is_replayed = not has_short_cut and not loaders.is_in_memory(data)
        # Whether a resume can repeat a fetch without a note of how the generators stood before it.
        self.can_fetch_again = self.is_replayed or loaders.fetch_keeps_rng(data)

        self.epochs = Epochs(self.data_parts)
        self.attributes = Attributes(self.data_parts.holders(), of_data=True, earlier=earlier)
        self.split = self.data_parts.split() if is_saved else {}
        self.contents = self.data_parts.contents() if is_saved else None
        self.links = [self._link(loader) for loader in self.data_parts.loaders]

        self.epoch = epoch
        self.batches_taken = 0  # In this epoch.
        self.batch_offset = 0  # See `positions.py`.
        self.rank_offset = 0
        self._end_of_last_pass = (0, 0, 0)  # Those three, for `put_back`.
        self.passes_begun = 0  # By this cursor, which may have started at any epoch.
        self.iterator: Iterator[Any] | None = None  # None between two passes.
        self.first_batch: int | None = None  # The checksum of the latest pass's.
        self.prefetched: list[Any] = []  # Fetched but not taken. The last item may be END.
        self.prefetch: Prefetch | None = None  # How things stood before those were fetched.

        # The number of samples that the loader has collated into a batch. It is 0 if not known.
        self.size = 0  # Of the batch taken last.
        loader = workers.bare_loader(data)
        is_batched = workers.is_loader(loader) and loader.batch_sampler is not None
        self.full_size = (is_batched and loaders.batch_size(loader)) or 1
        self._cuts_evenly = is_batched and loaders.cuts_evenly(data, loader)
        # A loader that has a state would save the means of counting with it.
        self._counts_samples = is_batched and not self._cuts_evenly and not has_state_dict(loader)
        self._with_size: Callable[[Any], tuple[Any, int | None]] | None = None
        self._fetched_sizes: deque[int] = deque(maxlen=1024)  # Of the latest fetches.
        self._samples = 0  # In a pass, if it is cut evenly.

        # Where a replay would begin, and the passes since.
        self.epoch_start: EpochStart | None = None
        self.fetches_by_pass: list[int] = []
        self.journals: list[Journal] = []
        self.later_starts: list[Any] = []
        self._journal: Journal | None = None  # That of this pass, if it watches whole fetches.
        # From one pass to the next. Of one in an attribute, the first pass will tell.
        in_attributes = set(map(id, self.attributes.iterators()))
        self._keeps_an_iterator = self.state_holder is None and any(
            id(iterator) not in in_attributes for iterator in self.data_parts.iterators()
        )
        self._has_new_iterator = False  # Which may turn out to be kept.
        self._carried_at_pass_start = self.attributes.carried()
        self._unsaved_at_pass_start: dict[Any, Any] = {}

        # The rest serves a resume; see `seeking.py`.
        self.target: Position | None = None  # Where to go before giving another batch.
        self.journals_to_replay: list[Any] = []
        self.indices: BatchIndices | None = None  # The stand-in for the next pass.
        self.set_epoch_in_wrappers = True
        # Whether the data has just loaded a `state_dict` that was saved between two passes.
        self.loaded_between_passes = False

    def _link(self, loader: Any) -> WorkerLink | None:
        """The link to the loader's workers, if a resume or `set_epoch` needs one."""
        if not loader.num_workers or loaders.loads_without_rng(loader):
            return None
        may_skip = self._is_saved and loader is self.indexed and getattr(loader, "in_order", True)
        needs_reports = may_skip or self._counts_batches_of(loader)
        if not (loader.persistent_workers or needs_reports):
            return None
        from fnhooks.data.worker_states import WorkerLink

        return WorkerLink(loader)

    def _counts_batches_of(self, loader: Any) -> bool:
        return loader is self.state_holder and workers.is_of_torchdata(loader)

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
            if self._cuts_evenly:
                samples_before = (self.batches_taken - 1) * self.full_size - self.batch_offset
                self.size = max(0, min(self.full_size, self._samples - samples_before))
            elif len(self._fetched_sizes) > len(self.prefetched):
                self.size = self._fetched_sizes[-1 - len(self.prefetched)]
        return batch

    def peek(self) -> bool:
        """Whether the pass is over. If not, the batch that showed it waits for `take`."""
        if not self.prefetched:
            assert self.iterator is not None
            self.prefetch = Prefetch() if self.can_fetch_again else self.before_next_batch()
            self.prefetched.append(self.fetch())
        is_over = self.prefetched[0] is END
        if is_over:
            self.end_pass()
        return is_over

    def fetch(self) -> Any:
        """Get a batch or END from the data itself, without counting it. It may begin a pass."""
        if self.iterator is None:
            return self._fetch_first()
        if self._journal is None:
            batch = next(self.iterator, END)
        else:
            batch = self._journal.fetch(functools.partial(next, self.iterator, END))
        self.fetches_by_pass[-1] += 1
        return self._received(batch) if self._with_size or self.links else batch

    def _received(self, item: Any) -> Any:
        """The batch in what the data's iterator has given."""
        if self._with_size:
            item, size = (END, 0) if item is END else self._with_size(item)
            self._fetched_sizes.append(size or 0)
        link = self.links[0] if self.links else None
        if link and item is not END and self._counts_batches_of(link.loader):
            link.count_batch()
        return item

    # Beginning and ending a pass.

    def _fetch_first(self) -> Any:
        may_retry = self.loaded_between_passes
        self.loaded_between_passes = False
        threads_before = set(threading.enumerate())
        batch = self.begin_pass(fetch=True)
        if batch is END and may_retry and self.epoch_start:
            # A state that was taken after a pass gives the empty rest of that pass first.
            self.data_parts.restore_rng(self.epoch_start.rng_states)
            batch = self.begin_pass(fetch=True)

        new_threads = set(threading.enumerate()) - threads_before
        if not all(map(workers.is_dataloader_thread, new_threads)):
            self.data_parts.has_threads = True
        if self.data_parts.has_threads:  # A thread draws at any time, and not within a fetch.
            self._journal = None
        # A resume in the middle of this epoch compares the first batch, to notice data that has
        # changed. An epoch of one batch has no middle, and the model will have changed.
        is_compared = self.length != 1 and not self.data_parts.uses_model
        self.first_batch = fingerprints.of_batch(batch) if is_compared else None
        return batch

    def begin_pass(self, fetch: bool) -> Any:
        """Note how things stand, call `set_epoch` and `iter`, and perhaps fetch the first batch."""
        self.passes_begun += 1
        if loaders.is_in_memory(self.data):
            self.fetches_by_pass = [1]
            self.iterator = iter(self.data)
            return next(self.iterator, END) if fetch else None

        start = self._start_here()
        carries_more = self._carries_more()
        self._carried_at_pass_start = self.attributes.carried()
        self._unsaved_at_pass_start = self.attributes.unsaved()
        iterators_before = self.attributes.iterators()
        journal = self._new_journal()
        self._journal = journal if self.is_replayed else None
        begin = functools.partial(self._iterate, journal, fetch)
        batch = begin() if self._journal is None else self._journal.fetch(begin)

        self._note_iterators(iterators_before)
        if self.epoch_start is None or not (carries_more or self._keeps_an_iterator):
            at_pass_start = [link.at_pass_start if link else None for link in self.links]
            self.epoch_start = attrs.evolve(start, workers=at_pass_start)
            self.fetches_by_pass = []
            self.journals = []
            self.later_starts = []
        elif not self.is_replayed:
            self.later_starts.append(start.rng_states.global_states)
        self.fetches_by_pass.append(1)
        if journal is not None:
            journal.limit = max(1, journal.limit - sum(map(len, self.journals)))
            self.journals.append(journal)
        return batch

    def _start_here(self) -> EpochStart:
        extras = self.data_parts.extras
        is_never_replayed = self.length == 1 and self.passes_begun > 1
        return EpochStart(
            rng_states=self.data_parts.capture_rng(global_states=rng.capture()),
            workers_started=self._workers_started(),
            had_unused_iterator=any(map(workers.has_unused_iterator, self.data_parts.loaders)),
            set_epoch_in_wrappers=self.set_epoch_in_wrappers,
            extras=extras.copy(self._is_saved) if extras and not is_never_replayed else {},
            attributes=self.attributes.changed(),
            epoch_offset=self.epochs.offset(self.epoch),
        )

    def _new_journal(self) -> Journal | None:
        """A journal of whole fetches, or of the draws of a sampler that is not torch's own."""
        has_own_order = self.indexed is not None and not loaders.has_stock_order(self.indexed)
        if not (self.is_replayed or has_own_order):
            return None
        from fnhooks.data.journal import Journal

        generators = self.data_parts.generators
        own = {} if len(generators) > _MAX_GENERATORS_PER_STEP else dict(enumerate(generators))
        stored = self.journals_to_replay.pop(0) if self.journals_to_replay else None
        return Journal(own, self._is_saved, stored)

    def _iterate(self, journal: Journal | None, fetch: bool) -> Any:
        self.epochs.set(self.epoch, self.set_epoch_in_wrappers)
        indices = self.indices
        self.indices = None
        if self.indexed is not None and journal is not None:
            from fnhooks.data.batch_indices import BatchIndices

            if indices is None:
                indices = BatchIndices(workers.index_sampler(self.indexed))
            indices.journal = journal
        # A wrapper may begin its loader's pass only at the first fetch, so that is in the block.
        with contextlib.ExitStack() as stack:
            if indices is not None:
                stack.enter_context(workers.with_index_sampler(self.data_parts.loaders[0], indices))
            if self._counts_samples:
                from fnhooks.data import batch_indices

                self._with_size = stack.enter_context(batch_indices.counting(self.data, indices))
            for link in filter(None, self.links):
                stack.enter_context(
                    link.beginning_pass(self.epoch + self.epochs.offset(self.epoch))
                )
            self.iterator = iter(self.data)
            if self._cuts_evenly:
                self._samples = len(workers.bare_loader(self.data).batch_sampler.sampler)
            return self._received(next(self.iterator, END)) if fetch else None

    def _note_iterators(self, before: list[Any]) -> None:
        """After a pass has begun: does the data hold an iterator that it held before?"""
        if self.state_holder is not None:
            return
        after = self.attributes.iterators()
        is_kept = not set(map(id, before)).isdisjoint(map(id, after))
        self._keeps_an_iterator |= is_kept
        self._has_new_iterator = len(after) > len(before)

    def _carries_more(self) -> bool:
        """Whether the data takes something into its next pass that no checkpoint can hold."""
        if self.state_holder is not None:
            return False
        in_workers = any(link.carries_more() for link in filter(None, self.links))
        return in_workers or self.attributes.carried() != self._carried_at_pass_start

    def end_pass(self) -> None:
        """Leave the pass. One that gave no batch does not count as an epoch."""
        if self.batches_taken > 0:
            self.epoch += 1
        self._end_of_last_pass = (self.batches_taken, self.batch_offset, self.rank_offset)
        self.batches_taken = self.batch_offset = self.rank_offset = 0
        self._drop_iterator()
        for link in filter(None, self.links):
            link.end_pass()
        self.epochs.accept(self.epochs.offset(self.epoch))  # A part may count its passes itself.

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
            workers=self._worker_states() if self.state_holder is not None else None,
        )

    def put_back(self, batches: list[Any], before: Prefetch | None) -> None:
        """Undo the taking of these batches.

        `before` is what `before_next_batch` gave before they were taken. It is None if a second
        fetch needs nothing of the kind, or if the journal has that.
        """
        ended_the_pass = self.batches_taken == 0
        if ended_the_pass:
            self.epoch -= 1
            self.batches_taken, self.batch_offset, self.rank_offset = self._end_of_last_pass
            self.prefetched.insert(0, END)
        self.batches_taken -= len(batches)
        self.prefetched[:0] = batches
        self.prefetch = attrs.evolve(before or Prefetch(), count=len(self.prefetched))

    # The position.

    def position(self, *, quick: bool = False) -> Position:
        """Where the cursor stands. A `quick` one is taken before each fetch, in case that fails."""
        if self.target:
            return self.target
        if not quick:
            self.data_parts.search_again()
        is_in_a_pass = bool(self.batches_taken or self.prefetched)
        needs_start = is_in_a_pass or not self._can_resume_between_passes()
        epoch_start = self.epoch_start if needs_start else None
        passes = self.fetches_by_pass if epoch_start else []
        before_prefetch = self.prefetch or Prefetch(loader_state=self._loader_state())
        position = Position(
            epoch=self.epoch,
            batches_taken=self.batches_taken,
            batch_offset=self.batch_offset,
            rank_offset=self.rank_offset,
            sharding=self.sharding,
            length=self.length,
            batch_sizes=self.batch_sizes(),
            split=self.split,
            contents=self.contents,
            first_batch=self.first_batch if self.batches_taken else None,
            workers_started=self._workers_started(),
            workers=before_prefetch.workers or self._worker_states(),
            rng_states=self._capture_rng_quickly() if quick else self.data_parts.capture_rng(),
            loader_state=before_prefetch.loader_state,
            dataset_has_ended=not self.prefetch and workers.has_met_the_end(self.iterator),
            epoch_start=epoch_start,
            earlier_passes=passes[:-1] if is_in_a_pass else list(passes),
            later_starts=list(self.later_starts) if epoch_start else [],
            journals=list(self.journals) if epoch_start else [],
            prefetch=self.prefetch,
        )
        # Within a pass, workers do the loading, so what the rest says stays true if they die.
        return position if quick and is_in_a_pass else self._with_attributes(position)

    def _with_attributes(self, position: Position) -> Position:
        is_in_a_pass = bool(position.batches_taken or position.prefetch)
        attributes = self.attributes.changed()
        has_loaded_ahead = bool(attributes and self.prefetched and self.prefetched[0] is not END)
        has_changed_more = self.attributes.unsaved() != self._unsaved_at_pass_start
        reports = [report for one in position.workers if one for report in one.values()]
        workers_are_whole = all(report.is_whole for report in reports)
        return attrs.evolve(
            position,
            attributes=attributes,
            epoch_offset=self.epochs.offset(position.epoch + is_in_a_pass),
            can_skip=workers_are_whole and not (has_changed_more or has_loaded_ahead),
        )

    def stored_position(self, **fields: Any) -> dict[str, Any]:
        """The position, with these fields of a `Position`, as the plain data that is saved."""
        position = self.position()
        if position.attributes is None and self.passes_begun:  # It is a quick one.
            position = self._with_attributes(position)
        return attrs.evolve(position, **fields).stored()

    def _can_resume_between_passes(self) -> bool:
        """Whether a resume can begin with the next pass, and need not replay the last."""
        if self.state_holder is not None:
            return True
        if self._holds_what_cannot_be_set():
            return False
        return all(link.knows_states_between_passes() for link in filter(None, self.links))

    def _holds_what_cannot_be_set(self) -> bool:
        return self._keeps_an_iterator or self._has_new_iterator or self._carries_more()

    def cannot_go_back(self) -> bool:
        """Whether only new objects, and not these, could be taken to the position by a replay."""
        start = self.epoch_start
        if start is None or self.state_holder is not None or self.target:
            return False
        is_of_earlier_pass = len(self.fetches_by_pass) > 1
        return is_of_earlier_pass or start.had_unused_iterator or self._holds_what_cannot_be_set()

    def _worker_states(self) -> list[Any]:
        """For each loader, its workers' states after the batches that were taken, if known."""
        states: list[Any] = []
        for link in self.links:
            if link is None:
                states.append(None)
            elif not (self.batches_taken or self.prefetched):
                states.append(link.latest() if link.loader.persistent_workers else None)
            elif link.loader is self.indexed:
                states.append(link.after_batches(self.batches_taken))
            else:
                states.append(link.after_counted_batches())
        return states

    def set_target(self, target: Position) -> None:
        """Note where to go. Going there may be slow, so it is left to `seeking.seek`."""
        self.target = target
        self.epoch = target.epoch
        self.batches_taken = target.batches_taken
        self.batch_offset = target.batch_offset
        self.rank_offset = target.rank_offset
        self._drop_iterator()

    def go_on(self, target: Position) -> None:
        """A seek has arrived at its target."""
        self.target = None
        if target.first_batch is not None:
            self.first_batch = target.first_batch
        if self.iterator is None and not target.earlier_passes:
            self._carried_at_pass_start = self.attributes.carried()

    def start_workers(self, loader: Any) -> None:
        """Call `iter(loader)` for what that does to the loader, and take no batch."""
        with contextlib.ExitStack() as stack:
            for link in self.links:
                if link is not None and link.loader is loader:
                    stack.callback(setattr, link, "unsent", link.unsent)
                    stack.enter_context(link.beginning_pass(epoch=None))
            iter(loader)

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
        self.fetches_by_pass = [self.batches_taken]
        self.epoch_start = target.epoch_start
        self.prefetch = target.prefetch
        self.prefetched = list(prefetched)

    def _capture_rng_quickly(self, global_states: dict[str, Any] | None = None) -> RngStates:
        if self.batches_taken and len(self.data_parts.generators) > _MAX_GENERATORS_PER_STEP:
            return RngStates(global_states=global_states)
        return self.data_parts.capture_rng(global_states)

    def _loader_state(self) -> Any:
        # Before its first pass, asking torchdata's loader for its state draws random numbers.
        if self.state_holder is not None and self.passes_begun:
            return self.state_holder.state_dict()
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
        return any(map(workers.workers_started, self.data_parts.loaders))
