"""An exponential moving average of the weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from fnhooks.base import arguments, wrappers
from fnhooks.base.messages import describe
from fnhooks.base.wrappers import is_sharded
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State, named
from fnhooks.storage import weights
from fnhooks.tree.declared import factory


@factory
def ema(decay: float, *, model: str | None = None, name: str = "ema") -> Hook:
    """Keep an averaged copy of the model in `state.extras[name]`, updated whenever it is run.

    >>> hook = fh.chain(ema(0.99), fh.evaluate(lambda model: model.bias.sum(), model="ema"))
    >>> list(fh.fit(fh.State(torch.nn.Linear(1, 1)), "ab", lambda s, b: None, hook).extras)
    ['ema']
    """
    update: Any = get_ema_multi_avg_fn(arguments.number("decay", decay, 0, 1))  # type: ignore[no-untyped-call]
    arguments.text("name", name)

    def source(state: State) -> Any:
        return wrappers.bare(weights.pick(state, model))

    def open(scope: Scope) -> Iterator[Hook]:
        original, averaged = source(scope.state), scope.state.extras.get(name)
        if not isinstance(original, nn.Module):
            raise ValueError(f"ema needs one model, named with model=, got {describe(original)}")
        if any(map(is_sharded, original.parameters())):
            raise ValueError("ema needs a model that can be copied, got a sharded one")
        if name in named(scope.state.model) or not isinstance(averaged, AveragedModel | None):
            raise ValueError(f"name must not be that of another model or extra, got {name!r}")
        if averaged is None:
            averaged = AveragedModel(original).requires_grad_(False)
            averaged.n_averaged.fill_(-1)  # A checkpoint that holds the average overwrites this.
        averaged.multi_avg_fn = update
        scope.keep(name, averaged)

        def start(state: State) -> None:
            if averaged.n_averaged < 0:  # It was copied before the model's weights were loaded.
                averaged.n_averaged.zero_()
                averaged.module.load_state_dict(source(state).state_dict())

        def hook(state: State, step: int) -> tuple[State, bool]:
            averaged.update_parameters(source(state))
            return state, False

        scope.on_start(start)
        try:
            yield hook
        finally:
            averaged.multi_avg_fn = None  # A closure, which would make the state unpicklable.

    return managed(open, key=f"ema:{name}", together=True)
