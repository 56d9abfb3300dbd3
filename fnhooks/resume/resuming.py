"""Loading a checkpoint into a run that has just opened its hooks."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from fnhooks.base import ranks, rng
from fnhooks.base.messages import warn
from fnhooks.combinators import OnceReached
from fnhooks.current import shared
from fnhooks.run import checks, differences, health, settings, snapshots, unsaved, witness
from fnhooks.run.runtime import Runtime, new_run_id
from fnhooks.state import Hook, State, Stop
from fnhooks.storage import folders
from fnhooks.tree.plan import Moment
from fnhooks.verdicts import Verdict


def resume(run: Runtime, reopen: bool, retune: bool) -> None:
    """Note how the script has set the run up, and load any checkpoint over that."""
    devices = snapshots.devices(run.state)
    run.origin.stateless = unsaved.summaries(run.state)
    _note_settings(run)
    if (resume := run.origin.resume) is None:
        return
    trained = health.trained(run.state)
    found = folders.newest_sound(resume, lambda saved: not health.non_finite(saved, trained))
    if found is None:
        return
    path, saved = found
    if saved["kind"] != "checkpoint":
        raise ValueError(f"resume needs a checkpoint, got the best file {path}; use load_weights")
    branches, run_id = folders.is_branch(resume, path, saved["step"]), new_run_id()
    branches, run_id = ranks.gather((branches, run_id), "whether it is a branch")[0]
    differences.put_in(saved)
    own, scripts_rng = snapshots.own_part(saved, devices), rng.capture()
    run_id, run.origin.step = run_id if branches else saved["run_id"], saved["step"]
    run.bookmark = run.bookmark._replace(run_id=run_id, place=own["data"])
    run.state = snapshots.counters(run.state, saved, own)
    _reach_again(run, saved["step"])
    run.state = snapshots.counters(run.state, saved, own)
    script = settings.Script(run.state, run.notes["given"], saved)
    unclaimed = snapshots.load_objects(run.state, saved, path)
    run.notes.update(saved.get("notes", {}), given=script.settle(run.state, retune))
    if branches:
        run.notes["branched_at"] = saved["step"]
    _check_extras(run.state, saved, path, script.replaced)
    ended = saved["stop_reason"] and not (saved["paused"] or saved["at_limit"] or reopen)
    run.origin = attrs.evolve(
        run.origin,
        file=path,
        unclaimed=unclaimed,
        rng=own["rng"],
        scripts_rng=own.get("block_rng") or scripts_rng,
        end=Stop(False, saved["stop_reason"]) if ended else None,
    )
    rng.restore(own["rng"])
    checks.watch_first_sum(run)
    comparison = witness.Comparison(path, saved, functools.partial(run.on_step, once=True))
    run.callbacks.on_stop.append(comparison.conclude)


def _note_settings(run: Runtime) -> None:
    """Note them now, and those of a new parameter group as soon as `once_reached` has added it."""

    def note() -> None:
        run.notes["given"] = settings.given(run.state) | run.notes.get("given", {})

    def noting(call: Hook, state: State, step: int) -> tuple[State, bool]:
        result = call(state, step)
        note()
        return result

    note()
    reaching = (b for b in run.tree.branches() if any(isinstance(a, OnceReached) for a in b.atoms))
    for position in {position for branch in reaching for position in branch.positions()}:
        position.call = functools.partial(noting, position.call)


def _check_extras(state: State, saved: dict[str, Any], path: object, told: set[str]) -> None:
    for name in sorted(state.extras.keys() - saved["extras"].keys() - told):
        if not getattr(state.extras[name], "may_start_afresh", False):
            warn(f"{path} does not hold {name!r}; it starts afresh")
    if saved.get("unsaved"):
        shared(Verdict).inexact(
            f"the state_dict of {', '.join(saved['unsaved'])} is empty, "
            "so what it has counted starts again. For torchmetrics, call metric.persistent(True)"
        )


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
