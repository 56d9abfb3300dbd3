"""An optimizer that comes to a fresh `State` from an earlier run, such as a range test.

Its groups still hold that run's `initial_lr` and factors, from which a rate function would work out
the rate. If the user has set `lr` since, that is the rate to go by, and the old terms are dropped.
A new torch scheduler adopts the old `initial_lr` too. If it goes on from `lr`, as a cosine does,
`initial_lr` is set to the user's rate, since that is what a resume compares as the script's.
"""

from __future__ import annotations

import math
from typing import Any

from toolz import groupby

from fnhooks.engine.kinds import by_name
from fnhooks.state import State
from fnhooks.training import optimizer_settings, scheduler_replay
from fnhooks.wrappers import optim


def drop_stale_rates(state: State) -> None:
    """Call it before the first step of a run, once its hooks have been opened."""
    optimizers = by_name(state.optimizer)
    by_optimizer = groupby(
        lambda scheduler: optimizer_settings.name_of_optimizer(scheduler, optimizers),
        optimizer_settings.schedulers(state).values(),
    )
    for name, optimizer in optimizers.items():
        _drop_from_groups(optim.bare_optimizer(optimizer), by_optimizer.get(name, []))


def _drop_from_groups(optimizer: Any, schedulers: list[Any]) -> None:
    final_rates = optim.pop_final_rates(optimizer)
    adopted = {}  # The groups whose `initial_lr` a new scheduler has taken over, by their index.
    for index, group in enumerate(getattr(optimizer, "param_groups", ())):
        previous = final_rates.get(index)
        if "initial_lr" not in group or not _lr_differs_from_last_run(group, previous):
            continue
        optim.drop_factors(group)
        if not schedulers:
            del group["initial_lr"]
        elif previous and previous.initial_lr == float(group["initial_lr"]):
            adopted[index] = previous
    if not adopted:
        return
    if all(map(scheduler_replay.goes_on_from_lr, schedulers)):
        _replace_base_rates(optimizer, schedulers, adopted)
    elif any(previous.lr > previous.initial_lr for previous in adopted.values()):
        # Such a scheduler has overwritten the user's rate as it was built, so that is unknown.
        raise ValueError(
            f"{type(schedulers[0]).__name__} would start from the initial_lr that an earlier run, "
            "such as a range test, has left in the optimizer, and ignore any lr that you have set "
            "since. Build a new optimizer"
        )


def _replace_base_rates(
    optimizer: Any, schedulers: list[Any], adopted: dict[int, optim.FinalRates]
) -> None:
    """Make the rate that the user has set the base rate, as it is for a new optimizer."""
    if any(optim.times_stepped(scheduler.state_dict()) for scheduler in schedulers):
        return  # It is the earlier run's scheduler.
    factors = _first_factors(optimizer, schedulers)
    for index, previous in adopted.items():
        group = optimizer.param_groups[index]
        if not factors[index]:
            continue
        users_rate = _rate_before(float(group["lr"]), factors[index])
        if math.isclose(users_rate, previous.lr, rel_tol=1e-6):
            continue  # Only the scheduler has changed the rate.
        group["initial_lr"] = users_rate
        for scheduler in schedulers:
            optim.set_base_rate(scheduler, index, users_rate)


def _first_factors(optimizer: Any, schedulers: list[Any]) -> list[float]:
    """The factor that the schedulers' constructors put on each rate, such as `start_factor`."""
    groups = optimizer.param_groups
    rates = [group["lr"] for group in groups]
    state_dicts = [scheduler_replay.copy_containers(one.state_dict()) for one in schedulers]
    for group in groups:
        group["lr"] = 1.0
    for scheduler in schedulers:
        scheduler_replay.set_first_rates(scheduler)
    factors = [float(group["lr"]) for group in groups]

    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    for scheduler, state_dict in zip(schedulers, state_dicts, strict=True):
        scheduler.load_state_dict(state_dict)
    return factors


def _rate_before(rate: float, factor: float) -> float:
    """Undo a product. Dividing may give 0.0030000000000000005, where the user wrote 0.003."""
    quotient = rate / factor
    rounded = float(f"{quotient:.12g}")
    return rounded if rounded * factor == rate else quotient


def _lr_differs_from_last_run(group: optim.ParamGroup, previous: optim.FinalRates | None) -> bool:
    """Whether the rate is another than the earlier run's schedule has left."""
    from_terms = float(optim.unscaled_rate(group)) * group.get(optim.FACTOR, 1.0)
    expected = previous.lr if previous else from_terms
    return not math.isclose(float(group["lr"]), expected, rel_tol=1e-6)
