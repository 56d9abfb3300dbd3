"""The hooks that watch how a run is doing: evaluation, the best value, early stopping and NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from fnhooks.combinators import declare
from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import are_equal
from fnhooks.engine.messages import warn
from fnhooks.engine.scope import Scope, shared
from fnhooks.engine.spec import factory
from fnhooks.state import Hook, State
from fnhooks.training import evaluation, finiteness, metrics
from fnhooks.training.emitting import collecting
from fnhooks.training.metrics import MetricValue, Mode
from fnhooks.training.sums import judging, last_step_was_skipped
from fnhooks.wrappers import parallel, workers


@factory
def evaluate(
    fn: Callable[..., Any],
    *,
    prefix: str = "val",
    model: str | None = None,
    seed: int | None = None,
) -> Hook:
    """Run an evaluation and record its results. Training goes on as if it had not run.

    All the state's models are in eval mode, gradients are off, and modes and random generators are
    put back afterwards. What `emit` records meanwhile is averaged and recorded too. The hook
    waits for the device, to read the results.

    Args:
        fn: `fn(model)`, or `fn(model, step)` if it needs the step. A scalar is recorded as
            `<prefix>/loss`, a mapping under `<prefix>/`, and `None` not at all. A small vector,
            such as a score for each class, is also recorded as `<name>/0`, `<name>/1`, and so on.
            `average` makes such a function.
        prefix: What the metrics' names begin with. Two different evaluations that record one name
            are refused, so give each its own.
        model: Which model `fn` gets, if the state has several, or the name of an `ema`.
        seed: Start every evaluation with the global generators of torch, its devices, `random` and
            NumPy at this seed, so that noise does not decide which model is best. Training's draws
            are unchanged. Ranks with the same seed draw the same numbers, as the parts of one model
            must; for other draws on each, as when sampling, add the rank to it. Under `average`, a
            loader's own generators are seeded too, and its workers are started anew even if they
            are persistent. A generator object that `fn` itself uses is not seeded.

    Examples:
        >>> state, stop = evaluate(lambda model: {"acc": {"top1": 0.9}})(fh.State(), 1)
        >>> state.metrics
        {'val/acc/top1': 0.9}
    """
    arguments.function("fn", fn, "model", exact=False)
    if prefix != "":
        arguments.text("prefix", prefix)
    if model is not None:
        arguments.text("model", model)
    if seed is not None:
        seed = arguments.integer("seed", seed, minimum=0)
    return declare(_Evaluator(fn, prefix, model, seed).hook, together=True)


class _Evaluations(dict[str, tuple[object, str | None]]):
    """For each metric that an `evaluate` has recorded, that one's `(fn, model)`."""


class _Outputs(NamedTuple):
    returned: Any
    emitted: dict[str, list[Any]]


class _Evaluator:
    """The hook that `evaluate` makes. It keeps nothing from one call to the next."""

    def __init__(
        self, fn: Callable[..., Any], prefix: str, model_name: str | None, seed: int | None
    ) -> None:
        self.fn = fn
        self.prefix = prefix.rstrip("/")
        self.model_name = model_name
        self.seed = seed
        # `fn` gets the step only if `fn(model)` would fail. `fn(model, k=5)` keeps its default.
        self.needs_step = not arguments.accepts_arguments(fn, 1)
        self.step_is_keyword = self.needs_step and not arguments.accepts_arguments(fn, 2)

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        # Wait for a rank that is still in a slow hook, before the model uses the training group.
        ranks.gather(None, "an evaluation")
        outputs = self._evaluate_with_retry(state, step)
        emitted_means = evaluation.emitted_means(outputs.emitted)
        values = evaluation.named_metrics(emitted_means, self.prefix)
        values |= evaluation.named_metrics(outputs.returned, self.prefix)
        self._claim_names(values)

        # An array that a log draws as an image or a histogram is not split into its elements.
        drawn = shared(metrics.Drawn).names
        not_drawn = {name: value for name, value in values.items() if name not in drawn}
        per_class = evaluation.by_class(not_drawn)
        return state.record(metrics.to_host(per_class | values)), False

    def _evaluate_with_retry(self, state: State, step: int) -> _Outputs:
        """Run the evaluation, and run it once more if a loader's worker has died."""
        try:
            return self._evaluate(state, step)
        except Exception as error:
            # A signal to the process group kills loader workers, which shows as any of several
            # errors. This step must still finish, so that the run can pause after it.
            scope = Scope.current()
            is_pausing = scope is not None and scope.pending_stop() is not None
            if not is_pausing:
                if not str(error).startswith("DataLoader worker"):
                    raise
                warn(
                    f"the evaluation at step {step} lost a loader's worker, and is started once "
                    "more; a side effect of the evaluation, such as adding to a counter, happens "
                    f"again. The error was: {error}"
                )
            workers.drop_dead_workers()
            return self._evaluate(state, step)

    def _evaluate(self, state: State, step: int) -> _Outputs:
        with (
            evaluation.eval_weights(state, self.model_name) as model,
            evaluation.eval_context(state.model, model),
            evaluation.seeded(self.seed),
            collecting() as emitted,
        ):
            if self.step_is_keyword:
                returned = self.fn(model, step=step)
            elif self.needs_step:
                returned = self.fn(model, step)
            else:
                returned = self.fn(model)
            returned = parallel.with_gathered_weights_copied(returned, model)
        return _Outputs(returned, emitted)

    def _claim_names(self, names: Iterable[str]) -> None:
        """A test score must never pass for a validation score, and become the best."""
        recorded_by = shared(_Evaluations)
        this_evaluation = (self.fn, self.model_name)
        for name in names:
            if not are_equal(recorded_by.setdefault(name, this_evaluation), this_evaluation):
                raise ValueError(
                    f"two different evaluations record {name!r}. Give one a prefix= of its own, "
                    "or, if they are meant to be the same, build the hook once and use it twice"
                )


@factory
def track_best(metric: str, *, mode: Mode, name: str | None = None) -> Hook:
    """Keep a metric's best value and its step in `state.best`. NaN and infinity never count.

    Of a metric of the step, it takes the mean since it last ran, as `log` does. A value never
    counts while the weights are not finite. The hook waits for the device whenever it runs.

    Args:
        metric: The name of the metric to compare.
        mode: `"min"` or `"max"`.
        name: The key in `state.best`. By default the metric's name.

    Examples:
        >>> fh.fit(fh.State(), [3, 1, 2], lambda s, loss: loss, track_best("loss", mode="min")).best
        {'loss': Best(value=1.0, step=2)}
    """
    arguments.text("metric", metric)
    arguments.one_of("mode", mode, ("min", "max"))
    key = metric if name is None else arguments.text("name", name)
    passed_over = f"track_best passed over:{key}"

    def decide(state: State, latest: MetricValue) -> tuple[State, bool]:
        with_best = metrics.with_best(state, key, latest, mode)
        if with_best is state:
            return state, False
        # The weights may have been rolled back since they gave this value.
        was_passed_over = latest.step < state.step and latest.step == state.memory.get(passed_over)
        if was_passed_over or not finiteness.is_finite(state):
            return state.remember(passed_over, latest.step), False
        return with_best, False

    return judging(metric, decide, f"best:{key}", key_content=(metric, mode))


@factory
def early_stop(
    metric: str,
    *,
    mode: Mode,
    patience: int,
    min_delta: float = 0.0,
    relative: bool = False,
    name: str | None = None,
) -> Hook:
    """End the run when a metric has stopped improving.

    Of a metric of the step, it takes the mean since it last ran, as `log` does. A value that a hook
    has recorded counts once, however often this one runs. NaN and infinity count as an evaluation
    without improvement. If the metric is on a device, the hook waits for the device.

    Args:
        metric: The name of the metric to compare.
        mode: `"min"` or `"max"`.
        patience: The run ends after this many values in a row without improvement.
        min_delta: A value must beat the last improvement by more than this.
        relative: Whether `min_delta` is a fraction of that value.
        name: Tells two of these hooks on one metric apart.

    Examples:
        >>> hook = early_stop("loss", mode="min", patience=2)
        >>> fh.fit(fh.State(), [3, 1, 2, 1, 0], lambda state, loss: loss, hook).stop_reason
        'early_stop: loss has not improved on 1 for 2 evaluations'
    """
    arguments.text("metric", metric)
    arguments.one_of("mode", mode, ("min", "max"))
    patience = arguments.integer("patience", patience)
    min_delta = arguments.number("min_delta", min_delta, minimum=0)
    label = metric if name is None else arguments.text("name", name)
    key = f"early_stop:{label}"

    def decide(state: State, latest: MetricValue) -> tuple[State, bool]:
        memory = state.memory.get(key, {"best": None, "waited": 0, "step": -1})
        if latest.step <= memory["step"]:  # This value has been counted already.
            return state, False

        best = memory["best"]
        margin = min_delta
        if relative and best is not None:
            margin = min_delta * abs(best)
        if metrics.improves(latest.value, best, mode, margin):
            best = latest.value
            waited = 0
        else:
            waited = memory["waited"] + 1
        state = state.remember(key, {"best": best, "waited": waited, "step": latest.step})
        if waited < patience:
            return state, False

        expected = "been finite" if best is None else f"improved on {best:.6g}"
        reason = f"early_stop: {metric} has not {expected} for {waited} evaluations"
        return state.evolve(stop_reason=reason), True

    return judging(metric, decide, key)


@factory
def fail_on_nan(metric: str = "loss") -> Hook:
    """Raise `FloatingPointError` when a metric is NaN or infinite, so that the step is not saved.

    The hook waits for the device whenever it runs.

    Args:
        metric: The name of the metric to check.

    Examples:
        >>> fail_on_nan()(fh.State().record({"loss": float("nan")}), 17)
        Traceback (most recent call last):
        FloatingPointError: loss is nan at step 17
    """
    arguments.text("metric", metric)

    def hook(state: State, step: int) -> tuple[State, bool]:
        if metric in state.metrics:
            _check_finite(metric, state.metrics[metric], step)
        elif not last_step_was_skipped():  # A skipped step leaves its bad values out.
            raise metrics.MissingMetric(metric, sorted(state.metrics))
        return state, False

    return declare(hook, stops=False)


def _check_finite(name: str, value: Any, step: int) -> None:
    number = arguments.as_scalar(value)
    if number is None:
        # Without a device, `as_tensor` would move a tensor to the user's default device.
        device = value.device if torch.is_tensor(value) else "cpu"
        if not torch.as_tensor(value, device=device).isfinite().all():
            raise FloatingPointError(f"{name} holds nan or inf at step {step}")
    elif not math.isfinite(number):
        raise FloatingPointError(f"{name} is {number} at step {step}")
