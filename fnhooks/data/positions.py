"""A position in the user's data, and the form in which checkpoints store it.

An iterator cannot be saved, so a position says how to build it again. For a shuffled `DataLoader`
that has given 40 batches of its third epoch, the position is about this:

    Position(
        epoch=2,
        batches_taken=40,
        epoch_start=EpochStart(rng_states=...),  # The generators just before `iter(loader)`.
        rng_states=...,                          # The data's own generators now.
    )

A resume restores the generators of `epoch_start`, calls `iter(loader)` to get the same shuffle,
passes over 40 batches, and restores `rng_states`. `seeking.py` does that.

Two offsets are zero unless the run was resumed in the middle of this epoch with other settings:

- `batch_offset`. After 3 batches of 10 samples, the batch size becomes 8. The 30 samples count as
  4 batches, of which the first is 2 samples short: 6 + 8 + 8 + 8. The batch offset is 2.
- `rank_offset`. After 2 ranks have taken 5 samples each, the run goes on with 3 ranks. Each counts
  3 samples as taken, and the order that they share begins 1 sample later: 1 + 3 * 3 = 10. The rank
  offset is 1. It is negative if the samples that count as taken are more than the real ones.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import attrs
from toolz import valmap

from fnhooks.data import fingerprints
from fnhooks.data.attributes import Attributes, Changes

# The key in a checkpoint of each field that is not stored under its own name.
_STORED_KEYS = {
    "global_states": "rng",
    "stock_states": "generators",
    "stock_paths": "names",
    "other_states": "others",
    "batches_taken": "taken",
    "batch_offset": "shift",
    "rank_offset": "lag",
    "sharding": "sharing",
    "saved_world_size": "ranks",
    "loader_state": "loader",
    "epoch_start": "start",
    "prefetch": "peek",
    "set_epoch_in_wrappers": "wrapped_too",
}


class Sharding(NamedTuple):
    """How ranks take turns in one order of the samples, as under a `DistributedSampler`."""

    num_replicas: int
    dataset_size: int
    seed: int | None  # None if the samples are not shuffled.

    def has_same_order(self, other: Sharding) -> bool:
        return self.dataset_size == other.dataset_size and self.seed == other.seed


@attrs.frozen(kw_only=True)
class RngStates:
    """The states of the random generators at one moment. None means that they were not captured.

    A "stock" generator is one under torch's own attribute names, such as `.sampler.generator`.
    """

    global_states: dict[str, Any] | None = None
    stock_states: list[Any] | None = None  # In the order in which `DataParts` finds them.
    stock_paths: list[str] = attrs.Factory(list)
    other_states: dict[str, Any] = attrs.Factory(dict)  # The data's other generators, by path.


@attrs.frozen(kw_only=True)
class EpochStart:
    """How things stood just before `set_epoch` and `iter(data)` began a pass over the data.

    A resume goes back here. This is the current pass, unless the data has carried something into
    that which no checkpoint can hold, such as an iterator. Then it is an earlier one.
    """

    rng_states: RngStates = attrs.Factory(RngStates)
    workers_started: bool = False  # Whether persistent workers were running.
    had_unused_iterator: bool = False  # Whether torchdata had made this pass beforehand.
    set_epoch_in_wrappers: bool = False  # The first release set no epoch inside a user's wrapper.
    extras: dict[str, Any] = attrs.Factory(dict)  # The states of the extras that the data may use.
    attributes: Changes | None = None
    epoch_offset: int = 0  # See `discovery.Epochs`.
    workers: list[Any] = attrs.Factory(list)  # For each loader, its persistent workers' states.


@attrs.frozen(kw_only=True)
class Prefetch:
    """How things stood before some batches were fetched that have not been trained on."""

    rng_states: RngStates = attrs.Factory(RngStates)
    loader_state: Any = None  # The data's own `state_dict()`, if it has one.
    workers: list[Any] | None = None  # The states that go with that.
    count: int = 1  # The number of fetches. One that found the end of the pass counts too.
    batches: list[Any] = attrs.Factory(list)  # Only an older file has the batches themselves.


@attrs.frozen(kw_only=True)
class Position:
    """Where a run stands in its data, with all that it takes to get there again."""

    rng_states: RngStates = attrs.Factory(RngStates)  # A checkpoint has the global ones elsewhere.
    epoch: int
    batches_taken: int  # In this epoch.
    batch_offset: int = 0  # The samples that the epoch's first batch lacks.
    rank_offset: int = 0  # The samples by which the order that the ranks share is rotated.
    sharding: Sharding | None = None
    # None in a checkpoint. `resume/snapshots.py` fills it in if the number of ranks has changed.
    saved_world_size: int | None = None
    epoch_step: int | None = None
    accumulate: int | None = None
    length: int | None = None  # `len(data)`
    batch_sizes: list[int | None] | None = None  # One for each `DataLoader` in the data.
    workers_started: bool = False  # Whether persistent workers were running.
    split: dict[str, int] = attrs.Factory(dict)  # See `DataParts.split`.
    contents: int | None = None  # See `DataParts.contents`.
    attributes: Changes | None = None
    epoch_offset: int = 0  # For the next pass.
    workers: list[Any] = attrs.Factory(list)  # For each loader, its workers' states, if known.
    can_skip: bool = True  # False if loading a batch has changed more than the position holds.
    first_batch: int | None = None  # The checksum of this epoch's.
    dataset_has_ended: bool = False  # Whether `loader_state` is from after the last sample.
    loader_state: Any = None  # The data's own `state_dict()`, if it has one.
    epoch_start: EpochStart | None = None  # None if a resume has nothing to replay.
    earlier_passes: list[int] = attrs.Factory(list)  # The fetches of each, since `epoch_start`.
    # The global generators as each later pass began, for a loader that needs no journal.
    later_starts: list[Any] = attrs.Factory(list)
    journals: list[Any] = attrs.Factory(list)  # One for each pass since then; see `journal.py`.
    prefetch: Prefetch | None = None

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Position:
        """Read the stored form. A field that an older release did not store gets its default."""
        fields = _read_fields(cls, stored)
        if epoch_start := fields.pop("epoch_start"):
            fields.setdefault("first_batch", _checksum_in_format_2(epoch_start.get("first")))
            fields["epoch_start"] = EpochStart(**_read_fields(EpochStart, epoch_start))
        if prefetch := fields.pop("prefetch"):
            fields["prefetch"] = Prefetch(**_read_fields(Prefetch, prefetch))
        if sharding := fields.pop("sharding", None):
            fields["sharding"] = Sharding(*sharding)
        return cls(**fields)

    def stored(self) -> dict[str, Any]:
        """The position as plain data, under the keys that checkpoints use."""
        stored = _store_fields(self)
        stored[_STORED_KEYS["sharding"]] = tuple(self.sharding or ())
        return stored

    def without_checks(self) -> Position:
        """The same position, less what a resume compares to notice that the data has changed."""
        return attrs.evolve(self, first_batch=None, split={})


def _checksum_in_format_2(stored: Any) -> int | None:
    """That has a kind and a checksum for each leaf. Kind 0 is a tensor or an integer."""
    if not isinstance(stored, list) or any(kind == 3 for kind, _ in stored):  # 3 was left out.
        return None
    return fingerprints.combined([checksum for kind, checksum in stored if kind == 0])


def _store_fields(record: Position | EpochStart | Prefetch | RngStates) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for name, value in attrs.asdict(record, recurse=False).items():
        key = _STORED_KEYS.get(name, name)
        if isinstance(value, RngStates):  # Its fields are stored beside those of its owner.
            stored |= _store_fields(value)
        elif isinstance(value, EpochStart | Prefetch):
            stored[key] = _store_fields(value)
        elif name == "journals":
            stored[key] = [one if isinstance(one, dict) else one.stored() for one in value]
        elif name == "workers" and value:
            stored[key] = [one and valmap(_plain_report, one) for one in value]
        else:
            stored[key] = value
    return stored


class Report(NamedTuple):
    """A loader's worker's state after some of its batches of a pass; see `worker_states.py`."""

    batches: int
    state: bytes  # Pickled by the worker, since most reports are never read.
    is_whole: bool = True  # False if something has changed that the state does not hold.
    carries_more: bool = False  # Whether a next pass may depend on that.


def _plain_report(report: Report) -> tuple[int, Any]:
    return report.batches, pickle.loads(report.state)


def _report(stored: tuple[int, Any]) -> Report:
    batches, state = stored
    return Report(batches, pickle.dumps(state))


def _read_fields(cls: type[Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments for `cls` that the stored form holds."""
    fields: dict[str, Any] = {}
    for name in attrs.fields_dict(cls):
        key = _STORED_KEYS.get(name, name)
        if name == "rng_states":
            fields[name] = RngStates(**_read_fields(RngStates, stored))
        elif name == "workers" and stored.get(key):
            fields[name] = [one and valmap(_report, one) for one in stored[key]]
        elif key in stored:
            fields[name] = stored[key]
    return fields


def new_run_id() -> str:
    return os.urandom(8).hex()


class Bookmark(NamedTuple):
    """What a returned state carries in `_bookmark`, so that `fit` can go on from it."""

    run_id: str
    position: dict[str, Any] | None = None  # In the data, in the form that checkpoints store.
    iterator: Any = None  # The data itself, if it is an iterator that is partly used up.
    prefetched: tuple[Any, ...] = ()  # Batches that were taken from it, and not trained on.
    hook_extras: tuple[str, ...] = ()  # The extras that hooks added.
    notes: dict[str, Any] | None = None  # See `Scope.notes`.
    data: Callable[[], Any] | None = None  # A weak reference to the data.
    # The cursor, if no new one could get to its place. The next run takes it out of the list.
    cursors: list[Any] | None = None
    attributes: Attributes | None = None  # If any have changed, what has watched them.

    def __reduce__(self) -> tuple[Any, ...]:
        # An iterator cannot be pickled, so a pickle only says that there was one.
        had_iterator = None if self.iterator is None else True
        return Bookmark, (
            self.run_id,
            self.position,
            had_iterator,
            (),
            self.hook_extras,
            self.notes,
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self
