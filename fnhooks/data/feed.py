"""The batches of each step: groups, the ends of epochs, and one count on all ranks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from fnhooks.base import fingerprints, nested, ranks, rng
from fnhooks.base.messages import warn
from fnhooks.data import loaders
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.positions import LookAhead
from fnhooks.run.runtime import EpochBoundary
from fnhooks.run.scope import Scope
from fnhooks.state import State, Stop

_RAN_OUT = Stop(False, "the data ran out: it is a one-shot iterator")


class Group(list[Any]):
    """The batches of one step under `accumulate=`. Its type tells it from a batch that is a list.

    Examples:
        >>> _ = fh.fit(fh.State(), range(3), lambda state, group: print(group), accumulate=2)
        [0, 1]
        [2]
    """


@attrs.define
class BatchRecorder:
    """Takes a fingerprint of each batch as it is fetched, while the resume trace wants one."""

    watchers: set[object] = attrs.Factory(set)  # Those that want it.
    fingerprint: fingerprints.Fingerprint | None = None  # Of the latest batch.
    # Whether the process dies when the run is closed, so that one more fetch can do no harm.
    is_dying: bool = False


class Feed:
    """Any iterable as the engine's `Batches`."""

    def __init__(
        self,
        data: Iterable[Any],
        scope: Scope,
        recorder: BatchRecorder,
        *,
        accumulate: int,
        look_ahead: bool,
        may_leave: bool,  # Whether the loop may be left between a fetch and its step.
        may_be_interrupted: bool,  # Whether a hook may excuse the failure of a fetch.
    ) -> None:
        self.cursor = cursor = Cursor(data, scope.state)
        self.accumulate, self._scope = accumulate, scope
        self.seek_target: Callable[[], None] = lambda: None
        self.one_shot, self.live = loaders.is_one_shot(data), loaders.is_live(data)
        guarded = may_be_interrupted and cursor.data_parts.has_workers
        mine = cursor.length, loaders.is_streamed(cursor.data_parts.parts), guarded
        lengths, streamed, guards = zip(*ranks.gather(mine, "the data"), strict=True)
        self.length = None if None in lengths else min(lengths)
        self.steps_per_epoch = None if self.length is None else -(-self.length // accumulate)
        self._guarded, self._looks_ahead = any(guards), look_ahead and not self.live
        self._uneven = len(lengths) > 1 and (any(streamed) or set(lengths) != {self.length or -1})
        self._plain = accumulate == 1 and not self._guarded and not self._uneven
        # A batch that is left is kept. Until one has shown that a file can hold it, mark the way.
        self._marks = may_leave and not self.live and not cursor.is_quiet
        # With a length, the look ahead finds the end and so fetches nothing.
        self._peek_from = math.inf if self.live else self.length or (1 if look_ahead else math.inf)
        self._this_pass = self.length  # It differs from `length` after a change of batch size.
        self._mark: LookAhead | None = None  # How things stood before the latest batch was taken.
        self._stop: Stop | None = None
        self._warned = False
        self.at_epoch_boundary = False
        self._recorder = recorder

    def measure_pass(self) -> None:
        """Call it when the cursor has been aimed at a pass that is cut into other batches."""
        if self.cursor.shift and self.length:
            self._this_pass = min(ranks.gather(self.cursor.pass_length() or 0, "an epoch's length"))
            self._peek_from = min(self._this_pass, self.length)

    def steps_left(self) -> int:
        length = self._this_pass if self.cursor.shift else self.length
        return max(0, -((self.cursor.taken - (length or 0)) // self.accumulate))

    def position(self, state: State) -> dict[str, Any]:
        steps = {"epoch_step": state.epoch_step, "accumulate": self.accumulate}
        return self.cursor.position().stored() | steps

    def steps_until(self, epochs: float) -> float:
        if not self.steps_per_epoch:
            return math.inf
        epochs = min(epochs - self.cursor.epoch, 1 if self.one_shot else math.inf)
        return (epochs - 1) * self.steps_per_epoch + self.steps_left() if epochs > 0 else 0

    def seek(self) -> None:
        seek_target, self.seek_target = self.seek_target, lambda: None
        self._excusing(seek_target)

    def take(self) -> Any:
        cursor = self.cursor
        if self._marks:
            self._mark = cursor.mark()
        if (batch := cursor.take() if self._plain else self._take_group()) is END:
            return self._gap()
        self.at_epoch_boundary = not 0 < cursor.taken < self._peek_from
        if self._marks and not cursor.stateful and nested.survives_saving(self._batches(batch)):
            self._marks, self._mark = False, None
        if self._recorder.watchers:
            self._recorder.fingerprint = fingerprints.of_batch(batch)
        return batch

    def _gap(self) -> EpochBoundary:
        cursor, state = self.cursor, self._scope.state
        if self._stop:
            return EpochBoundary(state.epoch, self._stop)
        if cursor.epoch > state.epoch:
            fell_short = cursor.last_length < min(self.length or 0, self._this_pass or 0)
            if fell_short and self._looks_ahead and state.step > self._scope.first_step:
                warn("the data ended before its len(), so every_epoch ran after the step's hooks")
            return EpochBoundary(
                cursor.epoch, _RAN_OUT if self.one_shot else None, fires_hooks=not self.live
            )
        if state.step and (self.one_shot or isinstance(cursor.data, Iterator)):
            return EpochBoundary(cursor.epoch, _RAN_OUT)
        raise ValueError(
            f"data must hold at least one batch, got an empty {type(cursor.data).__name__} "
            f"in epoch {state.epoch}"
        )

    def _batches(self, taken: Any) -> list[Any]:
        return list(taken) if isinstance(taken, Group) and self.accumulate > 1 else [taken]

    def _take_group(self) -> Any:
        cursor, group = self.cursor, Group()
        before = (cursor.position(quick=True), rng.capture()) if self._guarded else None
        while len(group) < self.accumulate and not self._stop:
            if (batch := self._excusing(cursor.take)) is END:
                break
            group.append(batch)
        size, stop = len(group), self._stop
        if self._guarded or self._uneven:
            sizes, stops = zip(*ranks.gather((size, stop), "the next batch"), strict=True)
            size, stop = min(sizes), min(filter(None, stops), default=None)
        if before and stop:
            cursor.set_target(before[0])
            rng.restore(before[1])
            self._stop = stop
            return END
        if size < len(group):
            cursor.taken -= len(group) - size
            del group[size:]
            self._cut_short()
        return END if not group else group if self.accumulate > 1 else group[0]

    def put_back(self, batch: Any) -> None:
        self.cursor.put_back(self._batches(batch), self._mark)

    def ends_epoch(self) -> EpochBoundary | None:
        over = not self.cursor.taken
        if not over:
            over = self._excusing(self.cursor.peek) is True
            if self._uneven and any(ranks.gather(over, "the end of an epoch")) and not over:
                self._cut_short()
                over = True
        return (
            EpochBoundary(self.cursor.epoch, _RAN_OUT if self.one_shot else None) if over else None
        )

    def _excusing(self, fetch: Callable[[], Any]) -> Any:
        """`fetch()`, or END if it fails while a stop is pending."""
        try:
            return fetch()
        except Exception:
            if self._guarded:
                self._stop = self._scope.pending_stop()
            if self._stop is None:
                raise
            return END

    def _cut_short(self) -> None:
        if self.cursor.taken:
            self.cursor.end_pass()
        if not self._warned:
            self._warned = True
            warn(
                f"rank {ranks.world().rank} has more batches than another rank. "
                "Each epoch ends with the shortest rank, and the rest is left out"
            )

    def close(self) -> None:
        """End a loader's workers now. In the garbage collector, that takes seconds."""
        self._recorder.fingerprint = self._look_ahead() if self._recorder.is_dying else None
        self.cursor.items = None

    def _look_ahead(self) -> fingerprints.Fingerprint | None:
        """The marks of the next step's batches, if the data loses nothing by giving them."""
        cursor, group = self.cursor, Group()
        harmless = loaders.is_in_memory(cursor.data) or loaders.is_indexed(cursor.data)
        if not harmless or cursor.target or self._uneven or self._stop:
            return None
        with contextlib.suppress(Exception):  # The signal may have killed the workers.
            while len(group) < self.accumulate and (batch := cursor.take()) is not END:
                group.append(batch)
            return fingerprints.of_batch(group if self.accumulate > 1 else group[0])
        return None
