"""Whose optimizer and scheduler settings hold after a resume.

*What the script has changed since the save wins. All else is the checkpoint's.*

A checkpoint notes the settings that its script gave; see `optimizer_settings.py`. If today's are
the same, loading is all there is to do. Otherwise:

- A plain setting, such as `weight_decay`, is set.
- After a change to a rate or to a scheduler, the schedulers are stepped again from their start.
- A scheduler that the checkpoint does not know begins now, from the rate that was reached. With
  `retune=True`, it counts from step 0 instead.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from toolz import groupby, unique, valfilter, valmap
from torch.optim.lr_scheduler import LambdaLR

from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.storage import optimizers
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine.kinds import are_equal, by_name, has_state_dict
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import Scope
from fnhooks.training import optimizer_settings, rates, scheduler_replay
from fnhooks.training.optimizer_settings import FUNCTION, OPTIMIZER, SETTINGS_NOTE, Change, Settings
from fnhooks.training.rates import RateHooks
from fnhooks.training.scheduler_replay import Event, copy_containers
from fnhooks.wrappers import optim


class _Start(NamedTuple):
    """Where a scheduler began in mid-run. Checkpoints store these fields by position."""

    step: int
    factors: list[float]  # For each group, the rate that was reached, over the script's `lr`.


class Edits:
    """Make it before the checkpoint is loaded into the optimizers, and call `apply` afterwards.

    Groups and schedulers go by their names in `optimizer_settings`.

    Args:
        scope: That of the run.
        saved: The checkpoint. The states of the schedulers that begin anew are taken out of it.
        retune: Whether those count from step 0.
        late_groups: The groups that a hook has added in mid-run.
    """

    def __init__(
        self, scope: Scope, saved: dict[str, Any], retune: bool, late_groups: set[str]
    ) -> None:
        self.scope = scope
        self.retune = retune
        self.late_groups = late_groups
        self.lines: list[str] = []  # One for each change, for the user.
        # A run that saves no checkpoints leaves its source as it is, just as a branch does.
        self.is_branch = scope.shared(History).is_branch or not scope.shared(RunFolders).saved_to()

        self.schedulers = optimizer_settings.schedulers(scope.state)
        self.new: dict[str, Settings] = scope.notes[SETTINGS_NOTE]
        self.script_groups = valmap(_copy_of_group, optimizer_settings.groups(scope.state))
        self.script_states = {
            name: copy_containers(scheduler.state_dict())
            for name, scheduler in self.schedulers.items()
        }

        notes = saved["notes"]
        self.old: dict[str, Settings] = notes.get(SETTINGS_NOTE, {})
        self.cuts = notes.get(rates.CUTS_NOTE, {})
        self.starts = {name: _Start(*at) for name, at in notes.get(rates.STARTS_NOTE, {}).items()}
        self.counts = valmap(optim.times_stepped, saved["extras"])
        on_their_own = self.schedulers.keys() & valfilter(has_state_dict, scope.state.extras).keys()
        self.in_namespaces = self.schedulers.keys() - on_their_own
        self.added = {name for name in on_their_own if self._is_added(name, saved)}
        for name in self.added:
            saved["extras"].pop(name, None)

    def _is_added(self, name: str, saved: dict[str, Any]) -> bool:
        if name not in saved["extras"]:
            return True
        old = self.old.get(name, self.new[name])
        if optimizer_settings.is_another_scheduler(old, self.new[name]):
            return True
        # A branch's cool-down in place of its parent's finished warm-up is a `LinearLR` too.
        has_finished = (self.counts[name] or 0) >= old.get("total_iters", math.inf)
        leads_elsewhere = old.get("end_factor") != self.new[name].get("end_factor")
        return self.is_branch and not self.retune and has_finished and leads_elsewhere

    def apply(self, has_other_limit: bool) -> None:
        """Put the script's changes in force. `has_other_limit`: the run's length has changed."""
        state = self.scope.state
        if not self.old:  # The first release noted no settings, so only `retune` says to compare.
            self.old = optimizer_settings.settings_of(state) if self.retune else self.new
        for name in self.in_namespaces:  # They are loaded with their namespace, and never added.
            self.old.setdefault(name, self.new[name])
            self.counts[name] = optim.times_stepped(self.schedulers[name].state_dict())
        changes = optimizer_settings.changes(self.old, self.new, state)
        for name, optimizer in by_name(state.optimizer).items():
            merge = _Merge(self, name, optim.bare_optimizer(optimizer))
            merge.apply(changes, has_other_limit)

        self.scope.notes[SETTINGS_NOTE] = self.new
        starts = {name: start for name, start in self.starts.items() if name in self.schedulers}
        self.scope.notes[rates.STARTS_NOTE] = valmap(tuple, starts)
        status = self.scope.shared(ResumeStatus)
        if self.lines:
            status.intended_change = "the script's settings have changed"
        elif self.scope.shared(History).is_branch and self.scope.shared(RateHooks).rate_functions:
            status.reason_for_other_rates = "the branch has a schedule of its own"


class _Merge:
    """Puts the script's changes in force for one optimizer."""

    def __init__(self, edits: Edits, name: str, optimizer: Any) -> None:
        self.edits = edits
        self.optimizer = optimizer
        self.step = edits.scope.state.step
        self.has_function = bool(edits.scope.shared(RateHooks).rate_functions.get(name))
        group_ids = set(map(id, getattr(optimizer, "param_groups", ())))
        all_groups = optimizer_settings.groups(edits.scope.state)
        self.groups = {key: group for key, group in all_groups.items() if id(group) in group_ids}

        own = [key for key in edits.schedulers if edits.new[key][OPTIMIZER] == name]
        self.own = list(unique(own, key=lambda key: id(edits.schedulers[key])))
        self.added = [key for key in self.own if key in edits.added]
        # An older file does not say whose a scheduler was, so it counts for every optimizer.
        self.dropped = [
            key
            for key, settings in edits.old.items()
            if "class" in settings and settings.get(OPTIMIZER, name) == name
            if key not in edits.schedulers or key in edits.added
        ]
        self.has_new_rate = False
        self.has_new_schedule = False  # Of the schedulers that the checkpoint knows.

    def apply(self, changes: list[Change], has_other_limit: bool) -> None:
        for change in changes:
            self._set(change)
        for name in self.own:
            if name in self.added:
                self.edits.lines.append(f"{name} is new")
            else:
                self._check_function(name, has_other_limit)
        if not self.added:
            self._add_new_keys()
        if not self.has_function:
            self._drop_factors()
        if self.has_new_rate or self.has_new_schedule or self.added or self.dropped:
            self._take_scripts_keys()
            with optim.unscaled_rates(list(self.groups.values())):
                self._set_rates()
            if not self.own:  # A rate function then goes by `initial_lr`.
                for group in self.groups.values():
                    group.pop(optim.SCHEDULED_RATE, None)
        if self.edits.lines:
            optimizers.add_missing_moments(self.optimizer)

    # What has changed.

    def _set(self, change: Change) -> None:
        """Set a plain setting, or note that the rates must be worked out anew."""
        owner = change.owner
        key = change.setting.split(".")[0].split("[")[0]  # Of "a[0].b", the key is "a".
        is_known = owner in self.own and owner not in self.added
        if not (is_known or owner in self.groups or owner in self.dropped):
            return
        old = describe(change.saved)
        new = describe(change.from_script)
        self.edits.lines.append(f"{owner} {change.setting} was {old}, and is now {new}")

        if owner in self.groups and key == "lr":
            self.has_new_rate = True
        elif owner in self.groups:
            optim.set_group_value(self.groups[owner], key, self.edits.script_groups[owner][key])
            # A scheduler may keep its settings in the groups, as `OneCycleLR` keeps `max_lr`.
            is_the_optimizers = key == "name" or key in getattr(self.optimizer, "defaults", ())
            self.has_new_schedule |= bool(self.own) and not is_the_optimizers
        elif is_known:
            scheduler = self.edits.schedulers[owner]
            script_state = self.edits.script_states[owner]
            if not optim.takes_metric(scheduler):
                self.has_new_schedule = True
            elif key in script_state:  # What a plateau scheduler has done so far stands.
                scheduler.load_state_dict(scheduler.state_dict() | {key: script_state[key]})
                self.has_new_rate |= key == "min_lrs"

    def _check_function(self, name: str, has_other_limit: bool) -> None:
        """A function is asked again only for a reason, since it may read what a hook has set."""
        edits = self.edits
        scheduler = edits.schedulers[name]
        old_code = edits.old.get(name, {}).get(FUNCTION)
        has_new_code = old_code not in (None, edits.new[name].get(FUNCTION))
        lambdas = [part for part in optim.scheduler_parts(scheduler) if type(part) is LambdaLR]
        is_edited = has_new_code
        if lambdas:
            has_reason = has_new_code or has_other_limit or edits.retune
            is_edited = has_reason and any(map(_gives_another_rate, lambdas))

        may_begin_here = edits.is_branch and not edits.retune and lambdas == [scheduler]
        if may_begin_here and (has_new_code or is_edited) and _has_run_out(scheduler):
            # So it must be meant for the branch alone.
            scheduler.load_state_dict(copy_containers(edits.script_states[name]))
            self.added.append(name)
            self.dropped.append(name)
            edits.lines.append(f"{name} has run out by step {self.step}, and counts from there")
        elif is_edited or has_new_code:
            self.has_new_schedule |= is_edited
            edits.lines.append(f"{name} has another function")

    def _drop_factors(self) -> None:
        """The script no longer has a rate function. A new scheduler goes on from its last rate."""
        is_handed_over = self.added and self.added == self.own and not self.edits.retune
        scaled = [group for group in self.groups.values() if optim.FACTOR in group]
        if scaled:
            self.edits.lines.append("the rate function of lr_schedule is gone")
        for group in scaled:
            if not is_handed_over:
                optim.set_lr_factor(group, 1.0)
            optim.drop_factors(group)

    def _add_new_keys(self) -> None:
        """Loading has removed a key that the script has added to a group, such as `lr_scale`."""
        edits = self.edits
        for name, group in self.groups.items():
            added_keys = edits.new[name].keys() - edits.old.get(name, edits.new[name]).keys()
            for key in sorted(added_keys & edits.script_groups[name].keys() - group.keys()):
                group[key] = edits.script_groups[name][key]
                edits.lines.append(f"{name} {key} is new, and is {describe(group[key])}")

    def _take_scripts_keys(self) -> None:
        """Loading has removed what a new scheduler had put in the groups, such as `swa_lr`."""
        for name, group in self.groups.items():
            for key, value in self.edits.script_groups[name].items():
                group.setdefault(key, value)

    # The rates.

    def _set_rates(self) -> None:
        edits = self.edits
        beginning = [] if edits.retune else self.added
        if edits.retune:
            self._stand_in_for_dropped()
        replayed = [name for name in self.own if name not in beginning]
        has_other_schedulers = bool(self.added or self.dropped)

        if self.has_new_schedule or (has_other_schedulers and not beginning):
            self._replay(replayed, self._timelines(replayed))
        elif self.has_new_rate and self.dropped:  # The new one goes on from where that has left it.
            self._scale()
        elif self.has_new_rate:
            self._replay_or_scale(replayed)
        if beginning:
            start = _Start(self.step, [self._reached_factor(name) for name in self.groups])
            edits.starts |= dict.fromkeys(beginning, start)
            self._begin(start, beginning)

    def _stand_in_for_dropped(self) -> None:
        """With `retune`, a new scheduler was stepped as often as the one that it replaces."""
        edits = self.edits
        for name in self.added:
            former = name if name in self.dropped else next(iter(self.dropped), name)
            edits.counts[name] = edits.counts.get(former)
            edits.cuts.pop(name, None)
            edits.starts.pop(name, None)

    def _replay_or_scale(self, names: list[str]) -> None:
        try:
            timelines = self._timelines(names)
        except ValueError:
            if not all(scheduler_replay.only_multiplies(self.edits.schedulers[n]) for n in names):
                raise
            self._scale()
        else:
            self._replay(names, timelines)

    def _scale(self) -> None:
        """If the schedulers have quartered the old `lr`, they would quarter the new one."""
        edits = self.edits
        all_settings = [*map(edits.old.get, self.dropped), *map(edits.new.get, self.added)]
        if any("cycle_momentum" in (settings or {}) for settings in all_settings):
            return  # A cycle overwrites `lr`, so its change is not the user's.
        for name, group in self.groups.items():
            ratio = edits.new[name]["lr"] / (edits.old[name]["lr"] or math.inf)
            optim.set_group_value(group, "lr", float(group["lr"]) * ratio)
            group["initial_lr"] = edits.new[name]["lr"]

    def _reached_factor(self, name: str) -> float:
        """The group's rate over the script's. After a schedule that has ended at 0, that is 1."""
        factor = float(self.groups[name]["lr"]) / (self.edits.new[name]["lr"] or math.inf)
        return float(factor) if factor > 1e-12 else 1.0

    def _replay(self, names: list[str], timelines: list[Iterable[Event]]) -> None:
        """Go back to how the script has built things, and do again what the run has done."""
        edits = self.edits
        # The constructor of a scheduler that only begins now may have changed the rate.
        is_untouched = names == self.own
        for name, group in self.groups.items():
            first_rate = edits.script_groups[name]["lr"] if is_untouched else edits.new[name]["lr"]
            optim.set_group_value(group, "lr", first_rate)
            if "initial_lr" in group:
                group["initial_lr"] = edits.new[name]["lr"]
        for name in names:
            scheduler = edits.schedulers[name]
            if not optim.takes_metric(scheduler):
                scheduler.load_state_dict(copy_containers(edits.script_states[name]))
                if not is_untouched:
                    scheduler_replay.set_first_rates(scheduler)
        try:
            scheduler_replay.replay(timelines)
        except (ValueError, LookupError) as error:  # `OneCycleLR` refuses to go past its end.
            self._refuse(names[0], f"it cannot be stepped so far ({error})")

    def _timelines(self, names: list[str]) -> list[Iterable[Event]]:
        if names and self.edits.late_groups & self.groups.keys():
            self._refuse(names[0], "a group was added in mid-run")
        # A scheduler begins after all else that was done at its step.
        return [*(self._timeline(name, names) for name in names), self._beginnings(names)]

    def _timeline(self, name: str, all_names: list[str]) -> Iterable[Event]:
        edits = self.edits
        scheduler = edits.schedulers[name]
        state = edits.scope.state
        first_step = edits.starts[name].step if name in edits.starts else 0
        if optim.is_plateau(scheduler) and (name in edits.cuts or not scheduler.last_epoch):
            return scheduler_replay.cuts(scheduler, edits.cuts.get(name, ()))
        if optim.takes_metric(scheduler):
            self._refuse(name, "the checkpoint does not say how its metric has changed the rate")
        if optim.is_of_timm(scheduler):
            return [Event(self.step, lambda: rates.step_timm(scheduler, state, first_step))]
        by_triggers = scheduler_replay.steps_by_triggers(edits.scope, scheduler, first_step)
        if by_triggers is not None:
            return by_triggers

        count = edits.counts.get(name)
        if count is None:
            self._refuse(name, "no trigger says how often it would have been stepped")
        count -= optim.times_stepped(edits.script_states[name]) or 0
        others = [edits.schedulers[other] for other in all_names]
        order_matters = len(others) > 1 and not all(map(scheduler_replay.only_multiplies, others))
        epoch_length = state.steps_per_epoch
        if epoch_length and not first_step and count == state.epoch:
            return scheduler_replay.steps_by_count(scheduler, count, 0, count * epoch_length)
        if order_matters and count != self.step - first_step:
            self._refuse(name, "that depends on when it was stepped between the other schedulers")
        return scheduler_replay.steps_by_count(scheduler, count, first_step, self.step)

    def _beginnings(self, names: list[str]) -> Iterator[Event]:
        starts = self.edits.starts
        begun = [name for name in names if name in starts]
        for step, together in sorted(groupby(lambda name: starts[name].step, begun).items()):
            yield Event(step, functools.partial(self._begin, starts[together[0]], together))

    def _begin(self, start: _Start, names: list[str]) -> None:
        """Schedulers that begin in mid-run do so from the rates that were reached."""
        for (name, group), factor in zip(self.groups.items(), start.factors, strict=False):
            group["initial_lr"] = self.edits.new[name]["lr"]
            optim.set_group_value(group, "lr", group["initial_lr"] * factor)
        with warnings.catch_warnings(action="ignore"):  # The optimizer has not been stepped yet.
            for name in names:
                scheduler_replay.set_first_rates(self.edits.schedulers[name])

    def _refuse(self, name: str, reason: str) -> NoReturn:
        raise ValueError(
            f"the script has changed its rates, but the rate that {name} would give at step "
            f"{self.step} cannot be worked out, since {reason}. Put the settings back, or give its "
            "lr_schedule a new name= to begin it at this step"
        )


def _gives_another_rate(scheduler: LambdaLR) -> bool:
    if scheduler.last_epoch < 0:  # It is a later part of a sequence.
        return False
    rates_now = _rates_at(scheduler, scheduler.last_epoch)
    return rates_now is not None and rates_now != list(map(float, scheduler.get_last_lr()))


def _has_run_out(scheduler: LambdaLR) -> bool:
    """Whether it has a rate at its start, and none left. A warm-up has 0 at first."""

    def gives_a_rate(count: int) -> bool:
        both = [*(_rates_at(scheduler, count) or ()), *(_rates_at(scheduler, count + 1) or ())]
        return any(rate > 0 for rate in both)

    return not gives_a_rate(scheduler.last_epoch) and gives_a_rate(0)


def _rates_at(scheduler: LambdaLR, count: int) -> list[float] | None:
    """The rates after `count` steps. None if the function counts its calls, and so cannot say."""
    before = copy_containers(scheduler.state_dict())  # It holds a callable object's attributes.
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    try:
        found = [float(rate * function(count)) for rate, function in pairs]
    except Exception:  # It may refuse a count that it was not written for, as `table[s]` does.
        found = []
    has_changed = not are_equal(scheduler.state_dict()["lr_lambdas"], before["lr_lambdas"])
    scheduler.load_state_dict(before)
    return None if has_changed else found


def _copy_of_group(group: optim.ParamGroup) -> optim.ParamGroup:
    """A rate may be a tensor, which loading fills in place."""
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in group.items()}
