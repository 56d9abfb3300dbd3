"""Finding objects that change during a run although their `state_dict` is empty."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from toolz import dissoc
from torch import nn

from fnhooks.base import extras
from fnhooks.base.digests import digest
from fnhooks.base.kinds import named
from fnhooks.state import State


def _stateless(state: State) -> Iterator[tuple[str, Any]]:
    for owner, value in [*named(state.model).items(), *state.extras.items()]:
        if isinstance(value, nn.Module):
            # Of a model's many modules without weights, only torchmetrics' are known to count.
            inner = value.named_modules(prefix=owner or "model")
            metrics = {name: part for name, part in inner if hasattr(part, "metric_state")}
            yield from ((name, part) for name, part in metrics.items() if not part.state_dict())
            if metrics or owner not in state.extras or next(value.parameters(), None) is not None:
                continue
        if (
            owner in state.extras
            and not extras.is_plain(value)
            and not hasattr(value, "__iter__")
            and _saves_nothing(value)
        ):
            yield owner, value


def _saves_nothing(value: Any) -> bool:
    try:
        saved = value.state_dict()
    except Exception:  # It may have none before its first step, which is for a save to report.
        return False
    return saved is None or (isinstance(saved, dict) and not saved)


def summaries(state: State) -> dict[str, int]:
    """A digest of each such object, which changes when its counts do."""
    fields = {
        name: dissoc(getattr(part, "__dict__", {}), "training") for name, part in _stateless(state)
    }
    return {name: digest([_lengths(own), own], width=256) for name, own in fields.items()}


def _lengths(fields: dict[str, Any]) -> list[int]:
    return [len(value) for value in fields.values() if isinstance(value, list | dict | set)]
