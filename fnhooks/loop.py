"""The training loop: `fit`, and `running` for people who keep a loop of their own.

Both use one `Run`, whose life is:

    open      the managed hooks open, and any checkpoint is loaded
    start     the `on_start` callbacks, and `at_start`
    steps     for each: a batch, the training step, the `on_step` callbacks, one pass over the
              hooks, and what those have deferred
    stop      the `on_stop` callbacks; and `at_end`, unless the run has only paused
    close     the resources, in reverse order, also after an error

The loop knows no built-in hook.
"""

from __future__ import annotations

import contextlib
import copy
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Self,
    SupportsFloat,
    SupportsInt,
    TypeAlias,
    overload,
)

import attrs
import torch

from fnhooks.combinators import chain
from fnhooks.data import loaders
from fnhooks.data.feed import BatchT, Data, EpochBoundary, Feed
from fnhooks.data.positions import Bookmark, new_run_id
from fnhooks.engine import arguments, opening, ranks
from fnhooks.engine.clock import Clock, Polls
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.messages import add_note, describe, logger, noting, scrub_error, scrubbed
from fnhooks.engine.scope import Callbacks, Claims, Effect, Scope, call_within, note_if_training
from fnhooks.engine.tree import STEP, Event, Gate, Node, Pass, Place, open_scopes
from fnhooks.state import (
    LOOP_WAS_LEFT,
    Hook,
    ModelT,
    OptimizerT,
    State,
    Stop,
    checked_budgets,
    count_total,
    frozen_metrics,
    recording,
    replace,
    with_run_token,
)
from fnhooks.training import emitting, optimizer_settings
from fnhooks.wrappers import parallel

if TYPE_CHECKING:
    from fnhooks.checkpoints.resume.resuming import Resumption

Resume: TypeAlias = arguments.PathLike | Sequence[arguments.PathLike] | None
StepResult: TypeAlias = Mapping[str, object] | SupportsFloat | None

_NO_HOOK = chain()
_NO_BATCH: Any = object()  # None may be a batch.


@overload
def fit(
    state: State[ModelT, OptimizerT],
    data: Data[BatchT],
    train_step: Callable[[State[ModelT, OptimizerT], BatchT], StepResult],
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
    max_counts: Mapping[str, SupportsInt] | None = None,
    accumulate: Literal[1] = 1,
    resume: Resume = None,
    reopen: bool = False,
    retune: bool = False,
    skip_by_index: bool = False,
    clock: Callable[[], float] | None = None,
) -> State[ModelT, OptimizerT]: ...


@overload
def fit(
    state: State[ModelT, OptimizerT],
    data: Data[Any],
    train_step: Callable[[State[ModelT, OptimizerT], Any], StepResult],
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
    max_counts: Mapping[str, SupportsInt] | None = None,
    accumulate: SupportsInt,
    resume: Resume = None,
    reopen: bool = False,
    retune: bool = False,
    skip_by_index: bool = False,
    clock: Callable[[], float] | None = None,
) -> State[ModelT, OptimizerT]: ...


def fit(
    state: State,
    data: Data[Any],
    train_step: Callable[[State, Any], Any],
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
    max_counts: Mapping[str, SupportsInt] | None = None,
    accumulate: SupportsInt = 1,
    resume: Resume = None,
    reopen: bool = False,
    retune: bool = False,
    skip_by_index: bool = False,
    clock: Callable[[], float] | None = None,
) -> State:
    """Call `train_step(state, batch)` and then `hook`, until a limit or a hook stops the run.

    Args:
        state: A new `State(model, optimizer)`, or one that a run returned, to go on from it.
        data: Any iterable of batches. It is passed over again for each epoch.
        train_step: Trains on one batch. It returns a mapping of metrics, a scalar (recorded as
            `loss`) or `None`. `backprop` makes the usual one.
        hook: What happens around the steps. Join several with `chain`.
        max_steps: The step at which the run ends, counted across resumes.
        max_epochs: The epoch at which it ends. With no limit at all, it makes one pass.
        max_counts: Budgets, such as `{"tokens": 10**9}`. The run ends at the step where the `count`
            of that name reaches its budget, over as many epochs as that takes.
        accumulate: With k above 1, each step gets a `Group` of k batches. An epoch's last group
            may be shorter.
        resume: A checkpoint file, or a folder to take the newest sound checkpoint from. A folder
            with none gives a fresh start, so pass the one that the run saves to from the first run
            on. Either may be a URL. Settings that the script has changed since the save win.
            In a list, the first entry with a checkpoint says which run this is, and the newest
            checkpoint of that run in any entry is used.
        reopen: Go on with a run that a hook has ended.
        retune: Count a scheduler that the checkpoint does not know from step 0. By default it
            begins at the resume.
        skip_by_index: On a resume, skip a loader's finished batches even if loading them has
            changed something in its dataset that no checkpoint holds, such as a cache.
        clock: Replaces `time.perf_counter`, for tests.

    Returns:
        The last state. Its `stop_reason` says why the run stopped.

    Examples:
        >>> state = fit(State(), [0.3, 0.2, 0.1], lambda state, batch: batch, max_steps=5)
        >>> state.step, state.epoch, state.metrics, state.stop_reason
        (5, 1, {'loss': 0.2}, 'reached max_steps=5')
    """
    arguments.function("train_step", train_step, "state, batch")
    _check_data(data, accumulate, skip_by_index)
    limits = Limits.checked(max_steps, max_epochs, max_counts)
    run = Run(
        state, hook, limits, Origin.checked(state, resume, reopen, retune), clock, in_fit=True
    )
    with run:
        call_within(run.scope, run.train, data, train_step, accumulate, skip_by_index)
    return run.state


def running(
    state: State[ModelT, OptimizerT],
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
    max_counts: Mapping[str, SupportsInt] | None = None,
    resume: Resume = None,
    reopen: bool = False,
    retune: bool = False,
    clock: Callable[[], float] | None = None,
) -> Run[ModelT, OptimizerT]:
    """`fit` for your own loop. Enter the `Run` that it returns, and call its `step`.

    One loop may have several runs open, which share only the global random generators. `backprop`
    finds its run from the state; what you `emit` elsewhere goes to the run that steps next.

    Args:
        state: As for `fit`.
        hook: As for `fit`.
        max_steps: As for `fit`.
        max_epochs: As for `fit`; it needs `run.batches`. The start then waits for that call, so
            that `at_start` sees the run's length.
        max_counts: As for `fit`.
        resume: As for `fit`.
        reopen: As for `fit`.
        retune: As for `fit`.
        clock: As for `fit`.

    Examples:
        >>> with running(State(), max_steps=3) as run:
        ...     while not run.stopped:
        ...         _ = run.step({"reward": run.state.step * 10})
        >>> run.state.metrics
        {'reward': 20}
    """
    limits = Limits.checked(max_steps, max_epochs, max_counts)
    origin = Origin.checked(state, resume, reopen, retune)
    return Run(state, hook, limits, origin, clock, in_fit=False)


def _check_data(data: Any, accumulate: SupportsInt, skip_by_index: bool) -> int:
    loaders.check_data("data", data)
    arguments.flag("skip_by_index", skip_by_index)
    return arguments.integer("accumulate", accumulate)


@attrs.frozen
class Limits:
    """How long a run may go on. A limit that was not given is infinite."""

    steps: float = math.inf
    epochs: float = math.inf
    counts: Mapping[str, int] = attrs.Factory(dict)  # The budgets, by the name of their `count`.

    @classmethod
    def checked(cls, max_steps: Any, max_epochs: Any, max_counts: Any) -> Self:
        def limit(name: str, value: Any) -> float:
            return math.inf if value is None else arguments.integer(name, value, minimum=0)

        budgets = checked_budgets({} if max_counts is None else max_counts)
        return cls(limit("max_steps", max_steps), limit("max_epochs", max_epochs), budgets)

    def reached(self, state: State) -> Stop | None:
        if state.step >= self.steps:
            return Stop(paused=False, reason=f"reached max_steps={self.steps}")
        if state.epoch >= self.epochs:
            return Stop(paused=False, reason=f"reached max_epochs={self.epochs}")
        for name in self.counts:
            if count_total(state, name) >= self.counts[name]:
                budget = {name: self.counts[name]}
                return Stop(paused=False, reason=f"reached max_counts={budget}")
        return None

    def have_ended(self, state: State) -> bool:
        """Whether it is a limit that has ended this state's run, and not a hook."""
        stop = self.reached(state)
        return stop is not None and stop.reason == state.stop_reason

    def with_lengths(self, state: State, feed: Feed | None) -> State:
        """The state with the run's limits and an epoch's length, as far as those are known."""
        last_step = self.steps
        steps_per_epoch = None
        if feed is not None:
            last_step = min(last_step, state.step + feed.steps_until(self.epochs))
            steps_per_epoch = feed.steps_per_epoch
        max_steps = None if last_step == math.inf else int(last_step)
        return state.evolve(
            max_steps=max_steps, max_counts=self.counts, steps_per_epoch=steps_per_epoch
        )


@attrs.define
class Origin:
    """Where a run comes from: what the call has asked for, and what a resume has found."""

    step: int  # At which this call began.
    sources: list[Any]  # The entries of `resume=`.
    reopen: bool
    retune: bool
    resume: Any = None  # The entry that was chosen.
    file: Any = None  # The checkpoint that was loaded.
    earlier_end: Stop | None = None  # How a hook ended the run of that checkpoint, if one did.

    @classmethod
    def checked(cls, state: State, resume: Resume, reopen: bool, retune: bool) -> Self:
        arguments.instance("state", state, State)
        sources = list(resume) if isinstance(resume, list | tuple) else [resume]
        if resume is None:
            sources = []
        elif not sources:
            raise ValueError(f"resume must list at least one folder or file, got {resume!r}")
        elif state.step > 0:
            raise ValueError(
                f"resume needs a state that has not trained, got one at step {state.step}; "
                "pass a new State, or leave resume out to go on from this one"
            )
        reopen = arguments.flag("reopen", reopen)
        return cls(state.step, sources, reopen, arguments.flag("retune", retune))


class Phase:
    """The values of `Run.phase`. As an `Enum`, they would take a fifth of an empty step."""

    NEW = "not yet entered"
    OPEN = "its hooks are open, and it waits for its data to start"
    FETCHING = "it is fetching a batch"
    TRAINING = "the user's step is under way"
    HOOKS = "its hooks are running, or one of them has raised"
    STOPPED = "it has ended or paused"
    FAILED = "it was closed without stopping"


class Run(Generic[ModelT, OptimizerT]):
    """What `running` returns: a context manager with `state`, `stopped`, `batches` and `step`.

    All else is internal. Hooks reach it through their `Scope`.

    Examples:
        >>> with running(State()) as run:
        ...     [run.step(batch) for batch in run.batches([0.3, 0.2])]
        [False, True]
    """

    def __init__(
        self,
        state: State[ModelT, OptimizerT],
        hook: Hook,
        limits: Limits,
        origin: Origin,
        clock: Callable[[], float] | None,
        in_fit: bool,
    ) -> None:
        arguments.function("clock", clock, "", optional=True)
        self.token = object()  # The run's states carry it, so that `scope_of` can find their run.
        self.state = state
        self.limits = limits
        self.origin = origin
        self.clock = Clock(clock or time.perf_counter)
        self.phase = Phase.NEW
        self.world = ranks.World()
        self.saves = False  # Whether a hook writes checkpoints, or goes back to them.
        bookmark: Bookmark = state._bookmark or Bookmark(new_run_id())
        self.notes: dict[str, Any] = copy.deepcopy(bookmark.notes or {})
        self.bookmark = bookmark._replace(notes=self.notes)
        self.scope = Scope(self)

        self._polls = Polls()
        self._hook = chain(hook)
        self._first_epoch = state.epoch
        self._in_fit = in_fit
        # Whether `step` is refused until `batches` is called, since something counts epochs.
        self._needs_data = in_fit or limits.epochs < math.inf
        self._forget_hooks_and_data()

    def _forget_hooks_and_data(self) -> None:
        """They refer to the run and it to them, which would keep the model until a collection."""
        self.tree = Gate(None, [], Place())
        self.places: dict[object, list[Place]] = {}  # By each hook's `identity`.
        self.hook_pass: Pass | None = None  # The one that is running.
        self.callbacks = Callbacks()
        self.claims = Claims()
        self.shared: dict[type, Any] = {}  # See `Scope.shared`.
        self.feed: Feed | None = None
        self._pending_batch = _NO_BATCH  # It has been fetched, and its step is not yet counted.
        self._emitted = self.scope.shared(emitting.Steps)
        self._resumption: Resumption | None = None

    @property
    def state(self) -> State[ModelT, OptimizerT]:
        """The state after the last step."""
        return self._state

    @state.setter
    def state(self, state: State[ModelT, OptimizerT]) -> None:
        self._state: State = with_run_token(arguments.instance("state", state, State), self.token)

    @property
    def stopped(self) -> bool:
        """Whether the run has ended or paused. A resumed run may have ended before it starts."""
        return self.phase == Phase.STOPPED

    @property
    def is_training(self) -> bool:
        return self.phase == Phase.TRAINING

    @property
    def resumption(self) -> Resumption:
        """What loads checkpoints and takes snapshots. A run that does neither never imports it."""
        if self._resumption is None:
            from fnhooks.checkpoints.resume.resuming import Resumption

            self._resumption = Resumption(self)
        return self._resumption

    # Opening and starting

    def __enter__(self) -> Self:
        if self.phase != Phase.NEW:
            raise RuntimeError("a run can be entered once; call running(run.state, ...) to go on")
        self.world = parallel.world_for_new_run(self.state.model)
        self.phase = Phase.OPEN
        self.enter(ranks.use_world(self.world))
        self.enter(_barrier_unless_failed())  # torchrun would end a rank that is still saving.
        if self.world.link:
            self.enter(self.world.link.watching(self._step_in_progress))
        open_scopes.set((*open_scopes.get(), self.scope))
        try:
            call_within(self.scope, self._open)
        except BaseException as error:
            self._close(error)
            raise
        return self

    def enter(self, resource: contextlib.AbstractContextManager[object]) -> None:
        """Enter `resource` now, and leave it when the run closes."""
        resource.__enter__()
        self.callbacks.exits.append(resource.__exit__)

    def _step_in_progress(self) -> int | None:
        """The step that is being fetched or trained. None during hooks and other slow work."""
        step = self._state.step
        # Data that restores its own state may replay its batches when it is asked for the next.
        may_be_replaying = self.phase == Phase.FETCHING and 0 < step == self.origin.step
        if self.phase in (Phase.FETCHING, Phase.TRAINING) and not may_be_replaying:
            return step + 1
        return None

    def _open(self) -> None:
        if self.origin.sources:
            self.resumption.choose_source()
        self.tree = opening.open_hooks(self, self._hook)
        optimizer_settings.prepare_optimizers(self.scope)
        if self.origin.sources or self.saves:
            self.resumption.load()
        # Where data is sure to follow, the start waits for it, to know the run's length.
        if not self._needs_data:
            self._start()
        # Only now, since `every_epoch` needs `batches` too but must not delay the start.
        self._needs_data |= self._needs_epoch_ends()
        if not self._in_fit:
            # The user's code may now use the training group, while a hook still opens on rank 0.
            ranks.barrier("opening the hooks")
            if self._resumption:
                self._resumption.enter_block()

    def _needs_epoch_ends(self) -> bool:
        """Whether there is an `every_epoch`, which must know at a step that it ends an epoch."""
        atoms = [atom for gate in self.tree.gates() for atom in gate.atoms]
        return any(Event.LATE_EPOCH_END in atom.named_events for atom in atoms)

    def _start(self) -> None:
        """Call the `on_start` callbacks and the hooks under `at_start`. It may stop at once."""
        if self._resumption:
            self._resumption.before_start()
        is_fresh = self._state.step == 0 and not self.origin.file and not self._state.stop_reason
        self.phase = Phase.HOOKS
        self._state = self.limits.with_lengths(self._state, self.feed)
        self.clock.start()
        self.apply(self.callbacks.on_start)
        self._state = self._state.evolve(stop_reason=None, paused=False)
        if self.feed:
            self._validate_triggers()
        hook_pass = self.run_hooks(Event.FRESH_START if is_fresh else Event.RESUMED_START)
        for callback in self.callbacks.after_at_start:
            callback()
        postponed_stop = self._resumption.postponed.catch_up() if self._resumption else None
        if postponed_stop:
            hook_pass.request_stop(postponed_stop)
        self._stop_or_go_on(self.origin.earlier_end or hook_pass.stop, hook_pass)
        if self.stopped and not is_fresh and not self._state.paused and ranks.is_main():
            remedy = (
                "raise the limit" if self.limits.have_ended(self._state) else "pass reopen=True"
            )
            message = "fnhooks: nothing to train: the run ended at step %d (%s); to go on, %s"
            logger.warning(message, self._state.step, self._state.stop_reason, remedy)
        self.clock.end_hooks()

    def _validate_triggers(self) -> None:
        for gate in self.tree.gates():
            for atom in gate.atoms:
                atom.validate(self._state)

    # The data

    @overload
    def batches(
        self, data: Data[BatchT], *, accumulate: Literal[1] = 1, skip_by_index: bool = False
    ) -> Iterator[BatchT]: ...

    @overload
    def batches(
        self, data: Data[Any], *, accumulate: SupportsInt, skip_by_index: bool = False
    ) -> Iterator[Any]: ...

    def batches(
        self, data: Any, *, accumulate: SupportsInt = 1, skip_by_index: bool = False
    ) -> Iterator[Any]:
        """The batches to train on, epoch after epoch, from where the run stands until it stops.

        `data`, `accumulate` and `skip_by_index` are as for `fit`.
        """
        with noting("run.batches", self.state.step):
            batches = call_within(self.scope, self._take_data, data, accumulate, skip_by_index)
        return self._fetching(batches)

    def _fetching(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A fetch may run the data's code and some hooks, which belong to this run."""
        while True:
            batch = call_within(self.scope, next, batches, _NO_BATCH)
            if batch is _NO_BATCH:
                return
            yield batch

    @ranks.slow_work()  # In the user's own loop, another rank may still be building its data.
    def _take_data(self, data: Any, accumulate: SupportsInt, skip_by_index: bool) -> Iterator[Any]:
        """Give the run its data, which tells its length. One that has waited for that starts."""
        group_size = _check_data(data, accumulate, skip_by_index)
        is_open = bool(self.callbacks.exits)  # Entering the run adds some, and closing removes all.
        if not is_open or self.feed:
            raise RuntimeError(
                "run.batches is called once, inside `with running(...) as run`; "
                "for several epochs, pass max_epochs to running"
            )
        self._needs_data = False
        if self.limits == Limits():  # With no limit, it makes one pass.
            self.limits = Limits(epochs=self._first_epoch + 1)
        if self._state.epoch + 1 < self.limits.epochs < math.inf:
            loaders.check_data(f"with max_epochs={self.limits.epochs}, data", data, again=True)

        feed = Feed(
            data,
            self.scope,
            accumulate=group_size,
            look_ahead=self._needs_epoch_ends(),
            may_leave=not self._in_fit,
            may_be_interrupted=bool(self.callbacks.on_data_error),
            is_saved=self.saves or bool(self.origin.sources),
            earlier=self.bookmark,
        )
        self.feed = feed
        self.callbacks.exits.append(lambda *error: feed.close())
        state = self._state
        if (
            self.bookmark.position
            or self.origin.file
            or state.step
            or state.epoch
            or state.epoch_step
        ):
            from fnhooks.data import seeking  # A fresh run has no position to go to.

            seeking.set_target(self, feed, skip_by_index)
        if self._resumption:
            self._resumption.take_data()

        if self.phase == Phase.OPEN:
            self._start()
        elif self.phase == Phase.TRAINING:
            self.phase = Phase.HOOKS
            self._state = self.limits.with_lengths(self._state, feed)
            self._validate_triggers()
            self._stop_or_go_on(None)
        return self._batches(feed)

    def _batches(self, feed: Feed) -> Iterator[Any]:
        """Yield each step's batch, until the run stops."""
        try:
            if self.phase == Phase.TRAINING:
                self.phase = Phase.FETCHING
                with self.clock.stopped():  # Replaying finished batches is not training time.
                    feed.seek()
                self.phase = Phase.TRAINING
            while self.phase == Phase.TRAINING:
                self.phase = Phase.FETCHING
                self._pending_batch = _NO_BATCH
                batch = feed.take()
                if isinstance(batch, EpochBoundary):
                    self._cross(batch)
                    continue
                self.clock.end_fetch()
                self.phase = Phase.TRAINING
                self._pending_batch = batch
                torch.clear_autocast_cache()  # An outer autocast keeps what hooks have cast.
                yield batch
        except Exception as error:
            add_note(error, "the data", self._state.step + 1)
            if self.phase == Phase.FETCHING:  # If the user catches it, the run can stop cleanly.
                self.phase = Phase.TRAINING
            raise

    def _cross(self, boundary: EpochBoundary) -> None:
        """The data has given the end of a pass where a batch was expected."""
        self.phase = Phase.HOOKS
        hook_pass = None
        if boundary.epochs > self._state.epoch:  # The last step did not count this epoch.
            self._state = self._state.evolve(epoch=boundary.epochs, epoch_step=0)
            if boundary.fires_hooks and Event.LATE_EPOCH_END in self.tree.named_events:
                hook_pass = self.run_hooks(Event.LATE_EPOCH_END)
        self._stop_or_go_on(hook_pass.stop if hook_pass else None, hook_pass, boundary)

    # A step

    def train(
        self,
        data: Any,
        train_step: Callable[[State, Any], Any],
        accumulate: SupportsInt,
        skip_by_index: bool,
    ) -> None:
        """The loop of `fit`. The whole of it belongs to this run, so it needs no checks."""
        batches = self._take_data(data, accumulate, skip_by_index)
        assert self.feed is not None
        self.feed.train_step = train_step
        if self.saves:
            train_step = self.resumption.watched(train_step)
        for batch in batches:
            self._finish_step(train_step(self._state, batch))

    def step(self, result: StepResult = None) -> bool:
        """Count a finished step, record its `result` as `fit` does, and run the hooks.

        Returns `True` when it is time to stop.
        """
        if self.phase != Phase.TRAINING or self._needs_data:
            raise RuntimeError(self._why_no_step())
        emitting.assign_emitted(self.scope)
        try:
            call_within(self.scope, self._finish_step, result)
        except BaseException as error:
            note_if_training(self.scope, error)  # Another open run may be the first to close.
            raise
        return self.stopped

    def _why_no_step(self) -> str:
        if self.stopped:
            reason = self.state.stop_reason
            return f"the run has stopped ({reason}); check run.stopped before a step"
        if self.phase in (Phase.OPEN, Phase.TRAINING):
            return "max_epochs and every_epoch count passes of run.batches(data); loop over that"
        return "run.step belongs inside `with running(...) as run`, and cannot follow an error"

    def _finish_step(self, result: Any) -> None:
        torch.clear_autocast_cache()  # An outer autocast keeps the weights from before the update.
        metrics = self._metrics_of_step(result)
        self._emitted.latest = metrics
        self.phase = Phase.HOOKS  # It stays so if a hook raises, since the step is then half done.
        boundary = self._count_step(metrics)
        if self.callbacks.on_step:
            self._call_on_step(metrics)
        if self._state.step >= self.tree.due:
            hook_pass = self.run_hooks(STEP)
            self._stop_or_go_on(hook_pass.stop, hook_pass, boundary)
        else:
            self._stop_or_go_on(None, None, boundary)
        self.clock.end_hooks()

    def _metrics_of_step(self, result: Any) -> Mapping[str, Any]:
        """What the step has returned and what it has emitted, frozen."""
        step_values = self._emitted.values
        if step_values is None:
            return {} if result is None else frozen_metrics(_as_metrics(result))
        self._emitted.values = None
        return step_values.merged_with(
            _as_metrics(result), self.feed.accumulate if self.feed else 1
        )

    def _count_step(self, metrics: Mapping[str, Any]) -> EpochBoundary | None:
        """Make the state after the step. Returns the boundary, if the step has ended an epoch."""
        state = self._state
        changes: dict[str, Any] = {
            "step": state.step + 1,
            "epoch_step": state.epoch_step + 1,
            "timing": self.clock.end_step(state.timing),
            "batch": None,
        }
        if metrics:
            changes |= recording(state, metrics, state.step + 1)
        boundary = None
        if self.feed is not None and self._pending_batch is not _NO_BATCH:
            changes["batch"] = self._pending_batch
            self._pending_batch = _NO_BATCH
            if self.feed.at_epoch_boundary:
                boundary = self._look_for_epoch_end(self.feed)
                changes["timing"] = self.clock.add_data_time(changes["timing"])
        if boundary:
            changes["epoch"] = state.epoch + 1
            changes["epoch_step"] = 0
        self._state = replace(state, changes)
        return boundary

    def _look_for_epoch_end(self, feed: Feed) -> EpochBoundary | None:
        self.phase = Phase.FETCHING  # The feed may have to fetch the next batch to know.
        try:
            with noting("the data", self._state.step + 2):
                return feed.ends_epoch()
        finally:
            self.phase = Phase.HOOKS

    def _call_on_step(self, metrics: Mapping[str, Any]) -> None:
        callbacks = self.callbacks.on_step
        # A new list, so that a callback which is added meanwhile is first called at the next step.
        self.callbacks.on_step = [(callback, once) for callback, once in callbacks if not once]
        for callback, _ in callbacks:
            self._state = callback(self._state, metrics) or self._state

    def run_hooks(self, event: Event) -> Pass:
        """Make one pass over the tree, and have all ranks agree on whether to stop."""
        hook_pass = Pass(self._state, self._state.step, event, self.clock.elapsed, self._polls)
        if self.saves and (event is STEP or event is Event.LATE_EPOCH_END):
            hook_pass.on_failed_evaluation = self.resumption.postponed.begin
        self.make_pass(hook_pass, [self.tree])
        if hook_pass.failure:
            self.resumption.postponed.save_and_raise(hook_pass, hook_pass.failure)
        return hook_pass

    def make_pass(self, hook_pass: Pass, nodes: Sequence[Node]) -> Pass:
        self.hook_pass = hook_pass
        try:
            for node in nodes:
                node.run(hook_pass, awake=hook_pass.event is STEP)
        except Exception:
            if hook_pass.failure:  # A hook on all ranks has missed a result of rank 0's.
                raise hook_pass.failure.error from None
            raise
        finally:
            self._state = hook_pass.state
            self.hook_pass = None
        # At the end, the run has stopped already.
        if hook_pass.needs_agreement and self.world.size > 1 and hook_pass.event is not Event.END:
            hook_pass.agree()
        return hook_pass

    def _stop_or_go_on(
        self,
        requested: Stop | None,
        hook_pass: Pass | None = None,
        boundary: EpochBoundary | None = None,
    ) -> None:
        """Decide whether the run stops here, and run what hooks have deferred.

        It is called even where no hook was due, with no `hook_pass`, since a limit may end the run.
        """
        stop = requested
        if requested is None or requested.paused:  # Any reason to end outranks a pause.
            data_end = boundary.stop if boundary else None
            stop = self.limits.reached(self._state) or data_end or requested
        self.phase = Phase.HOOKS
        if stop:
            timing = self.clock.add_hook_time(self._state.timing)
            self._state = self._state.evolve(
                stop_reason=stop.reason, paused=stop.paused, timing=timing
            )
            self.apply(self.callbacks.on_stop)
        if self.callbacks.deferred or self.callbacks.deferred_last:
            self.run_deferred(hook_pass)
        self.phase = Phase.STOPPED if stop else Phase.TRAINING

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            self._state = effect(self._state) or self._state

    def run_deferred(self, hook_pass: Pass | None) -> None:
        """Run what hooks have deferred, such as saves and log rows. Those may defer more."""
        timing = self._state.timing
        began = self.clock.elapsed(timing)
        while queue := self.callbacks.deferred or self.callbacks.deferred_last:
            _, effect = queue.popitem(last=False)
            self._state = effect(self._state) or self._state
        if hook_pass is None:
            return
        # `every_seconds` counts from here, or a slow checkpoint would use up its own interval.
        for gate, elapsed in hook_pass.timed:
            seconds = self.clock.elapsed(timing) - began
            self._state = gate.with_timers_at(self._state, elapsed + seconds)

    # Closing

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            note_if_training(self.scope, error)
        self._close(error)

    def _close(self, original: BaseException | None) -> None:
        """Finish, and close all in reverse order. No failure skips the rest or hides the first."""
        error = self._attempt(self._finish) if original is None else original
        if error is not None:
            scrub_error(error)
        if not self.stopped:
            self.phase = Phase.FAILED
        if self._state._bookmark is None:  # If it is passed in again, it is still the same run.
            self._state = replace(self._state, {"_bookmark": self.bookmark._replace(position=None)})

        while exits := self.callbacks.exits or self.callbacks.last_exits:
            details = (None, None, None)
            if error is not None:
                details = (type(error), error, error.__traceback__)  # type: ignore[assignment]
            failure = self._attempt(exits.pop(), *details)
            if error is None:
                error = failure
            elif failure is not None and failure is not error:
                with contextlib.suppress(AttributeError):  # A frozen exception takes no note.
                    error.add_note(scrubbed(f"fnhooks: closing failed too, with {failure!r}"))

        open_scopes.set(tuple(scope for scope in open_scopes.get() if scope is not self.scope))
        self._forget_hooks_and_data()
        self._hook = _NO_HOOK
        self.clock.read = time.perf_counter
        self.scope = Scope(weakref.proxy(self))  # No cycle is left, so the model is freed at once.
        if error is not None and original is None:
            raise error

    def _attempt(self, function: Callable[..., object], *args: Any) -> BaseException | None:
        try:
            call_within(self.scope, function, *args)
        except BaseException as failure:
            return failure
        return None

    def _finish(self) -> None:
        """After a block that has raised no error, stop the run and fire `at_end`."""
        if self.phase == Phase.TRAINING:  # What follows the loop on another rank looks like a step.
            self.scope.close_last(ranks.long_wait())
        if self.phase == Phase.OPEN:  # The start has waited for `batches`, which was never called.
            self._start()
        if self.phase == Phase.TRAINING:
            if self.feed and self._pending_batch is not _NO_BATCH:
                self.feed.put_back(self._pending_batch)
            self._stop_or_go_on(Stop(paused=False, reason=LOOP_WAS_LEFT))
        if not self.stopped:  # A hook has raised, and the user has caught that.
            return

        if self.feed:
            self.bookmark = self.feed.bookmark(self.bookmark, self._state)
        self._state = replace(self._state, {"_bookmark": self.bookmark})
        if not self._state.paused:
            self.run_deferred(self.run_hooks(Event.END))
            self._state = self._state.evolve(timing=self.clock.add_hook_time(self._state.timing))


@contextlib.contextmanager
def _barrier_unless_failed() -> Iterator[None]:
    yield
    ranks.gather(None, "closing")  # Not `barrier`, since another rank may be stuck in a step.


def _as_metrics(result: Any) -> Mapping[str, Any]:
    """What the training step has returned, as a mapping of metrics."""
    if result is None:
        return {}
    if isinstance(result, Mapping):
        return result
    if not is_scalar(result):
        raise TypeError(
            f"train_step must return a mapping of metrics, a scalar or None, got {describe(result)}"
        )
    return {"loss": result}
