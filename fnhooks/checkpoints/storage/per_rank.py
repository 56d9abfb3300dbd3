"""Saving the values in which a rank's models, optimizers and extras differ from rank 0's.

A file holds rank 0's state. Other ranks mostly have the same, but not always: think of BatchNorm's
statistics, a queue of negatives, or a whole stage of a pipeline. So the ranks compare checksums,
and each saves only what differs, with the keys that lead to it:

    saved["ranks"][1]["own"] == [(("model", "bn.running_mean"), tensor([...])), ...]

A rank's part, `saved["ranks"][rank]`, may have these keys from this module:

    "own"            The differences, if they are small.
    "own_file"       True if they are in a separate file instead, among the shards.
    "own_weights"    True if they include parameters of a model, and not only buffers.
"""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from toolz import get_in

from fnhooks.checkpoints.storage import files
from fnhooks.checkpoints.storage.encoding import Encoder, decode, format_path
from fnhooks.engine import kinds, ranks
from fnhooks.engine.messages import warn
from fnhooks.extras.object_parts import KeyPath
from fnhooks.wrappers import naming, parallel, tensors

Difference: TypeAlias = tuple[KeyPath, Any]  # It is stored, and so must be a plain tuple.

# The limit on differences in the file itself. It is for all ranks together, since each rank
# receives them all.
_MAX_INLINE_BYTES = 256 * 2**20
_MAX_DEPTH = 7  # Dicts that are nested deeper are compared as a whole.
_COMPARED_FIELDS = (
    "model",
    "model_names",
    "optimizer",
    "optimizer_names",
    "optimizer_types",
    "modules",
    "requires_grad",
    "gradients",
    "parameters",  # Each optimizer's listing of its parameters, and not the weights.
)


# Saving


def find_differences(
    content: dict[str, Any], models: Mapping[str, torch.nn.Module]
) -> dict[str, Any]:
    """Find how this rank differs from rank 0, and return that for its part of the file.

    Differences that are large or sharded are put into `content` instead, from where they go into
    a separate file. All ranks must call this.
    """
    differences = _differences_from_rank_0(_compared_objects(content))
    part: dict[str, Any] = {}
    parameter_paths = _parameter_paths(models)
    if any(path in parameter_paths for path, _ in differences):
        part["own_weights"] = True

    values = [value for _, value in differences]
    has_sharded = any(tensors.is_sharded(leaf) for leaf in kinds.leaves(values))
    if has_sharded or kinds.estimate_bytes(values) * ranks.world().size > _MAX_INLINE_BYTES:
        # Copy the containers, since frozen parameters may yet be taken out of those in `content`.
        # `deepcopy` takes what is in its memo as copied already, so the tensors are shared.
        not_copied = {id(leaf): leaf for leaf in kinds.leaves(values)}
        content[files.RANK_VALUES] = copy.deepcopy(differences, not_copied)
        part["own_file"] = True
    elif differences:
        part["own"] = differences
    return part


def add_rank_weights(content: dict[str, Any], models: Mapping[str, torch.nn.Module]) -> None:
    """Let a best file hold each rank's model, if the models differ in more than their buffers."""
    if ranks.world().size == 1:
        return
    part = find_differences(content, models)
    weights_differ = ranks.gather("own_weights" in part, "whether the ranks have one model")
    if any(weights_differ):
        content["ranks"] = gather_parts(part)
    else:
        content.pop(files.RANK_VALUES, None)


def gather_parts(part: dict[str, Any]) -> list[dict[str, Any]]:
    """Return all ranks' parts of a file, given this rank's."""
    # Encoding moves tensors off the device, and raises on the rank that has an unsavable value.
    encoder = Encoder(buffers={})
    encoded = {key: encoder.encode(value, key) for key, value in part.items()}
    return [decode(received) for received in ranks.gather(encoded, "each rank's part of a file")]


def _compared_objects(content: dict[str, Any]) -> dict[KeyPath, Any]:
    objects: dict[KeyPath, Any] = {
        (field,): content[field] for field in _COMPARED_FIELDS if field in content
    }
    for name, value in content.get("extras", {}).items():
        objects[("extras", name)] = value
    return objects


def _parameter_paths(models: Mapping[str, torch.nn.Module]) -> set[KeyPath]:
    """The paths of the models' parameters, and of the dicts that hold them."""
    paths: set[KeyPath] = set()
    for name, model in models.items():
        model_path = ("model", name) if name else ("model",)
        for key, _ in naming.named_parameters(model):
            paths.update([("model",), model_path, (*model_path, key)])
    return paths


# Loading


def apply_differences(saved: dict[str, Any], rank: int) -> None:
    """Replace rank 0's values in a file that has been read with this rank's."""
    part = saved["ranks"][rank]
    if part.get("own_file"):
        differences = files.read_rank_values(saved, rank)
    else:
        differences = part.get("own", ())
    for path, value in differences:
        container = get_in(path[:-1], saved, no_default=True)
        container[path[-1]] = value


def has_rank_weights(saved: Mapping[str, Any]) -> bool:
    """Whether the ranks that saved the file had different parameters."""
    return any(part.get("own_weights") for part in saved.get("ranks", ()))


def with_rank_weights(saved: dict[str, Any], path: object) -> dict[str, Any]:
    """Return `saved` with this rank's weights, for loading only weights, in a run or outside.

    If the ranks differed only in their buffers, all ranks get rank 0's.
    """
    if not has_rank_weights(saved):
        return saved
    rank, world_size = parallel.rank_and_size()
    saved_world_size = len(saved["ranks"])
    if world_size == saved_world_size:
        apply_differences(saved, rank)
    elif rank == 0:
        warn(
            f"{path} holds other weights for each of {saved_world_size} ranks; these are rank 0's. "
            "To give each rank its own weights, call load_weights on as many ranks as saved the "
            "file"
        )
    return saved


# Comparing with rank 0


def _differences_from_rank_0(objects: dict[KeyPath, Any]) -> list[Difference]:
    own = dict(_checksums(objects, _gather_shard_checksums(objects)))
    of_rank_0 = ranks.broadcast(own if ranks.is_main() else {}, "what the ranks have in common")

    def smallest_differences(values: dict[KeyPath, Any]) -> Iterator[Difference]:
        for path, value in values.items():
            if own[path] == of_rank_0.get(path):
                yield from smallest_differences(_parts(path, value))
            elif not _is_consolidated_on_rank_0(path, value):
                yield path, value

    return list(smallest_differences(objects))


def _is_consolidated_on_rank_0(path: KeyPath, value: Any) -> bool:
    """Whether `value` is the empty state of an object such as a ZeRO optimizer.

    Such an object gathers its state on rank 0, and loads that state on all ranks.
    """
    is_state_dict = path[0] in ("optimizer", "extras") and len(path) <= 2
    is_empty = value is None or (isinstance(value, dict) and not value)
    return is_state_dict and is_empty


def _gather_shard_checksums(objects: dict[KeyPath, Any]) -> dict[int, list[int | None]]:
    """For each tensor that is sharded over only some ranks, by id, the checksums of its shards.

    A tensor that is sharded over all ranks is one and the same on all, and needs no comparing.
    """
    encoder = Encoder()  # It finds the sharded tensors, and names them alike on all ranks.
    for path, value in objects.items():
        encoder.encode(value, format_path(path))
    on_some_ranks = {
        key: tensor
        for key, tensor in encoder.sharded.items()
        if len(tensors.mesh_ranks(tensor)) < ranks.world().size
    }
    local_checksums = {
        key: tensors.checksum(tensors.local_shard(tensor.detach()))
        for key, tensor in on_some_ranks.items()
    }
    by_rank = ranks.gather(local_checksums, "the shards' checksums")
    return {
        id(tensor): [by_rank[rank].get(key) for rank in tensors.mesh_ranks(tensor)]
        for key, tensor in on_some_ranks.items()
    }


def _checksums(
    values: dict[KeyPath, Any], shard_checksums: Mapping[int, Any]
) -> Iterator[tuple[KeyPath, int]]:
    """The checksum at each path. That of a dict covers only its keys, if its parts have paths."""
    for path, value in values.items():
        if parts := _parts(path, value):
            yield path, _checksum(f"the keys {list(value)}")
            yield from _checksums(parts, shard_checksums)
        elif tensors.is_sharded(value):
            yield path, _checksum([value.shape, shard_checksums.get(id(value))])
        else:
            yield path, _checksum(Encoder().encode(value, format_path(path)))


def _parts(path: KeyPath, value: Any) -> dict[KeyPath, Any]:
    """The items of a dict by their paths. A value that is compared as a whole has none."""
    is_shallow_dict = isinstance(value, dict) and len(path) <= _MAX_DEPTH
    if is_shallow_dict and all(type(key) in (str, int) for key in value):
        return {(*path, key): item for key, item in value.items()}
    return {}


def _checksum(encoded: Any) -> int:
    if isinstance(encoded, torch.Tensor):
        return tensors.checksum(encoded)
    if isinstance(encoded, dict):
        return _checksum(list(encoded.items()))
    if isinstance(encoded, set):
        return _checksum(sorted(map(repr, encoded)))  # A set's order differs between processes.
    if isinstance(encoded, list | tuple):
        encoded = [_checksum(item) for item in encoded]
    return zlib.crc32(ascii(encoded).encode())
