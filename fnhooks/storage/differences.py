"""What a rank's models, optimizers and extras hold that rank 0's do not.

A checkpoint has rank 0's state, and for each other rank the values that differ from it, such as
BatchNorm's statistics or a queue of negatives. They are found by checksums of samples.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from toolz import get_in

from fnhooks.base import nested, ranks
from fnhooks.base.digests import digest
from fnhooks.current import shared
from fnhooks.verdicts import Verdict
from fnhooks.wrappers import tensors

Path: TypeAlias = tuple[Any, ...]  # The keys that lead to a value in a checkpoint.
Outline: TypeAlias = tuple[int, list[Any]]  # A checksum, and for a dict, its values' outlines.

MOST_BYTES = 256 * 2**20  # For all ranks together, since each of them receives it all.
_DEEPEST, _MOST_ITEMS = 6, 1024


def from_rank_0(content: dict[str, Any]) -> dict[str, Any]:
    """This rank's `own` values by their paths, or else what is `too_large`. All ranks call it."""
    objects = dict(_objects(content))
    mine = {path: _outline(value, _DEEPEST) for path, value in objects.items()}
    first = ranks.gather(mine if ranks.is_main() else {}, "what the ranks have in common")[0]
    own = [
        found
        for path, value in objects.items()
        if not _left_to_rank_0(value)
        for found in _differing(path, value, mine[path], first.get(path, (-1, [])))
    ]
    sizes = [_size(value) for _, value in own]
    if sum(sizes) * ranks.world().size > MOST_BYTES:
        field, *keys = own[sizes.index(max(sizes))][0]
        return {"too_large": field + "".join(f"[{key!r}]" for key in keys)}
    return {"own": own} if own else {}


def put_in(saved: dict[str, Any]) -> None:
    """Change a checkpoint that has been read to hold this rank's values."""
    rank, size = ranks.world()[:2]
    if len(saved["ranks"]) == size:
        for (*parents, key), value in saved["ranks"][rank].get("own", ()):
            get_in(parents, saved, no_default=True)[key] = value


def warn_of_loss(saved: dict[str, Any]) -> None:
    if names := [part["too_large"] for part in saved["ranks"] if "too_large" in part]:
        shared(Verdict).inexact(
            f"the ranks differed in more than {MOST_BYTES >> 20} MB, "
            f"most of all in {names[0]}, so they go on with rank 0's models, optimizers and extras"
        )


def _objects(content: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    for field in ("model", "optimizer", "parameters", "extras"):
        if content.get(f"{field}_names", ()) is None:
            yield (field,), content[field]
        else:
            yield from (((field, name), value) for name, value in content[field].items())


def _left_to_rank_0(state_dict: Any) -> bool:
    """Some objects, such as a ZeRO optimizer, gather their state there and load it everywhere."""
    return state_dict is None or (isinstance(state_dict, dict) and not state_dict)


def _outline(value: Any, depth: int) -> Outline:
    if isinstance(value, dict) and depth and all(type(key) in (str, int) for key in value):
        return digest(repr(list(value))), [_outline(item, depth - 1) for item in value.values()]
    if isinstance(value, set | frozenset):
        value = repr(sorted(map(repr, value)))
    count = len(value) if isinstance(value, list | dict) else None
    return digest([count, value], width=_MOST_ITEMS), []


def _differing(path: Path, value: Any, mine: Outline, first: Outline) -> Iterator[tuple[Path, Any]]:
    if mine[0] != first[0] or len(mine[1]) != len(first[1]):
        yield path, value
    elif mine[1]:
        for (key, item), *outlines in zip(value.items(), mine[1], first[1], strict=True):
            yield from _differing((*path, key), item, *outlines)


def _size(value: Any) -> float:
    if any(map(tensors.is_sharded, nested.leaves(value))):
        return math.inf  # Shards are written only at rank 0's paths.
    return nested.size(value)
