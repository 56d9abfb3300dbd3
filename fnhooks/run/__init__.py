"""The engine: a run's phases and clock, and the `Scope` through which all else joins it."""
