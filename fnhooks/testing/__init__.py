"""Checks of your own script, hooks and schedules, and replays of logged runs.

All but `check_resume` and `replay` need the extra `fnhooks[hypothesis]`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fnhooks.engine import arguments
from fnhooks.testing.replays import replay
from fnhooks.testing.resumes import check_resume

if TYPE_CHECKING:
    from fnhooks.testing.laws import check_hook, check_schedule
    from fnhooks.testing.strategies import metric_curves, schedules, states, steps, triggers

__all__ = [
    "check_hook",
    "check_resume",
    "check_schedule",
    "metric_curves",
    "replay",
    "schedules",
    "states",
    "steps",
    "triggers",
]


def __getattr__(name: str) -> Any:
    """The other names need Hypothesis, so they are imported only when one is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    arguments.import_optional("hypothesis", "hypothesis")  # Its error names the extra to install.
    module = "laws" if name.startswith("check_") else "strategies"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
