"""How the library speaks: short names for values, warnings, and notes on exceptions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import reprlib
import warnings
from typing import Any

import attrs

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


def describe(value: Any) -> str:
    """A short name for messages and reprs, without an address or a model's whole structure."""
    if inspect.isroutine(value):
        return str(value.__name__)
    if isinstance(value, functools.partial):
        return describe(value.func)
    if type(value).__module__.startswith("fnhooks.") and attrs.has(type(value)):
        return repr(value)
    if " at 0x" in (text := _short.repr(value)) or "\n" in text:
        return f"<{type(value).__name__}>"
    return text


def warn(message: str) -> None:
    warnings.warn(f"fnhooks: {message}", stacklevel=2)


def blame(error: BaseException, name: str, step: int) -> None:
    """Note on an exception where it was raised. The innermost place is the one that is kept."""
    if not any(note.startswith("fnhooks: raised") for note in getattr(error, "__notes__", ())):
        with contextlib.suppress(AttributeError):  # A frozen exception takes no note.
            error.add_note(f"fnhooks: raised in {name} at step {step}")
