"""The immutable state that hooks pass along, and the type of a hook.

A hook never changes the state that it gets. It returns a new one, from `record`, `remember`,
`evolve` or `pause`. So all that hooks count is in one value, which a checkpoint can save.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from types import SimpleNamespace
from typing import (
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Self,
    SupportsInt,
    TypeAlias,
    TypedDict,
    Unpack,
    cast,
    final,
    overload,
)

import attrs
from torch import nn
from typing_extensions import TypeVar

from fnhooks.engine import arguments
from fnhooks.engine.frozen import FrozenDict, freeze, freeze_together, with_item
from fnhooks.engine.kinds import check_nesting, has_state_dict, is_generator, is_optimizer
from fnhooks.engine.messages import describe

ModelT = TypeVar("ModelT", covariant=True, default=Any)
OptimizerT = TypeVar("OptimizerT", covariant=True, default=Any)
_NewModel = TypeVar("_NewModel")
_NewOptimizer = TypeVar("_NewOptimizer")
_NOTHING = cast(Any, None)  # As a default, it leaves the field's type open.


class Best(NamedTuple):
    """The best value of a metric so far.

    Attributes:
        value: The value.
        step: The step at which it was recorded.

    Examples:
        >>> Best(0.25, step=300).value
        0.25
    """

    value: float
    step: int


class Timing(NamedTuple):
    """A run's times in seconds, as the host sees them. Nothing waits for a GPU to measure them.

    Attributes:
        elapsed: The whole run's, across resumes, without the time that it was paused.
        step_seconds: The last training step's.
        data_seconds: The wait for the last batch.
        hook_seconds: The whole run's time in hooks.

    Examples:
        >>> Timing(elapsed=60.0)
        Timing(elapsed=60.0, step_seconds=0.0, data_seconds=0.0, hook_seconds=0.0)
    """

    elapsed: float = 0.0
    step_seconds: float = 0.0
    data_seconds: float = 0.0
    hook_seconds: float = 0.0


LOOP_WAS_LEFT = "the loop was left"  # The reason for a stop by `break`.


class Stop(NamedTuple):
    """A request to stop a run: to pause it, or to end it."""

    paused: bool
    reason: str


# The converters of the fields of `State`. Each checks a value, and returns it frozen.


def _one_or_named(value: Any) -> Any:
    if isinstance(value, list | tuple | str | type):
        raise TypeError(
            "model and optimizer must each be one object, or a mapping of names to objects such "
            f"as {{'g': ..., 'd': ...}}, got {describe(value)}"
        )
    return FrozenDict(value) if isinstance(value, Mapping) else value


def _extras(extras: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a mapping of names to objects, got {extras!r}")
    for name, extra in extras.items():
        if not (has_state_dict(extra) or is_generator(extra) or isinstance(extra, SimpleNamespace)):
            raise TypeError(
                f"extras[{name!r}] must have state_dict and load_state_dict, or be a random "
                f"generator or a types.SimpleNamespace, got {extra!r}; keep plain data in such a "
                "namespace, or with state.remember(key, value)"
            )
        if isinstance(extra, SimpleNamespace) and not has_state_dict(extra):
            check_nesting({name: extra}, "extras")
    return FrozenDict(extras)


def _count(value: SupportsInt) -> int:
    return arguments.integer("each of step, epoch and epoch_step", value, minimum=0)


def _length(value: SupportsInt | None) -> int | None:
    name = "each of max_steps and steps_per_epoch"
    return None if value is None else arguments.integer(name, value, minimum=0)


def checked_budgets(budgets: Mapping[str, SupportsInt]) -> Mapping[str, int]:
    if not isinstance(budgets, Mapping):
        raise TypeError(
            f"max_counts must be a mapping such as {{'tokens': 10**9}}, got {describe(budgets)}"
        )
    checked = {}
    for name, budget in budgets.items():
        arguments.text("each name in max_counts", name)
        checked[name] = arguments.integer(f"max_counts[{name!r}]", budget, minimum=0)
    return FrozenDict(checked)


def _stop_reason(value: str | None) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"stop_reason must be a str, got {value!r}")
    return value


def _paused(value: bool) -> bool:
    return arguments.flag("paused", value)


def _timing(value: tuple[float, float, float, float]) -> Timing:
    if not isinstance(value, tuple) or len(value) != len(Timing._fields):
        raise TypeError(f"timing must be a Timing(elapsed=...), got {value!r}")
    return Timing(*value)


def _bests(values: Mapping[str, Any]) -> Mapping[str, Best]:
    values = _frozen(values, "best")
    for name, best in values.items():
        if not isinstance(best, tuple) or len(best) != len(Best._fields):
            raise TypeError(f"best[{name!r}] must be a Best(value, step), got {best!r}")
    return FrozenDict({name: Best(*best) for name, best in values.items()})


def _frozen(values: Mapping[str, Any], field: str = "memory") -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{field} must be a mapping by name, got {values!r}")
    check_nesting(values, field)
    return FrozenDict({name: freeze(value) for name, value in values.items()})


def _recorded_at(values: Mapping[str, int]) -> Mapping[str, int]:
    return _frozen(values, "recorded_at")


def _metrics(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return FrozenDict(frozen_metrics(values))


def frozen_metrics(values: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics, detached. A large tensor, such as logits, is not copied."""
    if not isinstance(values, Mapping):
        raise TypeError(f"metrics must be a mapping of names to values, got {values!r}")
    check_nesting(values, "metrics")
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"a metric's name must be a string, got {name!r}")
    if len(values) > 8:  # A few are quicker to copy one by one.
        return freeze_together(values)
    return {name: freeze(value, copy_arrays=False) for name, value in values.items()}


class _Changes(TypedDict, total=False):
    """What `evolve` takes besides the model and the optimizer, which change the state's type."""

    extras: Mapping[str, Any]
    step: SupportsInt
    max_steps: SupportsInt | None
    max_counts: Mapping[str, SupportsInt]
    epoch: SupportsInt
    epoch_step: SupportsInt
    steps_per_epoch: SupportsInt | None
    batch: Any
    metrics: Mapping[str, Any]
    recorded_at: Mapping[str, int]
    best: Mapping[str, tuple[float, int]]
    timing: tuple[float, float, float, float]
    memory: Mapping[str, Any]
    stop_reason: str | None
    paused: bool


@final
@attrs.frozen(slots=False)
class State(Generic[ModelT, OptimizerT]):
    """Where a run stands. It never changes: its methods return a new one.

    For a type checker, `State[Net, Adam]` has a model and an optimizer of those types. In a bare
    `State`, both are `Any`.

    The model, optimizer and extras are shared references, so an old state sees today's weights. So
    does a metric that is a tensor of several elements, if you change that tensor in place.

    Attributes:
        model: One module, or a mapping of names to modules.
        optimizer: One optimizer, or a mapping of names to optimizers.
        extras: What else is saved and restored in place, by name: anything with `state_dict` and
            `load_state_dict`, a random generator, or a `types.SimpleNamespace` of plain data.
        step: The steps that are finished.
        max_steps: The run's length, or `None` if that is not known. A budget may end it sooner.
        max_counts: The run's budgets, by the name of their `count`.
        epoch: The epochs that are finished.
        epoch_step: The steps taken in the current epoch.
        steps_per_epoch: An epoch's length, or `None`.
        batch: The batch just trained on. It is never saved.
        metrics: Each name's latest value, detached. Only numbers and text are saved.
        recorded_at: The step at which each metric was recorded.
        best: The `Best` of each metric that is tracked.
        timing: The run's `Timing`.
        memory: The hooks' own plain data.
        stop_reason: Why the run stopped, or `None`.
        paused: Whether a stopped run is meant to go on.

    Examples:
        >>> old = State()
        >>> new = old.record({"loss": 0.5}).remember("seen", [1, 2])
        >>> old.metrics, new.metrics, new.memory
        ({}, {'loss': 0.5}, {'seen': [1, 2]})
    """

    # A converter would hide their types from a type checker, so `__attrs_post_init__` calls it.
    model: ModelT = attrs.field(default=_NOTHING, repr=False)
    optimizer: OptimizerT = attrs.field(default=_NOTHING, repr=False)
    extras: Mapping[str, Any] = attrs.field(
        factory=dict, converter=_extras, repr=False, kw_only=True
    )
    step: int = attrs.field(default=0, converter=_count, kw_only=True)
    max_steps: int | None = attrs.field(default=None, converter=_length, kw_only=True)
    max_counts: Mapping[str, int] = attrs.field(
        factory=dict, converter=checked_budgets, repr=False, kw_only=True
    )
    epoch: int = attrs.field(default=0, converter=_count, kw_only=True)
    epoch_step: int = attrs.field(default=0, converter=_count, kw_only=True)
    steps_per_epoch: int | None = attrs.field(default=None, converter=_length, kw_only=True)
    batch: Any = attrs.field(default=None, repr=False, eq=False, kw_only=True)
    metrics: Mapping[str, Any] = attrs.field(factory=dict, converter=_metrics, kw_only=True)
    recorded_at: Mapping[str, int] = attrs.field(
        factory=dict, converter=_recorded_at, repr=False, kw_only=True
    )
    best: Mapping[str, Best] = attrs.field(factory=dict, converter=_bests, kw_only=True)
    timing: Timing = attrs.field(factory=Timing, converter=_timing, kw_only=True)
    memory: Mapping[str, Any] = attrs.field(factory=dict, converter=_frozen, kw_only=True)
    stop_reason: str | None = attrs.field(default=None, converter=_stop_reason, kw_only=True)
    paused: bool = attrs.field(default=False, converter=_paused, kw_only=True)
    # The run's id and data position, so that a returned state can be passed in again.
    _bookmark: Any = attrs.field(default=None, repr=False, eq=False, kw_only=True)
    # A run sets this in its states, through `replace`, to tell them from another open run's.
    _run_token: ClassVar[object] = None

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "model", _one_or_named(self.model))
        object.__setattr__(self, "optimizer", _one_or_named(self.optimizer))
        if is_optimizer(self.model) and isinstance(self.optimizer, nn.Module | None):
            raise TypeError("State takes the model first and then the optimizer; these are swapped")

    @property
    def progress(self) -> float:
        """The finished part of the run, from 0 to 1, by the limit that is furthest along.

        It raises `ValueError` if the run's length is not known.
        """
        if self.max_steps is None and not self.max_counts:
            raise ValueError(
                "state.progress needs the run's length, got max_steps=None; pass max_steps or "
                "max_counts, or data that has a len(). With such data, running() also needs "
                "max_epochs, such as max_epochs=1 for one pass"
            )
        return float(exact_progress(self))

    @overload
    def evolve(self, **changes: Unpack[_Changes]) -> Self: ...

    @overload
    def evolve(
        self, *, model: _NewModel, optimizer: _NewOptimizer, **changes: Unpack[_Changes]
    ) -> State[_NewModel, _NewOptimizer]: ...

    @overload
    def evolve(
        self, *, model: _NewModel, **changes: Unpack[_Changes]
    ) -> State[_NewModel, OptimizerT]: ...

    @overload
    def evolve(
        self, *, optimizer: _NewOptimizer, **changes: Unpack[_Changes]
    ) -> State[ModelT, _NewOptimizer]: ...

    def evolve(self, **changes: Any) -> State:
        """A new state with the fields in `changes` changed."""
        for name, value in changes.items():
            if name not in _CONVERTERS:
                raise TypeError(f"State has no field {name!r}; it has {', '.join(_CONVERTERS)}")
            if convert := _CONVERTERS[name]:
                changes[name] = convert(value)
        return replace(self, changes)

    def record(self, metrics: Mapping[str, Any]) -> Self:
        """A new state with these `metrics`, detached, recorded at this step."""
        return replace(self, recording(self, frozen_metrics(metrics), self.step))

    def remember(self, key: str, value: Any) -> Self:
        """A new state with a frozen copy of `value` in its memory under `key`."""
        check_nesting({arguments.text("key", key): value}, "memory")
        memory = with_item(self.memory, key, freeze(value))
        return replace(self, {"memory": memory})

    def pause(self, reason: str) -> Self:
        """A new state that, returned with `True`, pauses the run for this `reason`."""
        return replace(self, {"stop_reason": arguments.text("reason", reason), "paused": True})


Hook: TypeAlias = Callable[[State, int], tuple[State, bool]]
"""Any callable `(state, step) -> (state, stop)`."""
Predicate: TypeAlias = Callable[[State, int], object]

_CONVERTERS: dict[str, Any] = {
    field.name: field.converter for field in attrs.fields(State) if not field.name.startswith("_")
} | {"model": _one_or_named, "optimizer": _one_or_named}


def replace(state: State, changes: dict[str, Any]) -> State:
    """`evolve` without its checks, for values that are frozen already.

    It runs several times a step. `__init__` would convert every field again each time.
    """
    new = object.__new__(State)
    object.__setattr__(new, "__dict__", state.__dict__ | changes)
    return new


def with_run_token(state: State, token: object) -> State:
    """The state as one of that run's. One that is built anew, as by `attrs.evolve`, is of none."""
    if state._run_token is token:
        return state
    return replace(state, {"_run_token": token})


def recording(state: State, frozen: Mapping[str, Any], step: int) -> dict[str, Any]:
    """The changes for `replace` that record these frozen metrics at a step."""
    return {
        "metrics": FrozenDict(state.metrics, **frozen),
        "recorded_at": FrozenDict(state.recorded_at, **dict.fromkeys(frozen, step)),
    }


def has_ended(state: State) -> bool:
    """Whether the run has stopped for good, and has not only paused."""
    return bool(state.stop_reason) and not state.paused


def count_key(name: str) -> str:
    """The key in `state.memory` of a `count`'s totals before the last step and after it."""
    return f"count:{name}"


def count_start_key(name: str) -> str:
    """The key in `state.memory` of the step at which a `count` began, if that was not step 0."""
    return f"count began:{name}"


def count_totals(state: State, name: str) -> tuple[int, int]:
    """The total of `count(name, ...)` before the last step, and after it."""
    if count_key(name) not in state.memory:
        raise missing_count(name)
    before, after = state.memory[count_key(name)]
    return before, after


def missing_count(name: str) -> ValueError:
    return ValueError(f"nothing counts {name!r}; add count({name!r}, fn) to the hook")


def count_total(state: State, name: str, *, before_step: bool = False) -> int:
    before, after = state.memory.get(count_key(name), (0, 0))
    return int(before if before_step else after)


def exact_progress(state: State, *, before_step: bool = False) -> Fraction:
    """`state.progress` without rounding, now or as it was before the last step."""
    done_of_limit = []
    if state.max_steps is not None:
        done_of_limit.append((state.step - 1 if before_step else state.step, state.max_steps))
    for name, budget in state.max_counts.items():
        done_of_limit.append((count_total(state, name, before_step=before_step), budget))
    parts = [
        Fraction(done, limit) if done < limit else Fraction(1) for done, limit in done_of_limit
    ]
    return max(parts)


def expected_steps(state: State) -> int | None:
    """The step at which a limit will end the run, if a budget is spent at its pace so far."""
    if state.max_counts and not exact_progress(state):
        return None
    last_steps = [] if state.max_steps is None else [state.max_steps]
    for name, budget in state.max_counts.items():
        total = count_total(state, name)
        if total >= budget:
            last_steps.append(state.step)
        elif total:
            first_step = state.memory.get(count_start_key(name), 0)
            steps_per_unit = Fraction(state.step - first_step, total)
            last_steps.append(first_step + math.ceil(budget * steps_per_unit))
    return min(last_steps, default=None)
