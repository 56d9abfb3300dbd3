"""What is known about whether a resume is exact, and how the user is told."""

from __future__ import annotations

from fnhooks.base.messages import warn

DECLARE = "put it in State(extras=...), which takes a generator or a types.SimpleNamespace"


class InexactResume(UserWarning):
    """The category of each warning that a resumed run differs from an unbroken one, or may.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=InexactResume):
        ...     _ = fh.fit(fh.State(), "abc", lambda s, b: None, fh.checkpoint("a"), max_steps=1)
        ...     _ = fh.fit(fh.State(), "xyz", lambda s, b: None, resume="a")
        Traceback (most recent call last):
        fnhooks.base.resume_status.InexactResume: fnhooks: this resume may not be exact: ...
    """


class ResumeStatus:
    has_trace: bool = False
    warned: bool = False
    evidence: str | None = None  # The first that was found.
    intended_change: str | None = (
        None  # One that the user asked for, after which the steps must differ.
    )
    reason_not_verified: str | None = None  # Why the steps may differ, through no fault.
    outcome: str | None = None  # "verified", "not verified" or "inexact", once that is decided.

    def inexact(self, fact: str) -> None:
        self.warned = True
        warn(f"this resume is not exact: {fact}", InexactResume)

    def suspect(self, evidence: str) -> None:
        """Warn of the first sign of a difference, unless a witness is going to settle it."""
        self.evidence = self.evidence or evidence
        if not self.warned and (self.intended_change or not self.has_trace):
            self.warned = True
            warn(f"this resume may not be exact: {evidence}", InexactResume)
