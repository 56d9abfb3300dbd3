"""The tree of hooks as one run executes it, and the one walk over that tree.

Hooks and triggers are immutable, and one value may serve many runs. So each run builds nodes from
them, which hold what changes:

    chain(a, every(100)(b, c))      Gate
                                      Leaf a
                                      Gate every(100), due at step 100
                                        Leaf b
                                        Leaf c

The run makes one `Pass` over the nodes at each `Event`. A hook runs if it is *awake* and all the
triggers above it hold. After a step, every hook is awake. At any other event, a trigger above it
must wake it by naming that event, as `at_end` does. In a run of 10 steps:

    every(4)(hook)                runs at 4, 8
    (every(4) | at_end)(hook)     runs at 4, 8, 10
    at_end(when(good)(hook))      runs at 10, if `good` is true then
    when(good)(hook)              is not checked at the start or the end

A hook runs at most once for each step, so over 8 steps the second line gives 4, 8.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs

from fnhooks.engine import arguments, ranks
from fnhooks.engine.clock import Polls
from fnhooks.engine.messages import add_note, describe, noting, scrubbed
from fnhooks.engine.spec import FactoryCall, bound_to, spec_of
from fnhooks.state import Hook, State, Stop, Timing, replace, with_run_token

if TYPE_CHECKING:
    from fnhooks.combinators import Trigger, TriggerWithMemory
    from fnhooks.engine.scope import Scope

Node: TypeAlias = "Gate | Leaf"

# The scope of each run that the running code may belong to, in the order of their opening.
# Between the steps of `with running(...) as a, running(...) as b`, these are two. Within a
# hook of `a`, there is only that of `a`.
open_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("fnhooks.open_scopes", default=())

_FIELDS_OF_THE_LOOP = ("step", "max_steps", "max_counts", "epoch", "epoch_step", "steps_per_epoch")


class Event(enum.Flag):
    """A point at which hooks can run, or a set of them joined with `|`."""

    STEP = enum.auto()
    FRESH_START = enum.auto()  # The start of a run that has not trained.
    RESUMED_START = enum.auto()  # The start of any other run.
    BEFORE_LOAD = enum.auto()  # On a resume, before the weights are loaded; for `once_reached`.
    END = enum.auto()
    LATE_EPOCH_END = enum.auto()  # One that shows only at the next fetch; for `every_epoch`.


NO_EVENT = Event(0)
EVERY_EVENT = ~NO_EVENT
START = Event.FRESH_START | Event.RESUMED_START
STEP = Event.STEP  # Looking up a member of an enum is slow.


class Place(NamedTuple):
    """Where in the tree a node stands."""

    triggers: tuple[Trigger, ...] = ()  # Those above it, outermost first.
    main_only: bool = False  # Whether it is inside `main_process`.
    is_wrapped: bool = False  # Whether a user's wrapper calls it.

    def is_skipped_on_this_rank(self) -> bool:
        return self.main_only and not ranks.is_main()


class Failure(NamedTuple):
    """An evaluation's error, which rises once the step's checkpoint is written."""

    error: Exception
    postponed: list[Leaf]  # The evaluation, and the hooks that were due after it.
    is_known_to_all: bool = True  # Under `main_process`, the other ranks learn of it later.

    def postpones(self, leaf: Leaf) -> bool:
        return leaf.spec.role != "saves" and (self.is_known_to_all or leaf.place.main_only)


@attrs.define
class Pass:
    """One pass over the tree. It carries the state from hook to hook."""

    state: State
    step: int
    event: Event
    elapsed: Callable[[Timing], float]  # Gives `timing.elapsed` as it would be counted now.
    polls: Polls = attrs.Factory(Polls)
    stop: Stop | None = None
    # Whether the ranks may differ on `stop`, and so must agree on it. All ranks set it alike.
    needs_agreement: bool = False
    # The hooks that have run, in order. A wrapper's pass over its hook adds to the same two lists.
    ran: list[Leaf] = attrs.Factory(list)
    # Each gate with a timer whose hooks have run, and the elapsed time at which they finished.
    timed: list[tuple[Gate, float]] = attrs.Factory(list)
    # Set if the run can still save its step after an evaluation has raised; see `Postponed`.
    on_failed_evaluation: Callable[[Pass, Leaf, Exception], None] | None = None
    failure: Failure | None = None

    def request_stop(self, stop: Stop) -> None:
        """The first request stands, except that an end replaces a pause."""
        if self.stop is None or (self.stop.paused and not stop.paused):
            self.stop = stop

    def may_have_split_the_ranks(self) -> bool:
        """Whether the user's code may have changed the state in this pass, on some ranks only."""
        return self.needs_agreement or any(leaf.is_users for leaf in self.ran)

    def agree(self) -> None:
        """Have all ranks stop if one of them would, and fail if rank 0's evaluation has."""
        poll_steps = self.polls.proposal(self.step, self.elapsed(self.state.timing))
        answers = ranks.gather((self.stop, self.failure is not None, poll_steps), "whether to stop")
        self.polls.steps = min(steps for _, _, steps in answers)
        self.stop = None
        for stop, has_failed, _ in answers:
            if stop:
                self.request_stop(stop)
            if has_failed and not self.failure:
                self.failure = Failure(RuntimeError("the evaluation has failed on rank 0"), [])

    def result(self) -> tuple[State, bool]:
        """The outcome of the pass as that of one hook."""
        if self.stop is None:
            return self.state, False
        return self.state.evolve(stop_reason=self.stop.reason, paused=self.stop.paused), True


class Leaf:
    """One hook at one place in the tree. A hook that stands in two places has two leaves."""

    due: float = 0  # It is due whenever its gate lets it run.

    def __init__(self, hook: Hook, place: Place) -> None:
        self.hook = hook
        self.place = place
        self.spec = spec_of(hook)
        self.name = describe(hook)
        self.is_users = not isinstance(self.spec.origin, FactoryCall)
        self.call: Hook = self.spec.call or hook  # Opening the run may replace or wrap it.
        self.together = self.spec.together and not place.main_only
        may_stop_one_rank = self.spec.stops and not self.together
        # After work on rank 0 alone the ranks agree too, so that the others wait for it in our
        # own process group, which has a long time-out.
        self.needs_agreement = may_stop_one_rank or place.main_only
        self.last_step = -1

    def nodes(self) -> Iterator[Node]:
        yield self

    def has_run_at_this_step(self, hook_pass: Pass) -> bool:
        """Whether it ran in an earlier pass. Within one pass, a wrapper may call it again."""
        return self.last_step == hook_pass.step and self not in hook_pass.ran

    def run(self, hook_pass: Pass, awake: bool) -> None:
        if not awake or (hook_pass.event is not STEP and self.has_run_at_this_step(hook_pass)):
            return
        if hook_pass.failure and hook_pass.failure.postpones(self):
            hook_pass.failure.postponed.append(self)
            return
        before = hook_pass.state
        self.last_step = hook_pass.step
        hook_pass.ran.append(self)
        if self.needs_agreement:
            hook_pass.needs_agreement = True
        try:
            result = self.call(before, hook_pass.step)
            is_pair = isinstance(result, tuple) and len(result) == 2
            if is_pair and result[0] is before and result[1] is False:
                return
            state, stop = checked_result(result, before, self.name)
        except BaseException as error:
            add_note(error, self.name, hook_pass.step)
            # A wrapper gets the error, since it may handle that itself.
            is_bare_evaluation = self.spec.role == "evaluates" and not self.place.is_wrapped
            if (
                is_bare_evaluation
                and hook_pass.on_failed_evaluation
                and isinstance(error, Exception)
            ):
                hook_pass.on_failed_evaluation(hook_pass, self, error)
                return
            raise
        if stop:
            reason = state.stop_reason or f"{self.name} asked to stop"
            hook_pass.request_stop(Stop(state.paused, scrubbed(reason)))
        if (state.stop_reason, state.paused) != (before.stop_reason, before.paused):
            # Only the pass keeps the request. Left in the state, a pause would turn a later hook's
            # `return state, True` into a pause too.
            state = replace(state, {"stop_reason": before.stop_reason, "paused": before.paused})
        hook_pass.state = state


class PollingLeaf(Leaf):
    """On several ranks, a hook that looks for a request from outside; see `Polls`."""

    slow_leaves: Sequence[Leaf] = ()  # After an evaluation or a save, it is time to look.

    def run(self, hook_pass: Pass, awake: bool) -> None:
        has_just_looked = hook_pass.step - self.last_step < hook_pass.polls.steps
        follows_slow_work = any(leaf.last_step >= self.last_step for leaf in self.slow_leaves)
        if hook_pass.event is not STEP or follows_slow_work or not has_just_looked:
            super().run(hook_pass, awake)


class Gate:
    """A trigger with the nodes that it gates. A chain has None for a trigger."""

    def __init__(self, trigger: Trigger | None, children: list[Node], place: Place) -> None:
        self.trigger = trigger
        self.children = children
        self.place = place
        self.due: float = 0  # No hook in it can run before this step. Each visit sets it.
        self.atoms = [] if trigger is None else list(trigger.atoms())

        # For each atom that remembers something, its key in `state.memory`. A run numbers them.
        remembering = [] if trigger is None else trigger.atoms_with_memory()
        self.keys = {atom: f"{atom!r} in {place.triggers}" for atom in remembering}
        self.timers = [atom for atom in self.keys if not atom.observes]
        # For each timer, the step at which the ranks have last asked it, and its answer.
        self.timer_answers: dict[TriggerWithMemory, tuple[int, bool]] = {}
        self.observers = [(self, atom) for atom in self.keys if atom.observes]
        # A trigger's memory must stay the same on all ranks, so they must all fire it together.
        shares_memory = bool(self.keys) and not place.main_only
        self.together: bool = shares_memory or any(child.together for child in children)

        self.observers_below: list[tuple[Gate, TriggerWithMemory]] = []
        self.events_named_below = NO_EVENT
        for child in children:
            if isinstance(child, Gate):
                self.observers_below += child.observers + child.observers_below
                self.events_named_below |= child.named_events
        own_events = NO_EVENT if trigger is None else trigger.named_events
        self.named_events: Event = self.events_named_below | own_events
        # An observer must see every step, and a wrapper may ask about any step.
        self.may_skip_steps = not (self.observers or self.observers_below or place.is_wrapped)

    def nodes(self) -> Iterator[Node]:
        """The gate itself and all that is in it, in the order in which they run."""
        yield self
        for child in self.children:
            yield from child.nodes()

    def leaves(self) -> list[Leaf]:
        return [node for node in self.nodes() if isinstance(node, Leaf)]

    def gates(self) -> list[Gate]:
        return [node for node in self.nodes() if isinstance(node, Gate)]

    def callers(self) -> list[Leaf]:
        """The leaf of each function that the run calls: the single hooks, and their wrappers."""
        nodes = [node.leaf if isinstance(node, Wrapper) else node for node in self.nodes()]
        return [node for node in nodes if isinstance(node, Leaf)]

    def run(self, hook_pass: Pass, awake: bool) -> None:
        """Run the children in order, if the trigger lets them."""
        is_step = hook_pass.event is STEP
        if self.trigger is not None:
            if self.observers and is_step:
                _observe(self.observers, hook_pass)
            is_open, awake = self._check(self.trigger, hook_pass, awake)
            if not is_open:
                if is_step:
                    _observe(self.observers_below, hook_pass)
                return

        hooks_before = len(hook_pass.ran)
        first_due = math.inf
        for child in self.children:
            if child.due <= hook_pass.step or not is_step:
                child.run(hook_pass, awake)
            if child.due < first_due:
                first_due = child.due
        if first_due > self.due and self.may_skip_steps:
            self.due = first_due

        if self.timers and _has_called_a_hook(hook_pass.ran[hooks_before:]):
            elapsed = hook_pass.elapsed(hook_pass.state.timing)
            hook_pass.state = self.with_timers_at(hook_pass.state, elapsed)
            hook_pass.timed.append((self, elapsed))

    def _check(self, trigger: Trigger, hook_pass: Pass, awake: bool) -> tuple[bool, bool]:
        """Whether to go on to the children, and whether they are awake then.

        After a step, it also notes when the trigger is next due.
        """
        now = Now(hook_pass.state, hook_pass.step, hook_pass.event, hook_pass, self)
        try:
            if not awake and trigger.wakes(now):
                return True, True
            is_asked = awake or hook_pass.event in self.events_named_below
            holds = is_asked and trigger.holds(now)
            if hook_pass.event is STEP and self.may_skip_steps:
                next_check = trigger.next_check(hook_pass.step)
                self.due = math.inf if next_check is None else next_check
        except BaseException as error:
            if hook_pass.failure:  # It has asked for a result of the evaluation that has failed.
                return False, awake
            add_note(error, repr(trigger), hook_pass.step)
            raise
        return holds, awake

    def with_timers_at(self, state: State, elapsed: float) -> State:
        """The state in which each `every_seconds` of the trigger counts from `elapsed`."""
        for atom in self.timers:
            if atom in self.timer_answers:
                self.timer_answers[atom] = (self.timer_answers[atom][0], False)
            state = state.remember(self.keys[atom], elapsed)
        return state


def _has_called_a_hook(leaves: list[Leaf]) -> bool:
    """A wrapper whose own hook was not due does not count, so it restarts no timer above it."""
    return not all(isinstance(leaf, _WrapperLeaf) and leaf.found_nothing_due for leaf in leaves)


def _observe(observers: list[tuple[Gate, TriggerWithMemory]], hook_pass: Pass) -> None:
    """Show the state to the triggers that must see every step, as `on_spike` must."""
    for gate, atom in observers:
        if gate.place.is_skipped_on_this_rank():
            continue
        observed = ranks.alone()(atom.observed) if gate.place.main_only else atom.observed
        before = hook_pass.state.memory.get(gate.keys[atom])
        with noting(atom, hook_pass.step):
            after = observed(before, hook_pass.state)
        if after is not before:
            hook_pass.state = hook_pass.state.remember(gate.keys[atom], after)


class Now(NamedTuple):
    """What a trigger is asked about."""

    state: State
    step: int
    event: Event
    hook_pass: Pass
    gate: Gate

    def memory(self, atom: TriggerWithMemory) -> Any:
        """What the trigger remembers, or None."""
        return self.state.memory.get(self.gate.keys[atom])

    def ask_ranks(self, question: Callable[[], object]) -> list[bool]:
        """The answers to a question on which ranks may differ.

        Where the gated hooks must run on all ranks together, these are all ranks' answers.
        Otherwise each rank goes by its own, which saves an exchange.
        """
        answer = not self.gate.place.is_skipped_on_this_rank() and bool(question())
        if self.gate.together:
            return ranks.gather(answer, "a trigger")
        self.hook_pass.needs_agreement = True
        return [answer]

    def poll(self, timer: TriggerWithMemory, question: Callable[[], object]) -> bool:
        """Rank 0's answer to a question of time. Between two polls, the last answer stands."""
        last_step, answer = self.gate.timer_answers.get(timer, (-math.inf, False))
        has_just_asked = 0 < self.step - last_step < self.hook_pass.polls.steps
        if self.event is not STEP or not has_just_asked:
            answer = self.ask_ranks(question)[0]
            self.hook_pass.needs_agreement = True  # That says when to ask again.
            self.gate.timer_answers[timer] = (self.step, answer)
        return answer


class _WrapperLeaf(Leaf):
    found_nothing_due = False  # Whether its latest call asked for its hook, and none ran.


class Wrapper(Gate):
    """A user's function that names a hook with `functools.wraps(hook)`.

    The run opens that hook and builds its nodes as if it stood there bare. While the wrapper is
    being called, `hook(state, step)` runs those nodes. So a wrapper that only passes the call on
    changes nothing.
    """

    def __init__(self, wrapper: Hook, wrapped: Hook, inner: Node, place: Place) -> None:
        super().__init__(None, [inner], place)
        self.may_skip_steps = False  # Like any plain function, it is called at every step.
        self.wrapped = wrapped
        self.leaf = _WrapperLeaf(wrapper, place)
        self.leaf.name = f"the wrapper of {self.leaf.name}"
        self.together |= self.leaf.together

    def run(self, hook_pass: Pass, awake: bool) -> None:
        if hook_pass.event is not STEP:
            if not awake and hook_pass.event not in self.named_events:
                return
            # It may have skipped its hook on some ranks, so only those may get past the return.
            hook_pass.needs_agreement |= self.leaf.needs_agreement
            if all(leaf.has_run_at_this_step(hook_pass) for leaf in self.callers()):
                return
            self.leaf.last_step = -1
        world = ranks.world()  # Under `main_process`, the wrapper runs without the others.

        def call_hook(state: State, step: int) -> tuple[State, bool]:
            inner = attrs.evolve(hook_pass, state=state, step=step, stop=None)
            with bound_to(None, None), ranks.use_world(world):
                Gate.run(self, inner, awake)
            self.leaf.found_nothing_due = inner.ran[-1] is self.leaf
            hook_pass.needs_agreement |= inner.needs_agreement
            return inner.result()

        self.leaf.found_nothing_due = False
        with bound_to(self.wrapped, call_hook):
            self.leaf.run(hook_pass, awake=True)


# What hooks and callbacks may return.


def checked_result(result: Any, before: State, name: str) -> tuple[State, bool]:
    """The `(state, stop)` that the hook `name` has returned for the state `before`."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    # A stop such as `loss < 0.1` is a tensor or a NumPy bool.
    stop = arguments.as_scalar(result[1]) if is_pair else None
    if not (isinstance(stop, bool) and isinstance(result[0], State)):
        raise TypeError(
            f"the hook {name} returned {describe(result)} at step {before.step}, but a hook must "
            "return (state, stop): a State and a bool. Wrap an observer in tap(fn), "
            "and a test in stop_if(predicate)"
        )
    if result[0].paused and not before.paused and not stop:
        raise ValueError(
            f"{name} returned state.pause(...) with False, which would not pause the run; write "
            "`return state.pause(reason), True`"
        )
    return checked_state(result[0], before, name), stop


def checked_state(state: Any, before: State, name: str) -> State:
    """The state that a hook or a callback has made of the state `before`."""
    if not isinstance(state, State):
        raise TypeError(f"a callback of {name} must return a State or None, got {describe(state)}")
    for field in _FIELDS_OF_THE_LOOP:
        if getattr(state, field) != getattr(before, field):
            raise ValueError(
                f"{name} changed state.{field} from {getattr(before, field)} to "
                f"{getattr(state, field)}, but only the loop counts steps and epochs. To end the "
                "run, return (state, True); to make it longer, give fit another limit"
            )
    return with_run_token(state, before._run_token)
