"""Leaving out a step whose loss or gradient is not finite."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from fnhooks.base import ranks
from fnhooks.resume import health
from fnhooks.state import State
from fnhooks.storage import optimizers as stored
from fnhooks.wrappers import naming
from fnhooks.wrappers.finite import all_finite

# So many skipped steps in a row are no bad batch, but weights that have been wrecked.
_LONGEST_STREAK = 10


def buffers_restorer(models: Iterable[Any]) -> Callable[[], None]:
    """A function that puts the buffers back as they are now, such as BatchNorm's statistics."""
    kept = [
        (module, name, buffer, buffer.detach().clone())
        for model in models
        if isinstance(model, nn.Module)
        for module, name, buffer in naming.buffers(model)
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]

    def restore() -> None:
        for module, name, buffer, before in kept:
            with contextlib.suppress(RuntimeError):  # An expanded one cannot have been written to.
                buffer.detach().copy_(before)
            setattr(module, name, buffer)

    return restore


def is_sound(loss: torch.Tensor, optimizers: Iterable[Any]) -> bool:
    """Whether the loss and every gradient are finite on all ranks."""
    gradients = [
        g for one in optimizers for p in stored.parameters(one) if (g := p.grad) is not None
    ]
    return all(ranks.gather(all_finite([loss, *gradients]), "whether to skip the step"))


def shows_its_loss(state: State) -> bool:
    """Whether a skipped step's loss is to be recorded, so that `on_spike` sees it.

    Skipping has dealt with a bad batch, but it cannot mend the weights.
    """
    streak = state.step + 1 - state.recorded_at.get("loss", 0)
    return not health.is_finite(state) or streak >= _LONGEST_STREAK
