"""The optimizer and scheduler settings of today's script, beside those of a checkpoint.

`load_state_dict` overwrites what the script has set, such as a learning rate. So a resume copies
the script's settings into a `Comparison` before it loads. Afterwards `settling.py` decides from it
which of the two sides stays in force.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import notes
from fnhooks.engine.kinds import by_name
from fnhooks.engine.scope import Scope
from fnhooks.state import State
from fnhooks.training import optimizer_settings, scheduler_replay
from fnhooks.training.optimizer_settings import Change, Settings
from fnhooks.training.rates import RateHooks
from fnhooks.training.scheduler_replay import SchedulerStart
from fnhooks.wrappers import optim


class OptimizerSetup(NamedTuple):
    """One live optimizer, with its groups and its schedulers by their names."""

    name: str
    optimizer: Any
    groups: dict[str, optim.ParamGroup]
    schedulers: dict[str, Any]
    has_rate_function: bool


class Comparison:
    """Make it before the checkpoint is loaded into the optimizers and schedulers."""

    def __init__(self, scope: Scope, saved: dict[str, Any], first_owners: set[str]) -> None:
        """`first_owners` names the groups and schedulers that were there before any hook ran."""
        self.scope = scope
        # A run that saves no checkpoints leaves its source as it is, just as a branch does.
        self.is_branch = scope.shared(History).is_branch or not scope.shared(RunFolders).saved_to()
        self.replaced: set[str] = set()  # The schedulers that are new or gone.

        # What the checkpoint says. An older file does not say what its script gave.
        saved_notes = saved.get("notes", {})
        self.saved_settings = saved_notes.get(notes.SCRIPT_SETTINGS)
        self.plateau_reductions = saved_notes.get(notes.PLATEAU_REDUCTIONS, {})
        self.scheduler_starts = {  # Settling brings these up to date.
            name: SchedulerStart(*start)
            for name, start in saved_notes.get(notes.SCHEDULER_STARTS, {}).items()
        }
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

    def changes(self) -> list[Change]:
        """How the script's settings differ from the saved ones. Call it after the load."""
        return optimizer_settings.changes(
            self.saved_settings, self.script_settings, self.scope.state
        )

    def setups(self) -> list[OptimizerSetup]:
        state = self.scope.state
        functions = self.scope.shared(RateHooks).rate_functions
        return [
            _setup_of(name, optim.bare_optimizer(optimizer), state, bool(functions.get(name)))
            for name, optimizer in by_name(state.optimizer).items()
        ]

    def new_schedulers(self, setup: OptimizerSetup) -> list[str]:
        """The names of this optimizer's schedulers that do not go on from a saved one."""
        return [name for name in setup.schedulers if name in self.replaced]

    def removed_schedulers(self, setup: OptimizerSetup) -> list[str]:
        """The names of the schedulers that this optimizer had, and the script no longer has."""
        removed = []
        for name in sorted(self.replaced - self.script_state_dicts.keys()):
            # An older file does not say whose it was, so it counts for every optimizer.
            saved = self.saved_settings.get(name, {})
            if saved.get(optimizer_settings.OPTIMIZER, setup.name) == setup.name:
                removed.append(name)
        return removed

    def excuse_other_rates(self) -> None:
        """A branch's own rates differ from those in the parent's resume trace. That is no fault."""
        status = self.scope.shared(ResumeStatus)
        status.reason_for_other_rates = "the branch has a schedule of its own"

    def groups_of_dropped_functions(self) -> list[optim.ParamGroup]:
        """The groups that are still scaled by a rate function which the script no longer has."""
        groups = []
        for setup in self.setups():
            if not (setup.has_rate_function or setup.schedulers):
                groups += [group for group in scaled_groups(setup) if group["lr_factor"] != 1]
        return groups


def scaled_groups(setup: OptimizerSetup) -> list[optim.ParamGroup]:
    return [group for group in setup.groups.values() if "lr_factor" in group]


def has_no_rate(groups: list[optim.ParamGroup]) -> bool:
    """Whether the schedulers have taken every rate to 0, but for rounding, or below."""
    for group in groups:
        key = "scheduled_lr" if "scheduled_lr" in group else "lr"
        if float(group[key]) > 1e-12 * float(group.get("initial_lr", 0)):
            return False
    return True


def _copy_of_group(group: optim.ParamGroup) -> optim.ParamGroup:
    """A rate may be a tensor, which loading fills in place."""
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in group.items()}


def _setup_of(
    optimizer_name: str, optimizer: Any, state: State, has_rate_function: bool
) -> OptimizerSetup:
    group_ids = {id(group) for group in getattr(optimizer, "param_groups", ())}
    all_groups = optimizer_settings.groups(state)
    groups = {name: group for name, group in all_groups.items() if id(group) in group_ids}
    schedulers: dict[str, Any] = {}
    for name, scheduler in optimizer_settings.schedulers(state).items():
        has_another_name = any(scheduler is listed for listed in schedulers.values())
        if optim.bare_optimizer(scheduler.optimizer) is optimizer and not has_another_name:
            schedulers[name] = scheduler
    return OptimizerSetup(optimizer_name, optimizer, groups, schedulers, has_rate_function)
