"""The life of a run's resources, and the `Scope` through which a managed hook takes part in it."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks import ranks, weights
from fnhooks.declared import carry_on, describe
from fnhooks.plan import Branch, Moment, Position, blame
from fnhooks.state import Hook, State

Effect: TypeAlias = Callable[[State], State | None]
Wrapper: TypeAlias = Callable[[str, Callable[..., Any]], Callable[..., Any]]


class Life:
    """What the loop shares with its hooks."""

    snapshot: Callable[[], dict[str, Any]]

    def __init__(
        self, state: State, run_id: str, resume: Path | None, clock: Callable[[], float]
    ) -> None:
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
        self.owners: dict[str, object] = {}
        self.exits: list[Callable[..., object]] = []
        self.last_exits: list[Callable[..., object]] = []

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

    def open(self, root: Branch) -> None:
        """Claim every key, then open each resource once, wherever it stands in the tree."""
        positions: list[Position] = []
        resources: dict[object, list[Position]] = defaultdict(list)
        for node in root.nodes():
            if isinstance(node, Position):
                positions.append(node)
                if node.declared.key:
                    self.claim(node.declared.key, node.declared)
                if node.main_only and not ranks.is_main():
                    node.call = carry_on
                elif node.declared.open:
                    resources[node.declared.key or id(node.hook), node.main_only].append(node)
            elif node.timer:
                beneath = (n.name.split("(")[0] for n in node.nodes() if isinstance(n, Position))
                node.timer = self.claim_numbered(f"{node.timer}:{next(beneath, '')}")
        for places in resources.values():
            hook = Scope(self, places)._open()
            for position in places:
                position.call = hook
        for position in positions:
            if position.main_only:
                position.call = ranks.alone()(position.call)
            for wrap, _ in self.wrappers:
                position.call = wrap(position.name, position.call)

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            self.state = effect(self.state) or self.state

    def run_deferred(self) -> None:
        while self.deferred:
            first = min(range(len(self.deferred)), key=lambda index: self.deferred[index][0])
            self.apply([self.deferred.pop(first)[2]])

    def close(self, error: BaseException | None) -> None:
        """Close all in reverse order. No failure skips the rest or hides an earlier one."""
        original = error
        while exits := self.exits or self.last_exits:
            try:
                exits.pop()(error and type(error), error, error and error.__traceback__)
            except BaseException as failure:
                if error is not None and failure is not error:
                    error.add_note(f"fnhooks: closing failed too, with {failure!r}")
                error = error or failure
        if error is not None and original is None:
            raise error


class Scope:
    """A managed hook's view of its run. A callback may return a new state, or None.

    >>> @fh.managed
    ... def report(scope):
    ...     scope.on_stop(lambda state: print(state.stop_reason))
    ...     yield fh.tap(lambda state, step: scope.defer(lambda state: print(state.metrics)))
    >>> later = lambda state, step: (state.record({"late": step}), False)
    >>> _ = fh.fit(fh.State(), "ab", lambda s, b: None, fh.chain(fh.at(1)(report), later))
    {'late': 1}
    reached max_epochs=1
    """

    def __init__(self, life: Life, places: list[Position]) -> None:
        self._life, self._place, self._name = life, places[0], places[0].name
        self._at_end = any(place.under & Moment.END for place in places)

    @property
    def state(self) -> State:
        """The state outside the chain. While closing, set it to change what the run returns."""
        return self._life.state

    @state.setter
    def state(self, state: State) -> None:
        self._life.state = state

    @property
    def run_id(self) -> str:
        """Names this run. After the start it is the same across resumes."""
        return self._life.run_id

    @property
    def resume(self) -> Path | None:
        """What the run was given as `resume=`."""
        return self._life.resume

    @property
    def resumed_from(self) -> Path | None:
        """The checkpoint that was loaded, if any. It is known from `on_start` on."""
        return self._life.resumed_from

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, or the only process."""
        return ranks.is_main()

    @property
    def under_at_end(self) -> bool:
        """Whether a trigger above this hook holds `at_end`."""
        return self._at_end

    def clock(self) -> float:
        """A reading of the run's clock, in seconds."""
        return self._life.clock()

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Leave the time of the block out of `timing.elapsed`."""
        began = self.clock()
        yield
        self._life.counted_until += self.clock() - began

    def claim(self, key: str, owner: object = None) -> None:
        """Refuse to start if another hook (or an unequal `owner`) has this key."""
        self._life.claim(key, self._place.declared if owner is None else owner)

    def claim_numbered(self, key: str) -> str:
        """The first of `key`, `key#2`, ... that no other hook has."""
        return self._life.claim_numbered(key)

    def keep(self, name: str, stateful: Any) -> None:
        """While opening, add an object with a `state_dict` to `state.extras`, to be saved."""
        self._life.keep(name, stateful)

    def on_start(self, callback: Effect) -> None:
        """After the checkpoint is loaded and before `at_start`, with the last stop still shown."""
        self._life.on_start.append(self._guarded(callback))

    def on_step(self, callback: Callable[[State, Mapping[str, Any]], State | None]) -> None:
        """Before the chain at every step, whatever the trigger, with that step's own metrics."""
        self._life.on_step.append(self._guarded(callback))

    def on_stop(self, callback: Effect) -> None:
        """When the run ends or pauses, before that step's deferred effects and `at_end`."""
        self._life.on_stop.append(self._guarded(callback))

    def on_data_error(self, hook: Hook) -> None:
        """Asked when a loader with workers fails. If it stops, the run stops at its last step."""
        self._life.on_data_error.append(self._guarded(hook))

    def defer(self, effect: Effect, *, last: bool = False) -> None:
        """Run `effect` once, after the whole chain; with `last`, after the other effects too."""
        if all(given != effect for _, given, _ in self._life.deferred):
            self._life.deferred.append((last, effect, self._guarded(effect)))

    def close_last(self, resource: contextlib.AbstractContextManager[object]) -> None:
        """Enter a context now, and leave it when all else is closed and the ranks have met."""
        resource.__enter__()
        self._life.last_exits.append(resource.__exit__)

    def wrap_hooks(self, wrap: Wrapper, *, callbacks: bool = False) -> None:
        """Call `wrap(name, hook)` in place of each hook of the run; also of their `callbacks`."""
        self._life.wrappers.append((wrap, callbacks))

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint of this moment holds. All ranks must call it."""
        return self._life.snapshot()

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        life, name = self._life, self._name
        if self._place.main_only:
            function = ranks.alone()(function)

        def guarded(*args: Any) -> Any:
            call = function
            for wrap, callbacks in life.wrappers:
                call = wrap(name, call) if callbacks else call
            try:
                return call(*args)
            except BaseException as error:
                blame(error, name, life.state.step)
                raise

        return guarded

    def _open(self) -> Hook:
        assert self._place.declared.open
        resource = self._guarded(self._place.declared.open)(self)
        if not isinstance(resource, contextlib.AbstractContextManager):
            raise TypeError(f"{self._name} must yield its hook, but returned {describe(resource)}")
        hook: Hook = self._guarded(resource.__enter__)()
        self._life.exits.append(self._guarded(resource.__exit__))
        if not callable(hook):
            raise TypeError(f"{self._name} must yield a hook, got {describe(hook)}")
        return hook
