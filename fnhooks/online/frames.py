"""`frame_rate`, which measures how many frames a second a run gets through.

The hook keeps running totals in `state.memory`, so the result covers the whole run, also across
resumes. It can write every step's time to a file too, for a plot of the latency.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fnhooks.checkpoints.storage import folders
from fnhooks.combinators import declare
from fnhooks.engine import arguments
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import factory, no_op
from fnhooks.state import Hook, State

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
