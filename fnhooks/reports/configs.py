"""A user's config as plain JSON values, and the keys in which two of them differ."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import math
import re
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import attrs

from fnhooks.base import arguments
from fnhooks.base.messages import describe, redacted

ABSENT = "(absent)"


def check(config: Any) -> None:
    if config is not None and _names(config) is None:
        raise TypeError(
            "config must be a mapping, a Namespace, or an instance of a dataclass or an attrs "
            f"class, got {describe(config)}"
        )


def _names(value: Any) -> list[Any] | None:
    """The keys or fields of a config, or None for any other value."""
    if isinstance(value, Mapping):
        return list(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return list(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    return list(attrs.fields_dict(type(value))) if attrs.has(type(value)) else None


def plain(value: Any, holders: tuple[int, ...] = ()) -> Any:
    """What JSON cannot hold becomes text, which is the same in every process."""
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else repr(value)
    if id(value) in holders:
        return "..."
    holders = (*holders, id(value))
    if (names := _names(value)) is not None:
        return {str(name): plain(_item(value, name), holders) for name in names}
    if isinstance(value, Set):
        return sorted((plain(item, holders) for item in value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [plain(_item(value, index), holders) for index in range(len(value))]
    if hasattr(value, "dtype") and (number := arguments.scalar(value)) is not None:
        return plain(number)
    return text(value)


def _item(holder: Any, name: Any) -> Any:
    try:
        return holder[name] if isinstance(holder, Mapping | Sequence) else getattr(holder, name)
    except Exception as error:  # A field that is not set, or an interpolation that leads nowhere.
        return f"<{type(error).__name__}>"


def text(value: Any) -> str:
    """Without addresses, and without the passwords and queries of URLs."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return f"{value.__module__}.{value.__qualname__}"
    words = re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
    return re.sub(r"\b[a-z][a-z0-9+.-]{1,20}://\S+", lambda url: redacted(url[0]), words)


def flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under a name such as `model.layers[0].width`."""
    if isinstance(value, dict) and (value or not name):
        for key, item in value.items():
            yield from flat(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from flat(item, f"{name}[{index}]")
    else:
        yield name, value


def differing(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each nested key that is not the same in all of them, with its values."""
    flats = [dict(flat(config)) for config in configs]
    columns = {key: [one.get(key, ABSENT) for one in flats] for own in flats for key in own}
    return {key: values for key, values in columns.items() if values.count(values[0]) < len(values)}
