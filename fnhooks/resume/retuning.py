"""A script whose settings differ from its checkpoint's: which of the two wins."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from toolz import unique
from torch.optim.lr_scheduler import LambdaLR

from fnhooks.base import notes
from fnhooks.base.kinds import named
from fnhooks.base.messages import describe, warn
from fnhooks.context import context_of
from fnhooks.resume import optimizer_settings, scheduler_replay
from fnhooks.resume.optimizer_settings import Change
from fnhooks.run.scope import Scope
from fnhooks.storage import optimizers
from fnhooks.wrappers import optim


class Script:
    """The optimizers and schedulers as the script built them, before a checkpoint is loaded."""

    def __init__(
        self, scope: Scope, saved: dict[str, Any], from_the_start: set[str], retune: bool
    ) -> None:
        self.scope, self.retune, self.now = scope, retune, scope.notes[notes.SCRIPT_SETTINGS]
        saved_notes = saved.get("notes", {})
        self.then, self.cuts = (
            saved_notes.get(notes.SCRIPT_SETTINGS),
            saved_notes.get(notes.PLATEAU_REDUCTIONS, {}),
        )
        self.late = self.now.keys() - from_the_start  # The groups that `once_reached` has added.
        self.positions = {name: optim.times_stepped(one) for name, one in saved["extras"].items()}
        self.groups = {
            name: {k: v.clone() if torch.is_tensor(v) else v for k, v in group.items()}
            for name, group in optimizer_settings.groups(scope.state).items()
        }
        schedulers = optimizer_settings.schedulers(scope.state)
        self.states = {
            name: scheduler_replay.copied(one.state_dict()) for name, one in schedulers.items()
        }
        self.replaced: set[str] = set()  # The schedulers that are new, and have been dealt with.
        for name in schedulers if retune and self.then else ():
            if name in self.then and optimizer_settings.is_another(
                self.then[name], self.now.get(name, {})
            ):
                saved["extras"].pop(name, None)  # It would not fit.

    def settle(self) -> dict[str, Any]:
        """Let the checkpoint or the script win. Returns the settings that are then in force."""
        if self.then is None and not self.retune:
            return dict(self.now)  # An older file does not say what its script gave.
        loaded = self.scope.state
        self.then = self.then or optimizer_settings.from_script(loaded)
        found = optimizer_settings.changes(self.then, self.now, loaded)
        self.replaced = {change.owner for change in found if change.setting == "class"}
        if not self.retune:
            if found:
                _warn(found)
            return dict(self.now | {k: v for k, v in self.then.items() if k in self.now})
        schedulers = optimizer_settings.schedulers(loaded).items()
        found += [Change(k, "function", None, None) for k, v in schedulers if _has_new_code(v)]
        if found:
            context_of(self.scope).resume_status.intended_change = "retune has changed the settings"
            for optimizer in named(loaded.optimizer).values():
                self._retune(optim.bare_optimizer(optimizer), found)
        return dict(self.now)

    def _retune(self, optimizer: Any, found: list[Change]) -> None:
        state, live = self.scope.state, optimizer_settings.schedulers(self.scope.state)
        held = set(map(id, getattr(optimizer, "param_groups", ())))
        groups = {
            k: group for k, group in optimizer_settings.groups(state).items() if id(group) in held
        }
        bound = ((k, v) for k, v in live.items() if optim.bare_optimizer(v.optimizer) is optimizer)
        own = dict(unique(bound, key=lambda item: id(item[1])))
        gone = [c.owner for c in found if c.setting == "class" and c.owner not in live]
        new_rates, reshaped = [], bool(gone)
        for owner, setting, *_ in found:
            key = setting.split(".")[0].split("[")[0]
            if owner in groups and key == "lr":
                new_rates.append(owner)
            elif owner in groups and key in self.groups[owner]:
                optim.set_value(groups[owner], key, self.groups[owner][key])
                # A scheduler may keep its settings in the groups.
                reshaped |= bool(own) and key not in {"name", *getattr(optimizer, "defaults", ())}
            elif owner in own and not optim.takes_metric(own[owner]):
                reshaped = True
            elif owner in own and key != "class":
                own[owner].load_state_dict(own[owner].state_dict() | {key: self.states[owner][key]})
        optimizers.add_missing_defaults(optimizer)
        if not (new_rates or reshaped):
            return
        with optim.unscaled_rates(list(groups.values())):
            if own:
                self._reschedule(groups, own, gone, None if reshaped else new_rates)
            for name in () if own else groups if gone else new_rates:
                scheduler_replay.reset(groups[name], self.groups[name])
        for group in () if own else groups.values():
            group.pop("scheduled_lr", None)

    def _reschedule(
        self, groups: dict[str, Any], own: dict[str, Any], gone: list[str], only: list[str] | None
    ) -> None:
        """`only` names the groups whose rate is new, if nothing else is."""
        counts = {}
        for name, state in self.states.items():
            known = (self.positions.get(one) for one in [name, *gone])
            if (count := next((one for one in known if one is not None), None)) is not None:
                counts[name] = count - (optim.times_stepped(state) or 0)
        script = [(group, self.groups[name]) for name, group in groups.items()]
        # If the schedulers only multiply, the old rate shows all that they have done.
        shares = {k: float(groups[k]["lr"]) / (self.then[k]["lr"] or 1) for k in only or ()}
        try:
            if self.late & groups.keys():
                raise scheduler_replay.Unknown(
                    next(iter(own.values())), "a group was added in mid-run"
                )
            scheduler_replay.rerun(self.scope, script, own, self.states, counts, self.cuts)
        except scheduler_replay.Unknown as error:
            if only is None or not all(map(scheduler_replay.only_multiplies, own.values())):
                raise ValueError(
                    f"retune cannot work out the rate that {type(error.args[0]).__name__} would "
                    f"give at step {self.scope.state.step}, since {error.args[1]}. Put its "
                    "settings back, or give lr_schedule a function of the step instead"
                ) from None
            for name, share in shares.items():
                scheduler_replay.reset(groups[name], self.groups[name])
                optim.set_value(groups[name], "lr", self.now[name]["lr"] * share)


def _warn(found: list[Change]) -> None:
    listed = (f"{o} {name}: saved {describe(a)}, given {describe(b)}" for o, name, a, b in found)
    warn(
        "the script's settings differ from the checkpoint's, which stay in force: "
        f"{'; '.join(listed)}. Pass retune=True to use the script's"
    )


def _has_new_code(scheduler: Any) -> bool:
    """Whether the function of a `LambdaLR` in it no longer gives the rate that was saved."""

    def floats(values: Any) -> list[float]:
        return list(map(float, values))

    with warnings.catch_warnings(action="ignore"):
        stepped = (
            p for p in optim.scheduler_parts(scheduler) if type(p) is LambdaLR and p.last_epoch >= 0
        )
        return any(floats(part.get_lr()) != floats(part.get_last_lr()) for part in stepped)
