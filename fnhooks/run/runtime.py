"""What the loop shares with its hooks: the state, the phase, callbacks and deferred effects."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs

from fnhooks.base import ranks
from fnhooks.base.messages import describe
from fnhooks.current import Phase
from fnhooks.data.feed import Feed
from fnhooks.metrics import Weighing
from fnhooks.run.clock import Clock
from fnhooks.run.limits import Limits
from fnhooks.state import Hook, State, Stop
from fnhooks.storage import weights
from fnhooks.storage.stores import Location
from fnhooks.tree.plan import Branch, Moment, Walk

Effect: TypeAlias = Callable[[State], State | None]
Wrapper: TypeAlias = Callable[[str, Callable[..., Any]], Callable[..., Any]]


_STEP = Moment.STEP


def new_run_id() -> str:
    return os.urandom(8).hex()


class Bookmark(NamedTuple):
    """What a returned state carries, so that it can be passed in again."""

    run_id: str
    place: dict[str, Any] | None = None
    iterator: Any = None  # The data, if that is an iterator which is under way.
    ahead: tuple[Any, ...] = ()
    kept: tuple[str, ...] | None = None  # The extras that hooks added. None: it is not known.
    notes: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Bookmark, tuple(self._replace(iterator=self.iterator is not None or None, ahead=()))

    def __deepcopy__(self, memo: object) -> Bookmark:
        return self


@attrs.define
class Origin:
    """Where a run comes from."""

    step: int
    resume: Location | None = None  # What it was given; of a list, the entry that was chosen.
    file: Location | None = None  # The checkpoint that was loaded; the rest are from that file.
    unclaimed: dict[str, Any] = attrs.Factory(dict)  # Extras that nobody has asked for so far.
    rng: dict[str, Any] | None = None
    scripts_rng: dict[str, Any] | None = None  # As it was before the checkpoint was loaded.
    end: Stop | None = None  # How it ended, unless a limit ended it.
    stateless: dict[str, str] = attrs.Factory(dict)  # See `unsaved.summaries`.


@attrs.define
class Callbacks:
    on_start: list[Effect] = attrs.Factory(list)
    on_step: list[Callable[[State, Mapping[str, Any]], State | None]] = attrs.Factory(list)
    on_stop: list[Effect] = attrs.Factory(list)
    on_snapshot: list[Effect] = attrs.Factory(list)
    on_data_error: list[Hook] = attrs.Factory(list)
    wrappers: list[tuple[Wrapper, bool]] = attrs.Factory(list)
    # Each effect as it was given, with its guarded form. The second dict runs last.
    deferred: tuple[OrderedDict[Any, Effect], ...] = attrs.Factory(
        lambda: (OrderedDict(), OrderedDict())
    )
    # What to close, in reverse order. The second list waits until the ranks have met.
    exits: tuple[list[Any], list[Any]] = attrs.Factory(lambda: ([], []))


class Runtime:
    def __init__(self, state: State, limits: Limits, clock: Clock) -> None:
        self.state, self.limits, self.clock = state, limits, clock
        self.phase = Phase.NEW
        self.origin = Origin(state.step)
        bookmark: Bookmark = state._bookmark or Bookmark(new_run_id(), kept=())
        self.bookmark = bookmark._replace(notes=copy.deepcopy(bookmark.notes or {}))
        self.feed: Feed | None = None
        self.tree = Branch(None, [], main_only=False)
        self.due: float = math.inf  # The next step at which the tree has work.
        self.callbacks = Callbacks()
        self.owners: dict[str, tuple[object, object]] = {}  # Each key's owner, and its name.
        self.scratch: dict[Any, Any] = {}  # What hooks share during this call. It is not saved.
        self.emitted: dict[str, list[Any]] = {}
        self.weighing: Weighing | None = None  # Of the step that is under way.

    @property
    def notes(self) -> dict[str, Any]:
        """Plain data about the run that is saved with it, but is no part of its state."""
        assert self.bookmark.notes is not None
        return self.bookmark.notes

    @property
    def run_id(self) -> str:
        return self.bookmark.run_id

    @property
    def first_step(self) -> int:
        return self.origin.step

    def place(self) -> dict[str, Any] | None:
        return self.feed.place(self.state) if self.feed else self.bookmark.place

    def on_step(self, callback: Callable[..., State | None], once: bool) -> None:
        self.callbacks.on_step.append(functools.partial(self._once, callback) if once else callback)

    def _once(self, callback: Callable[..., State | None], *args: Any) -> State | None:
        others = (c for c in self.callbacks.on_step if getattr(c, "args", ()) != (callback,))
        self.callbacks.on_step = list(others)
        return callback(*args)

    def claim(self, key: str, owner: object, name: object) -> None:
        first, first_name = self.owners.setdefault(key, (owner, name))
        if first is not owner and first != owner:
            raise ValueError(
                f"{describe(first_name)} and {describe(name)} would both use {key!r}. Give one of "
                "them a name= of its own (or its own folder or file), or join their triggers with |"
            )

    def is_claimed(self, key: str) -> bool:
        return key in self.owners

    def claim_numbered(self, key: str) -> str:
        taken = self.scratch.setdefault(("numbers", key), itertools.count(1))
        names = (key if number == 1 else f"{key}#{number}" for number in taken)
        free = next(name for name in names if name not in self.owners)
        self.owners[free] = object(), key
        return free

    def keep(self, name: str, stateful: Any) -> None:
        """Add to the extras. It replaces only what a hook of an earlier call has added."""
        extras, kept = self.state.extras, self.bookmark.kept
        self.claim(f"extras[{name!r}]", id(stateful), stateful)
        if extras.get(name, stateful) is not stateful and kept is not None and name not in kept:
            raise ValueError(
                f"a hook saves {describe(stateful)} as extras[{name!r}], but the state has "
                f"{describe(extras[name])} under that name; rename one of them"
            )
        if kept is not None and name not in extras:
            self.bookmark = self.bookmark._replace(kept=(*kept, name))
        self.state = self.state.evolve(extras={**extras, name: stateful})
        if name in self.origin.unclaimed:
            weights.load(stateful, self.origin.unclaimed.pop(name))

    def walk(self, moment: Moment) -> Walk:
        """Run the hooks that are due, and have all ranks agree on whether to stop."""
        walk = Walk(self.state, self.state.step, moment, self.clock.elapsed)
        try:
            if moment is _STEP:
                self.tree.run(walk)
            else:
                self.tree.wake(walk, woken=False)
        finally:
            self.state = walk.state
        if walk.unsure and ranks.world().size > 1 and moment is not Moment.END:  # None stop there.
            stops = filter(None, ranks.gather(walk.stop, "whether to stop"))
            walk.stop = min(stops, key=lambda stop: stop.paused, default=None)
        return walk

    def pending_stop(self) -> Stop | None:
        for hook in self.callbacks.on_data_error:
            state, stop = hook(self.state, self.state.step)
            if stop:
                return Stop(state.paused, state.stop_reason or "the data failed")
        return None

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            self.state = effect(self.state) or self.state

    def run_deferred(self, walk: Walk | None) -> None:
        began, (first, last) = self.clock.read(), self.callbacks.deferred
        while effects := first or last:
            self.state = effects.popitem(last=False)[1](self.state) or self.state
        for branch, elapsed in walk.fired if walk else ():
            # A slow checkpoint must not use up its own interval.
            self.state = branch.after_hooks(self.state, elapsed + (self.clock.read() - began))
