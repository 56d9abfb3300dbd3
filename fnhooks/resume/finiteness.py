"""Whether all that training needs is finite: parameters, moments and running statistics."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from toolz import get_in
from torch import nn

from fnhooks.base import notes, ranks
from fnhooks.base.kinds import modules, named
from fnhooks.state import State
from fnhooks.storage import optimizers
from fnhooks.wrappers import naming, tensors
from fnhooks.wrappers.tensors import all_finite

Name = tuple[str, str]  # Of a model and its tensor, or of an optimizer and its moment.


def trained_parameters(state: State) -> dict[Name, Any]:
    """A frozen parameter, or one that no optimizer holds, may be a mask of `-inf`."""
    found = {
        (name, key): parameter
        for name, model in modules(state.model).items()
        for key, parameter in naming.named_parameters(model)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    held = {id(p) for one in named(state.optimizer).values() for p in optimizers.parameters(one)}
    return {name: parameter for name, parameter in found.items() if id(parameter) in held} or found


def note_finite_buffers(run_notes: dict[str, Any], state: State) -> None:
    """Call it on all ranks, before the first step and after it, which may have filled a mask."""
    buffers = {
        (name, key): buffer
        for name, model in modules(state.model).items()
        for key, buffer in naming.named_buffers(model)
        if not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()
    }
    known = set(run_notes.get(notes.FINITE_BUFFERS, ()))
    masks = [
        name
        for name in _non_finite(buffers)
        if name not in known or (tensors.local(buffers[name]) < torch.inf).all()
    ]
    held, everyones = zip(*ranks.gather((list(buffers), masks), "the masks"), strict=True)
    run_notes[notes.FINITE_BUFFERS] = sorted(set().union(*held).difference(*everyones))


def is_finite(state: State) -> bool:
    """Of the trained parameters. All ranks must call it."""
    return all(
        ranks.gather(
            all_finite(trained_parameters(state).values()), "whether the weights are finite"
        )
    )


def checkpoint_test(run_notes: dict[str, Any], state: State) -> Callable[[dict[str, Any]], bool]:
    """A test of whether a checkpoint is finite. An older one does not list its statistics."""
    names, statistics = list(trained_parameters(state)), run_notes.get(notes.FINITE_BUFFERS, [])
    return lambda saved: not non_finite(saved, names, statistics)


def non_finite_elsewhere(content: dict[str, Any], names: Iterable[Name]) -> list[Name]:
    """Of a snapshot, what rank 0 cannot see: shards, and other ranks' own. All must call it."""
    rank = ranks.world().rank
    held = {name: get_in(path, content) for name, path in _paths(content, names).items()}
    found = _non_finite({name: one for name, one in held.items() if tensors.is_sharded(one)})
    if not found and content["ranks"][rank].keys() & {"own", "own_file"}:
        found = _non_finite({name: one for name, one in held.items() if torch.is_tensor(one)})
        found = [(f"rank {rank}'s {model}".strip(), key) for model, key in found[:1]]
    return sorted(set(itertools.chain(*ranks.gather(found, "finite shards"))))


def non_finite(
    saved: dict[str, Any], names: Iterable[Name], statistics: Iterable[Name] = ()
) -> list[Name]:
    """What is not finite in a checkpoint. For shards and ranks, that is what it says itself."""
    flagged = [(model, key) for model, key in saved.get("non_finite", ())]
    paths = _paths(saved, [*names, *flagged], statistics)
    stored = {name: get_in(path, saved) for name, path in paths.items()}
    whole = {name: value for name, value in stored.items() if isinstance(value, torch.Tensor)}
    found = {name for name in flagged if name not in whole} | set(_non_finite(whole))
    for part in saved.get("ranks", ()):  # The second release did not say whose they were.
        own = dict(part.get("own", ()))
        found.update(_non_finite({name: own[paths[name]] for name in whole if paths[name] in own}))
    return sorted(found)


def _paths(
    saved: dict[str, Any], names: Iterable[Name], statistics: Iterable[Name] = ()
) -> dict[Name, tuple[Any, ...]]:
    """The keys that lead to each tensor in a checkpoint. A single model has no name."""
    statistics = saved.get("notes", {}).get(notes.FINITE_BUFFERS, statistics)
    paths = {name: ("model", *filter(None, name)) for name in [*names, *statistics]}
    return paths | dict(_moments(saved))


def _moments(saved: dict[str, Any]) -> Iterator[tuple[Name, tuple[Any, ...]]]:
    for name in saved.get("optimizer_names") or [""]:
        path = ("optimizer", *filter(None, [name]), "state")
        states = get_in(path, saved)
        for index, own in states.items() if isinstance(states, dict) else ():
            for key in own if isinstance(own, dict) else ():
                yield (" ".join(path[:-1]), f"{index}.{key}"), (*path, index, key)


def _non_finite(tensors: dict[Name, Any]) -> list[Name]:
    floats = {k: v for k, v in tensors.items() if v.is_floating_point() or v.is_complex()}
    if all_finite(floats.values()):
        return []
    return [name for name, tensor in floats.items() if not all_finite([tensor])]
