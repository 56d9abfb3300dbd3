"""A stream of frames: pairing it with source data, and measuring its rate.

Adapting to a stream often mixes in batches of the original training data. `zip(target,
itertools.cycle(source))` would cache the source and could not be resumed; `paired` saves a position
in each of the two.

`frame_rate` keeps running totals in `state.memory`, so its result covers the whole run, also across
resumes.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fnhooks.checkpoints.storage import folders
from fnhooks.combinators import declare
from fnhooks.data import loaders, seeking
from fnhooks.data.cursor import END, Cursor
from fnhooks.data.positions import Position
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import arguments
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import Scope, managed, shared
from fnhooks.engine.spec import factory, no_op
from fnhooks.state import Hook, State


def paired(target: Iterable[Any], source: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    """Pair each batch of one iterable with the next batch of another. Nothing is cached.

    Args:
        target: The data that sets the length. A pass over the pairs is one pass over it.
        source: The data to pair it with, which starts a new pass whenever it runs out.

    Examples:
        >>> list(paired("abc", [1, 2]))
        [('a', 1), ('b', 2), ('c', 1)]
    """
    loaders.check_data("target", target)
    loaders.check_data("source", source, again=True)
    if loaders.length(source) == 0:
        raise ValueError(f"source must not be empty, got {describe(source)}")
    return _Paired(target, source)


class _Paired(loaders.Stream):
    """The iterable that `paired` returns. The source keeps its position from epoch to epoch."""

    def __init__(self, target: Iterable[Any], source: Iterable[Any]) -> None:
        self.loaders = (target, source)  # Where a run looks for workers and generators.
        self.is_one_shot = loaders.is_one_shot(target)
        self.is_live = loaders.is_live(target)
        self._target = Cursor(target)
        self._source = Cursor(source)
        self._epoch = 0
        self._just_loaded = False  # Whether the next pass goes on from a loaded state.

    def __len__(self) -> int:
        return len(self._target.data)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if epoch == 0 and self._next_pass_starts_over():  # A new run with old data.
            self._source = Cursor(self._source.data)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if self._next_pass_starts_over():
            self._target = Cursor(self._target.data, epoch=self._epoch)
        self._just_loaded = False
        return self._pairs()

    def _next_pass_starts_over(self) -> bool:
        return not self._just_loaded and not self.is_one_shot

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        while (target := self._target.take()) is not END:
            source = self._source.take()
            if source is END:  # The next `take` begins a new pass.
                source = self._source.take()
            if source is END:
                raise ValueError(f"source must not be empty, got {describe(self._source.data)}")
            yield target, source

    def state_dict(self) -> dict[str, Any]:
        return {
            "target": self._target.stored_position(),
            "source": self._source.stored_position(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        status = shared(ResumeStatus)
        for name, cursor in (("target", self._target), ("source", self._source)):
            saved = Position.from_stored(state[name])
            cursor.set_target(seeking.rebatched(saved, cursor, status))
            seeking.seek(cursor, status)
        self._just_loaded = True


FPS = "fps"
FPS_STD = "fps_std"
_MEMORY_KEY = "frame_rate"

_NPY_MAGIC = b"\x93NUMPY\x01\x00"  # With the format's version, 1.0.
_HEADER_SIZE = 128  # The header is padded to this size, so that it can be rewritten in place.
_DOUBLE = struct.Struct("<d")


@factory
def frame_rate(path: arguments.PathLike | None = None, *, frames_per_step: int = 1) -> Hook:
    """Record `fps` and `fps_std` when the run stops. The time spent in hooks counts too.

    `fps` is all frames over the total time, and `fps_std` the deviation of the single steps' rates.

    Args:
        path: A `.npy` file to stream each step's seconds to.
        frames_per_step: The number of frames in one batch.

    Examples:
        >>> state = fh.fit(fh.State(), "abc", lambda state, frame: None, frame_rate("times.npy"))
        >>> import numpy
        >>> list(state.metrics), numpy.load("times.npy").shape
        (['fps', 'fps_std'], (3,))
    """
    file = None if path is None else arguments.path("path", path)
    frames = arguments.integer("frames_per_step", frames_per_step)

    def open(scope: Scope) -> Iterator[Hook]:
        times_file: _TimesFile | None = None
        last_elapsed = 0.0  # `timing.elapsed` at the previous step.

        def on_start(state: State) -> State:
            nonlocal times_file, last_elapsed
            last_elapsed = state.timing.elapsed
            totals = _Totals(*state.memory.get(_MEMORY_KEY, ()))
            if file and scope.is_main:
                times_file = _TimesFile(file, steps_done=totals.steps)
            return state.remember(_MEMORY_KEY, tuple(totals))

        def on_step(state: State, metrics: object) -> State:
            nonlocal last_elapsed
            seconds = max(state.timing.elapsed - last_elapsed, 1e-9)  # We divide by it.
            last_elapsed = state.timing.elapsed
            if times_file:
                times_file.append(seconds)
            totals = _Totals(*state.memory[_MEMORY_KEY]).with_step(frames, seconds)
            return state.remember(_MEMORY_KEY, tuple(totals))

        def on_stop(state: State) -> State:
            totals = _Totals(*state.memory[_MEMORY_KEY])
            if totals.steps == 0:
                return state
            fps = totals.steps * frames / totals.seconds
            fps_std = math.sqrt(totals.squared_deviations / totals.steps)
            return state.record({FPS: fps, FPS_STD: fps_std})

        scope.on_start(on_start)
        scope.on_step(on_step)
        scope.on_stop(on_stop)
        try:
            yield no_op
        finally:
            if times_file:
                times_file.close()

    return declare(managed(open), key=_MEMORY_KEY, stops=False)


class _Totals(NamedTuple):
    """The totals over all steps so far. `state.memory` holds them as a plain tuple."""

    steps: int = 0
    seconds: float = 0.0
    # Welford's running mean and sum of squared deviations, of each step's own rate.
    mean_rate: float = 0.0
    squared_deviations: float = 0.0

    def with_step(self, frames: int, seconds: float) -> _Totals:
        steps = self.steps + 1
        rate = frames / seconds
        mean_rate = self.mean_rate + (rate - self.mean_rate) / steps
        squared_deviations = self.squared_deviations + (rate - self.mean_rate) * (rate - mean_rate)
        return _Totals(steps, self.seconds + seconds, mean_rate, squared_deviations)


class _TimesFile:
    """A `.npy` file of doubles that can be loaded after every step. Writing it needs no NumPy."""

    def __init__(self, path: Path, steps_done: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if steps_done == 0 and path.exists():  # The file is of another run.
            folders.set_aside(path)
        path.touch()
        self._file = path.open("r+b", buffering=0)
        steps_in_file = max(0, path.stat().st_size - _HEADER_SIZE) // _DOUBLE.size
        # After a resume, drop the times of the steps that came after the checkpoint.
        self._length = min(steps_done, steps_in_file)
        self._write_header()
        self._file.truncate(self._end_offset())

    def append(self, seconds: float) -> None:
        self._file.seek(self._end_offset())
        self._file.write(_DOUBLE.pack(seconds))
        self._length += 1
        self._write_header()

    def close(self) -> None:
        self._file.close()

    def _end_offset(self) -> int:
        return _HEADER_SIZE + self._length * _DOUBLE.size

    def _write_header(self) -> None:
        layout_size = _HEADER_SIZE - len(_NPY_MAGIC) - 2  # The size itself takes two bytes.
        layout = b"{'descr': '<f8', 'fortran_order': False, 'shape': (%d,)}" % self._length
        padded_layout = layout.ljust(layout_size - 1) + b"\n"
        self._file.seek(0)
        self._file.write(_NPY_MAGIC + struct.pack("<H", layout_size) + padded_layout)
