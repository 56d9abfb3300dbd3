"""Turning a user's config into JSON values, and finding the keys in which configs differ.

A resume compares its config with the stored one. So a value must give the same JSON in every
process, which rules out addresses and the order of a set.
"""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import math
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import attrs

from fnhooks.engine import arguments
from fnhooks.engine.messages import MASK, describe, known_secrets, masked

_ABSENT = "(absent)"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ENVIRONMENT_VARIABLE = re.compile(r"\$\{\s*(?:oc\.)?env\s*:[\s'\"]*(\w*)")
_MAX_REPEATS = 50_000  # JSON shares nothing, so a part is written out at each place that holds it.


def check(config: Any) -> None:
    """Refuse a `config` argument that has no keys or fields, or that JSON cannot hold."""
    if config is not None and _field_names(config) is None:
        raise TypeError(
            "config must be a mapping, a Namespace, or an instance of a dataclass or an attrs "
            f"class, got {describe(config)}"
        )
    to_json_value(config)


def to_json_value(value: Any) -> Any:
    """The value as dicts, lists, numbers and text, without secrets. What is left becomes text.

    >>> to_json_value({"betas": (0.9, 0.99), "clip": math.inf, "cast": float, "token": "abc"})
    {'betas': [0.9, 0.99], 'clip': 'inf', 'cast': 'builtins.float', 'token': '***'}
    """
    converter = _Converter()
    converted = converter.convert(value, "config", ())
    return masked(converted, converter.secrets)


class _Converter:
    """One walk over a config. It masks what is secret by its origin, which JSON cannot show."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()
        self._seen: dict[int, Any] = {}  # It keeps the containers alive, so no id is used twice.
        self._repeats = 0

    def convert(self, value: Any, path: str, parent_ids: tuple[int, ...]) -> Any:
        if value is None or type(value) in (bool, int):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else repr(value)
        names = _field_names(value)
        is_list = isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | range)
        if names is None and not is_list:
            number = arguments.as_scalar(value) if hasattr(value, "dtype") else None
            return _to_text(value) if number is None else self.convert(number, path, parent_ids)

        keys = range(len(value)) if names is None else names
        self._check_size(value, len(keys), path, parent_ids)
        parent_ids = (*parent_ids, id(value))
        if isinstance(value, Set):
            return sorted((self.convert(item, path, parent_ids) for item in value), key=repr)
        items = {}
        hidden_fields = _hidden_fields(value)
        for key in keys:
            item = None
            is_hidden = key in hidden_fields
            try:
                item = self.convert(_get(value, key), f"{path}[{key!r}]", parent_ids)
            except ValueError:
                if not is_hidden:  # A hidden field may lead back to its owner.
                    raise
            if is_hidden or self._is_from_environment(value, key, item):
                self.secrets.update(_texts_in(item))
                item = MASK
            items[str(key)] = item
        return list(items.values()) if names is None else items

    def _check_size(self, value: Any, length: int, path: str, parent_ids: tuple[int, ...]) -> None:
        if id(value) in self._seen:
            self._repeats += length
        self._seen[id(value)] = value
        is_too_deep = len(parent_ids) >= arguments.MAX_DEPTH
        if id(value) in parent_ids or is_too_deep or self._repeats > _MAX_REPEATS:
            raise ValueError(
                f"config must not hold itself, be nested more than {arguments.MAX_DEPTH} levels "
                f"deep, or repeat over {_MAX_REPEATS} values through shared parts; see {path:.80}"
            )

    def _is_from_environment(self, container: Any, key: Any, item: Any) -> bool:
        """Whether OmegaConf has filled in an environment variable. Their values become secrets."""
        omegaconf = _omegaconf_of(container)
        if omegaconf is None or not omegaconf.is_interpolation(container, key):
            return False
        # An interpolation may lead to any other, also outside the part that was passed as config.
        names = _ENVIRONMENT_VARIABLE.findall(str(container._get_root()))
        values = [os.environ[name] for name in names if name in os.environ]
        self.secrets.update(values)
        return item in values or bool(_ENVIRONMENT_VARIABLE.search(str(container._get_node(key))))


def _omegaconf_of(value: Any) -> Any:
    """The class `OmegaConf`, if the value is one of its containers."""
    module = sys.modules.get("omegaconf")
    return module.OmegaConf if module and module.OmegaConf.is_config(value) else None


def _hidden_fields(value: Any) -> set[str]:
    """The names of the fields with `repr=False`."""
    omegaconf = _omegaconf_of(value)
    cls = omegaconf.get_type(value) if omegaconf else type(value)
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls) if not field.repr}
    if attrs.has(cls):
        return {field.name for field in attrs.fields(cls) if not field.repr}
    return set()


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def masked_like(stored: Any, config: Any) -> Any:
    """A stored config, masked wherever `config` is. So another secret is no difference.

    >>> masked_like({"login": "Bearer old", "lr": 1}, {"login": "Bearer ***", "lr": 2})
    {'login': 'Bearer ***', 'lr': 1}
    """
    if isinstance(stored, dict) and isinstance(config, dict):
        return {key: masked_like(item, config.get(key)) for key, item in stored.items()}
    if isinstance(stored, list) and isinstance(config, list):
        return [*map(masked_like, stored, config), *stored[len(config) :]]
    if not isinstance(config, str) or MASK not in config:
        return stored
    pattern = "(.*)".join(map(re.escape, config.split(MASK)))
    match = re.fullmatch(pattern, str(stored), re.DOTALL)
    if match is None:
        return stored
    known_secrets.update(_texts_in(stored) if config == MASK else match.groups())
    return config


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


def _to_text(value: Any) -> str:
    """The value as text, without addresses."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return f"{value.__module__}.{value.__qualname__}"
    return _ADDRESS.sub("", str(value))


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
