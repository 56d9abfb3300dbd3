"""Putting what a checkpoint holds back into a state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fnhooks.base import extras, ranks, rng
from fnhooks.base.kinds import is_generator, named
from fnhooks.base.resume_status import ResumeStatus
from fnhooks.context import RunContext
from fnhooks.resume import optimizer_settings, snapshots
from fnhooks.state import Best, State, Timing
from fnhooks.storage import optimizers, per_rank, weights
from fnhooks.wrappers import device_map, parallel


def own_part(
    state: State, saved: dict[str, Any], path: object, context: RunContext
) -> dict[str, Any]:
    """This rank's metrics, memory, RNG and data position. Its other values go into `saved`."""
    (rank, size), parts = ranks.world()[:2], saved["ranks"]
    devices = snapshots.devices(state)
    for part in parts[rank : rank + 1]:
        rng.move(part, part.get("devices", {}), devices)
    if len(parts) == size:
        per_rank.merge_in(saved, rank)
        _warn_of_loss(parts, context.resume_status)
        part = parts[rank]
    else:
        part = _for_other_ranks(saved, path, context)
    own: dict[str, Any] = saved | part
    _to_devices(state, own, part.get("on_device", []), part)
    return own


def _for_other_ranks(saved: dict[str, Any], path: object, context: RunContext) -> dict[str, Any]:
    (rank, size), parts = ranks.world()[:2], saved["ranks"]
    if per_rank.has_rank_weights(saved):
        raise ValueError(
            f"{path} holds other weights for each of {len(parts)} ranks, as in a pipeline, "
            f"so it needs as many to resume, got {size}"
        )
    context.former_memories.extend((saved | part)["memory"] for part in parts)
    place = parts[0]["data"]
    if place is None:
        status = context.resume_status
        status.intended_change = "the number of ranks has changed"
        status.inexact(
            f"the checkpoint is from {len(parts)} rank(s) and this run has {size}, "
            "so the data order differs. Weights and optimizer are loaded"
        )
    states = parts[rank]["rng"] if rank < len(parts) else rng.capture()
    data = place and place | {"ranks": len(parts)}
    return dict(parts[0]) | {"rng": states, "block_rng": None, "data": data}


def _warn_of_loss(parts: list[Any], status: ResumeStatus) -> None:
    """The second release left out what was too large for the file itself."""
    if names := [part["too_large"] for part in parts if "too_large" in part]:
        status.inexact(
            f"the ranks differed in more than 256 MB, most of all in {names[0]}, "
            "so they go on with rank 0's models, optimizers and extras"
        )


def _to_devices(
    state: State, saved: dict[str, Any], listed: device_map.DeviceMap, part: Any
) -> None:
    """What an extra copies into a tensor of its own stays on the CPU, to need no more memory."""
    filled = {
        ("extras", name, key)
        for name, extra in state.extras.items()
        for key in extras.to_be_filled(extra, saved["extras"].get(name))
    }
    wanted = [(path, device) for path, device in listed if path not in filled]
    device_map.restore(saved, wanted, part.get("devices", {}), snapshots.devices(state))


def counters(state: State, saved: dict[str, Any], own: dict[str, Any]) -> State:
    """The state with the checkpoint's plain data. No weight is loaded yet."""
    return state.evolve(
        **{name: saved[name] for name in snapshots.COUNTERS},
        **{name: own[name] for name in snapshots.PER_RANK},
        best={name: Best(**best) for name, best in saved["best"].items()},
        timing=Timing(**saved["timing"]),
    )


def load_objects(
    state: State, saved: dict[str, Any], path: object, status: ResumeStatus
) -> dict[str, Any]:
    """Load the models, optimizers and extras. Returns the saved extras that the state lacks."""
    with _must_fit(path):
        fitted = [_fitted(state, name, saved) for name in _optimizer_names(state, saved)]
    models = weights.checked_pairs(saved, state.model, path)
    with _must_fit(path):
        for optimizer, stored, *_ in fitted:
            optimizers.check_shapes(optimizer, stored)
        for name in state.extras.keys() & saved["extras"].keys():
            weights.check_fit(state.extras[name], saved["extras"][name])
    if recast := _recast(state, saved):
        status.inexact(f"the parameter {min(recast.values())}")
    for model, stored in models:
        weights.load(model, stored)
    for optimizer, stored, order, listing in fitted:
        optimizers.load(optimizer, stored, recast)
        optimizers.load_loose_parameters(optimizer, order, listing)
    unclaimed = dict(saved["extras"])
    for name, extra in state.extras.items():
        if name in unclaimed:
            weights.load(extra, unclaimed.pop(name))
    return unclaimed


def _recast(state: State, saved: dict[str, Any]) -> dict[int, str]:
    others = [(extra, saved["extras"].get(name, {})) for name, extra in state.extras.items()]
    return weights.dtype_changes(weights.pairs(state.model, saved, "model") + others)


@contextlib.contextmanager
def _must_fit(path: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} is sound but does not fit this run: {error}") from None


def _optimizer_names(state: State, saved: dict[str, Any]) -> list[str]:
    weights.pairs(state.optimizer, saved, "optimizer")
    sharded = len(saved["ranks"]) > 1 and any(
        map(parallel.is_flat_fsdp, named(state.model).values())
    )
    if sharded and state.optimizer is not None:
        raise ValueError(snapshots.FLAT_FSDP)
    return list(named(state.optimizer))


def _fitted(state: State, name: str, saved: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
    optimizer, listing = named(state.optimizer)[name], saved.get("parameters", {}).get(name)
    then, now = saved["optimizer_types"][name], optimizers.type_of(optimizer)
    if then != now:
        raise ValueError(f"its optimizer is {then}, not {now}")
    stored = saved["optimizer"] if saved["optimizer_names"] is None else saved["optimizer"][name]
    order = optimizers.match_parameters(optimizer, state, listing)
    return optimizer, optimizers.reordered(optimizer, stored, order), order, listing


def roll_back_objects(state: State, saved: dict[str, Any], path: object, data: list[Any]) -> None:
    """Load what training has changed. The schedule and the data, even among the extras, go on."""
    (rank, size), parts = ranks.world()[:2], saved["ranks"]
    part = parts[rank if len(parts) == size else 0]
    if len(parts) == size:
        per_rank.merge_in(saved, rank)
    wanted = [one for one in part.get("on_device", []) if one[0][0] in ("model", "extras")]
    _to_devices(state, saved, wanted, part)
    weights.load_saved(saved, state.model, path)
    recast = _recast(state, saved)
    for name, (optimizer, stored) in zip(
        named(state.optimizer), weights.pairs(state.optimizer, saved, "optimizer"), strict=True
    ):
        listing = saved.get("parameters", {}).get(name)
        order = optimizers.match_parameters(optimizer, state, listing)
        stored = optimizers.with_todays_settings(optimizer, stored, order)
        optimizers.load(optimizer, stored, recast)
        optimizers.add_missing_defaults(optimizer)
        optimizers.load_loose_parameters(optimizer, order, listing)
    goes_on = set(map(id, data))
    for name in (state.extras.keys() & saved["extras"].keys()) - optimizer_settings.schedulers(
        state
    ).keys():
        if id(state.extras[name]) not in goes_on and not is_generator(state.extras[name]):
            weights.load(state.extras[name], saved["extras"][name])
