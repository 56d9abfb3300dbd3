"""Finding objects that count something during training, but save none of it.

A torchmetrics metric has an empty `state_dict` unless it is made persistent, so its counts would
silently start again after a resume. An empty `state_dict` alone proves nothing, since the object
may really have no state. So a run takes a digest of each such object's attributes as it starts, and
each checkpoint lists the objects whose digest has changed since. A resume warns of those.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from toolz import dissoc
from torch import nn

from fnhooks.data.fingerprints import digest
from fnhooks.engine.kinds import by_name
from fnhooks.extras import stateful
from fnhooks.state import State


def digests(state: State) -> dict[str, int]:
    """By name, a digest of each object that saves nothing. It changes when the counts do."""
    return {name: _digest(value) for name, value in _objects_that_save_nothing(state)}


def changed_since(first_digests: dict[str, int], state: State) -> list[str]:
    """The names of the objects that save nothing, and yet have changed."""
    return sorted(
        name
        for name, current in digests(state).items()
        if name in first_digests and current != first_digests[name]
    )


def _digest(value: Any) -> int:
    attributes = dissoc(getattr(value, "__dict__", {}), "training")
    # `digest` reads only the first items of a container, so it would miss that a long one grows.
    lengths = [len(item) for item in attributes.values() if isinstance(item, list | dict | set)]
    return digest([lengths, attributes], width=256)


def _objects_that_save_nothing(state: State) -> Iterator[tuple[str, Any]]:
    for name, value in [*by_name(state.model).items(), *state.extras.items()]:
        if isinstance(value, nn.Module):
            # Of a model's many modules without weights, only torchmetrics' are known to count.
            metrics = _torchmetrics_in(value, prefix=name or "model")
            for path, metric in metrics.items():
                if not metric.state_dict():
                    yield path, metric
            if metrics:
                continue
        if name in state.extras and _may_count(value) and _has_empty_state_dict(value):
            yield name, value


def _torchmetrics_in(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    submodules = module.named_modules(prefix=prefix)
    return {path: submodule for path, submodule in submodules if hasattr(submodule, "metric_state")}


def _may_count(extra: Any) -> bool:
    """False for the kinds of extra that are saved in another way: weights, generators and data."""
    if isinstance(extra, nn.Module) and next(extra.parameters(), None) is not None:
        return False
    return not (stateful.is_generator_or_namespace(extra) or hasattr(extra, "__iter__"))


def _has_empty_state_dict(extra: Any) -> bool:
    try:
        state_dict = extra.state_dict()
    except Exception:  # It may have none before its first step, which is for a save to report.
        return False
    return state_dict is None or (isinstance(state_dict, dict) and not state_dict)
