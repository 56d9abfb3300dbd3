"""Triggers, which say when hooks run, and `chain`, which runs them in order."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, SupportsInt, TypeVar

import attrs

from fnhooks.base import arguments
from fnhooks.base.messages import describe
from fnhooks.base.ranges import TooIrregular
from fnhooks.current import current
from fnhooks.schedules import (
    MOST_CHECKS,
    At,
    Between,
    Every,
    Schedule,
    Steps,
    earliest,
    latest,
    members,
    ordered_steps,
    show_steps,
)
from fnhooks.state import Hook, Predicate, State, totals
from fnhooks.tree.declared import check_hook_shape, declare, factory
from fnhooks.tree.plan import Branch, Moment, Position, Walk

T = TypeVar("T")

_START = Moment.FRESH | Moment.RESUMED
_ANY_MOMENT = sum(Moment)


class Logic(Protocol[T]):
    """What a trigger is worked out in: bools during a run, and sets of steps for a preview."""

    @property
    def moment(self) -> Moment: ...
    def atom(self, trigger: Trigger) -> T: ...
    def negated(self, trigger: Trigger) -> T: ...
    def any(self, values: Iterable[T], /) -> T: ...
    def all(self, values: Iterable[T], /) -> T: ...


@attrs.frozen(repr=False)
class Trigger:
    """Says when hooks run. Call it with hooks; combine it with `|`, `&` and `~`.

    Examples:
        >>> (every(100) | at_end)(fh.fail_on_nan())
        (every(100) | at_end)(fail_on_nan())
    """

    remembers: ClassVar[bool] = False
    has_hints: ClassVar[bool] = False  # Whether an atom's `next_check` can pass over steps.
    # Bit sets, worked out as the trigger is built, so that folding thousands stays quick.
    moments: int = attrs.field(default=_ANY_MOMENT, kw_only=True)  # When it can hold.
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

    def planned(self, steps_per_epoch: int | None) -> Schedule | str:
        """An atom's steps, or what they depend on."""
        return "the state"

    def next_check(self, step: int) -> int | None:
        return step + 1

    def __call__(self, *hooks: Hook) -> Hook:
        gated = Combined(self, _flat(hooks))
        for hook in gated.hooks:
            if isinstance(hook, Combined) and not self.moments & hook.moments:
                raise ValueError(f"{self!r} never holds together with {hook!r}; use | or chain")
        return gated

    def __or__(self, other: Trigger) -> Trigger:
        return Either.of(self, other, self.moments | _trigger(other).moments)

    def __and__(self, other: Trigger) -> Trigger:
        if not (moments := self.moments & _trigger(other).moments):
            raise ValueError(f"{self!r} and {other!r} never hold together; for either, use |")
        return Both.of(self, other, moments)

    def __invert__(self) -> Trigger:
        if self.wakes & (_START | Moment.END):
            raise ValueError(
                f"cannot negate {self!r}: at_start, at_end and at(0) are moments, not sets of "
                "steps. Negate the other parts only"
            )
        return Not(self, depth=arguments.depth("triggers", self.depth + 1))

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
class Remembering(Trigger):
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
class On(Trigger):
    has_hints: ClassVar[bool] = True
    schedule: Schedule
    text: str = attrs.field(eq=False)

    def fires(self, walk: Walk) -> bool:
        return walk.step in self.schedule if walk.step else bool(self.wakes & walk.moment)

    def planned(self, steps_per_epoch: int | None) -> Schedule:
        return self.schedule

    def next_check(self, step: int) -> int | None:
        return self.schedule.next_check(step)

    def __repr__(self) -> str:
        return self.text


@attrs.frozen(repr=False)
class Counted(Trigger):
    """It goes by the total of a `count`, and not by the step."""

    of: str
    passed: Schedule | None  # It fires when the total passes one of these,
    within: tuple[int, float]  # or else while the total is in this range.
    text: str = attrs.field(eq=False)

    def fires(self, walk: Walk) -> bool:
        before, total = totals(walk.state, self.of)
        if self.passed is None:
            return self.within[0] <= total <= self.within[1]
        if not walk.step:
            return bool(self.wakes & walk.moment)
        try:
            return next(members(self.passed, before, total, MOST_CHECKS), None) is not None
        except TooIrregular:
            raise ValueError(
                f"{self!r} may ask its schedule about at most {MOST_CHECKS:,} values in one step, "
                f"and the count rose by {total - before:,}; give the schedule a next_check"
            ) from None

    def planned(self, steps_per_epoch: int | None) -> str:
        return f"the count of {self.of}"

    def __repr__(self) -> str:
        return f"{self.text.removesuffix(')')}, of={self.of!r})"


def _by(of: str | None, trigger: On) -> Trigger:
    if of is None:
        return trigger
    when = {"moments": trigger.moments, "wakes": trigger.wakes}
    return Counted(arguments.text("of", of), trigger.schedule, (0, 0), trigger.text, **when)


@attrs.frozen(repr=False)
class When(Trigger):
    predicate: Predicate

    def fires(self, walk: Walk) -> bool:
        return walk.agreed(lambda: self.predicate(walk.state, walk.step), any)

    def __repr__(self) -> str:
        return f"when({describe(self.predicate)})"


@attrs.frozen(repr=False)
class EveryEpoch(Trigger):
    n: int

    def fires(self, walk: Walk) -> bool:
        state = walk.state
        return state.epoch_step == 0 and state.epoch > 0 and state.epoch % self.n == 0

    def planned(self, steps_per_epoch: int | None) -> Schedule | str:
        return Every(self.n * steps_per_epoch) if steps_per_epoch else "steps_per_epoch"

    def __repr__(self) -> str:
        return f"every_epoch({self.n if self.n > 1 else ''})"


@attrs.frozen(repr=False)
class EverySeconds(Remembering):
    seconds: float

    def memory_key(self, first_hook: str) -> str:
        return f"every_seconds:{first_hook}"

    def after_hooks(self, memory: Any, elapsed: float) -> float:
        return elapsed

    def fires(self, walk: Walk) -> bool:
        waited = walk.state.timing.elapsed - (walk.memory(self) or 0.0)
        return walk.agreed(lambda: waited >= self.seconds, operator.itemgetter(0))

    def planned(self, steps_per_epoch: int | None) -> str:
        return "the clock"

    def __repr__(self) -> str:
        return f"every_seconds({self.seconds:.12g})"


@attrs.frozen(repr=False)
class OnceReached(On):
    k: int


@attrs.frozen(repr=False)
class Edge(On):
    def fires(self, walk: Walk) -> bool:
        return bool(self.wakes & walk.moment)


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
        depth = arguments.depth("triggers", max(s.depth + (not isinstance(s, cls)) for s in (a, b)))
        return cls(left + right, moments=moments, wakes=a.wakes | b.wakes, depth=depth)

    def atoms(self) -> Iterator[Trigger]:
        for part in self.parts:
            yield from part.atoms()


@attrs.frozen(repr=False)
class Either(Joined):
    @functools.cached_property
    def merged(self) -> tuple[Trigger, ...]:
        """The parts, with all listed steps in one, so that a fold of `at`s is one look-up."""
        listed, rest = list[int](), []
        for part in self.parts:
            schedule = part.schedule if isinstance(part, On) and not part.wakes else None
            if isinstance(schedule, At) and isinstance(schedule.members, tuple):
                listed += schedule.members
            else:
                rest.append(part)
        return (at(listed), *rest) if listed else self.parts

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
class Combined:
    """Hooks in order: a chain, what a trigger gates, or what `main_process` keeps on rank 0."""

    trigger: Trigger | None
    hooks: tuple[Hook, ...]
    main_only: bool = False
    depth: int = attrs.field(init=False, eq=False)

    @depth.default
    def _depth(self) -> int:
        if self.trigger is None and not self.main_only:
            return 0  # A chain is flattened into whatever holds it.
        inner = (hook.depth for hook in self.hooks if isinstance(hook, Combined))
        own = 0 if self.trigger is None else self.trigger.depth
        return arguments.depth("triggers", 1 + max([own, *inner]))

    @property
    def moments(self) -> int:
        return _ANY_MOMENT if self.trigger is None else self.trigger.moments

    def __call__(self, state: State, step: int) -> tuple[State, bool]:
        """Do this step's work by hand. Step 0 is the start of a fresh run."""
        root, in_run = plan_of(self), current.get() is not None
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
        moment = Moment.STEP if step else Moment.FRESH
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


def _flat(hooks: tuple[Hook, ...]) -> tuple[Hook, ...]:
    flat: list[Hook] = []
    for hook in hooks:
        check_hook_shape(hook)
        if isinstance(hook, Combined) and hook.trigger is None and not hook.main_only:
            flat += hook.hooks
        else:
            flat.append(hook)
    return tuple(flat)


class Placement(NamedTuple):
    """A single hook, with what stands above it."""

    hook: Hook
    triggers: tuple[Trigger, ...]
    main_only: bool


def placements(
    hook: Hook, triggers: tuple[Trigger, ...] = (), main_only: bool = False
) -> Iterator[Placement]:
    if not isinstance(hook, Combined):
        yield Placement(hook, triggers, main_only)
        return
    triggers = triggers if hook.trigger is None else (*triggers, hook.trigger)
    for inner in hook.hooks:
        yield from placements(inner, triggers, main_only or hook.main_only)


def plan_of(
    hook: Hook, leaf: Callable[[Hook, bool], Branch | Position] = Position, main_only: bool = False
) -> Branch:
    """The tree that executes `hook`, with what `leaf` makes of each single hook."""
    combined = hook if isinstance(hook, Combined) else Combined(None, (hook,))
    main_only |= combined.main_only
    children = [
        plan_of(inner, leaf, main_only) if isinstance(inner, Combined) else leaf(inner, main_only)
        for inner in combined.hooks
    ]
    return Branch(combined.trigger, children, main_only)


def chain(*hooks: Hook) -> Hook:
    """Join hooks into one. All run, in order, and the run stops afterwards if any asked to.

    Args:
        *hooks: The hooks. With none, the result does nothing.

    Examples:
        >>> chain(chain(fh.fail_on_nan()), chain(), fh.progress_bar())
        chain(fail_on_nan(), progress_bar())
    """
    return Combined(None, _flat(hooks))


def main_process(*hooks: Hook) -> Hook:
    """Open and run hooks on rank 0 only. With one process it changes nothing.

    Args:
        *hooks: Any but `checkpoint`, `roll_back`, `count` and those that run a sharded model.

    Examples:
        >>> fired(lambda hook: main_process(every(2)(hook)), steps=4)
        [2, 4]
    """
    return Combined(None, _flat(hooks), main_only=True)


def on(schedule: Schedule, *, of: str | None = None) -> Trigger:
    """Fire after the steps of any schedule.

    Args:
        schedule: A built-in `Schedule`, or your own.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more members.

    Examples:
        >>> fired(on(fh.Logarithmic(2, 8)), steps=24)
        [2, 4, 8, 16, 24]
    """
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be an instance of Schedule, got {schedule!r}")
    return _by(of, On(schedule, f"on({describe(schedule)})"))


def every(n: SupportsInt, *, of: str | None = None) -> Trigger:
    """Fire after steps n, 2n, 3n, ... of the run. No epoch or resume shifts them.

    Args:
        n: The period.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more multiples of n.

    Examples:
        >>> fired(every(4), steps=10)
        [4, 8]
    """
    schedule = Every(n)
    return _by(of, On(schedule, f"every({schedule.n})"))


def at(steps: Steps, *, of: str | None = None) -> Trigger:
    """Fire after these steps.

    Args:
        steps: One step, a `range`, or any iterable of at most 1,000,000. Step 0 is before the first
            step of a fresh run.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more of them.

    Examples:
        >>> fired(at([3, 0]), steps=10)
        [0, 3]
    """
    listed = ordered_steps(steps, minimum=0)
    text = f"at({show_steps(listed)})"
    if not listed or listed[0] > 0:
        return _by(of, On(At(listed), text))
    moments = _ANY_MOMENT if listed[1:] else Moment.FRESH
    return _by(of, On(At(listed[1:]), text, moments=moments, wakes=Moment.FRESH))


def between(
    first: SupportsInt, last: SupportsInt | None = None, *, of: str | None = None
) -> Trigger:
    """Fire after each step in a range.

    Args:
        first: The first step.
        last: The last step, which is included. By default there is none.
        of: The name of a `count`, to fire while its total is in the range.

    Examples:
        >>> fired(between(3, 5), steps=10)
        [3, 4, 5]
    """
    if of is None:
        return On(schedule := Between(first, last), repr(schedule).lower())
    low = arguments.whole("first", first, minimum=0)
    high = math.inf if last is None else arguments.whole("last", last, low)
    text = f"between({low})" if last is None else f"between({low}, {high})"
    return Counted(arguments.text("of", of), None, (low, high), text)


def when(predicate: Predicate) -> Trigger:
    """Fire after each step at which a test is true.

    Args:
        predicate: `predicate(state, step)`. Above a hook that needs all ranks, it fires on all of
            them if it is true on any.

    Examples:
        >>> fired(when(lambda state, step: step > 8), steps=10)
        [9, 10]
    """
    arguments.function("predicate", predicate, "state, step")
    if isinstance(predicate, Trigger):
        raise TypeError(f"predicate must be a function, got {predicate!r}; use it without when()")
    return When(predicate)


def every_epoch(n: SupportsInt = 1) -> Trigger:
    """Fire at the step that took the last batch of an epoch.

    On data with no length, it fetches one batch ahead to know that.

    Args:
        n: Only for every n-th epoch.

    Examples:
        >>> fired(every_epoch(), steps=10, batches=4)
        [4, 8]
    """
    return EveryEpoch(arguments.whole("n", n), wakes=Moment.EPOCH)


def every_seconds(s: float) -> Trigger:
    """Fire when so much time has passed since the hooks beneath it last finished.

    Args:
        s: Seconds of `timing.elapsed`, which goes on across resumes. Rank 0's clock decides.

    Examples:
        >>> fired(every_seconds(3600), steps=10)
        []
    """
    return EverySeconds(arguments.positive("s", s))


def once_reached(k: SupportsInt) -> Trigger:
    """Fire after one step, and again on a resume at or past it, before the weights are loaded.

    It is for changes that no `state_dict` holds: unfreezing layers, or adding a parameter group. On
    a resume, what the hooks record, defer or ask for is dropped.

    Args:
        k: The step.

    Examples:
        >>> fired(once_reached(3), steps=10)
        [3]
    """
    k = arguments.whole("k", k)
    return OnceReached(At(k), f"once_reached({k})", k, wakes=Moment.RELOAD)


at_start: Trigger = Edge(At([]), "at_start", moments=_START, wakes=_START)
"""Fires when a run begins, fresh or resumed."""
at_end: Trigger = Edge(At([]), "at_end", moments=Moment.END, wakes=Moment.END)
"""Fires when a run has ended, but not on a pause or an error."""


@factory
def tap(fn: Callable[[State, int], object]) -> Hook:
    """Make a hook of a function that only looks.

    Args:
        fn: `fn(state, step)`. What it returns is ignored.

    Examples:
        >>> state, stop = tap(lambda state, step: print("step", step))(fh.State(), 7)
        step 7
    """
    arguments.function("fn", fn, "state, step")

    def hook(state: State, step: int) -> tuple[State, bool]:
        fn(state, step)
        return state, False

    return declare(hook, stops=False)


@factory
def stop_if(predicate: Predicate, reason: str | None = None) -> Hook:
    """Make a hook that ends the run when a test is true.

    Args:
        predicate: `predicate(state, step)`.
        reason: What `state.stop_reason` then says.

    Examples:
        >>> hook = stop_if(lambda state, step: state.metrics["loss"] < 1, "good enough")
        >>> state = fh.fit(fh.State(), [2.0, 0.5, 0.1], lambda state, batch: batch, hook)
        >>> state.step, state.stop_reason
        (2, 'good enough')
    """
    arguments.function("predicate", predicate, "state, step")
    why = f"stop_if({describe(predicate)})" if reason is None else arguments.text("reason", reason)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if predicate(state, step):
            return state.evolve(stop_reason=why), True
        return state, False

    return declare(hook)
