"""How often several ranks look for what comes from outside: a signal, a file, the time of day.

Each look costs an exchange, and all ranks must make it at the same step. So whenever they agree
on stopping, they also agree on how many steps fit into a quarter of a second.
"""

from __future__ import annotations

_SECONDS = 0.25
_MAX_STEPS = 256  # Steps may become slower without notice.
_STEPS_TO_TRUST_ONE = 8  # The pace of a run's first steps says little about the next.


class Polls:
    """One for each run. In a single process, `steps` stays at 1."""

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
        fitting = _SECONDS * (step - last_step) / max(elapsed - last_elapsed, 1e-9)
        trusted = (step - self._first_step) // _STEPS_TO_TRUST_ONE
        return max(1, int(min(fitting, trusted, _MAX_STEPS)))
