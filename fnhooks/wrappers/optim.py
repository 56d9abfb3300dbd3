"""Optimizers and schedulers inside the wrappers of Accelerate and ZeRO."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fnhooks.base import arguments, extras
from fnhooks.base.fingerprints import is_on_host


def bare_optimizer(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it.


def bare_scheduler(scheduler: Any) -> Any:
    return getattr(scheduler, "scheduler", scheduler)


def takes_metric(scheduler: Any) -> bool:
    """Whether its `step` needs a value, as `ReduceLROnPlateau`'s does."""
    return not arguments.takes(bare_scheduler(scheduler).step, 0)


def parameter_states(optimizer: Any) -> Any:
    """The state of each parameter that this rank updates."""
    optimizer = bare_optimizer(optimizer)
    return getattr(optimizer.optim if is_zero(optimizer) else optimizer, "state", {})


def is_zero(optimizer: Any) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")


def state_of(value: Any) -> Any:
    """The `state_dict` of anything but a module. All ranks must call it."""
    if hasattr(value, "param_groups") and is_zero(optimizer := bare_optimizer(value)):
        optimizer.consolidate_state_dict()
        return value.state_dict() if optimizer.rank == 0 else {}
    state = extras.state_of(value)
    return _without_functions(state) if isinstance(bare_scheduler(value), LRScheduler) else state


def _without_functions(state: Any) -> Any:
    """Some schedulers of some versions list one of their methods, which the script gives anew."""
    if type(state) is dict:
        return {k: _without_functions(v) for k, v in state.items() if not inspect.isroutine(v)}
    return list(map(_without_functions, state)) if type(state) is list else state


def scheduler_parts(scheduler: Any) -> Iterator[Any]:
    """A scheduler, and all that it chains or puts in sequence."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from scheduler_parts(inner)


def times_stepped(saved: Any) -> int | None:
    """How often a scheduler with this `state_dict` has been stepped, if it says."""
    if not isinstance(saved, dict):
        return None
    inner = saved.get("_schedulers")
    return saved.get("last_epoch", times_stepped(inner[0]) if inner else None)


def is_plateau(scheduler: Any) -> bool:
    return type(scheduler).step is ReduceLROnPlateau.step


ParamGroup: TypeAlias = dict[str, Any]

RATE_KEYS = ("initial_lr", "scheduled_lr", "lr_factor", "lr_factors")


def rate_value(rate: Any) -> Any:
    """A float, or for a tensor on a device a copy there, since reading it would be a wait."""
    return float(rate) if is_on_host(rate) else rate.reshape(()).clone()


def set_value(group: ParamGroup, key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):  # A compiled optimizer holds on to this tensor.
        group[key].fill_(rate_value(value))
    else:
        group[key] = value


def unshare_rates(optimizer: Any) -> None:
    """Give each group its own rate. torch hands one tensor to all groups, and to later ones."""
    seen = set()
    for holder in [*optimizer.param_groups, getattr(optimizer, "defaults", {})]:
        if isinstance(rate := holder.get("lr"), torch.Tensor):
            holder["lr"] = copy.deepcopy(rate) if id(rate) in seen else rate
            seen.add(id(rate))


def base_rate(group: ParamGroup) -> Any:
    """The group's rate before any schedule."""
    if "initial_lr" not in group:
        group["initial_lr"] = float(group["lr"])
    return rate_value(group["initial_lr"])


def unscaled_rate(group: ParamGroup) -> Any:
    return rate_value(group.get("scheduled_lr", base_rate(group)))


def set_factor(group: ParamGroup, factor: float) -> None:
    set_value(group, "lr", unscaled_rate(group) * factor)
    group["lr_factor"] = factor


@contextlib.contextmanager
def unscaled_rates(groups: Sequence[ParamGroup]) -> Iterator[None]:
    """In the block, the rates are without their factor, for a scheduler to read and set."""
    scaled = [group for group in groups if "lr_factor" in group]
    for group in scaled:
        set_value(group, "lr", unscaled_rate(group))
    yield
    for group in scaled:
        group["scheduled_lr"] = rate_value(group["lr"])
        set_factor(group, group["lr_factor"])
