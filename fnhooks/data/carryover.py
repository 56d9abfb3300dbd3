"""What a user's sampler or iterable carries from pass to pass, which a resume does not bring back.

A shuffle in place and a count of passes are the usual kinds. Many attributes change and do no harm,
so a resume tries a copy of the object before it blames one.
"""

from __future__ import annotations

import copy
import inspect
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any

from toolz import valmap
from torch.utils.data import DataLoader

from fnhooks.base import rng
from fnhooks.base.digests import digest, is_on_host
from fnhooks.data import loaders
from fnhooks.state import has_state_dict

Glances = dict[str, dict[str, Any]]  # By part and attribute: a number, or text for anything else.

_ITEMS_TRIED = 8
_OUTLASTS, _REPLACED = "an iterator that outlasts a pass", "another generator"


class Carryover:
    def __init__(self, parts: list[Any], generators: list[Any]) -> None:
        own = filter(_has_own_order, parts)
        self._parts = {f"{type(part).__name__}#{number}": part for number, part in enumerate(own)}
        self._generators = generators
        self._at_first = valmap(_glances, self._parts)
        self._held_at_first = valmap(_sources, self._parts)

    def so_far(self) -> Glances:
        """What has been carried over since this call of `fit` began."""
        return {name: self._carried(name, part) for name, part in self._parts.items()}

    def _carried(self, name: str, part: Any) -> dict[str, Any]:
        carried = _not_in(_glances(part), self._at_first[name])
        for attribute, first in self._held_at_first[name].items():
            same = vars(part).get(attribute) is first
            if isinstance(first, Iterator) and same:
                carried[attribute] = _OUTLASTS
            elif rng.is_generator(first) and not same:
                carried[attribute] = _REPLACED
        return carried

    def lost(self, saved: Glances, between_passes: bool) -> str | None:
        """Why the data will now give another order than it would have, if it will."""
        for name, part in self._parts.items():
            missing = _not_in(saved.get(name, {}), _glances(part))
            # An iterator cannot be tried. Within a pass, the replay shows whether it matters.
            blamed = [key for key in missing if missing[key] == _OUTLASTS and between_passes]
            if missing and _can_be_tried(part) and self._matters(part, missing):
                blamed = list(missing)
            if blamed:
                return (
                    f"the order of {type(part).__name__} depends on its earlier passes, through "
                    f"{' or '.join(map(repr, blamed))}. Let each pass start afresh: shuffle a "
                    "copy, and take the epoch from set_epoch(epoch)"
                )
        return None

    def _matters(self, part: Any, missing: Mapping[str, Any]) -> bool:
        """Whether a second pass begins otherwise, given the saved numbers and equal draws."""

        def beginning(twin: Any) -> int:
            with rng.preserved(self._generators):
                return digest(list(itertools.islice(twin, _ITEMS_TRIED)))

        try:
            twin = copy.copy(part)
            for name, value in vars(part).items():
                if type(value) in (list, dict, set, deque):
                    vars(twin)[name] = value.copy()
            first = beginning(twin)
            vars(twin).update({k: v for k, v in vars(part).items() if k in _set_by_epoch(part)})
            vars(twin).update({k: v for k, v in missing.items() if not isinstance(v, str)})
            return beginning(twin) != first
        except Exception:  # It may work only in a worker, or after `set_epoch`.
            return False


def _has_own_order(part: Any) -> bool:
    begins = getattr(type(part), "__iter__", None)
    ours = str(getattr(begins, "__module__", "")).startswith(("torch.", "fnhooks."))
    saved = has_state_dict(type(part))
    return inspect.isfunction(begins) and hasattr(part, "__dict__") and not (ours or saved)


def _can_be_tried(part: Any) -> bool:
    """Whether a pass over a copy starts no workers, and uses up nothing of the original's."""
    for one in loaders.parts(part):
        held = getattr(one, "__dict__", {}).values()
        has_queue = any(hasattr(type(value), "get_nowait") for value in held)
        if has_queue or isinstance(one, DataLoader | Iterator) or has_state_dict(type(one)):
            return False
    return True


def _set_by_epoch(part: Any) -> tuple[str, ...]:
    setter = getattr(type(part), "set_epoch", None)
    return setter.__code__.co_names if inspect.isfunction(setter) else ()


def _attributes(part: Any) -> dict[str, Any]:
    """All but those that a resume brings back, by calling `set_epoch`."""
    restored = _set_by_epoch(part)
    return {name: value for name, value in vars(part).items() if name not in restored}


def _sources(part: Any) -> dict[str, Any]:
    """Its random generators, and its iterators over other data."""

    def is_source(value: Any) -> bool:
        of_loader = type(value).__module__.startswith("torch.utils.data")
        return (
            rng.is_generator(value) or of_loader or type(value) in (GeneratorType, itertools.cycle)
        )

    return {name: value for name, value in _attributes(part).items() if is_source(value)}


def _glances(part: Any) -> dict[str, Any]:
    return {name: _glance(value) for name, value in _attributes(part).items()}


def _glance(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    return f"{type(value).__name__} {digest(value, is_on_host)}"


def _not_in(these: Mapping[str, Any], those: Mapping[str, Any]) -> dict[str, Any]:
    return {name: glance for name, glance in these.items() if glance != those.get(name)}
