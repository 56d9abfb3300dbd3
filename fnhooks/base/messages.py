"""How the library speaks: short names for values, warnings, and notes on exceptions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import re
import reprlib
import warnings
from pathlib import PurePath
from typing import Any

import attrs

logger = logging.getLogger("fnhooks")

_SECRETS = re.compile(r"[\w+.:-]{2,}://?(?:([^/?]*|[^/?]*:.*)@)?[^?]*(?:\?(.*))?")
_NAMES_A_CONTAINER = re.compile(r"(abfss?|az|oci|wasbs?)://[\w-]+@[^@]*$")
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
    if isinstance(value, str | PurePath) and (hidden := redacted(str(value))) != str(value):
        return repr(hidden)
    if " at 0x" in (text := _short.repr(value)) or "\n" in text:
        return f"<{type(value).__name__}>"
    return text


def redacted(text: str, url: str | None = None) -> str:
    """A URL without its password and its query; or with `url`, any text without that one's."""
    found = _SECRETS.match(text if url is None else url)
    secrets = [part for part in found.groups() if part] if found else []
    if found and _NAMES_A_CONTAINER.match(found[0]):
        secrets = [part for part in secrets if part != found[1]]
    words = (word for secret in secrets for word in re.split(r"[:&=]", secret) if len(word) > 5)
    for secret in [*secrets, *(words if url else ())]:
        text = text.replace(secret, "***") if url else _hidden(text, secret)
    return text


def _hidden(url: str, secret: str) -> str:
    return url.replace(f"/{secret}@", "/***@").replace(f"?{secret}", "?***")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(f"fnhooks: {message}", category, stacklevel=2)


def add_note(error: BaseException, name: str, step: int) -> None:
    """Note on an exception where it was raised. The innermost place is the one that is kept."""
    if not any(note.startswith("fnhooks: raised") for note in getattr(error, "__notes__", ())):
        with contextlib.suppress(AttributeError):  # A frozen exception takes no note.
            error.add_note(f"fnhooks: raised in {name} at step {step}")
