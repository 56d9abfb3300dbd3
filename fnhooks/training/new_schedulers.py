"""Schedulers that the checkpoint's script did not have, such as a branch's cool-down.

The script builds such a scheduler before the checkpoint is loaded, and loading undoes what that did
to the optimizer. A branch therefore starts it again, as if it had been built after the load. With
`retune` it is replayed from step 0 instead, which may take it past its end.
"""

from __future__ import annotations

from typing import Any

from torch.optim import lr_scheduler

from fnhooks.training.optimizer_settings import Settings
from fnhooks.wrappers import optim

# What `OneCycleLR` and `CyclicLR` write into the parameter groups, besides the rate.
CYCLED_KEYS = {"momentum", "betas", "max_lr", "min_lr", "max_momentum", "base_momentum"}
_LENGTH_ATTRIBUTES = ("total_iters", "T_max", "total_steps")


def set_first_rates(scheduler: Any) -> None:
    """Set the first rates of a scheduler that has not been stepped, as its constructor did."""
    parts = optim.inner_schedulers(scheduler)
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        groups = scheduler.optimizer.param_groups
        for group, rate in zip(groups, _base_rates(scheduler), strict=False):
            optim.set_group_value(group, "lr", optim.rate_value(rate))
        set_first_rates(parts[0])
    elif parts:
        for part in parts:
            set_first_rates(part)
    elif _is_at_its_start(scheduler):
        optim.repeat_initial_step(scheduler)


def _base_rates(scheduler: Any) -> list[Any]:
    """The rates that its parts were built with, from which each of them starts in its turn."""
    for part in optim.scheduler_parts(scheduler):
        if hasattr(part, "base_lrs"):
            return list(part.base_lrs)
    return [optim.base_rate(group) for group in scheduler.optimizer.param_groups]


def _is_at_its_start(scheduler: Any) -> bool:
    if not isinstance(scheduler, lr_scheduler.LRScheduler) or optim.takes_metric(scheduler):
        return False
    return scheduler.last_epoch == 0


def is_cycle(settings: Settings) -> bool:
    """Whether these are the settings of a scheduler that sets the `CYCLED_KEYS`."""
    # A scheduler that is made of others lists the names of their classes under "parts".
    classes = settings.get("parts", [settings.get("class")])
    return "OneCycleLR" in classes or "CyclicLR" in classes


def follows_finished_ramp(old: Settings, new: Settings, step_count: int | None) -> bool:
    """Whether a `LinearLR` has finished, and the one of the same name now leads elsewhere.

    That is a cool-down in place of a warm-up, and not a warm-up whose settings were edited.
    """
    if "end_factor" not in old or "total_iters" not in old:
        return False
    has_finished = (step_count or 0) >= old["total_iters"]
    return bool(has_finished and old["end_factor"] != new.get("end_factor"))


def has_run_out(scheduler: Any) -> bool:
    """Whether it is past its last step. A warm-up that has reached the full rate does not count."""
    parts = optim.inner_schedulers(scheduler)
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        return has_run_out(parts[-1])
    if parts:
        return any(has_run_out(part) for part in parts)
    is_warm_up = getattr(scheduler, "end_factor", None) == 1
    if is_warm_up or isinstance(scheduler, lr_scheduler.ConstantLR):
        return False  # These end at the full rate, so it is harmless to be past their end.
    lengths = [getattr(scheduler, name, None) for name in _LENGTH_ATTRIBUTES]
    step_count = getattr(scheduler, "last_epoch", 0)
    return any(isinstance(length, int) and step_count >= length for length in lengths)


def run_out_message(name: str, step: int, first_step: int) -> str:
    origin = f"the branch at step {first_step}" if first_step else "the run's start"
    return (
        f"the new schedule has run out by step {step}, since retune=True steps {name} from "
        f"{origin}. To begin it here, put its lr_schedule under between({step + 1}). To count "
        f"from step {first_step}, make it longer"
    )


def zero_rate_message(step: int) -> str:
    return (
        f"the branch's new scheduler goes on from the rate at step {step}, which is 0. Branch from "
        "an earlier checkpoint, or pass retune=True and put its lr_schedule under "
        f"between({step + 1}) to begin at the script's rate"
    )
