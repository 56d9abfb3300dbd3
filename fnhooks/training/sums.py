"""Running sums of the metrics over a window of steps, such as those between two log rows.

Reading a tensor waits for its device, so the sums stay on the device until they are reduced. They
can be put in `state.memory`, so that a resume in the middle of a window gives the same means.

Here a window sees two steps, goes through a checkpoint, and sees a third:

    >>> window = Window.empty(step=0)
    >>> window.add_step(State(step=1), {"loss": 4.0, "tokens": 10})
    >>> window.add_step(State(step=2), {"loss": 2.0, "tokens": 30})
    >>> saved = State(step=2).remember("key", window.to_memory())
    >>> saved.memory["key"]["sums"]["loss"]  # The weighted sum, and the weight.
    (6.0, 2)
    >>> window = Window.restore(saved, "key")
    >>> window.add_step(State(step=3), {"loss": 3.0, "tokens": 20})
    >>> totals = window.reduce("an example")  # All ranks must call this.
    >>> totals["loss"].mean, totals["tokens"].total
    (3.0, 60)

The stored form of a window is a dict, whose keys never change:

    "step"      the step after which the window begins
    "sums"      for each metric of the training step, (weighted sum, weight)
    "totals"    for those of them that came with weights, the plain total
    "recorded"  for each metric that a hook has recorded, (sum, count, step of the last value)
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from toolz import merge_with

from fnhooks.engine import arguments, notes, ranks
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.scope import Scope, advise_once, managed, shared
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State
from fnhooks.training import metrics
from fnhooks.training.emitting import Steps
from fnhooks.training.metrics import MetricValue

_MAX_PENDING_TENSORS = 256


class Totals(NamedTuple):
    """What one metric adds up to. These may be tensors, until `reduce_over_ranks` reads them."""

    weighted_sum: Any
    weight: Any
    # The sum over all batches. It differs from `weighted_sum` where a step's value is a mean over
    # several batches, as with gradient accumulation.
    total: Any

    @property
    def mean(self) -> Any:
        """The weighted mean, or None if no value has counted, as when every step was skipped."""
        if not self.weight:
            return None
        return self.weighted_sum / self.weight


class Window:
    """One rank's sums of every scalar metric since `start_step`.

    Every metric is summed, whatever its owner will do with it, since the user may ask for another
    reduction after a resume.
    """

    def __init__(self, start_step: int, counted_step: int) -> None:
        self.start_step = start_step  # The window holds the steps after this one.
        self.sums: dict[str, MetricSums] = {}
        self.non_scalar_outputs: set[str] = set()  # What the training step returns besides numbers.
        # For a metric with no sums yet, values that were recorded up to this step are left out.
        self._counted_step = counted_step

    @staticmethod
    def empty(step: int) -> Window:
        """A window that begins after `step`."""
        return Window(start_step=step, counted_step=step)

    @staticmethod
    def restore(
        state: State, key: str, former_memories: Sequence[Mapping[str, Any]] = ()
    ) -> Window:
        """The window that is stored in `state.memory[key]`.

        After a change in the number of ranks, pass the `state.memory` of each rank that there was.
        Rank 0 then takes over all their sums and the others start empty, so that each counts once.
        """
        stored: Any = state.memory[key]
        if former_memories:
            inherited = []
            if ranks.is_main():
                inherited = [memory[key] for memory in former_memories if key in memory]
            stored = _join_stored(stored["step"], inherited)
        return Window._from_stored(stored, state.step)

    @staticmethod
    def _from_stored(stored: Mapping[str, Any], current_step: int) -> Window:
        start_step = stored["step"]
        # Earlier releases did not sum what hooks record, so those sums can only begin now.
        counted_step = max(start_step, 0) if "recorded" in stored else current_step
        window = Window(start_step, counted_step)
        totals = stored.get("totals", {})
        for name, sums in stored["sums"].items():
            window.sums[name] = MetricSums(
                sums[0], sums[1], totals.get(name), last_step=current_step
            )
        for name, (total, count, step) in stored.get("recorded", {}).items():
            window.sums[name] = MetricSums(total, count, last_step=step, from_hook=True)
        return window

    def to_memory(self) -> dict[str, Any]:
        """The stored form, for `state.remember`. Call `add_recorded` first."""
        stored: dict[str, Any] = {"step": self.start_step, "sums": {}, "totals": {}, "recorded": {}}
        for name, sums in self.sums.items():
            weighted_sum, weight, total = sums.totals()
            if sums.from_hook:
                stored["recorded"][name] = (weighted_sum, weight, sums.last_step)
            else:
                stored["sums"][name] = (weighted_sum, weight)
                if sums.has_separate_total:
                    stored["totals"][name] = total
        return stored

    def add_step(self, state: State, values: Mapping[str, Any]) -> None:
        """Add a training step's values, and what hooks have recorded since the step before."""
        self.add_step_values(state.step, values)
        self.add_recorded(state)

    def add_step_values(self, step: int, values: Mapping[str, Any]) -> None:
        """Add a training step's values. Nested ones count as `outer/inner`."""
        weights = values.weights if isinstance(values, metrics.WeightedMetrics) else None
        for name, value in metrics.flattened(values).items():
            if not is_scalar(value):
                self.non_scalar_outputs.add(name)
                continue
            if name not in self.sums:
                self.sums[name] = MetricSums()
            sums = self.sums[name]
            if weights is None:
                sums.add(value)
            else:
                weight, total = weights.contribution(name, value)
                sums.add_weighted(value, weight, total)
            sums.last_step = step
            sums.from_hook = False

    def add_recorded(self, state: State) -> None:
        """Add the scalars in `state.metrics` that are not counted yet. No step counts twice."""
        for name, step in state.recorded_at.items():
            if self._is_counted(name, step):
                continue
            for column, value in metrics.flattened({name: state.metrics.get(name)}).items():
                if self._is_counted(column, step) or not is_scalar(value):
                    continue
                if column not in self.sums:
                    self.sums[column] = MetricSums(from_hook=True)
                self.sums[column].add(value)
                self.sums[column].last_step = step

    def _is_counted(self, name: str, step: int) -> bool:
        sums = self.sums.get(name)
        return step <= (self._counted_step if sums is None else sums.last_step)

    def reduce(self, topic: str) -> dict[str, Totals]:
        """Each metric's totals over all ranks. All ranks must call it, with the same `topic`."""
        local = {name: sums.totals() for name, sums in self.sums.items()}
        return reduce_over_ranks(local, topic)


def reduce_over_ranks(local: Mapping[str, Any], topic: str) -> dict[str, Any]:
    """Add up each metric's `Totals` over the ranks, with one read of the device and one gather.

    Other values, such as text, may come along. Of such a metric the result is the value of the
    lowest rank that has one.
    """
    by_rank = ranks.gather(_to_host(local), topic)
    reduced: dict[str, Any] = merge_with(_reduce_metric, by_rank)
    return reduced


def _reduce_metric(values: list[Any]) -> Any:
    totals = [value for value in values if isinstance(value, Totals)]
    if not totals:
        return values[0]
    return Totals(
        weighted_sum=sum(part.weighted_sum for part in totals),
        weight=sum(part.weight for part in totals),
        total=sum(part.total for part in totals),
    )


def _to_host(values: Mapping[str, Any]) -> dict[str, Any]:
    """`metrics.to_host`, which also reads the numbers inside each `Totals`."""
    flat: dict[tuple[str, str], Any] = {}
    for name, value in values.items():
        if isinstance(value, Totals):
            for field, number in value._asdict().items():
                flat[name, field] = number
        else:
            flat[name, "value"] = value
    flat = metrics.to_host(flat)

    on_host: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Totals):
            on_host[name] = Totals(*(flat[name, field] for field in Totals._fields))
        else:
            on_host[name] = flat[name, "value"]
    return on_host


def _join_stored(start_step: int, windows: list[Mapping[str, Any]]) -> dict[str, Any]:
    """The stored form of one window that holds the sums of all these stored windows."""
    return {
        "step": start_step,
        "sums": merge_with(_join_entries, [stored.get("sums", {}) for stored in windows]),
        "totals": merge_with(sum, [_stored_totals(stored) for stored in windows]),
        "recorded": merge_with(_join_entries, [stored.get("recorded", {}) for stored in windows]),
    }


def _stored_totals(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Each metric's plain total, which is stored only where it differs from the weighted sum."""
    weighted_sums = {name: sums[0] for name, sums in stored.get("sums", {}).items()}
    return weighted_sums | dict(stored.get("totals", {}))


def _join_entries(entries: list[Sequence[Any]]) -> tuple[Any, ...]:
    """Add up the sums and the weights. A step that follows them is taken from the first entry."""
    weighted_sum = sum(entry[0] for entry in entries)
    weight = sum(entry[1] for entry in entries)
    return (weighted_sum, weight, *entries[0][2:])


class MetricSums:
    """The running sums of one metric on one rank."""

    def __init__(
        self,
        weighted_sum: Any = 0,
        weight: Any = 0,
        total: Any = None,
        *,
        last_step: int = 0,
        from_hook: bool = False,
    ) -> None:
        self._weighted_sum = _RunningSum(weighted_sum)
        self._weight = _RunningSum(weight)
        # Until a value comes with a weight, the total equals the weighted sum and is not kept.
        self._total = None if total is None else _RunningSum(total)
        self.last_step = last_step  # The step of the latest value.
        self.from_hook = from_hook  # False once the training step has given a value.

    @property
    def has_separate_total(self) -> bool:
        return self._total is not None

    def add(self, value: Any) -> None:
        """Add a value that counts once."""
        if self._total is not None:
            self._total.add(value)
        self._weighted_sum.add(value)
        self._weight.add(1)

    def add_weighted(self, value: Any, weight: Any, total: Any) -> None:
        """Add a value that has this `weight` in the mean, and adds `total` to the plain sum."""
        if self._total is None:
            self._total = _RunningSum(self._weighted_sum.value())
        self._total.add(total)
        self._weighted_sum.add(_times_weight(value, weight))
        self._weight.add(weight)

    def totals(self) -> Totals:
        weighted_sum = self._weighted_sum.value()
        weight = self._weight.value()
        total = weighted_sum if self._total is None else self._total.value()
        return Totals(weighted_sum, weight, total)


def _times_weight(value: Any, weight: Any) -> Any:
    """`value * weight`, except that a weight of zero also cancels NaN and infinity."""
    if isinstance(weight, torch.Tensor):
        return torch.where(weight.bool(), metrics.as_double(value) * weight, 0)
    if weight == 0:
        return weight
    if weight == 1:
        return value
    return metrics.as_double(value) * weight


class _RunningSum:
    """A sum in double precision. Tensors are collected, and added on their device many at once."""

    def __init__(self, start: Any) -> None:
        self._sum = start
        self._pending: list[torch.Tensor] = []

    def add(self, value: Any) -> None:
        # Never `+=`, which would change in place a tensor that a saved state holds too.
        if type(value) in (float, int) and not self._pending:
            self._sum = self._sum + value
        elif isinstance(value, torch.Tensor):
            self._pending.append(value)
            if len(self._pending) >= _MAX_PENDING_TENSORS:
                self._add_pending()
        else:
            self._sum = self.value() + arguments.as_scalar(value)

    def value(self) -> Any:
        if self._pending:
            self._add_pending()
        return self._sum

    def _add_pending(self) -> None:
        tensors = self._pending
        self._pending = []
        kinds = {(tensor.dtype, tensor.shape, tensor.device) for tensor in tensors}
        if len(kinds) > 1:  # They cannot be stacked as they are.
            device = tensors[-1].device
            tensors = [metrics.as_double(tensor).to(device) for tensor in tensors]
        values = metrics.as_double(torch.stack(tensors), (-1,))
        values[0] += self._sum
        if values.is_cpu:
            # `cumsum` adds in order, so the bits do not depend on when a checkpoint asked.
            self._sum = values.cumsum(0)[-1].clone()
        else:
            self._sum = values.sum()


class FormerRanks:
    """After a change in the number of ranks, the `state.memory` of each rank that there was."""

    def __init__(self) -> None:
        self.memories: list[Mapping[str, Any]] = []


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


def last_step_was_skipped() -> bool:
    """Whether `backprop` has skipped the latest step, and left its bad values out of the state."""
    return metrics.is_of_skipped_step(shared(Steps).latest)


def read_metric(state: State, name: str) -> MetricValue:
    """A metric's latest value over all ranks, or NaN if every step so far has been skipped."""
    try:
        return metrics.read(state, name)
    except metrics.MissingMetric:
        if last_step_was_skipped():
            return MetricValue(math.nan, step=-1)
        raise
