"""Seeing that a model is in eval mode by mistake."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn


def all_in_eval_mode(models: Iterable[Any]) -> bool:
    for model in models:
        if getattr(model, "training", True) or any(part.training for part in model.modules()):
            return False
    return True


def trained_in_eval_mode(models: Iterable[Any]) -> str | None:
    """The name of a part that is trained with its dropout off, as a wrapped pretrained one is.

    Single layers in eval mode, and frozen backbones, are left so on purpose.
    """
    for model in (model for model in models if isinstance(model, nn.Module)):
        trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
        for name, part in model.named_modules():
            if part.training or next(part.children(), None) is None:
                continue
            inside = trained.intersection(part.parameters())
            dropouts = (m for m in part.modules() if "Dropout" in type(m).__name__)
            if inside and (
                inside == trained or any(getattr(m, "p", 0) and not m.training for m in dropouts)
            ):
                return name or type(model).__name__
    return None
