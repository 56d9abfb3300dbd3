"""What only a call's first step can show to be amiss."""

from __future__ import annotations

import functools
from typing import Any

from fnhooks.base import ranks, wrappers
from fnhooks.base.messages import warn
from fnhooks.current import shared
from fnhooks.run.runtime import Runtime
from fnhooks.state import State, modules, named
from fnhooks.storage import optimizers
from fnhooks.verdicts import Verdict


def watch_optimizers(run: Runtime) -> None:
    """Warn of one that was built for another model, unless the first step shows that it works."""
    models = modules(run.state.model).values()
    if not any(parameter.requires_grad for model in models for parameter in model.parameters()):
        return
    known = optimizers.parameter_names(run.state)

    def check(optimizer: Any, state: State, _: object) -> None:
        held = optimizers.parameters(optimizer)
        if held and all(p.grad is None for p in held) and not wrappers.moments(optimizer):
            warn(
                "the optimizer holds none of the model's parameters, so nothing trains. Build it "
                "from model.parameters() after the model is copied, wrapped or sharded"
            )

    for optimizer in named(run.state.optimizer).values():
        if not known.keys() & set(map(id, optimizers.parameters(optimizer))):
            run.on_step(functools.partial(check, optimizer), once=True)


def watch_first_sum(run: Runtime) -> None:
    if run.first_step and ranks.world().size > 2:
        run.on_step(_check_first_step, once=True)


def _check_first_step(state: State, metrics: object) -> None:
    if any(map(wrappers.passes_to_regroup, named(state.model).values())):
        shared(Verdict).suspect(
            "on three or more ranks, a new DDP sums its first gradients in another order, which "
            "changes the last bits. backprop() makes up for that"
        )
