"""Recording what a run has after each step, so that two runs can be compared.

`check_hook` and `check_resume` both compare an unbroken run with one that was cut and resumed.
Tensors change in place and are large, so a trace does not keep the values. It keeps a fingerprint
of each, which is text that is equal for equal values:

    trace[7] == {
        "metric": {"'loss'": "0.25"},
        "weights": {"'weight'": "<[4, 4] with checksum 9ae1c2f0>"},
        "extra": {"'kept'['counts']": "[3, 0, 1]"},
    }
"""

from __future__ import annotations

import dataclasses
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from toolz import valmap

import fnhooks as fh
from fnhooks.checkpoints.storage import weights
from fnhooks.engine import notes
from fnhooks.engine.kinds import by_name
from fnhooks.online.frames import FPS, FPS_STD
from fnhooks.state import has_ended
from fnhooks.wrappers import optim, tensors

Values: TypeAlias = dict[str, Mapping[Any, Any]]  # By kind, and then by name.
Trace: TypeAlias = dict[
    int, dict[str, dict[str, str]]
]  # By step, kind and key, as a message shows it.

UNNAMED = ""  # The name of a value that is the only one of its kind.

# Anything larger is shown as a checksum.
_MAX_TENSOR_ELEMENTS = 8
_MAX_ARRAY_CHARACTERS = 199


def record(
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
