"""Loading the states and hooks that earlier releases pickled.

A pickle names each class and function by the module that held it at the time. `MOVED` maps all
such names that have since changed, and `install` makes them importable again. A class whose fields
have changed too maps to a function below, which builds today's value from the old fields.

`tests/fixtures/pickled-names.txt` lists every name that a release has written.
"""

from __future__ import annotations

import functools
import operator
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import attrs

from fnhooks import combinators
from fnhooks.tree import conditions, fractions, spec, triggers
from fnhooks.tree.events import EVERY_EVENT, Event

Fields = dict[str, Any]


def _rebuilt_by(build: Callable[[Fields], Any], layout: type = triggers.Trigger) -> type:
    """A class for pickle to make. Given its old fields, an instance turns into today's value.

    An object can only change to a class with its own `layout` in memory.
    """

    def set_state(self: object, old: Fields) -> None:
        value = build(old)
        object.__setattr__(self, "__class__", type(value))
        for name, field in attrs.asdict(value, recurse=False).items():
            object.__setattr__(self, name, field)

    return type("Rebuilt", (layout,), {"__slots__": (), "__setstate__": set_state})


def _events(old: Fields) -> Fields:
    possible = Event(old["moments"])
    if Event.STEP in possible:  # The first release knew one event less.
        possible = EVERY_EVENT
    return {"possible_events": possible, "named_events": Event(old["wakes"])}


def _counted(old: Fields) -> object:
    if old["passed"] is None:
        return conditions.CountWithin(old["of"], old["text"], *old["within"])
    return conditions.CountPasses(old["of"], old["text"], old["passed"], **_events(old))


def _edge(old: Fields) -> object:
    return combinators.at_end if Event(old["wakes"]) is Event.END else combinators.at_start


def _share(old: Fields) -> object:
    fields = (old[name] for name in ("kind", "shares", "whole", "counted", "text"))
    return fractions.OnFraction(*fields, **_events(old))


def _on_spike(old: Fields) -> object:
    on_spike = pkgutil.resolve_name("fnhooks:on_spike")
    return on_spike(old["metric"], window=old["window"], factor=old["factor"])


def _call(old: Fields) -> object:
    return spec.FactoryCall(old["function"], old["args"], old["kwargs"], old.get("meant", {}))


def _declared(old: Fields) -> object:
    names = ("origin", "call", "open", "key", "together", "stops")
    return spec.HookSpec(**{name: old[name] for name in names})


_OPERATORS = {
    "Both": _rebuilt_by(lambda old: functools.reduce(operator.and_, old["parts"])),
    "Either": _rebuilt_by(lambda old: functools.reduce(operator.or_, old["parts"])),
    "Not": _rebuilt_by(lambda old: ~old["part"]),
    "Combined": _rebuilt_by(
        lambda old: triggers.HookGroup(old["trigger"], old["hooks"], old["main_only"]),
        triggers.HookGroup,
    ),
}
_ATOMS = {
    "On": _rebuilt_by(
        lambda old: conditions.OnSchedule(old["schedule"], old["text"], **_events(old))
    ),
    "Counted": _rebuilt_by(_counted),
    "Edge": _rebuilt_by(_edge),
    "EveryEpoch": _rebuilt_by(lambda old: combinators.every_epoch(old["n"])),
    "EverySeconds": _rebuilt_by(lambda old: combinators.every_seconds(old["seconds"])),
    "OnceReached": _rebuilt_by(lambda old: combinators.once_reached(old["k"])),
    "When": _rebuilt_by(lambda old: combinators.when(old["predicate"])),
}
_SPECS = {
    "Call": _rebuilt_by(_call, spec.FactoryCall),
    "Declared": _rebuilt_by(_declared, spec.HookSpec),
}
_ON_SPIKE = {"OnSpike": _rebuilt_by(_on_spike)}


def _now_in(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


def _public(names: str) -> dict[str, str]:
    return _now_in("fnhooks", names)


# By old module and name: the object, or its place today as "module:name". Each comment below says
# which releases wrote the names that follow it.
MOVED: dict[str, dict[str, Any]] = {
    # The first release.
    "averaging": _public("ema"),
    "control": _public(
        "CancelToken debug_shell pause_after run_command stop_on_cancel stop_on_file"
    ),
    "declared": _SPECS | _public("declare"),
    "evaluation": _public("average"),
    "feeds": _public("Group"),
    "frames": _now_in("fnhooks.online", "frame_rate"),
    "frozen": _now_in("fnhooks.base.frozen", "FrozenDict FrozenList"),
    "logs": _public("log"),
    "loop": _now_in("fnhooks.run.runtime", "Bookmark"),
    "online": _now_in("fnhooks.online.adapting", "shifted"),
    "pace": _public("eta throughput"),
    "plan": {"Moment": int, "Need": int},
    "profiling": _public("profile time_report"),
    "progress": _public("progress_bar"),
    "ranks": _public("gather"),
    "rates": _public("lr_schedule"),
    "scopes": _public("Scope managed"),
    "signals": _public("pause_on_signal"),
    "sinks": _public("console jsonl tensorboard wandb wandb_upload"),
    "streams": _now_in("fnhooks.online", "live paired") | _now_in("fnhooks.data.live", "_Live"),
    "training": _public("backprop to_device"),
    "weights": _public("load_weights"),
    # The first and the second.
    "combinators": _OPERATORS | _ATOMS,
    "recovery": _ON_SPIKE | _public("on_spike watchdog"),
    # The second.
    "online.streams": _now_in("fnhooks.data.live", "_Live") | _now_in("fnhooks.online", "live"),
    # The second and the third.
    "previews.table": _now_in("fnhooks.previews", "Preview Row preview"),
    "training.averaging": {
        "Precise": "fnhooks.training.averaging:Float32Average",
        "StandIn": "fnhooks.training.averaging:SwappedAverage",
    },
    "tree.declared": _SPECS | _public("declare") | {"_built_again": spec.rebuild},
    "tree.plan": {"Moment": int},
    # The third.
    "training.spikes": _ON_SPIKE,
    "tree.algebra": _OPERATORS | _public("Trigger"),
    "tree.atoms": _ATOMS,
    "tree.shares": {"Share": _rebuilt_by(_share)},
    "verdicts": _public("InexactResume"),
}


def _look_up(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module 'fnhooks.{module}' has no attribute {name!r}")
    target = MOVED[module][name]
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


def install(*, online: bool = False) -> None:
    """Make the old names importable. Call it once the modules that still exist are imported.

    `fnhooks.online` is imported only on request, so it installs its own names.
    """
    for old in MOVED:
        belongs_to_online = old.startswith("online")
        if belongs_to_online == online:
            name = f"fnhooks.{old}"
            module = sys.modules.setdefault(name, ModuleType(name))
            module.__getattr__ = functools.partial(_look_up, old)  # type: ignore[method-assign]
