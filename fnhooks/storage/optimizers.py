"""An optimizer's state: saved with its parameters' names, and loaded onto the same parameters."""

from __future__ import annotations

import itertools
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from fnhooks.base.kinds import modules
from fnhooks.base.messages import warn
from fnhooks.state import State
from fnhooks.storage import shards
from fnhooks.wrappers import naming, optim

_SETTINGS = {
    "lr",
    "betas",
    "momentum",
    "weight_decay",
    "eps",
    "alpha",
    "dampening",
    *optim.RATE_KEYS,
}
_SETTINGS |= {"max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "name"}
_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_NEEDED_BY = {  # Each setting's moment, after one that shows the kind of optimizer.
    "amsgrad": ("exp_avg_sq", "max_exp_avg_sq"),
    "momentum": ("square_avg", "momentum_buffer"),
    "centered": ("square_avg", "grad_avg"),
}


def parameters(optimizer: Any) -> list[Any]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def type_of(optimizer: Any) -> str:
    return type(optim.bare_optimizer(optimizer)).__name__


def parameter_names(state: State) -> dict[int, str]:
    """The name of each parameter of the state's modules, by its id."""
    owners = [*modules(state.model).items(), *modules(state.extras).items()]
    return {
        id(parameter): f"{owner}.{key}".lstrip(".")
        for owner, module in reversed(owners)
        for key, parameter in naming.named_parameters(module)
    }


def describe_parameters(optimizer: Any, names: dict[int, str]) -> list[Any]:
    """Each parameter's name, or its value if no module of the state holds and saves it."""
    return [names.get(id(parameter), parameter) for parameter in parameters(optimizer)]


def _renamed(state: State, listing: list[Any]) -> list[Any]:
    renames = {
        f"{owner}.{old}".lstrip("."): f"{owner}.{new}".lstrip(".")
        for owner, module in (modules(state.extras) | modules(state.model)).items()
        for old, new in naming.former_names(module).items()
    }
    return [renames.get(entry, entry) if isinstance(entry, str) else entry for entry in listing]


def match_parameters(optimizer: Any, state: State, listing: list[Any] | None) -> list[int | None]:
    """For each live parameter, its index in the file, if it is there."""
    live = parameters(optimizer)
    if listing is None:
        return list(range(len(live)))
    names, listing = parameter_names(state), _renamed(state, listing)
    by_name = {entry: index for index, entry in enumerate(listing) if isinstance(entry, str)}
    loose = (index for index, entry in enumerate(listing) if not isinstance(entry, str))
    found = [by_name.get(names[id(p)]) if id(p) in names else next(loose, None) for p in live]
    if None in found and len(listing) == len(live):
        today = set(names.values())
        gone = {i for i, one in enumerate(listing) if not (isinstance(one, str) and one in today)}
        if (unknown := {i for i, index in enumerate(found) if index is None}) <= gone - {*found}:
            found = [i if i in unknown else index for i, index in enumerate(found)]
            warn(
                f"the optimizer's parameter number {min(unknown)} had another name when it was "
                "saved, so its moments are matched by position; keep the order as it was"
            )
    shapes = [None if i is None else getattr(listing[i], "shape", None) for i in found]
    return [
        index if shape is None or list(shape) == list(parameter.shape) else None
        for index, shape, parameter in zip(found, shapes, live, strict=True)
    ]


def reordered(optimizer: Any, stored: dict[str, Any], order: list[int | None]) -> dict[str, Any]:
    """`stored`, for today's order of the parameters. Raises if it is of other parameters."""
    if not _is_in_torchs_form(stored):
        return stored
    groups, live = stored["param_groups"], getattr(optimizer, "param_groups", ())
    held, wanted = ([len(group["params"]) for group in side] for side in (groups, live))
    if sorted(held) != sorted(wanted):
        raise ValueError(
            f"its optimizer has parameter groups of sizes {held}, not {wanted}. "
            "Add a later group under once_reached(step), so that a resume adds it too"
        )
    if None in order:
        raise ValueError(f"its optimizer holds other parameters; number {order.index(None)} is new")
    keys = [key for group in groups for key in group["params"]]
    wanted_keys = iter(keys[index or 0] for index in order)
    members = [[next(wanted_keys) for _ in group["params"]] for group in live]
    if any(set(m) != set(g["params"]) for m, g in zip(members, groups, strict=True)):
        by_members = {frozenset(group["params"]): group for group in groups}
        groups = [by_members.get(frozenset(m), g) for m, g in zip(members, groups, strict=True)]
        warn(
            "the optimizer's parameters are grouped otherwise than when they were saved. Each "
            "keeps its moments, but a scheduler may give it another group's rate; restore the order"
        )
    flat = [key for keys in members for key in keys]
    states = {new: stored["state"][old] for new, old in enumerate(flat) if old in stored["state"]}
    numbers = iter(range(len(flat)))
    groups = [
        g | {"params": [next(numbers) for _ in m]} for g, m in zip(groups, members, strict=True)
    ]
    return _with(stored, states, groups)


def _is_in_torchs_form(stored: Any) -> bool:
    return isinstance(stored, dict) and stored.keys() >= {"state", "param_groups"}


def _with(stored: dict[str, Any], states: dict[int, Any], groups: list[Any]) -> dict[str, Any]:
    """Some optimizers keep a counter or the like beside their parameters' states."""
    beside = {key: value for key, value in stored["state"].items() if not isinstance(key, int)}
    return stored | {"state": states | beside, "param_groups": groups}


def check_shapes(optimizer: Any, reordered: dict[str, Any]) -> None:
    """For a file that lacks the parameters' names, this is all that shows a change of order."""
    stock = _is_stock(optimizer) and _is_in_torchs_form(reordered)
    for index, parameter in enumerate(parameters(optimizer) if stock else ()):
        own = {} if nn.parameter.is_lazy(parameter) else reordered["state"].get(index) or {}
        for key in [key for key in _SHAPED_LIKE_THE_PARAMETER if hasattr(own.get(key), "shape")]:
            if len(shape := list(own[key].shape)) == parameter.ndim and shape != [*parameter.shape]:
                raise ValueError(f"its optimizer's {key} number {index} is of shape {shape}")


def with_todays_settings(optimizer: Any, stored: dict[str, Any], order: list[int | None]) -> Any:
    """`stored`, for an optimizer whose schedule has gone on, and which may have gained groups."""
    if not _is_in_torchs_form(stored):
        return stored
    keys = [key for group in stored["param_groups"] for key in group["params"]]
    found = {new: keys[old] for new, old in enumerate(order) if old is not None and old < len(keys)}
    numbers, groups = iter(range(len(order))), []
    for group, old in itertools.zip_longest(optimizer.param_groups, stored["param_groups"]):
        # Some of other packages keep running sums in their groups, beside the settings.
        old = {} if old is None or _is_stock(optimizer) else old
        sums = {k: v for k, v in old.items() if k not in _SETTINGS and not isinstance(v, bool)}
        groups += (
            [group | sums | {"params": [next(numbers) for _ in group["params"]]}] if group else []
        )
    states = {new: stored["state"][old] for new, old in found.items() if old in stored["state"]}
    return _with(stored, states, groups)


def _is_stock(optimizer: Any) -> bool:
    return type(optim.bare_optimizer(optimizer)).__module__.startswith("torch.optim")


def load(optimizer: Any, stored: dict[str, Any], recast: Container[int]) -> None:
    """`load_state_dict`, but with the saved dtypes, and into the tensors that are there.

    The moments of the parameters whose ids are in `recast` take their parameter's new dtype.
    """
    live = parameters(optimizer)
    if not live or not isinstance(stored, dict):
        optimizer.load_state_dict(shards.placed(stored, {}))
        return
    moments = {number: optim.parameter_states(optimizer).get(p) for number, p in enumerate(live)}
    stored = shards.placed(stored, {"state": dict(enumerate(live))}, {"state": moments})
    states, before = dict(stored.get("state", {})), [dict(g) for g in optimizer.param_groups]
    optimizer.load_state_dict(stored)
    now = optim.parameter_states(optimizer)
    for index, saved in states.items():
        kept = isinstance(index, int) and id(live[index]) not in recast
        loaded = now.get(live[index]) if kept else None
        for key in loaded.keys() & saved.keys() if isinstance(loaded, dict) and saved else ():
            if key != "step":  # torch makes that one what the optimizer's kernel needs.
                loaded[key] = _uncast(loaded[key], saved[key])  # type: ignore[index]
    held: dict[int, float] = {}  # Groups may share one tensor, and go on doing so while they can.
    for old, group in zip(before, optimizer.param_groups, strict=False):
        if isinstance(tensor := old.get("lr"), torch.Tensor):
            rate = float(group["lr"])
            group["lr"] = tensor if held.setdefault(id(tensor), rate) == rate else tensor.clone()
            group["lr"].fill_(rate)


def add_missing_defaults(optimizer: Any) -> None:
    """Give the moments what today's settings need. torch does that only at the first step."""
    moments = optim.parameter_states(optimizer)
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            if not isinstance(own := moments.get(parameter), dict):
                continue
            for setting, (beside, needed) in _NEEDED_BY.items():
                if group.get(setting) and beside in own and needed not in own:
                    own[needed] = torch.zeros_like(own[beside])
            if (group.get("fused") or group.get("capturable")) and torch.is_tensor(own.get("step")):
                own["step"] = own["step"].to(parameter.device)


def _uncast(loaded: Any, saved: Any) -> Any:
    """torch casts every moment to its parameter's dtype, and garbles text."""
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict) and loaded.keys() == saved.keys():
        return {key: _uncast(loaded[key], saved[key]) for key in saved}
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded


def load_loose_parameters(
    optimizer: Any, order: list[int | None], listing: list[Any] | None
) -> None:
    """Load the values of the parameters that only the optimizer holds."""
    for parameter, index in zip(parameters(optimizer), order, strict=True):
        if listing and index is not None and not isinstance(listing[index], str):
            parameter.detach().copy_(shards.placed({"p": listing[index]}, {"p": parameter})["p"])
