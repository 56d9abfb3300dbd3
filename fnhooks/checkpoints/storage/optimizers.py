"""Loading an optimizer's state onto the same parameters that it was saved for.

torch matches saved moments to parameters by position, so a script that lists its parameters in
another order would silently get the wrong moments. A checkpoint therefore stores a `listing` too,
with each parameter's name. From that, `match_parameters` finds the `order`:

    listing in the file    ["fc.weight", "fc.bias"]
    live parameters        [fc.bias, fc.weight, head.weight]
    order                  [1, 0, None]

So `order[position]`, for a parameter's position in the live optimizer, is its index in the listing.

`reordered` (for a resume) or `with_live_settings` (for a roll-back) applies the order to the
saved `state_dict`, and `load` loads the result.

A "loose" parameter is one that no module of the state holds, such as a learned temperature. It has
no name and is saved nowhere else, so the listing holds its value.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn

from fnhooks.checkpoints.storage import shards
from fnhooks.checkpoints.storage.weights import qualified_name
from fnhooks.engine.kinds import by_name, modules_by_name
from fnhooks.engine.messages import warn
from fnhooks.state import State
from fnhooks.wrappers import naming, optim

# The keys of a parameter group that the script or a scheduler sets, and training does not.
_SETTINGS = {
    "alpha",
    "base_momentum",
    "betas",
    "dampening",
    "eps",
    "lr",
    "max_lr",
    "max_momentum",
    "min_lr",
    "momentum",
    "name",
    "swa_lr",
    "weight_decay",
    *optim.RATE_KEYS,
}
_MOMENTS_SHAPED_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


# The moments that an optimizer keeps only if a setting is on: each with that setting, and with a
# sibling that this kind of optimizer always has.
_OPTIONAL_MOMENTS = (
    ("max_exp_avg_sq", "amsgrad", "exp_avg_sq"),  # Adam
    ("momentum_buffer", "momentum", "square_avg"),  # RMSprop
    ("grad_avg", "centered", "square_avg"),  # RMSprop
)


# Describing an optimizer


def type_of(optimizer: Any) -> str:
    """The name of the optimizer's class, without any wrapper."""
    return type(optim.bare_optimizer(optimizer)).__name__


def parameter_names(state: State) -> dict[int, str]:
    """The name of each parameter of the state's modules, by its id."""
    owners = [*modules_by_name(state.model).items(), *modules_by_name(state.extras).items()]
    names = {}
    # In reverse, so that a shared parameter ends up named after its first owner.
    for owner_name, module in reversed(owners):
        for key, parameter in naming.named_parameters(module):
            names[id(parameter)] = qualified_name(owner_name, key)
    return names


def held_names(state: State) -> dict[str, set[str]]:
    """For each optimizer, the names of the models' parameters that it holds."""
    names = parameter_names(state)
    return {
        name: {names[id(one)] for one in optim.parameters(optimizer) if id(one) in names}
        for name, optimizer in by_name(state.optimizer).items()
    }


def take_out(state: State, names_by_optimizer: dict[str, list[str]]) -> None:
    """Take these parameters out of the groups again, as a hook had before the save."""
    names = parameter_names(state)
    for name, optimizer in by_name(state.optimizer).items():
        if gone := set(names_by_optimizer.get(name, ())):
            for group in optimizer.param_groups:
                group["params"] = [one for one in group["params"] if names.get(id(one)) not in gone]


def describe_parameters(optimizer: Any, names: dict[int, str]) -> list[Any]:
    """The listing to save: each parameter's name, or its value if it is loose."""
    return [names.get(id(parameter), parameter) for parameter in optim.parameters(optimizer)]


def _groups(optimizer: Any) -> Any:
    return getattr(optimizer, "param_groups", ())


def _is_from_torch(optimizer: Any) -> bool:
    return type(optim.bare_optimizer(optimizer)).__module__.startswith("torch.optim")


def _has_torch_layout(stored: Any) -> bool:
    return isinstance(stored, dict) and "state" in stored and "param_groups" in stored


# Finding the order


def match_parameters(optimizer: Any, state: State, listing: list[Any]) -> list[int | None]:
    """The order: for each live parameter, its index in the file, or None if it is not there."""
    live = optim.parameters(optimizer)
    names = parameter_names(state)
    order = _match_by_name(live, names, listing)
    if None in order and len(listing) == len(live):
        order = _match_renamed_by_position(order, listing, set(names.values()))

    # A loose parameter of another shape cannot be the one that was saved.
    for position, index in enumerate(order):
        if index is None or isinstance(listing[index], str):
            continue
        if list(listing[index].shape) != list(live[position].shape):
            order[position] = None
    return order


def _match_by_name(live: list[Any], names: dict[int, str], listing: list[Any]) -> list[int | None]:
    """Match named parameters by their names, and loose ones in the order in which they come."""
    index_by_name = {entry: index for index, entry in enumerate(listing) if isinstance(entry, str)}
    loose_indices = (index for index, entry in enumerate(listing) if not isinstance(entry, str))
    order = []
    for parameter in live:
        if id(parameter) in names:
            order.append(index_by_name.get(names[id(parameter)]))
        else:
            order.append(next(loose_indices, None))
    return order


def _match_renamed_by_position(
    order: list[int | None], listing: list[Any], live_names: set[str]
) -> list[int | None]:
    """Take the unmatched parameters as renamed, and give each the entry at its own position.

    If any of those entries belongs to another live parameter, `order` is returned unchanged.
    """
    unmatched = {position for position, index in enumerate(order) if index is None}
    matched_indices = set(order)
    for position in unmatched:
        entry = listing[position]
        names_a_live_parameter = isinstance(entry, str) and entry in live_names
        if names_a_live_parameter or position in matched_indices:
            return order
    warn(
        f"the optimizer's parameter number {min(unmatched)} had another name when it was "
        "saved, so its moments are matched by position; keep the order as it was"
    )
    return [position if index is None else index for position, index in enumerate(order)]


# Applying the order to a saved `state_dict`, in which a "key" is the number of a parameter


def reordered(
    optimizer: Any,
    stored: dict[str, Any],
    order: list[int | None],
    scheduled_ids: Container[int] = (),
) -> dict[str, Any]:
    """Return `stored` for today's order of the parameters, with the saved groups' settings.

    Raises `ValueError` if it was saved for other parameters. `scheduled_ids` are those of the
    optimizers that have a scheduler.
    """
    if not _has_torch_layout(stored):
        return stored
    saved_groups = stored["param_groups"]
    saved_members: list[Any] = [frozenset(indices) for indices in _positions_by_group(saved_groups)]
    live_members = [
        frozenset(order[position] for position in positions)
        for positions in _positions_by_group(_groups(optimizer))
    ]
    if saved_members == live_members:
        return _renumbered(optimizer, stored, order, saved_groups)

    if Counter(saved_members) != Counter(live_members):
        raise ValueError(
            "its optimizer holds other parameters, or groups them otherwise: its groups have the "
            f"sizes {list(map(len, saved_members))}. Restore those groups, and add a later one "
            "under once_reached(step), so that a resume adds it too"
        )
    if id(optim.bare_optimizer(optimizer)) in scheduled_ids:
        raise ValueError(
            "its optimizer has the parameter groups in another order, so a scheduler would give "
            "each the rate of another; restore the order"
        )
    groups = [saved_groups[saved_members.index(members)] for members in live_members]
    return _renumbered(optimizer, stored, order, groups)


def with_live_settings(optimizer: Any, stored: dict[str, Any], order: list[int | None]) -> Any:
    """Return `stored` for today's order of the parameters, with the live groups' settings.

    This is for a roll-back: the schedule goes on, and the optimizer may have gained groups.
    """
    if not _has_torch_layout(stored):
        return stored
    groups = list(optimizer.param_groups)
    if not _is_from_torch(optimizer):
        # Some optimizers of other packages keep running sums in their groups. Those go back too.
        for number, saved_group in enumerate(stored["param_groups"][: len(groups)]):
            groups[number] = groups[number] | _running_sums(saved_group)
    return _renumbered(optimizer, stored, order, groups)


def _running_sums(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if key not in _SETTINGS and not isinstance(value, bool)
    }


def _renumbered(
    optimizer: Any, stored: dict[str, Any], order: list[int | None], groups: list[Any]
) -> dict[str, Any]:
    """Return `stored` with these groups, and with the live parameters' positions as its keys."""
    saved_states = stored["state"]
    saved_keys = [key for group in stored["param_groups"] for key in group["params"]]
    state_by_index: dict[int | None, Any] = {
        index: saved_states[key] for index, key in enumerate(saved_keys) if key in saved_states
    }
    states = {
        position: state_by_index[index]
        for position, index in enumerate(order)
        if index in state_by_index
    }
    # Some optimizers keep a counter or the like beside their parameters' states.
    states |= {key: value for key, value in saved_states.items() if not isinstance(key, int)}
    numbered_groups = [
        group | {"params": positions}
        for group, positions in zip(groups, _positions_by_group(_groups(optimizer)), strict=True)
    ]
    return stored | {"state": states, "param_groups": numbered_groups}


def _positions_by_group(groups: Iterable[Any]) -> list[list[int]]:
    """Number the parameters: groups of sizes 2 and 1 give `[[0, 1], [2]]`."""
    positions = itertools.count()
    return [[next(positions) for _ in group["params"]] for group in groups]


def check_shapes(optimizer: Any, stored: dict[str, Any]) -> None:
    """Raise if a moment in the result of `reordered` does not have its parameter's shape.

    Where parameters were matched by position, nothing else shows that their order has changed.
    """
    if not _is_from_torch(optimizer) or not _has_torch_layout(stored):
        return
    for index, parameter in enumerate(optim.parameters(optimizer)):
        if nn.parameter.is_lazy(parameter):
            continue
        moments = stored["state"].get(index) or {}
        for key in _MOMENTS_SHAPED_LIKE_PARAMETER:
            if not hasattr(moments.get(key), "shape"):
                continue
            shape = list(moments[key].shape)
            if len(shape) == parameter.ndim and shape != list(parameter.shape):
                raise ValueError(
                    f"its optimizer's {key} number {index} is of shape {shape}, but that parameter "
                    f"has shape {list(parameter.shape)}"
                )


# Loading


def load(optimizer: Any, stored: dict[str, Any], recast: Container[int]) -> None:
    """Call `load_state_dict`, but keep the saved dtypes, and reuse the optimizer's tensors.

    `recast` has the ids of the parameters whose dtype has changed since the save. Their moments
    take the new dtype.
    """
    live = optim.parameters(optimizer)
    if not live or not isinstance(stored, dict):
        optimizer.load_state_dict(shards.read_and_place(stored))
        return
    live_states = optim.parameter_states(optimizer)
    moments = {index: live_states.get(parameter) for index, parameter in enumerate(live)}
    stored = shards.read_and_place(
        stored, like={"state": dict(enumerate(live))}, into={"state": moments}
    )
    saved_states = dict(stored.get("state", {}))
    previous_rates = [group.get("lr") for group in optimizer.param_groups]

    optimizer.load_state_dict(stored)

    loaded_states = optim.parameter_states(optimizer)
    for index, saved in saved_states.items():
        if isinstance(index, int) and id(live[index]) not in recast:
            _restore_saved_dtypes(loaded_states.get(live[index]), saved)
    _reuse_rate_tensors(optimizer, previous_rates)


def _restore_saved_dtypes(loaded: Any, saved: Any) -> None:
    """Change one parameter's loaded state in place."""
    if isinstance(loaded, dict) and saved:
        # torch converts "step" to what the optimizer's kernel needs.
        for key in loaded.keys() & (saved.keys() - {"step"}):
            loaded[key] = _undo_cast(loaded[key], saved[key])


def _undo_cast(loaded: Any, saved: Any) -> Any:
    """`load_state_dict` casts every moment to its parameter's dtype, and garbles text."""
    if isinstance(saved, str):
        return saved
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict) and loaded.keys() == saved.keys():
        return {key: _undo_cast(loaded[key], saved[key]) for key in saved}
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(map(_undo_cast, loaded, saved))
    return loaded


def _reuse_rate_tensors(optimizer: Any, previous_rates: list[Any]) -> None:
    """Where a learning rate was a tensor, put that same tensor back, with the loaded value.

    Groups that shared one tensor go on sharing it, unless their loaded rates differ.
    """
    rate_by_tensor: dict[int, float] = {}
    for tensor, group in zip(previous_rates, optimizer.param_groups, strict=False):
        if not isinstance(tensor, torch.Tensor):
            continue
        rate = float(group["lr"])
        first_rate = rate_by_tensor.setdefault(id(tensor), rate)
        group["lr"] = tensor if rate == first_rate else tensor.clone()
        group["lr"].fill_(rate)


def load_loose_parameters(optimizer: Any, order: list[int | None], listing: list[Any]) -> None:
    """Load the values of the parameters that only the optimizer holds."""
    for parameter, index in zip(optim.parameters(optimizer), order, strict=True):
        if index is None or isinstance(listing[index], str):
            continue
        placed = shards.read_and_place({"value": listing[index]}, like={"value": parameter})
        parameter.detach().copy_(placed["value"])


def add_missing_moments(optimizer: Any) -> None:
    """Add what today's settings need to the loaded state. torch does so only at the first step."""
    states = optim.parameter_states(optimizer)
    for group in _groups(optimizer):
        needs_step_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            moments = states.get(parameter)
            if not isinstance(moments, dict):
                continue
            for name, setting, sibling in _OPTIONAL_MOMENTS:
                if group.get(setting) and sibling in moments and name not in moments:
                    moments[name] = torch.zeros_like(moments[sibling])
            if needs_step_on_device and torch.is_tensor(moments.get("step")):
                moments["step"] = moments["step"].to(parameter.device)
