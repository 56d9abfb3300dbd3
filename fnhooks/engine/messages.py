"""What the library's messages are made with: warnings, notes on exceptions, and names of values.

Messages end up in logs, so the password and the query of a URL are hidden in them.
"""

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

_URL = re.compile(
    r"[\w+.:-]{2,}://?"  # The scheme. `Path` may have dropped one slash.
    r"(?:(?P<credentials>[^/?]*|[^/?]*:.*)@)?"  # A password may hold any character.
    r"[^?]*"
    r"(?:\?(?P<query>.*))?"
)
# In the URLs of Azure and Oracle, the word before the "@" is a container and not a secret.
_URL_WITH_CONTAINER = re.compile(r"(abfss?|az|oci|wasbs?)://[\w-]+@[^@]*$")

_short_repr = reprlib.Repr()
_short_repr.maxstring = 120
_short_repr.maxother = 120


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(f"fnhooks: {message}", category, stacklevel=2)


def add_note(error: BaseException, name: object, step: int) -> None:
    """Note on an exception where it was raised. Only the first, innermost call adds its note."""
    notes = getattr(error, "__notes__", ())
    if any(note.startswith("fnhooks: raised") for note in notes):
        return
    with contextlib.suppress(AttributeError):  # A frozen exception cannot take a note.
        error.add_note(f"fnhooks: raised in {name} at step {step}")


def describe(value: Any) -> str:
    """A short name for messages and reprs, with no memory address and no listing of layers."""
    if inspect.isfunction(value) and _is_ours(inspect.unwrap(value)):
        return repr(inspect.unwrap(value))  # A user's wrapper reads as the hook that it wraps.
    if inspect.isroutine(value):
        return str(value.__name__)
    if isinstance(value, functools.partial):
        return describe(value.func)
    if _is_ours(value):
        return repr(value)
    if isinstance(value, str | PurePath):
        without_secrets = redacted(str(value))
        if without_secrets != str(value):
            return repr(without_secrets)
    text = _short_repr.repr(value)
    if " at 0x" in text or "\n" in text:
        return f"<{type(value).__name__}>"
    return text


def _is_ours(value: Any) -> bool:
    """Whether it is a hook, a trigger or another value of ours, whose repr is short."""
    return type(value).__module__.startswith("fnhooks.") and attrs.has(type(value))


def redacted(text: str, url: str | None = None) -> str:
    """Hide the credentials and the query of the URL `text`.

    With `url`, `text` may be any text, such as a client's error, and that URL's secrets are hidden
    wherever they occur in it.

    >>> redacted("s3://me:hunter22@bucket/run?token=abc")
    's3://***@bucket/run?***'
    >>> redacted("bad password hunter22", url="s3://me:hunter22@bucket/run")
    'bad password ***'
    """
    if url is None:
        for secret in _secrets_in(text):
            text = text.replace(f"/{secret}@", "/***@")
            text = text.replace(f"?{secret}", "?***")
        return text
    secrets = _secrets_in(url)
    # The text may quote a password or a token on its own. Short words would match ordinary ones.
    words = [word for secret in secrets for word in re.split(r"[:&=]", secret) if len(word) > 5]
    for secret in secrets + words:
        text = text.replace(secret, "***")
    return text


def _secrets_in(url: str) -> list[str]:
    match = _URL.match(url)
    if match is None:
        return []
    secrets = [part for part in match.group("credentials", "query") if part]
    if _URL_WITH_CONTAINER.match(match[0]):
        return [part for part in secrets if part != match["credentials"]]
    return secrets


class noting:
    """`with noting(name, step):` adds that note to an exception that the block raises."""

    def __init__(self, name: object, step: int) -> None:
        self._name = name
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Not a `contextmanager`, which cannot pass on an exception that is a frozen dataclass.
        if error is not None:
            add_note(error, self._name, self._step)
