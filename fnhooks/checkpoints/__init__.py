"""Saving a run and its best models, and going on from them."""
