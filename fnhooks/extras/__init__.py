"""Saving what `State(extras=...)` holds, and putting it back into the same objects."""
