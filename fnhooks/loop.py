"""The training loop: `fit`, and `running` for people who keep a loop of their own.

Both check their arguments, and then drive the engine in `run/phases.py` with the user's data and
with resuming. They know no built-in hook.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Self, SupportsFloat, SupportsInt, TypeAlias, overload

import attrs

from fnhooks.checkpoints.resume.resuming import Resumption
from fnhooks.checkpoints.storage import stores
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.combinators import chain
from fnhooks.data import loaders
from fnhooks.data.feed import BatchRecorder, BatchT, Data, Feed
from fnhooks.engine import arguments, opening, phases, ranks, results
from fnhooks.engine.clock import Clock
from fnhooks.engine.kinds import by_name, modules_by_name
from fnhooks.engine.messages import noting, warn
from fnhooks.engine.plan import open_scopes
from fnhooks.engine.runtime import NO_BATCH, Limits, Phase, Runtime
from fnhooks.engine.scope import Scope, call_within, note_if_training
from fnhooks.state import Hook, ModelT, OptimizerT, State, checked_budgets, frozen_metrics
from fnhooks.training import emitting
from fnhooks.wrappers import distributed, optim

Resume: TypeAlias = arguments.PathLike | Sequence[arguments.PathLike] | None
StepResult: TypeAlias = Mapping[str, object] | SupportsFloat | None

_NO_HOOK = chain()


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
            with none gives a fresh start, so pass it from the first run on. Either may be a URL.
            In a list, the first entry with a checkpoint says which run this is, and the newest
            checkpoint of that run in any entry is used.
        reopen: Go on with a run that a hook has ended.
        retune: On a resume, let the script's optimizer and scheduler settings win over the
            checkpoint's. Moments are kept, and the rate is the one that the script would have
            reached by now.
        skip_by_index: On a resume, let a loader with workers skip the finished batches without
            loading them. That is exact unless the dataset draws random numbers.
        clock: Replaces `time.perf_counter`, for tests.

    Returns:
        The last state. Its `stop_reason` says why the run stopped.

    Examples:
        >>> state = fit(State(), [0.3, 0.2, 0.1], lambda state, batch: batch, max_steps=5)
        >>> state.step, state.epoch, state.metrics, state.stop_reason
        (5, 1, {'loss': 0.2}, 'reached max_steps=5')
    """
    arguments.function("train_step", train_step, "state, batch")
    _check_data(data, accumulate)
    skip_by_index = arguments.flag("skip_by_index", skip_by_index)
    run = Run(
        state,
        hook,
        max_steps,
        max_epochs,
        resume,
        reopen,
        clock,
        in_fit=True,
        retune=retune,
        max_counts=max_counts,
    )
    with run:
        call_within(run._scope, run._train, data, train_step, accumulate, skip_by_index)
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
    return Run(
        state,
        hook,
        max_steps,
        max_epochs,
        resume,
        reopen,
        clock,
        in_fit=False,
        retune=retune,
        max_counts=max_counts,
    )


def _check_data(data: Any, accumulate: SupportsInt) -> int:
    loaders.check_data("data", data)
    return arguments.integer("accumulate", accumulate)


def _limit(name: str, value: SupportsInt | None) -> float:
    return math.inf if value is None else arguments.integer(name, value, minimum=0)


def _sources(resume: Resume) -> list[stores.Location]:
    if resume is None:
        return []
    if not isinstance(resume, list | tuple):
        return [stores.location("resume", resume)]
    if not resume:
        raise ValueError(f"resume must list at least one folder or file, got {resume!r}")
    return [stores.location("resume", entry) for entry in resume]


class Run(Generic[ModelT, OptimizerT]):
    """What `running` returns: a context manager with `state`, `stopped`, `batches` and `step`.

    Examples:
        >>> with running(State()) as run:
        ...     [run.step(batch) for batch in run.batches([0.3, 0.2])]
        [False, True]
    """

    def __init__(
        self,
        state: State[ModelT, OptimizerT],
        hook: Hook,
        max_steps: SupportsInt | None,
        max_epochs: SupportsInt | None,
        resume: Resume,
        reopen: bool,
        clock: Callable[[], float] | None,
        in_fit: bool,
        retune: bool = False,
        max_counts: Mapping[str, SupportsInt] | None = None,
    ) -> None:
        arguments.instance("state", state, State)
        if resume is not None and state.step > 0:
            raise ValueError(
                f"resume needs a state that has not trained, got one at step {state.step}; "
                "pass a new State, or leave resume out to go on from this one"
            )
        arguments.function("clock", clock, "", optional=True)
        reopen = arguments.flag("reopen", reopen)
        retune = arguments.flag("retune", retune)
        sources = _sources(resume)
        budgets = checked_budgets({} if max_counts is None else max_counts)
        limits = Limits(_limit("max_steps", max_steps), _limit("max_epochs", max_epochs), budgets)
        self._run = Runtime(state, limits, Clock(clock or time.perf_counter))
        self._scope = Scope(self._run)
        self._steps = self._scope.shared(emitting.Steps)
        self._resumption = Resumption(self._run, self._scope, sources, reopen, retune)
        self._hook = chain(hook)
        self._first_epoch = state.epoch
        self._in_fit = in_fit
        # Whether `step` is refused until `batches` is called, since something counts epochs.
        self._needs_data = in_fit or max_epochs is not None

    @property
    def state(self) -> State[ModelT, OptimizerT]:
        """The state after the last step."""
        return self._run.state

    @state.setter
    def state(self, state: State[ModelT, OptimizerT]) -> None:
        self._run.state = self._run.marked(arguments.instance("run.state", state, State))

    @property
    def stopped(self) -> bool:
        """Whether the run has ended or paused. A resumed run may have ended before it starts."""
        return self._run.phase == Phase.STOPPED

    def __enter__(self) -> Self:
        if self._run.phase != Phase.NEW:
            raise RuntimeError("a run can be entered once; call running(run.state, ...) to go on")
        phases.enter(self._run, distributed.world_for_new_run(self.state.model))
        open_scopes.set((*open_scopes.get(), self._scope))
        try:
            call_within(self._scope, self._open)
        except BaseException as error:
            self._close(error)
            raise
        return self

    def _open(self) -> None:
        run = self._run
        self._resumption.choose_source()
        run.callbacks.on_start.append(functools.partial(_check_that_it_trains, run))
        opening.open_hooks(run, self._hook)
        self._resumption.load()
        # Where data is sure to follow, the start waits for it, to know the run's length.
        if not self._needs_data:
            phases.start(run)
        # Only now, since `every_epoch` needs `batches` too but must not delay the start.
        self._needs_data |= phases.needs_epoch_ends(run)
        if not self._in_fit:
            # The user's code may now use the training group, while a hook still opens on rank 0.
            ranks.barrier("opening the hooks")
            self._resumption.enter_block()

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
            batches = call_within(self._scope, self._take_data, data, accumulate, skip_by_index)
        return self._fetching(batches)

    def _fetching(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A fetch may run the data's code and some hooks, which belong to this run."""
        while True:
            batch = call_within(self._scope, next, batches, NO_BATCH)
            if batch is NO_BATCH:
                return
            yield batch

    @ranks.slow_work()  # In the user's own loop, another rank may still be building its data.
    def _take_data(self, data: Any, accumulate: SupportsInt, skip_by_index: bool) -> Iterator[Any]:
        run = self._run
        group_size = _check_data(data, accumulate)
        is_open = bool(run.callbacks.exits)  # Entering the run adds some, and closing removes all.
        if not is_open or run.feed:
            raise RuntimeError(
                "run.batches is called once, inside `with running(...) as run`; "
                "for several epochs, pass max_epochs to running"
            )
        self._needs_data = False
        if run.limits == Limits():  # With no limit, it makes one pass.
            run.limits = attrs.evolve(run.limits, epochs=self._first_epoch + 1)
        feed = Feed(
            data,
            self._scope,
            self._scope.shared(BatchRecorder),
            accumulate=group_size,
            look_ahead=phases.needs_epoch_ends(run),
            may_leave=not self._in_fit,
            may_be_interrupted=bool(run.callbacks.on_data_error),
            is_saved=bool(self._scope.shared(RunFolders).saved_to()),
        )
        run.callbacks.exits.append(self._close_feed)
        self._resumption.take_data(feed, arguments.flag("skip_by_index", skip_by_index))
        phases.take_data(run, feed)
        self._resumption.check_data_of_ended_run(feed)
        return phases.batches(run, feed)

    def step(self, result: StepResult = None) -> bool:
        """Count a finished step, record its `result` as `fit` does, and run the hooks.

        Returns `True` when it is time to stop.
        """
        if self._run.phase != Phase.TRAINING or self._needs_data:
            raise RuntimeError(self._why_no_step())
        emitting.assign_emitted(self._scope)
        try:
            return call_within(self._scope, self._finish_step, result)
        except BaseException as error:
            note_if_training(self._scope, error)  # Another open run may be the first to close.
            raise

    def _finish_step(self, result: Any) -> bool:
        self._steps.latest = self._metrics_of_step(result)
        return phases.step(self._run, self._steps.latest)

    def _metrics_of_step(self, result: Any) -> Mapping[str, Any]:
        """What the step has returned and what it has emitted, frozen."""
        step_values = self._steps.values
        if step_values is None:
            return {} if result is None else frozen_metrics(results.of_step(result))
        self._steps.values = None
        batches = self._run.feed.accumulate if self._run.feed else 1
        return step_values.merged_with(results.of_step(result), batches)

    def _train(
        self,
        data: Any,
        train_step: Callable[[State, Any], Any],
        accumulate: SupportsInt,
        skip_by_index: bool,
    ) -> None:
        """The loop of `fit`. The whole of it belongs to this run, so it needs no checks."""
        for batch in self._take_data(data, accumulate, skip_by_index):
            self._finish_step(train_step(self._run.state, batch))

    def _why_no_step(self) -> str:
        if self.stopped:
            reason = self.state.stop_reason
            return f"the run has stopped ({reason}); check run.stopped before a step"
        if self._run.phase in (Phase.OPEN, Phase.TRAINING):
            return "max_epochs and every_epoch count passes of run.batches(data); loop over that"
        return "run.step belongs inside `with running(...) as run`, and cannot follow an error"

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            note_if_training(self._scope, error)
        self._close(error)

    def _close_feed(self, *error: object) -> None:
        if self._run.feed:
            self._run.feed.close()
        self._run.feed = None

    def _close(self, error: BaseException | None) -> None:
        try:
            call_within(self._scope, phases.close, self._run, error)
        finally:
            open_scopes.set(tuple(scope for scope in open_scopes.get() if scope is not self._scope))
            self._steps = emitting.Steps()


def _check_that_it_trains(run: Runtime, state: State) -> None:
    """Sanity checks on the optimizers. Each warns only if the first step bears it out."""
    parameters = [p for model in modules_by_name(state.model).values() for p in model.parameters()]
    if not any(parameter.requires_grad for parameter in parameters):
        if parameters:
            run.on_next_step(_warn_if_all_frozen)
        return
    for extra in modules_by_name(state.extras).values():
        parameters += extra.parameters()
    known = {id(parameter) for parameter in parameters}
    for optimizer in by_name(state.optimizer).values():
        if not any(id(parameter) in known for parameter in optim.parameters(optimizer)):
            run.on_next_step(functools.partial(_warn_if_unused, optimizer))


def _warn_if_unused(optimizer: Any, state: State, metrics: object) -> None:
    parameters = optim.parameters(optimizer)
    has_gradients = any(parameter.grad is not None for parameter in parameters)
    if parameters and not has_gradients and not optim.parameter_states(optimizer):
        warn(
            "the optimizer holds none of the model's parameters, so nothing trains. Build it "
            "from model.parameters() after the model is copied, wrapped or sharded"
        )


def _warn_if_all_frozen(state: State, metrics: object) -> None:
    parameters = []
    for optimizer in by_name(state.optimizer).values():
        parameters += optim.parameters(optimizer)
    if parameters and not any(p.requires_grad or p.grad is not None for p in parameters):
        warn("no parameter requires a gradient, so nothing trains; call requires_grad_() on some")
