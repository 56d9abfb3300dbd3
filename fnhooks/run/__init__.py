"""One run's phases, its hooks' view of it, and saving and restoring it."""
