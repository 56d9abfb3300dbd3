"""The version of fnhooks. A build reads it from here too; see `pyproject.toml`."""

__version__ = "0.4.0"
