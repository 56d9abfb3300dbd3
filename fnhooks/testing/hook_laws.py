"""`check_hook`: the laws that a hook must keep for a resume to be exact."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from hypothesis import strategies as st
from toolz import keyfilter, valmap

import fnhooks as fh
from fnhooks.base import arguments, notes, rng
from fnhooks.base.kinds import named
from fnhooks.base.messages import describe
from fnhooks.storage import folders, stores, weights
from fnhooks.storage.encoding import Encoder
from fnhooks.testing.replays import Rows, numbered, run_rows
from fnhooks.testing.strategies import for_all, metric_curves
from fnhooks.testing.traces import fingerprint, optimizer_state
from fnhooks.tree.spec import no_op

_EPOCH = 7


def check_hook(
    make_hook: Callable[[], fh.Hook],
    *,
    metrics: str | Iterable[Any] | st.SearchStrategy[Any] = ("loss",),
    steps: int = 30,
    make_state: Callable[[], fh.State] = fh.State,
) -> None:
    """Raise `AssertionError` if a hook would not survive a resume, or never ran.

    It runs a new hook over made-up curves, saves at every step, and resumes from each file with
    another new hook. Steps take one second, and an epoch has seven.

    Args:
        make_hook: Builds the hook anew.
        metrics: The names to make curves for. Or the values: rows, a mapping of names to lists, or
            a strategy of either.
        steps: The length of the made-up curves. A counter in a closure must show within it.
        make_state: Builds the state, for a hook that needs a model or an optimizer.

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
    steps = arguments.whole("steps", steps)
    ran: dict[tuple[str, int], bool] = {}
    with rng.preserved():
        _check_curves(functools.partial(_check, hook, make_hook, make_state, ran), metrics, steps)
    if idle := [name for (name, _), has_run in ran.items() if not has_run]:
        raise AssertionError(
            f"{', '.join(idle)} never ran, so nothing was checked. Raise steps, give metrics that "
            "make its trigger fire, or check it under a trigger that fires sooner"
        )


def _check(hook: fh.Hook, make_hook: Any, make_state: Any, ran: Any, given: Any) -> None:
    if isinstance(given, Mapping):
        given = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]
    try:
        if rows := numbered(given):
            _check_cuts(make_hook, make_state, rows, ran)
    except _Broken as broken:
        raise AssertionError(f"{describe(hook)} breaks the law that {broken}") from None


def _check_curves(check: Callable[[Any], None], metrics: Any, steps: int) -> None:
    if isinstance(metrics, st.SearchStrategy):
        return for_all(metrics, check, examples=10)
    given = [metrics] if isinstance(metrics, str) else metrics
    given = given if isinstance(given, Mapping) else list(given)
    if isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        return check(given)
    # Plain curves first, since they make the clearest message.
    for curve in (
        [1.0] * steps,
        [1 / n for n in range(1, steps + 1)],
        list(map(float, range(steps))),
    ):
        check([dict.fromkeys(given, value) for value in curve])
    curves = st.fixed_dictionaries(dict.fromkeys(given, metric_curves(steps, steps)))
    return for_all(curves, check, examples=6)


class _Broken(Exception):
    pass


def _check_cuts(make_hook: Any, make_state: Any, rows: Rows, ran: Any) -> None:
    def new_state() -> fh.State:
        torch.manual_seed(0)  # Each run gets the same model, and is resumed over it.
        return make_state()  # type: ignore[no-any-return]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unbroken = _trace(make_hook(), new_state(), rows, ran, fh.checkpoint(folder, keep=None))
        for cut, path in list(folders.checkpoints(folder).items())[:-1]:
            resumed = _trace(make_hook(), new_state(), rows, {}, resume=stores.public(path))
            for step, found in resumed.items():
                for what, expected in unbroken.get(step, found).items():
                    if found[what] != expected:
                        raise _Broken(
                            f"a resumed run decides the same: cut after step {cut}, its {what} at "
                            f"step {step} is {found[what]}, but {expected} without the cut. Keep "
                            "what it counts in state.memory with state.remember(key, value), not "
                            f"in a closure or on self. Metrics: {list(rows.values())[:step]}"
                        )


def _trace(
    hook: fh.Hook,
    state: fh.State,
    rows: Rows,
    ran: dict[tuple[str, int], bool],
    *others: fh.Hook,
    resume: Path | None = None,
) -> dict[int, dict[str, str]]:
    """What the run has decided by the end of each step."""
    trace, numbers = {}, itertools.count()

    def note(state: fh.State) -> None:
        now = keyfilter(lambda name: state.recorded_at.get(name) == state.step, state.metrics)
        stop = "pause" if state.paused else "stop" if state.stop_reason else "go on"
        memory = keyfilter(lambda key: not key.startswith(notes.LOG_PREFIX), state.memory)
        decided = {"metrics": now, "best": valmap(tuple, state.best), "memory": memory}
        decided |= {
            "weights": weights.state_dict_of(state.model),
            "extras": weights.state_dict_of(state.extras),
        }
        decided["optimizer"] = valmap(optimizer_state, named(state.optimizer))
        trace[state.step] = {"decision": repr(stop), **valmap(fingerprint, decided)}

    def watched(name: str, call: Callable[..., Any]) -> fh.Hook:
        lawful, key = _lawful(call), (name, next(numbers))
        if call is not no_op and name not in map(describe, others):
            ran.setdefault(key, False)

        def noted(state: fh.State, step: int) -> Any:
            ran[key] = True
            return lawful(state, step)

        return noted

    def watch(scope: fh.Scope) -> Iterator[fh.Hook]:
        scope.wrap_hooks(watched)
        scope.on_step(lambda state, _: scope.defer(note, last=True))
        yield no_op

    with contextlib.suppress(FloatingPointError):  # How `fail_on_nan` answers a made-up NaN.
        run_rows(state, fh.chain(fh.managed(watch), hook, *others), rows, _EPOCH, resume=resume)
    return trace


def _lawful(call: Callable[..., Any]) -> fh.Hook:
    def hook(state: fh.State, step: int) -> Any:
        unchanged = f"the old state is left alone, at step {step}"
        before = fingerprint([state.metrics, state.memory, state.best, state.step])
        try:
            result = call(state, step)
        except (TypeError, AttributeError) as error:
            if "immutable" in str(error) or type(error).__name__ == "FrozenInstanceError":
                raise _Broken(
                    f"{unchanged}: return state.record(...) or state.remember(...)"
                ) from error
            raise
        if fingerprint([state.metrics, state.memory, state.best, state.step]) != before:
            raise _Broken(f"{unchanged}: it changed a value in place; work on a copy")
        pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], fh.State)
        if not pair or not isinstance(arguments.scalar(result[1]), bool):
            found = f"at step {step}: got {describe(result)}"
            raise _Broken(f"a hook returns (state, stop), a State and a bool, {found}")
        try:
            Encoder().encode(result[0].memory, "memory")
        except TypeError as error:
            raise _Broken(f"it remembers only what can be saved, at step {step}: {error}") from None
        return result

    return hook
