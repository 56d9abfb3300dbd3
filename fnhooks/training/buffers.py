"""Undoing what a forward pass has done to a model's buffers, such as BatchNorm's statistics."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch
from torch import nn

from fnhooks.engine.kinds import modules_by_name
from fnhooks.state import State
from fnhooks.wrappers import naming


class SavedBuffer(NamedTuple):
    module: nn.Module
    name: str
    buffer: torch.Tensor
    value: torch.Tensor  # A copy of what the buffer held.


def save(state: State) -> list[SavedBuffer]:
    """Copy the buffers of all the state's models."""
    saved = []
    for model in modules_by_name(state.model).values():
        for module, name, buffer in naming.buffers_with_modules(model):
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                saved.append(SavedBuffer(module, name, buffer, buffer.detach().clone()))
    return saved


def restore(saved_buffers: list[SavedBuffer]) -> None:
    for saved in saved_buffers:
        # An expanded buffer refuses to be written to, so it cannot have changed either.
        with contextlib.suppress(RuntimeError):
            saved.buffer.detach().copy_(saved.value)
        setattr(saved.module, saved.name, saved.buffer)  # The module may have replaced it.
