"""`count`: a run's total of tokens, samples or anything else that its batches hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from toolz import isdistinct

from fnhooks.base import arguments, fingerprints, ranks
from fnhooks.base.messages import warn
from fnhooks.combinators import chain, declare
from fnhooks.current import warn_once
from fnhooks.data.feed import Group
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.tree.conditions import count_key
from fnhooks.tree.spec import factory


@factory
def count(name: str, fn: Callable[[Any], Any]) -> Hook:
    """Keep an exact total over every batch on all ranks, for triggers to take as `of=name`.

    The total is saved, and recorded as the metric `name` from 0 at the start. It is up to date
    before any hook runs, wherever this one stands in the chain, and under any trigger. Added to the
    script of a paused run, it counts from the resume on.

    Args:
        name: What is counted, such as `"tokens"`.
        fn: `fn(batch)` returns a whole number. Under `accumulate` it gets each batch of the group.

    Examples:
        >>> show = fh.tap(lambda state, step: print(step, state.metrics["letters"]))
        >>> hook = fh.chain(count("letters", len), fh.every(5, of="letters")(show))
        >>> _ = fh.fit(fh.State(), ["abc", "defg", "h", "ij"], lambda state, batch: None, hook)
        2 7
        4 10
    """
    key = count_key(arguments.text("name", name))
    arguments.function("fn", fn, "batch")

    def start(state: State) -> State:
        return state if key in state.memory else state.remember(key, (0, 0)).record({name: 0})

    def add(scope: Scope, state: State, own: Mapping[str, Any]) -> State:
        if state.batch is None:
            raise ValueError(f"count({name!r}) needs the step's batch; loop over run.batches(data)")
        if name in own:
            warn_once(key, f"count replaces the step's own metric {name!r}; rename one of them")
        batches = state.batch if isinstance(state.batch, Group) else [state.batch]
        mine = sum([arguments.whole("fn(batch)", fn(batch), minimum=0) for batch in batches])
        total = (before := state.memory[key][1]) + sum(counts := ranks.gather(mine, key))
        if len(counts) > 1 and state.step == scope.first_step + 1:
            _check_apart(name, state.batch if mine else None)
        return state.remember(key, (before, total)).record({name: total})

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("count needs every rank's batches; take it out of main_process")
        scope.on_start(start)
        scope.on_step(functools.partial(add, scope))
        yield chain()

    return declare(managed(open, key=key), stops=False)


def _check_apart(name: str, batch: Any) -> None:
    """Tensor and pipeline parallelism give several ranks one batch."""
    found = ranks.gather(fingerprints.digest(batch, torch.is_tensor), "whose batches are counted")
    if ranks.is_main() and not isdistinct(list(filter(None, found))):
        warn(
            f"several ranks have the same batch, which count({name!r}) adds once for each. Under "
            "tensor or pipeline parallelism, let fn return 0 on all but one rank of each replica"
        )
