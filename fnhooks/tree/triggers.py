"""Triggers and combined hooks as values: how they join, nest and print."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, TypeVar

import attrs

from fnhooks.base import arguments
from fnhooks.base.messages import describe
from fnhooks.schedules import At, Schedule, earliest, latest
from fnhooks.state import Hook, State
from fnhooks.tree.plan import Branch, Event, Position, Walk, under_way
from fnhooks.tree.spec import HookSpec, is_our_factory, spec_of

T = TypeVar("T")
START = Event.FRESH | Event.RESUMED
ANY_MOMENT = sum(Event)


class Logic(Protocol[T]):
    """What a trigger is worked out in: bools during a run, and sets of steps for a preview."""

    @property
    def moment(self) -> Event: ...
    def atom(self, trigger: Trigger) -> T: ...
    def negated(self, trigger: Trigger) -> T: ...
    def any(self, values: Iterable[T], /) -> T: ...
    def all(self, values: Iterable[T], /) -> T: ...


class RunLengths(NamedTuple):
    """What a preview knows of a run."""

    run: int
    epoch: int | None
    counts_run: bool  # Whether a `count` has the name "run".


@attrs.frozen(repr=False)
class Trigger:
    """Says when hooks run. Call it with hooks; combine it with `|`, `&` and `~`.

    Examples:
        >>> (fh.every(100) | fh.at_end)(fh.fail_on_nan())
        (every(100) | at_end)(fail_on_nan())
    """

    remembers: ClassVar[bool] = False
    has_hints: ClassVar[bool] = False  # Whether an atom's `next_check` can pass over steps.
    # Bit sets, worked out as the trigger is built, so that folding thousands stays quick.
    moments: int = attrs.field(default=ANY_MOMENT, kw_only=True)  # When it can hold.
    wakes: int = attrs.field(default=0, kw_only=True)  # The moments other than steps it names.
    depth: int = attrs.field(default=0, kw_only=True, eq=False)

    def holds(self, logic: Logic[T]) -> T:
        """Whether it is true, asked as usual."""
        return logic.atom(self)

    def woken(self, logic: Logic[T]) -> T:
        """Whether it is true because it names this moment."""
        return self.holds(logic) if self.wakes & logic.moment else logic.any(())

    def atoms(self) -> Iterator[Trigger]:
        yield self

    def fires(self, walk: Walk) -> bool:
        """An atom's answer during a run."""
        raise NotImplementedError

    def check(self, state: State) -> None:
        """Raise if an atom cannot work in the run that starts with this state."""

    def planned(self, lengths: RunLengths) -> Schedule | str:
        """An atom's steps, or what they depend on."""
        return "the state"

    def listed(self) -> tuple[int, ...] | None:
        """An atom's steps, if it is nothing but a list of them."""
        return None

    def next_check(self, step: int) -> int | None:
        return step + 1

    def __call__(self, *hooks: Hook) -> Hook:
        gated = HookGroup(self, flat_hooks(hooks))
        for hook in gated.hooks:
            if isinstance(hook, HookGroup) and not self.moments & hook.moments:
                raise ValueError(f"{self!r} never holds together with {hook!r}; use | or chain")
        return gated

    def __or__(self, other: Trigger) -> Trigger:
        return Either.of(self, other, self.moments | _trigger(other).moments)

    def __and__(self, other: Trigger) -> Trigger:
        if not (moments := self.moments & _trigger(other).moments):
            raise ValueError(f"{self!r} and {other!r} never hold together; for either, use |")
        return Both.of(self, other, moments)

    def __invert__(self) -> Trigger:
        if self.wakes & (START | Event.END):
            raise ValueError(
                f"cannot negate {self!r}: at_start, at_end and at(0) are moments, not sets of "
                "steps. Negate the other parts only"
            )
        return Not(self, depth=arguments.depth("triggers", [self]))

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no truth value; write |, & and ~ for or, and and not")


def _trigger(value: object) -> Trigger:
    if not isinstance(value, Trigger):
        raise TypeError(
            f"a trigger combines only with a trigger, got {describe(value)}; write on(schedule) "
            "for a schedule, when(predicate) for a function, and (a | b)(hook) to gate a hook"
        )
    return value


@attrs.frozen(repr=False)
class TriggerWithMemory(Trigger):
    """An atom with memory. The run gives it a key in `state.memory`, and keeps that up to date."""

    remembers: ClassVar[bool] = True
    watches: ClassVar[bool] = False  # Whether it must see every step, asked or not.

    def memory_key(self, first_hook: str) -> str:
        raise NotImplementedError

    def observed(self, memory: Any, state: State) -> Any:
        """Its memory after seeing this state, if it `watches`."""
        return memory

    def after_hooks(self, memory: Any, elapsed: float) -> Any:
        """Its memory once the hooks beneath it have run."""
        return memory


@attrs.frozen(repr=False)
class Not(Trigger):
    part: Trigger

    def holds(self, logic: Logic[T]) -> T:
        return logic.negated(self.part)

    def atoms(self) -> Iterator[Trigger]:
        return self.part.atoms()

    def __repr__(self) -> str:
        return f"~{_bracketed(self.part, Joined)}"


@attrs.frozen(repr=False)
class Joined(Trigger):
    parts: tuple[Trigger, ...]

    @classmethod
    def of(cls, a: Trigger, b: Trigger, moments: int) -> Trigger:
        left, right = (side.parts if isinstance(side, cls) else (side,) for side in (a, b))
        depth = arguments.depth("triggers", [a, b], flat=cls)
        return cls(left + right, moments=moments, wakes=a.wakes | b.wakes, depth=depth)

    def atoms(self) -> Iterator[Trigger]:
        for part in self.parts:
            yield from part.atoms()


@attrs.frozen(repr=False)
class Either(Joined):
    @functools.cached_property
    def merged(self) -> tuple[Trigger, ...]:
        """The parts, with all listed steps in one, so that a fold of `at`s is one look-up."""
        lists = [part for part in self.parts if part.listed()]
        if not lists:
            return self.parts
        steps = At(step for part in lists for step in part.listed() or ())
        rest = (part for part in self.parts if not part.listed())
        return attrs.evolve(lists[0], schedule=steps), *rest  # type: ignore[call-arg]

    def holds(self, logic: Logic[T]) -> T:
        return logic.any(part.holds(logic) for part in self.merged)

    def woken(self, logic: Logic[T]) -> T:
        return logic.any(part.woken(logic) for part in self.merged)

    def next_check(self, step: int) -> int | None:
        return earliest(part.next_check(step) for part in self.merged)

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.parts))


@attrs.frozen(repr=False)
class Both(Joined):
    def holds(self, logic: Logic[T]) -> T:
        return logic.all(part.holds(logic) for part in self.parts)

    def woken(self, logic: Logic[T]) -> T:
        def through(waker: Trigger) -> Iterator[T]:
            yield waker.woken(logic)
            yield from (part.holds(logic) for part in self.parts if part is not waker)

        return logic.any(logic.all(through(p)) for p in self.parts if p.wakes & logic.moment)

    def next_check(self, step: int) -> int | None:
        return latest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return " & ".join(_bracketed(part, Either) for part in self.parts)


def _bracketed(trigger: Trigger, *kinds: type) -> str:
    return f"({trigger!r})" if isinstance(trigger, kinds) else repr(trigger)


@attrs.frozen(repr=False)
class HookGroup:
    """Hooks in order: a chain, what a trigger gates, or what `main_process` keeps on rank 0."""

    trigger: Trigger | None
    hooks: tuple[Hook, ...]
    main_only: bool = False
    depth: int = attrs.field(init=False, eq=False)

    @depth.default
    def _depth(self) -> int:
        if self.trigger is None and not self.main_only:
            return 0  # A chain is flattened into whatever holds it.
        parts = (one for one in (self.trigger, *self.hooks) if isinstance(one, Trigger | HookGroup))
        return arguments.depth("triggers", parts)

    @property
    def moments(self) -> int:
        return ANY_MOMENT if self.trigger is None else self.trigger.moments

    def __call__(self, state: State, step: int) -> tuple[State, bool]:
        """Do this step's work by hand. Step 0 is the start of a fresh run."""
        root, in_run = plan_of(self), under_way.get() is not None
        for node in root.nodes():
            if isinstance(node, Position):
                needs_run = node.declared.open is not None or (in_run and node.main_only)
            else:
                needs_run = in_run and any(atom.wakes or atom.remembers for atom in node.atoms)
                node.keys = {atom: f"{atom!r} in {self!r}" for atom in node.keys}
            if needs_run:
                raise RuntimeError(
                    f"{self!r} needs the run's start, end, clock, data or resources, so it cannot "
                    "be called by hand or from inside a plain function. Put it in the hook that "
                    "you give to fit() or running()"
                )
        moment = Event.STEP if step else Event.FRESH
        walk = Walk(state, step, moment, lambda state: state.timing.elapsed)
        root.run(walk) if step else root.wake(walk, woken=True)
        if walk.stop is None:
            return walk.state, False
        return walk.state.evolve(stop_reason=walk.stop.reason, paused=walk.stop.paused), True

    def __repr__(self) -> str:
        head = "main_process" if self.main_only else "chain"
        if self.trigger is not None:
            head = _bracketed(self.trigger, Joined, Not)
        return f"{head}({', '.join(map(describe, self.hooks))})"


def flat_hooks(hooks: tuple[Hook, ...]) -> tuple[Hook, ...]:
    flat: list[Hook] = []
    for hook in hooks:
        check_hook_shape(hook)
        if isinstance(hook, HookGroup) and hook.trigger is None and not hook.main_only:
            flat += hook.hooks
        else:
            flat.append(hook)
    return tuple(flat)


class Placement(NamedTuple):
    """A single hook, with what stands above it."""

    hook: Hook
    triggers: tuple[Trigger, ...]
    main_only: bool

    @property
    def trigger(self) -> Trigger:
        return self.triggers[0] if len(self.triggers) == 1 else Both(self.triggers)


class Placements(list[Placement]):
    """All those of a run."""

    def of(self, function: object) -> list[Placement]:
        """Those of the hook that calls or opens `function`."""
        return [p for p in self if function in (spec_of(p.hook).call, spec_of(p.hook).open)]

    def above(self, function: object) -> str:
        """Their triggers as text, which is empty if there are none."""
        return " | ".join(repr(place.trigger) for place in self.of(function) if place.triggers)


def placements(
    hook: Hook, triggers: tuple[Trigger, ...] = (), main_only: bool = False
) -> Iterator[Placement]:
    if not isinstance(hook, HookGroup):
        yield Placement(hook, triggers, main_only)
        return
    triggers = triggers if hook.trigger is None else (*triggers, hook.trigger)
    for inner in hook.hooks:
        yield from placements(inner, triggers, main_only or hook.main_only)


def plan_of(
    hook: Hook, leaf: Callable[[Hook, bool], Branch | Position] = Position, main_only: bool = False
) -> Branch:
    """The tree that executes `hook`, with what `leaf` makes of each single hook."""
    combined = hook if isinstance(hook, HookGroup) else HookGroup(None, (hook,))
    main_only |= combined.main_only
    children = [
        plan_of(inner, leaf, main_only) if isinstance(inner, HookGroup) else leaf(inner, main_only)
        for inner in combined.hooks
    ]
    return Branch(combined.trigger, children, main_only)


def check_hook_shape(hook: Any) -> None:
    """Refuse now what could only fail at its first step."""
    if isinstance(hook, HookGroup) or (isinstance(hook, HookSpec) and hook.kind == "hook"):
        return
    if isinstance(hook, Trigger):
        fix = f"a trigger gates hooks: write ({hook!r})(your_hook)"
    elif isinstance(hook, Schedule):
        fix = "a schedule needs a trigger: write on(schedule)(your_hook)"
    elif isinstance(hook, list | tuple):
        fix = "unpack it with *"
    elif isinstance(hook, type) or is_our_factory(hook):
        fix = f"call it first: {hook.__name__}(...)"
    elif inspect.isgeneratorfunction(hook):
        fix = "wrap a generator function with managed(...)"
    elif isinstance(hook, HookSpec) or not callable(hook) or not arguments.takes(hook, 2):
        fix = "if it makes a hook, call it first; if it is a sink, put it in log(...)"
    else:
        return
    raise TypeError(
        f"a hook must be a function (state, step) -> (state, stop), got {describe(hook)}; {fix}"
    )
