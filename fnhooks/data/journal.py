"""What the data has found in the random generators, so that a replay finds the same.

A replay fetches batches without training on them. It goes wrong only where the step has moved a
generator between two fetches that draw from it, as dropout does between two shuffles of an endless
loader. The journal holds the generator's state at just those fetches. It only reads, so a run
draws the numbers that a plain loop draws.

Once a generator has `limit` entries, each later fetch of the pass gets that generator seeded anew,
and the step gets it back as it was. That bounds the checkpoint, and the resume stays exact.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fnhooks.wrappers import rng

T = TypeVar("T")

MAX_ENTRIES = 256  # For each generator. An entry has about 5 kB.
# A run that saves nothing stops watching data that has drawn nothing in so many fetches.
_FETCHES_ON_TRIAL = 64


class Journal:
    """The journal of one pass. Given a `stored` one, it replays that, and then goes on with it."""

    def __init__(
        self, own_generators: Mapping[int, Any], is_saved: bool, stored: Mapping[str, Any] | None
    ) -> None:
        self._generators = rng.global_generators()
        self._generators |= {f"own {number}": one for number, one in own_generators.items()}
        self._is_saved = is_saved
        self.limit = MAX_ENTRIES
        self.fetches = 0
        # By a generator's name and the number of a fetch, its state before that fetch.
        self._entries: dict[str, dict[int, Any]] = {}
        self._to_replay: Mapping[str, Mapping[int, Any]] = stored or {}
        self._left: dict[str, Any] = {}  # Each generator's state as the data has last left it.
        self._seeds: dict[str, int] = {}  # For each generator whose entries are used up.

    def __len__(self) -> int:
        return max(map(len, self._entries.values()), default=0)

    def stored(self) -> dict[str, Any]:
        return {name: dict(by_fetch) for name, by_fetch in self._entries.items()}

    def fetch(self, fetch: Callable[[], T]) -> T:
        """Return `fetch()`, and note what it has drawn from."""
        self.fetches += 1
        if self.fetches > _FETCHES_ON_TRIAL and not (self._is_saved or self._entries):
            return fetch()
        for name, by_fetch in self._to_replay.items():
            if self.fetches in by_fetch and name in self._generators:
                rng.set_state(self._generators[name], by_fetch[self.fetches])

        before = self._states()
        seeds = dict(self._seeds)
        for name, seed in seeds.items():
            rng.seed(self._generators[name], seed + self.fetches)
        try:
            result = fetch()
        finally:
            for name in seeds:
                rng.set_state(self._generators[name], before[name])

        after = self._states()
        for name, state in before.items():
            if after[name] != state:
                self._note_draw(name, state, after[name])
        return result

    def _states(self) -> dict[str, Any]:
        return {name: rng.plain_state(one) for name, one in self._generators.items()}

    def _note_draw(self, name: str, before: Any, after: Any) -> None:
        entries = self._entries.setdefault(name, {})
        if before != self._left.get(name):  # Something else has moved it since the last draw.
            entries[self.fetches] = before
        self._left[name] = after
        if len(entries) >= self.limit:
            self._seeds[name] = zlib.crc32(repr(after).encode())
