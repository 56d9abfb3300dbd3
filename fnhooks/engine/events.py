"""The events at which hooks can run: after a step, at a run's start, and at its end.

Most hooks run after steps only. At any other event a hook runs only if a trigger above it names
that event, as `at_start`, `at_end` and `at(0)` do. The other triggers above or beside that one are
then checked as usual. In a run of 10 steps:

    every(4)(hook)                runs at 4, 8
    (every(4) | at_end)(hook)     runs at 4, 8, 10
    at_end(when(good)(hook))      runs at 10, if `good` is true then
    when(good)(hook)              is not checked at the start or the end

A hook runs at most once for each step, so over 8 steps the second line gives 4, 8.
"""

import enum


class Event(enum.Flag):
    """One event, or a set of them joined with `|`. Pickled triggers hold these numbers."""

    STEP = 1
    FRESH_START = 2  # The start of a run that has not trained.
    RESUMED_START = 4  # The start of any other run.
    BEFORE_LOAD = 8  # On a resume, before the weights are loaded; for `once_reached`.
    END = 16
    LATE_EPOCH_END = 32  # An epoch's end that shows only at the next fetch; for `every_epoch`.


NO_EVENT = Event(0)
START = Event.FRESH_START | Event.RESUMED_START
EVERY_EVENT = ~NO_EVENT
