"""What happens as a run opens, starts, counts a step, stops, ends and closes."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fnhooks.base import ranks
from fnhooks.base.frozen import FrozenDict
from fnhooks.base.messages import add_note
from fnhooks.run import opening
from fnhooks.run.layers import Layer
from fnhooks.run.runtime import NO_BATCH, Batches, EpochBoundary, Phase, Runtime
from fnhooks.state import Hook, Stop, Timing, from_fields, frozen_metrics, record_in, replace
from fnhooks.tree import results
from fnhooks.tree.plan import Event, Walk

# Looking a member up on its enum would take a twentieth of an empty step.
FETCHING, TRAINING, HOOKS = Phase.FETCHING, Phase.TRAINING, Phase.HOOKS
_STEP, _new_tuple = Event.STEP, tuple.__new__
_NO_METRICS: Mapping[str, Any] = FrozenDict()
_ALONE = ranks.World()


def open(
    run: Runtime, hook: Hook, layers: Sequence[Layer] = (), world: ranks.World = _ALONE
) -> None:
    """Whatever happens from here on, the caller must `close` the run."""
    run.phase = Phase.OPEN
    opening.open_all(run, hook, layers, world)
    for callback in run.callbacks.on_open:
        callback()


def counts_epochs(run: Runtime) -> bool:
    return bool(run.tree.wakes & Event.EPOCH)


def start(run: Runtime) -> None:
    origin, state, clock = run.origin, run.state, run.clock
    fresh = state.step == 0 and not origin.file and not state.stop_reason
    run.phase, run.state = HOOKS, run.limits.measured(state, run.feed)
    clock.counted = clock.read()
    run.apply(run.callbacks.on_start)
    run.state = run.state.evolve(stop_reason=None, paused=False)
    if run.feed:
        _check_triggers(run)
    run.due = run.tree.next_check(state.step) or math.inf
    walk = run.walk(Event.FRESH if fresh else Event.RESUMED)
    for callback in run.callbacks.on_started:
        callback()
    settle(run, origin.end or walk.stop, walk)
    if run.phase is Phase.STOPPED and not fresh and not run.state.paused and ranks.is_main():
        remedy = "raise the limit" if run.limits.ended(run.state) else "pass reopen=True"
        message = "fnhooks: nothing to train: the run ended at step %d (%s); to go on, %s"
        logging.getLogger("fnhooks").warning(message, state.step, run.state.stop_reason, remedy)
    clock.hooks_done = clock.fetched = clock.read()


def take_data(run: Runtime, feed: Batches) -> None:
    """Give the run its data, and with that its length."""
    run.feed = feed
    if run.phase is Phase.OPEN:
        start(run)
    elif run.phase is TRAINING:
        run.state = run.limits.measured(run.state, feed)
        _check_triggers(run)
        settle(run, None)


def _check_triggers(run: Runtime) -> None:
    for branch in run.tree.branches():
        for atom in branch.atoms:
            atom.check(run.state)


def batches(run: Runtime, feed: Batches) -> Iterator[Any]:
    clock, take = run.clock, feed.take
    try:
        if run.phase is TRAINING:
            run.phase = FETCHING
            with clock.stopped():  # A replay is not training time.
                feed.seek()
            run.phase = TRAINING
        while run.phase is TRAINING:
            run.phase, run.held = FETCHING, NO_BATCH
            if type(batch := take()) is EpochBoundary:
                _at_gap(run, batch)
            else:
                clock.fetched = clock.read()
                run.phase, run.held = TRAINING, batch
                yield batch
    except Exception as error:
        add_note(error, "the data", run.state.step + 1)
        run.phase = TRAINING if run.phase is FETCHING else run.phase
        raise


def _at_gap(run: Runtime, gap: EpochBoundary) -> None:
    walk, run.phase = None, HOOKS
    if gap.epochs > run.state.epoch:  # No step has seen that epoch's end.
        run.state = run.state.evolve(epoch=gap.epochs, epoch_step=0)
        walk = run.walk(Event.EPOCH) if gap.wakes and counts_epochs(run) else None
    settle(run, walk.stop if walk else None, walk, gap)


def step(run: Runtime, result: Any) -> bool:
    """Count a finished step in one new state, and run the hooks. True means: stop now."""
    clock, feed, state = run.clock, run.feed, run.state
    now = clock.read()
    fields = state.__dict__.copy()
    fields["step"] = step = fields["step"] + 1
    fields["epoch_step"] += 1
    metrics, gap = _NO_METRICS, None
    if result is not None or run.amendment.amend:
        metrics = _metrics(run, result)
        record_in(fields, metrics)
    run.phase = HOOKS  # It stays so if a hook raises, since the step is then half done.
    step_seconds, data_seconds = now - clock.fetched, clock.fetched - clock.hooks_done
    if feed is None or run.held is NO_BATCH:
        fields["batch"] = None
    else:
        fields["batch"], run.held = run.held, NO_BATCH
        if feed.at_epoch_boundary:
            gap, began, now = feed.ends_epoch(), now, clock.read()
            data_seconds += now - began
            if gap:
                fields["epoch"], fields["epoch_step"] = state.epoch + 1, 0
    (elapsed, _, _, in_hooks), counted = fields["timing"], clock.counted
    elapsed, in_hooks = elapsed + (now - counted), in_hooks + (clock.hooks_done - counted)
    fields["timing"] = _new_tuple(Timing, (elapsed, step_seconds, data_seconds, in_hooks))
    run.state, clock.counted = from_fields(fields), now
    if step >= run.due or run.callbacks.on_step or gap or step >= run.limits.steps:
        _run_hooks(run, step, metrics, gap)
        now = clock.read()
    else:
        run.phase = TRAINING
    clock.hooks_done = clock.fetched = now
    return run.phase is not TRAINING


def _metrics(run: Runtime, result: Any) -> Mapping[str, Any]:
    if not (amend := run.amendment.amend):
        return frozen_metrics(results.of_step(result))
    run.amendment.amend = None
    return amend(results.of_step(result), run.feed.accumulate if run.feed else 1)


def _run_hooks(
    run: Runtime, step: int, metrics: Mapping[str, Any], gap: EpochBoundary | None
) -> None:
    callbacks, walk, stop = run.callbacks, None, None
    for callback in callbacks.on_step:
        run.state = callback(run.state, metrics) or run.state
    if step >= run.due:
        walk, run.due = run.walk(_STEP), run.tree.next_check(step) or math.inf
        stop = walk.stop
    if stop or callbacks.effects or callbacks.last_effects or gap or step >= run.limits.steps:
        settle(run, stop, walk, gap)
    else:
        run.phase = TRAINING


def settle(
    run: Runtime, stop: Stop | None, walk: Walk | None = None, gap: EpochBoundary | None = None
) -> None:
    """Decide whether the run stops here, and then run the effects that hooks asked for."""
    if stop is None or stop.paused:  # A hook's end outranks a limit, and a limit a pause.
        stop = run.limits.reached(run.state) or (gap and gap.stop) or stop
    run.phase = HOOKS
    if stop:
        stopped = run.state.evolve(stop_reason=stop.reason, paused=stop.paused)
        run.state = run.clock.with_hook_time(stopped)
        run.apply(run.callbacks.on_stop)
    run.run_deferred(walk)
    run.phase = Phase.STOPPED if stop else TRAINING


def close(run: Runtime, error: BaseException | None) -> None:
    """Unless there is an error, stop and end the run first."""
    try:
        if error is None:
            _finish(run)
    except BaseException as failure:
        error = failure
        raise
    finally:
        run.phase = Phase.STOPPED if run.phase is Phase.STOPPED else Phase.FAILED
        if run.state._bookmark is None:  # It stays the same run if it is passed in again.
            run.state = replace(run.state, {"_bookmark": run.bookmark._replace(place=None)})
        opening.close_all(run, error)


def _finish(run: Runtime) -> None:
    if run.phase is Phase.OPEN:
        start(run)
    if run.phase is TRAINING:
        if run.feed and run.held is not NO_BATCH:
            run.feed.put_back(run.held)
        settle(run, Stop(False, "the loop was left"))
    if run.phase is not Phase.STOPPED:  # A hook has raised, and the user has caught that.
        return
    for callback in run.callbacks.on_stopped:
        callback()
    run.state = replace(run.state, {"_bookmark": run.bookmark})
    if not run.state.paused:
        run.run_deferred(run.walk(Event.END))
        run.state = run.clock.with_hook_time(run.state)
