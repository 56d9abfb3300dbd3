"""The frame rate of a run, and a file of every step's time."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterator
from pathlib import Path

from fnhooks.base import arguments
from fnhooks.combinators import declare
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.storage import folders
from fnhooks.tree.spec import factory, no_op

FPS = "fps"
FPS_STD = "fps_std"
_KEY = "frame_rate"
_HEADER_SIZE = 128
_DOUBLE = struct.Struct("<d")


class _Times:
    """A `.npy` file of doubles that is whole after every step. It is written without NumPy."""

    def __init__(self, path: Path, kept: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if kept == 0 and path.exists():
            folders.set_aside(path)
        path.touch()
        self.file = path.open("r+b", buffering=0)
        self.count = min(kept, max(0, path.stat().st_size - _HEADER_SIZE) // _DOUBLE.size)
        self._write_header()
        self.file.truncate(_HEADER_SIZE + self.count * _DOUBLE.size)

    def append(self, seconds: float) -> None:
        self.file.seek(_HEADER_SIZE + self.count * _DOUBLE.size)
        self.file.write(_DOUBLE.pack(seconds))
        self.count += 1
        self._write_header()

    def _write_header(self) -> None:
        start = b"\x93NUMPY\x01\x00" + struct.pack("<H", _HEADER_SIZE - 10)
        layout = b"{'descr': '<f8', 'fortran_order': False, 'shape': (%d,)}" % self.count
        self.file.seek(0)
        self.file.write((start + layout).ljust(_HEADER_SIZE - 1) + b"\n")


@factory
def frame_rate(path: arguments.PathLike | None = None, *, frames_per_step: int = 1) -> Hook:
    """Record `fps` and `fps_std` when the run stops. Time in hooks counts.

    Args:
        path: A `.npy` file to stream each step's seconds to.
        frames_per_step: The frames in one batch.

    Examples:
        >>> state = fh.fit(fh.State(), "abc", lambda state, frame: None, frame_rate("times.npy"))
        >>> import numpy
        >>> list(state.metrics), numpy.load("times.npy").shape
        (['fps', 'fps_std'], (3,))
    """
    file = None if path is None else arguments.path("path", path)
    frames = arguments.whole("frames_per_step", frames_per_step)

    def open(scope: Scope) -> Iterator[Hook]:
        times: _Times | None = None
        then = 0.0

        def start(state: State) -> State:
            nonlocal times, then
            then, sums = state.timing.elapsed, state.memory.get(_KEY, (0, 0.0, 0.0, 0.0))
            if file and scope.is_main:
                times = _Times(file, kept=sums[0])
                stack.callback(times.file.close)
            return state.remember(_KEY, sums)

        def add_step(state: State, _: object) -> State:
            nonlocal then
            seconds, then = max(state.timing.elapsed - then, 1e-9), state.timing.elapsed
            if times:
                times.append(seconds)
            # Welford's running mean and sum of squared deviations, of each step's own rate.
            count, total, mean, squares = state.memory[_KEY]
            rate = frames / seconds
            new_mean = mean + (rate - mean) / (count + 1)
            squares += (rate - mean) * (rate - new_mean)
            return state.remember(_KEY, (count + 1, total + seconds, new_mean, squares))

        def stop(state: State) -> State:
            count, total, _, squares = state.memory[_KEY]
            if not count:
                return state
            return state.record({FPS: count * frames / total, FPS_STD: math.sqrt(squares / count)})

        scope.on_start(start)
        scope.on_step(add_step)
        scope.on_stop(stop)
        with contextlib.ExitStack() as stack:
            yield no_op

    return declare(managed(open), key=_KEY, stops=False)
