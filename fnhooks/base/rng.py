"""Reading and restoring every random number generator, without drawing from any."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def capture() -> dict[str, Any]:
    """The state of the global generators: torch, `random`, and CUDA and NumPy where in use."""
    states: dict[str, Any] = {"torch": torch.get_rng_state(), "random": random.getstate()}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        states["cuda"] = torch.cuda.get_rng_state_all()
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = _plain(numpy.random.get_state(legacy=False))
    return states


def restore(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["random"])
    if "cuda" in states:
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])


def changed(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """The names of the global CPU generators that differ between two captures."""
    names = {name for name in ("random", "numpy") if before.get(name) != after.get(name)}
    return names if torch.equal(before["torch"], after["torch"]) else names | {"torch"}


def is_generator(value: Any) -> bool:
    if isinstance(value, torch.Generator) or type(value) is random.Random:
        return True
    module = sys.modules.get("numpy.random")
    return module is not None and isinstance(value, module.Generator | module.RandomState)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return _plain(generator.bit_generator.state)
    return _plain(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _plain(state: Any) -> Any:
    """NumPy's state with lists for arrays, so that it loads where NumPy is absent."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


@contextlib.contextmanager
def preserved(generators: Sequence[Any] = ()) -> Iterator[None]:
    """Put the global generators, and these, back as they were, however the block is left."""
    states, own = capture(), [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        restore(states)
        for generator, state in zip(generators, own, strict=True):
            set_state(generator, state)


def summary(generators: Sequence[Any]) -> list[Any]:
    """Their states, in a form that can be compared."""
    return [_plain(get_state(generator)) for generator in generators]
