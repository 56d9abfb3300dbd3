"""Loading a checkpoint into a run that has just opened its hooks."""

from __future__ import annotations

import functools

from fnhooks.base import ranks, rng, wrappers
from fnhooks.base.messages import warn
from fnhooks.combinators import OnceReached
from fnhooks.run import snapshots
from fnhooks.run.runtime import Origin, Runtime
from fnhooks.state import State, Stop, named
from fnhooks.storage import folders
from fnhooks.tree.plan import Moment


def resume(run: Runtime, reopen: bool) -> None:
    if run.origin.resume is None or (found := folders.newest_sound(run.origin.resume)) is None:
        return
    path, saved = found
    if saved["kind"] != "checkpoint":
        raise ValueError(f"resume needs a checkpoint, got the best file {path}; use load_weights")
    own = snapshots.own_part(saved)
    run.state = snapshots.counters(run.state, saved, own)
    _reach_again(run, saved["step"])
    run.state = snapshots.counters(run.state, saved, own)
    unclaimed = snapshots.load_objects(run.state, saved, path)
    ended = saved["stop_reason"] and not (saved["paused"] or saved["at_limit"] or reopen)
    end = Stop(False, saved["stop_reason"]) if ended else None
    run.origin = Origin(saved["step"], run.origin.resume, path, unclaimed, own["rng"], end)
    run.bookmark = run.bookmark._replace(run_id=saved["run_id"], place=own["data"])
    rng.restore(own["rng"])
    if saved["step"] and ranks.world().size > 2:
        run.callbacks.on_step.append(functools.partial(_check_first_step, saved["step"] + 1))


def _reach_again(run: Runtime, step: int) -> None:
    """Repeat each `once_reached` in the order of the steps, for what it does to the model."""
    atoms = (atom for branch in run.tree.branches() for atom in branch.atoms)
    for k in sorted({a.k for a in atoms if isinstance(a, OnceReached) and a.k <= step}):
        run.state = run.state.evolve(step=k, stop_reason=None, paused=False)
        run.walk(Moment.RELOAD)
    for effects in run.callbacks.deferred:
        effects.clear()
    for position in run.tree.positions():
        position.last_step = -1


def _check_first_step(first: int, state: State, metrics: object) -> None:
    if state.step == first and any(map(wrappers.sums_in_first_order, named(state.model).values())):
        warn(
            "this resume may differ in the last bits: on three or more ranks, a new DDP "
            "sums its first gradients in another order. backprop() makes up for that"
        )
