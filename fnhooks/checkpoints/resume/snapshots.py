"""What a checkpoint holds, and putting that back. A snapshot is that dict in memory.

    take                 the kind of file, the run's id, the notes and the config
      _progress          the step and other counters, the best values and the timing
      _recorded_values   the metrics and the hooks' memory
      _objects           the `state_dict` of each model, optimizer and extra
      ModelState         changed attributes, and gradients that wait for an update
      "ranks"            a list with one `_rank_entry` for each rank

The top level has rank 0's values. The entry of any other rank also has its own recorded values, and
whatever its objects hold that rank 0's do not. When it writes the file, `saving.Saver` adds the
keys "scheduled", "milestone" and "non_finite", and with `trainable_only` the key "base".

To add a field, put it in one of those functions, read it back further down, and give stored
files a value for it in `upgrades.py`. A field of `State` that is plain data and the same on all
ranks is saved and read once its name is in `COUNTERS`.

A resume calls `for_this_rank`, `with_plain_data` and `load_objects`, in that order. A roll-back
calls `roll_back_objects`, which loads less.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from toolz import dissoc, get_in, groupby, keyfilter

from fnhooks.checkpoints import upgrades
from fnhooks.checkpoints.resume.model_state import ModelState
from fnhooks.checkpoints.storage import optimizers, per_rank, shards, weights
from fnhooks.data import seeking
from fnhooks.data.feed import feed_of
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import arguments, notes, ranks
from fnhooks.engine.kinds import by_name, is_array, is_generator, is_optimizer, modules_by_name
from fnhooks.engine.scope import Scope
from fnhooks.extras import namespaces, stateful
from fnhooks.extras.namespace_loading import NamespaceLoader
from fnhooks.extras.namespaces import Notes, Origins, is_namespace, walk_extras
from fnhooks.extras.object_parts import KeyPath, of_module
from fnhooks.state import Best, State, Timing, expected_steps
from fnhooks.training import optimizer_settings
from fnhooks.training.step import SCALER_EXTRA
from fnhooks.training.sums import FormerRanks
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
    plain_data["extras"] = dissoc(content["extras"], *module_extras)
    state_dicts = {name: content[name] for name in ("model", "optimizer")}
    state_dicts["extras"] = dissoc(content["extras"], *plain_data["extras"])
    return [
        *serialization.find_device_tensors(plain_data),
        *serialization.not_moved_by_load_state_dict(state_dicts),
    ]


# Restoring plain data: counters, metrics, memory, the RNG state and the position in the data.


def for_this_rank(
    state: State, saved: dict[str, Any], path: object, scope: Scope
) -> dict[str, Any]:
    """The checkpoint with this rank's metrics, memory, RNG state and position at its top level.

    What this rank's models, optimizers and extras held of their own is put into `saved` itself.
    """
    world = ranks.world()
    entries = saved["ranks"]
    live_devices = devices(state)
    if world.rank < len(entries):
        rng.remap_devices(entries[world.rank], entries[world.rank]["devices"], live_devices)
    if len(entries) == world.size:
        per_rank.apply_differences(saved, world.rank)
        if loss := upgrades.what_is_lost(saved):
            scope.shared(ResumeStatus).inexact(loss)
        rank_entry = entries[world.rank]
    else:
        rank_entry = _entry_for_another_world_size(saved, path, scope)
    merged: dict[str, Any] = saved | rank_entry
    _move_to_devices(state, merged, rank_entry["on_device"], scope.shared(Origins))
    return merged


def with_plain_data(state: State, saved: dict[str, Any], rank_values: dict[str, Any]) -> State:
    """The state with the checkpoint's plain data. `rank_values` is what `for_this_rank` gave."""
    return state.evolve(
        **{name: saved[name] for name in COUNTERS},
        **{name: rank_values[name] for name in PER_RANK},
        best={metric: Best(**best) for metric, best in saved["best"].items()},
        timing=Timing(**saved["timing"]),
        max_counts=saved["max_counts"],
    )


def _entry_for_another_world_size(
    saved: dict[str, Any], path: object, scope: Scope
) -> dict[str, Any]:
    """Every rank goes on from rank 0's entry, but with an RNG state of its own."""
    world = ranks.world()
    entries = saved["ranks"]
    if per_rank.has_rank_weights(saved):
        raise ValueError(
            f"{path} holds other weights for each of {len(entries)} ranks, as in a pipeline, so a "
            f"resume needs that many ranks, got {world.size}"
        )
    scope.shared(FormerRanks).memories.extend((saved | entry)["memory"] for entry in entries)
    position = entries[0]["data"]
    if position is None:
        seeking.warn_of_other_ranks(scope.shared(ResumeStatus), len(entries), world.size)
    else:
        position = position | {"ranks": len(entries)}  # The data may yet keep its order.
    is_new_rank = world.rank >= len(entries)
    rng_state = rng.capture() if is_new_rank else entries[world.rank]["rng"]
    return dict(entries[0]) | {"rng": rng_state, "block_rng": None, "data": position}


def _saved_entry(saved: dict[str, Any]) -> Any:
    """The entry of the rank whose models and extras this one goes on with."""
    world = ranks.world()
    return saved["ranks"][world.rank if len(saved["ranks"]) == world.size else 0]


def _namespace_notes(saved: dict[str, Any]) -> Notes:
    return Notes(**_saved_entry(saved)["namespaces"])


def _move_to_devices(
    state: State, saved: dict[str, Any], placements: serialization.DeviceMap, origins: Origins
) -> None:
    """Move the listed tensors of `saved` to the devices that they were saved from."""
    # What an extra copies into a tensor of its own stays on the CPU, to need no more memory.
    notes = _namespace_notes(saved)
    paths = list(stateful.paths_loaded_in_place(origins, notes, saved["extras"]))
    for name, extra in state.extras.items():
        if (name,) not in notes.kinds:
            keys = stateful.keys_loaded_in_place(extra, saved["extras"].get(name))
            paths += [(name, key) for key in keys]
    copied_in_place = {("extras", *path) for path in paths}
    to_move = [(keys, device) for keys, device in placements if keys not in copied_in_place]
    saved_devices = _saved_entry(saved)["devices"]
    serialization.restore_devices(saved, to_move, saved_devices, devices(state))


# Restoring objects: models, optimizers and extras.


class _OptimizerMatch(NamedTuple):
    """A live optimizer, with what is to be loaded into it."""

    optimizer: Any
    state_dict: Any  # Already adapted to the live parameters.
    saved_parameters: list[Any]  # Their names, or their values.
    order: list[int | None]  # For each live parameter, its index among the saved ones.


def load_objects(state: State, saved: dict[str, Any], path: object, scope: Scope) -> dict[str, Any]:
    """For a resume, check that all objects fit, and only then load them.

    Returns the saved extras that the state lacks.
    """
    extra_names = [name for name in state.extras if name in saved["extras"]]
    with _naming_the_file(path):
        _check_optimizer_kinds(state, saved)
        schedulers = optimizer_settings.schedulers(state).values()
        scheduled_ids = {id(optim.bare_optimizer(one.optimizer)) for one in schedulers}
        reordered = functools.partial(optimizers.reordered, scheduled_ids=scheduled_ids)
        matches = _match_optimizers(state, saved, adapt=reordered)
        models = _checked_models(state, saved)
        for match in matches:
            optimizers.check_shapes(match.optimizer, match.state_dict)
        for name in extra_names:
            weights.check_fit(state.extras[name], saved["extras"][name])
    dtype_changes = _dtype_changes(state, saved)
    if dtype_changes:
        scope.shared(ResumeStatus).inexact(f"the parameter {min(dtype_changes.values())}")
    scope.shared(ModelState).restore_attributes(state, saved)
    _load(models, matches, dtype_changes)
    _load_extras(state, saved, extra_names, scope.shared(Origins))
    scope.shared(ModelState).restore_gradients(state, saved)
    return {name: value for name, value in saved["extras"].items() if name not in state.extras}


def roll_back_objects(state: State, saved: dict[str, Any], path: object, scope: Scope) -> None:
    """For a roll-back, load what training has changed.

    The learning rates go on. So do schedulers and generators, also within a namespace, and
    whatever the data uses of the extras, but for modules. A module's plain attributes and
    `requires_grad` stay too, since the hook that has set them does not fire again.
    """
    _prepare_for_this_rank(state, saved, scope.shared(Origins))
    with _naming_the_file(path):
        models = _checked_models(state, saved)
    matches = _match_optimizers(state, saved, adapt=optimizers.with_live_settings)
    untouched_ids = _ids_that_go_on(state, scope)
    extra_names = [
        name
        for name, extra in state.extras.items()
        if name in saved["extras"] and id(extra) not in untouched_ids
    ]
    _load(models, matches, _dtype_changes(state, saved))
    _load_extras(state, saved, extra_names, scope.shared(Origins), untouched_ids)
    passed_over = keyfilter(lambda name: name not in extra_names, state.extras)
    # The data may use a namespace with a module in it.
    for keys, value in walk_extras(passed_over):
        stored = get_in(keys, saved["extras"])
        if isinstance(value, torch.nn.Module) and isinstance(stored, dict):
            weights.load(value, stored)
    scope.shared(ModelState).drop_waiting_gradients(state)
    for match in matches:
        optimizers.add_missing_moments(match.optimizer)


def _checked_models(state: State, saved: dict[str, Any]) -> list[tuple[Any, Any]]:
    pairs = weights.pair_with_saved(state.model, saved, "model")
    for model, state_dict in pairs:
        weights.check_fit(model, state_dict)
    return pairs


def _match_optimizers(
    state: State, saved: dict[str, Any], adapt: Callable[[Any, Any, list[int | None]], Any]
) -> list[_OptimizerMatch]:
    """`adapt(optimizer, saved state_dict, order)` gives the `state_dict` that is to be loaded."""
    pairs = weights.pair_with_saved(state.optimizer, saved, "optimizer")
    upgrades.name_parameters(saved, state)
    matches = []
    for name, (optimizer, state_dict) in zip(by_name(state.optimizer), pairs, strict=True):
        saved_parameters = saved["parameters"][name]
        order = optimizers.match_parameters(optimizer, state, saved_parameters)
        adapted = adapt(optimizer, state_dict, order)
        matches.append(_OptimizerMatch(optimizer, adapted, saved_parameters, order))
    return matches


def _load(
    model_pairs: Iterable[tuple[Any, Any]],
    matches: Iterable[_OptimizerMatch],
    dtype_changes: dict[int, str],
) -> None:
    """Each pair is a live object and its saved `state_dict`."""
    for model, state_dict in model_pairs:
        weights.load(model, state_dict)
    for match in matches:
        optimizers.load(match.optimizer, match.state_dict, dtype_changes)
        optimizers.load_loose_parameters(match.optimizer, match.order, match.saved_parameters)


def _load_extras(
    state: State,
    saved: dict[str, Any],
    names: list[str],
    origins: Origins,
    untouched_ids: Collection[int] = (),
) -> None:
    notes = _namespace_notes(saved)
    loader = NamespaceLoader(origins, notes, untouched_ids)
    noted = [name for name in names if is_namespace(state.extras[name]) and (name,) in notes.kinds]
    for name in names:
        if name not in noted:
            weights.load(state.extras[name], saved["extras"][name])
    for name in noted:  # These come last, since they may hold parts of the others.
        loader.load(name, state.extras[name], shards.read_and_place(saved["extras"][name]))


def _dtype_changes(state: State, saved: dict[str, Any]) -> dict[int, str]:
    """By their ids, the parameters that have another dtype than in the file, each described."""
    model_pairs = weights.pair_with_saved(state.model, saved, "model")
    extra_pairs = [(extra, saved["extras"].get(name, {})) for name, extra in state.extras.items()]
    return weights.dtype_changes(model_pairs + extra_pairs)


@contextlib.contextmanager
def _naming_the_file(path: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} is sound but does not fit this run: {error}") from None


def _check_optimizer_kinds(state: State, saved: dict[str, Any]) -> None:
    """Raise unless the file holds whole optimizers, with the live ones' names and classes."""
    weights.pair_with_saved(state.optimizer, saved, "optimizer")  # It raises if the names differ.
    if state.optimizer is not None:
        refuse_flat_fsdp(state, len(saved["ranks"]))
    for name, optimizer in by_name(state.optimizer).items():
        saved_type = saved["optimizer_types"][name]
        live_type = optimizers.type_of(optimizer)
        if saved_type != live_type:
            raise ValueError(f"its optimizer is {saved_type}, not {live_type}")


def _prepare_for_this_rank(state: State, saved: dict[str, Any], origins: Origins) -> None:
    """Give the models and extras in `saved` this rank's own values and devices."""
    world = ranks.world()
    if len(saved["ranks"]) == world.size:
        per_rank.apply_differences(saved, world.rank)
    placements = _saved_entry(saved)["on_device"]
    of_objects = [(keys, device) for keys, device in placements if keys[0] in ("model", "extras")]
    _move_to_devices(state, saved, of_objects, origins)


def _ids_that_go_on(state: State, scope: Scope) -> set[int]:
    """The ids of the objects that a roll-back leaves as they are."""
    feed = feed_of(scope)
    ids = feed.cursor.data_parts.ids_in_use if feed else set()
    in_namespaces = [value for _, value in walk_extras(state.extras)]
    for value in (*state.extras.values(), *in_namespaces):
        if is_generator(value) or optimizer_settings.is_scheduler(optim.bare_scheduler(value)):
            ids.add(id(value))
    return ids


# Finding what a hook has stored, after hooks of its kind were added, removed or reordered.
#
# Hooks that want the same key get `key`, `key#2` and so on, in their order. So a checkpoint also
# describes the owner of each key, and a resume gives each entry to the hook that is most like it.


def best_matches(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Pair old keys with new ones, the most alike descriptions first.

    They need not be equal, since a description may hold a file's path, and the folder may be moved.
    """
    matches = {key: key for key in old if new.get(key) == old[key]}
    old_keys = [key for key in old if key not in matches]
    new_keys = [key for key in new if key not in matches]

    def likeness(pair: tuple[str, str]) -> tuple[float, bool]:
        old_key, new_key = pair
        matcher = difflib.SequenceMatcher(a=old[old_key], b=new[new_key], autojunk=False)
        return matcher.ratio(), old_key == new_key

    pairs = sorted(itertools.product(old_keys, new_keys), key=likeness, reverse=True)
    for old_key, new_key in pairs:
        if old_key not in matches and new_key not in matches.values():
            matches[old_key] = new_key
    return matches


def renumber(saved: dict[str, Any], owners: Mapping[str, str]) -> None:
    """Change the keys of a checkpoint's memory and notes to those that their owners have now."""
    saved_owners = saved["notes"].get(notes.KEY_OWNERS, {})
    keys_now = groupby(_without_number, owners)
    renames: dict[str, str | None] = {}  # From an old key to the new one, or to None to drop it.
    for family, old_keys in groupby(_without_number, saved_owners).items():
        new_keys = keys_now.get(family, [])
        if len(old_keys) == len(new_keys) == 1:
            continue
        old = {key: saved_owners[key] for key in old_keys}
        new = {key: owners[key] for key in new_keys}
        # Drop what is stored under today's keys, unless a match moves it to another.
        renames |= dict.fromkeys(new_keys)
        renames |= best_matches(old, new)
    saved["notes"] = _renamed(saved["notes"], renames)
    for part in (saved, *saved["ranks"]):
        if "memory" in part:
            part["memory"] = _renamed(part["memory"], renames)


def _without_number(key: str) -> str:
    return re.sub(r"#\d+$", "", key)


def _renamed(entries: Mapping[str, Any], renames: Mapping[str, str | None]) -> dict[str, Any]:
    pairs = [(renames.get(key, key), value) for key, value in entries.items()]
    return {key: value for key, value in pairs if key is not None}
