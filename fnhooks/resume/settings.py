"""The settings that a script gives its optimizers and schedulers, and what a change to them does.

They are noted before any step or hook has touched them, so an unchanged script gives equal notes.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fnhooks.base import arguments, rates
from fnhooks.base.kinds import named
from fnhooks.base.messages import describe, warn
from fnhooks.current import shared
from fnhooks.state import State
from fnhooks.storage import optimizers
from fnhooks.verdicts import Verdict
from fnhooks.wrappers import optim

_NO_SETTINGS = {"params", "param_names", "base_lrs", "last_epoch", "verbose", *rates.KEYS}
_NO_SETTINGS |= {"_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial"}
_UNKNOWN = object()


class Change(NamedTuple):
    owner: str
    setting: str
    saved: Any
    given: Any


def schedulers(state: State) -> dict[str, Any]:
    inner = {name: optim.bare_scheduler(extra) for name, extra in state.extras.items()}
    bound = {
        k: v
        for k, v in inner.items()
        if hasattr(v, "optimizer") and callable(getattr(v, "step", None))
    }
    return {k: v for k, v in bound.items() if not hasattr(v, "param_groups")}


def _groups(state: State) -> dict[str, dict[str, Any]]:
    return {
        f"{name or 'optimizer'}.param_groups[{index}]": group
        for name, optimizer in named(state.optimizer).items()
        for index, group in enumerate(getattr(optimizer, "param_groups", ()))
    }


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key in value.keys() - _NO_SETTINGS:
            yield from _flat(value[key], f"{name}.{key}".lstrip("."))
    elif isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        for index, item in enumerate(value):
            yield from _flat(item, f"{name}[{index}]")
    elif (plain := _plain(value)) is not _UNKNOWN:
        yield name, plain


def _plain(value: Any) -> Any:
    if value is None or type(value) is str:
        return value
    if (number := arguments.scalar(value)) is not None:
        return number if number == number else "nan"
    if isinstance(value, Sequence | Mapping) and not isinstance(value, str):
        items = list(map(_plain, value))
        return items if all(item is not _UNKNOWN for item in items) else _UNKNOWN
    return _UNKNOWN


def _of_group(group: dict[str, Any]) -> dict[str, Any]:
    return dict(_flat(group | ({"lr": group["initial_lr"]} if "initial_lr" in group else {})))


def given(state: State) -> dict[str, dict[str, Any]]:
    """Each group's and each scheduler's settings."""
    found = {name: _of_group(group) for name, group in _groups(state).items()}
    for name, scheduler in schedulers(state).items():
        found[name] = dict(_flat(scheduler.state_dict())) | {"class": type(scheduler).__name__}
    return found


class Script:
    """The optimizers and schedulers as the script built them, before a checkpoint is loaded."""

    def __init__(self, state: State, now: dict[str, Any], saved: Mapping[str, Any]) -> None:
        self.now, self.then = now, saved.get("notes", {}).get("given")
        self.positions = {
            k: v.get("last_epoch") for k, v in saved["extras"].items() if isinstance(v, dict)
        }
        self.groups = {
            name: {k: v.clone() if torch.is_tensor(v) else v for k, v in group.items()}
            for name, group in _groups(state).items()
        }
        self.states = {k: _copy(s.state_dict()) for k, s in schedulers(state).items()}
        self.replaced: set[str] = set()  # The schedulers that are new, and have been dealt with.

    def settle(self, loaded: State, retune: bool) -> dict[str, Any]:
        """Let the checkpoint or the script win. Returns the settings that are then in force."""
        if self.then is None and not retune:
            return self.now  # An older file does not say what its script gave.
        found = self._changes(self.then or given(loaded), loaded)
        self.replaced = {change.owner for change in found if change.setting == "class"}
        if found and retune:
            shared(Verdict).change = "retune has changed the settings"
            self._retune(loaded, found)
        elif found:
            listed = "; ".join(
                f"{o} {name}: saved {describe(old)}, given {describe(new)}"
                for o, name, old, new in found
            )
            warn(
                f"the script's settings differ from the checkpoint's, which stay in force: "
                f"{listed}. Pass retune=True to use the script's"
            )
        kept = {k: v for k, v in (self.then or {}).items() if k in self.now}
        return self.now if retune else self.now | kept

    def _changes(self, then: Mapping[str, Any], loaded: State) -> list[Change]:
        """What the script gives otherwise than it did, and otherwise than `loaded` has it."""
        found, current = [], given(loaded)
        for owner in sorted(then.keys() | self.now.keys()):
            old, new = then.get(owner, {}), self.now.get(owner, {})
            if old.get("class") != new.get("class"):
                found.append(Change(owner, "class", old.get("class"), new.get("class")))
                continue
            for key in sorted(old.keys() & new.keys()):
                if new[key] not in (old[key], current.get(owner, {}).get(key, _UNKNOWN)):
                    found.append(Change(owner, key, old[key], new[key]))
        return found

    def _retune(self, state: State, found: list[Change]) -> None:
        groups, live = _groups(state), schedulers(state)
        for change in found:
            if change.owner in groups and change.setting != "lr":
                key = change.setting.split(".")[0]
                rates.set_value(groups[change.owner], key, self.groups[change.owner][key])
        gone = [c.owner for c in found if c.setting == "class" and c.owner not in live]
        position = next(filter(None, map(self.positions.get, gone)), state.step)
        for optimizer in named(state.optimizer).values():
            optimizers.complete(bare := optim.bare_optimizer(optimizer))
            own = {k: s for k, s in live.items() if optim.bare_optimizer(s.optimizer) is bare}
            mine = {k: g for k, g in groups.items() if any(g is one for one in bare.param_groups)}
            new_rate = {c.owner for c in found if c.owner in mine and c.setting == "lr"}
            if not (new_rate or gone or any(c.owner in own for c in found)):
                continue
            replayed = {k: s for k, s in own.items() if _can_replay(s)}
            with rates.scheduling(list(mine.values())):
                for name in mine if replayed or gone else new_rate:
                    self._reset(mine[name], name, keep_decay=bool(own) and not replayed)
                self._replay(replayed, {k: self.positions.get(k, position) or 0 for k in replayed})
            for change in found:
                if change.owner in own.keys() - replayed.keys() and change.setting != "class":
                    key = change.setting.split(".")[0]
                    merged = own[change.owner].state_dict() | {key: self.states[change.owner][key]}
                    own[change.owner].load_state_dict(merged)
            for group in mine.values() if not own else ():
                group.pop("scheduled_lr", None)

    def _reset(self, group: dict[str, Any], name: str, keep_decay: bool) -> None:
        """With `keep_decay`, the rate keeps its proportion to the first one."""
        script, first = self.groups[name], (self.then or {}).get(name, {}).get("lr")
        share = float(group["lr"]) / first if keep_decay and first else 1.0
        rates.set_value(group, "lr", float(script["lr"]) * share)
        if "initial_lr" in group or "initial_lr" in script:
            group["initial_lr"] = script.get("initial_lr", float(script["lr"]))

    def _replay(self, schedulers: Mapping[str, Any], steps: Mapping[str, int]) -> None:
        for name, scheduler in schedulers.items():
            scheduler.load_state_dict(_copy(self.states[name]))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|Seems like `optimizer.step")
            for step in range(max(steps.values(), default=0)):
                for name, scheduler in schedulers.items():
                    if step < steps[name]:
                        scheduler.step()


def _can_replay(scheduler: Any) -> bool:
    return hasattr(scheduler, "last_epoch") and not optim.takes_metric(scheduler)


def _copy(value: Any) -> Any:
    """A copy of the containers alone, since a scheduler's state may refer to anything."""
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return list(map(_copy, value)) if type(value) is list else value
