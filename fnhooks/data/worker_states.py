"""The states of a loader's workers: their generators, and the attributes of their datasets.

Each worker is a process with generators and a copy of the dataset of its own. It sends their state
along with each batch, so a resume can put that back in place of loading the finished batches.
Persistent workers also send it as a pass begins, and are told the epoch then.

Nothing is added to a batch or to its indices: a `workers.Message` carries either through torch's
own queues, and is replaced by it on arrival.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from torch.utils.data import IterableDataset, get_worker_info

from fnhooks.data import attributes, discovery
from fnhooks.data.discovery import DataParts
from fnhooks.data.positions import Report
from fnhooks.wrappers import rng, workers
from fnhooks.wrappers.workers import Message

_REPORTS_KEPT = 64  # Of each worker, beyond those of the batches that it loads ahead.
_MAX_WATCHED_PARTS = 256  # Reading more at every batch would slow the worker down.

_links: weakref.WeakValueDictionary[str, WorkerLink] = weakref.WeakValueDictionary()


class WorkerLink:
    """The training process's end, for one loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._address = os.urandom(8).hex()
        _links[self._address] = self
        self._reports: dict[int, dict[int, Report]] = {}  # By worker, and by its `batches`.
        self.at_pass_start: dict[int, Report] = {}  # Empty if the pass has started the workers.
        self.unsent: dict[int, Report] = {}  # What a resume has for a worker to go on with.
        self.after_skipping: dict[int, Report] = {}  # The same, for the middle of the next pass.
        self._skipped_to: dict[int, Report] = {}  # What that was as this pass began.
        self._taken: dict[int, int] = {}  # See `count_batch`.

    @contextlib.contextmanager
    def beginning_pass(self, epoch: int | None) -> Iterator[None]:
        """The block makes the loader's iterator. The workers are told `epoch`, if it is given."""
        loader = self.loader
        states = self.unsent
        self._skipped_to = dict(self.after_skipping)
        self.unsent = self.after_skipping
        self.after_skipping = {}
        self._reports = {}
        self.expect(self.unsent)
        self.at_pass_start = {}
        if workers.workers_started(loader):
            self._taken = {}
            message = Message(_begin_pass_in_worker, self._address, states, epoch)
            with workers.sending_to_all(loader, message):
                yield
            return
        self._taken = {worker: report.batches for worker, report in states.items()}
        self.expect(states)
        collate = partial(_collate_and_report, loader.collate_fn)
        init = partial(
            _init_worker, loader.worker_init_fn, loader.collate_fn, self._address, states
        )
        with workers.replaced(loader, collate_fn=collate, worker_init_fn=init):
            yield

    def end_pass(self) -> None:
        if not self.loader.persistent_workers:
            self.unsent = {}

    def expect(self, reports: dict[int, Report]) -> None:
        """Take these as the workers' latest states."""
        for worker, report in reports.items():
            self._reports.setdefault(worker, {})[report.batches] = report

    def receive(self, worker: int, report: Report) -> None:
        if report.batches == 0:  # What came before this is of the last pass.
            self.at_pass_start[worker] = report
            self._reports[worker] = {}
            self.expect(self._skipped_to)
        self.expect({worker: report})
        too_old = report.batches - self.loader.prefetch_factor - _REPORTS_KEPT
        self._reports[worker].pop(too_old, None)

    def plan_skip(self, states: dict[int, Report]) -> Callable[[int, Any], Any]:
        """Have the workers go on with these states in the next pass, after some skipped batches.

        Returns a function of a batch's number and indices, which adds its worker's state to them.
        """
        unsent = self.after_skipping = dict(states)
        size = self.loader.num_workers

        # It must not hold the link, or only a collection would end the loader's workers.
        def with_state(number: int, indices: Any) -> Any:
            report = unsent.pop(number % size, None)
            return indices if report is None else Message(_restore_in_worker, report, indices)

        return with_state

    def after_batches(self, count: int) -> dict[int, Report] | None:
        """The states after the first batches of a map-style dataset, or None if any is unknown."""
        size = self.loader.num_workers
        return self._after({worker: len(range(worker, count, size)) for worker in range(size)})

    def count_batch(self) -> None:
        """For torchdata's loader, whose workers need not take turns: a batch has been fetched."""
        worker = workers.last_worker(self.loader)
        self._taken[worker] = self._taken.get(worker, 0) + 1

    def after_counted_batches(self) -> dict[int, Report] | None:
        return self._after(self._taken)

    def _after(self, counts: dict[int, int]) -> dict[int, Report] | None:
        try:
            return {worker: self._reports[worker][n] for worker, n in counts.items() if n}
        except KeyError:
            return None

    def latest(self) -> dict[int, Report]:
        latest = {worker: reports[max(reports)] for worker, reports in self._reports.items()}
        return latest | self.unsent

    def knows_states_between_passes(self) -> bool:
        """Whether `latest` is what the next pass of persistent workers begins with."""
        if not workers.workers_started(self.loader):
            return True
        # An iterable dataset runs on after its last batch.
        is_map_style = not isinstance(self.loader.dataset, IterableDataset)
        has_batch_reports = any(report.batches for report in self.latest().values())
        is_idle = not workers.has_tasks(self.loader)
        resume_has_all = len(self.unsent) == int(self.loader.num_workers)
        return resume_has_all or (is_map_style and has_batch_reports and is_idle)

    def carries_more(self) -> bool:
        """Whether persistent workers take something into the next pass that no state holds."""
        reports = self.latest().values()
        return self.loader.persistent_workers and any(report.carries_more for report in reports)


def _deliver(address: str, worker: int, report: Report, batch: Any) -> Any:
    """In the training process, as a worker's message arrives."""
    if link := _links.get(address):
        link.receive(worker, report)
    return batch


# The rest runs in the workers.


class _Reporter:
    """Reads and sets the state of this worker."""

    def __init__(self, address: str, collate_fn: Any = None) -> None:
        self.info = cast(Any, get_worker_info())
        self.address = address
        self.batches = 0
        self.parts = DataParts(SimpleNamespace(dataset=self.info.dataset, collate_fn=collate_fn))
        self.epochs = discovery.Epochs(self.parts)
        holders = self.parts.holders()
        self.is_watched = len(holders) <= _MAX_WATCHED_PARTS
        self.attributes = attributes.Attributes(holders if self.is_watched else {}, of_data=True)
        self.first_variables = attributes.summaries(self.parts.graph.variables())

    def generators(self) -> dict[str, Any]:
        return rng.global_generators() | self.parts.generators_by_path

    def message(self, batch: Any = None) -> Message:
        state = {
            "seed": self.info.seed,
            "generators": {name: rng.plain_state(one) for name, one in self.generators().items()},
            "attributes": self.attributes.changed(),
        }
        has_iterators = bool(self.attributes.iterators())
        variables_changed = (
            attributes.summaries(self.parts.graph.variables()) != self.first_variables
        )
        has_more = has_iterators or variables_changed or bool(self.attributes.unsaved())
        report = Report(
            self.batches,
            pickle.dumps(state),
            is_whole=self.is_watched and not has_more,
            carries_more=has_more and bool(has_iterators or self.attributes.carried()),
        )
        return Message(_deliver, self.address, self.info.id, report, batch)

    def restore(self, report: Report | None) -> None:
        if report is None:
            return
        state = pickle.loads(report.state)
        self.batches = report.batches
        object.__setattr__(self.info, "seed", state["seed"])  # A dataset may seed itself from it.
        self.attributes.restore(state["attributes"])
        for name, generator in self.generators().items():
            if name in state["generators"]:
                rng.set_state(generator, state["generators"][name])


_reporter: _Reporter | None = None  # This worker's.


def _init_worker(
    users_init: Any, collate_fn: Any, address: str, states: dict[int, Report], worker: int
) -> None:
    global _reporter
    if users_init is not None:
        users_init(worker)
    _reporter = _Reporter(address, collate_fn)
    _reporter.restore(states.get(worker))


def _collate_and_report(collate_fn: Callable[[Any], Any], samples: Any) -> Message:
    assert _reporter is not None
    batch = collate_fn(samples)
    _reporter.batches += 1
    return _reporter.message(batch)


def _restore_in_worker(report: Report, indices: Any) -> Any:
    assert _reporter is not None
    _reporter.restore(report)
    return indices


def _begin_pass_in_worker(address: str, states: dict[int, Report], epoch: int | None) -> Message:
    global _reporter
    if _reporter is None:  # The script has started the workers, by looking at a batch.
        _reporter = _Reporter(address)
    _reporter.address = address
    _reporter.restore(states.get(_reporter.info.id))
    _reporter.batches = 0
    answer = _reporter.message()
    if epoch is not None:
        _reporter.epochs.accept(offset=0)  # This copy never sees what the script does.
        _reporter.epochs.set(epoch)
    return answer
