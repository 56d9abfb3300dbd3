"""The life of a run, in order. `loop.py` calls these functions like this:

enter(run, world)
opening.open_hooks(run, hook)
take_data(run, feed)                  # It calls `start`, where `at_start` fires.
for batch in batches(run, feed):
    step(run, metrics)                # The hooks, then what they have deferred.
close(run, error)                     # `at_end` fires, and the resources are closed.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from fnhooks.engine import ranks
from fnhooks.engine.events import Event
from fnhooks.engine.messages import add_note, logger, noting
from fnhooks.engine.plan import GroupNode, HookPass
from fnhooks.engine.runtime import NO_BATCH, Batches, Callbacks, EpochBoundary, Phase, Runtime
from fnhooks.engine.scope import Scope
from fnhooks.state import Stop, recording, replace

LOOP_WAS_LEFT = "the loop was left"


def enter(run: Runtime, world: ranks.World) -> None:
    """Whatever happens from here on, the caller must `close` the run."""
    run.phase = Phase.OPEN
    run.world = world
    run.enter(ranks.use_world(world))
    run.enter(_barrier_unless_failed())  # torchrun would end a rank that is still saving.
    if world.link:
        run.enter(world.link.watching(functools.partial(_training_step, run)))


def _training_step(run: Runtime) -> int | None:
    """The step that is being fetched or trained. None during hooks and whatever else is slow."""
    step = run.state.step
    # Data that restores its own state may replay its batches only when it is asked for the next.
    may_be_replaying = run.phase == Phase.FETCHING and 0 < step == run.origin.step
    if run.phase in (Phase.FETCHING, Phase.TRAINING) and not may_be_replaying:
        return step + 1
    return None


@contextlib.contextmanager
def _barrier_unless_failed() -> Iterator[None]:
    yield
    ranks.gather(None, "closing")  # Not `barrier`, since another rank may be stuck in a step.


def needs_epoch_ends(run: Runtime) -> bool:
    """Whether the hook has an `every_epoch`, which must know at a step that it ends an epoch."""
    return Event.LATE_EPOCH_END in run.tree.named_events


def start(run: Runtime) -> None:
    """Call the `on_start` callbacks and the hooks under `at_start`. The run may stop at once."""
    first_step = run.state.step
    is_fresh = first_step == 0 and not run.origin.file and not run.state.stop_reason
    run.phase = Phase.HOOKS
    run.state = run.limits.with_lengths(run.state, run.feed)
    run.clock.start()
    run.apply(run.callbacks.on_start)
    run.state = run.state.evolve(stop_reason=None, paused=False)
    if run.feed:
        _validate_triggers(run)
    run.tree.update_due(first_step)
    hook_pass = run.run_hooks(Event.FRESH_START if is_fresh else Event.RESUMED_START)
    for callback in run.callbacks.after_at_start:
        callback()
    _after_hooks(run, run.origin.earlier_end or hook_pass.stop, hook_pass)
    if run.phase == Phase.STOPPED and not is_fresh and not run.state.paused:
        _say_nothing_to_train(run)
    run.clock.end_hooks()


def _say_nothing_to_train(run: Runtime) -> None:
    if not ranks.is_main():
        return
    remedy = "raise the limit" if run.limits.have_ended(run.state) else "pass reopen=True"
    message = "fnhooks: nothing to train: the run ended at step %d (%s); to go on, %s"
    logger.warning(message, run.state.step, run.state.stop_reason, remedy)


def take_data(run: Runtime, feed: Batches) -> None:
    """Give the run its data, which tells its length. A run that has waited for that starts now."""
    run.feed = feed
    if run.phase == Phase.OPEN:
        start(run)
    elif run.phase == Phase.TRAINING:
        run.phase = Phase.HOOKS
        run.state = run.limits.with_lengths(run.state, feed)
        _validate_triggers(run)
        _after_hooks(run, None)


def _validate_triggers(run: Runtime) -> None:
    for group in run.tree.group_nodes():
        for atom in group.atoms:
            atom.validate(run.state)


def batches(run: Runtime, feed: Batches) -> Iterator[Any]:
    """Yield each step's batch, until the run stops."""
    try:
        if run.phase == Phase.TRAINING:
            run.phase = Phase.FETCHING
            with run.clock.stopped():  # Replaying finished batches is not training time.
                feed.seek()
            run.phase = Phase.TRAINING
        while run.phase == Phase.TRAINING:
            run.phase = Phase.FETCHING
            run.pending_batch = NO_BATCH
            batch = feed.take()
            if isinstance(batch, EpochBoundary):
                _cross_boundary(run, batch)
                continue
            run.clock.end_fetch()
            run.phase = Phase.TRAINING
            run.pending_batch = batch
            yield batch
    except Exception as error:
        add_note(error, "the data", run.state.step + 1)
        if run.phase == Phase.FETCHING:  # If the user catches the error, the run can stop cleanly.
            run.phase = Phase.TRAINING
        raise


def _cross_boundary(run: Runtime, boundary: EpochBoundary) -> None:
    """The data has given the end of a pass where a batch was expected."""
    run.phase = Phase.HOOKS
    hook_pass = None
    if boundary.epochs > run.state.epoch:  # The last step did not count this epoch as finished.
        run.state = run.state.evolve(epoch=boundary.epochs, epoch_step=0)
        if boundary.fires_hooks and needs_epoch_ends(run):
            hook_pass = run.run_hooks(Event.LATE_EPOCH_END)
    _after_hooks(run, hook_pass.stop if hook_pass else None, hook_pass, boundary)


def step(run: Runtime, metrics: Mapping[str, Any]) -> bool:
    """Count a finished step with its frozen metrics, and run the hooks. True means: stop now."""
    run.phase = Phase.HOOKS  # It stays so if a hook raises, since the step is then half done.
    boundary = _count_step(run, metrics)
    if run.callbacks.on_step:
        _call_on_step(run, metrics)
    if run.state.step >= run.tree.due:
        hook_pass = run.run_hooks(Event.STEP)
        run.tree.update_due(hook_pass.step)
        stopped = _after_hooks(run, hook_pass.stop, hook_pass, boundary)
    else:
        stopped = _after_hooks(run, None, None, boundary)
    run.clock.end_hooks()
    return stopped


def _count_step(run: Runtime, metrics: Mapping[str, Any]) -> EpochBoundary | None:
    """Make the state after the step. Returns the boundary, if the step has ended an epoch."""
    state = run.state
    changes: dict[str, Any] = {
        "step": state.step + 1,
        "epoch_step": state.epoch_step + 1,
        "timing": run.clock.end_step(state.timing),
        "batch": None,
    }
    if metrics:
        changes |= recording(state, metrics, state.step + 1)
    boundary = None
    if run.feed is not None and run.pending_batch is not NO_BATCH:
        changes["batch"] = run.pending_batch
        run.pending_batch = NO_BATCH
        if run.feed.at_epoch_boundary:
            boundary = _look_for_epoch_end(run, run.feed)
            changes["timing"] = run.clock.add_data_time(changes["timing"])
    if boundary:
        changes["epoch"] = state.epoch + 1
        changes["epoch_step"] = 0
    run.state = replace(state, changes)
    return boundary


def _look_for_epoch_end(run: Runtime, feed: Batches) -> EpochBoundary | None:
    run.phase = Phase.FETCHING  # The feed may have to fetch the next batch to know.
    try:
        with noting("the data", run.state.step + 2):
            return feed.ends_epoch()
    finally:
        run.phase = Phase.HOOKS


def _call_on_step(run: Runtime, metrics: Mapping[str, Any]) -> None:
    callbacks = run.callbacks.on_step
    # A new list, so that a callback which is added meanwhile is first called at the next step.
    run.callbacks.on_step = [(callback, once) for callback, once in callbacks if not once]
    for callback, _ in callbacks:
        run.state = callback(run.state, metrics) or run.state


def _after_hooks(
    run: Runtime,
    requested: Stop | None,
    hook_pass: HookPass | None = None,
    boundary: EpochBoundary | None = None,
) -> bool:
    """Decide whether the run stops here, and run what hooks have deferred. True: it has stopped.

    It is called even where no hook was due, with no `hook_pass`, since a limit may end the run.
    """
    if requested and not requested.paused:
        stop: Stop | None = requested
    else:  # Any reason to end outranks a pause.
        data_end = boundary.stop if boundary else None
        stop = run.limits.reached(run.state) or data_end or requested
    if stop:
        run.phase = Phase.HOOKS
        timing = run.clock.add_hook_time(run.state.timing)
        run.state = run.state.evolve(stop_reason=stop.reason, paused=stop.paused, timing=timing)
        run.apply(run.callbacks.on_stop)
    if run.callbacks.deferred or run.callbacks.deferred_last:
        run.phase = Phase.HOOKS
        run.run_deferred(hook_pass)
    run.phase = Phase.STOPPED if stop else Phase.TRAINING
    return stop is not None


def close(run: Runtime, error: BaseException | None) -> None:
    """Close the run's resources. Without an error, stop the run and fire `at_end` first."""
    try:
        if error is None:
            _finish(run)
    except BaseException as failure:
        error = failure
        raise
    finally:
        if run.phase != Phase.STOPPED:
            run.phase = Phase.FAILED
        if run.state._bookmark is None:  # If it is passed in again, it is still the same run.
            run.state = replace(run.state, {"_bookmark": run.bookmark._replace(position=None)})
        _close_resources(run, error)


def _finish(run: Runtime) -> None:
    if run.phase == Phase.TRAINING:  # What follows the loop on another rank looks like a step.
        Scope(run).close_last(ranks.long_wait())
    if run.phase == Phase.OPEN:  # The start has waited for `run.batches`, which was never called.
        start(run)
    if run.phase == Phase.TRAINING:
        if run.feed and run.pending_batch is not NO_BATCH:
            run.feed.put_back(run.pending_batch)
        _after_hooks(run, Stop(paused=False, reason=LOOP_WAS_LEFT))
    if run.phase != Phase.STOPPED:  # A hook has raised, and the user has caught that.
        return
    for callback in run.callbacks.before_at_end:
        callback()
    run.state = replace(run.state, {"_bookmark": run.bookmark})
    if not run.state.paused:
        hook_pass = run.run_hooks(Event.END)
        run.run_deferred(hook_pass)
        run.state = run.state.evolve(timing=run.clock.add_hook_time(run.state.timing))


def _close_resources(run: Runtime, original: BaseException | None) -> None:
    """Close all in reverse order. No failure skips the rest, or hides an earlier error."""
    error = original
    while run.callbacks.exits or run.callbacks.last_exits:
        exit_resource = (run.callbacks.exits or run.callbacks.last_exits).pop()
        try:
            if error is None:
                exit_resource(None, None, None)
            else:
                exit_resource(type(error), error, error.__traceback__)
        except BaseException as failure:
            if error is None:
                error = failure
            elif failure is not error:
                error.add_note(f"fnhooks: closing failed too, with {failure!r}")
    _drop_references(run)
    if error is not None and original is None:
        raise error


def _drop_references(run: Runtime) -> None:
    """Hooks refer to the run and it to them, which would keep the model until a collection."""
    run.shared.clear()
    run.hook_paths.clear()
    run.callbacks = Callbacks()
    run.tree = GroupNode(None, [], main_only=False)
    run.feed = None
    run.pending_batch = NO_BATCH
    run.clock.read = time.perf_counter
