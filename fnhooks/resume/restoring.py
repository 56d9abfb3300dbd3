"""Putting what a checkpoint holds back into a state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fnhooks.base import ranks, rng
from fnhooks.base.kinds import is_generator, named
from fnhooks.current import shared
from fnhooks.data.places import Place
from fnhooks.resume import differences, settings, snapshots
from fnhooks.state import Best, State, Timing
from fnhooks.storage import optimizers, weights
from fnhooks.verdicts import Verdict
from fnhooks.wrappers import parallel, placing


def own_part(saved: dict[str, Any], devices: dict[str, int]) -> dict[str, Any]:
    """This rank's metrics, memory, RNG and data position."""
    rank, size = ranks.world()[:2]
    common = {name: saved[name] for name in (*snapshots.PER_RANK, "extras")}
    for part in saved["ranks"][rank : rank + 1]:
        rng.move(part, part.get("devices", {}), devices)
    if len(saved["ranks"]) == size:
        differences.warn_of_loss(saved)
        own: dict[str, Any] = common | saved["ranks"][rank]
        placing.restore(own, own.get("on_device", []), own.get("devices", {}), devices)
        return own
    shared(Verdict).change = "the number of ranks has changed"
    shared(Verdict).inexact(
        f"the checkpoint is from {len(saved['ranks'])} rank(s) "
        f"and this run has {size}, so the data order differs. Weights and optimizer are loaded"
    )
    place = saved["ranks"][0]["data"]
    if place is not None:  # The same share of the epoch is left.
        place = Place(
            epoch=place["epoch"], taken=place["taken"] * len(saved["ranks"]) // size
        ).stored()
    states = saved["ranks"][rank]["rng"] if rank < len(saved["ranks"]) else rng.capture()
    first = saved["ranks"][0]
    placing.restore(common, first.get("on_device", []), first.get("devices", {}), devices)
    return common | {"rng": states, "data": place}


def counters(state: State, saved: dict[str, Any], own: dict[str, Any]) -> State:
    """The state with the checkpoint's plain data. No weight is loaded yet."""
    return state.evolve(
        **{name: saved[name] for name in snapshots.COUNTERS},
        **{name: own[name] for name in snapshots.PER_RANK},
        best={name: Best(**best) for name, best in saved["best"].items()},
        timing=Timing(**saved["timing"]),
    )


def load_objects(state: State, saved: dict[str, Any], path: object) -> dict[str, Any]:
    """Load the models, optimizers and extras. Returns the saved extras that the state lacks."""
    with _must_fit(path):
        fitted = [_fitted(state, name, saved) for name in _optimizer_names(state, saved)]
    models = weights.fitting(saved, state.model, path)
    with _must_fit(path):
        for optimizer, stored, *_ in fitted:
            optimizers.check_shapes(optimizer, stored)
        for name in state.extras.keys() & saved["extras"].keys():
            weights.check_fit(state.extras[name], saved["extras"][name])
    if recast := _recast(state, saved):
        shared(Verdict).inexact(f"the parameter {min(recast.values())}")
    for model, stored in models:
        weights.load(model, stored)
    for optimizer, stored, order, listing in fitted:
        optimizers.load(optimizer, stored, recast)
        optimizers.load_loose(optimizer, order, listing)
    unclaimed = dict(saved["extras"])
    for name, extra in state.extras.items():
        if name in unclaimed:
            weights.load(extra, unclaimed.pop(name))
    return unclaimed


def _recast(state: State, saved: dict[str, Any]) -> dict[int, str]:
    extras = [(extra, saved["extras"].get(name, {})) for name, extra in state.extras.items()]
    return weights.recast(weights.pairs(state.model, saved, "model") + extras)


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
    order = optimizers.matched(optimizer, optimizers.parameter_names(state), listing)
    return optimizer, optimizers.fitted(optimizer, stored, order), order, listing


def go_back(state: State, saved: dict[str, Any], path: object, data: list[Any]) -> None:
    """Load what training has changed. The schedule and the data, even among the extras, go on."""
    differences.put_in(saved)
    own = saved["ranks"][min(ranks.world().rank, len(saved["ranks"]) - 1)]
    wanted = [one for one in own.get("on_device", []) if one[0][0] == "extras"]
    placing.restore(saved, wanted, own.get("devices", {}), snapshots.devices(state))
    weights.load_saved(saved, state.model, path)
    names, recast = optimizers.parameter_names(state), _recast(state, saved)
    for name, (optimizer, stored) in zip(
        named(state.optimizer), weights.pairs(state.optimizer, saved, "optimizer"), strict=True
    ):
        listing = saved.get("parameters", {}).get(name)
        order = optimizers.matched(optimizer, names, listing)
        stored = optimizers.with_todays_settings(optimizer, stored, order)
        optimizers.load(optimizer, stored, recast)
        optimizers.complete(optimizer)
        optimizers.load_loose(optimizer, order, listing)
    goes_on = set(map(id, data))
    for name in (state.extras.keys() & saved["extras"].keys()) - settings.schedulers(state).keys():
        if id(state.extras[name]) not in goes_on and not is_generator(state.extras[name]):
            weights.load(state.extras[name], saved["extras"][name])
