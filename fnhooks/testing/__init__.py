"""Property tests for schedules and hooks, and replays of logged runs. It needs Hypothesis."""

from fnhooks.base import arguments

arguments.extra("hypothesis", "hypothesis")

from fnhooks.testing.hook_laws import check_hook  # noqa: E402
from fnhooks.testing.replays import replay  # noqa: E402
from fnhooks.testing.schedule_laws import check_schedule  # noqa: E402
from fnhooks.testing.strategies import (  # noqa: E402
    metric_curves,
    schedules,
    states,
    steps,
    triggers,
)

__all__ = [
    "check_hook",
    "check_schedule",
    "metric_curves",
    "replay",
    "schedules",
    "states",
    "steps",
    "triggers",
]
