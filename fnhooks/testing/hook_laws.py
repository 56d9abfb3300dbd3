"""`check_hook`, which tests that a user's hook behaves the same after a resume.

The hook runs over made-up metrics, with no training. It must keep these laws:

- It returns `(state, stop)`, and leaves the state that it was given unchanged.
- It puts only values that can be saved into `state.memory`.
- A run that is resumed from any step goes on just as the unbroken run does. A hook that counts in
  a closure or on `self` breaks this law, since the count is in no checkpoint.
"""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from hypothesis import strategies as st
from toolz import valmap

import fnhooks as fh
from fnhooks.checkpoints.storage import folders, stores
from fnhooks.checkpoints.storage.encoding import Encoder
from fnhooks.engine import arguments
from fnhooks.engine.messages import describe
from fnhooks.engine.spec import no_op
from fnhooks.testing import traces
from fnhooks.testing.replays import Rows, rows_by_step, run_rows
from fnhooks.testing.strategies import for_all, metric_curves
from fnhooks.wrappers import rng

_STEPS_PER_EPOCH = 7

# Whether each single hook has ever run. Names can repeat, so a key is `(name, place in the chain)`.
_HasRun: TypeAlias = dict[tuple[str, int], bool]


class _BrokenLaw(Exception):
    """Its message completes the sentence "<hook> breaks the law that ..."."""


def check_hook(
    make_hook: Callable[[], fh.Hook],
    *,
    metrics: str | Iterable[Any] | st.SearchStrategy[Any] = ("loss",),
    steps: int = 30,
    make_state: Callable[[], fh.State] = fh.State,
) -> None:
    """Raise `AssertionError` if a hook would not survive a resume, or never ran.

    The check runs a new hook over made-up curves and saves at every step. It then resumes from
    each file with another new hook. Steps take one second, and an epoch has seven steps.

    Args:
        make_hook: A function that builds the hook anew.
        metrics: The names of the metrics to make curves for. Or give the values yourself: as rows,
            as a mapping of names to lists, or as a strategy of either.
        steps: The length of the made-up curves. A counter in a closure is found only if it changes
            what the hook does within so many steps.
        make_state: A function that builds the state, for a hook that needs a model or an optimizer.

    Examples:
        >>> import itertools
        >>> def make_counter():
        ...     calls = itertools.count(1)
        ...     return lambda state, step: (state, next(calls) >= 3)
        >>> check_hook(make_counter)
        Traceback (most recent call last):
        AssertionError: <lambda> breaks the law that a resumed run decides the same: cut after...
    """
    arguments.function("make_hook", make_hook, "", exact=False)
    arguments.function("make_state", make_state, "")
    try:
        hook = make_hook()
    except TypeError as error:
        raise TypeError(
            f"make_hook must build a hook, as `lambda: my_hook()` does, got {describe(make_hook)}"
        ) from error
    steps = arguments.integer("steps", steps)
    has_run: _HasRun = {}

    def check(curves: Any) -> None:
        rows = _as_rows(curves)
        if not rows:
            return
        try:
            _check_every_cut(make_hook, make_state, rows, has_run)
        except _BrokenLaw as law:
            raise AssertionError(f"{describe(hook)} breaks the law that {law}") from None

    with rng.preserved():
        _for_all_curves(check, metrics, steps)
    never_ran = [name for (name, _), ran in has_run.items() if not ran]
    if never_ran:
        raise AssertionError(
            f"{', '.join(never_ran)} never ran, so nothing was checked. Raise steps, give metrics "
            "that make its trigger fire, or check it under a trigger that fires sooner"
        )


def _for_all_curves(check: Callable[[Any], None], metrics: Any, steps: int) -> None:
    """Call `check` with each run's worth of values that the argument `metrics` stands for."""
    if isinstance(metrics, st.SearchStrategy):
        for_all(metrics, check, examples=10)
        return
    if isinstance(metrics, Mapping):
        check(metrics)
        return
    names_or_rows = [metrics] if isinstance(metrics, str) else list(metrics)
    if all(isinstance(entry, str) for entry in names_or_rows):
        _for_made_up_curves(check, names_or_rows, steps)
    else:
        check(names_or_rows)


def _for_made_up_curves(check: Callable[[Any], None], names: list[str], steps: int) -> None:
    # Plain curves come first, since they make the clearest message.
    flat = [1.0] * steps
    falling = [1 / step for step in range(1, steps + 1)]
    rising = [float(step) for step in range(steps)]
    for curve in (flat, falling, rising):
        check([dict.fromkeys(names, value) for value in curve])
    random_curves = st.fixed_dictionaries(dict.fromkeys(names, metric_curves(steps, steps)))
    for_all(random_curves, check, examples=6)


def _as_rows(curves: Any) -> Rows:
    """Number the rows. A mapping of names to lists is first turned into rows."""
    if not isinstance(curves, Mapping):
        return rows_by_step(curves)
    rows = []
    for values in zip(*curves.values(), strict=True):
        rows.append(dict(zip(curves, values, strict=True)))
    return rows_by_step(rows)


def _check_every_cut(
    make_hook: Callable[[], fh.Hook],
    make_state: Callable[[], fh.State],
    rows: Rows,
    has_run: _HasRun,
) -> None:
    """Run unbroken with a checkpoint at every step, and compare a resume from each with that."""

    def new_state() -> fh.State:
        torch.manual_seed(0)  # Each run gets the same model, and is resumed over it.
        return make_state()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        unbroken = _traced_run(
            make_hook(), new_state(), rows, has_run, saver=fh.checkpoint(folder, keep=None)
        )
        checkpoints = list(folders.checkpoints(folder).items())
        for cut, path in checkpoints[:-1]:  # No step follows the last checkpoint.
            resumed = _traced_run(
                make_hook(), new_state(), rows, {}, resume=stores.path_or_url_text(path)
            )
            _compare(unbroken, resumed, cut, rows)


def _compare(unbroken: traces.Trace, resumed: traces.Trace, cut: int, rows: Rows) -> None:
    for step in resumed:
        if step not in unbroken:
            continue
        difference = traces.first_difference(unbroken[step], resumed[step])
        if difference:
            raise _BrokenLaw(
                f"a resumed run decides the same: cut after step {cut}, its {difference.kind} at "
                f"step {step} is {difference.actual}, but {difference.expected} without the cut. "
                "Keep what it counts in state.memory with state.remember(key, value), not "
                f"in a closure or on self. Metrics: {list(rows.values())[:step]}"
            )


def _traced_run(
    hook: fh.Hook,
    state: fh.State,
    rows: Rows,
    has_run: _HasRun,
    *,
    saver: fh.Hook | None = None,
    resume: Path | None = None,
) -> traces.Trace:
    """Run the hook over the rows, checking each call of it and noting in `has_run` what ran."""
    trace: traces.Trace = {}
    places = itertools.count()

    def with_checks(name: str, call: Callable[..., Any]) -> fh.Hook:
        key = (name, next(places))
        is_saver = saver is not None and name == describe(saver)
        if call is not no_op and not is_saver:
            has_run.setdefault(key, False)

        def checked(state: fh.State, step: int) -> Any:
            has_run[key] = True
            return _checked_call(call, state, step)

        return checked

    def watch(scope: fh.Scope) -> Iterator[fh.Hook]:
        scope.wrap_hooks(with_checks)
        traces.record(scope, trace, _traced_values)
        yield no_op

    hooks = [fh.managed(watch), hook]
    if saver is not None:
        hooks.append(saver)
    with contextlib.suppress(FloatingPointError):  # `fail_on_nan` raises it for a made-up NaN.
        run_rows(state, fh.chain(*hooks), rows, _STEPS_PER_EPOCH, resume=resume)
    return trace


def _traced_values(state: fh.State) -> traces.Values:
    """All that a hook may have changed. Each kind is one value, which a message shows whole."""
    contents = traces.contents_of(state)
    by_kind = {
        "decision": _decision(state),
        "metrics": contents.metrics,
        "best": valmap(tuple, state.best),
        "memory": contents.memory,
        "weights": contents.weights,
        "extras": contents.extras,
        "optimizer": contents.optimizers,
    }
    return {kind: {traces.UNNAMED: value} for kind, value in by_kind.items()}


def _decision(state: fh.State) -> str:
    if state.paused:
        return "pause"
    if state.stop_reason:
        return "stop"
    return "go on"


def _checked_call(hook: Callable[..., Any], state: fh.State, step: int) -> Any:
    """Call a single hook, and check the laws that can be seen in one call."""
    law = f"the old state is left alone, at step {step}"
    before = _state_fingerprint(state)
    try:
        result = hook(state, step)
    except (TypeError, AttributeError) as error:
        if "immutable" in str(error) or type(error).__name__ == "FrozenInstanceError":
            raise _BrokenLaw(f"{law}: return state.record(...) or state.remember(...)") from error
        raise
    if _state_fingerprint(state) != before:
        raise _BrokenLaw(f"{law}: it changed a value in place; work on a copy")
    _check_result(result, step)
    return result


def _state_fingerprint(state: fh.State) -> str:
    return traces.fingerprint([state.metrics, state.memory, state.best, state.step])


def _check_result(result: Any, step: int) -> None:
    if not _is_state_and_bool(result):
        raise _BrokenLaw(
            "a hook returns (state, stop), a State and a bool, "
            f"at step {step}: got {describe(result)}"
        )
    new_state, _ = result
    try:
        Encoder().encode(new_state.memory, "memory")
    except TypeError as error:
        raise _BrokenLaw(f"it remembers only what can be saved, at step {step}: {error}") from None


def _is_state_and_bool(result: Any) -> bool:
    if not isinstance(result, tuple) or len(result) != 2:
        return False
    state, stop = result
    return isinstance(state, fh.State) and isinstance(arguments.as_scalar(stop), bool)
