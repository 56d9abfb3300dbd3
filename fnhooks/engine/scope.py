"""Hooks that need more than a call after each step: a file to close, or work after the chain.

`managed` makes such a hook of a generator function. The run opens it with a `Scope`, through which
it registers callbacks. `checkpoint` and `log` are built this way.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import attrs

from fnhooks.combinators import Trigger, all_of, declare
from fnhooks.engine import alarm, arguments, ranks
from fnhooks.engine.kinds import are_equal
from fnhooks.engine.messages import add_note, describe, logger, warn
from fnhooks.engine.spec import HookSpec, identity, spec_of
from fnhooks.engine.tree import Event, checked_result, checked_state, open_scopes
from fnhooks.state import Hook, State, Stop

if TYPE_CHECKING:
    from fnhooks.loop import Run

T = TypeVar("T")
Effect: TypeAlias = Callable[[State], State | None]
StepCallback: TypeAlias = Callable[[State, Mapping[str, Any]], State | None]
Wrap: TypeAlias = Callable[[str, Callable[..., Any]], Callable[..., Any]]


def managed(
    open: Callable[[Scope], Iterator[Hook] | contextlib.AbstractContextManager[Hook]],
    *,
    key: str | None = None,
    together: bool = False,
) -> Hook:
    """Make a hook that owns a resource, such as a file, for as long as a run lasts.

    Args:
        open: A generator function of a `Scope`, or a function that returns a context manager. It
            is opened once for each run, before the checkpoint is loaded, and yields any hook,
            built-in and combined ones included. An error in the run is raised at the `yield`.
        key: The memory key that the hook uses; see `declare`.
        together: Whether all ranks must run it at the same steps; see `declare`.

    Examples:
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
    return declare(HookSpec(open, open=open), key=key, together=together)


class Scope:
    """A managed hook's view of its run. A callback takes the state, and may return a new one.

    Examples:
        >>> @fh.managed
        ... def report(scope):
        ...     scope.on_stop(lambda state: print(state.stop_reason))
        ...     yield fh.tap(lambda state, step: scope.defer(lambda state: print(state.metrics)))
        >>> later = lambda state, step: (state.record({"late": step}), False)
        >>> _ = fh.fit(fh.State(), "ab", lambda s, b: None, fh.chain(fh.at(1)(report), later))
        {'late': 1}
        reached max_epochs=1
    """

    def __init__(self, run: Run, hook: Hook | None = None, main_only: bool = False) -> None:
        self._run = run
        self._hook = hook  # None in the scope that `current()` gives.
        self._main_only = main_only

    @staticmethod
    def current() -> Scope | None:
        """The scope of the run that is open on this thread, for a step or a plain hook.

        In your own loop over several runs, outside their hooks, it is that of the last one opened.
        """
        scopes = open_scopes.get()
        return scopes[-1] if scopes else None

    def shared(self, kind: type[T]) -> T:
        """The one object of the class `kind` that all hooks of this run get. It is not saved.

        The first to ask makes it, as `kind()`.
        """
        if kind not in self._run.shared:
            self._run.shared[kind] = kind()
        found: T = self._run.shared[kind]
        return found

    @property
    def state(self) -> State:
        """The state outside the chain. While closing, set it to change what the run returns."""
        return self._run.state

    @state.setter
    def state(self, state: State) -> None:
        self._run.state = state

    @property
    def run_id(self) -> str:
        """Names this run, from `on_start` on. A resume keeps it, but a branch gets its own."""
        return self._run.bookmark.run_id

    @property
    def resume(self) -> Any:
        """The `Path` or URL that was given as `resume=`, or None.

        Of a list, it is the first entry that has a checkpoint, and from `on_start` on the one that
        was loaded from.
        """
        return self._run.origin.resume

    @property
    def resumed_from(self) -> Any:
        """The `Path` or URL of the checkpoint that was loaded, or None, from `on_start` on."""
        return self._run.origin.file

    @property
    def first_step(self) -> int:
        """The step at which this call began, from `on_start` on."""
        return self._run.origin.step

    @property
    def training(self) -> bool:
        """Whether the user's step is under way, and not a hook or a fetch."""
        return self._run.is_training

    @property
    def notes(self) -> dict[str, Any]:
        """A dict for plain data about things outside the state, such as a file's length.

        Rank 0's is saved in checkpoints, and is back from `on_start` on.
        """
        return self._run.notes

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, or the only process."""
        return ranks.is_main()

    @property
    def triggers(self) -> list[Trigger]:
        """For each place where this hook stands, the triggers above it, joined with `&`.

        In `Scope.current()`, they are those of the hook that is running.
        """
        hook = self._hook
        hook_pass = self._run.hook_pass
        if hook is None and hook_pass and hook_pass.ran:
            hook = hook_pass.ran[-1].hook
        return [all_of(place.triggers) for place in self._run.places.get(identity(hook), [])]

    @property
    def under_at_end(self) -> bool:
        """Whether `at_end` is among the triggers above this hook."""
        if self._hook is None:
            return False
        return any(Event.END in trigger.named_events for trigger in self.triggers)

    def clock(self) -> float:
        """A reading of the run's clock, in seconds."""
        return self._run.clock.read()

    def set_clock(self, read: Callable[[], float]) -> None:
        """While opening, give the run another clock to `read`, as `clock=` does."""
        arguments.function("read", read, "")
        self._run.clock.read = read

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Leave the time of a `with` block out of `timing.elapsed`, with `watchdog` off.

        Other ranks wait for the block as for a slow hook, if they next meet this rank in one of
        fnhooks's exchanges, such as `gather`. A backward pass keeps the training group's time-out.
        A hook needs this block round a single call that holds the GIL for longer than that.
        """
        with self._run.clock.stopped(), alarm.armed(None), ranks.slow_work():
            yield

    def claim(self, key: str, owner: object = None) -> None:
        """Refuse to start if another hook, or an unequal `owner`, has this `key`."""
        hook = self._hook or "the run"
        self._run.claims.claim(key, hook if owner is None else owner, hook)

    def claim_numbered(self, key: str, description: str | None = None) -> str:
        """The first of `key`, `key#2`, ... that no other hook has.

        With a `description` of the hook, its memory and notes follow it if its number changes.
        """
        return self._run.claims.claim_numbered(key, description)

    def keep(self, name: str, stateful: Any) -> None:
        """While opening, add `stateful` to `state.extras` under a free `name`, to be saved."""
        run = self._run
        run.claims.claim(f"extras[{name!r}]", id(stateful), stateful)
        extras = run.state.extras
        kept_earlier = run.bookmark.hook_extras  # By the hooks of an earlier call of `fit`.
        if name not in extras:
            run.bookmark = run.bookmark._replace(hook_extras=(*kept_earlier, name))
        elif name not in kept_earlier and extras[name] is not stateful:
            raise ValueError(
                f"a hook saves {describe(stateful)} as extras[{name!r}], but the state has "
                f"{describe(extras[name])} under that name; rename one of them"
            )
        run.state = run.state.evolve(extras={**extras, name: stateful})
        for callback in run.callbacks.on_new_extra:
            callback(name, stateful)

    def on_start(self, callback: Effect) -> None:
        """Call `callback(state)` after the checkpoint is loaded; its `stop_reason` is still set."""
        self._run.callbacks.on_start.append(self._guarded(callback, checked_state))

    def on_step(self, callback: StepCallback, *, once: bool = False) -> None:
        """Call `callback(state, the step's metrics)` before the chain, whatever the trigger.

        With `once`, only at the next step.
        """
        self._run.callbacks.on_step.append((self._guarded(callback, checked_state), once))

    def on_stop(self, callback: Effect) -> None:
        """Call `callback(state)` at an end or a pause, before deferred effects and `at_end`."""
        self._run.callbacks.on_stop.append(self._guarded(callback, checked_state))

    def on_snapshot(self, callback: Effect) -> None:
        """Call `callback(state)` before each snapshot, to remember what is too costly each step."""
        self._run.callbacks.on_snapshot.append(self._guarded(callback, checked_state))

    def on_data_error(self, hook: Hook) -> None:
        """Ask `hook` when a loader's workers fail. If it stops, the run stops at its last step."""
        self._run.callbacks.on_data_error.append(self._guarded(hook, checked_result))

    def pending_stop(self) -> Stop | None:
        """Ask the hooks of `on_data_error` now. Returns `(paused, reason)` if one would stop."""
        for hook in self._run.callbacks.on_data_error:
            state, stop = hook(self.state, self.state.step)
            if stop:
                return Stop(state.paused, state.stop_reason or "the data failed")
        return None

    def defer(self, effect: Effect, *, last: bool = False) -> None:
        """Call `effect(state)` once, after the whole chain; with `last`, after other effects."""
        callbacks = self._run.callbacks
        key = effect if inspect.isroutine(effect) else id(effect)  # It may have no hash.
        if key in callbacks.deferred or key in callbacks.deferred_last:
            return
        queue = callbacks.deferred_last if arguments.flag("last", last) else callbacks.deferred
        queue[key] = self._guarded(effect, checked_state)

    def close_last(self, resource: contextlib.AbstractContextManager[object]) -> None:
        """Enter `resource` now, and leave it when all else is closed and the ranks have met."""
        resource.__enter__()
        self._run.callbacks.last_exits.append(resource.__exit__)

    def wrap_hooks(self, wrap: Wrap, *, callbacks: bool = False) -> None:
        """Call `wrap(name, hook)` in place of each hook of the run; also of their `callbacks`."""
        if arguments.flag("callbacks", callbacks):
            self._run.callbacks.callback_wrappers.append(wrap)
        self._run.callbacks.hook_wrappers.append(wrap)

    def snapshot(self, *, trial: bool = False) -> dict[str, Any]:
        """What a checkpoint of this moment holds. All ranks must call it.

        A `trial` is not going to be saved, and calls no `on_snapshot` callback.
        """
        if not trial:
            self._run.apply(self._run.callbacks.on_snapshot)
        return self._run.resumption.snapshot()

    @functools.cached_property
    def _name(self) -> str:
        return describe(self._hook or "the run")

    def _guarded(
        self, function: Callable[..., Any], check_result: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """`function` as the run calls it: its errors name this hook, and its result is checked."""
        arguments.function("callback", function, "state", exact=False)
        run = self._run
        name = self._name
        if self._main_only:
            function = ranks.alone()(function)

        def guarded(*args: Any) -> Any:
            call = function
            if self._hook is not None:
                for wrap in run.callbacks.callback_wrappers:
                    call = wrap(name, call)
            try:
                result = call(*args)
                if result is None or check_result is None:
                    return result
                return check_result(result, args[0], name)
            except BaseException as error:
                add_note(error, name, run.state.step)
                raise

        return guarded

    def _open(self) -> Hook:
        """Open this scope's managed hook until the run closes, and return what it yields."""
        open_hook = spec_of(self._hook).open
        assert open_hook is not None
        if inspect.isgeneratorfunction(open_hook):
            open_hook = contextlib.contextmanager(open_hook)
        resource = self._guarded(open_hook)(self)
        if not isinstance(resource, contextlib.AbstractContextManager):
            raise TypeError(f"{self._name} must yield its hook, but returned {describe(resource)}")
        hook: Hook = self._guarded(resource.__enter__)()
        self._run.callbacks.exits.append(self._guarded(resource.__exit__))
        if not callable(hook):
            raise TypeError(f"{self._name} must yield a hook, got {describe(hook)}")
        return hook


@attrs.define
class Callbacks:
    """What the run calls beside the tree of hooks."""

    # Hooks add to these through the `Scope` method of the same name.
    on_start: list[Effect] = attrs.Factory(list)
    on_step: list[tuple[StepCallback, bool]] = attrs.Factory(list)  # Each with its `once`.
    on_stop: list[Effect] = attrs.Factory(list)
    on_snapshot: list[Effect] = attrs.Factory(list)
    on_data_error: list[Hook] = attrs.Factory(list)
    hook_wrappers: list[Wrap] = attrs.Factory(list)
    callback_wrappers: list[Wrap] = attrs.Factory(list)
    # From `Scope.defer`. The keys are the effects as they were given, so that each runs once.
    deferred: OrderedDict[Any, Effect] = attrs.Factory(OrderedDict)
    deferred_last: OrderedDict[Any, Effect] = attrs.Factory(OrderedDict)

    # A resume sets these.
    after_at_start: list[Callable[[], None]] = attrs.Factory(list)
    on_new_extra: list[Callable[[str, Any], None]] = attrs.Factory(list)

    # The `__exit__` methods to call, in reverse order. The last ones wait until all ranks have met.
    exits: list[Callable[..., object]] = attrs.Factory(list)
    last_exits: list[Callable[..., object]] = attrs.Factory(list)


class Claims:
    """The keys that a run's hooks have reserved, so that no two use one by accident."""

    def __init__(self) -> None:
        self.descriptions: dict[str, str] = {}  # See `claim_numbered`.
        self._owners: dict[str, tuple[object, object]] = {}  # By key: its owner, and the hook.
        self._numbers_used: Counter[str] = Counter()

    def claim(self, key: str, owner: object, hook: object) -> None:
        """Reserve a key for `owner`, or raise, naming `hook`, if an unequal owner has it."""
        first_owner, first_hook = self._owners.setdefault(key, (owner, hook))
        if first_owner is not owner and not are_equal(first_owner, owner):
            raise ValueError(
                f"{describe(first_hook)} and {describe(hook)} would both use {key!r}. Give one of "
                "them a name= of its own (or its own folder, file or key=), or join their triggers "
                "with |"
            )

    def claim_numbered(self, key: str, description: str | None = None) -> str:
        """Reserve the first free one of `key`, `key#2`, `key#3`, ...

        By the hook's `description`, a resume finds what it has stored under another number.
        """
        free = key
        while free in self._owners:
            self._numbers_used[key] += 1
            free = f"{key}#{self._numbers_used[key] + 1}"
        self._owners[free] = (object(), key)
        if description is not None:
            self.descriptions[free] = description
        return free


def training_scopes() -> list[Scope]:
    """The runs whose training step may be under way. Only a user's own loop can have several."""
    return [scope for scope in open_scopes.get() if scope.training]


def scope_of(state: State) -> Scope | None:
    """The open run that this state comes from, or else the current one."""
    scopes = open_scopes.get()
    for scope in scopes:
        if scope._run.token is state._run_token:
            return scope
    return Scope.current()


def will_save(scope: Scope) -> None:
    """While opening, have the run note from its start what a checkpoint needs."""
    scope._run.saves = True


def is_wrapped(scope: Scope) -> bool:
    """Whether a user's wrapper calls this scope's hook, and so may skip it."""
    return any(place.is_wrapped for place in scope._run.places[identity(scope._hook)])


def note_if_training(scope: Scope, error: BaseException) -> None:
    """Blame the error on the run's training step, if that is under way."""
    if scope.training:
        add_note(error, "the training step", scope.state.step + 1)


def call_within(scope: Scope, function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)` with this run as the only current one, though others may be open."""
    if open_scopes.get() == (scope,):
        return function(*args)
    token = open_scopes.set((scope,))
    try:
        with ranks.use_world(scope._run.world):
            return function(*args)
    finally:
        open_scopes.reset(token)


def shared(kind: type[T]) -> T:
    """`Scope.shared` of the run that is open on this thread. Outside a run, a new object."""
    scope = Scope.current()
    return kind() if scope is None else scope.shared(kind)


class BeforeKill(dict[object, Callable[[int], object]]):
    """What must be called, with the exit code, before the run lets a signal end the process."""


class _Told(set[object]):
    """The topics of the warnings that a run has given."""


def warn_once(topic: object, message: str) -> None:
    """Warn of a result that is wrong or lost, once a run for each topic."""
    told = shared(_Told)
    if topic not in told:
        told.add(topic)
        warn(message)


class Report:
    """Says what a run has done. `progress_bar` raises the level to one that needs no set-up."""

    level = logging.INFO

    def say(self, message: str) -> None:
        if ranks.is_main():
            logger.log(self.level, "fnhooks: %s", message)
