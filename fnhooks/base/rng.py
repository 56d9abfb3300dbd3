"""Reading and restoring every random number generator, without drawing from any."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from toolz import dissoc

_seen: set[str] = set()  # The kinds of device that runs have had parameters on.


def accelerators() -> dict[str, Any]:
    """The module of each kind of device that is in use. Asking initialises none."""
    built_for = getattr(torch.accelerator.current_accelerator(), "type", "cuda")
    modules = {kind: getattr(torch, kind, None) for kind in {"cuda", built_for, *_seen}}
    # MPS cannot say whether it has been initialised.
    return {k: m for k, m in modules.items() if k in _seen or getattr(m, "is_initialized", bool)()}


def devices_in_use(tensors: Iterable[torch.Tensor]) -> dict[str, int]:
    """For each kind of accelerator, the device of the first tensor on it, or the current one."""
    found: dict[str, int] = {}
    for device in (tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)):
        found.setdefault(device.type, device.index or 0)
    _seen.update(kind for kind in found if hasattr(getattr(torch, kind, None), "get_rng_state"))
    return {k: getattr(m, "current_device", int)() for k, m in accelerators().items()} | found


def capture() -> dict[str, Any]:
    """The state of the global generators: torch, `random`, and accelerators and NumPy if in use."""
    states: dict[str, Any] = {"torch": torch.get_rng_state(), "random": random.getstate()}
    for kind, module in accelerators().items():
        many = hasattr(module, "get_rng_state_all")
        states[kind] = module.get_rng_state_all() if many else [module.get_rng_state()]
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = _plain(numpy.random.get_state(legacy=False))
    return states


def restore(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    if "random" in states:
        random.setstate(states["random"])
    for kind in states.keys() - {"torch", "random", "numpy"}:
        module = getattr(torch, kind, None)
        if hasattr(module, "set_rng_state_all"):  # It waits until the device is initialised.
            module.set_rng_state_all(states[kind][: module.device_count()])  # type: ignore[union-attr]
        elif module and kind in accelerators():
            module.set_rng_state(states[kind][0])
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])


def move(saved: Any, then: Mapping[str, int], now: Mapping[str, int]) -> None:
    """In every capture within `saved`, give today's device the generator of the one used then."""
    if not isinstance(saved, dict):
        return
    for kind in then.keys() & now.keys() & saved.keys() if "random" in saved else ():
        states, old, new = list(saved[kind]), then[kind], now[kind]
        states += [states[old]] * (new + 1 - len(states))
        states[old], states[new] = states[new], states[old]
        saved[kind] = states
    for inner in saved.values():
        move(inner, then, now)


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
def preserved(generators: Sequence[Any] = (), but: Sequence[str] = ()) -> Iterator[None]:
    """Put these generators back as they were after the block, and the global ones `but` some."""
    states, own = dissoc(capture(), *but), [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        restore(states)
        for generator, state in zip(generators, own, strict=True):
            set_state(generator, state)
