"""Running sums of metrics: for the rows of `log`, for `mean`, and for hooks that judge a metric.

`Sums` holds weighted sums by name. Reading a tensor waits for its device, so they stay there until
`reduce_over_ranks` reads them all at once.

A `Window` is the `Sums` of some steps, such as those between two log rows. It can be put in
`state.memory`, so that a resume in its middle gives the same means. Here one sees two steps, goes
through a checkpoint, and sees a third:

    >>> window = Window(start_step=0)
    >>> window.add_step(1, {"loss": 4.0, "tokens": 10})
    >>> window.add_step(2, {"loss": 2.0, "tokens": 30})
    >>> saved = State(step=2).remember("key", window.to_memory())
    >>> saved.memory["key"]["sums"]["loss"]  # The weighted sum, and the weight.
    (6.0, 2)
    >>> window = Window.restore(saved, "key")
    >>> window.add_step(3, {"loss": 3.0, "tokens": 20})
    >>> totals = reduce_over_ranks(window.sums.totals(), "an example")  # All ranks must call this.
    >>> totals["loss"].mean, totals["tokens"].total
    (3.0, 60)

The stored form of a window is a dict, whose keys never change:

    "step"      the step after which the window begins
    "sums"      for each metric of the training step, (weighted sum, weight)
    "totals"    for those of them whose plain total is not their weighted sum, that total
    "recorded"  for each metric that a hook has recorded, (sum, count, step of the last value)
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from toolz import concat, groupby, merge_with

from fnhooks.engine import arguments, notes, ranks
from fnhooks.engine.frozen import Stacked
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.scope import Scope, managed, shared
from fnhooks.engine.spec import HookSpec, factory, spec_of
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


class Sums:
    """Weighted sums of scalars by name, in double precision. Only `means` reads a device."""

    def __init__(self, start: Mapping[str, Totals] | None = None) -> None:
        self._weighted_sums = _Column()
        self._weights = _Column()
        self._totals = _Column()  # Only of the names for which it is not the weighted sum.
        # The vectors that are not in the columns yet, by their names. No name is in two keys.
        self._vectors: dict[tuple[str, ...], list[torch.Tensor]] = {}
        self._in_vectors: set[str] = set()
        for name, (weighted_sum, weight, total) in (start or {}).items():
            self._weighted_sums.sums[name] = weighted_sum
            self._weights.sums[name] = weight
            if total is not weighted_sum:
                self._totals.sums[name] = total

    def add(self, name: str, value: Any, weight: Any = 1, total: Any = None) -> None:
        """Give `value` this `weight` in the mean. The plain sum gets `total`, or else the value."""
        if name in self._in_vectors:
            self._settle_vectors()
        if total is None:
            total = value
        weighted = _times_weight(value, weight)
        if total is not weighted and name not in self._totals.sums:
            self._totals.sums[name] = self._weighted_sums.get(name)
        if name in self._totals.sums:
            self._totals.add(name, total)
        self._weighted_sums.add(name, weighted)
        self._weights.add(name, weight)

    def add_vector(self, names: tuple[str, ...], vector: torch.Tensor) -> bool:
        """`add` each element with the weight 1, unless one has a total. Returns whether it did."""
        if names not in self._vectors:
            if not self._totals.sums.keys().isdisjoint(names):
                return False
            if not self._in_vectors.isdisjoint(names):
                self._settle_vectors()
            self._vectors[names] = []
            self._in_vectors.update(names)
        vectors = self._vectors[names]
        vectors.append(vector)
        if len(vectors) >= _MAX_PENDING_TENSORS:
            self._settle_vectors()
        return True

    def _settle_vectors(self) -> None:
        for names, vectors in self._vectors.items():
            matrix = metrics.as_double(torch.stack(vectors, dim=1), (len(names), -1))
            self._weighted_sums.add_rows(names, matrix)
            for name in names:
                self._weights.add(name, len(vectors))
        self._vectors = {}
        self._in_vectors = set()

    def totals(self) -> dict[str, Totals]:
        self._settle_vectors()
        weights = self._weights.settled()
        totals = self._totals.settled()
        return {
            name: Totals(weighted_sum, weights[name], totals.get(name, weighted_sum))
            for name, weighted_sum in self._weighted_sums.settled().items()
        }

    def means(self, topic: str) -> dict[str, Any]:
        """The means over all ranks, which must call it together. It reads the device."""
        reduced = reduce_over_ranks(self.totals(), topic)
        return {name: totals.mean for name, totals in reduced.items() if totals.weight}


def _times_weight(value: Any, weight: Any) -> Any:
    """`value * weight`, except that a weight of zero also cancels NaN and infinity."""
    if type(weight) is int and weight == 1:
        return value
    weighted = metrics.as_double(value) * weight
    if isinstance(weight, torch.Tensor):
        return torch.where(weight.bool(), weighted, 0)
    return weighted if weight else 0


class _Column:
    """One of the fields of `Totals`, for all names.

    A tensor is only held when it comes. Those of all names are later added up as one matrix, with a
    row for each name, so the work on the device does not grow with the number of metrics.
    """

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}
        self._pending: dict[str, list[torch.Tensor]] = {}

    def add(self, name: str, value: Any) -> None:
        if type(value) is int or not isinstance(value, torch.Tensor):
            # Never `+=`, which would change in place a tensor that a saved state holds too.
            self.sums[name] = self.get(name) + metrics.as_double(value)
        elif name not in self._pending:
            self._pending[name] = [value]
            self.sums.setdefault(name, 0)
        else:
            self._pending[name].append(value)
            if len(self._pending[name]) >= _MAX_PENDING_TENSORS:
                self.settled()

    def get(self, name: str) -> Any:
        sums = self.settled() if name in self._pending else self.sums
        return sums.get(name, 0)

    def settled(self) -> dict[str, Any]:
        """The sums, with the pending tensors added."""
        pending = self._pending
        self._pending = {}
        names_by_length = groupby(
            lambda name: (len(pending[name]), pending[name][-1].device), pending
        )
        for (length, device), names in names_by_length.items():
            tensors = [tensor for name in names for tensor in pending[name]]
            self.add_rows(names, metrics.stacked(tensors, device).view(-1, length))
        return self.sums

    def add_rows(self, names: Sequence[str], matrix: torch.Tensor) -> None:
        """Add each row to the sum of its name. The matrix is used up."""
        sums = self.settled()
        for row, name in enumerate(names):
            if name in sums and (torch.is_tensor(sums[name]) or sums[name] != 0):
                matrix[row, 0] += sums[name]
        # `cumsum` adds in order, so on the CPU the bits do not depend on when we settle.
        vector = matrix.cumsum(1)[:, -1] if matrix.is_cpu else matrix.sum(1)
        sums.update(zip(names, vector.unbind(), strict=True))


def reduce_over_ranks(local: Mapping[str, Any], topic: str) -> dict[str, Any]:
    """Add up each metric's `Totals` over the ranks, with one read of the device and one gather.

    Other values, such as text, may come along. Of such a metric the result is the value of the
    lowest rank that has one.
    """
    return dict(merge_with(_add_totals, ranks.gather(on_host(local), topic)))


def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    """`metrics.to_host`, which also reads the numbers inside each `Totals`."""
    parts = concat(value if isinstance(value, Totals) else [value] for value in values.values())
    read = iter(metrics.to_host(dict(enumerate(parts))).values())
    return {
        name: Totals(next(read), next(read), next(read))
        if isinstance(value, Totals)
        else next(read)
        for name, value in values.items()
    }


def _add_totals(values: list[Any]) -> Any:
    totals = [value for value in values if isinstance(value, Totals)]
    if not totals or len(values) == 1:
        return values[0]
    return Totals(*map(sum, zip(*totals, strict=True)))


class Window:
    """One rank's sums of every scalar metric since `start_step`.

    Every metric is summed, whatever its owner will do with it, since the user may ask for another
    reduction after a resume.
    """

    def __init__(self, start_step: int) -> None:
        self.start_step = start_step  # The window holds the steps after this one.
        self.sums = Sums()
        self.from_step: set[str] = set()  # The metrics that the training step has given.
        self.non_scalar_outputs: set[str] = set()  # What it returns besides numbers.
        self._last_steps: dict[str, int] = {}  # The step of each metric's latest value.
        # For a metric with no sums yet, values that were recorded up to this step are left out.
        self._counted_step = max(start_step, 0)

    @staticmethod
    def restore(state: State, key: str) -> Window:
        """The window that is stored in `state.memory[key]`.

        After a change in the number of ranks, rank 0 takes over the sums of all the ranks that
        there were, and the others start empty, so that each counts once.
        """
        own: Any = state.memory[key]
        window = Window(own["step"])
        if "recorded" not in own:  # It has not summed that, and can only begin now.
            window._counted_step = state.step
        inherited = [own]
        if former_memories := shared(FormerRanks).memories:
            memories = former_memories if ranks.is_main() else []
            inherited = [memory[key] for memory in memories if key in memory]
        by_rank = [window._take_over(stored, state.step) for stored in inherited]
        window.sums = Sums(merge_with(_add_totals, by_rank))
        return window

    def _take_over(self, stored: Mapping[str, Any], current_step: int) -> dict[str, Totals]:
        """Note what a stored window has counted, and return its sums."""
        totals = {}
        for name, (weighted_sum, weight, *_) in stored["sums"].items():
            total = stored.get("totals", {}).get(name, weighted_sum)
            totals[name] = Totals(weighted_sum, weight, total)
            self._last_steps[name] = current_step
            self.from_step.add(name)
        for name, (total, count, step) in stored.get("recorded", {}).items():
            totals[name] = Totals(total, count, total)
            self._last_steps.setdefault(name, step)
        return totals

    def to_memory(self) -> dict[str, Any]:
        """The stored form, for `state.remember`. Call `add_recorded` first."""
        stored: dict[str, Any] = {"step": self.start_step, "sums": {}, "totals": {}, "recorded": {}}
        for name, (weighted_sum, weight, total) in self.sums.totals().items():
            if name not in self.from_step:
                stored["recorded"][name] = (weighted_sum, weight, self._last_steps[name])
                continue
            stored["sums"][name] = (weighted_sum, weight)
            if total is not weighted_sum:
                stored["totals"][name] = total
        return stored

    def add_step(self, step: int, values: Mapping[str, Any], only: str | None = None) -> None:
        """Add a training step's values, or `only` one. Nested ones count as `outer/inner`."""
        weights = values if isinstance(values, metrics.WeightedMetrics) else None
        if only is None and isinstance(values, Stacked):
            values = self._add_vectors(step, values, weights)
        for name, value in metrics.flattened(values).items():
            if only not in (None, name):
                continue
            if not is_scalar(value):
                self.non_scalar_outputs.add(name)
                continue
            if weights is None:
                self.sums.add(name, value)
            else:
                self.sums.add(name, value, *weights.contribution(name, value))
            self._last_steps[name] = step
            self.from_step.add(name)

    def _add_vectors(
        self, step: int, values: Stacked, weights: metrics.WeightedMetrics | None
    ) -> dict[str, Any]:
        """Add whole vectors of the values that count once. Returns the other values."""
        added: dict[str, int] = {}
        for names, vector in values.vectors.items():
            count_once = weights is None or weights.count_once(names)
            if count_once and not vector.is_complex() and self.sums.add_vector(names, vector):
                added |= dict.fromkeys(names, step)
        self._last_steps |= added
        self.from_step.update(added)
        return {name: value for name, value in values.items() if name not in added}

    def add_recorded(self, state: State) -> None:
        """Add the scalars in `state.metrics` that are not counted yet. No step counts twice."""
        for name, step in state.recorded_at.items():
            if step <= self._last_steps.get(name, self._counted_step):
                continue
            for column, value in metrics.flattened({name: state.metrics.get(name)}).items():
                if is_scalar(value) and step > self._last_steps.get(column, self._counted_step):
                    self.sums.add(column, value)
                    self._last_steps[column] = step


class FormerRanks:
    """After a change in the number of ranks, the `state.memory` of each rank that there was."""

    def __init__(self) -> None:
        self.memories: list[Mapping[str, Any]] = []


@factory
def mean(*names: str, prefix: str = "train") -> Hook:
    """Record `train/<name>`, the mean of what the training step has given since this hook last ran.

    Put it before a hook of yours that is to use the mean, under the same trigger. The steps and the
    ranks weigh as they do in a row of `log`, and a resume gives the same mean. If no step has given
    a value since the last time, nothing is recorded. It waits for the device whenever it runs.

    You may change its names or its prefix before a resume. If you add it to a run, or put it back
    after a stage without it, its first mean is of the steps since then.

    Args:
        *names: The step's metrics to average. By default, all its numbers.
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
        yield _Mean(scope, names, prefix).hook

    return managed(open, together=True)  # All ranks must run it, since it sums over them.


class _StepMeans:
    """The means of the step's metrics since they were last taken, for one hook during one run.

    The sums go into `state.memory` for a checkpoint, and when the run closes.
    """

    def __init__(self, scope: Scope, key: str, only: str | None = None) -> None:
        self._scope = scope
        self._key = key
        self._only = only
        self._window = Window(0)
        self._last_step: int | None = None  # The window holds the steps up to this one.
        self._extra: dict[str, Any] = {}  # It is stored with the window.
        scope.on_start(self._start)
        scope.on_step(self._add_step)
        scope.on_snapshot(self._store)
        scope.close_last(self._stored_at_close())

    def _start(self, state: State) -> None:
        self._last_step = state.step
        key = self._find_stored_key(state)
        self._window = Window.restore(state, key) if key else Window(state.step)

    def _find_stored_key(self, state: State) -> str | None:
        """A window of another step has missed some, as in a stage that did not have this hook."""
        stored = state.memory.get(self._key, {})
        return self._key if stored.get("last_step") == state.step else None

    def _add_step(self, state: State, values: Mapping[str, Any]) -> None:
        self._last_step = state.step
        may_hold_it = self._only is None or self._only.startswith(tuple(values))
        if may_hold_it:  # An evaluation's metric costs a step nothing.
            self._window.add_step(state.step, values, self._only)

    def _store(self, state: State) -> State:
        # `_add_step` has missed this step if an earlier hook's callback has raised at it.
        if self._last_step == state.step - 1:
            self._add_step(state, self._scope.shared(Steps).latest)
        has_content = self._window.from_step or self._extra
        if self._last_step is None or not has_content:
            return state
        stored = self._window.to_memory() | self._extra
        return state.remember(self._key, stored | {"last_step": self._last_step})

    @contextlib.contextmanager
    def _stored_at_close(self) -> Iterator[None]:
        try:
            yield
        finally:  # After an error too, since the user may go on from `run.state`.
            self._scope.state = self._store(self._scope.state)

    def _take(self, state: State) -> dict[str, float]:
        """The means over all ranks, which must call it together. A new window begins."""
        means = self._window.sums.means("a mean")
        self._window = Window(state.step)
        return means


class _Mean(_StepMeans):
    """One `mean`. It sums all the step's metrics, since a resume may ask for other names."""

    def __init__(self, scope: Scope, names: tuple[str, ...], prefix: str) -> None:
        super().__init__(scope, f"{notes.MEAN_PREFIX}{prefix}:{','.join(sorted(names))}")
        self._names = set(names)
        self._prefix = prefix
        self._extra = {"prefix": prefix, "names": names}
        self._open_means = scope.shared(_Means)
        for other in self._open_means.values():
            have_common_name = not names or not other._names or self._names & other._names
            if other._prefix == prefix and have_common_name:
                raise ValueError(
                    f"two mean hooks would record the same metric under {prefix!r}. Give one a "
                    "prefix= of its own, or join their triggers with |"
                )
        self._open_means[self._key] = self

    def _find_stored_key(self, state: State) -> str | None:
        """The key of the window to go on with, also if the names, and so the key, have changed."""
        if key := super()._find_stored_key(state):
            return key
        likeness = {}
        for key, stored in state.memory.items():
            is_window = key.startswith(notes.MEAN_PREFIX) and isinstance(stored, Mapping)
            is_orphan = is_window and key not in self._open_means
            if is_orphan and "names" in stored and stored.get("last_step") == state.step:
                common_names = self._names.intersection(stored["names"])
                likeness[key] = (stored["prefix"] == self._prefix, len(common_names))
        return max(likeness, key=likeness.__getitem__, default=None)

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        means = {}
        for name, value in self._take(state).items():
            if not self._names or name in self._names:
                means[f"{self._prefix}/{name}"] = value
        return state.record(means), False


class _Means(dict[str, _Mean]):
    """The means of a run, by their keys in `state.memory`."""


# Reading the metric by which a hook decides: to keep a model, to stop, or to reduce the rate.


def last_step_was_skipped() -> bool:
    """Whether `backprop` has skipped the latest step, and left its bad values out of the state."""
    latest = shared(Steps).latest  # A user's own metric `skipped` does not say so.
    return isinstance(latest, metrics.WeightedMetrics) and latest.skipped


def checked_loss(state: State, name: str) -> float | None:
    """The metric's mean over the ranks, if it is the loss that `skip_nonfinite` has just read."""
    latest = shared(Steps).latest
    if name != "loss" or not isinstance(latest, metrics.WeightedMetrics):
        return None
    return latest.mean_loss if state.metrics.get(name) is latest.get(name) else None


def _ranks_may_differ() -> bool:
    """Whether a hook may have replaced a metric on some ranks only. All ranks answer alike."""
    world = ranks.world()
    if world.size == 1:
        return world.alone
    scope = Scope.current()
    hook_pass = scope._run.hook_pass if scope else None
    return hook_pass is None or hook_pass.may_have_split_the_ranks()


def read_metric(state: State, name: str) -> MetricValue:
    """A metric's latest value over all ranks, or NaN if every step so far has been skipped."""
    loss = checked_loss(state, name)
    if loss is not None and not _ranks_may_differ():
        return MetricValue(loss, state.step)
    try:
        return metrics.read(state, name)
    except metrics.MissingMetric:
        if last_step_was_skipped():
            return MetricValue(math.nan, step=-1)
        raise


class JudgedMetric(_StepMeans):
    """A metric as a row of `log` would show it, under the trigger of the hook that reads it."""

    def __init__(self, scope: Scope, metric: str, owner: str) -> None:
        key = f"{notes.MEAN_PREFIX}{metric} for {owner}"
        super().__init__(scope, scope.claim_numbered(key, repr([key, scope.triggers])), metric)
        self._metric = metric

    def read(self, state: State) -> MetricValue:
        """The step's mean since the last call, or else the latest value. All ranks must call it."""
        means = self._take(state)
        if self._metric in means:
            self._extra["judged"] = (means[self._metric], state.step)
            return MetricValue(*self._extra["judged"])
        latest = read_metric(state, self._metric)
        judged = MetricValue(*self._extra.get("judged", latest))
        # With no step since the last call, the state has only the last batch of that mean.
        return judged if judged.step >= latest.step else latest

    def _start(self, state: State) -> None:
        super()._start(state)
        if "judged" in state.memory.get(self._key, {}):
            self._extra["judged"] = state.memory[self._key]["judged"]


def judging(
    metric: str,
    decide: Callable[[State, MetricValue], tuple[State, bool]],
    key: str,
    key_content: object = None,
) -> Hook:
    """A hook that decides by a `JudgedMetric`. Called by hand, it reads the latest value."""

    def by_hand(state: State, step: int) -> tuple[State, bool]:
        return decide(state, read_metric(state, metric))

    def open(scope: Scope) -> Iterator[Hook]:
        judged = JudgedMetric(scope, metric, key)

        def hook(state: State, step: int) -> tuple[State, bool]:
            return decide(state, judged.read(state))

        # The key is on the inner hook, since a run opens only one of the hooks that share a key.
        origin = spec_of(scope._hook).origin
        yield HookSpec(origin, call=hook, key=key, key_content=key_content, together=True)

    return HookSpec(open, call=by_hand, open=open, together=True)
