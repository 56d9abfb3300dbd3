"""Checks of what steps, hooks and their callbacks return."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from fnhooks.base import arguments
from fnhooks.base.kinds import is_scalar
from fnhooks.base.messages import describe, warn
from fnhooks.state import State

_LOOPS_OWN = {
    "max_steps": "return (state, True) to end the run, or give fit another max_steps",
    "epoch": "the data decides when an epoch ends",
    "epoch_step": "the data decides when an epoch ends",
    "steps_per_epoch": "the data decides when an epoch ends",
}
_loops_own = operator.itemgetter(*_LOOPS_OWN)


def of_hook(result: Any, before: State, name: object) -> tuple[State, bool]:
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], State):
        state, stop = result
        # `loss < 0.1` is a tensor or a NumPy bool.
        if stop is False or isinstance(stop := arguments.scalar(stop), bool):
            if state.paused and not before.paused and not stop:
                warn(f"{name} returned state.pause(...) with False, so the run goes on; use True")
            return _in_step(state, before, name), stop
    raise TypeError(
        f"the hook {name} returned {describe(result)} at step {before.step}, but a hook must "
        "return (state, stop): a State and a bool. Wrap an observer in tap(fn), "
        "and a test in stop_if(predicate)"
    )


def of_callback(result: Any, before: State, name: object) -> State:
    if isinstance(result, State):
        return _in_step(result, before, name)
    fault = f"a callback of {name} must return a State or None, got {describe(result)}"
    if type(result) not in (bool, int, str, list, tuple, dict) or result:
        raise TypeError(fault)
    warn(f"{fault}; it counts as None")
    return before


def _in_step(state: State, before: State, name: object) -> State:
    if state.step != before.step:
        raise ValueError(
            f"the hook {name} was given the state of step {before.step} and returned "
            f"one of step {state.step}; only the loop counts steps"
        )
    new, old = state.__dict__, before.__dict__
    for field in _LOOPS_OWN if _loops_own(new) != _loops_own(old) else ():
        if new[field] != old[field]:
            warn(f"{name} changed state.{field}, which does not steer the run: {_LOOPS_OWN[field]}")
    return state


def of_step(result: Any) -> Mapping[str, Any]:
    """What the training step returned, as metrics."""
    if type(result) is dict or (not torch.is_tensor(result) and isinstance(result, Mapping)):
        return result
    if result is not None and not is_scalar(result):
        raise TypeError(
            f"train_step must return a mapping of metrics, a scalar or None, got {describe(result)}"
        )
    return {} if result is None else {"loss": result}
