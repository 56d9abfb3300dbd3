"""Stepping schedulers again, to the rates that they would give by now.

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
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.optim import lr_scheduler

from fnhooks.engine.previews import steps_so_far
from fnhooks.engine.scope import Scope, is_wrapped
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
