"""Noticing a model that is being trained although `model.eval()` has switched its dropout off."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fnhooks.engine.kinds import modules_by_name
from fnhooks.state import State


def is_wholly_in_eval_mode(model: Any) -> bool:
    if getattr(model, "training", True):
        return False
    return not any(module.training for module in model.modules())


def part_trained_in_eval_mode(state: State, updated: set[torch.Tensor] | None) -> str | None:
    """The name of a part that is trained with its dropout off, as a wrapped pretrained model is.

    Single layers and frozen backbones do not count, since users put them in eval mode on purpose.
    If `updated` is given, only those parameters count as trained.
    """
    for model in modules_by_name(state.model).values():
        trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
        if updated is not None:
            trained &= updated
        for name, part in model.named_modules():
            is_single_layer = next(part.children(), None) is None
            if part.training or is_single_layer:
                continue
            trained_in_part = trained.intersection(part.parameters())
            if not trained_in_part:
                continue
            holds_all_trained = trained_in_part == trained
            if holds_all_trained or any(map(_is_disabled_dropout, part.modules())):
                return name or type(model).__name__
    return None


def _is_disabled_dropout(module: nn.Module) -> bool:
    is_dropout = "Dropout" in type(module).__name__
    return is_dropout and bool(getattr(module, "p", 0)) and not module.training
