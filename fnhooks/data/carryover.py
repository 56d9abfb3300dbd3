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
from typing import Any

from toolz import dissoc, valmap
from torch.utils.data import DataLoader

from fnhooks.base import rng
from fnhooks.base.digests import digest, is_on_host
from fnhooks.data import loaders
from fnhooks.state import has_state_dict

Glances = dict[str, dict[str, Any]]  # By part and attribute: a number, or text for anything else.

_ITEMS_TRIED = 8


class Carryover:
    def __init__(self, data: Any) -> None:
        self._data = data
        own = filter(_has_own_order, loaders.parts(data))
        self._parts = {f"{type(part).__name__}#{number}": part for number, part in enumerate(own)}
        self._at_first = {name: _glances(part) for name, part in self._parts.items()}

    def so_far(self) -> Glances:
        """The attributes that have changed since this call of `fit` began."""
        return {
            name: dict(sorted(_glances(part).items() - self._at_first[name].items()))
            for name, part in self._parts.items()
        }

    def lost(self, saved: Glances) -> str | None:
        """Why the data will now give another order than it would have, if it will."""
        for name, part in self._parts.items():
            missing = dict(sorted(saved.get(name, {}).items() - _glances(part).items()))
            if missing and _can_be_tried(part) and self._matters(part, missing):
                return (
                    f"the order of {type(part).__name__} depends on its earlier passes, through "
                    f"{' or '.join(map(repr, missing))}. Work the order out afresh in each pass, "
                    "from set_epoch(epoch) or a random generator, and shuffle a copy"
                )
        return None

    def _matters(self, part: Any, missing: Mapping[str, Any]) -> bool:
        """Whether a second pass begins otherwise, given the saved numbers and equal draws."""
        generators = loaders.generators(self._data)

        def beginning(twin: Any) -> int:
            with rng.preserved(generators):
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
    return inspect.isfunction(begins) and not ours and hasattr(part, "__dict__")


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


def _glances(part: Any) -> dict[str, Any]:
    return valmap(_glance, dissoc(dict(vars(part)), *_set_by_epoch(part)))  # type: ignore[no-any-return]


def _glance(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    return f"{type(value).__name__} {digest(value, is_on_host)}"
