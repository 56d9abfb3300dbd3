"""`managed` hooks, and the `Scope` through which they take part in a run."""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fnhooks.base import arguments, ranks
from fnhooks.run.runtime import Effect, Life, Wrapper
from fnhooks.state import Hook, State
from fnhooks.tree.declared import Declared, carry_on, declare, describe
from fnhooks.tree.plan import Moment, Position, blame


def managed(
    open: Callable[[Scope], Iterator[Hook] | contextlib.AbstractContextManager[Hook]],
    *,
    key: str | None = None,
    together: bool = False,
) -> Hook:
    """A hook that owns a resource: `open(scope)` yields the hook, and is closed with the run.

    >>> @managed
    ... def announce(scope):
    ...     try:
    ...         yield fh.tap(lambda state, step: print("step", step))
    ...     finally:
    ...         print("closed at", scope.state.step)
    >>> _ = fh.fit(fh.State(), "abc", lambda state, batch: None, fh.every(2)(announce))
    step 2
    closed at 3
    """
    arguments.function("open", open, "scope")
    opener: Any = open
    if inspect.isgeneratorfunction(open):
        opener = contextlib.contextmanager(open)
    return declare(Declared(open, None, opener), key=key, together=together)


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


def open_hooks(life: Life) -> None:
    """Claim every key, then open each resource once, wherever it stands in the tree."""
    positions: list[Position] = []
    resources: dict[object, list[Position]] = defaultdict(list)
    for node in life.root.nodes():
        if isinstance(node, Position):
            positions.append(node)
            if node.declared.key:
                life.claim(node.declared.key, node.declared)
            if node.main_only and not ranks.is_main():
                node.call = carry_on
            elif node.declared.open:
                resources[node.declared.key or id(node.hook), node.main_only].append(node)
        elif node.timer:
            beneath = (n.name.split("(")[0] for n in node.nodes() if isinstance(n, Position))
            node.timer = life.claim_numbered(f"{node.timer}:{next(beneath, '')}")
    for places in resources.values():
        hook = Scope(life, places)._open()
        for position in places:
            position.call = hook
    for position in positions:
        if position.main_only:
            position.call = ranks.alone()(position.call)
        for wrap, _ in life.wrappers:
            position.call = wrap(position.name, position.call)
