"""What a rank's models, optimizers and extras hold that rank 0's do not.

A file has rank 0's state, and for each other rank the values that differ from it: BatchNorm's
statistics, a queue of negatives, or a whole stage of a pipeline.
"""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from toolz import get_in

from fnhooks.base import nested, ranks
from fnhooks.base.messages import warn
from fnhooks.storage import files
from fnhooks.storage.encoding import Encoder, decode, spelled
from fnhooks.wrappers import distributed, naming, tensors

Path: TypeAlias = tuple[Any, ...]  # The keys that lead to a value in a file.
Own: TypeAlias = list[tuple[Path, Any]]
Outline: TypeAlias = tuple[Any, list[Any]]  # A checksum, and for a dict, its values' outlines.

MOST_BYTES = 256 * 2**20  # In the file itself, for all ranks together, since each receives it all.
_DEEPEST = 7
_FIELDS = ("model", "model_names", "optimizer", "optimizer_names", "optimizer_types", "parameters")


def split_off(content: dict[str, Any], models: Mapping[str, torch.nn.Module]) -> dict[str, Any]:
    """What this rank's entry in `ranks` says of its own values. All ranks must call it.

    Values that are too large for that go to `content["own"]`, and so into a file of this rank's.
    """
    own = _own(dict(_objects(content)))
    paths = {
        ("model", *filter(None, [name]), key)[:length]
        for name, model in models.items()
        for key, _ in naming.named_parameters(model)
        for length in (1, 2, 3)
    }
    part: dict[str, Any] = {"own_weights": True} if any(path in paths for path, _ in own) else {}
    values = [value for _, value in own]
    is_sharded = any(map(tensors.is_sharded, nested.leaves(values)))
    if is_sharded or nested.size(values) * ranks.world().size > MOST_BYTES:
        # Its containers are copied, since frozen parameters may yet be taken out of the content's.
        content["own"] = copy.deepcopy(own, {id(leaf): leaf for leaf in nested.leaves(values)})
        return part | {"own_file": True}
    return part | {"own": own} if own else part


def add_rank_weights(content: dict[str, Any], models: Mapping[str, torch.nn.Module]) -> None:
    """Let a best file hold each rank's model, if they differ in more than their buffers."""
    if ranks.world().size > 1:
        part = split_off(content, models)
        if any(ranks.gather("own_weights" in part, "whether the ranks have one model")):
            content["ranks"] = gather_parts(part)
        else:
            content.pop("own", None)


def gather_parts(part: dict[str, Any]) -> list[dict[str, Any]]:
    # Encoded first: that moves tensors off the device, and refuses on the rank at fault.
    encoder = Encoder(buffers={})
    message = {key: encoder.encode(value, key) for key, value in part.items()}
    return list(map(decode, ranks.gather(message, "each rank's part of a file")))


def merge_in(saved: dict[str, Any], rank: int) -> None:
    """Change a file that has been read to hold this rank's values."""
    part = saved["ranks"][rank]
    own = files.own_values(saved, rank) if part.get("own_file") else part.get("own", ())
    for (*parents, key), value in own:
        get_in(parents, saved, no_default=True)[key] = value


def has_rank_weights(saved: Mapping[str, Any]) -> bool:
    return any(part.get("own_weights") for part in saved.get("ranks", ()))


def with_rank_weights(saved: dict[str, Any], path: object) -> dict[str, Any]:
    """For loading the weights alone, in a run or outside. Mere buffers stay rank 0's."""
    if has_rank_weights(saved):
        rank, size = distributed.rank_and_size()
        if size == (then := len(saved["ranks"])):
            merge_in(saved, rank)
        else:
            warn(f"{path} holds other weights for each of {then} ranks; these are rank 0's")
    return saved


def _objects(content: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    yield from (((field,), content[field]) for field in _FIELDS if field in content)
    yield from ((("extras", name), value) for name, value in content.get("extras", {}).items())


def _own(objects: dict[Path, Any]) -> Own:
    shards = _checksums_of_shards(objects)
    mine = {path: _outline(path, value, shards) for path, value in objects.items()}
    first = ranks.gather(mine if ranks.is_main() else {}, "what the ranks have in common")[0]
    return [
        found
        for path, value in objects.items()
        for found in _differing(path, value, mine[path], first.get(path, (-1, [])))
    ]


def _left_to_rank_0(path: Path, value: Any) -> bool:
    """Some objects, such as a ZeRO optimizer, gather their state there and load it everywhere."""
    is_state_dict = path[0] in ("optimizer", "extras") and len(path) <= 2
    return is_state_dict and (value is None or (isinstance(value, dict) and not value))


def _checksums_of_shards(objects: dict[Path, Any]) -> dict[int, list[int | None]]:
    """By id, for each tensor that only some ranks share: those of all its shards."""
    encoder = Encoder()
    for path, value in objects.items():
        encoder.encode(value, spelled(path))
    partial = {
        k: v for k, v in encoder.sharded.items() if len(tensors.holders(v)) < ranks.world().size
    }
    mine = {
        key: tensors.checksum(tensors.local(tensor.detach())) for key, tensor in partial.items()
    }
    found = ranks.gather(mine, "the shards' checksums")
    return {id(t): [found[r].get(key) for r in tensors.holders(t)] for key, t in partial.items()}


def _outline(path: Path, value: Any, shards: Mapping[int, Any]) -> Outline:
    if isinstance(value, dict) and len(path) <= _DEEPEST and {*map(type, value)} <= {str, int}:
        inner = [_outline((*path, key), item, shards) for key, item in value.items()]
        return _checksum(list(value)), inner
    if tensors.is_sharded(value):
        return _checksum([value.shape, shards.get(id(value))]), []
    return _checksum(Encoder().encode(value, spelled(path))), []


def _checksum(encoded: Any) -> int:
    if isinstance(encoded, torch.Tensor):
        return tensors.checksum(encoded)
    if isinstance(encoded, dict | set):
        encoded = list(encoded.items()) if isinstance(encoded, dict) else sorted(map(repr, encoded))
    if isinstance(encoded, list | tuple):
        encoded = list(map(_checksum, encoded))
    return zlib.crc32(ascii(encoded).encode())


def _differing(path: Path, value: Any, mine: Outline, first: Outline) -> Iterator[tuple[Path, Any]]:
    if _left_to_rank_0(path, value):
        return
    if mine[0] != first[0] or len(mine[1]) != len(first[1]):
        yield path, value
    elif mine[1]:
        for (key, item), *outlines in zip(value.items(), mine[1], first[1], strict=True):
            yield from _differing((*path, key), item, *outlines)
