"""Resuming with a script whose optimizer or scheduler settings differ from the checkpoint's.

By default the checkpoint wins, and the user is warned. With `retune=True` the script wins. A plain
setting such as `weight_decay` is then simply set. The learning rate is harder, since a scheduler
works it out from the one before. If `StepLR(step_size=10, gamma=0.5)` becomes `gamma=0.1` at step
25, the rate must be `lr * 0.1**2`. So the new scheduler is replayed from step 0, which
`scheduler_replay.py` does.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR

from fnhooks.base import notes
from fnhooks.base.kinds import by_name
from fnhooks.base.messages import describe, warn
from fnhooks.context import context_of
from fnhooks.resume import optimizer_settings, scheduler_replay
from fnhooks.resume.optimizer_settings import Change, Settings
from fnhooks.resume.scheduler_replay import ReplayedGroup, ReplayedScheduler, UnknownRate
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import optimizers
from fnhooks.wrappers import optim


class _OptimizerSetup(NamedTuple):
    """One live optimizer, with its groups and its schedulers by their names."""

    optimizer: Any
    groups: dict[str, optim.ParamGroup]
    schedulers: dict[str, Any]


class _RateChanges(NamedTuple):
    """The changes for which one optimizer's learning rates must be worked out anew."""

    groups_with_new_lr: list[str]
    removed_schedulers: list[str]
    has_new_schedule: bool


class Retuner:
    """Copies the script's settings before a checkpoint is loaded, to `settle` them after it."""

    def __init__(
        self, scope: Scope, saved: dict[str, Any], first_owners: set[str], retune: bool
    ) -> None:
        """`first_owners` names the groups and schedulers that were there before any hook ran."""
        self.scope = scope
        self.retune = retune
        self.replaced: set[str] = set()  # The schedulers that are new, once `settle` has run.

        # What the checkpoint says. An older file does not say what its script gave.
        saved_notes = saved.get("notes", {})
        self.saved_settings = saved_notes.get(notes.SCRIPT_SETTINGS)
        self.plateau_reductions = saved_notes.get(notes.PLATEAU_REDUCTIONS, {})
        self.saved_step_counts = {
            name: optim.times_stepped(state_dict) for name, state_dict in saved["extras"].items()
        }

        # What today's script has built.
        self.script_settings: dict[str, Settings] = scope.notes[notes.SCRIPT_SETTINGS]
        self.added_in_mid_run = self.script_settings.keys() - first_owners  # By `once_reached`.
        self.script_groups = {
            name: _copy_of_group(group)
            for name, group in optimizer_settings.groups(scope.state).items()
        }
        self.script_state_dicts = {
            name: scheduler_replay.copy_containers(scheduler.state_dict())
            for name, scheduler in optimizer_settings.schedulers(scope.state).items()
        }

    def drop_replaced_schedulers(self, saved: dict[str, Any]) -> None:
        """Before loading, drop a scheduler's saved state if the script now has another class."""
        if not (self.retune and self.saved_settings):
            return
        for name in self.script_state_dicts.keys() & self.saved_settings.keys():
            new = self.script_settings.get(name, {})
            if optimizer_settings.is_another_scheduler(self.saved_settings[name], new):
                saved["extras"].pop(name, None)

    def settle(self) -> dict[str, Settings]:
        """After loading, let the checkpoint or the script win. Returns the settings in force."""
        in_force = dict(self.script_settings)
        if self.saved_settings is None and not self.retune:
            return in_force
        loaded = self.scope.state
        if not self.saved_settings:
            self.saved_settings = optimizer_settings.settings_of(loaded)
        changes = optimizer_settings.changes(self.saved_settings, self.script_settings, loaded)
        self.replaced = {change.owner for change in changes if change.setting == "class"}
        if self.retune:
            self._let_the_script_win(changes + _changed_lambdas(loaded))
            return in_force
        if changes:
            _warn_of_ignored(changes)
        return {owner: self.saved_settings.get(owner, given) for owner, given in in_force.items()}

    def _let_the_script_win(self, changes: list[Change]) -> None:
        if not changes:
            return
        state = self.scope.state
        context_of(self.scope).resume_status.intended_change = "retune has changed the settings"
        for optimizer in by_name(state.optimizer).values():
            setup = _setup_of(optim.bare_optimizer(optimizer), state)
            rate_changes = self._set_plain_settings(setup, changes)
            optimizers.add_missing_moments(setup.optimizer)
            if rate_changes.groups_with_new_lr or rate_changes.has_new_schedule:
                self._set_rates(setup, rate_changes)

    def _set_plain_settings(self, setup: _OptimizerSetup, changes: list[Change]) -> _RateChanges:
        """Apply the changes that only need a value to be set, and return the others."""
        live_schedulers = optimizer_settings.schedulers(self.scope.state)
        removed = [
            change.owner
            for change in changes
            if change.setting == "class" and change.owner not in live_schedulers
        ]
        optimizers_own_keys = {"name", *getattr(setup.optimizer, "defaults", ())}
        groups_with_new_lr = []
        has_new_schedule = bool(removed)
        for change in changes:
            owner = change.owner
            key = change.setting.split(".")[0].split("[")[0]  # Of "a[0].b", the key is "a".
            if owner in setup.groups and key == "lr":
                groups_with_new_lr.append(owner)
            elif owner in setup.groups and key in self.script_groups[owner]:
                optim.set_group_value(setup.groups[owner], key, self.script_groups[owner][key])
                # A scheduler may keep its settings in the groups, as `OneCycleLR` keeps `max_lr`.
                if setup.schedulers and key not in optimizers_own_keys:
                    has_new_schedule = True
            elif owner in setup.schedulers:
                scheduler = setup.schedulers[owner]
                if not optim.takes_metric(scheduler):
                    has_new_schedule = True
                elif key != "class":  # What a plateau scheduler has done so far stands.
                    new_value = self.script_state_dicts[owner][key]
                    scheduler.load_state_dict(scheduler.state_dict() | {key: new_value})
        return _RateChanges(groups_with_new_lr, removed, has_new_schedule)

    def _set_rates(self, setup: _OptimizerSetup, changes: _RateChanges) -> None:
        groups = list(setup.groups.values())
        if setup.schedulers:
            with optim.unscaled_rates(groups):
                self._set_scheduled_rates(setup, changes)
            return
        to_reset = list(setup.groups) if changes.removed_schedulers else changes.groups_with_new_lr
        with optim.unscaled_rates(groups):
            for name in to_reset:
                scheduler_replay.reset_group(setup.groups[name], self.script_groups[name])
        for group in groups:  # No scheduler sets the rate, so `lr_factor` applies to `initial_lr`.
            group.pop("scheduled_lr", None)

    def _set_scheduled_rates(self, setup: _OptimizerSetup, changes: _RateChanges) -> None:
        # The fallback for schedulers that cannot be replayed but only multiply: if they have taken
        # the rate from 0.1 to 0.025, the script's new rate is multiplied by 0.25 too. That factor
        # is read now, since a replay that fails may have overwritten the rates.
        decay = {}
        if not changes.has_new_schedule:
            for name in changes.groups_with_new_lr:
                old_first_rate = self.saved_settings[name]["lr"] or 1
                decay[name] = float(setup.groups[name]["lr"]) / old_first_rate
        try:
            self._replay(setup, changes.removed_schedulers)
        except UnknownRate as error:
            only_multiply = all(map(scheduler_replay.only_multiplies, setup.schedulers.values()))
            if changes.has_new_schedule or not only_multiply:
                raise ValueError(
                    f"retune cannot work out the rate that {type(error.scheduler).__name__} would "
                    f"give at step {self.scope.state.step}, since {error.reason}. Put its "
                    "settings back, or give lr_schedule a function of the step instead"
                ) from None
            for name, factor in decay.items():
                group = setup.groups[name]
                scheduler_replay.reset_group(group, self.script_groups[name])
                optim.set_group_value(group, "lr", self.script_settings[name]["lr"] * factor)

    def _replay(self, setup: _OptimizerSetup, removed_schedulers: list[str]) -> None:
        if self.added_in_mid_run & setup.groups.keys():
            first_scheduler = next(iter(setup.schedulers.values()))
            raise UnknownRate(first_scheduler, "a group was added in mid-run")
        groups = [
            ReplayedGroup(group, self.script_groups[name]) for name, group in setup.groups.items()
        ]
        schedulers = [
            ReplayedScheduler(
                scheduler,
                first_state_dict=self.script_state_dicts[name],
                step_count=self._step_count(name, removed_schedulers),
                reductions=self.plateau_reductions.get(name),
            )
            for name, scheduler in setup.schedulers.items()
        ]
        scheduler_replay.replay(self.scope, groups, schedulers)

    def _step_count(self, name: str, removed_schedulers: list[str]) -> int | None:
        """How often the run has stepped this scheduler, or one that it may have replaced."""
        for saved_name in [name, *removed_schedulers]:
            count = self.saved_step_counts.get(saved_name)
            if count is not None:
                stepped_by_script = optim.times_stepped(self.script_state_dicts[name]) or 0
                return count - stepped_by_script
        return None


def _copy_of_group(group: optim.ParamGroup) -> optim.ParamGroup:
    """A rate may be a tensor, which loading fills in place."""
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in group.items()}


def _setup_of(optimizer: Any, state: State) -> _OptimizerSetup:
    group_ids = {id(group) for group in getattr(optimizer, "param_groups", ())}
    all_groups = optimizer_settings.groups(state)
    groups = {name: group for name, group in all_groups.items() if id(group) in group_ids}
    schedulers: dict[str, Any] = {}
    for name, scheduler in optimizer_settings.schedulers(state).items():
        has_another_name = any(scheduler is listed for listed in schedulers.values())
        if optim.bare_optimizer(scheduler.optimizer) is optimizer and not has_another_name:
            schedulers[name] = scheduler
    return _OptimizerSetup(optimizer, groups, schedulers)


def _warn_of_ignored(changes: list[Change]) -> None:
    listing = "; ".join(
        f"{change.owner} {change.setting}: "
        f"saved {describe(change.saved)}, given {describe(change.from_script)}"
        for change in changes
    )
    warn(
        "the script's settings differ from the checkpoint's, which stay in force: "
        f"{listing}. Pass retune=True to use the script's"
    )


def _changed_lambdas(loaded: State) -> list[Change]:
    """A function is not among the saved settings, so a change shows only in the rate it gives."""
    return [
        Change(name, "function", None, None)
        for name, scheduler in optimizer_settings.schedulers(loaded).items()
        if _has_new_lambda(scheduler)
    ]


def _has_new_lambda(scheduler: Any) -> bool:
    """Whether the function of a `LambdaLR` in it no longer gives the rate that was saved."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of `get_lr` outside a step.
        for part in optim.scheduler_parts(scheduler):
            if type(part) is LambdaLR and part.last_epoch >= 0:
                todays_rates = [float(rate) for rate in part.get_lr()]
                saved_rates = [float(rate) for rate in part.get_last_lr()]
                if todays_rates != saved_rates:
                    return True
    return False
