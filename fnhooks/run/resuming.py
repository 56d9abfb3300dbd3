"""Loading a checkpoint into a run that has just opened its hooks."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

from fnhooks.base import ranks, rng
from fnhooks.combinators import OnceReached, Trigger
from fnhooks.data.cursor import Place
from fnhooks.run import snapshots
from fnhooks.run.runtime import Life
from fnhooks.state import State, named
from fnhooks.storage import folders, weights
from fnhooks.tree.plan import Branch, Moment, Position, Stop


class Resumed(NamedTuple):
    place: Place | None
    rng: dict[str, Any]
    end: Stop | None  # How the run ended, unless a limit ended it.


def resume(life: Life) -> Resumed | None:
    if life.resume is None or (found := folders.newest_sound(life.resume)) is None:
        return None
    path, saved = found
    if saved["kind"] != "checkpoint":
        raise ValueError(f"resume needs a checkpoint, got the best file {path}; use load_weights")
    own = snapshots.own_part(saved)
    life.state = snapshots.counters(life.state, saved, own)
    _reach_again(life, saved["step"])
    life.state = snapshots.counters(life.state, saved, own)
    life.unclaimed = snapshots.load_objects(life.state, saved, path)
    life.resumed_from, life.run_id = path, saved["run_id"]
    rng.restore(own["rng"])
    if saved["step"] and ranks.world().size > 2:
        life.on_step.append(functools.partial(_check_first_step, saved["step"] + 1))
    ended = saved["stop_reason"] and not saved["paused"] and not saved["at_limit"]
    return Resumed(own["data"], own["rng"], Stop(False, saved["stop_reason"]) if ended else None)


def _reach_again(life: Life, step: int) -> None:
    """Repeat each `once_reached` in the order of the steps, for what it does to the model."""
    nodes = list(life.root.nodes())
    triggers = (node.trigger for node in nodes if isinstance(node, Branch))
    atoms = (atom for one in triggers if isinstance(one, Trigger) for atom in one.atoms())
    for k in sorted({a.k for a in atoms if isinstance(a, OnceReached) and a.k <= step}):
        life.state = life.state.evolve(step=k, stop_reason=None, paused=False)
        life.walk(Moment.RELOAD)
    life.deferred.clear()
    for node in nodes:
        if isinstance(node, Position):
            node.last_step = -1


def _check_first_step(first: int, state: State, metrics: object) -> None:
    if state.step == first and any(map(weights.sums_in_first_order, named(state.model).values())):
        warnings.warn(
            "fnhooks: this resume may differ in the last bits: on three or more ranks, a new DDP "
            "sums its first gradients in another order. backprop() makes up for that",
            stacklevel=2,
        )
