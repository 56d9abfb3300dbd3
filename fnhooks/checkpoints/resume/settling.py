"""Deciding whose optimizer and scheduler settings hold after a resume, where the two differ.

Say the checkpoint's script had `lr=0.1`, and today's has `lr=0.01`.

- By default the checkpoint wins, and the user is warned.
- With `retune=True` the script wins. `retuning.py` sets its values.
- In a branch, which resumes another run's checkpoint into a folder of its own, a new scheduler
  begins at the branch's first step and needs no `retune`. `branch_schedules.py` starts it.
"""

from __future__ import annotations

from typing import Any

from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

from fnhooks.checkpoints.resume import branch_schedules, lambda_schedules, retuning
from fnhooks.checkpoints.resume.comparison import Comparison, scaled_groups
from fnhooks.checkpoints.resume.history import History
from fnhooks.engine import ranks
from fnhooks.engine.messages import describe, logger, warn
from fnhooks.training import new_schedulers, optimizer_settings
from fnhooks.training.optimizer_settings import Change, Settings
from fnhooks.wrappers import optim


def drop_replaced_schedulers(comparison: Comparison, saved: dict[str, Any], retune: bool) -> None:
    """Before loading, drop a scheduler's saved state if the script now has another one."""
    if not (comparison.saved_settings and (retune or comparison.is_branch)):
        return
    for name in comparison.script_state_dicts.keys() & comparison.saved_settings.keys():
        if _is_replaced(comparison, name, retune):
            saved["extras"].pop(name, None)
            comparison.replaced.add(name)


def _is_replaced(comparison: Comparison, name: str, retune: bool) -> bool:
    old = comparison.saved_settings[name]
    new = comparison.script_settings.get(name, {})
    if optimizer_settings.is_another_scheduler(old, new):
        return True
    step_count = comparison.saved_step_counts.get(name)
    return not retune and new_schedulers.follows_finished_ramp(old, new, step_count)


def settle(comparison: Comparison, retune: bool) -> dict[str, Settings]:
    """After loading, let the checkpoint or the script win. Returns the settings in force."""
    script_settings = dict(comparison.script_settings)
    if comparison.saved_settings is None and not retune:
        return script_settings
    changes = _find_changes(comparison)
    if comparison.is_branch and not retune:
        lambda_schedules.settle_in_branch(comparison)
    _hand_over_starts(comparison)
    if comparison.is_branch and _may_have_own_schedule(comparison):
        comparison.excuse_other_rates()

    if retune:
        retuning.apply(comparison, changes)
        return script_settings

    if comparison.is_branch:
        changes = branch_schedules.begin(comparison, changes)
    if changes:
        _warn_of_ignored(comparison, changes)
    else:
        _advise_of_dropped_functions(comparison)
    kept_owners = script_settings.keys() & comparison.saved_settings.keys()
    if comparison.is_branch:
        kept_owners -= comparison.replaced
    # A dropped scheduler that the user was warned of stays noted, so that a later `retune` sees it.
    kept_owners |= {change.owner for change in changes} - script_settings.keys()
    return script_settings | {owner: comparison.saved_settings[owner] for owner in kept_owners}


def _find_changes(comparison: Comparison) -> list[Change]:
    """List the differences, and note the schedulers that are new or gone."""
    loaded = comparison.scope.state
    if not comparison.saved_settings:  # An older file has only the values that were loaded.
        comparison.saved_settings = optimizer_settings.settings_of(loaded)
    changes = comparison.changes()
    comparison.replaced |= {change.owner for change in changes if change.setting == "class"}
    return changes


def _hand_over_starts(comparison: Comparison) -> None:
    """When a branch is resumed, a scheduler that replaces its own one counts from the same step."""
    starts = comparison.scheduler_starts
    if comparison.is_branch:  # This is a further branch, whose schedulers owe nothing to those.
        for name in comparison.replaced:
            starts.pop(name, None)
        return
    for setup in comparison.setups():
        for name in comparison.new_schedulers(setup):
            predecessors = [name, *comparison.removed_schedulers(setup)]
            inherited = [starts[old] for old in predecessors if old in starts]
            if inherited:
                starts[name] = inherited[0]


def _may_have_own_schedule(comparison: Comparison) -> bool:
    if comparison.replaced:
        return True
    # A run that only saves nothing may well be the same script, so its function is still checked.
    saves_elsewhere = comparison.scope.shared(History).is_branch
    return saves_elsewhere and _has_schedule_in_code(comparison)


def _has_schedule_in_code(comparison: Comparison) -> bool:
    """Whether a function sets the rates, or did. No setting shows that it has changed."""
    for setup in comparison.setups():
        if setup.has_rate_function or scaled_groups(setup):
            return True
        for scheduler in setup.schedulers.values():
            parts = optim.scheduler_parts(scheduler)
            if any(isinstance(part, LambdaLR | MultiplicativeLR) for part in parts):
                return True
    return False


def _warn_of_ignored(comparison: Comparison, changes: list[Change]) -> None:
    listing = "; ".join(
        f"{change.owner} {change.setting}: "
        f"saved {describe(change.saved)}, given {describe(change.from_script)}"
        for change in changes
    )
    remedy = "Pass retune=True to use the script's settings"
    has_changed_scheduler = any(change.owner in comparison.script_state_dicts for change in changes)
    if comparison.is_branch and has_changed_scheduler:
        remedy += ", or give a scheduler a new name= to begin it at this step"
    warn(
        "the script's settings differ from the checkpoint's, which stay in force: "
        f"{listing}. {remedy}"
    )


def _advise_of_dropped_functions(comparison: Comparison) -> None:
    groups = comparison.groups_of_dropped_functions()
    if groups and ranks.is_main():
        logger.warning(
            "fnhooks: the rate stays at %g, where a rate function that the script no longer "
            "has left it. The saved run set its learning rate with lr_schedule(function). "
            "Pass retune=True to use the script's rate",
            float(groups[0]["lr"]),
        )
