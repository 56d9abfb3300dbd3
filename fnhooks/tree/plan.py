"""A hook tree as one run executes it: who is due, who has run, and who asked to stop."""

from __future__ import annotations

import contextlib
import enum
import heapq
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from fnhooks.base import arguments, ranks
from fnhooks.schedules import latest
from fnhooks.state import Hook, Predicate, State, replace
from fnhooks.tree.declared import Declared, describe


class Moment(enum.IntEnum):
    """When a tree is walked. Each is a bit, so that an int holds a set of them."""

    STEP = 1
    FRESH = 2  # The start of a run that has not trained.
    RESUMED = 4  # The start of any other run.
    RELOAD = 8  # On a resume, before the checkpoint is loaded.
    END = 16


class Need(enum.IntEnum):
    """What a trigger needs from the run, beyond the state and the step."""

    TIMER = 1
    LAST_BATCH = 2


class Stop(NamedTuple):
    """A request to stop. An end sorts before a pause."""

    paused: bool
    reason: str


class Condition(Protocol):
    """What the plan asks of a trigger."""

    @property
    def wakes(self) -> int: ...
    @property
    def needs(self) -> int: ...
    def holds(self, walk: Walk) -> bool: ...
    def woken(self, walk: Walk) -> bool: ...
    def next_check(self, step: int) -> int | None: ...


class Walk:
    """One pass over the tree."""

    __slots__ = ("branch", "moment", "now", "ran", "state", "step", "stop", "timers", "unsure")
    branch: Branch  # Whose trigger is being asked.

    def __init__(
        self, state: State, step: int, moment: Moment, now: Callable[[State], float]
    ) -> None:
        self.state, self.step, self.moment = state, step, moment
        self.now = now  # `timing.elapsed`, with the time that hooks have taken since.
        self.stop: Stop | None = None
        self.ran = 0
        self.timers: tuple[str, ...] = ()  # The keys of the timers that were restarted.
        self.unsure = False  # Whether ranks could differ on `stop`. The flag itself never differs.

    def ask(self, predicate: Predicate) -> bool:
        """Answer a `when`. Any rank's yes counts, where the hooks beneath need all ranks."""
        branch = self.branch
        if branch.together:
            return any(ranks.gather(bool(predicate(self.state, self.step)), "a when() trigger"))
        self.unsure = True
        return not branch.absent and bool(predicate(self.state, self.step))

    def waited(self, seconds: float) -> bool:
        """Answer an `every_seconds`, by rank 0's clock."""
        branch, state = self.branch, self.state
        passed: bool = state.timing.elapsed - state.memory.get(branch.timer, 0.0) >= seconds
        if branch.together:
            return ranks.gather(passed, "an every_seconds() trigger")[0]
        self.unsure = True
        return not branch.absent and passed


class Position:
    """One place of a hook in the tree."""

    wakes = 0

    def __init__(self, hook: Hook, main_only: bool) -> None:
        self.hook, self.main_only = hook, main_only
        self.declared = hook if isinstance(hook, Declared) else Declared(hook, hook)
        self.call: Hook = self.declared.call or hook
        self.together = self.declared.together and not main_only
        self.may_differ = self.declared.stops and not self.together
        self.under = 0  # The moments that triggers above it can wake.
        self.last_step = -1

    @property
    def name(self) -> str:
        return describe(self.hook)

    def next_check(self, step: int) -> int:
        return step + 1

    def wake(self, walk: Walk, woken: bool) -> None:
        if woken and self.last_step != walk.step:
            self.run(walk)

    def run(self, walk: Walk) -> None:
        before = walk.state
        self.last_step = walk.step
        walk.ran += 1
        if self.may_differ:
            walk.unsure = True
        try:
            result = self.call(before, walk.step)
        except BaseException as error:
            blame(error, self.name, walk.step)
            raise
        if type(result) is tuple and len(result) == 2:
            state, stop = result
            if stop is False and state is before:
                return
        state, stop = self._checked(result, before, walk.step)
        if stop and (walk.stop is None or (walk.stop.paused and not state.paused)):
            walk.stop = Stop(state.paused, state.stop_reason or f"{self.name} asked to stop")
        if state.stop_reason is not before.stop_reason or state.paused is not before.paused:
            # The request moves to the walk, or a later hook's plain `True` would be a pause too.
            state = replace(state, {"stop_reason": before.stop_reason, "paused": before.paused})
        walk.state = state

    def _checked(self, result: Any, before: State, step: int) -> tuple[State, bool]:
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], State):
            state, stop = result
            if state.step != before.step:
                raise ValueError(
                    f"the hook {self.name} was given the state of step {before.step} and returned "
                    f"one of step {state.step}; only the loop counts steps"
                )
            # `loss < 0.1` is a tensor or a NumPy bool.
            if stop is False or isinstance(stop := arguments.scalar(stop), bool):
                return state, stop
        raise TypeError(
            f"the hook {self.name} returned {describe(result)} at step {step}, but a hook must "
            "return (state, stop): a State and a bool. Wrap an observer in tap(fn), "
            "and a test in stop_if(predicate)"
        )


class Branch:
    """A trigger with what it gates. Children that are asleep wait in a heap and cost nothing."""

    def __init__(
        self, trigger: Condition | None, children: list[Branch | Position], main_only: bool
    ) -> None:
        self.trigger, self.children = trigger, children
        self.needs = 0 if trigger is None else trigger.needs
        self.wakes_beneath = 0
        for child in children:
            self.wakes_beneath |= child.wakes
        self.wakes: int = self.wakes_beneath | (0 if trigger is None else trigger.wakes)
        timed = bool(self.needs & Need.TIMER)
        self.timer = "every_seconds" if timed else ""  # A memory key, which the run makes unique.
        self.together: bool = not main_only and (timed or any(c.together for c in children))
        self.absent = main_only and not ranks.is_main()
        self._always = [i for i, child in enumerate(children) if isinstance(child, Position)]
        self._due = [i for i, child in enumerate(children) if isinstance(child, Branch)]
        self._asleep: list[tuple[int, int]] = []

    def nodes(self, under: int = 0) -> Iterator[Branch | Position]:
        """Itself and all beneath it, in order."""
        yield self
        under |= 0 if self.trigger is None else self.trigger.wakes
        for child in self.children:
            if isinstance(child, Branch):
                yield from child.nodes(under)
            else:
                child.under = under
                yield child

    def next_check(self, step: int) -> int | None:
        """Put the children that were due back to sleep, and say when to walk this branch next."""
        asleep = self._asleep
        for index in self._awake(step):
            if (hint := self.children[index].next_check(step)) is not None:
                heapq.heappush(asleep, (hint, index))
        self._due.clear()
        hint = step + 1 if self._always else asleep[0][0] if asleep else None
        return hint if self.trigger is None else latest((hint, self.trigger.next_check(step)))

    def _awake(self, step: int) -> list[int]:
        asleep = self._asleep
        while asleep and asleep[0][0] <= step:
            self._due.append(heapq.heappop(asleep)[1])
        return self._due

    def run(self, walk: Walk) -> None:
        """Walk this branch after a step."""
        if self.trigger is None or self._ask(self.trigger.holds, walk):
            ran, children, due = walk.ran, self.children, self._awake(walk.step)
            for index in sorted(self._always + due) if due else self._always:
                children[index].run(walk)
            if self.timer and walk.ran > ran:
                self._restart_timer(walk)

    def wake(self, walk: Walk, woken: bool) -> None:
        """Walk it at the start or the end, when only what a trigger has woken may run."""
        trigger, moment, ran = self.trigger, walk.moment, walk.ran
        if trigger is not None:
            if not woken and trigger.wakes & moment and self._ask(trigger.woken, walk):
                woken = True
            elif not ((woken or self.wakes_beneath & moment) and self._ask(trigger.holds, walk)):
                return
        for child in self.children:
            child.wake(walk, woken)
        if self.timer and walk.ran > ran:
            self._restart_timer(walk)

    def _ask(self, question: Callable[[Walk], bool], walk: Walk) -> bool:
        walk.branch = self
        try:
            return question(walk)
        except BaseException as error:
            blame(error, repr(self.trigger), walk.step)
            raise

    def _restart_timer(self, walk: Walk) -> None:
        walk.state = walk.state.remember(self.timer, walk.now(walk.state))
        walk.timers += (self.timer,)


def blame(error: BaseException, name: str, step: int) -> None:
    """Note on an exception where it was raised. The innermost place is the one that is kept."""
    if not any(note.startswith("fnhooks: raised") for note in getattr(error, "__notes__", ())):
        with contextlib.suppress(AttributeError):  # A frozen exception takes no note.
            error.add_note(f"fnhooks: raised in {name} at step {step}")
