"""Beginning a branch's own schedulers, such as a cool-down, at the step where it branches off.

A branch resumes another run's checkpoint into a folder of its own. Say the parent had reached a
rate of 0.05 at step 20, and the branch adds `LinearLR(optimizer, 1, 0, 10)`. The rate then falls
from 0.05 to 0 between steps 20 and 30, as if the scheduler had been built after the load.
"""

from __future__ import annotations

import math

from fnhooks.checkpoints.resume.comparison import Comparison, OptimizerSetup, has_no_rate
from fnhooks.engine.messages import warn
from fnhooks.training import new_schedulers, scheduler_replay
from fnhooks.training.optimizer_settings import Change
from fnhooks.training.scheduler_replay import SchedulerStart
from fnhooks.wrappers import optim


def begin(comparison: Comparison, changes: list[Change]) -> list[Change]:
    """Put the branch's own schedulers in force. Returns the changes that are still ignored."""
    if not comparison.replaced:
        return changes
    # The schedulers whose change is in force, so that the user need not be warned of it.
    accepted = set(comparison.replaced)
    for setup in comparison.setups():
        if comparison.new_schedulers(setup):
            _take_schedulers_keys(comparison, setup)
            _start_new_schedulers(comparison, setup)
        elif not setup.schedulers and setup.has_rate_function:
            _take_schedulers_keys(comparison, setup)
            for group in setup.groups.values():
                group.pop("scheduled_lr", None)
        elif _is_stuck_at_parents_rate(comparison, setup):
            accepted -= set(comparison.removed_schedulers(setup))
    return [change for change in comparison.changes() if change.owner not in accepted]


def _start_new_schedulers(comparison: Comparison, setup: OptimizerSetup) -> None:
    new = [setup.schedulers[name] for name in comparison.new_schedulers(setup)]
    groups = list(setup.groups.values())
    are_all_new = len(new) == len(setup.schedulers)
    if are_all_new and not setup.has_rate_function:
        for group in groups:  # The new schedulers go on from the rate that was reached.
            optim.drop_factors(group)
    starts_from_zero = has_no_rate(groups) and all(map(scheduler_replay.goes_on_from_lr, new))
    with optim.unscaled_rates(groups):
        reached_rates = [float(group["lr"]) for group in groups]
        for scheduler in new:
            new_schedulers.set_first_rates(scheduler)
        if are_all_new:
            _accept_scripts_rates(comparison, setup)
    _note_start(comparison, setup, reached_rates)
    if starts_from_zero:
        warn(new_schedulers.zero_rate_message(comparison.scope.state.step))


def _note_start(comparison: Comparison, setup: OptimizerSetup, reached_rates: list[float]) -> None:
    """Note where the new schedulers begin, so that a later `retune` can replay them from there."""
    factors = []
    for name, reached_rate in zip(setup.groups, reached_rates, strict=True):
        first_rate = comparison.saved_settings[name]["lr"]
        factors.append(reached_rate / first_rate if first_rate else 1.0)
    for name in comparison.new_schedulers(setup):
        comparison.scheduler_starts[name] = SchedulerStart(comparison.scope.state.step, factors)


def _accept_scripts_rates(comparison: Comparison, setup: OptimizerSetup) -> None:
    """Where a group now has the rate that it has in a fresh run, the script's `lr` is in force.

    That is so under a `LambdaLR`, which takes no notice of the rate that the parent had reached.
    """
    for name, group in setup.groups.items():
        if _has_scripts_rate(comparison, name, group):
            scripts_rate = comparison.script_settings[name]["lr"]
            comparison.saved_settings[name]["lr"] = scripts_rate
            if "initial_lr" in group:
                group["initial_lr"] = scripts_rate


def _has_scripts_rate(comparison: Comparison, name: str, group: optim.ParamGroup) -> bool:
    return math.isclose(float(group["lr"]), float(comparison.script_groups[name]["lr"]))


def _take_schedulers_keys(comparison: Comparison, setup: OptimizerSetup) -> None:
    """Give the groups what a new scheduler had put into them, and loading has removed.

    The saved settings are made to match, so that these keys do not count as the user's changes.
    """
    replaced = comparison.new_schedulers(setup) + comparison.removed_schedulers(setup)
    cycle_has_changed = any(
        new_schedulers.is_cycle(settings.get(name, {}))
        for name in replaced
        for settings in (comparison.saved_settings, comparison.script_settings)
    )
    for name, group in setup.groups.items():
        from_script = comparison.script_groups[name]
        saved = comparison.saved_settings.get(name, {})
        for key in from_script.keys() - group.keys() - set(optim.RATE_KEYS):
            group[key] = from_script[key]  # Such as the "swa_lr" of `SWALR`.
        if cycle_has_changed:  # A cycle, and not the user, chooses these values.
            for key in from_script.keys() & new_schedulers.CYCLED_KEYS:
                group[key] = from_script[key]
                saved.pop(key, None)
            group["initial_lr"] = comparison.script_settings[name]["lr"]
            saved.pop("lr", None)
        elif "initial_lr" in from_script:
            group.setdefault("initial_lr", saved.get("lr", from_script["initial_lr"]))
        comparison.saved_settings[name] = comparison.script_settings[name] | saved


def _is_stuck_at_parents_rate(comparison: Comparison, setup: OptimizerSetup) -> bool:
    """Whether nothing sets this optimizer's rates any more, and they are not the script's."""
    if setup.schedulers or setup.has_rate_function:
        return False
    return not all(
        _has_scripts_rate(comparison, name, group) for name, group in setup.groups.items()
    )
