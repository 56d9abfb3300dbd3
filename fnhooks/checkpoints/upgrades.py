"""All that only the files of earlier releases need. Every other module reads today's content.

`upgrade` runs on each file and each header as it is read. The stored file never changes. To change
the format, raise `FORMAT`, and add a function to `_STEPS` that turns the last one into the new one.

What cannot be upgraded without the live run has a function of its own below. Those import torch's
modules when they are called, since the command line reads headers without torch.

`data/positions.py` reads the older positions itself. Up to version 2, "start" has "first", a kind
and a checksum for each leaf of the first batch, and "peek" may hold the "batches" themselves. The
keys "carried" and "recent_batches" of those versions are not read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from fnhooks.state import State

FORMAT = 3  # The version that is written, and the newest that is read.


def upgrade(saved: dict[str, Any]) -> None:
    """Turn a file's content into today's, in place. In a header, the tensors are placeholders."""
    for last_version, step in _STEPS:
        if saved["format"] <= last_version:
            step(saved)


def _add_missing_keys(saved: dict[str, Any]) -> None:
    """Versions 1 and 2 gained keys from release to release."""
    if saved.get("kind") == "best":
        saved.setdefault("at_end", True)  # So its weights are trusted, whatever the state's best.
    elif saved.get("kind") == "checkpoint":
        saved.setdefault("notes", {})
        saved.setdefault("max_counts", {})
        saved.setdefault("parameters", {})  # `name_parameters` fills it.
        saved.setdefault("non_finite", [])
        saved.setdefault("accumulated", [])
        for key in ("modules", "requires_grad", "gradients"):
            saved.setdefault(key, {})
        saved.setdefault("scheduled", True)
        saved.setdefault("milestone", False)
        for entry in saved["ranks"]:
            entry.setdefault("devices", {})
            entry.setdefault("on_device", [])
            entry.setdefault("block_rng", None)
            entry.setdefault("namespaces", {"kept": {}, "aliases": {}, "kinds": {}, "deleted": {}})


def _rename_rate_keys(saved: dict[str, Any]) -> None:
    """Our terms of a group's rate had names that an optimizer may have too."""
    stored = saved.get("optimizer") or {}
    state_dicts = stored.values() if saved.get("optimizer_names") else [stored]
    for state in state_dicts:
        groups = state.get("param_groups", ()) if isinstance(state, dict) else ()
        for group in groups:
            is_schedule_free = "train_mode" in group
            for key in ("scheduled_lr", "lr_factor", "lr_factors"):
                if key in group and not (is_schedule_free and key == "scheduled_lr"):
                    group[f"fnhooks_{key}"] = group.pop(key)


# In order, each step with the last version that needs it.
_STEPS: list[tuple[int, Callable[[dict[str, Any]], None]]] = [
    (2, _add_missing_keys),
    (2, _rename_rate_keys),
]


def what_is_lost(saved: dict[str, Any]) -> str | None:
    """The second release left out a rank's own values if they were too large for the file."""
    for entry in saved["ranks"]:
        if "too_large" in entry:
            return (
                f"the checkpoint lacks the other ranks' values, such as {entry['too_large']}, so "
                "all ranks go on with rank 0's models, optimizers and extras"
            )
    return None


def name_folders(notes_by_folder: dict[Any, Any], folders: Sequence[str]) -> None:
    """A folder's note was stored under its number among the folders that the run saves to."""
    numbers = [key for key in notes_by_folder if isinstance(key, int)]
    for number in numbers:
        note = notes_by_folder.pop(number)
        if number < len(folders):
            notes_by_folder[folders[number]] = note


def name_parameters(saved: dict[str, Any], state: State) -> None:
    """Give each optimizer a listing of its parameters, with today's names.

    The first release stored no listing, so its parameters are taken to be in the live order.
    """
    from fnhooks.checkpoints.storage import optimizers, weights
    from fnhooks.engine.kinds import by_name, modules_by_name

    renames = {}
    for owner, module in (modules_by_name(state.extras) | modules_by_name(state.model)).items():
        for former, current in _current_names(module).items():
            renames[weights.qualified_name(owner, former)] = weights.qualified_name(owner, current)

    listings = saved["parameters"]
    for name, optimizer in by_name(state.optimizer).items():
        if name in listings:
            listings[name] = [
                renames.get(entry, entry) if isinstance(entry, str) else entry
                for entry in listings[name]
            ]
        else:
            live_names = optimizers.parameter_names(state)
            listings[name] = optimizers.describe_parameters(optimizer, live_names)


def renamed_average(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The saved weights of an `ema` of this model, with today's names."""
    renames = {
        f"module.{former}": f"module.{current}" for former, current in _current_names(model).items()
    }
    return {renames.get(key, key): value for key, value in weights.items()}


def _current_names(model: nn.Module) -> dict[str, str]:
    """A tensor was named after its path in the model, and is now named as in the `state_dict`."""
    from fnhooks.wrappers import naming

    names_by_path = naming.plain_names_by_path(model)
    return {naming.plain_name(model, path): name for path, name in names_by_path.items()}
