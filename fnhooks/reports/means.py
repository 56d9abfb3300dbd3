"""`mean`, which turns the noisy values of single steps into a metric that a hook can decide by."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fnhooks import metrics
from fnhooks.base import arguments, notes
from fnhooks.context import context_of
from fnhooks.current import advise_once
from fnhooks.reports.sums import Window
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.tree.spec import factory


@factory
def mean(*names: str, prefix: str = "train") -> Hook:
    """Record `train/<name>`, the mean of what the training step has given since this hook last ran.

    Put it before the hook that is to use the mean, under the same trigger. The steps and the ranks
    weigh as they do in a row of `log`, and a resume gives the same mean. If no step has given a
    value since the last time, nothing is recorded. It waits for the device whenever it runs.

    Args:
        *names: The step's metrics to average. By default, all its numbers. If the step has not
            given one yet, the `fnhooks` logger says so once, since the name may be mistyped.
        prefix: What the recorded names begin with. Give two means of one metric different ones.

    Examples:
        >>> show = fh.tap(lambda state, step: print(state.metrics))
        >>> hook = fh.every_epoch()(mean("loss"), show)
        >>> _ = fh.fit(fh.State(), [9, 1], lambda state, loss: loss, hook)
        {'loss': 1, 'train/loss': 5.0}
    """
    for name in names:
        arguments.text("each of names", name)
    prefix = arguments.text("prefix", prefix).rstrip("/")
    arguments.text("prefix", prefix)  # It is empty now if it had only slashes.

    def open(scope: Scope) -> Iterator[Hook]:
        _claim_names(scope, names, prefix)
        yield _Mean(scope, names, prefix).hook

    return managed(open, together=True)


def _claim_names(scope: Scope, names: tuple[str, ...], prefix: str) -> None:
    """Two hooks that record one name would overwrite each other's mean."""
    claimed = context_of(scope).mean_names.setdefault(prefix, [])
    for others in claimed:
        one_takes_all = not names or not others
        if one_takes_all or set(names) & set(others):
            raise ValueError(
                f"two mean hooks would record the same metric under {prefix!r}. Give one a prefix= "
                "of its own, or join their triggers with |"
            )
    claimed.append(names)


class _Mean:
    """One `mean` during one run. Its sums go into `state.memory` when a checkpoint needs them."""

    def __init__(self, scope: Scope, names: tuple[str, ...], prefix: str) -> None:
        self._scope = scope
        self._names = names
        self._prefix = prefix
        self._key = f"{notes.MEAN_PREFIX}{prefix}:{','.join(sorted(names))}"
        self._window: Window | None = None  # None until the run has started.
        scope.on_start(self._start)
        scope.on_step(self._add_step)
        scope.on_snapshot(self._store_window)
        scope.on_stop(self._store_window)

    def _start(self, state: State) -> None:
        if self._key in state.memory:
            # After a resume on another number of ranks, these hold each old rank's sums.
            former_memories = context_of(self._scope).former_memories
            self._window = Window.restore(state, self._key, former_memories)
        else:
            self._window = Window.empty(state.step)

    def _add_step(self, state: State, values: Mapping[str, Any]) -> None:
        assert self._window is not None
        self._window.add_step_values(state.step, values, self._names or None)

    def _store_window(self, state: State) -> State:
        assert self._window is not None
        return state.remember(self._key, self._window.to_memory())

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        window = self._window
        if window is None or window.start_step == state.step:
            return state, False
        means = {}
        totals_by_name = window.reduce("a mean")
        for name, totals in totals_by_name.items():
            if totals.mean is not None:
                means[f"{self._prefix}/{name}"] = totals.mean
        for name in self._names:
            if name not in totals_by_name:
                self._advise_if_never_given(name, state)
        self._window = Window.empty(state.step)
        return self._store_window(state.record(means)), False

    def _advise_if_never_given(self, name: str, state: State) -> None:
        """The name may be mistyped, or the step may give that metric only after a warm-up."""
        step_metrics = context_of(self._scope).step_metrics
        if f"{self._prefix}/{name}" in state.metrics or metrics.is_of_skipped_step(step_metrics):
            return
        advise_once(
            ("mean", name),
            f"mean has had no value of {name!r} by step {state.step}, and records nothing until "
            "the training step returns or emits such a number. The last step gave "
            f"{sorted(metrics.flattened(step_metrics))}",
        )
