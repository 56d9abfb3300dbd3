"""Checks of what users pass in. Each error names the argument, the rule and the value."""

from __future__ import annotations

import importlib
import inspect
import math
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import Any, TypeAlias, TypeVar

from fnhooks.base.messages import describe, warn

T = TypeVar("T")

DEEPEST = 100  # What is left of Python's stack must be enough to run, print and copy them.

_MANGLED_URL = r"(?i)(^|[/\\:])\s*[a-z][a-z0-9+-]+:([/\\]|$)|^\s*(s3a?|gs|gcs|abfss?|az|oci)(:|//)"

PathLike: TypeAlias = str | os.PathLike[str]


def scalar(value: Any) -> int | float | None:
    """The Python number in a number, a NumPy scalar or a one-element tensor; else None."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    return value if isinstance(value, (int, float)) else None


def whole(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int, however it was typed: 1000, 1e3, a NumPy or tensor integer."""
    found = scalar(value)
    if found is None or isinstance(found, bool):
        raise TypeError(f"{name} must be a whole number such as 100, got {value!r}")
    if found == math.inf:
        raise ValueError(
            f"{name} must be a whole number, got {value!r}; for no limit, pass a large one such as "
            "10**12, or leave it out where that means none"
        )
    if isinstance(found, float) and not found.is_integer():
        raise ValueError(f"{name} must be a whole number (round it with int()), got {value!r}")
    if found < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}")
    return int(found)


def number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    found = scalar(value)
    if found is None or isinstance(found, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (math.isfinite(found) and minimum <= found <= maximum):
        raise ValueError(f"{name} must be finite and in [{minimum}, {maximum}], got {value!r}")
    return float(found)


def positive(name: str, value: Any) -> float:
    if (found := number(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return found


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    if not value:
        raise ValueError(f"{name} must not be empty, got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    """Text is refused, since even "False" is true. Text that means what it does only warns."""
    if isinstance(value, str | bytes):
        fault = f"{name} must be True or False, got the text {value!r}"
        if value.lower() not in ("true", "yes", "on", "1", ""):
            raise TypeError(fault)
        warn(f"{fault}; it counts as {bool(value)}")
    return bool(value)


def depth(what: str, parts: Iterable[Any], flat: type | None = None) -> int:
    """That of a new node over these parts. One of the kind `flat` is merged into it."""
    levels = max((part.depth + (type(part) is not flat) for part in parts), default=1)
    if levels > DEEPEST:
        raise ValueError(
            f"{what} may be nested at most {DEEPEST} levels deep, got more; join many with one "
            "operator or one chain, which adds no level"
        )
    return levels


def one_of(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def function(name: str, value: Any, of: str, *, optional: bool = False, exact: bool = True) -> None:
    """`of` lists its arguments, with commas. If `exact`, it must be able to take so many."""
    if optional and value is None:
        return
    if not callable(value) or (exact and not takes(value, len(of.split(",")) if of else 0)):
        raise TypeError(f"{name} must be a function of ({of}), got {describe(value)}")


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with so many arguments, as far as its signature tells."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A builtin with no signature; its first call will tell.
        pass
    return True


def instance(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {describe(value)}")
    return value


def url(value: Any) -> str | None:
    """The text of a URL that is no local file, also if `Path` has swallowed one of its slashes."""
    if isinstance(value, PurePath):
        found = re.match(r"((?:[a-z]+::)*[a-z][a-z0-9+-]+):[/\\](.*)", str(value))
        value = found and f"{found[1]}://{found[2]}"
    found = re.match(r"[A-Za-z][\w+.:-]+://", value.strip()) if isinstance(value, str) else None
    return value.strip() if found and found[0] != "file://" else None


def path(name: str, value: Any) -> Path:
    """An absolute path with `~` expanded, so that a later `chdir` changes nothing."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a Path, got {describe(value)}")
    if url(value):
        raise ValueError(f"{name} must be a local path here, got the URL {describe(value)}")
    local = re.sub(r"^file:(//localhost(?=/)|//|(?=/))", "", text(name, os.fspath(value)))
    if re.search(_MANGLED_URL, local):
        shown = re.sub(r"[^/\\]*@|\?.*", "***", local)
        raise ValueError(
            f"{name} must be a local path or a whole URL such as s3://bucket/run, got {shown!r}. "
            "Joining, normalising or resolving a URL as a path spoils it"
        )
    return Path(local).expanduser().absolute()


def extra(module: str, name: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs the extra fnhooks[{name}]; to add it, run: pip install {name}"
        ) from error
