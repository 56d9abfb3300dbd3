"""The tree of hooks as one run executes it: which are due, which have run, and who asked to stop.

Hooks and triggers are immutable, and one value may serve many runs. So each run builds a tree of
nodes from them, which holds what changes:

    chain(a, every(100)(b, c))      GroupNode
                                      HookNode a
                                      GroupNode every(100), due at step 100
                                        HookNode b
                                        HookNode c

After a step, or at an event such as the start, the run makes one `HookPass` over that tree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from fnhooks.engine import ranks, results
from fnhooks.engine.events import NO_EVENT, Event
from fnhooks.engine.messages import add_note, describe
from fnhooks.engine.spec import remedy_for_call_by_hand, spec_of
from fnhooks.state import Hook, State, Stop, Timing, replace

if TYPE_CHECKING:
    from fnhooks.engine.triggers import Trigger, TriggerWithMemory

Node: TypeAlias = "GroupNode | HookNode"
MakeLeaf: TypeAlias = Callable[[Hook, bool], Node]  # `make_leaf(hook, main_only)`

# The `Scope` of each run that the running code may belong to, in the order of their opening.
# Between the steps of `with running(...) as a, running(...) as b`, these are two. Within a
# hook of `a`, there is only that of `a`.
open_scopes: ContextVar[tuple[Any, ...]] = ContextVar("fnhooks.open_scopes", default=())


class HookPass:
    """One pass over the tree. It carries the state from hook to hook."""

    def __init__(
        self, state: State, step: int, event: Event, elapsed: Callable[[Timing], float]
    ) -> None:
        self.state = state
        self.step = step
        self.due_step: float = step  # Nodes that are due only after this are passed over.
        self.event = event
        self.elapsed = elapsed  # Gives `timing.elapsed`, plus the time that hooks have taken since.
        self.stop: Stop | None = None
        self.latest_hook: HookNode | None = None  # The one that is running, or that ran last.
        # `(group, elapsed)` for each group that has run hooks under a `TriggerWithMemory`.
        self.finished_groups: list[tuple[GroupNode, float]] = []
        # Whether the ranks may differ on `stop`, and so must agree on it. All ranks set it alike.
        self.needs_agreement = False
        self.inner_pass: HookPass | None = None  # Over a wrapped hook, while its wrapper calls it.

    def request_stop(self, stop: Stop) -> None:
        """The first request stands, except that an end replaces a pause."""
        if self.stop is None or (self.stop.paused and not stop.paused):
            self.stop = stop

    def running_hook(self) -> HookNode | None:
        return self.inner_pass.running_hook() if self.inner_pass else self.latest_hook

    def result(self) -> tuple[State, bool]:
        """The outcome of the pass as that of one hook."""
        if self.stop is None:
            return self.state, False
        return self.state.evolve(stop_reason=self.stop.reason, paused=self.stop.paused), True


class TriggerCheck:
    """Evaluates one group's trigger to a bool. It is the `Logic` of a run, and what atoms read."""

    def __init__(self, hook_pass: HookPass, group: GroupNode) -> None:
        self.state = hook_pass.state
        self.step = hook_pass.step
        self.event = hook_pass.event
        self._pass = hook_pass
        self._group = group

    def atom(self, trigger: Trigger) -> bool:
        return trigger.fires(self)

    def negated(self, trigger: Trigger) -> bool:
        return not trigger.holds(self)

    def any(self, values: Iterable[bool]) -> bool:
        return any(values)

    def all(self, values: Iterable[bool]) -> bool:
        return all(values)

    def memory(self, trigger: TriggerWithMemory) -> Any:
        """What the trigger remembers, or None."""
        return self.state.memory.get(self._group.memory_keys[trigger])

    def ask_ranks(self, question: Callable[[], object]) -> list[bool]:
        """The answers to a question on which ranks may differ.

        Where the gated hooks must run on all ranks together, these are all ranks' answers.
        Otherwise each rank goes by its own, which saves an exchange.
        """
        answer = not self._group.skipped_on_this_rank and bool(question())
        if self._group.together:
            return ranks.gather(answer, "a trigger")
        self._pass.needs_agreement = True
        return [answer]


class HookNode:
    """One hook at one place in the tree. A hook that stands in two places has two nodes."""

    named_events = NO_EVENT
    due: float = 0  # A single hook is due whenever its group runs.

    def __init__(self, hook: Hook, main_only: bool) -> None:
        self.hook = hook
        self.spec = spec_of(hook)
        self.main_only = main_only
        self.call: Hook = self.spec.call or hook  # Opening the run may replace or wrap it.
        self.together = self.spec.together and not main_only
        may_stop_one_rank = self.spec.stops and not self.together
        # After work on rank 0 alone the ranks agree too, so that the others wait for it in our
        # own process group, which has a long time-out.
        self.needs_agreement = may_stop_one_rank or main_only
        self.last_step = -1  # The step at which it last ran, so that an event does not repeat it.

    def __str__(self) -> str:
        return describe(self.hook)

    def nodes(self) -> Iterator[Node]:
        yield self

    def run_event(self, hook_pass: HookPass, event_is_named: bool) -> None:
        if event_is_named and self.last_step != hook_pass.step:
            self.run_step(hook_pass)

    def run_step(self, hook_pass: HookPass) -> None:
        before = hook_pass.state
        self.last_step = hook_pass.step
        hook_pass.latest_hook = self
        if self.needs_agreement:
            hook_pass.needs_agreement = True
        try:
            result = self.call(before, hook_pass.step)
            is_pair = isinstance(result, tuple) and len(result) == 2
            if is_pair and result[0] is before and result[1] is False:
                return
            state, stop = results.of_hook(result, before, self)
        except BaseException as error:
            add_note(error, str(self), hook_pass.step)
            raise
        if stop:
            hook_pass.request_stop(Stop(state.paused, state.stop_reason or f"{self} asked to stop"))
        if (state.stop_reason, state.paused) != (before.stop_reason, before.paused):
            # Only the pass keeps the request. Left in the state, a pause would turn a later hook's
            # `return state, True` into a pause too.
            state = replace(state, {"stop_reason": before.stop_reason, "paused": before.paused})
        hook_pass.state = state


class GroupNode:
    """A trigger with the nodes that it gates. A chain has None for a trigger."""

    def __init__(self, trigger: Trigger | None, children: list[Node], main_only: bool) -> None:
        self.trigger = trigger
        self.children = children
        self.main_only = main_only
        self.skipped_on_this_rank = main_only and not ranks.is_main()
        self.due: float = 0  # No hook in it can run before this step; see `update_due`.
        self._subgroups = [child for child in children if isinstance(child, GroupNode)]

        self._events_named_below = NO_EVENT
        for child in children:
            self._events_named_below |= child.named_events
        self.named_events: Event = self._events_named_below
        self.atoms: list[Trigger] = []
        # The key in `state.memory` of each atom that has one. Whoever builds the tree sets them.
        self.memory_keys: dict[TriggerWithMemory, str] = {}
        if trigger is not None:
            self.named_events |= trigger.named_events
            self.atoms = list(trigger.atoms())
            self.memory_keys = dict.fromkeys(trigger.atoms_with_memory(), "")

        self._observers = [atom for atom in self.memory_keys if atom.observes]
        self._has_observers: bool = bool(self._observers) or any(
            group._has_observers for group in self._subgroups
        )
        # A trigger's memory must stay the same on all ranks, so they must all fire it together.
        has_shared_memory = bool(self.memory_keys) and not main_only
        self.together: bool = has_shared_memory or any(child.together for child in children)

    def nodes(self) -> Iterator[Node]:
        """The group itself and all that is in it, in the order in which they run."""
        yield self
        for child in self.children:
            yield from child.nodes()

    def hook_nodes(self) -> list[HookNode]:
        return [node for node in self.nodes() if isinstance(node, HookNode)]

    def group_nodes(self) -> list[GroupNode]:
        return [node for node in self.nodes() if isinstance(node, GroupNode)]

    def update_due(self, step: int) -> None:
        """After this step, work out the next one at which the group may have work."""
        for group in self._subgroups:
            if group.due <= step:
                group.update_due(step)
        if self._has_observers:
            self.due = step + 1
            return
        has_direct_hooks = len(self._subgroups) < len(self.children)
        if has_direct_hooks:
            self.due = step + 1
        else:
            self.due = min((group.due for group in self._subgroups), default=math.inf)
        if self.trigger is not None:
            try:
                next_check = self.trigger.next_check(step)
                self.due = math.inf if next_check is None else max(self.due, next_check)
            except BaseException as error:
                add_note(error, repr(self.trigger), step)
                raise

    def run_step(self, hook_pass: HookPass) -> None:
        """After a step, run the hooks that are due if the trigger holds."""
        if self._observers:
            self._observe(hook_pass)
        if self.trigger is not None and not self._check(self.trigger.holds, hook_pass):
            self._observe_below(hook_pass)
            return
        hook_before = hook_pass.latest_hook
        for child in self.children:
            if child.due <= hook_pass.due_step:
                child.run_step(hook_pass)
        if hook_pass.latest_hook is not hook_before:
            self._hooks_have_run(hook_pass)

    def run_event(self, hook_pass: HookPass, event_is_named: bool) -> None:
        """At an event other than a step, run the hooks above which a trigger names that event.

        `event_is_named` says that a trigger above this group has done so. At the end of a run:

            at_end(hook)                  this trigger names the event
            at_end(when(good)(hook))      for `when`, a trigger above has named it
            when(good)(at_end(hook))      for `when`, a trigger below names it

        In the last two, `when` is checked as after a step. Alone, it would not be checked.
        """
        trigger = self.trigger
        if trigger is not None:
            is_first_to_name = not event_is_named and hook_pass.event in trigger.named_events
            if is_first_to_name and self._check(trigger.holds_by_event, hook_pass):
                event_is_named = True
            else:
                named_above_or_below = event_is_named or hook_pass.event in self._events_named_below
                if not (named_above_or_below and self._check(trigger.holds, hook_pass)):
                    return
        hook_before = hook_pass.latest_hook
        for child in self.children:
            child.run_event(hook_pass, event_is_named)
        if hook_pass.latest_hook is not hook_before:
            self._hooks_have_run(hook_pass)

    def _check(self, evaluate: Callable[[TriggerCheck], bool], hook_pass: HookPass) -> bool:
        try:
            return evaluate(TriggerCheck(hook_pass, self))
        except BaseException as error:
            add_note(error, repr(self.trigger), hook_pass.step)
            raise

    def _observe(self, hook_pass: HookPass) -> None:
        """Show the state to the triggers that must see every step, as `on_spike` must."""
        if self.skipped_on_this_rank:
            return
        for atom in self._observers:
            observed = ranks.alone()(atom.observed) if self.main_only else atom.observed
            key = self.memory_keys[atom]
            before = hook_pass.state.memory.get(key)
            try:
                after = observed(before, hook_pass.state)
            except BaseException as error:
                add_note(error, repr(atom), hook_pass.step)
                raise
            if after is not before:
                hook_pass.state = hook_pass.state.remember(key, after)

    def _observe_below(self, hook_pass: HookPass) -> None:
        """Such triggers see a step even when a trigger above them does not fire."""
        for group in self._subgroups:
            if group._has_observers:
                group._observe(hook_pass)
                group._observe_below(hook_pass)

    def _hooks_have_run(self, hook_pass: HookPass) -> None:
        if self.memory_keys:
            elapsed = hook_pass.elapsed(hook_pass.state.timing)
            hook_pass.state = self.after_hooks(hook_pass.state, elapsed)
            hook_pass.finished_groups.append((self, elapsed))

    def after_hooks(self, state: State, elapsed: float) -> State:
        """The state in which the triggers remember that their hooks finished at `elapsed`."""
        for atom, key in self.memory_keys.items():
            memory = atom.after_hooks(state.memory.get(key), elapsed)
            if memory is not None:
                state = state.remember(key, memory)
        return state


def call_by_hand(tree: GroupNode, group: object, state: State, step: int) -> tuple[State, bool]:
    """Make one pass over the tree of a `group` that the user has called as a function."""
    if _needs_the_engine(tree):
        raise RuntimeError(
            f"{group!r} needs the run's start, end, clock, data or resources, so it cannot "
            f"be called by hand or from inside a plain function. {remedy_for_call_by_hand()}"
        )
    for node in tree.group_nodes():
        node.memory_keys = {atom: f"{atom!r} in {group!r}" for atom in node.memory_keys}
    event = Event.STEP if step else Event.FRESH_START
    hook_pass = HookPass(state, step, event, elapsed=lambda timing: timing.elapsed)
    if step:
        tree.run_step(hook_pass)
    else:
        tree.run_event(hook_pass, event_is_named=True)
    return hook_pass.result()


def _needs_the_engine(tree: GroupNode) -> bool:
    """Whether a call by hand would silently do less than the hook says."""
    if any(node.spec.open for node in tree.hook_nodes()):
        return True
    if not open_scopes.get():  # Outside a run, as in a unit test, only one step is expected.
        return False
    if any(node.main_only for node in tree.hook_nodes()):
        return True
    for group in tree.group_nodes():
        if group.memory_keys or any(atom.named_events for atom in group.atoms):
            return True
    return False
