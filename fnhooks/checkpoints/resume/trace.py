"""The resume trace: a record of the steps after a checkpoint, which a resume checks itself against.

A run usually goes on for a while after its last checkpoint before it is killed. The resumed run
repeats those steps, so it can measure whether it is exact:

    first run     saves a checkpoint at step 100
                  notes the batch's fingerprint, the rates and the loss of steps 101 to 104
                  is killed at step 130
    second run    loads that checkpoint
                  compares its own steps 101 to 104 with those

If they agree, the resume is "verified". If step 102 has another batch, rate or loss, it is
"inexact", and the user is warned. If there is no trace, or a difference is expected, it is "not
verified". Equal batches alone never verify a resume, since the step may have lost state of its own.

A folder has one trace file. Its first line is a CRC-32 of the rest, which is JSON:

    {"of": [run id, step, elapsed seconds], "ranks": [[step, ...], ...]}

Each step is `[fingerprint, {"loss": 0.25}, {"optimizer.param_groups[0]": 0.001}]`.

To trace another value, add a last field to `StepRecord`, with a default: a trace has no version.
Fill it in `_record_step`, make it fit for JSON in `_on_host`, and test it in `_find_difference`.
Both runs call `_record_step` after the step function and before that step's hooks.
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
_NEAR_ZERO = "its losses are so near 0 that their difference may be rounding"


class StepRecord(NamedTuple):
    """One step on one rank. The file stores it as a list, in this order."""

    batch: int | None
    losses: dict[str, Any] | None  # None if the batch was fetched, but not trained on.
    rates: dict[str, Any] | None = None  # By parameter group.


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
        if failed:
            if ranks.is_main():  # The other ranks may be gone, and the device may be lost.
                with ranks.alone(), contextlib.suppress(RuntimeError):
                    self._write(operator.call)
        elif has_ended(state):
            self._remove_file()
        else:
            paused_at_the_checkpoint = self.checkpoint_id is not None and not self.steps
            if paused_at_the_checkpoint:  # The next batch may have been fetched, but no more.
                self._remove_file()  # If no batch was fetched, nothing is going to replace it.
                self.steps = [StepRecord(self.recorder.fingerprint, None)]
            self._write(operator.call)

    def _write(self, submit: Callable[..., object]) -> None:
        checkpoint_id = self.checkpoint_id
        if checkpoint_id is None:
            return
        self.checkpoint_id = None
        steps_by_rank = ranks.gather([_on_host(step) for step in self.steps], _GATHER_TOPIC)
        has_anything = any(step.batch or step.losses for step in steps_by_rank[0])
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
    if step.losses is None:
        return step
    return StepRecord(step.batch, metrics.to_host(step.losses), metrics.to_host(step.rates or {}))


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
        return [[StepRecord(*step) for step in steps] for steps in trace["ranks"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []


class _Comparison(NamedTuple):
    """How one step on one rank compares with the trace. If nothing can tell, it has neither."""

    has_same_loss: bool = False
    difference: str | None = None  # It goes on from "step 102 ...".
    excuse: str | None = None  # Why that difference may not be a fault.


class _RankReport(NamedTuple):
    """A rank's comparison, with the fields of its `ResumeStatus` on which the ranks must agree."""

    comparison: _Comparison
    warned: bool
    intended_change: str | None


class TraceChecker:
    """Compares the first steps of a resumed run with the trace, and sets the resume's outcome."""

    def __init__(
        self, run: Run, scope: Scope, checkpoint: Location, saved: Mapping[str, Any]
    ) -> None:
        """All ranks must call it."""
        self.run = run
        self.status = scope.shared(ResumeStatus)
        self.recorder = scope.shared(BatchRecorder)
        read_here = _read_file(checkpoint.parent, saved) if ranks.is_main() else []
        steps_by_rank = ranks.broadcast(read_here, _GATHER_TOPIC)
        rank = ranks.world().rank
        self.expected = steps_by_rank[rank] if rank < len(steps_by_rank) else []
        # All ranks check equally many steps, also a rank that the trace has nothing for.
        self.steps_to_check = len(steps_by_rank[0]) if steps_by_rank else 0
        self.first_step: int = saved["step"] + 1
        self.saved_limits = (saved["max_steps"], saved["max_counts"])
        self.steps_verified = 0  # Those that had the same loss on all ranks.
        self.has_compared_anything = False  # A batch or a loss, on this rank.
        self.saw_rounding = False
        self.precision = Precision(scope.shared(Steps).compute_dtypes)

    def start(self) -> None:
        self.status.has_trace = bool(self.expected)
        self.status.has_traced_steps = any(step.losses is not None for step in self.expected)
        if self.status.has_traced_steps:
            self.run.enter(self.precision.forward_hooks)
            Scope(self.run).on_start(self.precision.watch)
        self.recorder.watchers.add(self)
        self.run.scope.on_step(self._after_step, once=True)
        self.run.callbacks.on_stop.append(self._conclude)

    def _after_step(self, state: State, step_metrics: Mapping[str, Any]) -> None:
        self.precision.forward_hooks.close()
        index = state.step - self.first_step
        comparison = _Comparison()
        if index < len(self.expected):
            actual = _record_step(self.recorder, state, step_metrics)
            comparison = self._compare(self.expected[index], actual)
        if not self.has_compared_anything and index + 1 >= self.steps_to_check:
            self.status.trace_could_not_tell()
        agreed = self._agree_with_ranks(comparison)
        is_settled = self.status.warned or self.status.intended_change
        if agreed.difference:
            self._conclude(state, f"step {state.step} {agreed.difference}", agreed.excuse)
        elif is_settled or index + 1 >= self.steps_to_check:
            self._conclude(state)
        else:
            self.run.scope.on_step(self._after_step, once=True)

    def _agree_with_ranks(self, comparison: _Comparison) -> _Comparison:
        """Give all ranks the same status, and return the first difference that any has found."""
        status = self.status
        report = _RankReport(comparison, status.warned, status.intended_change)
        reports = ranks.gather(report, "a resume's check")
        status.warned = any(report.warned for report in reports)
        status.intended_change = _first_text(report.intended_change for report in reports)
        comparisons = [report.comparison for report in reports]
        if all(other.has_same_loss for other in comparisons):
            self.steps_verified += 1
        return _Comparison(
            difference=_first_text(other.difference for other in comparisons),
            excuse=_first_text(other.excuse for other in comparisons),
        )

    def _compare(self, expected: StepRecord, actual: StepRecord) -> _Comparison:
        comparison = self._find_difference(expected, actual)
        batch_may_be_another = expected.batch is None or expected.batch != actual.batch
        if batch_may_be_another and self.status.reason_for_other_batches:
            return comparison._replace(excuse=self.status.reason_for_other_batches)
        return comparison

    def _find_difference(self, expected: StepRecord, actual: StepRecord) -> _Comparison:
        batches_differ = self._batches_differ(expected, actual)
        if batches_differ is not None:
            self.has_compared_anything = True
        if batches_differ:
            if self.status.evidence:
                advice = f"Also, {self.status.evidence}"
            else:
                advice = (
                    f"The data draws on something that is not saved: seed it, or {EXTRAS_REMEDY}"
                )
            return _Comparison(difference=f"has another batch than it had. {advice}")
        comparison = _Comparison()
        expected_losses = expected.losses or {}
        actual_losses = actual.losses or {}
        if expected_losses.keys() & actual_losses.keys():
            self.has_compared_anything = True
            comparison = self._compare_losses(expected_losses, actual_losses)
        # Another rate explains another loss, so it is the one to name.
        rate_difference = self._compare_rates(expected.rates or {}, actual.rates or {})
        if rate_difference:
            return _Comparison(difference=rate_difference, excuse=self._reason_for_other_rates())
        return comparison

    def _reason_for_other_rates(self) -> str | None:
        """Why the rates may differ from the trace although nothing is wrong."""
        if self.status.reason_for_other_rates:
            return self.status.reason_for_other_rates
        limits = (self.run.state.max_steps, self.run.state.max_counts)
        if limits != self.saved_limits:  # A schedule may follow those.
            return "the run's length has changed"
        return None

    def _compare_rates(self, expected: dict[str, Any], actual: dict[str, Any]) -> str | None:
        actual_numbers = metrics.to_host(actual)
        for name in sorted(expected.keys() & actual.keys()):
            old = expected[name]
            new = actual_numbers[name]
            # A long schedule moves very little in a step. But a rate that is computed from the
            # loss or the gradients shares their rounding.
            tolerance = self.precision.tolerance()
            is_rounded = self.saw_rounding and math.isclose(old, new, rel_tol=tolerance)
            if math.isclose(old, new, rel_tol=1e-9) or is_rounded:
                continue
            return (
                f"has the learning rate {new:.9g} in {name}, and had {old:.9g}. If a scheduler "
                "sets it, give that to lr_schedule(...) or put it in State(extras=...), so that it "
                "is saved"
            )
        return None

    def _batches_differ(self, expected: StepRecord, actual: StepRecord) -> bool | None:
        """None if the fingerprints cannot tell."""
        if type(expected.batch) is not int or actual.batch is None:  # An older trace has a list.
            return None
        return expected.batch != actual.batch

    def _compare_losses(self, expected: dict[str, Any], actual: dict[str, Any]) -> _Comparison:
        actual_numbers = metrics.to_host(actual)
        for name in sorted(expected.keys() & actual.keys()):
            old = expected[name]
            new = actual_numbers[name]
            both_nan = old != old and new != new
            if old == new or both_nan:
                continue
            tolerance = self.precision.tolerance(actual[name])
            if not math.isclose(old, new, rel_tol=tolerance):
                # Such a loss may be the difference of larger terms, and so have their rounding.
                is_near_zero = abs(old - new) <= 1e-7
                return _Comparison(
                    difference=f"has {name}={new:.6g}, and had {old:.6g}. The step or a hook uses "
                    f"something that is not saved, such as a counter or a hidden state: "
                    f"{EXTRAS_REMEDY}. check_resume can find it",
                    excuse=_NEAR_ZERO if is_near_zero else None,
                )
            self.saw_rounding = True
        return _Comparison(has_same_loss=True)

    def _conclude(
        self, state: State, difference: str | None = None, excuse: str | None = None
    ) -> None:
        """Set the outcome and tell the user, unless that is done or no step has been taken."""
        status = self.status
        self.recorder.watchers.discard(self)
        if status.outcome or state.step < self.first_step:
            return
        if status.intended_change:
            self._not_verified(status.intended_change)
        elif difference and excuse:
            self._not_verified(excuse)
        elif status.warned:  # The user has had an `InexactResume` warning already.
            status.outcome = "inexact"
        elif difference:
            status.outcome = "inexact"
            cause = f". Another possible cause is that {status.possible_cause}"
            status.inexact(difference + cause if status.possible_cause else difference)
        elif reason := self._why_too_little_was_compared(state):
            self._not_verified(reason)
        else:
            self._verified()

    def _why_too_little_was_compared(self, state: State) -> str | None:
        if not self.status.has_traced_steps:
            if self.status.replay_differed:
                return "the replay gave another batch"
            return "no steps were noted after its checkpoint, so there is nothing to compare with"
        if not self.steps_verified:
            return "the step returns no loss to compare"
        if self.steps_verified == 1 and state.optimizer is not None:
            return "only one step was compared, and an update shows in the loss of the next"
        return None

    def _verified(self) -> None:
        self.status.outcome = "verified"
        steps = f"step {self.first_step}"
        if self.steps_verified > 1:
            steps = f"steps {self.first_step} to {self.first_step + self.steps_verified - 1}"
        caveat = ", but for rounding" if self.saw_rounding else ""
        if ranks.is_main():
            logger.info(
                "fnhooks: this resume is verified: the same as before in %s%s", steps, caveat
            )

    def _not_verified(self, reason: str) -> None:
        self.status.outcome = "not verified"
        if ranks.is_main():
            logger.info("fnhooks: this resume is not verified, since %s", reason)


def _first_text(texts: Iterable[str | None]) -> str | None:
    return next((text for text in texts if text), None)


# In which precision a resumed step computes, and so how far its loss may be from the trace's.
#
# The loss alone does not show that, since it is float32 under autocast. So `backprop` notes its
# `autocast` in `Steps.compute_dtypes`, and for any other step, `Precision` watches the models.


_HALF_DTYPES = {torch.float16, torch.bfloat16}


class Precision:
    """The precision of one run's step."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        self.dtypes = dtypes
        self.forward_hooks = contextlib.ExitStack()  # Closing it ends the watching.

    def watch(self, state: State) -> None:
        """Note the dtypes of the models' weights, and from now on those of their forward passes."""
        if not rng.accelerators():
            return
        for model in modules_by_name(state.model).values():
            self.dtypes.update(parameter.dtype for parameter in model.parameters())
            if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
                self.forward_hooks.enter_context(model.register_forward_pre_hook(_note_dtypes))

    def tolerance(self, loss: Any = None) -> float:
        """How far kernels that are not deterministic may move a loss within a few steps."""
        tolerances = [2e-5]
        if rng.accelerators():
            tolerances.append(2e-3)
            tolerances.extend(map(_half_tolerance, self.dtypes & _HALF_DTYPES))
        if metrics.is_half(loss):
            tolerances.append(_half_tolerance(loss.dtype))
        return max(tolerances)


def _half_tolerance(dtype: torch.dtype) -> float:
    return 4 * torch.finfo(dtype).eps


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
