"""`lr_schedule`: learning rates from a torch scheduler, from a function, or from both.

A scheduler is stepped and saved. A function gives a factor, which multiplies the rate that a group
would have without it. One optimizer can have a scheduler and several functions:

    lr = (the scheduler's rate, or else the initial one) * factor of function 1 * factor of 2 ...

`wrappers/optim.py` keeps these terms in each parameter group, so checkpoints save them.
"""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import attrs
from torch.optim.lr_scheduler import LRScheduler

from fnhooks.combinators import chain, every_epoch
from fnhooks.engine import arguments
from fnhooks.engine.kinds import by_name, has_state_dict
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State, has_ended
from fnhooks.training.optimizer_settings import name_of_optimizer
from fnhooks.training.sums import JudgedMetric
from fnhooks.wrappers import optim
from fnhooks.wrappers.tensors import is_on_host

RateFunction: TypeAlias = Callable[[State, int], float]

# Keys in `Scope.notes`. For each plateau scheduler, the step and the factor of each of its cuts.
CUTS_NOTE = "cuts"
# For each scheduler that began in mid-run, that step and the rates that it began from.
STARTS_NOTE = "scheduler_starts"


class TimmScheduler(Protocol):
    def step_update(self, num_updates: int, metric: float | None = None) -> None: ...


@attrs.define
class RateHooks:
    """What the `lr_schedule` hooks of one run know of each other."""

    # By a scheduler's id, the scope of its hook, whose triggers tell when it has stepped.
    scheduler_scopes: dict[int, Scope] = attrs.Factory(dict)
    scheduled_optimizers: set[str] = attrs.Factory(set)  # The names of those with a scheduler.
    # By an optimizer's name, the `name=` of each hook that sets its rate with a function.
    rate_functions: dict[str, list[str]] = attrs.Factory(dict)


@factory
def lr_schedule(
    source: LRScheduler | TimmScheduler | Callable[[State, int], float],
    *,
    optimizer: str | None = None,
    metric: str | None = None,
    name: str | None = None,
) -> Hook:
    """Set the learning rate, from a torch scheduler or from a function.

    The hook records the rate that the step used as `lr`. It adds `/<optimizer>` for a named
    optimizer, and `/<group>` for groups that have a name or whose rates differ. With a scheduler
    and a function on one optimizer, the function's factor multiplies the scheduler's rate.

    Args:
        source: A scheduler, which is stepped and saved. One of timm's is stepped by epoch or by
            update, as it was built to be. Or `source(state, step)`, which returns
            the factor on each group's rate for the next step, the first step included. A function
            also covers groups that are added later, and a resume follows its new code.
        optimizer: Which optimizer, if the state has several. By default a function scales all.
        metric: The metric for a scheduler whose `step` takes one, such as `ReduceLROnPlateau`.
            Of a metric of the step, it gets the mean since it was last stepped, as `log` would
            show it. Reading it waits for the device.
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

    if not isinstance(source, type):  # A class has the methods of a scheduler, and is callable.
        _check_metric(source, metric)
        if has_state_dict(source) and hasattr(optim.bare_scheduler(source), "optimizer"):
            return _from_scheduler(source, optimizer, metric, name)
        if callable(source) and arguments.accepts_arguments(source, 2):
            return _from_function(source, optimizer, name)
    raise TypeError(
        f"source must be a torch scheduler or a function of (state, step), got {source!r}"
    )


def _check_metric(source: Any, metric: str | None) -> None:
    scheduler = optim.bare_scheduler(source)
    has_step = hasattr(scheduler, "step")
    if metric is None:
        is_wrong = has_step and optim.takes_metric(scheduler)
    else:
        is_wrong = not (has_step and _accepts_metric(scheduler))
    if is_wrong:
        raise ValueError(
            "metric must be given for a scheduler whose step takes one, such as "
            f"ReduceLROnPlateau, and only for that, got metric={metric!r} for {describe(source)}"
        )


def _accepts_metric(scheduler: Any) -> bool:
    step_arguments = set(inspect.signature(scheduler.step).parameters) - {"epoch"}
    return bool(step_arguments) or optim.takes_metric(scheduler)


def chosen_optimizers(state: State, name: str | None) -> Mapping[str, Any]:
    """The optimizer that is called `name`, or all of them for None, by their names."""
    optimizers = by_name(state.optimizer)
    if name is None and optimizers:
        return optimizers
    if name is None or name not in optimizers:
        names = [key for key in optimizers if key]
        raise ValueError(
            f"the state must hold the optimizer, got optimizer={name!r} and a state whose "
            f"optimizers are named {names}"
        )
    return {name: optimizers[name]}


def _join_nonempty(separator: str, *parts: str) -> str:
    """A state's only optimizer has the name "", which keys and metric names leave out."""
    return separator.join(part for part in parts if part)


# A torch scheduler.


def _from_scheduler(
    scheduler: Any, optimizer_name: str | None, metric: str | None, name: str | None
) -> Hook:
    bare_scheduler = optim.bare_scheduler(scheduler)
    label = name or metric or type(bare_scheduler).__name__

    def open(scope: Scope) -> Iterator[Hook]:
        # Accelerate's wrapper steps its scheduler as often as it sees fit, so the hook's triggers
        # would not tell a resume when that was.
        if bare_scheduler is scheduler:
            scope.shared(RateHooks).scheduler_scopes[id(scheduler)] = scope
        stepper = _SchedulerStepper(scope, scheduler, optimizer_name, metric, label)
        scope.claim(stepper.key)
        scope.keep(stepper.key, scheduler)
        scope.shared(RateHooks).scheduled_optimizers.add(stepper.optimizer_name)
        optim.unshare_rates(stepper.optimizer)
        scope.on_start(stepper.start)
        try:
            yield stepper.timm_hook() if optim.is_of_timm(scheduler) else stepper.hook
        finally:
            optim.note_final_rates(stepper.optimizer)

    return managed(open, together=True)


class _SchedulerStepper:
    """Steps one scheduler during one run."""

    def __init__(
        self,
        scope: Scope,
        scheduler: Any,
        optimizer_name: str | None,
        metric: str | None,
        label: str,
    ) -> None:
        self.scope = scope
        self.scheduler = scheduler
        candidates = chosen_optimizers(scope.state, optimizer_name)
        own_name = name_of_optimizer(optim.bare_scheduler(scheduler), candidates)
        if own_name is None:
            raise ValueError(
                f"source must be bound to the state's optimizer, got {describe(scheduler)} of "
                "another one; build the scheduler from the optimizer that you give to State"
            )
        self.optimizer_name = own_name
        self.optimizer = optim.bare_optimizer(candidates[own_name])
        # The scheduler's name in `state.extras`. Under the same key, `state.memory` has the step of
        # the last value of `metric` that the scheduler has been given.
        self.key = _join_nonempty(":", "lr_schedule", self.optimizer_name, label)
        self.metric = None if metric is None else JudgedMetric(scope, metric, self.key)

    def start(self, state: State) -> None:
        if optim.is_plateau(self.scheduler) and not self.scheduler.last_epoch:
            # Its reductions are noted only if that can be done from its first step on.
            self.scope.notes.setdefault(CUTS_NOTE, {})[self.key] = []

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        state = _record_rates(state, {self.optimizer_name: self.optimizer})
        if self.metric is None:
            self._step_scheduler()
            return state, False
        latest = self.metric.read(state)
        is_new = latest.step > state.memory.get(self.key, -1)
        if is_new:
            self._step_with_metric(latest.value, step)
            state = state.remember(self.key, latest.step)
        return state, False

    def timm_hook(self) -> Hook:
        """The hook for a scheduler of timm's, which is told the updates and the epochs."""
        if optim.takes_metric(self.scheduler):  # Its own `state_dict` leaves out the patience.
            self.scope.keep(f"{self.key}:plateau", self.scheduler.lr_scheduler)
        if not self.scheduler.t_in_epochs:
            return self._step_timm
        # The trigger has the run find an epoch's end at once, also in data without a length.
        return chain(self._step_timm, every_epoch()(self._step_timm))

    def _step_timm(self, state: State, step: int) -> tuple[State, bool]:
        state = _record_rates(state, {self.optimizer_name: self.optimizer})
        by_epoch = self.scheduler.t_in_epochs
        if by_epoch and state.epoch == state.memory.get(self.key, 0):
            return state, False
        value = None if self.metric is None else self.metric.read(state).value
        first_step, *_ = self.scope.notes.get(STARTS_NOTE, {}).get(self.key, [0])
        with optim.unscaled_rates(self.optimizer.param_groups):
            step_timm(self.scheduler, state, first_step, value)
        return state.remember(self.key, state.epoch) if by_epoch else state, False

    def _step_with_metric(self, value: float, step: int) -> None:
        """Step the scheduler. If a plateau scheduler reduces the rate, note that for a resume."""
        scheduler = self.scheduler
        if not optim.is_plateau(scheduler):
            self._step_scheduler(value)
            return
        # Comparing the rates would miss a reduction that `min_lr` has held back.
        is_patient = scheduler.in_cooldown or scheduler.num_bad_epochs < scheduler.patience
        best_before = scheduler.best
        self._step_scheduler(value)
        if not is_patient and scheduler.best == best_before:
            reductions = self.scope.notes.get(CUTS_NOTE, {}).get(self.key, [])
            reductions.append((step, scheduler.factor))

    def _step_scheduler(self, *metric_value: float) -> None:
        groups = self.optimizer.param_groups
        _check_knows_all_groups(optim.bare_scheduler(self.scheduler), len(groups))
        if optim.FACTOR in groups[0]:  # Many schedulers compute a rate from the one before.
            with optim.unscaled_rates(groups):
                self.scheduler.step(*metric_value)
        else:
            self.scheduler.step(*metric_value)


def step_timm(scheduler: Any, state: State, first_step: int, metric: float | None = None) -> None:
    """Tell a scheduler of timm's the epochs or the updates since it began, as timm's loop does."""
    if scheduler.t_in_epochs:
        first_epoch = first_step * state.epoch // max(1, state.step - state.epoch_step)
        scheduler.step(state.epoch - first_epoch, metric)
    else:
        scheduler.step_update(state.step - first_step, metric)


def _check_knows_all_groups(scheduler: Any, group_count: int) -> None:
    """For a group that was added later, torch raises a bare error or leaves it out, by version."""
    if not hasattr(scheduler, "base_lrs") or len(scheduler.base_lrs) == group_count:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            knows_all = len(scheduler.get_lr()) == group_count
    except (NotImplementedError, AttributeError, TypeError):  # It has a `step` of its own.
        knows_all = True
    except (ValueError, LookupError):
        knows_all = False
    if not knows_all:
        raise ValueError(
            f"{describe(scheduler)} knows only the parameter groups that it was built with. Use a "
            "rate function, lr_schedule(lambda state, step: factor), which covers later groups too"
        )


# A function of the state and the step.


def _from_function(function: RateFunction, optimizer_name: str | None, name: str | None) -> Hook:
    label = name or ""

    def open(scope: Scope) -> Iterator[Hook]:
        labels_by_optimizer = scope.shared(RateHooks).rate_functions
        is_first_function = True
        optimizers = chosen_optimizers(scope.state, optimizer_name)
        for chosen_name, optimizer in optimizers.items():
            scope.claim(_join_nonempty(" ", "the rates of the optimizer", chosen_name, label))
            optim.unshare_rates(optimizer)
            labels = labels_by_optimizer.setdefault(chosen_name, [])
            if label not in labels:
                labels.append(label)
            if labels[0] != label:
                is_first_function = False

        # Checkpoints store this key. Of two functions named "warmup" and "decay", in that order,
        # the first has "lr_schedule" and the second "lr_schedule:decay".
        key = _join_nonempty(":", "lr_schedule", optimizer_name or "")
        if not is_first_function:
            key += f":{label}"
        scaler = _RateScaler(scope, function, optimizer_name, label, key)
        scope.on_start(scaler.start)
        try:
            yield scaler.hook
        finally:
            for optimizer in optimizers.values():
                optim.note_final_rates(optimizer)

    return managed(open, together=True)


@attrs.define
class _RateScaler:
    """Applies one function's factor during one run."""

    scope: Scope
    function: RateFunction
    optimizer_name: str | None  # None means all optimizers.
    label: str  # The hook's `name=`, or "".
    key: str  # Under it, `state.memory` has the step at which the hook last ran.

    def start(self, state: State) -> None:
        is_new = self.key not in state.memory
        for name, optimizer in chosen_optimizers(state, self.optimizer_name).items():
            has_scheduler = name in self.scope.shared(RateHooks).scheduled_optimizers
            if is_new and has_scheduler:  # Scale the rate that the scheduler has reached.
                for group in optimizer.param_groups:
                    group.setdefault(optim.SCHEDULED_RATE, float(group["lr"]))
        # A resume calls the function again only if the hook ran at the saved step. Under
        # `every(10)`, a resume at step 20 does so, and one at step 25 keeps the saved rates.
        if is_new or state.memory[self.key] == state.step:
            self.scope.defer(self.set_rates)

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        # Deferred, so that it covers a group that a later hook in the chain adds.
        self.scope.defer(self.set_rates)
        return _record_rates(state, chosen_optimizers(state, self.optimizer_name)), False

    def set_rates(self, state: State) -> State:
        """Set the rates for the next step."""
        if has_ended(state):  # There is no next step to ask the function about.
            return state.remember(self.key, state.step)
        result = self.function(state, state.step)
        factor = arguments.number("the factor from source", result, minimum=0)
        for name, optimizer in chosen_optimizers(state, self.optimizer_name).items():
            labels = self.scope.shared(RateHooks).rate_functions[name]
            for group in optimizer.param_groups:
                self._apply(factor, group, labels)
        return state.remember(self.key, state.step)

    def _apply(self, factor: float, group: optim.ParamGroup, labels: list[str]) -> None:
        """`labels` are those of all the functions on the group's optimizer."""
        if len(labels) == 1:
            optim.set_lr_factor(group, factor)
            return
        factors = group.get(optim.FACTORS, {}) | {self.label: factor}
        group[optim.FACTORS] = factors
        optim.set_lr_factor(group, math.prod(factors.get(label, 1.0) for label in labels))


# The metric `lr`.


def _record_rates(state: State, optimizers: Mapping[str, Any]) -> State:
    """Record the rates that the step has used."""
    rates: dict[str, Any] = {}
    for name, optimizer in optimizers.items():
        prefix = f"lr/{name}" if name else "lr"
        rates.update(_named_rates(optimizer.param_groups, prefix))
    first_name = next(iter(rates))
    if state.recorded_at.get(first_name) == state.step:
        return state  # An earlier scheduler in the chain has recorded them, and changed them since.
    return state.record(rates)


def _named_rates(groups: list[optim.ParamGroup], prefix: str) -> dict[str, Any]:
    """One rate under `prefix` if all groups have the same, and otherwise one for each group."""
    is_single = len(groups) == 1
    # Comparing rates on a device would wait for it, so those get both kinds of name.
    can_compare = not is_single and all(is_on_host(group["lr"]) for group in groups)
    are_same = is_single or (can_compare and _have_same_rate(groups))

    rates = {}
    if are_same or not can_compare:
        rates[prefix] = groups[0]["lr"]
    for index, group in enumerate(groups):
        if not are_same or "name" in group:
            rates[f"{prefix}/{group.get('name', index)}"] = group["lr"]
    return rates


def _have_same_rate(groups: list[optim.ParamGroup]) -> bool:
    # The initial rate counts too, or the names would change where a warm-up passes through 0.
    distinct = {(float(group["lr"]), float(group.get("initial_lr", 0))) for group in groups}
    return len(distinct) == 1
