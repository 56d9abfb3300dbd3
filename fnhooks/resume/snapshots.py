"""What a checkpoint holds, and how it is put back into a state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from toolz import dissoc, valmap

from fnhooks.base import arguments, placing, ranks, rng, wrappers
from fnhooks.base.kinds import is_generator
from fnhooks.current import shared
from fnhooks.data.places import Place
from fnhooks.run import differences, settings, unsaved
from fnhooks.run.runtime import Runtime
from fnhooks.state import Best, State, Timing, modules, named
from fnhooks.storage import optimizers, weights
from fnhooks.storage.encoding import Encoder, decode
from fnhooks.verdicts import Verdict

_COUNTERS = ("step", "max_steps", "epoch", "epoch_step", "steps_per_epoch", "stop_reason", "paused")
_PER_RANK = ("metrics", "recorded_at", "memory")

FLAT_FSDP = (
    "with FullyShardedDataParallel, a checkpoint holds only rank 0's part of the optimizer, so it "
    "cannot be resumed from. Use fully_shard (FSDP2), or load_weights for the weights alone"
)


def take(run: Runtime) -> dict[str, Any]:
    """Everything that a resume needs. All ranks must call it; its tensors are the live ones."""
    state, place, names = run.state, run.place(), optimizers.parameter_names(run.state)
    changed = unsaved.summaries(state).items() - run.origin.stateless.items()
    metrics = {name: kept for name, v in state.metrics.items() if (kept := _kept(v)) is not None}
    recorded_at = {name: state.recorded_at.get(name, state.step) for name in metrics}
    mine = {
        "devices": devices(state),
        "rng": rng.capture(),
        "data": place,
        "block_rng": run.notes.get("block_rng"),
    }
    own = {"metrics": metrics, "recorded_at": recorded_at, "memory": state.memory}
    content = {
        "kind": "checkpoint",
        **{name: getattr(state, name) for name in _COUNTERS},
        **own,
        "best": {name: best._asdict() for name, best in state.best.items()},
        "timing": state.timing._asdict(),
        "model": weights.of(state.model),
        "model_names": weights.names_of(state.model),
        "optimizer": weights.of(state.optimizer),
        "optimizer_names": weights.names_of(state.optimizer),
        "optimizer_types": valmap(optimizers.type_of, named(state.optimizer)),
        "parameters": {k: optimizers.listed(v, names) for k, v in named(state.optimizer).items()},
        "unsaved": sorted(name for name, _ in changed if name in run.origin.stateless),
        "notes": dissoc(run.notes, "block_rng", "base"),
        "extras": _waiting(run) | weights.of(state.extras),
        "ranks": [mine],
        "run_id": run.bookmark.run_id,
        "at_limit": run.limits.ended(state),
    }
    loose = {k: v for k, v in content["extras"].items() if k not in modules(state.extras)}
    mine["on_device"] = list(placing.of({**own, "data": place, "extras": loose}))
    if ranks.world().size > 1:
        mine |= differences.from_rank_0(content) | ({} if ranks.is_main() else own)
        # Encoded first: that moves tensors off the device, and refuses on the rank at fault.
        encoder = Encoder(buffers={})
        message = {key: encoder.encode(value, key) for key, value in mine.items()}
        content["ranks"] = decode(ranks.gather(message, "a checkpoint"))
    return content


def devices(state: State) -> dict[str, int]:
    models = modules(state.model).values()
    return rng.devices_in_use(parameter for model in models for parameter in model.parameters())


def _waiting(run: Runtime) -> dict[str, Any]:
    """The loaded extras whose owner may still ask: all at first, and later the scalers."""
    first = run.state.step == run.origin.step
    return {k: v for k, v in run.origin.unclaimed.items() if first or k.startswith("backprop:")}


def _kept(value: Any) -> Any:
    """What is saved of a metric: numbers and text."""
    if isinstance(value, str) or (type(value) is torch.Tensor and value.numel() == 1):
        return value
    return arguments.scalar(value)


def own_part(saved: dict[str, Any], devices: dict[str, int]) -> dict[str, Any]:
    """This rank's metrics, memory, RNG and data position."""
    rank, size = ranks.world()[:2]
    common = {name: saved[name] for name in (*_PER_RANK, "extras")}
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
        **{name: saved[name] for name in _COUNTERS},
        **{name: own[name] for name in _PER_RANK},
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
        map(wrappers.is_flat_fsdp, named(state.model).values())
    )
    if sharded and state.optimizer is not None:
        raise ValueError(FLAT_FSDP)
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
    placing.restore(saved, wanted, own.get("devices", {}), devices(state))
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
