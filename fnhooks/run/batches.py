"""What the engine needs of the data."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from fnhooks.state import Stop


class Gap(NamedTuple):
    """Comes in place of a batch: a pass has ended, or the data cannot go on."""

    epochs: int  # Those that are finished.
    stop: Stop | None = None
    wakes: bool = True  # Whether `every_epoch` may fire now, if no step has seen the epoch's end.


class Batches(Protocol):
    accumulate: int
    steps_per_epoch: int | None
    at_edge: bool  # Whether what was taken may be the last of its epoch.

    def steps_until(self, epochs: float) -> float:
        """The steps that are left until so many epochs are finished. Infinite if not known."""

    def seek(self) -> None:
        """Go to where the run stands."""

    def take(self) -> Any:
        """The next step's batch, or a `Gap`."""

    def ends_epoch(self) -> Gap | None:
        """After the step of a batch that is `at_edge`: whether it was the last of its epoch."""

    def put_back(self, batch: Any) -> None:
        """Count what was taken, and not trained on, as still to come."""
