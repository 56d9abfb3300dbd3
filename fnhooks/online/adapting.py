"""Detecting a shift of domain, and turning it into a plan for training."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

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
from fnhooks.base import arguments, ranks
from fnhooks.base.kinds import is_scalar, named
from fnhooks.metrics import MissingMetric, double, to_host
from fnhooks.training.rates import chosen_optimizers
from fnhooks.tree.spec import factory
from fnhooks.wrappers import optim

_DETECTOR = "detect_shift:"
_EMPTY_WINDOW = {"steps": 0, "total": 0.0, "finite": 0}


@factory
def detect_shift(
    metric: str, *, window: int, threshold: float | tuple[float, float], name: str = "shift"
) -> Hook:
    """Record `shift/level` and `shift/domain` for each window, and `shift/jump` at a shift.

    Args:
        metric: A sign of the domain that needs no label. Values that are not finite are left out.
        window: How many calls are averaged into one level.
        threshold: A level that differs from the baseline by more is a shift. One number, or `(up,
            down)`.
        name: What the recorded names begin with.

    Examples:
        >>> hook = detect_shift("loss", window=2, threshold=0.5)
        >>> fh.fit(fh.State(), [1, 1, 1, 1, 3, 3], lambda state, loss: loss, hook).metrics
        {'loss': 3, 'shift/level': 3.0, 'shift/domain': 1, 'shift/jump': 2.0}
    """
    arguments.text("metric", metric)
    window, key = arguments.whole("window", window), _DETECTOR + arguments.text("name", name)
    both = threshold if isinstance(threshold, tuple | list) else (threshold, threshold)
    up, down = _pair("threshold", both, arguments.positive)
    new = {"metric": metric, "step": -1, "baseline": None, "domain": 0, "shift": None}

    def hook(state: State, step: int) -> tuple[State, bool]:
        seen = dict(state.memory.get(key, {}))
        if seen.get("metric") != metric:
            seen = new | _EMPTY_WINDOW
        if step <= seen["step"]:
            return state, False
        if metric not in state.metrics and ranks.world().size == 1:
            raise MissingMetric(metric, sorted(state.metrics))
        if state.recorded_at.get(metric, -1) > seen["step"]:
            seen |= _with_value(seen, metric, state.metrics[metric])
        seen |= {"step": step, "steps": seen["steps"] + 1}
        if seen["steps"] >= window:
            state, seen = close_window(state, seen, step)
        return state.remember(key, seen), False

    def close_window(state: State, seen: dict[str, Any], step: int) -> tuple[State, dict[str, Any]]:
        mine = *to_host({k: seen[k] for k in ("total", "finite")}).values(), metric in state.metrics
        total, finite, known = map(sum, zip(*gather(mine, key), strict=True))
        if not known:
            raise MissingMetric(metric, sorted(state.metrics))
        seen |= _EMPTY_WINDOW
        if not finite:
            return state, seen
        level = total / finite
        jump = 0.0 if seen["baseline"] is None else level - seen["baseline"]
        if jump > up or jump < -down:
            shift = {"step": step, "level": level, "jump": jump, "strength": abs(jump) / up}
            seen |= {
                "baseline": None,
                "domain": seen["domain"] + (1 if jump > 0 else -1),
                "shift": shift,
            }
        elif seen["baseline"] is None:
            seen["baseline"] = level
        found = {f"{name}/level": level, f"{name}/domain": seen["domain"]}
        if seen["baseline"] is None:
            found[f"{name}/jump"] = jump
        return state.record(found), seen

    return declare(hook, key=key, together=True)


def _with_value(seen: Mapping[str, Any], metric: str, value: Any) -> dict[str, Any]:
    if not is_scalar(value):
        raise TypeError(f"{metric!r} must be one number, got {value!r}")
    if isinstance(value, torch.Tensor):  # Left out on its device, without being read.
        finite, value = value.isfinite(), value.nan_to_num(0.0, 0.0, 0.0)
        return {"total": seen["total"] + double(value), "finite": seen["finite"] + double(finite)}
    if not math.isfinite(value):
        return {}
    return {"total": seen["total"] + double(value), "finite": seen["finite"] + 1}


def shifted(state: State, step: int) -> bool:
    detectors = (seen for key, seen in state.memory.items() if key.startswith(_DETECTOR))
    return any(seen["shift"] and seen["shift"]["step"] == step for seen in detectors)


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
    if (plan := state.memory.get("adapt")) is None:
        return Adaptation()
    used = state.step - plan["since"]
    if used >= plan["budget"]:
        return Adaptation(0, 0.0, plan["mix"])
    left = 1.0 if plan["fall"] is None else max(0.0, 1 - used / plan["fall"])
    return Adaptation(plan["budget"] - used, plan["lr"] * left, plan["mix"])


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

    It records the plan for the next step as `adapt/budget`, `adapt/lr` and `adapt/mix`.

    Args:
        source_level: The detector's level on the data that the model was trained on.
        far_level: Its level on the farthest data that you expect.
        base_steps: The budget for a shift that is just at the threshold.
        lr: The rate at `source_level`, for the first parameter group. Others keep their proportion.
        policy: `"adaptive_slope"`, `"adaptive_init"` or `"constant"`; the guide has their formulas.
        far_lr: The rate at `far_level`. By default `lr`.
        max_lr: A cap on the rate, for `"adaptive_init"`.
        max_budget: A cap on the budget, for the other two.
        return_scale: The share of the budget for a shift down, at the two levels.
        mix: The mixing ratio at the two levels.
        detector: The `name` of the `detect_shift` to follow.

    Examples:
        >>> hook = fh.chain(
        ...     detect_shift("loss", window=1, threshold=0.23),
        ...     adapt(source_level=0.8, far_level=2.55, base_steps=750, lr=1.5e-5, far_lr=6e-5),
        ... )
        >>> adaptation(fh.fit(fh.State(), [0.8, 1.3], lambda state, level: level, hook))
        Adaptation(budget=1630, lr=2.785...e-05, mix=0.571...)
    """
    near, far = (
        arguments.number("source_level", source_level),
        arguments.number("far_level", far_level),
    )
    if near == far:
        raise ValueError(f"far_level must differ from source_level, got {far_level!r} for both")
    arguments.one_of("policy", policy, ("adaptive_slope", "adaptive_init", "constant"))
    base_steps, lr = arguments.whole("base_steps", base_steps), arguments.positive("lr", lr)
    ends = lr, lr if far_lr is None else arguments.positive("far_lr", far_lr)
    most_lr = math.inf if max_lr is None else arguments.positive("max_lr", max_lr)
    most_steps = math.inf if max_budget is None else arguments.whole("max_budget", max_budget)
    scales = _pair("return_scale", return_scale, lambda name, v: arguments.number(name, v, 0))
    mixes = _pair("mix", mix, lambda name, value: arguments.number(name, value, 0, 1))
    key = _DETECTOR + arguments.text("detector", detector)

    def plan(shift: Mapping[str, Any], now: Adaptation) -> dict[str, Any]:
        share = min(max((shift["level"] - near) / (far - near), 0.0), 1.0)

        def lerp(pair: tuple[float, float]) -> float:
            return pair[0] + (pair[1] - pair[0]) * share

        r, n = shift["strength"], base_steps * (1 if shift["jump"] > 0 else lerp(scales))
        if policy == "adaptive_init":
            rate = min(now.lr + 2 * r * lr, most_lr)
            return {"budget": int(n), "lr": rate, "fall": base_steps, "mix": lerp(mixes)}
        budget = min(int(r * n) + now.budget, most_steps)
        fall = budget if policy == "adaptive_slope" else None
        return {"budget": budget, "lr": lerp(ends), "fall": fall, "mix": lerp(mixes)}

    def open(scope: Scope) -> Iterator[Hook]:
        def start(state: State) -> State:
            idle = {"shift": -1, "since": 0, "budget": 0, "lr": 0.0, "fall": None, "mix": mixes[0]}
            return state if "adapt" in state.memory else state.remember("adapt", idle)

        def hook(state: State, step: int) -> tuple[State, bool]:
            shift = state.memory.get(key, {}).get("shift")
            if not shift or shift["step"] <= state.memory["adapt"]["shift"]:
                return state, False
            planned = plan(shift, adaptation(state)) | {"shift": shift["step"], "since": step}
            return _applied(state.remember("adapt", planned)), False

        for optimizer in named(scope.state.optimizer).values():
            optim.unshare_rates(optimizer)
        scope.on_start(start)
        scope.on_step(lambda state, _: _applied(state))  # The rate falls under any trigger.
        yield hook

    return managed(open, key="adapt", together=True)


def _applied(state: State) -> State:
    now = adaptation(state)
    if now.budget and state.optimizer is not None:
        groups = [g for one in chosen_optimizers(state, None).values() for g in one.param_groups]
        first = next(filter(None, map(optim.base_rate, groups)), 1.0)
        with optim.unscaled_rates(groups):
            for group in groups:
                optim.set_value(group, "lr", now.lr * (optim.base_rate(group) / first))
    return state.record({f"adapt/{name}": value for name, value in now._asdict().items()})


def _pair(name: str, value: Any, check: Callable[[str, Any], float]) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of numbers, got {value!r}")
    return check(name, value[0]), check(name, value[1])


@factory
def adaptive_step(
    predict: Callable[[Any, Any], Mapping[str, Any]],
    loss_fn: Callable[[Any, Any, float], Any],
    *,
    train: Literal["on_shift", "always", "never"] = "on_shift",
    **backprop_options: Any,
) -> Callable[[State, Any], dict[str, Any]]:
    """Make a step that predicts on every frame, and trains only while `adapt` has budget left.

    It records `trained`, and sets no module's mode.

    Args:
        predict: `predict(model, batch)` returns metrics. It runs without gradients.
        loss_fn: `loss_fn(model, batch, mix)` returns the loss.
        train: `"always"` and `"never"` give baselines; leave `adapt` out for those.
        **backprop_options: As for `backprop`.

    Examples:
        >>> step = adaptive_step(lambda model, x: {"entropy": x}, lambda model, x, mix: None)
        >>> fh.fit(fh.State(), [0.3], step).metrics
        {'entropy': 0.3, 'trained': False}
    """
    arguments.function("predict", predict, "model, batch")
    arguments.function("loss_fn", loss_fn, "model, batch, mix")
    arguments.one_of("train", train, ("on_shift", "always", "never"))
    device = backprop_options.pop("device", None)
    update = backprop(lambda model, both: loss_fn(model, *both), **backprop_options)

    def step(state: State, batch: Any) -> dict[str, Any]:
        if isinstance(batch, Group):
            raise ValueError("adaptive_step takes one frame a step, so accumulate must be 1")
        batch = batch if device is None else to_device(batch, device)
        with torch.no_grad():
            predicted = predict(state.model, batch)
        if not isinstance(predicted, Mapping):
            raise TypeError(f"predict must return a mapping of metrics, got {predicted!r}")
        now = adaptation(state)
        trains = train == "always" or (train == "on_shift" and now.budget > 0)
        return {
            **predicted,
            **(update(state, (batch, now.mix)) if trains else {}),
            "trained": trains,
        }

    return step
