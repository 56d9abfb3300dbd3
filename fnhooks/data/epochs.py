"""Calling `set_epoch` on the data before each pass.

A `DistributedSampler` repeats one order until it is told the epoch. A plain loop has to remember
that call; here it is made for every sampler and dataset that the data holds. If the script has set
an epoch itself, as with `sampler.set_epoch(5)` before `fit`, the passes count on from there.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple

from fnhooks.data import loaders
from fnhooks.data.discovery import DataParts
from fnhooks.engine import arguments

_EPOCH_ATTRIBUTES = ("epoch", "_epoch", "current_epoch", "iteration")  # The last is Accelerate's.


class _Told(NamedTuple):
    epoch: int | None = 0  # As we have left it. Any other value is the script's.
    offset: int = 0  # By how much its epochs are ahead of the run's.


# By a part's id. It outlasts a run, so that a later one does not take our epoch for the script's.
_told: dict[int, _Told] = {}


class Epochs:
    """The parts of one piece of data that take an epoch, the outermost first."""

    def __init__(self, data_parts: DataParts) -> None:
        data = data_parts.data
        stock = list(filter(_takes_epoch, data_parts.stock_parts))
        self._stock_count = len(stock)
        self._parts = (
            stock if loaders.is_one_shot(data) else list(filter(_takes_epoch, data_parts.parts))
        )
        if isinstance(data, loaders.Stream):  # It has epochs of its own for what it holds.
            self._parts = [part for part in stock if part is data]
        elif _takes_epoch(data):
            # It should pass the epoch on. We make up for that where we can see that it has not.
            inner = [part for part in self._parts[1:] if _epoch_of(part) is not None]
            self._parts = [data, *inner]

    def set(self, epoch: int, in_wrappers: bool = True) -> None:
        """Begin the run's pass number `epoch`."""
        offset = self.offset(epoch)
        parts = self._parts if in_wrappers else self._parts[: self._stock_count]
        epochs_before = [_epoch_of(part) for part in parts]
        for part, before in zip(parts, epochs_before, strict=True):
            outer_part_has_set_it = _epoch_of(part) != before
            if not outer_part_has_set_it:
                part.set_epoch(epoch + offset)
        self.accept(offset)

    def offset(self, next_epoch: int) -> int:
        """By how much the data's epoch is ahead of the run's in the next pass."""
        offset = 0
        for part in self._parts:
            told = _told.get(id(part), _Told())
            current = _epoch_of(part)
            if current is not None and current != told.epoch:
                return current - next_epoch
            offset = offset or told.offset
        return offset

    def accept(self, offset: int) -> None:
        """Go on with this offset, whatever epochs the parts have now."""
        for part in self._parts:
            with contextlib.suppress(TypeError):  # It takes no weak reference.
                if id(part) not in _told:
                    weakref.finalize(part, _told.pop, id(part))
                _told[id(part)] = _Told(_epoch_of(part), offset)


def _takes_epoch(part: Any) -> bool:
    # Ask the class, since a dataset may hold a config that answers to any attribute.
    has_method = callable(getattr(type(part), "set_epoch", None))
    has_method = has_method or "set_epoch" in getattr(part, "__dict__", ())
    return has_method and arguments.accepts_arguments(part.set_epoch, 1)


def _epoch_of(part: Any) -> int | None:
    """The epoch that a part has, if it keeps that under a usual name."""
    attributes = getattr(part, "__dict__", {})
    for name in _EPOCH_ATTRIBUTES:
        value = attributes.get(name, getattr(type(part), name, None))
        number = arguments.as_scalar(value)  # Hugging Face keeps it in a shared tensor.
        if type(number) is int:
            return max(number, 0)
    return None
