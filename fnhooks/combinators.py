"""The functions that make and join hooks, and the triggers, which say when hooks run.

    chain(
        every(100)(evaluate(validate), save_best("run", "val/loss", mode="min")),
        (every_epoch() | at_end)(checkpoint("run")),
    )

Each returns an immutable value. Nothing runs until that is given to `fit`, which walks it as
`engine/tree.py` describes.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, ClassVar, Literal, NoReturn, SupportsInt

import attrs
from toolz import groupby

from fnhooks import schedules
from fnhooks.engine import arguments
from fnhooks.engine.messages import describe
from fnhooks.engine.spec import (
    HookSpec,
    bound_call,
    factory,
    is_our_factory,
    remedy_for_call_by_hand,
    spec_of,
)
from fnhooks.engine.tree import (
    EVERY_EVENT,
    NO_EVENT,
    START,
    Event,
    Gate,
    Leaf,
    Node,
    Now,
    Pass,
    Place,
    Wrapper,
    open_scopes,
)
from fnhooks.schedules import At, Between, Every, Schedule, Steps, TooIrregular
from fnhooks.state import Hook, Predicate, State, count_totals, exact_progress, replace

_TOP = Place()

# Making and joining hooks


def chain(*hooks: Hook) -> Hook:
    """Join hooks into one. All run, in order, and the run stops afterwards if any asked to.

    Args:
        *hooks: The hooks. With none, the result does nothing.

    Examples:
        >>> chain(chain(fh.fail_on_nan()), chain(), fh.progress_bar())
        chain(fail_on_nan(), progress_bar())
    """
    return HookGroup(None, _flattened(hooks))


def main_process(*hooks: Hook) -> Hook:
    """Open and run hooks on rank 0 only. With one process it changes nothing.

    Args:
        *hooks: Any but `checkpoint`, `roll_back`, `count` and those that run a sharded model.

    Examples:
        >>> fired(lambda hook: main_process(every(2)(hook)), steps=4)
        [2, 4]
    """
    return HookGroup(None, _flattened(hooks), main_only=True)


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

    def __call__(self, state: State, step: int) -> tuple[State, bool]:
        """Do one step's work by hand. Step 0 stands for the start of a fresh run."""
        if call := bound_call(self):
            return call(state, step)
        tree = tree_of(self)
        if _needs_a_run(tree):
            raise RuntimeError(
                f"{self!r} needs the run's start, end, clock, data or resources, so it cannot "
                f"be called by hand or from inside a plain function. {remedy_for_call_by_hand()}"
            )
        event = Event.STEP if step else Event.FRESH_START
        hook_pass = Pass(state, step, event, elapsed=lambda timing: timing.elapsed)
        tree.run(hook_pass, awake=True)
        return hook_pass.result()

    def __repr__(self) -> str:
        head = "main_process" if self.main_only else "chain"
        if self.trigger is not None:
            head = _bracketed(self.trigger, Junction, Negation)
        return f"{head}({', '.join(describe(hook) for hook in self.hooks)})"


def tree_of(
    hook: Hook,
    place: Place = _TOP,
    make_leaf: Callable[[Hook, Place], Node] = Leaf,
) -> Gate:
    """The nodes that execute a hook at this place. `make_leaf` makes that of each single hook."""
    group = hook if isinstance(hook, HookGroup) else HookGroup(None, (hook,))
    if group.trigger is not None:
        place = place._replace(triggers=(*place.triggers, group.trigger))
    if group.main_only:
        place = place._replace(main_only=True)
    children: list[Node] = []
    for member in group.hooks:
        if isinstance(member, HookGroup):
            children.append(tree_of(member, place, make_leaf))
        elif wrapped := wrapped_hook(member):
            inner = tree_of(wrapped, place._replace(is_wrapped=True), make_leaf)
            children.append(Wrapper(member, wrapped, inner, place))
        else:
            children.append(make_leaf(member, place))
    return Gate(group.trigger, children, place)


def _needs_a_run(tree: Gate) -> bool:
    """Whether a call by hand would silently do less than the hook says."""
    if any(leaf.spec.call is None for leaf in tree.leaves()):
        return True
    if not open_scopes.get():  # Outside a run, as in a unit test, only one step is expected.
        return False
    return any(gate.keys or gate.named_events or gate.place.main_only for gate in tree.gates())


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


def _flattened(hooks: tuple[Hook, ...]) -> tuple[Hook, ...]:
    """Check the hooks, and put the members of each chain among them in its place."""
    flat: list[Hook] = []
    for hook in hooks:
        _check_is_hook(hook)
        if isinstance(hook, HookGroup) and hook.is_chain:
            flat.extend(hook.hooks)
        else:
            flat.append(hook)
    return tuple(flat)


def _check_is_hook(hook: Any) -> None:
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


def declare(
    hook: Hook, *, key: str | None = None, together: bool = False, stops: bool = True
) -> Hook:
    """Tell a run what it must know of a hook. Most hooks work without this.

    Args:
        hook: One hook, not a combined one.
        key: The memory key that it uses. A run refuses two different hooks with one key. Leave
            settings that you may tune out of it, so that a resume still finds the memory.
        together: All ranks must run it at the same steps, and they stop alike. A hook that calls
            `gather` needs this.
        stops: `False` promises that it never stops a run, so ranks need not agree after it.

    Examples:
        >>> def count(state, step):
        ...     return state.remember("count", state.memory.get("count", 0) + 1), False
        >>> fh.fit(fh.State(), "abc", lambda s, batch: None, declare(count, key="count")).memory
        {'count': 3}
    """
    _check_is_hook(hook)
    if isinstance(hook, HookGroup):
        raise TypeError(f"hook must be a single hook, got the combined hook {hook!r}")
    spec = spec_of(hook)
    return attrs.evolve(
        spec,
        key=spec.key if key is None else arguments.text("key", key),
        together=arguments.flag("together", together) or spec.together,
        stops=arguments.flag("stops", stops) and spec.stops,
    )


# Triggers and their operators


@attrs.frozen(repr=False, slots=False)
class Trigger:
    """Says when hooks run. Call it with hooks; combine it with `|`, `&` and `~`.

    Examples:
        >>> (fh.every(100) | fh.at_end)(fh.fail_on_nan())
        (every(100) | at_end)(fail_on_nan())
    """

    text: str = attrs.field(default="", kw_only=True, eq=False)  # The call as the user wrote it.
    # These three are stored as a trigger is built, so that joining thousands of them stays quick.
    # The events at which it can be true. `at_start & at_end` would have none, and is refused.
    possible_events: Event = attrs.field(default=EVERY_EVENT, kw_only=True)
    # The events other than steps at which it wakes its hooks.
    named_events: Event = attrs.field(default=NO_EVENT, kw_only=True)
    depth: int = attrs.field(default=0, kw_only=True, eq=False)

    def holds(self, now: Now) -> bool:
        """Whether the trigger is true. `every(4)` holds at the end of a run of 8 steps."""
        raise NotImplementedError

    def wakes(self, now: Now) -> bool:
        """Whether it is true through a part that names the current event.

        At the end of a run of 8 steps, `every(4) & at_end` is. `every(4)` only `holds` there.
        """
        return now.event in self.named_events and self.holds(now)

    def next_check(self, step: int) -> int | None:
        """A later step such that the trigger fires at none before it. None: it never fires."""
        return step + 1

    def validate(self, state: State) -> None:
        """Raise if it cannot work in the run that starts with this state."""

    def atoms(self) -> Iterator[Trigger]:
        """The single triggers that it is made of."""
        yield self

    def atoms_with_memory(self) -> list[TriggerWithMemory]:
        return [atom for atom in self.atoms() if isinstance(atom, TriggerWithMemory)]

    def __call__(self, *hooks: Hook) -> Hook:
        group = HookGroup(self, _flattened(hooks))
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

    def __repr__(self) -> str:
        return self.text


def _check_is_trigger(value: object) -> None:
    if not isinstance(value, Trigger):
        raise TypeError(
            f"a trigger combines only with a trigger, got {describe(value)}; write on(schedule) "
            "for a schedule, when(predicate) for a function, and (a | b)(hook) to gate a hook"
        )


@attrs.frozen(repr=False, slots=False)
class Negation(Trigger):
    """`~part`."""

    part: Trigger

    def holds(self, now: Now) -> bool:
        return not self.part.holds(now)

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
    def merged_parts(self) -> list[Trigger]:
        """The parts, with `at(1) | at(5) | ...` merged into one `at`, which is one look-up."""
        by_kind = groupby(_is_list_of_steps, self.parts)
        if True not in by_kind:
            return list(self.parts)
        steps = At(step for part in by_kind[True] for step in part.schedule.members)
        return [OnSchedule(steps), *by_kind.get(False, ())]

    def holds(self, now: Now) -> bool:
        return any(part.holds(now) for part in self.merged_parts)

    def wakes(self, now: Now) -> bool:
        return any(part.wakes(now) for part in self.merged_parts)

    def next_check(self, step: int) -> int | None:
        return schedules.earliest(part.next_check(step) for part in self.merged_parts)

    def __repr__(self) -> str:
        return " | ".join(repr(part) for part in self.parts)


def _is_list_of_steps(trigger: Trigger) -> bool:
    if type(trigger) is not OnSchedule or trigger.named_events:
        return False
    return type(trigger.schedule) is At and isinstance(trigger.schedule.members, tuple)


@attrs.frozen(repr=False, slots=False)
class AllOf(Junction):
    """`a & b`."""

    def holds(self, now: Now) -> bool:
        return all(part.holds(now) for part in self.parts)

    def wakes(self, now: Now) -> bool:
        waking = next((part for part in self.parts if part.wakes(now)), None)
        if waking is None:
            return False
        return all(part.holds(now) for part in self.parts if part is not waking)

    def next_check(self, step: int) -> int | None:
        return schedules.latest(part.next_check(step) for part in self.parts)

    def __repr__(self) -> str:
        return " & ".join(_bracketed(part, AnyOf) for part in self.parts)


def all_of(triggers: tuple[Trigger, ...]) -> Trigger:
    """The triggers above a hook, as one. With none, it holds at every step and prints as ""."""
    if len(triggers) == 1:
        return triggers[0]
    named_events = NO_EVENT
    for trigger in triggers:
        named_events |= trigger.named_events
    return AllOf(triggers, named_events=named_events)


def _bracketed(trigger: Trigger, *kinds: type) -> str:
    """The trigger's repr, in brackets if it is of one of these kinds."""
    return f"({trigger!r})" if isinstance(trigger, kinds) else repr(trigger)


# Triggers that go by the step, or by a `count`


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
    return _on(schedule, "on", describe(schedule), of)


def _on(schedule: Schedule, name: str, argument: object, of: str | None, **events: Any) -> Trigger:
    if of is None:
        return OnSchedule(schedule, text=f"{name}({argument})", **events)
    text = f"{name}({argument}, of={of!r})"
    return CountPasses(arguments.text("of", of), schedule, text=text, **events)


@attrs.frozen(repr=False, slots=False)
class OnSchedule(Trigger):
    """The step is in a schedule."""

    schedule: Schedule

    def holds(self, now: Now) -> bool:
        if now.step == 0:  # No schedule holds 0, so `at(0)` names the start as an event.
            return now.event in self.named_events
        return now.step in self.schedule

    def next_check(self, step: int) -> int | None:
        return self.schedule.next_check(step)


@attrs.frozen(repr=False, slots=False)
class OnCount(Trigger):
    """A trigger that goes by the total of the `count` that is named `of`, and not by the step."""

    of: str


@attrs.frozen(repr=False, slots=False)
class CountPasses(OnCount):
    """This step took the total to or past a member of a schedule."""

    schedule: Schedule

    def holds(self, now: Now) -> bool:
        before, after = count_totals(now.state, self.of)
        if now.step == 0:
            return now.event in self.named_events
        try:
            return any(schedules.members(self.schedule, before, after, schedules.MAX_CHECKS))
        except TooIrregular:
            raise ValueError(
                f"{self!r} may ask its schedule about at most {schedules.MAX_CHECKS:,} values "
                f"in one step, and the count rose by {after - before:,}; give it a next_check"
            ) from None


def every(n: SupportsInt, *, of: str | None = None) -> Trigger:
    """Fire after steps n, 2n, 3n, ... of the run. No epoch or resume shifts them.

    Args:
        n: The period.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more multiples of n. With
            `"run"`, n is a fraction of the run.

    Examples:
        >>> fired(every(4), steps=10), fired(every(0.25, of="run"), steps=10)
        ([4, 8], [3, 5, 8, 10])
    """
    if of == "run":
        fraction = _fraction("n", n)
        arguments.positive("n", float(fraction))
        return OnFraction("every", (fraction,), "run", text=f"every({n}, of='run')")
    schedule = Every(n)
    return _on(schedule, "every", schedule.n, of)


def at(steps: Steps, *, of: str | None = None) -> Trigger:
    """Fire after these steps.

    Args:
        steps: One step, a `range`, or any iterable of at most 1,000,000. Step 0 is before the first
            step of a fresh run.
        of: The name of a `count`, to go by its total and not by the step. It then fires once at
            each step where the total reaches or passes one or more of them. With `"run"`, they are
            fractions of the run, as for `every`.

    Examples:
        >>> fired(at([3, 0]), steps=10)
        [0, 3]
    """
    if of == "run":
        values = schedules.listed(steps)
        fractions = tuple(_fraction("each of steps", value) for value in values)
        text = f"at({describe(values[0] if len(values) == 1 else values)}, of='run')"
        named_events = Event.FRESH_START if 0 in fractions else NO_EVENT
        return OnFraction("at", fractions, "run", text=text, named_events=named_events)

    ordered = schedules.ordered_steps(steps, minimum=0)
    text = schedules.format_steps(ordered)
    if not ordered or ordered[0] > 0:
        return _on(At(ordered), "at", text, of)
    # A schedule cannot hold step 0, which is the event of a fresh start.
    later = ordered[1:]
    possible = EVERY_EVENT if later else Event.FRESH_START
    return _on(At(later), "at", text, of, possible_events=possible, named_events=Event.FRESH_START)


def between(
    first: SupportsInt, last: SupportsInt | None = None, *, of: str | None = None
) -> Trigger:
    """Fire after each step in a range.

    Args:
        first: The first step.
        last: The last step, which is included. By default there is none.
        of: The name of a `count`, to fire while its total is in the range. With `"run"`, both
            ends are fractions of the run, as for `every`.

    Examples:
        >>> fired(between(3, 5), steps=10)
        [3, 4, 5]
    """
    if of is None:
        schedule = Between(first, last)
        return OnSchedule(schedule, text=repr(schedule).lower())
    ends = first if last is None else f"{first}, {last}"
    text = f"between({ends}, of={of!r})"
    if of != "run":
        low = arguments.integer("first", first, minimum=0)
        high = math.inf if last is None else arguments.integer("last", last, minimum=low)
        return CountWithin(arguments.text("of", of), low, high, text=text)
    fractions = (_fraction("first", first), _fraction("last", 1 if last is None else last))
    if fractions[0] > fractions[1]:
        raise ValueError(f"last must be at least first, got {text}")
    return OnFraction("between", fractions, "run", text=text)


@attrs.frozen(repr=False, slots=False)
class CountWithin(OnCount):
    """The total is in a range."""

    first: int
    last: float  # Infinite where there is no end.

    def holds(self, now: Now) -> bool:
        _, total = count_totals(now.state, self.of)
        return self.first <= total <= self.last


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
    k = arguments.integer("k", k)
    return OnceReached(At(k), k, text=f"once_reached({k})", named_events=Event.BEFORE_LOAD)


@attrs.frozen(repr=False, slots=False)
class OnceReached(OnSchedule):
    k: int


# Triggers that go by the epoch, or by a fraction of the run


def every_epoch(n: SupportsInt = 1) -> Trigger:
    """Fire at the step that took the last batch of an epoch.

    On data with no length, it fetches one batch ahead to know that.

    Args:
        n: Only for every n-th epoch. A share such as 0.5 fires at each step that reaches or passes
            a multiple of it, and needs data with a length.

    Examples:
        >>> fired(every_epoch(), steps=10, batches=5), fired(every_epoch(0.5), steps=10, batches=5)
        ([5, 10], [3, 5, 8, 10])
    """
    event = Event.LATE_EPOCH_END
    number = arguments.as_scalar(n)
    is_fraction = isinstance(n, Fraction) or (number is not None and number % 1 > 0)
    if is_fraction:
        fraction = _fraction("n", n, most=math.inf)
        arguments.positive("n", float(fraction))
        text = f"every_epoch({n})"
        return OnFraction("every", (fraction,), "epoch", text=text, named_events=event)
    epochs = arguments.integer("n", n)
    text = "every_epoch()" if epochs == 1 else f"every_epoch({epochs})"
    return EveryEpoch(epochs, text=text, named_events=event)


@attrs.frozen(repr=False, slots=False)
class EveryEpoch(Trigger):
    n: int

    def holds(self, now: Now) -> bool:
        epoch_has_ended = now.state.epoch > 0 and now.state.epoch_step == 0
        return epoch_has_ended and now.state.epoch % self.n == 0


@attrs.frozen(repr=False, slots=False)
class OnFraction(Trigger):
    """The step reaches or passes a fraction of the run or of an epoch.

    In a run of 10 steps, `every(0.25, of="run")` fires at 3, 5, 8 and 10. The arithmetic is exact,
    so that a float's rounding never moves a step.
    """

    kind: Literal["every", "at", "between"]
    fractions: tuple[Fraction, ...]
    of: Literal["run", "epoch"]

    def holds(self, now: Now) -> bool:
        if now.step == 0:
            return now.event in self.named_events
        before, after = self._progress(replace(now.state, {"step": now.step}))
        if self.kind == "every":
            (period,) = self.fractions
            return after // period > before // period
        if self.kind == "at":
            return any(before < fraction <= after for fraction in self.fractions)
        first, last = self.fractions
        return after >= first and before < last

    def validate(self, state: State) -> None:
        self._progress(state)

    def _progress(self, state: State) -> tuple[Fraction, Fraction]:
        """How far the run was before the last step and after it, in runs or in epochs."""
        if self.of == "run":
            if state.max_steps is None and not state.max_counts:
                raise ValueError(
                    f"{self!r} needs the run's length; pass max_steps or max_counts, or data that "
                    "has a len()"
                )
            return exact_progress(state, before_step=True), exact_progress(state)
        length = state.steps_per_epoch
        if not length:
            raise ValueError(
                f"{self!r} needs an epoch's length; pass data that has a len(), or use every(n)"
            )
        steps = state.epoch * length + state.epoch_step
        return Fraction(steps - 1, length), Fraction(steps, length)


def _fraction(name: str, value: Any, most: float = 1) -> Fraction:
    """The fraction that the user meant: 0.1 is a tenth, and `1 / 3` is a third."""
    label = f"{name}, as a fraction,"
    if isinstance(value, Fraction):
        arguments.number(label, float(value), 0, most)
        return value
    number = arguments.number(label, value, 0, most)
    is_float32_or_less = getattr(value, "itemsize", 8) < 8
    if is_float32_or_less:
        return Fraction(f"{number:.6g}")
    simple = Fraction(number).limit_denominator(10**6)
    if math.isclose(simple, number, rel_tol=1e-14):
        return simple
    return Fraction(repr(number))


# Triggers that go by the state, the clock, the start and the end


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
    return When(predicate, text=f"when({describe(predicate)})")


@attrs.frozen(repr=False, slots=False)
class When(Trigger):
    predicate: Predicate

    def holds(self, now: Now) -> bool:
        return any(now.ask_ranks(lambda: self.predicate(now.state, now.step)))


@attrs.frozen(repr=False, slots=False)
class TriggerWithMemory(Trigger):
    """A trigger that keeps something in `state.memory`, and reads it as `now.memory(self)`.

    One that `observes` is shown every step, and remembers what it likes. Any other is a timer: the
    run notes `timing.elapsed` for it whenever its hooks have finished, whichever part has fired.
    """

    observes: ClassVar[bool] = False

    def memory_key(self, first_hook: str) -> str:
        """Its key in `state.memory`, given the name of the first hook that it gates."""
        raise NotImplementedError

    def observed(self, memory: Any, state: State) -> Any:
        """Its memory after it has seen this state."""
        raise NotImplementedError


def every_seconds(s: float) -> Trigger:
    """Fire when so much time has passed since the hooks beneath it last finished.

    Args:
        s: Seconds of `timing.elapsed`, which goes on across resumes. Rank 0's clock decides.

    Examples:
        >>> fired(every_seconds(3600), steps=10)
        []
    """
    seconds = arguments.positive("s", s)
    return EverySeconds(seconds, text=f"every_seconds({seconds:.12g})")


@attrs.frozen(repr=False, slots=False)
class EverySeconds(TriggerWithMemory):
    seconds: float

    def memory_key(self, first_hook: str) -> str:
        return f"every_seconds:{first_hook}"

    def holds(self, now: Now) -> bool:
        waited = now.state.timing.elapsed - (now.memory(self) or 0.0)
        return now.poll(self, lambda: waited >= self.seconds)


@attrs.frozen(repr=False, slots=False)
class AtEvent(Trigger):
    def holds(self, now: Now) -> bool:
        return now.event in self.named_events

    def next_check(self, step: int) -> None:
        return None


at_start: Trigger = AtEvent(text="at_start", possible_events=START, named_events=START)
"""Fires when a run begins, fresh or resumed."""

at_end: Trigger = AtEvent(text="at_end", possible_events=Event.END, named_events=Event.END)
"""Fires when a run has ended, but not on a pause or an error."""
