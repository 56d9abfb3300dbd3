"""What happens as a run starts, takes its data, counts a step, stops and ends."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fnhooks.base import ranks, rng
from fnhooks.base.frozen import FrozenDict
from fnhooks.base.messages import blame, warn
from fnhooks.combinators import EveryEpoch
from fnhooks.current import Phase
from fnhooks.data import rebatching
from fnhooks.data.cursor import END
from fnhooks.data.feed import Feed, Interrupted
from fnhooks.data.places import Place
from fnhooks.metrics import of_step
from fnhooks.run import checks
from fnhooks.run.runtime import Runtime
from fnhooks.state import Stop, Timing, from_fields, has_ended, record_in, replace
from fnhooks.tree.plan import Moment, Walk

# Looking a member up on its enum would take a twentieth of an empty step.
FETCHING, TRAINING, HOOKS = Phase.FETCHING, Phase.TRAINING, Phase.HOOKS
_STEP, _new_tuple = Moment.STEP, tuple.__new__
_NO_METRICS: Mapping[str, Any] = FrozenDict()
_RAN_OUT = Stop(False, "the data ran out: it is a one-shot iterator")


def counts_epochs(run: Runtime) -> bool:
    return any(isinstance(a, EveryEpoch) for branch in run.tree.branches() for a in branch.atoms)


def start(run: Runtime) -> None:
    origin, state, clock = run.origin, run.state, run.clock
    fresh = state.step == 0 and not origin.file and not state.stop_reason
    run.phase, run.state = HOOKS, run.limits.measured(state, run.feed)
    checks.watch_optimizers(run)
    clock.counted = clock.read()
    run.apply(run.callbacks.on_start)
    run.state = run.state.evolve(stop_reason=None, paused=False)
    run.due = run.tree.next_check(state.step) or math.inf
    walk = run.walk(Moment.FRESH if fresh else Moment.RESUMED)
    if origin.rng:
        rng.restore(origin.rng)  # The unbroken run did not start here, and drew nothing.
    settle(run, origin.end or walk.stop, walk)
    if run.phase is Phase.STOPPED and not fresh and not run.state.paused and ranks.is_main():
        remedy = "raise the limit" if run.limits.ended(run.state) else "pass reopen=True"
        message = "fnhooks: nothing to train: the run ended at step %d (%s); to go on, %s"
        logging.getLogger("fnhooks").warning(message, state.step, run.state.stop_reason, remedy)
    clock.hooks_done = clock.fetched = clock.read()


def before_block(run: Runtime) -> None:
    """Let code that comes before `run.batches`, such as a random split, draw what it first drew."""
    if run.bookmark.place and run.origin.scripts_rng:
        rng.restore(run.origin.scripts_rng)  # `take_data` brings back those of the last step.
    run.notes["block_rng"] = rng.capture()


def take_data(run: Runtime, data: Iterable[Any], **options: Any) -> Feed:
    """Give the run its data, and with that its length."""
    pending_stop = run.pending_stop if run.callbacks.on_data_error else None
    run.feed = feed = Feed(
        data, run.state, look_ahead=counts_epochs(run), pending_stop=pending_stop, **options
    )
    run.callbacks.exits[0].append(lambda *_: feed.close())
    starts = run.phase is Phase.OPEN
    _, place, iterator, ahead, *_ = run.bookmark
    run.state = feed.aim(run.state, place, bool(run.origin.file), iterator, ahead)
    if run.phase is Phase.OPEN:
        start(run)
    elif run.origin.rng and place and run.state.step == run.origin.step:
        rng.restore(run.origin.rng)
    if run.phase is TRAINING and not starts:
        run.state = run.limits.measured(run.state, feed)
        settle(run, None)
    if place and run.origin.file and has_ended(run.state):
        rebatching.check_length(Place.of(place), feed.cursor)
    return feed


def batches(run: Runtime, feed: Feed) -> Iterator[Any]:
    clock, take = run.clock, feed.take
    try:
        if run.phase is TRAINING:
            run.phase = FETCHING
            with clock.stopped():  # A replay is not training time.
                feed.seek()
            run.phase = TRAINING
        while run.phase is TRAINING:
            run.phase = FETCHING
            if (batch := take()) is END:
                _after_last_batch(run, feed)
            else:
                clock.fetched = clock.read()
                run.phase = TRAINING
                yield batch
    except Interrupted as interruption:
        settle(run, interruption.args[0])
    except Exception as error:
        blame(error, "the data", run.state.step + 1)
        run.phase = TRAINING if run.phase is FETCHING else run.phase
        raise


def _after_last_batch(run: Runtime, feed: Feed) -> None:
    """An epoch has ended that no step saw the end of."""
    state, walk, run.phase = run.state, None, HOOKS
    finished = feed.cursor.epoch > state.epoch
    if finished:
        run.state = state.evolve(epoch=feed.cursor.epoch, epoch_step=0)
        if counts_epochs(run) and not feed.live:
            if feed.fell_short and state.step > run.origin.step:
                warn("the data ended before its len(), so every_epoch ran after the step's hooks")
            walk = run.walk(Moment.EPOCH)
    elif not feed.may_run_out or state.step == 0:
        raise ValueError(
            f"data must hold at least one batch, got an empty {type(feed.cursor.data).__name__} "
            f"in epoch {state.epoch}"
        )
    settle(run, walk.stop if walk else None, walk, ran_out=feed.one_shot or not finished)


def step(run: Runtime, result: Any) -> bool:
    """Count a finished step in one new state, and run the hooks. True means: stop now."""
    clock, feed, state = run.clock, run.feed, run.state
    now = clock.read()
    fields = state.__dict__.copy()
    fields["step"] = step = fields["step"] + 1
    fields["epoch_step"] += 1
    metrics, epoch_over = _NO_METRICS, False
    if result is not None or run.emitted:
        weighing, run.weighing = run.weighing, None
        metrics = of_step(result, run.emitted, weighing, feed.accumulate if feed else 1)
        record_in(fields, metrics)
    run.phase = HOOKS  # It stays so if a hook raises, since the step is then half done.
    step_seconds, data_seconds = now - clock.fetched, clock.fetched - clock.hooks_done
    if feed is None or feed.held is END:
        fields["batch"] = None
    else:
        fields["batch"], feed.held = feed.held, END
        if feed.at_edge:
            epoch_over, began, now = feed.ends_epoch(), now, clock.read()
            data_seconds += now - began
            if epoch_over:
                fields["epoch"], fields["epoch_step"] = state.epoch + 1, 0
    (elapsed, _, _, in_hooks), counted = fields["timing"], clock.counted
    timing = (
        elapsed + (now - counted),
        step_seconds,
        data_seconds,
        in_hooks + (clock.hooks_done - counted),
    )
    fields["timing"], clock.counted = _new_tuple(Timing, timing), now
    run.state = state = from_fields(fields)

    callbacks, walk = run.callbacks, None
    if not (step >= run.due or callbacks.on_step or epoch_over or step >= run.limits.steps):
        clock.hooks_done = clock.fetched = now
        run.phase = TRAINING
        return False
    for callback in callbacks.on_step:
        run.state = state = callback(state, metrics) or run.state
    if step >= run.due:
        walk, run.due = run.walk(_STEP), run.tree.next_check(step) or math.inf
    stop, (effects, last_effects) = walk.stop if walk else None, callbacks.deferred
    if stop or effects or last_effects or epoch_over or step >= run.limits.steps:
        settle(run, stop, walk, ran_out=epoch_over and feed is not None and feed.one_shot)
    else:
        run.phase = TRAINING
    clock.hooks_done = clock.fetched = clock.read()
    return run.phase is not TRAINING


def settle(
    run: Runtime, stop: Stop | None, walk: Walk | None = None, ran_out: bool = False
) -> None:
    """Decide whether the run stops here, and then run the effects that hooks asked for."""
    if stop is None or stop.paused:  # A hook's end outranks a limit, and a limit a pause.
        stop = run.limits.reached(run.state) or (_RAN_OUT if ran_out else stop)
    run.phase = HOOKS
    if stop:
        stopped = run.state.evolve(stop_reason=stop.reason, paused=stop.paused)
        run.state = run.clock.with_hook_time(stopped)
        run.apply(run.callbacks.on_stop)
    run.run_deferred(walk)
    run.phase = Phase.STOPPED if stop else TRAINING


def end(run: Runtime) -> None:
    run.bookmark = run.bookmark._replace(place=run.place())
    if run.feed:
        cursor = run.feed.cursor
        under_way = cursor.items is (cursor.data) or (run.feed.one_shot and bool(cursor.ahead))
        iterator, ahead = (cursor.data, tuple(cursor.ahead)) if under_way else (None, ())
        run.bookmark = run.bookmark._replace(iterator=iterator, ahead=ahead)
    run.state = replace(run.state, {"_bookmark": run.bookmark})
    if not run.state.paused:
        run.run_deferred(run.walk(Moment.END))
        run.state = run.clock.with_hook_time(run.state)
