"""Recording what a run has after each step, so that two runs can be compared.

`check_hook` and `check_resume` both compare an unbroken run with one that was cut and resumed.
Tensors change in place and are large, so a trace does not keep the values. It keeps a fingerprint
of each, which is text that is equal for equal values:

    trace[7] == {
        "metric": {"loss": "0.25"},
        "weights": {"weight": "<[4, 4] with checksum 9ae1c2f0>", "bias": "[0.5, 0.0, 0.0, 1.0]"},
    }

Each check chooses its own kinds ("metric", "weights") and names, since they appear in its messages.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from toolz import valmap

import fnhooks as fh
from fnhooks.checkpoints.storage import weights
from fnhooks.engine import notes
from fnhooks.engine.kinds import by_name
from fnhooks.wrappers import optim, tensors

Values: TypeAlias = Mapping[str, Mapping[Any, Any]]  # By kind, and then by name.
StepRecord: TypeAlias = dict[str, dict[Any, str]]  # The fingerprints of one step's `Values`.
Trace: TypeAlias = dict[int, StepRecord]  # By step.

UNNAMED = ""  # The name of a value that is the only one of its kind.

# Anything larger is shown as a checksum.
_MAX_TENSOR_ELEMENTS = 8
_MAX_ARRAY_CHARACTERS = 199


def record(scope: fh.Scope, trace: Trace, values_of: Callable[[fh.State], Values]) -> None:
    """Add `values_of(state)` to the trace after each step, once all hooks have done their work."""

    def add_step(state: fh.State) -> None:
        by_kind = values_of(state)
        trace[state.step] = {kind: valmap(fingerprint, by_kind[kind]) for kind in by_kind}

    scope.on_step(lambda state, metrics: scope.defer(add_step, last=True))


class Difference(NamedTuple):
    kind: str
    name: Any
    expected: str  # A fingerprint, or "absent".
    actual: str


def first_difference(expected: StepRecord, actual: StepRecord) -> Difference | None:
    """The first value in which two runs differ at one step, in the order of recording."""
    for kind in expected:
        for name in expected[kind] | actual[kind]:
            expected_text = expected[kind].get(name, "absent")
            actual_text = actual[kind].get(name, "absent")
            if expected_text != actual_text:
                return Difference(kind, name, expected_text, actual_text)
    return None


class StateContents(NamedTuple):
    """The parts of a state that a resume must not change."""

    metrics: dict[str, Any]  # Only those that were recorded at this step.
    memory: dict[str, Any]
    weights: Any  # The model's `state_dict`, one for each name if there are several, or None.
    optimizers: dict[str, Any]
    extras: dict[str, Any]


def contents_of(state: fh.State) -> StateContents:
    metrics = {
        name: value
        for name, value in state.metrics.items()
        if state.recorded_at.get(name) == state.step
    }
    # A log writes a row when the run pauses, so its sums differ after a resume by design.
    memory = {
        key: value
        for key, value in state.memory.items()
        if not key.startswith((notes.LOG_PREFIX, notes.MEAN_PREFIX))
    }
    return StateContents(
        metrics=metrics,
        memory=memory,
        weights=weights.state_dict_of(state.model),
        optimizers=valmap(_optimizer_state, by_name(state.optimizer)),
        extras=weights.state_dict_of(state.extras),
    )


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
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fingerprint(fields)
    if isinstance(value, torch.Tensor):
        return _tensor_fingerprint(value)
    if hasattr(value, "tolist"):
        return _array_fingerprint(value)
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


def _array_fingerprint(array: Any) -> str:
    text = repr(array.tolist())
    if len(text) <= _MAX_ARRAY_CHARACTERS:
        return text
    return f"<array with checksum {zlib.crc32(text.encode()):08x}>"
