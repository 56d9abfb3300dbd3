"""How long a run may go on."""

from __future__ import annotations

import math
from typing import SupportsInt

import attrs

from fnhooks.base import arguments
from fnhooks.run.batches import Batches
from fnhooks.state import State, Stop


@attrs.frozen
class Limits:
    """Each is infinite where it was not given."""

    steps: float
    epochs: float

    @classmethod
    def of(cls, max_steps: SupportsInt | None, max_epochs: SupportsInt | None) -> Limits:
        given = {"max_steps": max_steps, "max_epochs": max_epochs}
        return cls(*(math.inf if v is None else arguments.whole(k, v, 0) for k, v in given.items()))

    def or_one_pass(self, state: State) -> Limits:
        return (
            Limits(math.inf, state.epoch + 1) if min(self.steps, self.epochs) == math.inf else self
        )

    def reached(self, state: State) -> Stop | None:
        if state.step >= self.steps:
            return Stop(False, f"reached max_steps={self.steps}")
        if state.epoch >= self.epochs:
            return Stop(False, f"reached max_epochs={self.epochs}")
        return None

    def ended(self, state: State) -> bool:
        """Whether it is a limit that ended this state's run."""
        return self.reached(state) == (False, state.stop_reason)

    def measured(self, state: State, feed: Batches | None) -> State:
        """The state with the run's length, where that can be worked out."""
        steps = min(self.steps, state.step + feed.steps_until(self.epochs)) if feed else self.steps
        max_steps = None if steps == math.inf else int(steps)
        return state.evolve(
            max_steps=max_steps, steps_per_epoch=feed.steps_per_epoch if feed else None
        )
