"""Stepping one optimizer's schedulers from the start, to the rates that they would give by now.

`retune` needs this when the script has changed a scheduler or a learning rate. With several
schedulers the order of their steps matters, so it is rebuilt as far as it is known:

- A scheduler under `lr_schedule` was stepped whenever that hook's trigger fired.
- A plateau scheduler is not stepped, since the metric's values are gone. The checkpoint lists the
  reductions that it made, and those are applied again.
- Of a scheduler that the user's code steps, only the count is known. If that is the number of
  training steps, it was stepped at each. Otherwise it is "untimed": it is tried both before and
  after the others, and the result counts only if both ways give the same rates.

A scheduler that began at a branch joins at that step, with the rates that the branch began from.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch.optim import lr_scheduler

from fnhooks.engine import ranks
from fnhooks.engine.messages import logger
from fnhooks.engine.previews import steps_so_far
from fnhooks.engine.scope import Scope, is_wrapped
from fnhooks.schedules import Every, Schedule
from fnhooks.training import new_schedulers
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

Reductions: TypeAlias = Sequence[tuple[int, float]]  # The step and the factor of each.


class SchedulerStart(NamedTuple):
    """Where a branch began a scheduler. Checkpoints store these fields by position."""

    step: int
    factors: list[float]  # For each group, the rate that was reached, over the script's `lr`.


class ReplayedGroup(NamedTuple):
    live: optim.ParamGroup
    from_script: optim.ParamGroup  # A copy from before the checkpoint was loaded.


class ReplayedScheduler(NamedTuple):
    live: Any
    first_state_dict: Any  # From before the checkpoint was loaded.
    step_count: int | None  # How often the run has stepped it, if the checkpoint says.
    reductions: Reductions | None  # For a plateau scheduler, if the checkpoint says.
    start: SchedulerStart | None  # None if it counts from the run's step 0.

    @property
    def first_step(self) -> int:
        return self.start.step if self.start else 0


class UnknownRate(Exception):
    """The rate that a scheduler would give cannot be worked out."""

    def __init__(self, scheduler: Any, reason: str) -> None:
        super().__init__(scheduler, reason)
        self.scheduler = scheduler
        self.reason = reason


_Action: TypeAlias = Callable[[], object]


class _TimedAction(NamedTuple):
    step: int
    action: _Action


class _Plan(NamedTuple):
    # Each function gives one scheduler's actions in order. They may be millions, so it is lazy.
    timelines: list[Callable[[], Iterator[_TimedAction]]]
    untimed: list[tuple[Any, int]]  # Each scheduler with how often it was stepped.
    branch_step: int  # The last step at which a scheduler began. The untimed ones come after it.


def replay(scope: Scope, groups: list[ReplayedGroup], schedulers: list[ReplayedScheduler]) -> None:
    """Set the rates, and bring the schedulers to the run's step. It may raise `UnknownRate`."""
    plan = _plan(scope, schedulers)
    # It is appended last, so that a scheduler begins after the other actions of that step.
    plan.timelines.append(functools.partial(_starting, groups, schedulers))
    untimed_first = itertools.chain(
        _timed_actions(plan, up_to=plan.branch_step),
        _untimed_actions(plan.untimed),
        _timed_actions(plan, after=plan.branch_step),
    )
    rates = _rates_after(untimed_first, groups, schedulers)
    if not plan.untimed or len(schedulers) == 1:
        return
    # It does not matter when the untimed ones were stepped, if they commute with the others.
    untimed_last = itertools.chain(_timed_actions(plan), _untimed_actions(reversed(plan.untimed)))
    other_rates = _rates_after(untimed_last, groups, schedulers)
    for rate, other_rate in zip(rates, other_rates, strict=True):
        if not math.isclose(rate, other_rate, rel_tol=1e-6):
            scheduler, _ = plan.untimed[0]
            raise UnknownRate(
                scheduler,
                "the rate depends on the order in which it and the other schedulers were stepped",
            )


def _rates_after(
    actions: Iterable[_Action], groups: list[ReplayedGroup], schedulers: list[ReplayedScheduler]
) -> list[float]:
    """Go back to how the script built things, take the actions, and return each group's rate."""
    for group in groups:
        reset_group(group.live, group.from_script)
    for scheduler in schedulers:
        if not optim.is_plateau(scheduler.live):
            scheduler.live.load_state_dict(copy_containers(scheduler.first_state_dict))
    with warnings.catch_warnings():  # torch warns that the optimizer is not stepped in between.
        warnings.filterwarnings("ignore", "Detected call of|Seems like `optimizer.step")
        for action in actions:
            action()
    return [float(group.live["lr"]) for group in groups]


def _timed_actions(plan: _Plan, after: int = -1, up_to: float = math.inf) -> Iterator[_Action]:
    timelines = [timeline() for timeline in plan.timelines]
    for timed in heapq.merge(*timelines, key=lambda timed: timed.step):
        if timed.step > up_to:
            return
        if timed.step > after:
            yield timed.action


def _untimed_actions(untimed: Iterable[tuple[Any, int]]) -> Iterator[_Action]:
    for scheduler, step_count in untimed:
        for _ in range(step_count):
            yield scheduler.step


def _plan(scope: Scope, schedulers: list[ReplayedScheduler]) -> _Plan:
    last_step = scope.state.step
    branch_step = max(scheduler.first_step for scheduler in schedulers)
    plan = _Plan(timelines=[], untimed=[], branch_step=branch_step)
    for replayed in schedulers:
        scheduler, _, step_count, reductions, _ = replayed
        first_step = replayed.first_step
        hook_schedules = _steps_of_its_hook(scope, scheduler)
        if optim.is_plateau(scheduler) and (reductions is not None or not scheduler.last_epoch):
            plan.timelines.append(functools.partial(_reducing, scheduler, reductions or ()))
        elif optim.takes_metric(scheduler):
            raise UnknownRate(
                scheduler,
                "it follows a metric, and the checkpoint does not say how it has changed the "
                "rate so far",
            )
        elif hook_schedules is not None or step_count == last_step - first_step:
            schedules = hook_schedules or [Every(1)]
            _advise_if_wrapper_skips(scope, replayed, schedules)
            for schedule in schedules:
                timeline = functools.partial(_stepping, scheduler, schedule, first_step, last_step)
                plan.timelines.append(timeline)
        elif step_count is not None and first_step == branch_step:
            plan.untimed.append((scheduler, step_count))
        else:
            raise UnknownRate(scheduler, "no trigger says how often it would have been stepped")
    return plan


def _steps_of_its_hook(scope: Scope, scheduler: Any) -> list[Schedule] | None:
    """For each use of the scheduler's `lr_schedule` in the tree, the steps at which it has run.

    None if there is no such hook, or if a trigger above it depends on more than the step.
    """
    hook_scope = scope.shared(RateHooks).scheduler_scopes.get(id(scheduler))
    if hook_scope is None:
        return None
    schedules = []
    for trigger in hook_scope.triggers:
        schedule = steps_so_far(trigger, scope.state)
        if schedule is None:
            return None
        schedules.append(schedule)
    return schedules


def _advise_if_wrapper_skips(
    scope: Scope, replayed: ReplayedScheduler, schedules: list[Schedule]
) -> None:
    """The two counts also differ if the user has changed the trigger, so this is only advice."""
    hook_scope = scope.shared(RateHooks).scheduler_scopes.get(id(replayed.live))
    if hook_scope is None or not is_wrapped(hook_scope) or replayed.step_count is None:
        return
    count = 0
    for schedule in schedules:
        count += sum(step > replayed.first_step for step in schedule.steps(scope.state.step))
    if count != replayed.step_count and ranks.is_main():
        logger.warning(
            "fnhooks: retune=True has stepped the %s %d times, by its triggers, where the run did "
            "so %d times. If its wrapper skips calls, the rate is wrong: skip them with a trigger "
            "such as every(n) instead",
            type(replayed.live).__name__,
            count,
            replayed.step_count,
        )


def _stepping(
    scheduler: Any, schedule: Schedule, first_step: int, last_step: int
) -> Iterator[_TimedAction]:
    for step in schedule.steps(last_step):
        if step > first_step:
            yield _TimedAction(step, scheduler.step)


def _starting(
    groups: list[ReplayedGroup], schedulers: list[ReplayedScheduler]
) -> Iterator[_TimedAction]:
    """Do again what each branch did: from the rates that were reached, begin its schedulers."""
    starts = {scheduler.start.step: scheduler.start for scheduler in schedulers if scheduler.start}
    for step, start in sorted(starts.items()):
        yield _TimedAction(step, functools.partial(_set_reached_rates, groups, start.factors))
        for scheduler in schedulers:
            if scheduler.start and scheduler.start.step == step:
                begin = functools.partial(new_schedulers.set_first_rates, scheduler.live)
                yield _TimedAction(step, begin)


def _set_reached_rates(groups: list[ReplayedGroup], factors: list[float]) -> None:
    for group, factor in zip(groups, factors, strict=False):
        key = "initial_lr" if "initial_lr" in group.from_script else "lr"
        optim.set_group_value(group.live, "lr", float(group.from_script[key]) * factor)


def _reducing(plateau: Any, reductions: Reductions) -> Iterator[_TimedAction]:
    for step, factor in reductions:
        yield _TimedAction(step, functools.partial(_reduce_rates, plateau, factor))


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


def reset_group(group: optim.ParamGroup, from_script: optim.ParamGroup) -> None:
    """Give a group the script's first rate, and the settings that a new scheduler has added."""
    for key, value in from_script.items():
        group.setdefault(key, value)
    first_rate = float(from_script["lr"])
    optim.set_group_value(group, "lr", first_rate)
    if "initial_lr" in group:
        group["initial_lr"] = from_script.get("initial_lr", first_rate)


def copy_containers(value: Any) -> Any:
    """Copy the dicts and lists alone, since a scheduler's `state_dict` may refer to anything."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_containers(item) for item in value]
    return value
