"""Evaluating a model in the middle of a run, so that training goes on as if nothing had happened.

`evaluate` is the hook. `eval_context` switches to eval mode and afterwards puts back the modes and
the random generators. `eval_weights` gives a model the weights to evaluate, where those are not the
ones that it trains with.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from toolz import dissoc, merge_with, valfilter, valmap
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fnhooks.data.feed import feed_of
from fnhooks.engine import arguments, ranks
from fnhooks.engine.kinds import are_equal, by_name, check_nesting, is_scalar, modules_by_name
from fnhooks.engine.messages import describe, warn
from fnhooks.engine.scope import Scope, shared
from fnhooks.engine.spec import FactoryCall, HookSpec, factory, spec_of
from fnhooks.state import Hook, State
from fnhooks.training import metrics
from fnhooks.training.averaging import SwappedAverage, pick_model
from fnhooks.training.emitting import collecting
from fnhooks.training.sums import Sums
from fnhooks.wrappers import optim, parallel, rng, tensors, workers

_in_eval_context: ContextVar[bool] = ContextVar("fnhooks.in_eval_context", default=False)
_seed: ContextVar[int | None] = ContextVar("fnhooks.evaluation_seed", default=None)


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
    waits for the device, to read the results. On several ranks, each records the ranks' mean of a
    number, and the first rank's text.

    Args:
        fn: `fn(model)`, or `fn(model, step)` if it needs the step. A scalar is recorded as
            `<prefix>/loss`, a mapping under `<prefix>/`, and `None` not at all. A small vector,
            such as a score for each class, is also recorded as `<name>/0`, `<name>/1`, and so on.
            `average` makes such a function.
        prefix: What the metrics' names begin with. Two different evaluations that record one name
            are refused, so give each its own prefix.
        model: Which model `fn` gets, if the state has several, or the name of an `ema`.
        seed: Start every evaluation with the global generators of torch, its devices, `random` and
            NumPy at this seed, so that noise does not decide which model is best. Training's draws
            are unchanged. Ranks with the same seed draw the same numbers, as the parts of one model
            must; for other draws on each, as when sampling, add the rank to it. Under `average`, a
            loader's own generators are seeded too, and its workers are started anew even if they
            are persistent. A generator object that `fn` itself uses is not seeded, and nor are
            `random` and NumPy while the training data has a thread that may draw from them.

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
    evaluator = _Evaluator(fn, prefix, model, seed)
    return HookSpec(
        evaluator.hook, call=evaluator.hook, open=evaluator.open, together=True, role="evaluates"
    )


class _Evaluations:
    """The evaluations of a run, and which of them has recorded each metric."""

    def __init__(self) -> None:
        self.opened: list[_Evaluator] = []
        self.by_metric: dict[str, _Evaluator] = {}

    def add(self, new: _Evaluator) -> None:
        """At the start, refuse one function under one prefix, with other data or another model."""
        for other in self.opened:
            if other.prefix == new.prefix and are_equal(other.naming_fn, new.naming_fn):
                _refuse_if_different(other, new, f"the same names under {new.prefix!r}")
        self.opened.append(new)

    def claim(self, names: Iterable[str], evaluator: _Evaluator) -> None:
        for name in names:
            other = self.by_metric.get(name, evaluator)
            # A hook of the user's that calls `evaluate` by hand may build it anew each time.
            if other in self.opened or evaluator in self.opened:
                _refuse_if_different(other, evaluator, repr(name))
            self.by_metric[name] = evaluator


def _refuse_if_different(first: _Evaluator, second: _Evaluator, names: str) -> None:
    if not are_equal(first.identity, second.identity):
        raise ValueError(
            f"two different evaluations, {describe(first.fn)} and {describe(second.fn)}, record "
            f"{names}. Give one a prefix= of its own, or build it once if they are the same"
        )


def _comparable(fn: Any) -> Any:
    """A value that is also equal for a lambda or a `partial` that is written twice."""
    if isinstance(fn, HookSpec) and isinstance(fn.origin, FactoryCall):  # As `average` makes.
        return fn.origin.function, valmap(_comparable, fn.origin.bound_arguments)
    if isinstance(fn, functools.partial):
        return fn.func, fn.args, fn.keywords
    if inspect.isfunction(fn):
        code = fn.__code__
        body = (code.co_code, code.co_consts, code.co_names, id(fn.__globals__))
        return body, fn.__closure__, fn.__defaults__, fn.__kwdefaults__
    return fn


def evaluated_extra(state: State, metric: str) -> str | None:
    """The name of the extra, such as an `ema`, that the metric is of. All ranks must call this."""
    evaluator = shared(_Evaluations).by_metric.get(metric)
    # Under `main_process`, only rank 0 has evaluated.
    name = ranks.broadcast(evaluator.model_name if evaluator else None, "the evaluated model")
    return name if name in state.extras else None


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
        self.identity = (_comparable(fn), model_name)
        # The function that names the metrics. For `average`, that is the one that it was given.
        origin = spec_of(fn).origin
        is_built = isinstance(origin, FactoryCall)
        self.naming_fn = _comparable(origin.bound_arguments.get("fn") if is_built else fn)

    def open(self, scope: Scope) -> Iterator[Hook]:
        scope.shared(_Evaluations).add(self)
        yield self.hook

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        # Wait for a rank that is still in a slow hook, before the model uses the training group.
        ranks.gather(None, "an evaluation")
        returned, emitted = self._evaluate_with_retry(state, step)
        sums = Sums()
        not_scalars = add_emitted(sums, emitted)
        values = named_metrics(not_scalars | sums.means("what was emitted"), self.prefix)
        values |= named_metrics(returned, self.prefix)

        # An array that a log draws as an image or a histogram is not split into its elements.
        not_drawn = dissoc(values, *shared(metrics.Drawn).names)
        per_class = metrics.flattened(valmap(_elements, not_drawn))
        values = _agreed_by_ranks(metrics.to_host(per_class | values))
        shared(_Evaluations).claim(values, self)
        for listener in shared(metrics.EvaluationListeners):
            listener()
        return state.record(values), False

    def _evaluate_with_retry(self, state: State, step: int) -> tuple[Any, Any]:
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
                    f"again. The error was: {error}",
                    any_rank=True,
                )
            workers.drop_dead_workers()
            return self._evaluate(state, step)

    def _evaluate(self, state: State, step: int) -> tuple[Any, Any]:
        """What the function returns, and what it emits."""
        with (
            eval_weights(state, self.model_name) as model,
            eval_context(state.model, model, seed=self.seed),
            collecting() as emitted,
        ):
            if self.step_is_keyword:
                returned = self.fn(model, step=step)
            elif self.needs_step:
                returned = self.fn(model, step)
            else:
                returned = self.fn(model)
            returned = parallel.with_gathered_weights_copied(returned, model)
        return returned, emitted


def _agreed_by_ranks(values: dict[str, Any]) -> dict[str, Any]:
    """Each number's mean over the ranks that have it, and the first rank's text. Arrays stay."""

    def agreed(by_rank: list[Any]) -> Any:
        return metrics.mean_of_ranks(by_rank) if all(map(is_scalar, by_rank)) else by_rank[0]

    plain = valfilter(metrics.is_number_or_text, values)
    return values | dict(merge_with(agreed, ranks.gather(plain, "an evaluation's results")))


@contextlib.contextmanager
def data_pass(model: Any, data: Any, generators: Sequence[Any]) -> Iterator[Any]:
    """Yield the data for one pass that training does not notice. `generators` are the data's."""
    # `evaluate` has set eval mode already. Setting it again would undo what the user's function
    # has done since, such as turning dropout on.
    outer = _training_rng_preserved() if _in_eval_context.get() else eval_context(model)
    with outer, rng.preserved(generators, but=("random", "numpy")):
        seed = _seed.get()
        if seed is not None:
            # Each gets another seed, so that none repeats the numbers of a global generator.
            for offset, generator in enumerate(generators, 1):
                rng.seed(generator, seed + offset)
        feed = feed_of(Scope.current())
        is_training_data = feed and feed.cursor.data is data  # Its pass must be left alone.
        # Persistent workers are seeded only when they start.
        needs_new_workers = seed is not None and getattr(data, "persistent_workers", False)
        yield workers.with_own_iterator(data) if is_training_data or needs_new_workers else data


@contextlib.contextmanager
def eval_context(*models: Any, seed: int | None = None) -> Iterator[None]:
    """Use eval mode and no gradients in the block, and put back modes and generators after it.

    Each argument is a model or a mapping of models. The last is the one that is evaluated.
    """
    modes = {module: module.training for model in models for module in all_modules(model)}
    with contextlib.ExitStack() as undo:
        token = _in_eval_context.set(True)
        undo.callback(_in_eval_context.reset, token)
        undo.enter_context(_training_rng_preserved())
        undo.enter_context(torch.no_grad())
        # The evaluation may turn gradients on, and `emit` in a backward hook needs this thread.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.callback(_restore_modes, modes)
        for module in all_modules(models[-1]):
            parallel.prepare_for_evaluation(module, undo)
            if isinstance(module, DistributedDataParallel):
                # After a pass with gradients, it would wait for the other ranks in the next one.
                undo.enter_context(module.no_sync())
        for model in models:
            for root in modules_by_name(model).values():
                root.eval()
        if seed is not None:
            feed = feed_of(Scope.current())
            has_threads = feed and feed.cursor.data_parts.has_threads  # Their draws would change.
            rng.seed_globals(seed, but=("random", "numpy") if has_threads else ())
            undo.callback(_seed.reset, _seed.set(seed))
        yield


def all_modules(model: Any) -> list[nn.Module]:
    """Every module and submodule of a model, or of a mapping of models."""
    return [module for root in modules_by_name(model).values() for module in root.modules()]


def _restore_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.train(training)  # A module may do more in `train` than set the flag.
    for module, training in modes.items():
        if module.training != training:  # It has two parents, and the second has changed it again.
            module.training = training


def _training_rng_preserved() -> contextlib.AbstractContextManager[None]:
    """A block after which the global generators, and those of the training data, are put back."""
    feed = feed_of(Scope.current())
    if not feed:
        return rng.preserved([])
    data_parts = feed.cursor.data_parts
    if data_parts.has_threads:
        # The data's thread draws during the block, and would repeat any draws that were undone.
        # torch's generator is put back even so, since every loader of an evaluation draws from it.
        return rng.preserved(but=("random", "numpy"))
    return rng.preserved(data_parts.all_generators)


@contextlib.contextmanager
def eval_weights(state: State, name: str | None) -> Iterator[Any]:
    """Yield the model that `name` picks, with the weights that are to be evaluated or exported.

    These differ from the training weights for an `ema` that has no copy of the model, and under a
    schedule-free optimizer. After the block, the model has its training weights again.
    """
    model = pick_model(state, name)
    extra = state.extras.get(name or "")
    with contextlib.ExitStack() as undo:
        if isinstance(extra, SwappedAverage):
            undo.enter_context(extra.swapped_in())
        elif extra is None:  # The model is the state's own, and not a copy such as an `ema`'s.
            for optimizer in optimizers_in_train_mode(state):
                _switch_to_eval(optimizer, undo)
        yield model


def _switch_to_eval(optimizer: Any, undo: contextlib.ExitStack) -> None:
    # The optimizer's `train()` brings the weights back only up to rounding. `undo` runs in reverse
    # order, so it calls `train()` and then overwrites the weights with exact copies.
    for parameter in optim.parameters(optimizer):
        local_shard = tensors.local_shard(parameter.detach())
        undo.callback(local_shard.copy_, tensors.cpu_copy(parameter))
    undo.callback(optimizer.train)
    optimizer.eval()


def optimizers_in_train_mode(state: State) -> list[Any]:
    """The optimizers that have an eval mode, as schedule-free ones do, and are not in it now."""
    result = []
    for wrapped in by_name(state.optimizer).values():
        optimizer = optim.bare_optimizer(wrapped)
        has_modes = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
        if not has_modes or not getattr(optimizer, "training", True):
            continue
        if all(group.get("train_mode", True) for group in optimizer.param_groups):
            result.append(optimizer)
    return result


# By the number of dimensions. Larger arrays are not split into a metric for each element.
_MAX_ELEMENTS = {1: 1000, 2: 100}


# Turning what an evaluation returns or emits into flat, named metrics.


def named_metrics(result: Any, prefix: str = "") -> dict[str, Any]:
    """A nested mapping with its keys joined by `/`, under `prefix`. A scalar is named `loss`."""
    if result is None:
        return {}
    if not isinstance(result, Mapping):
        if not is_scalar(result):
            raise TypeError(f"fn must return a scalar, a mapping or None, got {describe(result)}")
        result = {"loss": result}
    check_nesting(result, "metrics")
    flat = metrics.flattened(result, f"{prefix}/" if prefix else "")
    return dict(valmap(tensors.gather_full, flat))


def _elements(value: Any) -> dict[int, Any]:
    """The numbers of a small vector or matrix by their index, as of a score for each class."""
    if isinstance(value, list | tuple):
        is_small_vector = len(value) <= _MAX_ELEMENTS[1] and all(map(is_scalar, value))
        return dict(enumerate(value)) if is_small_vector else {}
    shape = getattr(value, "shape", ())
    is_small = math.prod(shape) <= _MAX_ELEMENTS.get(len(shape), -1)
    if not is_small or not hasattr(value, "tolist") or is_scalar(value):
        return {}
    items = value.tolist()
    return dict(enumerate(items if len(shape) == 1 else map(_elements, items)))


def add_emitted(
    sums: Sums, emitted: Mapping[str, list[Any]], weight: int | None = None
) -> dict[str, Any]:
    """Add the scalars, and return the last value of any other metric.

    The values of a metric share the `weight`. Without one, each counts once.
    """
    not_scalars = {}
    for name, values in emitted.items():
        if all(map(is_scalar, values)):
            for value in values:
                sums.add(name, value, weight / len(values) if weight else 1)
        else:
            not_scalars[name] = values[-1]
    return not_scalars
