"""The loop: `fit`, and `running` for people who keep their own. It knows no built-in hook."""

from __future__ import annotations

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, SupportsInt, TypeAlias

from fnhooks.base import arguments, ranks, rng
from fnhooks.base.frozen import freeze
from fnhooks.combinators import chain
from fnhooks.data import loaders
from fnhooks.data.cursor import END, Place, place_at
from fnhooks.data.feed import Feed, Interrupted
from fnhooks.metrics import of_step
from fnhooks.run import resuming, snapshots
from fnhooks.run.runtime import Life
from fnhooks.run.scope import open_hooks
from fnhooks.state import Hook, State, Timing, from_fields, record_in, replace
from fnhooks.tree.declared import describe
from fnhooks.tree.plan import Branch, Moment, Need, Stop, blame

TrainStep: TypeAlias = Callable[[State, Any], Any]

_NO_HOOK = chain()
_NO_METRICS: Mapping[str, Any] = freeze({})
_logger = logging.getLogger("fnhooks")


class Bookmark(NamedTuple):
    """What a returned state carries, so that it can be passed in again."""

    run_id: str
    place: Place | None = None
    data_id: int = 0
    ahead: tuple[Any, ...] = ()


def fit(
    state: State,
    data: Iterable[Any],
    train_step: TrainStep,
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
    accumulate: SupportsInt = 1,
    resume: arguments.PathLike | None = None,
    reopen: bool = False,
    skip_by_index: bool = False,
    clock: Callable[[], float] | None = None,
) -> State:
    """Call `train_step(state, batch)` and then `hook`, until a limit or a hook stops the run.

    >>> state = fit(State(), [0.3, 0.2, 0.1], lambda state, batch: batch, max_steps=5)
    >>> state.step, state.epoch, state.metrics, state.stop_reason
    (5, 1, {'loss': 0.2}, 'reached max_steps=5')
    """
    arguments.function("train_step", train_step, "state, batch")
    _check_data(data, accumulate)
    with Run(state, hook, max_steps, max_epochs, resume, reopen, clock, data_follows=True) as run:
        for batch in run.batches(data, accumulate=accumulate, skip_by_index=skip_by_index):
            run.step(train_step(run.state, batch))
    return run.state


def running(
    state: State,
    hook: Hook = _NO_HOOK,
    *,
    max_steps: SupportsInt | None = None,
    max_epochs: SupportsInt | None = None,
    resume: arguments.PathLike | None = None,
    reopen: bool = False,
    clock: Callable[[], float] | None = None,
) -> Run:
    """`fit` for your own loop.

    >>> with running(State(), max_steps=3) as run:
    ...     while not run.stopped:
    ...         _ = run.step({"reward": run.state.step * 10})
    >>> run.state.metrics
    {'reward': 20}
    """
    data_follows = max_epochs is not None
    return Run(state, hook, max_steps, max_epochs, resume, reopen, clock, data_follows)


def _check_data(data: Any, accumulate: SupportsInt) -> int:
    loaders.check_data("data", data)
    return arguments.whole("accumulate", accumulate)


class Run:
    """What `running` returns: a context manager with `state`, `stopped`, `batches` and `step`.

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
        resume: arguments.PathLike | None,
        reopen: bool,
        clock: Callable[[], float] | None,
        data_follows: bool,
    ) -> None:
        if not isinstance(state, State):
            raise TypeError(f"state must be a State(model, optimizer), got {describe(state)}")
        if resume is not None and state.step > 0:
            raise ValueError(
                f"resume needs a state that has not trained, got one at step {state.step}; "
                "pass a new State, or leave resume out to go on from this one"
            )
        arguments.function("clock", clock, "", optional=True)
        self._max_steps, self._max_epochs = (
            math.inf if limit is None else arguments.whole(name, limit, minimum=0)
            for name, limit in (("max_steps", max_steps), ("max_epochs", max_epochs))
        )
        self._reopen, self._first_epoch = reopen, state.epoch
        self._data_follows = data_follows  # Then the start waits until the run's length is known.
        self._bookmark: Bookmark = state._bookmark or Bookmark(os.urandom(8).hex())
        path = None if resume is None else arguments.path("resume", resume)
        self._clock = clock or time.perf_counter
        self._life = Life(state, chain(hook), self._bookmark.run_id, path, self._clock)
        self._life.snapshot = self._snapshot
        self._feed: Feed | None = None
        self._batch: Any = END  # The batch that was handed out and not yet stepped.
        self._resumed: resuming.Resumed | None = None
        self._entered = self._started = self._may_step = self._at_limit = False
        self.stopped = False

    @property
    def state(self) -> State:
        return self._life.state

    @state.setter
    def state(self, state: State) -> None:
        self._life.state = state

    # 1. Open

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a run can be entered once; call running(run.state, ...) to go on")
        self._entered, life = True, self._life
        try:
            life.enter()
            life.exits.append(self._release_data)
            branches = (node for node in life.root.nodes() if isinstance(node, Branch))
            self._needs_epochs = any(branch.needs & Need.LAST_BATCH for branch in branches)
            open_hooks(life)
            if resumed := resuming.resume(life):
                self._resumed, self._bookmark = resumed, Bookmark(life.run_id, resumed.place)
            if not self._data_follows:
                self._start()
        except BaseException as error:
            life.close(error)
            raise
        return self

    def _start(self) -> None:
        life, state = self._life, self._life.state
        self._started, self._first_step = True, state.step
        fresh = state.step == 0 and not life.resumed_from and not state.stop_reason
        self._measure()
        life.counted_until = self._clock()
        life.apply(life.on_start)
        self.state = self.state.evolve(stop_reason=None, paused=False)
        self._due = life.root.next_check(state.step) or math.inf
        stop = life.walk(Moment.FRESH if fresh else Moment.RESUMED).stop
        if self._resumed:
            rng.restore(self._resumed.rng)  # The unbroken run did not start here, and drew nothing.
            stop = stop if self._reopen else self._resumed.end or stop
        self._settle(stop)
        if self.stopped and not fresh and not self.state.paused and ranks.is_main():
            remedy = "raise the limit" if self._at_limit else "pass reopen=True"
            message = "fnhooks: nothing to train: the run ended at step %d (%s); to go on, %s"
            _logger.warning(message, state.step, self.state.stop_reason, remedy)
        self._may_step = life.in_step = not self.stopped
        self._hooks_done = self._fetched = self._clock()

    def _measure(self) -> None:
        """Work out the run's length, where that can be done."""
        state, feed, steps = self.state, self._feed, self._max_steps
        per_epoch = feed.steps_per_epoch if feed else None
        if feed and per_epoch:
            epochs = min(self._max_epochs - state.epoch, 1 if feed.one_shot else math.inf)
            done = -(-feed.cursor.taken // feed.accumulate)
            steps = min(steps, state.step + max(0, epochs * per_epoch - done))
        max_steps = None if steps == math.inf else int(steps)
        self.state = state.evolve(max_steps=max_steps, steps_per_epoch=per_epoch)

    # 2. Each step

    def batches(
        self, data: Iterable[Any], *, accumulate: SupportsInt = 1, skip_by_index: bool = False
    ) -> Iterator[Any]:
        """The batches to train on, epoch after epoch, from where the run stands until it stops."""
        accumulate, life, state = _check_data(data, accumulate), self._life, self.state
        if not life.exits or self._feed:
            raise RuntimeError(
                "run.batches is called once, inside `with running(...) as run`; "
                "for several epochs, pass max_epochs to running"
            )
        if self._max_steps == self._max_epochs == math.inf:
            self._max_epochs = self._first_epoch + 1
        self._feed = feed = Feed(
            data,
            accumulate,
            skip_by_index=skip_by_index,
            look_ahead=self._needs_epochs,
            pending_stop=life.pending_stop if life.on_data_error else None,
        )
        life.data, (_, place, data_id, ahead) = data, self._bookmark
        if not place or (place["epoch"], place["taken"] > 0) != (state.epoch, state.epoch_step > 0):
            place = place_at(state.epoch, state.epoch_step * accumulate)
        if state.step or state.epoch or state.epoch_step or life.resumed_from:
            feed.cursor.aim(place)
        if feed.one_shot and not life.resumed_from:
            feed.cursor.go_on(list(ahead) if data_id == id(data) else [])
        if not self._started:
            self._start()
        else:
            self._measure()
            self._settle(None)
        return self._batches(feed)

    def _batches(self, feed: Feed) -> Iterator[Any]:
        life, clock = self._life, self._clock
        try:
            if not self.stopped:
                began, life.in_step = clock(), False
                feed.seek()
                self._hooks_done = clock()
                life.counted_until += self._hooks_done - began  # A replay is not training time.
            while not self.stopped:
                life.in_step = False
                if (batch := feed.take()) is END:
                    self._after_last_batch(feed)
                    continue
                self._batch, self._fetched, life.in_step = batch, clock(), True
                yield batch
        except Interrupted as interruption:
            self._batch = END
            self._settle(interruption.args[0])
        except Exception as error:
            blame(error, "the data", self.state.step + 1)
            raise

    def _after_last_batch(self, feed: Feed) -> None:
        state, self._batch = self.state, END
        if feed.cursor.epoch > state.epoch:
            self.state = state.evolve(epoch=feed.cursor.epoch, epoch_step=0)
            if self._needs_epochs and feed.length and state.step > self._first_step:
                message = "fnhooks: the data ended before its len(), so every_epoch missed its end"
                warnings.warn(message, stacklevel=2)
        elif not feed.one_shot or state.step == 0:
            raise ValueError(
                f"data must hold at least one batch, got an empty {type(self._life.data).__name__} "
                f"in epoch {state.epoch}"
            )
        self._settle(None, ran_out=feed.one_shot)

    def step(self, result: Any = None) -> bool:
        """Count a finished step with its metrics, and run the hooks. True means: stop now."""
        now, life, feed = self._clock(), self._life, self._feed
        if not self._may_step or (self._needs_epochs and not feed):
            raise RuntimeError(self._why_no_step())
        state, batch = life.state, self._batch
        self._batch, life.in_step = END, False
        fields = state.__dict__.copy()  # One new state a step, made the quick way.
        fields["step"] = step = state.step + 1
        fields["epoch_step"] += 1
        fields["batch"] = None if batch is END else batch
        step_seconds, data_seconds = now - self._fetched, self._fetched - self._hooks_done
        epoch_over = False
        if feed and batch is not END:
            if (taken := feed.cursor.taken) >= feed.peek_from:
                epoch_over, began, now = feed.peek(), now, self._clock()
                data_seconds += now - began
            if epoch_over or not taken:
                epoch_over, fields["epoch"], fields["epoch_step"] = True, state.epoch + 1, 0
        elapsed, _, _, in_hooks = state.timing
        elapsed += now - life.counted_until
        in_hooks += self._hooks_done - life.counted_until
        fields["timing"] = tuple.__new__(Timing, (elapsed, step_seconds, data_seconds, in_hooks))
        life.counted_until, metrics = now, _NO_METRICS
        if result is not None or life.emitted:
            metrics = of_step(result, life.emitted)
            record_in(fields, metrics)
        life.state = from_fields(fields)

        if step >= self._due or life.on_step or epoch_over or step >= self._max_steps:
            self._run_hooks(step, metrics, epoch_over)
            now = self._clock()
        self._hooks_done = self._fetched = now
        life.in_step = self._may_step
        return self.stopped

    def _run_hooks(self, step: int, metrics: Mapping[str, Any], epoch_over: bool) -> None:
        life, stop = self._life, None
        self._may_step = False  # It stays so if a hook raises, since the step is then half done.
        for callback in life.on_step:
            life.state = callback(life.state, metrics) or life.state
        if step >= self._due:
            stop, self._due = life.walk(Moment.STEP).stop, life.root.next_check(step) or math.inf
        if stop or life.deferred or epoch_over or step >= self._max_steps:
            self._settle(stop, ran_out=epoch_over and bool(self._feed and self._feed.one_shot))
        self._may_step = not self.stopped

    def _why_no_step(self) -> str:
        if self.stopped:
            return (
                f"the run has stopped ({self.state.stop_reason}); check run.stopped before a step"
            )
        if self._life.exits and not self._feed and (self._data_follows or self._needs_epochs):
            return "max_epochs and every_epoch count passes of run.batches(data); loop over that"
        return "run.step belongs inside `with running(...) as run`, and cannot follow an error"

    # 3. Stop

    def _settle(self, stop: Stop | None, ran_out: bool = False) -> None:
        """Decide whether the run stops here, and then run the effects that hooks asked for."""
        life, state = self._life, self.state
        if self.stopped:
            return
        if stop is None or stop.paused:  # A hook's end outranks a limit, and a limit a pause.
            if state.step >= self._max_steps:
                stop, self._at_limit = Stop(False, f"reached max_steps={self._max_steps}"), True
            elif state.epoch >= self._max_epochs:
                stop, self._at_limit = Stop(False, f"reached max_epochs={self._max_epochs}"), True
            elif ran_out:
                stop = Stop(False, "the data ran out: it is a one-shot iterator")
        if stop:
            self.stopped, self._may_step, life.in_step = True, False, False
            self.state = state.evolve(stop_reason=stop.reason, paused=stop.paused)
            self._life.count_time()
            life.apply(life.on_stop)
        life.run_deferred()

    def _place(self) -> Place | None:
        return self._feed.place(self._batch is not END) if self._feed else self._bookmark.place

    def _snapshot(self) -> dict[str, Any]:
        life = self._life
        saved = snapshots.take(self.state, self._place())
        if self.state.step == self._first_step:  # Their owner may ask at the first step.
            saved["extras"] = life.unclaimed | saved["extras"]
        return saved | {"run_id": life.run_id, "at_limit": self._at_limit}

    # 4. End, and 5. Close

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        life = self._life
        try:
            if error is None:
                self._end()
            else:
                blame(error, "the training step", self.state.step + 1)
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._may_step = life.in_step = False
            life.close(error)

    def _release_data(self, *_: object) -> None:
        # Now, not when the garbage collector comes: there, ending a loader's workers takes seconds.
        if self._feed:
            self._feed.close()
        self._feed = self._life.data = None

    def _end(self) -> None:
        if not self._started:
            self._start()
        if not self.stopped and not self._may_step:
            return  # The user caught a hook's error, so this state must not be saved.
        self._settle(Stop(False, "the loop was left"))
        ahead = tuple(self._feed.cursor.ahead) if self._feed else ()
        bookmark = Bookmark(self._life.run_id, self._place(), id(self._life.data), ahead)
        self.state = replace(self.state, {"_bookmark": bookmark})
        if not self.state.paused:
            self._life.walk(Moment.END)
            self._life.run_deferred()
            self._life.count_time()
