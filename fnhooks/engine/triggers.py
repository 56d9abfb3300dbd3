"""Triggers and groups of hooks as immutable values: how they combine, nest and print.

`(every(4) | at_end)(a, b)` is `HookGroup(AnyOf((every(4), at_end)), (a, b))`. This file has the
operators. The single triggers that they combine, the atoms, are in `conditions.py` and
`fractions.py`. `plan.py` turns these values into the tree that a run executes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, TypeVar

import attrs

from fnhooks.engine import arguments, plan
from fnhooks.engine.events import EVERY_EVENT, NO_EVENT, START, Event
from fnhooks.engine.messages import describe
from fnhooks.engine.spec import HookSpec, bound_call, is_our_factory, spec_of
from fnhooks.schedules import At, Schedule, earliest, latest
from fnhooks.state import Hook, State

T = TypeVar("T")


class Logic(Protocol[T]):
    """The kind of value that a trigger is evaluated to.

    A run evaluates a trigger to a bool, with `plan.TriggerCheck`. `preview` evaluates the same
    trigger to the set of all steps at which it fires. One algebra serves both, so they agree.
    """

    @property
    def event(self) -> Event: ...
    def atom(self, trigger: Trigger) -> T: ...
    def negated(self, trigger: Trigger) -> T: ...
    def any(self, values: Iterable[T], /) -> T: ...
    def all(self, values: Iterable[T], /) -> T: ...


class RunLengths(NamedTuple):
    """What is known of a run without running it."""

    run: int  # Its steps.
    epoch: int | None  # The steps of an epoch.
    counts_run: bool  # Whether a `count` has the name "run", which `of="run"` then refers to.


@attrs.frozen(repr=False, slots=False)
class Trigger:
    """Says when hooks run. Call it with hooks; combine it with `|`, `&` and `~`.

    Examples:
        >>> (fh.every(100) | fh.at_end)(fh.fail_on_nan())
        (every(100) | at_end)(fail_on_nan())
    """

    # These three are stored as a trigger is built, so that joining thousands of them stays quick.
    # The events at which it can be true. `at_start & at_end` would have none, and is refused.
    possible_events: Event = attrs.field(default=EVERY_EVENT, kw_only=True)
    # The events other than steps at which it makes its hooks run; see `events.py`.
    named_events: Event = attrs.field(default=NO_EVENT, kw_only=True)
    depth: int = attrs.field(default=0, kw_only=True, eq=False)

    def holds(self, logic: Logic[T]) -> T:
        """Whether the trigger is true. `every(4)` holds at the end of a run of 8 steps."""
        return logic.atom(self)

    def holds_by_event(self, logic: Logic[T]) -> T:
        """Whether it is true through a part that names the current event.

        At the end of a run of 8 steps, `every(4) & at_end` is. `every(4)` only `holds` there.
        """
        if logic.event in self.named_events:
            return self.holds(logic)
        return logic.any(())  # False, in that logic.

    def atoms(self) -> Iterator[Trigger]:
        """The single triggers that it is made of."""
        yield self

    def atoms_with_memory(self) -> list[TriggerWithMemory]:
        return [atom for atom in self.atoms() if isinstance(atom, TriggerWithMemory)]

    def next_check(self, step: int) -> int | None:
        """A later step such that the trigger fires at none before it. None: it never fires."""
        return step + 1

    # An atom writes `fires`, and those of the next three methods that apply to it.

    def fires(self, check: plan.TriggerCheck) -> bool:
        """Whether the atom is true for `check.state`."""
        raise NotImplementedError

    def validate(self, state: State) -> None:
        """Raise if the atom cannot work in the run that starts with this state."""

    def planned_steps(self, lengths: RunLengths) -> Schedule | str:
        """For `preview`: the atom's steps, or else in words what they depend on."""
        return "the state"

    def listed_steps(self) -> tuple[int, ...] | None:
        """The atom's steps, if it is only a list of them, as `at([1, 5])` is."""
        return None

    def __call__(self, *hooks: Hook) -> Hook:
        group = HookGroup(self, flatten_chains(hooks))
        for hook in group.hooks:
            inner = hook.trigger if isinstance(hook, HookGroup) else None
            if inner is not None and not self.possible_events & inner.possible_events:
                raise ValueError(
                    f"{self!r} never holds at the same moment as the trigger of {hook!r}, so that "
                    "hook would never run; join the triggers with |, or put the hooks side by "
                    "side in chain"
                )
        return group

    def __or__(self, other: Trigger) -> Trigger:
        _check_is_trigger(other)
        return AnyOf.join(self, other, self.possible_events | other.possible_events)

    def __and__(self, other: Trigger) -> Trigger:
        _check_is_trigger(other)
        common_events = self.possible_events & other.possible_events
        if not common_events:
            raise ValueError(
                f"{self!r} and {other!r} never hold at the same moment, so their & would never "
                "fire; to fire at either, use |"
            )
        return AllOf.join(self, other, common_events)

    def __invert__(self) -> Trigger:
        if self.named_events & (START | Event.END):
            raise ValueError(
                f"cannot negate {self!r}: at_start, at_end and at(0) are moments, not sets of "
                "steps. Negate the other parts only"
            )
        return Negation(self, depth=arguments.nesting_depth("triggers", [self]))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no truth value; write | for `or`, & for `and`, and ~ for `not`"
        )


def _check_is_trigger(value: object) -> None:
    if not isinstance(value, Trigger):
        raise TypeError(
            f"a trigger combines only with a trigger, got {describe(value)}; write on(schedule) "
            "for a schedule, when(predicate) for a function, and (a | b)(hook) to gate a hook"
        )


@attrs.frozen(repr=False, slots=False)
class TriggerWithMemory(Trigger):
    """An atom that remembers something, as `every_seconds` remembers when its hooks last ran.

    The run keeps that in `state.memory`, so it is saved. `fires` reads it as `check.memory(self)`.
    """

    observes: ClassVar[bool] = False  # Whether `observed` must be called at every step.

    def memory_key(self, first_hook: str) -> str:
        """Its key in `state.memory`, given the name of the first hook that it gates."""
        raise NotImplementedError

    def observed(self, memory: Any, state: State) -> Any:
        """Its memory after it has seen this state."""
        return memory

    def after_hooks(self, memory: Any, elapsed: float) -> Any:
        """Its memory after the hooks that it gates have run, `elapsed` seconds into the run.

        This atom need not have fired: in `every_seconds(30) | at(2)`, step 2 resets the timer too.
        If hooks have deferred work, the run calls this again after that, with a later `elapsed`.
        """
        return memory


@attrs.frozen(repr=False, slots=False)
class Negation(Trigger):
    """`~part`."""

    part: Trigger

    def holds(self, logic: Logic[T]) -> T:
        return logic.negated(self.part)

    def atoms(self) -> Iterator[Trigger]:
        return self.part.atoms()

    def __repr__(self) -> str:
        return f"~{_bracketed(self.part, Junction)}"


@attrs.frozen(repr=False, slots=False)
class Junction(Trigger):
    """Several triggers that are joined by one operator."""

    parts: tuple[Trigger, ...]

    @classmethod
    def join(cls, left: Trigger, right: Trigger, possible_events: Event) -> Trigger:
        """`(a | b) | c` becomes one junction of three parts, so a long fold is not deep."""
        left_parts = left.parts if isinstance(left, cls) else (left,)
        right_parts = right.parts if isinstance(right, cls) else (right,)
        return cls(
            left_parts + right_parts,
            possible_events=possible_events,
            named_events=left.named_events | right.named_events,
            depth=arguments.nesting_depth("triggers", [left, right], flat=cls),
        )

    def atoms(self) -> Iterator[Trigger]:
        for part in self.parts:
            yield from part.atoms()


@attrs.frozen(repr=False, slots=False)
class AnyOf(Junction):
    """`a | b`."""

    @functools.cached_property
    def _merged_parts(self) -> tuple[Trigger, ...]:
        """The parts, with `at(1) | at(5) | ...` merged into one `at`, which is one look-up."""
        lists = [part for part in self.parts if part.listed_steps()]
        if not lists:
            return self.parts
        others = [part for part in self.parts if not part.listed_steps()]
        steps = At(step for part in lists for step in part.listed_steps() or ())
        # Copy one of them, since `conditions.py`, which has their class, imports this file.
        merged = attrs.evolve(lists[0], schedule=steps)  # type: ignore[call-arg]
        return (merged, *others)

    def holds(self, logic: Logic[T]) -> T:
        return logic.any(part.holds(logic) for part in self._merged_parts)

    def holds_by_event(self, logic: Logic[T]) -> T:
        return logic.any(part.holds_by_event(logic) for part in self._merged_parts)

    def next_check(self, step: int) -> int | None:
        return earliest(part.next_check(step) for part in self._merged_parts)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)  # Without the cached property.

    def __repr__(self) -> str:
        return " | ".join(repr(part) for part in self.parts)


@attrs.frozen(repr=False, slots=False)
class AllOf(Junction):
    """`a & b`."""

    def holds(self, logic: Logic[T]) -> T:
        return logic.all(part.holds(logic) for part in self.parts)

    def holds_by_event(self, logic: Logic[T]) -> T:
        """One part is true because it names the event, and all the others hold."""

        def conditions(naming: Trigger) -> Iterator[T]:
            yield naming.holds_by_event(logic)
            for part in self.parts:
                if part is not naming:
                    yield part.holds(logic)

        naming_parts = [part for part in self.parts if logic.event in part.named_events]
        return logic.any(logic.all(conditions(part)) for part in naming_parts)

    def next_check(self, step: int) -> int | None:
        return latest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return " & ".join(_bracketed(part, AnyOf) for part in self.parts)


def _bracketed(trigger: Trigger, *kinds: type) -> str:
    """The trigger's repr, in brackets if it is of one of these kinds."""
    return f"({trigger!r})" if isinstance(trigger, kinds) else repr(trigger)


# It has slots, so that `functools.wraps` finds no fields to copy onto the user's wrapper.
@attrs.frozen(repr=False)
class HookGroup:
    """Hooks in order: `chain(...)`, `trigger(...)` or, with `main_only`, `main_process(...)`."""

    trigger: Trigger | None
    hooks: tuple[Hook, ...]
    main_only: bool = False
    depth: int = attrs.field(init=False, eq=False)

    @depth.default
    def _depth(self) -> int:
        if self.is_chain:
            return 0  # A chain is flattened into whatever holds it.
        parts = (self.trigger, *self.hooks)
        nested = [part for part in parts if isinstance(part, Trigger | HookGroup)]
        return arguments.nesting_depth("triggers", nested)

    @property
    def is_chain(self) -> bool:
        return self.trigger is None and not self.main_only

    def to_node(self, make_leaf: plan.MakeLeaf, main_only: bool = False) -> plan.GroupNode:
        """The tree that executes the group. `make_leaf` makes the node of each single hook."""
        main_only = main_only or self.main_only
        children: list[plan.Node] = []
        for hook in self.hooks:
            if isinstance(hook, HookGroup):
                children.append(hook.to_node(make_leaf, main_only))
            else:
                children.append(make_leaf(hook, main_only))
        return plan.GroupNode(self.trigger, children, main_only)

    def __call__(self, state: State, step: int) -> tuple[State, bool]:
        """Do one step's work outside the engine. Step 0 stands for the start of a fresh run."""
        if call := bound_call(self):
            return call(state, step)
        return plan.call_by_hand(self.to_node(plan.HookNode), self, state, step)

    def __repr__(self) -> str:
        if self.trigger is not None:
            head = _bracketed(self.trigger, Junction, Negation)
        elif self.main_only:
            head = "main_process"
        else:
            head = "chain"
        return f"{head}({', '.join(describe(hook) for hook in self.hooks)})"


def as_group(hook: Hook) -> HookGroup:
    return hook if isinstance(hook, HookGroup) else HookGroup(None, (hook,))


def wrapped_hook(hook: Hook) -> Hook | None:
    """The group or the built-in hook that a function names with `functools.wraps`, at any depth."""

    def is_ours(value: object) -> bool:
        return isinstance(value, HookGroup) or (
            isinstance(value, HookSpec) and value.kind == "hook"
        )

    function = spec_of(hook).call  # The wrapper may have gone through `declare`.
    if is_ours(function) or not hasattr(function, "__wrapped__"):
        return None
    wrapped: Hook = inspect.unwrap(function, stop=is_ours)
    return wrapped if is_ours(wrapped) else None


def flatten_chains(hooks: tuple[Hook, ...]) -> tuple[Hook, ...]:
    """Check the hooks, and put the members of each chain among them in its place."""
    flat: list[Hook] = []
    for hook in hooks:
        check_is_hook(hook)
        if isinstance(hook, HookGroup) and hook.is_chain:
            flat.extend(hook.hooks)
        else:
            flat.append(hook)
    return tuple(flat)


def check_is_hook(hook: Any) -> None:
    """Refuse now what would fail at its first step, and say what was probably meant."""
    if isinstance(hook, HookGroup) or (isinstance(hook, HookSpec) and hook.kind == "hook"):
        return
    if isinstance(hook, Trigger):
        remedy = f"a trigger gates hooks: write ({hook!r})(your_hook)"
    elif isinstance(hook, Schedule):
        remedy = "a schedule needs a trigger: write on(schedule)(your_hook)"
    elif isinstance(hook, list | tuple):
        remedy = "unpack it with *"
    elif isinstance(hook, type) or is_our_factory(hook):
        remedy = f"call it first: {hook.__name__}(...)"
    elif inspect.isgeneratorfunction(hook):
        remedy = "wrap a generator function with managed(...)"
    elif (
        isinstance(hook, HookSpec) or not callable(hook) or not arguments.accepts_arguments(hook, 2)
    ):
        remedy = "if it makes a hook, call it first; if it is a sink, put it in log(...)"
    else:
        return
    raise TypeError(
        f"a hook must be a function (state, step) -> (state, stop), got {describe(hook)}; {remedy}"
    )


class HookPath(NamedTuple):
    """A single hook, with the triggers on the way to it from the root, outermost first."""

    hook: Hook
    triggers: tuple[Trigger, ...] = ()
    main_only: bool = False  # Whether it is inside `main_process`.
    is_wrapped: bool = False  # Whether a user's wrapper calls it.

    @property
    def trigger(self) -> Trigger:
        """The triggers as one. With none, it holds at every step and prints as ""."""
        if len(self.triggers) == 1:
            return self.triggers[0]
        named_events = NO_EVENT
        for trigger in self.triggers:
            named_events |= trigger.named_events
        return AllOf(self.triggers, named_events=named_events)


def hook_paths(hook: Hook) -> Iterator[HookPath]:
    """The path to each single hook within `hook`."""
    return paths_within(HookPath(hook))


def paths_within(path: HookPath) -> Iterator[HookPath]:
    """Continue a path that ends at any hook, such as a group, to each single hook within that."""
    hook = path.hook
    if not isinstance(hook, HookGroup):
        wrapped = wrapped_hook(hook)
        if wrapped is None or spec_of(hook).key:  # A wrapper counts only if it has a memory key.
            yield path
        if wrapped is not None:
            yield from paths_within(path._replace(hook=wrapped, is_wrapped=True))
        return
    if hook.trigger is not None:
        path = path._replace(triggers=(*path.triggers, hook.trigger))
    if hook.main_only:
        path = path._replace(main_only=True)
    for inner in hook.hooks:
        yield from paths_within(path._replace(hook=inner))
