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
    from fnhooks.testing.hook_laws import check_hook
    from fnhooks.testing.schedule_laws import check_schedule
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

# These modules import Hypothesis, so each is imported only when one of its names is asked for.
_LAZY_MODULES = {
    "check_hook": "hook_laws",
    "check_schedule": "schedule_laws",
    "metric_curves": "strategies",
    "schedules": "strategies",
    "states": "strategies",
    "steps": "strategies",
    "triggers": "strategies",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # If Hypothesis is missing, this error names the extra to install.
    arguments.import_optional("hypothesis", "hypothesis")
    module = importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}")
    return getattr(module, name)
