"""The witness: what the steps after a checkpoint were, for a resume to compare its own with."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import operator
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fnhooks import metrics
from fnhooks.base import fingerprints, ranks, rng
from fnhooks.base.kinds import is_scalar
from fnhooks.base.resume_status import DECLARE
from fnhooks.context import RunContext, context_of
from fnhooks.data.feed import BatchRecorder
from fnhooks.run.runtime import Runtime
from fnhooks.run.scope import Scope
from fnhooks.state import State, has_ended
from fnhooks.storage import stores
from fnhooks.storage.stores import Location

NAME, STEPS = ".fnhooks-witness", 4


class Seen(NamedTuple):
    """One step on one rank."""

    batch: fingerprints.Fingerprint | None
    losses: dict[str, Any] | None  # None: the batch was only fetched.


def _seen(recorder: BatchRecorder, values: Mapping[str, Any]) -> Seen:
    losses = {k: v for k, v in values.items() if "loss" in k.lower() and is_scalar(v)}
    return Seen(recorder.fingerprint, losses)


def _subject(saved: Mapping[str, Any]) -> list[Any]:
    """What tells a checkpoint from all others, also from an earlier one of its run and step."""
    return [saved["run_id"], saved["step"], saved["timing"]["elapsed"]]


class TraceWriter:
    """Notes the steps after each checkpoint of one folder. Its failure never stops a run."""

    def __init__(self, scope: Scope, folder: Location, submit: Callable[..., object]) -> None:
        self.scope, self.path, self.submit = scope, folder / NAME, submit
        self.subject: list[Any] | None = None  # Of the checkpoint whose steps are being noted.
        self.steps: list[Seen] = []
        self.recorder = context_of(scope).batch_recorder

    def follow(self, saved: Mapping[str, Any]) -> None:
        self.subject, self.steps = _subject(saved), []
        if self not in self.recorder.watchers:
            self.recorder.watchers.add(self)
            self.scope.on_step(self._note, once=True)

    def _note(self, state: State, values: Mapping[str, Any]) -> None:
        self.steps.append(_seen(self.recorder, values))
        if self.subject and len(self.steps) < STEPS:
            return self.scope.on_step(self._note, once=True)
        self.recorder.watchers.discard(self)
        self._write(self.submit)

    def close(self, state: State, failed: bool) -> None:
        """Call it when no save is under way."""
        self.recorder.watchers.discard(self)
        if failed:
            if ranks.is_main():
                with ranks.alone(), contextlib.suppress(RuntimeError):  # The device may be lost.
                    self._write(operator.call)
        elif has_ended(state):
            self._remove()
        else:
            if self.subject and not self.steps:  # It has paused at the checkpoint.
                self._remove()
                self.steps = [Seen(self.recorder.fingerprint, None)]
            self._write(operator.call)

    def _write(self, submit: Callable[..., object]) -> None:
        subject, self.subject = self.subject, None
        if subject is None:
            return
        mine = [(s.batch, s.losses and metrics.to_host(s.losses)) for s in self.steps]
        steps = ranks.gather(mine, "the witness")
        if ranks.is_main() and any(batch or losses for batch, losses in steps[0]):
            submit(self._store, json.dumps({"of": subject, "ranks": steps}).encode())

    def _store(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            stores.replace(self.path, lambda f: f.write(b"%d\n%s" % (zlib.crc32(content), content)))

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            if ranks.is_main():
                self.path.unlink(missing_ok=True)


def _read(folder: Location, saved: Mapping[str, Any]) -> list[list[Seen]]:
    """For each rank, the steps that followed this checkpoint."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with (folder / NAME).open("rb") as file:
            checksum, _, content = file.read().partition(b"\n")
        if int(checksum) == zlib.crc32(content) and (found := json.loads(content))[
            "of"
        ] == _subject(saved):
            return [[Seen(*step) for step in steps] for steps in found["ranks"]]
    return []


class TraceChecker:
    """Compares the first steps of a resumed run with the witness, and gives the verdict."""

    def __init__(
        self, run: Runtime, context: RunContext, checkpoint: Location, saved: Mapping[str, Any]
    ) -> None:
        found = _read(checkpoint.parent, saved) if ranks.is_main() else None
        everyones = ranks.gather(found, "the witness")[0] or [[]]
        rank = ranks.world().rank
        self.expected = everyones[rank] if rank < len(everyones) else []
        self.first, self.count = saved["step"] + 1, len(everyones[0])
        self.agreed = 0  # The steps in which all ranks have found the same.
        self.rounded = False
        self.run, self.status, self.recorder = run, context.resume_status, context.batch_recorder
        self.status.has_trace = bool(self.expected)
        self.recorder.watchers.add(self)
        run.on_next_step(self._check)
        run.callbacks.on_stop.append(self.conclude)

    def _check(self, state: State, values: Mapping[str, Any]) -> None:
        index, status = state.step - self.first, self.status
        found = (
            self._compare(index, _seen(self.recorder, values))
            if index < len(self.expected)
            else None
        )
        mine = found, status.warned, status.intended_change, status.reason_not_verified
        findings, warned, *reasons = zip(*ranks.gather(mine, "a resume's check"), strict=True)
        firsts = (next(filter(None, column), None) for column in (findings, *reasons))
        status.warned, (difference, status.intended_change, status.reason_not_verified) = (
            any(warned),
            firsts,
        )
        self.agreed += set(findings) == {""}
        if not (difference or status.warned or status.intended_change) and index + 1 < self.count:
            return self.run.on_next_step(self._check)
        self.conclude(state, difference and f"step {state.step} {difference}")

    def _compare(self, index: int, now: Seen) -> str | None:
        """What differs: "" for nothing, and None where nothing could be compared."""
        then, differs = self.expected[index], None
        names = (then.losses or {}).keys() & (now.losses or {}).keys()
        if then.batch is not None and now.batch is not None:
            # A loss that varies vouches for the text and floats, which may be names and durations.
            vouches = then.losses is None or any(s.losses != then.losses for s in self.expected)
            differs = fingerprints.differ(then.batch, now.batch, in_detail=not vouches)
        if differs:
            remedy = f"The data draws on something that is not saved: seed it, or {DECLARE}"
            evidence = self.status.evidence
            return f"has another batch than it had. {f'Also, {evidence}' if evidence else remedy}"
        for name in sorted(names):
            assert then.losses and now.losses
            old, new = then.losses[name], metrics.to_host(now.losses)[name]
            if old == new or (old != old and new != new):
                continue
            if not math.isclose(old, new, rel_tol=_tolerance(now.losses[name]), abs_tol=1e-7):
                return (
                    f"has {name}={new:.6g}, and had {old:.6g}. The step or a hook uses something "
                    f"that is not saved, such as a counter or a hidden state: {DECLARE}. "
                    "check_resume can find it"
                )
            self.rounded = True
        return "" if names or differs is not None else None

    def conclude(self, state: State, difference: str | None = None) -> None:
        status = self.status
        self.recorder.watchers.discard(self)
        if status.outcome or state.step < self.first:
            return
        reason_not_verified = status.intended_change or (difference and status.reason_not_verified)
        if (difference or status.warned) and not reason_not_verified:
            status.outcome = "inexact"
            if not status.warned:
                status.inexact(str(difference))
        elif self.agreed and not reason_not_verified:
            status.outcome = "verified"
            steps = f"step {self.first}"
            if self.agreed > 1:
                steps = f"steps {self.first} to {self.first + self.agreed - 1}"
            _say("verified: the same as before in %s%s", steps, self.rounded * ", but for rounding")
        else:
            status.outcome = "not verified"
            _say(
                "not verified, since %s",
                reason_not_verified or "no steps were noted after its checkpoint",
            )


def _tolerance(loss: Any) -> float:
    """How far kernels that are not deterministic may move a loss within a few steps."""
    if isinstance(loss, torch.Tensor) and metrics.is_half(loss):
        return 4 * torch.finfo(loss.dtype).eps
    return 2e-3 if rng.accelerators() else 2e-5


def _say(message: str, *values: object) -> None:
    if ranks.is_main():
        logging.getLogger("fnhooks").info(f"fnhooks: this resume is {message}", *values)
