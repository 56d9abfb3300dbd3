"""What only a call's first step can show to be amiss."""

from __future__ import annotations

import functools
from typing import Any

from fnhooks.base.kinds import modules, named
from fnhooks.base.messages import warn
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import optimizers
from fnhooks.wrappers import optim


def join(scope: Scope) -> None:
    scope.on_start(functools.partial(_watch_optimizers, scope))


def _watch_optimizers(scope: Scope, state: State) -> None:
    """Warn of one that was built for another model, unless the first step shows that it works."""
    models = modules(state.model).values()
    if not any(parameter.requires_grad for model in models for parameter in model.parameters()):
        return
    known = optimizers.parameter_names(state)

    def check(optimizer: Any, state: State, _: object) -> None:
        held = optimizers.parameters(optimizer)
        if held and all(p.grad is None for p in held) and not optim.moments(optimizer):
            warn(
                "the optimizer holds none of the model's parameters, so nothing trains. Build it "
                "from model.parameters() after the model is copied, wrapped or sharded"
            )

    for optimizer in named(state.optimizer).values():
        if not known.keys() & set(map(id, optimizers.parameters(optimizer))):
            scope.on_step(functools.partial(check, optimizer), once=True)
