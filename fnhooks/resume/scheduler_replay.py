"""Stepping a script's schedulers from the start, to the rates that it would have by now."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.optim import lr_scheduler

from fnhooks.context import context_of
from fnhooks.previews import steps_so_far
from fnhooks.run.scope import Scope
from fnhooks.schedules import Every, Schedule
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

Action = Callable[[], object]
Events = Callable[[], Iterable[tuple[int, Action]]]  # Each with its step, in order.


class Unknown(Exception):
    """Its arguments are a scheduler, and why its rate cannot be worked out."""


def rerun(
    scope: Scope,
    groups: list[tuple[dict[str, Any], dict[str, Any]]],  # Each with what the script gave it.
    schedulers: Mapping[str, Any],
    first_states: Mapping[str, Any],
    counts: Mapping[str, int],
    cuts: Mapping[str, Any],
) -> None:
    """Set the rates, and bring the schedulers to this step. It may raise `Unknown`."""
    timed, untimed = _plan(scope, schedulers, counts, cuts)
    stepped = {name: one for name, one in schedulers.items() if not optim.is_plateau(one)}

    def rates_after(*phases: Iterable[tuple[Any, Action]]) -> list[float]:
        for group, script in groups:
            reset(group, script)
        for name, scheduler in stepped.items():
            scheduler.load_state_dict(copied(first_states[name]))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|Seems like `optimizer.step")
            for _, action in itertools.chain(*phases):
                action()
        return [float(group["lr"]) for group, _ in groups]

    def in_order() -> Iterable[tuple[int, Action]]:
        return heapq.merge(*(events() for events in timed), key=operator.itemgetter(0))

    def repeats(order: int) -> Iterable[tuple[int, Action]]:
        return ((0, one.step) for one, count in untimed[::order] for _ in range(count))

    early = rates_after(repeats(1), in_order())
    if untimed and len(schedulers) > 1:  # When those were stepped is of no concern if they commute.
        late = rates_after(in_order(), repeats(-1))
        if not all(map(functools.partial(math.isclose, rel_tol=1e-6), early, late)):
            raise Unknown(untimed[0][0], "that depends on when it was stepped beside the others")


def _plan(
    scope: Scope, schedulers: Mapping[str, Any], counts: Mapping[str, int], cuts: Mapping[str, Any]
) -> tuple[list[Events], list[tuple[Any, int]]]:
    """What happened at known steps, and the schedulers of which only a count is known."""
    state, timed, untimed = scope.state, list[Events](), []

    def stepping(schedule: Schedule, scheduler: Any) -> Iterable[tuple[int, Action]]:
        return zip(schedule.steps(state.step), itertools.repeat(scheduler.step))

    def cutting(made: Any, scheduler: Any) -> Iterable[tuple[int, Action]]:
        return ((step, functools.partial(_cut, scheduler, factor)) for step, factor in made)

    for name, one in schedulers.items():
        timetable = _steps_of_its_hook(scope, one)
        if optim.is_plateau(one) and (name in cuts or not one.last_epoch):
            timed.append(functools.partial(cutting, cuts.get(name, ()), one))
        elif optim.takes_metric(one):
            raise Unknown(one, "the checkpoint does not say what it has done so far")
        elif timetable is not None or counts.get(name) == state.step:
            timed += [functools.partial(stepping, s, one) for s in timetable or [Every(1)]]
        elif name in counts:
            untimed.append((one, counts[name]))
        else:
            raise Unknown(one, "no trigger says how often it would have been stepped")
    return timed, untimed


def _steps_of_its_hook(scope: Scope, scheduler: Any) -> list[Schedule] | None:
    """For each place of the scheduler's hook, the steps at which it has run, if triggers tell."""
    hook_scope = context_of(scope).scheduler_scopes.get(id(scheduler))
    if hook_scope is None:
        return None
    found = [steps_so_far(trigger, scope.state) for trigger in hook_scope.triggers]
    return None if None in found else list(filter(None, found))


def _cut(plateau: Any, factor: float) -> None:
    for group, least in zip(plateau.optimizer.param_groups, plateau.min_lrs, strict=False):
        if (old := float(group["lr"])) - (new := max(old * factor, least)) > plateau.eps:
            optim.set_value(group, "lr", new)


def only_multiplies(scheduler: Any) -> bool:
    """Whether another first rate would only have scaled all that it has given."""
    return all(type(part) in _ONLY_MULTIPLY for part in optim.scheduler_parts(scheduler))


def reset(group: dict[str, Any], script: dict[str, Any]) -> None:
    """Give a group the script's first rate, and the settings that its scheduler has added."""
    group.update(script | group)
    optim.set_value(group, "lr", float(script["lr"]))
    if "initial_lr" in group:
        group["initial_lr"] = script.get("initial_lr", float(script["lr"]))


def copied(value: Any) -> Any:
    """A copy of the containers alone, since a scheduler's state may refer to anything."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return list(map(copied, value)) if type(value) is list else value
