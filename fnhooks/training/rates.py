"""Learning rates, from a torch scheduler or from a pure function."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from fnhooks import metrics
from fnhooks.base import arguments, notes
from fnhooks.base.fingerprints import is_on_host
from fnhooks.base.kinds import has_state_dict, named
from fnhooks.base.messages import describe
from fnhooks.context import context_of
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State, has_ended
from fnhooks.tree.spec import factory
from fnhooks.wrappers import optim
from fnhooks.wrappers.optim import bare_optimizer


@factory
def lr_schedule(
    source: LRScheduler | Callable[[State, int], float],
    *,
    optimizer: str | None = None,
    metric: str | None = None,
    name: str | None = None,
) -> Hook:
    """Set the learning rate, from a torch scheduler or from a function.

    It records the rate that the step used as `lr`, with `/<optimizer>` for a named optimizer, and
    with `/<group>` for named groups and those that differ. With a scheduler and a function on one
    optimizer, the function's factor multiplies what the scheduler gives.

    Args:
        source: A scheduler, which is stepped and saved. Or `source(state, step)`, which returns
            the factor on each group's rate for the next step, the first step included. A function
            also covers groups that are added later, and a resume follows its new code.
        optimizer: Which optimizer, if the state has several. By default a function scales all.
        metric: The metric for a scheduler whose `step` takes one, such as `ReduceLROnPlateau`.
            Reading it waits for the device.
        name: Tells two schedulers of one class apart, or two functions, whose factors multiply.

    Examples:
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> hook = lr_schedule(lambda state, step: 1 - step / state.max_steps)
        >>> show = fh.tap(lambda state, step: print(state.metrics["lr"], end=" "))
        >>> _ = fh.fit(fh.State(None, optimizer), "abcd", lambda s, b: None, fh.chain(hook, show))
        1.0 0.75 0.5 0.25
    """
    for argument, value in (("optimizer", optimizer), ("metric", metric), ("name", name)):
        if value is not None:
            arguments.text(argument, value)
    scheduler: Any = optim.bare_scheduler(source)
    if not isinstance(source, type) and _needs_metric(scheduler, metric) != (metric is not None):
        raise ValueError(
            "metric must be given for a scheduler whose step takes one, such as "
            f"ReduceLROnPlateau, and only for that, got metric={metric!r} for {describe(source)}"
        )
    if has_state_dict(source) and hasattr(scheduler, "optimizer") and not isinstance(source, type):
        label = name or metric or type(scheduler).__name__

        def open(scope: Scope) -> contextlib.AbstractContextManager[Hook]:
            if scheduler is source:  # Accelerate's wrapper steps it as often as it sees fit.
                context_of(scope).scheduler_scopes[id(source)] = scope
            return _stepping(scope, source, optimizer, metric, label)

        return managed(open, together=True)
    if isinstance(source, type) or not callable(source) or not arguments.takes(source, 2):
        raise TypeError(
            f"source must be a torch scheduler or a function of (state, step), got {source!r}"
        )
    return managed(lambda scope: _scaling(scope, source, optimizer, name or ""), together=True)


def _needs_metric(scheduler: Any, metric: str | None) -> bool:
    if not hasattr(scheduler, "step"):
        return False
    optional = set(inspect.signature(scheduler.step).parameters) - {"epoch"}
    return optim.takes_metric(scheduler) or bool(metric and optional)


def chosen_optimizers(state: State, name: str | None) -> Mapping[str, Any]:
    optimizers = named(state.optimizer)
    if name is None and optimizers:
        return optimizers
    if name is None or name not in optimizers:
        names = [key for key in optimizers if key]
        raise ValueError(f"the state must hold the optimizer, got optimizer={name!r} and {names}")
    return {name: optimizers[name]}


def _rates_of(group: optim.ParamGroup) -> tuple[float, float]:
    """The base rate counts too, or a name would change where a warm-up passes through 0."""
    return float(group["lr"]), float(group.get("initial_lr", 0))


def _record_used(state: State, optimizers: Mapping[str, Any]) -> State:
    used = {}
    for name, optimizer in optimizers.items():
        groups, prefix = optimizer.param_groups, f"lr/{name}" if name else "lr"
        # Rates on a device are not read to be compared, and so get the names of both cases.
        unread = len(groups) > 1 and not all(is_on_host(group["lr"]) for group in groups)
        alike = unread or len(groups) == 1 or len(set(map(_rates_of, groups))) == 1
        if alike:
            used[prefix] = groups[0]["lr"]
        for number, group in enumerate(groups):
            if unread or not alike or "name" in group:
                used[f"{prefix}/{group.get('name', number)}"] = group["lr"]
    if state.recorded_at.get(next(iter(used))) == state.step:
        return state  # An earlier scheduler in the chain has recorded them, and changed them since.
    return state.record(used)


def _step(source: Any, optimizer: Any, *metric: float) -> None:
    groups = optimizer.param_groups
    if len(getattr(scheduler := optim.bare_scheduler(source), "base_lrs", groups)) != len(groups):
        _check_covers(scheduler, len(groups))
    if "lr_factor" in groups[0]:
        with optim.unscaled_rates(groups):
            source.step(*metric)
    else:
        source.step(*metric)


def _is_out_of_patience(plateau: Any) -> bool:
    return not plateau.in_cooldown and plateau.num_bad_epochs >= plateau.patience


def _check_covers(scheduler: Any, groups: int) -> None:
    """For a group that was added later, torch raises a bare error or leaves it out, by version."""
    try:
        with warnings.catch_warnings(action="ignore"):
            covered = len(scheduler.get_lr()) == groups
    except (NotImplementedError, AttributeError, TypeError):  # It has a `step` of its own.
        covered = True
    except (ValueError, LookupError):
        covered = False
    if not covered:
        raise ValueError(
            f"{describe(scheduler)} knows only the parameter groups that it was built with. Use a "
            "rate function, lr_schedule(lambda state, step: factor), which covers later groups too"
        )


@contextlib.contextmanager
def _stepping(
    scope: Scope, source: Any, optimizer: str | None, metric: str | None, label: str
) -> Iterator[Hook]:
    bound = bare_optimizer(optim.bare_scheduler(source).optimizer)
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
    context = context_of(scope)
    context.scheduled_optimizers.add(owner)
    optim.unshare_rates(bound)
    stepped = {owner: chosen[owner]}

    def start(state: State) -> None:
        if optim.is_plateau(source) and not source.last_epoch:
            scope.notes.setdefault(notes.PLATEAU_REDUCTIONS, {})[key] = []
        for group in () if context.rate_functions.get(owner) else bound.param_groups:
            if "lr_factor" in group:  # Of a rate function that the script no longer has.
                if "scheduled_lr" in group:  # Else the scheduler is new, and goes on from its rate.
                    optim.set_factor(group, 1.0)
                del group["lr_factor"]

    scope.on_start(start)

    def hook(state: State, step: int) -> tuple[State, bool]:
        state = _record_used(state, stepped)
        if metric is None:
            _step(source, bound)
        elif (reading := metrics.read(state, metric)).step > state.memory.get(key, -1):
            cuts = (
                scope.notes.get(notes.PLATEAU_REDUCTIONS, {}).get(key)
                if optim.is_plateau(source)
                else None
            )
            is_due = cuts is not None and _is_out_of_patience(source)
            best = getattr(source, "best", None)
            _step(source, bound, reading.value)
            if cuts is not None and is_due and source.best == best:
                cuts.append((step, source.factor))  # For `retune`, also where `min_lr` held it.
            state = state.remember(key, reading.step)
        return state, False

    yield hook


@contextlib.contextmanager
def _scaling(
    scope: Scope, source: Callable[[State, int], float], optimizer: str | None, label: str
) -> Iterator[Hook]:
    labels = context_of(scope).rate_functions
    key = f"lr_schedule:{optimizer}" if optimizer else "lr_schedule"
    for name in chosen_optimizers(scope.state, optimizer):
        scope.claim(" ".join(filter(None, ["the rates of the optimizer", name, label])))
        optim.unshare_rates(named(scope.state.optimizer)[name])
        labels[name] = list(dict.fromkeys([*labels.get(name, []), label]))
    if any(next(iter(labels[name])) != label for name in chosen_optimizers(scope.state, optimizer)):
        key += f":{label}"

    # Deferred, so that it covers a group that a later hook in the chain adds.
    def scale(state: State) -> State:
        if has_ended(state):  # There is no next step to ask `source` about.
            return state.remember(key, state.step)
        factor = arguments.number("the factor from source", source(state, state.step), minimum=0)
        for name, one in chosen_optimizers(state, optimizer).items():
            for group in one.param_groups:
                if len(labels[name]) == 1:
                    optim.set_factor(group, factor)
                else:
                    group["lr_factors"] = each = group.get("lr_factors", {}) | {label: factor}
                    optim.set_factor(group, math.prod(each.get(k, 1.0) for k in labels[name]))
        return state.remember(key, state.step)

    def start(state: State) -> None:
        for name, one in chosen_optimizers(state, optimizer).items():
            stepped = name in context_of(scope).scheduled_optimizers and key not in state.memory
            for group in one.param_groups if stepped else ():
                group.setdefault("scheduled_lr", float(group["lr"]))
        # Between two firings of its trigger, the rates that were saved still stand.
        if state.memory.get(key, state.step) == state.step:
            scope.defer(scale)

    def hook(state: State, step: int) -> tuple[State, bool]:
        scope.defer(scale)
        return _record_used(state, chosen_optimizers(state, optimizer)), False

    scope.on_start(start)
    yield hook
