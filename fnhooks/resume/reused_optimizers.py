"""An optimizer that comes to a fresh `State` from an earlier run, such as a range test.

Its groups still hold that run's `initial_lr` and factors, from which a rate function would work out
the rate. If the user has set `lr` since, that is the rate to go by, and the old terms are dropped.
"""

from __future__ import annotations

import math
from typing import Any

from fnhooks.base import ranks
from fnhooks.base.kinds import by_name
from fnhooks.base.messages import logger
from fnhooks.resume import optimizer_settings, scheduler_replay
from fnhooks.state import State
from fnhooks.wrappers import optim


def drop_stale_rates(state: State) -> None:
    """Call it before the first step of a run, once its hooks have been opened."""
    all_schedulers = optimizer_settings.schedulers(state).values()
    for wrapped in by_name(state.optimizer).values():
        optimizer = optim.bare_optimizer(wrapped)
        schedulers = [
            scheduler
            for scheduler in all_schedulers
            if optim.bare_optimizer(scheduler.optimizer) is optimizer
        ]
        _drop_from_groups(optimizer, schedulers)


def _drop_from_groups(optimizer: Any, schedulers: list[Any]) -> None:
    final_rates = optim.pop_final_rates(optimizer)
    old_base_rates = []
    for index, group in enumerate(getattr(optimizer, "param_groups", ())):
        previous = final_rates.get(index)
        if "initial_lr" not in group or not _lr_has_changed(group, previous):
            continue
        optim.drop_factors(group)
        if not schedulers:
            del group["initial_lr"]
        elif previous and previous.initial_lr == float(group["initial_lr"]):
            old_base_rates.append(previous.initial_lr)  # A new scheduler has adopted it.
    if old_base_rates and ranks.is_main():
        _advise_of_old_base_rate(schedulers, old_base_rates[0])


def _lr_has_changed(group: optim.ParamGroup, previous: optim.FinalRates | None) -> bool:
    """Whether the rate is another than the earlier run's schedule has left."""
    from_terms = float(optim.unscaled_rate(group)) * group.get("lr_factor", 1.0)
    expected = previous.lr if previous else from_terms
    return not math.isclose(float(group["lr"]), expected, rel_tol=1e-6)


def _advise_of_old_base_rate(schedulers: list[Any], initial_lr: float) -> None:
    """Such a scheduler has overwritten the user's rate as it was built, so that rate is unknown."""
    for scheduler in schedulers:
        if not scheduler_replay.goes_on_from_lr(scheduler):
            logger.warning(
                "fnhooks: %s starts from initial_lr=%g, which an earlier run has left in the "
                "optimizer, and ignores any lr that you have set since. To start from another "
                "rate, build a new optimizer",
                type(scheduler).__name__,
                initial_lr,
            )
