"""The place in the user's data."""
