"""`retune=True`: putting the script's optimizer and scheduler settings in force after a resume.

A plain setting such as `weight_decay` is simply set. The learning rate is harder, since a scheduler
works it out from the one before. If `StepLR(step_size=10, gamma=0.5)` becomes `gamma=0.1` at step
25, the rate must be `lr * 0.1**2`. So the new scheduler is replayed from step 0, which
`scheduler_replay.py` does. One that began at a branch is replayed from that step.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from fnhooks.checkpoints.resume import lambda_schedules
from fnhooks.checkpoints.resume.comparison import Comparison, OptimizerSetup, has_no_rate
from fnhooks.checkpoints.storage import optimizers
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine.messages import warn
from fnhooks.state import State
from fnhooks.training import new_schedulers, optimizer_settings, scheduler_replay
from fnhooks.training.optimizer_settings import Change
from fnhooks.training.scheduler_replay import ReplayedGroup, ReplayedScheduler, UnknownRate
from fnhooks.wrappers import optim

_RETUNED = "retune has changed the settings"


class _RateChanges(NamedTuple):
    """The changes for which one optimizer's learning rates must be worked out anew."""

    groups_with_new_lr: list[str]
    removed_schedulers: list[str]
    has_new_schedule: bool


def apply(comparison: Comparison, changes: list[Change]) -> None:
    """Make these changes to the loaded optimizers and schedulers, and those that are in code."""
    changes = changes + _changed_lambdas(comparison.scope.state)
    if changes:
        _apply_changes(comparison, changes)
    _undo_dropped_functions(comparison)


def _apply_changes(comparison: Comparison, changes: list[Change]) -> None:
    comparison.scope.shared(ResumeStatus).intended_change = _RETUNED
    for setup in comparison.setups():
        rate_changes = _set_plain_settings(comparison, setup, changes)
        optimizers.add_missing_moments(setup.optimizer)
        if rate_changes.groups_with_new_lr or rate_changes.has_new_schedule:
            _set_rates(comparison, setup, rate_changes)
        if rate_changes.has_new_schedule:
            _warn_if_run_out(comparison, setup, {change.owner for change in changes})


def _undo_dropped_functions(comparison: Comparison) -> None:
    for group in comparison.groups_of_dropped_functions():
        optim.set_lr_factor(group, 1.0)
        optim.drop_factors(group)
        comparison.scope.shared(ResumeStatus).intended_change = _RETUNED


def _warn_if_run_out(comparison: Comparison, setup: OptimizerSetup, changed: set[str]) -> None:
    """It waits for the first step, since a run that is at its limit needs no rate."""
    scope = comparison.scope
    for name, scheduler in setup.schedulers.items():
        was_stepped = bool(optim.times_stepped(scheduler.state_dict()))
        if name not in changed or not was_stepped:
            continue
        is_new_in_branch = comparison.is_branch and name in comparison.replaced
        is_branchs_own = is_new_in_branch or name in comparison.scheduler_starts
        is_past_its_end = is_branchs_own and new_schedulers.has_run_out(scheduler)
        if is_past_its_end or has_no_rate(list(setup.groups.values())):
            message = _run_out_message(comparison, name)
            scope.on_step(functools.partial(_warn_at_step, message), once=True)
            return


def _run_out_message(comparison: Comparison, name: str) -> str:
    start = comparison.scheduler_starts.get(name)
    first_step = start.step if start else 0
    return new_schedulers.run_out_message(name, comparison.scope.state.step, first_step)


def _warn_at_step(message: str, state: State, metrics: object) -> None:
    warn(message)


def _set_plain_settings(
    comparison: Comparison, setup: OptimizerSetup, changes: list[Change]
) -> _RateChanges:
    """Apply the changes that only need a value to be set, and return the others."""
    removed = comparison.removed_schedulers(setup)
    optimizers_own_keys = {"name", *getattr(setup.optimizer, "defaults", ())}
    groups_with_new_lr = []
    has_new_schedule = bool(removed)
    for change in changes:
        owner = change.owner
        key = change.setting.split(".")[0].split("[")[0]  # Of "a[0].b", the key is "a".
        if owner in setup.groups and key == "lr":
            groups_with_new_lr.append(owner)
        elif owner in setup.groups and key in comparison.script_groups[owner]:
            optim.set_group_value(setup.groups[owner], key, comparison.script_groups[owner][key])
            # A scheduler may keep its settings in the groups, as `OneCycleLR` keeps `max_lr`.
            if setup.schedulers and key not in optimizers_own_keys:
                has_new_schedule = True
        elif owner in setup.schedulers:
            scheduler = setup.schedulers[owner]
            if not optim.takes_metric(scheduler):
                has_new_schedule = True
            elif key != "class":  # What a plateau scheduler has done so far stands.
                new_value = comparison.script_state_dicts[owner][key]
                scheduler.load_state_dict(scheduler.state_dict() | {key: new_value})
    return _RateChanges(groups_with_new_lr, removed, has_new_schedule)


def _set_rates(comparison: Comparison, setup: OptimizerSetup, changes: _RateChanges) -> None:
    groups = list(setup.groups.values())
    if setup.schedulers:
        with optim.unscaled_rates(groups):
            _set_scheduled_rates(comparison, setup, changes)
        return
    to_reset = list(setup.groups) if changes.removed_schedulers else changes.groups_with_new_lr
    with optim.unscaled_rates(groups):
        for name in to_reset:
            scheduler_replay.reset_group(setup.groups[name], comparison.script_groups[name])
    for group in groups:  # No scheduler sets the rate, so `lr_factor` applies to `initial_lr`.
        group.pop("scheduled_lr", None)


def _set_scheduled_rates(
    comparison: Comparison, setup: OptimizerSetup, changes: _RateChanges
) -> None:
    # The fallback for schedulers that cannot be replayed but only multiply: if they have taken
    # the rate from 0.1 to 0.025, the script's new rate is multiplied by 0.25 too. That factor
    # is read now, since a replay that fails may have overwritten the rates.
    decay = {}
    if not changes.has_new_schedule:
        for name in changes.groups_with_new_lr:
            old_first_rate = comparison.saved_settings[name]["lr"] or 1  # Never divide by zero.
            decay[name] = float(setup.groups[name]["lr"]) / old_first_rate
    try:
        _replay(comparison, setup, changes.removed_schedulers)
    except UnknownRate as error:
        only_multiply = all(map(scheduler_replay.only_multiplies, setup.schedulers.values()))
        if changes.has_new_schedule or not only_multiply:
            raise ValueError(
                f"retune cannot work out the rate that {type(error.scheduler).__name__} would "
                f"give at step {comparison.scope.state.step}, since {error.reason}. Put its "
                "settings back, or give lr_schedule a function of the step instead"
            ) from None
        for name, factor in decay.items():
            group = setup.groups[name]
            scheduler_replay.reset_group(group, comparison.script_groups[name])
            optim.set_group_value(group, "lr", comparison.script_settings[name]["lr"] * factor)


def _replay(comparison: Comparison, setup: OptimizerSetup, removed_schedulers: list[str]) -> None:
    if comparison.added_in_mid_run & setup.groups.keys():
        first_scheduler = next(iter(setup.schedulers.values()))
        raise UnknownRate(first_scheduler, "a group was added in mid-run")
    groups = [
        ReplayedGroup(group, comparison.script_groups[name]) for name, group in setup.groups.items()
    ]
    schedulers = [
        ReplayedScheduler(
            scheduler,
            first_state_dict=comparison.script_state_dicts[name],
            step_count=_step_count(comparison, name, removed_schedulers),
            reductions=comparison.plateau_reductions.get(name),
            start=comparison.scheduler_starts.get(name),
        )
        for name, scheduler in setup.schedulers.items()
    ]
    try:
        scheduler_replay.replay(comparison.scope, groups, schedulers)
    except ValueError as error:  # `OneCycleLR` refuses to be stepped past its end.
        for name, scheduler in setup.schedulers.items():
            if new_schedulers.has_run_out(scheduler):
                error.add_note(_run_out_message(comparison, name))
        raise


def _step_count(comparison: Comparison, name: str, removed_schedulers: list[str]) -> int | None:
    """How often the run has stepped this scheduler, or one that it may have replaced."""
    for saved_name in [name, *removed_schedulers]:
        count = comparison.saved_step_counts.get(saved_name)
        if count is not None:
            stepped_by_script = optim.times_stepped(comparison.script_state_dicts[name]) or 0
            return count - stepped_by_script
    return None


def _changed_lambdas(loaded: State) -> list[Change]:
    """A function is not among the saved settings, so a change shows only in the rate it gives."""
    return [
        Change(name, "function", None, None)
        for name, scheduler in optimizer_settings.schedulers(loaded).items()
        if lambda_schedules.has_new_function(scheduler)
    ]
