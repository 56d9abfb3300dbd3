"""The resume trace: a record of the steps after a checkpoint, which a resume checks itself against.

A run usually goes on for a while after its last checkpoint before it is killed. The resumed run
repeats those steps, so it can measure whether it is exact:

    first run     saves a checkpoint at step 100
                  notes the batch's checksum, the rates and the loss of steps 101 to 104
                  is killed at step 130
    second run    loads that checkpoint
                  compares its own steps 101 to 104 with those

If the losses and rates agree, the resume is "verified". If step 102 has another, it is "inexact":
the user is warned, and the checkpoint is never pruned. If there is no trace, or a difference is
expected, it is "not verified". The batch's checksum decides nothing, and only names the cause.

A folder has one trace file. Its first line is a CRC-32 of the rest, which is JSON:

    {"of": [run id, step, elapsed seconds], "ranks": [[step, ...], ...]}

Each step is `[checksum, {"loss": 0.25}, {"optimizer.param_groups[0]": 0.001}]`.
"""

from __future__ import annotations

import contextlib
import json
import math
import operator
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from fnhooks.checkpoints.storage import stores
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.data.feed import BatchRecorder
from fnhooks.data.resume_status import EXTRAS_REMEDY, ResumeStatus
from fnhooks.engine import ranks
from fnhooks.engine.kinds import is_scalar, modules_by_name
from fnhooks.engine.messages import logger
from fnhooks.engine.scope import Scope
from fnhooks.state import State, has_ended
from fnhooks.training import metrics, optimizer_settings
from fnhooks.training.emitting import Steps
from fnhooks.wrappers import optim, rng

if TYPE_CHECKING:
    from fnhooks.loop import Run

FILE_NAME = ".fnhooks-witness"
TRACED_STEPS = 4
_GATHER_TOPIC = "the resume trace"
_INEXACT_NOTE = "inexact_from"  # The steps of the checkpoints at which inexact resumes began.


class StepRecord(NamedTuple):
    """One step on one rank. The file stores it as a list, in this order."""

    batch: int | None
    losses: dict[str, Any]
    rates: dict[str, Any]  # By parameter group.


def _record_step(
    recorder: BatchRecorder, state: State, step_metrics: Mapping[str, Any]
) -> StepRecord:
    """The step that has just been taken, before any hook has changed the rates."""
    rates = {}
    for name, group in optimizer_settings.groups(state).items():
        if is_scalar(group.get("lr")):
            rates[name] = optim.rate_value(group["lr"])
    return StepRecord(recorder.fingerprint, _losses(metrics.flattened(step_metrics)), rates)


def _losses(values: Mapping[str, Any]) -> dict[str, Any]:
    """`loss` alone if there is one, since an `avg_loss` beside it may be only for display."""
    if is_scalar(values.get("loss")):
        return {"loss": values["loss"]}
    return {k: v for k, v in values.items() if "loss" in k.lower() and is_scalar(v)}


def _checkpoint_id(saved: Mapping[str, Any]) -> list[Any]:
    """What tells a checkpoint from all others, also from an earlier one of its run and step."""
    return [saved["run_id"], saved["step"], saved["timing"]["elapsed"]]


class TraceWriter:
    """Records the steps after each checkpoint of one folder. A failed write never stops a run."""

    def __init__(self, scope: Scope, folder: Location, submit: Callable[..., object]) -> None:
        """`submit(function, *args)` makes the call, either at once or on the saving thread."""
        self.scope = scope
        self.path = folder / FILE_NAME
        self.submit = submit
        self.recorder = scope.shared(BatchRecorder)
        self.checkpoint_id: list[Any] | None = None  # None unless a trace is under way.
        self.steps: list[StepRecord] = []

    def begin(self, saved: Mapping[str, Any]) -> None:
        """Trace the steps that follow this checkpoint."""
        self.checkpoint_id = _checkpoint_id(saved)
        self.steps = []
        # Batches are fingerprinted only while the recorder has a watcher.
        if self not in self.recorder.watchers:  # Otherwise `_after_step` is registered already.
            self.recorder.watchers.add(self)
            self.scope.on_step(self._after_step, once=True)

    def cancel(self) -> None:
        """Drop the trace that is under way, as its checkpoint has failed or a newer one is due."""
        self.checkpoint_id = None

    def _after_step(self, state: State, step_metrics: Mapping[str, Any]) -> None:
        self.steps.append(_record_step(self.recorder, state, step_metrics))
        if self.checkpoint_id and len(self.steps) < TRACED_STEPS:
            self.scope.on_step(self._after_step, once=True)
        else:
            self.recorder.watchers.discard(self)
            self._write(self.submit)

    def close(self, state: State, failed: bool) -> None:
        """Write as much of the trace as there is. Call it when no save is under way."""
        self.recorder.watchers.discard(self)
        paused_at_the_checkpoint = self.checkpoint_id is not None and not self.steps
        if failed:
            if ranks.is_main():  # The other ranks may be gone, and the device may be lost.
                with ranks.alone(), contextlib.suppress(RuntimeError):
                    self._write(operator.call)
        elif has_ended(state) or paused_at_the_checkpoint:
            self._remove_file()
        else:
            self._write(operator.call)

    def _write(self, submit: Callable[..., object]) -> None:
        checkpoint_id = self.checkpoint_id
        if checkpoint_id is None:
            return
        self.checkpoint_id = None
        steps_by_rank = ranks.gather([_on_host(step) for step in self.steps], _GATHER_TOPIC)
        has_anything = any(step.losses or step.rates for step in steps_by_rank[0])
        if ranks.is_main() and has_anything:
            content = json.dumps({"of": checkpoint_id, "ranks": steps_by_rank}).encode()
            submit(self._write_file, content)

    def _write_file(self, content: bytes) -> None:
        with_checksum = b"%d\n%s" % (zlib.crc32(content), content)
        with contextlib.suppress(OSError):
            stores.write_atomically(self.path, lambda file: file.write(with_checksum))

    def _remove_file(self) -> None:
        if ranks.is_main():
            with contextlib.suppress(OSError):
                self.path.unlink(missing_ok=True)


def _on_host(step: StepRecord) -> StepRecord:
    return StepRecord(step.batch, metrics.to_host(step.losses), metrics.to_host(step.rates))


def _read_file(folder: Location, saved: Mapping[str, Any]) -> list[list[StepRecord]]:
    """For each rank, the steps that followed this checkpoint. Empty if there is no such trace."""
    try:
        with (folder / FILE_NAME).open("rb") as file:
            checksum, _, content = file.read().partition(b"\n")
        if int(checksum) != zlib.crc32(content):
            return []
        trace = json.loads(content)
        if trace["of"] != _checkpoint_id(saved):
            return []
        return [[_read_step(*step) for step in steps] for steps in trace["ranks"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _read_step(batch: Any, losses: Any, rates: Any = None) -> StepRecord:
    """A stored step may lack its losses and rates, and have a list in place of a checksum."""
    return StepRecord(batch if isinstance(batch, int) else None, losses or {}, rates or {})


def steps_to_spare(scope: Scope) -> set[int]:
    """The checkpoints at which a resume began that was inexact, or is still being checked."""
    steps = set(scope.notes.get(_INEXACT_NOTE, ()))
    status = scope.shared(ResumeStatus)
    if status.step is not None and status.outcome is None:
        steps.add(status.step)
    return steps


class _Finding(NamedTuple):
    """How one step on one rank compares with the trace."""

    has_same_loss: bool = False
    difference: str = ""  # It goes on from "step 102 ...".
    doubt: str = ""  # Why the comparison can tell nothing.


class TraceChecker:
    """Compares the first steps of a resumed run with the trace, and sets the resume's outcome."""

    def __init__(self, run: Run, checkpoint: Location, saved: Mapping[str, Any]) -> None:
        """All ranks must call it."""
        self.run = run
        scope = run.scope
        self.status = scope.shared(ResumeStatus)
        self.recorder = scope.shared(BatchRecorder)
        read_here = _read_file(checkpoint.parent, saved) if ranks.is_main() else []
        steps_by_rank = ranks.broadcast(read_here, _GATHER_TOPIC)
        rank = ranks.world().rank
        self.expected = steps_by_rank[rank] if rank < len(steps_by_rank) else []
        # All ranks check equally many steps, also a rank that the trace has nothing for.
        self.steps_to_check = len(steps_by_rank[0]) if steps_by_rank else 0
        self.saved_step: int = saved["step"]
        self.saved_limits = (saved["max_steps"], saved["max_counts"])
        self.steps_verified = 0  # Those that had the same loss on all ranks.
        self.saw_rounding = False
        self.dtypes = scope.shared(Steps).compute_dtypes
        self.forward_hooks = contextlib.ExitStack()  # Closing it ends the watching of dtypes.

    def start(self) -> None:
        self.status.step = self.saved_step
        self.status.has_traced_losses = any(step.losses for step in self.expected)
        if self.status.has_traced_losses:
            self.run.enter(self.forward_hooks)
            Scope(self.run).on_start(self._watch_dtypes)
        self.recorder.watchers.add(self)
        self.run.scope.on_step(self._after_step, once=True)
        self.run.callbacks.on_stop.append(self._conclude)

    def _watch_dtypes(self, state: State) -> None:
        """Note the dtypes of the models' weights, and from now on those of their forward passes."""
        if not rng.accelerators():
            return
        for model in modules_by_name(state.model).values():
            self.dtypes.update(parameter.dtype for parameter in model.parameters())
            if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
                self.forward_hooks.enter_context(model.register_forward_pre_hook(_note_dtypes))

    def _after_step(self, state: State, step_metrics: Mapping[str, Any]) -> None:
        self.forward_hooks.close()
        steps_taken = state.step - self.saved_step
        finding = _Finding()
        if self.status.intended_change:
            finding = _Finding(doubt=self.status.intended_change)
        elif steps_taken <= len(self.expected):
            actual = _record_step(self.recorder, state, step_metrics)
            finding = self._compare(self.expected[steps_taken - 1], actual)

        reports = ranks.gather((finding, self.status.warned), "a resume's check")
        findings, warned = zip(*reports, strict=True)
        self.status.warned = any(warned)
        if all(other.has_same_loss for other in findings):
            self.steps_verified += 1
        difference = max(other.difference for other in findings)  # Any text is more than "".
        doubt = max(other.doubt for other in findings)
        if difference or doubt or steps_taken >= self.steps_to_check:
            self._conclude(state, difference, doubt)
        else:
            self.run.scope.on_step(self._after_step, once=True)

    def _compare(self, expected: StepRecord, actual: StepRecord) -> _Finding:
        on_host = _on_host(actual)
        loss_tolerance = _tolerance(self.dtypes, actual.losses.values())
        loss = _first_change(expected.losses, on_host.losses, loss_tolerance)
        if not loss and _first_change(expected.losses, on_host.losses, 0):
            self.saw_rounding = True
        # A long schedule moves very little in a step. But a rate that is computed from the loss or
        # the gradients shares their rounding.
        rate_tolerance = _tolerance(self.dtypes) if self.saw_rounding else 1e-9
        rate = _first_change(expected.rates, on_host.rates, rate_tolerance)

        is_batch_known = expected.batch is not None and actual.batch is not None
        is_same_batch = is_batch_known and expected.batch == actual.batch
        if (loss or rate) and not is_same_batch and self.status.reason_for_other_batches:
            return _Finding(doubt=self.status.reason_for_other_batches)
        if rate:  # Another rate explains another loss, so it is the one to name.
            return self._other_rate(*rate)
        if loss:
            return _other_loss(*loss, is_other_batch=is_batch_known and not is_same_batch)
        return _Finding(has_same_loss=bool(expected.losses.keys() & actual.losses.keys()))

    def _other_rate(self, name: str, old: float, new: float) -> _Finding:
        if self.status.reason_for_other_rates:
            return _Finding(doubt=self.status.reason_for_other_rates)
        limits = (self.run.state.max_steps, self.run.state.max_counts)
        if limits != self.saved_limits:  # A schedule may follow those.
            return _Finding(doubt="the run's length has changed")
        return _Finding(
            difference=f"has the learning rate {new:.9g} in {name}, and had {old:.9g}. If a "
            "scheduler sets it, give that to lr_schedule(...) or put it in State(extras=...), so "
            "that it is saved"
        )

    def _conclude(self, state: State, difference: str = "", doubt: str = "") -> None:
        """Set the outcome and tell the user, unless that is done or no step has been taken."""
        status = self.status
        self.recorder.watchers.discard(self)
        if status.outcome or state.step <= self.saved_step:
            return
        # An update shows only in the loss of the step after it.
        steps_needed = 1 if state.optimizer is None else 2
        if not doubt and (difference or status.warned):
            self._inexact(f"step {state.step} {difference}")
        elif doubt or self.steps_verified < steps_needed:
            reason = doubt or "too few losses were noted after its checkpoint to compare with"
            self._tell("not verified", f", since {reason}")
        else:
            steps = f"step {state.step}"
            if self.steps_verified > 1:
                steps = f"steps {self.saved_step + 1} to {state.step}"
            caveat = ", but for rounding" if self.saw_rounding else ""
            self._tell("verified", f": the same as before in {steps}{caveat}")

    def _inexact(self, fact: str) -> None:
        self.status.outcome = "inexact"
        self.run.notes[_INEXACT_NOTE] = [*self.run.notes.get(_INEXACT_NOTE, ()), self.saved_step]
        if self.status.warned:
            return
        if self.status.possible_cause:
            fact += f". Another possible cause is that {self.status.possible_cause}"
        self.status.inexact(f"{fact}. The checkpoint of step {self.saved_step} is kept for good")

    def _tell(self, outcome: str, detail: str) -> None:
        self.status.outcome = outcome
        if ranks.is_main():
            logger.info("fnhooks: this resume is %s%s", outcome, detail)


def _first_change(
    before: dict[str, float], now: dict[str, float], tolerance: float
) -> tuple[str, float, float] | None:
    """The first name whose number has changed, with the old number and the new."""
    for name in sorted(before.keys() & now.keys()):
        old = before[name]
        new = now[name]
        both_nan = math.isnan(old) and math.isnan(new)
        if not both_nan and not math.isclose(old, new, rel_tol=tolerance):
            return name, old, new
    return None


def _other_loss(name: str, old: float, new: float, *, is_other_batch: bool) -> _Finding:
    if is_other_batch:
        return _Finding(
            difference=f"has another batch than it had, and {name}={new:.6g} for {old:.6g}. The "
            f"data draws on something that is not saved: seed it, or {EXTRAS_REMEDY}"
        )
    if abs(old - new) <= 1e-7:  # It may be the difference of larger terms, with their rounding.
        return _Finding(doubt="its losses are so near 0 that their difference may be rounding")
    return _Finding(
        difference=f"has {name}={new:.6g}, and had {old:.6g}. The step or a hook uses something "
        f"that is not saved, such as a counter or a hidden state: {EXTRAS_REMEDY}. check_resume "
        "can find it"
    )


# In which precision a resumed step computes, and so how far its loss may be from the trace's.
#
# The loss alone does not show that, since it is float32 under autocast. So `backprop` notes its
# `autocast` in `Steps.compute_dtypes`, and for any other step, `_note_dtypes` watches the models.


_HALF_DTYPES = {torch.float16, torch.bfloat16}


def _tolerance(step_dtypes: set[torch.dtype], losses: Iterable[Any] = ()) -> float:
    """How far kernels that are not deterministic may move a loss within a few steps."""
    least = 2e-5
    half_dtypes = {loss.dtype for loss in losses if metrics.is_half(loss)}
    if rng.accelerators():
        least = 2e-3
        half_dtypes |= step_dtypes & _HALF_DTYPES
    return max((4 * torch.finfo(dtype).eps for dtype in half_dtypes), default=least)


def _note_dtypes(model: nn.Module, inputs: Any) -> None:
    if torch.compiler.is_compiling():  # The graph must be the one that the first run had.
        return
    scope = Scope.current()
    if scope is None or not scope.training:
        return
    dtypes = scope.shared(Steps).compute_dtypes
    # By now FSDP2 has gathered the weights, in the dtype of its mixed precision.
    dtypes.update(parameter.dtype for parameter in model.parameters())
    for device_type in ("cpu", *rng.accelerators()):
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            dtypes.add(torch.get_autocast_dtype(device_type))
