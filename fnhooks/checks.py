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
    own = [p for model in modules(state.model).values() for p in model.parameters()]
    if not any(parameter.requires_grad for parameter in own):
        return scope.on_step(_check_frozen, once=True) if own else None
    known = {
        *map(id, own),
        *(id(p) for one in modules(state.extras).values() for p in one.parameters()),
    }

    def check(optimizer: Any, state: State, _: object) -> None:
        held = optimizers.parameters(optimizer)
        if held and all(p.grad is None for p in held) and not optim.moments(optimizer):
            warn(
                "the optimizer holds none of the model's parameters, so nothing trains. Build it "
                "from model.parameters() after the model is copied, wrapped or sharded"
            )

    for optimizer in named(state.optimizer).values():
        if not known & set(map(id, optimizers.parameters(optimizer))):
            scope.on_step(functools.partial(check, optimizer), once=True)


def _check_frozen(state: State, _: object) -> None:
    held = [p for one in named(state.optimizer).values() for p in optimizers.parameters(one)]
    if held and not any(p.requires_grad or p.grad is not None for p in held):
        warn("no parameter requires a gradient, so nothing trains; call requires_grad_() on some")
