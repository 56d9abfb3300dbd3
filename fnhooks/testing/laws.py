"""`check_hook` and `check_schedule`, which test the laws that a run relies on.

A hook runs over made-up metrics, with no training:

- It returns `(state, stop)`, and leaves the state that it was given unchanged.
- It puts only values that can be saved into `state.memory`.
- A run that is resumed from any step goes on just as the unbroken run does. A hook that counts in
  a closure or on `self` breaks this law, since the count is in no checkpoint.

A schedule is asked about the steps in rising order, and all else is held against those answers:

- Membership is a real bool for any integer, and no step below 1 is a member.
- Membership does not depend on what was asked before, since a resume begins in the middle.
- A hint, which is `next_check(step)`, lies after its step and never beyond the next member.
- `.steps`, `on(schedule)`, `|`, `&` and `~` agree with membership.
"""

from __future__ import annotations

import bisect
import contextlib
import copy
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import torch
from hypothesis import strategies as st

import fnhooks as fh
from fnhooks.checkpoints.storage import folders, stores
from fnhooks.checkpoints.storage.encoding import Encoder
from fnhooks.engine import arguments
from fnhooks.engine.messages import describe
from fnhooks.engine.spec import no_op
from fnhooks.testing import resumes
from fnhooks.testing.replays import Rows, rows_by_step, run_rows
from fnhooks.testing.strategies import for_all, metric_curves, near_round_numbers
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
        try:
            if rows:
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
    if not all(isinstance(entry, str) for entry in names_or_rows):
        check(names_or_rows)
        return
    # Plain curves come first, since they make the clearest message.
    flat = [1.0] * steps
    falling = [1 / step for step in range(1, steps + 1)]
    rising = [float(step) for step in range(steps)]
    for curve in (flat, falling, rising):
        check([dict.fromkeys(names_or_rows, value) for value in curve])
    curves = st.fixed_dictionaries(dict.fromkeys(names_or_rows, metric_curves(steps, steps)))
    for_all(curves, check, examples=6)


def _as_rows(curves: Any) -> Rows:
    """Number the rows. A mapping of names to lists is first turned into rows."""
    if isinstance(curves, Mapping):
        values_by_step = zip(*curves.values(), strict=True)
        curves = [dict(zip(curves, values, strict=True)) for values in values_by_step]
    return rows_by_step(curves)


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
            after_cut = {step: unbroken[step] for step in unbroken if step > cut}
            difference = resumes.first_difference(after_cut, resumed)
            if difference:
                raise _BrokenLaw(
                    f"a resumed run decides the same: cut after step {cut}, it differs at step "
                    f"{difference.step}, first in its {difference.text}. Keep what it counts in "
                    "state.memory with state.remember(key, value), not in a closure or on self. "
                    f"Metrics: {list(rows.values())[: difference.step]}"
                )


def _traced_run(
    hook: fh.Hook,
    state: fh.State,
    rows: Rows,
    has_run: _HasRun,
    *,
    saver: fh.Hook = no_op,
    resume: Path | None = None,
) -> resumes.Trace:
    """Run the hook over the rows, checking each call of it and noting in `has_run` what ran."""
    trace: resumes.Trace = {}
    places = itertools.count()

    def with_checks(name: str, call: Callable[..., Any]) -> fh.Hook:
        key = (name, next(places))
        if call is not no_op and name != describe(saver):
            has_run.setdefault(key, False)

        def checked(state: fh.State, step: int) -> Any:
            has_run[key] = True
            return _checked_call(call, state, step)

        return checked

    def watch(scope: fh.Scope) -> Iterator[fh.Hook]:
        scope.wrap_hooks(with_checks)
        resumes.record_trace(scope, trace, lambda state: {"pause": {resumes.UNNAMED: state.paused}})
        yield no_op

    with contextlib.suppress(FloatingPointError):  # `fail_on_nan` raises it for a made-up NaN.
        run_rows(
            state, fh.chain(fh.managed(watch), hook, saver), rows, _STEPS_PER_EPOCH, resume=resume
        )
    return trace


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
    match result:
        case tuple([fh.State() as new_state, stop]) if isinstance(arguments.as_scalar(stop), bool):
            _check_memory(new_state, step)
            return result
    raise _BrokenLaw(
        f"a hook returns (state, stop), a State and a bool, at step {step}: got {describe(result)}"
    )


def _check_memory(state: fh.State, step: int) -> None:
    try:
        Encoder().encode(state.memory, "memory")
    except TypeError as error:
        raise _BrokenLaw(f"it remembers only what can be saved, at step {step}: {error}") from None


def _state_fingerprint(state: fh.State) -> str:
    return resumes.fingerprint([state.metrics, state.memory, state.best, state.step])


_FARTHEST_STEP = 10**10


def check_schedule(
    schedule: fh.Schedule | st.SearchStrategy[fh.Schedule], *, until: int | None = None
) -> None:
    """Raise `AssertionError`, with the law and the smallest step, if a schedule breaks a law.

    `step in schedule` must be a `bool`, false below step 1, and independent of earlier questions.
    `next_check` must move forward and skip no member. `.steps`, `|`, `&`, `~` and a real run must
    agree with `in`. Each law has a time limit, so a slow schedule is checked at fewer steps.

    Args:
        schedule: A `Schedule`, or a Hypothesis strategy of them.
        until: The check asks about every step up to this one, and then about round and other steps
            up to ten billion. By default 70,000, or 12,000 for each of 12 schedules from a
            strategy.

    Examples:
        >>> class Tens(fh.Schedule):
        ...     def __contains__(self, step):
        ...         return step % 10 == 0
        >>> check_schedule(Tens())
        Traceback (most recent call last):
        AssertionError: <Tens> breaks the law that no step below 1 is a member, at step 0: ...
    """
    if until is not None:
        until = arguments.integer("until", until)

    def check_example(example: fh.Schedule) -> None:
        _ScheduleCheck(example, seconds=0.3).run(until or 12_000)

    if isinstance(schedule, st.SearchStrategy):
        for_all(schedule, check_example, examples=12)
    else:
        _ScheduleCheck(schedule, seconds=3.0).run(until or 70_000)


class _ScheduleCheck:
    """The check of one schedule.

    Each loop is cut short after `seconds`. That keeps a slow schedule from
    taking hours; a quick one never meets the limits.
    """

    def __init__(self, schedule: fh.Schedule, seconds: float) -> None:
        if not isinstance(schedule, fh.Schedule):
            raise TypeError(f"schedule must be a Schedule or a strategy of them, got {schedule!r}")
        self.original = schedule  # Only copies are asked, since a broken schedule may change.
        self.seconds = seconds
        self.answers: dict[int, bool] = {}  # Membership by step, as asked in rising order.

    def run(self, until: int) -> None:
        for step in (0, -1, -2, -10, -1000):
            if self.is_member(self.new_copy(), step):
                self.fail("no step below 1 is a member", step, "begin with `step >= 1 and ...`")
        schedule = self.new_copy()
        for step in self.in_time(range(1, until + 1)):
            self.answers[step] = self.is_member(schedule, step)
        until = len(self.answers)
        far_steps = {int(_FARTHEST_STEP ** (n / 301)) for n in range(301)}  # Evenly in the log.
        far_steps.update(near_round_numbers(_FARTHEST_STEP))
        for step in self.in_time(sorted(far_steps - self.answers.keys())):
            self.answers[step] = self.is_member(schedule, step)
        members = [step for step, is_member in self.answers.items() if is_member]
        self.check_order_of_asking(members)
        self.check_hints(members)
        self.check_agreement(members, until)

    def in_time(self, steps: Iterable[int]) -> Iterator[int]:
        """Yield the steps until the loop over them has used up its processor time."""
        deadline = time.process_time() + self.seconds
        return itertools.takewhile(lambda step: time.process_time() < deadline, steps)

    def new_copy(self) -> fh.Schedule:
        try:
            return copy.deepcopy(self.original)
        except TypeError:  # The schedule holds a generator or a lock.
            return self.original

    def fail(self, law: str, step: int, detail: str) -> NoReturn:
        name = describe(self.original)
        raise AssertionError(f"{name} breaks the law that {law}, at step {step}: {detail}")

    def is_member(self, schedule: fh.Schedule, step: int) -> bool:
        try:
            answer = schedule.__contains__(step)  # `in` would make a bool of anything.
        except Exception as error:
            self.fail("any integer can be asked about", step, f"__contains__ raised {error!r}")
        if type(answer) is not bool:
            self.fail("membership is a real bool", step, f"got {answer!r}; wrap it in bool(...)")
        return answer

    def check_order_of_asking(self, members: list[int]) -> None:
        steps = list(self.answers)
        changed_steps = []
        # Each of these steps is the first that a new copy is asked about, as after a resume.
        spread_out = steps[:: len(steps) // 100 + 1]
        for step in self.in_time(sorted({*steps[:300], *members[:300], *spread_out})):
            if self.is_member(self.new_copy(), step) != self.answers[step]:
                changed_steps.append(step)

        # One copy is asked backwards, and then forwards again.
        schedule = self.new_copy()
        for step in self.in_time(steps[::-1] + steps):
            if self.is_member(schedule, step) != self.answers[step]:
                changed_steps.append(step)

        if changed_steps:
            step = min(changed_steps)
            self.fail(
                "membership is the same in any order of asking",
                step,
                f"counting up from step 1 it is {self.answers[step]}, but not when asked out "
                "of order, as after a resume. Work it out from the step alone, and change nothing",
            )

    def check_hints(self, members: list[int]) -> None:
        schedule = self.new_copy()
        for step in self.in_time([0, *self.answers]):
            self.checked_hint(schedule, step, members)

        # Go back, and then from hint to hint as a run does. That reaches large members.
        step = 0
        for _ in self.in_time(range(5000)):
            hint = self.checked_hint(schedule, step, members)
            if hint is None or hint >= _FARTHEST_STEP:
                break
            step = hint

    def checked_hint(self, schedule: fh.Schedule, step: int, members: list[int]) -> int | None:
        """`schedule.next_check(step)`, once it is seen to keep its two laws."""
        law = "next_check moves forward"
        try:
            hint = schedule.next_check(step)
        except Exception as error:
            self.fail(law, step, f"next_check({step}) raised {error!r}")
        if hint is not None and (type(hint) is not int or hint <= step):
            self.fail(law, step, f"next_check({step}) must be a larger int or None, got {hint!r}")

        index = bisect.bisect_right(members, step)
        suspects = members[index : index + 1]
        if hint is not None and hint - 1 not in self.answers:
            # The hint jumps over steps that were never asked about, so try a few of them.
            suspects += (step + 1, step + 2, (step + hint) // 2, hint - 2, hint - 1)
        for suspect in suspects:
            if step < suspect < (hint or math.inf) and self.is_member(schedule, suspect):
                earlier = filter(schedule.__contains__, self.in_time(range(step + 1, suspect)))
                skipped = next(earlier, suspect)
                detail = f"next_check({step}) is {hint}, so a run would skip step {skipped}"
                self.fail("next_check never jumps over a member", skipped, detail)
        return hint

    def check_agreement(self, all_members: list[int], until: int) -> None:
        members = {step for step in all_members if step <= until}
        self.check_equal(".steps lists the members in order", self.new_copy().steps(until), members)
        fired: list[int] = []
        hook = fh.on(self.new_copy())(fh.tap(lambda state, step: fired.append(step)))
        fh.fit(fh.State(), range(until), lambda state, batch: None, hook)
        self.check_equal("on(schedule) fires on exactly the members", fired, members)

        until = min(until, 2000)
        all_steps = set(range(1, until + 1))
        members &= all_steps
        every_third = set(range(3, until + 1, 3))
        for operator, combined, expected in (
            ("|", self.new_copy() | fh.Every(3), members | every_third),
            ("&", self.new_copy() & fh.Every(3), members & every_third),
            ("~", ~self.new_copy(), all_steps - members),
        ):
            self.check_equal(f"{operator} agrees with membership", combined.steps(until), expected)

    def check_equal(self, law: str, steps: Iterable[int], expected: set[int]) -> None:
        """Fail unless `steps` gives just the expected steps, in rising order."""
        actual = list(itertools.islice(steps, len(expected) + 1))  # A broken one may never end.
        if actual == sorted(expected):
            return
        missing_or_extra = set(actual) ^ expected
        step = min(missing_or_extra or actual)  # If none is, they are out of order or repeated.
        self.fail(law, step, "that step is missing, out of place, or no member")
