"""What the loop shares with its hooks: the state, callbacks, deferred effects and closing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks.base import ranks
from fnhooks.combinators import plan_of
from fnhooks.current import current
from fnhooks.state import Hook, State
from fnhooks.storage import weights
from fnhooks.tree.declared import describe
from fnhooks.tree.plan import Branch, Moment, Position, Stop, Walk

Effect: TypeAlias = Callable[[State], State | None]
Wrapper: TypeAlias = Callable[[str, Callable[..., Any]], Callable[..., Any]]


class Life:
    snapshot: Callable[[], dict[str, Any]]

    def __init__(
        self, state: State, hook: Hook, run_id: str, resume: Path | None, clock: Callable[[], float]
    ) -> None:
        self.hook, self.root = hook, Branch(None, [], main_only=False)
        self.state, self.run_id, self.resume, self.clock = state, run_id, resume, clock
        self.resumed_from: Path | None = None
        self.counted_until = 0.0  # The clock's reading that `timing.elapsed` stands for.
        self.data: Any = None
        self.in_step = False
        self.emitted: dict[str, list[Any]] = {}
        self.unclaimed: dict[str, Any] = {}  # Saved extras that nobody has asked to keep so far.
        self.on_start: list[Effect] = []
        self.on_step: list[Callable[[State, Mapping[str, Any]], State | None]] = []
        self.on_stop: list[Effect] = []
        self.on_data_error: list[Hook] = []
        self.deferred: list[tuple[bool, Effect, Effect]] = []  # (last, as given, guarded)
        self.wrappers: list[tuple[Wrapper, bool]] = []
        self._timers: tuple[str, ...] = ()  # Those that the latest walk restarted.
        self.owners: dict[str, object] = {}
        self.exits: list[Callable[..., object]] = []
        self.last_exits: list[Callable[..., object]] = []

    def enter(self) -> None:
        """Become this thread's current run, meet the other ranks, and plan the hook."""
        token, world = current.set(self), ranks.joined()
        self.exits.append(lambda *_: current.reset(token))
        world.__enter__()
        # No rank may leave while another still saves: torchrun would end that one too.
        self.exits += [world.__exit__, lambda kind, *_: kind or ranks.gather(None, "closing")]
        self.root, self._many_ranks = plan_of(self.hook), ranks.world().size > 1

    def keep(self, name: str, stateful: Any) -> None:
        self.state = self.state.evolve(extras={**self.state.extras, name: stateful})
        if name in self.unclaimed:
            weights.load(stateful, self.unclaimed.pop(name))

    def claim(self, key: str, owner: object) -> None:
        first = self.owners.setdefault(key, owner)
        if first is not owner and first != owner:
            raise ValueError(
                f"{describe(first)} and {describe(owner)} would both use {key!r}. Give one of them "
                "a name= of its own (or its own folder or file), or join their triggers with |"
            )

    def claim_numbered(self, key: str) -> str:
        names = itertools.chain([key], (f"{key}#{number}" for number in itertools.count(2)))
        free = next(name for name in names if name not in self.owners)
        self.owners[free] = object()
        return free

    def walk(self, moment: Moment) -> Walk:
        """Run the hooks that are due, and have all ranks agree on whether to stop."""
        walk = Walk(self.state, self.state.step, moment, self._elapsed)
        try:
            if moment is Moment.STEP:
                self.root.run(walk)
            else:
                self.root.wake(walk, woken=False)
        finally:
            self.state = walk.state
        if walk.unsure and self._many_ranks and moment is not Moment.END:  # There, none can stop.
            stops = filter(None, ranks.gather(walk.stop, "whether to stop"))
            walk.stop = min(stops, key=lambda stop: stop.paused, default=None)
        self._timers = walk.timers
        return walk

    def _elapsed(self, state: State) -> float:
        return state.timing.elapsed + (self.clock() - self.counted_until)

    def count_time(self) -> None:
        """Add the time since the last step to the totals."""
        now, timing = self.clock(), self.state.timing
        passed, self.counted_until = now - self.counted_until, now
        totals = {"elapsed": timing.elapsed + passed, "hook_seconds": timing.hook_seconds + passed}
        self.state = self.state.evolve(timing=timing._replace(**totals))

    def pending_stop(self) -> Stop | None:
        for hook in self.on_data_error:
            state, stop = hook(self.state, self.state.step)
            if stop:
                return Stop(state.paused, state.stop_reason or "the data failed")
        return None

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            self.state = effect(self.state) or self.state

    def run_deferred(self) -> None:
        began = self.clock()
        while self.deferred:
            first = min(range(len(self.deferred)), key=lambda index: self.deferred[index][0])
            self.apply([self.deferred.pop(first)[2]])
        timers, self._timers = self._timers, ()
        for key in timers:  # A slow checkpoint must not use up its own interval.
            self.state = self.state.remember(key, self.state.memory[key] + (self.clock() - began))

    def close(self, error: BaseException | None) -> None:
        """Close all in reverse order. No failure skips the rest or hides an earlier one."""
        original = error
        while exits := self.exits or self.last_exits:
            raised = (None,) * 3 if error is None else (type(error), error, error.__traceback__)
            try:
                exits.pop()(*raised)
            except BaseException as failure:
                if error is None:
                    error = failure
                elif failure is not error:
                    error.add_note(f"fnhooks: closing failed too, with {failure!r}")
        self._untie()
        if error is not None and original is None:
            raise error

    def _untie(self) -> None:
        """Break the cycles through the hooks, which would hold the model until a collection."""
        for node in self.root.nodes():
            if isinstance(node, Position):
                node.call = node.hook
        for held in (self.on_start, self.on_step, self.on_stop, self.on_data_error):
            held.clear()
        self.deferred, self.wrappers = [], []
        del self.snapshot
