"""How a layer joins a run: as a managed hook does, but before all hooks and outside the tree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from fnhooks.run.runtime import Bookmark, Callbacks, Origin
from fnhooks.run.scope import Scope
from fnhooks.state import Hook, State
from fnhooks.tree.conditions import OnceReached
from fnhooks.tree.plan import Branch, Event

Layer: TypeAlias = Callable[["LayerScope"], None]


class LayerScope(Scope):
    """A `Scope` with what it takes to load a run. Its callbacks are no hook's, and not timed."""

    @property
    def origin(self) -> Origin:
        return self._run.origin

    @property
    def callbacks(self) -> Callbacks:
        return self._run.callbacks

    @property
    def bookmark(self) -> Bookmark:
        return self._run.bookmark

    def mark(self, **fields: Any) -> None:
        self._run.bookmark = self._run.bookmark._replace(**fields)

    @property
    def at_limit(self) -> bool:
        return self._run.limits.ended(self.state)

    def after_reaching(self, callback: Callable[[], None]) -> None:
        """Call `callback()` after each hook that stands under `once_reached`."""

        def then(call: Hook, state: State, step: int) -> tuple[State, bool]:
            result = call(state, step)
            callback()
            return result

        for position in {p for branch, _ in self._reaching() for p in branch.positions()}:
            position.call = functools.partial(then, position.call)

    def reach_again(self, step: int) -> None:
        """Repeat each `once_reached` in the order of the steps, for what it does to the model."""
        for k in sorted({k for _, k in self._reaching() if k <= step}):
            self.state = self.state.evolve(step=k, stop_reason=None, paused=False)
            self._run.walk(Event.RELOAD)
        self.callbacks.effects.clear()
        self.callbacks.last_effects.clear()
        for position in self._run.tree.positions():
            position.last_step = -1

    def _reaching(self) -> list[tuple[Branch, int]]:
        branches = self._run.tree.branches()
        return [(b, atom.k) for b in branches for atom in b.atoms if isinstance(atom, OnceReached)]

    def _guarded(self, function: Callable[..., Any], check: Any = None) -> Callable[..., Any]:
        return function
