"""`mean`, which turns the noisy values of single steps into a metric that a hook can decide by."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fnhooks.engine import arguments, notes
from fnhooks.engine.scope import Scope, advise_once, managed
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State
from fnhooks.training import metrics
from fnhooks.training.emitting import Steps
from fnhooks.training.sums import FormerRanks, Window


@factory
def mean(*names: str, prefix: str = "train") -> Hook:
    """Record `train/<name>`, the mean of what the training step has given since this hook last ran.

    Put it before the hook that is to use the mean, under the same trigger. The steps and the ranks
    weigh as they do in a row of `log`, and a resume gives the same mean. If no step has given a
    value since the last time, nothing is recorded. It waits for the device whenever it runs.

    You may change its names or its prefix before a resume. If you add it to a run, or put it back
    after a stage without it, its first mean is of the steps since then.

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
        open_mean = _Mean(scope, names, prefix)
        try:
            yield open_mean.hook
        finally:  # After an error too, since the user may go on from `run.state`.
            scope.state = open_mean.store_window(scope.state)

    return managed(open, together=True)  # All ranks must run it, since it sums over them.


def _claim_names(scope: Scope, names: tuple[str, ...], prefix: str) -> None:
    """Two hooks that record one name would overwrite each other's mean."""
    claimed = scope.shared(_Means).names.setdefault(prefix, [])
    for others in claimed:
        one_takes_all = not names or not others
        if one_takes_all or set(names) & set(others):
            raise ValueError(
                f"two mean hooks would record the same metric under {prefix!r}. Give one a prefix= "
                "of its own, or join their triggers with |"
            )
    claimed.append(names)


def _memory_key(prefix: str, names: tuple[str, ...]) -> str:
    return f"{notes.MEAN_PREFIX}{prefix}:{','.join(sorted(names))}"


class _Mean:
    """One `mean` during one run.

    It sums all the step's metrics, since its names may be other ones after a resume. The sums go
    into `state.memory` for a checkpoint, and when the run closes.
    """

    def __init__(self, scope: Scope, names: tuple[str, ...], prefix: str) -> None:
        self._scope = scope
        self._names = names
        self._prefix = prefix
        self._key = _memory_key(prefix, names)
        self._window: Window | None = None  # None until the run has started.
        self._last_step = 0  # The window holds the steps up to this one.
        scope.on_start(self._start)
        scope.on_step(self._add_step)
        scope.on_snapshot(self.store_window)

    def _start(self, state: State) -> None:
        self._last_step = state.step
        stored_key = self._find_stored_key(state)
        if stored_key is None:
            self._window = Window.empty(state.step)
            return
        # After a resume on another number of ranks, these hold each old rank's sums.
        former_memories = self._scope.shared(FormerRanks).memories
        self._window = Window.restore(state, stored_key, former_memories)

    def _find_stored_key(self, state: State) -> str | None:
        """The key of the window to go on with, also if the names, and so the key, have changed."""
        up_to_date = []  # Any other window has missed steps, as in a stage that had no `mean`.
        for key, stored in state.memory.items():
            is_window = key.startswith(notes.MEAN_PREFIX) and isinstance(stored, Mapping)
            if is_window and stored.get("last_step") == state.step:
                up_to_date.append(key)
        if self._key in up_to_date:
            return self._key
        open_keys = self._open_keys()
        orphans = [key for key in up_to_date if key not in open_keys]
        return max(orphans, key=lambda key: self._likeness(state.memory[key]), default=None)

    def _open_keys(self) -> set[str]:
        """The memory keys of all the means of this run."""
        keys: set[str] = set()
        for prefix, all_names in self._scope.shared(_Means).names.items():
            keys.update(_memory_key(prefix, names) for names in all_names)
        return keys

    def _likeness(self, stored: Mapping[str, Any]) -> tuple[bool, int]:
        common_names = set(stored["names"]) & set(self._names)
        return stored["prefix"] == self._prefix, len(common_names)

    def _add_step(self, state: State, values: Mapping[str, Any]) -> None:
        assert self._window is not None
        self._last_step = state.step
        self._window.add_step_values(state.step, values)

    def store_window(self, state: State) -> State:
        if self._window is None:
            return state
        # `_add_step` has missed this step if an earlier hook's callback has raised at it.
        if self._last_step == state.step - 1:
            self._add_step(state, self._scope.shared(Steps).latest)
        stored = self._window.to_memory()
        stored.update(last_step=self._last_step, prefix=self._prefix, names=self._names)
        return state.remember(self._key, stored)

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        window = self._window
        if window is None or window.start_step == state.step:
            return state, False
        means = {}
        totals_by_name = window.reduce("a mean")
        for name in self._names or totals_by_name:
            totals = totals_by_name.get(name)
            if totals is None:
                self._advise_if_never_given(name, state)
            elif totals.mean is not None:
                means[f"{self._prefix}/{name}"] = totals.mean
        self._window = Window.empty(state.step)
        return state.record(means), False

    def _advise_if_never_given(self, name: str, state: State) -> None:
        """The name may be mistyped, or the step may give that metric only after a warm-up."""
        step_metrics = self._scope.shared(Steps).latest
        if f"{self._prefix}/{name}" in state.metrics or metrics.is_of_skipped_step(step_metrics):
            return
        advise_once(
            ("mean", name),
            f"mean has had no value of {name!r} by step {state.step}, and records nothing until "
            "the training step returns or emits such a number. The last step gave "
            f"{sorted(metrics.flattened(step_metrics))}",
        )


class _Means:
    """The names that each `mean` of a run records, by its prefix."""

    def __init__(self) -> None:
        self.names: dict[str, list[tuple[str, ...]]] = {}
