"""The loop: `fit`, and `running` for people who keep their own. It knows no built-in hook."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, SupportsInt, TypeAlias

from fnhooks.base import arguments
from fnhooks.base.kinds import modules, named
from fnhooks.base.messages import add_note, warn
from fnhooks.combinators import chain
from fnhooks.data import loaders
from fnhooks.data.feed import Feed
from fnhooks.resume.resuming import Resumption
from fnhooks.run import phases
from fnhooks.run.clock import Clock
from fnhooks.run.phases import TRAINING
from fnhooks.run.runtime import Bookmark as Bookmark  # Pickled states name it here.
from fnhooks.run.runtime import Limits, Phase, Runtime
from fnhooks.run.scope import Scope
from fnhooks.state import Hook, State
from fnhooks.storage import optimizers, stores
from fnhooks.wrappers import distributed, optim

Resume: TypeAlias = arguments.PathLike | Sequence[arguments.PathLike] | None

_NO_HOOK = chain()


def fit(
    state: State,
    data: Iterable[Any],
    train_step: Callable[[State, Any], Any],
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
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
        max_epochs: The epoch at which it ends. With neither limit, it makes one pass.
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
    with Run(state, hook, max_steps, max_epochs, resume, reopen, clock, True, retune) as run:
        runtime, step = run._run, phases.step  # As `run.step`, less the checks of a user's loop.
        for batch in run.batches(data, accumulate=accumulate, skip_by_index=skip_by_index):
            step(runtime, train_step(runtime.state, batch))
    return run.state


def running(
    state: State,
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
    resume: Resume = None,
    reopen: bool = False,
    retune: bool = False,
    clock: Callable[[], float] | None = None,
) -> Run:
    """`fit` for your own loop. Enter the `Run` that it returns, and call its `step`.

    Args:
        state: As for `fit`.
        hook: As for `fit`.
        max_steps: As for `fit`.
        max_epochs: As for `fit`; it needs `run.batches`. The start then waits for that call, so
            that `at_start` sees the run's length.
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
    return Run(state, hook, max_steps, max_epochs, resume, reopen, clock, False, retune)


def _check_data(data: Any, accumulate: SupportsInt) -> int:
    loaders.check_data("data", data)
    return arguments.whole("accumulate", accumulate)


def _sources(resume: Resume) -> list[stores.Location]:
    if resume is None:
        return []
    if not isinstance(resume, list | tuple):
        return [stores.location("resume", resume)]
    if not resume:
        raise ValueError(f"resume must list at least one folder or file, got {resume!r}")
    return [stores.location("resume", entry) for entry in resume]


class Run:
    """What `running` returns: a context manager with `state`, `stopped`, `batches` and `step`.

    Examples:
        >>> with running(State()) as run:
        ...     [run.step(batch) for batch in run.batches([0.3, 0.2])]
        [False, True]
    """

    def __init__(
        self,
        state: State,
        hook: Hook,
        max_steps: SupportsInt | None,
        max_epochs: SupportsInt | None,
        resume: Resume,
        reopen: bool,
        clock: Callable[[], float] | None,
        in_fit: bool,
        retune: bool = False,
    ) -> None:
        arguments.instance("state", state, State)
        if resume is not None and state.step > 0:
            raise ValueError(
                f"resume needs a state that has not trained, got one at step {state.step}; "
                "pass a new State, or leave resume out to go on from this one"
            )
        arguments.function("clock", clock, "", optional=True)
        flags = arguments.flag("reopen", reopen), arguments.flag("retune", retune)
        self._resumption = Resumption(_sources(resume), *flags)
        limits = Limits.of(max_steps, max_epochs)
        self._run = Runtime(state, limits, Clock(clock or time.perf_counter))
        self._hook, self._one_pass = chain(hook), limits.or_one_pass(state)
        self._in_fit = in_fit
        # Where data is sure to follow, the start waits until it tells the run's length.
        self._needs_data = in_fit or max_epochs is not None

    @property
    def state(self) -> State:
        """The state after the last step."""
        return self._run.state

    @state.setter
    def state(self, state: State) -> None:
        self._run.state = arguments.instance("run.state", state, State)

    @property
    def stopped(self) -> bool:
        """Whether the run has ended or paused. A resumed run may have ended before it starts."""
        return self._run.phase is Phase.STOPPED

    def __enter__(self) -> Self:
        run = self._run
        if run.phase is not Phase.NEW:
            raise RuntimeError("a run can be entered once; call running(run.state, ...) to go on")
        try:
            layers = self._resumption.join, join
            phases.open(run, self._hook, layers, distributed.current_world())
            if not self._needs_data:
                phases.start(run)
            self._needs_data |= phases.counts_epochs(run)
            if not self._in_fit:
                self._resumption.before_block()
        except BaseException as error:
            phases.close(run, error)
            raise
        return self

    def batches(
        self, data: Iterable[Any], *, accumulate: SupportsInt = 1, skip_by_index: bool = False
    ) -> Iterator[Any]:
        """The batches to train on, epoch after epoch, from where the run stands until it stops.

        `data`, `accumulate` and `skip_by_index` are as for `fit`.
        """
        run, k = self._run, _check_data(data, accumulate)
        if not run.callbacks.exits or run.feed:
            raise RuntimeError(
                "run.batches is called once, inside `with running(...) as run`; "
                "for several epochs, pass max_epochs to running"
            )
        run.limits, self._needs_data = self._one_pass, False
        feed = Feed(
            data,
            Scope(run),
            accumulate=k,
            look_ahead=phases.counts_epochs(run),
            may_leave=not self._in_fit,
            may_be_interrupted=bool(run.callbacks.on_data_error),
        )
        run.callbacks.exits.append(lambda *_: feed.close())
        self._resumption.set_target(feed, arguments.flag("skip_by_index", skip_by_index))
        phases.take_data(run, feed)
        self._resumption.check_ended(feed)
        return phases.batches(run, feed)

    def step(self, result: Any = None) -> bool:
        """Count a finished step, record its `result` as `fit` does, and run the hooks.

        Returns `True` when it is time to stop.
        """
        run = self._run
        if run.phase is not TRAINING or self._needs_data:
            raise RuntimeError(self._why_no_step())
        return phases.step(run, result)

    def _why_no_step(self) -> str:
        if self.stopped:
            reason = self.state.stop_reason
            return f"the run has stopped ({reason}); check run.stopped before a step"
        if self._run.phase in (Phase.OPEN, TRAINING):
            return "max_epochs and every_epoch count passes of run.batches(data); loop over that"
        return "run.step belongs inside `with running(...) as run`, and cannot follow an error"

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            add_note(error, "the training step", self.state.step + 1)
        phases.close(self._run, error)


def join(scope: Scope) -> None:
    scope.on_start(functools.partial(_watch_optimizers, scope))


def _watch_optimizers(scope: Scope, state: State) -> None:
    """Warn of one that was built for another model, unless the first step shows that it works."""
    own = [p for model in modules(state.model).values() for p in model.parameters()]
    if not any(parameter.requires_grad for parameter in own):
        return scope.on_step(_check_frozen, once=True) if own else None
    known = {
        *map(id, own),
        *(id(p) for one in modules(state.extras).values() for p in one.parameters()),
    }

    def check(optimizer: Any, state: State, _: object) -> None:
        held = optimizers.parameters(optimizer)
        if held and all(p.grad is None for p in held) and not optim.parameter_states(optimizer):
            warn(
                "the optimizer holds none of the model's parameters, so nothing trains. Build it "
                "from model.parameters() after the model is copied, wrapped or sharded"
            )

    for optimizer in named(state.optimizer).values():
        if not known & set(map(id, optimizers.parameters(optimizer))):
            scope.on_step(functools.partial(check, optimizer), once=True)


def _check_frozen(state: State, _: object) -> None:
    held = [p for one in named(state.optimizer).values() for p in optimizers.parameters(one)]
    if held and not any(p.requires_grad or p.grad is not None for p in held):
        warn("no parameter requires a gradient, so nothing trains; call requires_grad_() on some")
