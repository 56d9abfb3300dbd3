"""A run's clock, and the three readings of it that `state.timing` is worked out from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from fnhooks.state import State


class Clock:
    __slots__ = ("counted", "fetched", "hooks_done", "read")

    def __init__(self, read: Callable[[], float]) -> None:
        self.read = read
        self.counted = 0.0  # The reading that `timing.elapsed` stands for.
        self.hooks_done = self.fetched = 0.0

    def elapsed(self, state: State) -> float:
        return state.timing.elapsed + (self.read() - self.counted)

    def with_hook_time(self, state: State) -> State:
        """The state with the time since the last step in its totals."""
        now, timing = self.read(), state.timing
        passed, self.counted = now - self.counted, now
        totals = {"elapsed": timing.elapsed + passed, "hook_seconds": timing.hook_seconds + passed}
        return state.evolve(timing=timing._replace(**totals))

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Leave the time of the block out."""
        began = self.read()
        yield
        passed = self.read() - began
        self.counted += passed
        self.hooks_done += passed
