"""The settings that a script gives its optimizers and schedulers, and changes to them.

They are noted before any step or hook has touched them, so an unchanged script gives equal notes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fnhooks.base import arguments
from fnhooks.base.kinds import named
from fnhooks.state import State
from fnhooks.wrappers import optim

_NO_SETTINGS = {"params", "param_names", "base_lrs", "last_epoch", "verbose", *optim.RATE_KEYS}
_NO_SETTINGS |= {"_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial"}
_UNKNOWN = object()


class Change(NamedTuple):
    owner: str
    setting: str
    saved: Any
    from_script: Any


def schedulers(state: State) -> dict[str, Any]:
    inner = {name: optim.bare_scheduler(extra) for name, extra in state.extras.items()}
    bound = {
        k: v
        for k, v in inner.items()
        if hasattr(v, "optimizer") and callable(getattr(v, "step", None))
    }
    return {k: v for k, v in bound.items() if not hasattr(v, "param_groups")}


def groups(state: State) -> dict[str, dict[str, Any]]:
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


def from_script(state: State) -> dict[str, dict[str, Any]]:
    """Each group's and each scheduler's settings."""
    found = {name: _of_group(group) for name, group in groups(state).items()}
    for name, scheduler in schedulers(state).items():
        found[name] = dict(_flat(scheduler.state_dict())) | {"class": type(scheduler).__name__}
        if len(parts := list(optim.scheduler_parts(scheduler))) > 1:
            found[name]["parts"] = [type(part).__name__ for part in parts]
    return found


def changes(then: Mapping[str, Any], now: Mapping[str, Any], loaded: State) -> list[Change]:
    """What the script gives otherwise than it did, and otherwise than `loaded` has it."""
    found, current = [], from_script(loaded)
    for owner in sorted(then.keys() | now.keys()):
        old, new = then.get(owner, {}), now.get(owner, {})
        if is_another(old, new):
            kinds = (one.get("parts", one.get("class")) for one in (old, new))
            found.append(Change(owner, "class", *kinds))
            continue
        for key in sorted(old.keys() & new.keys()):
            if new[key] not in (old[key], current.get(owner, {}).get(key, _UNKNOWN)):
                found.append(Change(owner, key, old[key], new[key]))
    return found


def is_another(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether these are the settings of two kinds of scheduler. Older files list no parts."""
    parts = new.get("parts")
    return bool(old.get("class") != new.get("class") or old.get("parts", parts) != parts)


@contextlib.contextmanager
def preserved(state: State, from_script: Mapping[str, Any]) -> Iterator[None]:
    """Put back each value of a group that is still the script's: it is no running sum."""
    before = {
        name: {
            k: group[k]
            for k, v in from_script.get(name, {}).items()
            if k in group and _plain(group[k]) == v
        }
        for name, group in groups(state).items()
    }
    yield
    for name, group in groups(state).items():
        group.update(before[name])
