"""What a run consists of: the state, the phase, the hooks' keys, callbacks and deferred effects."""

from __future__ import annotations

import copy
import enum
import functools
import math
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, SupportsInt, TypeAlias

import attrs

from fnhooks.base import arguments, ranks
from fnhooks.base.messages import describe
from fnhooks.run.clock import Clock
from fnhooks.state import Hook, State, Stop
from fnhooks.tree.plan import Branch, Event, Walk

Effect: TypeAlias = Callable[[State], State | None]
Wrapper: TypeAlias = Callable[[str, Callable[..., Any]], Callable[..., Any]]


NO_BATCH: Any = object()
_STEP = Event.STEP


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


class Phase(enum.Enum):
    NEW = "not yet entered"
    OPEN = "its hooks are open, and it waits for its data to start"
    FETCHING = "it is fetching a batch"
    TRAINING = "the user's step is under way"
    HOOKS = "its hooks are running, or one of them has raised"
    STOPPED = "it has ended or paused"
    FAILED = "it was closed without stopping"


@attrs.define
class Origin:
    """Where a run comes from. The layer that resumes fills it in."""

    step: int
    resume: Any = None  # The path or URL that it was given; of a list, the one that was chosen.
    file: Any = None  # That of the checkpoint that was loaded.
    end: Stop | None = None  # How that run ended, unless a limit ended it.


class Amendment:
    """A step may leave a function here, which makes frozen metrics of `(its result, batches)`."""

    amend: Callable[[Mapping[str, Any], int], Mapping[str, Any]] | None = None


@attrs.define
class Callbacks:
    on_start: list[Effect] = attrs.Factory(list)
    on_step: list[Callable[[State, Mapping[str, Any]], State | None]] = attrs.Factory(list)
    on_stop: list[Effect] = attrs.Factory(list)
    on_snapshot: list[Effect] = attrs.Factory(list)
    on_data_error: list[Hook] = attrs.Factory(list)
    # These are for layers; see `LayerScope`.
    on_open: list[Callable[[], None]] = attrs.Factory(list)  # When all hooks are open.
    on_started: list[Callable[[], None]] = attrs.Factory(list)  # After `at_start`.
    on_stopped: list[Callable[[], None]] = attrs.Factory(list)  # Before `at_end`.
    on_keep: list[Callable[[str, Any], None]] = attrs.Factory(list)
    snapshot: Callable[[], dict[str, Any]] = dict
    wrappers: list[tuple[Wrapper, bool]] = attrs.Factory(list)
    # Each effect as it was given, with its guarded form.
    effects: OrderedDict[Any, Effect] = attrs.Factory(OrderedDict)
    last_effects: OrderedDict[Any, Effect] = attrs.Factory(OrderedDict)
    # What to close, in reverse order. The last ones wait until the ranks have met.
    exits: list[Callable[..., object]] = attrs.Factory(list)
    last_exits: list[Callable[..., object]] = attrs.Factory(list)


class Runtime:
    def __init__(self, state: State, limits: Limits, clock: Clock) -> None:
        self.state, self.limits, self.clock = state, limits, clock
        self.phase = Phase.NEW
        self.origin = Origin(state.step)
        bookmark: Bookmark = state._bookmark or Bookmark(new_run_id(), kept=())
        self.bookmark = bookmark._replace(notes=copy.deepcopy(bookmark.notes or {}))
        self.feed: Batches | None = None
        self.held: Any = NO_BATCH  # What the feed has given, until its step is counted.
        self.tree = Branch(None, [], main_only=False)
        self.due: float = math.inf  # The next step at which the tree has work.
        self.callbacks = Callbacks()
        self.owners: dict[str, tuple[object, object]] = {}  # Each key's owner, and its name.
        self.numbers: Counter[str] = Counter()  # How often each key has been claimed numbered.
        self.amendment = Amendment()
        self.shared: dict[type, Any] = {Amendment: self.amendment}  # See `Scope.shared`.

    @property
    def notes(self) -> dict[str, Any]:
        """Plain data about the run that is saved with it, but is no part of its state."""
        assert self.bookmark.notes is not None
        return self.bookmark.notes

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

    def claim_numbered(self, key: str) -> str:
        free = key
        while free in self.owners:
            self.numbers[key] += 1
            free = f"{key}#{self.numbers[key] + 1}"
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
        for callback in self.callbacks.on_keep:
            callback(name, stateful)

    def walk(self, moment: Event) -> Walk:
        """Run the hooks that are due, and have all ranks agree on whether to stop."""
        walk = Walk(self.state, self.state.step, moment, self.clock.elapsed)
        try:
            if moment is _STEP:
                self.tree.run(walk)
            else:
                self.tree.wake(walk, woken=False)
        finally:
            self.state = walk.state
        if walk.unsure and ranks.world().size > 1 and moment is not Event.END:  # None stop there.
            stops = filter(None, ranks.gather(walk.stop, "whether to stop"))
            walk.stop = min(stops, key=lambda stop: stop.paused, default=None)
        return walk

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            self.state = effect(self.state) or self.state

    def run_deferred(self, walk: Walk | None) -> None:
        began = self.clock.read()
        while effects := self.callbacks.effects or self.callbacks.last_effects:
            self.state = effects.popitem(last=False)[1](self.state) or self.state
        for branch, elapsed in walk.fired if walk else ():
            # A slow checkpoint must not use up its own interval.
            self.state = branch.after_hooks(self.state, elapsed + (self.clock.read() - began))


class EpochBoundary(NamedTuple):
    """Comes in place of a batch: a pass has ended, or the data cannot go on."""

    epochs: int  # Those that are finished.
    stop: Stop | None = None
    wakes: bool = True  # Whether `every_epoch` may fire now, if no step has seen the epoch's end.


class Batches(Protocol):
    accumulate: int
    steps_per_epoch: int | None
    at_epoch_boundary: bool  # Whether what was taken may be the last of its epoch.

    def steps_until(self, epochs: float) -> float:
        """The steps that are left until so many epochs are finished. Infinite if not known."""

    def seek(self) -> None:
        """Go to where the run stands."""

    def take(self) -> Any:
        """The next step's batch, or a `Gap`."""

    def ends_epoch(self) -> EpochBoundary | None:
        """After the step of a batch that is `at_edge`: whether it was the last of its epoch."""

    def put_back(self, batch: Any) -> None:
        """Count what was taken, and not trained on, as still to come."""


@attrs.frozen
class Limits:
    """Each is infinite where it was not given."""

    steps: float
    epochs: float

    @classmethod
    def of(cls, max_steps: SupportsInt | None, max_epochs: SupportsInt | None) -> Limits:
        given = {"max_steps": max_steps, "max_epochs": max_epochs}
        return cls(*(math.inf if v is None else arguments.whole(k, v, 0) for k, v in given.items()))

    def or_one_pass(self, state: State) -> Limits:
        return (
            Limits(math.inf, state.epoch + 1) if min(self.steps, self.epochs) == math.inf else self
        )

    def reached(self, state: State) -> Stop | None:
        if state.step >= self.steps:
            return Stop(False, f"reached max_steps={self.steps}")
        if state.epoch >= self.epochs:
            return Stop(False, f"reached max_epochs={self.epochs}")
        return None

    def ended(self, state: State) -> bool:
        """Whether it is a limit that ended this state's run."""
        return self.reached(state) == (False, state.stop_reason)

    def measured(self, state: State, feed: Batches | None) -> State:
        """The state with the run's length, where that can be worked out."""
        steps = min(self.steps, state.step + feed.steps_until(self.epochs)) if feed else self.steps
        max_steps = None if steps == math.inf else int(steps)
        return state.evolve(
            max_steps=max_steps, steps_per_epoch=feed.steps_per_epoch if feed else None
        )
