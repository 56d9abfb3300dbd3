"""What a checkpoint holds."""

from __future__ import annotations

from typing import Any

import torch
from toolz import dissoc, valmap

from fnhooks.base import arguments, ranks, rng
from fnhooks.base.kinds import modules, named
from fnhooks.resume import aiming, unsaved
from fnhooks.run.layers import LayerScope
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import differences, optimizers, weights
from fnhooks.wrappers import placing

COUNTERS = ("step", "max_steps", "epoch", "epoch_step", "steps_per_epoch", "stop_reason", "paused")
CONFIG = "run_record:config"  # In `Scope.notes`.
PER_RANK = ("metrics", "recorded_at", "memory")

FLAT_FSDP = (
    "with FullyShardedDataParallel, a checkpoint holds only rank 0's part of the optimizer, so it "
    "cannot be resumed from. Use fully_shard (FSDP2), or load_weights for the weights alone"
)


def take(scope: LayerScope, unclaimed: dict[str, Any], stateless: dict[str, int]) -> dict[str, Any]:
    """Everything that a resume needs. All ranks must call it; its tensors are the live ones.

    `unclaimed` are loaded extras with no owner yet. `stateless` is the first `unsaved.summaries`.
    """
    state, place, names = scope.state, aiming.place(scope), optimizers.parameter_names(scope.state)
    changed = unsaved.summaries(state).items() - stateless.items()
    metrics = {name: kept for name, v in state.metrics.items() if (kept := _kept(v)) is not None}
    recorded_at = {name: state.recorded_at.get(name, state.step) for name in metrics}
    mine = {
        "devices": devices(state),
        "rng": rng.capture(),
        "data": place,
        "block_rng": scope.notes.get("block_rng"),
    }
    own = {"metrics": metrics, "recorded_at": recorded_at, "memory": state.memory}
    # At first any owner may still ask for its extra, and later only a scaler's.
    is_first = state.step == scope.first_step
    waiting = {k: v for k, v in unclaimed.items() if is_first or k.startswith("backprop:")}
    content = {
        "kind": "checkpoint",
        **{name: getattr(state, name) for name in COUNTERS},
        **own,
        "best": {name: best._asdict() for name, best in state.best.items()},
        "timing": state.timing._asdict(),
        "model": weights.of(state.model),
        "model_names": weights.names_of(state.model),
        "optimizer": weights.of(state.optimizer),
        "optimizer_names": weights.names_of(state.optimizer),
        "optimizer_types": valmap(optimizers.type_of, named(state.optimizer)),
        "parameters": {k: optimizers.listed(v, names) for k, v in named(state.optimizer).items()},
        "unsaved": sorted(name for name, _ in changed if name in stateless),
        "notes": dissoc(scope.notes, "block_rng", "base", CONFIG),
        **config_of(scope),
        "extras": waiting | weights.of(state.extras),
        "ranks": [mine],
        "run_id": scope.run_id,
        "at_limit": scope.at_limit,
    }
    loose = {k: v for k, v in content["extras"].items() if k not in modules(state.extras)}
    mine["on_device"] = [
        *placing.of({**own, "data": place, "extras": loose}),
        *placing.left_to_us(content),
    ]
    if ranks.world().size > 1:
        mine |= differences.set_apart(content, modules(state.model))
        content["ranks"] = differences.everyones(mine if ranks.is_main() else mine | own)
    return content


def config_of(scope: Scope) -> dict[str, Any]:
    """The entry `config` of a file, if the run has one."""
    return {"config": scope.notes[CONFIG]} if CONFIG in scope.notes else {}


def devices(state: State) -> dict[str, int]:
    models = modules(state.model).values()
    return rng.devices_in_use(parameter for model in models for parameter in model.parameters())


def _kept(value: Any) -> Any:
    """What is saved of a metric: numbers and text."""
    if isinstance(value, str) or (type(value) is torch.Tensor and value.numel() == 1):
        return value
    return arguments.scalar(value)
