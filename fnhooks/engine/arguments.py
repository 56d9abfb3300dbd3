"""Check the arguments that users pass, so that a mistake fails at once and not hours into a run.

Most checks take the argument's name and its value, and return the value in its normal form. Each
error names the argument, the rule and the value. A wrong kind is a `TypeError`, and a wrong value
is a `ValueError`.
"""

from __future__ import annotations

import importlib
import inspect
import math
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import Any, TypeAlias, TypeVar

from fnhooks.engine.messages import describe

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]

# Of nested values, triggers and schedules. It leaves enough of the stack to run and copy them.
MAX_DEPTH = 100

_URL_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+://")
# `Path("s3://bucket")` becomes "s3:/bucket". The groups are the scheme and the rest.
_URL_IN_PATH_OBJECT = re.compile(r"((?:[a-z]+::)*[a-z][a-z0-9+-]+):[/\\](.*)")
_FILE_SCHEME = re.compile(r"^file:(//localhost(?=/)|//|(?=/))")
_MANGLED_URL = re.compile(
    r"(^|[/\\:])\s*[a-z][a-z0-9+-]+:([/\\]|$)"  # A scheme as a folder: "/home/me/s3:/bucket".
    r"|^\s*(s3a?|gs|gcs|abfss?|az|oci)(:|//)",  # A part of "://" is missing: "s3:bucket".
    re.IGNORECASE,
)
_CREDENTIALS_OR_QUERY = re.compile(r"[^/\\]*@|\?.*")


def as_scalar(value: Any) -> int | float | None:
    """The Python number in a number, a NumPy scalar or a one-element tensor. Otherwise None."""
    if hasattr(value, "item") and hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    return value if isinstance(value, (int, float)) else None


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int. It may be 1000, 1e3, or an integer of NumPy or torch."""
    parsed = as_scalar(value)
    if parsed is None or isinstance(parsed, bool):
        raise TypeError(f"{name} must be a whole number such as 100, got {value!r}")
    if parsed == math.inf:
        raise ValueError(
            f"{name} must be a whole number, got {value!r}; for no limit, pass a large one such as "
            "10**12, or leave it out where that means none"
        )
    if isinstance(parsed, float) and not parsed.is_integer():
        raise ValueError(f"{name} must be a whole number (round it with int()), got {value!r}")
    if parsed < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}")
    return int(parsed)


def number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a finite float. Both bounds are allowed."""
    parsed = as_scalar(value)
    if parsed is None or isinstance(parsed, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (math.isfinite(parsed) and minimum <= parsed <= maximum):
        raise ValueError(f"{name} must be finite and in [{minimum}, {maximum}], got {value!r}")
    return float(parsed)


def positive(name: str, value: Any) -> float:
    """Return `value` as a finite float above 0."""
    parsed = number(name, value)
    if parsed <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return parsed


def text(name: str, value: Any) -> str:
    """Check that `value` is a string, and not an empty one."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    if not value:
        raise ValueError(f"{name} must not be empty, got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text is refused, since even "False" is true in Python."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be True or False, got the text {value!r}")
    return bool(value)


def one_of(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def instance(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {describe(value)}")
    return value


def function(name: str, value: Any, of: str, *, optional: bool = False, exact: bool = True) -> None:
    """Check that `value` is a function of the arguments that `of` lists, such as "state, step".

    With `optional`, None passes too. Without `exact`, any callable passes, whatever its signature.
    """
    if optional and value is None:
        return
    argument_count = len(of.split(",")) if of else 0
    if not callable(value) or (exact and not accepts_arguments(value, argument_count)):
        raise TypeError(f"{name} must be a function of ({of}), got {describe(value)}")


def accepts_arguments(function: Any, count: int) -> bool:
    """Whether the function's signature allows a call with `count` positional arguments."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some builtins have no signature. Their first call will tell.
        pass
    return True


def nesting_depth(what: str, parts: Iterable[Any], flat: type | None = None) -> int:
    """The nesting depth of a new trigger or schedule made of `parts`, which each have a `depth`.

    A part of the type `flat` adds no level, since `(a | b) | c` is stored as one node of three.
    """
    levels = 1
    for part in parts:
        is_merged = type(part) is flat
        levels = max(levels, part.depth if is_merged else part.depth + 1)
    if levels > MAX_DEPTH:
        raise ValueError(
            f"{what} may be nested at most {MAX_DEPTH} levels deep, got more; join many with one "
            "operator or one chain, which adds no level"
        )
    return levels


def as_url(value: Any) -> str | None:
    """The text of `value` if it is a URL other than `file://`, and otherwise None.

    A URL that was wrapped in a `Path` gets back the slash that `Path` has dropped.
    """
    if isinstance(value, PurePath):
        match = _URL_IN_PATH_OBJECT.match(str(value))
        if match is None:
            return None
        value = f"{match[1]}://{match[2]}"
    if not isinstance(value, str):
        return None
    stripped = value.strip()
    scheme = _URL_SCHEME.match(stripped)
    if scheme is None or scheme[0] == "file://":
        return None
    return stripped


def path(name: str, value: Any) -> Path:
    """Return a local path with `~` expanded. It is absolute, so a later `chdir` changes nothing."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a Path, got {describe(value)}")
    if as_url(value):
        raise ValueError(f"{name} must be a local path here, got the URL {describe(value)}")
    local_path = _FILE_SCHEME.sub("", text(name, os.fspath(value)))
    if _MANGLED_URL.search(local_path):
        shown = _CREDENTIALS_OR_QUERY.sub("***", local_path)
        raise ValueError(
            f"{name} must be a local path or a whole URL such as s3://bucket/run, got {shown!r}. "
            "Joining, normalising or resolving a URL as a path spoils it"
        )
    return Path(local_path).expanduser().absolute()


def import_optional(module: str, name: str) -> Any:
    """Import an optional dependency. If it is missing, the error names the pip extra, `name`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs the extra fnhooks[{name}]; to add it, run: pip install {name}"
        ) from error
