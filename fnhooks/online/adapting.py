"""Training on a stream only for a while after its domain has shifted, as when rain sets in.

Three parts work together, through `state.memory`:

- `detect_shift` averages a metric over windows of steps. A window's mean is its level. The first
  level is the baseline, and a level that is far enough from the baseline is a shift.
- `adapt` turns each shift into a plan: a budget of training steps, a rate and a mixing ratio.
  The ratio is only passed to the user's `loss_fn`, which may weigh new against old data with it.
- `adaptive_step` predicts on every frame, and trains while the plan has budget left.

With `window=2, threshold=0.5`:

    metric    1  1    1  1.4    3  3             3  3
    level     1       1.2       3                3
              baseline          shift, jump=2    the new baseline
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypedDict, cast

import torch

from fnhooks import (
    Group,
    Hook,
    Scope,
    State,
    Trigger,
    backprop,
    declare,
    gather,
    managed,
    to_device,
    when,
)
from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import by_name, is_scalar
from fnhooks.engine.spec import factory
from fnhooks.training.metrics import MissingMetric, as_double, to_host
from fnhooks.training.rates import chosen_optimizers
from fnhooks.wrappers import optim

# Keys in `state.memory`. Checkpoints store them, and the keys of the three dicts below too.
_DETECTOR_PREFIX = "detect_shift:"  # The detector's name follows.
_PLAN_KEY = "adapt"


class _Shift(TypedDict):
    step: int
    level: float
    jump: float  # The level minus the baseline.
    strength: float  # The size of the jump, in multiples of the threshold for a shift up.


class _DetectorMemory(TypedDict):
    metric: str
    step: int  # The step of the last call.
    baseline: float | None  # It is None until the first level, and again after each shift.
    domain: int  # The number of shifts up, minus the number of shifts down.
    shift: _Shift | None  # The latest shift.
    # The window that is being filled. If the metric is a tensor, so are the two sums.
    steps: int  # The calls so far.
    total: Any  # The sum of the finite values.
    finite: Any  # The number of finite values.


class _Plan(TypedDict):
    shift: int  # The step of the shift that the plan is for.
    since: int  # The step at which the plan was made.
    budget: int  # The steps to train from then on.
    lr: float  # The rate at the beginning.
    fall: int | None  # The rate falls linearly to 0 over so many steps. With None, it stays.
    mix: float


@factory
def detect_shift(
    metric: str, *, window: int, threshold: float | tuple[float, float], name: str = "shift"
) -> Hook:
    """Record `shift/level` and `shift/domain` for each window, and `shift/jump` at a shift.

    A level is a window's mean, read from the device once a window. The first one, and the first
    after each shift, is the baseline, so slow drift is found too. The jump is the level minus the
    baseline. The domain goes up by 1 at a shift up, and down by 1 at a shift down.

    Args:
        metric: The name of a metric that shows the domain and needs no label, such as an entropy.
            Values that are not finite are left out.
        window: How many calls are averaged into one level.
        threshold: A level that differs from the baseline by more than this is a shift. Give one
            number, or `(up, down)`.
        name: What the names of the recorded metrics begin with.

    Examples:
        >>> hook = detect_shift("loss", window=2, threshold=0.5)
        >>> fh.fit(fh.State(), [1, 1, 1, 1, 3, 3], lambda state, loss: loss, hook).metrics
        {'loss': 3, 'shift/level': 3.0, 'shift/domain': 1, 'shift/jump': 2.0}
    """
    arguments.text("metric", metric)
    window = arguments.integer("window", window)
    name = arguments.text("name", name)
    if not isinstance(threshold, tuple | list):
        threshold = (threshold, threshold)
    up, down = _checked_pair("threshold", threshold, arguments.positive)
    key = _DETECTOR_PREFIX + name

    def hook(state: State, step: int) -> tuple[State, bool]:
        memory = _copy_of_memory(state.memory.get(key, {}), metric)
        if step <= memory["step"]:  # This step has been counted already.
            return state, False
        # Among ranks, another one may have the metric. That shows when the window is closed.
        if metric not in state.metrics and ranks.world().size == 1:
            raise MissingMetric(metric, sorted(state.metrics))
        has_new_value = state.recorded_at.get(metric, -1) > memory["step"]
        if has_new_value:
            _add_value(memory, state.metrics[metric])
        memory["step"] = step
        memory["steps"] += 1
        level = _close_window(memory, state, key) if memory["steps"] >= window else None
        if level is not None:
            state = state.record(compare_with_baseline(memory, level, step))
        return state.remember(key, memory), False

    def compare_with_baseline(memory: _DetectorMemory, level: float, step: int) -> dict[str, float]:
        """Note a shift or a new baseline in the memory. Returns the metrics to record."""
        baseline = level if memory["baseline"] is None else memory["baseline"]
        memory["baseline"] = baseline
        jump = level - baseline
        at_shift = {}
        if jump > up or jump < -down:
            memory["shift"] = _Shift(step=step, level=level, jump=jump, strength=abs(jump) / up)
            memory["domain"] += 1 if jump > 0 else -1
            memory["baseline"] = None  # The next window gives the new domain's baseline.
            at_shift = {f"{name}/jump": jump}
        return {f"{name}/level": level, f"{name}/domain": memory["domain"]} | at_shift

    return declare(hook, key=key, together=True)


def _copy_of_memory(stored: Mapping[str, Any], metric: str) -> _DetectorMemory:
    if stored.get("metric") == metric:
        return cast(_DetectorMemory, dict(stored))
    return _DetectorMemory(
        metric=metric, step=-1, baseline=None, domain=0, shift=None, steps=0, total=0.0, finite=0
    )


def _add_value(memory: _DetectorMemory, value: Any) -> None:
    if not is_scalar(value):
        raise TypeError(f"{memory['metric']!r} must be one number, got {value!r}")
    # `+=` would change a tensor in place that the old state holds too.
    if isinstance(value, torch.Tensor):  # Mask it on its device, since reading it would wait.
        memory["total"] = memory["total"] + as_double(value.nan_to_num(0.0, 0.0, 0.0))
        memory["finite"] = memory["finite"] + as_double(value.isfinite())
    elif math.isfinite(value):
        memory["total"] = memory["total"] + as_double(value)
        memory["finite"] = memory["finite"] + 1


def _close_window(memory: _DetectorMemory, state: State, key: str) -> float | None:
    """Empty the window. Returns its mean over all ranks, or None if no value was finite."""
    on_host = to_host({"total": memory["total"], "finite": memory["finite"]})
    own = (on_host["total"], on_host["finite"], memory["metric"] in state.metrics)
    totals, finite_counts, has_metric = zip(*gather(own, key), strict=True)
    if not any(has_metric):
        raise MissingMetric(memory["metric"], sorted(state.metrics))
    memory.update({"steps": 0, "total": 0.0, "finite": 0})
    if not any(finite_counts):
        return None
    return float(sum(totals) / sum(finite_counts))


def shifted(state: State, step: int) -> bool:
    """Whether any detector has found a shift at this step."""
    for key, memory in state.memory.items():
        if key.startswith(_DETECTOR_PREFIX):
            shift = memory["shift"]
            if shift and shift["step"] == step:
                return True
    return False


on_shift: Trigger = when(shifted)
"""Fires at a step where a `detect_shift` before it in the chain has found a shift."""


class Adaptation(NamedTuple):
    """What the next step is to do.

    Attributes:
        budget: The steps of training that are left.
        lr: The learning rate.
        mix: The mixing ratio.

    Examples:
        >>> Adaptation()
        Adaptation(budget=0, lr=0.0, mix=0.5)
    """

    budget: int = 0
    lr: float = 0.0
    mix: float = 0.5


def adaptation(state: State) -> Adaptation:
    """What `adapt` has planned for the next step.

    Args:
        state: The state after the last step.

    Examples:
        >>> adaptation(fh.State()).budget
        0
    """
    plan: _Plan | None = state.memory.get(_PLAN_KEY)
    if plan is None:
        return Adaptation()
    steps_used = state.step - plan["since"]
    if steps_used >= plan["budget"]:
        return Adaptation(budget=0, lr=0.0, mix=plan["mix"])
    decay = 1.0
    if plan["fall"] is not None:
        decay = max(0.0, 1 - steps_used / plan["fall"])
    return Adaptation(budget=plan["budget"] - steps_used, lr=plan["lr"] * decay, mix=plan["mix"])


@factory
def adapt(
    *,
    source_level: float,
    far_level: float,
    base_steps: int,
    lr: float,
    policy: Literal["adaptive_slope", "adaptive_init", "constant"] = "adaptive_slope",
    far_lr: float | None = None,
    max_lr: float | None = None,
    max_budget: int | None = None,
    return_scale: tuple[float, float] = (0.25, 0.75),
    mix: tuple[float, float] = (0.5, 0.75),
    detector: str = "shift",
) -> Hook:
    """Turn each shift into a training budget, a learning rate and a mixing ratio.

    The hook records the plan for the next step as `adapt/budget`, `adapt/lr` and `adapt/mix`.

    Let `r` be `abs(jump)` over the threshold for a shift up. `lerp(a, b)` goes from `a` at
    `source_level` to `b` at `far_level`, and is constant beyond them. `n` is `base_steps`, times
    `lerp(*return_scale)` for a shift down. The mixing ratio is `lerp(*mix)`, and by policy:

    - `"adaptive_slope"`: the budget grows by `int(r * n)`. Over it, the rate falls linearly from
      `lerp(lr, far_lr)` to 0.
    - `"constant"`: the same, but the rate does not fall.
    - `"adaptive_init"`: the budget is `int(n)`. The rate, which is 0 if no budget was left, rises
      by `2 * r * lr`, and then falls linearly toward 0 over `base_steps`.

    Args:
        source_level: The detector's level on the data that the model was trained on.
        far_level: The detector's level on the farthest data that you expect.
        base_steps: The budget for a shift that is just at the threshold.
        lr: The rate at `source_level`, for the first parameter group. The other groups keep their
            proportion to the first.
        policy: `"adaptive_slope"`, `"adaptive_init"` or `"constant"`.
        far_lr: The rate at `far_level`. By default `lr`.
        max_lr: A cap on the rate, for `"adaptive_init"`.
        max_budget: A cap on the budget, for the other two policies.
        return_scale: The fraction of the budget for a shift down, at `source_level` and at
            `far_level`.
        mix: The mixing ratio at `source_level` and at `far_level`.
        detector: The `name` of the `detect_shift` to follow.

    Examples:
        >>> hook = fh.chain(
        ...     detect_shift("loss", window=1, threshold=0.23),
        ...     adapt(source_level=0.8, far_level=2.55, base_steps=750, lr=1.5e-5, far_lr=6e-5),
        ... )
        >>> adaptation(fh.fit(fh.State(), [0.8, 1.3], lambda state, level: level, hook))
        Adaptation(budget=1630, lr=2.785...e-05, mix=0.571...)
    """
    source = arguments.number("source_level", source_level)
    far = arguments.number("far_level", far_level)
    if source == far:
        raise ValueError(f"far_level must differ from source_level, got {far_level!r} for both")
    arguments.one_of("policy", policy, ("adaptive_slope", "adaptive_init", "constant"))
    base_steps = arguments.integer("base_steps", base_steps)
    lr = arguments.positive("lr", lr)
    far_lr = lr if far_lr is None else arguments.positive("far_lr", far_lr)
    lr_cap = math.inf if max_lr is None else arguments.positive("max_lr", max_lr)
    budget_cap = sys.maxsize if max_budget is None else arguments.integer("max_budget", max_budget)
    return_scale = _checked_pair("return_scale", return_scale, arguments.number, 0)
    mix = _checked_pair("mix", mix, arguments.number, 0, 1)
    detector_key = _DETECTOR_PREFIX + arguments.text("detector", detector)

    def plan_for(shift: _Shift, current: Adaptation, step: int) -> _Plan:
        """`current` is what is left of the plan before the shift."""
        distance = (shift["level"] - source) / (far - source)
        steps: float = base_steps
        if shift["jump"] <= 0:
            steps *= _interpolate(distance, *return_scale)

        fall: int | None
        if policy == "adaptive_init":  # A stronger shift gets a higher rate.
            budget = int(steps)
            rate = min(current.lr + 2 * shift["strength"] * lr, lr_cap)
            fall = base_steps
        else:  # A stronger shift gets more steps.
            budget = min(int(shift["strength"] * steps) + current.budget, budget_cap)
            rate = _interpolate(distance, lr, far_lr)
            fall = budget if policy == "adaptive_slope" else None
        ratio = _interpolate(distance, *mix)
        return _Plan(budget=budget, lr=rate, fall=fall, mix=ratio, shift=shift["step"], since=step)

    def on_start(state: State) -> State:
        no_training = _Plan(shift=-1, since=0, budget=0, lr=0.0, fall=None, mix=mix[0])
        return state.remember(_PLAN_KEY, state.memory.get(_PLAN_KEY, no_training))

    def hook(state: State, step: int) -> tuple[State, bool]:
        shift = state.memory.get(detector_key, {}).get("shift")
        is_new_shift = shift and shift["step"] > state.memory[_PLAN_KEY]["shift"]
        if not is_new_shift:
            return state, False
        plan = plan_for(shift, adaptation(state), step)
        return _apply_plan(state.remember(_PLAN_KEY, plan)), False

    def open(scope: Scope) -> Iterator[Hook]:
        for optimizer in by_name(scope.state.optimizer).values():
            optim.unshare_rates(optimizer)
        scope.on_start(on_start)
        # The rate must fall at every step, whatever the trigger above the hook.
        scope.on_step(lambda state, metrics: _apply_plan(state))
        yield hook

    return managed(open, key=_PLAN_KEY, together=True)


def _interpolate(distance: float, at_source: float, at_far: float) -> float:
    """A value that is linear from the distance 0 to 1, and constant beyond them."""
    return at_source + (at_far - at_source) * min(max(distance, 0.0), 1.0)


def _apply_plan(state: State) -> State:
    """Give the optimizers the rate for the next step, and record the plan as metrics."""
    planned = adaptation(state)
    if planned.budget and state.optimizer is not None:
        _set_rates(state, planned.lr)
    return state.record({f"adapt/{name}": value for name, value in planned._asdict().items()})


def _set_rates(state: State, lr: float) -> None:
    """The first parameter group gets `lr`, and the others keep their proportion to it."""
    optimizers = chosen_optimizers(state, None).values()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    nonzero_rates = filter(None, map(optim.base_rate, groups))
    reference_rate = next(nonzero_rates, 1.0)
    with optim.unscaled_rates(groups):
        for group in groups:
            proportion = optim.base_rate(group) / reference_rate
            optim.set_group_value(group, "lr", lr * proportion)


def _checked_pair(
    name: str, value: Any, check: Callable[..., float], *bounds: float
) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of numbers, got {value!r}")
    return check(name, value[0], *bounds), check(name, value[1], *bounds)


@factory
def adaptive_step(
    predict: Callable[[Any, Any], Mapping[str, Any]],
    loss_fn: Callable[[Any, Any, float], Any],
    *,
    train: Literal["on_shift", "always", "never"] = "on_shift",
    **backprop_options: Any,
) -> Callable[[State, Any], dict[str, Any]]:
    """Make a step that predicts on every frame, and trains only while `adapt` has budget left.

    The step records the metric `trained`. It never calls `train()` or `eval()` on a module.

    Args:
        predict: `predict(model, batch)` returns metrics. It runs without gradients.
        loss_fn: `loss_fn(model, batch, mix)` returns the loss.
        train: `"always"` and `"never"` give baselines; leave `adapt` out, and `mix` is 0.5.
        **backprop_options: As for `backprop`.

    Examples:
        >>> step = adaptive_step(lambda model, x: {"entropy": x}, lambda model, x, mix: None)
        >>> fh.fit(fh.State(), [0.3], step).metrics
        {'entropy': 0.3, 'trained': False}
    """
    arguments.function("predict", predict, "model, batch")
    arguments.function("loss_fn", loss_fn, "model, batch, mix")
    arguments.one_of("train", train, ("on_shift", "always", "never"))
    device = backprop_options.pop("device", None)  # `predict` needs the batch there too.
    # `backprop` passes on only a batch, so the mixing ratio goes along with it.
    update = backprop(
        lambda model, batch_and_mix: loss_fn(model, *batch_and_mix), **backprop_options
    )

    def step(state: State, batch: Any) -> dict[str, Any]:
        if isinstance(batch, Group):
            raise ValueError("adaptive_step takes one frame a step, so accumulate must be 1")
        if device is not None:
            batch = to_device(batch, device)
        with torch.no_grad():
            predicted = predict(state.model, batch)
        if not isinstance(predicted, Mapping):
            raise TypeError(f"predict must return a mapping of metrics, got {predicted!r}")
        planned = adaptation(state)
        should_train = train == "always" or (train == "on_shift" and planned.budget > 0)
        metrics = dict(predicted)
        if should_train:
            metrics.update(update(state, (batch, planned.mix)))
        metrics["trained"] = should_train
        return metrics

    return step
