"""A place in the data, and its stored form in every release."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import attrs

from fnhooks.base.fingerprints import Fingerprint

SamplerState = dict[
    str, dict[str, Any]
]  # By part and attribute: a number, or text for anything else.


class Sharing(NamedTuple):
    """How ranks take turns in one order of the samples, as under a `DistributedSampler`."""

    replicas: int
    samples: int
    seed: int | None  # None: they are not shuffled.


@attrs.frozen(kw_only=True)
class RngStates:
    """The states of the random generators at one moment. Those that were not noted are None."""

    rng: dict[str, Any] | None = None  # The global ones.
    generators: list[Any] | None = None  # Those under torch's own names, in the search's order,
    names: list[str] = attrs.Factory(list)  # with their paths.
    others: dict[str, Any] = attrs.Factory(dict)  # By their paths.

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """A field that an older release did not store gets its default."""
        return cls(**{name: stored[name] for name in attrs.fields_dict(cls) if name in stored})

    def stored(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)


@attrs.frozen(kw_only=True)
class EpochStart(RngStates):
    """How a pass began."""

    workers_started: bool = False
    wrapped_too: bool = False  # The first release set no epoch inside a user's wrapper.
    shift: int = 0
    lag: int = 0
    carried: SamplerState = attrs.Factory(dict)
    extras: dict[str, Any] = attrs.Factory(dict)  # The states of those that the data may use.
    first: Fingerprint | int | None = (
        None  # Of its first batch. The second release kept a `digest`.
    )


@attrs.frozen(kw_only=True)
class LookAhead(RngStates):
    """How things stood before some batches were fetched that have not been trained on."""

    loader: Any = None
    count: int = 1  # The end of the pass counts as one.
    batches: list[Any] = attrs.Factory(list)  # The batches themselves, where they were kept.


@attrs.frozen(kw_only=True)
class Position(RngStates):
    epoch: int
    taken: int
    shift: int = 0  # After a change of batch size, the samples that the pass's first batch lacks.
    lag: int = 0  # After a change of ranks, the samples by which the pass's order is turned.
    sharing: Any = None  # A `Sharing`, or () for none. None: it was not noted.
    ranks: int | None = None  # How many saved it, if that is not today's number.
    epoch_step: int | None = None
    accumulate: int | None = None
    length: int | None = None
    batch_sizes: list[int | None] | None = None
    workers_started: bool = False
    carried: SamplerState = attrs.Factory(dict)
    loader: Any = None  # The data's own `state_dict`.
    start: EpochStart | None = None
    peek: LookAhead | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        start, peek = stored["start"], stored["peek"]
        inner = {"start": start and EpochStart.of(start), "peek": peek and LookAhead.of(peek)}
        if stored.get("sharing"):
            inner["sharing"] = Sharing(*stored["sharing"])
        return super().of({**stored, **inner})

    def stored(self) -> dict[str, Any]:
        start, peek = self.start, self.peek
        return super().stored() | {
            "start": start and start.stored(),
            "peek": peek and peek.stored(),
            "sharing": self.sharing and tuple(self.sharing),
        }

    def unchecked(self) -> Position:
        """The place, less what would show that the data is not as it was."""
        start = self.start and attrs.evolve(self.start, first=None, carried={})
        return attrs.evolve(self, start=start, carried={})
