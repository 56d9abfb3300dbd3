"""The settings that a script gives its optimizers and schedulers, and changes to them.

`load_state_dict` overwrites the learning rate, so a user who edits it in the script and resumes
would silently train with the old one. To notice that, each checkpoint stores what its script gave:

    {"optimizer.param_groups[0]": {"lr": 0.1, "betas": [0.9, 0.999], ...},
     "scheduler": {"class": "StepLR", "step_size": 30, "gamma": 0.1, "optimizer": ""}}

Each parameter group or scheduler is the "owner" of its settings. They are noted before any step or
hook has touched them, so an unchanged script gives equal notes.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from fnhooks.data import object_graph
from fnhooks.engine import arguments
from fnhooks.engine.kinds import by_name, has_state_dict, is_optimizer, modules_by_name
from fnhooks.engine.scope import Scope
from fnhooks.state import State
from fnhooks.wrappers import optim

Settings: TypeAlias = dict[str, Any]  # Those of one owner.

# The keys of a group or of a scheduler's `state_dict` that are no choice of the user's.
_NOT_SETTINGS = {
    "params",
    "param_names",
    "base_lrs",
    "last_epoch",
    "verbose",
    "metric",  # timm's schedulers note the latest.
    *optim.SCHEDULER_PROGRESS_KEYS,
    *optim.RATE_KEYS,
}
# Among a scheduler's settings, the name of its optimizer. It tells whose a dropped scheduler was.
OPTIMIZER = "optimizer"
FUNCTION = "function"  # Among a scheduler's settings, a checksum of the functions that it calls.
SETTINGS_NOTE = "given"  # In `Scope.notes`, the settings by their owners.
_UNKNOWN = object()  # Stands for a value that cannot be compared, such as a function.


class Change(NamedTuple):
    owner: str
    setting: str  # "class" if a scheduler was added, removed or replaced.
    saved: Any
    from_script: Any


def groups(state: State) -> dict[str, optim.ParamGroup]:
    """The parameter groups of all optimizers, by their names as owners."""
    return {
        f"{name or 'optimizer'}.param_groups[{index}]": group
        for name, optimizer in by_name(state.optimizer).items()
        for index, group in enumerate(getattr(optimizer, "param_groups", ()))
    }


def schedulers(state: State) -> dict[str, Any]:
    """The schedulers among the extras, without any wrapper. One in a namespace goes by its path."""
    unwrapped = {name: optim.bare_scheduler(extra) for name, extra in state.extras.items()}
    found = {name: value for name, value in unwrapped.items() if is_scheduler(value)}
    if any(isinstance(extra, SimpleNamespace) for extra in state.extras.values()):
        from fnhooks.extras.namespaces import walk_extras

        for keys, value in walk_extras(state.extras):
            scheduler = optim.bare_scheduler(value) if has_state_dict(value) else None
            if is_scheduler(scheduler) and scheduler not in found.values():
                found[".".join(map(str, keys))] = scheduler
    return found


def is_scheduler(value: Any) -> bool:
    steps_an_optimizer = hasattr(value, "optimizer") and callable(getattr(value, "step", None))
    return steps_an_optimizer and not is_optimizer(value)  # A wrapped optimizer has both too.


def settings_of(state: State) -> dict[str, Settings]:
    """The settings that each group and each scheduler has now."""
    by_owner = {name: _group_settings(group) for name, group in groups(state).items()}
    for name, scheduler in schedulers(state).items():
        by_owner[name] = _scheduler_settings(scheduler)
        by_owner[name][OPTIMIZER] = name_of_optimizer(scheduler, by_name(state.optimizer))
    return by_owner


def name_of_optimizer(scheduler: Any, optimizers: Mapping[str, Any]) -> str | None:
    """Which of these optimizers the scheduler is bound to."""
    for name, optimizer in optimizers.items():
        if optim.bare_optimizer(optimizer) is optim.bare_optimizer(scheduler.optimizer):
            return name
    return None


def _group_settings(group: optim.ParamGroup) -> Settings:
    if "initial_lr" in group:  # A scheduler has already replaced the script's "lr".
        group = group | {"lr": group["initial_lr"]}
    return dict(_flattened(group))


def _scheduler_settings(scheduler: Any) -> Settings:
    settings = dict(_flattened(scheduler.state_dict()))
    settings["class"] = type(scheduler).__name__
    parts = list(optim.scheduler_parts(scheduler))
    functions = [function for part in parts for function in getattr(part, "lr_lambdas", ())]
    if functions:
        settings[FUNCTION] = zlib.crc32(repr(list(map(_described, functions))).encode())
    if len(parts) > 1:
        settings["parts"] = [type(part).__name__ for part in parts]
    return settings


def _described(function: Any) -> list[Any]:
    """A function's code, and the plain values that it names."""
    values = [_comparable(value) for value in object_graph.named_by(function)]
    function = getattr(function, "func", function)  # It may be a `partial`.
    code = getattr(function, "__code__", None)
    if code is not None:
        values += [code.co_code.hex(), *code.co_names, *map(_comparable, code.co_consts)]
    return [value for value in values if value is not _UNKNOWN]


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting in nested dicts and lists, under a name such as `_schedulers[0].gamma`."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key in value.keys() - _NOT_SETTINGS:
            yield from _flattened(value[key], f"{name}.{key}".lstrip("."))
    elif isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{name}[{index}]")
    else:
        comparable = _comparable(value)
        if comparable is not _UNKNOWN:
            yield name, comparable


def _comparable(value: Any) -> Any:
    """The value as None, text, a Python number or a list of those, or else `_UNKNOWN`."""
    if value is None or type(value) is str:
        return value
    number = arguments.as_scalar(value)
    if number is not None:
        is_nan = number != number
        return "nan" if is_nan else number  # As a number, NaN would always count as changed.
    if isinstance(value, Sequence | Mapping) and not isinstance(value, str):
        items = [_comparable(item) for item in value]
        if all(item is not _UNKNOWN for item in items):
            return items
    return _UNKNOWN


def changes(
    saved: Mapping[str, Settings], from_script: Mapping[str, Settings], loaded: State
) -> list[Change]:
    """The settings, other than code, in which today's script differs from the one that saved.

    A setting does not count if the `loaded` state has today's value anyway.
    """
    in_force = settings_of(loaded)
    changed = []
    for owner in sorted(saved.keys() | from_script.keys()):
        old = saved.get(owner, {})
        new = from_script.get(owner, {})
        if is_another_scheduler(old, new):
            changed.append(Change(owner, "class", _classes(old), _classes(new)))
            continue
        for key in sorted((old.keys() & new.keys()) - {OPTIMIZER, FUNCTION}):
            loaded_value = in_force.get(owner, {}).get(key, _UNKNOWN)
            if new[key] not in (old[key], loaded_value):
                changed.append(Change(owner, key, old[key], new[key]))
    return changed


def _classes(settings: Settings) -> Any:
    return settings.get("parts", settings.get("class"))


def is_another_scheduler(old: Settings, new: Settings) -> bool:
    """Whether these are the settings of two kinds of scheduler."""
    if old.get("class") != new.get("class"):
        return True
    return "parts" in old and old["parts"] != new.get("parts")  # Older files list no parts.


@contextlib.contextmanager
def preserved(state: State, from_script: Mapping[str, Settings]) -> Iterator[None]:
    """After the block, put back each value of a group that was still as the script gave it.

    Some optimizers keep running sums in their groups, which a roll-back must load. A value that
    training has not changed is no such sum, but a setting.
    """
    unchanged = [
        (name, key, group[key])
        for name, group in groups(state).items()
        for key, given in from_script.get(name, {}).items()
        if key in group and _comparable(group[key]) == given
    ]
    yield
    loaded_groups = groups(state)
    for name, key, value in unchanged:
        loaded_groups[name][key] = value


def prepare_optimizers(scope: Scope) -> None:
    """As a run opens, before any checkpoint is loaded: note how the script has set them up."""
    state = scope.state
    has_base_rates = any("initial_lr" in group for group in groups(state).values())
    if state.step == 0 and has_base_rates:
        from fnhooks.training import scheduler_replay

        scheduler_replay.drop_stale_rates(state)
    note_settings(scope)
    scope.on_start(functools.partial(_check_that_it_trains, scope))


def note_settings(scope: Scope) -> None:
    """Note the settings of each parameter group and scheduler that is not noted yet."""
    known = scope.notes.get(SETTINGS_NOTE, {})
    scope.notes[SETTINGS_NOTE] = settings_of(scope.state) | known


def _check_that_it_trains(scope: Scope, state: State) -> None:
    """Sanity checks on the optimizers. Each raises only if the first step bears it out."""
    parameters = [p for model in modules_by_name(state.model).values() for p in model.parameters()]
    if not any(parameter.requires_grad for parameter in parameters):
        if parameters:
            scope.on_step(_refuse_if_all_frozen, once=True)
        return
    for extra in modules_by_name(state.extras).values():
        parameters += extra.parameters()
    known = {id(parameter) for parameter in parameters}
    for optimizer in by_name(state.optimizer).values():
        if not any(id(parameter) in known for parameter in optim.parameters(optimizer)):
            scope.on_step(functools.partial(_refuse_if_unused, optimizer), once=True)


def _refuse_if_unused(optimizer: Any, state: State, metrics: object) -> None:
    parameters = optim.parameters(optimizer)
    has_gradients = any(parameter.grad is not None for parameter in parameters)
    if parameters and not has_gradients and not optim.parameter_states(optimizer):
        raise ValueError(
            "the optimizer holds none of the model's parameters, so nothing trains. Build it "
            "from model.parameters() after the model is copied, wrapped or sharded"
        )


def _refuse_if_all_frozen(state: State, metrics: object) -> None:
    parameters = []
    for optimizer in by_name(state.optimizer).values():
        parameters += optim.parameters(optimizer)
    if parameters and not any(p.requires_grad or p.grad is not None for p in parameters):
        raise ValueError(
            "no parameter requires a gradient, so nothing trains; call requires_grad_() on some"
        )
