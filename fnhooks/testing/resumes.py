"""`check_resume`: proof that a user's own script resumes exactly, or the reason why not."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, SupportsInt

from toolz import valmap

import fnhooks as fh
from fnhooks.base import arguments, notes, ranks, rng
from fnhooks.base.kinds import named
from fnhooks.base.messages import warn
from fnhooks.context import context_of
from fnhooks.online.frames import FPS, FPS_STD
from fnhooks.state import has_ended
from fnhooks.storage import files, folders, weights
from fnhooks.testing.traces import fingerprint, optimizer_state
from fnhooks.wrappers import distributed

Train = Callable[[fh.Hook, Path], object]
Trace = dict[int, dict[str, dict[str, str]]]  # By step, by kind of thing, and by name.

_STEPS, _LONGEST_EPOCH = 20, 100
_NO_EPOCHS_END = (
    "check_resume reached no epoch's end, so what happens there is not checked; "
    "give it less data, or more steps"
)
_REMEMBER = "keep it with state.remember(key, value), or in State(extras=...), as a SimpleNamespace"
# In the order of cause and effect within a step.
_REMEDIES = {
    "batch": "The data keeps something that a resume cannot see, such as a count of passes or a "
    "shuffle in place. Work its order out in set_epoch(epoch), or give it a state_dict",
    "learning rate": "Give the scheduler to lr_schedule(...), so that it is saved. If you count "
    "steps for a warm-up yourself, use state.step",
    "generator": "Something draws random numbers at other times after a resume, such as on its "
    "first call. Draw them before fit, or by state.step",
    "weights": "The step uses something that is not saved: a generator or counter of its own, a "
    "plain attribute of a module, or a mode or requires_grad that was changed on the way. Make it "
    f"a buffer, change it under once_reached, or {_REMEMBER}",
    "optimizer": "The optimizer keeps something outside its state_dict, or a hook changes it",
    "extra": "Its state_dict leaves something out, or its load_state_dict does not put it back",
    "metric": f"It is computed from something that is not saved; {_REMEMBER}",
    "memory": f"A hook counts in a closure, on self or under at_start; {_REMEMBER}",
    "stop": f"A hook decides from something that is not saved; {_REMEMBER}",
}


class _Difference(NamedTuple):
    step: int
    kind: str
    text: str


def check_resume(
    train: Train, *, steps: SupportsInt | None = None, cuts: Iterable[SupportsInt] | None = None
) -> None:
    """Raise `AssertionError` unless your own script resumes bit for bit.

    It runs the script unbroken, and then paused and resumed at each cut. The error gives the cut,
    the first step that differs, what differed first, and the likely remedy. A warning that the
    resume may not be exact becomes a note on that error. Every step takes one second on the run's
    clock. It leaves no files.

    Args:
        train: `train(hook, folder)` seeds and builds everything anew, chains `hook` with its own,
            and calls `fit` or `running` with `resume=folder`. The hook saves, pauses and watches.
        steps: The step at which the hook ends each run, unless the run ends earlier. By default
            20, or one step beyond the second epoch if an epoch has at most 100.
        cuts: The steps to pause at. By default: the first, one in mid-epoch, an epoch's last, and
            one in a later epoch.

    Examples:
        >>> def train(hook, folder):
        ...     calls = iter(range(100))
        ...     step = lambda state, batch: {"calls": next(calls)}
        ...     return fh.fit(fh.State(), "abc", step, hook, max_epochs=9, resume=folder)
        >>> check_resume(train)
        Traceback (most recent call last):
        AssertionError: cut after step 1, the resumed run differs at step 2, first in its metric...
    """
    arguments.function("train", train, "hook, folder")
    given = steps is not None or cuts is not None
    steps = _STEPS if steps is None else arguments.whole("steps", steps, minimum=2)
    listed = cuts if cuts is None or isinstance(cuts, Iterable) else [cuts]
    asked = None if listed is None else [arguments.whole("each of cuts", cut) for cut in listed]
    if asked is not None and not 0 < max(asked, default=0) < steps:
        raise ValueError(f"cuts must hold steps below steps={steps}, got {asked}")
    with rng.preserved():
        unbroken, epoch_ends = _attempts(train, steps if given else None, None, tell=not cuts)
        last = max(unbroken, default=0)
        limit = steps if given else None
        if last <= max(asked or [1]):
            raise ValueError(f"train must run beyond the cuts, but it ended at step {last}")
        for cut in asked or _chosen(last, epoch_ends):
            with _doubts_held_back() as doubts:
                resumed, _ = _attempts(train, limit, cut)
            if found := _on_any_rank(_first_difference(unbroken, resumed)):
                again = _on_any_rank(_first_difference(unbroken, _attempts(train, limit, None)[0]))
                error = AssertionError(_message(cut, found, again))
                for doubt in doubts:
                    error.add_note(doubt)
                raise error


@contextlib.contextmanager
def _doubts_held_back() -> Iterator[list[str]]:
    """Collect the warnings that a resume may not be exact, since the check settles that."""
    doubts, show = list[str](), warnings.showwarning

    def collect(message: Warning | str, *where: Any, **options: Any) -> None:
        if isinstance(message, fh.InexactResume):
            doubts.append(str(message))
        else:
            show(message, *where, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("always", fh.InexactResume)
        warnings.showwarning = collect
        yield doubts


def _message(cut: int, found: _Difference, unbroken: _Difference | None) -> str:
    if unbroken:
        return (
            f"train is not deterministic: two unbroken runs differ at step {unbroken.step}, first "
            f"in their {unbroken.text}. Seed and build everything inside train, record no times, "
            "and on a GPU call torch.use_deterministic_algorithms(True)"
        )
    return (
        f"cut after step {cut}, the resumed run differs at step {found.step}, first in its "
        f"{found.text}. {_REMEDIES[found.kind]}"
    )


def _chosen(last: int, epoch_ends: list[int]) -> list[int]:
    end = epoch_ends[0] if epoch_ends else last
    later = end + (end + 1) // 2 if epoch_ends else last - 1
    return sorted({min(cut, last - 1) for cut in (1, (end + 1) // 2, end, later)})


def _on_any_rank(found: _Difference | None) -> _Difference | None:
    with ranks.among(distributed.current_world()):
        return min(filter(None, ranks.gather(found, "a difference")), default=None)


def _first_difference(expected: Trace, found: Trace) -> _Difference | None:
    for step in sorted(expected.keys() | found.keys()):
        if step not in found or step not in expected:
            return _Difference(step, "stop", "stop: only one of them takes this step")
        for kind in _REMEDIES:
            then, now = expected[step][kind], found[step][kind]
            for name in then | now:
                if (old := then.get(name, "absent")) != (new := now.get(name, "absent")):
                    label = f"{kind} {name!r}" if name else kind
                    return _Difference(step, kind, f"{label}: {new[:120]}, not {old[:120]}")
    return None


def _attempts(
    train: Train, steps: int | None, cut: int | None, tell: bool = False
) -> tuple[Trace, list[int]]:
    """One whole run: in one call of `train`, or in two with a pause between."""
    trace: Trace = {}
    epochs: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as own:
        with ranks.among(distributed.current_world()):
            folder = Path(ranks.gather(own, "a folder")[0])
        for pause, resumes in [(None, False)] if cut is None else [(cut, False), (None, True)]:
            watcher = _Watcher(folder, steps, pause, resumes, trace, epochs)
            train(fh.managed(watcher.open, together=True), folder)
            if not watcher.started:
                raise ValueError("train must chain the hook that it is given with its own")
            del watcher.scope  # The next attempt is not to hold this one's model.
            if tell and watcher.fell_short:
                # Of a length that the user has chosen, it is only worth a note.
                (logging.getLogger("fnhooks").warning if steps else warn)(_NO_EPOCHS_END)
        with ranks.among(distributed.current_world()):
            ranks.wait("the folder's removal")
    return trace, [step for step, epoch in epochs.items() if epochs.get(step + 1, epoch) > epoch]


class _Watcher:
    def __init__(
        self,
        folder: Path,
        steps: int | None,
        pause: int | None,
        resumes: bool,
        trace: Trace,
        epochs: dict[int, int],  # The epoch that each step's batch belongs to.
    ) -> None:
        self.folder, self.steps, self.pause, self.resumes = folder, steps, pause, resumes
        self.trace, self.epochs = trace, epochs
        self.started, self.fell_short, self.now = False, False, 0.0
        self.write: files.PendingWrite | None = None

    def open(self, scope: fh.Scope) -> Iterator[fh.Hook]:
        self.scope = scope
        scope.set_clock(self.clock)
        scope.on_start(self.start)
        scope.on_step(self.after_training)
        scope.on_stop(lambda state: scope.defer(self.save, last=True) if state.paused else None)
        scope.close_last(self.writing())
        yield self.hook

    def clock(self) -> float:
        """Only steps move it, so that timers and speeds are the same in every run."""
        self.now = max(self.now, self.scope.state.step + self.scope.training)
        return self.now

    def start(self, state: fh.State) -> None:
        self.started = True
        if self.resumes and not self.scope.resumed_from:
            raise ValueError("train must pass resume=folder to fit or running")

    def after_training(self, state: fh.State, own: object) -> None:
        self.epochs[state.step] = state.epoch - (state.epoch_step == 0)
        self.scope.defer(self.note, last=True)

    def hook(self, state: fh.State, step: int) -> tuple[fh.State, bool]:
        if step == self.pause:
            return state.pause("check_resume"), True
        if step < (self.steps or _STEPS):
            return state, False
        feed = context_of(self.scope).feed
        has_epochs = feed is not None and not feed.one_shot
        # What steps once an epoch shows that it was not saved only after the second.
        is_enough = (state.epoch, state.epoch_step) >= (2, 1)
        in_reach = max(state.epoch_step, state.steps_per_epoch or 0) <= _LONGEST_EPOCH
        if self.steps is None and has_epochs and in_reach and not is_enough:
            return state, False
        self.fell_short = has_epochs and not state.epoch
        return state.evolve(stop_reason="check_resume"), True

    def note(self, state: fh.State) -> None:
        feed = context_of(self.scope).feed
        own = dict(enumerate(map(rng.get_state, feed.cursor.data_parts.generators if feed else [])))
        # What a pause changes by design: a log writes a row, and a stop records the frame rate.
        memory = {k: v for k, v in state.memory.items() if not k.startswith(notes.LOG_PREFIX)}
        fresh = (k for k in state.metrics if state.recorded_at.get(k) == state.step)
        metrics = {k: state.metrics[k] for k in fresh if k not in (FPS, FPS_STD)}
        models = named(state.model).items()
        seen = {
            "batch": {"": state.batch},
            "learning rate": {"": _rates(state)},
            "generator": {k: hash(fingerprint(v)) for k, v in (rng.capture() | own).items()},
            "weights": {
                f"{n}.{k}".lstrip("."): v
                for n, m in models
                for k, v in weights.state_dict_of(m).items()
            },
            "optimizer": {k: optimizer_state(v) for k, v in named(state.optimizer).items()},
            "extra": weights.state_dict_of(state.extras),
            "metric": metrics | {f"best {name}": best for name, best in state.best.items()},
            "memory": memory,
            "stop": {"": has_ended(state)},
        }
        self.trace[state.step] = {kind: valmap(fingerprint, one) for kind, one in seen.items()}

    def save(self, state: fh.State) -> None:
        self.path = folders.checkpoint_path(self.folder, state.step)
        if not ranks.gather(self.path.exists(), "a checkpoint of the script's")[0]:
            self.write = files.prepare(self.path, self.scope.snapshot(), buffers={})

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Last of all, since the script may be saving to this folder too."""
        is_main = self.scope.is_main
        yield
        if self.write and is_main and not self.path.exists():
            self.write()


def _rates(state: fh.State) -> list[Any]:
    optimizers = named(state.optimizer).values()
    return [group.get("lr") for one in optimizers for group in getattr(one, "param_groups", ())]
