"""All that one open run holds: its state, limits, data, tree of hooks and callbacks.

This file is the data. `phases.py` is what happens to it, and `scope.py` is the part of it that
hooks may use.
"""

from __future__ import annotations

import copy
import math
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import attrs

from fnhooks.engine import ranks
from fnhooks.engine.clock import Clock
from fnhooks.engine.events import Event
from fnhooks.engine.kinds import are_equal
from fnhooks.engine.messages import describe
from fnhooks.engine.plan import GroupNode, HookPass
from fnhooks.engine.triggers import HookPath
from fnhooks.state import Hook, State, Stop, count_total, with_run_token

Effect: TypeAlias = Callable[[State], State | None]
StepCallback: TypeAlias = Callable[[State, Mapping[str, Any]], State | None]
Wrapper: TypeAlias = Callable[[str, Callable[..., Any]], Callable[..., Any]]

NO_BATCH: Any = object()  # None may be a batch.


class EpochBoundary(NamedTuple):
    """The end of a pass over the data, or of all the data."""

    epochs: int  # How many are finished.
    stop: Stop | None = None  # Why the data cannot go on, if it cannot.
    fires_hooks: bool = True  # Whether `every_epoch` may fire here. For live data it may not.


class Batches(Protocol):
    """What the engine needs of the data. `data.feed.Feed` makes this of any iterable."""

    steps_per_epoch: int | None
    at_epoch_boundary: bool  # Whether the batch that was just taken may be its epoch's last.

    def steps_until(self, epochs: float) -> float:
        """The steps that are left until so many epochs are finished. Infinite if not known."""

    def seek(self) -> None:
        """Go to the position at which the run goes on, which may mean replaying batches."""

    def take(self) -> Any:
        """The next step's batch, or an `EpochBoundary` in its place."""

    def ends_epoch(self) -> EpochBoundary | None:
        """After a step that was `at_epoch_boundary`: the boundary, if the epoch has ended."""

    def put_back(self, batch: Any) -> None:
        """Undo the taking of a batch that was not trained on."""


@attrs.frozen
class Limits:
    """How long a run may go on. A limit that was not given is infinite."""

    steps: float = math.inf
    epochs: float = math.inf
    counts: Mapping[str, int] = attrs.Factory(dict)  # The budgets, by the name of their `count`.

    def reached(self, state: State) -> Stop | None:
        if state.step >= self.steps:
            return Stop(paused=False, reason=f"reached max_steps={self.steps}")
        if state.epoch >= self.epochs:
            return Stop(paused=False, reason=f"reached max_epochs={self.epochs}")
        for name in self.counts:
            if count_total(state, name) >= self.counts[name]:
                budget = {name: self.counts[name]}
                return Stop(paused=False, reason=f"reached max_counts={budget}")
        return None

    def have_ended(self, state: State) -> bool:
        """Whether it is a limit that has ended this state's run, and not a hook."""
        stop = self.reached(state)
        return stop is not None and stop.reason == state.stop_reason

    def with_lengths(self, state: State, feed: Batches | None) -> State:
        """The state with the run's limits and an epoch's length, as far as those are known."""
        last_step = self.steps
        steps_per_epoch = None
        if feed is not None:
            last_step = min(last_step, state.step + feed.steps_until(self.epochs))
            steps_per_epoch = feed.steps_per_epoch
        max_steps = None if last_step == math.inf else int(last_step)
        return state.evolve(
            max_steps=max_steps, max_counts=self.counts, steps_per_epoch=steps_per_epoch
        )


def new_run_id() -> str:
    return os.urandom(8).hex()


class Bookmark(NamedTuple):
    """What a returned state carries in `_bookmark`, so that `fit` can go on from it.

    Pickled states hold these fields by position.
    """

    run_id: str
    position: dict[str, Any] | None = None  # In the data, in the form that checkpoints store.
    iterator: Any = None  # The data itself, if it is an iterator that is partly used up.
    prefetched: tuple[Any, ...] = ()  # Batches that were taken from it, and not trained on.
    hook_extras: tuple[str, ...] | None = None  # The extras that hooks added. None: not known.
    notes: dict[str, Any] | None = None  # See `Scope.notes`.

    def __reduce__(self) -> tuple[Any, ...]:
        # An iterator cannot be pickled, so a pickle only says that there was one.
        had_iterator = None if self.iterator is None else True
        return Bookmark, tuple(self._replace(iterator=had_iterator, prefetched=()))

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Phase:
    """The values of `Runtime.phase`. As an `Enum`, they would take a fifth of an empty step."""

    NEW = "not yet entered"
    OPEN = "its hooks are open, and it waits for its data to start"
    FETCHING = "it is fetching a batch"
    TRAINING = "the user's step is under way"
    HOOKS = "its hooks are running, or one of them has raised"
    STOPPED = "it has ended or paused"
    FAILED = "it was closed without stopping"


@attrs.define
class Origin:
    """Where a run comes from. `resume.resuming` fills it in."""

    step: int  # At which this call began.
    resume: Any = None  # The path or URL that it was given; of a list, the one that was chosen.
    file: Any = None  # The checkpoint that was loaded.
    earlier_end: Stop | None = None  # How a hook ended the run of that checkpoint, if one did.


@attrs.define
class Callbacks:
    """What the run calls beside the tree of hooks."""

    # Hooks add to these through the `Scope` method of the same name.
    on_start: list[Effect] = attrs.Factory(list)
    on_step: list[tuple[StepCallback, bool]] = attrs.Factory(list)  # Each with its `once`.
    on_stop: list[Effect] = attrs.Factory(list)
    on_snapshot: list[Effect] = attrs.Factory(list)
    on_data_error: list[Hook] = attrs.Factory(list)
    hook_wrappers: list[Wrapper] = attrs.Factory(list)
    callback_wrappers: list[Wrapper] = attrs.Factory(list)
    # From `Scope.defer`. The keys are the effects as they were given, so that each runs once.
    deferred: OrderedDict[Any, Effect] = attrs.Factory(OrderedDict)
    deferred_last: OrderedDict[Any, Effect] = attrs.Factory(OrderedDict)

    # `resume.resuming` sets these.
    after_at_start: list[Callable[[], None]] = attrs.Factory(list)
    before_at_end: list[Callable[[], None]] = attrs.Factory(list)  # On a pause too.
    on_new_extra: list[Callable[[str, Any], None]] = attrs.Factory(list)
    take_snapshot: Callable[[], dict[str, Any]] = dict

    # The `__exit__` methods to call, in reverse order. The last ones wait until all ranks have met.
    exits: list[Callable[..., object]] = attrs.Factory(list)
    last_exits: list[Callable[..., object]] = attrs.Factory(list)


class Runtime:
    def __init__(self, state: State, limits: Limits, clock: Clock) -> None:
        self.token = object()  # The run's states carry it, so that `scope_of` can find their run.
        self.state = self.marked(state)
        self.world = ranks.World()
        self.limits = limits
        self.clock = clock
        self.phase = Phase.NEW
        self.origin = Origin(state.step)
        bookmark: Bookmark = state._bookmark or Bookmark(new_run_id(), hook_extras=())
        self.notes: dict[str, Any] = copy.deepcopy(bookmark.notes or {})
        self.bookmark = bookmark._replace(notes=self.notes)
        self.feed: Batches | None = None
        self.pending_batch: Any = NO_BATCH  # It has been fetched, and its step is not yet counted.
        self.tree = GroupNode(None, [], main_only=False)
        self.hook_paths: list[HookPath] = []  # Also of the hooks that managed ones have yielded.
        self.hook_pass: HookPass | None = None  # The one that is running.
        self.callbacks = Callbacks()
        self.shared: dict[type, Any] = {}  # See `Scope.shared`.
        self.key_owners: dict[str, str] = {}  # See `claim_numbered`.
        self._claims: dict[str, tuple[object, object]] = {}  # By key: its owner, and the hook.
        self._numbers_used: Counter[str] = Counter()

    def marked(self, state: State) -> State:
        """The state as one of this run's."""
        return with_run_token(state, self.token)

    def enter(self, resource: AbstractContextManager[object]) -> None:
        """Enter `resource` now, and leave it when the run closes."""
        resource.__enter__()
        self.callbacks.exits.append(resource.__exit__)

    def on_next_step(self, callback: StepCallback) -> None:
        self.callbacks.on_step.append((callback, True))

    def try_claim(self, key: str, owner: object, hook: object) -> bool:
        """Reserve a key for `owner`, unless an unequal owner has it. True: `owner` has it now."""
        first_owner, _ = self._claims.setdefault(key, (owner, hook))
        return first_owner is owner or are_equal(first_owner, owner)

    def claim(self, key: str, owner: object, hook: object) -> None:
        """Reserve a key for `owner`, or raise, naming `hook`, if an unequal owner has it."""
        if not self.try_claim(key, owner, hook):
            _, first_hook = self._claims[key]
            raise ValueError(
                f"{describe(first_hook)} and {describe(hook)} would both use {key!r}. Give one of "
                "them a name= of its own (or its own folder, file or key=), or join their triggers "
                "with |"
            )

    def claim_numbered(self, key: str, description: str | None = None) -> str:
        """Reserve the first free one of `key`, `key#2`, `key#3`, ...

        By the hook's `description`, a resume finds what it has stored under another number.
        """
        free = key
        while free in self._claims:
            self._numbers_used[key] += 1
            free = f"{key}#{self._numbers_used[key] + 1}"
        self._claims[free] = (object(), key)
        if description is not None:
            self.key_owners[free] = description
        return free

    def is_claimed(self, key: str) -> bool:
        return key in self._claims

    def add_extra(self, name: str, extra: Any) -> None:
        """Add a hook's object to `state.extras`.

        It may replace what a hook added in an earlier call of `fit`, but not a user's own extra.
        """
        self.claim(f"extras[{name!r}]", id(extra), extra)
        extras = self.state.extras
        hook_extras = self.bookmark.hook_extras
        if hook_extras is not None and name not in hook_extras:
            if name not in extras:
                self.bookmark = self.bookmark._replace(hook_extras=(*hook_extras, name))
            elif extras[name] is not extra:
                raise ValueError(
                    f"a hook saves {describe(extra)} as extras[{name!r}], but the state has "
                    f"{describe(extras[name])} under that name; rename one of them"
                )
        self.state = self.state.evolve(extras={**extras, name: extra})
        for callback in self.callbacks.on_new_extra:
            callback(name, extra)

    def run_hooks(self, event: Event) -> HookPass:
        """Make one pass over the tree, and have all ranks agree on whether to stop."""
        hook_pass = HookPass(self.state, self.state.step, event, self.clock.elapsed)
        self.hook_pass = hook_pass
        try:
            if event is Event.STEP:
                self.tree.run_step(hook_pass)
            else:
                self.tree.run_event(hook_pass, event_is_named=False)
        finally:
            self.state = hook_pass.state
            self.hook_pass = None
        # At the end, the run has stopped already.
        if hook_pass.needs_agreement and ranks.world().size > 1 and event is not Event.END:
            stops = ranks.gather(hook_pass.stop, "whether to stop")
            hook_pass.stop = None
            for stop in stops:
                if stop is not None:
                    hook_pass.request_stop(stop)
        return hook_pass

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            self.state = effect(self.state) or self.state

    def run_deferred(self, hook_pass: HookPass | None) -> None:
        """Run what hooks have deferred, such as saves and log rows. Those may defer more."""
        timing = self.state.timing
        began = self.clock.elapsed(timing)
        while self.callbacks.deferred or self.callbacks.deferred_last:
            queue = self.callbacks.deferred or self.callbacks.deferred_last
            _, effect = queue.popitem(last=False)
            self.state = effect(self.state) or self.state
        if hook_pass is None:
            return
        # `every_seconds` counts from here, or a slow checkpoint would use up its own interval.
        for group, elapsed in hook_pass.finished_groups:
            seconds = self.clock.elapsed(timing) - began
            self.state = group.after_hooks(self.state, elapsed + seconds)
