"""What a checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from toolz import dissoc, valmap
from torch import nn

from fnhooks.base import arguments, extras, notes, ranks, rng
from fnhooks.base.fingerprints import digest
from fnhooks.base.kinds import modules, named
from fnhooks.data.feed import Feed
from fnhooks.resume import bookmarks
from fnhooks.run.runtime import Runtime
from fnhooks.state import State
from fnhooks.storage import optimizers, per_rank, weights
from fnhooks.wrappers import device_map

COUNTERS = ("step", "max_steps", "epoch", "epoch_step", "steps_per_epoch", "stop_reason", "paused")
# The name of `backprop`'s scaler among the extras. A second scaler has "#2" after it.
SCALER_EXTRA = "backprop:scaler"
PER_RANK = ("metrics", "recorded_at", "memory")

FLAT_FSDP = (
    "with FullyShardedDataParallel, a checkpoint holds only rank 0's part of the optimizer, so it "
    "cannot be resumed from. Use fully_shard (FSDP2), or load_weights for the weights alone"
)


def take(
    run: Runtime, feed: Feed | None, unclaimed: dict[str, Any], stateless: dict[str, int]
) -> dict[str, Any]:
    """Everything that a resume needs. All ranks must call it; its tensors are the live ones.

    `unclaimed` are loaded extras with no owner yet. `stateless` is the first `unsaved.summaries`.
    """
    state, place, names = (
        run.state,
        bookmarks.stored_position(run, feed),
        optimizers.parameter_names(run.state),
    )
    changed = summaries(state).items() - stateless.items()
    metrics = {name: kept for name, v in state.metrics.items() if (kept := _kept(v)) is not None}
    recorded_at = {name: state.recorded_at.get(name, state.step) for name in metrics}
    mine = {
        "devices": devices(state),
        "rng": rng.capture(),
        "data": place,
        "block_rng": run.notes.get(notes.BLOCK_RNG),
    }
    own = {"metrics": metrics, "recorded_at": recorded_at, "memory": state.memory}
    # At first any owner may still ask for its extra, and later only a scaler's.
    is_first = state.step == run.origin.step
    waiting = {k: v for k, v in unclaimed.items() if is_first or k.startswith(SCALER_EXTRA)}
    content = {
        "kind": "checkpoint",
        **{name: getattr(state, name) for name in COUNTERS},
        **own,
        "best": {name: best._asdict() for name, best in state.best.items()},
        "timing": state.timing._asdict(),
        "model": weights.state_dict_of(state.model),
        "model_names": weights.names_of(state.model),
        "optimizer": weights.state_dict_of(state.optimizer),
        "optimizer_names": weights.names_of(state.optimizer),
        "optimizer_types": valmap(optimizers.type_of, named(state.optimizer)),
        "parameters": {
            k: optimizers.describe_parameters(v, names) for k, v in named(state.optimizer).items()
        },
        "unsaved": sorted(name for name, _ in changed if name in stateless),
        "notes": dissoc(run.notes, *notes.NOT_STORED_AS_NOTES),
        **config_of(run.notes),
        "extras": waiting | weights.state_dict_of(state.extras),
        "ranks": [mine],
        "run_id": run.bookmark.run_id,
        "at_limit": run.limits.have_ended(state),
    }
    loose = {k: v for k, v in content["extras"].items() if k not in modules(state.extras)}
    mine["on_device"] = [
        *device_map.of({**own, "data": place, "extras": loose}),
        *device_map.left_to_us(content),
    ]
    if ranks.world().size > 1:
        mine |= per_rank.split_off(content, modules(state.model))
        content["ranks"] = per_rank.gather_parts(mine if ranks.is_main() else mine | own)
    return content


def config_of(run_notes: dict[str, Any]) -> dict[str, Any]:
    """The entry `config` of a file, if the run has one."""
    return {"config": run_notes[notes.CONFIG]} if notes.CONFIG in run_notes else {}


def devices(state: State) -> dict[str, int]:
    models = modules(state.model).values()
    return rng.devices_in_use(parameter for model in models for parameter in model.parameters())


def _kept(value: Any) -> Any:
    """What is saved of a metric: numbers and text."""
    if isinstance(value, str) or (type(value) is torch.Tensor and value.numel() == 1):
        return value
    return arguments.scalar(value)


def _stateless(state: State) -> Iterator[tuple[str, Any]]:
    for owner, value in [*named(state.model).items(), *state.extras.items()]:
        if isinstance(value, nn.Module):
            # Of a model's many modules without weights, only torchmetrics' are known to count.
            inner = value.named_modules(prefix=owner or "model")
            metrics = {name: part for name, part in inner if hasattr(part, "metric_state")}
            yield from ((name, part) for name, part in metrics.items() if not part.state_dict())
            if metrics or owner not in state.extras or next(value.parameters(), None) is not None:
                continue
        if (
            owner in state.extras
            and not extras.is_generator_or_namespace(value)
            and not hasattr(value, "__iter__")
            and _saves_nothing(value)
        ):
            yield owner, value


def _saves_nothing(value: Any) -> bool:
    try:
        saved = value.state_dict()
    except Exception:  # It may have none before its first step, which is for a save to report.
        return False
    return saved is None or (isinstance(saved, dict) and not saved)


def summaries(state: State) -> dict[str, int]:
    """A digest of each such object, which changes when its counts do."""
    fields = {
        name: dissoc(getattr(part, "__dict__", {}), "training") for name, part in _stateless(state)
    }
    return {name: digest([_lengths(own), own], width=256) for name, own in fields.items()}


def _lengths(fields: dict[str, Any]) -> list[int]:
    return [len(value) for value in fields.values() if isinstance(value, list | dict | set)]
