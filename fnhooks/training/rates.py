"""Learning rates, from a torch scheduler or from a pure function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fnhooks import metrics
from fnhooks.base import arguments
from fnhooks.base.messages import describe
from fnhooks.base.wrappers import bare_optimizer
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State, has_ended, has_state_dict, named
from fnhooks.tree.declared import factory


@factory
def lr_schedule(
    source: LRScheduler | Callable[[State, int], float],
    *,
    optimizer: str | None = None,
    metric: str | None = None,
    name: str | None = None,
) -> Hook:
    """Step a torch scheduler, or scale the rates by `source(state, step)` for the next step.

    >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    >>> hook = lr_schedule(lambda state, step: 1 - step / state.max_steps)
    >>> show = fh.tap(lambda state, step: print(state.metrics["lr"], end=" "))
    >>> _ = fh.fit(fh.State(None, optimizer), "abcd", lambda s, b: None, fh.chain(hook, show))
    1.0 0.75 0.5 0.25
    """
    for argument, value in (("optimizer", optimizer), ("metric", metric), ("name", name)):
        if value is not None:
            arguments.text(argument, value)
    scheduler: Any = getattr(source, "scheduler", source)  # Accelerate wraps it.
    if isinstance(scheduler, ReduceLROnPlateau) != (metric is not None):
        raise ValueError(
            "metric must be given for a ReduceLROnPlateau and only for that, "
            f"got metric={metric!r} for {describe(source)}"
        )
    if has_state_dict(source) and hasattr(scheduler, "optimizer") and not isinstance(source, type):
        label = name or metric or type(scheduler).__name__
        return managed(
            lambda scope: _stepping(scope, source, optimizer, metric, label), together=True
        )
    if isinstance(source, type) or not callable(source):
        raise TypeError(
            f"source must be a torch scheduler or a function of (state, step), got {source!r}"
        )
    return managed(lambda scope: _scaling(scope, source, optimizer), together=True)


def chosen_optimizers(state: State, name: str | None) -> Mapping[str, Any]:
    optimizers = named(state.optimizer)
    if name is None and optimizers:
        return optimizers
    if name is None or name not in optimizers:
        names = [key for key in optimizers if key]
        raise ValueError(f"the state must hold the optimizer, got optimizer={name!r} and {names}")
    return {name: optimizers[name]}


def set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):  # A compiled optimizer holds on to this tensor.
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def base_rate(group: dict[str, Any]) -> float:
    """The group's rate before any schedule. As with torch's schedulers, it is kept in the group."""
    if "initial_lr" not in group:
        group["initial_lr"] = float(group["lr"])
    return float(group["initial_lr"])


def _record_used(state: State, optimizers: Mapping[str, Any]) -> State:
    used = {}
    for name, optimizer in optimizers.items():
        groups, prefix = optimizer.param_groups, f"lr/{name}" if name else "lr"
        # The base rates count too, or the name would change where a warm-up passes through 0.
        if (
            len(groups) == 1
            or len({(float(g["lr"]), float(g.get("initial_lr", 0))) for g in groups}) == 1
        ):
            used[prefix] = groups[0]["lr"]
        else:
            used |= {f"{prefix}/{g.get('name', i)}": g["lr"] for i, g in enumerate(groups)}
    if state.recorded_at.get(next(iter(used))) == state.step:
        return state  # An earlier scheduler in the chain has recorded them, and changed them since.
    return state.record(used)


@contextlib.contextmanager
def _stepping(
    scope: Scope, source: Any, optimizer: str | None, metric: str | None, label: str
) -> Iterator[Hook]:
    bound = bare_optimizer(getattr(source, "scheduler", source).optimizer)
    chosen = chosen_optimizers(scope.state, optimizer)
    if (
        owner := next((name for name in chosen if bare_optimizer(chosen[name]) is bound), None)
    ) is None:
        raise ValueError(
            f"source must be bound to the state's optimizer, got {describe(source)} of another "
            "one; build the scheduler from the optimizer that you give to State"
        )
    key = ":".join(filter(None, ("lr_schedule", owner, label)))
    scope.claim(key)
    scope.keep(key, source)
    stepped = {owner: chosen[owner]}

    def hook(state: State, step: int) -> tuple[State, bool]:
        state = _record_used(state, stepped)
        if metric is None:
            source.step()
        elif (reading := metrics.read(state, metric)).step > state.memory.get(key, -1):
            source.step(reading.value)
            state = state.remember(key, reading.step)
        return state, False

    yield hook


@contextlib.contextmanager
def _scaling(
    scope: Scope, source: Callable[[State, int], float], optimizer: str | None
) -> Iterator[Hook]:
    for name in chosen_optimizers(scope.state, optimizer):
        scope.claim(f"the rates of the optimizer {name}".strip())
    key = f"lr_schedule:{optimizer}" if optimizer else "lr_schedule"

    # Deferred, so that it covers a group that a later hook in the chain adds.
    def scale(state: State) -> State:
        if has_ended(state):  # There is no next step to ask `source` about.
            return state.remember(key, state.step)
        factor = arguments.number("the factor from source", source(state, state.step), minimum=0)
        for one in chosen_optimizers(state, optimizer).values():
            for group in one.param_groups:
                set_rate(group, base_rate(group) * factor)
        return state.remember(key, state.step)

    def start(state: State) -> None:
        # Between two firings of its trigger, the rates that were saved still stand.
        if state.memory.get(key, state.step) == state.step:
            scope.defer(scale)

    def hook(state: State, step: int) -> tuple[State, bool]:
        scope.defer(scale)
        return _record_used(state, chosen_optimizers(state, optimizer)), False

    scope.on_start(start)
    yield hook
