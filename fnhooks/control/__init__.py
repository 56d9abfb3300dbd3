"""Hooks that connect a run with the world outside it: signals, files, a shell, other programs."""
