"""Noticing state that a sampler or iterable keeps from pass to pass, and that a resume loses.

This sampler shuffles its list in place, so its order in epoch 5 depends on the four before:

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)

A resumed script builds it anew, and gets another order. A count of passes has the same effect.
Such state is not restored, but the user is told. A checkpoint stores a summary of each attribute
that has changed since `fit` began, and the resume compares those with the new object's attributes.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple

from toolz import valmap
from torch.utils.data import IterableDataset, Subset

from fnhooks.data.fingerprints import digest
from fnhooks.data.positions import SamplerState
from fnhooks.data.resume_status import EXTRAS_REMEDY
from fnhooks.engine.kinds import has_state_dict
from fnhooks.wrappers.tensors import is_on_host

# Checkpoints store both of these.
_LONG_LIVED_ITERATOR = "an iterator that outlasts a pass"  # The summary of such an attribute.
_SUBSETS = "Subset"  # The entry that says how the dataset is split.


class Attribute(NamedTuple):
    """An attribute at one moment. The value may change in place later, but the summary stays."""

    value: Any
    summary: Any


class SamplerWatch:
    """Watches the attributes of those parts of the data whose `__iter__` is not torch's or ours."""

    def __init__(self, parts: list[Any]) -> None:
        watched = [part for part in parts if _has_custom_order(part)]
        self._parts = {f"{type(part).__name__}#{index}": part for index, part in enumerate(watched)}
        self._initial_summaries = valmap(_summaries, self._parts)
        self._initial_iterators = valmap(_data_iterators, self._parts)
        self._subsets = [part for part in parts if isinstance(part, Subset)]
        self._sampler_ids: set[int] = set()
        for part in parts:
            attributes = getattr(part, "__dict__", {})
            self._sampler_ids.add(id(attributes.get("sampler")))
            self._sampler_ids.add(id(attributes.get("batch_sampler")))

    def capture(self) -> SamplerState:
        """What the parts have kept since this call of `fit` began, and how the data is split."""
        state = {name: self._kept_by(name) for name in self._parts}
        sizes, indices_digest = self._describe_subsets()
        state[_SUBSETS] = {sizes: indices_digest}  # Only splits of equal sizes are compared.
        return state

    def _kept_by(self, name: str) -> dict[str, Any]:
        part = self._parts[name]
        kept = dict(_summaries(part).items() - self._initial_summaries[name].items())
        for key, iterator in self._initial_iterators[name].items():
            if vars(part).get(key) is iterator:
                kept[key] = _LONG_LIVED_ITERATOR
        return kept

    def _describe_subsets(self) -> tuple[str, int]:
        """The sizes of all subsets as text, and a digest of their indices."""
        all_indices = [subset.indices for subset in self._subsets]
        sizes = [len(indices) for indices in all_indices]
        return repr(sizes), digest(all_indices, is_on_host)

    def attributes(self) -> dict[str, dict[str, Attribute]]:
        """Each part's attributes. Take them before `set_epoch`, for `describe_lost_state`."""
        return {name: _attributes(part) for name, part in self._parts.items()}

    def describe_lost_state(
        self, saved: SamplerState, before_set_epoch: Mapping[str, Mapping[str, Attribute]]
    ) -> str | None:
        """Describe what the saved run had and this one lacks, even after `set_epoch`."""
        sizes, indices_digest = self._describe_subsets()
        saved_digest = saved.get(_SUBSETS, {}).get(sizes)
        if saved_digest not in (None, indices_digest):
            return "a Subset holds other samples than it did; give random_split a seeded generator"
        for name, part in self._parts.items():
            attributes = before_set_epoch[name]
            lost_keys = []
            for key, saved_summary in saved.get(name, {}).items():
                if key in attributes and self._is_lost(part, key, saved_summary, attributes[key]):
                    lost_keys.append(key)
            if lost_keys:
                listed = " or ".join(repr(key) for key in sorted(lost_keys))
                return (
                    f"it seems that the order of {type(part).__name__} depends on its earlier "
                    f"passes, through {listed}. Shuffle a copy and "
                    f"take the epoch from set_epoch(epoch), or else {EXTRAS_REMEDY}"
                )
        return None

    def _is_lost(self, part: Any, key: str, saved_summary: Any, before: Attribute) -> bool:
        if saved_summary == before.summary:
            return False
        value = before.value
        if vars(part).get(key) is not value:  # `set_epoch` has made it anew.
            return False
        if type(value) in (int, float):  # In any other wrapper, a number is likely a statistic.
            return id(part) in self._sampler_ids or isinstance(part, IterableDataset)
        is_empty = type(value) in (list, dict) and not value
        return value is not None and not is_empty


def _has_custom_order(part: Any) -> bool:
    """Whether the part iterates by Python code that is not torch's or ours, and saves no state."""
    iter_method = getattr(type(part), "__iter__", None)
    is_known = str(getattr(iter_method, "__module__", "")).startswith(("torch.", "fnhooks."))
    if is_known or has_state_dict(type(part)):
        return False
    return inspect.isfunction(iter_method) and hasattr(part, "__dict__")


def _data_iterators(part: Any) -> dict[str, Any]:
    """The part's attributes that are iterators over data."""
    return {name: value for name, value in vars(part).items() if _is_data_iterator(type(value))}


def _is_data_iterator(kind: type) -> bool:
    if kind in (GeneratorType, itertools.cycle):
        return True
    return kind.__module__.startswith("torch.utils.data") and issubclass(kind, Iterator)


def _attributes(part: Any) -> dict[str, Attribute]:
    return {key: Attribute(value, _summary(value)) for key, value in vars(part).items()}


def _summaries(part: Any) -> dict[str, Any]:
    if isinstance(part, Iterator):  # Its attributes are only its position in a pass.
        return {}
    return {key: _summary(value) for key, value in vars(part).items()}


def _summary(value: Any) -> Any:
    """A number as it is, and anything else as its type and a digest."""
    if type(value) in (int, float):
        return value
    try:
        return f"{type(value).__name__} {digest(value, is_on_host)}"
    except ReferenceError:
        return "a dead proxy"
