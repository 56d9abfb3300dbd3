"""A run's clock, which splits its time into waiting for data, training and hooks.

Each step is three stretches, and the loop tells the clock where each one ends:

    ... hooks | fetch the batch | train_step | hooks ...
        end_hooks()      end_fetch()    end_step()
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from fnhooks.state import Timing

_POLL_SECONDS = 0.25
_MAX_POLL_STEPS = 256  # Steps may become slower without notice.
_STEPS_TO_TRUST_ONE = 8  # The pace of a run's first steps says little about the next.


class Clock:
    def __init__(self, read: Callable[[], float]) -> None:
        self.read = read
        self._counted_until = 0.0  # The reading up to which `timing.elapsed` has counted.
        self._hooks_ended = 0.0
        self._fetch_ended = 0.0
        self._is_stopped = False

    def start(self) -> None:
        """Begin to count. Opening the hooks and loading a checkpoint are no part of `elapsed`."""
        self._counted_until = self.read()

    def end_hooks(self) -> None:
        self._hooks_ended = self.read()
        self._fetch_ended = self._hooks_ended  # A loop may fetch its batches without the run.

    def end_fetch(self) -> None:
        self._fetch_ended = self.read()

    def end_step(self, timing: Timing) -> Timing:
        """The timing with this step in it, and with the hooks of the step before."""
        now = self.read()
        elapsed = timing.elapsed + (now - self._counted_until)
        step_seconds = now - self._fetch_ended
        data_seconds = self._fetch_ended - self._hooks_ended
        hook_seconds = timing.hook_seconds + (self._hooks_ended - self._counted_until)
        self._counted_until = now
        return Timing(elapsed, step_seconds, data_seconds, hook_seconds)

    def add_data_time(self, timing: Timing) -> Timing:
        """Count the time since the step as waiting for data, as a look at the next batch is."""
        seconds = self._take_uncounted()
        return timing._replace(
            elapsed=timing.elapsed + seconds, data_seconds=timing.data_seconds + seconds
        )

    def add_hook_time(self, timing: Timing) -> Timing:
        """Count the time since the step as that of hooks, since no further step will count it."""
        seconds = self._take_uncounted()
        return timing._replace(
            elapsed=timing.elapsed + seconds, hook_seconds=timing.hook_seconds + seconds
        )

    def elapsed(self, timing: Timing) -> float:
        """What `timing.elapsed` would be if it were counted now."""
        return timing.elapsed + (self.read() - self._counted_until)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Leave the time of the block out."""
        if self._is_stopped:  # An outer block leaves it out already.
            yield
            return
        self._is_stopped = True
        began = self.read()
        try:
            yield
        finally:
            seconds = self.read() - began
            self._is_stopped = False
            self._counted_until += seconds
            self._hooks_ended += seconds
            self._fetch_ended += seconds

    def _take_uncounted(self) -> float:
        now = self.read()
        seconds = now - self._counted_until
        self._counted_until = now
        return seconds


class Polls:
    """How often several ranks look for what comes from outside: a signal, a file, the time of day.

    Each look costs an exchange, and all ranks must make it at the same step. So whenever they agree
    on stopping, they also agree on how many steps fit into a quarter of a second.
    """

    def __init__(self) -> None:
        self.steps = 1  # From one look to the next.
        self._first_step: int | None = None
        self._last_agreement = (0, 0.0)

    def proposal(self, step: int, elapsed: float) -> int:
        """The value of `steps` that this rank's pace since the last agreement would allow."""
        last_step, last_elapsed = self._last_agreement
        self._last_agreement = (step, elapsed)
        if self._first_step is None:
            self._first_step = step
        fitting = _POLL_SECONDS * (step - last_step) / max(elapsed - last_elapsed, 1e-9)
        trusted = (step - self._first_step) // _STEPS_TO_TRUST_ONE
        return max(1, int(min(fitting, trusted, _MAX_POLL_STEPS)))
