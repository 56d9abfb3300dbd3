"""Read optimizers and schedulers through the wrappers of Accelerate and ZeRO, and set their rates.

A scheduler and our own schedules can act on one learning rate together. The scheduler sets the
rate as usual, and our schedules multiply it by a factor. Each parameter group holds the pieces, so
they are saved with the optimizer:

    initial_lr      the rate before any schedule, as in torch's schedulers
    SCHEDULED_RATE  the rate that a scheduler has set; without one, `initial_lr` is used
    FACTORS         the factor of each of our schedules, if there are several
    FACTOR          the product of those factors
    lr              SCHEDULED_RATE * FACTOR
"""

from __future__ import annotations

import contextlib
import copy
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fnhooks.engine import arguments
from fnhooks.wrappers.tensors import is_on_host

ParamGroup: TypeAlias = dict[str, Any]

# No optimizer has these keys. A schedule-free one has a `scheduled_lr` of its own.
SCHEDULED_RATE = "fnhooks_scheduled_lr"
FACTOR = "fnhooks_lr_factor"
FACTORS = "fnhooks_lr_factors"
RATE_KEYS = ("initial_lr", SCHEDULED_RATE, FACTOR, FACTORS)
# What torch's schedulers note in their `state_dict` as they step.
SCHEDULER_PROGRESS_KEYS = ("_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial")


# Optimizers


def bare_optimizer(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's wrapper, or `optimizer` itself if it is not wrapped."""
    return getattr(optimizer, "optimizer", optimizer)


def accumulating_accelerators(optimizers: Iterable[Any]) -> list[Any]:
    """Those that have prepared these optimizers, if they update only after several batches."""
    prepared = [one for one in optimizers if type(one).__name__ == "AcceleratedOptimizer"]
    if all(one.gradient_state.num_steps == 1 for one in prepared):
        return []
    accelerators = [one for one in gc.get_objects() if type(one).__name__ == "Accelerator"]
    return [one for one in accelerators if any(each in prepared for each in one._optimizers)]


def parameters(optimizer: Any) -> list[Any]:
    """The parameters of all the optimizer's groups, in order."""
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def is_zero_redundancy(optimizer: Any) -> bool:
    """Whether it is a `ZeroRedundancyOptimizer`, which shards its state over the ranks."""
    return hasattr(optimizer, "consolidate_state_dict")


def parameter_states(optimizer: Any) -> Any:
    """The optimizer's `state`, such as Adam's moments, for the parameters this rank updates."""
    optimizer = bare_optimizer(optimizer)
    if is_zero_redundancy(optimizer):
        optimizer = optimizer.optim
    return getattr(optimizer, "state", {})


@contextlib.contextmanager
def without_orphans(optimizer: Any) -> Iterator[None]:
    """Hide the moments of parameters that are in no group any more, which torch cannot save."""
    states = parameter_states(optimizer)
    held_ids = set(map(id, parameters(optimizer)))
    keys = [key for key in states if torch.is_tensor(key) and id(key) not in held_ids]
    orphans = {key: states.pop(key) for key in keys}
    try:
        yield
    finally:
        states.update(orphans)


# Schedulers


def bare_scheduler(scheduler: Any) -> Any:
    """The scheduler inside Accelerate's wrapper, or `scheduler` itself if it is not wrapped."""
    return getattr(scheduler, "scheduler", scheduler)


def takes_metric(scheduler: Any) -> bool:
    """Whether the scheduler's `step` requires an argument, as that of `ReduceLROnPlateau` does."""
    scheduler = bare_scheduler(scheduler)
    if is_of_timm(scheduler):
        return hasattr(scheduler, "lr_scheduler")  # Its plateau scheduler wraps torch's.
    return not arguments.accepts_arguments(scheduler.step, 0)


def is_of_timm(scheduler: Any) -> bool:
    """Whether it is told the epoch and the number of updates, as timm's schedulers are."""
    return hasattr(scheduler, "step_update")


def is_plateau(scheduler: Any) -> bool:
    """Whether it is a `ReduceLROnPlateau`, or a subclass that has not overridden `step`."""
    return type(scheduler).step is ReduceLROnPlateau.step


def scheduler_parts(scheduler: Any) -> Iterator[Any]:
    """Yield the scheduler, and all those inside it if it is sequential or chained."""
    yield scheduler
    for inner in inner_schedulers(scheduler):
        yield from scheduler_parts(inner)


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """Those that a sequential or chained scheduler was built from. Any other has none."""
    return getattr(scheduler, "_schedulers", ())


def repeat_initial_step(scheduler: Any) -> None:
    """Take again the step with which a torch scheduler's constructor sets the first rates."""
    scheduler.last_epoch = -1
    scheduler._initial_step()


def set_base_rate(scheduler: Any, group_index: int, rate: float) -> None:
    """Replace the copy of a group's `initial_lr` that a torch scheduler and its parts keep."""
    for part in scheduler_parts(scheduler):
        if hasattr(part, "base_lrs"):
            part.base_lrs[group_index] = rate


def times_stepped(state_dict: Any) -> int | None:
    """How often the scheduler with this `state_dict` has stepped, or None if it does not say."""
    if not isinstance(state_dict, dict):
        return None
    if "last_epoch" in state_dict:
        last_epoch: int | None = state_dict["last_epoch"]
        return last_epoch
    inner = state_dict.get("_schedulers")  # A `ChainedScheduler` keeps no count of its own.
    return times_stepped(inner[0]) if inner else None


# Learning rates


def rate_value(rate: Any) -> Any:
    """The rate as a float. A tensor on a device is copied there instead, to avoid a sync."""
    if is_on_host(rate):
        return float(rate)
    return rate.reshape(()).clone()


def set_group_value(group: ParamGroup, key: str, value: Any) -> None:
    """Set `group[key]`. A tensor is filled in place, since a compiled optimizer holds on to it."""
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(rate_value(value))
    else:
        group[key] = value


def unshare_rates(optimizer: Any) -> None:
    """Give each group its own `lr` tensor, so that setting one rate does not set them all.

    torch hands the same tensor to every group, and through `defaults` to groups added later.
    """
    seen_ids = set()
    for group in [*optimizer.param_groups, getattr(optimizer, "defaults", {})]:
        rate = group.get("lr")
        if not isinstance(rate, torch.Tensor):
            continue
        if id(rate) in seen_ids:
            group["lr"] = copy.deepcopy(rate)
        seen_ids.add(id(rate))


def base_rate(group: ParamGroup) -> Any:
    """The group's rate before any schedule. The first call stores it as `initial_lr`."""
    if "initial_lr" not in group:
        group["initial_lr"] = float(group["lr"])
    return rate_value(group["initial_lr"])


def unscaled_rate(group: ParamGroup) -> Any:
    """The group's rate without our factor."""
    initial_rate = base_rate(group)
    return rate_value(group.get(SCHEDULED_RATE, initial_rate))


def set_lr_factor(group: ParamGroup, factor: float) -> None:
    """Replace our factor on the group's rate."""
    set_group_value(group, "lr", unscaled_rate(group) * factor)
    group[FACTOR] = factor


def drop_factors(group: ParamGroup) -> None:
    """Forget our factors, and leave the rate as it is."""
    for key in (SCHEDULED_RATE, FACTOR, FACTORS):
        group.pop(key, None)


@contextlib.contextmanager
def unscaled_rates(groups: Sequence[ParamGroup]) -> Iterator[None]:
    """Take our factor off the rates within the block, so that a scheduler can read and set them."""
    scaled_groups = [group for group in groups if FACTOR in group]
    for group in scaled_groups:
        set_group_value(group, "lr", unscaled_rate(group))
    yield
    for group in scaled_groups:
        group[SCHEDULED_RATE] = rate_value(group["lr"])
        set_lr_factor(group, group[FACTOR])


class FinalRates(NamedTuple):
    """One group's rates as a run with a schedule closed."""

    initial_lr: float
    lr: float


# For each optimizer, by the index of the group. It shows the next run whether the user has set one.
_final_rates: weakref.WeakKeyDictionary[Any, dict[int, FinalRates]] = weakref.WeakKeyDictionary()


def note_final_rates(optimizer: Any) -> None:
    optimizer = bare_optimizer(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        return
    _final_rates[optimizer] = {
        index: FinalRates(float(group["initial_lr"]), float(group["lr"]))
        for index, group in enumerate(optimizer.param_groups)
        if "initial_lr" in group and is_on_host(group["lr"])
    }


def pop_final_rates(optimizer: Any) -> dict[int, FinalRates]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return {}
    return _final_rates.pop(optimizer, {})


def takes_step_hooks(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def are_attributes_of_a_scheduler(attributes: dict[Any, Any]) -> bool:
    return {"optimizer", "last_epoch", "_last_lr"} <= attributes.keys()
