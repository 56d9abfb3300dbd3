"""Checking what the user's hooks, callbacks and training step return."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fnhooks.engine import arguments
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.messages import describe, warn
from fnhooks.state import State, with_run_token

# The loop owns these fields. A hook that changes one gets a warning with this advice.
_FIELDS_OF_THE_LOOP = {
    "max_steps": "return (state, True) to end the run, or give fit another max_steps",
    "max_counts": "return (state, True) to end the run, or give fit another max_counts",
    "epoch": "the data decides when an epoch ends",
    "epoch_step": "the data decides when an epoch ends",
    "steps_per_epoch": "the data decides when an epoch ends",
}


def of_hook(result: Any, before: State, name: object) -> tuple[State, bool]:
    """The `(state, stop)` that the hook `name` has returned for the state `before`."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    # A stop such as `loss < 0.1` is a tensor or a NumPy bool.
    stop = arguments.as_scalar(result[1]) if is_pair else None
    if not (isinstance(stop, bool) and isinstance(result[0], State)):
        raise TypeError(
            f"the hook {name} returned {describe(result)} at step {before.step}, but a hook must "
            "return (state, stop): a State and a bool. Wrap an observer in tap(fn), "
            "and a test in stop_if(predicate)"
        )
    state = result[0]
    if state.paused and not before.paused and not stop:
        warn(
            f"{name} returned state.pause(...) with False, so the run goes on; use True as the "
            "second value, as in `return state.pause(reason), True`"
        )
    _check_counters(state, before, name)
    return with_run_token(state, before._run_token), stop


def of_callback(result: Any, before: State, name: object) -> State:
    """The state after a callback of the hook `name`, which has returned something but None."""
    if isinstance(result, State):
        _check_counters(result, before, name)
        return with_run_token(result, before._run_token)
    fault = f"a callback of {name} must return a State or None, got {describe(result)}"
    is_falsy = type(result) in (bool, int, str, list, tuple, dict) and not result
    if not is_falsy:
        raise TypeError(fault)
    warn(f"{fault}; it counts as None")
    return before


def _check_counters(state: State, before: State, name: object) -> None:
    if state.step != before.step:
        raise ValueError(
            f"the hook {name} was given the state of step {before.step} and returned "
            f"one of step {state.step}; only the loop counts steps"
        )
    for field, advice in _FIELDS_OF_THE_LOOP.items():
        if getattr(state, field) != getattr(before, field):
            warn(f"{name} changed state.{field}, which does not steer the run: {advice}")


def of_step(result: Any) -> Mapping[str, Any]:
    """What the training step has returned, as a mapping of metrics."""
    if result is None:
        return {}
    if isinstance(result, Mapping):
        return result
    if not is_scalar(result):
        raise TypeError(
            f"train_step must return a mapping of metrics, a scalar or None, got {describe(result)}"
        )
    return {"loss": result}
