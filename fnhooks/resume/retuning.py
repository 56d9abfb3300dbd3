"""Resuming with a script whose optimizer or scheduler settings differ from the checkpoint's.

By default the checkpoint wins, and the user is warned. With `retune=True` the script wins. A plain
setting such as `weight_decay` is then simply set. The learning rate is harder, since a scheduler
works it out from the one before. If `StepLR(step_size=10, gamma=0.5)` becomes `gamma=0.1` at step
25, the rate must be `lr * 0.1**2`. So the new scheduler is replayed from step 0, which
`scheduler_replay.py` does.

A branch needs no `retune` for a new scheduler, which begins at the branch's first step.
"""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

from fnhooks.base import notes, ranks
from fnhooks.base.kinds import by_name
from fnhooks.base.messages import describe, logger, warn
from fnhooks.context import context_of
from fnhooks.resume import new_schedulers, optimizer_settings, scheduler_replay
from fnhooks.resume.optimizer_settings import Change, Settings
from fnhooks.resume.scheduler_replay import ReplayedGroup, ReplayedScheduler, UnknownRate
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import optimizers
from fnhooks.wrappers import optim

_RETUNED = "retune has changed the settings"


class _OptimizerSetup(NamedTuple):
    """One live optimizer, with its groups and its schedulers by their names."""

    optimizer: Any
    groups: dict[str, optim.ParamGroup]
    schedulers: dict[str, Any]
    has_rate_function: bool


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
        self.is_branch = context_of(scope).history.is_branch
        self.replaced: set[str] = set()  # The schedulers that are new or gone.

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
        """Before loading, drop a scheduler's saved state if the script now has another one."""
        if not (self.saved_settings and (self.retune or self.is_branch)):
            return
        for name in self.script_state_dicts.keys() & self.saved_settings.keys():
            if self._is_replaced(name):
                saved["extras"].pop(name, None)
                self.replaced.add(name)

    def _is_replaced(self, name: str) -> bool:
        old = self.saved_settings[name]
        new = self.script_settings.get(name, {})
        if optimizer_settings.is_another_scheduler(old, new):
            return True
        step_count = self.saved_step_counts.get(name)
        return not self.retune and new_schedulers.follows_finished_ramp(old, new, step_count)

    def settle(self) -> dict[str, Settings]:
        """After loading, let the checkpoint or the script win. Returns the settings in force."""
        in_force = dict(self.script_settings)
        if self.saved_settings is None and not self.retune:
            return in_force
        loaded = self.scope.state
        if not self.saved_settings:
            self.saved_settings = optimizer_settings.settings_of(loaded)
        changes = optimizer_settings.changes(self.saved_settings, self.script_settings, loaded)
        self.replaced |= {change.owner for change in changes if change.setting == "class"}
        if self.is_branch and (self.replaced or self._has_schedule_in_code()):
            status = context_of(self.scope).resume_status
            status.reason_for_other_rates = "the branch has a schedule of its own"
        if self.retune:
            self._let_the_script_win(changes + _changed_lambdas(loaded))
            self._undo_dropped_functions()
            return in_force
        started: set[str] = set()
        if self.is_branch:
            started = self.replaced
            changes = self._begin_branch(changes)
        if changes:
            self._warn_of_ignored(changes)
        else:
            self._advise_of_dropped_functions()
        kept = (in_force.keys() & self.saved_settings.keys()) - started
        return in_force | {owner: self.saved_settings[owner] for owner in kept}

    def _setups(self) -> list[_OptimizerSetup]:
        state = self.scope.state
        functions = context_of(self.scope).rate_functions
        return [
            _setup_of(optim.bare_optimizer(optimizer), state, bool(functions.get(name)))
            for name, optimizer in by_name(state.optimizer).items()
        ]

    def _has_schedule_in_code(self) -> bool:
        """Whether a function sets the rates, or did. No setting shows that it has changed."""
        for setup in self._setups():
            if setup.has_rate_function or _scaled_groups(setup):
                return True
            for scheduler in setup.schedulers.values():
                parts = optim.scheduler_parts(scheduler)
                if any(isinstance(part, LambdaLR | MultiplicativeLR) for part in parts):
                    return True
        return False

    def _begin_branch(self, changes: list[Change]) -> list[Change]:
        """Put the branch's own schedulers in force. Returns the changes that are still ignored."""
        if not self.replaced:
            return changes
        setups = self._setups()
        in_force = set(optimizer_settings.schedulers(self.scope.state)) & self.replaced
        for setup in setups:
            if in_force & setup.schedulers.keys():
                self._take_schedulers_keys(setup)
                self._start_new_schedulers(setup)
            elif not setup.schedulers and setup.has_rate_function:
                self._take_schedulers_keys(setup)
                for group in setup.groups.values():
                    group.pop("scheduled_lr", None)
        if not any(self._is_stuck_at_parents_rate(setup) for setup in setups):
            in_force = self.replaced  # The schedulers that were dropped have left nothing behind.
        left = optimizer_settings.changes(
            self.saved_settings, self.script_settings, self.scope.state
        )
        return [change for change in left if change.owner not in in_force]

    def _start_new_schedulers(self, setup: _OptimizerSetup) -> None:
        new = [scheduler for name, scheduler in setup.schedulers.items() if name in self.replaced]
        groups = list(setup.groups.values())
        if len(new) == len(setup.schedulers) and not setup.has_rate_function:
            for group in groups:  # The new schedulers go on from the rate that was reached.
                optim.drop_factors(group)
        starts_from_zero = _has_no_rate(groups) and all(map(scheduler_replay.goes_on_from_lr, new))
        with optim.unscaled_rates(groups):
            for scheduler in new:
                new_schedulers.start(scheduler)
        if starts_from_zero:
            warn(new_schedulers.zero_rate_message(self.scope.state.step))

    def _take_schedulers_keys(self, setup: _OptimizerSetup) -> None:
        """Give the groups what a new scheduler had put into them, and loading has removed."""
        cycle_has_changed = any(
            new_schedulers.is_cycle(settings.get(name, {}))
            for name in self.replaced
            for settings in (self.saved_settings, self.script_settings)
        )
        for name, group in setup.groups.items():
            from_script = self.script_groups[name]
            saved = self.saved_settings.get(name, {})
            if cycle_has_changed:  # A cycle, and not the user, chooses these values.
                for key in from_script.keys() & new_schedulers.CYCLED_KEYS:
                    group[key] = from_script[key]
                    saved.pop(key, None)
                group["initial_lr"] = self.script_settings[name]["lr"]
                saved.pop("lr", None)
            elif "initial_lr" in from_script:
                group.setdefault("initial_lr", saved.get("lr", from_script["initial_lr"]))
            self.saved_settings[name] = self.script_settings[name] | saved

    def _is_stuck_at_parents_rate(self, setup: _OptimizerSetup) -> bool:
        """Whether nothing sets this optimizer's rates any more, and they are not the script's."""
        if setup.schedulers or setup.has_rate_function:
            return False
        return any(
            not math.isclose(float(group["lr"]), float(self.script_groups[name]["lr"]))
            for name, group in setup.groups.items()
        )

    def _groups_of_dropped_functions(self) -> list[optim.ParamGroup]:
        """The groups that are still scaled by a rate function which the script no longer has."""
        groups = []
        for setup in self._setups():
            if not (setup.has_rate_function or setup.schedulers):
                groups += [group for group in _scaled_groups(setup) if group["lr_factor"] != 1]
        return groups

    def _undo_dropped_functions(self) -> None:
        for group in self._groups_of_dropped_functions():
            optim.set_lr_factor(group, 1.0)
            optim.drop_factors(group)
            context_of(self.scope).resume_status.intended_change = _RETUNED

    def _advise_of_dropped_functions(self) -> None:
        groups = self._groups_of_dropped_functions()
        if groups and ranks.is_main():
            logger.warning(
                "fnhooks: the rate stays at %g, where a rate function that the script no longer "
                "has left it. The saved run set its learning rate with lr_schedule(function). "
                "Pass retune=True to use the script's rate",
                float(groups[0]["lr"]),
            )

    def _warn_of_ignored(self, changes: list[Change]) -> None:
        listing = "; ".join(
            f"{change.owner} {change.setting}: "
            f"saved {describe(change.saved)}, given {describe(change.from_script)}"
            for change in changes
        )
        remedy = "Pass retune=True to use the script's settings"
        if self.is_branch and any(change.owner in self.script_state_dicts for change in changes):
            remedy += ", or give a scheduler a new name= to begin it at this step"
        warn(
            "the script's settings differ from the checkpoint's, which stay in force: "
            f"{listing}. {remedy}"
        )

    def _let_the_script_win(self, changes: list[Change]) -> None:
        if not changes:
            return
        context_of(self.scope).resume_status.intended_change = _RETUNED
        for setup in self._setups():
            rate_changes = self._set_plain_settings(setup, changes)
            optimizers.add_missing_moments(setup.optimizer)
            if rate_changes.groups_with_new_lr or rate_changes.has_new_schedule:
                self._set_rates(setup, rate_changes)
            if rate_changes.has_new_schedule:
                self._warn_if_run_out(setup, {change.owner for change in changes})

    def _warn_if_run_out(self, setup: _OptimizerSetup, changed: set[str]) -> None:
        state = self.scope.state
        if state.max_steps is not None and state.step >= state.max_steps:
            return
        for name, scheduler in setup.schedulers.items():
            was_stepped = bool(optim.times_stepped(scheduler.state_dict()))
            if name not in changed or not was_stepped:
                continue
            is_new_in_branch = self.is_branch and name in self.replaced
            is_past_its_end = is_new_in_branch and new_schedulers.has_run_out(scheduler)
            if is_past_its_end or _has_no_rate(list(setup.groups.values())):
                warn(new_schedulers.run_out_message(name, state.step))
                return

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
        try:
            scheduler_replay.replay(self.scope, groups, schedulers)
        except ValueError as error:  # `OneCycleLR` refuses to be stepped past its end.
            for name, scheduler in setup.schedulers.items():
                if new_schedulers.has_run_out(scheduler):
                    error.add_note(new_schedulers.run_out_message(name, self.scope.state.step))
            raise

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


def _scaled_groups(setup: _OptimizerSetup) -> list[optim.ParamGroup]:
    return [group for group in setup.groups.values() if "lr_factor" in group]


def _has_no_rate(groups: list[optim.ParamGroup]) -> bool:
    """Whether the schedulers have taken every rate to 0, but for rounding, or below."""
    for group in groups:
        key = "scheduled_lr" if "scheduled_lr" in group else "lr"
        if float(group[key]) > 1e-12 * float(group.get("initial_lr", 0)):
            return False
    return True


def _setup_of(optimizer: Any, state: State, has_rate_function: bool) -> _OptimizerSetup:
    group_ids = {id(group) for group in getattr(optimizer, "param_groups", ())}
    all_groups = optimizer_settings.groups(state)
    groups = {name: group for name, group in all_groups.items() if id(group) in group_ids}
    schedulers: dict[str, Any] = {}
    for name, scheduler in optimizer_settings.schedulers(state).items():
        has_another_name = any(scheduler is listed for listed in schedulers.values())
        if optim.bare_optimizer(scheduler.optimizer) is optimizer and not has_another_name:
            schedulers[name] = scheduler
    return _OptimizerSetup(optimizer, groups, schedulers, has_rate_function)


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
