"""A hook tree as one run executes it: who is due, who has run, and who asked to stop."""

from __future__ import annotations

import enum
import functools
import heapq
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from fnhooks.base import ranks
from fnhooks.base.messages import add_note, describe
from fnhooks.schedules import latest
from fnhooks.state import Hook, State, Stop, replace
from fnhooks.tree import results
from fnhooks.tree.spec import spec_of

# The `Scope` of the run that is under way on this thread.
under_way: ContextVar[Any] = ContextVar("fnhooks.under_way", default=None)


class Event(enum.IntEnum):
    """When a tree is walked. Each is a bit, so that an int holds a set of them."""

    STEP = 1
    FRESH = 2  # The start of a run that has not trained.
    RESUMED = 4  # The start of any other run.
    RELOAD = 8  # On a resume, before the checkpoint is loaded.
    END = 16
    EPOCH = 32  # An epoch has ended, and its last step could not know that.


class Walk:
    """One pass over the tree. For the triggers, it is the logic whose values are bools."""

    __slots__ = ("branch", "elapsed", "fired", "moment", "ran", "state", "step", "stop", "unsure")
    branch: Branch  # Whose trigger is being asked.
    any, all = any, all

    def __init__(
        self, state: State, step: int, moment: Event, elapsed: Callable[[State], float]
    ) -> None:
        self.state, self.step, self.moment = state, step, moment
        self.elapsed = elapsed  # `timing.elapsed`, with the time that hooks have taken since.
        self.stop: Stop | None = None
        self.ran: Position | None = None  # The last that did.
        self.fired: tuple[tuple[Branch, float], ...] = ()  # Triggers with memory, and when.
        self.unsure = False  # Whether ranks could differ on `stop`. The flag itself never differs.

    def atom(self, trigger: Any) -> bool:
        return trigger.fires(self)  # type: ignore[no-any-return]

    def negated(self, trigger: Any) -> bool:
        return not trigger.holds(self)

    def agreed(self, ask: Callable[[], object], rule: Callable[[list[bool]], bool]) -> bool:
        """An answer that ranks may differ on. Where hooks need all ranks, `rule` settles it."""
        answer = not self.branch.absent and bool(ask())
        if self.branch.together:
            return rule(ranks.gather(answer, "a trigger"))
        self.unsure = True
        return answer

    def memory(self, trigger: Any) -> Any:
        """What a trigger of the branch that is being asked remembers, or None."""
        return self.state.memory.get(self.branch.keys[trigger])


class Position:
    """One place of a hook in the tree."""

    wakes, restless = 0, True
    watching: tuple[Branch, ...] = ()

    def __init__(self, hook: Hook, main_only: bool) -> None:
        self.hook, self.main_only, self.declared = hook, main_only, spec_of(hook)
        self.call: Hook = self.declared.call or hook
        self.together = self.declared.together and not main_only
        # After work on rank 0 alone the ranks agree too, so that they wait on our own group.
        self.may_differ = main_only or (self.declared.stops and not self.together)
        self.last_step = -1

    def __str__(self) -> str:
        return describe(self.hook)

    def nodes(self) -> Iterator[Branch | Position]:
        yield self

    def next_check(self, step: int) -> int:
        return step + 1

    def wake(self, walk: Walk, woken: bool) -> None:
        if woken and self.last_step != walk.step:
            self.run(walk)

    def run(self, walk: Walk) -> None:
        before, call = walk.state, self.call
        walk.ran, self.last_step = self, walk.step
        if self.may_differ:
            walk.unsure = True
        try:
            result = call(before, walk.step)
        except BaseException as error:
            add_note(error, str(self), walk.step)
            raise
        if type(result) is tuple and len(result) == 2:
            state, stop = result
            if stop is False and state is before:
                return
        state, stop = results.of_hook(result, before, self)
        if stop and (walk.stop is None or (walk.stop.paused and not state.paused)):
            walk.stop = Stop(state.paused, state.stop_reason or f"{self} asked to stop")
        if state.stop_reason is not before.stop_reason or state.paused is not before.paused:
            # The request moves to the walk, or a later hook's plain `True` would be a pause too.
            state = replace(state, {"stop_reason": before.stop_reason, "paused": before.paused})
        walk.state = state


class Agenda:
    """Which of a branch's children are due. Those that are asleep wait in a heap, at no cost."""

    def __init__(self, children: list[Branch | Position]) -> None:
        self._children = children
        self._always = [i for i, child in enumerate(children) if child.restless]
        self._restless = [children[index] for index in self._always]
        self._awake = [i for i, child in enumerate(children) if not child.restless]
        self._asleep: list[tuple[int, int]] = []  # (the step to wake at, the index)

    def due(self, step: int) -> list[Branch | Position]:
        while self._asleep and self._asleep[0][0] <= step:
            self._awake.append(heapq.heappop(self._asleep)[1])
        if not self._awake:
            return self._restless
        return [self._children[index] for index in sorted(self._always + self._awake)]

    def next_check(self, step: int) -> int | None:
        """Put the children that were due back to sleep, and say when the next one is due."""
        asleep = self._asleep
        if self._awake or (asleep and asleep[0][0] <= step):
            self.due(step)
            while self._awake:
                index = self._awake.pop()
                if (hint := self._children[index].next_check(step)) is not None:
                    heapq.heappush(asleep, (hint, index))
        return step + 1 if self._always else asleep[0][0] if asleep else None


class Branch:
    """A trigger, or None, with what it gates."""

    def __init__(self, trigger: Any, children: list[Branch | Position], main_only: bool) -> None:
        self.trigger, self.children, self.main_only = trigger, children, main_only
        self.atoms = [] if trigger is None else list(trigger.atoms())
        self.absent = main_only and not ranks.is_main()
        self.wakes_beneath: int = functools.reduce(operator.or_, (c.wakes for c in children), 0)
        self.wakes: int = self.wakes_beneath | (0 if trigger is None else trigger.wakes)
        self._find_memories()
        # Whether it and all beneath it are due at every step, and so need no planning.
        hinted = any(atom.has_hints for atom in self.atoms) and not self.watching
        self.restless: bool = bool(children) and not hinted and all(c.restless for c in children)
        self._agenda = Agenda(children)

    def _find_memories(self) -> None:
        # The memory key of each trigger that has one. A run makes them unique.
        self.keys: dict[Any, str] = {atom: "" for atom in self.atoms if atom.remembers}
        shared = bool(self.keys) and not self.main_only
        self.together: bool = shared or any(child.together for child in self.children)
        self.watchers = [atom for atom in self.keys if atom.watches]
        self._beneath = tuple(branch for child in self.children for branch in child.watching)
        self.watching: tuple[Branch, ...] = (
            (self, *self._beneath) if self.watchers else self._beneath
        )

    def nodes(self) -> Iterator[Branch | Position]:
        """Itself and all beneath it, in order."""
        yield self
        for child in self.children:
            yield from child.nodes()

    def positions(self) -> list[Position]:
        return [node for node in self.nodes() if isinstance(node, Position)]

    def branches(self) -> list[Branch]:
        return [node for node in self.nodes() if isinstance(node, Branch)]

    def next_check(self, step: int) -> int | None:
        """The next step at which to walk this branch."""
        hint = self._agenda.next_check(step)
        if self.watching:
            return step + 1
        return hint if self.trigger is None else latest((hint, self.trigger.next_check(step)))

    def run(self, walk: Walk) -> None:
        """Walk this branch after a step."""
        if self.watchers:
            self._observe(walk)
        if self.trigger is None or self._ask(self.trigger.holds, walk):
            ran = walk.ran
            for child in self._agenda.due(walk.step):
                child.run(walk)
            if self.keys and walk.ran is not ran:
                self._fired(walk)
        else:
            for branch in self._beneath:
                branch._observe(walk)

    def _observe(self, walk: Walk) -> None:
        """Show the state to the triggers that watch, at their own place in the chain."""
        for atom in () if self.absent else self.watchers:
            observed = ranks.alone()(atom.observed) if self.main_only else atom.observed
            before = walk.state.memory.get(key := self.keys[atom])
            if (after := observed(before, walk.state)) is not before:
                walk.state = walk.state.remember(key, after)

    def wake(self, walk: Walk, woken: bool) -> None:
        """Walk it at another moment than a step, when only what a trigger has woken may run."""
        trigger, moment, ran = self.trigger, walk.moment, walk.ran
        if trigger is not None:
            if not woken and trigger.wakes & moment and self._ask(trigger.woken, walk):
                woken = True
            elif not ((woken or self.wakes_beneath & moment) and self._ask(trigger.holds, walk)):
                return
        for child in self.children:
            child.wake(walk, woken)
        if self.keys and walk.ran is not ran:
            self._fired(walk)

    def _ask(self, question: Callable[[Walk], bool], walk: Walk) -> bool:
        walk.branch = self
        try:
            return question(walk)
        except BaseException as error:
            add_note(error, repr(self.trigger), walk.step)
            raise

    def _fired(self, walk: Walk) -> None:
        elapsed = walk.elapsed(walk.state)
        walk.state = self.after_hooks(walk.state, elapsed)
        walk.fired += ((self, elapsed),)

    def after_hooks(self, state: State, elapsed: float) -> State:
        """Tell the triggers with memory that the hooks beneath them finished at `elapsed`."""
        for atom, key in self.keys.items():
            if (after := atom.after_hooks(state.memory.get(key), elapsed)) is not None:
                state = state.remember(key, after)
        return state
