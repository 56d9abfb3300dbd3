"""What a sampler or iterable carries from pass to pass, which a resume does not bring back.

A shuffle in place and a count of passes are the usual kinds. Comparing attributes finds them.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any

from toolz import valmap
from torch.utils.data import IterableDataset, Subset

from fnhooks.base.fingerprints import digest, is_on_host
from fnhooks.base.kinds import has_state_dict
from fnhooks.base.resume_status import DECLARE
from fnhooks.data.positions import SamplerState

_OUTLASTS = "an iterator that outlasts a pass"


class SamplerWatch:
    def __init__(self, parts: list[Any]) -> None:
        own = filter(_has_own_order, parts)
        self._parts = {f"{type(part).__name__}#{number}": part for number, part in enumerate(own)}
        self._at_first = valmap(_glances, self._parts)
        self._iterators = valmap(_iterators, self._parts)
        self._subsets = [part for part in parts if isinstance(part, Subset)]
        names = ("sampler", "batch_sampler")
        self._samplers = {id(getattr(p, "__dict__", {}).get(name)) for p in parts for name in names}

    def so_far(self) -> SamplerState:
        """What has been carried over since this call of `fit` began, and how the data is split."""
        return {
            name: self._carried(name, part) for name, part in self._parts.items()
        } | self._split()

    def _carried(self, name: str, part: Any) -> dict[str, Any]:
        changed = _glances(part).items() - self._at_first[name].items()
        same = [key for key, one in self._iterators[name].items() if vars(part).get(key) is one]
        return dict(changed) | dict.fromkeys(same, _OUTLASTS)

    def _split(self) -> SamplerState:
        indices = [subset.indices for subset in self._subsets]
        return {"Subset": {repr(list(map(len, indices))): digest(indices, is_on_host)}}

    def attributes(self) -> Any:
        """Each attribute with its glance, to be taken before `set_epoch` and given to `lost`."""
        return valmap(lambda p: {k: (v, _glance(v)) for k, v in vars(p).items()}, self._parts)

    def lost(self, saved: SamplerState, before: Mapping[str, Any]) -> str | None:
        """What the saved run had and this one has not, though `set_epoch` has been called."""
        ((sizes, now),) = self._split()["Subset"].items()
        if saved.get("Subset", {}).get(sizes, now) != now:
            return "a Subset holds other samples than it did; give random_split a seeded generator"
        for name, part in self._parts.items():
            lost = [
                key
                for key, then in saved.get(name, {}).items()
                if key in before[name] and self._is_lost(part, key, then, *before[name][key])
            ]
            if lost:
                return (
                    f"it seems that the order of {type(part).__name__} depends on its earlier "
                    f"passes, through {' or '.join(map(repr, sorted(lost)))}. Shuffle a copy and "
                    f"take the epoch from set_epoch(epoch), or else {DECLARE}"
                )
        return None

    def _is_lost(self, part: Any, key: str, then: Any, value: Any, glance: Any) -> bool:
        if then == glance or vars(part).get(key) is not value:  # Or `set_epoch` makes it anew.
            return False
        if type(value) in (int, float):  # In any other wrapper, it is more likely a statistic.
            return id(part) in self._samplers or isinstance(part, IterableDataset)
        return value is not None and not (type(value) in (list, dict) and not value)


def _has_own_order(part: Any) -> bool:
    begins = getattr(type(part), "__iter__", None)
    ours = str(getattr(begins, "__module__", "")).startswith(("torch.", "fnhooks."))
    saved = has_state_dict(type(part))
    return inspect.isfunction(begins) and hasattr(part, "__dict__") and not (ours or saved)


def _iterators(part: Any) -> dict[str, Any]:
    def is_over_data(kind: type) -> bool:
        of_loader = kind.__module__.startswith("torch.utils.data") and issubclass(kind, Iterator)
        return of_loader or kind in (GeneratorType, itertools.cycle)

    return {name: value for name, value in vars(part).items() if is_over_data(type(value))}


def _glances(part: Any) -> dict[str, Any]:
    """An iterator's own attributes are its place in a pass, and are left out."""
    return {} if isinstance(part, Iterator) else valmap(_glance, vars(part))


def _glance(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    try:
        return f"{type(value).__name__} {digest(value, is_on_host)}"
    except ReferenceError:
        return "a dead proxy"
