"""The state of a generator, a `SimpleNamespace`, or an object with a `state_dict`."""

from __future__ import annotations

import copy
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch
from toolz import unique

from fnhooks.base import nested, rng
from fnhooks.base.kinds import has_state_dict, is_generator


class LoadsInPlace:
    """Marks an extra of ours whose `load_state_dict` copies into the tensors that it has."""


class OptionalExtra:
    """Marks an extra of ours that older checkpoints lack, so it may start afresh unannounced."""


def is_generator_or_namespace(value: Any) -> bool:
    """Whether it is saved though it has no `state_dict`."""
    return is_generator(value) or (isinstance(value, SimpleNamespace) and not has_state_dict(value))


def state_of(value: Any) -> Any:
    if not is_generator_or_namespace(value):
        return value.state_dict()
    if is_generator(value):
        return rng.get_state(value)
    return {name: state_of(one) if _has_state(one) else one for name, one in vars(value).items()}


def load(value: Any, saved: Any) -> None:
    if not is_generator_or_namespace(value):
        value.load_state_dict(saved)
    elif is_generator(value):
        rng.set_state(value, saved)
    else:
        held, filled = vars(value), set()
        for name, item in saved.items():
            live = held.get(name)
            if _has_state(live):
                load(live, item)
            elif id(live) in filled or not _filled(live, item):  # Two may begin as one object.
                held[name] = item
            filled.add(id(live))


def deep_copy(state: Any) -> Any:
    """A deep copy, also of tensors with a graph, which `deepcopy` refuses."""
    tensors = (leaf for leaf in nested.leaves(state) if isinstance(leaf, torch.Tensor))
    return copy.deepcopy(state, {id(tensor): tensor.detach().clone() for tensor in tensors})


def _has_state(value: Any) -> bool:
    return is_generator_or_namespace(value) or has_state_dict(value)


def fits(live: Any, saved: Any) -> bool:
    """Whether `live` is a tensor into which the saved one can be copied as it is."""
    if not isinstance(live, torch.Tensor) or getattr(saved, "dtype", None) != live.dtype:
        return False
    dense = live.layout == getattr(saved, "layout", live.layout) == torch.strided
    return dense and list(live.shape) == list(saved.shape) and live.is_contiguous()


def to_be_filled(value: Any, saved: Any) -> list[str]:
    """The keys of `saved` that an extra will copy into its own tensors on a device."""
    fills = (is_generator_or_namespace(value) and not is_generator(value)) or isinstance(
        value, LoadsInPlace
    )
    held = unique(state_of(value).items() if fills and saved else (), key=lambda item: id(item[1]))
    return [key for key, live in held if fits(live, saved.get(key)) and not live.is_cpu]


def _filled(live: Any, saved: Any) -> bool:
    """Put `saved` into `live` if it fits, since the script may know that one by another name."""
    if isinstance(live, torch.Tensor):
        if fit := fits(live, saved) and (saved.is_cpu or saved.device == live.device):
            live.detach().copy_(saved)
        return fit
    if type(live) is not type(saved):
        return False
    if isinstance(live, list | deque):
        live.clear()
        live.extend(saved)
    elif isinstance(live, dict | set):
        live.clear()
        live.update(saved)
    elif getattr(live, "ndim", 0) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
        live[...] = saved
    else:
        return False
    return True
