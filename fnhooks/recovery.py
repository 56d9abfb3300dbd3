"""Healing a run: seeing a spike, going back to a checkpoint, and ending a hang."""

from __future__ import annotations

import difflib
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import attrs

from fnhooks import metrics
from fnhooks.base import alarm, arguments, ranks
from fnhooks.base.frozen import FrozenDict, FrozenList
from fnhooks.base.messages import describe, warn
from fnhooks.combinators import Remembering, Trigger, chain
from fnhooks.current import shared, warn_once
from fnhooks.data.feed import Feeding
from fnhooks.run import health, snapshots
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State, modules
from fnhooks.storage import bases, files, folders, retention, stores
from fnhooks.tree.declared import declare, factory
from fnhooks.tree.plan import Walk

_FEWEST_VALUES = 20
_MAD_TO_SIGMA, _TOP_TENTH_SIGMAS = 1.4826, 1.2816  # For normally distributed values.
_LEAST_SHARE, _LEAST_SIZE = 0.005, 1e-6  # Of a deviation: on a flat curve, any wiggle is many.
_KEY = "roll_back"


def on_spike(metric: str = "loss", *, window: int = 128, factor: float = 6) -> Trigger:
    """Fire when a newly recorded value is not finite, or far above the recent ones.

    Until it has seen 20 values, only one that is not finite fires it. After firing it starts a new
    window, so a lasting change of level fires once. It reads the metric at every step, and on
    several ranks it judges their mean.

    Args:
        metric: The name to watch.
        window: How many recent values to compare with.
        factor: How many robust deviations above their median make a spike. The deviation comes
            from the median absolute deviation of the logarithms. If a value is negative, it comes
            from that of the values, or from their top tenth where that lies further out.

    Examples:
        >>> losses = [1.0, 1.1, 0.9] * 10 + [50.0, 1.0]
        >>> report = fh.tap(lambda state, step: print("spike at", step))
        >>> _ = fh.fit(fh.State(), losses, lambda state, loss: loss, on_spike()(report))
        spike at 31
    """
    window = arguments.whole("window", window, minimum=2)
    return OnSpike(arguments.text("metric", metric), window, arguments.positive("factor", factor))


@attrs.frozen(repr=False)
class OnSpike(Remembering):
    watches: ClassVar[bool] = True
    metric: str
    window: int
    factor: float

    def memory_key(self, first_hook: str) -> str:
        return f"on_spike:{self.metric}"

    def observed(self, memory: Any, state: State) -> Any:
        try:
            value, recorded = metrics.read(state, self.metric)
        except metrics.MissingMetric:
            self._check_name(state)
            return memory
        if memory and recorded <= memory["seen"]:
            return memory
        recent = memory["values"][-self.window :] if memory else []
        enough = len(recent) >= min(self.window, _FEWEST_VALUES)
        if not math.isfinite(value) or (enough and _is_spike(value, recent, self.factor)):
            return {"seen": recorded, "fired": state.step, "values": []}
        values = FrozenList([*recent, value][-self.window :])
        return FrozenDict(seen=recorded, fired=None, values=values)

    def _check_name(self, state: State) -> None:
        """The metric may come later, as an evaluation's does, so only a likely slip is told."""
        alike = [name for name in state.metrics if name.count("/") == self.metric.count("/")]
        close = state.step == 1 and difflib.get_close_matches(self.metric, alike, cutoff=0.85)
        if close or state.step == state.max_steps:
            names = sorted(state.metrics)
            warn_once(self, f"{self!r} has seen no value; the recorded names are {names}")

    def fires(self, walk: Walk) -> bool:
        return bool((memory := walk.memory(self)) and memory["fired"] == walk.step)

    def __repr__(self) -> str:
        options = {"window": (self.window, 128), "factor": (self.factor, 6)}
        given = (f", {name}={now:g}" for name, (now, default) in options.items() if now != default)
        return f"on_spike({self.metric!r}{''.join(given)})"


def _is_spike(value: float, recent: Sequence[float], factor: float) -> bool:
    ordered, count = sorted(recent), len(recent)
    middle = (ordered[count // 2] + ordered[~(count // 2)]) / 2
    if value - middle <= factor * max(_LEAST_SHARE * abs(middle), _LEAST_SIZE):
        return False
    scale = _log if middle > 0 and ordered[0] >= 0 else float  # A loss spreads by its level.
    middle = scale(middle)
    rise = (scale(value) - middle) / factor
    # Half of the values are no nearer than these two, which settles most steps at no cost.
    near = (abs(scale(ordered[index]) - middle) for index in (count // 4 + 1, ~(count // 4 + 1)))
    if count >= 8 and rise <= _MAD_TO_SIGMA * min(near):
        return False
    deviation = _MAD_TO_SIGMA * statistics.median([abs(scale(one) - middle) for one in ordered])
    if scale is float:  # With no logarithm to even it out, a loss spreads further up than down.
        deviation = max(deviation, (ordered[~(count // 10)] - middle) / _TOP_TENTH_SIGMAS)
    # Where most values are one and the same, the highest shows what else is usual.
    return rise > (deviation or (scale(ordered[-1]) - middle) / 2)


def _log(value: float) -> float:
    return math.log(value) if value else -math.inf


@factory
def roll_back(folder: arguments.PathLike, *, margin: int = 20, limit: int = 10) -> Hook:
    """Put the models, optimizer state and extras back to an earlier checkpoint of this run.

    The step, the data, the generators, the learning rate, the best value and the logs go on, so
    the batches in between are skipped. It says so on the `fnhooks` logger, and records the total
    as `roll_backs`. With no checkpoint to use, it warns if the weights are finite, and raises
    `FloatingPointError` if not.

    Args:
        folder: Where `checkpoint` saves. It uses only checkpoints that the trigger asked for, not
            those of a pause, and none from a stretch that an earlier roll-back abandoned.
        margin: It takes the newest finite checkpoint that is so many steps old, since trouble
            starts before it shows. If none is, it takes the oldest.
        limit: One more roll-back than this raises `RuntimeError`.

    Examples:
        >>> state = fh.State(model := torch.nn.Linear(1, 1))
        >>> step = lambda state, n: {"bias": model.bias.data.fill_(n).item()}
        >>> hook = fh.chain(fh.every(10)(fh.checkpoint("run")), fh.at(35)(roll_back("run")))
        >>> fh.fit(state, range(1, 36), step, hook).metrics, model.bias.item()
        ({'bias': 35.0, 'roll_backs': 1}, 10.0)
    """
    path = stores.location("folder", folder)
    margin, limit = arguments.whole("margin", margin, 0), arguments.whole("limit", limit, 0)

    def open(scope: Scope) -> Iterator[Hook]:
        if ranks.world().alone:
            raise ValueError("roll_back needs every rank; take it out of main_process")
        shelf = folders.shelf(path)

        def start(state: State) -> None:
            shelf.abandoned = state.memory.get(_KEY, [])
            if not shelf.has_checkpoints and not folders.checkpoints(path):
                warn(f"roll_back has nothing to go back to: add checkpoint({describe(folder)})")

        def hook(state: State, step: int) -> tuple[State, bool]:
            done = state.memory.get(_KEY, [])
            if shelf.abandoned is None or (done and done[-1][1] == step):
                return state, False  # It is before the start, or another trigger came first.
            if len(done) >= limit:
                raise RuntimeError(
                    f"roll_back has gone back limit={limit} times, at steps "
                    f"{[end for _, end in done]}, and is asked again. Look at the data and the "
                    "rate, or raise the limit"
                )
            if (target := _restored(state, scope, shelf, margin)) is None:
                if not health.is_finite(state):
                    raise FloatingPointError(
                        f"the weights are not finite at step {step}, and {path} has no checkpoint "
                        "to go back to. Save one early, with (at(0) | every(n))(checkpoint(...))"
                    )
                warn(f"roll_back has no checkpoint to use at step {step}; training goes on")
                return state, False
            if scope.is_main:
                message = "fnhooks: rolled back from step %d to the weights of step %d"
                logging.getLogger("fnhooks").warning(message, step, target)
            shelf.abandoned = done = [*done, (target, step)]
            return state.remember(_KEY, done).record({"roll_backs": len(done)}), False

        scope.on_start(start)
        yield hook

    return managed(open, together=True)


def _restored(state: State, scope: Scope, shelf: folders.Shelf, margin: int) -> int | None:
    """Load the checkpoint that is to be used, and return its step."""
    steps = []
    if scope.is_main:
        shelf.wait()
        own = {s: e for s, e in shelf.entries(state.step - 1).items() if e.run_id == scope.run_id}
        steps = retention.candidates(own, shelf.keep, shelf.abandoned or ())
    steps = ranks.gather(steps, "the checkpoints to go back to")[0]
    old = [step for step in steps if step <= state.step - margin]
    for step in [*reversed(old), *steps[len(old) :]]:
        path = folders.checkpoint_path(shelf.folder, step)
        try:
            saved = files.read_together(path)
        except files.DamagedFile as error:
            warn(f"{error}; trying another checkpoint")
            continue
        if changed := bases.outgrown(saved, modules(state.model)):
            warn(f"{path} left out {changed}, which is trained now; trying another checkpoint")
        elif not health.non_finite(saved, health.trained(state)):
            feed = shared(Feeding).feed
            snapshots.go_back(state, saved, path, feed.cursor.contents.parts if feed else [])
            return step
    return None


@factory
def watchdog(seconds: float, *, exit: bool = True) -> Hook:
    """Print every thread's stack to stderr when no step has finished for so long, and exit.

    It works under any trigger, and also when the main thread is stuck in C code. It is off during
    `debug_shell` and after the run.

    Args:
        seconds: Longer than anything that may come between two steps: an evaluation, a save, a
            compilation, loading at the start, and `at_end`. It may take up to a second more.
        exit: Whether the process then exits with status 1, so that the job is started again.

    Examples:
        >>> fh.fit(fh.State(), "abc", lambda state, batch: None, watchdog(600)).step
        3
    """
    wanted = arguments.number("seconds", arguments.positive("seconds", seconds), 0, 1e9), bool(exit)

    def open(scope: Scope) -> Iterator[Hook]:
        scope.close_last(alarm.armed(wanted))
        scope.on_start(alarm.progress)
        scope.on_step(alarm.progress)
        yield chain()

    return declare(managed(open), stops=False)
