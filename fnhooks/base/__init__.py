"""Helpers that import nothing of the rest."""
