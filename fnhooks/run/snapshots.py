"""What a checkpoint holds, and how it is put back into a state."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from fnhooks.base import arguments, ranks, rng
from fnhooks.base.messages import warn
from fnhooks.base.wrappers import bare_optimizer
from fnhooks.data.cursor import place_at
from fnhooks.run.runtime import Runtime
from fnhooks.state import Best, State, Timing, named
from fnhooks.storage import shards, weights
from fnhooks.storage.encoding import Encoder, decode

_COUNTERS = ("step", "max_steps", "epoch", "epoch_step", "steps_per_epoch", "stop_reason", "paused")
_PER_RANK = ("metrics", "recorded_at", "memory")


def take(run: Runtime) -> dict[str, Any]:
    """Everything that a resume needs. All ranks must call it; its tensors are the live ones."""
    state, place = run.state, run.place()
    metrics = {name: kept for name, v in state.metrics.items() if (kept := _kept(v)) is not None}
    recorded_at = {name: state.recorded_at.get(name, state.step) for name in metrics}
    mine = {"rng": rng.capture(), "data": place}
    own = {"metrics": metrics, "recorded_at": recorded_at, "memory": state.memory}
    per_rank = [mine]
    if ranks.world().size > 1:
        # Encoded first: that moves tensors off the device, and refuses on the rank at fault.
        encoder = Encoder(buffers={})
        message = mine if ranks.is_main() else mine | own
        message = {key: encoder.encode(value, key) for key, value in message.items()}
        per_rank = decode(ranks.gather(message, "a checkpoint"))
    return {
        "kind": "checkpoint",
        **{name: getattr(state, name) for name in _COUNTERS},
        **own,
        "best": {name: best._asdict() for name, best in state.best.items()},
        "timing": state.timing._asdict(),
        "model": weights.of(state.model),
        "model_names": weights.names_of(state.model),
        "optimizer": weights.of(state.optimizer),
        "optimizer_names": weights.names_of(state.optimizer),
        "optimizer_types": {name: _type_of(one) for name, one in named(state.optimizer).items()},
        "extras": _waiting(run) | weights.of(state.extras),
        "ranks": per_rank,
        "run_id": run.bookmark.run_id,
        "at_limit": run.limits.ended(state),
    }


def _waiting(run: Runtime) -> dict[str, Any]:
    """The loaded extras whose owner may still ask: all at first, and later the scalers."""
    first = run.state.step == run.origin.step
    return {k: v for k, v in run.origin.unclaimed.items() if first or k.startswith("backprop:")}


def _kept(value: Any) -> Any:
    """What is saved of a metric: numbers and text."""
    if isinstance(value, str) or (type(value) is torch.Tensor and value.numel() == 1):
        return value
    return arguments.scalar(value)


def _type_of(optimizer: Any) -> str:
    return type(bare_optimizer(optimizer)).__name__


def own_part(saved: dict[str, Any]) -> dict[str, Any]:
    """This rank's metrics, memory, RNG and data position."""
    rank, size = ranks.world()[:2]
    shared = {name: saved[name] for name in _PER_RANK}
    if len(saved["ranks"]) == size:
        return shared | saved["ranks"][rank]  # type: ignore[no-any-return]
    warn(
        f"this resume is not exact: the checkpoint is from {len(saved['ranks'])} rank(s) "
        f"and this run has {size}, so the data order differs. Weights and optimizer are loaded"
    )
    place = saved["ranks"][0]["data"]
    if place is not None:  # The same share of the epoch is left.
        place = place_at(place["epoch"], place["taken"] * len(saved["ranks"]) // size)
    states = saved["ranks"][rank]["rng"] if rank < len(saved["ranks"]) else rng.capture()
    return shared | {"rng": states, "data": place}


def counters(state: State, saved: dict[str, Any], own: dict[str, Any]) -> State:
    """The state with the checkpoint's plain data. No weight is loaded yet."""
    return state.evolve(
        **{name: saved[name] for name in _COUNTERS},
        **{name: own[name] for name in _PER_RANK},
        best={name: Best(**best) for name, best in saved["best"].items()},
        timing=Timing(**saved["timing"]),
    )


def load_objects(state: State, saved: dict[str, Any], path: Path) -> dict[str, Any]:
    """Load the models, optimizers and extras. Returns the saved extras that the state lacks."""
    try:
        optimizers = weights.pairs(state.optimizer, saved, "optimizer")
        for name, (optimizer, stored) in zip(named(state.optimizer), optimizers, strict=True):
            _check_optimizer(optimizer, stored, saved["optimizer_types"][name])
        for name in state.extras.keys() & saved["extras"].keys():
            weights.check_fit(state.extras[name], saved["extras"][name])
    except ValueError as error:
        raise ValueError(f"{path} is sound but does not fit this run: {error}") from None
    weights.load_saved(saved, state.model, path)
    for optimizer, stored in optimizers:
        parameters = (
            p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]
        )
        optimizer.load_state_dict(shards.placed(stored, {"state": dict(enumerate(parameters))}))
    unclaimed = dict(saved["extras"])
    for name, extra in state.extras.items():
        if name in unclaimed:
            weights.load(extra, unclaimed.pop(name))
        else:
            warn(f"{path} does not hold {name!r}; it starts afresh")
    return unclaimed


def _check_optimizer(optimizer: Any, stored: dict[str, Any], stored_type: str) -> None:
    if stored_type != _type_of(optimizer):
        raise ValueError(f"its optimizer is {stored_type}, not {_type_of(optimizer)}")
    held, live = (
        [len(group["params"]) for group in groups]
        for groups in (stored.get("param_groups", ()), getattr(optimizer, "param_groups", ()))
    )
    if held != live:
        raise ValueError(
            f"its optimizer has parameter groups of sizes {held}, not {live}. "
            "Add a later group under once_reached(step), so that a resume adds it too"
        )
