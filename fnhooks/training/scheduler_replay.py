"""Stepping schedulers again, to the rates that they would give now, or for a new optimizer.

A scheduler works its rate out from the one before. If `StepLR(step_size=10, gamma=0.5)` becomes
`gamma=0.1` at step 25, the rate must be `lr * 0.1**2`, and only stepping it from the start finds
that. With several schedulers the order matters, so each gives a timeline, and those are merged:

- One under `lr_schedule` was stepped whenever that hook's trigger fired.
- A plateau scheduler is not stepped, since the metric's values are gone. Its cuts are made again.
- Of any other, only the count of its steps is known.
"""

from __future__ import annotations

import functools
import heapq
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from toolz import groupby
from torch.optim import lr_scheduler

from fnhooks.engine.kinds import by_name
from fnhooks.engine.previews import steps_so_far
from fnhooks.engine.scope import Scope, is_wrapped
from fnhooks.state import State
from fnhooks.training import optimizer_settings
from fnhooks.training.rates import RateHooks
from fnhooks.wrappers import optim

_ONLY_MULTIPLY = (
    lr_scheduler.ChainedScheduler,
    lr_scheduler.ConstantLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.StepLR,
)


class Event(NamedTuple):
    step: int
    action: Callable[[], object]  # What was done after that step.


def replay(timelines: Iterable[Iterable[Event]]) -> None:
    """Within one step, the timelines take their turns in order."""
    with warnings.catch_warnings(action="ignore"):  # The optimizer is not stepped in between.
        for event in heapq.merge(*timelines, key=lambda event: event.step):
            event.action()


def steps_by_triggers(scope: Scope, scheduler: Any, first_step: int) -> Iterator[Event] | None:
    """The steps of the scheduler's `lr_schedule`, or None if its triggers do not tell them."""
    hook_scope = scope.shared(RateHooks).scheduler_scopes.get(id(scheduler))
    if hook_scope is None or is_wrapped(hook_scope):  # A wrapper may have skipped it.
        return None
    all_steps = []
    for trigger in hook_scope.triggers:
        schedule = steps_so_far(trigger, scope.state)
        if schedule is None:
            return None
        all_steps.append(schedule.steps(scope.state.step))
    return (Event(step, scheduler.step) for step in heapq.merge(*all_steps) if step > first_step)


def steps_by_count(scheduler: Any, count: int, first_step: int, last_step: int) -> Iterator[Event]:
    """So many steps, spread evenly."""
    for done in range(1, count + 1):
        yield Event(first_step + (last_step - first_step) * done // count, scheduler.step)


def cuts(plateau: Any, reductions: Sequence[tuple[int, float]]) -> Iterator[Event]:
    """`reductions` has the step and the factor of each."""
    for step, factor in reductions:
        yield Event(step, functools.partial(_reduce_rates, plateau, factor))


def set_first_rates(scheduler: Any) -> None:
    """Set the first rates of a scheduler that has not been stepped, as its constructor did."""
    if optim.takes_metric(scheduler):
        return
    parts = optim.inner_schedulers(scheduler)
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        for group in scheduler.optimizer.param_groups:
            optim.set_group_value(group, "lr", optim.base_rate(group))
        set_first_rates(parts[0])
    elif parts:
        for part in parts:
            set_first_rates(part)
    elif optim.is_of_timm(scheduler):
        scheduler.step(0)
        scheduler.step_update(0)
    elif isinstance(scheduler, lr_scheduler.LRScheduler) and scheduler.last_epoch == 0:
        optim.repeat_initial_step(scheduler)


def _reduce_rates(plateau: Any, factor: float) -> None:
    """Do what `ReduceLROnPlateau` does when its patience has run out."""
    for group, min_rate in zip(plateau.optimizer.param_groups, plateau.min_lrs, strict=False):
        old_rate = float(group["lr"])
        new_rate = max(old_rate * factor, min_rate)
        if old_rate - new_rate > plateau.eps:
            optim.set_group_value(group, "lr", new_rate)


def only_multiplies(scheduler: Any) -> bool:
    """Whether another first rate would only have scaled all the rates that it has given."""
    return all(type(part) in _ONLY_MULTIPLY for part in optim.scheduler_parts(scheduler))


def goes_on_from_lr(scheduler: Any) -> bool:
    """Whether it works out each rate from the one before, and not from `initial_lr`."""
    return only_multiplies(scheduler) or type(scheduler) is lr_scheduler.CosineAnnealingLR


def copy_containers(value: Any) -> Any:
    """Copy the dicts and lists alone, since a scheduler's `state_dict` may refer to anything."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_containers(item) for item in value]
    return value


# An optimizer that comes to a fresh `State` from an earlier run, such as a range test.
#
# Its groups still hold that run's `initial_lr` and factors, from which a rate function would work
# out the rate. If the user has set `lr` since, that is the rate to go by, and the old terms are
# dropped. A new torch scheduler adopts the old `initial_lr` too. If it goes on from `lr`, as a
# cosine does, `initial_lr` is set to the user's rate, which a resume compares as the script's.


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
    if all(map(goes_on_from_lr, schedulers)):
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
    state_dicts = [copy_containers(one.state_dict()) for one in schedulers]
    for group in groups:
        group["lr"] = 1.0
    for scheduler in schedulers:
        set_first_rates(scheduler)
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
