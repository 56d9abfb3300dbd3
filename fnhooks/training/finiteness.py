"""Whether all that training needs is finite: parameters, optimizer moments and running statistics.

A resume or a roll-back must not go to a checkpoint that has NaN in it. But not every infinity is a
fault, since an attention mask is full of `-inf` on purpose. So only these tensors are tested: the
parameters that are trained, the optimizers' moments, and the buffers that began finite.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from toolz import get_in
from torch import nn

from fnhooks.engine import notes, ranks
from fnhooks.engine.kinds import by_name, modules_by_name
from fnhooks.state import State
from fnhooks.wrappers import naming, optim, tensors

# The owner and the key, such as ("encoder", "fc.weight") or ("optimizer", "3.exp_avg"). The owner
# of a single model's tensors is "". Checkpoints store these, so they are plain tuples.
TensorName: TypeAlias = tuple[str, str]
KeyPath: TypeAlias = tuple[Any, ...]  # The keys that lead to a tensor in a checkpoint.

# The live state.


def is_finite(state: State) -> bool:
    """Whether the trained parameters are finite on every rank. All ranks must call it."""
    finite_here = tensors.all_finite(trained_parameters(state).values())
    return all(ranks.gather(finite_here, "whether the weights are finite"))


def trained_parameters(state: State) -> dict[TensorName, Any]:
    """A parameter that is frozen or in no optimizer is left out, as it may be a mask of `-inf`."""
    trainable = {
        (model_name, key): parameter
        for model_name, model in modules_by_name(state.model).items()
        for key, parameter in naming.named_parameters(model)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    optimized_ids = {
        id(parameter)
        for optimizer in by_name(state.optimizer).values()
        for parameter in optim.parameters(optimizer)
    }
    optimized = {name: value for name, value in trainable.items() if id(value) in optimized_ids}
    return optimized or trainable  # The step may use an optimizer that is not in the state.


def note_finite_buffers(run_notes: dict[str, Any], state: State) -> None:
    """Note which buffers are meant to be finite: all but those that are a mask on some rank.

    All ranks must call it before the first step, and again after it, as it may have filled a mask.
    """
    buffers = {
        (model_name, key): buffer
        for model_name, model in modules_by_name(state.model).items()
        for key, buffer in naming.named_buffers(model)
        if not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()
    }
    were_finite = set(run_notes.get(notes.FINITE_BUFFERS, ()))
    masks = [
        name
        for name in _non_finite_among(buffers)
        if name not in were_finite or _has_no_nan_or_plus_infinity(buffers[name])
    ]
    all_buffers: set[TensorName] = set()
    all_masks: set[TensorName] = set()
    for rank_buffers, rank_masks in ranks.gather((list(buffers), masks), "the masks"):
        all_buffers.update(rank_buffers)
        all_masks.update(rank_masks)
    run_notes[notes.FINITE_BUFFERS] = sorted(all_buffers - all_masks)


def _has_no_nan_or_plus_infinity(buffer: torch.Tensor) -> bool:
    return bool((tensors.local_shard(buffer) < torch.inf).all())


# Checkpoints.


def checkpoint_test(run_notes: dict[str, Any], state: State) -> Callable[[dict[str, Any]], bool]:
    """A function that says whether a checkpoint of this run is finite."""
    parameters = list(trained_parameters(state))
    buffers = run_notes.get(notes.FINITE_BUFFERS, [])
    return lambda saved: not non_finite(saved, parameters, buffers)


def non_finite(
    saved: dict[str, Any],
    parameters: Iterable[TensorName],
    default_buffers: Iterable[TensorName] = (),
) -> list[TensorName]:
    """The tensors of a checkpoint that are not finite.

    For shards and for other ranks' tensors, it goes by the checkpoint's own list "non_finite".
    `default_buffers` are tested in a checkpoint that does not list its finite buffers.
    """
    listed = [(owner, key) for owner, key in saved.get("non_finite", ())]
    paths = _paths(saved, [*parameters, *listed], default_buffers)
    values = {name: get_in(path, saved) for name, path in paths.items()}
    whole = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    names = {name for name in listed if name not in whole}
    names.update(_non_finite_among(whole))
    # A checkpoint may list another rank's tensor without saying whose it was.
    for rank_entry in saved.get("ranks", ()):
        by_path = dict(rank_entry.get("own", ()))
        of_rank = {name: by_path[paths[name]] for name in whole if paths[name] in by_path}
        names.update(_non_finite_among(of_rank))
    return sorted(names)


def non_finite_on_ranks(
    snapshot: dict[str, Any], parameters: Iterable[TensorName]
) -> list[TensorName]:
    """The tensors that are not finite and that rank 0 cannot test: shards, and other ranks' own.

    All ranks must call it.
    """
    rank = ranks.world().rank
    values = {name: get_in(path, snapshot) for name, path in _paths(snapshot, parameters).items()}
    names = _non_finite_among({k: v for k, v in values.items() if tensors.is_sharded(v)})
    rank_entry = snapshot["ranks"][rank]
    differs_from_rank_0 = "own" in rank_entry or "own_file" in rank_entry
    if differs_from_rank_0 and not names:
        unsharded = _non_finite_among({k: v for k, v in values.items() if torch.is_tensor(v)})
        if unsharded:
            owner, key = unsharded[0]
            names = [(f"rank {rank}'s {owner}".strip(), key)]
    by_rank = ranks.gather(names, "finite shards")
    return sorted({name for rank_names in by_rank for name in rank_names})


def _paths(
    saved: dict[str, Any],
    parameters: Iterable[TensorName],
    default_buffers: Iterable[TensorName] = (),
) -> dict[TensorName, KeyPath]:
    """Where a checkpoint has each tensor that must be finite."""
    buffers = saved.get("notes", {}).get(notes.FINITE_BUFFERS, default_buffers)
    paths: dict[TensorName, KeyPath] = {}
    for model_name, key in [*parameters, *buffers]:
        paths[model_name, key] = ("model", model_name, key) if model_name else ("model", key)
    for optimizer_name in saved.get("optimizer_names") or [""]:
        paths |= _moment_paths(saved, optimizer_name)
    return paths


def _moment_paths(saved: dict[str, Any], optimizer_name: str) -> dict[TensorName, KeyPath]:
    to_optimizer = ("optimizer", optimizer_name) if optimizer_name else ("optimizer",)
    states = get_in((*to_optimizer, "state"), saved)
    if not isinstance(states, dict):
        return {}
    owner = " ".join(to_optimizer)
    paths: dict[TensorName, KeyPath] = {}
    for index, moments in states.items():
        if isinstance(moments, dict):
            for key in moments:
                paths[owner, f"{index}.{key}"] = (*to_optimizer, "state", index, key)
    return paths


def _non_finite_among(by_name: dict[TensorName, Any]) -> list[TensorName]:
    floats = {k: v for k, v in by_name.items() if v.is_floating_point() or v.is_complex()}
    if tensors.all_finite(floats.values()):  # The usual case, in one test for all of them.
        return []
    return [name for name, tensor in floats.items() if not tensors.all_finite([tensor])]
