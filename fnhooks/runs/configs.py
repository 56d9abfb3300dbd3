"""Turning a user's config into JSON values, and finding the keys in which configs differ.

A resume compares its config with the stored one. So a value must give the same JSON in every
process, which rules out addresses and the order of a set.
"""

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

from fnhooks.engine import arguments
from fnhooks.engine.messages import describe, redacted

_ABSENT = "(absent)"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_URL = re.compile(r"\b[a-z][a-z0-9+.-]{1,20}://\S+")


def check(config: Any) -> None:
    """Refuse a `config` argument that has no keys or fields."""
    if config is not None and _field_names(config) is None:
        raise TypeError(
            "config must be a mapping, a Namespace, or an instance of a dataclass or an attrs "
            f"class, got {describe(config)}"
        )


def to_json_value(value: Any, parent_ids: tuple[int, ...] = ()) -> Any:
    """The value as dicts, lists, numbers and text. What JSON cannot hold becomes text.

    `parent_ids` are the ids of the containers around it, by which a cycle is found.

    >>> to_json_value({"betas": (0.9, 0.99), "clip": math.inf, "cast": float})
    {'betas': [0.9, 0.99], 'clip': 'inf', 'cast': 'builtins.float'}
    """
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else repr(value)
    if id(value) in parent_ids:
        return "..."
    parent_ids = (*parent_ids, id(value))
    names = _field_names(value)
    if names is not None:
        return {str(name): to_json_value(_get(value, name), parent_ids) for name in names}
    if isinstance(value, Set):
        items = [to_json_value(item, parent_ids) for item in value]
        return sorted(items, key=repr)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [to_json_value(_get(value, index), parent_ids) for index in range(len(value))]
    if hasattr(value, "dtype"):  # A tensor, or a value of NumPy.
        number = arguments.as_scalar(value)
        if number is not None:
            return to_json_value(number)
    return to_text(value)


def _field_names(value: Any) -> list[Any] | None:
    """The keys or fields of a config, or None for any other value."""
    if isinstance(value, Mapping):
        return list(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return list(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return list(attrs.fields_dict(type(value)))
    return None


def _get(container: Any, key: Any) -> Any:
    """An item or a field. If reading it fails, the name of the error stands in for it."""
    try:
        if isinstance(container, Mapping | Sequence):
            return container[key]
        return getattr(container, key)
    except Exception as error:  # A field that is not set, or an interpolation that leads nowhere.
        return f"<{type(error).__name__}>"


def to_text(value: Any) -> str:
    """The value as text, without addresses and without the passwords and queries of URLs."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return f"{value.__module__}.{value.__qualname__}"
    text = _ADDRESS.sub("", str(value))
    return _URL.sub(lambda url: redacted(url[0]), text)


def differences(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each nested key that is not the same in all configs, with its value in each of them.

    >>> differences([{"seed": 0, "adam": {"lr": 0.1}}, {"seed": 0, "adam": {"lr": 0.2}, "ema": 1}])
    {'adam.lr': [0.1, 0.2], 'ema': ['(absent)', 1]}
    """
    flat_configs = [dict(flatten(config)) for config in configs]
    keys = dict.fromkeys(key for config in flat_configs for key in config)
    differing = {}
    for key in keys:
        values = [config.get(key, _ABSENT) for config in flat_configs]
        all_equal = values.count(values[0]) == len(values)
        if not all_equal:
            differing[key] = values
    return differing


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as `model.layers[0].width`.

    A list without dicts is a leaf, and so is an empty dict below the top.
    """
    if isinstance(value, dict) and (value or not path):
        for key, item in value.items():
            item_path = f"{path}.{key}" if path else key
            yield from flatten(item, item_path)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from flatten(item, f"{path}[{index}]")
    else:
        yield path, value
