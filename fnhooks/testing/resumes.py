"""`check_resume`, which shows that a user's own script resumes exactly, or says why it does not.

The script is a function `train(hook, folder)`. The hook that we give it records a trace of every
step, and pauses or ends the run. With `steps=6, cuts=[2]`, the script is called three times:

    the unbroken run    steps 1 to 6
    the cut run         steps 1 and 2, after which the hook pauses and saves to the folder
                        steps 3 to 6, in a second call that resumes from the folder

The two traces must be equal. If they are not, a second unbroken run tells whether the resume is at
fault, or whether the script is not deterministic in the first place.

`check_hook` compares traces too. Tensors change in place and are large, so a trace keeps only a
fingerprint of each value, which is text that is equal for equal values:

    trace[7] == {"metric": {"'loss'": "0.25"}, "extra": {"'kept'['counts']": "[3, 0, 1]"}}
"""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, SupportsInt, TypeAlias

import attrs
import torch
from toolz import valmap

import fnhooks as fh
from fnhooks.checkpoints.storage import files, folders, stores, weights
from fnhooks.data.feed import feed_of
from fnhooks.engine import arguments, notes, ranks
from fnhooks.engine.kinds import by_name
from fnhooks.engine.messages import warn
from fnhooks.online.streams import FPS, FPS_STD
from fnhooks.schedules import listed
from fnhooks.state import has_ended
from fnhooks.wrappers import optim, parallel, rng, tensors

Train = Callable[[fh.Hook, Path], object]

_DEFAULT_STEPS = 20
_LONGEST_EPOCH = 100  # By default, a run is lengthened to cross epochs of at most so many steps.
_REMEMBER = "keep it with state.remember(key, value), or in State(extras=...), as a SimpleNamespace"
# For each kind of value in a trace, what to do if it is the first to differ.
_REMEDIES = {
    "batch": "The data keeps something that a resume cannot see, such as a count of passes or a "
    "shuffle in place. Work its order out in set_epoch(epoch), or give it a state_dict",
    "learning rate": "Give the scheduler to lr_schedule(...), so that it is saved. If you count "
    "steps for a warm-up yourself, use state.step",
    "generator": "Something draws random numbers at other times after a resume, such as on its "
    "first call. Draw them before fit, or by state.step",
    "weights": "The step uses something that is not saved, such as a generator or counter of its "
    f"own; {_REMEMBER}",
    "optimizer": "The optimizer keeps something outside its state_dict, or a hook changes it",
    "extra": "Its state_dict leaves something out, or its load_state_dict does not put it back",
    "metric": f"It is computed from something that is not saved; {_REMEMBER}",
    "memory": f"A hook counts in a closure, on self or under at_start; {_REMEMBER}",
    "stop": f"A hook decides from something that is not saved; {_REMEMBER}",
}


def check_resume(
    train: Train, *, steps: SupportsInt | None = None, cuts: Iterable[SupportsInt] | None = None
) -> None:
    """Raise `AssertionError` unless your own script resumes bit for bit.

    The check runs the script unbroken, and then paused and resumed at each cut. The error gives the
    cut, the first step that differs, what differed first, and the likely remedy. A warning that the
    resume may not be exact becomes a note on that error. Every step takes one second on the run's
    clock. The check leaves no files.

    Args:
        train: `train(hook, folder)` seeds and builds everything anew, chains `hook` with its own,
            and calls `fit` or `running` with `resume=folder`. The hook saves, pauses and watches.
        steps: The step at which the hook ends each run, unless the run ends earlier. By default
            20, or one step beyond the second epoch if an epoch has at most 100 steps.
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
    max_steps = None  # With None, the hook chooses the length by the epochs.
    if steps is not None:
        max_steps = arguments.integer("steps", steps, minimum=2)
    given_cuts = None
    if cuts is not None:
        max_steps = max_steps or _DEFAULT_STEPS
        given_cuts = _checked_cuts(cuts, max_steps)

    with rng.preserved():
        unbroken = _run_script(train, max_steps)
        last_step = max(unbroken.trace, default=0)
        if last_step <= max(given_cuts or [1]):
            raise ValueError(f"train must run beyond the cuts, but it ended at step {last_step}")
        for cut in given_cuts or _default_cuts(last_step, unbroken.first_epoch_steps or last_step):
            _check_cut(train, max_steps, cut, unbroken.trace)


def _checked_cuts(cuts: Iterable[SupportsInt] | SupportsInt, max_steps: int) -> list[int]:
    steps = [arguments.integer("each of cuts", cut) for cut in listed(cuts)]
    if not steps or max(steps) >= max_steps:
        raise ValueError(f"cuts must hold steps below steps={max_steps}, got {steps}")
    return steps


def _default_cuts(last_step: int, epoch_length: int) -> list[int]:
    mid_epoch = (epoch_length + 1) // 2
    cuts = (1, mid_epoch, epoch_length, epoch_length + mid_epoch)
    return sorted({min(cut, last_step - 1) for cut in cuts})  # A step must follow each cut.


def _check_cut(train: Train, max_steps: int | None, cut: int, unbroken: Trace) -> None:
    with _collecting_resume_warnings() as resume_warnings:
        resumed = _run_script(train, max_steps, cut=cut)
    mismatch = _first_mismatch_on_any_rank(unbroken, resumed.trace)
    if mismatch is None:
        return
    repeated = _run_script(train, max_steps)
    without_cut = _first_mismatch_on_any_rank(unbroken, repeated.trace)
    if without_cut:
        error = AssertionError(
            f"train is not deterministic: two unbroken runs differ at step {without_cut.step}, "
            f"first in their {without_cut.text}. Seed and build everything inside train, record no "
            "times, and on a GPU call torch.use_deterministic_algorithms(True)"
        )
    else:
        error = AssertionError(
            f"cut after step {cut}, the resumed run differs at step {mismatch.step}, first in its "
            f"{mismatch.text}. {_REMEDIES[mismatch.kind]}"
        )
    for warning in resume_warnings:
        error.add_note(warning)
    raise error


@contextlib.contextmanager
def _collecting_resume_warnings() -> Iterator[list[str]]:
    """Hold back the warnings that a resume may not be exact, since the check settles that."""
    collected: list[str] = []
    show_warning = warnings.showwarning

    def collect(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if isinstance(message, fh.InexactResume):
            collected.append(str(message))
        else:
            show_warning(message, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("always", fh.InexactResume)
        warnings.showwarning = collect
        yield collected


def _first_mismatch_on_any_rank(expected: Trace, actual: Trace) -> Difference | None:
    by_rank = _gather(first_difference(expected, actual), "a difference")
    return min((mismatch for mismatch in by_rank if mismatch is not None), default=None)


def _run_script(train: Train, max_steps: int | None, *, cut: int | None = None) -> _Watcher:
    """Make one whole run: in one call of `train`, or in two with a pause at the step `cut`."""
    trace: Trace = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(_gather(temporary, "a folder")[0])  # All ranks use that of rank 0.
        if cut is not None:
            _Watcher(trace, folder, max_steps, pause_at=cut).run(train)
        watcher = _Watcher(trace, folder, max_steps, must_resume=cut is not None)
        watcher.run(train)
        _gather(None, "the folder's removal")
    return watcher


def _gather(value: Any, what: str) -> list[Any]:
    """Each rank's value, between two runs."""
    with ranks.use_world(parallel.world_for_new_run()):
        return ranks.gather(value, what)


@attrs.define(eq=False)
class _Watcher:
    """The hook for one call of `train`. It records each step, and pauses or ends the run."""

    trace: Trace
    folder: Path
    max_steps: int | None
    pause_at: int | None = None
    must_resume: bool = False

    scope: fh.Scope = attrs.field(init=False, repr=False)  # It is set while the run is open.
    has_started: bool = False
    first_epoch_steps: int = 0
    seconds: float = 0.0
    # The checkpoint of the pause, with its path, from the pause until the run has closed.
    unwritten: tuple[stores.Location, files.PendingWrite] | None = None

    def run(self, train: Train) -> None:
        train(fh.managed(self.open, together=True), self.folder)
        if not self.has_started:
            raise ValueError("train must chain the hook that it is given with its own")
        del self.scope  # Let go of this call's model before the next call builds another.

    def open(self, scope: fh.Scope) -> Iterator[fh.Hook]:
        self.scope = scope
        scope.set_clock(self.clock)
        scope.on_start(self.on_start)
        scope.on_step(self.record_epoch)
        record_trace(scope, self.trace, self.causes)
        scope.on_stop(self.on_stop)
        scope.close_last(self.writing_checkpoint())
        yield self.hook

    def clock(self) -> float:
        """Only steps move this clock, so that timers and speeds are the same in every run."""
        steps_begun = self.scope.state.step
        if self.scope.training:
            steps_begun += 1
        self.seconds = max(self.seconds, steps_begun)
        return self.seconds

    def on_start(self, state: fh.State) -> None:
        self.has_started = True
        if self.must_resume and not self.scope.resumed_from:
            raise ValueError("train must pass resume=folder to fit or running")

    def record_epoch(self, state: fh.State, metrics: object) -> None:
        if (state.epoch, state.epoch_step) <= (1, 0):  # An epoch's last step begins the next one.
            self.first_epoch_steps = state.step

    def hook(self, state: fh.State, step: int) -> tuple[fh.State, bool]:
        if step == self.pause_at:
            return state.pause("check_resume"), True
        if step < (self.max_steps or _DEFAULT_STEPS):
            return state, False
        feed = feed_of(self.scope)
        goes_by_epochs = self.max_steps is None and feed is not None and not feed.is_one_shot
        if goes_by_epochs and _should_reach_third_epoch(state):
            return state, False
        if goes_by_epochs and state.epoch == 0 and not self.must_resume:
            warn(
                "check_resume reached no epoch's end, so what happens there is not checked; "
                "give it less data, or more steps"
            )
        return state.evolve(stop_reason="check_resume"), True

    def causes(self, state: fh.State) -> Values:
        """What goes into a step, and so may explain a difference in what comes out of it."""
        return {
            "batch": {UNNAMED: state.batch},
            "learning rate": {UNNAMED: [group.get("lr") for group in _groups(state)]},
            "generator": self.generator_hashes(),
        }

    def generator_hashes(self) -> dict[Any, int]:
        """A hash of each RNG state: the global generators by name, and the data's by number."""
        rng_states: dict[Any, Any] = dict(rng.capture())
        feed = feed_of(self.scope)
        if feed:
            for number, generator in enumerate(feed.cursor.data_parts.generators):
                rng_states[number] = rng.get_state(generator)
        return {name: hash(fingerprint(value)) for name, value in rng_states.items()}

    def on_stop(self, state: fh.State) -> None:
        if state.paused:
            self.scope.defer(self.prepare_checkpoint, last=True)

    def prepare_checkpoint(self, state: fh.State) -> None:
        path = folders.checkpoint_path(self.folder, state.step)
        script_has_saved = ranks.broadcast(path.exists(), "a checkpoint of the script's")
        if not script_has_saved:
            for_pruning = {"non_finite": [], "scheduled": False, "milestone": False}
            content = self.scope.snapshot() | for_pruning
            self.unwritten = (path, files.prepare(path, content, buffers={}))

    @contextlib.contextmanager
    def writing_checkpoint(self) -> Iterator[None]:
        """Write the checkpoint last of all, since the script may be saving to this folder too."""
        is_main = self.scope.is_main  # By the end, the run has left its group of ranks.
        yield
        if self.unwritten and is_main:
            path, write = self.unwritten
            if not path.exists():
                write()


def _should_reach_third_epoch(state: fh.State) -> bool:
    """Whether to go on, since the third epoch has not begun and epochs are short.

    An unsaved thing that steps once an epoch, such as a scheduler, shows only after the second.
    """
    has_reached_it = (state.epoch, state.epoch_step) >= (2, 1)
    epoch_length = max(state.epoch_step, state.steps_per_epoch or 0)  # As far as it is known.
    return not has_reached_it and epoch_length <= _LONGEST_EPOCH


def _groups(state: fh.State) -> Iterator[dict[str, Any]]:
    for optimizer in by_name(state.optimizer).values():
        yield from getattr(optimizer, "param_groups", ())


Values: TypeAlias = dict[str, Mapping[Any, Any]]  # By kind, and then by name.
Trace: TypeAlias = dict[
    int, dict[str, dict[str, str]]
]  # By step, kind and key, as a message shows it.

UNNAMED = ""  # The name of a value that is the only one of its kind.

# Anything larger is shown as a checksum.
_MAX_TENSOR_ELEMENTS = 8
_MAX_ARRAY_CHARACTERS = 199


def record_trace(
    scope: fh.Scope, trace: Trace, causes: Callable[[fh.State], Values] | None = None
) -> None:
    """Add to the trace after each step, once all hooks have done their work.

    `causes(state)` gives more values to compare. They come first, and so are reported first.
    """

    def add_step(state: fh.State) -> None:
        by_kind = (causes(state) if causes else {}) | _contents_of(state)
        trace[state.step] = {kind: _fingerprints(by_kind[kind]) for kind in by_kind}

    scope.on_step(lambda state, metrics: scope.defer(add_step, last=True))


def _fingerprints(values: Mapping[Any, Any]) -> dict[str, str]:
    by_key = {}
    for name, value in values.items():
        for key, leaf in _leaves("" if name == UNNAMED else repr(name), value):
            by_key[key] = fingerprint(leaf)
    return by_key


def _leaves(where: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Take apart dicts, and lists that hold some, so that a difference is named by its key."""
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from _leaves(f"{where}[{key!r}]", item)
    else:
        yield where, value


class Difference(NamedTuple):
    """Where two traces first differ. The step comes first, so that `min` gives the earliest."""

    step: int
    kind: str
    text: str


def first_difference(expected: Trace, actual: Trace) -> Difference | None:
    for step in sorted(expected.keys() | actual.keys()):
        if step not in expected or step not in actual:
            return Difference(step, "stop", "stop: only one of them takes this step")
        for kind, values in expected[step].items():
            for name in values | actual[step][kind]:
                was = values.get(name, "absent")
                now = actual[step][kind].get(name, "absent")
                if now != was:
                    label = f"{kind} {name}".strip()
                    return Difference(step, kind, f"{label}: {now[:120]}, not {was[:120]}")
    return None


def _contents_of(state: fh.State) -> Values:
    """The parts of a state that a resume must not change."""
    # A pause records the frame rate and writes a log's row, so those differ after it by design.
    metrics = {
        name: value
        for name, value in state.metrics.items()
        if state.recorded_at.get(name) == state.step and name not in (FPS, FPS_STD)
    }
    memory = {
        key: value
        for key, value in state.memory.items()
        if not key.startswith((notes.LOG_PREFIX, notes.MEAN_PREFIX))
    }
    best = {f"best {name}": best for name, best in state.best.items()}
    return {
        "weights": weights.state_dict_of(state.model) or {},
        "optimizer": valmap(_optimizer_state, by_name(state.optimizer)),
        "extra": weights.extras_to_save(state.extras),
        "metric": metrics | best,
        "memory": memory,
        "stop": {UNNAMED: has_ended(state)},
    }


def _optimizer_state(optimizer: Any) -> list[dict[str, Any]]:
    """The parameter groups, with each parameter replaced by its state, such as Adam's moments."""
    parameter_states = optim.parameter_states(optimizer)
    groups = []
    for group in getattr(optimizer, "param_groups", ()):
        states = [parameter_states.get(parameter) for parameter in group["params"]]
        groups.append(group | {"params": states})
    return groups


def fingerprint(value: Any) -> str:
    """Text that is equal for equal values, where NaN equals NaN.

    Small values stay readable, and large ones become a checksum.
    """
    if isinstance(value, Mapping):
        entries = [f"{key!r}: {fingerprint(entry)}" for key, entry in value.items()]
        return "{" + ", ".join(sorted(entries)) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(fingerprint, value))) + "}"
    if isinstance(value, list | tuple | deque):
        return "[" + ", ".join(map(fingerprint, value)) + "]"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return fingerprint([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, torch.Tensor):
        return _tensor_fingerprint(value)
    if hasattr(value, "tolist"):
        text = repr(value.tolist())
        is_short = len(text) <= _MAX_ARRAY_CHARACTERS
        return text if is_short else f"<array with checksum {zlib.crc32(text.encode()):08x}>"
    text = repr(value)
    if " at 0x" in text:  # An address differs from run to run.
        return type(value).__name__
    return text


def _tensor_fingerprint(tensor: torch.Tensor) -> str:
    tensor = tensors.local_shard(tensor)
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "<no values>"
    tensor = tensor.detach().to_dense().cpu()
    if tensor.numel() <= _MAX_TENSOR_ELEMENTS:
        return repr(tensor.tolist())
    checksum = zlib.crc32(tensors.bytes_of(tensor))
    return f"<{list(tensor.shape)} with checksum {checksum:08x}>"
