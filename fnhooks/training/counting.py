"""`count`: a run's total of tokens, samples or anything else that its batches hold.

`state.memory` holds the totals before and after the latest step. From these two, a trigger such as
`every(1000, of="tokens")` can tell whether that step has passed a multiple of 1000.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from toolz import isdistinct

from fnhooks.combinators import chain, declare
from fnhooks.data import fingerprints
from fnhooks.data.feed import Group, feed_of
from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import leaves
from fnhooks.engine.messages import warn
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import HookSpec, factory
from fnhooks.state import Hook, State, count_key, count_start_key


@factory
def count(name: str, fn: Callable[[Any], Any]) -> Hook:
    """Keep an exact total over every batch on all ranks, for triggers to take as `of=name`.

    The total is saved, and recorded as the metric `name` from 0 at the start. It is up to date
    before any hook runs, wherever `count` stands in the chain, and under any trigger. If you add
    `count` to the script of a paused run, it counts from the resume on.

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
    arguments.text("name", name)
    arguments.function("fn", fn, "batch")
    key = count_key(name)

    def count_in(batch: Any) -> int:
        return arguments.integer("fn(batch)", fn(batch), minimum=0)

    def start(state: State) -> State:
        if key in state.memory:
            return state
        if state.step:
            state = state.remember(count_start_key(name), state.step)
        return state.remember(key, (0, 0)).record({name: 0})

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("count needs every rank's batches; take it out of main_process")
        scope.on_start(start)
        scope.on_step(functools.partial(_add_step, scope, name, count_in))
        yield chain()  # The callbacks do all the work, so that no trigger can skip a batch.

    return declare(managed(open, key=key), stops=False)


def _add_step(
    scope: Scope,
    name: str,
    count_in: Callable[[Any], int],
    state: State,
    step_metrics: Mapping[str, Any],
) -> State:
    if state.batch is None:
        raise ValueError(f"count({name!r}) needs the step's batch; loop over run.batches(data)")
    if name in step_metrics:
        raise ValueError(f"count and the step both record {name!r}; rename one of them")
    key = count_key(name)
    feed = feed_of(scope)
    rank_counts = None
    # A step of the user's may add to the batch what `fn` counts.
    if feed is not None and isinstance(feed.train_step, HookSpec):
        rank_counts = feed.totals_by_rank(key, count_in)
    if rank_counts is None:
        batches = state.batch if isinstance(state.batch, Group) else [state.batch]
        rank_counts = ranks.gather(sum(map(count_in, batches)), key)

    _, previous_total = state.memory[key]
    total = previous_total + sum(rank_counts)
    is_first_step = state.step == scope.first_step + 1
    if is_first_step and len(rank_counts) > 1:
        has_counted = rank_counts[ranks.world().rank] > 0
        _warn_if_ranks_share_a_batch(name, state.batch if has_counted else None)
    return state.remember(key, (previous_total, total)).record({name: total})


def _warn_if_ranks_share_a_batch(name: str, counted_batch: Any) -> None:
    """Tensor and pipeline parallelism give several ranks one batch, which should count once."""
    digest = fingerprints.of_batch(
        [leaf for leaf in leaves(counted_batch, 16) if torch.is_tensor(leaf)]
    )
    rank_digests = ranks.gather(digest, "whose batches are counted")
    known_digests = [rank_digest for rank_digest in rank_digests if rank_digest]
    if ranks.is_main() and not isdistinct(known_digests):
        warn(
            f"several ranks have the same batch, which count({name!r}) adds once for each. Under "
            "tensor or pipeline parallelism, let fn return 0 on all but one rank of each replica"
        )
