"""Track whether a resumed run is the same as an unbroken one, and warn the user if it is not.

The best test is the resume trace: a record of the batches, rates and losses of the steps that the
earlier run took after its checkpoint. The resumed run takes those steps again and compares them.
Without a trace there is only indirect evidence, such as a first batch that has changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fnhooks.engine import ranks
from fnhooks.engine.messages import warn

# The remedy that messages give for an object whose state is not saved.
EXTRAS_REMEDY = "put it in State(extras=...), which takes a generator or a types.SimpleNamespace"


class InexactResume(UserWarning):
    """The category of all warnings that a resumed run differs, or may, from an unbroken one.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=InexactResume):
        ...     _ = fh.fit(fh.State(), "abc", lambda s, b: None, fh.checkpoint("a"), max_steps=1)
        ...     _ = fh.fit(fh.State(), "xyz", lambda s, b: None, resume="a")
        Traceback (most recent call last):
        fnhooks.data.resume_status.InexactResume: fnhooks: this resume may not be exact: ...
    """


class ResumeStatus:
    """What one run has learnt so far about the exactness of its resume."""

    step: int | None = None  # That of the checkpoint, if the run was resumed.
    has_traced_losses: bool = False  # Whether the resume trace has losses to compare.
    warned: bool = False  # Whether an `InexactResume` warning has been given.
    # A change that the user asked for, after which the steps must differ: "accumulate has changed".
    intended_change: str | None = None
    # Why the batches may differ although nothing is wrong: "the data is live".
    reason_for_other_batches: str | None = None
    # Why other rates, and only those, are to be expected: "the branch has a schedule of its own".
    reason_for_other_rates: str | None = None
    # A change that would explain a difference, but may as well have nothing to do with it.
    possible_cause: str | None = None
    outcome: str | None = None  # "verified", "not verified" or "inexact", once that is decided.
    _first_warning: str | None = None

    def __init__(self) -> None:
        # Given a run's notes, how the script's config differs from theirs. `run_record` sets it.
        self.config_changes: Callable[[dict[str, Any]], list[str]] = lambda notes: []

    def inexact(self, fact: str) -> None:
        """Warn of a difference that is certain."""
        self._warn(f"this resume is not exact: {fact}")

    def suspect(self, evidence: str) -> None:
        """Warn of the first sign of a difference, unless the resume trace is going to settle it."""
        if self.has_traced_losses and not self.intended_change:
            self.possible_cause = self.possible_cause or evidence
        elif not self.warned:
            self._warn(f"this resume may not be exact: {evidence}")

    def _warn(self, message: str) -> None:
        self.warned = True
        self._first_warning = self._first_warning or message
        warn(message, InexactResume)

    def tell_of_other_ranks(self, *_: object) -> None:
        """Warn once of what only other ranks have seen so far. All ranks must call this."""
        by_rank = ranks.gather(self._first_warning, "signs of an inexact resume")
        seen = [f"on rank {rank}, {message}" for rank, message in enumerate(by_rank) if message]
        if seen and not by_rank[0]:
            warn(seen[0], InexactResume)
