"""In which precision a resumed step computes, and so how far its loss may be from the trace's.

The loss alone does not show that, since it is float32 under autocast. So `backprop` notes its
`autocast` in `Steps.compute_dtypes`, and for any other step, `Precision` watches the models.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from fnhooks.engine.kinds import modules_by_name
from fnhooks.engine.scope import Scope
from fnhooks.state import State
from fnhooks.training import metrics
from fnhooks.training.emitting import Steps
from fnhooks.wrappers import rng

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
