"""What a checkpoint holds. A snapshot is that dict in memory, before it is written to a file.

    take                 the kind of file, the run's id, the notes and the config
      _progress          the step and other counters, the best values and the timing
      _recorded_values   the metrics and the hooks' memory
      _objects           the `state_dict` of each model, optimizer and extra
      ModelState         changed attributes, and gradients that wait for an update
      "ranks"            a list with one `_rank_entry` for each rank

The top level has rank 0's values. The entry of any other rank also has its own recorded values, and
whatever its objects hold that rank 0's do not. When it writes the file, `saving.Saver` adds the
keys "scheduled", "milestone" and "non_finite", and with `trainable_only` the key "base".

To add a field, put it in one of those functions, read it back in `restoring.py`, and give stored
files a value for it in `upgrades.py`. A field of `State` that is plain data and the same on all
ranks is saved and read once its name is in `COUNTERS`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from fnhooks.checkpoints.resume.model_state import ModelState
from fnhooks.checkpoints.storage import optimizers, per_rank, weights
from fnhooks.engine import arguments, notes, ranks
from fnhooks.engine.kinds import by_name, is_array, is_optimizer, modules_by_name
from fnhooks.engine.scope import Scope
from fnhooks.extras import namespaces
from fnhooks.extras.namespaces import Origins
from fnhooks.extras.object_parts import KeyPath, of_module
from fnhooks.state import State, expected_steps
from fnhooks.training.step import SCALER_EXTRA
from fnhooks.wrappers import naming, optim, parallel, rng, serialization

if TYPE_CHECKING:
    from fnhooks.loop import Run

# The fields of `State` that are stored as they are, under their own names.
COUNTERS = ("step", "max_steps", "epoch", "epoch_step", "steps_per_epoch", "stop_reason", "paused")
# The fields of `State` in which the ranks differ. They are the keys of `_recorded_values`.
PER_RANK = ("metrics", "recorded_at", "memory")


def take(run: Run, scope: Scope, unclaimed: dict[str, Any]) -> dict[str, Any]:
    """Everything that a resume needs. All ranks must call it. Its tensors are the live ones.

    Args:
        unclaimed: The extras of the loaded checkpoint that no hook has asked for so far.
    """
    state = run.state
    position = run.feed.position(state) if run.feed else run.bookmark.position
    recorded = _recorded_values(state)
    namespace_notes = scope.shared(Origins).notes_on(state.extras, for_saving=True)
    rank_entry = _rank_entry(run, position)
    rank_entry["namespaces"] = namespace_notes._asdict()
    run.notes[notes.KEY_OWNERS] = dict(run.claims.descriptions)
    content = {
        "kind": "checkpoint",
        "run_id": run.bookmark.run_id,
        **_progress(state),
        **recorded,
        **_objects(state, _still_claimable(run, unclaimed)),
        "at_limit": run.limits.have_ended(state),  # Ended by `max_steps` or the like, not a hook.
        **scope.shared(ModelState).entries(state),
        "notes": {k: v for k, v in run.notes.items() if k not in notes.NOT_STORED_AS_NOTES},
        **config_entry(run.notes),
        "ranks": [rank_entry],
    }
    rank_entry["on_device"] = _device_map(state, content, position)
    if ranks.world().size > 1:
        rank_entry |= per_rank.find_differences(content, modules_by_name(state.model))
        if not ranks.is_main():
            rank_entry |= recorded
        content["ranks"] = per_rank.gather_parts(rank_entry)
    return content


def refuse_flat_fsdp(state: State, rank_count: int) -> None:
    models = by_name(state.model).values()
    if rank_count > 1 and any(map(parallel.uses_fsdp1, models)):
        raise ValueError(
            "with FullyShardedDataParallel, a checkpoint holds only rank 0's part of the "
            "optimizer, so it cannot be resumed from. Use fully_shard (FSDP2), or load_weights "
            "for the weights alone"
        )


def _progress(state: State) -> dict[str, Any]:
    return {
        **{name: getattr(state, name) for name in COUNTERS},
        "best": {metric: best._asdict() for metric, best in state.best.items()},
        "timing": state.timing._asdict(),
        "max_counts": dict(state.max_counts),
        "expected_steps": expected_steps(state),  # Only for the table of runs.
    }


def _recorded_values(state: State) -> dict[str, Any]:
    metrics = {}
    for name, value in state.metrics.items():
        storable = _storable_metric(value)
        if storable is not None:
            metrics[name] = storable
    return {
        "metrics": metrics,
        "recorded_at": {name: state.recorded_at.get(name, state.step) for name in metrics},
        "memory": state.memory,
    }


def _objects(state: State, unclaimed: dict[str, Any]) -> dict[str, Any]:
    """The models, optimizers and extras. A "..._names" is None unless the state has a mapping."""
    parameter_names = optimizers.parameter_names(state)
    optimizers_by_name = by_name(state.optimizer)
    return {
        "model": weights.state_dict_of(state.model),
        "model_names": weights.names_of(state.model),
        "optimizer": weights.state_dict_of(state.optimizer),
        "optimizer_names": weights.names_of(state.optimizer),
        "optimizer_types": {
            name: optimizers.type_of(value) for name, value in optimizers_by_name.items()
        },
        # Each optimizer's parameters, so that its moments find them again in another order.
        "parameters": {
            name: optimizers.describe_parameters(optimizer, parameter_names)
            for name, optimizer in optimizers_by_name.items()
        },
        "extras": unclaimed | weights.extras_to_save(state.extras),
    }


def objects_by_path(state: State) -> dict[KeyPath, Any]:
    """The models, optimizers and other extras, and those of their parts that a namespace may hold.

    Checkpoints store these paths.
    """
    fields = {
        "model": by_name(state.model),
        "extras": state.extras,
        "optimizer": by_name(state.optimizer),
    }
    objects: dict[KeyPath, Any] = {}
    for field, holders in fields.items():
        for name, holder in holders.items():
            if not namespaces.is_namespace(holder):
                objects[field, name] = holder
                objects |= {(field, name, key): part for key, part in _parts(holder).items()}
    return objects


def _parts(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, torch.nn.Module):
        return {naming.plain_name(holder, ".".join(keys)): part for keys, part in of_module(holder)}
    if is_optimizer(holder):
        return dict(enumerate(optim.parameters(holder)))
    attributes = getattr(holder, "__dict__", {})
    return {name: value for name, value in attributes.items() if is_array(value)}


def _rank_entry(run: Run, position: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "devices": devices(run.state),
        "rng": rng.capture(),
        "data": position,
        "block_rng": run.notes.get(notes.BLOCK_RNG),
    }


def config_entry(run_notes: dict[str, Any]) -> dict[str, Any]:
    """The entry "config" of a checkpoint or a best file, if the run has a config."""
    if notes.CONFIG in run_notes:
        return {"config": run_notes[notes.CONFIG]}
    return {}


def devices(state: State) -> dict[str, int]:
    """For each kind of accelerator that the run uses, the index of its device."""
    models = modules_by_name(state.model).values()
    return rng.devices_in_use(parameter for model in models for parameter in model.parameters())


def _storable_metric(value: Any) -> Any:
    """Only numbers and text are saved. For anything else, such as an image, this gives None."""
    is_tensor_of_one_number = type(value) is torch.Tensor and value.numel() == 1
    if isinstance(value, str) or is_tensor_of_one_number:
        return value
    return arguments.as_scalar(value)


def _still_claimable(run: Run, unclaimed: dict[str, Any]) -> dict[str, Any]:
    """Until the first step any hook may still ask for its extra. Later, only a scaler may come."""
    if run.state.step == run.origin.step:
        return unclaimed
    return {name: value for name, value in unclaimed.items() if name.startswith(SCALER_EXTRA)}


def _device_map(
    state: State, content: dict[str, Any], position: dict[str, Any] | None
) -> serialization.DeviceMap:
    """The device of each tensor that no `load_state_dict` is going to put back on its device."""
    module_extras = modules_by_name(state.extras)
    plain_data = {name: content[name] for name in (*PER_RANK, "modules")}
    plain_data["data"] = position
    plain_data["extras"] = {k: v for k, v in content["extras"].items() if k not in module_extras}
    return [
        *serialization.find_device_tensors(plain_data),
        *serialization.not_moved_by_load_state_dict(content),
    ]
